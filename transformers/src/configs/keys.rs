//! The keys of a config, and the checks that all models share.

use std::ops::RangeInclusive;

use serde_json::{Map, Value, json};
use serde_path_to_error::{Deserializer, Track};

/// An error names the key.
pub(crate) type Outcome<T = ()> = Result<T, String>;

/// Far above any published model, and low enough that nothing large is made before a weight is checked.
const LIMITS: [(RangeInclusive<u64>, &[&str]); 5] = [
    (
        1..=1 << 12,
        &[
            "num_hidden_layers",
            "n_layers",
            "num_layers",
            "num_decoder_layers",
            "encoder_layers",
            "decoder_layers",
            "num_attention_heads",
            "num_key_value_heads",
            "n_heads",
            "num_heads",
            "encoder_attention_heads",
            "decoder_attention_heads",
            "head_dim",
            "d_kv",
            "attention_head_size",
            "num_experts",
            "num_local_experts",
            "num_experts_per_tok",
            "sliding_window_pattern",
            "global_attn_every_n_layers",
            "decoder_sparse_step",
            "no_rope_layer_interval",
            "patch_size",
            "conv_groups",
            "num_channels",
        ],
    ),
    (1..=1 << 13, &["max_source_positions", "max_target_positions", "image_size"]),
    (
        1..=1 << 20,
        &[
            "hidden_size",
            "dim",
            "d_model",
            "intermediate_size",
            "hidden_dim",
            "d_ff",
            "encoder_ffn_dim",
            "decoder_ffn_dim",
            "embedding_size",
        ],
    ),
    (1..=1 << 24, &["vocab_size", "max_position_embeddings", "original_max_position_embeddings"]),
    (0..=1 << 16, &["num_labels", "conv_kernel_size", "relative_attention_num_buckets"]),
];
/// For these null means none. For the others it stands for the default.
const NULL_IS_NONE: [&str; 5] = [
    "pad_token_id",
    "sliding_window",
    "tie_word_embeddings",
    "final_logit_softcapping",
    "attn_logit_softcapping",
];

pub(crate) struct Keys {
    all: Map<String, Value>,
    extras: Map<String, Value>,
}

impl Keys {
    pub fn new(json: Value, model_types: &[&str]) -> Outcome<Self> {
        let Value::Object(mut all) = json else {
            return Err("the config is not a JSON object".to_owned());
        };
        all.retain(|key, value| !value.is_null() || NULL_IS_NONE.contains(&key.as_str()));
        if let Some(tied @ Value::Null) = all.get_mut("tie_word_embeddings") {
            *tied = false.into();
        }
        let mut keys = Self { all, extras: Map::new() };
        let given = keys.get("model_type");
        if !given.is_null() && !model_types.iter().any(|known| given == known) {
            return Err(format!("model_type is {given}, expected {}", model_types.join(" or ")));
        }
        if !keys.get("quantization_config").is_null() {
            return Err(
                "it has a quantization_config, expected a model with float weights".to_owned()
            );
        }
        keys.require_sizes_in_limits()?;
        keys.pass_on(&["model_type"]);
        Ok(keys)
    }

    pub fn get(&self, key: &str) -> &Value {
        self.all.get(key).unwrap_or(&Value::Null)
    }

