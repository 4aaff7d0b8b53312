//! Models that have no fixture: they pass the checker, or refuse to train.
#![cfg(not(feature = "cuda"))]

use anyhow::Result;
use candle::{DType, Device, Module, Tensor};
use candle_fused_transformers::models::stable_diffusion::unet_2d::{
    BlockConfig, UNet2DConditionModel, UNet2DConditionModelConfig,
};
use candle_fused_transformers::models::{
    blip_text, encodec, mimi, mobileone, repvgg, snac, wuerstchen,
};
use candle_fused_transformers::training;
use candle_nn::gradcheck::GradCheck;
use candle_nn::{VarBuilder, VarMap, backward};

use crate::fixture::{Formula, noise};
use crate::modes::assert_error;

fn seeded(dtype: DType, is_trained: fn(&str) -> bool) -> (VarMap, VarBuilder<'static>) {
    Formula::var_builder(None, is_trained, dtype)
}

#[test]
fn the_unet_of_stable_diffusion_passes_the_checker() -> Result<()> {
    let block = |out_channels, use_cross_attn| BlockConfig {
        out_channels,
        use_cross_attn,
        attention_head_dim: 2,
    };
    let config = UNet2DConditionModelConfig {
        blocks: vec![block(32, Some(1)), block(32, None)],
        layers_per_block: 1,
        norm_num_groups: 2,
        cross_attention_dim: 6,
        ..Default::default()
    };
    let (vars, vb) = seeded(DType::F64, |_| true);
    let model = UNet2DConditionModel::new(vb, 3, 3, false, config)?;
    // An odd side makes it upsample by a fraction.
    let (image, text) = (noise("image", &[1, 3, 3, 4])?, noise("text", &[1, 3, 6])?);
    let check = GradCheck::new().fast(true);
    let report = check.run_vars(|| training(|| model.forward(&image, 3.0, &text)), &vars)?;
    assert!(report.passed(), "{report}");
    Ok(())
}

#[test]
fn a_weight_that_is_computed_at_load_refuses_to_train_unless_it_is_frozen() -> Result<()> {
    let image = noise("image", &[1, 3, 32, 32])?.to_dtype(DType::F32)?;
    let builders: [fn(VarBuilder) -> candle::Result<candle_nn::Func<'static>>; 2] = [
        |vb| repvgg::repvgg(&repvgg::Config::a0(), 3, vb),
        |vb| mobileone::mobileone(&mobileone::Config::s1(), 3, vb),
    ];
    for build in builders {
        let logits = build(seeded(DType::F32, |_| true).1)?.forward(&image)?;
        assert_error(backward(&logits), "a block's branches is computed once");
        let (head, vb) = seeded(DType::F32, |key| key.starts_with("head"));
        let grads = backward(&build(vb)?.forward(&image)?)?;
        assert!(candle_nn::gradcheck::audit(&head, &grads)?.passed());
    }
    let (sound, vb) =
        (image.get(0)?.unsqueeze(0)?.flatten_from(2)?, || seeded(DType::F32, |_| true).1);
    for layer in [encodec::conv1d_weight_norm, snac::conv1d_weight_norm] {
        let output = layer(3, 2, 3, Default::default(), vb())?.forward(&sound)?;
        assert_error(backward(&output), "a weight-normalised convolution is computed once");
    }
    let codes = Tensor::zeros(2, DType::U32, &Device::Cpu)?;
    let output = mimi::quantization::EuclideanCodebook::new(4, 5, vb())?.decode(&codes)?;
    assert_error(backward(&output), "a codebook is computed once");
    let output = wuerstchen::paella_vq::MixingResidualBlock::new(3, 4, vb())?.forward(&image)?;
    assert_error(backward(&output), "reads its gammas as plain numbers");
    Ok(())
}

#[test]
fn a_model_that_counts_positions_starts_afresh_in_training() -> Result<()> {
    let config = serde_json::json!({
        "vocab_size": 5, "hidden_size": 4, "encoder_hidden_size": 4, "intermediate_size": 4,
        "projection_dim": 4, "num_hidden_layers": 1, "num_attention_heads": 2,
        "max_position_embeddings": 16, "hidden_act": "gelu", "layer_norm_eps": 1e-5, "is_decoder": true,
    });
    let vb = seeded(DType::F32, |_| true).1;
    let mut model = blip_text::TextLMHeadModel::new(&serde_json::from_value(config)?, vb)?;
    let ids = Tensor::new(&[[1u32, 4, 2]], &Device::Cpu)?;
    let image = noise("image", &[1, 2, 4])?.to_dtype(DType::F32)?;
    let mut logits = || model.forward(&ids, &image)?.to_vec3::<f32>();
    let first = logits()?;
    assert!(
        training(&mut logits)? == first && training(&mut logits)? == first && logits()? == first
    );
    Ok(())
}
