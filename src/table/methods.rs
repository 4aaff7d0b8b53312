//! A row for each differentiable method of Candle's `Tensor`, with the same call in PyTorch.

use candle_core::{D, DType, Device, IndexOp, Module, Result, Tensor};

use super::{Input, Role, Row, Values};

/// `row!(x[2, 3] in POSITIVE => x.log(), "x.log()")`: the inputs, the call, and PyTorch's. An input named
/// `ids` has integers.
macro_rules! row {
    ($($name:ident $dims:tt $(in $values:expr)?),+ => $call:expr, $torch:literal) => {{
        fn call(xs: &[Tensor]) -> Result<Tensor> {
            let [$($name),+] = xs else { unreachable!("a tensor for each input") };
            $call
        }
        let inputs = vec![$(input(stringify!($name), &$dims)$(.with($values))?),+];
        row(stringify!($call), inputs, $torch, call)
    }};
}

fn input(name: &'static str, dims: &[usize]) -> Input {
    Input::new(name, if name == "ids" { Role::Index } else { Role::Data }, dims)
}

fn row(code: &str, inputs: Vec<Input>, torch: &str, call: fn(&[Tensor]) -> Result<Tensor>) -> Row {
    let has_ties = inputs.iter().any(|input| matches!(input.values, Values::Whole(..)));
    let code = code.split_whitespace().collect::<String>();
    let name = if has_ties { format!("{code}, ties") } else { code };
    Row { has_slopes: !has_ties, ..Row::new(name, inputs, torch, call).stock(call) }
}

const POSITIVE: Values = Values::Between(0.5, 2.0);
/// With ties, and values on every kink.
const WHOLE: Values = Values::Whole(-2, 2);

pub fn methods() -> Vec<Row> {
    [functions(), arithmetic(), reductions(), products(), shapes(), indexing(), images()]
        .into_iter()
        .flatten()
        .collect()
}

/// Those that Candle can run there. It has no CUDA kernel for nearest upsampling along one axis.
pub fn methods_on(device: &Device) -> Vec<Row> {
    let lacks_a_kernel =
        |row: &Row| row.op.contains("nearest1d") || row.op.contains("interpolate1d");
    methods().into_iter().filter(|row| device.is_cpu() || !lacks_a_kernel(row)).collect()
}

