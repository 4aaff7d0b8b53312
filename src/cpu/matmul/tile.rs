//! The innermost loop of a matrix product: a tile of sums that stays in registers.

use super::dot::Dot;
#[cfg(target_arch = "aarch64")]
use super::neon;
use crate::cpu::simd::intrinsics::{load_prefix, prefetch, store_prefix};
use crate::cpu::simd::{Real, Simd, Vector, is_sse2};

/// With a tile's width, this many rows of sums take three quarters of the registers of AVX2,
/// AVX-512 or NEON.
pub(super) const TILE_ROWS: usize = 6;

/// Rows that start `stride` values apart.
#[derive(Clone, Copy)]
pub(super) struct Grid<A> {
    pub first: *mut A,
    pub stride: usize,
}

/// Where a product goes, and what is added to it.
#[derive(Clone, Copy)]
pub(super) struct Destination<A> {
    pub to: Grid<A>,
    pub addend: Option<Grid<A>>,
}

impl<A> Grid<A> {
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut A {
        self.first.wrapping_add(row * self.stride + column)
    }
}

impl<A: Copy> Destination<A> {
    /// The part from this row and column on.
    #[inline(always)]
    pub fn part(self, row: usize, column: usize) -> Self {
        let part = |grid: Grid<A>| Grid { first: grid.at(row, column), ..grid };
        Self { to: part(self.to), addend: self.addend.map(part) }
    }

    /// The destination for further terms, once the first are written.
    #[inline(always)]
    pub fn continued(self) -> Self {
        Self { addend: Some(self.to), ..self }
    }
}

/// The sums of a tile that is `VECTORS` wide.
pub(super) struct Tile<S: Simd, A: Real, const VECTORS: usize, const ROWS: usize = TILE_ROWS>(
    [[Vector<S, A>; VECTORS]; ROWS],
);

#[expect(clippy::needless_range_loop, reason = "closures would not inherit the target features")]
impl<S: Simd, A: Real, const VECTORS: usize, const ROWS: usize> Tile<S, A, VECTORS, ROWS> {
    /// Starts to fetch the lines that a tile at `destination` will write.
    #[inline(always)]
    pub fn prefetch(destination: Destination<A>) {
        for row in 0..ROWS {
            for vector in 1..=VECTORS {
                prefetch(destination.to.at(row, vector * A::LANES - 1));
            }
        }
    }

    /// The product of `depth` columns of `sliver`, which lie `step` apart, with as many rows of
    /// `panel`, which start `width` apart. A `step` of `ROWS` means that the rows lie side by side.
    #[inline(always)]
    pub fn product<D: Dot>(
        simd: S,
        dot: D,
        depth: usize,
        (sliver, step): ([&[A]; ROWS], usize),
        (panel, width): (&[A], usize),
    ) -> Self {
        for row in sliver {
            assert!((depth - 1) * step < row.len());
        }
        assert!((depth - 1) * width + VECTORS * A::LANES <= panel.len());
        let zero = Vector::splat(simd, 0.0);
        let (mut sums, mut at) = ([[zero; VECTORS]; ROWS], 0);
        macro_rules! panel_row {
            ($at:expr) => {{
                let mut loaded = [zero; VECTORS];
                for vector in 0..VECTORS {
                    let start = $at * width + vector * A::LANES;
                    // SAFETY: the position is below `depth`, so the assertions cover this.
                    let values = unsafe { panel.get_unchecked(start..start + A::LANES) };
                    loaded[vector] = Vector::load_whole(simd, values);
                }
                loaded
            }};
        }
        macro_rules! factor {
            ($row:expr, $at:expr) => {{
                // SAFETY: likewise.
                let factor = unsafe { *sliver[$row].get_unchecked($at * step) };
                Vector::repeat(simd, factor)
            }};
        }
        macro_rules! add_term {
            () => {
                let loaded = panel_row!(at);
                for row in 0..ROWS {
                    let factor = factor!(row, at);
                    for vector in 0..VECTORS {
                        sums[row][vector] = dot.add(sums[row][vector], [loaded[vector], factor]);
                    }
                }
                at += 1;
            };
        }
        #[cfg(target_arch = "aarch64")]
        if const { A::IS_SINGLE && VECTORS == 1 && ROWS == neon::ROWS }
            && let Some(instruction) = D::NEON
        {
            assert!(step == 1 || step == ROWS && depth * ROWS <= sliver[0].len());
            let left = match step {
                1 => neon::Left::Rows(std::array::from_fn(|row| sliver[row].as_ptr())),
                _ => neon::Left::Steps(sliver[0].as_ptr()),
            };
            let (count, sums) = (depth / neon::STEPS, sums.as_flattened_mut());
            // SAFETY: `dot` proves the instruction, and the assertions cover those steps.
            unsafe { neon::add_steps(instruction, sums, count, left, (panel.as_ptr(), width)) };
            at = count * neon::STEPS;
        }
        if const { D::IS_PLAIN && is_sse2::<S>() } {
            // Each product is rounded here. Adding two at a time makes up for it, by rounding the sums half as often.
            for _ in 0..depth / 2 {
                let (first, second) = (panel_row!(at), panel_row!(at + 1));
                for row in 0..ROWS {
                    let (a, b) = (factor!(row, at), factor!(row, at + 1));
                    for vector in 0..VECTORS {
                        let pair = first[vector] * a + second[vector] * b;
                        sums[row][vector] = sums[row][vector] + pair;
                    }
                }
                at += 2;
            }
        } else {
            for _ in 0..(depth - at) / 4 {
                add_term!();
                add_term!();
                add_term!();
                add_term!();
            }
        }
        while at < depth {
            add_term!();
        }
        Self(sums)
    }

    /// Writes as much of the tile as lies within `rows` × `columns`, which reaches its last vector.
    ///
    /// # Safety
    /// That much of `destination` is this call's to write, and its addend is initialised.
    #[inline(always)]
    pub unsafe fn store(
        self,
        [rows, columns]: [usize; 2],
        Destination { to, addend }: Destination<A>,
    ) {
        let simd = self.0[0][0].simd();
        // SAFETY: both loops stay within `rows` × `columns`.
        unsafe {
            if rows >= ROWS && columns >= VECTORS * A::LANES {
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        let (mut sum, column) = (self.0[row][vector], vector * A::LANES);
                        if let Some(addend) = addend {
                            let old = std::slice::from_raw_parts(addend.at(row, column), A::LANES);
                            sum = sum + Vector::load_whole(simd, old);
                        }
                        A::write(sum, to.at(row, column));
                    }
                }
                return;
            }
            // Indexing a copy lets the sums themselves stay in registers.
            let sums = std::hint::black_box(self.0);
            for row in 0..rows.min(ROWS) {
                for vector in 0..VECTORS {
                    let (mut sum, column) = (sums[row][vector], vector * A::LANES);
                    let count = A::LANES.min(columns - column);
                    if let Some(addend) = addend {
                        let old = std::slice::from_raw_parts(addend.at(row, column), count);
                        sum = sum + load_prefix(simd, old);
                    }
                    store_prefix(sum, to.at(row, column), count);
                }
            }
        }
    }
}
