//! Models of images: batches, sizes, resizing, and the angles of diffusion models.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use candle::{DType, Device, IndexOp, Module, ModuleT, Shape, Tensor};
use candle_fused_transformers::models::segment_anything::{image_encoder, prompt_encoder};
use candle_fused_transformers::models::stable_diffusion::unet_2d;
use candle_fused_transformers::models::*;
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Activation, Init, VarBuilder, VarMap, ops};
use serde_json::json;

use super::{Weights, check_rows, config, for_all, random, weights};
use crate::fixture::{gap, noise, number, weight};
use crate::modes::assert_error;

/// The model, and the side of its images.
fn build(name: &str) -> candle::Result<(Box<dyn Module>, usize)> {
    let vb = weights();
    Ok(match name {
        "beit" => (Box::new(beit::BeitVisionTransformer::new(vb, 1, 8, 2)?), 384),
        "dinov2reg4" => (Box::new(dinov2reg4::DinoVisionTransformer::new(vb, 1, 8, 2)?), 518),
        "eva2" => (Box::new(eva2::EVA2VisionTransformer::new(vb, 1, 128, 2)?), 448),
        "hiera" => {
            let config = config(json!({"channels": 4, "heads": 2, "stages": [1, 1, 1, 1]}))?;
            (Box::new(hiera::hiera(&config, 3, vb)?), 224)
        }
        "moondream" => {
            let config = config(json!({
                "image_embedding_dim": 1152, "model_dim": 8, "hidden_dim": 8, "hidden_features": 8,
                "embed_len": 4, "embed_dim": 1152, "num_blocks": 0, "num_heads": 2, "act": "gelu",
            }))?;
            (Box::new(moondream::VisionEncoder::new(&config, vb)?), 28)
        }
        "segment_anything" => {
            let model = image_encoder::ImageEncoderViT::new(
                16,
                4,
                3,
                8,
                2,
                2,
                4,
                true,
                true,
                true,
                3,
                &[1],
                vb,
            )?;
            (Box::new(model), 16)
        }
        other => candle::bail!("no builder for {other}"),
    })
}

#[test]
fn a_batch_of_images_gives_what_each_gives_alone() {
    let names = ["beit", "dinov2reg4", "eva2", "hiera", "moondream", "segment_anything"];
    for_all(&names, |name| {
        let (model, side) = build(name)?;
        // Noise alone would average out to the same features.
        let images = random(&[2, 3, side, side])?.broadcast_add(&random(&[2, 3, 1, 1])?)?;
        check_rows(&images, |images| model.forward(images))
    });
}

#[test]
fn hiera_gives_one_image_the_logits_of_stock() -> Result<()> {
    let (sizes, vars) = (json!({"channels": 4, "heads": 2, "stages": [1, 1, 1, 1]}), VarMap::new());
    let ours = hiera::hiera(
        &config(sizes.clone())?,
        3,
        VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu),
    )?;
    // Stock gives a block a projection if the key exists, so it must see no other keys.
    let tensors = vars
        .data()
        .lock()
        .unwrap()
        .clone()
        .into_iter()
        .map(|(key, var)| (key, var.as_detached_tensor()));
    let vb = VarBuilder::from_tensors(tensors.collect(), DType::F32, &Device::Cpu);
    let (theirs, image) =
        (::stock::models::hiera::hiera(&config(sizes)?, 3, vb)?, random(&[1, 3, 224, 224])?);
    assert!(gap(&ours.forward(&image)?, &theirs.forward(&image)?)? < 1e-4);
    Ok(())
}

#[test]
fn vgg_takes_a_batch_or_one_image_and_its_logits_may_be_negative() -> Result<()> {
    let (model, images) =
        (vgg::Vgg::new(weights(), vgg::Models::Vgg13)?, random(&[2, 3, 224, 224])?);
    let logits = model.forward_t(&images, false)?;
    assert!(gap(&logits.i(1..)?, &model.forward_t(&images.get(1)?, false)?)? < 1e-5);
    assert!(number(&logits.min_all()?)? < 0.0);
    Ok(())
}

