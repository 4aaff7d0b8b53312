//! Reading a tensor through its strides: all of it in parallel, a part, or single values.

use std::mem::MaybeUninit;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, Layout, Result, Storage, StorageRef, Tensor, WithDType, bail};

use super::memory::{allocate, require_room};
use crate::base::{is_real, quantized};
use crate::cpu::simd::{Half, Real};
use crate::cpu::{JOB, pool};

/// The elements that `layout` shows of `storage`, in row-major order.
pub(super) fn gathered(storage: &CpuStorage, layout: &Layout) -> Result<CpuStorage> {
    match storage {
        CpuStorage::F16(all) => gather(all, layout),
        CpuStorage::BF16(all) => gather(all, layout),
        CpuStorage::F32(all) => gather(all, layout),
        CpuStorage::F64(all) => gather(all, layout),
        other => {
            // A broadcast view can be larger than memory, and Candle's copy would abort on it.
            require_room(layout.shape().elem_count(), other.dtype())?;
            other.to_dtype(layout, other.dtype())
        }
    }
}

fn gather<T: WithDType>(all: &[T], layout: &Layout) -> Result<CpuStorage> {
    let (len, axes) = (layout.shape().elem_count(), Axes::of(layout));
    let (row_len, stride) = axes.merged.last().copied().unwrap_or((1, 1));
    let mut values = allocate(len)?;
    let jobs = values.spare_capacity_mut()[..len].chunks_mut(JOB).collect();
    pool::run(len, jobs, &|job, mut rest: &mut [MaybeUninit<T>]| {
        let mut place = job * JOB;
        while !rest.is_empty() {
            let (run, later) = rest.split_at_mut((row_len - place % row_len).min(rest.len()));
            let from = &all[axes.position(place)..];
            match stride {
                0 => run.fill(MaybeUninit::new(from[0])),
                1 => drop(run.write_copy_of_slice(&from[..run.len()])),
                _ => (0..run.len()).for_each(|at| run[at] = MaybeUninit::new(from[at * stride])),
            }
            (place, rest) = (place + run.len(), later);
        }
    });
    // SAFETY: the jobs have written that many.
    unsafe { values.set_len(len) };
    Ok(T::to_cpu_storage_owned(values))
}

/// A layout in as few dimensions as describe it.
struct Axes {
    offset: usize,
    /// The length and the stride of each.
    merged: Vec<(usize, usize)>,
}

impl Axes {
    fn of(layout: &Layout) -> Self {
        let mut merged: Vec<(usize, usize)> = Vec::new();
        for (&len, &stride) in layout.dims().iter().zip(layout.stride()) {
            match merged.last_mut() {
                _ if len == 1 => {}
                Some(outer) if outer.1 == len * stride => *outer = (outer.0 * len, stride),
                _ => merged.push((len, stride)),
            }
        }
        Self { offset: layout.start_offset(), merged }
    }

    /// Where in the storage the element is that has this place in row-major order.
    fn position(&self, mut place: usize) -> usize {
        let Some(((_, first_stride), inner)) = self.merged.split_first() else {
            return self.offset;
        };
        let mut position = self.offset;
        for (len, stride) in inner.iter().rev() {
            position += place % len * stride;
            place /= len;
        }
        position + place * first_stride
    }
}

/// Reads parts of a float tensor in the compute type, with no copy of the rest.
pub(crate) struct Strided<'a> {
    storage: StorageRef<'a>,
    axes: Axes,
}

impl<'a> Strided<'a> {
    pub fn new(tensor: &'a Tensor) -> Result<Self> {
        quantized::require_floats(tensor)?;
        let (storage, layout) = tensor.storage_and_layout();
        if !matches!(*storage, Storage::Cpu(_)) {
            bail!("a CPU kernel got a tensor on another device")
        }
        Ok(Self { storage, axes: Axes::of(layout) })
    }

    fn data(&self) -> &CpuStorage {
        match &*self.storage {
            Storage::Cpu(data) => data,
            _ => unreachable!("`new` has checked the device"),
        }
    }

    /// The values from the first on, if the tensor is contiguous and of this type.
    pub fn in_place<A: Real>(&self) -> Option<&[A]> {
        let is_dense =
            matches!(self.axes.merged[..], [] | [(_, 1)]) && self.data().dtype() == A::DTYPE;
        is_dense.then(|| A::cpu_storage_as_slice(self.data()).ok()?.get(self.axes.offset..))?
    }

    /// Fills `to` with the values from `place` on, in row-major order.
    pub fn read<A: Real>(&self, mut place: usize, mut to: &mut [A]) {
        fn spaced<T: WithDType, A: Real>(from: &[T], stride: usize, to: &mut [A]) {
            let value = |at: usize| A::from_f64(from[at].to_f64());
            match stride {
                0 => to.fill(value(0)),
                _ => to.iter_mut().enumerate().for_each(|(at, to)| *to = value(at * stride)),
            }
        }
        let (row_len, stride) = self.axes.merged.last().copied().unwrap_or((1, 1));
        while !to.is_empty() {
            let in_row = if place < row_len { place } else { place % row_len };
            let (run, later) = to.split_at_mut((row_len - in_row).min(to.len()));
            let (first, len) = (self.axes.position(place), run.len());
            match (self.data(), stride) {
                (CpuStorage::F16(all), 1) => Half::widen(&all[first..][..len], run),
                (CpuStorage::BF16(all), 1) => Half::widen(&all[first..][..len], run),
                (CpuStorage::F16(all), _) => spaced(&all[first..], stride, run),
                (CpuStorage::BF16(all), _) => spaced(&all[first..], stride, run),
                (data, _) => {
                    let all = A::cpu_storage_as_slice(data).expect("the op has checked its dtypes");
                    match stride {
                        1 => run.copy_from_slice(&all[first..][..len]),
                        _ => spaced(&all[first..], stride, run),
                    }
                }
            }
            (place, to) = (place + len, later);
        }
    }
}

/// Reads single values of a tensor, with no copy of the rest.
pub(crate) struct Elementwise<'a> {
    storage: StorageRef<'a>,
    axes: Axes,
}

impl<'a> Elementwise<'a> {
    /// `None` unless the tensor is on the CPU, and has numbers or indices of a type that the crate takes.
    pub fn of(tensor: &'a Tensor) -> Option<Self> {
        let has_floats = is_real(tensor.dtype()) && quantized::type_of(tensor).is_none();
        (tensor.device().is_cpu() && (has_floats || tensor.dtype().is_int())).then(|| {
            let (storage, layout) = tensor.storage_and_layout();
            Self { storage, axes: Axes::of(layout) }
        })
    }

    /// The value that has this place in row-major order.
    pub fn at(&self, place: usize) -> f64 {
        let position = self.axes.position(place);
        match &*self.storage {
            Storage::Cpu(CpuStorage::F16(all)) => all[position].into(),
            Storage::Cpu(CpuStorage::BF16(all)) => all[position].into(),
            Storage::Cpu(CpuStorage::F32(all)) => all[position].into(),
            Storage::Cpu(CpuStorage::F64(all)) => all[position],
            Storage::Cpu(CpuStorage::U8(all)) => all[position].into(),
            Storage::Cpu(CpuStorage::U32(all)) => all[position].into(),
            Storage::Cpu(CpuStorage::I16(all)) => all[position].into(),
            Storage::Cpu(CpuStorage::I32(all)) => all[position].into(),
            Storage::Cpu(CpuStorage::I64(all)) => all[position] as f64,
            _ => unreachable!("`of` has checked the device and the dtype"),
        }
    }
}
