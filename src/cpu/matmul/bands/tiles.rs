//! Adds the product of a band and a panel to their totals.
#![expect(clippy::needless_range_loop, reason = "closures would not inherit the target features")]

use super::band::{BAND_ROWS, Band};
use super::format::{Format, Line, Word};
use super::panel::Panel;
use crate::cpu::matmul::blocks::has_wide_tiles;
use crate::cpu::matmul::pairs::{Dot, Pairs, Plain, with_pairs};
#[cfg(target_arch = "x86_64")]
use crate::cpu::simd::int8::{Avx2Bytes, Vnni};
use crate::cpu::simd::{Real, Simd, Stored, Vector, vectorized};

/// The sums of a band and a panel.
pub(super) type Totals = [[Line; 2]; BAND_ROWS];

/// What the sums of a [`Dot`] are.
trait Sums: Dot {
    const ARE_INTEGERS: bool = false;
    /// What the instruction adds to each integer of the panel.
    const SHIFT: i32 = 0;
}

impl Sums for Plain {}
#[cfg(any(test, not(target_arch = "x86_64")))]
impl Sums for crate::cpu::matmul::pairs::Model {}
#[cfg(target_arch = "x86_64")]
impl Sums for crate::cpu::simd::intrinsics::Bf16Instructions {}

#[cfg(target_arch = "x86_64")]
impl Dot for Vnni {
    #[inline(always)]
    fn add<S: Simd, A: Real>(self, sums: Vector<S, A>, words: [Vector<S, A>; 2]) -> Vector<S, A> {
        self.add_shifted_quads(sums, words)
    }
}

#[cfg(target_arch = "x86_64")]
impl Sums for Vnni {
    const ARE_INTEGERS: bool = true;
    const SHIFT: i32 = 128;
}

#[cfg(target_arch = "x86_64")]
impl Dot for Avx2Bytes {
    #[inline(always)]
    fn add<S: Simd, A: Real>(self, sums: Vector<S, A>, words: [Vector<S, A>; 2]) -> Vector<S, A> {
        self.add_quads(sums, words)
    }
}

#[cfg(target_arch = "x86_64")]
impl Sums for Avx2Bytes {
    const ARE_INTEGERS: bool = true;
}

impl Format {
    /// Must be called within [`prepared`](Self::prepared).
    pub(super) fn add_product(self, band: &Band, panel: &Panel, totals: &mut Totals) {
        match self {
            Self::F32 => vectorized!(|simd| in_tiles(simd, Plain, band, panel, totals)),
            Self::Bf16(pairs) => {
                with_pairs!(pairs, f32, |simd, dot| in_tiles(simd, dot, band, panel, totals))
            }
            #[cfg(target_arch = "x86_64")]
            Self::Vnni(dot) => dot.0.vectorize(
                #[inline(always)]
                || in_tiles(dot.0, dot, band, panel, totals),
            ),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(dot) => dot.0.vectorize(
                #[inline(always)]
                || in_tiles(dot.0, dot, band, panel, totals),
            ),
            Self::Amx(amx, word) => {
                let sums = amx.multiply(word, band.chunks, panel.chunks);
                vectorized!(|simd| for row in 0..band.rows {
                    for side in 0..2 {
                        let sums = Vector::load_whole(simd, &sums[row][side]);
                        add_to(totals, [row, side], sums, word == Word::Int8, band, panel);
                    }
                })
            }
        }
    }

    /// Runs `work` with this thread's registers set up for the format.
    pub(super) fn prepared(self, work: impl FnOnce()) {
        let _tiles = match self {
            Self::Amx(amx, _) => amx.configure(),
            _ => None,
        };
        work()
    }
}

#[inline(always)]
fn in_tiles<S: Simd, D: Sums>(simd: S, dot: D, band: &Band, panel: &Panel, totals: &mut Totals) {
    let (sides, mut row) = (panel.columns.div_ceil(16), 0);
    macro_rules! tiles {
        ($rows:literal, $sides:literal) => {{
            for side in (0..sides).step_by($sides) {
                tile::<S, D, $rows, $sides>(simd, dot, [row, side], band, panel, totals);
            }
            row += $rows;
        }};
    }
    while row < band.rows {
        if const { !has_wide_tiles::<S>() } {
            // Integers take more registers for their steps.
            if const { D::ARE_INTEGERS } { tiles!(4, 1) } else { tiles!(6, 1) }
        } else if sides == 1 {
            tiles!(12, 1)
        } else if band.rows - row > 8 {
            tiles!(12, 2)
        } else {
            tiles!(4, 2)
        }
    }
}

/// The sums of so many rows and vectors stay in registers.
#[inline(always)]
fn tile<S: Simd, D: Sums, const ROWS: usize, const SIDES: usize>(
    simd: S,
    dot: D,
    [first_row, first_side]: [usize; 2],
    band: &Band,
    panel: &Panel,
    totals: &mut Totals,
) {
    assert!(first_row + ROWS <= BAND_ROWS && first_side + SIDES <= 2);
    let zero = Vector::<S, f32>::splat(simd, 0.0);
    let mut sums = [[zero; SIDES]; ROWS];
    if const { D::SHIFT != 0 } {
        for row in 0..ROWS {
            let excess = D::SHIFT.wrapping_mul(band.sums[first_row + row]);
            sums[row] =
                [Vector::repeat(simd, f32::from_bits(excess.wrapping_neg().cast_unsigned()));
                    SIDES];
        }
    }
    for (chunk, (lines, steps)) in band.chunks.iter().zip(panel.chunks).enumerate() {
        let lines = &lines[first_row..][..ROWS];
        for step in 0..16.min(panel.words - 16 * chunk) {
            let mut columns = [zero; SIDES];
            for side in 0..SIDES {
                columns[side] = Vector::load_whole(simd, &steps[step][first_side + side]);
            }
            for row in 0..ROWS {
                let factor = Vector::repeat(simd, lines[row][step]);
                for side in 0..SIDES {
                    sums[row][side] = dot.add(sums[row][side], [columns[side], factor]);
                }
            }
        }
    }
    // Indexing a copy lets the sums themselves stay in registers.
    let sums = std::hint::black_box(sums);
    for row in 0..ROWS {
        for side in 0..SIDES {
            add_to(
                totals,
                [first_row + row, first_side + side],
                sums[row][side],
                D::ARE_INTEGERS,
                band,
                panel,
            );
        }
    }
}

#[inline(always)]
fn add_to<S: Simd>(
    totals: &mut Totals,
    [row, side]: [usize; 2],
    sums: Vector<S, f32>,
    are_integers: bool,
    band: &Band,
    panel: &Panel,
) {
    let (simd, to) = (sums.simd(), &mut totals[row][side]);
    let total = Vector::load_whole(simd, to);
    if are_integers {
        let scaled = sums.integers_to_floats() * Vector::load_whole(simd, &panel.scales[side]);
        // Not fused, so that every instruction set gives the same bits.
        (scaled * Vector::repeat(simd, band.scales[row]) + total).store(to)
    } else {
        (total + sums).store(to)
    }
}
