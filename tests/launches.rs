//! What a training step asks of the driver, at real sizes. Run it under tools/with-cuda-sim, with
//! `--nocapture` to see the counts.

mod simulator;

use anyhow::Result;
use candle_core::DType::{BF16, F32, U32};
use candle_core::{Device, Module, ModuleT, Tensor, Var};
use candle_fused::{
    Activation, AdamW, Conv2dConfig, MaxPool2d, Optimizer, VarBuilder, VarMap, Window, backward,
    gather_checks, loss, ops, optim,
};
use llama::smollm2;
use simulator::Counts;

/// Everything on this thread is only counted from here on.
fn device() -> Result<Device> {
    simulator::counts(true);
    Ok(Device::new_cuda(0)?)
}

/// The counts of the second step, since the first makes the optimizer's state.
fn count(name: &str, mut step: impl FnMut() -> candle_core::Result<Tensor>) -> Result<Counts> {
    step()?;
    simulator::counts(true);
    step()?.to_dtype(F32)?.to_scalar::<f32>()?;
    let counts = simulator::counts(true);
    println!("{name}: {counts:?}");
    Ok(counts)
}

/// With the released calls, and then with the checks gathered and the clipping on the device.
fn count_both_ways(
    name: &str,
    vars: Vec<Var>,
    loss: impl Fn() -> candle_core::Result<Tensor>,
) -> Result<[Counts; 2]> {
    let mut optimizer = AdamW::new_lr(vars.clone(), 1e-4)?;
    let released = count(name, || {
        let loss = loss()?;
        let mut grads = backward(&loss)?;
        // The norm reads as 0 here, and only this limit makes that clip.
        optim::clip_grad_norm(&mut grads, &vars, 0.0)?;
        optimizer.step(&grads).map(|()| loss)
    })?;
    let mut optimizer = optimizer.with_max_norm(1.0)?;
    let gathered = count(&format!("{name}, gathered"), || {
        gather_checks(|| loss().and_then(|loss| optimizer.backward_step(&loss).map(|()| loss)))
    })?;
    Ok([released, gathered])
}

#[test]
fn a_transformer_step_has_at_most_2000_launches_and_few_waits() -> Result<()> {
    let device = device()?;
    let (model, vars) = smollm2::new(&device)?;
    for length in [128, 2048] {
        let tokens = Tensor::zeros((2, length + 1), U32, &device)?;
        let name = format!("SmolLM2, 2 x {length}");
        let [released, gathered] =
            count_both_ways(&name, vars.clone(), || model.loss(&tokens, false))?;
        assert!(released.launches <= 2000 && gathered.launches <= 2000);
        assert!(released.waits <= 4 && gathered.waits <= 2);
        assert!(gathered.fills <= 50 && gathered.uploads <= 50 && gathered.allocations <= 3000);
        let [released, gathered] =
            count_both_ways(&format!("{name}, checkpointed"), vars.clone(), || {
                model.loss(&tokens, true)
            })?;
        assert!(released.waits <= 4 + 30 && gathered.waits <= 2);
    }
    Ok(())
}

#[test]
fn a_resnet_18_step_has_few_launches_and_waits() -> Result<()> {
    let (device, vars) = (device()?, VarMap::new());
    let layer = |name: String, [inputs, outputs, kernel, stride]: [usize; 4]| {
        let vb = VarBuilder::from_varmap(&vars, F32, &device).pp(name);
        let weight = vb.get((outputs, inputs, kernel, kernel), "weight").unwrap();
        let config = Conv2dConfig { stride, padding: kernel / 2, ..Default::default() };
        let norm = candle_fused::batch_norm(outputs, 1e-5, vb.pp("norm")).unwrap();
        (candle_fused::Conv2d::new(weight, None, config), norm)
    };
    let (stem, mut blocks, mut inputs) = (layer("stem".into(), [3, 64, 7, 2]), Vec::new(), 64);
    for (at, outputs) in [64, 64, 128, 128, 256, 256, 512, 512].into_iter().enumerate() {
        let stride = outputs / inputs;
        let shortcut =
            (stride > 1).then(|| layer(format!("{at}.shortcut"), [inputs, outputs, 1, stride]));
        let first = layer(format!("{at}.first"), [inputs, outputs, 3, stride]);
        blocks.push((first, layer(format!("{at}.second"), [outputs, outputs, 3, 1]), shortcut));
        inputs = outputs;
    }
    let head = VarBuilder::from_varmap(&vars, F32, &device).get((1000, 512), "head")?;
    let (images, labels) =
        (Tensor::zeros((32, 3, 224, 224), BF16, &device)?, Tensor::zeros(32, U32, &device)?);
    let loss = || {
        let x = stem.1.forward_relu_t(&stem.0.forward(&images)?, true)?;
        let mut x = MaxPool2d::new(Window::new((3, 3), (2, 2)).padding((1, 1))).forward(&x)?;
        for (first, second, shortcut) in &blocks {
            let y = first.1.forward_relu_t(&first.0.forward(&x)?, true)?;
            let y = second.1.forward_t(&second.0.forward(&y)?, true)?;
            if let Some((conv, norm)) = shortcut {
                x = norm.forward_t(&conv.forward(&x)?, true)?;
            }
            x = ops::activate(&ops::add(&x, &y)?, Activation::Relu)?;
        }
        let features = ops::adaptive_avg_pool2d(&x, 1, 1)?.flatten_from(1)?;
        loss::cross_entropy(
            &candle_fused::Linear::new(head.clone(), None).forward(&features)?,
            &labels,
        )
    };
    let [released, gathered] = count_both_ways("ResNet-18, 32 x 224 x 224", vars.all_vars(), loss)?;
    assert!(released.launches <= 600 && gathered.launches <= 600);
    assert!(released.waits <= 3 && gathered.waits <= 2);
    Ok(())
}

#[test]
fn few_rows_or_few_planes_still_fill_every_multiprocessor() -> Result<()> {
    let device = device()?;
    let rows = Var::zeros((256, 576), F32, &device)?;
    let planes = Var::zeros((2, 8, 512, 512), F32, &device)?;
    let vars = VarMap::new();
    let vb = VarBuilder::from_varmap(&vars, F32, &device);
    let row_norm = candle_fused::layer_norm(576, 1e-5, vb.pp("rows"))?;
    let batch_norm = candle_fused::batch_norm(8, 1e-5, vb.pp("batch"))?;
    let group_norm = candle_fused::group_norm(2, 8, 1e-5, vb.pp("group"))?;
    simulator::launches();
    backward(&ops::softmax_last_dim(&row_norm.forward(&rows)?)?)?;
    backward(&group_norm.forward(&batch_norm.forward_t(&planes, true)?)?)?;
    let mut launches = simulator::launches();
    launches.retain(|launch| {
        ["row_norm", "softmax", "channel_"].iter().any(|name| launch.kernel.starts_with(name))
    });
    assert_eq!(launches.len(), 12);
    assert!(launches.iter().all(|launch| launch.blocks >= 132.0), "{launches:#?}");
    Ok(())
}