#[test]
fn each_box_of_a_prompt_gives_two_tokens() -> Result<()> {
    let encoder = prompt_encoder::PromptEncoder::new(8, (4, 4), (16, 16), 4, weights())?;
    let (boxes, embed) =
        (random(&[2, 4])?, |boxes: &Tensor| Ok(encoder.forward(None, Some(boxes), None)?.0));
    check_rows(&boxes, embed)?;
    assert_eq!(embed(&boxes)?.dims(), [2, 2, 8]);
    Ok(())
}

#[test]
fn a_model_for_one_size_refuses_another_shape_with_as_many_patches() -> Result<()> {
    for name in ["beit", "eva2", "hiera"] {
        let (model, side) = build(name)?;
        let output = model.forward(&random(&[1, 3, side / 2, side * 2])?);
        assert_error(output, &format!("expected {side} by {side}"));
    }
    Ok(())
}

/// Compares the product with a probe, in units of the norm, with that of the reference.
fn check_probe(output: &Tensor, expected: f64, tolerance: f64) -> Result<()> {
    let output = output.to_dtype(DType::F64)?;
    let product =
        number(&(&output * noise("probe", output.dims())?)?)? / number(&output.sqr()?)?.sqrt();
    ensure!(
        (product - expected).abs() < tolerance,
        "the product is {product}, expected {expected}"
    );
    Ok(())
}

#[test]
fn dinov2_with_registers_resizes_its_positions_as_timm_does() -> Result<()> {
    // The table's 37 rows shrink, and its 37 columns grow.
    let logits = build("dinov2reg4")?.0.forward(&random(&[1, 3, 3 * 14, 40 * 14])?)?;
    check_probe(&logits, 0.0917992, 1e-5)
}

#[test]
fn segformer_resizes_its_features_as_transformers_does() -> Result<()> {
    let config = config(json!({
        "num_channels": 3, "num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1],
        "hidden_sizes": [4, 8], "patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2],
        "mlp_ratios": [2, 2], "hidden_act": "gelu", "decoder_hidden_size": 8,
    }))?;
    let model = segformer::SemanticSegmentationModel::new(&config, 3, weights())?;
    check_probe(&model.forward(&random(&[2, 3, 16, 24])?)?, 0.8182093, 1e-4)
}

#[test]
fn depth_anything_resizes_bilinearly_with_aligned_corners() -> Result<()> {
    let config =
        depth_anything_v2::DepthAnythingV2Config::new([4; 4], 8, 4, false, false, vec![], 64, 2);
    let features = random(&[1, 4, 3, 3])?;
    let block = |side| {
        depth_anything_v2::FeatureFusionBlock::new(&config, side, Activation::Relu, weights())?
            .forward(&features)
    };
    // Only a convolution of one pixel follows the resizing, so the two commute.
    assert!(gap(&block(8)?, &ops::upsample_bilinear2d(&block(3)?, 8, 8, true)?)? < 1e-5);
    // The head ends by growing 16 rows to 64, which would repeat each of them if it took the nearest.
    let depth =
        depth_anything_v2::DPTHead::new(&config, weights())?.forward(&random(&[4, 1, 4, 8])?)?;
    assert!(gap(&depth.i((.., .., 33))?, &depth.i((.., .., 34))?)? > 1e-4);
    Ok(())
}

#[test]
fn flux_rotates_far_patches_in_bf16_as_in_f32() -> Result<()> {
    let ids = Tensor::arange(192f32, 256.0, &Device::Cpu)?.reshape((1, (), 1))?;
    let embed =
        |dtype| flux::model::EmbedNd::new(16, 10000, vec![16]).forward(&ids.to_dtype(dtype)?);
    assert_eq!(embed(DType::BF16)?.dtype(), DType::BF16);
    assert!(gap(&embed(DType::BF16)?, &embed(DType::F32)?)? < 4e-3);
    Ok(())
}

