//! Elementwise functions f, alone or as the gate of another input u:
//!
//! ```text
//! y = f(x) u        dx = dy u f'(x)        du = dy f(x)
//! ```
//!
//! The common ones have kernels of their own. The rest are [`formulas`], which cost no time to compile.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod curves;
pub(crate) mod formulas;
mod function;

use candle_core::{D, DType, Result, Shape, Tensor};
pub(crate) use function::{Function, compose_softplus};

use crate::autograd::{self, Gradients, Kernels, Operator, SavedBy, Upstream};
use crate::base::{Check, Fibers, Operand, require};
use crate::cpu::Walk;
use crate::primitives::widened;

struct Activation {
    name: &'static str,
    function: Function,
    x: Operand,
    up: Option<Operand>,
    /// Whether each row of x holds the gate and then u.
    packed: bool,
}

pub(crate) fn activate(
    name: &'static str,
    function: Function,
    x: &Tensor,
    up: Option<&Tensor>,
) -> Result<Tensor> {
    require_operands(Check(name), x, up)?;
    autograd::apply(Activation {
        name,
        function,
        x: Operand::new(x),
        up: up.map(Operand::new),
        packed: false,
    })
}

fn require_operands(check: Check, x: &Tensor, up: Option<&Tensor>) -> Result<()> {
    check.float(if up.is_some() { "gate" } else { "input" }, x)?;
    if let Some(up) = up {
        check.operand("up", up, x)?;
        check.shape("up", up, x.dims())?;
    }
    Ok(())
}

/// The backward of `function` at `x`, whose forward was not the crate's.
pub(crate) fn gradients(
    name: &'static str,
    function: Function,
    x: &Tensor,
    grad: &Upstream,
) -> Result<Gradients> {
    let nothing = match (x.device(), x.dtype()) {
        #[cfg(feature = "cuda")]
        (candle_core::Device::Cuda(device), _) => SavedBy::Cuda(crate::cuda::Gpu::new(device)?, ()),
        (_, DType::F64) => SavedBy::Double(()),
        _ => SavedBy::Single(()),
    };
    let x = Operand::wanted_if(true, x.clone());
    Kernels::backward(&Activation { name, function, x, up: None, packed: false }, &nothing, grad)
}

pub(crate) fn swiglu(x: &Tensor) -> Result<Tensor> {
    let check = Check("swiglu");
    check.float("input", x)?;
    require!(
        check,
        x.dims().last().is_some_and(|len| len % 2 == 0),
        "input has shape {:?}, expected an even last dimension",
        x.dims()
    );
    autograd::apply(Activation {
        name: check.0,
        function: Function::Silu,
        x: Operand::new(x),
        up: None,
        packed: true,
    })
}

impl Activation {
    /// The length of the gate in a packed row.
    fn half(&self) -> usize {
        self.x.dims().last().map_or(0, |len| len / 2)
    }
}

impl Operator for Activation {
    fn name(&self) -> &'static str {
        self.name
    }

    fn inputs(&self) -> Vec<&Operand> {
        std::iter::once(&self.x).chain(&self.up).collect()
    }

    fn save(&mut self, output: &Tensor) {
        // ReLU has the same slope at its output, which the next layer often holds anyway.
        if self.up.is_none() && self.function == Function::Relu {
            self.x = Operand::wanted_if(true, output.clone());
        }
    }

    fn output_shape(&self) -> Shape {
        match self.x.dims() {
            [leading @ .., _] if self.packed => Shape::from(leading).extend(&[self.half()]),
            dims => dims.into(),
        }
    }

    fn working_memory(&self) -> usize {
        // A packed row of a half type is widened whole, and so is its gradient.
        let rows = Fibers::rows(self.x.elem_count() / (2 * self.half()).max(1), 2 * self.half());
        if self.packed { 3 * Walk::new(rows).copy_memory(self.x.dtype()) } else { 0 }
    }

    fn compose(&self) -> Result<Tensor> {
        let (mut x, mut up) = (widened(&self.x)?, self.up.as_deref().map(widened).transpose()?);
        if self.packed {
            (x, up) = (
                x.narrow(D::Minus1, 0, self.half())?,
                Some(x.narrow(D::Minus1, self.half(), self.half())?),
            );
        }
        let y = self.function.compose(&x)?;
        up.map_or(Ok(y.clone()), |up| y * up)?.to_dtype(self.x.dtype())
    }

    fn stock(&self) -> Result<Option<Tensor>> {
        if self.packed {
            return candle_nn::ops::swiglu(&self.x).map(Some);
        }
        let y = self.function.stock(&self.x)?;
        self.up.as_deref().map_or(Ok(y.clone()), |up| y * up).map(Some)
    }
}
