//! Where the totals of a band start from, and where they go.
#![expect(clippy::needless_range_loop, reason = "a row is found in each of the panels")]

use std::mem::MaybeUninit;

use half::f16;

use super::band::{BAND_ROWS, Totals};
use super::panel::PANEL_COLUMNS;
use crate::cpu::matmul::target::{Addend, Target};
use crate::cpu::simd::intrinsics::prefetch;
use crate::cpu::simd::{Half, Stored, Vector, vectorized};

pub(super) struct Output<'a> {
    pub target: Target<f32>,
    pub addend: Addend<'a, f32>,
    pub scale: f32,
    pub shape: [usize; 2],
}

impl Output<'_> {
    /// How many rows of a band from `row` on exist.
    fn rows_from(&self, row: usize) -> usize {
        BAND_ROWS.min(self.shape[0] - row)
    }

    /// Sets the totals of neighbouring panels, from this corner on, to the addend.
    ///
    /// # Safety
    /// If the target is the addend, that part of it is initialised, and no other thread writes it.
    pub unsafe fn start(&self, [row, column]: [usize; 2], panels: &mut [Totals]) {
        let (rows, columns) = (self.rows_from(row), self.shape[1]);
        if let Addend::Nothing = self.addend {
            return panels.as_flattened_mut().as_flattened_mut().as_flattened_mut().fill(0.0);
        }
        for at in 0..rows {
            let len = (panels.len() * PANEL_COLUMNS).min(columns - column);
            let values = match (self.addend, self.target) {
                (Addend::EachRow(bias), _) => &bias[column..][..len],
                // SAFETY: the caller's promise.
                (_, Target::Wide(first)) => unsafe {
                    std::slice::from_raw_parts(first.add((row + at) * columns + column), len)
                },
                _ => unreachable!("only a wide target is added to"),
            };
            vectorized!(|simd| for (line, values) in values.chunks(16).enumerate() {
                Vector::load(simd, values).store(&mut panels[line / 2][at][line % 2]);
            });
        }
    }

    /// Starts to fetch the lines that one panel's totals will go to.
    pub fn prefetch(&self, [row, column]: [usize; 2]) {
        let (first, size) = match self.target {
            Target::Wide(first) => (first.cast::<u8>(), 4),
            Target::F16(first) => (first.cast(), 2),
            Target::BF16(first) => (first.cast(), 2),
        };
        for row in row..row + self.rows_from(row) {
            let start = first.wrapping_add((row * self.shape[1] + column) * size);
            prefetch(start);
            prefetch(start.wrapping_add(PANEL_COLUMNS * size - 1));
        }
    }

    /// # Safety
    /// The part of the target that these totals cover is this call's to write.
    pub unsafe fn store(&self, corner: [usize; 2], panels: &[Totals]) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.target {
                Target::Wide(first) => self.store_as(first, corner, panels),
                Target::BF16(first) => self.store_as(first, corner, panels),
                Target::F16(first) => self.store_f16(first, corner, panels),
            }
        }
    }

    /// # Safety
    /// As for [`store`](Self::store).
    unsafe fn store_as<T: Stored<Real = f32>>(
        &self,
        first: *mut T,
        [row, column]: [usize; 2],
        panels: &[Totals],
    ) {
        let len = (panels.len() * PANEL_COLUMNS).min(self.shape[1] - column);
        vectorized!(|simd| for at in 0..self.rows_from(row) {
            for line in 0..len.div_ceil(16) {
                let (sums, count) = (
                    Vector::load_whole(simd, &panels[line / 2][at][line % 2])
                        * f64::from(self.scale),
                    len - 16 * line,
                );
                // SAFETY: the caller's promise.
                unsafe {
                    let to = first.add((row + at) * self.shape[1] + column + 16 * line);
                    if count < 16 { T::write_prefix(sums, to, count) } else { T::write(sums, to) }
                }
            }
        })
    }

    /// # Safety
    /// As for [`store`](Self::store).
    unsafe fn store_f16(&self, first: *mut f16, [row, column]: [usize; 2], panels: &[Totals]) {
        let len = (panels.len() * PANEL_COLUMNS).min(self.shape[1] - column);
        for at in 0..self.rows_from(row) {
            let start = (row + at) * self.shape[1] + column;
            // SAFETY: the caller's promise.
            let to = unsafe {
                std::slice::from_raw_parts_mut(first.add(start).cast::<MaybeUninit<f16>>(), len)
            };
            for (line, to) in to.chunks_mut(16).enumerate() {
                let values = panels[line / 2][at][line % 2].map(|total| total * self.scale);
                f16::narrow(&values[..to.len()], to);
            }
        }
    }
}
