use candle_core::{Module, Result, Tensor};
use candle_fused::{Activation, PReLU, ops};

use super::super::{Input, Role, Row, Values};
use super::data;

/// Exact in f32, which `selu` takes them in.
const SELU: [f32; 2] = [1.671875, 1.046875];

/// Each but the first is also a gate, with `_mul` after its name.
pub const ACTIVATIONS: [&str; 14] = [
    "swiglu",
    "silu",
    "gelu",
    "gelu_erf",
    "sigmoid",
    "mish",
    "relu",
    "relu6",
    "relu2",
    "hard_sigmoid",
    "hard_swish",
    "leaky_relu",
    "elu",
    "selu",
];

/// The expression in PyTorch, and the variant if there is one.
fn definition(name: &str) -> (String, Option<Activation>) {
    let (torch, variant) = match name {
        "swiglu" => ("swiglu(x)", Activation::Swiglu),
        "silu" => ("F.silu(x)", Activation::Silu),
        "gelu" => ("F.gelu(x, approximate='tanh')", Activation::NewGelu),
        "gelu_erf" => ("F.gelu(x)", Activation::Gelu),
        "sigmoid" => ("x.sigmoid()", Activation::Sigmoid),
        "mish" => ("F.mish(x)", Activation::Mish),
        "relu" => ("F.relu(x)", Activation::Relu),
        "relu6" => ("F.relu6(x)", Activation::Relu6),
        "relu2" => ("F.relu(x).square()", Activation::Relu2),
        "hard_sigmoid" => ("hard_sigmoid(x)", Activation::HardSigmoid),
        "hard_swish" => ("F.hardswish(x)", Activation::HardSwish),
        "leaky_relu" => ("F.leaky_relu(x, 0.2)", Activation::LeakyRelu(0.2)),
        "elu" => ("F.elu(x, 0.7)", Activation::Elu(0.7)),
        _ => return (format!("torch.ops.aten.elu(x, {}, {})", SELU[0], SELU[1]), None),
    };
    (torch.to_owned(), Some(variant))
}

/// The op's function of its own, where it has one.
fn fused(op: &str, variant: Option<Activation>, xs: &[Tensor]) -> Result<Tensor> {
    match (op, variant, xs) {
        ("swiglu", _, [x]) => ops::swiglu(x),
        ("silu", _, [x]) => ops::silu(x),
        ("gelu", _, [x]) => ops::gelu(x),
        ("gelu_erf", _, [x]) => ops::gelu_erf(x),
        ("sigmoid", _, [x]) => ops::sigmoid(x),
        ("mish", _, [x]) => ops::mish(x),
        ("hard_sigmoid", _, [x]) => ops::hard_sigmoid(x),
        ("leaky_relu", _, [x]) => ops::leaky_relu(x, 0.2),
        ("silu_mul", _, [x, u]) => ops::silu_mul(x, u),
        ("gelu_mul", _, [x, u]) => ops::gelu_mul(x, u),
        (_, Some(variant), [x]) => ops::activate(x, variant),
        (_, Some(variant), _) => ops::activate_mul(&xs[0], &xs[1], variant),
        (_, None, [x]) => ops::selu(x, SELU[0], SELU[1]),
        (_, None, _) => ops::selu_mul(&xs[0], &xs[1], SELU[0], SELU[1]),
    }
}

pub fn activation(op: &str, dims: &[usize]) -> Row {
    let (mut torch, variant) = definition(op.trim_end_matches("_mul"));
    let bound = if op.starts_with("relu6") { 8.0 } else { 6.0 };
    let mut inputs = vec![data("x", dims).with(Values::Between(-bound, bound))];
    if op.ends_with("_mul") {
        inputs.push(data("u", dims));
        torch += " * u";
    }
    let name = op.to_owned();
    Row::new(op, inputs, torch, move |xs| fused(&name, variant, xs)).stock(move |xs| {
        let y = match variant {
            Some(variant) => variant.forward(&xs[0])?,
            None => candle_nn::ops::selu(&xs[0], SELU[0], SELU[1])?,
        };
        xs.get(1).map_or(Ok(y.clone()), |u| y * u)
    })
}

/// `weight` is `[1]`, the channels, or the whole of `dims`.
pub fn prelu(dims: &[usize], weight: &[usize]) -> Row {
    let (role, torch) = match weight.len() {
        1 => (Role::Parameter, "F.prelu(x, w)"),
        _ => (Role::Data, "torch.where(x > 0, x, x * w)"),
    };
    let is_scalar = weight == [1];
    let inputs = vec![data("x", dims), Input::new("w", role, weight)];
    Row::new("prelu", inputs, torch, move |xs| PReLU::new(xs[1].clone(), is_scalar).forward(&xs[0]))
        .stock(move |xs| candle_nn::PReLU::new(xs[1].clone(), is_scalar).forward(&xs[0]))
}

pub fn prelu_mul(dims: &[usize]) -> Row {
    let inputs =
        vec![data("x", dims), Input::new("w", Role::Parameter, &dims[1..2]), data("u", dims)];
    Row::new("prelu, gated", inputs, "F.prelu(x, w) * u", |xs| {
        PReLU::new(xs[1].clone(), false).forward_mul(&xs[0], &xs[2])
    })
}
