// Builds a fixture's model. It is included twice, so the same calls compile against both crates.

use candle::{Error, Result, Tensor};
use candle_nn::{Module, VarBuilder};
use models::*;
use serde::de::DeserializeOwned;

use crate::fixture::{Fixture, Inputs, Model};

pub fn parsed<T: DeserializeOwned>(fixture: &Fixture) -> Result<T> {
    serde_json::from_value(fixture.config.clone()).map_err(Error::msg)
}

macro_rules! decoder {
    ($model:expr) => {{
        let mut model = $model?;
        Box::new(move |inputs: &Inputs| model.forward(&inputs.ids, inputs.offset))
    }};
}

pub fn of_images(model: impl Module + 'static) -> Model {
    Box::new(move |inputs| model.forward(&inputs.image))
}

pub fn build(fixture: &Fixture, vb: VarBuilder<'static>) -> Result<Model> {
    Ok(match fixture.family.as_str() {
        "llama" => {
            let config = parsed::<llama::LlamaConfig>(fixture)?.into_config(false);
            let mut cache = llama::Cache::new(true, vb.dtype(), &config, vb.device())?;
            let model = llama::Llama::load(vb, &config)?;
            Box::new(move |inputs| model.forward(&inputs.ids, inputs.offset, &mut cache))
        }
        "qwen2" => decoder!(qwen2::ModelForCausalLM::new(&parsed(fixture)?, vb)),
        "qwen3" => decoder!(qwen3::ModelForCausalLM::new(&parsed(fixture)?, vb)),
        "mistral" => decoder!(mistral::Model::new(&parsed(fixture)?, vb)),
        "mixtral" => decoder!(mixtral::Model::new(&parsed(fixture)?, vb)),
        "gemma" => decoder!(gemma::Model::new(false, &parsed(fixture)?, vb)),
        "gemma3" => decoder!(gemma3::Model::new(false, &parsed(fixture)?, vb)),
        "phi3" => decoder!(phi3::Model::new(&parsed(fixture)?, vb)),
        "qwen2_moe" => decoder!(qwen2_moe::Model::new(&parsed(fixture)?, vb)),
        "qwen3_moe" => decoder!(qwen3_moe::ModelForCausalLM::new(&parsed(fixture)?, vb)),
        "gemma2" => decoder!(gemma2::Model::new(false, &parsed(fixture)?, vb)),
        "olmo" => decoder!(olmo::Model::new(&parsed(fixture)?, vb)),
        "olmo2" => decoder!(olmo2::Model::new(&parsed(fixture)?, vb)),
        "stable_lm" => decoder!(stable_lm::Model::new(&parsed(fixture)?, vb)),
        "starcoder2" => decoder!(starcoder2::Model::new(&parsed(fixture)?, vb)),
        "helium" => decoder!(helium::Model::new(&parsed(fixture)?, vb)),
        "smollm3" => decoder!(smol::smollm3::ModelForCausalLM::new(&parsed(fixture)?, vb)),
        "phi" => {
            let mut model = phi::Model::new(&parsed(fixture)?, vb)?;
            Box::new(move |inputs| model.forward(&inputs.ids))
        }
        "bert" => {
            let model = bert::BertForMaskedLM::load(vb, &parsed(fixture)?)?;
            Box::new(move |Inputs { ids, mask, .. }| {
                model.forward(ids, &ids.zeros_like()?, Some(mask))
            })
        }
        "distilbert" => {
            let model = distilbert::DistilBertForMaskedLM::load(vb, &parsed(fixture)?)?;
            Box::new(move |inputs| {
                model.forward(&inputs.ids, &inputs.mask.eq(0u8)?.reshape((2, 1, 1, ()))?)
            })
        }
        "modernbert" => {
            let model = modernbert::ModernBertForMaskedLM::load(vb, &parsed(fixture)?)?;
            Box::new(move |inputs| model.forward(&inputs.ids, &inputs.mask))
        }
        "modernbert_classes" => {
            let model =
                modernbert::ModernBertForSequenceClassification::load(vb, &parsed(fixture)?)?;
            Box::new(move |inputs| model.forward(&inputs.ids, &inputs.mask))
        }
        "xlm_roberta" => {
            let model = xlm_roberta::XLMRobertaForMaskedLM::new(&parsed(fixture)?, vb)?;
            Box::new(move |Inputs { ids, mask, .. }| {
                model.forward(ids, mask, &ids.zeros_like()?, None, None, None)
            })
        }
        "xlm_roberta_classes" => {
            let model =
                xlm_roberta::XLMRobertaForSequenceClassification::new(3, &parsed(fixture)?, vb)?;
            Box::new(move |Inputs { ids, mask, .. }| model.forward(ids, mask, &ids.zeros_like()?))
        }
        "debertav2_classes" => {
            let (vb, config) = (vb.pp("deberta"), parsed(fixture)?);
            let model = debertav2::DebertaV2SeqClassificationModel::load(vb, &config, None)?;
            Box::new(move |inputs| model.forward(&inputs.ids, None, Some(inputs.mask.clone())))
        }
        "siglip" => {
            let model = siglip::Model::new(&parsed(fixture)?, vb)?;
            Box::new(move |inputs| Ok(model.forward(&inputs.image, &inputs.ids)?.0))
        }
        "t5" => {
            let mut model = t5::T5ForConditionalGeneration::load(vb, &parsed(fixture)?)?;
            Box::new(move |Inputs { source, ids, .. }| {
                model.forward(source, &Tensor::stack(&[ids.get(1)?, ids.get(0)?], 0)?)
            })
        }
        "whisper" => {
            let mut model = whisper::model::Whisper::load(&vb, parsed(fixture)?)?;
            Box::new(move |inputs| {
                // A cache that was read would show, since this never flushes it.
                let audio = model.encoder.forward(&inputs.image, false)?;
                let text = model.decoder.forward(&inputs.ids, &audio, false)?;
                model.decoder.final_linear(&text)
            })
        }
        "vit" => {
            let model = vit::Model::new(&parsed(fixture)?, 3, vb)?;
            Box::new(move |inputs| model.forward(&inputs.image))
        }
        "clip" => {
            let model = clip::ClipModel::new(vb, &tiny_clip())?;
            Box::new(move |inputs| Ok(model.forward(&inputs.image, &inputs.ids)?.0))
        }
        "resnet18" => of_images(resnet::resnet18(3, vb)?),
        "resnet50" => of_images(resnet::resnet50(3, vb)?),
        "convnext_atto" => of_images(convnext::convnext(&convnext::Config::atto(), 3, vb)?),
        "convnext_tiny" => of_images(convnext::convnext(&convnext::Config::tiny(), 3, vb)?),
        "mobilenetv4_small" => {
            of_images(mobilenetv4::mobilenetv4(&mobilenetv4::Config::small(), 3, vb)?)
        }
        "mobilenetv4_hybrid" => {
            of_images(mobilenetv4::mobilenetv4(&mobilenetv4::Config::hybrid_medium(), 3, vb)?)
        }
        other => candle::bail!("no builder for {other}"),
    })
}

fn tiny_clip() -> clip::ClipConfig {
    let mut config = clip::ClipConfig::vit_base_patch32();
    let (text, vision) = (&mut config.text_config, &mut config.vision_config);
    (text.embed_dim, text.intermediate_size, text.projection_dim) = (16, 24, 8);
    (vision.embed_dim, vision.intermediate_size, vision.projection_dim) = (16, 24, 8);
    (text.num_hidden_layers, text.num_attention_heads) = (2, 4);
    (vision.num_hidden_layers, vision.num_attention_heads) = (2, 4);
    (text.vocab_size, text.max_position_embeddings) = (29, 32);
    (vision.image_size, vision.patch_size) = (12, 4);
    config
}
