//! RoBERTa, DeBERTa, DINOv2 and SigLIP: the reference's positions and dropout, fused attention, and checkpoints.

use super::Files::Only;
use super::Rule;
use crate::pattern::END;

pub const RULES: &[Rule] = &[
    Rule {
        reason: "Half types cannot count positions, and the rows for padding get no gradient",
        files: Only(&["xlm_roberta"]),
        edits: &[
            ("let mask = input_ids <...> U32)?;", "let position_ids = crate::mend::positions_after_padding(input_ids, self.padding_idx)?;"),
            ("let word_embeddings = <...> )?;", "let word_embeddings = $1)?.with_padding_idx(config.pad_token_id as usize);"),
            ("Some(position_embeddings),", "Some(position_embeddings.with_padding_idx(config.pad_token_id as usize)), dropout: config.hidden_dropout_prob.into(),"),
            ("struct XLMRobertaEmbeddings {", "struct XLMRobertaEmbeddings { dropout: f64,"),
            ("Ok(embeddings) }", "embeddings.mended_dropout(self.dropout) }"),
        ],
    },
    Rule {
        reason: "Its layers are BERT's",
        files: Only(&["xlm_roberta"]),
        edits: &[
            ("struct XLMRobertaSelfAttention {", "#[derive(Clone)] struct XLMRobertaSelfAttention { dropout: f64,"),
            ("Ok(Self { num_attention_heads:", "Ok(Self { dropout: cfg.attention_probs_dropout_prob.into(), num_attention_heads:"),
            ("let mut new_x_shape <...> .contiguous()", "x.mended_split_heads(self.num_attention_heads)"),
            ("encoder_attention_mask.unwrap()", r#"candle::Context::context(encoder_attention_mask, "expected a mask for the encoder's states")?.to_dtype(hidden_states.dtype())?"#),
            ("let mut attention_scores = <...> Ok(context_layer)", "crate::mend::dropping(self.dropout).mask(attention_mask.as_ref()).mended_attend(&query_layer, &key_layer, &value_layer)"),
            ("= prepare_4d_attention_mask(attention_mask, DType::F32, None)?", "= crate::options::visible_keys(attention_mask)?"),
            ("struct XLMRobertaSelfOutput {", "#[derive(Clone)] struct XLMRobertaSelfOutput { dropout: f64,"),
            ("struct XLMRobertaOutput {", "#[derive(Clone)] struct XLMRobertaOutput { dropout: f64,"),
            ("Ok(Self { dense, layernorm })", "Ok(Self { dense, layernorm, dropout: cfg.hidden_dropout_prob.into() })"),
            ("(hidden_states + input_tensor)?", "hidden_states.mended_dropout(self.dropout)?.mended_add(input_tensor)?"),
            ("self.intermediate_act_fn.forward(", "crate::mend::activate(&self.intermediate_act_fn, "),
            ("struct XLMRobertaAttention {", "#[derive(Clone)] struct XLMRobertaAttention {"),
            ("struct XLMRobertaIntermediate {", "#[derive(Clone)] struct XLMRobertaIntermediate {"),
            ("struct XLMRobertaLayer {", "#[derive(Clone)] struct XLMRobertaLayer {"),
            (
                "let layer_outputs = layer_module",
                "if encoder_hidden_states.is_none() && past_key_value.is_none() {
                    let inputs = [hidden_states, attention_mask.clone()];
                    hidden_states = crate::options::layer(&mut layer_module.clone(), &inputs, |layer, xs| Ok(layer.forward(&xs[0], &xs[1], None, None, None)?.0))?;
                    continue;
                }
                let layer_outputs = layer_module",
            ),
        ],
    },
    Rule {
        reason: "The scores of relative positions are a bias of fused attention",
        files: Only(&["debertav2"]),
        edits: &[
            (
                "let query_layer = self.transpose_for_scores(&self.query_proj.forward(query_states) <...> Ok(context_layer)",
                "let heads = |layer: &candle_nn::Linear, xs: &Tensor| xs.apply(layer)?.mended_split_heads(self.num_attention_heads);
                let (q, k, v) = (heads(&self.query_proj, query_states)?, heads(&self.key_proj, hidden_states)?, heads(&self.value_proj, hidden_states)?);
                let [c2p, p2c] = [\"c2p\", \"p2c\"].map(|kind| self.config.pos_att_type.iter().any(|own| own == kind));
                let scale = ((q.dim(D::Minus1)? * (1 + usize::from(c2p) + usize::from(p2c))) as f64).powf(-0.5);
                let mut bias = None;
                if let (Some(dropout), Some(table)) = (&self.pos_dropout, rel_embeddings) {
                    let table = (dropout.forward(table)?.narrow(0, 0, 2 * self.pos_ebd_size as usize)?).unsqueeze(0)?;
                    let project = |is_used: bool, own: &Option<candle_nn::Linear>, shared| {
                        is_used.then(|| heads(own.as_ref().unwrap_or(shared), &table)? * scale).transpose()
                    };
                    let positions = crate::mend::Disentangled {
                        queries: project(p2c, &self.pos_query_proj, &self.query_proj)?,
                        keys: project(c2p, &self.pos_key_proj, &self.key_proj)?,
                    };
                    let distances = match relative_pos {
                        Some(distances) => distances.clone(),
                        None => build_relative_position(q.dim(2)?, k.dim(2)?, &self.device, Some(self.position_buckets), Some(self.max_relative_positions))?,
                    };
                    bias = positions.bias(&q, &k, &distances)?;
                }
                crate::mend::dropping(self.dropout._drop_prob).scale(scale).bias(bias.as_ref()).mask(&attention_mask.ne(0u8)?).mended_attend(&q, &k, &v)",
            ),
            ("position_ids.narrow(1, 0, seq_length)", "position_ids.narrow(1, 0, if self.config.position_biased_input { seq_length } else { 0 })"),
            ("embeddings.add(&position_embeddings)", "embeddings.broadcast_add(&position_embeddings)"),
            ("config.type_vocab_size, config.hidden_size,", "config.type_vocab_size, embedding_size,"),
            (
                "let position_embeddings = if config",
                "let word_embeddings = config.pad_token_id.into_iter().fold(word_embeddings, Embedding::with_padding_idx); let position_embeddings = if config",
            ),
            ("hidden_states.broadcast_add(input_tensor)", "hidden_states.mended_add(input_tensor)"),
        ],
    },
    Rule {
        reason: "The convolution beside the first layer is not written",
        files: Only(&["debertav2"]),
        edits: &[(
            r#"todo!("Need a model that contains <...> ")"#,
            r#"let mask = _input_mask.ne(0u8)?.to_dtype(_hidden_states.dtype())?.reshape((_hidden_states.dim(0)?, (), 1))?;
            let mixed = candle_nn::ops::channels_last(&candle_nn::ops::channels_first(_hidden_states)?.apply(&self._conv)?)?;
            let mixed = self._dropout.forward(&mixed.broadcast_mul(&mask)?)?;
            let mixed = match self._conv_act.as_str() {
                "tanh" => mixed.tanh()?,
                name => crate::mend::activate(&serde_plain::from_str::<candle_nn::Activation>(name).map_err(candle::Error::msg)?, &mixed)?,
            };
            _residual_states.mended_add(&mixed)?.apply(&self._layer_norm)?.broadcast_mul(&mask)"#,
        )],
    },
    Rule {
        reason: "The table of relative positions is an input of a checkpoint",
        files: Only(&["debertav2"]),
        edits: &[
            ("pub struct HiddenActLayer {", "#[derive(Clone)] pub struct HiddenActLayer {"),
            ("pub struct StableDropout {", "#[derive(Clone)] pub struct StableDropout {"),
            ("pub struct DebertaV2DisentangledSelfAttention {", "#[derive(Clone)] pub struct DebertaV2DisentangledSelfAttention {"),
            ("pub struct DebertaV2Attention {", "#[derive(Clone)] pub struct DebertaV2Attention {"),
            ("pub struct DebertaV2SelfOutput {", "#[derive(Clone)] pub struct DebertaV2SelfOutput {"),
            ("pub struct DebertaV2Intermediate {", "#[derive(Clone)] pub struct DebertaV2Intermediate {"),
            ("pub struct DebertaV2Output {", "#[derive(Clone)] pub struct DebertaV2Output {"),
            ("pub struct DebertaV2Layer {", "#[derive(Clone)] pub struct DebertaV2Layer {"),
            (
                "output_states = layer_module.forward( <...> ;",
                "let inputs: Vec<Tensor> = [&next_kv].into_iter().chain(&query_states).chain(&rel_embeddings).cloned().collect();
                let (mask, distances, has_queries) = (attention_mask.clone(), relative_pos.clone(), query_states.is_some());
                output_states = crate::options::layer(&mut layer_module.clone(), &inputs, move |layer, xs| {
                    layer.forward(&xs[0], &mask, has_queries.then(|| &xs[1]), distances.as_ref(), xs.get(1 + usize::from(has_queries)))
                })?;",
            ),
        ],
    },
    Rule {
        reason: "Any batch and size of image, with the reference's norms and GELU. transformers' layout is in src/dinov2.rs",
        files: Only(&["dinov2"]),
        edits: &[
            ("1e-5", "1e-6"),
            (".gelu()", ".gelu_erf()"),
            (
                "let xs = Tensor::cat(&[&self.cls_token, <...> h)?",
                "let xs = Tensor::cat(&[&self.cls_token.repeat((_b, 1, 1))?, &xs], 1)?;
                xs.broadcast_add(&crate::mend::fitted_positions(&self.pos_embed, 1, [w / PATCH_SIZE, h / PATCH_SIZE])?)",
            ),
            (END, "pub use crate::dinov2::*;"),
        ],
    },
    Rule {
        reason: "Fitting the positions to an image is not written",
        files: Only(&["vit"]),
        edits: &[
            ("struct PatchEmbeddings {", "struct PatchEmbeddings { patch_size: usize,"),
            ("Ok(Self { num_patches,", "Ok(Self { num_patches, patch_size,"),
            (
                "todo!()",
                "let side = self.patch_embeddings.patch_size;
                crate::mend::fitted_positions(&self.position_embeddings, 1, [_height / side, _width / side])",
            ),
        ],
    },
    Rule {
        reason: "Parameters are split and reshaped in each call, and positions are fitted as in the reference",
        files: Only(&["siglip"]),
        edits: &[
            ("struct MultiheadAttention { <...> out_proj", "struct MultiheadAttention { weight: Tensor, bias: Tensor, out_proj"),
            (
                "let w_in_proj = <...> let out_proj",
                r#"let weight = candle_nn::seeded(vb.clone()).get_with_hints((3 * h, h), "in_proj_weight", candle_nn::init::DEFAULT_KAIMING_NORMAL)?;
                let bias = vb.get(3 * h, "in_proj_bias")?; let out_proj"#,
            ),
            ("Ok(Self { q_proj, k_proj, v_proj, out_proj, num_heads, })", "Ok(Self { weight, bias, out_proj, num_heads })"),
            (
                "let q = self.q_proj <...> (&out)?",
                "let (weights, biases) = (self.weight.chunk(3, 0)?, self.bias.chunk(3, 0)?);
                let heads = |part: usize, xs: &Tensor| xs.apply(&Linear::new(weights[part].clone(), Some(biases[part].clone())))?.mended_split_heads(self.num_heads);
                crate::mend::dropping(0.0).mended_attend(&heads(0, q)?, &heads(1, k)?, &heads(2, v)?)?",
            ),
            (r#"vb.get((1, 1, cfg.hidden_size), "probe")"#, r#"candle_nn::seeded(vb.clone()).get_with_hints((1, 1, cfg.hidden_size), "probe", candle_nn::Init::Randn { mean: 0.0, stdev: 1.0 })"#),
            ("let position_embedding = position_embedding <...> 2))?;", "let position_embedding = position_embedding.clone();"),
            (
                "let resized_position_embedding = <...> Ok(embeddings)",
                "let positions = crate::mend::fitted_positions(&self.position_embedding.unsqueeze(0)?, 0, [num_patches_h, num_patches_w])?;
                candle_nn::ops::channels_last(&embeddings.flatten_from(2)?)?.broadcast_add(&positions)",
            ),
        ],
    },
    Rule {
        reason: "Its layers are CLIP's",
        files: Only(&["siglip"]),
        edits: &[
            (
                "let shape = (batch_size, <...> Ok(attn_outputs)",
                "let [q, k, v] = [query_states, key_states, value_states].map(|xs| xs.mended_split_heads(self.num_heads));
                crate::mend::dropping(crate::options::attention_dropout()).mask(attention_mask).mended_attend(&q?, &k?, &v?)?.apply(&self.out_proj)",
            ),
            ("(residual + xs)?", "residual.mended_add(&xs)?"),
            ("(xs + residual)?", "xs.mended_add(residual)?"),
            (
                "xs = layer.forward(&xs, attention_mask)",
                "let mask = attention_mask.cloned(); xs = crate::options::layer(&mut layer.clone(), &[xs], move |layer, xs| layer.forward(&xs[0], mask.as_ref()))",
            ),
        ],
    },
];
