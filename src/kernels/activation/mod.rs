//! Activations of the form f(x) = x Φ(x), alone or as a gate:
//!
//! ```text
//! silu: Φ = σ(x)       gelu: Φ = σ(√(8/π) (x + 0.044715 x³))       gelu_erf: Φ = the normal CDF
//! y = f(x) u           dx = dy u (Φ + x Φ')                        du = dy f(x)
//! ```

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use candle_core::{D, Result, Shape, Tensor};

use crate::base::{Check, Fibers, Operand, require};
use crate::cpu::Walk;
use crate::op::{self, Operator};
use crate::primitives::widened;

const GELU_LINEAR: f64 = FRAC_2_SQRT_PI * SQRT_2;
const GELU_CUBIC: f64 = GELU_LINEAR * 0.044715;

/// In the order of the enum in activation.cu.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Function {
    Silu,
    GeluTanh,
    GeluErf,
}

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
    let check = Check(name);
    check.float(if up.is_some() { "gate" } else { "input" }, x)?;
    if let Some(up) = up {
        check.operand("up", up, x)?;
        check.shape("up", up, x.dims())?;
    }
    op::apply(Activation {
        name,
        function,
        x: Operand::new(x),
        up: up.map(Operand::new),
        packed: false,
    })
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
    op::apply(Activation {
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
        // Candle's own GELU gradients use constants of six digits.
        let centred = match self.function {
            Function::Silu => (&x / 2.0)?.tanh()?,
            Function::GeluTanh => {
                (x.sqr()?.affine(GELU_CUBIC / 2.0, GELU_LINEAR / 2.0)? * &x)?.tanh()?
            }
            Function::GeluErf => (&x * FRAC_1_SQRT_2)?.erf()?,
        };
        let y = (x * centred.affine(0.5, 0.5)?)?;
        up.map_or(Ok(y.clone()), |up| y * up)?.to_dtype(self.x.dtype())
    }

    fn stock(&self) -> Result<Option<Tensor>> {
        let y = match self.function {
            _ if self.packed => candle_nn::ops::swiglu(&self.x)?,
            Function::Silu => self.x.silu()?,
            Function::GeluTanh => self.x.gelu()?,
            Function::GeluErf => self.x.gelu_erf()?,
        };
        self.up.as_deref().map_or(Ok(y.clone()), |up| y * up).map(Some)
    }
}
