//! Writing a model's folder.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use candle_core::{DType, Result};
use serde_json::Value;

use super::Weights;
use super::companions::companions;
use super::files::{
    self, ADAPTER_CONFIG_FILE, CONFIG_FILE, INDEX_FILE, Stored, WEIGHTS_FILE, about,
};
use super::folder::{Content, Saved, write_folder};
use super::saved_config::saved_config;
use super::weights::State;
use crate::base::quantized::type_of;
use crate::base::{Moment, lock};

impl Weights {
    /// Writes a folder that transformers, sentence-transformers or timm loads: `model.safetensors` with the
    /// present values, the config, and the other files of the model that lie beside the source.
    ///
    /// Unused tensors are carried over. One that was a copy of a used tensor, as a tied head is, gets
    /// that tensor's values. Nothing in the folder is replaced until every file has been written, and then
    /// the shards of an earlier model are removed.
    ///
    /// A matrix that was [quantized](Self::quantize) as it loaded is saved with the values of its file.
    ///
    /// It is an error while a [`Lora`](super::Lora) on these weights has not been merged.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (mut state, folder) = (lock(&self.state), folder.as_ref());
        state.loans.require_all_merged()?;
        if folder.join(ADAPTER_CONFIG_FILE).exists() {
            return Err(about(
                folder,
                "cannot save here, since it holds an adapter, which transformers would apply to the model",
            ));
        }
        let files = model_files(&state, self.dtype, folder)?;
        let stale = shards_in(folder);
        write_folder(folder, files)?;
        state.saved_at = Moment::now();
        stale.iter().try_for_each(|path| fs::remove_file(path).map_err(|error| about(path, error)))
    }

    /// Copies the model's files, but for its config and its weights, into a folder such as an adapter's.
    pub fn save_tokenizer(&self, folder: impl AsRef<Path>) -> Result<()> {
        write_folder(folder.as_ref(), companion_files(&lock(&self.state)))
    }
}

/// All the files of the model, to be written to `folder`.
pub(super) fn model_files(
    state: &State,
    dtype: DType,
    folder: &Path,
) -> Result<Vec<(String, Content)>> {
    state.require_fitting_config()?;
    state.require_own_head_used()?;
    let mut files = companion_files(state);
    let config = saved_config(state, dtype)?;
    require_no_strangers(folder, &files, config.as_ref())?;
    files.extend(config.map(|config| (CONFIG_FILE.to_owned(), Content::Json(config))));
    files.push((WEIGHTS_FILE.to_owned(), Content::Tensors(tensors(state)?)));
    Ok(files)
}

fn companion_files(state: &State) -> Vec<(String, Content)> {
    state
        .companions
        .iter()
        .map(|(name, file)| (name.clone(), Content::CopyOf(file.clone())))
        .collect()
}

fn tensors(state: &State) -> Result<HashMap<String, Saved>> {
    let mut tensors = HashMap::new();
    for (key, tensor) in &state.handed_out {
        // A quantized matrix has not changed, so it is saved as it was before its rounding.
        let has_floats = state.stored.get(key).is_none_or(Stored::is_float) || state.is_new(key);
        if has_floats && type_of(tensor).is_none() {
            tensors.insert(key.clone(), Saved::Tensor(tensor.detach()));
        }
    }
    for (key, stored) in &state.stored {
        if tensors.contains_key(key) {
            continue;
        }
        let original = match state.ties.get(key) {
            Some(shared) => Some(shared),
            None if state.handed_out.contains_key(key) => None,
            None => state.original_of(stored)?,
        };
        let original = original.map(|original| &state.handed_out[original]);
        let saved = match original.filter(|original| type_of(original).is_none()) {
            Some(original) => Saved::Tensor(original.detach()),
            None => {
                Saved::Bytes(stored.info.dtype, stored.info.shape.clone(), stored.plain_bytes()?)
            }
        };
        tensors.insert(key.clone(), saved);
    }
    Ok(tensors)
}

/// Files that would stay in `folder`, and make the saved model another one in transformers.
fn require_no_strangers(
    folder: &Path,
    own: &[(String, Content)],
    config: Option<&Value>,
) -> Result<()> {
    let Ok(other) = files::read_json(folder.join(CONFIG_FILE)) else { return Ok(()) };
    let differs = |key: &&str| other.get(key) != config.and_then(|config| config.get(key));
    if !["model_type", "architecture", "vocab_size", "hidden_size"].iter().any(differs) {
        return Ok(());
    }
    match companions(&folder)?.iter().find(|name| own.iter().all(|(own, _)| own != *name)) {
        Some(name) => {
            Err(about(folder, format!("cannot save here, since it holds {name} of another model")))
        }
        None => Ok(()),
    }
}

/// The folder's index, and the shards in it that the index names.
fn shards_in(folder: &Path) -> Vec<PathBuf> {
    let index = folder.join(INDEX_FILE);
    let mut paths = files::weight_files(&index).unwrap_or_default();
    paths.retain(|path| {
        path.parent() == index.parent()
            && path.extension().is_some_and(|extension| extension == "safetensors")
            && !path.ends_with(WEIGHTS_FILE)
    });
    paths.insert(0, index);
    paths.retain(|path| path.is_file());
    paths
}
