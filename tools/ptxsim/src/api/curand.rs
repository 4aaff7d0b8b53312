//! cuRAND's uniform and normal numbers. The distributions match cuRAND's; the sequences do not.

use super::{Failure, OrStatus, fail};
use crate::Result;
use crate::counts::{self, Call};
use crate::memory::heap;
use crate::number::{Rounding, Type};

const LENGTH_NOT_MULTIPLE: u32 = 105;
const LAUNCH_FAILURE: u32 = 201;

/// A linear congruential generator.
#[derive(Default)]
pub struct Generator(u64);

impl Generator {
    /// In (0, 1], and exact in f32.
    fn uniform(&mut self) -> f64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1);
        ((self.0 >> 40) + 1) as f64 / f64::from(1 << 24)
    }

    fn fill_uniform(&mut self, ty: Type, address: u64, count: usize) -> Result<(), Failure> {
        fill(ty, address, count, || self.uniform())
    }

    fn fill_normal(
        &mut self,
        ty: Type,
        address: u64,
        count: usize,
        [mean, deviation]: [f64; 2],
    ) -> Result<(), Failure> {
        if !count.is_multiple_of(2) {
            return fail(LENGTH_NOT_MULTIPLE, "normal numbers come in pairs");
        }
        fill(ty, address, count, || {
            let radius = (-2. * self.uniform().ln()).sqrt();
            mean + deviation * radius * (std::f64::consts::TAU * self.uniform()).cos()
        })
    }
}

fn fill(
    ty: Type,
    address: u64,
    count: usize,
    mut draw: impl FnMut() -> f64,
) -> Result<(), Failure> {
    if !counts::record(Call::Launch) {
        return Ok(());
    }
    let size = ty.bytes();
    let outcome = heap::write(address, count.saturating_mul(size), |bytes| {
        for element in bytes.chunks_mut(size) {
            element.copy_from_slice(&ty.encode(draw(), Rounding::Nearest).to_le_bytes()[..size]);
        }
    });
    outcome.or_status(LAUNCH_FAILURE)
}

export! {
    fn curandCreateGenerator(generator: *mut *mut Generator) {
        *generator = Box::into_raw(Box::default());
    }
    fn curandDestroyGenerator(generator: *mut Generator) { drop(Box::from_raw(generator)) }
    fn curandSetStream() {}
    fn curandSetPseudoRandomGeneratorSeed(generator: &mut Generator, seed: u64) {
        *generator = Generator(seed);
    }
    fn curandGenerateUniform(generator: &mut Generator, to: u64, count: usize) {
        generator.fill_uniform(Type::F32, to, count)?;
    }
    fn curandGenerateUniformDouble(generator: &mut Generator, to: u64, count: usize) {
        generator.fill_uniform(Type::F64, to, count)?;
    }
    fn curandGenerateNormal(
        generator: &mut Generator, to: u64, count: usize, mean: f32, deviation: f32,
    ) {
        generator.fill_normal(Type::F32, to, count, [mean.into(), deviation.into()])?;
    }
    fn curandGenerateNormalDouble(
        generator: &mut Generator, to: u64, count: usize, mean: f64, deviation: f64,
    ) {
        generator.fill_normal(Type::F64, to, count, [mean, deviation])?;
    }
}
