//! A `config.json` of any age, as stock's `Config` wants it.

use std::path::Path;

use candle::{Error, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::mend::{Extras, RopeScaling};

const MODEL_TYPES: [&str; 8] =
    ["llama", "qwen2", "qwen3", "mistral", "mixtral", "gemma", "gemma3_text", "phi3"];

/// The `config.json` of a supported language model.
#[derive(Clone, Debug)]
pub struct Config {
    pub(super) model_type: &'static str,
    pub(super) extras: Extras,
    /// With every key that stock needs.
    keys: Map<String, Value>,
    max_length: usize,
}

impl Config {
    /// Reads the `config.json` in a model's folder.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join("config.json");
        let read = || {
            let text = std::fs::read_to_string(&path)?;
            Self::from_json(
                &serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(Error::msg)?,
            )
        };
        read().map_err(|error| Error::msg(format!("{}: {error}", path.display())))
    }

    /// Keys that are missing have transformers' defaults. What the model could not follow is an error.
    pub fn from_json(json: &Value) -> Result<Self> {
        let Some(model_type) = MODEL_TYPES.into_iter().find(|known| json["model_type"] == *known)
        else {
            bail!(
                "model_type is {}, expected one of {}",
                json["model_type"],
                MODEL_TYPES.join(", ")
            )
        };
        let mut keys = defaults(model_type, json);
        // A window of null is none, and any other null stands for the default.
        let is_given = |(key, value): &(&String, &Value)| {
            !value.is_null() || *key == "sliding_window" && model_type == "mistral"
        };
        keys.extend(
            json.as_object()
                .into_iter()
                .flatten()
                .filter(is_given)
                .map(|(k, v)| (k.clone(), v.clone())),
        );
        for key in ["bos_token_id", "eos_token_id"] {
            keys.remove(key);
        }
        if model_type == "gemma" {
            keys.remove("hidden_activation");
        }
        for key in
            ["hidden_size", "num_attention_heads", "num_key_value_heads", "max_position_embeddings"]
        {
            if keys.get(key).and_then(Value::as_u64).is_none_or(|size| size == 0) {
                bail!("{key} is {}, expected 1 or more", json[key])
            }
        }
        let mut config = Self { model_type, extras: Extras::default(), keys, max_length: 0 };
        let rope = config.take_rope()?;
        config.extras = Extras { rope, ..config.parsed()? };
        config.require_known_layers()?;
        // Stock's Phi-3 has no window, and is right within one.
        let limits =
            ["max_position_embeddings", if model_type == "phi3" { "sliding_window" } else { "" }];
        config.max_length =
            limits.iter().filter_map(|key| config.get(key).as_u64()).min().unwrap_or(1) as usize;
        Ok(config)
    }

    /// The most tokens that the model takes at once.
    pub fn max_length(&self) -> usize {
        self.max_length
    }

    /// Lowers that limit, which saves the memory of long rotary tables.
    #[must_use]
    pub fn limited_to(mut self, max_length: usize) -> Self {
        self.max_length = self.max_length.min(max_length);
        // Phi-3's rotation depends on its own limit.
        if self.model_type != "phi3" {
            self.keys.insert("max_position_embeddings".to_owned(), self.max_length.into());
        }
        self
    }

    /// The `Linear` layers of each block, as targets for LoRA. Mixtral's experts are left out.
    pub fn linear_layers(&self) -> &'static [&'static str] {
        match self.model_type {
            "phi3" => &["qkv_proj", "o_proj", "gate_up_proj", "down_proj"],
            "mixtral" => &["q_proj", "k_proj", "v_proj", "o_proj"],
            _ => &["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        }
    }

    pub(super) fn get(&self, key: &str) -> &Value {
        self.keys.get(key).unwrap_or(&Value::Null)
    }

    pub(super) fn parsed<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_value(self.keys.clone().into())
            .or_else(|error| bail!("the config does not fit: {error}"))
    }

    /// Moves the rotary settings to the keys that stock reads, and returns the scaling that it does not.
    fn take_rope(&mut self) -> Result<RopeScaling> {
        let [old, new] = ["rope_scaling", "rope_parameters"].map(|key| self.keys.remove(key));
        let mut rope = old.or(new).unwrap_or(json!({}));
        if let Some(local) = rope["sliding_attention"].get("rope_theta") {
            self.keys.insert("rope_local_base_freq".to_owned(), local.clone());
        }
        rope = rope.get("full_attention").unwrap_or(&rope).clone();
        let Value::Object(mut rope) = rope else {
            bail!("the rotary settings are {rope}, expected an object")
        };
        rope.retain(|_, value| !value.is_null());
        let context = "original_max_position_embeddings";
        for key in ["rope_theta", "partial_rotary_factor", context] {
            self.keys.extend(rope.get(key).map(|value| (key.to_owned(), value.clone())));
        }
        let kind = rope.get("rope_type").or(rope.get("type")).cloned().unwrap_or(json!("default"));
        if self.model_type == "phi3" && kind != "default" {
            if !rope.contains_key("long_factor") || rope.contains_key("attention_factor") {
                bail!("the rotary scaling is {kind}, expected plain LongRoPE for phi3")
            }
            rope.insert("type".to_owned(), "longrope".into());
            self.keys.insert("rope_scaling".to_owned(), rope.into());
            return Ok(RopeScaling::Default);
        }
        rope.insert("rope_type".to_owned(), kind);
        rope.entry(context).or_insert(self.get("max_position_embeddings").clone());
        serde_json::from_value(rope.into())
            .or_else(|error| bail!("the rotary scaling does not fit: {error}"))
    }

    fn require_known_layers(&self) -> Result<()> {
        let is_gemma = self.model_type.starts_with("gemma");
        if is_gemma && self.get("tie_word_embeddings") == false {
            bail!("tie_word_embeddings is false, expected true for {}", self.model_type)
        }
        if self.get("use_bidirectional_attention") == true {
            bail!("use_bidirectional_attention is true, expected a causal model")
        }
        let number = |key| self.get(key).as_u64().unwrap_or(0);
        for (layer, kind) in (0..).zip(self.get("layer_types").as_array().into_iter().flatten()) {
            let slides = match self.model_type {
                "gemma3_text" => (layer + 1) % number("sliding_window_pattern").max(1) != 0,
                _ => self.get("use_sliding_window") == true && layer >= number("max_window_layers"),
            };
            if slides != (kind == "sliding_attention") {
                bail!(
                    "layer_types has {kind} at {layer}, expected the model's usual order of windows"
                )
            }
        }
        Ok(())
    }
}

