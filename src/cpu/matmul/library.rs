//! One job of a product, in the `gemm` crate or in the BLAS that Candle links.

use super::blocks::DEPTH;
use super::matrix::Matrix;
use super::tile::{Destination, Grid};
use crate::cpu::simd::Real;
use crate::cpu::{SHORT_SUM, even_part};

#[derive(Clone, Copy)]
pub(super) enum Library {
    Gemm,
    #[cfg(any(feature = "mkl", feature = "accelerate"))]
    Blas,
}

/// Whether a library beats the tiles at large products of floats on this CPU.
pub(crate) fn prefers_library() -> bool {
    Library::for_large_products().is_some()
}

impl Library {
    /// The one that beats the crate's own tiles at large products on this CPU, if any does.
    pub fn for_large_products() -> Option<Self> {
        // With AVX-512 on AMD's CPUs, the tiles are measured faster than MKL.
        #[cfg(any(feature = "mkl", feature = "accelerate"))]
        if !crate::cpu::simd::intrinsics::is_amd_with_avx512() {
            return Some(Self::Blas);
        }
        only_gemm_has_avx512().then_some(Self::Gemm)
    }

    /// Writes `a · b` to `destination`.
    ///
    /// # Safety
    /// That much of `destination` is this call's to write, and its addend is initialised.
    pub unsafe fn multiply<A: Real>(
        self,
        a: Matrix<A>,
        b: Matrix<A>,
        mut destination: Destination<A>,
    ) {
        let ([rows, depth], columns) = (a.shape, b.shape[1]);
        // For a single row, gemm would add up all the rows of `b` one after another.
        if rows == 1 && !b.is_transposed() && depth > 2 * SHORT_SUM {
            for (column, total) in row_times(a, b).into_iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe {
                    let addend =
                        destination.addend.map_or(0.0, |old| old.at(0, column).read().to_f64());
                    destination.to.at(0, column).write(A::from_f64(total + addend));
                }
            }
            return;
        }
        // SAFETY: the caller's promise; an addend is either the destination or apart from it.
        unsafe {
            if let Some(addend) =
                destination.addend.filter(|addend| addend.first != destination.to.first)
            {
                for row in 0..rows {
                    destination.to.at(row, 0).copy_from_nonoverlapping(addend.at(row, 0), columns);
                }
            }
            // A weight's gradient sums over the whole batch, and shorter runs round less.
            let run = if a.is_transposed() { even_part(depth, DEPTH) } else { depth };
            for start in (0..depth).step_by(run) {
                let (a, b) = (a.part([0, start], [rows, run]), b.part([start, 0], [run, columns]));
                let (to, adds) = (destination.to, destination.addend.is_some());
                match self {
                    Self::Gemm => gemm(a, b, to, adds),
                    #[cfg(any(feature = "mkl", feature = "accelerate"))]
                    Self::Blas => match super::blas::Call::new(a, b, to) {
                        Some(call) => call.run(adds),
                        None => gemm(a, b, to, adds),
                    },
                }
                destination = destination.continued();
            }
        }
    }
}

/// The product of a single row, from short sums.
fn row_times<A: Real>(row: Matrix<A>, b: Matrix<A>) -> Vec<f64> {
    let ([depth, columns], run) = (b.shape, 2 * SHORT_SUM);
    let (mut totals, mut sums) = (vec![0.0; columns], vec![A::default(); columns]);
    for start in (0..depth).step_by(run) {
        let (a, b) = (row.part([0, start], [1, run]), b.part([start, 0], [run, columns]));
        // SAFETY: `sums` holds the one row of this product.
        unsafe { gemm(a, b, Grid { first: sums.as_mut_ptr(), stride: columns }, false) };
        totals.iter_mut().zip(&sums).for_each(|(total, sum)| *total += sum.to_f64());
    }
    totals
}

/// # Safety
/// `to` has room for the product, and is initialised if the product is added to it.
unsafe fn gemm<A: Real>(a: Matrix<A>, b: Matrix<A>, to: Grid<A>, adds: bool) {
    let ([rows, depth], columns, one) = (a.shape, b.shape[1], A::from_f64(1.0));
    let ([a_down, a_across], [b_down, b_across]) =
        (a.strides.map(usize::cast_signed), b.strides.map(usize::cast_signed));
    // SAFETY: both operands lie within their slices, and the caller vouches for `to`.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            rows, columns, depth,
            to.first, 1, to.stride.cast_signed(), adds,
            a.data.as_ptr(), a_across, a_down,
            b.data.as_ptr(), b_across, b_down,
            one, one, false, false, false, gemm::Parallelism::None,
        );
    };
}

/// The crate's vectors need the AVX-512 of Ice Lake, and `gemm` only that of Skylake.
fn only_gemm_has_avx512() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f")
        && fearless_simd::Level::new().as_avx512().is_none();
    #[cfg(not(target_arch = "x86_64"))]
    false
}
