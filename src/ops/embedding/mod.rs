//! Looks up rows of a table. Backward sorts the positions by id, then writes each row of the
//! gradient once, as the sum of its positions in order.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, Result, Shape, Storage, Tensor};

use crate::autograd::{self, Gradient, Gradients, Kernels, Operator, Upstream};
use crate::base::quantized::Quantized;
use crate::base::{Check, Operand, require};
use crate::cpu::pool;
use crate::primitives::quantized::{self, Picked};
use crate::primitives::{Indices, untracked, widened};

const CHECK: Check = Check("embedding");

#[derive(Clone)]
struct Lookup {
    table: Operand,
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
    let layout = Quantized::of(table)?;
    require!(
        CHECK,
        layout.is_none_or(|layout| !layout.is_transposed),
        "weight is the transpose of a quantized matrix, expected the matrix itself"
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
    if let Some(layout) = layout.filter(|_| ids.tensor.elem_count() > 0 && rows > 0) {
        let shape = [ids.tensor.dims(), &[width]].concat();
        return Ok(untracked(quantized_rows(table, layout, &ids)?, shape));
    }
    autograd::apply(Lookup { table: Operand::new(table), ids, width, padding })
}

/// Such a table gets no gradient.
fn quantized_rows(table: &Tensor, layout: Quantized, ids: &Indices) -> Result<Storage> {
    #[cfg(feature = "cuda")]
    if let candle_core::Device::Cuda(device) = table.device() {
        let resolved = ids.resolve_on_gpu(&crate::cuda::Gpu::new(device)?)?;
        let picked = Picked::OnGpu(&resolved, ids.tensor.elem_count());
        return quantized::rows(table, layout, picked, table.dtype());
    }
    quantized::rows(table, layout, Picked::OnHost(&ids.resolve_on_host()?), table.dtype())
}

impl Operator for Lookup {
    fn name(&self) -> &'static str {
        CHECK.0
    }

    fn inputs(&self) -> Vec<&Operand> {
        vec![&self.table]
    }

    fn save(&mut self, _: &Tensor) {
        self.table.forget();
    }

    fn output_shape(&self) -> Shape {
        [self.ids.tensor.dims(), &[self.width]].concat().into()
    }

    fn working_memory(&self) -> usize {
        let rows = self.ids.bound.max(self.ids.tensor.elem_count());
        let sums =
            4 * pool::threads_for(rows, rows * self.width) * self.width * self.table.wide_size();
        let uses =
            if self.is_recorded() { self.ids.tensor.elem_count() + self.ids.bound } else { 0 };
        8 * (self.ids.tensor.elem_count() + uses) + sums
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

    fn stock(&self) -> Result<Option<Tensor>> {
        use candle_nn::Module;
        if self.ids.tensor.dtype() == DType::I32 {
            return Ok(None);
        }
        self.ids.resolve_on_host()?;
        let layer = candle_nn::Embedding::new(self.table.contiguous()?, self.width);
        layer.forward(&self.ids.tensor.contiguous()?).map(Some)
    }
}

/// The ids, each in range or skipped.
enum Resolved {
    Cpu(Vec<i64>),
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::Gpu, candle_core::CudaStorage),
}

impl Kernels for Lookup {
    type Saved = Resolved;

    fn forward(&self) -> Result<(Storage, Resolved)> {
        #[cfg(feature = "cuda")]
        if let candle_core::Device::Cuda(device) = self.table.device() {
            let gpu = crate::cuda::Gpu::new(device)?;
            let ids = self.ids.resolve_on_gpu(&gpu)?;
            return Ok((self.launch_lookup(&gpu, &ids)?, Resolved::Cuda(gpu, ids)));
        }
        let ids = self.ids.resolve_on_host()?;
        let rows = match self.table.dtype() {
            DType::F64 => self.look_up::<f64>(&ids)?,
            _ => self.look_up::<f32>(&ids)?,
        };
        Ok((rows, Resolved::Cpu(ids)))
    }

    fn backward(&self, ids: &Resolved, grad: &Upstream) -> Result<Gradients> {
        let gradient = match ids {
            Resolved::Cpu(ids) => Gradient::Sparse(Box::new(cpu::RowSums::new(self, ids, grad))),
            #[cfg(feature = "cuda")]
            Resolved::Cuda(gpu, ids) => {
                Gradient::new(self.launch_sums(gpu, ids, grad)?, self.table.shape())
            }
        };
        Ok(vec![Some(gradient)])
    }
}
