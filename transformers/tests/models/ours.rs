//! Builds a fixture's model, also one that the stock crate lacks.

use candle::Result;
use candle_fused_transformers::models::*;
use candle_nn::VarBuilder;

use crate::fixture::{Fixture, Inputs, Model};

mod as_in_stock {
    use candle_fused_transformers::models;
    include!("builders.rs");
}
use as_in_stock::{of_images, parsed};

pub const LABELS: [&str; 3] = ["a", "b", "c"];
/// The families that only this file builds.
#[cfg(not(feature = "cuda"))]
pub const NOT_IN_STOCK: [&str; 10] = [
    "bert_states",
    "bert_classes",
    "bert_tokens",
    "distilbert_classes",
    "distilbert_tokens",
    "modernbert_tokens",
    "xlm_roberta_tokens",
    "debertav2_tokens",
    "dinov2",
    "clip_from_config",
];

pub fn build(fixture: &Fixture, vb: VarBuilder<'static>) -> Result<Model> {
    Ok(match fixture.family.as_str() {
        "bert_classes" => {
            let model = bert::BertForSequenceClassification::load(vb, &parsed(fixture)?, 3)?;
            Box::new(move |Inputs { ids, mask, .. }| {
                model.forward(ids, &ids.zeros_like()?, Some(mask))
            })
        }
        "bert_states" => {
            let model = bert::BertModel::load(vb, &parsed(fixture)?)?;
            Box::new(move |Inputs { ids, mask, .. }| {
                model.forward(ids, &ids.zeros_like()?, Some(mask))
            })
        }
        "bert_tokens" => {
            let model = bert::BertForTokenClassification::load(vb, &parsed(fixture)?, 3)?;
            Box::new(move |Inputs { ids, mask, .. }| {
                model.forward(ids, &ids.zeros_like()?, Some(mask))
            })
        }
        "distilbert_classes" => {
            let model =
                distilbert::DistilBertForSequenceClassification::load(vb, &parsed(fixture)?, 3)?;
            Box::new(move |inputs| model.forward(&inputs.ids, &inputs.mask))
        }
        "distilbert_tokens" => {
            let model =
                distilbert::DistilBertForTokenClassification::load(vb, &parsed(fixture)?, 3)?;
            Box::new(move |inputs| model.forward(&inputs.ids, &inputs.mask))
        }
        "modernbert_tokens" => {
            let config = parsed::<modernbert::Config>(fixture)?.with_labels(&LABELS);
            let model = modernbert::ModernBertForTokenClassification::load(vb, &config)?;
            Box::new(move |inputs| model.forward(&inputs.ids, &inputs.mask))
        }
        "xlm_roberta_tokens" => {
            let model =
                xlm_roberta::XLMRobertaForTokenClassification::new(3, &parsed(fixture)?, vb)?;
            Box::new(move |Inputs { ids, mask, .. }| model.forward(ids, mask, &ids.zeros_like()?))
        }
        // Stock's panics at the convolution.
        "debertav2_tokens" => {
            let model =
                debertav2::DebertaV2NERModel::load(vb.pp("deberta"), &parsed(fixture)?, None)?;
            Box::new(move |inputs| model.forward(&inputs.ids, None, Some(inputs.mask.clone())))
        }
        "dinov2" => of_images(dinov2::Dinov2ForImageClassification::new(&parsed(fixture)?, 3, vb)?),
        "clip_from_config" => {
            let model = clip::ClipModel::new(vb, &parsed(fixture)?)?;
            Box::new(move |inputs| Ok(model.forward(&inputs.image, &inputs.ids)?.0))
        }
        _ => as_in_stock::build(fixture, vb)?,
    })
}
