//! Appending values to one part of an output.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::{DType, WithDType};
use half::{bf16, f16};

use super::reader::{Elements, Reader};
use super::scratch::to_cache_line;
use crate::base::compute_dtype;
use crate::cpu::fits_cache;
use crate::cpu::simd::intrinsics::copy;
use crate::cpu::simd::{Half, Stored};

/// Short rows of a half type are rounded this many values at a time.
const STAGED: usize = 512;

static ZEROS: [u8; 4096] = [0; 4096];

/// The part of an output that one writer fills.
pub(super) struct Region<'a> {
    base: *mut u8,
    dtype: DType,
    next: usize,
    left_in_row: usize,
    rows_left: usize,
    width: usize,
    gap: usize,
    size: usize,
    fits_cache: bool,
    is_initialised: bool,
    written: &'a AtomicUsize,
}

// SAFETY: no two regions overlap, and each borrows its output.
unsafe impl Send for Region<'_> {}

impl<'a> Region<'a> {
    /// `rows` × `width` values from `first` on, in rows that start `columns` apart. Once they are
    /// all written, their number is added to `written`.
    ///
    /// # Safety
    /// That part of `base`, an array of `len` values of `dtype`, is this region's alone to write for `'a`,
    /// and `is_initialised` is true only if it is.
    pub unsafe fn new(
        (base, dtype, len): (*mut u8, DType, usize),
        first: usize,
        [rows, width, columns]: [usize; 3],
        is_initialised: bool,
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
            fits_cache: fits_cache(len),
            is_initialised,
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

    #[inline]
    fn copy<T: WithDType>(&mut self, values: &[T]) {
        assert!(T::DTYPE == self.dtype);
        // SAFETY: the region has room for that many values of this type.
        unsafe { self.copy_bytes(values, self.room(values.len())) };
        self.advance(values.len());
    }

    /// # Safety
    /// `to` is valid for writes of as many bytes as `values` has.
    unsafe fn copy_bytes<T>(&self, values: &[T], to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.fits_cache {
                true => to.copy_from_nonoverlapping(values.as_ptr().cast(), size_of_val(values)),
                false => copy(values, to),
            }
        }
    }

    fn narrow<H: Half + WithDType, A: Stored>(&mut self, values: &[A]) {
        assert!(H::DTYPE == self.dtype);
        let to = self.room(values.len()).cast::<MaybeUninit<H>>();
        // SAFETY: the region has room for that many values of this type.
        H::narrow(values, unsafe { std::slice::from_raw_parts_mut(to, values.len()) });
        self.advance(values.len());
    }

    #[inline]
    fn append<A: Stored>(&mut self, values: &[A]) {
        match self.dtype {
            DType::F16 if A::IS_SINGLE => self.narrow::<f16, A>(values),
            DType::BF16 if A::IS_SINGLE => self.narrow::<bf16, A>(values),
            _ => self.copy(values),
        }
    }
}

/// Takes values of its output's type, or of the compute type, which it rounds.
///
/// Sweeps write into an open window, so that a short row costs only a comparison and an addition.
/// The window lies in the output if nothing needs rounding, and otherwise in `staging`.
pub(crate) struct Writer<'a, A: Stored> {
    region: Option<Region<'a>>,
    staging: Vec<A>,
    unrounded: Vec<A::Real>,
    keeps: bool,
    window: *mut A,
    window_len: usize,
    filled: usize,
}

// SAFETY: the window lies in the writer's own region or vector.
unsafe impl<A: Stored> Send for Writer<'_, A> {}

impl<'a, A: Stored> Writer<'a, A> {
    /// Without a region, the writer discards what it gets.
    pub(super) fn new(region: Option<Region<'a>>) -> Self {
        assert!(region.as_ref().is_none_or(|region| {
            [region.dtype, compute_dtype(region.dtype)].contains(&A::DTYPE)
        }));
        let window = std::ptr::dangling_mut();
        Self {
            region,
            staging: Vec::new(),
            unrounded: Vec::new(),
            keeps: false,
            window,
            window_len: 0,
            filled: 0,
        }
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
        self.keeps || self.region.is_some()
    }

