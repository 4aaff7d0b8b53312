//! Adapters. transformers/tests has the comparison with PEFT.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_fused::gradcheck::GradCheck;
use candle_fused::loss::{CrossEntropy, cross_entropy};
use candle_fused::pretrained::{Lora, LoraConfig};
use candle_fused::{
    AdamW, Linear, Optimizer, VarBuilder, batch_norm, checkpoint, embedding, evaluating, linear,
    training,
};

use crate::pretrained::{folder_of, open};
use crate::support::{assert_close, assert_error, random, values};
use crate::table::device;

fn tensors(dtype: DType) -> HashMap<String, Tensor> {
    let shapes: [(&str, &[usize]); 4] = [
        ("net.up.weight", &[4, 3]),
        ("net.up.bias", &[4]),
        ("net.head.weight", &[2, 4]),
        ("net.head.bias", &[2]),
    ];
    (0..).zip(shapes).map(|(seed, (key, dims))| (key.into(), random(seed, dims, dtype))).collect()
}

fn base(dtype: DType) -> VarBuilder<'static> {
    VarBuilder::from_tensors(tensors(dtype), dtype, &device()).pp("net")
}

#[derive(Clone)]
struct Net(Linear, Linear);

impl Net {
    fn new(vb: &VarBuilder) -> candle_core::Result<Self> {
        Ok(Self(linear(3, 4, vb.pp("up"))?, linear(4, 2, vb.pp("head"))?))
    }

    fn output(&self) -> candle_core::Result<Tensor> {
        random(9, &[5, 3], self.0.weight().dtype()).apply(&self.0)?.tanh()?.apply(&self.1)
    }
}

fn config() -> LoraConfig {
    LoraConfig::new(&["up"]).rank(2).alpha(3.0).modules_to_save(&["head"])
}

fn trained(vb: VarBuilder<'static>, config: LoraConfig) -> Result<(Lora<'static>, Net)> {
    let lora = Lora::new(vb, config)?;
    let net = Net::new(&lora.var_builder())?;
    let mut optimizer = AdamW::new_lr(lora.trainable()?.all_vars(), 0.1)?;
    for _ in 0..2 {
        optimizer.backward_step(&net.output()?)?;
    }
    Ok((lora, net))
}

#[test]
fn an_adapter_starts_with_no_effect_and_trains_without_touching_the_base() -> Result<()> {
    for dtype in [DType::F64, DType::BF16] {
        let vb = base(dtype);
        let before = values(&Net::new(&vb)?.output()?);
        assert_eq!(
            values(&Net::new(&Lora::new(vb.clone(), config())?.var_builder())?.output()?),
            before
        );
        let (lora, net) = trained(vb.clone(), config())?;
        assert_ne!(values(&net.output()?), before);
        assert_eq!(values(&Net::new(&vb)?.output()?), before);
        let factor = lora.trainable()?.data().lock().unwrap()["net.up.lora_B.weight"].clone();
        assert_eq!(
            (factor.dims(), factor.dtype().size_in_bytes()),
            (&[4, 2][..], dtype.size_in_bytes().max(4))
        );
    }
    let (lora, net) = trained(base(DType::F64), config())?;
    let report = GradCheck::new().run_vars(|| net.output(), &lora.trainable()?)?;
    assert!(report.passed(), "{report}");
    Ok(())
}

#[test]
fn its_dropout_acts_only_in_training_and_a_checkpoint_replays_that() -> Result<()> {
    let (lora, net) = trained(base(DType::F32), config().dropout(0.5))?;
    let plain = values(&net.output()?);
    assert_eq!(values(&training(|| evaluating(|| net.output()))?), plain);
    let output = training(|| checkpoint(move |_| net.output(), &[]))?;
    assert_ne!(values(&output), plain);
    assert!(candle_fused::gradcheck::audit(&lora.trainable()?, &output.backward()?)?.passed());
    Ok(())
}

#[test]
fn a_loss_from_the_weight_has_the_adapter_too() -> Result<()> {
    let (_lora, Net(up, _)) = trained(base(DType::F64), config())?;
    let (x, classes) = (random(3, &[2, 3], DType::F64), Tensor::new(&[3u32, 0], &device())?);
    let fused = CrossEntropy::new().forward_linear(&x, up.weight(), up.bias(), &classes)?;
    assert_eq!(values(&fused), values(&cross_entropy(&up.forward(&x)?, &classes)?));
    Ok(())
}

