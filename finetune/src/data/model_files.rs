//! The small files of a model's folder that say how it reads text.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_fused::pretrained::read_json;
use serde_json::Value;

/// Each JSON file is null if the folder lacks it.
pub(super) struct ModelFiles {
    pub folder: PathBuf,
    pub config: Value,
    pub generation_config: Value,
    /// With what older models have in `special_tokens_map.json`.
    pub tokenizer_config: Value,
    pub added_tokens: Value,
}

impl ModelFiles {
    pub fn read(folder: &Path) -> Result<Self> {
        let json = |name: &str| -> Result<Value> {
            let path = folder.join(name).with_extension("json");
            let json = if path.is_file() { read_json(&path)? } else { Value::Null };
            ensure!(json.is_object() || json.is_null(), "{} is not a JSON object", path.display());
            Ok(json)
        };
        let mut tokenizer_config = json("tokenizer_config")?;
        // transformers reads the older file only beside a config of the same age, where it comes first.
        let is_newer = tokenizer_config.get("added_tokens_decoder").is_some();
        for (key, token) in json("special_tokens_map")?.as_object().into_iter().flatten() {
            if !is_newer || tokenizer_config.get(key).is_none() {
                tokenizer_config[key] = token.clone();
            }
        }
        Ok(Self {
            folder: folder.to_owned(),
            config: json("config")?,
            generation_config: json("generation_config")?,
            tokenizer_config,
            added_tokens: if is_newer { Value::Null } else { json("added_tokens")? },
        })
    }

    /// Of the model in `base`, or of an adapter for it that has a tokenizer of its own.
    pub fn of_adapted(base: &Path, adapter: Option<&Path>) -> Result<Self> {
        let files = Self::read(base)?;
        let Some(adapter) = adapter.filter(|folder| folder.join("tokenizer.json").is_file()) else {
            return Ok(files);
        };
        let own = Self::read(adapter)?;
        let generation_config = match own.generation_config.is_null() {
            true => files.generation_config,
            false => own.generation_config,
        };
        Ok(Self { config: files.config, generation_config, ..own })
    }

    /// The likes of `eos_token`, each with its text.
    pub fn named_tokens(&self) -> Vec<(String, String)> {
        let files = [&self.tokenizer_config, &self.tokenizer_config["extra_special_tokens"]];
        let entries = files.into_iter().filter_map(Value::as_object).flatten();
        let named = entries.filter(|(name, _)| name.ends_with("_token"));
        named
            .filter_map(|(name, token)| Some((name.clone(), token_text(token)?.to_owned())))
            .collect()
    }

    /// The tokens at which the configs end a text.
    pub fn end_ids(&self) -> Vec<u32> {
        let mut all = Vec::new();
        for ids in [&self.generation_config["eos_token_id"], &self.config["eos_token_id"]] {
            let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
            all.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        all
    }

    /// The source of the chat template of this name. Files take the place of all that the config has.
    pub fn chat_template(&self, name: &str) -> Result<Option<String>> {
        let path_of = |name: &str| match name {
            "default" => self.folder.join("chat_template.jinja"),
            _ => self.folder.join(format!("additional_chat_templates/{name}.jinja")),
        };
        if path_of("default").is_file() || path_of(name).is_file() {
            return text_of(&path_of(name));
        }
        let source = match &self.tokenizer_config["chat_template"] {
            Value::Array(all) => {
                all.iter().find(|one| one["name"] == name).map(|one| &one["template"])
            }
            Value::Object(all) => all.get(name),
            only => Some(only).filter(|_| name == "default"),
        };
        Ok(source.and_then(Value::as_str).map(str::to_owned))
    }
}

/// A token is given as its text, or as an object with options.
pub(super) fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// `None` if there is no such file.
pub(super) fn text_of(path: &Path) -> Result<Option<String>> {
    // Several times the largest published tokenizer.
    const MAX_BYTES: u64 = 128 << 20;
    let Some(file) = path.metadata().ok().filter(|file| file.is_file()) else { return Ok(None) };
    ensure!(
        file.len() <= MAX_BYTES,
        "{} has more than 128 MiB, expected a tokenizer's file",
        path.display()
    );
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
}
