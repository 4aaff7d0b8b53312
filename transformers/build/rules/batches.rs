//! Places where stock assumes a batch of one.

use super::Files::Only;
use super::Rule;

pub const RULES: &[Rule] = &[
    Rule {
        reason: "Only the first row is rotated",
        files: Only(&["glm4_new"]),
        edits: &[
            (".i((0, .., .., <...> ))? .unsqueeze(0)?", ".i((.., .., .., $1))?"),
            ("&cos, &sin).unwrap()", "&cos, &sin)?"),
        ],
    },
    Rule {
        reason: "Each row has its own shared head of keys and values",
        files: Only(&["falcon"]),
        edits: &[
            ("let (key, value) = if self.n_head_kv == 1 { <...> let attn_output = self.dense", "let [q, k, v] = [query, key, value].map(|x| x.reshape((b_sz, (), x.dim(1)?, head_dim)));
                let attn_output = crate::mend::causal(None).mended_attend(&q?, &k?, &v?)?; let attn_output = self.dense"),
            ("Some(prepare_attn_mask( <...> .device())?)", "None::<Tensor>"),
        ],
    },
    Rule {
        reason: "Each row has its own state of the convolution",
        files: Only(&["based"]),
        edits: &[
            ("self.state.narrow(D::Minus1, 0, 3 - k)?", "Tensor::zeros((xs.dim(0)?, us[0].dim(2)?, 3 - k), xs.dtype(), xs.device())?"),
            ("(&self.state * <...> .sum_keepdim(0)?", "self.state.broadcast_mul(&$1"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["lfm2"]),
        edits: &[("(state * conv_weight.unsqueeze(0)?)?", "state.broadcast_mul(&conv_weight)?")],
    },
    Rule {
        reason: "A row's B is for all of its channels",
        files: Only(&["mamba"]),
        edits: &[
            ("let b = b.broadcast_as", "let b = b.unsqueeze(1)?.broadcast_as"),
            ("&c.unsqueeze(D::Minus1)?", "&c.unsqueeze(D::Minus1)?.contiguous()?"),
        ],
    },
    Rule {
        reason: "The weights that mix a token with the last one are for all rows",
        files: Only(&["rwkv_v5"]),
        edits: &[
            ("((xs * & <name> )? + &shifted * (1.0 - & <name> )?)?", "(xs.broadcast_mul(&$1)? + shifted.broadcast_mul(&(1.0 - &$2)?)?)?"),
            ("let shifted = &state.per_layer[self.layer_id].feed_forward;", "let shifted = state.per_layer[self.layer_id].feed_forward.unsqueeze(1)?;"),
        ],
    },
    Rule {
        reason: "The same, and each row has its own decay",
        files: Only(&["rwkv_v6"]),
        edits: &[
            ("&sx * &self.time_mix_x", "sx.broadcast_mul(&self.time_mix_x)?"),
            ("&sx * (& <name> + & <name> )?", "&sx * $1.broadcast_add(&$2)?"),
            ("let w = (&self.time_decay + <...> .reshape(((), 1, 1))? .reshape((self.n_attn_heads, (), 1))?", "let w = self.time_decay.broadcast_add(&$1.reshape((b, h, s, 1))?"),
            (".feed_forward .broadcast_sub(xs)", ".feed_forward.unsqueeze(1)?.broadcast_sub(xs)"),
        ],
    },
    Rule {
        reason: "Each image gets a class token",
        files: Only(&["beit", "dinov2reg4", "eva2"]),
        edits: &[("cat(&[&self.cls_token,", "cat(&[&self.cls_token.repeat(xs.dim(0)?)?,")],
    },
    Rule {
        reason: "And registers",
        files: Only(&["dinov2reg4"]),
        edits: &[("&self.reg_token,", "&self.reg_token.repeat(xs.dim(0)?)?,")],
    },
    Rule {
        reason: "The table of positions is for all rows",
        files: Only(&["dinov2reg4", "eva2"]),
        edits: &[("(&xs + &self.interpolate_pos_encoding(", "xs.broadcast_add(&self.interpolate_pos_encoding(")],
    },
    Rule {
        reason: "The same",
        files: Only(&["beit"]),
        edits: &[("(&q.matmul(&k.t()?)? + self._get_rel_pos_bias())?", "q.matmul(&k.t()?)?.broadcast_add(&self._get_rel_pos_bias()?)?")],
    },
    Rule {
        reason: "The same",
        files: Only(&["moondream"]),
        edits: &[("(&xs.apply(&self.patch_embed)? + &self.pos_embed)?", "xs.apply(&self.patch_embed)?.broadcast_add(&self.pos_embed)?")],
    },
    Rule {
        reason: "The same",
        files: Only(&["parler_tts"]),
        edits: &[("(inputs_embeds + embed_positions.unsqueeze(0))?", "inputs_embeds.broadcast_add(&embed_positions)?")],
    },
    Rule {
        reason: "The same",
        files: Only(&["segment_anything/image_encoder"]),
        edits: &[("(xs + pos_embed)?", "xs.broadcast_add(pos_embed)?")],
    },
    Rule {
        reason: "Each box gives two tokens, one for each corner",
        files: Only(&["segment_anything/prompt_encoder"]),
        edits: &[
            ("(ce1 + self", "ce1.broadcast_add(self"),
            ("(ce2 + self", "ce2.broadcast_add(self"),
            ("Tensor::cat(&[&ce1, &ce2], 1)", "Tensor::stack(&[&ce1, &ce2], 1)"),
        ],
    },
    Rule {
        reason: "Candle's matmul takes a batch of heads only if they lie evenly spaced",
        files: Only(&["eva2"]),
        edits: &[("q.matmul(&k.t()?)", "q.contiguous()?.matmul(&k.contiguous()?.t()?)")],
    },
    Rule {
        reason: "It takes four dimensions at most, so rows and heads share one",
        files: Only(&["hiera"]),
        edits: &[
            (".squeeze(0)?", ".flatten(0, 1)?.contiguous()?"),
            (".unsqueeze(0)?", ".reshape((b, heads, num_windows, (), head_dim))?"),
        ],
    },
    Rule {
        reason: "Its head must take a batch of positions, which it gets inside the modes",
        files: Only(&["granitemoehybrid"]),
        edits: &[("x.matmul(&self.word_token_embedding", "x.broadcast_matmul(&self.word_token_embedding")],
    },
    Rule {
        reason: "VGG takes a batch as well as one image, and its logits may be negative",
        files: Only(&["vgg"]),
        edits: &[
            ("xs.unsqueeze(0)?", "if xs.rank() == 3 { xs.unsqueeze(0)? } else { xs.clone() }"),
            ("xs.reshape((1,", "xs.reshape((xs.dim(0)?,"),
            (".apply(&lin3)?.relu()?", ".apply(&lin3)?"),
        ],
    },
    Rule {
        reason: "Stock lays the features of images and sounds out from position 0, and in a batch drops them",
        files: Only(&["gemma4/mod"]),
        edits: &[("= broadcast_embed_to_mask(", "= crate::mend::at_placeholders(")],
    },
    Rule {
        reason: "A tensor of the list may hold several images",
        files: Only(&["gemma4/vision"]),
        edits: &[("let device = pixel_values_list[0]", "let pixel_values_list = &crate::mend::single_images(pixel_values_list)?; let device = pixel_values_list[0]")],
    },
    Rule {
        reason: "Stock masks only a single token, so a prompt sees its own future. Each row needs an offset",
        files: Only(&["qwen3_vl/mod"]),
        edits: &[
            ("let attention_mask = if seqlen <= 1 {", r#"if bs == 0 || seqlen_offsets.len() != bs {
                candle::bail!("qwen3_vl: got {} offsets and {bs} rows, expected one for each of one or more rows", seqlen_offsets.len())
            }
            let attention_mask = if seqlen > 1 {"#),
            ("*seqlens.iter().max().unwrap()", "seqlens.iter().copied().max().unwrap_or(0)"),
        ],
    },
    Rule {
        reason: "Rows would differ in length once their images are in",
        files: Only(&["llava/mod"]),
        edits: &[("let concat_images =", r#"crate::mend::require_one_row("llava", input_ids)?; let concat_images ="#)],
    },
    Rule {
        reason: "It returns the samples of one row",
        files: Only(&["csm"]),
        edits: &[("let (b_sz, seq_len, _cb_plus_one) =", r#"crate::mend::require_one_row("csm", tokens)?; let (b_sz, seq_len, _cb_plus_one) ="#)],
    },
    Rule {
        reason: "Its state has no dimension for rows",
        files: Only(&["rwkv_v7"]),
        edits: &[("token_ids: &[u32]) -> Result<Tensor> { let mut xs = xs.apply", r#"token_ids: &[u32]) -> Result<Tensor> { crate::mend::require_one_row("rwkv_v7", xs)?; let mut xs = xs.apply"#)],
    },
    Rule {
        reason: "A step of linear attention takes one position, with all the features of its key",
        files: Only(&["based"]),
        edits: &[
            ("let kn = k.narrow(D::Minus1, l - 1, 1)?; let vn = <...> ;", "let (kn, vn) = (k, v);"),
            ("let (b_size, seq_len) = input_ids.dims2()?;", r#"let (b_size, seq_len) = input_ids.dims2()?;
                if seqlen_offset > 0 {
                    crate::mend::require_inference("based's state is not kept, so the offset must be 0")?;
                    if seq_len != 1 { candle::bail!("based: got {seq_len} tokens after the prompt, expected one at a time") }
                }"#),
        ],
    },
    Rule {
        reason: "The text is split once the placeholders are out, so each has moved up by those before it",
        files: Only(&["llava/mod"]),
        edits: &[
            ("let input_ids_noim = input_ids_vec", r#"let places = &mut image_indices[1..];
                if places.len() != images.len() {
                    bail!("llava: the input has {} placeholder tokens, expected {}, one for each image", places.len(), images.len())
                }
                for (earlier, place) in (0..).zip(places) { *place -= earlier }
                let input_ids_noim = input_ids_vec"#),
            ("let image_size = image_sizes[image_idx];", r#"let Some(&image_size) = image_sizes.get(image_idx) else {
                    bail!("llava: got {} sizes, expected {}, one for each image", image_sizes.len(), images.len())
                };"#),
        ],
    },
    Rule {
        reason: "Each row fills up its own caption and image with learned tokens, which are seen and move its positions",
        files: Only(&["z_image/transformer"]),
        edits: &[
            ("let (b, _c, f, h, w) = x.dims5()?;", "let (b, _c, f, h, w) = x.dims5()?;
                if b != 1 {
                    return crate::mend::row_by_row([x, t, cap_feats, cap_mask], |[x, t, caption, mask]| self.forward(x, t, caption, mask));
                }
                let cap_feats = &crate::mend::unpadded(cap_feats, cap_mask)?;"),
            ("x_patches.apply(&self.x_embedder)?", "crate::mend::filled_up(&x_patches.apply(&self.x_embedder)?, &self.x_pad_token, SEQ_MULTI_OF)?"),
            ("cap_normed.apply(&self.cap_embedder_linear)?", "crate::mend::filled_up(&cap_normed.apply(&self.cap_embedder_linear)?, &self.cap_pad_token, SEQ_MULTI_OF)?"),
            ("let text_len = cap_feats.dim(1)?;", "let text_len = cap_feats.dim(1)?.next_multiple_of(SEQ_MULTI_OF);"),
            ("let (x_cos, x_sin) =", "let x_pos_ids = x_pos_ids.pad_with_zeros(0, 0, img_seq_len - x_patches.dim(1)?)?; let (x_cos, x_sin) ="),
            ("cap_mask.to_dtype(DType::U8)?", "Tensor::ones((b, text_len), DType::U8, device)?"),
        ],
    },
    Rule {
        reason: "Guidance takes two rows and hides the speaker from the second. In a batch, each row has its speaker",
        files: Only(&["metavoice"]),
        edits: &[("&spk_emb .apply(&self.speaker_cond_pos)? .broadcast_mul(&self.spk_cond_mask)?", "&match spk_emb.apply(&self.speaker_cond_pos)? {
                speakers if crate::mend::keeps_state() => speakers.broadcast_mul(&self.spk_cond_mask)?,
                speakers if speakers.rank() == 2 => speakers.unsqueeze(1)?,
                speakers => speakers,
            }")],
    },
];