#[rustfmt::skip]
fn functions() -> Vec<Row> {
    vec![
        row!(x[3, 7] => x.exp(), "x.exp()"),
        row!(x[3, 7] in POSITIVE => x.log(), "x.log()"),
        row!(x[3, 7] => x.sin(), "x.sin()"),
        row!(x[3, 7] => x.cos(), "x.cos()"),
        row!(x[3, 7] => x.tanh(), "x.tanh()"),
        row!(x[300, 401] => x.tanh()?.tanh(), "x.tanh().tanh()"),
        row!(x[3, 7] => x.neg(), "-x"),
        row!(x[3, 7] in POSITIVE => x.recip(), "x.reciprocal()"),
        row!(x[3, 7] => x.sqr(), "x.square()"),
        row!(x[3, 7] in POSITIVE => x.sqrt(), "x.sqrt()"),
        row!(x[3, 7] => x.erf(), "x.erf()"),
        row!(x[3, 7] => x.gelu(), "F.gelu(x, approximate='tanh')"),
        row!(x[3, 7] => x.gelu_erf(), "F.gelu(x)"),
        row!(x[3, 7] => x.silu(), "F.silu(x)"),
        row!(x[3, 7] => x.elu(0.5), "F.elu(x, 0.5)"),
        row!(x[3, 7] in WHOLE => x.elu(0.5), "F.elu(x, 0.5)"),
        row!(x[3, 7] => x.relu(), "x.relu()"),
        row!(x[3, 7] in WHOLE => x.relu(), "x.relu()"),
        row!(x[3, 7] => x.abs(), "x.abs()"),
        row!(x[3, 7] in WHOLE => x.abs(), "x.abs()"),
        row!(x[3, 7] => x.floor(), "x.floor()"),
        row!(x[3, 7] => x.ceil(), "x.ceil()"),
        row!(x[3, 7] => x.round(), "x.round()"),
        row!(x[3, 7] in WHOLE => x.round_to(1), "x.round(decimals=1)"),
        row!(x[3, 7] => x.sign(), "x.sign()"),
        row!(x[3, 7] => x.affine(-1.5, 0.25), "x * -1.5 + 0.25"),
        row!(x[3, 7] => x + 2.0, "x + 2"),
        row!(x[3, 7] => x * 0.0, "x * 0"),
        row!(x[3, 7] in POSITIVE => x.powf(-0.5), "x ** -0.5"),
        row!(x[3, 7] in WHOLE => x.powf(0.0), "x ** 0"),
        row!(x[3, 7] in WHOLE => x.powf(1.0), "x ** 1"),
        row!(x[3, 7] => x.powf(2.0), "x ** 2"),
        row!(x[3, 7] => x.powf(3.0), "x ** 3"),
        row!(x[3, 7] => x.clamp(-1.0, 1.0), "x.clamp(-1, 1)"),
        row!(x[3, 7] in WHOLE => x.clamp(-1.0, 1.0), "x.clamp(-1, 1)"),
        row!(x[3, 7] => x.apply(&Tensor::tanh), "x.tanh()"),
        row!(x[3, 7] => x.apply_t(&Tensor::tanh, true), "x.tanh()"),
        row!(x[3, 7] in WHOLE => candle_nn::Activation::Relu6.forward(x), "F.relu6(x)"),
        row!(x[3, 7] in WHOLE => candle_nn::Activation::LeakyRelu(0.25).forward(x), "F.leaky_relu(x, 0.25)"),
        row!(x[3, 7] in Values::Whole(-4, 4) => candle_nn::Activation::HardSigmoid.forward(x), "hard_sigmoid(x)"),
        row!(x[3, 7] => candle_nn::Activation::Mish.forward(x), "F.mish(x)"),
        row!(x[3, 7] in WHOLE => candle_nn::Activation::Mish.forward(&(x * 500.0)?), "F.mish(x * 500)"),
        row!(x[3, 7] => candle_nn::ops::sigmoid(x), "x.sigmoid()"),
    ]
}

#[rustfmt::skip]
fn arithmetic() -> Vec<Row> {
    vec![
        row!(x[3, 7], u[3, 7] => x.add(u), "x + u"),
        row!(x[3, 7], u[3, 7] => x.sub(u), "x - u"),
        row!(x[3, 7], u[3, 7] => x.mul(u), "x * u"),
        row!(x[3, 7], u[3, 7] in POSITIVE => x.div(u), "x / u"),
        row!(x[300, 401], u[300, 401] => ((x * u)? - (u + x)?.sin()?)?.tanh(), "(x * u - (u + x).sin()).tanh()"),
        row!(x[3, 7] => (x * x)? - (x + x)?, "x * x - (x + x)"),
        row!(x[3, 7], u[3, 7] => x.maximum(u), "x.maximum(u)"),
        row!(x[3, 7] in WHOLE, u[3, 7] in WHOLE => x.maximum(u), "x.maximum(u)"),
        row!(x[3, 7] in WHOLE, u[3, 7] in WHOLE => x.minimum(u), "x.minimum(u)"),
        row!(x[3, 7] in WHOLE => x.maximum(1.0), "x.maximum(x.new_tensor(1))"),
        row!(x[3, 7] in WHOLE, u[3, 7] in WHOLE => x.clamp(u, &(u + 2.0)?), "x.clamp(u, u + 2)"),
        row!(x[3, 7] in POSITIVE, u[3, 7] => x.pow(u), "x ** u"),
        row!(x[4, 7] in Values::Whole(0, 2), u[4, 7] in Values::Whole(1, 3) => x.pow(u), "x ** u"),
        row!(x[4, 1] in Values::Whole(0, 2), u[7] in Values::Whole(1, 3) => x.broadcast_pow(u), "x ** u"),
        row!(x[3, 1] in POSITIVE, u[7] => x.broadcast_pow(u), "x ** u"),
        row!(x[2, 3, 1, 5], u[3, 4, 1] => x.broadcast_add(u), "x + u"),
        row!(x[2, 3, 4], u[] => x.broadcast_sub(u), "x - u"),
        row!(x[2, 3, 4], u[3, 1] => x.broadcast_mul(u), "x * u"),
        row!(x[20, 70, 90], u[90], v[20, 70, 1] => x.broadcast_mul(u)?.broadcast_sub(v), "x * u - v"),
        row!(x[2, 3, 4], u[2, 1, 4] in POSITIVE => x.broadcast_div(u), "x / u"),
        row!(x[3, 7] in WHOLE, u[7] in WHOLE => x.broadcast_maximum(u), "x.maximum(u)"),
        row!(x[3, 7] in WHOLE, u[3, 1] in WHOLE => x.broadcast_minimum(u), "x.minimum(u)"),
        row!(x[3, 7], u[3, 7] => x.gt(u)?.where_cond(x, &u.sqr()?), "torch.where(x > u, x, u * u)"),
        row!(x[3, 7], u[3, 7], ids[7] in Values::Below(3) => ids.broadcast_as((3, 7))?.where_cond(x, u), "torch.where(ids != 0, x, u)"),
        row!(x[3, 7] => x * x.ge(0.5)?.to_dtype(x.dtype())?, "x * (x >= 0.5)"),
    ]
}

