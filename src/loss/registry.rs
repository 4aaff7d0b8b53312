//! Losses by name, for configuration files and command lines.

use candle_core::{Result, bail};

use super::{
    BinaryCrossEntropy, BinaryCrossEntropyWithLogits, CategoricalCrossEntropy, CrossEntropy, Focal,
    InBatchContrastive, KlDiv, L1, Loss, Mse, SmoothL1,
};

type Constructor = fn() -> Box<dyn Loss>;

const LOSSES: [(&str, Constructor); 10] = [
    ("mse", || Box::new(Mse::new())),
    ("binary_crossentropy", || Box::new(BinaryCrossEntropy::new())),
    ("categorical_crossentropy", || Box::new(CategoricalCrossEntropy::new())),
    ("binary_crossentropy_with_logits", || Box::new(BinaryCrossEntropyWithLogits::new())),
    ("cross_entropy", || Box::new(CrossEntropy::new())),
    ("l1", || Box::new(L1::new())),
    ("smooth_l1", || Box::new(SmoothL1::new(1.0))),
    ("kl_div", || Box::new(KlDiv::new())),
    ("focal", || Box::new(Focal::new())),
    ("in_batch_contrastive", || Box::new(InBatchContrastive::new())),
];

/// The loss of this name, in any letter case, with its default options.
///
/// `binary_crossentropy` and `categorical_crossentropy` take probabilities, as in Keras.
/// `binary_crossentropy_with_logits` and `cross_entropy` take logits. [`names`] lists them all.
pub fn get(name: &str) -> Result<Box<dyn Loss>> {
    match LOSSES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
        Some((_, construct)) => Ok(construct()),
        None => bail!("loss::get: name is {name:?}, expected one of {}", names().join(", ")),
    }
}

/// Every name that [`get`] knows.
pub fn names() -> Vec<&'static str> {
    LOSSES.map(|(name, _)| name).to_vec()
}
