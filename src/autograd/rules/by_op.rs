//! Rules for the ops that the crate has too: they borrow its backward.

use candle_core::{DType, Result, Tensor, bail};

use super::rule::{Rule, edge, joint_edge, kept};
use crate::autograd::gradient::{Gradient, Gradients, suits_kernels};
use crate::autograd::pass;
use crate::autograd::upstream::Upstream;
use crate::base::{Check, Moment, Window};
use crate::fuse::{Builtin, Expr};
use crate::ops::activation::{self, Function};
use crate::ops::conv::Convolution;
use crate::ops::pooling::{self, Score};
use crate::ops::resample;
use crate::primitives::{copy_of, leaf, to_host, widened};

pub(super) fn gelu(x: &Tensor) -> Rule {
    activation("gelu", Function::GeluTanh, x)
}

pub(super) fn gelu_erf(x: &Tensor) -> Rule {
    activation("gelu_erf", Function::GeluErf, x)
}

pub(super) fn silu(x: &Tensor) -> Rule {
    activation("silu", Function::Silu, x)
}

pub(super) fn elu(x: &Tensor, alpha: f64) -> Rule {
    static GRADIENT: Builtin<2> =
        Builtin::new(|[g, x]| g * x.gt(0.0).select(1.0, x.exp() * Expr::setting(0)));
    let back = edge(x, [x], move |g, [x]| {
        GRADIENT.apply(Check("elu"), [&g.into_tensor()?, x], &[alpha]).map(Gradient::fresh)
    });
    Rule::new("elu", [back])
}

fn activation(name: &'static str, function: Function, x: &Tensor) -> Rule {
    let back = edge(x, [x], move |g, [x]| {
        let mut gradients = if suits_kernels(x) {
            activation::gradients(name, function, x, &Upstream::new(g)?)?
        } else {
            let composed = |xs: &[Tensor]| function.compose(&widened(&xs[0])?)?.to_dtype(x.dtype());
            replay(composed, std::slice::from_ref(x), &[true], g)?
        };
        Ok(gradients.swap_remove(0).expect("the input is wanted"))
    });
    Rule::new(name, [back])
}

/// A transposed convolution has an `output_padding`.
pub(super) fn conv(
    operands: [&Tensor; 2],
    [padding, stride, dilation]: [usize; 3],
    output_padding: Option<usize>,
    y: &Tensor,
) -> Rule {
    type Method = fn(Convolution, &Tensor, &Tensor, Option<&Tensor>) -> Result<Tensor>;
    let (name, instead, method): (_, _, Method) = match (y.rank(), output_padding) {
        (3, None) => ("conv1d", "Convolution::conv1d", Convolution::conv1d),
        (_, None) => ("conv2d", "Convolution::conv2d", Convolution::conv2d),
        (3, _) => {
            ("conv_transpose1d", "Convolution::conv_transpose1d", Convolution::conv_transpose1d)
        }
        (_, _) => {
            ("conv_transpose2d", "Convolution::conv_transpose2d", Convolution::conv_transpose2d)
        }
    };
    let settings = Convolution::new().padding(padding).stride(stride).dilation(dilation);
    let settings = settings.output_padding(output_padding.unwrap_or(0));
    as_own_op([name, instead], &operands, y, move |xs| method(settings, &xs[0], &xs[1], None))
}

type Pair = (usize, usize);

pub(super) fn avg_pool(x: &Tensor, kernel: Pair, stride: Pair, y: &Tensor) -> Rule {
    let pool = move |xs: &[Tensor]| resample::average(&xs[0], Window::new(kernel, stride));
    as_own_op(["avg_pool2d", "ops::avg_pool2d"], &[x], y, pool)
}

pub(super) fn max_pool(x: &Tensor, kernel: Pair, stride: Pair, y: &Tensor) -> Rule {
    let pool =
        move |xs: &[Tensor]| pooling::select(&xs[0], Window::new(kernel, stride), Score::Value);
    as_own_op(["max_pool2d", "ops::max_pool2d"], &[x], y, pool)
}

pub(super) fn bilinear(x: &Tensor, size: [usize; 2], align_corners: bool, y: &Tensor) -> Rule {
    let resize = move |xs: &[Tensor]| resample::bilinear(&xs[0], size, align_corners);
    as_own_op(["upsample_bilinear2d", "ops::upsample_bilinear2d"], &[x], y, resize)
}

/// Runs the crate's op `own` on the same inputs, and takes its gradients. Some of Candle's kernels misread
/// some layouts, so the results must agree: no gradient is right for a forward that was wrong.
fn as_own_op(
    [name, instead]: [&'static str; 2],
    inputs: &[&Tensor],
    y: &Tensor,
    own: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
) -> Rule {
    let saved: Vec<Tensor> = [y].iter().chain(inputs).map(|tensor| kept(tensor)).collect();
    let all = joint_edge(inputs, &saved, move |g, saved, wanted| {
        let (y, inputs) = (&saved[0], &saved[1..]);
        let checked = |stand_ins: &[Tensor]| {
            let again = own(stand_ins)?;
            if !agree(y, &again, inputs)? {
                bail!(
                    "{name}: Candle's result of shape {:?} is not what its inputs give, so its forward was wrong for these shapes, strides and dtypes, or an input has changed since; expected candle_fused::{instead} in its place",
                    y.dims()
                )
            }
            Ok(again)
        };
        replay(checked, inputs, wanted, g)
    });
    Rule::new(name, [all])
}

/// The gradients of `f` at `inputs`, by a pass of their own.
fn replay(
    f: impl Fn(&[Tensor]) -> Result<Tensor>,
    inputs: &[Tensor],
    wanted: &[bool],
    g: Gradient,
) -> Result<Gradients> {
    let stand_in = |(input, &is_wanted): (&Tensor, &bool)| match is_wanted {
        // Second derivatives need the graph of the input.
        true if input.track_op() => input.force_contiguous(),
        true => Ok(leaf(copy_of(input)?, input.shape())),
        false => Ok(input.detach()),
    };
    let stand_ins = inputs.iter().zip(wanted).map(stand_in).collect::<Result<Vec<_>>>()?;
    let floor = Moment::now();
    pass::between(vec![(f(&stand_ins)?, g)], floor, stand_ins.iter().map(Moment::of))
}

/// Whether two results differ by no more than rounding, wherever both are finite.
fn agree(y: &Tensor, again: &Tensor, inputs: &[Tensor]) -> Result<bool> {
    if y.dims() != again.dims() {
        return Ok(false);
    }
    let tolerance = match y.dtype() {
        DType::F64 => 1e-6,
        DType::F32 if y.device().is_cpu() => 1e-3,
        // cuDNN may round to TF32.
        DType::F32 => 2e-2,
        _ => 0.25,
    };
    let gap = largest(&(widened(&y.detach())? - widened(&again.detach())?)?)?;
    let size = largest(again)?;
    if gap <= tolerance * size {
        return Ok(true);
    }
    // The terms of every sum may cancel, and leave only their rounding.
    let largest_term = inputs.iter().map(largest).product::<Result<f64>>()?;
    Ok(gap <= tolerance * largest_term)
}

/// The largest magnitude that is finite.
fn largest(x: &Tensor) -> Result<f64> {
    let sizes = widened(&x.detach())?.abs()?;
    let finite = sizes.lt(f64::INFINITY)?.where_cond(&sizes, &sizes.zeros_like()?)?;
    Ok(to_host(&finite.max_all()?)?[0])
}
