//! What single ops need.

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::loss::CrossEntropy;
use candle_fused::pretrained::{Lora, LoraConfig};
use candle_fused::{
    Convolution, Embedding, Linear, Recurrent, VarBuilder, VarMap, Window, backward, checkpoint,
    fuse, ops,
};

use crate::allocator::bytes;
use crate::random;

pub const CHECKS: &[crate::Check] = &[
    forward_linear,
    forward_linear_with_an_adapter,
    quantized_weight,
    attention,
    pooling,
    convolution,
    wide_window,
    few_fibers,
    checkpointing,
    handing_over,
    tied_table,
    formula,
    recurrence,
];

fn quantized_weight() -> Result<()> {
    use candle_fused::quantized::{GgmlDType, quantize};
    use candle_fused::{Module, Precision, with_precision};

    let (side, floats) = (4096, 4 * 4096 * 4096);
    let layer = Linear::new(quantize(random(&[side, side])?.as_tensor(), GgmlDType::Q4_0)?, None);
    for (rows, precision) in [(1, Precision::Full), (32, Precision::Full), (32, Precision::Int8)] {
        let x = random(&[rows, side])?;
        let (peak, _) = bytes(|| backward(&with_precision(precision, || layer.forward(&x))?))?;
        assert!(peak < floats / 8, "{peak} bytes for a weight of {floats}");
    }
    Ok(())
}

fn forward_linear() -> Result<()> {
    let (tokens, classes) = (4096, 128_000);
    let (hidden, weight, target) = (
        random(&[tokens, 4])?,
        random(&[classes, 4])?,
        Tensor::zeros(tokens, DType::U32, &Device::Cpu)?,
    );
    let (peak, _) =
        bytes(|| backward(&CrossEntropy::new().forward_linear(&hidden, &weight, None, &target)?))?;
    let logits = tokens * classes * 4;
    assert!(peak < logits / 7, "{peak} bytes for {logits} of logits");
    Ok(())
}

fn forward_linear_with_an_adapter() -> Result<()> {
    let (tokens, classes) = (4096, 32_000);
    let lora = Lora::new(VarBuilder::zeros(DType::F32, &Device::Cpu), LoraConfig::new(&["head"]))?;
    let weight = lora.var_builder().get((classes, 4), "head.weight")?;
    let (hidden, target) =
        (random(&[tokens, 4])?, Tensor::zeros(tokens, DType::U32, &Device::Cpu)?);
    let (peak, _) =
        bytes(|| backward(&CrossEntropy::new().forward_linear(&hidden, &weight, None, &target)?))?;
    let logits = tokens * classes * 4;
    assert!(peak < logits / 7, "{peak} bytes for {logits} of logits");
    Ok(())
}

fn attention() -> Result<()> {
    let peak = |length| {
        let x = random(&[1, 1, length, 8])?;
        bytes(|| backward(&ops::sdpa(&x, &x, &x, None, true, 1.0, 1.0)?)).map(|(peak, _)| peak)
    };
    let (short, long) = (peak(2048)?, peak(8192)?);
    assert!(long < 5 * short && long < 8192 * 8192 * 4 / 16, "{short} and {long} bytes");
    Ok(())
}

/// Beyond the output, its gradient and the input's, a larger batch takes next to nothing more.
fn convolution() -> Result<()> {
    for groups in [1, 16] {
        let (weight, settings) =
            (random(&[16, 16 / groups, 5, 5])?, Convolution::new().padding(2).groups(groups));
        let working = |batch| {
            let x = random(&[batch, 16, 48, 48])?;
            let (peak, _) = bytes(|| backward(&settings.conv2d(&x, &weight, None)?))?;
            Ok::<_, candle_core::Error>(peak - 3 * 4 * x.elem_count())
        };
        let (few, many) = (working(128)?, working(512)?);
        assert!(many < few + (2 << 20) && many < 8 << 20, "{few} and {many} bytes");
    }
    Ok(())
}

fn wide_window() -> Result<()> {
    let x = random(&[1, 1, 1, 1 << 16])?;
    let (peak, _) = bytes(|| ops::max_pool2d(&x, Window::new((1, 1024), 1)))?;
    assert!(peak < 8 * 4 * x.elem_count(), "{peak} bytes");
    let average = |width| bytes(|| backward(&ops::avg_pool2d(&x, Window::new((1, width), 1))?));
    let ((narrow, _), (wide, _)) = (average(2)?, average(1024)?);
    assert!(wide < 2 * narrow, "{narrow} and {wide} bytes");
    Ok(())
}

