//! Which of a repository's files make up the model.

use std::collections::BTreeSet;
use std::path::Path;

use candle_core::{Result, bail};

use super::failure::plain;
use crate::pretrained::companions::{Listing, companions};
use crate::pretrained::files::{
    ADAPTER_CONFIG_FILE, ADAPTER_TENSORS_FILE, CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE, parse_json,
};

/// Weights that we do not read, to name in an error.
const OTHER_ENDINGS: [&str; 8] =
    [".bin", ".gguf", ".h5", ".msgpack", ".onnx", ".pt", ".pth", ".safetensors"];

/// How a repository keeps its weights.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    OneFile,
    Shards,
    Adapter,
}

impl Layout {
    /// Reads no file.
    pub fn of(listing: &impl Listing) -> Result<Self> {
        let top = listing.files("", false)?;
        let has = |name: &str| top.iter().any(|file| file == name);
        if has(WEIGHTS_FILE) {
            Ok(Self::OneFile)
        } else if has(INDEX_FILE) {
            Ok(Self::Shards)
        } else if has(ADAPTER_CONFIG_FILE) && has(ADAPTER_TENSORS_FILE) {
            Ok(Self::Adapter)
        } else {
            let other = top.iter().find(|file| OTHER_ENDINGS.iter().any(|end| file.ends_with(end)));
            let found =
                other.map_or("no weights".into(), |file| format!("weights in {}", plain(file)));
            bail!(
                "it has {found}, expected {WEIGHTS_FILE}, {INDEX_FILE} or an adapter's {ADAPTER_TENSORS_FILE}"
            )
        }
    }

    /// All the files. The weights come last, so a download that got them has the rest too.
    pub fn files(self, listing: &impl Listing) -> Result<Vec<String>> {
        let weights = self.weights(listing)?;
        let mut paths = listing.files("", false)?;
        paths.retain(|path| {
            path == CONFIG_FILE || self == Self::Adapter && path == ADAPTER_CONFIG_FILE
        });
        paths.extend(companions(listing)?);
        paths.extend(weights);
        Ok(paths)
    }

    pub fn weights(self, listing: &impl Listing) -> Result<Vec<String>> {
        match self {
            Self::OneFile => Ok(vec![WEIGHTS_FILE.to_owned()]),
            Self::Shards => shards(listing),
            Self::Adapter => Ok(vec![ADAPTER_TENSORS_FILE.to_owned()]),
        }
    }
}

fn shards(listing: &impl Listing) -> Result<Vec<String>> {
    let index = parse_json(&listing.read(INDEX_FILE)?, Path::new(INDEX_FILE))?;
    let shards: Option<BTreeSet<&str>> = index["weight_map"]
        .as_object()
        .and_then(|map| map.values().map(|shard| shard.as_str()).collect());
    let Some(shards) = shards.filter(|shards| !shards.is_empty()) else {
        bail!("{INDEX_FILE} names no shards, expected a weight_map")
    };
    let present = BTreeSet::from_iter(listing.files("", true)?);
    if let Some(shard) = shards.iter().find(|shard| !present.contains(**shard)) {
        bail!("{INDEX_FILE} names {}, expected one of the model's files", plain(shard))
    }
    Ok(shards.into_iter().map(str::to_owned).collect())
}
