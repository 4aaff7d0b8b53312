//! The rows whose target counts. The others, such as a chat's prompt and its padding, need no logits.

use candle_core::{D, Device, Result, Shape, Tensor};

use super::Target;
use crate::cpu::allocate;
use crate::ops::embedding::lookup;
use crate::primitives::{Indices, SKIPPED, require_room};

pub(super) struct Labelled<'a> {
    all: &'a Indices,
    classes: Vec<i64>,
    rows: Tensor,
}

impl<'a> Labelled<'a> {
    /// `None` if all rows count or none, and on a GPU, where the host would have to wait to know.
    pub fn of(target: &'a Target) -> Result<Option<Self>> {
        let Target::Classes(all) = target else { return Ok(None) };
        if !all.tensor.device().is_cpu() {
            return Ok(None);
        }
        let classes = all.resolve_on_host()?;
        let counted = (0..).zip(&classes).filter(|(_, class)| **class != SKIPPED);
        let count = counted.clone().count();
        if count == 0 || count == classes.len() {
            return Ok(None);
        }
        let rows = integers(counted.map(|(row, _)| row), count.into())?;
        Ok(Some(Self { all, classes, rows }))
    }

    /// Those rows of a tensor whose last dimension is a row.
    pub fn rows_of(&self, tensor: &Tensor) -> Result<Tensor> {
        let width = tensor.dim(D::Minus1)?;
        if !tensor.is_contiguous() {
            require_room(tensor.elem_count(), tensor.dtype(), tensor.device())?;
        }
        lookup(&tensor.reshape(((), width))?, width, &self.rows, None)
    }

    pub fn target(&self) -> Result<Target> {
        let mut counted = self.all.clone();
        let classes = self.classes.iter().copied().filter(|&class| class != SKIPPED);
        counted.tensor = integers(classes, self.rows.shape().clone())?;
        Ok(Target::Classes(counted))
    }

    /// Their losses in the shape of all targets, with zeros between.
    pub fn spread(&self, losses: &Tensor) -> Result<Tensor> {
        let mut latest = -1;
        let places = self.classes.iter().map(|&class| {
            latest += i64::from(class != SKIPPED);
            if class == SKIPPED { i64::MAX } else { latest }
        });
        let places = integers(places, self.all.tensor.shape().clone())?;
        lookup(&losses.unsqueeze(1)?, 1, &places, None)?.squeeze(D::Minus1)
    }
}

/// An error if memory runs out, where Candle would abort.
fn integers(values: impl Iterator<Item = i64>, shape: Shape) -> Result<Tensor> {
    let mut all = allocate(shape.elem_count())?;
    all.extend(values);
    Tensor::from_vec(all, shape, &Device::Cpu)
}
