//! Reading a tensor of any layout and float dtype as slices of the compute type.

use std::borrow::Cow;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType, Result, Storage, StorageRef, Tensor, bail};

use super::memory::require_room;
use super::output::Output;
use super::reader::{Elements, Reader};
use super::strided::gathered;
use crate::base::quantized::require_floats;
use crate::base::{compute_dtype, is_real};
use crate::cpu::simd::{Real, Stored};
use crate::cpu::{BLOCK, JOB, pool};

/// A tensor's elements in row-major order: borrowed if it is contiguous, copied if not.
pub(crate) struct Input<'a> {
    source: Source<'a>,
    offset: usize,
}

enum Source<'a> {
    Borrowed(StorageRef<'a>),
    Copied(CpuStorage),
    Absent,
    UnderFirstOutput,
}

impl<'a> Input<'a> {
    pub fn new(tensor: &'a Tensor) -> Result<Self> {
        require_floats(tensor)?;
        let (storage, layout) = tensor.storage_and_layout();
        let Storage::Cpu(data) = &*storage else {
            bail!("a CPU kernel got a tensor on another device")
        };
        if layout.is_contiguous() {
            return Ok(Self { offset: layout.start_offset(), source: Source::Borrowed(storage) });
        }
        Ok(Self { source: Source::Copied(gathered(data, layout)?), offset: 0 })
    }

    /// An absent input reads as empty slices.
    pub fn absent() -> Self {
        Self { source: Source::Absent, offset: 0 }
    }

    /// For a [`Walk`](crate::cpu::Walk): what its first output held before, which was made by [`Output::over`].
    pub fn under_first_output() -> Self {
        Self { source: Source::UnderFirstOutput, offset: 0 }
    }

    pub(in crate::cpu) fn is_under_first_output(&self) -> bool {
        matches!(self.source, Source::UnderFirstOutput)
    }

    pub fn optional(tensor: Option<&'a Tensor>) -> Result<Self> {
        tensor.map_or(Ok(Self::absent()), Self::new)
    }

    pub fn is_present(&self) -> bool {
        !matches!(self.source, Source::Absent)
    }

    /// The storage, and the position in it of the first element.
    pub(in crate::cpu) fn data(&self) -> Option<(&CpuStorage, usize)> {
        match &self.source {
            Source::Borrowed(storage) => match &**storage {
                Storage::Cpu(data) => Some((data, self.offset)),
                _ => None,
            },
            Source::Copied(data) => Some((data, 0)),
            Source::Absent | Source::UnderFirstOutput => None,
        }
    }

    /// Reads the elements as values of type `T`, which is theirs or their compute type.
    pub fn reader<T: Stored>(&self) -> Reader<'_, T> {
        Reader::new(self.elements())
    }

    pub(in crate::cpu) fn elements<T: Stored>(&self) -> Elements<'_, T> {
        match self.data() {
            None => Elements::Absent,
            Some((CpuStorage::F16(all), offset)) if T::IS_SINGLE => Elements::F16(&all[offset..]),
            Some((CpuStorage::BF16(all), offset)) if T::IS_SINGLE => Elements::BF16(&all[offset..]),
            Some((data, offset)) => {
                let all = T::cpu_storage_as_slice(data).expect("the op has checked its dtypes");
                Elements::Same(&all[offset..])
            }
        }
    }

    /// Appends the first `len` elements of an integer tensor to `to`.
    pub fn append_integers(&self, len: usize, to: &mut Vec<i64>) {
        fn append<I: Copy + Into<i64>>(integers: &[I], to: &mut Vec<i64>) {
            to.extend(integers.iter().map(|&integer| integer.into()))
        }
        match self.data() {
            Some((CpuStorage::U8(all), offset)) => append(&all[offset..][..len], to),
            Some((CpuStorage::U32(all), offset)) => append(&all[offset..][..len], to),
            Some((CpuStorage::I32(all), offset)) => append(&all[offset..][..len], to),
            Some((CpuStorage::I64(all), offset)) => append(&all[offset..][..len], to),
            _ => unreachable!("the op has checked its dtypes"),
        }
    }

    /// All `len` elements. Half types are widened in parallel.
    pub fn read_all<A: Real>(&self, len: usize) -> Result<Cow<'_, [A]>> {
        if let Elements::Same(values) = self.elements() {
            return Ok(Cow::Borrowed(&values[..len]));
        }
        Ok(Cow::Owned(self.copied::<A>(len, A::DTYPE)?.into_values()))
    }

    /// All `len` elements in `dtype`, whose compute type is theirs.
    fn copied<A: Real>(&self, len: usize, dtype: DType) -> Result<Output> {
        let mut copy = Output::new(dtype, len)?;
        pool::run(len, copy.split::<A>(JOB), &|job, mut copy| {
            let mut reader = self.reader();
            for start in (job * JOB..len).step_by(BLOCK).take(JOB / BLOCK) {
                copy.append_from(&mut reader, start, BLOCK.min(len - start));
            }
        });
        Ok(copy)
    }
}

/// The elements of a tensor that has some, in row-major order.
pub(crate) fn copy_of(tensor: &Tensor) -> Result<Storage> {
    let (input, len, dtype) = (Input::new(tensor)?, tensor.elem_count(), tensor.dtype());
    match input.source {
        Source::Copied(copy) => Ok(Storage::Cpu(copy)),
        Source::Borrowed(storage) if !is_real(dtype) => {
            let Storage::Cpu(data) = &*storage else {
                unreachable!("only CPU storages are borrowed")
            };
            Ok(Storage::Cpu(data.to_dtype(tensor.layout(), dtype)?))
        }
        _ if dtype == DType::F64 => Ok(input.copied::<f64>(len, dtype)?.finish()),
        _ => Ok(input.copied::<f32>(len, dtype)?.finish()),
    }
}

/// The same in another `dtype`. Both are computed in f32.
pub(crate) fn cast(tensor: &Tensor, dtype: DType) -> Result<Storage> {
    Ok(Input::new(tensor)?.copied::<f32>(tensor.elem_count(), dtype)?.finish())
}

/// A copy of a small operand, such as a weight, in the compute type.
pub(crate) fn values<A: Real>(tensor: &Tensor) -> Result<Vec<A>> {
    require_room(2 * tensor.elem_count(), A::DTYPE)?;
    if compute_dtype(tensor.dtype()) != A::DTYPE {
        return values(&tensor.detach().to_dtype(A::DTYPE)?);
    }
    if tensor.elem_count() == 0 {
        return Ok(Vec::new());
    }
    Ok(Input::new(tensor)?.reader().read(0, tensor.elem_count()).to_vec())
}
