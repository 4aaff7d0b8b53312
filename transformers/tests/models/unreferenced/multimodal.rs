//! Models that put images and speakers among tokens.

use anyhow::Result;
use candle::{DType, Device, IndexOp, Tensor};
use candle_fused_transformers::evaluating;
use candle_fused_transformers::models::{clip, gemma4, llava, metavoice, qwen3_vl};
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
    let expected = model.language_model.forward_embeds(&expected, 0, 2, 4)?;
    let mut logits = |images: &[Tensor]| {
        model.language_model.clear_kv_cache();
        model.forward_multimodal(&ids, Some(images), None, None, 0)
    };
    assert!(gap(&logits(&[images.i(..1)?, images.i(1..)?])?, &expected)? < 1e-5);
    assert_error(logits(&[images.i(..1)?]), "4 placeholder tokens, expected 2");
    assert_error(logits(&[]), "no images");
    assert_error(evaluating(|| logits(std::slice::from_ref(&images))), "Gemma 4's decoder");
    assert!(gap(&logits(&[images])?, &expected)? < 1e-5);
    Ok(())
}

fn tiny_qwen3_vl() -> candle::Result<qwen3_vl::Qwen3VLModel> {
    let config = config(json!({
        "text_config": keys(json!({})),
        "vision_config": keys(json!({"depth": 0, "num_heads": 2, "out_hidden_size": 16, "patch_size": 2,
            "num_position_embeddings": 4, "deepstack_visual_indexes": []})),
        "image_token_id": 25, "video_token_id": 26, "vision_start_token_id": 27, "vision_end_token_id": 28,
    }))?;
    qwen3_vl::Qwen3VLModel::new(&config, weights())
}

#[test]
fn qwen3_vl_takes_images_and_videos_only_outside_the_modes() -> Result<()> {
    // Four patches, which merge into one token.
    let (patches, grid) = (random(&[4, 24])?, Tensor::new(&[[1u32, 2, 2]], &Device::Cpu)?);
    for is_video in [false, true] {
        let logits = || {
            let [(image, image_grid), (video, video_grid)] = [!is_video, is_video]
                .map(|has| has.then(|| (patches.clone(), grid.clone())).unzip());
            let (ids, spans) = (tokens(&[1, 3])?, vec![vec![(1, 2)]]);
            tiny_qwen3_vl()?.forward(
                &ids,
                image,
                video,
                image_grid,
                video_grid,
                vec![3],
                spans.clone(),
                spans,
                &[0],
            )
        };
        logits()?;
        assert_error(evaluating(logits), "M-RoPE");
    }
    Ok(())
}

#[test]
fn a_prompt_of_qwen3_vl_does_not_see_its_future() -> Result<()> {
    let (model, ids) = (tiny_qwen3_vl()?, tokens(&[2, 6])?);
    let logits = |ids: &Tensor, offsets: &[usize]| {
        evaluating(|| model.forward(ids, None, None, None, None, vec![], vec![], vec![], offsets))
    };
    let start = logits(&ids.i((1.., ..3))?.contiguous()?, &[0])?;
    assert!(gap(&logits(&ids, &[0, 0])?.i((1.., ..3))?, &start)? < 1e-5);
    assert_error(logits(&ids, &[]), "0 offsets and 2 rows");
    Ok(())
}

fn tiny_llava() -> candle::Result<llava::LLaVA> {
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
    llava::LLaVA::load(weights(), &config, Some(vision))
}

#[test]
fn llava_crops_a_wide_image_by_its_height_and_refuses_a_batch() -> Result<()> {
    let model = tiny_llava()?;
    let ids = Tensor::new(&[[5u32, 28, 7]], &Device::Cpu)?.to_dtype(DType::I64)?;
    let tiles = [random(&[3, 3, 8, 8])?];
    let embed = |ids: &Tensor| model.prepare_inputs_labels_for_multimodal(ids, &tiles, &[(32, 8)]);
    // Two tokens, the 16 patches of the overview, and 2 of the 4 rows of 8 patches and a newline.
    assert_eq!(embed(&ids)?.dims(), [1, 2 + 16 + 2 * 9, 16]);
    assert_error(embed(&ids.repeat(2)?), "expected a batch of one");
    assert_error(model.prepare_inputs_labels_for_multimodal(&ids, &tiles, &[]), "got 0 sizes");
    Ok(())
}

#[test]
fn llava_puts_each_image_at_its_own_placeholder() -> Result<()> {
    let (model, images) = (tiny_llava()?, random(&[3, 3, 8, 8])?.chunk(3, 0)?);
    let embed = |ids: &[i64], images: &[Tensor]| {
        let ids = Tensor::new(ids, &Device::Cpu)?.unsqueeze(0)?;
        model.prepare_inputs_labels_for_multimodal(&ids, images, &[])
    };
    let parts = [
        embed(&[5, 28, 7], &images[..1])?,
        embed(&[9, 28], &images[1..2])?,
        embed(&[28, 3, 4], &images[2..])?,
    ];
    let ids = [5, 28, 7, 9, 28, 28, 3, 4];
    assert!(gap(&embed(&ids, &images)?, &Tensor::cat(&parts, 1)?)? < 1e-5);
    assert_error(embed(&ids, &images[..2]), "3 placeholder tokens, expected 2");
    assert_error(embed(&ids[..3], &images), "1 placeholder tokens, expected 3");
    Ok(())
}

#[test]
fn each_row_of_metavoice_has_its_speaker_except_in_guidance() -> Result<()> {
    let config = config(json!({
        "block_size": 8, "n_layer": 1, "n_head": 2, "dim": 16, "speaker_emb_dim": 4, "norm_eps": 1e-5,
    }))?;
    let logits = |ids: &Tensor, speakers: &Tensor| {
        metavoice::transformer::Model::new(&config, weights())?.forward(ids, speakers, 0)
    };
    let (ids, speakers) = (tokens(&[3, 3])?, random(&[3, 1, 4])?);
    let batch = evaluating(|| logits(&ids, &speakers))?;
    assert!(gap(&evaluating(|| logits(&ids, &speakers.squeeze(1)?))?, &batch)? < 1e-5);
    for row in 0..3 {
        let guided = logits(&ids.i(row..=row)?.repeat(2)?, &speakers.i(row..=row)?)?;
        assert!(gap(&guided.i((0, 0))?, &batch.i((row, 2))?)? < 1e-5);
        assert!(gap(&guided.i((1, 0))?, &batch.i((row, 2))?)? > 1e-2);
    }
    Ok(())
}