#[rustfmt::skip]
fn reductions() -> Vec<Row> {
    vec![
        row!(x[2, 3, 4] => x.sum(1), "x.sum(1)"),
        row!(x[2, 3, 4] => x.sum_keepdim((0, 2)), "x.sum((0, 2), keepdim=True)"),
        row!(x[2, 3, 4] => x.sum_all(), "x.sum()"),
        row!(x[2, 3, 4] => x.mean((1, 2)), "x.mean((1, 2))"),
        row!(x[2, 3, 4] => x.mean_keepdim(0), "x.mean(0, keepdim=True)"),
        row!(x[2, 3, 4] => x.mean_all(), "x.mean()"),
        row!(x[2, 3, 4] => x.var(2), "x.var(2)"),
        row!(x[2, 3, 4] => x.var_keepdim(1), "x.var(1, keepdim=True)"),
        row!(x[2, 3, 4] => x.max(1), "x.amax(1)"),
        row!(x[2, 5, 4] in WHOLE => x.max(1), "x.amax(1)"),
        row!(x[2, 5, 4] in WHOLE => x.max_keepdim(2), "x.amax(2, keepdim=True)"),
        row!(x[2, 5, 4] in WHOLE => x.max_all(), "x.max()"),
        row!(x[2, 5, 4] in WHOLE => x.min(0), "x.amin(0)"),
        row!(x[2, 5, 4] in WHOLE => x.min_keepdim(1), "x.amin(1, keepdim=True)"),
        row!(x[2, 5, 4] in WHOLE => x.min_all(), "x.min()"),
        row!(x[2, 3, 4] => x.log_sum_exp((0, 2)), "x.logsumexp((0, 2))"),
        row!(x[2, 5, 4] in WHOLE => x.log_sum_exp(1), "x.logsumexp(1)"),
        row!(x[2, 3, 4] => x.cumsum(1), "x.cumsum(1)"),
        row!(x[3, 7] => x.norm(), "x.norm()"),
        row!(x[3, 7] in Values::Whole(0, 0) => x.norm(), "x.norm()"),
    ]
}

