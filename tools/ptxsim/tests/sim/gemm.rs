//! cuBLAS against a plain triple loop.

use crate::harness::{Buffer, Outcome, assert_fails, outcome, random};
use ptxsim::api::cublas::*;

/// Encodes small integers, which every type holds exactly.
pub fn encode(data_type: u32, values: &[f64]) -> Vec<u8> {
    let one = |&value: &f64| {
        let bits = (value as f32).to_bits();
        let f16_magnitude = ((bits & 0x7fff_ffff) >> 13).saturating_sub(112 << 10);
        match data_type {
            R_64F => value.to_le_bytes().to_vec(),
            R_32F => bits.to_le_bytes().to_vec(),
            R_16BF => bits.to_le_bytes()[2..].to_vec(),
            _ => (bits >> 16 & 0x8000 | f16_magnitude).to_le_bytes()[..2].to_vec(),
        }
    };
    values.iter().flat_map(one).collect()
}

pub fn integers(count: usize, seed: u64) -> Vec<f64> {
    random(count, seed).into_iter().map(|bits| (bits % 7) as f64 - 3.).collect()
}

#[derive(Clone, Copy)]
struct Product {
    transposed: [bool; 2],
    /// Of the inputs, of the output and of the arithmetic.
    types: [u32; 3],
    leading: [usize; 3],
    strides: [usize; 3],
    beta: f64,
}

const M: usize = 3;
const N: usize = 4;
const K: usize = 5;
const BATCHES: usize = 2;
const ALPHA: f64 = 2.;
const DENSE: Product = Product {
    transposed: [false; 2],
    types: [R_32F, R_32F, COMPUTE_32F],
    leading: [M, K, M],
    strides: [M * K, K * N, M * N],
    beta: 0.,
};

impl Product {
    fn run(self, [a, b, c]: [&Buffer<u8>; 3]) -> Outcome {
        let [input, output, compute] = self.types;
        let factor_type = match compute {
            COMPUTE_16F => R_16F,
            COMPUTE_64F => R_64F,
            _ => R_32F,
        };
        let [alpha, beta] = [ALPHA, self.beta].map(|factor| encode(factor_type, &[factor]));
        let [ta, tb] = self.transposed.map(u32::from);
        let [lda, ldb, ldc] = self.leading.map(|size| size as i32);
        let [sa, sb, sc] = self.strides.map(|size| size as i64);
        let [m, n, k, batches] = [M, N, K, BATCHES].map(|size| size as i32);
        let ([a, b, c], alpha, beta) =
            ([a, b, c].map(|x| x.address), alpha.as_ptr(), beta.as_ptr());
        outcome(unsafe {
            cublasGemmStridedBatchedEx(
                1, ta, tb, m, n, k, alpha, a, input, lda, sa, b, input, ldb, sb, beta, c, output,
                ldc, sc, batches, compute,
            )
        })
    }

    fn on_host(self, [a, b, c]: &[Vec<f64>; 3]) -> Vec<f64> {
        let mut result = c.clone();
        for (batch, i, j) in (0..BATCHES * M * N).map(|at| (at / (M * N), at / N % M, at % N)) {
            let at = |matrix: usize, row, column| {
                let transposed = self.transposed.get(matrix) == Some(&true);
                let (inner, outer) = if transposed { (column, row) } else { (row, column) };
                batch * self.strides[matrix] + outer * self.leading[matrix] + inner
            };
            let sum = (0..K).fold(0., |sum, l| sum + a[at(0, i, l)] * b[at(1, l, j)]);
            result[at(2, i, j)] = ALPHA * sum + self.beta * c[at(2, i, j)];
        }
        result
    }
}

#[test]
fn every_type_transposition_and_stride() {
    let values = [1, 2, 3].map(|seed| integers(100, seed));
    for types @ [input, output, _] in [
        [R_32F, R_32F, COMPUTE_32F],
        [R_64F, R_64F, COMPUTE_64F],
        [R_16F, R_16F, COMPUTE_16F],
        [R_16F, R_16F, COMPUTE_32F],
        [R_16F, R_32F, COMPUTE_32F],
        [R_16BF, R_16BF, COMPUTE_32F],
        [R_16BF, R_32F, COMPUTE_32F],
    ] {
        for case in 0..16 {
            let product = Product {
                transposed: [case & 1 != 0, case & 2 != 0],
                types,
                leading: [6, 7, 4],
                strides: [31, if case & 4 != 0 { 0 } else { 40 }, 17],
                beta: if case & 8 != 0 { -1. } else { 0. },
            };
            let [a, b, c] = [(input, 0), (input, 1), (output, 2)]
                .map(|(data_type, matrix)| Buffer::new(&encode(data_type, &values[matrix])));
            product.run([&a, &b, &c]).unwrap();
            let expected = encode(output, &product.on_host(&values));
            assert_eq!(c.read(expected.len()).unwrap(), expected, "{types:?}, case {case}");
        }
    }
}

