//! Between a value for each row and a value for each element, in working room.

use crate::cpu::{Mask, Real, Simd, Vector, vectorized};

/// What a reduction starts from.
pub(super) fn identity<A: Real>(is_max: bool) -> A {
    A::from_f64(if is_max { f64::NEG_INFINITY } else { 0.0 })
}

/// NaN if either is.
pub(super) fn larger(a: f64, b: f64) -> f64 {
    if a > b || a.is_nan() { a } else { b }
}

/// The sum or the largest of a few partial results, in f64, since those are the largest terms of a row's sum.
#[inline]
pub(super) fn reduced_exactly<A: Real>(values: &[A], is_max: bool) -> f64 {
    let mut totals = [identity::<f64>(is_max); 4];
    let (groups, rest) = values.as_chunks::<4>();
    let join = |total: f64, value: f64| if is_max { larger(total, value) } else { total + value };
    for group in groups {
        totals = std::array::from_fn(|lane| join(totals[lane], group[lane].to_f64()));
    }
    let total = join(join(totals[0], totals[2]), join(totals[1], totals[3]));
    rest.iter().fold(total, |total, value| join(total, value.to_f64()))
}

/// Repeats each of `values` along a row of `room`, which has a spare vector after them.
pub(super) fn spread<A: Real>(values: &[A], width: usize, room: &mut [A]) {
    vectorized!(|simd| for (row, &value) in values.iter().enumerate() {
        // What runs over is replaced by the next row.
        let (vector, mut at) = (Vector::repeat(simd, value), row * width);
        while at < (row + 1) * width {
            vector.store(&mut room[at..]);
            at += A::LANES;
        }
    })
}

/// The sum or the largest of each row of `terms`, which has a spare vector after them.
pub(super) fn reduce<A: Real>(terms: &[A], width: usize, is_max: bool, results: &mut [A]) {
    vectorized!(|simd| for (row, result) in results.iter_mut().enumerate() {
        *result = A::from_f64(reduced(simd, &terms[row * width..], width, is_max));
    })
}

#[inline(always)]
fn reduced<S: Simd, A: Real>(simd: S, terms: &[A], len: usize, is_max: bool) -> f64 {
    let start = Vector::repeat(simd, identity::<A>(is_max));
    let (mut total, mut at) = (start, 0);
    while at < len {
        let mut vector = Vector::load_whole(simd, &terms[at..]);
        if len - at < A::LANES {
            vector = Mask::prefix(simd, len - at).select(vector, start);
        }
        total = if is_max { total.larger(vector) } else { total + vector };
        at += A::LANES;
    }
    match is_max {
        // Only NaN is left to the sum, and the search for the largest may drop it.
        true => total.largest() + total.eq(total).select(0.0, total).total(),
        false => total.total(),
    }
}
