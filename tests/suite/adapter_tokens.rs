//! Adapters on a table and its head, and adapters that are switched off.

use anyhow::Result;
use candle_core::{DType, Module, Tensor, Var};
use candle_fused::backward;
use candle_fused::gradcheck::GradCheck;
use candle_fused::loss::{CrossEntropy, cross_entropy};
use candle_fused::pretrained::{LoraConfig, Weights};
use serde_json::json;

use crate::pretrained::open;
use crate::support::{assert_close, assert_error, random, values};
use crate::table::device;
use crate::tiny_lm::{
    self, HEAD, TABLE, TinyLm, adapted_logits, assert_same_logits, folder, json_in, saved_logits,
};

fn configs() -> [LoraConfig; 6] {
    let (up, head) = (LoraConfig::new(&["up"]).rank(2), LoraConfig::new(&["lm_head"]).rank(2));
    [
        head,
        up.clone().trainable_tokens("lm_head", &[5, 1]),
        up.clone().trainable_tokens("embed_tokens", &[5, 1]),
        up.clone().trainable_tokens("embed_tokens", &[5]).trainable_tokens("lm_head", &[2, 3]),
        up.clone().modules_to_save(&["embed_tokens"]),
        up.modules_to_save(&["lm_head", "norm"]),
    ]
}

#[test]
fn each_has_true_gradients_and_is_saved_merged_and_switched_off() -> Result<()> {
    let on_tied = configs().map(|config| (config, false));
    // The third is refused there.
    let on_own_head = [0, 1, 3, 4, 5].map(|index| (configs()[index].clone(), true));
    for (config, has_own_head) in on_tied.into_iter().chain(on_own_head) {
        println!("{config:?}, {has_own_head}");
        let (folder, adapter) = (folder(has_own_head)?, tempfile::tempdir()?);
        let in_f64 = Weights::open(&folder, DType::F64, &device())?;
        let (lora, model) = TinyLm::adapted(in_f64.var_builder(), config.clone())?;
        model.train(&lora.trainable()?, false)?;
        let report = GradCheck::new().run_vars(|| model.loss(false), &lora.trainable()?)?;
        assert!(report.passed(), "{report}");

        let (weights, base) = (open(&folder)?, saved_logits(&folder)?);
        let (lora, model) = TinyLm::adapted(weights.var_builder(), config)?;
        assert_same_logits(&model.logits()?, &base);
        model.train(&lora.trainable()?, true)?;
        let tuned = model.logits()?;
        assert_ne!(tuned, base);
        assert_eq!(lora.disabled(|| model.logits())?, base);
        assert_eq!(model.logits()?, tuned);
        lora.save(&adapter)?;
        assert_eq!(adapted_logits(&folder, &adapter)?, tuned);
        lora.merge()?;
        weights.save(&folder)?;
        assert_same_logits(&saved_logits(&folder)?, &tuned);
    }
    Ok(())
}

#[test]
fn only_the_chosen_rows_change_and_a_tied_head_stays_tied() -> Result<()> {
    let folder = folder(false)?;
    let weights = open(&folder)?;
    let (lora, model) = TinyLm::adapted(weights.var_builder(), configs()[2].clone())?;
    model.train(&lora.trainable()?, false)?;
    lora.merge()?;
    weights.save(&folder)?;
    let saved = candle_core::safetensors::load(folder.path().join("model.safetensors"), &device())?;
    let (before, after) = (values(&tiny_lm::tensors(DType::F32)[TABLE]), values(&saved[TABLE]));
    let changed: Vec<_> =
        (0..7).filter(|row| before[4 * row..][..4] != after[4 * row..][..4]).collect();
    assert_eq!(changed, [1, 5]);
    assert!(!saved.contains_key(HEAD));
    assert_eq!(json_in(&folder, "config.json")["tie_word_embeddings"], true);
    for (ids, expected) in [(&[7][..], "expected one in 0..7"), (&[1, 1], "no duplicates")] {
        let config = LoraConfig::new(&["up"]).trainable_tokens("embed_tokens", ids);
        assert_error(TinyLm::adapted(open(&folder)?.var_builder(), config), expected);
    }
    Ok(())
}

#[test]
fn rows_that_peft_would_read_differently_are_refused_before_the_training() -> Result<()> {
    for (has_own_head, config, expected) in [
        (true, configs()[2].clone(), "PEFT would put it in place of lm_head.weight"),
        (
            false,
            configs()[0].clone().trainable_tokens("embed_tokens", &[1]),
            "is a target and has trainable tokens",
        ),
    ] {
        let folder = folder(has_own_head)?;
        let (lora, _model) = TinyLm::adapted(open(&folder)?.var_builder(), config)?;
        assert_error(lora.trainable(), expected);
    }
    Ok(())
}

#[test]
fn a_table_that_trains_in_full_tells_peft_to_keep_its_head_tied() -> Result<()> {
    let (folder, adapter) = (folder(false)?, tempfile::tempdir()?);
    let (lora, _model) = TinyLm::adapted(open(&folder)?.var_builder(), configs()[4].clone())?;
    lora.save(&adapter)?;
    assert_eq!(json_in(&adapter, "adapter_config.json")["ensure_weight_tying"], json!(true));
    Ok(())
}

#[test]
fn the_loss_from_an_adapted_head_is_that_of_its_logits_over_several_chunks() -> Result<()> {
    let folder = folder(false)?;
    for config in &configs()[..3] {
        let (lora, model) = TinyLm::adapted(
            Weights::open(&folder, DType::F64, &device())?.var_builder(),
            config.clone(),
        )?;
        model.train(&lora.trainable()?, false)?;
        let hidden = Var::from_tensor(&random(8, &[600, 4], DType::F64))?;
        let targets = Tensor::from_iter((0..600u32).map(|row| row % 7), &device())?;
        let chunked =
            CrossEntropy::new().forward_linear(&hidden, model.head.weight(), None, &targets)?;
        let whole = cross_entropy(&model.head.forward(&hidden)?, &targets)?;
        assert_close(&values(&chunked), &values(&whole), 1e-10);
        let [chunked, whole] = [backward(&chunked)?, backward(&whole)?];
        let mut vars = lora.trainable()?.data().lock().unwrap().clone();
        vars.retain(|key, _| !key.starts_with("model.up"));
        for var in vars.values().chain([&hidden]) {
            assert_close(
                &values(chunked.get(var).unwrap()),
                &values(whole.get(var).unwrap()),
                1e-7,
            );
        }
    }
    Ok(())
}

#[test]
fn a_reference_pass_between_forward_and_backward_leaves_the_gradients_alone() -> Result<()> {
    let folder = folder(false)?;
    let (lora, model) = TinyLm::adapted(open(&folder)?.var_builder(), configs()[5].clone())?;
    model.train(&lora.trainable()?, false)?;
    let (expected, loss) = (backward(&model.loss(false)?)?, model.loss(false)?);
    assert!(!lora.disabled(|| model.loss(false))?.track_op());
    assert_error(lora.disabled(|| lora.merge()), "the adapter is disabled");
    let found = backward(&loss)?;
    for var in lora.trainable()?.all_vars() {
        assert_eq!(values(found.get(&var).unwrap()), values(expected.get(&var).unwrap()));
    }
    Ok(())
}
