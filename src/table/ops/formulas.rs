use std::f64::consts::FRAC_1_SQRT_2;

use candle_core::Tensor;
use candle_fused::{Expr, fuse, ops};

use super::super::{Input, Role, Row, Values};
use super::data;

/// Formulas as users would write them. Each takes `[batch, rows, columns]`.
pub const FORMULAS: [&str; 12] = [
    "DyT",
    "gate of three",
    "norm with a scale for each sample",
    "softmax",
    "Snake for each channel",
    "logsumexp",
    "rms_norm",
    "layer_norm",
    "gelu",
    "gelu_erf",
    "two branches",
    "position bias",
];

fn fused<const N: usize>(
    name: &str,
    inputs: [Input; N],
    torch: &str,
    formula: fn([Expr; N]) -> Expr,
) -> Row {
    let op = fuse(formula).unwrap();
    Row::new(format!("fuse, {name}"), inputs.into(), torch, move |xs| {
        op.apply(std::array::from_fn(|at| &xs[at]))
    })
}

fn parameter(name: &'static str, dims: &[usize]) -> Input {
    Input::new(name, Role::Parameter, dims)
}

fn rms(x: Expr) -> Expr {
    x * (x.sqr().row_mean() + 1e-5).rsqrt()
}

fn softmax(x: Expr) -> Expr {
    let powers = (x - x.row_max()).exp();
    powers / powers.row_sum()
}

pub fn formula(name: &str, dims @ [batch, rows, columns]: [usize; 3]) -> Row {
    let (x, w, b) = (data("x", &dims), parameter("w", &[columns]), parameter("b", &[columns]));
    let torch_rms = "x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()";
    match name {
        "DyT" => {
            let inputs = [x, parameter("a", &[1]), w, b];
            fused(name, inputs, "(x * a).tanh() * w + b", |[x, a, w, b]| (x * a).tanh() * w + b)
        }
        "gate of three" => {
            let inputs = [x, data("u", &dims), data("v", &dims)];
            fused(name, inputs, "x.sigmoid() * u + (1 - x.sigmoid()) * v", |[x, u, v]| {
                x.sigmoid() * u + (1.0 - x.sigmoid()) * v
            })
        }
        "norm with a scale for each sample" => {
            let inputs = [x, data("s", &[batch, 1, columns]), data("b", &[batch, 1, columns])];
            fused(name, inputs, &format!("{torch_rms} * (1 + s) + b"), |[x, s, b]| {
                rms(x) * (1.0 + s) + b
            })
        }
        "softmax" => fused(name, [x], "x.softmax(-1)", |[x]| softmax(x))
            .beside(|xs| ops::softmax_last_dim(&xs[0])),
        "Snake for each channel" => {
            let inputs = [x, parameter("a", &[rows, 1]).with(Values::Between(0.5, 2.0))];
            fused(name, inputs, "x + (a * x).sin().square() / a", |[x, a]| {
                x + (a * x).sin().sqr() / a
            })
        }
        "logsumexp" => fused(name, [x], "x.logsumexp(-1, keepdim=True)", |[x]| {
            (x - x.row_max()).exp().row_sum().log() + x.row_max()
        }),
        "rms_norm" => fused(name, [x, w], &format!("{torch_rms} * w"), |[x, w]| rms(x) * w)
            .beside(|xs| ops::rms_norm(&xs[0], &xs[1], 1e-5)),
        "layer_norm" => fused(name, [x, w, b], "F.layer_norm(x, w.shape, w, b)", |[x, w, b]| {
            rms(x - x.row_mean()) * w + b
        })
        .beside(|xs| ops::layer_norm(&xs[0], &xs[1], &xs[2], 1e-5)),
        "gelu" => fused(name, [x], "F.gelu(x, approximate='tanh')", |[x]| {
            0.5 * x * (1.0 + (0.7978845608028654 * (x + 0.044715 * x * x * x)).tanh())
        })
        .beside(|xs| ops::gelu(&xs[0])),
        "gelu_erf" => {
            fused(name, [x], "F.gelu(x)", |[x]| 0.5 * x * (1.0 + (x * FRAC_1_SQRT_2).erf()))
                .beside(|xs| ops::gelu_erf(&xs[0]))
        }
        "two branches" => {
            fused(name, [x, w], "torch.where(x > 0, x.abs().log1p() * w, x.square())", |[x, w]| {
                x.gt(0.0).select(x.log1p() * w, x.sqr())
            })
        }
        _ => {
            let inputs = [x, parameter("p", &[rows, columns])];
            fused(name, inputs, "(x * 0.25 + p).softmax(-1)", |[x, p]| softmax(x * 0.25 + p))
        }
    }
}

pub fn tanh(dims: &[usize]) -> Row {
    Row::new("tanh", vec![data("x", dims)], "x.tanh()", |xs| ops::tanh(&xs[0]))
        .stock(|xs| xs[0].tanh())
}

pub fn softplus(dims: &[usize]) -> Row {
    Row::new("softplus", vec![data("x", dims)], "F.softplus(x)", |xs| ops::softplus(&xs[0]))
}

pub fn normalize(dims: &[usize], dim: usize) -> Row {
    let torch = format!("F.normalize(x, dim={dim})");
    Row::new(format!("normalize, dim {dim}"), vec![data("x", dims)], torch, move |xs| {
        ops::normalize(&xs[0], dim)
    })
}

/// `other` broadcasts with `dims`, and has their batch.
pub fn cosine_similarity(dims: &[usize], other: &[usize], dim: usize) -> Row {
    let (inputs, torch) =
        (vec![data("x", dims), data("u", other)], format!("F.cosine_similarity(x, u, {dim})"));
    Row::new(format!("cosine_similarity, dim {dim}"), inputs, torch, move |xs| {
        ops::cosine_similarity(&xs[0], &xs[1], dim)
    })
}

pub fn masked_mean(dims: &[usize], dim: usize) -> Row {
    let inputs =
        vec![data("x", dims), Input::new("m", Role::Index, &dims[..=dim]).with(Values::Below(2))];
    Row::new(
        format!("masked_mean, dim {dim}"),
        inputs,
        format!("masked_mean(x, m, {dim})"),
        move |xs| ops::masked_mean(&xs[0], &xs[1], dim),
    )
}

pub fn broadcast_add(dims: &[usize], other: &[usize]) -> Row {
    let inputs = vec![data("x", dims), parameter("w", other)];
    Row::new("broadcast_add", inputs, "x + w", |xs| ops::broadcast_add(&xs[0], &xs[1]))
        .stock(|xs| xs[0].broadcast_add(&xs[1]))
}

pub fn broadcast_mul(dims: &[usize], other: &[usize]) -> Row {
    let inputs = vec![data("x", dims), parameter("w", other)];
    Row::new("broadcast_mul", inputs, "x * w", |xs| ops::broadcast_mul(&xs[0], &xs[1]))
        .stock(|xs| xs[0].broadcast_mul(&xs[1]))
}

pub fn cumsum(dims: &[usize], dim: usize) -> Row {
    let call = move |xs: &[Tensor]| ops::cumsum(&xs[0], dim);
    Row::new(format!("cumsum, dim {dim}"), vec![data("x", dims)], format!("x.cumsum({dim})"), call)
}
