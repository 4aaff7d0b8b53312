//! Whatever compiles against candle-nn compiles against the crate, and means the same.

use anyhow::Result;
use candle_core::DType::F32;

use crate::support::*;
use crate::table::device;
use crate::table::results::error;

/// Uses every item that the crate replaces, by each of its paths.
macro_rules! program {
    ($name:ident, $nn:ident) => {
        #[allow(clippy::type_complexity, reason = "the types are what is tested")]
        mod $name {
            use candle_core::{D, DType, Result, Tensor, Var};
            use $nn::{BatchNormConfig, Module, ModuleT, Optimizer, VarBuilder};
            use $nn::{loss, ops, rotary_emb};

            fn is_layer<T: Clone + std::fmt::Debug + Send + Sync + ModuleT + 'static>(
                layer: T,
            ) -> T {
                layer
            }

            pub fn run(vb: VarBuilder, x: &Tensor) -> Result<Vec<Tensor>> {
                let (image, ones) = (
                    x.reshape((2, 4, 1, 1))?.repeat((1, 1, 2, 2))?,
                    Tensor::ones(4, DType::F32, x.device())?,
                );
                let layer: $nn::layer_norm::LayerNorm =
                    is_layer::<$nn::LayerNorm>($nn::layer_norm(4, 1e-3, vb.pp("layer"))?);
                let rms: $nn::layer_norm::RmsNorm =
                    is_layer::<$nn::RmsNorm>($nn::layer_norm::rms_norm(4, 1e-3, vb.pp("rms"))?);
                let group: $nn::group_norm::GroupNorm =
                    is_layer::<$nn::GroupNorm>($nn::group_norm(2, 4, 1e-3, vb.pp("group"))?);
                let config: $nn::batch_norm::BatchNormConfig =
                    BatchNormConfig { momentum: 0.3, ..Default::default() };
                let batch: $nn::batch_norm::BatchNorm =
                    is_layer::<$nn::BatchNorm>($nn::batch_norm(4, config, vb.pp("batch"))?);
                let table: $nn::embedding::Embedding =
                    is_layer::<$nn::Embedding>($nn::embedding(3, 4, vb.pp("table"))?);
                let linear: $nn::linear::Linear =
                    is_layer::<$nn::Linear>($nn::linear(4, 3, vb.pp("linear"))?);
                let dropout: ops::Dropout = is_layer::<$nn::Dropout>($nn::Dropout::new(0.0));
                let uncentred = $nn::layer_norm::LayerNormConfig {
                    eps: layer.eps(),
                    remove_mean: !layer.remove_mean(),
                    affine: true,
                };
                let (weight, bias) = batch.weight_and_bias().expect("the layer is affine");
                let (ids, angles) =
                    (Tensor::new(&[2u32, 0], x.device())?, x.narrow(1, 0, 1)?.contiguous()?);
                let mut results = vec![
                    layer.forward(x)?,
                    $nn::layer_norm::layer_norm(4, uncentred, vb.pp("layer"))?.forward(x)?,
                    $nn::layer_norm_no_bias(4, 1e-3, vb.pp("no_bias"))?.forward(x)?,
                    $nn::LayerNorm::new(
                        layer.weight().clone(),
                        layer.bias().expect("a bias").clone(),
                        0.1,
                    )
                    .forward(x)?,
                    $nn::LayerNorm::new_no_bias(ones.clone(), 0.1).forward(x)?,
                    $nn::LayerNorm::rms_norm(ones.clone(), 0.1).forward(x)?,
                    $nn::rms_norm(4, 1e-3, vb.pp("rms"))?.into_inner().forward(x)?,
                    $nn::RmsNorm::new(rms.weight().clone(), rms.eps()).forward_diff(x)?,
                    group.forward(&image)?,
                    $nn::GroupNorm::new(ones.clone(), ones.clone(), 4, 1, 0.1)?.forward(&image)?,
                    batch.forward_train(&image)?,
                    batch.running_mean().copy()?,
                    batch.running_var().copy()?,
                    $nn::conv2d(4, 4, 1, Default::default(), vb.pp("conv"))?
                        .absorb_bn(&batch)?
                        .forward(&image)?,
                    $nn::Embedding::new(table.embeddings().clone(), table.hidden_size())
                        .forward(&ids)?,
                    $nn::Linear::new(linear.weight().clone(), linear.bias().cloned()).forward(x)?,
                    $nn::seq()
                        .add($nn::linear_no_bias(4, 4, vb.pp("square"))?)
                        .add($nn::linear::linear_b(4, 3, true, vb.pp("linear"))?)
                        .forward(x)?,
                    dropout.forward(&ops::dropout(x, 0.0)?, true)?,
                    ops::softmax(x, 0)?,
                    ops::log_softmax::<D>(x, D::Minus1)?,
                    ops::softmax_last_dim(x)?,
                    ops::layer_norm(x, &ones, &ones, 0.1f32)?,
                    ops::rms_norm(x, &ones, 0.1f32)?,
                    ops::swiglu(&ops::silu(x)?)?,
                    loss::mse(x, &x.exp()?)?,
                    loss::cross_entropy(x, &ids)?,
                    loss::binary_cross_entropy_with_logit(x, &x.abs()?)?,
                ];
                // candle-nn's `ConvTranspose1d` is wrong for more than one sample.
                let (line, plain) = (x.t()?.unsqueeze(0)?.contiguous()?, vb.pp("conv_no_bias"));
                let prelu: $nn::activation::PReLU =
                    is_layer::<$nn::PReLU>($nn::prelu(Some(4), vb.pp("prelu"))?);
                let conv: $nn::conv::Conv1d = is_layer::<$nn::Conv1d>($nn::conv1d(
                    4,
                    2,
                    1,
                    Default::default(),
                    vb.pp("conv1d"),
                )?);
                results.extend([
                    $nn::PReLU::new(prelu.weight().clone(), prelu.is_scalar()).forward(&image)?,
                    $nn::activation::prelu(None, vb.pp("scalar"))?.forward(x)?,
                    $nn::Conv1d::new(conv.weight().clone(), conv.bias().cloned(), *conv.config())
                        .forward(&line)?,
                    $nn::Conv1d::new(
                        conv.weight().clone(),
                        Some(ones.narrow(0, 0, 1)?),
                        *conv.config(),
                    )
                    .forward(&line)?,
                    $nn::conv1d_no_bias(4, 2, 1, Default::default(), plain.pp(0))?
                        .forward(&line)?,
                    $nn::conv2d_no_bias(4, 2, 2, Default::default(), plain.pp(1))?
                        .forward(&image)?,
                    $nn::conv_transpose1d(4, 2, 3, Default::default(), vb.pp("conv_t1"))?
                        .forward(&line)?,
                    $nn::conv_transpose1d_no_bias(4, 2, 3, Default::default(), plain.pp(2))?
                        .forward(&line)?,
                    $nn::conv_transpose2d(4, 2, 3, Default::default(), vb.pp("conv_t2"))?
                        .forward(&image)?,
                    $nn::conv_transpose2d_no_bias(4, 2, 3, Default::default(), plain.pp(3))?
                        .forward(&image)?,
                    ops::hard_sigmoid(&ops::sigmoid(x)?)?,
                    ops::mish(&ops::leaky_relu(x, 0.1f64)?)?,
                    ops::selu(x, 1.5f32, 1.25f32)?,
                    loss::nll(x, &ids)?,
                    loss::huber(x, &x.exp()?, 1.25f64)?,
                ]);
                for rope in [rotary_emb::rope, rotary_emb::rope_i, rotary_emb::rope_thd] {
                    results.push(rope(&x.reshape((1, 2, 2, 2))?, &angles.cos()?, &angles.sin()?)?);
                }
                let statistic = || ones.copy();
                for batch in [
                    $nn::BatchNorm::new(
                        4,
                        statistic()?,
                        statistic()?,
                        weight.clone(),
                        bias.clone(),
                        batch.eps(),
                    )?,
                    $nn::BatchNorm::new_no_bias(4, statistic()?, statistic()?, 0.1)?,
                    $nn::BatchNorm::new_with_momentum(
                        4,
                        statistic()?,
                        statistic()?,
                        weight.clone(),
                        bias.clone(),
                        0.1,
                        batch.momentum(),
                    )?,
                    $nn::BatchNorm::new_no_bias_with_momentum(
                        4,
                        statistic()?,
                        statistic()?,
                        0.1,
                        0.5,
                    )?,
                    $nn::batch_norm(
                        4,
                        BatchNormConfig { remove_mean: false, affine: false, ..config },
                        vb.pp("uncentred"),
                    )?,
                ] {
                    results
                        .extend([batch.forward_t(&image, true)?, batch.forward_t(&image, false)?]);
                }
                let _: fn(
                    &Tensor,
                    &Tensor,
                    &Tensor,
                    Option<&Tensor>,
                    bool,
                    f32,
                    f32,
                ) -> Result<Tensor> = ops::sdpa;
                let var = Var::from_tensor(x)?;
                let mut optimizer: $nn::optim::AdamW = $nn::AdamW::new_lr(vec![var.clone()], 0.1)?;
                optimizer.set_params($nn::optim::ParamsAdamW {
                    beta1: 0.5,
                    ..optimizer.params().clone()
                });
                $nn::optim::Optimizer::backward_step(&mut optimizer, &var.sqr()?)?;
                let mut plain = $nn::optim::SGD::new(vec![], 0.1)?;
                plain.push(&var);
                results.push(plain.into_inner()[0].detach());
                Ok(results)
            }
        }
    };
}
program!(stock, candle_nn);
program!(fused, candle_fused);

