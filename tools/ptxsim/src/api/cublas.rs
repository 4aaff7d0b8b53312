//! cuBLAS's matrix products, with its checks of their arguments.

use super::{Failure, OrStatus, fail};
use crate::counts::{self, Call};
use crate::gemm::{self, Arithmetic, Operand};
use crate::number::{Type, from_bytes};
use crate::{Result, lock};
use std::sync::Mutex;

const INVALID_VALUE: u32 = 7;
const EXECUTION_FAILED: u32 = 13;
pub(super) const INTERNAL_ERROR: u32 = 14;
const NOT_SUPPORTED: u32 = 15;

// `cudaDataType`
pub const R_32F: u32 = 0;
pub const R_64F: u32 = 1;
pub const R_16F: u32 = 2;
pub const R_16BF: u32 = 14;

// `cublasComputeType_t`. The number after each is its pedantic variant.
pub const COMPUTE_16F: u32 = 64;
pub const COMPUTE_32F: u32 = 68;
pub const COMPUTE_64F: u32 = 70;
pub const COMPUTE_32F_FAST_16F: u32 = 74;
pub const COMPUTE_32F_FAST_16BF: u32 = 75;
pub const COMPUTE_32F_FAST_TF32: u32 = 77;

/// The type to which a compute type lets a GPU round f32 inputs. The simulator always does.
fn narrower_type(compute: u32) -> Option<Type> {
    match compute {
        COMPUTE_32F_FAST_16F => Some(Type::F16),
        COMPUTE_32F_FAST_16BF => Some(Type::BF16),
        COMPUTE_32F_FAST_TF32 => Some(Type::TF32),
        _ => None,
    }
}

/// The flag of `cublasMath_t`.
pub const DISALLOW_REDUCED_PRECISION_REDUCTION: u32 = 16;

/// The math mode of each handle, which is its position here. A test may use handle 1 without making it.
static MATH_MODES: Mutex<Vec<u32>> = Mutex::new(vec![]);

fn math_mode(handle: usize) -> u32 {
    lock(&MATH_MODES).get(handle).copied().unwrap_or(0)
}

/// A batch of matrices as cuBLAS takes it: address, data type, leading dimension and batch stride.
struct Matrices(u64, u32, i32, i64);

/// The types of the inputs, of the output, and of alpha and beta, if cuBLAS has this combination.
fn types(a: u32, b: u32, c: u32, compute: u32) -> Option<[Type; 3]> {
    if narrower_type(compute).is_some() {
        return ([a, b, c] == [R_32F; 3]).then_some([Type::F32; 3]);
    }
    Some(match (compute & !1, a, c) {
        _ if a != b => return None,
        (COMPUTE_16F, R_16F, R_16F) => [Type::F16; 3],
        (COMPUTE_32F, R_16F, R_16F) => [Type::F16, Type::F16, Type::F32],
        (COMPUTE_32F, R_16F, R_32F) => [Type::F16, Type::F32, Type::F32],
        (COMPUTE_32F, R_16BF, R_16BF) => [Type::BF16, Type::BF16, Type::F32],
        (COMPUTE_32F, R_16BF, R_32F) => [Type::BF16, Type::F32, Type::F32],
        (COMPUTE_32F, R_32F, R_32F) => [Type::F32; 3],
        (COMPUTE_64F, R_64F, R_64F) => [Type::F64; 3],
        _ => return None,
    })
}

fn operand(
    name: char,
    Matrices(address, _, leading, batch_stride): Matrices,
    ty: Type,
    operation: u32,
    [rows, columns]: [i32; 2],
) -> Result<Operand, Failure> {
    if operation > 2 || rows < 0 || columns < 0 {
        let message = format!("matrix {name} has operation {operation} and shape {rows}x{columns}");
        return fail(INVALID_VALUE, message);
    }
    let transposed = operation != 0;
    let least = if transposed { columns } else { rows }.max(1);
    if leading < least {
        let message = format!("the leading dimension of {name} is {leading}, less than {least}");
        return fail(INVALID_VALUE, message);
    }
    let [rows, columns, leading_dimension] = [rows, columns, leading].map(|size| size as usize);
    Ok(Operand { name, address, ty, transposed, rows, columns, leading_dimension, batch_stride })
}

