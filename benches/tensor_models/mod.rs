//! Models written with `Tensor`'s methods alone. tools/pytorch/reference.py has the same in PyTorch.

use candle_core::{D, IndexOp, Result, Tensor};
use op_table::{Input, Role, Row, Values};

pub fn all() -> Vec<Row> {
    vec![mlp(), transformer(), recurrence(512), recurrence(5120)]
}

fn model(
    name: &str,
    inputs: Vec<Input>,
    torch: &str,
    call: fn(&[Tensor]) -> Result<Tensor>,
) -> Row {
    let names: Vec<&str> = inputs.iter().map(|input| input.name).collect();
    let torch = format!("{torch}({})", names.join(", "));
    Row::new(name, inputs, torch, call)
}

fn data(dims: &[usize]) -> Input {
    Input::new("x", Role::Data, dims)
}

fn weight(name: &'static str, dims: &[usize]) -> Input {
    let bound = (dims[dims.len() - 1] as f64).powf(-0.5);
    Input::new(name, Role::Weight, dims).with(Values::Between(-bound, bound))
}

fn project(x: &Tensor, w: &Tensor) -> Result<Tensor> {
    x.broadcast_matmul(&w.t()?)
}

/// Four layers of width 512 on 1,024 rows.
fn mlp() -> Row {
    let layers = [["w1", "b1"], ["w2", "b2"], ["w3", "b3"], ["w4", "b4"]];
    let weights = layers.into_iter().flat_map(|[w, b]| [weight(w, &[512, 512]), weight(b, &[512])]);
    let inputs = [data(&[1024, 512])].into_iter().chain(weights).collect();
    model("tanh MLP", inputs, "tanh_mlp", |xs| {
        let layer =
            |x: Tensor, own: &[Tensor]| project(&x, &own[0])?.broadcast_add(&own[1])?.tanh();
        xs[1..].chunks(2).try_fold(xs[0].clone(), layer)?.sqr()?.mean_all()
    })
}

/// Two blocks of width 256, with four heads, on 8 × 128 tokens.
fn transformer() -> Row {
    let blocks = [
        ["g1", "qkv1", "out1", "h1", "up1", "down1"],
        ["g2", "qkv2", "out2", "h2", "up2", "down2"],
    ];
    let shapes: [&[usize]; 6] =
        [&[256], &[768, 256], &[256, 256], &[256], &[1024, 256], &[256, 1024]];
    let weights = blocks.into_iter().flat_map(|names| names.into_iter().zip(shapes));
    let inputs =
        [data(&[8, 128, 256])].into_iter().chain(weights.map(|(name, dims)| weight(name, dims)));
    model("two transformer blocks", inputs.collect(), "transformer_blocks", |xs| {
        xs[1..].chunks(6).try_fold(xs[0].clone(), block)?.sqr()?.mean_all()
    })
}

fn block(x: Tensor, weights: &[Tensor]) -> Result<Tensor> {
    let [first_gain, qkv, out, second_gain, up, down] = weights else { unreachable!("six each") };
    let (batch, time, width) = x.dims3()?;
    let packed = project(&norm(&x, first_gain)?, qkv)?;
    let heads = |part: usize| {
        let part = packed.narrow(2, part * width, width)?.reshape((batch, time, 4, ()))?;
        part.transpose(1, 2)?.contiguous()
    };
    let scores = (heads(0)?.matmul(&heads(1)?.t()?)? * 0.125)?;
    let mixed = softmax(&scores)?.matmul(&heads(2)?)?.transpose(1, 2)?.reshape(x.shape())?;
    let x = (x + project(&mixed, out)?)?;
    &x + project(&project(&norm(&x, second_gain)?, up)?.gelu_erf()?, down)?
}

fn norm(x: &Tensor, gain: &Tensor) -> Result<Tensor> {
    let centred = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
    let deviation = (centred.sqr()?.mean_keepdim(D::Minus1)? + 1e-5)?.sqrt()?;
    centred.broadcast_div(&deviation)?.broadcast_mul(gain)
}

fn softmax(x: &Tensor) -> Result<Tensor> {
    let powers = x.broadcast_sub(&x.max_keepdim(D::Minus1)?)?.exp()?;
    powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)
}

/// A plain RNN of width 128 at batch 16, which takes each time step out of its input.
fn recurrence(steps: usize) -> Row {
    let inputs = vec![data(&[16, steps, 128]), weight("w", &[128, 128]), weight("u", &[128, 128])];
    model(&format!("loop over {steps} time steps"), inputs, "recurrence", |xs| {
        let (x, mut states) = (&xs[0], Vec::new());
        let mut state = x.i((.., 0))?.zeros_like()?;
        for step in 0..x.dim(1)? {
            state = (x.i((.., step))?.matmul(&xs[1].t()?)? + state.matmul(&xs[2].t()?)?)?.tanh()?;
            states.push(state.clone());
        }
        Tensor::stack(&states, 1)?.sqr()?.mean_all()
    })
}
