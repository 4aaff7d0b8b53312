//! GGUF files, in and out. tools/pytorch/llama_cpp_check.py has llama.cpp itself judge them.

pub mod adapters;
pub mod command;
mod damage;
mod families;
mod tokenizers;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;
use candle_core::quantized::gguf_file::{self, Content};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Tensor};
use candle_finetune::causal_lm::{CausalLm, Config, Pass};
use candle_finetune::export::export_gguf;
use candle_finetune::source::Source;
use candle_fused::pretrained::Lora;
use candle_fused::{VarBuilder, VarMap};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{fixture, json_at};

/// A file that llama-quantize has made.
pub fn sample() -> PathBuf {
    fixture("gguf/sample.gguf")
}

pub fn source(path: &Path) -> Result<Source> {
    Source::find(path.to_str().unwrap())
}

fn with(mut json: Value, changes: Value) -> Value {
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    json
}

pub fn config(model_type: &str, changes: Value) -> Value {
    let sizes = json!({
        "model_type": model_type, "vocab_size": 324, "hidden_size": 32, "intermediate_size": 64, "head_dim": 8,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 100.0,
        "max_position_embeddings": 256, "query_pre_attn_scalar": 8, "pad_token_id": null, "sliding_window": null,
    });
    with(sizes, changes)
}

/// Moves every value, since norms, biases and adapters start at constants that would hide a mix-up.
fn shake(vars: &VarMap) -> Result<()> {
    let mut vars = Vec::from_iter(vars.data().lock().unwrap().clone());
    vars.sort_by(|a, b| a.0.cmp(&b.0));
    for (at, (_, var)) in vars.iter().enumerate() {
        let wave = (0..var.elem_count()).map(|i| 0.3 * ((i * i + 7 * at) as f64).sin() as f32);
        var.set(&Tensor::from_iter(wave, &Device::Cpu)?.reshape(var.shape())?)?;
    }
    Ok(())
}

/// A model's folder, with the tokenizer of the fixtures.
pub fn model_with(config: &Value) -> Result<TempDir> {
    let (folder, vars) = (tempfile::tempdir()?, VarMap::new());
    CausalLm::new(
        &Config::from_json(config)?,
        VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu),
    )?;
    shake(&vars)?;
    vars.save(folder.path().join("model.safetensors"))?;
    fs::write(folder.path().join("config.json"), config.to_string())?;
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        fs::copy(fixture("model").join(name), folder.path().join(name))?;
    }
    Ok(folder)
}

pub fn edit_json(path: PathBuf, edit: impl FnOnce(&mut Value)) -> Result<()> {
    let mut json = json_at(&path);
    edit(&mut json);
    Ok(fs::write(path, json.to_string())?)
}

/// The file in f32, which goes into the model's folder, and the notes on it.
fn exported(folder: &Path) -> Result<(PathBuf, String)> {
    let path = folder.join("merged.gguf");
    let notes = export_gguf(&source(folder)?, &path, GgmlDType::F32)?.notes;
    Ok((path, notes.join("\n")))
}

fn logits_of(model: &Path, tokens: &[u32]) -> Result<Tensor> {
    let source = source(model)?;
    let (config, weights) =
        (Config::read(source.base.folder())?, source.base.weights(DType::F32, &Device::Cpu)?);
    let lora =
        source.adapter.map(|folder| Lora::load(weights.var_builder(), folder)).transpose()?;
    let model =
        CausalLm::new(&config, lora.as_ref().map_or(weights.var_builder(), Lora::var_builder))?;
    let ids = Tensor::new(tokens, &Device::Cpu)?.unsqueeze(0)?;
    Ok(model.logits(&model.hidden_states(&ids, Pass::default())?)?.squeeze(0)?)
}

pub fn gap(a: &Tensor, b: &Tensor) -> Result<f32> {
    Ok((a - b)?.abs()?.flatten_all()?.to_vec1::<f32>()?.into_iter().max_by(f32::total_cmp).unwrap())
}

/// The largest difference between the logits of two models.
pub fn logit_gap(a: &Path, b: &Path) -> Result<f32> {
    let tokens = [0, 40, 3, 200, 319, 77, 3, 9, 120, 64, 5, 300];
    gap(&logits_of(a, &tokens)?, &logits_of(b, &tokens)?)
}

/// A file as Candle's own reader and writer see it.
struct Parsed {
    keys: BTreeMap<String, gguf_file::Value>,
    tensors: BTreeMap<String, QTensor>,
}

impl Parsed {
    fn read(path: &Path) -> Result<Self> {
        let mut file = File::open(path)?;
        let (content, mut tensors) = (Content::read(&mut file)?, BTreeMap::new());
        for name in content.tensor_infos.keys() {
            tensors.insert(name.clone(), content.tensor(&mut file, name, &Device::Cpu)?);
        }
        Ok(Self { keys: content.metadata.into_iter().collect(), tensors })
    }

    fn write(&self, path: &Path) -> Result<()> {
        let keys = Vec::from_iter(self.keys.iter().map(|(key, value)| (key.as_str(), value)));
        let tensors = Vec::from_iter(self.tensors.iter().map(|(name, one)| (name.as_str(), one)));
        Ok(gguf_file::write(&mut File::create(path)?, &keys, &tensors)?)
    }

    fn values(&self, name: &str) -> Result<Tensor> {
        Ok(self.tensors[name].dequantize(&Device::Cpu)?)
    }
}
