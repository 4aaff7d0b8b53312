//! Each family's settings and tensors.

use std::path::Path;

use anyhow::Result;
use candle_core::quantized::GgmlDType::*;
use candle_core::{Device, IndexOp, Tensor};
use candle_finetune::export::export_gguf;
use candle_finetune::gguf::type_named;
use candle_fused::ops::log_softmax;
use serde_json::{Value, json};

use super::{
    Parsed, config, edit_json, exported, gap, logit_gap, logits_of, model_with, sample, source,
    with,
};
use crate::support::{assert_error, fixture, json_at, names_in};

fn yarn(changes: Value) -> Value {
    let usual =
        json!({ "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64 });
    json!({ "rope_scaling": with(usual, changes) })
}

fn llama3() -> Value {
    json!({ "rope_scaling": {
        "rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    } })
}

fn experts(changes: Value) -> Value {
    let usual = json!({ "num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": true });
    with(usual, changes)
}

fn gemma3(changes: Value) -> Value {
    with(
        json!({ "sliding_window": 3, "sliding_window_pattern": 2, "rope_local_base_freq": 10.0 }),
        changes,
    )
}

fn replace_last_matrix(folder: &Path, values: &Tensor) -> Result<()> {
    let path = folder.join("model.safetensors");
    let mut tensors = candle_core::safetensors::load(&path, &Device::Cpu)?;
    tensors.insert("model.layers.1.mlp.down_proj.weight".to_owned(), values.clone());
    Ok(candle_core::safetensors::save(&tensors, path)?)
}

#[test]
fn a_file_of_llama_quantize_gives_llama_cpps_logits() -> Result<()> {
    for case in json_at(fixture("gguf/sample.json")).as_array().unwrap() {
        let tokens: Vec<u32> = serde_json::from_value(case["tokens"].clone())?;
        let theirs: Vec<f32> = serde_json::from_value(case["log_probs"].clone())?;
        let ours = log_softmax(&logits_of(&sample(), &tokens)?, 1)?
            .i((tokens.len() - 1, ..theirs.len()))?;
        let gap = gap(&ours, &Tensor::new(theirs, &Device::Cpu)?)?;
        assert!(gap < 1e-4, "{gap}");
    }
    Ok(())
}

#[test]
fn every_family_is_read_back_with_the_same_logits() -> Result<()> {
    let long_rope = |context: usize| {
        json!({
            "partial_rotary_factor": 0.5, "original_max_position_embeddings": context,
            "rope_scaling": { "type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0] },
        })
    };
    let linear = json!({ "rope_scaling": { "rope_type": "linear", "factor": 3.0 } });
    let vision =
        json!({ "model_type": "gemma3", "text_config": config("gemma3_text", gemma3(json!({}))) });
    for config in [
        config(
            "llama",
            with(llama3(), json!({ "attention_bias": true, "mlp_bias": true, "head_dim": 16 })),
        ),
        config(
            "llama",
            with(yarn(json!({ "attention_factor": 1.5 })), json!({ "tie_word_embeddings": true })),
        ),
        config("mistral", linear.clone()),
        config("mixtral", experts(json!({}))),
        config("qwen2", yarn(json!({}))),
        config("qwen3", json!({ "head_dim": 16 })),
        config("qwen3_moe", experts(json!({}))),
        config("gemma", json!({})),
        config(
            "gemma2",
            json!({ "sliding_window": 3, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0 }),
        ),
        config("gemma3_text", gemma3(linear)),
        config(
            "gemma3_text",
            gemma3(
                json!({ "num_hidden_layers": 6, "sliding_window_pattern": 6, "tie_word_embeddings": false }),
            ),
        ),
        vision,
        config("olmo2", json!({})),
        config("olmo2", json!({ "tie_word_embeddings": true })),
        config("phi3", long_rope(6)),
        config("phi3", long_rope(64)),
        config("smollm3", json!({ "num_hidden_layers": 4 })),
    ] {
        let folder = model_with(&config)?;
        let gap = logit_gap(folder.path(), &exported(folder.path())?.0)?;
        assert!(gap < 1e-4, "{gap} with {config}");
    }
    Ok(())
}

#[test]
fn gemmas_norms_and_the_experts_are_stored_as_llama_cpp_has_them() -> Result<()> {
    let stored = |config: Value, name: &str, key: &str| -> Result<[Tensor; 2]> {
        let folder = model_with(&config)?;
        let own =
            candle_core::safetensors::load(folder.path().join("model.safetensors"), &Device::Cpu)?;
        Ok([Parsed::read(&exported(folder.path())?.0)?.values(name)?, own[key].clone()])
    };
    let key = "model.layers.1.pre_feedforward_layernorm.weight";
    let [there, here] =
        stored(config("gemma3_text", gemma3(json!({}))), "blk.1.ffn_norm.weight", key)?;
    assert_eq!(gap(&there, &(here + 1.0)?)?, 0.0);
    let key = "model.layers.1.block_sparse_moe.experts.2.w3.weight";
    let [there, here] =
        stored(config("mixtral", experts(json!({}))), "blk.1.ffn_up_exps.weight", key)?;
    assert_eq!(gap(&there.i(2)?, &here)?, 0.0);
    Ok(())
}

#[test]
fn what_llama_cpp_would_run_otherwise_is_refused() -> Result<()> {
    let layer_types = json!({ "layer_types": ["full_attention", "sliding_attention"] });
    for (model_type, changes, cause) in [
        ("llama", json!({ "hidden_act": "relu" }), "the activation is Relu"),
        ("llama", yarn(json!({ "beta_slow": 8.0 })), "rotary embedding"),
        ("qwen3", llama3(), "qwen3 takes no such factors"),
        ("qwen3", json!({ "attention_bias": true }), "attention_bias is true"),
        ("qwen2", json!({ "head_dim": 4 }), "4 heads of 4 features"),
        ("qwen3_moe", experts(json!({ "norm_topk_prob": false })), "without norm_topk_prob"),
        ("qwen3_moe", experts(json!({ "mlp_only_layers": [1] })), "layer 1 is an MLP"),
        ("gemma", json!({ "tie_word_embeddings": false }), "always ties"),
        (
            "gemma2",
            json!({ "sliding_window": 3, "attn_logit_softcapping": null }),
            "attn_logit_softcapping is none",
        ),
        ("gemma3_text", gemma3(json!({ "query_pre_attn_scalar": 9 })), "query_pre_attn_scalar"),
        ("gemma3_text", gemma3(json!({ "sliding_window_pattern": 6 })), "all of one kind"),
        ("gemma3_text", gemma3(layer_types), "the sliding window of layer 1 is 3"),
        ("smollm3", json!({ "no_rope_layers": [1, 0] }), "the rotary embedding of layer 1 is none"),
    ] {
        let folder = model_with(&config(model_type, changes))?;
        assert_error(exported(folder.path()), cause);
        assert!(names_in(folder.path()).iter().all(|name| !name.contains("gguf")));
    }
    let folder = model_with(&config("llama", json!({})))?;
    edit_json(folder.path().join("config.json"), |json| json["num_hidden_layers"] = 1.into())?;
    assert_error(exported(folder.path()), "the weights include model.layers.1.");
    Ok(())
}

#[test]
fn a_window_that_llama_cpp_lacks_limits_the_context() -> Result<()> {
    let folder = model_with(&config("mistral", json!({ "sliding_window": 12 })))?;
    let (file, notes) = exported(folder.path())?;
    assert!(notes.contains("the window's 12 tokens"), "{notes}");
    assert_eq!(Parsed::read(&file)?.keys["llama.context_length"].to_u32()?, 12);
    assert!(logit_gap(folder.path(), &file)? < 1e-4);
    Ok(())
}

#[test]
fn each_type_rounds_by_its_own_measure() -> Result<()> {
    let sizes = json!({ "hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 1 });
    let folder = model_with(&config("mixtral", experts(sizes)))?;
    let (exact, path) =
        (Parsed::read(&exported(folder.path())?.0)?, folder.path().join("small.gguf"));
    for (name, [usual, head, ragged], most) in [
        ("bf16", [BF16; 3], 1e-3),
        ("Q8_0", [Q8_0; 3], 2e-3),
        ("q4_0", [Q4_0, Q6K, Q4_0], 0.04),
        ("q4_k", [Q4K, Q6K, Q5_0], 0.04),
    ] {
        export_gguf(&source(folder.path())?, &path, type_named(name)?)?;
        let file = Parsed::read(&path)?;
        let kinds =
            ["blk.0.attn_q", "output", "blk.0.ffn_down_exps", "blk.0.ffn_gate_inp", "output_norm"];
        let kinds = kinds.map(|name| file.tensors[&format!("{name}.weight")].dtype());
        assert_eq!(kinds, [usual, head, ragged, F32, F32]);
        for tensor in exact.tensors.keys() {
            let gap = gap(&file.values(tensor)?, &exact.values(tensor)?)?;
            assert!(gap < most, "{gap} in {tensor} as {name}");
        }
    }
    assert_error(type_named("q4_k_m"), "expected one of f32, f16");
    Ok(())
}

#[test]
fn rows_of_equal_values_survive_every_type() -> Result<()> {
    let folder = model_with(&config("llama", json!({ "intermediate_size": 256 })))?;
    let rows = Tensor::arange(-16f32, 16.0, &Device::Cpu)?.unsqueeze(1)?.repeat((1, 256))?;
    replace_last_matrix(folder.path(), &rows)?;
    for kind in [Q2K, Q3K, Q4K, Q5K, Q6K, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0] {
        let path = folder.path().join("small.gguf");
        export_gguf(&source(folder.path())?, &path, kind)?;
        let gap = gap(&Parsed::read(&path)?.values("blk.1.ffn_down.weight")?, &rows)?;
        assert!(gap < 0.02, "{gap} in {kind:?}");
    }
    Ok(())
}

#[test]
fn a_weight_that_its_type_cannot_hold_leaves_the_old_file() -> Result<()> {
    for (value, cause) in [(1e6, "too large for its type"), (f32::NAN, "expected finite weights")] {
        let folder = model_with(&config("llama", json!({})))?;
        replace_last_matrix(folder.path(), &Tensor::full(value, (32, 64), &Device::Cpu)?)?;
        let path = folder.path().join("old.gguf");
        std::fs::write(&path, "old")?;
        let before = names_in(folder.path());
        assert_error(export_gguf(&source(folder.path())?, &path, F16), cause);
        assert_eq!((std::fs::read(&path)?, names_in(folder.path())), (b"old".to_vec(), before));
    }
    Ok(())
}
