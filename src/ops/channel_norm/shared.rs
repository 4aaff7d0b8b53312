//! BatchNorm in training, with statistics over all ranks.
//!
//! The fused op takes the batch's mean μ and variance σ² as the constants μ₀ and σ₀². Their gradients go through
//! a weight and a bias that equal w and b in value:
//!
//! ```text
//! w' = w √((σ₀² + eps) / (σ² + eps))        b' = b + w (μ₀ - μ) / √(σ² + eps)
//! ```

use candle_core::{DType, Result, Storage, Tensor, Var};

use super::Running;
use crate::autograd::{Gradient, as_recorded, attach};
use crate::base::{Check, Fibers, compute_dtype, require};
use crate::distributed::Group;
use crate::primitives::{copy_of, untracked, widened};

const CHECK: Check = Check("batch_norm");

pub(crate) fn batch_norm_across(
    group: &Group,
    x: &Tensor,
    affine: Option<[&Tensor; 2]>,
    running: Running,
    eps: f64,
) -> Result<Tensor> {
    let (channels, serial) = (running.mean.elem_count(), group.note_shared_statistics());
    let own = group.meet("a BatchNorm's forward", (serial, channels), power_sums(x, channels))?;
    let [count] = group.sum([(x.elem_count() / channels) as f64])?;
    let means = (sum_over_ranks(group, serial, &own)? / count)?;
    let mean = if running.centred { means.get(0)? } else { means.get(0)?.zeros_like()? };
    let variance = (means.get(1)? - mean.sqr()?)?;

    let (fixed_mean, fixed_variance) = (mean.detach(), variance.detach().maximum(0.0)?);
    // Equal to the fixed variance, and with the gradient of the batch's.
    let deviation = ((&variance - variance.detach())? + (&fixed_variance + eps)?)?.sqrt()?;
    let (mut weight, mut bias) =
        ((deviation.detach() / &deviation)?, ((&fixed_mean - mean)? / deviation)?);
    if let Some(parameters) = affine {
        parameters.iter().try_for_each(|parameter| CHECK.parameter("a parameter", parameter, x))?;
        let [w, b] = parameters.map(|parameter| as_recorded(parameter).to_dtype(DType::F64));
        let w = w?;
        (weight, bias) = ((weight * &w)?, ((bias * w)? + b?)?);
    }
    let wide = |tensor: &Tensor| tensor.to_dtype(compute_dtype(x.dtype()));
    let (mean, variance) =
        (Var::from_tensor(&wide(&fixed_mean)?)?, Var::from_tensor(&wide(&fixed_variance)?)?);
    let fixed = Running { mean, variance, training: false, ..running };
    let y = super::batch_norm(x, Some([&wide(&weight)?, &wide(&bias)?]), fixed, eps)?;

    let blend = |old: &Var, new: Tensor| -> Result<Storage> {
        let kept = (old.detach().to_dtype(DType::F64)? * (1.0 - running.momentum))?;
        copy_of(&(kept + (new * running.momentum)?)?.to_dtype(old.dtype())?)
    };
    let unbiased = (fixed_variance * (count / (count - 1.0)))?;
    running.replace(blend(&running.mean, fixed_mean)?, blend(&running.variance, unbiased)?)?;
    Ok(y)
}

/// Each channel's Σ x and Σ x², as two rows of f64. Centring first keeps the variance's digits.
fn power_sums(x: &Tensor, channels: usize) -> Result<Tensor> {
    CHECK.float("input", x)?;
    require!(
        CHECK,
        x.rank() >= 2 && x.dims()[1] == channels && x.elem_count() > 0,
        "input has shape {:?}, expected [batch, {channels}, ...] with samples on every rank",
        x.dims()
    );
    let Fibers { outer, inner, .. } = Fibers::along(x.dims(), 1);
    let x = widened(&as_recorded(x))?.reshape((outer, channels, inner))?;
    let totals = |values: &Tensor| values.sum(2)?.to_dtype(DType::F64)?.sum(0);
    let count = (outer * inner) as f64;
    let guess = (totals(&x.detach())? / count)?.to_dtype(x.dtype())?;
    let offsets = x.broadcast_sub(&guess.unsqueeze(1)?)?;
    let (guess, first, second) =
        (guess.to_dtype(DType::F64)?, totals(&offsets)?, totals(&offsets.sqr()?)?);
    let sum = (&first + (&guess * count)?)?;
    Tensor::stack(&[&sum, &(second + (guess * (first + &sum)?)?)?], 0)
}

/// The sum over the ranks. Rank r will multiply its gradients by its weight t, so it gets `Σ tₛ gₛ / tᵣ`.
fn sum_over_ranks(group: &Group, serial: u64, own: &Tensor) -> Result<Tensor> {
    let summed = move |group: &Group, place: &str, own: &Tensor| {
        let total = untracked(group.meet(place, serial, copy_of(own))?, own.shape());
        group.sum_tensors(&[&total]).map(|()| total)
    };
    let total = copy_of(&summed(group, "a BatchNorm's sums", own)?)?;
    let group = group.clone();
    let inputs = if own.track_op() { std::slice::from_ref(own) } else { &[] };
    attach(CHECK.0, inputs, total, own.shape().clone(), move |grad| {
        let weight = group.backward_weight();
        let all = summed(&group, "a BatchNorm's backward", &grad.affine(weight, 0.0)?)?;
        Ok(vec![Some(Gradient::Own((all / weight)?))])
    })
}
