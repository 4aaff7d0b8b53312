//! The bf16 instruction of this architecture in software, so that every CPU can test the code around it.

use super::dot::Dot;
use crate::cpu::simd::{Real, Simd, Vector};

#[derive(Clone, Copy)]
pub(super) struct Model;

impl Dot for Model {
    fn add<S: Simd, A: Real>(self, sums: Vector<S, A>, [a, b]: [Vector<S, A>; 2]) -> Vector<S, A> {
        let add_pair = if cfg!(target_arch = "aarch64") { bfdot } else { vdpbf16ps };
        let lanes: [A; 16] = std::array::from_fn(|lane| {
            let words = [a, b].map(|words| words.lanes()[lane].to_f32().to_bits());
            let halves = |shift: u32| words.map(|word| flush(f32::from_bits(word >> shift << 16)));
            A::from_f32(add_pair(flush(sums.lanes()[lane].to_f32()), halves(0), halves(16)))
        });
        Vector::load_whole(sums.simd(), &lanes)
    }
}

/// Both instructions take subnormals as zero.
fn flush(value: f32) -> f32 {
    if value.is_subnormal() { 0f32.copysign(value) } else { value }
}

/// The upper halves come first, and each step is fused.
fn vdpbf16ps(sum: f32, lower: [f32; 2], upper: [f32; 2]) -> f32 {
    [upper, lower].into_iter().fold(sum, |sum, [a, b]| flush(a.mul_add(b, sum)))
}

/// The two products are added to each other first.
fn bfdot(sum: f32, lower: [f32; 2], upper: [f32; 2]) -> f32 {
    let [lower, upper] = [lower, upper].map(|[a, b]| flush(a * b));
    add_rounding_to_odd(sum, add_rounding_to_odd(lower, upper))
}

/// A sum that is not exact goes to the neighbour whose last bit is 1.
fn add_rounding_to_odd(a: f32, b: f32) -> f32 {
    let nearest = a + b;
    let b_kept = nearest - a;
    let error = (a - (nearest - b_kept)) + (b - b_kept);
    if !nearest.is_finite() || error == 0.0 || nearest.to_bits() & 1 == 1 {
        return flush(nearest);
    }
    if error > 0.0 { nearest.next_up() } else { nearest.next_down() }
}
