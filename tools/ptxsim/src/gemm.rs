//! Batched matrix products on device memory, column-major as in BLAS.
//!
//! Each sum is one chain of fused multiply-adds over the whole depth, as in a kernel of cuBLAS that does not
//! split it. That is the order with the largest error, and not that of any CPU library.

use crate::memory::heap;
use crate::memory::order::LastWrite;
use crate::number::{Rounding, Type, from_bytes};
use crate::{Result, lock};

/// A batch of matrices.
#[derive(Clone, Copy)]
pub struct Operand {
    pub name: char,
    pub address: u64,
    pub ty: Type,
    pub transposed: bool,
    /// The shape after any transposition.
    pub rows: usize,
    pub columns: usize,
    pub leading_dimension: usize,
    pub batch_stride: i64,
}

impl Operand {
    /// The length and the number of the contiguous runs that store one matrix.
    pub fn stored_shape(&self) -> (usize, usize) {
        if self.transposed { (self.columns, self.rows) } else { (self.rows, self.columns) }
    }

    /// The offset of a run in the allocation.
    fn run_offset(&self, batch: usize, run: usize) -> Result<u64> {
        let size = self.ty.bytes() as u64;
        if !self.address.is_multiple_of(size) {
            return Err(format!("misaligned address {:#x}", self.address));
        }
        let matrix = (batch as u64).wrapping_mul(self.batch_stride as u64);
        let element = matrix.wrapping_add((run * self.leading_dimension) as u64);
        let address = self.address.wrapping_add(element.wrapping_mul(size));
        Ok(address.wrapping_sub(heap::start(self.address)))
    }

    /// Returns one matrix, dense and column-major.
    fn read(&self, batch: usize) -> Result<Vec<f64>> {
        let allocation = heap::find(self.address)?;
        let region = lock(&allocation);
        let ((length, runs), size) = (self.stored_shape(), self.ty.bytes());
        let mut stored = vec![];
        for run in 0..runs {
            let bytes = region.read(self.run_offset(batch, run)?, length * size)?;
            stored.extend(bytes.chunks(size).map(|element| self.ty.to_f64(from_bytes(element))));
        }
        if !self.transposed {
            return Ok(stored);
        }
        let columns = (0..length).map(|column| stored[column..].iter().step_by(length));
        Ok(columns.flatten().copied().collect())
    }

    fn write_column(&self, batch: usize, column: usize, values: &[f64]) -> Result<()> {
        let allocation = heap::find(self.address)?;
        let (mut region, size) = (lock(&allocation), self.ty.bytes());
        region.last_write = LastWrite::now();
        let bytes = region.overwrite(self.run_offset(batch, column)?, values.len() * size)?;
        for (element, &value) in bytes.chunks_mut(size).zip(values) {
            element
                .copy_from_slice(&self.ty.encode(value, Rounding::Nearest).to_le_bytes()[..size]);
        }
        Ok(())
    }

    fn blame(&self, message: String) -> String {
        format!("{message} in matrix {}", self.name)
    }
}

/// The types to which a product rounds.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    pub inputs: Type,
    pub sums: Type,
    /// Whether a long sum may be split, and its parts added in the type of the output.
    pub may_reduce_in_output_type: bool,
}

const SPLIT_DEPTH: usize = 128;

fn rounded(value: f64, ty: Type) -> f64 {
    match ty {
        Type::TF32 => Type::F32.to_f64(ty.encode(value, Rounding::Nearest) << 13),
        _ => ty.to_f64(ty.encode(value, Rounding::Nearest)),
    }
}

/// `c = alpha * a * b + beta * c`. As in BLAS, a factor of zero leaves its matrices unread.
pub fn multiply(
    alpha: f64,
    [a, b, c]: [Operand; 3],
    beta: f64,
    batches: usize,
    arithmetic: Arithmetic,
) -> Result<()> {
    let (rows, depth) = (c.rows, if alpha == 0. { 0 } else { a.columns });
    if rows == 0 || c.columns == 0 {
        return Ok(());
    }
    if batches > 1 && c.batch_stride == 0 {
        return Err("race: every batch writes the same matrix C".into());
    }
    let read_if = |needed: bool, operand: Operand, batch| match needed {
        true => operand.read(batch).map_err(|message| operand.blame(message)),
        false => Ok(vec![]),
    };
    let mut sums = vec![0.; rows];
    for batch in 0..batches {
        let (mut left, mut right) = (read_if(depth > 0, a, batch)?, read_if(depth > 0, b, batch)?);
        if arithmetic.inputs != a.ty {
            left.iter_mut().chain(&mut right).for_each(|x| *x = rounded(*x, arithmetic.inputs));
        }
        let old = read_if(beta != 0., c, batch)?;
        for column in 0..c.columns {
            sums.fill(0.);
            let terms = left.chunks(rows).zip(&right[column * depth..]);
            for (at, (left_column, factor)) in terms.enumerate() {
                if arithmetic.may_reduce_in_output_type && at % SPLIT_DEPTH == 0 {
                    sums.iter_mut().for_each(|sum| *sum = rounded(*sum, c.ty));
                }
                let pairs = sums.iter_mut().zip(left_column);
                match arithmetic.sums {
                    Type::F64 => pairs.for_each(|(sum, value)| *sum += value * factor),
                    _ => pairs
                        .for_each(|(sum, value)| *sum = f64::from((*sum + value * factor) as f32)),
                }
            }
            for (row, sum) in sums.iter_mut().enumerate() {
                *sum = alpha * *sum + old.get(column * rows + row).map_or(0., |old| beta * old);
            }
            c.write_column(batch, column, &sums).map_err(|message| c.blame(message))?;
        }
    }
    Ok(())
}
