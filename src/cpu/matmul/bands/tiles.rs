//! Adds the product of a band and a panel to their totals.
#![expect(clippy::needless_range_loop, reason = "closures would not inherit the target features")]

use super::band::{BAND_ROWS, Band, Totals};
use super::format::Format;
#[cfg(target_arch = "aarch64")]
use super::panel::PANEL_COLUMNS;
use super::panel::Panel;
use super::word::Word;
use crate::cpu::matmul::dot::{Dot, Plain};
#[cfg(target_arch = "aarch64")]
use crate::cpu::matmul::neon;
use crate::cpu::matmul::pairs::{Pairs, with_pairs};
use crate::cpu::simd::{Simd, Stored, Vector, has_wide_tiles, vectorized};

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
            #[cfg(target_arch = "aarch64")]
            Self::Neon(dot) => in_tiles(dot.0, dot, band, panel, totals),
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
fn in_tiles<S: Simd, D: Dot>(simd: S, dot: D, band: &Band, panel: &Panel, totals: &mut Totals) {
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
            // AVX2 multiplies integers in several steps, which take more registers.
            if const { D::IS_INTEGER && cfg!(target_arch = "x86_64") } {
                tiles!(4, 1)
            } else {
                tiles!(6, 1)
            }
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
fn tile<S: Simd, D: Dot, const ROWS: usize, const SIDES: usize>(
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
        let words = 0..16.min(panel.words - 16 * chunk);
        #[cfg(target_arch = "aarch64")]
        let words = match D::NEON {
            Some(instruction) if const { ROWS == neon::ROWS && SIDES == 1 } => {
                let left = neon::Left::Rows(std::array::from_fn(|row| lines[row].as_ptr()));
                let right = steps.as_flattened().as_flattened()[16 * first_side..].as_ptr();
                let (count, sums) = (words.end / neon::STEPS, sums.as_flattened_mut());
                // SAFETY: `dot` proves the instruction, and both chunks are 16 steps deep.
                unsafe { neon::add_steps(instruction, sums, count, left, (right, PANEL_COLUMNS)) };
                count * neon::STEPS..words.end
            }
            _ => words,
        };
        for step in words {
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
                D::IS_INTEGER,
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