    pub fn size(&self, key: &str) -> Outcome<u64> {
        self.get(key).as_u64().ok_or_else(|| self.complaint(key, "a whole number"))
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.all.insert(key.to_owned(), value.into());
    }

    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.all.remove(key)
    }

    /// Stock's field for this token holds one id, where a config may have a list or a negative one.
    pub fn remove_unless_id(&mut self, key: &str) {
        if !self.get(key).is_u64() {
            self.remove(key);
        }
    }

    /// Gives the keys that are missing these values.
    pub fn defaults(&mut self, defaults: Value) {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.all.entry(key).or_insert(value.clone());
        }
    }

    /// The model has these values built in, so others are refused.
    pub fn fixed(&self, values: Value) -> Outcome {
        for (key, value) in values.as_object().into_iter().flatten() {
            let given = self.get(key);
            let is_same = given == value || given.is_number() && given.as_f64() == value.as_f64();
            if !given.is_null() && !is_same {
                return Err(self.complaint(key, &format!("{value} for this model")));
            }
        }
        Ok(())
    }

    pub fn complaint(&self, key: &str, expected: &str) -> String {
        match self.get(key) {
            Value::Null => format!("{key} is missing, expected {expected}"),
            given => format!("{key} is {given}, expected {expected}"),
        }
    }

    pub fn require_positive(&self, key: &str) -> Outcome {
        match self.get(key).as_f64() {
            Some(number) if number > 0.0 => Ok(()),
            _ => Err(self.complaint(key, "a number above 0")),
        }
    }

    pub fn require_divisor(&self, key: &str, of: &str) -> Outcome {
        match self.size(of)?.is_multiple_of(self.size(key)?) {
            true => Ok(()),
            false => Err(self.complaint(key, &format!("a divisor of {of}"))),
        }
    }

    /// Spells the activation under `key` as one of `known`, which pairs transformers' names with stock's.
    pub fn activation_among(&mut self, key: &str, known: &[[&str; 2]]) -> Outcome {
        let Some([_, name]) =
            known.iter().find(|names| names.iter().any(|name| self.get(key) == name))
        else {
            let names: Vec<&str> = known.iter().map(|[name, _]| *name).collect();
            return Err(self.complaint(key, &format!("one of {}", names.join(", "))));
        };
        self.set(key, *name);
        Ok(())
    }

    /// The same for candle-nn's `Activation`.
    pub fn activation(&mut self, key: &str) -> Outcome {
        let same = [
            "gelu",
            "gelu_new",
            "gelu_pytorch_tanh",
            "relu",
            "relu2",
            "relu6",
            "silu",
            "swish",
            "mish",
            "sigmoid",
            "hardswish",
        ];
        self.activation_among(key, &same.map(|name| [name, name]))
    }

    /// Copies these keys to the [`Extras`](super::Extras).
    pub fn pass_on(&mut self, keys: &[&str]) {
        for key in keys {
            self.set_extra(key, self.get(key).clone());
        }
    }

    pub fn set_extra(&mut self, key: &str, value: impl Into<Value>) {
        match value.into() {
            Value::Null => self.extras.remove(key),
            value => self.extras.insert(key.to_owned(), value),
        };
    }

    /// As in PyTorch, a negative id counts from the end.
    pub fn pass_on_padding(&mut self) -> Outcome {
        let rows = self.size("vocab_size")? as i64;
        let id = self.get("pad_token_id").as_i64().filter(|id| (-rows..rows).contains(id));
        self.set_extra("padding_row", id.map(|id| id.rem_euclid(rows)));
        Ok(())
    }

    /// The model infers with these keys set, but refuses to train.
    pub fn off_in_training(&mut self, keys: &[&str]) {
        let is_on = |key: &&&str| {
            self.get(key) == true || self.get(key).as_f64().is_some_and(|rate| rate > 0.0)
        };
        if let Some(key) = keys.iter().find(is_on) {
            self.set_extra("untrainable", self.complaint(key, "false or 0"));
        }
    }

    /// `layer_types` may only repeat which layers have a window anyway.
    pub fn require_layer_types(&self, slides: impl Fn(u64) -> bool) -> Outcome {
        for (layer, kind) in (0..).zip(self.get("layer_types").as_array().into_iter().flatten()) {
            let usual = if slides(layer) { "sliding_attention" } else { "full_attention" };
            if kind != usual {
                return Err(format!("layer_types has {kind} at {layer}, expected {usual}"));
            }
        }
        Ok(())
    }

    /// The first layer from `start` on that `layer_types` gives this type, or else their number.
    pub fn first_layer_of_type(&self, kind: &str, start: usize) -> Option<usize> {
        let kinds = self.get("layer_types").as_array()?;
        Some((start..kinds.len()).find(|&layer| kinds[layer] == kind).unwrap_or(kinds.len()))
    }

    /// Fills in `id2label` as transformers does, and makes `label2id` its inverse.
    pub fn name_labels(&mut self, id_as: fn(u64) -> Value) {
        let named = self.get("id2label").as_object().map(Map::len);
        let count = self.get("num_labels").as_u64().or(named.map(|len| len as u64)).unwrap_or(2);
        let name = |id: u64| match self.get("id2label")[id.to_string()].as_str() {
            Some(name) if named == Some(count as usize) => name.to_owned(),
            _ => format!("LABEL_{id}"),
        };
        let by_id: Map<_, _> = (0..count).map(|id| (id.to_string(), json!(name(id)))).collect();
        let by_label: Map<_, _> = (0..count).map(|id| (name(id), id_as(id))).collect();
        self.set("id2label", by_id);
        self.set("label2id", by_label);
    }

    fn require_sizes_in_limits(&self) -> Outcome {
        for (range, keys) in &LIMITS {
            for key in keys.iter().filter(|key| !self.get(key).is_null()) {
                if !self.get(key).as_u64().is_some_and(|size| range.contains(&size)) {
                    return Err(
                        self.complaint(key, &format!("{} to {}", range.start(), range.end()))
                    );
                }
            }
        }
        Ok(())
    }

    pub fn read<T>(
        self,
        deserialize: impl FnOnce(Deserializer<'_, '_, Value>) -> serde_json::Result<T>,
    ) -> Outcome<T> {
        let mut track = Track::new();
        let read = deserialize(Deserializer::new(self.finish()?, &mut track));
        read.map_err(|error| match track.path().iter().next_back() {
            Some(key) => format!("{key}: {error}"),
            None => error.to_string(),
        })
    }

    pub fn finish(mut self) -> Outcome<Value> {
        self.require_sizes_in_limits()?;
        self.all.insert("extras".to_owned(), self.extras.into());
        Ok(self.all.into())
    }
}
