//! Where PEFT calls a tensor something else than the base's files do.

use std::collections::BTreeMap;

use candle_nn::VarBuilder;

use super::{LoraConfig, State};
use crate::pretrained::files::Stored;
use crate::pretrained::names;

/// PEFT's task for a model without a head, whose layers lack the prefix that a checkpoint with a head has.
const HEADLESS_TASK: &str = "FEATURE_EXTRACTION";
const BASE_PREFIXES: [&str; 7] =
    ["model.", "bert.", "distilbert.", "roberta.", "deberta.", "electra.", "mpnet."];
/// In old files, and in transformers.
const OLD_NAMES: [[&str; 2]; 2] =
    [["LayerNorm.gamma", "LayerNorm.weight"], ["LayerNorm.beta", "LayerNorm.bias"]];

impl LoraConfig {
    fn is_headless(&self) -> bool {
        self.has_bare_keys || self.base.as_ref().is_some_and(|[_, task]| task == HEADLESS_TASK)
    }
}

impl State {
    /// Of a key or a module.
    pub(super) fn name_in_peft(&self, name: &str) -> String {
        let name = self.architecture.name_in_memory(name);
        let bare = BASE_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix));
        let name = bare.filter(|_| self.config.is_headless()).unwrap_or(&name);
        match OLD_NAMES.iter().find(|[old, _]| names::ends(old, name)) {
            Some([old, new]) => name.replace(old, new),
            None => name.to_owned(),
        }
    }
}

/// Gives a saved adapter's tensors the names that `base` has for them.
pub(super) fn named_as_in(
    base: &VarBuilder,
    config: &mut LoraConfig,
    stored: BTreeMap<String, Stored>,
) -> BTreeMap<String, Stored> {
    let has_targets = |prefix: &str| {
        config.targets.iter().all(|layer| base.contains_tensor(&format!("{prefix}{layer}.weight")))
    };
    let prefix = BASE_PREFIXES.into_iter().find(|prefix| !has_targets("") && has_targets(prefix));
    config.has_bare_keys = prefix.is_some();
    let rename = |key: String| {
        let key = format!("{}{key}", prefix.unwrap_or_default());
        let mut older = OLD_NAMES.iter().map(|[old, new]| key.replace(new, old));
        older.find(|old| !base.contains_tensor(&key) && base.contains_tensor(old)).unwrap_or(key)
    };
    stored.into_iter().map(|(key, tensor)| (rename(key), tensor)).collect()
}
