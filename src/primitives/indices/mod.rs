//! Integer inputs that pick rows or classes, and their range check.

#[cfg(feature = "cuda")]
pub(super) mod cuda;

use candle_core::{DType, Device, Error, Result, Tensor};

use crate::base::{Check, require};
use crate::cpu::Input;

/// What a resolved index is when it picks nothing.
pub(crate) const SKIPPED: i64 = -1;

#[derive(Clone)]
pub(crate) struct Indices {
    pub tensor: Tensor,
    /// Valid indices are below this.
    pub bound: usize,
    /// Values that pick nothing instead of being an error.
    pub skipped: [Option<i64>; 2],
    /// Whether they are i64 on a GPU, each in range or [`SKIPPED`].
    pub is_resolved: bool,
    op: &'static str,
    name: &'static str,
}

impl Indices {
    pub fn new(
        check: Check,
        name: &'static str,
        tensor: &Tensor,
        bound: usize,
        skipped: [Option<i64>; 2],
    ) -> Result<Self> {
        require!(
            check,
            matches!(tensor.dtype(), DType::U8 | DType::U32 | DType::I32 | DType::I64),
            "{name} has dtype {}, expected u8, u32, i32 or i64",
            tensor.dtype().as_str()
        );
        check.size(name, tensor.dims())?;
        Ok(Self { tensor: tensor.detach(), bound, skipped, is_resolved: false, op: check.0, name })
    }

    /// Some rows of the flattened indices.
    pub fn narrow(&self, start: usize, len: usize) -> Result<Self> {
        Ok(Self { tensor: self.tensor.flatten_all()?.narrow(0, start, len)?, ..self.clone() })
    }

    /// The indices in row-major order, each in range or [`SKIPPED`].
    pub fn resolve_on_host(&self) -> Result<Vec<i64>> {
        if self.tensor.elem_count() == 0 {
            return Ok(Vec::new());
        }
        let mut indices = crate::cpu::allocate(self.tensor.elem_count())?;
        let host = self.tensor.to_device(&Device::Cpu)?;
        Input::new(&host)?.append_integers(host.elem_count(), &mut indices);
        for (position, index) in indices.iter_mut().enumerate() {
            if self.skipped.contains(&Some(*index)) {
                *index = SKIPPED;
            } else if !(0..self.bound as i64).contains(index) {
                return Err(self.out_of_range(*index, position));
            }
        }
        Ok(indices)
    }

    fn out_of_range(&self, index: i64, position: usize) -> Error {
        let Self { op, name, bound, .. } = self;
        let message = format!(
            "{op}: {name} has {index} at position {position}, expected an index in 0..{bound}"
        );
        Error::Msg(message).bt()
    }

    /// The indices with 0 in place of skipped ones, and a mask of the others.
    pub fn resolve_to_tensors(&self) -> Result<(Tensor, Tensor)> {
        if self.is_resolved {
            let indices = self.tensor.flatten_all()?;
            return Ok((indices.maximum(0i64)?, indices.ne(SKIPPED)?));
        }
        let (indices, device) = (self.resolve_on_host()?, self.tensor.device());
        let safe = Tensor::from_iter(indices.iter().map(|&index| index.max(0)), device)?;
        let kept =
            Tensor::from_iter(indices.iter().map(|&index| u8::from(index != SKIPPED)), device)?;
        Ok((safe, kept))
    }
}
