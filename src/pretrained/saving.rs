//! Writing a model's folder.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use candle_core::{DType, Result, Tensor};
use safetensors::{Dtype, View};
use serde_json::{Map, Value, json};

use super::Weights;
use super::files::{Stored, WEIGHTS_FILE, about};
use super::weights::State;
use crate::base::lock;

pub(super) const CONFIG_FILE: &str = "config.json";
/// What else transformers reads from a model's folder.
pub(super) const COMPANION_FILES: [&str; 16] = [
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
];

impl Weights {
    /// Writes a folder that transformers or timm loads: `model.safetensors` with the present values,
    /// and the config and tokenizer files that lie beside the source.
    ///
    /// Unused tensors are carried over. One that was a copy of a used tensor, as a tied head is, gets
    /// that tensor's values. Nothing in the folder is replaced until every file has been written.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let state = lock(&self.state);
        let mut tensors: HashMap<String, Saved> = HashMap::new();
        for (key, tensor) in &state.handed_out {
            if state.is_new(key) || state.stored.get(key).is_some_and(Stored::is_float) {
                tensors.insert(key.clone(), Saved::Tensor(tensor.detach()));
            }
        }
        for (key, stored) in &state.stored {
            if !tensors.contains_key(key) {
                tensors.insert(key.clone(), carried_over(&state, stored)?);
            }
        }
        let mut files = companions(&state)?;
        if let Some(config) = state.config.clone() {
            files.push((CONFIG_FILE, pretty(&updated(config, self.dtype, &state.labels))));
        }
        write_folder(folder.as_ref(), (WEIGHTS_FILE, tensors), &files)
    }

    /// Copies only the tokenizer's and the generator's files into a folder, such as an adapter's.
    pub fn save_tokenizer(&self, folder: impl AsRef<Path>) -> Result<()> {
        companions(&lock(&self.state))?.into_iter().try_for_each(|(name, bytes)| {
            let path = folder.as_ref().join(name);
            fs::write(&path, bytes).map_err(|error| about(&path, error))
        })
    }
}

fn companions(state: &State) -> Result<Vec<(&'static str, Vec<u8>)>> {
    let paths = COMPANION_FILES.into_iter().map(|name| (name, state.folder.join(name)));
    let read = |(name, path): (_, PathBuf)| {
        Ok((name, fs::read(&path).map_err(|error| about(&path, error))?))
    };
    paths.filter(|(_, path)| path.is_file()).map(read).collect()
}

/// A tensor that the model does not use.
fn carried_over(state: &State, stored: &Stored) -> Result<Saved> {
    let (bytes, info) = (stored.bytes()?, &stored.info);
    // Tensors of one repeated value, such as zero biases, are equal by chance.
    let size = info.dtype.bitsize().div_ceil(8);
    let varies = bytes.chunks(size).any(|value| value != &bytes[..size]);
    for (key, tensor) in state.handed_out.iter().filter(|_| varies && stored.is_float()) {
        let Some(used) = state.stored.get(key) else { continue };
        if (&used.info.shape, used.info.dtype) == (&info.shape, info.dtype)
            && used.equals(&bytes)?
        {
            return Ok(Saved::Tensor(tensor.detach()));
        }
    }
    Ok(Saved::Bytes(info.dtype, info.shape.clone(), bytes))
}

/// transformers would round the weights to the dtype that the config names.
fn updated(mut config: Value, dtype: DType, labels: &Option<Vec<String>>) -> Value {
    let Some(entries) = config.as_object_mut() else { return config };
    let dtype = match dtype {
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        DType::F64 => "float64",
        _ => "float32",
    };
    for key in ["dtype", "torch_dtype"] {
        entries.entry(key).and_modify(|value| *value = dtype.into());
    }
    match labels {
        // timm's config.
        Some(labels) if entries.contains_key("architecture") => {
            entries.insert("num_classes".into(), labels.len().into());
            entries.insert("label_names".into(), json!(labels));
        }
        Some(labels) => {
            let numbered = || labels.iter().enumerate();
            let by_id = numbered().map(|(id, label)| (id.to_string(), json!(label)));
            let by_label = numbered().map(|(id, label)| (label.clone(), json!(id)));
            entries.insert("id2label".into(), by_id.collect::<Map<_, _>>().into());
            entries.insert("label2id".into(), by_label.collect::<Map<_, _>>().into());
            entries.remove("num_labels");
        }
        None => {}
    }
    config
}

pub(super) fn pretty(json: &Value) -> Vec<u8> {
    format!("{json:#}\n").into_bytes()
}

pub(super) enum Saved {
    Tensor(Tensor),
    /// Candle lacks some of the format's dtypes.
    Bytes(Dtype, Vec<usize>, Vec<u8>),
}

impl View for Saved {
    fn dtype(&self) -> Dtype {
        match self {
            Self::Tensor(tensor) => View::dtype(tensor),
            Self::Bytes(dtype, ..) => *dtype,
        }
    }

    fn shape(&self) -> &[usize] {
        match self {
            Self::Tensor(tensor) => tensor.dims(),
            Self::Bytes(_, shape, _) => shape,
        }
    }

    fn data(&self) -> Cow<'_, [u8]> {
        match self {
            Self::Tensor(tensor) => View::data(tensor),
            Self::Bytes(.., bytes) => bytes.into(),
        }
    }

    fn data_len(&self) -> usize {
        match self {
            Self::Tensor(tensor) => View::data_len(tensor),
            Self::Bytes(.., bytes) => bytes.len(),
        }
    }
}

/// Writes a safetensors file and some small ones under other names first, and then renames them.
pub(super) fn write_folder(
    folder: &Path,
    (tensors_name, tensors): (&str, HashMap<String, Saved>),
    files: &[(&str, Vec<u8>)],
) -> Result<()> {
    let staged = |name: &str| folder.join(format!(".{name}.partial"));
    let names = || files.iter().map(|(name, _)| *name).chain([tensors_name]);
    let write = || -> Result<()> {
        fs::create_dir_all(folder)?;
        for (name, bytes) in files {
            fs::write(staged(name), bytes)?;
        }
        // The safetensors crate would leave a file that only its owner can read.
        let path = staged(tensors_name);
        let usual = File::create(&path)?.metadata()?.permissions();
        let metadata = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        safetensors::serialize_to_file(tensors, Some(metadata), &path)?;
        fs::set_permissions(&path, usual)?;
        Ok(names().try_for_each(|name| fs::rename(staged(name), folder.join(name)))?)
    };
    write().map_err(|error| {
        // Some of them were never made.
        names().for_each(|name| drop(fs::remove_file(staged(name))));
        about(folder, format!("cannot save here: {error}"))
    })
}
