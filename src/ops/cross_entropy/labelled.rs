//! The rows whose target counts. The others, such as a chat's prompt and its padding, need no logits.

use candle_core::{D, Device, Result, Tensor};

use super::Target;
use crate::ops::embedding::lookup;
use crate::primitives::{Indices, SKIPPED};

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
        let rows = Tensor::from_iter(counted.map(|(row, _): (i64, _)| row), &Device::Cpu)?;
        Ok((1..classes.len()).contains(&rows.elem_count()).then_some(Self { all, classes, rows }))
    }

    /// Those rows of a tensor whose last dimension is a row.
    pub fn rows_of(&self, tensor: &Tensor) -> Result<Tensor> {
        let width = tensor.dim(D::Minus1)?;
        lookup(&tensor.reshape(((), width))?, width, &self.rows, None)
    }

    pub fn target(&self) -> Result<Target> {
        let mut counted = self.all.clone();
        let classes = self.classes.iter().copied().filter(|&class| class != SKIPPED);
        counted.tensor = Tensor::from_iter(classes, &Device::Cpu)?;
        Ok(Target::Classes(counted))
    }

    /// Their losses in the shape of all targets, with zeros between.
    pub fn spread(&self, losses: &Tensor) -> Result<Tensor> {
        let mut places = vec![i64::MAX; self.classes.len()];
        for (place, row) in (0..).zip(self.rows.to_vec1::<i64>()?) {
            places[row as usize] = place;
        }
        let places = Tensor::from_vec(places, self.all.tensor.shape(), &Device::Cpu)?;
        let spread = lookup(&losses.unsqueeze(1)?, 1, &places, None)?;
        spread.squeeze(D::Minus1)
    }
}