#[rustfmt::skip]
fn products() -> Vec<Row> {
    vec![
        row!(x[3, 5], w[5, 4] => x.matmul(w), "x @ w"),
        row!(x[3, 5], w[4, 5] => x.matmul(&w.t()?), "x @ w.T"),
        row!(x[5, 3], w[4, 5] => x.t()?.matmul(&w.t()?), "x.T @ w.T"),
        row!(x[4, 4] => x.matmul(x)?.matmul(&x.t()?), "x @ x @ x.T"),
        row!(x[70, 150], w[90, 150] => x.matmul(&w.t()?)?.matmul(w), "x @ w.T @ w"),
        row!(x[2, 3, 4, 5], w[2, 3, 5, 2] => x.matmul(w), "x @ w"),
        row!(x[2, 5, 4], w[2, 3, 5] => x.t()?.matmul(&w.t()?), "x.mT @ w.mT"),
        row!(x[12, 40, 50], w[12, 70, 50] => x.matmul(&w.t()?), "x @ w.mT"),
        row!(x[2, 130, 120], w[2, 120, 110] => x.matmul(w), "x @ w"),
        row!(x[2, 3, 5], w[5, 4] => x.broadcast_matmul(w), "x @ w"),
        row!(x[2, 1, 3, 5], w[3, 5, 4] => x.broadcast_matmul(w), "x @ w"),
        row!(x[2, 3, 5], w[5, 4] => x.matmul(&w.broadcast_left(2)?), "x @ w"),
        row!(x[3, 5], u[5] => x.mv(u), "x.mv(u)"),
        row!(x[5], u[5] => x.dot(u), "x.dot(u)"),
    ]
}

#[rustfmt::skip]
fn shapes() -> Vec<Row> {
    vec![
        row!(x[2, 3, 4] => x.reshape((4, 6)), "x.reshape(4, 6)"),
        row!(x[2, 3, 4] => x.flatten(0, 1), "x.flatten(0, 1)"),
        row!(x[2, 3, 4] => x.flatten_to(1), "x.flatten(0, 1)"),
        row!(x[2, 3, 4] => x.flatten_from(1), "x.flatten(1)"),
        row!(x[2, 3, 4] => x.t()?.flatten_all(), "x.mT.flatten()"),
        row!(x[2, 1, 4] => x.squeeze(1), "x.squeeze(1)"),
        row!(x[2, 3, 4] => x.unsqueeze(3), "x.unsqueeze(3)"),
        row!(x[2, 3, 4] => x.transpose(0, 2), "x.transpose(0, 2)"),
        row!(x[2, 3, 4] => x.permute((1, 2, 0)), "x.permute(1, 2, 0)"),
        row!(x[40, 50, 60] => x.permute((1, 2, 0))?.contiguous()?.sqr(), "x.permute(1, 2, 0).square()"),
        row!(x[2, 3, 4] => x.force_contiguous(), "x.clone()"),
        row!(x[2, 3, 4] => x.copy(), "x.clone()"),
        row!(x[2, 3, 4] in WHOLE => x.to_dtype(DType::F32)?.to_dtype(x.dtype()), "x.float().to(x.dtype)"),
        row!(x[2, 3, 4] => x.to_device(&Device::Cpu)?.sqr()?.to_device(x.device()), "x.square()"),
        row!(x[3, 1] => x.broadcast_as((2, 3, 4)), "x.expand(2, 3, 4)"),
        row!(x[3, 1] => x.expand((1, 3, 1)), "x.expand(1, 3, 1)"),
        row!(x[3, 4] => x.broadcast_left(2), "x.expand(2, 3, 4)"),
        row!(x[2, 3] => x.repeat((2, 1, 3)), "x.repeat(2, 1, 3)"),
        row!(x[3], u[4] => Tensor::stack(&Tensor::meshgrid(&[x, u], false)?, 0), "torch.stack(torch.meshgrid(x, u, indexing='ij'))"),
        row!(x[2, 5, 4] => x.narrow(1, 1, 3), "x[:, 1:4]"),
        row!(x[2, 5, 4] => x.narrow(1, 0, 3)? * x.narrow(1, 2, 3)?, "x[:, :3] * x[:, 2:]"),
        row!(x[3, 5, 4] => x.i((1, 1..4, 2))? * x.i((2, 2.., 1))?, "x[1, 1:4, 2] * x[2, 2:, 1]"),
        row!(x[3, 5, 4] => x.permute((2, 0, 1))?.narrow(2, 1, 3)?.narrow(0, 2, 2)?.narrow(2, 1, 2), "x.permute(2, 0, 1)[2:, :, 2:4]"),
        row!(x[3, 4] => x.reshape((2, 6))?.narrow(1, 1, 4), "x.reshape(2, 6)[:, 1:5]"),
        row!(x[3, 4] => x.get(1), "x[1]"),
        row!(x[3, 4] => x.get_on_dim(1, 2), "x[:, 2]"),
        row!(x[3, 6] => x.chunk(3, 1).and_then(|parts| &parts[0] * &parts[2]), "x[:, :2] * x[:, 4:]"),
        row!(x[3, 5] => x.roll(2, 1), "x.roll(2, 1)"),
        row!(x[2, 3], u[1, 3] => Tensor::cat(&[x, u, x, x, u], 0), "torch.cat([x, u, x, x, u])"),
        row!(x[2, 3, 2], u[2, 1, 2] => Tensor::cat(&[x, u], 1), "torch.cat([x, u], 1)"),
        row!(x[2, 3], u[2, 3] => Tensor::stack(&[x, u], 2), "torch.stack([x, u], 2)"),
        row!(x[2, 3] => x.pad_with_zeros(1, 2, 1), "F.pad(x, (2, 1))"),
        row!(x[2, 3] => x.pad_with_same(1, 2, 1), "F.pad(x, (2, 1), mode='replicate')"),
        row!(x[5, 3], u[2, 3] => x.slice_scatter0(u, 1), "x.slice_scatter(u, 0, 1, 3)"),
        row!(x[3, 5], u[3, 2] => x.slice_scatter(u, 1, 2), "x.slice_scatter(u, 1, 2, 4)"),
        row!(x[4, 5], u[2, 3] => x.slice_assign(&[1..3, 2..5], u), "x.slice_scatter(x[1:3].slice_scatter(u, 1, 2, 5), 0, 1, 3)"),
    ]
}

