//! Reading a tensor of any layout and float dtype as slices of the compute type.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, Result, Storage, StorageRef, Tensor, bail};

use super::halves::Half;
use super::intrinsics::prefetch;
use super::output::{Output, allocate, with_floats};
use super::vector::Real;
use super::walk::Walk;
use crate::op::compute_dtype;

/// A tensor's elements in row-major order: borrowed if it is contiguous, copied if not.
pub(crate) struct Input<'a> {
    source: Source<'a>,
    offset: usize,
}

enum Source<'a> {
    Borrowed(StorageRef<'a>),
    Copied(CpuStorage),
    Absent,
}

impl<'a> Input<'a> {
    pub fn new(tensor: &'a Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        let Storage::Cpu(data) = &*storage else {
            bail!("a CPU kernel got a tensor on another device")
        };
        if layout.is_contiguous() {
            return Ok(Self { offset: layout.start_offset(), source: Source::Borrowed(storage) });
        }
        // A broadcast view can be larger than memory, and Candle's copy would abort on it.
        allocate::<u8>(tensor.elem_count().saturating_mul(tensor.dtype().size_in_bytes()))?;
        Ok(Self { source: Source::Copied(data.to_dtype(layout, tensor.dtype())?), offset: 0 })
    }

    /// An absent input reads as empty slices.
    pub fn absent() -> Self {
        Self { source: Source::Absent, offset: 0 }
    }

    pub fn optional(tensor: Option<&'a Tensor>) -> Result<Self> {
        tensor.map_or(Ok(Self::absent()), Self::new)
    }

    pub fn is_present(&self) -> bool {
        !matches!(self.source, Source::Absent)
    }

    /// The storage, and the position in it of the first element.
    pub(super) fn data(&self) -> Option<(&CpuStorage, usize)> {
        match &self.source {
            Source::Borrowed(storage) => match &**storage {
                Storage::Cpu(data) => Some((data, self.offset)),
                _ => None,
            },
            Source::Copied(data) => Some((data, 0)),
            Source::Absent => None,
        }
    }

    /// All `len` elements. Half types are widened into `staging`, in parallel.
    pub fn read_all<'s, A: Real>(&'s self, len: usize, staging: &'s mut Vec<A>) -> Result<&'s [A]> {
        if self.data().is_none_or(|(data, _)| data.dtype() == A::DTYPE) {
            return Ok(self.read(0, len, staging));
        }
        let mut wide = Output::new(A::DTYPE, len)?;
        Walk::elements(len).run::<A, (), 1, 1>([self], [&mut wide], |block, [wide], _| {
            wide.append(block.inputs[0])
        });
        *staging = wide.into_values();
        Ok(staging)
    }

    /// Starts to fetch `len` elements from `start` on, which need not exist.
    #[inline]
    pub fn prefetch(&self, start: usize, len: usize) {
        if let Some((data, offset)) = self.data() {
            with_floats!(data, |data| {
                let from = data.as_ptr().wrapping_add(offset + start);
                (0..len)
                    .step_by(64 / size_of_val(&data[0]))
                    .for_each(|at| prefetch(from.wrapping_add(at)));
            })
        }
    }

    /// `len` elements from `start` on. Half types are widened into `staging`.
    pub fn read<'s, A: Real>(
        &'s self,
        start: usize,
        len: usize,
        staging: &'s mut Vec<A>,
    ) -> &'s [A] {
        fn widened<'s, H: Half, A: Real>(halves: &[H], staging: &'s mut Vec<A>) -> &'s [A] {
            if staging.len() < halves.len() + A::LANES {
                staging.resize(halves.len() + A::LANES, A::default());
            }
            let start = staging.as_ptr().align_offset(64).min(A::LANES);
            let aligned = &mut staging[start..][..halves.len()];
            H::widen(halves, aligned);
            aligned
        }
        let Some((data, offset)) = self.data() else { return &[] };
        let range = offset + start..offset + start + len;
        match data {
            CpuStorage::F16(halves) if !A::IS_DOUBLE => widened(&halves[range], staging),
            CpuStorage::BF16(halves) if !A::IS_DOUBLE => widened(&halves[range], staging),
            data => &A::cpu_storage_as_slice(data).expect("the op has checked its dtypes")[range],
        }
    }
}

/// A copy of a small operand, such as a weight, in the compute type.
pub(crate) fn values<A: Real>(tensor: &Tensor) -> Result<Vec<A>> {
    if compute_dtype(tensor.dtype()) != A::DTYPE {
        return values(&tensor.detach().to_dtype(A::DTYPE)?);
    }
    if tensor.elem_count() == 0 {
        return Ok(Vec::new());
    }
    Ok(Input::new(tensor)?.read(0, tensor.elem_count(), &mut Vec::new()).to_vec())
}
