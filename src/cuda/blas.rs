//! Batched matrix products by cuBLAS, summed in the compute type, at this thread's precision.

use std::ffi::c_void;

use candle_core::backend::BackendStorage;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::cublas::{result, sys};
use candle_core::cuda::cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
use candle_core::{CudaStorage, DType, Result, bail};

use super::args::storage_len;
use super::sums::SUMS;
use super::{Gpu, args};
use crate::base::modes::{self, Precision};

// cuBLAS may add all terms of a sum one after another, with several times the CPU's error. An f32 product
// with so few outputs that most SMs would idle is therefore split into runs of terms, which run side by side.
const FEW_OUTPUTS: usize = 1 << 16;
const RUN: usize = 48;
/// Each takes a launch.
const MOST_SPLIT_MATRICES: usize = 4;
const MOST_PARTIAL_SUMS: usize = 1 << 22;

/// Where a batch of row-major matrices lies in a storage.
#[derive(Clone, Copy)]
pub(crate) struct Matrices {
    offset: usize,
    shape: [usize; 2],
    row_stride: usize,
    batch_stride: usize,
    transposed: bool,
}

impl Matrices {
    pub fn new(rows: usize, columns: usize) -> Self {
        Self {
            offset: 0,
            shape: [rows, columns],
            row_stride: columns,
            batch_stride: rows * columns,
            transposed: false,
        }
    }

    /// Some rows of each matrix.
    pub fn rows(self, start: usize, count: usize) -> Self {
        Self {
            offset: self.offset + start * self.row_stride,
            shape: [count, self.shape[1]],
            ..self
        }
    }

    /// The first columns of each matrix.
    pub fn columns(self, count: usize) -> Self {
        Self { shape: [self.shape[0], count], ..self }
    }

    /// All but the first columns of each matrix.
    pub fn skip_columns(self, count: usize) -> Self {
        Self { offset: self.offset + count, shape: [self.shape[0], self.shape[1] - count], ..self }
    }

    pub fn t(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// `len` terms of each sum from `start` on, if this is the left operand.
    fn terms(self, start: usize, len: usize) -> Self {
        if self.transposed { self.rows(start, len) } else { self.skip_columns(start).columns(len) }
    }

    /// The runs of `len` terms of one matrix, as a batch.
    fn runs(self, matrix: usize, len: usize) -> Self {
        let batch_stride = self.terms(len, 0).offset - self.offset;
        Self {
            offset: self.offset + matrix * self.batch_stride,
            batch_stride,
            ..self.terms(0, len)
        }
    }

    fn depth(self) -> usize {
        self.shape[usize::from(!self.transposed)]
    }

    fn height(self) -> usize {
        self.shape[usize::from(self.transposed)]
    }

    /// Fails unless `batch` such matrices lie in `storage`, counted from `start`.
    fn check_within(self, batch: usize, (storage, start): (&CudaStorage, usize)) -> Result<()> {
        let [rows, columns] = self.shape;
        let last_row =
            batch.saturating_sub(1) * self.batch_stride + rows.saturating_sub(1) * self.row_stride;
        let (end, len) = (start + self.offset + last_row + columns, storage_len(storage));
        if end > len {
            bail!("a matmul reaches element {end}, expected at most the {len} of its storage")
        }
        Ok(())
    }
}

/// A storage, the position of a tensor in it, and matrices within that tensor.
type Placed<'a> = ((&'a CudaStorage, usize), Matrices);

impl Gpu {
    /// `c = a · b`, or `c += a · b`, for `batch` matrices. `c` has the dtype of the operands, or
    /// their compute type.
    pub fn multiply(
        &self,
        batch: usize,
        (a, a_at): Placed,
        (b, b_at): Placed,
        (c, c_at): (&mut CudaStorage, Matrices),
        adds: bool,
    ) -> Result<()> {
        let ([rows, columns], depth) = (c_at.shape, a_at.depth());
        let (len, is_single) = (rows * columns, a.0.dtype() == DType::F32);
        let splits = is_single && batch <= MOST_SPLIT_MATRICES && batch * len <= FEW_OUTPUTS;
        if !splits || depth <= 2 * RUN || depth != b_at.height() || self.may_round()? {
            return self.multiply_whole(batch, (a, a_at), (b, b_at), (c, c_at), adds);
        }
        c_at.check_within(batch, (c, 0))?;
        let run = RUN.max(depth.div_ceil((MOST_PARTIAL_SUMS / (batch * len)).min(1024)));
        let (whole_runs, runs) = (depth / run, depth.div_ceil(run));
        let mut partials = self.buffer(DType::F32, batch * runs * len)?;
        let partial = |first: usize, batch_stride| Matrices {
            offset: first * len,
            batch_stride,
            ..Matrices::new(rows, columns)
        };
        for matrix in 0..batch {
            let (left, right) = (a_at.runs(matrix, run), b_at.t().runs(matrix, run).t());
            let to = (&mut partials, partial(matrix * runs, len));
            self.multiply_whole(whole_runs, (a, left), (b, right), to, false)?;
        }
        if whole_runs < runs {
            let rest = |at: Matrices| at.terms(whole_runs * run, depth % run);
            let to = (&mut partials, partial(whole_runs, runs * len));
            self.multiply_whole(batch, (a, rest(a_at)), (b, rest(b_at.t()).t()), to, false)?;
        }
        let Matrices { offset, row_stride, batch_stride, .. } = c_at;
        let args =
            args![self; &partials, runs, rows, columns, c, offset, row_stride, batch_stride, adds];
        self.over_span(SUMS.kernel("join_products", DType::F32), self.span(batch * len, 1), args)
    }