#[rustfmt::skip]
fn indexing() -> Vec<Row> {
    const IDS: Values = Values::Below(4);
    vec![
        row!(x[4, 3], ids[6] in IDS => x.embedding(ids), "x[ids]"),
        row!(x[2, 4, 3], ids[6] in IDS => x.index_select(ids, 1), "x.index_select(1, ids)"),
        row!(x[2, 30, 3], ids[3] in IDS => x.index_select(ids, 1)? * x.index_select(ids, 1)?, "x.index_select(1, ids).square()"),
        row!(x[2, 4, 3], ids[2, 6, 3] in IDS => x.gather(ids, 1), "x.gather(1, ids)"),
        row!(x[3, 20], ids[3, 2] in IDS => x.gather(ids, 1)? * x.gather(ids, 1)?, "x.gather(1, ids).square()"),
        row!(x[3, 4], ids[2, 5] in IDS => x.gather(ids, 1), "x.gather(1, ids)"),
        row!(x[2, 4, 3], u[2, 6, 3], ids[6] in IDS => x.index_add(ids, u, 1), "x.index_add(1, ids, u)"),
        row!(x[3, 4], u[3, 3], ids[3, 3] in IDS => x.scatter_add(ids, u, 1), "x.scatter_add(1, ids, u)"),
        row!(x[3, 4], u[3, 1], ids[3, 1] in IDS => x.scatter(ids, u, 1), "x.scatter(1, ids, u)"),
        row!(x[3, 4] in WHOLE, u[3, 3], ids[3, 3] in IDS => x.scatter(ids, u, 1), "x.scatter(1, ids, u)"),
        row!(x[2, 3, 4] => x.flip(&[0, 2]), "x.flip(0, 2)"),
        row!(x[3, 5] => Ok(x.sort_last_dim(false)?.0), "x.sort(descending=True).values"),
        row!(x[3, 5] => x.gather(&x.argmax_keepdim(D::Minus1)?, 1), "x.amax(1, keepdim=True)"),
        row!(x[2, 7] => x.unfold(1, 3, 1), "x.unfold(1, 3, 1)"),
        row!(x[8, 3] => x.unfold(0, 2, 3), "x.unfold(0, 2, 3)"),
        row!(x[6, 2] => x.unfold(0, 2, 2), "x.unfold(0, 2, 2)"),
        row!(x[2, 6] => x.unfold(1, 3, 3), "x.unfold(1, 3, 3)"),
        row!(x[4, 4] => x.unfold(0, 4, 1), "x.unfold(0, 4, 1)"),
        row!(x[2, 5, 6] => x.unfold(1, 3, 2)?.unfold(2, 2, 1), "x.unfold(1, 3, 2).unfold(2, 2, 1)"),
    ]
}

