//! The decoder's settings, as a file's keys and as transformers' `config.json`.

mod comparing;
mod reading;
mod rope;
mod writing;

pub(crate) use reading::config_json;
pub(crate) use rope::RopeFactors;
pub(crate) use writing::describe;

use super::architecture::Architecture;
use super::container::{FromValue, Metadata, Value};

const CONTEXT: &str = "context_length";
const HIDDEN_SIZE: &str = "embedding_length";
const LAYERS: &str = "block_count";
const WIDTH: &str = "feed_forward_length";
const HEADS: &str = "attention.head_count";
const KV_HEADS: &str = "attention.head_count_kv";
const HEAD_DIM: &str = "attention.key_length";
const NORM_EPS: &str = "attention.layer_norm_rms_epsilon";
const WINDOW: &str = "attention.sliding_window";
const WINDOW_PERIOD: &str = "attention.sliding_window_pattern";
const ATTENTION_CAP: &str = "attn_logit_softcapping";
const LOGIT_CAP: &str = "final_logit_softcapping";
const EXPERTS: &str = "expert_count";
const EXPERTS_PER_TOKEN: &str = "expert_used_count";
const EXPERT_WIDTH: &str = "expert_feed_forward_length";

/// The keys that start with the name of the architecture.
struct Keys<M> {
    architecture: Architecture,
    metadata: M,
}

impl<'a> Keys<&'a Metadata> {
    fn optional<T: FromValue<'a>>(&self, name: &str) -> anyhow::Result<Option<T>> {
        self.metadata.optional(&self.architecture.key(name))
    }

    fn required<T: FromValue<'a>>(&self, name: &str) -> anyhow::Result<T> {
        self.metadata.required(&self.architecture.key(name))
    }
}

impl Keys<&mut Metadata> {
    fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.metadata.set(self.architecture.key(name), value);
    }
}
