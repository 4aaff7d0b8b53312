//! `mma` and `ldmatrix`, whose matrices are spread over the lanes of a warp.
//!
//! In every 8 × 8 block, lane l holds row l / 4, and columns 2 (l % 4) and the next.

use super::registers::{Mask, RegisterFile};
use super::warp::Warp;
use super::{Fault, Launch};
use crate::memory::race::Access;
use crate::number::{Rounding, Type};
use crate::ptx::{Instruction, Space};
use crate::{Lanes, Result, WARP_SIZE};
use std::array;

type Block<T> = [[T; 8]; 8];

fn require_whole_warp(active: Mask) -> Result<(), Fault> {
    match active {
        Mask::MAX => Ok(()),
        _ => Err(Fault::new(active.trailing_zeros() as usize, "only part of the warp takes part")),
    }
}

fn unpack(register: &Lanes, ty: Type) -> Block<f64> {
    let half = |row: usize, column: usize| register[4 * row + column / 2] >> (column % 2 * 16);
    array::from_fn(|row| array::from_fn(|column| ty.to_f64(half(row, column) & 0xffff)))
}

/// D = A B + C. Like the hardware, it adds exact products, and cuts the sum off instead of rounding it.
pub fn multiply(
    registers: &mut RegisterFile,
    Instruction { inputs, outputs, .. }: &Instruction,
    ty: Type,
    active: Mask,
) -> Result<(), Fault> {
    require_whole_warp(active)?;
    // A's blocks are top left, bottom left, top right and bottom right. Those of B are transposed.
    let blocks: [_; 6] = array::from_fn(|at| unpack(&registers[inputs[at]], ty));
    let (a, b) = blocks.split_at(4);
    let dot = |x: &[f64; 8], y: &[f64; 8]| x.iter().zip(y).map(|(x, y)| x * y).sum::<f64>();
    let results: [Lanes; 4] = array::from_fn(|at| {
        array::from_fn(|lane| {
            let (half, row, column) = (at / 2, lane / 4, lane % 4 * 2 + at % 2);
            let products =
                dot(&a[half][row], &b[0][column]) + dot(&a[2 + half][row], &b[1][column]);
            let sum = products + Type::F32.to_f64(registers[inputs[6 + at]][lane]);
            Type::F32.encode(sum, Rounding::Zero)
        })
    });
    outputs.iter().zip(results).for_each(|(&output, result)| registers[output] = result);
    Ok(())
}

impl Launch<'_> {
    /// Lanes 8 m to 8 m + 7 give the addresses of the rows of matrix m.
    pub(super) fn load_matrices(
        &mut self,
        warp: &mut Warp,
        Instruction { inputs, outputs, .. }: &Instruction,
        (offset, transposed): (u64, bool),
        active: Mask,
    ) -> Result<(), Fault> {
        require_whole_warp(active)?;
        let addresses = warp.registers[inputs[0]].map(|base| base.wrapping_add(offset));
        for (matrix, &output) in outputs.iter().enumerate() {
            let mut block: Block<u64> = [[0; 8]; 8];
            for (lane, row) in (8 * matrix..WARP_SIZE).zip(&mut block) {
                let place = (Space::Shared, addresses[lane], 16);
                self.touch(warp, lane, place, Access::Read, |region, at| {
                    let halves = region.read(at, 16)?.as_chunks().0;
                    *row = array::from_fn(|column| u16::from_le_bytes(halves[column]).into());
                    Ok(())
                })?;
            }
            let at = |row: usize, column: usize| match transposed {
                true => block[column][row],
                false => block[row][column],
            };
            warp.registers[output] = array::from_fn(|lane| {
                at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16
            });
        }
        Ok(())
    }
}