    #[inline]
    pub fn append(&mut self, values: &[A]) {
        self.close();
        match &mut self.region {
            Some(region) => region.append(values),
            None if self.keeps => self.staging.extend_from_slice(values),
            None => {}
        }
    }

    pub fn append_zeros(&mut self, len: usize) {
        self.close();
        let Some(region) = &mut self.region else { return self.append(&vec![A::zero(); len]) };
        let (to, bytes) = (region.room(len), len * region.dtype.size_in_bytes());
        for at in (0..bytes).step_by(ZEROS.len()) {
            // SAFETY: the region has room for `len` values, and zero bits are zero in every float type.
            unsafe { region.copy_bytes(&ZEROS[..ZEROS.len().min(bytes - at)], to.add(at)) };
        }
        region.advance(len);
    }

    /// Appends part of an input, bit for bit if the dtypes are the same.
    #[inline]
    pub fn append_from(&mut self, input: &mut Reader<A>, start: usize, len: usize) {
        self.close();
        match (&mut self.region, input.elements) {
            (Some(region), Elements::F16(halves)) if region.dtype == DType::F16 => {
                region.copy(&halves[start..][..len])
            }
            (Some(region), Elements::BF16(halves)) if region.dtype == DType::BF16 => {
                region.copy(&halves[start..][..len])
            }
            _ => self.append(input.read(start, len)),
        }
    }

    /// Fills `old` with the values that the next appends will replace.
    pub(in crate::cpu) fn read_ahead(&mut self, old: &mut [A]) {
        self.close();
        let region =
            self.region.as_ref().filter(|region| region.is_initialised && region.dtype == A::DTYPE);
        let from = region.expect("the output was made over a storage of this type").room(old.len());
        // SAFETY: that many initialised values lie there, and only this writer can reach them.
        old.copy_from_slice(unsafe { std::slice::from_raw_parts(from.cast(), old.len()) });
    }

    /// Working room for `len` values of the compute type.
    #[inline(always)]
    pub(in crate::cpu) fn unrounded(&mut self, len: usize) -> *mut A::Real {
        self.unrounded.reserve(len + A::LANES);
        let first = self.unrounded.as_mut_ptr();
        first.wrapping_add(to_cache_line(first))
    }

    /// Room for `len` values, which `commit` appends.
    #[inline(always)]
    pub(in crate::cpu) fn reserve(&mut self, len: usize) -> *mut A {
        if len > self.window_len - self.filled {
            self.open(len);
        }
        self.window.wrapping_add(self.filled)
    }

    /// # Safety
    /// The room that `reserve(len)` has just given is initialised.
    #[inline(always)]
    pub(in crate::cpu) unsafe fn commit(&mut self, len: usize) {
        self.filled += len;
        if self.filled == self.window_len {
            self.close();
        }
    }

    /// Opens a window of at least `len` values. It never passes the end of a row of the region, so the
    /// last commit closes it.
    fn open(&mut self, len: usize) {
        self.close();
        (self.window, self.window_len) = match &self.region {
            Some(region) if region.dtype == A::DTYPE => {
                (region.room(len).cast(), region.left_in_row)
            }
            None if self.keeps => {
                self.staging.reserve(len);
                let spare = self.staging.spare_capacity_mut();
                (spare.as_mut_ptr().cast(), spare.len())
            }
            region => {
                let len = len
                    .max(region.as_ref().map_or(STAGED, |region| region.left_in_row.min(STAGED)));
                self.staging.reserve(len + A::LANES);
                let first = self.staging.as_mut_ptr();
                (first.wrapping_add(to_cache_line(first)), len)
            }
        };
    }

    #[inline]
    fn close(&mut self) {
        self.window_len = 0;
        if self.filled > 0 {
            self.flush();
        }
    }

    fn flush(&mut self) {
        let filled = std::mem::take(&mut self.filled);
        match &mut self.region {
            Some(region) if region.dtype == A::DTYPE => region.advance(filled),
            Some(region) => {
                // SAFETY: that much of the window has been committed.
                region.append(unsafe { std::slice::from_raw_parts(self.window, filled) })
            }
            // SAFETY: likewise, and the window starts at the end of the vector.
            None if self.keeps => unsafe { self.staging.set_len(self.staging.len() + filled) },
            None => {}
        }
    }
}