#[test]
fn a_program_has_the_same_keys_initial_values_and_results() -> Result<()> {
    let [mut ours, theirs] = [(); 2].map(|()| candle_fused::VarMap::new());
    let (builder, x) = (
        |vars: &_| candle_fused::VarBuilder::from_varmap(vars, F32, &device()),
        random(0, &[2, 4], F32),
    );
    fused::run(builder(&ours), &x)?;
    stock::run(builder(&theirs), &x)?;
    let stock_vars = theirs.data().lock().unwrap().clone();
    assert_eq!(ours.all_vars().len(), stock_vars.len());
    for (name, var) in &stock_vars {
        let is_random =
            ["table", "linear", "square", "conv"].iter().any(|layer| name.starts_with(layer));
        assert!(
            is_random || error(&values(&ours.data().lock().unwrap()[name]), &values(var)) < 1e-5,
            "{name}"
        );
        ours.set_one(name, var.as_tensor())?;
    }
    for (which, (actual, expected)) in
        fused::run(builder(&ours), &x)?.iter().zip(stock::run(builder(&theirs), &x)?).enumerate()
    {
        assert!(
            actual.dims() == expected.dims() && error(&values(actual), &values(&expected)) < 1e-4,
            "result {which}"
        );
    }
    Ok(())
}

