//! NEON's tile of 6 × 16 sums, which takes all 32 registers.
//!
//! The sums fill v8 to v31. Four steps of the left operand fill v0 to v5, and the instructions take each
//! factor from its lane there, so nothing is broadcast. The right operand passes through v6 and v7. Four steps
//! are then 96 instructions and 14 loads. It is assembly because the compiler spills when no register is spare.

use std::arch::asm;

use crate::cpu::simd::neon::{from_registers, to_registers};
use crate::cpu::simd::{Real, Simd, Vector};

pub(super) const ROWS: usize = 6;
/// The steps along the depth that are taken at once.
pub(super) const STEPS: usize = 4;

#[derive(Clone, Copy)]
pub(super) enum Instruction {
    Fmla,
    Bfdot,
    Sdot,
}

/// Where the left operand's words lie.
#[derive(Clone, Copy)]
pub(super) enum Left<A> {
    /// The first word of each row, whose steps follow each other.
    Rows([*const A; ROWS]),
    /// The first word of all. The rows of a step follow each other, and then comes the next step.
    Steps(*const A),
}

/// One instruction, which adds `right` times one lane of `left` to `sum`. Those are the numbers of registers.
macro_rules! multiply {
    (Fmla, $sum:literal, $right:literal, $left:literal, $lane:literal) => {
        concat!("fmla v", $sum, ".4s, v", $right, ".4s, v", $left, ".s[", $lane, "]\n")
    };
    (Bfdot, $sum:literal, $right:literal, $left:literal, $lane:literal) => {
        concat!("bfdot v", $sum, ".4s, v", $right, ".8h, v", $left, ".2h[", $lane, "]\n")
    };
    (Sdot, $sum:literal, $right:literal, $left:literal, $lane:literal) => {
        concat!("sdot v", $sum, ".4s, v", $right, ".16b, v", $left, ".4b[", $lane, "]\n")
    };
}

/// Four columns of the tile, for one step.
macro_rules! quarter {
    ($instruction:ident, [$($sum:literal)*], $right:literal, [$($left:literal $lane:literal),*]) => {
        concat!($(multiply!($instruction, $sum, $right, $left, $lane)),*)
    };
}

/// One step. `factors` has the register and the lane of each row's.
macro_rules! step {
    ($instruction:ident, $factors:tt) => {
        concat!(
            "ldp q6, q7, [{right}]\n",
            quarter!($instruction, [8 12 16 20 24 28], 6, $factors),
            quarter!($instruction, [9 13 17 21 25 29], 7, $factors),
            "ldp q6, q7, [{right}, #32]\n",
            "add {right}, {right}, {right_stride}\n",
            quarter!($instruction, [10 14 18 22 26 30], 6, $factors),
            quarter!($instruction, [11 15 19 23 27 31], 7, $factors),
        )
    };
}

/// Adds the product of `STEPS * count` steps of `left` and of `right`, whose rows start `stride` words apart.
///
/// # Safety
/// The CPU has `instruction`, `A` is f32, `sums` has [`ROWS`] rows, and those steps of both operands exist.
#[inline(always)]
pub(super) unsafe fn add_steps<S: Simd, A: Real>(
    instruction: Instruction,
    sums: &mut [Vector<S, A>],
    count: usize,
    left: Left<A>,
    (right, stride): (*const A, usize),
) {
    if count == 0 {
        return;
    }
    // Either way, each of the six registers is one load of four words.
    let (sources, advance) = match left {
        Left::Rows(rows) => (rows, STEPS),
        Left::Steps(first) => {
            (std::array::from_fn(|at| first.wrapping_add(STEPS * at)), STEPS * ROWS)
        }
    };
    let mut tile: [_; ROWS] = std::array::from_fn(|row| to_registers(sums[row]));
    macro_rules! run {
        ($instruction:ident, $($factors:tt)*) => {
            // SAFETY: the caller's promise. It writes only the registers that it names.
            unsafe {
                asm!(
                    ".arch_extension bf16",
                    ".arch_extension dotprod",
                    "2:",
                    "ldr q0, [{0}, {at}]", "ldr q1, [{1}, {at}]", "ldr q2, [{2}, {at}]",
                    "ldr q3, [{3}, {at}]", "ldr q4, [{4}, {at}]", "ldr q5, [{5}, {at}]",
                    "add {at}, {at}, {advance}",
                    $(step!($instruction, $factors),)*
                    "subs {count}, {count}, #1",
                    "b.ne 2b",
                    in(reg) sources[0], in(reg) sources[1], in(reg) sources[2],
                    in(reg) sources[3], in(reg) sources[4], in(reg) sources[5],
                    at = inout(reg) 0usize => _,
                    advance = in(reg) advance * size_of::<A>(),
                    right = inout(reg) right => _,
                    right_stride = in(reg) stride * size_of::<A>(),
                    count = inout(reg) count => _,
                    out("v0") _, out("v1") _, out("v2") _, out("v3") _,
                    out("v4") _, out("v5") _, out("v6") _, out("v7") _,
                    inout("v8") tile[0][0], inout("v9") tile[0][1], inout("v10") tile[0][2], inout("v11") tile[0][3],
                    inout("v12") tile[1][0], inout("v13") tile[1][1], inout("v14") tile[1][2], inout("v15") tile[1][3],
                    inout("v16") tile[2][0], inout("v17") tile[2][1], inout("v18") tile[2][2], inout("v19") tile[2][3],
                    inout("v20") tile[3][0], inout("v21") tile[3][1], inout("v22") tile[3][2], inout("v23") tile[3][3],
                    inout("v24") tile[4][0], inout("v25") tile[4][1], inout("v26") tile[4][2], inout("v27") tile[4][3],
                    inout("v28") tile[5][0], inout("v29") tile[5][1], inout("v30") tile[5][2], inout("v31") tile[5][3],
                    options(readonly, nostack),
                )
            }
        };
    }
    macro_rules! run_for_layout {
        ($instruction:ident) => {
            match left {
                Left::Rows(_) => run!($instruction,
                    [0 0, 1 0, 2 0, 3 0, 4 0, 5 0]
                    [0 1, 1 1, 2 1, 3 1, 4 1, 5 1]
                    [0 2, 1 2, 2 2, 3 2, 4 2, 5 2]
                    [0 3, 1 3, 2 3, 3 3, 4 3, 5 3]
                ),
                Left::Steps(_) => run!($instruction,
                    [0 0, 0 1, 0 2, 0 3, 1 0, 1 1]
                    [1 2, 1 3, 2 0, 2 1, 2 2, 2 3]
                    [3 0, 3 1, 3 2, 3 3, 4 0, 4 1]
                    [4 2, 4 3, 5 0, 5 1, 5 2, 5 3]
                ),
            }
        };
    }
    match instruction {
        Instruction::Fmla => run_for_layout!(Fmla),
        Instruction::Bfdot => run_for_layout!(Bfdot),
        Instruction::Sdot => run_for_layout!(Sdot),
    }
    for (sums, registers) in sums.iter_mut().zip(tile) {
        *sums = from_registers(sums.simd(), registers);
    }
}
