//! The tensors of a classifier or an embedder like BERT, which are known by their names alone.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use candle_fused::pretrained::{Architecture, TensorStream, Weights};
use serde_json::Value;

use super::Entry;
use crate::source::{CHANGED_BASE, Source};
use crate::text_encoder::Family;

/// In old files, and in transformers.
const OLD_NAMES: [[&str; 2]; 2] =
    [["LayerNorm.gamma", "LayerNorm.weight"], ["LayerNorm.beta", "LayerNorm.bias"]];

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Body,
    Pooler,
    Classifier,
    /// The head that guessed masked words in pretraining.
    WordHead,
    Other,
}

fn part_of(key: &str, prefix: &str) -> Part {
    match key.split('.').find(|name| *name != prefix).unwrap_or_default() {
        "embeddings" | "encoder" | "transformer" => Part::Body,
        "pooler" => Part::Pooler,
        "classifier" | "pre_classifier" => Part::Classifier,
        "cls" | "lm_head" | "vocab_transform" | "vocab_layer_norm" | "vocab_projector" => {
            Part::WordHead
        }
        _ => Part::Other,
    }
}

/// The tensors of the class that `config` names, under that class's keys.
pub(super) fn open(source: &Source, config: &Value) -> Result<(TensorStream, Vec<Entry>)> {
    let prefix = Family::of(&config["model_type"])?.prefix();
    let class = config["architectures"][0].as_str().unwrap_or_default();
    let is_classifier = class.ends_with("ForSequenceClassification");
    let weights = source.base.weights(DType::F32, &Device::Cpu)?;
    if let Some(expected) = source.fingerprint_of_base() {
        ensure!(has_fingerprint(&weights, prefix, expected)?, CHANGED_BASE);
    }

    let mut tensors = BTreeMap::new();
    for (key, (dtype, shape)) in weights.stored_tensors()? {
        let lacks_prefix = is_classifier
            && matches!(part_of(&key, prefix), Part::Body | Part::Pooler)
            && !key.starts_with(prefix);
        let key = if lacks_prefix { format!("{prefix}.{key}") } else { key };
        tensors.insert(key, (Some(dtype), shape));
    }
    if is_classifier {
        Architecture::new(class).base_prefix(prefix).declare(&weights.var_builder());
    }
    let stream = TensorStream::new(weights, source.adapter.as_deref())?;
    // Any other tensor that the base lacks is left over, and so is an error at the end of the stream.
    for (key, shape) in stream.whole_in_adapter() {
        if matches!(part_of(&key, prefix), Part::Classifier | Part::Pooler) {
            tensors.entry(key).or_default().1 = shape;
        }
    }

    // Only BERT's classifier reads the pooler.
    let has_pooler = tensors.keys().any(|key| part_of(key, prefix) == Part::Pooler);
    ensure!(
        has_pooler || !is_classifier || prefix != "bert",
        "neither the base nor an adapter has a pooler, which {class} needs"
    );
    let is_read = |key: &str| match part_of(key, prefix) {
        Part::WordHead => !is_classifier && !class.ends_with("Model") || class.contains("LMHead"),
        Part::Pooler => !is_classifier || prefix == "bert",
        // Old files have these constants, which every reader computes.
        _ => !key.ends_with(".position_ids"),
    };
    let entry = |(key, (stored_as, shape)): (String, _)| {
        let name = OLD_NAMES.iter().fold(key.clone(), |name, [old, new]| name.replace(old, new));
        Entry { key, name, shape, stored_as }
    };
    Ok((stream, tensors.into_iter().filter(|(key, _)| is_read(key)).map(entry).collect()))
}

/// A run's fingerprint is of the tensors that it has read: the body, and by its task the pooler and the head.
fn has_fingerprint(weights: &Weights, prefix: &str, expected: u64) -> Result<bool> {
    use Part::*;
    let stored = weights.stored_tensors()?;
    for parts in [&[Body][..], &[Body, Pooler], &[Body, Classifier], &[Body, Pooler, Classifier]] {
        let read = stored
            .iter()
            .filter(|(key, (dtype, _))| dtype.is_float() && parts.contains(&part_of(key, prefix)));
        let keys: BTreeSet<String> = read.map(|(key, _)| key.clone()).collect();
        if weights.fingerprint_of(&keys)? == expected {
            return Ok(true);
        }
    }
    Ok(false)
}