#[test]
fn a_replaced_layer_stands_in_for_candle_nns() -> Result<()> {
    let (weight, x) = (random(0, &[2, 3, 1, 1], F32), random(1, &[1, 3, 2, 2], F32));
    let stock = candle_nn::Conv2d::new(weight.clone(), None, Default::default());
    let ours = candle_fused::Conv2d::from(stock.clone());
    let (borrowed, owned): (&candle_nn::Conv2d, candle_nn::Conv2d) = (&ours, ours.clone().into());
    assert!(borrowed.weight().id() == weight.id() && owned.weight().id() == weight.id());
    assert!(error(&values(&x.apply(&ours)?), &values(&x.apply(&stock)?)) < 1e-6);
    Ok(())
}

#[test]
fn every_activation_variant_has_candle_nns_values() -> Result<()> {
    use candle_fused::Activation::*;
    let x = (random(0, &[3, 20], F32) * 7.0)?;
    #[rustfmt::skip]
    let variants = [
        Gelu, NewGelu, Relu, Relu2, Relu6, Silu, Sigmoid, HardSigmoid, Swiglu, Swish, Mish, HardSwish,
        Elu(0.5), LeakyRelu(0.1), GeluPytorchTanh,
    ];
    for variant in variants {
        let ours = candle_fused::ops::activate(&x, variant)?;
        assert!(error(&values(&ours), &values(&x.apply(&variant)?)) < 1e-6, "{variant:?}");
    }
    Ok(())
}

#[test]
fn layer_norm_loads_gamma_and_beta() -> Result<()> {
    let tensors = [("gamma", 2.0), ("beta", 3.0)]
        .map(|(name, value)| (name.to_owned(), filled(value, 2, F32)));
    let layer = candle_fused::layer_norm(
        2,
        1e-5,
        candle_fused::VarBuilder::from_tensors(tensors.into(), F32, &device()),
    )?;
    assert_eq!(
        (values(layer.weight()), values(layer.bias().unwrap())),
        (vec![2.0; 2], vec![3.0; 2])
    );
    Ok(())
}

#[test]
fn losses_are_found_by_name_in_any_case() -> Result<()> {
    let (p, t) = (tensor(&[0.25, 0.75], (1, 2), F32), tensor(&[0.0, 1.0], (1, 2), F32));
    let softplus = |x: f64| x.exp().ln_1p();
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let expected = [
        0.0625,
        -0.75f64.ln(),
        -0.75f64.ln(),
        (softplus(0.25) + softplus(-0.75)) / 2.0,
        softplus(-0.5),
        0.25,
        0.03125,
        -0.375,
        (0.75 * sigmoid(0.25).powi(2) * softplus(0.25)
            + 0.25 * sigmoid(-0.75).powi(2) * softplus(-0.75))
            / 2.0,
        0.0,
    ];
    let by_name = |name: &str| {
        values(&candle_fused::loss::get(&name.to_uppercase()).unwrap().forward(&p, &t).unwrap())
    };
    assert_close(
        &candle_fused::loss::names().into_iter().flat_map(by_name).collect::<Vec<_>>(),
        &expected,
        1e-6,
    );
    Ok(())
}

#[test]
fn the_functional_forms_are_the_layers() -> anyhow::Result<()> {
    use candle_core::{DType, Tensor};
    use candle_fused::{Embedding, GroupNorm, Linear, ops};

    use crate::support::{random, values};
    let [x, weight, bias] = [&[2, 4, 3][..], &[4, 3], &[4]].map(|dims| random(1, dims, DType::F32));
    let (scale, ids) = (random(2, &[4], DType::F32), Tensor::new(&[3u32, 0], x.device())?);
    let pairs = [
        (
            ops::linear(&x, &weight, Some(&bias))?,
            x.apply(&Linear::new(weight.clone(), Some(bias.clone())))?,
        ),
        (ops::embedding(&ids, &weight)?, ids.apply(&Embedding::new(weight, 3))?),
        (
            ops::group_norm(&x, 2, &scale, &bias, 0.1)?,
            x.apply(&GroupNorm::new(scale, bias, 4, 2, 0.1)?)?,
        ),
    ];
    pairs.iter().for_each(|(function, layer)| assert_eq!(values(function), values(layer)));
    Ok(())
}
