//! The layers that predict tokens, which may share the table of embeddings.

use candle::{Result, Tensor};
use candle_nn::pretrained::tied_weight;
use candle_nn::{Linear, VarBuilder, init};

use super::optional;
use crate::models::{bert, with_tracing};

const LM_HEAD: &str = "lm_head.weight";

pub fn head_weight(table: &Tensor, is_tied: bool, vb: &VarBuilder, key: &str) -> Result<Tensor> {
    match is_tied {
        true => tied_weight(table, vb, key),
        false => candle_nn::seeded(vb.clone()).get_with_hints(
            table.shape(),
            key,
            init::DEFAULT_KAIMING_NORMAL,
        ),
    }
}

pub fn lm_head(table: &Tensor, is_tied: bool, vb: &VarBuilder) -> Result<Tensor> {
    head_weight(table, is_tied, vb, LM_HEAD)
}

/// A new model that does not scale its logits gets a head of its own, as Flan-T5 has.
pub fn t5_head(table: &Tensor, is_scaled: bool, vb: &VarBuilder) -> Result<Tensor> {
    let may_be_new = !is_scaled && !vb.contains_tensor(LM_HEAD);
    match optional(may_be_new, vb, LM_HEAD, || lm_head(table, false, vb))? {
        Some(new) => Ok(new),
        None => lm_head(table, true, vb),
    }
}

/// The layer `decoder` of BERT and RoBERTa. If it is tied, then so is its bias, to the `bias` beside it.
pub fn decoder_with_bias(table: &Tensor, is_tied: bool, vb: &VarBuilder) -> Result<Linear> {
    let weight = head_weight(table, is_tied, vb, "decoder.weight")?;
    let bias = |key| vb.get_with_hints(table.dim(0)?, key, init::ZERO);
    let has_only_copy = vb.contains_tensor("decoder.bias") && !vb.contains_tensor("bias");
    let bias = match is_tied && !has_only_copy {
        true => tied_weight(&bias("bias")?, vb, "decoder.bias")?,
        false => bias("decoder.bias")?,
    };
    Ok(Linear::new(weight, Some(bias)))
}

/// `vb` is at `cls.predictions`, beside `bert`.
pub fn bert_head(config: &bert::Config, vb: &VarBuilder) -> Result<with_tracing::Linear> {
    if config.tie_word_embeddings == Some(false) {
        return with_tracing::linear(config.hidden_size, config.vocab_size, vb.pp("decoder"));
    }
    let prefix = vb.prefix();
    let model = prefix.strip_suffix("cls.predictions").unwrap_or_default();
    let table = vb.set_prefix(format!("{model}bert.embeddings.word_embeddings"));
    let table = candle_nn::embedding(config.vocab_size, config.hidden_size, table)?;
    let decoder = decoder_with_bias(table.embeddings(), true, vb)?;
    Ok(with_tracing::Linear::from_weights(decoder.weight().clone(), decoder.bias().cloned()))
}