#[test]
fn bad_arguments_and_bad_memory() {
    let written = |count| Buffer::new(&encode(R_32F, &integers(count, 0)));
    let (a, b, c) = (written(30), written(40), Buffer::unwritten(24 * 4));
    for (product, message) in [
        (Product { leading: [2, K, M], ..DENSE }, "7: the leading dimension of A is 2"),
        (Product { transposed: [true, false], ..DENSE }, "of A is 3, less than 5"),
        (Product { leading: [M, 4, M], ..DENSE }, "7: the leading dimension of B"),
        (Product { leading: [M, K, 2], ..DENSE }, "7: the leading dimension of C"),
        (Product { types: [R_32F, R_16F, COMPUTE_32F], ..DENSE }, "15: unsupported"),
        (Product { types: [R_64F, R_64F, COMPUTE_32F], ..DENSE }, "15: unsupported"),
        (Product { types: [R_16BF, R_16BF, COMPUTE_16F], ..DENSE }, "15: unsupported"),
        (Product { beta: 1., ..DENSE }, "unwritten memory at offset 0 of 96 in matrix C"),
        (Product { strides: [16, 20, 12], ..DENSE }, "of 120 in matrix A"),
        (Product { strides: [15, 20, 13], ..DENSE }, "13: out of bounds"),
        (Product { strides: [15, 20, 0], ..DENSE }, "every batch writes the same matrix C"),
    ] {
        assert_fails(product.run([&a, &b, &c]), message);
    }
    assert_fails(DENSE.run([&a, &Buffer::unwritten(160), &c]), "of 160 in matrix B");
    DENSE.run([&a, &b, &Buffer::unwritten(24 * 4)]).unwrap();
}

#[test]
fn the_typed_call_and_an_empty_sum() {
    let (a, b) = (Buffer::new(&[1., 2., 3., 4.]), Buffer::new(&[5., 6., 7., 8.]));
    let (alpha, beta) = (1f64.to_le_bytes(), 0f64.to_le_bytes());
    for (k, expected) in [(2, [17., 53.]), (0, [0., 0.])] {
        let output = Buffer::<f64>::unwritten(2);
        let ([a, b, c], alpha, beta) =
            ([&a, &b, &output].map(|x| x.address), alpha.as_ptr(), beta.as_ptr());
        outcome(unsafe {
            cublasDgemmStridedBatched(1, 0, 0, 1, 1, k, alpha, a, 1, 2, b, 2, 2, beta, c, 1, 1, 2)
        })
        .unwrap();
        assert_eq!(output.read(2).unwrap(), expected);
    }
}

#[test]
fn a_fast_compute_type_rounds_f32_inputs_and_takes_no_others() {
    let fine = 1. + 2f64.powi(-9) + 2f64.powi(-15);
    for (compute, rounded) in [
        (COMPUTE_32F, fine),
        (COMPUTE_32F_FAST_TF32, 1. + 2f64.powi(-9)),
        (COMPUTE_32F_FAST_16BF, 1.),
    ] {
        let [a, b, c] = [fine, 1., 0.].map(|value| Buffer::new(&encode(R_32F, &[value; 100])));
        Product { types: [R_32F, R_32F, compute], ..DENSE }.run([&a, &b, &c]).unwrap();
        assert_eq!(c.read(4).unwrap(), encode(R_32F, &[ALPHA * K as f64 * rounded]));
        let halves = Product { types: [R_16BF, R_32F, compute], ..DENSE }.run([&a, &b, &c]);
        assert_eq!(halves.is_ok(), compute == COMPUTE_32F);
    }
}

#[test]
fn sums_are_one_f32_chain_and_split_in_the_output_type_unless_that_is_forbidden() {
    // One large term, and then 512 ones.
    let sum = |data_type, first: f64, mode| {
        let mut terms = vec![1.; 513];
        let ones = Buffer::new(&encode(data_type, &terms));
        terms[0] = first;
        let (terms, c) = (Buffer::new(&encode(data_type, &terms)), Buffer::<u8>::unwritten(4));
        let (mut handle, [alpha, beta]) = (0, [1f32, 0.].map(f32::to_le_bytes));
        outcome(unsafe {
            cublasCreate_v2(&mut handle);
            cublasSetMathMode(handle, mode);
            let (a, b, ty) = (terms.address, ones.address, data_type);
            let (alpha, beta) = (alpha.as_ptr(), beta.as_ptr());
            cublasGemmEx(
                handle,
                0,
                0,
                1,
                1,
                513,
                alpha,
                a,
                ty,
                1,
                b,
                ty,
                513,
                beta,
                c.address,
                ty,
                1,
                COMPUTE_32F,
            )
        })
        .unwrap();
        c.read(if data_type == R_32F { 4 } else { 2 }).unwrap()
    };
    assert_eq!(sum(R_32F, 16777216., 0), encode(R_32F, &[16777216.]));
    assert_eq!(sum(R_16BF, 65536., 0), encode(R_16BF, &[65536.]));
    assert_eq!(
        sum(R_16BF, 65536., DISALLOW_REDUCED_PRECISION_REDUCTION),
        encode(R_16BF, &[66048.])
    );
}
