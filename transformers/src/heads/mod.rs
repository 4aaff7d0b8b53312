//! Classifiers as transformers defines them. Each is exported by the module of its model.

pub(crate) mod bert;
pub(crate) mod distilbert;
pub(crate) mod modernbert;
pub(crate) mod xlm_roberta;

use candle::{Result, Tensor};
use candle_nn::pretrained::Architecture;
use candle_nn::{Init, Linear, VarBuilder, init};

use crate::mend::wide;

/// What transformers calls the layers of attention in ViT and DINOv2.
pub(crate) const ATTENTION_NAMES: [[&str; 2]; 4] = [
    ["attention.attention.query", "attention.q_proj"],
    ["attention.attention.key", "attention.k_proj"],
    ["attention.attention.value", "attention.v_proj"],
    ["attention.output.dense", "attention.o_proj"],
];

/// A layer that starts with normal weights and no bias.
pub(crate) fn linear(
    inputs: usize,
    outputs: usize,
    deviation: f64,
    vb: VarBuilder,
) -> Result<Linear> {
    let weight = candle_nn::seeded(vb.clone()).get_with_hints(
        (outputs, inputs),
        "weight",
        normal(deviation),
    )?;
    Ok(Linear::new(weight, Some(vb.get_with_hints(outputs, "bias", init::ZERO)?)))
}

pub(crate) fn normal(deviation: f64) -> Init {
    Init::Randn { mean: 0.0, stdev: deviation }
}

/// The state of each text's first token, or of each image's class token.
pub(crate) fn first_token(states: &Tensor) -> Result<Tensor> {
    states.get_on_dim(1, 0)?.contiguous()
}

/// The mean over the positions where `mask` is not 0.
pub(crate) fn masked_mean(states: &Tensor, mask: &Tensor) -> Result<Tensor> {
    let dtype = wide(states.dtype());
    let mask = mask.to_dtype(dtype)?.unsqueeze(2)?;
    let sum = states.to_dtype(dtype)?.broadcast_mul(&mask)?.sum(1)?;
    sum.broadcast_div(&mask.sum(1)?)?.to_dtype(states.dtype())
}

/// `kind` is `Sequence` or `Token`. Stock's callers pass a builder that is at `deberta` already.
pub(crate) fn declare_deberta(kind: &str, classes: usize, vb: &VarBuilder) {
    let class = Architecture::new(&format!("DebertaV2For{kind}Classification"));
    class.base_prefix("deberta").head(&["pooler", "classifier"], classes).declare(&vb.root());
}

pub(crate) fn declare_vit(classes: usize, vb: &VarBuilder) {
    let others = [
        ["encoder.layer.", "layers."],
        ["intermediate.dense", "mlp.fc1"],
        ["output.dense", "mlp.fc2"],
    ];
    let class = Architecture::new("ViTForImageClassification").base_prefix("vit");
    class
        .head(&["classifier"], classes)
        .renamed(&[&ATTENTION_NAMES[..], &others].concat())
        .declare(vb);
}