#[test]
fn saving_and_merging_keep_the_results() -> Result<()> {
    let folder = folder_of(&tensors(DType::F32))?;
    let (weights, adapter) = (open(&folder)?, folder.path().join("adapter"));
    let (lora, net) = trained(weights.var_builder().pp("net"), config())?;
    let expected = values(&net.output()?);
    lora.save(&adapter)?;
    let loaded = Lora::load(base(DType::F32), &adapter)?;
    assert_eq!(values(&Net::new(&loaded.var_builder())?.output()?), expected);

    lora.merge()?;
    assert_close(&values(&net.output()?), &expected, 1e-4);
    weights.save(&folder)?;
    assert_eq!(
        values(&Net::new(&open(&folder)?.var_builder().pp("net"))?.output()?),
        values(&net.output()?)
    );
    Ok(())
}

#[test]
fn an_adapter_that_would_have_no_effect_is_an_error() -> Result<()> {
    let lora = |config| Lora::new(base(DType::F32), config);
    for (config, expected) in [
        (LoraConfig::new(&["up", "p"]), "the target \"p\" is no layer of the model"),
        (config().modules_to_save(&["haed"]), "\"haed\" is not in the model"),
    ] {
        let lora = lora(config)?;
        let _net = Net::new(&lora.var_builder())?;
        assert_error(lora.trainable(), expected);
    }
    let by_hand = lora(LoraConfig::new(&["up"]))?;
    by_hand.var_builder().get((4, 3), "up.weight")?;
    assert_error(
        by_hand.trainable(),
        "net.up is a target, expected its weight to be used by a Linear",
    );
    let table = embedding(4, 3, by_hand.var_builder().pp("up"))?;
    assert_error(table.forward(&Tensor::new(&[0u32], &device())?), "weight is a target of LoRA");
    let kernels = Lora::new(VarBuilder::zeros(DType::F32, &device()), config())?;
    assert_error(kernels.var_builder().get((4, 3, 1), "up.weight"), "expected a Linear layer's");
    assert_error(lora(config().rank(0)), "rank is 0");
    assert_error(lora(config().dropout(1.0)), "dropout is 1");
    Ok(())
}

#[test]
fn an_adapter_of_another_kind_or_model_is_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    trained(base(DType::F32), config())?.0.save(&folder)?;
    let other = Lora::load(VarBuilder::zeros(DType::F32, &device()).pp("net"), &folder)?;
    assert_error(
        linear(7, 4, other.var_builder().pp("up")),
        "lora_A.weight has shape [2, 3], expected [2, 7]",
    );
    let _up = linear(3, 4, other.var_builder().pp("up"))?;
    assert_error(other.trainable(), "the adapter has net.head.bias");

    let path = folder.path().join("adapter_config.json");
    let plain: serde_json::Value = serde_json::from_slice(&std::fs::read(&path)?)?;
    for (key, value) in [
        ("use_dora", true.into()),
        ("alpha_pattern", serde_json::json!({ "up": 4 })),
        ("init_lora_weights", "pissa_niter_4".into()),
        ("peft_type", "IA3".into()),
    ] {
        let mut config = plain.clone();
        config[key] = value;
        std::fs::write(&path, config.to_string())?;
        assert_error(
            Lora::load(base(DType::F32), &folder),
            &format!("adapter_config.json: {key} is"),
        );
    }
    Ok(())
}

#[test]
fn a_head_that_the_base_lacks_loads_but_does_not_merge() -> Result<()> {
    let (folder, mut headless) = (tempfile::tempdir()?, tensors(DType::F32));
    let (lora, net) = trained(base(DType::F32), config())?;
    lora.save(&folder)?;
    headless.retain(|key, _| !key.contains("head"));
    let (weight, before) = (headless["net.up.weight"].clone(), values(&headless["net.up.weight"]));
    let loaded = Lora::load(VarBuilder::from_tensors(headless, DType::F32, &device()), &folder)?;
    assert_eq!(
        values(&Net::new(&loaded.var_builder().pp("net"))?.output()?),
        values(&net.output()?)
    );
    assert_error(loaded.merge(), "the base has no net.head.bias");
    assert_eq!(values(&weight), before);
    Ok(())
}

#[test]
fn a_module_to_save_takes_its_running_statistics_along() -> Result<()> {
    let (folder, zeros) = (tempfile::tempdir()?, VarBuilder::zeros(DType::F32, &device()));
    let build = |lora: &Lora| {
        linear(3, 4, lora.var_builder().pp("up"))?;
        batch_norm(3, 1e-5, lora.var_builder().pp("head"))
    };
    let lora = Lora::new(zeros.clone(), config())?;
    let norm = build(&lora)?;
    norm.forward_train(&random(1, &[8, 3], DType::F32))?;
    assert_eq!(lora.trainable()?.all_vars().len(), 4);
    lora.save(&folder)?;
    let mean = values(build(&Lora::load(zeros, &folder)?)?.running_mean());
    assert!(mean == values(norm.running_mean()) && mean != [0.0; 3]);
    Ok(())
}
