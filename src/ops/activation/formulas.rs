//! The rarer activations, as formulas. At a kink the slope is PyTorch's, and NaN stays NaN.

use candle_core::{Result, Tensor};

use super::require_operands;
use crate::base::Check;
use crate::fuse::{Builtin, Expr};

/// A function alone and as a gate, each with its name.
pub(crate) struct Curve {
    names: [&'static str; 2],
    /// What errors call its settings.
    settings: &'static [&'static str],
    alone: Builtin<1>,
    gate: Builtin<2>,
}

macro_rules! curve {
    ($curve:ident, $name:literal, $function:expr $(, $setting:literal)*) => {
        pub(crate) static $curve: Curve = Curve {
            names: [$name, concat!($name, "_mul")],
            settings: &[$($setting),*],
            alone: Builtin::new(|[x]| $function(x)),
            gate: Builtin::new(|[x, up]| $function(x) * up),
        };
    };
}

curve!(MISH, "mish", mish);
curve!(RELU6, "relu6", relu6);
curve!(RELU2, "relu2", relu2);
curve!(HARD_SIGMOID, "hard_sigmoid", hard_sigmoid);
curve!(HARD_SWISH, "hard_swish", hard_swish);
curve!(LEAKY_RELU, "leaky_relu", leaky_relu, "negative_slope");
curve!(ELU, "elu", elu, "alpha", "gamma");
curve!(SELU, "selu", elu, "alpha", "gamma");
curve!(TANH, "tanh", Expr::tanh);
curve!(SOFTPLUS, "softplus", Expr::softplus);

/// tanh(ln(1 + eˣ)) = n / (n + 2), with n = eˣ (eˣ + 2). Past the bounds, that is 0 or 1 in every dtype.
fn mish(x: Expr) -> Expr {
    let n = x.exp() * (x.exp() + 2.0);
    let inverse = 1.0 / (n + 2.0);
    // The slope comes from the equal 1 - 2 / (n + 2). Neither it nor the value then loses digits by cancelling.
    let tanh = (n * inverse).detach() - 2.0 * (inverse - inverse.detach());
    let is_far = x.lt(-750.0) + x.gt(20.0);
    is_far.select(x.relu(), x * tanh)
}

fn relu6(x: Expr) -> Expr {
    let is_flat = x.le(0.0) + x.ge(6.0);
    is_flat.select(x.gt(0.0) * 6.0, x)
}

fn relu2(x: Expr) -> Expr {
    x.relu().sqr()
}

fn hard_sigmoid(x: Expr) -> Expr {
    x.abs().ge(3.0).select(x.gt(0.0), (x + 3.0) * (1.0 / 6.0))
}

fn hard_swish(x: Expr) -> Expr {
    x.le(-3.0).select(0.0, x.ge(3.0).select(x, x * (x + 3.0) * (1.0 / 6.0)))
}

fn leaky_relu(x: Expr) -> Expr {
    x * x.gt(0.0).select(1.0, Expr::setting(0))
}

fn elu(x: Expr) -> Expr {
    let (alpha, scale) = (Expr::setting(0), Expr::setting(1));
    x.gt(0.0).select(x, x.expm1() * alpha) * scale
}

impl Curve {
    /// The function of `x`, times `up` if there is that.
    pub fn apply(&self, x: &Tensor, up: Option<&Tensor>, settings: &[f64]) -> Result<Tensor> {
        let check = Check(self.names[usize::from(up.is_some())]);
        require_operands(check, x, up)?;
        for (name, &value) in self.settings.iter().zip(settings) {
            check.finite(name, value)?;
        }
        match up {
            Some(up) => self.gate.apply(check, [x, up], settings),
            None => self.alone.apply(check, [x], settings),
        }
    }
}