#[rustfmt::skip]
fn images() -> Vec<Row> {
    vec![
        row!(x[2, 3, 9], w[4, 3, 3] => x.conv1d(w, 1, 2, 1, 1), "F.conv1d(x, w, None, 2, 1)"),
        row!(x[2, 4, 9], w[6, 2, 2] => x.conv1d_with_algo(w, 0, 1, 2, 2, None), "F.conv1d(x, w, None, 1, 0, 2, 2)"),
        row!(x[2, 3, 6, 7], w[2, 3, 3, 2] => x.conv2d(w, 1, 2, 1, 1), "F.conv2d(x, w, None, 2, 1)"),
        row!(x[1, 4, 5, 6], w[2, 2, 2, 2] => x.conv2d_with_algo(w, 0, 1, 2, 2, None), "F.conv2d(x, w, None, 1, 0, 2, 2)"),
        row!(x[2, 3, 5], w[3, 2, 3] => x.conv_transpose1d(w, 1, 1, 2, 1, 1), "F.conv_transpose1d(x, w, None, 2, 1, 1)"),
        row!(x[1, 4, 5], w[4, 2, 3] => x.conv_transpose1d(w, 0, 0, 2, 1, 2), "F.conv_transpose1d(x, w, None, 2, 0, 0, 2)"),
        row!(x[2, 3, 3, 4], w[3, 2, 3, 2] => x.conv_transpose2d(w, 1, 1, 2, 1), "F.conv_transpose2d(x, w, None, 2, 1, 1)"),
        row!(x[2, 2, 5, 7] => x.avg_pool2d(2), "F.avg_pool2d(x, 2)"),
        row!(x[2, 2, 5, 7] => x.avg_pool2d_with_stride((4, 2), (1, 2)), "F.avg_pool2d(x, (4, 2), (1, 2))"),
        row!(x[2, 2, 5, 7] => x.max_pool2d(2), "F.max_pool2d(x, 2)"),
        row!(x[2, 2, 5, 7] in WHOLE => x.max_pool2d(2), "F.max_pool2d(x, 2)"),
        row!(x[2, 2, 5, 7] in WHOLE => x.max_pool2d_with_stride(3, 2), "F.max_pool2d(x, 3, 2)"),
        row!(x[2, 2, 5] => x.upsample_nearest1d(10), "F.interpolate(x, 10)"),
        row!(x[2, 2, 5] => x.interpolate1d(7), "F.interpolate(x, 7)"),
        row!(x[2, 2, 3, 4] => x.upsample_nearest2d(6, 8), "F.interpolate(x, (6, 8))"),
        row!(x[2, 2, 3, 4] => x.interpolate2d(7, 3), "F.interpolate(x, (7, 3))"),
        row!(x[2, 2, 3, 4] => x.upsample_bilinear2d(7, 5, false), "F.interpolate(x, (7, 5), mode='bilinear')"),
        row!(x[2, 2, 3, 4] => x.upsample_bilinear2d(7, 3, true), "F.interpolate(x, (7, 3), mode='bilinear', align_corners=True)"),
        row!(x[2, 2, 3, 4] => x.upsample_bilinear2d_with_scale(2.0, 1.5, false), "F.interpolate(x, None, (2, 1.5), 'bilinear')"),
    ]
}
