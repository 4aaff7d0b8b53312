//! Adapters, merged and alone.

use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_finetune::causal_lm::{CausalLm, Config};
use candle_finetune::export::export_gguf_adapter;
use candle_fused::pretrained::{Lora, LoraConfig};
use serde_json::json;
use tempfile::TempDir;

use super::{
    Parsed, config, edit_json, exported, gap, logit_gap, model_with, sample, shake, source,
};
use crate::support::assert_error;

pub fn usual() -> LoraConfig {
    LoraConfig::new(&["q_proj", "k_proj", "down_proj"]).rank(2).alpha(3.0)
}

pub fn adapter_for(base: &Path, lora: LoraConfig) -> Result<TempDir> {
    let (found, folder) = (source(base)?.base, tempfile::tempdir()?);
    let weights = found.weights(DType::F32, &Device::Cpu)?;
    let lora =
        Lora::new(weights.var_builder(), lora.for_model(base.to_str().unwrap(), "CAUSAL_LM"))?;
    let _model = CausalLm::new(&Config::read(found.folder())?, lora.var_builder())?;
    shake(&lora.trainable()?)?;
    lora.save(folder.path())?;
    Ok(folder)
}

pub fn llama(is_tied: bool) -> Result<TempDir> {
    model_with(&config("llama", json!({ "tie_word_embeddings": is_tied })))
}

fn alone(adapter: &Path) -> Result<Parsed> {
    export_gguf_adapter(&source(adapter)?, &adapter.join("adapter.gguf"))?;
    Parsed::read(&adapter.join("adapter.gguf"))
}

#[test]
fn a_merged_file_has_the_logits_of_the_adapted_model() -> Result<()> {
    let (tied, untied, sample) = (llama(true)?, llama(false)?, sample());
    let rows = || usual().trainable_tokens("embed_tokens", &[3, 200]);
    let head = || LoraConfig::new(&["lm_head"]);
    for (base, lora, has_head) in [
        (tied.path(), usual(), false),
        (tied.path(), rows(), false),
        (tied.path(), head(), true),
        (tied.path(), usual().modules_to_save(&["embed_tokens", "norm"]), false),
        (untied.path(), rows().trainable_tokens("lm_head", &[9]), true),
        (&sample, rows(), false),
    ] {
        let adapter = adapter_for(base, lora.clone())?;
        let (file, _) = exported(adapter.path())?;
        assert!(logit_gap(adapter.path(), base)? > 0.05, "{lora:?}");
        assert!(logit_gap(adapter.path(), &file)? < 1e-4, "{lora:?}");
        assert_eq!(Parsed::read(&file)?.tensors.contains_key("output.weight"), has_head);
    }
    Ok(())
}

#[test]
fn an_adapter_alone_adds_up_to_the_merged_file_by_llama_cpps_formula() -> Result<()> {
    let base = llama(false)?;
    let lora =
        usual().trainable_tokens("embed_tokens", &[3, 200, 7]).trainable_tokens("lm_head", &[9]);
    let adapter = adapter_for(base.path(), lora)?;
    let [plain, merged] = [&base, &adapter].map(|folder| Parsed::read(&exported(folder.path())?.0));
    let (plain, merged, factors) = (plain?, merged?, alone(adapter.path())?);
    assert_eq!(factors.tensors.len(), 2 * (2 * 3 + 2));
    let alpha = f64::from(factors.keys["adapter.lora.alpha"].to_f32()?);
    for name in plain.tensors.keys() {
        let mut sum = plain.values(name)?;
        if factors.tensors.contains_key(&format!("{name}.lora_a")) {
            let (a, b) = (
                factors.values(&format!("{name}.lora_a"))?,
                factors.values(&format!("{name}.lora_b"))?,
            );
            let update =
                if name == "token_embd.weight" { a.matmul(&b.t()?)? } else { b.matmul(&a)? };
            sum = (sum + update * (alpha / b.dim(1)? as f64))?;
        }
        assert!(gap(&sum, &merged.values(name)?)? < 1e-6, "{name}");
    }
    Ok(())
}

#[test]
fn an_adapter_that_llama_cpp_cannot_apply_is_refused() -> Result<()> {
    let mixtral = model_with(&config("mixtral", json!({ "num_local_experts": 2 })))?;
    let tied = llama(true)?;
    for (base, lora, cause) in [
        (
            &tied,
            usual().trainable_tokens("embed_tokens", &[3]),
            "embeddings that are tied to the LM head",
        ),
        (&tied, LoraConfig::new(&["lm_head"]), "embeddings that are tied to the LM head"),
        (&tied, usual().modules_to_save(&["norm"]), "replaces all of model.norm.weight"),
        (&mixtral, LoraConfig::new(&["w1"]), "changes the expert"),
    ] {
        assert_error(alone(adapter_for(base.path(), lora)?.path()), cause);
    }
    assert_error(alone(tied.path()), "this is a whole model");
    Ok(())
}

#[test]
fn an_adapter_needs_its_own_base() -> Result<()> {
    let base = llama(true)?;
    let adapter = adapter_for(base.path(), usual())?;
    let path = adapter.path().join("adapter_model.safetensors");
    let mut tensors = candle_core::safetensors::load(&path, &Device::Cpu)?;
    let stray = "base_model.model.model.layers.2.self_attn.q_proj.lora_A.weight";
    tensors.insert(stray.to_owned(), Tensor::zeros((2, 32), DType::F32, &Device::Cpu)?);
    candle_core::safetensors::save(&tensors, path)?;
    assert_error(exported(adapter.path()), "the adapter has model.layers.2.");
    assert_error(alone(adapter.path()), "the adapter has model.layers.2.");

    for (name, cause) in [
        (json!(null), "has no base_model_name_or_path"),
        (json!("gone.gguf"), "cannot read gone.gguf"),
        (json!(adapter.path()), "is an adapter too"),
    ] {
        edit_json(adapter.path().join("adapter_config.json"), |json| {
            json["base_model_name_or_path"] = name
        })?;
        assert_error(source(adapter.path()), cause);
    }
    Ok(())
}
