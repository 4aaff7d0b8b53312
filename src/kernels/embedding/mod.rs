//! Looks up rows of a table. Backward sorts the positions by id, then writes each row of the
//! gradient once, as the sum of its positions in order.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, Result, Shape, Tensor};

use crate::base::{Check, require};
use crate::op::{self, Operator};
use crate::primitives::{Indices, widened};

const CHECK: Check = Check("embedding");

struct Lookup {
    table: Tensor,
    ids: Indices,
    width: usize,
    /// The row that gets no gradient.
    padding: Option<usize>,
}

pub(crate) fn lookup(
    table: &Tensor,
    width: usize,
    ids: &Tensor,
    padding: Option<usize>,
) -> Result<Tensor> {
    CHECK.float("weight", table)?;
    require!(
        CHECK,
        table.rank() == 2 && table.dims()[1] == width,
        "weight has shape {:?}, expected [rows, {width}]",
        table.dims()
    );
    let rows = table.dims()[0];
    if let Some(padding) = padding {
        require!(CHECK, padding < rows, "padding_idx is {padding}, expected an index in 0..{rows}");
    }
    CHECK.device("ids", ids, table)?;
    CHECK.size("output", &[ids.dims(), &[width]].concat())?;
    let blank = match ids.dtype() {
        DType::U32 => Some(u32::MAX.into()),
        DType::I64 => Some(i64::MAX),
        _ => None,
    };
    let ids = Indices::new(CHECK, "ids", ids, rows, [blank, None])?;
    if table.elem_count() == 0 {
        // No kernel will run to check them.
        ids.resolve_on_host()?;
    }
    op::apply(Lookup { table: table.clone(), ids, width, padding })
}

impl Operator for Lookup {
    fn name(&self) -> &'static str {
        CHECK.0
    }

    fn inputs(&self) -> Vec<&Tensor> {
        vec![&self.table]
    }

    fn output_shape(&self) -> Shape {
        [self.ids.tensor.dims(), &[self.width]].concat().into()
    }

    fn when_empty(&self) -> Option<f64> {
        (self.table.elem_count() == 0 || self.ids.tensor.elem_count() == 0).then_some(0.0)
    }

    fn compose(&self) -> Result<Tensor> {
        let (ids, kept) = self.ids.resolve_to_tensors()?;
        let mut rows = widened(&self.table)?.contiguous()?.index_select(&ids, 0)?;
        let per_row =
            |mask: Tensor| mask.unsqueeze(1)?.broadcast_as((ids.elem_count(), self.width));
        if let Some(padding) = self.padding {
            rows = per_row(ids.eq(padding as i64)?)?.where_cond(&rows.detach(), &rows)?;
        }
        let rows = per_row(kept)?.where_cond(&rows, &rows.zeros_like()?)?;
        rows.reshape(self.output_shape())?.to_dtype(self.table.dtype())
    }

    fn stock(&self) -> Option<Tensor> {
        use candle_nn::Module;
        self.ids.resolve_on_host().ok()?;
        candle_nn::Embedding::new(self.table.clone(), self.width).forward(&self.ids.tensor).ok()
    }
}
