//! A leaky ReLU whose slopes w are trained:
//!
//! ```text
//! y = x s        dx = dy s        dw = Σ dy x where x ≤ 0        s = 1 where x > 0, and w elsewhere
//! ```

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Result, Tensor};

use super::activation::{Function, activate};
use crate::autograd::{self, Operator};
use crate::base::{Check, Fibers, Operand, require};
use crate::primitives::{converted, widened};

const CHECK: Check = Check("prelu");

struct Prelu {
    x: Operand,
    weight: Operand,
    /// The input, with a slope for each place along `len`.
    extent: Fibers,
}

pub(crate) fn prelu(x: &Tensor, weight: &Tensor, is_scalar: bool) -> Result<Tensor> {
    CHECK.float("input", x)?;
    CHECK.parameter("weight", weight, x)?;
    let slopes = weight.elem_count();
    let extent = if slopes == 1 {
        Fibers { outer: 1, len: 1, inner: x.elem_count() }
    } else if weight.dims() == x.dims() {
        Fibers { outer: 1, len: slopes, inner: 1 }
    } else {
        require!(
            CHECK,
            x.dims().get(1) == Some(&slopes),
            "weight has shape {:?}, expected one value, or one for each channel of the input, {:?}",
            weight.dims(),
            x.dims()
        );
        Fibers::along(x.dims(), 1)
    };
    require!(
        CHECK,
        !is_scalar || slopes == 1,
        "weight has shape {:?}, expected one value in a scalar layer",
        weight.dims()
    );
    autograd::apply(Prelu { x: Operand::new(x), weight: Operand::new(weight), extent })
}

/// `prelu(gate) * up`, as two ops in the compute type, so that the result is rounded once.
pub(crate) fn prelu_mul(
    gate: &Tensor,
    up: &Tensor,
    weight: &Tensor,
    is_scalar: bool,
) -> Result<Tensor> {
    CHECK.float("gate", gate)?;
    CHECK.parameter("weight", weight, gate)?;
    CHECK.operand("up", up, gate)?;
    CHECK.shape("up", up, gate.dims())?;
    let opened = prelu(&widened(gate)?, &widened(weight)?, is_scalar)?;
    let identity = Function::LeakyRelu { slope: 1.0 };
    converted(&activate(CHECK.0, identity, &opened, Some(&widened(up)?))?, gate.dtype())
}

impl Operator for Prelu {
    fn name(&self) -> &'static str {
        CHECK.0
    }

    fn inputs(&self) -> Vec<&Operand> {
        vec![&self.x, &self.weight]
    }

    fn working_memory(&self) -> usize {
        cpu::working_memory(self)
    }

    fn compose(&self) -> Result<Tensor> {
        let Fibers { outer, len, inner } = self.extent;
        let x = widened(&self.x)?.reshape((outer, len, inner))?;
        let below = x.broadcast_mul(&widened(&self.weight)?.reshape((len, 1))?)?;
        x.gt(0.0)?.where_cond(&x, &below)?.reshape(self.x.shape())?.to_dtype(self.x.dtype())
    }
}
