//! Variables that take the place of some rows of a frozen matrix.

use std::sync::OnceLock;

use candle_core::{D, DType, Result, Tensor, Var};

use crate::ops::embedding::lookup;
use crate::ops::linear::linear;
use crate::primitives::{converted, require_room, widened, zeros};

#[derive(Debug)]
pub(crate) struct Rows {
    /// Distinct, and in range.
    pub ids: Vec<u32>,
    /// A row for each of them, of the matrix's compute type.
    pub values: Var,
    ids_on_device: Tensor,
    /// `[all rows, 1]`: one more than a row's place in `values`, or else 0.
    places: Tensor,
    /// `[all rows, chosen rows]`, with a one in each column. Only a head needs it.
    selection: OnceLock<Tensor>,
}

impl Rows {
    pub fn new(ids: &[u32], values: Var, all_rows: usize) -> Result<Self> {
        let mut places = vec![0f32; all_rows];
        for (place, &id) in (1..).zip(ids) {
            places[id as usize] = place as f32;
        }
        Ok(Self {
            ids: ids.to_vec(),
            ids_on_device: Tensor::new(ids, values.device())?,
            places: Tensor::from_vec(places, (all_rows, 1), values.device())?,
            values,
            selection: OnceLock::new(),
        })
    }

    /// What the new rows add to their logits, and the matrix that puts that in its place.
    pub(super) fn term(&self, x: &Tensor, weight: &Tensor) -> Result<[Tensor; 2]> {
        let old = widened(&lookup(weight, weight.dim(1)?, &self.ids_on_device, None)?)?;
        let narrow = linear(&widened(x)?, &self.values.sub(&old)?, None)?;
        Ok([narrow, self.selection()?])
    }

    fn selection(&self) -> Result<Tensor> {
        if let Some(selection) = self.selection.get() {
            return Ok(selection.clone());
        }
        let (dtype, device) = (self.values.dtype(), self.values.device());
        require_room(self.places.elem_count().saturating_mul(self.ids.len()), dtype, device)?;
        let each_place = Tensor::arange(1f32, self.ids.len() as f32 + 1.0, device)?;
        let selection = converted(&self.places.broadcast_eq(&each_place)?, dtype)?;
        Ok(self.selection.get_or_init(|| selection).clone())
    }

    /// `found`, which are the matrix's rows for `ids`, with the new ones among them.
    pub(super) fn replace(
        &self,
        found: &Tensor,
        ids: &Tensor,
        padding: Option<usize>,
    ) -> Result<Tensor> {
        let width = self.values.dim(1)?;
        let places = lookup(&self.places, 1, ids, None)?.to_dtype(DType::U32)?;
        let unused = zeros(&[1, width], self.values.dtype(), self.values.device())?;
        let table = Tensor::cat(&[&unused, self.values.as_tensor()], 0)?;
        let padding = self.ids.iter().position(|&id| Some(id as usize) == padding);
        let new = lookup(&table, width, &places.squeeze(D::Minus1)?, padding.map(|at| at + 1))?;
        places.broadcast_as(found.shape())?.where_cond(&converted(&new, found.dtype())?, found)
    }
}
