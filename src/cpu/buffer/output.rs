//! Uninitialised output buffers that several threads fill at once.
//!
//! An [`Output`] is split once into [`Writer`]s that cannot overlap. A writer only appends, so
//! counting what was appended proves that the whole buffer is initialised.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicUsize;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType, Result, Storage, Tensor, WithDType, bail};
use half::{bf16, f16};

use super::memory::allocate;
use super::writer::{Region, Writer};
use crate::base::Operand;
use crate::cpu::simd::{Half, Real, Stored};
use crate::cpu::{JOB, pool};

/// Evaluates `$body` with `$data` bound to the vector inside a float `CpuStorage`.
macro_rules! with_floats {
    ($storage:expr, |$data:ident| $body:expr) => {
        match $storage {
            CpuStorage::F16($data) => $body,
            CpuStorage::BF16($data) => $body,
            CpuStorage::F32($data) => $body,
            CpuStorage::F64($data) => $body,
            _ => unreachable!("the op has checked its dtypes"),
        }
    };
}

/// A small result, rounded once to `dtype`.
pub(crate) fn storage_from(dtype: DType, values: impl IntoIterator<Item = f64>) -> Storage {
    fn collect<T: WithDType>(values: impl IntoIterator<Item = f64>) -> CpuStorage {
        T::to_cpu_storage_owned(values.into_iter().map(T::from_f64).collect())
    }
    Storage::Cpu(match dtype {
        DType::F16 => collect::<f16>(values),
        DType::BF16 => collect::<bf16>(values),
        DType::F32 => collect::<f32>(values),
        _ => collect::<f64>(values),
    })
}

/// `len` times `value`, in a float dtype.
pub(crate) fn filled(value: f64, len: usize, dtype: DType) -> Result<Storage> {
    fn fill<T: WithDType>(value: f64, len: usize) -> Result<Storage> {
        let (value, mut values) = (T::from_f64(value), allocate(len)?);
        let jobs = values.spare_capacity_mut()[..len].chunks_mut(JOB).collect();
        pool::run(len, jobs, &|_, part: &mut [MaybeUninit<T>]| part.fill(MaybeUninit::new(value)));
        // SAFETY: the jobs have written that many.
        unsafe { values.set_len(len) };
        Ok(Storage::Cpu(T::to_cpu_storage_owned(values)))
    }
    match dtype {
        DType::U8 => fill::<u8>(value, len),
        DType::I16 => fill::<i16>(value, len),
        _ if len == 1 => Ok(storage_from(dtype, [value])),
        DType::F16 => fill::<f16>(value, len),
        DType::BF16 => fill::<bf16>(value, len),
        DType::F32 => fill::<f32>(value, len),
        _ => fill::<f64>(value, len),
    }
}

pub(crate) struct Output {
    /// `None` for a gradient that nobody wants: its writers discard what they get.
    storage: Option<CpuStorage>,
    pub(in crate::cpu) dtype: DType,
    len: usize,
    written: AtomicUsize,
    /// Whether the storage has values already, which a writer may read before it replaces them.
    is_initialised: bool,
}

impl Output {
    pub fn new(dtype: DType, len: usize) -> Result<Self> {
        let storage = match dtype {
            DType::F16 => CpuStorage::F16(allocate(len)?),
            DType::BF16 => CpuStorage::BF16(allocate(len)?),
            DType::F32 => CpuStorage::F32(allocate(len)?),
            DType::F64 => CpuStorage::F64(allocate(len)?),
            _ => bail!("a kernel cannot produce {dtype:?}"),
        };
        Ok(Self { storage: Some(storage), ..Self::discarded(dtype, len) })
    }

    /// An output that replaces the `len` values of `storage`.
    pub fn over(storage: CpuStorage, len: usize) -> Self {
        assert_eq!(with_floats!(&storage, |data| data.len()), len);
        let dtype = storage.dtype();
        Self { storage: Some(storage), is_initialised: true, ..Self::discarded(dtype, len) }
    }

    pub fn like(tensor: &Tensor) -> Result<Self> {
        Self::new(tensor.dtype(), tensor.elem_count())
    }

    fn discarded(dtype: DType, len: usize) -> Self {
        Self { storage: None, dtype, len, written: AtomicUsize::new(0), is_initialised: false }
    }

    /// Room for the gradient of `input`, if that is wanted.
    pub fn gradient_of(input: &Operand) -> Result<Self> {
        Self::optional_gradient_of(Some(input), input)
    }

    /// The same for an input that may be absent, and otherwise has the size and dtype of `like`.
    pub fn optional_gradient_of(input: Option<&Operand>, like: &Operand) -> Result<Self> {
        match input.is_some_and(Operand::is_wanted) {
            true => Self::new(like.dtype(), like.elem_count()),
            false => Ok(Self::discarded(like.dtype(), like.elem_count())),
        }
    }

