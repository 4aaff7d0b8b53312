//! Models that put images among tokens.

use anyhow::Result;
use candle::{DType, Device, IndexOp, Tensor};
use candle_fused_transformers::evaluating;
use candle_fused_transformers::models::{clip, gemma4, llava, qwen3_vl};
use serde_json::json;

use super::{config, keys, random, tokens, weights};
use crate::fixture::gap;
use crate::modes::assert_error;

#[test]
fn gemma4_puts_each_image_at_its_own_placeholders() -> Result<()> {
    let config = config(json!({
        "text_config": keys(json!({"sliding_window": 8, "layer_types": ["sliding_attention"]})),
        "vision_config": keys(json!({"patch_size": 2, "position_embedding_size": 4, "pooling_kernel_size": 2})),
        "image_token_id": 28,
    }))?;
    let mut model = gemma4::Model::new(&config, weights())?;
    // Each image has two features.
    let images = random(&[2, 3, 4, 8])?;
    let ids = Tensor::new(&[[5u32, 28, 28, 7], [3, 9, 28, 28]], &Device::Cpu)?;
    let features = model
        .embed_vision
        .forward(&model.vision_tower.forward(&[images.i(..1)?, images.i(1..)?])?)?;
    let expected = (model.language_model.embed_tokens(&ids)?)
        .slice_assign(&[0..1, 1..3, 0..16], &features.i((.., ..2))?)?
        .slice_assign(&[1..2, 2..4, 0..16], &features.i((.., 2..))?)?;
    let expected = evaluating(|| model.language_model.forward_embeds(&expected, 0, 2, 4))?;
    let mut logits = |images: &[Tensor]| {
        evaluating(|| model.forward_multimodal(&ids, Some(images), None, None, 0))
    };
    assert!(gap(&logits(&[images.i(..1)?, images.i(1..)?])?, &expected)? < 1e-5);
    assert_error(logits(&[images.i(..1)?]), "4 placeholder tokens, expected 2");
    assert_error(logits(&[]), "no images");
    assert!(gap(&logits(&[images])?, &expected)? < 1e-5);
    Ok(())
}

#[test]
fn a_prompt_of_qwen3_vl_does_not_see_its_future() -> Result<()> {
    let config = config(json!({
        "text_config": keys(json!({})),
        "vision_config": keys(json!({"depth": 0, "num_heads": 2, "out_hidden_size": 16, "patch_size": 2,
            "num_position_embeddings": 4, "deepstack_visual_indexes": []})),
        "image_token_id": 25, "video_token_id": 26, "vision_start_token_id": 27, "vision_end_token_id": 28,
    }))?;
    let (model, ids) = (qwen3_vl::Qwen3VLModel::new(&config, weights())?, tokens(&[2, 6])?);
    let logits = |ids: &Tensor, offsets: &[usize]| {
        evaluating(|| model.forward(ids, None, None, None, None, vec![], vec![], vec![], offsets))
    };
    let start = logits(&ids.i((1.., ..3))?.contiguous()?, &[0])?;
    assert!(gap(&logits(&ids, &[0, 0])?.i((1.., ..3))?, &start)? < 1e-5);
    assert_error(logits(&ids, &[]), "0 offsets and 2 rows");
    Ok(())
}

#[test]
fn llava_crops_a_wide_image_by_its_height_and_refuses_a_batch() -> Result<()> {
    let config = config(json!({
        "architectures": [], "model_type": "llava", "torch_dtype": "float32", "image_token_index": 28,
        "image_aspect_ratio": "anyres", "image_grid_pinpoints": [[16, 8]], "image_crop_resolution": 8,
        "image_split_resolution": 8, "mm_hidden_size": 8, "mm_patch_merge_type": "spatial_unpad",
        "mm_projector_type": "linear", "mm_use_im_start_end": false,
        "mm_vision_select_feature": "patch", "mm_vision_select_layer": -2,
    }))?;
    let mut vision = clip::vision_model::ClipVisionConfig::vit_base_patch32();
    (vision.embed_dim, vision.intermediate_size, vision.num_attention_heads) = (8, 8, 2);
    (vision.num_hidden_layers, vision.image_size, vision.patch_size) = (1, 8, 2);
    let model = llava::LLaVA::load(weights(), &config, Some(vision))?;
    let ids = Tensor::new(&[[5u32, 28, 7]], &Device::Cpu)?.to_dtype(DType::I64)?;
    let tiles = [random(&[3, 3, 8, 8])?];
    let embed = |ids: &Tensor| model.prepare_inputs_labels_for_multimodal(ids, &tiles, &[(32, 8)]);
    // Two tokens, the 16 patches of the overview, and 2 of the 4 rows of 8 patches and a newline.
    assert_eq!(embed(&ids)?.dims(), [1, 2 + 16 + 2 * 9, 16]);
    assert_error(embed(&ids.repeat(2)?), "expected a batch of one");
    Ok(())
}
