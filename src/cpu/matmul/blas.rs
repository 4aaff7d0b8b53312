//! The product of MKL or Accelerate, which Candle links under the feature of that name.

use std::ffi::c_int;

use super::matrix::Matrix;
use super::tile::Grid;
use crate::cpu::simd::Real;

// The values of `CBLAS_ORDER` and `CBLAS_TRANSPOSE`.
const ROW_MAJOR: c_int = 101;
const AS_STORED: c_int = 111;
const TRANSPOSED: c_int = 112;

macro_rules! declare {
    ($($name:ident: $real:ty),*) => {
        unsafe extern "C" { $(
            fn $name(
                order: c_int, a_form: c_int, b_form: c_int, rows: c_int, columns: c_int, depth: c_int,
                alpha: $real, a: *const $real, a_stride: c_int, b: *const $real, b_stride: c_int,
                beta: $real, to: *mut $real, to_stride: c_int,
            );
        )* }
    };
}
declare!(cblas_sgemm: f32, cblas_dgemm: f64);

#[cfg(feature = "mkl")]
unsafe extern "C" {
    /// Returns this thread's earlier setting.
    safe fn MKL_Set_Num_Threads_Local(threads: c_int) -> c_int;
}

pub(super) struct Call<'a, A> {
    operands: [Matrix<'a, A>; 2],
    to: *mut A,
    /// Rows, columns and depth, then the strides of both operands and of the product.
    sizes: [c_int; 6],
}

impl<'a, A: Real> Call<'a, A> {
    /// `None` if a size does not fit BLAS's integers.
    pub fn new(a: Matrix<'a, A>, b: Matrix<'a, A>, to: Grid<A>) -> Option<Self> {
        // A lone row may have any stride here, but not in BLAS.
        let [a_stride, b_stride] =
            [a, b].map(Matrix::dense_rows).map(|rows| rows.stride.max(rows.len));
        let sizes = [a.shape[0], b.shape[1], a.shape[1], a_stride, b_stride, to.stride];
        let fits = sizes.iter().all(|&size| c_int::try_from(size).is_ok());
        fits.then(|| Self {
            operands: [a, b],
            to: to.first,
            sizes: sizes.map(|size| size as c_int),
        })
    }

    /// # Safety
    /// The destination has room for the product, and is initialised if the product is added to it.
    pub unsafe fn run(self, adds: bool) {
        let [rows, columns, depth, a_stride, b_stride, to_stride] = self.sizes;
        let [a, b] = self.operands.map(|matrix| matrix.data.as_ptr());
        let [a_form, b_form] =
            self.operands.map(|matrix| if matrix.is_transposed() { TRANSPOSED } else { AS_STORED });
        macro_rules! call {
            ($name:ident) => {
                $name(
                    ROW_MAJOR,
                    a_form,
                    b_form,
                    rows,
                    columns,
                    depth,
                    1.0,
                    a.cast(),
                    a_stride,
                    b.cast(),
                    b_stride,
                    adds.into(),
                    self.to.cast(),
                    to_stride,
                )
            };
        }
        // The jobs have the cores already, and MKL's own threads would change the order of the sums.
        #[cfg(feature = "mkl")]
        let threads = MKL_Set_Num_Threads_Local(1);
        // SAFETY: both operands lie within their slices, and the caller vouches for the destination.
        unsafe { if A::IS_DOUBLE { call!(cblas_dgemm) } else { call!(cblas_sgemm) } }
        #[cfg(feature = "mkl")]
        MKL_Set_Num_Threads_Local(threads);
    }
}