fn defaults(model_type: &str, given: &Value) -> Map<String, Value> {
    let all = json!({
        "num_key_value_heads": given["num_attention_heads"], "hidden_act": "silu", "rms_norm_eps": 1e-6,
        "rope_theta": 1e4, "tie_word_embeddings": false, "attention_bias": false, "max_position_embeddings": 2048,
    });
    let first_global = given["layer_types"]
        .as_array()
        .map(|kinds| 1 + kinds.iter().take_while(|kind| **kind == "sliding_attention").count());
    let own = match model_type {
        "qwen2" => {
            json!({ "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28 })
        }
        "qwen3" => json!({ "use_sliding_window": false, "max_window_layers": 28, "head_dim": 128 }),
        "mistral" => json!({ "sliding_window": 4096 }),
        "mixtral" => json!({ "rms_norm_eps": 1e-5, "rope_theta": 1e6 }),
        "phi3" => json!({ "rms_norm_eps": 1e-5 }),
        "gemma" => {
            json!({ "hidden_act": "gelu_pytorch_tanh", "head_dim": 256, "tie_word_embeddings": true })
        }
        "gemma3_text" => json!({
            "hidden_activation": "gelu_pytorch_tanh", "head_dim": 256, "tie_word_embeddings": true,
            "rope_theta": 1e6, "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256,
            "sliding_window": 4096, "sliding_window_pattern": first_global.unwrap_or(6),
        }),
        _ => json!({}),
    };
    [all, own].iter().filter_map(Value::as_object).flat_map(Map::clone).collect()
}
