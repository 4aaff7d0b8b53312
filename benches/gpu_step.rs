//! Times a bf16 step for tools/pytorch/bench_gpu_step.py, which does the same in PyTorch.
//!
//! It takes the batch size and the length, and prints the median seconds as a line of JSON.

use std::time::Instant;

use anyhow::{Result, bail};
use candle_core::{DType, Device, Tensor};
use candle_fused::{AdamW, Optimizer, backward, gather_checks, optim};
use llama::smollm2;

/// The first calls fill the memory pool, and are not timed.
fn median(device: &Device, mut work: impl FnMut() -> candle_core::Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..14 {
        let started = Instant::now();
        work()?;
        device.synchronize()?;
        times.push(started.elapsed().as_secs_f64());
    }
    times[3..].sort_by(f64::total_cmp);
    Ok(times[8])
}

fn main() -> Result<()> {
    let sizes: Vec<usize> = std::env::args().filter_map(|argument| argument.parse().ok()).collect();
    let [batch, length] = sizes[..] else {
        bail!("run this through tools/pytorch/bench_gpu_step.py")
    };
    candle_fused::keep_freed_memory();
    let device = Device::cuda_if_available(0)?;
    let (model, vars) = smollm2::new(&device)?;
    let tokens = Tensor::rand(0f32, 49151.0, (batch, length + 1), &device)?.to_dtype(DType::U32)?;

    let mut optimizer = AdamW::new_lr(vars.clone(), 1e-5)?;
    let released = median(&device, || {
        let mut grads = backward(&model.loss(&tokens, false)?)?;
        optim::clip_grad_norm(&mut grads, &vars, 1.0)?;
        optimizer.step(&grads)
    })?;
    let mut optimizer = optimizer.with_max_norm(1.0)?;
    let step = median(&device, || {
        gather_checks(|| optimizer.backward_step(&model.loss(&tokens, false)?))
    })?;
    let grads = backward(&model.loss(&tokens, false)?)?;
    let update = median(&device, || optimizer.step(&grads))?;
    println!(
        "{}",
        serde_json::json!({ "step": step, "step with clip_grad_norm": released, "clipping and AdamW": update })
    );
    Ok(())
}
