//! The files in which sentence-transformers says what comes after the encoder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_fused::pretrained::read_json;
use serde_json::{Value, json};

use super::pooling::{POOLINGS, Pooling};
use crate::quoted;

const MODULES_FILE: &str = "modules.json";

/// How a model of sentence-transformers reads a text and makes one vector of it. Any other model takes the mean of
/// its tokens, as it would there.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SentenceConfig {
    /// The most tokens that it reads, if it names a limit.
    pub max_length: Option<usize>,
    /// Whether a text is put in lower case first.
    pub lowers_case: bool,
    /// What is put before every text.
    pub prompt: String,
    pub(super) poolings: Vec<Pooling>,
    pub(super) steps: Vec<Step>,
}

/// What follows the pooling.
#[derive(Clone, Debug)]
pub(super) enum Step {
    Dense { folder: PathBuf, has_tanh: bool },
    Normalize,
}

impl SentenceConfig {
    /// Reads the files in a model's folder. A module that the [`Embedder`](super::Embedder) lacks is an error.
    pub fn read(folder: &Path) -> Result<Self> {
        let mut config = Self {
            max_length: None,
            lowers_case: false,
            prompt: String::new(),
            poolings: vec![Pooling::Mean],
            steps: Vec::new(),
        };
        if Self::is_in(folder) {
            let cause = || format!("cannot use {}", folder.join(MODULES_FILE).display());
            config.follow_files(folder).with_context(cause)?;
        }
        Ok(config)
    }

    /// Whether a folder has the files of sentence-transformers.
    pub fn is_in(folder: &Path) -> bool {
        folder.join(MODULES_FILE).is_file()
    }

    /// The pooling's name in sentence-transformers, such as `mean`.
    pub fn pooling_name(&self) -> String {
        let names = self.poolings.iter().map(|&pooling| POOLINGS[pooling as usize].1);
        names.collect::<Vec<_>>().join(" and ")
    }

    fn follow_files(&mut self, folder: &Path) -> Result<()> {
        let optional = |name: &str| match folder.join(name) {
            path if path.is_file() => read_json(path),
            _ => Ok(Value::Null),
        };
        let reading = optional("sentence_bert_config.json")?;
        self.max_length = reading["max_seq_length"].as_u64().map(|length| length as usize);
        self.lowers_case = reading["do_lower_case"] == true;
        let general = optional("config_sentence_transformers.json")?;
        let prompt = general["default_prompt_name"].as_str().map(|name| &general["prompts"][name]);
        self.prompt = prompt.and_then(Value::as_str).unwrap_or_default().to_owned();

        let modules = read_json(folder.join(MODULES_FILE))?;
        let modules = modules.as_array().context("it is not a list of modules")?;
        ensure!(modules.len() >= 2, "it lacks a module, expected a Transformer and a Pooling");
        for (at, module) in modules.iter().enumerate() {
            let [class, path] =
                ["type", "path"].map(|key| module[key].as_str().unwrap_or_default());
            let own_config = || read_json(folder.join(path).join("config.json"));
            let name = class
                .strip_prefix("sentence_transformers.")
                .and_then(|rest| rest.rsplit('.').next());
            match (at, name) {
                (0, Some("Transformer")) if path.is_empty() => {}
                (1, Some("Pooling")) => self.follow_pooling(&own_config()?)?,
                (2.., Some("Normalize")) => self.steps.push(Step::Normalize),
                (2.., Some("Dense")) => self.steps.push(dense(&own_config()?, folder.join(path))?),
                _ => bail!(
                    "module {at} is {}, expected a Transformer in the model's own folder, a Pooling, and then only Dense and Normalize",
                    quoted(class)
                ),
            }
        }
        Ok(())
    }

    fn follow_pooling(&mut self, json: &Value) -> Result<()> {
        ensure!(
            self.prompt.is_empty() || json["include_prompt"] != false,
            "the pooling leaves the default prompt out, expected include_prompt to be true"
        );
        let named = |name: &Value| {
            let found = POOLINGS.iter().find(|(_, own, _)| name == own);
            found
                .map(|(pooling, ..)| *pooling)
                .with_context(|| format!("the pooling {name} is unknown"))
        };
        let flagged = POOLINGS.iter().filter(|(.., flag)| json[flag] == true);
        let poolings = match &json["pooling_mode"] {
            Value::Null => flagged.map(|(pooling, ..)| *pooling).collect(),
            Value::Array(names) => names.iter().map(named).collect::<Result<_>>()?,
            name => vec![named(name)?],
        };
        if !poolings.is_empty() {
            self.poolings = poolings;
        }
        Ok(())
    }
}

pub(super) fn write_mean_pooling(width: usize, folder: &Path) -> Result<()> {
    // Every release of sentence-transformers reads these older names.
    let modules = json!([
        { "idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer" },
        { "idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling" },
    ]);
    let pooling = json!({ "word_embedding_dimension": width, "pooling_mode_mean_tokens": true });
    fs::create_dir_all(folder.join("1_Pooling"))?;
    fs::write(folder.join("1_Pooling/config.json"), format!("{pooling:#}\n"))?;
    Ok(fs::write(folder.join(MODULES_FILE), format!("{modules:#}\n"))?)
}

/// transformers would otherwise take the class from `config.json`, which an adapter's folder lacks.
pub(super) fn name_tokenizer(class: &str, folder: &Path) -> Result<()> {
    let path = folder.join("tokenizer_config.json");
    let mut settings = if path.is_file() { read_json(&path)? } else { json!({}) };
    if settings["tokenizer_class"].is_null() && !folder.join("config.json").exists() {
        settings["tokenizer_class"] = class.into();
        fs::write(path, format!("{settings:#}\n"))?;
    }
    Ok(())
}

fn dense(json: &Value, folder: PathBuf) -> Result<Step> {
    ensure!(
        json["use_residual"] != true,
        "its Dense module has use_residual, expected a plain one"
    );
    let activation = json["activation_function"].as_str().unwrap_or("Tanh");
    match activation.rsplit('.').next() {
        Some(name @ ("Tanh" | "Identity")) => Ok(Step::Dense { folder, has_tanh: name == "Tanh" }),
        _ => bail!(
            "its Dense module has the activation {}, expected Tanh or Identity",
            quoted(activation)
        ),
    }
}
