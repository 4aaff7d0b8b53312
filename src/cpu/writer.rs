//! Appending values of the compute type to one part of an output.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType};
use half::{bf16, f16};

use super::halves::Half;
use super::input::Input;
use super::intrinsics::copy;
use super::output::with_floats;
use super::vector::Real;

/// Short rows of a half type are rounded this many values at a time.
const STAGED: usize = 512;

static ZEROS: [u8; 4096] = [0; 4096];

/// The part of an output that one writer fills.
pub(super) struct Tile<'a> {
    base: *mut u8,
    dtype: DType,
    next: usize,
    left_in_row: usize,
    rows_left: usize,
    width: usize,
    gap: usize,
    size: usize,
    written: &'a AtomicUsize,
}

// SAFETY: no two tiles overlap, and each borrows its output.
unsafe impl Send for Tile<'_> {}

impl<'a> Tile<'a> {
    /// `rows` × `width` values from `first` on, in rows that start `columns` apart. Once they are
    /// all written, their number is added to `written`.
    ///
    /// # Safety
    /// That part of `base`, an array of `dtype`, is this tile's alone to write for `'a`.
    pub unsafe fn new(
        (base, dtype): (*mut u8, DType),
        first: usize,
        [rows, width, columns]: [usize; 3],
        written: &'a AtomicUsize,
    ) -> Self {
        Self {
            base,
            dtype,
            next: first,
            left_in_row: width,
            rows_left: rows - 1,
            width,
            gap: columns - width,
            size: rows * width,
            written,
        }
    }

    /// Where the next `len` values go. They may not span two rows.
    #[inline]
    fn room(&self, len: usize) -> *mut u8 {
        assert!(len <= self.left_in_row, "a kernel wrote past its part of the output");
        self.base.wrapping_add(self.next * self.dtype.size_in_bytes())
    }

    #[inline]
    fn advance(&mut self, len: usize) {
        self.next += len;
        self.left_in_row -= len;
        if self.left_in_row == 0 && len > 0 {
            if self.rows_left == 0 {
                self.written.fetch_add(self.size, Ordering::Relaxed);
            } else {
                self.rows_left -= 1;
                self.left_in_row = self.width;
                self.next += self.gap;
            }
        }
    }

    fn append<A: Real>(&mut self, values: &[A]) {
        fn narrow<H: Half, A: Real>(values: &[A], to: *mut u8) {
            // SAFETY: `to` is this tile's room for that many values of type `H`.
            let to = unsafe {
                std::slice::from_raw_parts_mut(to.cast::<MaybeUninit<H>>(), values.len())
            };
            H::narrow(values, to);
        }
        let to = self.room(values.len());
        match self.dtype {
            DType::F16 if !A::IS_DOUBLE => narrow::<f16, A>(values, to),
            DType::BF16 if !A::IS_DOUBLE => narrow::<bf16, A>(values, to),
            // SAFETY: `Writer::new` has checked that the remaining dtype is `A`.
            _ => unsafe { copy(values, to) },
        }
        self.advance(values.len());
    }
}

/// Takes values in the compute type, and rounds them if its output is of a half type.
///
/// Sweeps write into an open window, so that a short row costs only a comparison and an addition.
/// The window lies in the output if that is of the compute type, and otherwise in `staging`.
pub(crate) struct Writer<'a, A> {
    tile: Option<Tile<'a>>,
    staging: Vec<A>,
    keeps: bool,
    window: *mut A,
    window_len: usize,
    filled: usize,
}

// SAFETY: the window lies in the writer's own tile or vector.
unsafe impl<A: Send> Send for Writer<'_, A> {}

impl<'a, A: Real> Writer<'a, A> {
    /// Without a tile, the writer discards what it gets.
    pub(super) fn new(tile: Option<Tile<'a>>) -> Self {
        assert!(tile.as_ref().is_none_or(|tile| crate::op::compute_dtype(tile.dtype) == A::DTYPE));
        let window = std::ptr::dangling_mut();
        Self { tile, staging: Vec::new(), keeps: false, window, window_len: 0, filled: 0 }
    }

