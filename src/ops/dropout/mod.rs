//! Dropout. With the random word u of each position, which backward makes again:
//!
//! ```text
//! m = 0 if u < p 2³², else 1 / (1 - p)        y = x m        dx = dy m
//! ```

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod mask;

use candle_core::{Result, Tensor};
pub(crate) use mask::{FactorBuffer, Mask};

use crate::autograd::{self, Operator};
use crate::base::{Check, Operand, is_real};
use crate::primitives::widened;

const CHECK: Check = Check("dropout");

struct Dropout {
    x: Operand,
    mask: Mask,
}

pub(crate) fn dropout(x: &Tensor, drop_p: f32) -> Result<Tensor> {
    Mask::require_share(CHECK, "drop_p", drop_p)?;
    CHECK.size("input", x.dims())?;
    if drop_p == 0.0 || x.elem_count() == 0 {
        return Ok(autograd::as_recorded(x));
    }
    let mask = Mask::next(drop_p, x.device());
    let op = Dropout { x: Operand::new(x), mask };
    // candle-nn's dropout takes every dtype.
    let y = if is_real(x.dtype()) {
        autograd::apply(op)?
    } else {
        autograd::as_recorded(&op.compose()?)
    };
    mask.use_up();
    Ok(y)
}

impl Operator for Dropout {
    fn name(&self) -> &'static str {
        CHECK.0
    }

    fn inputs(&self) -> Vec<&Operand> {
        vec![&self.x]
    }

    fn save(&mut self, _: &Tensor) {
        self.x.forget();
    }

    fn compose(&self) -> Result<Tensor> {
        // A factor rounded to a half type would bias every value the same way.
        self.mask.compose(&widened(&self.x)?)?.to_dtype(self.x.dtype())
    }
}
