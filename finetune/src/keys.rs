//! The keys of a config, as values of the right type and range. Each error names its key.

use std::ops::RangeInclusive;

use candle_core::{Error, Result, bail};
use candle_fused::Activation;
use serde::Deserialize;
use serde_json::{Map, Value};

/// Of layers, heads, experts, and a head's features. These limits are far above any published model.
pub(crate) const COUNT: RangeInclusive<usize> = 1..=1 << 12;
/// Of a layer's features.
pub(crate) const WIDTH: RangeInclusive<usize> = 1..=1 << 20;
/// Of the vocabulary and the positions.
pub(crate) const LENGTH: RangeInclusive<usize> = 1..=1 << 24;
const ACTIVATIONS: [&str; 11] = [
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

pub(crate) struct Keys(Map<String, Value>);

impl Keys {
    pub fn new(config: &Value) -> Self {
        Self(config.as_object().cloned().unwrap_or_default())
    }

    /// Gives the keys that are missing these values.
    pub fn set_defaults(&mut self, defaults: Value) {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.0.entry(key).or_insert(value.clone());
        }
    }

    pub fn get(&self, key: &str) -> &Value {
        self.0.get(key).unwrap_or(&Value::Null)
    }

    pub fn complaint(&self, key: &str, expected: &str) -> Error {
        match self.get(key) {
            Value::Null => Error::msg(format!("{key} is missing, expected {expected}")),
            given => {
                Error::msg(format!("{key} is {:.200}, expected {expected}", given.to_string()))
            }
        }
    }

    pub fn size(&self, key: &str, range: RangeInclusive<usize>) -> Result<usize> {
        let size = self.get(key).as_u64().and_then(|size| usize::try_from(size).ok());
        size.filter(|size| range.contains(size))
            .ok_or_else(|| self.complaint(key, &format!("{} to {}", range.start(), range.end())))
    }

    pub fn positive(&self, key: &str) -> Result<f64> {
        let number = self.get(key).as_f64().filter(|&number| number > 0.0);
        number.ok_or_else(|| self.complaint(key, "a number above 0"))
    }

    /// A rate of dropout, which is 0 if it is missing.
    pub fn rate(&self, key: &str) -> Result<f32> {
        let rate = if self.get(key).is_null() { Some(0.0) } else { self.get(key).as_f64() };
        let rate = rate.filter(|rate| (0.0..1.0).contains(rate));
        Ok(rate.ok_or_else(|| self.complaint(key, "0 or more, and less than 1"))? as f32)
    }

    pub fn activation(&self, key: &str) -> Result<Activation> {
        match self.get(key).as_str() {
            Some(name) if ACTIVATIONS.contains(&name) => {
                Activation::deserialize(self.get(key)).map_err(Error::msg)
            }
            _ => Err(self.complaint(key, &format!("one of {}", ACTIVATIONS.join(", ")))),
        }
    }

    /// False if it is missing.
    pub fn flag(&self, key: &str) -> Result<bool> {
        let flag = if self.get(key).is_null() { Some(false) } else { self.get(key).as_bool() };
        flag.ok_or_else(|| self.complaint(key, "true or false"))
    }

    /// What `read` makes of the key, unless that is missing or null.
    pub fn optional<T>(
        &self,
        key: &str,
        read: impl FnOnce(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        (!self.get(key).is_null()).then(|| read(key)).transpose()
    }

    /// The entry of a list that has one for each layer, if there is such a list.
    pub fn of_layer(&self, key: &str, layer: usize) -> Result<Option<&Value>> {
        self.optional(key, |key| {
            self.get(key).get(layer).ok_or_else(|| self.complaint(key, "an entry for each layer"))
        })
    }

    /// Refuses a key that asks for something which the model lacks.
    pub fn require_off(&self, key: &str) -> Result<()> {
        let value = self.get(key);
        match value.is_null() || value == false || value.as_f64() == Some(0.0) {
            true => Ok(()),
            false => Err(self.complaint(key, "false or 0")),
        }
    }
}

pub(crate) fn require_float_weights(json: &Value) -> Result<()> {
    match ["quantization_config", "quantization"].into_iter().find(|key| !json[key].is_null()) {
        Some(key) => bail!(
            "it has a {key}, so the weights are quantized, as by {:.50}; expected the original model with float weights",
            json[key]["quant_method"].as_str().unwrap_or("bitsandbytes").escape_debug().to_string()
        ),
        None => Ok(()),
    }
}