unsafe fn multiply(
    handle: usize,
    [operation_a, operation_b]: [u32; 2],
    [m, n, k, batches]: [i32; 4],
    factors: [*const u8; 2],
    [a, b, c]: [Matrices; 3],
    compute: u32,
) -> Result<(), Failure> {
    let Some([input, output, factor]) = types(a.1, b.1, c.1, compute) else {
        let data_types = [a.1, b.1, c.1];
        let message = format!("unsupported data types {data_types:?} for compute type {compute}");
        return fail(NOT_SUPPORTED, message);
    };
    let operands = [
        operand('A', a, input, operation_a, [m, k])?,
        operand('B', b, input, operation_b, [k, n])?,
        operand('C', c, output, 0, [m, n])?,
    ];
    if batches < 0 || factors.iter().any(|pointer| pointer.is_null()) {
        return fail(INVALID_VALUE, "the batch count is negative, or alpha or beta is null");
    }
    let [alpha, beta] = factors.map(|pointer| {
        // SAFETY: the caller vouches for a host value of the type that `compute` implies.
        factor.to_f64(from_bytes(unsafe { std::slice::from_raw_parts(pointer, factor.bytes()) }))
    });
    let arithmetic = Arithmetic {
        inputs: narrower_type(compute).unwrap_or(input),
        sums: factor,
        may_reduce_in_output_type: math_mode(handle) & DISALLOW_REDUCED_PRECISION_REDUCTION == 0,
    };
    if !counts::record(Call::Launch) {
        return Ok(());
    }
    gemm::multiply(alpha, operands, beta, batches as usize, arithmetic).or_status(EXECUTION_FAILED)
}

export! {
    fn cublasCreate_v2(handle: *mut usize) {
        let mut modes = lock(&MATH_MODES);
        *handle = modes.len().max(2);
        modes.resize(*handle + 1, 0);
    }
    fn cublasDestroy_v2() {}
    fn cublasSetStream_v2() {}
    fn cublasGetMathMode(handle: usize, mode: *mut u32) { *mode = math_mode(handle) }
    fn cublasSetMathMode(handle: usize, mode: u32) { lock(&MATH_MODES)[handle] = mode }

    fn cublasGemmStridedBatchedEx(
        handle: usize, operation_a: u32, operation_b: u32, m: i32, n: i32, k: i32,
        alpha: *const u8,
        a: u64, type_a: u32, lda: i32, stride_a: i64,
        b: u64, type_b: u32, ldb: i32, stride_b: i64,
        beta: *const u8,
        c: u64, type_c: u32, ldc: i32, stride_c: i64,
        batches: i32, compute: u32,
    ) {
        let matrices = [
            Matrices(a, type_a, lda, stride_a),
            Matrices(b, type_b, ldb, stride_b),
            Matrices(c, type_c, ldc, stride_c),
        ];
        multiply(handle, [operation_a, operation_b], [m, n, k, batches], [alpha, beta], matrices, compute)?;
    }
    fn cublasGemmEx(
        handle: usize, operation_a: u32, operation_b: u32, m: i32, n: i32, k: i32,
        alpha: *const u8, a: u64, type_a: u32, lda: i32, b: u64, type_b: u32, ldb: i32,
        beta: *const u8, c: u64, type_c: u32, ldc: i32, compute: u32,
    ) {
        let matrices =
            [Matrices(a, type_a, lda, 0), Matrices(b, type_b, ldb, 0), Matrices(c, type_c, ldc, 0)];
        multiply(handle, [operation_a, operation_b], [m, n, k, 1], [alpha, beta], matrices, compute)?;
    }
}

/// Defines the plain and the batched product for one data type.
macro_rules! export_typed {
    ($plain:ident, $batched:ident, $ty:expr, $compute:expr) => {
        export! {
            fn $plain(
                handle: usize, operation_a: u32, operation_b: u32, m: i32, n: i32, k: i32,
                alpha: *const u8, a: u64, lda: i32, b: u64, ldb: i32,
                beta: *const u8, c: u64, ldc: i32,
            ) {
                let matrices = [(a, lda), (b, ldb), (c, ldc)]
                    .map(|(address, leading)| Matrices(address, $ty, leading, 0));
                let operations = [operation_a, operation_b];
                multiply(handle, operations, [m, n, k, 1], [alpha, beta], matrices, $compute)?;
            }
            fn $batched(
                handle: usize, operation_a: u32, operation_b: u32, m: i32, n: i32, k: i32,
                alpha: *const u8, a: u64, lda: i32, stride_a: i64, b: u64, ldb: i32, stride_b: i64,
                beta: *const u8, c: u64, ldc: i32, stride_c: i64, batches: i32,
            ) {
                let matrices = [(a, lda, stride_a), (b, ldb, stride_b), (c, ldc, stride_c)]
                    .map(|(address, leading, stride)| Matrices(address, $ty, leading, stride));
                let operations = [operation_a, operation_b];
                multiply(handle, operations, [m, n, k, batches], [alpha, beta], matrices, $compute)?;
            }
        }
    };
}

export_typed!(cublasHgemm, cublasHgemmStridedBatched, R_16F, COMPUTE_16F);
export_typed!(cublasSgemm_v2, cublasSgemmStridedBatched, R_32F, COMPUTE_32F);
export_typed!(cublasDgemm_v2, cublasDgemmStridedBatched, R_64F, COMPUTE_64F);