#[test]
fn the_unet_takes_a_late_timestep_in_bf16_as_in_f32() -> Result<()> {
    let run = |dtype| {
        let block =
            unet_2d::BlockConfig { out_channels: 32, use_cross_attn: None, attention_head_dim: 2 };
        let config = unet_2d::UNet2DConditionModelConfig {
            blocks: vec![block],
            layers_per_block: 1,
            norm_num_groups: 2,
            cross_attention_dim: 6,
            ..Default::default()
        };
        let vb = VarBuilder::from_backend(Box::new(Weights(1.0)), dtype, Device::Cpu);
        let [image, text] =
            [&[1, 3, 4, 4][..], &[1, 3, 6]].map(|dims| random(dims)?.to_dtype(dtype));
        unet_2d::UNet2DConditionModel::new(vb, 3, 3, false, config)?.forward(&image?, 998.0, &text?)
    };
    let gap = gap(&run(DType::BF16)?, &run(DType::F32)?)?;
    ensure!(gap < 0.03, "off by {gap:e}");
    Ok(())
}

#[test]
fn efficientvit_has_the_attention_biases_and_the_windows_of_timm() -> Result<()> {
    // Its depth magnifies the roundings of f32.
    let vb = VarBuilder::from_backend(Box::new(Weights(1.0)), DType::F64, Device::Cpu);
    let model = efficientvit::efficientvit(&efficientvit::Config::m0(), 30, vb)?;
    check_probe(&model.forward(&noise("image", &[2, 3, 224, 224])?)?, 0.3788769, 1e-6)?;
    // No stage's grid is a whole number of windows.
    check_probe(&model.forward(&noise("image", &[2, 3, 96, 272])?)?, 1.0646156, 1e-6)
}

#[test]
fn z_image_fills_up_each_caption_and_image_as_diffusers_does() -> Result<()> {
    let config = config(json!({
        "in_channels": 2, "dim": 24, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2,
        "cap_feat_dim": 8, "axes_dims": [4, 4, 4], "axes_lens": [128, 8, 8], "t_scale": 10.0,
    }))?;
    let model = z_image::ZImageTransformer2DModel::new(&config, weights())?;
    // They fill up to 32 and 64 tokens.
    let captions = [random(&[5, 8])?, random(&[35, 8])?];
    let inputs = z_image::prepare_inputs(&random(&[2, 2, 4, 6])?, &captions, &Device::Cpu)?;
    let times = Tensor::new(&[0.25f32, 0.75], &Device::Cpu)?;
    let forward = |mask: &Tensor| model.forward(&inputs.latents, &times, &inputs.cap_feats, mask);
    assert_error(forward(&inputs.cap_mask.zeros_like()?), "hides a whole row");
    assert_error(forward(&inputs.cap_mask.i((.., 1..))?), "expected [1, 64]");
    assert_error(forward(&inputs.cap_mask.repeat(2)?), "expected a batch of 2");
    check_probe(&forward(&inputs.cap_mask)?, -0.2432133, 1e-5)
}

/// One tensor for each shape, so that a model whose size is fixed fits in memory.
#[derive(Default)]
struct SharedWeights(Mutex<HashMap<Vec<usize>, Tensor>>);

impl SimpleBackend for SharedWeights {
    fn get(
        &self,
        shape: Shape,
        _: &str,
        _: Init,
        dtype: DType,
        _: &Device,
    ) -> candle::Result<Tensor> {
        let mut known = self.0.lock().unwrap();
        if !known.contains_key(shape.dims()) {
            known.insert(shape.dims().to_vec(), (weight("shared", shape.dims(), dtype)? * 0.5)?);
        }
        Ok(known[shape.dims()].clone())
    }

    fn get_unchecked(&self, key: &str, _: DType, _: &Device) -> candle::Result<Tensor> {
        candle::bail!("no shape for {key}")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}

#[test]
fn wuerstchen_resizes_its_condition_as_diffusers_does() -> Result<()> {
    let vb = VarBuilder::from_backend(Box::<SharedWeights>::default(), DType::F32, Device::Cpu);
    let model = wuerstchen::diffnext::WDiffNeXt::new(4, 4, 8, 8, 8, 1, false, vb)?;
    let (time, text) = (Tensor::new(&[0.001f32], &Device::Cpu)?, random(&[1, 2, 8])?);
    // Its rows grow to 4 and shrink to 2 and 1.
    let condition = (random(&[1, 16, 3, 5])? * 20.0)?;
    check_probe(
        &model.forward(&random(&[1, 4, 8, 8])?, &time, &condition, Some(&text))?,
        0.6314679,
        1e-4,
    )
}
