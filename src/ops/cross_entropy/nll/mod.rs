//! The second half of cross-entropy, for inputs that are log-probabilities already. Over the m rows
//! that are not ignored, each with its class t:
//!
//! ```text
//! loss = -Σ x[t] / m        dx = -g / m at t, and 0 elsewhere
//! ```

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, Device, Result, Shape, Tensor};

use crate::autograd::{self, Operator};
use crate::base::{Check, Operand, Reduction, require};
use crate::primitives::{Indices, widened};

const CHECK: Check = Check("nll");

struct Nll {
    x: Operand,
    classes: Indices,
}

pub(crate) fn nll(x: &Tensor, target: &Tensor) -> Result<Tensor> {
    CHECK.float("input", x)?;
    CHECK.min_rank("input", x, 1)?;
    CHECK.device("target", target, x)?;
    let (rows, classes) = (&x.dims()[..x.rank() - 1], x.dims()[x.rank() - 1]);
    CHECK.shape("target", target, rows)?;
    require!(
        CHECK,
        classes > 0 || rows.contains(&0),
        "input has shape {:?}, expected at least one class",
        x.dims()
    );
    let classes =
        Indices::new(CHECK, "target", target, classes, [Some(-100), Some(u32::MAX.into())])?;
    autograd::apply(Nll { x: Operand::new(x), classes })
}

impl Operator for Nll {
    fn name(&self) -> &'static str {
        CHECK.0
    }

    fn inputs(&self) -> Vec<&Operand> {
        vec![&self.x]
    }

    fn save(&mut self, _: &Tensor) {
        self.x.forget();
    }

    fn output_shape(&self) -> Shape {
        ().into()
    }

    fn compose(&self) -> Result<Tensor> {
        let (classes, kept) = self.classes.resolve_to_tensors()?;
        let rows = Tensor::arange_step(
            0,
            self.x.elem_count() as i64,
            self.classes.bound as i64,
            self.x.device(),
        )?;
        let picked =
            widened(&self.x)?.flatten_all()?.contiguous()?.index_select(&(rows + classes)?, 0)?;
        let count =
            kept.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.sum_all()?.to_scalar::<f64>()?;
        let terms = kept.where_cond(&picked.neg()?, &picked.zeros_like()?)?;
        Reduction::Mean.compose(terms, count.max(1.0))?.to_dtype(self.x.dtype())
    }
}
