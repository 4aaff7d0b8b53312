//! A leaky ReLU whose slopes are trained.

use candle_core::{Result, Tensor};

use crate::base::{Check, require};
use crate::fuse::{Builtin, Expr};

const CHECK: Check = Check("prelu");

fn formula(x: Expr, weight: Expr) -> Expr {
    x * x.gt(0.0).select(1.0, weight)
}

pub(crate) fn prelu(x: &Tensor, weight: &Tensor, is_scalar: bool) -> Result<Tensor> {
    static PRELU: Builtin<2> = Builtin::new(|[x, weight]| formula(x, weight));
    CHECK.float("input", x)?;
    PRELU.apply(CHECK, [x, &slopes_for(x, weight, is_scalar)?], &[])
}

/// `prelu(gate) * up`
pub(crate) fn prelu_mul(
    gate: &Tensor,
    up: &Tensor,
    weight: &Tensor,
    is_scalar: bool,
) -> Result<Tensor> {
    static GATE: Builtin<3> = Builtin::new(|[x, weight, up]| formula(x, weight) * up);
    CHECK.float("gate", gate)?;
    CHECK.operand("up", up, gate)?;
    CHECK.shape("up", up, gate.dims())?;
    GATE.apply(CHECK, [gate, &slopes_for(gate, weight, is_scalar)?, up], &[])
}

/// `weight` in a shape that broadcasts to that of `x`.
fn slopes_for(x: &Tensor, weight: &Tensor, is_scalar: bool) -> Result<Tensor> {
    CHECK.parameter("weight", weight, x)?;
    let slopes = weight.elem_count();
    require!(
        CHECK,
        slopes == 1 || weight.dims() == x.dims() || x.dims().get(1) == Some(&slopes),
        "weight has shape {:?}, expected one value, or one for each channel of the input, {:?}",
        weight.dims(),
        x.dims()
    );
    require!(
        CHECK,
        !is_scalar || slopes == 1,
        "weight has shape {:?}, expected one value, since is_scalar is set",
        weight.dims()
    );
    match slopes {
        1 => weight.reshape(()),
        _ if weight.dims() == x.dims() => Ok(weight.clone()),
        _ => weight.reshape([&[slopes], &vec![1; x.rank() - 2][..]].concat()),
    }
}
