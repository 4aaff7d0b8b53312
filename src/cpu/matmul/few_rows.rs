//! A few rows times the transpose of a quantized matrix, as in generating a token. Packing would take longer than
//! the product, so each stored row is read once and meets the rows as it is.

use super::product::PRODUCTS_PER_ELEMENT;
use crate::cpu::buffer::Scratch;
use crate::cpu::dequantize::Blocks;
use crate::cpu::simd::{Vector, vectorized};
use crate::cpu::{JOB, pool};

/// The most rows for which this pays.
pub(crate) const FEW_ROWS: usize = 4;

/// Writes the transpose of `x · weightᵀ` to `totals`.
pub(crate) fn multiply_few_rows(x: &[f32], weight: Blocks, totals: &mut [f32]) {
    let [outputs, depth] = weight.layout.shape;
    let (rows, outputs_per_job) =
        (x.len() / depth, (JOB * PRODUCTS_PER_ELEMENT / 4).div_ceil(depth));
    pool::run(
        outputs * depth,
        totals.chunks_mut(outputs_per_job * rows).collect(),
        &|job, totals: &mut [f32]| {
            let mut values = Scratch::new(depth);
            for (output, totals) in (job * outputs_per_job..).zip(totals.chunks_mut(rows)) {
                weight.read(output..output + 1, 0..depth, &mut values, depth);
                vectorized!(|simd| for (total, x) in totals.iter_mut().zip(x.chunks(depth)) {
                    let mut sums = [Vector::<_, f32>::splat(simd, 0.0); 2];
                    for (x, values) in x.as_chunks::<32>().0.iter().zip(values.as_chunks::<32>().0)
                    {
                        for (sum, at) in sums.iter_mut().zip([0, 16]) {
                            *sum = Vector::load_whole(simd, &x[at..])
                                .mul_add(Vector::load_whole(simd, &values[at..]), *sum);
                        }
                    }
                    *total = (sums[0] + sums[1]).total() as f32;
                })
            }
        },
    );
}
