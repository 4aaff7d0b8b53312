use candle_core::{Module, ModuleT, Tensor};
use candle_fused::{BatchNorm, GroupNorm, LayerNorm, RmsNorm, ops};

use super::super::{Input, Role, Row, Values};
use super::{data, python, titled};

fn parameter(name: &'static str, dims: &[usize]) -> Input {
    Input::new(name, Role::Parameter, dims)
}

/// Normalises the last `rank` dimensions.
pub fn layer_norm(dims: &[usize], rank: usize, bias: bool) -> Row {
    let shape = &dims[dims.len() - rank..];
    let mut inputs = vec![data("x", dims), parameter("w", shape)];
    if !bias {
        return Row::new("layer_norm", inputs, "F.layer_norm(x, w.shape, w)", |xs| {
            LayerNorm::new_no_bias(xs[1].clone(), 1e-5).forward(&xs[0])
        });
    }
    inputs.push(parameter("b", shape));
    let row = Row::new("layer_norm", inputs, "F.layer_norm(x, w.shape, w, b)", |xs| {
        LayerNorm::new(xs[1].clone(), xs[2].clone(), 1e-5).forward(&xs[0])
    });
    if rank > 1 {
        return row;
    }
    row.stock(|xs| candle_nn::LayerNorm::new(xs[1].clone(), xs[2].clone(), 1e-5).forward(&xs[0]))
        .slow(|xs| candle_nn::ops::layer_norm_slow(&xs[0], &xs[1], &xs[2], 1e-5))
}

pub fn rms_norm(dims: &[usize], rank: usize) -> Row {
    let inputs = vec![data("x", dims), parameter("w", &dims[dims.len() - rank..])];
    let row = Row::new("rms_norm", inputs, "F.rms_norm(x, w.shape, w, 1e-5)", |xs| {
        RmsNorm::new(xs[1].clone(), 1e-5).forward(&xs[0])
    });
    if rank > 1 {
        return row;
    }
    row.stock(|xs| candle_nn::RmsNorm::new(xs[1].clone(), 1e-5).forward(&xs[0]))
        .slow(|xs| candle_nn::ops::rms_norm_slow(&xs[0], &xs[1], 1e-5))
}

pub fn group_norm(dims: &[usize], groups: usize) -> Row {
    let (channels, torch) = (dims[1], format!("F.group_norm(x, {groups}, w, b)"));
    let inputs = vec![data("x", dims), parameter("w", &[channels]), parameter("b", &[channels])];
    let call = move |xs: &[Tensor]| {
        GroupNorm::new(xs[1].clone(), xs[2].clone(), channels, groups, 1e-5)?.forward(&xs[0])
    };
    let row = Row::new(format!("group_norm, {groups} groups"), inputs, torch, call);
    if dims.len() == 2 {
        return row;
    }
    row.stock(move |xs| {
        candle_nn::GroupNorm::new(xs[1].clone(), xs[2].clone(), channels, groups, 1e-5)?
            .forward(&xs[0])
    })
}

pub fn batch_norm(dims: &[usize], training: bool, affine: bool) -> Row {
    batch_norm_with(dims, training, affine, false)
}

pub fn batch_norm_with(dims: &[usize], training: bool, affine: bool, relu: bool) -> Row {
    let channels = dims[1];
    let mut inputs = vec![data("x", dims)];
    if affine {
        inputs.extend([parameter("w", &[channels]), parameter("b", &[channels])]);
    }
    // Every channel starts with a running mean of 0.25 and a running variance of 1.5.
    let running = move |x: &Tensor, value: f64| {
        Tensor::full(value, channels, &candle_core::Device::Cpu)?
            .to_dtype(x.dtype())?
            .to_device(x.device())
    };
    let torch = format!(
        "F.batch_norm(x, x.new_full([{channels}], 0.25), x.new_full([{channels}], 1.5), {}training={}){}",
        if affine { "w, b, " } else { "" },
        python(training),
        if relu { ".relu()" } else { "" }
    );
    macro_rules! call {
        ($layer:ty, |$norm:ident, $x:ident| $rectified:expr) => {
            move |xs| {
                let (mean, variance) = (running(&xs[0], 0.25)?, running(&xs[0], 1.5)?);
                let layer = match xs {
                    [_, w, b] => {
                        <$layer>::new(channels, mean, variance, w.clone(), b.clone(), 1e-5)
                    }
                    _ => <$layer>::new_no_bias(channels, mean, variance, 1e-5),
                };
                let ($norm, $x) = (layer?, &xs[0]);
                if relu { $rectified } else { $norm.forward_t($x, training) }
            }
        };
    }
    let title = titled("batch_norm", &[(!training, "eval"), (relu, "relu")]);
    Row::new(title, inputs, torch, call!(BatchNorm, |norm, x| norm.forward_relu_t(x, training)))
        .stock(call!(candle_nn::BatchNorm, |norm, x| norm.forward_t(x, training)?.relu()))
}

pub fn softmax(dims: &[usize], dim: usize, log: bool) -> Row {
    let (op, is_last) = (if log { "log_softmax" } else { "softmax" }, dim + 1 == dims.len());
    let inputs = vec![data("x", dims).with(Values::Between(-5.0, 5.0))];
    let call = move |xs: &[Tensor]| {
        if log { ops::log_softmax(&xs[0], dim) } else { ops::softmax(&xs[0], dim) }
    };
    let slow = move |xs: &[Tensor]| {
        if log {
            candle_nn::ops::log_softmax(&xs[0], dim)
        } else {
            candle_nn::ops::softmax(&xs[0], dim)
        }
    };
    let row = Row::new(
        titled(op, &[(!is_last, &format!("dim {dim}"))]),
        inputs,
        format!("F.{op}(x, {dim})"),
        call,
    );
    if is_last && !log {
        row.stock(|xs| candle_nn::ops::softmax_last_dim(&xs[0])).slow(slow)
    } else {
        row.stock(slow)
    }
}