    fn may_round(&self) -> Result<bool> {
        Ok(self.single_compute_type(DType::F32)? != sys::cublasComputeType_t::CUBLAS_COMPUTE_32F)
    }

    fn multiply_whole(
        &self,
        batch: usize,
        (a, a_at): Placed,
        (b, b_at): Placed,
        (c, c_at): (&mut CudaStorage, Matrices),
        adds: bool,
    ) -> Result<()> {
        let int = |value: usize| match i32::try_from(value) {
            Ok(value) => Ok(value),
            Err(_) => bail!(
                "a matmul has a dimension of {value}, expected less than 2^31, the limit of cuBLAS"
            ),
        };
        let (dtype, c_dtype) = (a.0.dtype(), c.dtype());
        let [a_shape, b_shape] = [a_at, b_at].map(|at| [at.height(), at.depth()]);
        if a_shape[1] != b_shape[0]
            || c_at.shape != [a_shape[0], b_shape[1]]
            || b.0.dtype() != dtype
        {
            bail!(
                "a matmul of {a_shape:?} in {dtype:?} by {b_shape:?} in {:?} has an output of {:?}, expected matrices that fit",
                b.0.dtype(),
                c_at.shape
            )
        }
        a_at.check_within(batch, a)?;
        b_at.check_within(batch, b)?;
        c_at.check_within(batch, (c, 0))?;
        let pointers = args![self; (a.0, a.1 + a_at.offset), (b.0, b.1 + b_at.offset), c];
        let c_pointer = pointers.fields[2].word() + (c_at.offset * c_dtype.size_in_bytes()) as u64;
        let (doubles, floats) = ([1.0, f64::from(adds)], [1.0, f32::from(adds)]);
        let (compute, [alpha, beta]): (_, [*const c_void; 2]) = match dtype {
            DType::F64 => (
                sys::cublasComputeType_t::CUBLAS_COMPUTE_64F,
                doubles.each_ref().map(|factor| std::ptr::from_ref(factor).cast()),
            ),
            _ => (
                self.single_compute_type(dtype)?,
                floats.each_ref().map(|factor| std::ptr::from_ref(factor).cast()),
            ),
        };
        let operation = |at: Matrices| {
            if at.transposed {
                sys::cublasOperation_t::CUBLAS_OP_T
            } else {
                sys::cublasOperation_t::CUBLAS_OP_N
            }
        };
        let blas = self.device.cublas_handle();
        if matches!(c_dtype, DType::F16 | DType::BF16) {
            forbid_half_sums(*blas.handle())?;
        }
        // cuBLAS is column-major, so it computes cᵀ = bᵀ · aᵀ.
        // SAFETY: the matrices lie within the storages, which `pointers` borrows, and the factors
        // are of the compute type.
        unsafe {
            result::gemm_strided_batched_ex(
                *blas.handle(),
                operation(b_at),
                operation(a_at),
                int(c_at.shape[1])?,
                int(c_at.shape[0])?,
                int(a_at.depth())?,
                alpha,
                pointers.fields[1].word() as _,
                data_type(dtype),
                int(b_at.row_stride)?,
                b_at.batch_stride as i64,
                pointers.fields[0].word() as _,
                data_type(dtype),
                int(a_at.row_stride)?,
                a_at.batch_stride as i64,
                beta,
                c_pointer as _,
                data_type(c_dtype),
                int(c_at.row_stride)?,
                c_at.batch_stride as i64,
                int(batch)?,
                compute,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
        .w()
    }

    /// Those have TF32 too.
    pub fn has_bf16_tensor_cores(&self) -> Result<bool> {
        Ok(self.stream.context().attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR).w()? >= 8)
    }

    /// How to multiply operands of `dtype` into f32 sums. Half types use the tensor cores in any case.
    fn single_compute_type(&self, dtype: DType) -> Result<sys::cublasComputeType_t> {
        use sys::cublasComputeType_t::*;
        Ok(match modes::current().precision {
            _ if dtype != DType::F32 => CUBLAS_COMPUTE_32F,
            Precision::Bf16 | Precision::Int8 if self.has_bf16_tensor_cores()? => {
                CUBLAS_COMPUTE_32F_FAST_16BF
            }
            Precision::Tf32 if self.has_bf16_tensor_cores()? => CUBLAS_COMPUTE_32F_FAST_TF32,
            _ if candle_core::cuda::gemm_reduced_precision_f32() => CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => CUBLAS_COMPUTE_32F,
        })
    }
}

/// cuBLAS may split a long sum, and by default adds the parts in the type of the output. The handle is
/// Candle's, and keeps the flag: another thread may be between setting it and its product.
fn forbid_half_sums(handle: sys::cublasHandle_t) -> Result<()> {
    // cudarc has the mode as an enum, which cannot hold a mode with a flag.
    unsafe extern "C" {
        fn cublasGetMathMode(handle: sys::cublasHandle_t, mode: *mut u32) -> sys::cublasStatus_t;
        fn cublasSetMathMode(handle: sys::cublasHandle_t, mode: u32) -> sys::cublasStatus_t;
    }
    let (mut mode, flag) =
        (0, sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION as u32);
    // SAFETY: the handle is alive, and the pointer is to a local.
    unsafe {
        cublasGetMathMode(handle, &mut mode).result().w()?;
        if mode & flag == 0 { cublasSetMathMode(handle, mode | flag).result().w() } else { Ok(()) }
    }
}

fn data_type(dtype: DType) -> sys::cudaDataType {
    match dtype {
        DType::F16 => sys::cudaDataType::CUDA_R_16F,
        DType::BF16 => sys::cudaDataType::CUDA_R_16BF,
        DType::F32 => sys::cudaDataType::CUDA_R_32F,
        _ => sys::cudaDataType::CUDA_R_64F,
    }
}