    /// A writer that collects its values in memory of its own.
    pub fn buffer() -> Self {
        Self { keeps: true, ..Self::new(None) }
    }

    pub fn buffered(&mut self) -> &mut Vec<A> {
        assert!(self.keeps);
        self.close();
        &mut self.staging
    }

    pub fn is_wanted(&self) -> bool {
        self.keeps || self.tile.is_some()
    }

    pub fn append(&mut self, values: &[A]) {
        self.close();
        match &mut self.tile {
            Some(tile) => tile.append(values),
            None if self.keeps => self.staging.extend_from_slice(values),
            None => {}
        }
    }

    pub fn append_zeros(&mut self, len: usize) {
        self.close();
        let Some(tile) = &mut self.tile else { return self.append(&vec![A::default(); len]) };
        let (to, bytes) = (tile.room(len), len * tile.dtype.size_in_bytes());
        for at in (0..bytes).step_by(ZEROS.len()) {
            // SAFETY: the tile has room for `len` values, and zero bits are zero in every float type.
            unsafe { copy(&ZEROS[..ZEROS.len().min(bytes - at)], to.add(at)) };
        }
        tile.advance(len);
    }

    /// Appends part of an input, bit for bit if the dtypes are the same.
    pub fn append_from(&mut self, input: &Input, start: usize, len: usize) {
        self.close();
        match (&mut self.tile, input.data()) {
            (Some(tile), Some((data, offset))) if data.dtype() == tile.dtype => {
                with_floats!(data, |data| {
                    let from = &data[offset + start..][..len];
                    // SAFETY: the tile has room for `len` values of this type.
                    unsafe { copy(from, tile.room(len)) };
                });
                tile.advance(len);
            }
            _ => self.append(input.read(start, len, &mut Vec::new())),
        }
    }

    /// Where the next value goes in the output, and its size, for prefetching.
    pub(super) fn address(&self) -> (*const u8, usize) {
        self.tile.as_ref().map_or((std::ptr::null(), 0), |tile| {
            (tile.room(0).cast_const(), tile.dtype.size_in_bytes())
        })
    }

    /// Room for `len` values, which `commit` appends.
    #[inline(always)]
    pub(super) fn reserve(&mut self, len: usize) -> *mut A {
        if len > self.window_len - self.filled {
            self.open(len);
        }
        self.window.wrapping_add(self.filled)
    }

    /// # Safety
    /// The room that `reserve(len)` has just given is initialised.
    #[inline(always)]
    pub(super) unsafe fn commit(&mut self, len: usize) {
        self.filled += len;
        if self.filled == self.window_len {
            self.close();
        }
    }

    /// Opens a window of at least `len` values. It never passes the end of a row of the tile, so the
    /// last commit closes it.
    fn open(&mut self, len: usize) {
        self.close();
        (self.window, self.window_len) = match &self.tile {
            Some(tile) if tile.dtype == A::DTYPE => (tile.room(len).cast(), tile.left_in_row),
            tile => {
                let len =
                    len.max(tile.as_ref().map_or(STAGED, |tile| tile.left_in_row.min(STAGED)));
                self.staging.reserve(len + A::LANES);
                let spare = self.staging.spare_capacity_mut().as_mut_ptr().cast::<A>();
                let padding = if self.keeps { 0 } else { spare.align_offset(64).min(A::LANES) };
                (spare.wrapping_add(padding), len)
            }
        };
    }

    fn close(&mut self) {
        let filled = std::mem::take(&mut self.filled);
        self.window_len = 0;
        match &mut self.tile {
            _ if filled == 0 => {}
            Some(tile) if tile.dtype == A::DTYPE => tile.advance(filled),
            // SAFETY: that much of the window has been committed.
            Some(tile) => tile.append(unsafe { std::slice::from_raw_parts(self.window, filled) }),
            // SAFETY: likewise, and the window starts at the end of the vector.
            None if self.keeps => unsafe { self.staging.set_len(self.staging.len() + filled) },
            None => {}
        }
    }
}