    /// One writer for each `size` consecutive elements.
    pub fn split<A: Stored>(&mut self, size: usize) -> Vec<Writer<'_, A>> {
        self.split_columns(1, self.len, size)
    }

    /// Sees the buffer as matrices of `rows` × `columns`, and gives each `width` columns of each
    /// matrix a writer, which fills them row by row.
    pub fn split_columns<A: Stored>(
        &mut self,
        rows: usize,
        columns: usize,
        width: usize,
    ) -> Vec<Writer<'_, A>> {
        let widths = (0..columns).step_by(width).map(|first| width.min(columns - first));
        self.split_grid(&[rows], &widths.collect::<Vec<_>>())
    }

    /// Sees the buffer as matrices whose rows are cut into `heights` and whose columns into `widths`,
    /// and gives each part a writer, in row-major order.
    pub fn split_grid<A: Stored>(
        &mut self,
        heights: &[usize],
        widths: &[usize],
    ) -> Vec<Writer<'_, A>> {
        let columns: usize = widths.iter().sum();
        assert!(self.len.is_multiple_of(heights.iter().sum::<usize>() * columns));
        assert!(!heights.contains(&0));
        *self.written.get_mut() = 0;
        let base =
            self.storage.as_mut().map(|data| with_floats!(data, |data| data.as_mut_ptr().cast()));
        let (mut writers, mut corner) = (Vec::new(), 0);
        for &rows in heights.iter().cycle() {
            if corner == self.len {
                break;
            }
            let mut first = corner;
            corner += rows * columns;
            for &width in widths {
                let shape = [rows, width, columns];
                // SAFETY: these regions lie side by side within the storage, which they borrow.
                let region = base.map(|base| unsafe {
                    Region::new(
                        (base, self.dtype, self.len),
                        first,
                        shape,
                        self.is_initialised,
                        &self.written,
                    )
                });
                writers.push(Writer::new(region));
                first += width;
            }
        }
        writers
    }

    /// For a kernel that does not write its parts in order, and vouches for them itself.
    pub fn scattered(&mut self) -> Scattered<'_> {
        let storage = self.storage.as_mut().expect("only gradients are discarded");
        let base = with_floats!(storage, |data| data.as_mut_ptr().cast());
        Scattered { base, dtype: self.dtype, len: self.len, output: PhantomData }
    }

    /// # Safety
    /// Every value has been written through [`scattered`](Self::scattered).
    pub unsafe fn finish_scattered(mut self) -> Storage {
        *self.written.get_mut() = self.len;
        self.finish()
    }

    /// The storage, unless it was discarded.
    pub fn finish_optional(mut self) -> Option<Storage> {
        let mut storage = self.storage.take()?;
        assert_eq!(*self.written.get_mut(), self.len, "a kernel left part of its output unwritten");
        // SAFETY: disjoint writers have appended `len` values in all.
        with_floats!(&mut storage, |data| unsafe { data.set_len(self.len) });
        Some(Storage::Cpu(storage))
    }

    /// The values of an output of the compute type.
    pub fn into_values<A: Real>(self) -> Vec<A> {
        let Storage::Cpu(mut storage) = self.finish() else {
            unreachable!("outputs are on the CPU")
        };
        let values: &mut Vec<A> = super::wide(&mut storage);
        std::mem::take(values)
    }

    pub fn finish(self) -> Storage {
        self.finish_optional().expect("only gradients are discarded")
    }
}

/// An [`Output`] that any thread may write anywhere.
pub(crate) struct Scattered<'a> {
    base: *mut u8,
    dtype: DType,
    len: usize,
    output: PhantomData<&'a mut Output>,
}

// SAFETY: whoever writes through it promises that no other thread has that part.
unsafe impl Sync for Scattered<'_> {}

impl Scattered<'_> {
    /// The first of `len` values from `start` on, in an output of type `T`.
    pub fn in_place<T: WithDType>(&self, start: usize, len: usize) -> *mut T {
        assert!(T::DTYPE == self.dtype && start + len <= self.len);
        self.base.cast::<T>().wrapping_add(start)
    }

    /// Writes `values` from `start` on, rounded if the output is of a half type.
    ///
    /// # Safety
    /// No other thread uses that part.
    pub unsafe fn write<A: Real>(&self, start: usize, values: &[A]) {
        use std::slice::from_raw_parts_mut;
        let len = values.len();
        // SAFETY: the caller's promise, and `in_place` checks the bounds and the type.
        unsafe {
            match self.dtype {
                DType::F16 => f16::narrow(
                    values,
                    from_raw_parts_mut(self.in_place::<f16>(start, len).cast(), len),
                ),
                DType::BF16 => bf16::narrow(
                    values,
                    from_raw_parts_mut(self.in_place::<bf16>(start, len).cast(), len),
                ),
                _ => self.in_place::<A>(start, len).copy_from_nonoverlapping(values.as_ptr(), len),
            }
        }
    }
}

/// The gradient of a small `input`, computed only if that is wanted.
pub(crate) fn gradient_from(input: &Operand, values: impl FnOnce() -> Vec<f64>) -> Option<Storage> {
    input.is_wanted().then(|| storage_from(input.dtype(), values()))
}
