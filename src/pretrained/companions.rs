//! The files that belong to a model besides its config and its weights.

use std::fs;
use std::path::{Component, Path};

use candle_core::Result;

use super::files::{about, parse_json};

/// What transformers and sentence-transformers read from a model's folder.
const NAMES: [&str; 27] = [
    "added_tokens.json",
    "audio_tokenizer_config.json",
    "bpe.codes",
    "chat_template.jinja",
    "chat_template.json",
    "config_sentence_transformers.json",
    "entity_vocab.json",
    "generation_config.json",
    "merges.txt",
    MODULES_FILE,
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "sentence_distilbert_config.json",
    "sentence_roberta_config.json",
    "sentence_xlm-roberta_config.json",
    "special_tokens_map.json",
    "target_vocab.json",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model.v3",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
    "word_shape.json",
];
/// Vocabularies go by many names.
const ENDINGS: [&str; 3] = [".model", ".spm", ".tiktoken"];
/// The steps of a sentence-transformers model, each with a folder of its own.
const MODULES_FILE: &str = "modules.json";
const TEMPLATES_FOLDER: &str = "additional_chat_templates";
/// Where `auto_map` may name Python code.
const CONFIGS: [&str; 4] =
    ["config.json", "preprocessor_config.json", "processor_config.json", "tokenizer_config.json"];

/// A model's files, on disk or on the Hub. Paths are relative, with `/` between their parts.
pub(super) trait Listing {
    /// The files right in `folder`, where "" is the model's own, and with `is_deep` those below it too.
    fn files(&self, folder: &str, is_deep: bool) -> Result<Vec<String>>;

    /// One of those files, which is small.
    fn read(&self, path: &str) -> Result<Vec<u8>>;
}

/// The paths of the companions, in order.
pub(super) fn companions(listing: &impl Listing) -> Result<Vec<String>> {
    let top = listing.files("", false)?;
    let json = |name: &str| match top.iter().any(|file| file == name) {
        true => parse_json(&listing.read(name)?, Path::new(name)),
        false => Ok(serde_json::Value::Null),
    };
    let mut folders = vec![TEMPLATES_FOLDER.to_owned()];
    let mut has_code = false;
    for module in json(MODULES_FILE)?.as_array().into_iter().flatten() {
        folders.extend(module["path"].as_str().filter(|path| is_inside(path)).map(str::to_owned));
        let class = module["type"].as_str().unwrap_or_default();
        has_code |= !class.starts_with("sentence_transformers.");
    }
    for name in CONFIGS {
        // A damaged one is for its reader to report.
        has_code |= json(name).is_ok_and(|config| config.get("auto_map").is_some());
    }
    let is_companion = |name: &&String| {
        NAMES.contains(&name.as_str())
            || ENDINGS.iter().any(|ending| name.ends_with(ending))
            || has_code && name.ends_with(".py")
    };
    let mut paths: Vec<String> = top.iter().filter(is_companion).cloned().collect();
    for folder in folders {
        paths.extend(listing.files(&folder, true)?);
    }
    paths.sort();
    paths.dedup();
    Ok(paths)
}

/// Whether `path` names something below the folder that it is joined to.
pub(super) fn is_inside(path: &str) -> bool {
    !path.is_empty()
        && Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
}

impl Listing for &Path {
    fn files(&self, folder: &str, is_deep: bool) -> Result<Vec<String>> {
        let path = self.join(".").join(folder);
        if !path.is_dir() {
            return Ok(Vec::new());
        }
        let mut files = Vec::new();
        for entry in fs::read_dir(&path).map_err(|error| about(&path, error))? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let name = if folder.is_empty() { name } else { format!("{folder}/{name}") };
            // Files may be links, as in the Hub's cache. A link to a folder could lead in a circle.
            if entry.path().is_file() {
                files.push(name);
            } else if is_deep && entry.file_type()?.is_dir() {
                files.extend(self.files(&name, true)?);
            }
        }
        Ok(files)
    }

    fn read(&self, path: &str) -> Result<Vec<u8>> {
        super::files::read_small(&self.join(path))
    }
}
