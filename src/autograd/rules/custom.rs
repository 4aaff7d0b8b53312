//! Other people's custom ops, which bring their own rule in `bwd`.

use std::sync::Arc;

use candle_core::{CustomOp1, CustomOp2, CustomOp3, Result, Tensor};

use super::rule::{Rule, joint_edge, kept};
use super::shapes::contiguous;
use crate::autograd::gradient::Gradient;
use crate::base::{Check, require};

pub(super) fn of_one(x: &Tensor, op: &Arc<Box<dyn CustomOp1 + Send + Sync>>, y: &Tensor) -> Rule {
    let op = Arc::clone(op);
    rule(op.name(), &[x], y, move |xs, y, g| Ok(vec![op.bwd(&xs[0], y, g)?]))
}

pub(super) fn of_two(
    xs: [&Tensor; 2],
    op: &Arc<Box<dyn CustomOp2 + Send + Sync>>,
    y: &Tensor,
) -> Rule {
    let op = Arc::clone(op);
    rule(
        op.name(),
        &xs,
        y,
        move |xs, y, g| Ok(<[_; 2]>::from(op.bwd(&xs[0], &xs[1], y, g)?).into()),
    )
}

pub(super) fn of_three(
    xs: [&Tensor; 3],
    op: &Arc<Box<dyn CustomOp3 + Send + Sync>>,
    y: &Tensor,
) -> Rule {
    let op = Arc::clone(op);
    rule(op.name(), &xs, y, move |xs, y, g| {
        Ok(<[_; 3]>::from(op.bwd(&xs[0], &xs[1], &xs[2], y, g)?).into())
    })
}

/// `bwd` gets what Candle would give it: the tracked arguments and result, and a contiguous gradient.
fn rule(
    name: &'static str,
    arguments: &[&Tensor],
    y: &Tensor,
    bwd: impl Fn(&[Tensor], &Tensor, &Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) -> Rule {
    let saved: Vec<Tensor> = [y].iter().chain(arguments).copied().cloned().collect();
    let all = joint_edge(arguments, &saved, move |g, saved, wanted| {
        let (y, arguments) = (&saved[0], &saved[1..]);
        let g = match g {
            // Many kernels read a storage from its start.
            Gradient::Shared(g) if g.layout().start_offset() > 0 => g.force_contiguous()?,
            g => contiguous(g)?,
        };
        let mut gradients = Vec::new();
        for (at, gradient) in bwd(arguments, y, &g)?.into_iter().enumerate() {
            let gradient = gradient.filter(|_| wanted[at]);
            gradients
                .push(gradient.map(|it| checked(Check(name), &it, &arguments[at])).transpose()?);
        }
        Ok(gradients)
    });
    Rule::new(name, [all])
}

fn checked(check: Check, gradient: &Tensor, argument: &Tensor) -> Result<Gradient> {
    check.device("a gradient from bwd", gradient, argument)?;
    check.shape("a gradient from bwd", gradient, argument.dims())?;
    require!(
        check,
        gradient.dtype() == argument.dtype(),
        "a gradient from bwd has dtype {:?}, expected {:?}",
        gradient.dtype(),
        argument.dtype()
    );
    Ok(Gradient::Shared(kept(gradient)))
}