fn few_fibers() -> Result<()> {
    let x = random(&[1 << 18, 2])?;
    let (peak, _) = bytes(|| ops::softmax(&x, 0))?;
    assert!(peak < 4 * 4 * x.elem_count(), "{peak} bytes");
    Ok(())
}

fn pooling() -> Result<()> {
    let (x, window) = (random(&[8, 16, 64, 64])?, Window::new(5, 1).padding(2));
    let (outputs, slack) = (x.elem_count(), 256 << 10);
    let (max, _) = bytes(|| ops::max_pool2d(&x, window))?;
    let (energy, _) = bytes(|| ops::min_channel_energy_conv2d(&x, window))?;
    assert!(
        max < 5 * outputs + slack && energy < 4 * outputs + outputs / 16 + slack,
        "{max} and {energy} bytes"
    );
    Ok(())
}

fn checkpointing() -> Result<()> {
    let x = random(&[100_000])?;
    let segment = |xs: &[Tensor]| (0..10).try_fold(xs[0].clone(), |x, _| ops::silu(&x));
    let (_, held) = bytes(|| checkpoint(segment, &[x.as_tensor().clone()]))?;
    assert!(held < 2 * 4 * x.elem_count(), "{held} bytes");
    Ok(())
}

/// The output, its gradient and the variable's gradient, without Candle's zeros and their sum.
fn handing_over() -> Result<()> {
    let x = random(&[100_000])?;
    let (peak, _) = bytes(|| backward(&ops::silu(&x)?))?;
    assert!(peak < 7 * 4 * x.elem_count() / 2, "{peak} bytes");
    Ok(())
}

fn tied_table() -> Result<()> {
    let (table, ids) = (random(&[50_000, 64])?, Tensor::new(&[3u32, 9], &Device::Cpu)?);
    let (lookup, head) = (
        Embedding::new(table.as_tensor().clone(), 64),
        Linear::new(table.as_tensor().clone(), None),
    );
    let (peak, _) = bytes(|| backward(&ids.apply(&lookup)?.apply(&head)?))?;
    assert!(peak < 3 * 4 * table.elem_count() / 2, "{peak} bytes");
    Ok(())
}

/// Forward makes only its output, and backward overwrites the gradient of that. An input that it does not read is freed.
fn formula() -> Result<()> {
    let (x, w) = (random(&[2000, 500])?, random(&[500])?);
    let op = fuse(|[x, w]| ((x - x.row_mean()).sin() * w).tanh().exp() + w)?;
    let size = 4 * x.elem_count();
    let (forward, _) = bytes(|| op.apply([&x, &w]))?;
    let (both, _) = bytes(|| backward(&op.apply([&x, &w])?))?;
    assert!(forward < size * 11 / 10 && both < size * 22 / 10, "{forward} and {both} bytes");
    let (_, held) = bytes(|| ops::broadcast_add(&ops::tanh(&ops::broadcast_add(&x, &w)?)?, &w))?;
    assert!(held < size * 21 / 10, "{held} bytes");
    // A long row is not kept for each of many steps.
    let deep = fuse(|[x]| {
        let h = (0..40).fold(x, |h, _| h.tanh() + x);
        h / h.sqr().row_sum().sqrt()
    })?;
    let (peak, _) = bytes(|| backward(&deep.apply([&x.flatten_all()?])?))?;
    assert!(peak < 4 * size, "{peak} bytes");
    Ok(())
}

/// For each unit and step, an LSTM has four gates and two states, and then the output with two copies of its gradient.
fn recurrence() -> Result<()> {
    let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
    let layer = candle_fused::lstm(4, 64, Default::default(), vb)?;
    let peak = |steps| {
        let x = random(&[16, steps, 4])?;
        bytes(|| backward(&layer.run(&x, None, None)?.0)).map(|(peak, _)| peak)
    };
    let (short, long) = (peak(256)?, peak(1280)?);
    assert!(long - short < 10 * 4 * 64 * 16 * 1024, "{short} and {long} bytes");
    Ok(())
}
