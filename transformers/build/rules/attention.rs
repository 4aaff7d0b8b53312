//! Fused attention in place of Candle's compositions, with the reference's masks, windows and dropout.

use super::Files::Only;
use super::Rule;
use crate::pattern::END;

pub const RULES: &[Rule] = &[
    Rule {
        reason: "Heads are split in one op",
        files: Only(&["llama", "qwen3", "distilbert", "t5", "qwen2", "mistral", "mixtral", "gemma", "gemma3", "phi3"]),
        edits: &[
            (".reshape(( <name> , <name> , <name> , <name> ))? .transpose(1, 2)?", ".mended_split_heads($3)?"),
        ],
    },
    Rule {
        reason: "Causal attention needs no mask, and no copies of shared heads",
        files: Only(&["llama"]),
        edits: &[
            ("let k = self.repeat_kv <...> let y = self.o_proj", "let y = crate::mend::causal(None).mended_attend(&q, &k, &v)?; let y = self.o_proj"),
        ],
    },
    Rule {
        reason: "The same. The norms take the heads as they are",
        files: Only(&["qwen3"]),
        edits: &[
            ("let q_flat = <...> let (q, k) =", "let (q, k) = (q.apply(&self.q_norm)?, k.apply(&self.k_norm)?); let (q, k) ="),
            ("let on_cpu = <...> attn_mask, b, l)", "crate::mend::causal(None).mended_attend(&q, &k, &v)?.apply(&self.o_proj)"),
            ("if needs_mask {", "if false {"),
        ],
    },
    Rule {
        reason: "From here on, no mask means a causal one",
        files: Only(&["mistral", "mixtral", "gemma", "phi3"]),
        edits: &[
            ("let attention_mask = if seq_len <= 1 { <...> };", "let attention_mask: Option<Tensor> = None;"),
        ],
    },
    Rule {
        reason: "A window of n is the query's own position and the n - 1 before it, in the cache too",
        files: Only(&["mistral", "mixtral", "phi3"]),
        edits: &[
            ("struct Attention {", "struct Attention { window: Option<usize>,"),
            ("kv_cache: None,", "kv_cache: None, window: cfg.sliding_window,"),
            ("let key_states = crate::utils::repeat_kv <...> .apply(&self.o_proj)", "crate::mend::causal_unless(attention_mask, self.window).mended_attend(&query_states, &key_states, &value_states)?.apply(&self.o_proj)"),
        ],
    },
    Rule {
        reason: "Its window is among the extras",
        files: Only(&["phi3"]),
        edits: &[("window: cfg.sliding_window,", "window: cfg.extras.sliding_window,")],
    },
    Rule {
        reason: "Embeddings without a mask all see each other, as PaliGemma's prefix does",
        files: Only(&["gemma"]),
        edits: &[
            ("attn_mask: Option<&Tensor>, <...> {", "attn_mask: Option<&Tensor>, $1 { let open = Tensor::new(1u8, xs.device())?; let attn_mask = attn_mask.or(Some(&open));"),
        ],
    },
    Rule {
        reason: "Its config has no window",
        files: Only(&["gemma"]),
        edits: &[
            ("let key_states = crate::utils::repeat_kv <...> .apply(&self.o_proj)", "crate::mend::causal_unless(attention_mask, None).mended_attend(&query_states, &key_states, &value_states)?.apply(&self.o_proj)"),
        ],
    },
    Rule {
        reason: "A padding mask leaves attention causal, and the config says which layers have a window",
        files: Only(&["qwen2"]),
        edits: &[
            ("struct Attention {", "struct Attention { window: Option<usize>,"),
            ("kv_cache: None,", "kv_cache: None, window: None,"),
            ("layers.push(layer)", "let mut layer = layer;
                layer.self_attn.window = (cfg.use_sliding_window && layer_idx >= cfg.max_window_layers).then_some(cfg.sliding_window);
                layers.push(layer)"),
            ("Option<Tensor> = match attn_mask { <...> };", "Option<Tensor> = attn_mask.map(crate::options::visible_keys).transpose()?;"),
            ("let key_states = crate::utils::repeat_kv <...> .apply(&self.o_proj)", "crate::mend::padded_causal(attention_mask, self.window).mended_attend(&query_states, &key_states, &value_states)?.apply(&self.o_proj)"),
        ],
    },
    Rule {
        reason: "The scale is the config's. A full ring of keys is out of order, which only a single query can bear",
        files: Only(&["gemma3"]),
        edits: &[
            ("struct Attention {", "struct Attention { window: Option<usize>, scale: f64,"),
            ("kv_cache, use_flash_attn,", "kv_cache, use_flash_attn, window: sliding_window, scale: (cfg.query_pre_attn_scalar as f64).powf(-0.5),"),
            ("self.create_attention_masks( <...> ;", "(None::<Tensor>, None::<Tensor>);"),
            ("let key_states = crate::utils::repeat_kv <...> .apply(&self.o_proj)", r#"if q_len > 1 && key_states.dim(2)? < seqlen_offset + q_len && crate::mend::keeps_state() {
                    candle::bail!("gemma3: several tokens overflow the cache of a sliding window, expected one at a time")
                }
                crate::mend::causal(self.window).scale(self.scale).softcap(self.attn_logit_softcapping)
                .mended_attend(&query_states, &key_states, &value_states)?.apply(&self.o_proj)"#),
        ],
    },
    Rule {
        reason: "Rotation is one op",
        files: Only(&["mixtral"]),
        edits: &[
            ("let freqs = Tensor::cat( <...> ;", ""),
            ("let cos = cos.unsqueeze <...> Ok((q_embed, k_embed))", "Ok((candle_nn::rotary_emb::rope(q, &cos, &sin)?, candle_nn::rotary_emb::rope(k, &cos, &sin)?))"),
        ],
    },
    Rule {
        reason: "The mask is boolean, since the lowest f32 is infinite in a half type, and zero times that is NaN",
        files: Only(&["bert"]),
        edits: &[
            ("let mut new_x_shape <...> xs.contiguous()", "xs.mended_split_heads(self.num_attention_heads)"),
            ("let attention_scores = query_layer <...> Ok(context_layer)", "crate::mend::dropping(self.dropout.pr).mask(attention_mask).mended_attend(&query_layer, &key_layer, &value_layer)"),
            ("let attention_mask = attention_mask.to_dtype <...> .to_dtype(dtype)?, )", "attention_mask.eq(1u8)"),
        ],
    },
    Rule {
        reason: "This model's mask is set where a key is hidden",
        files: Only(&["distilbert"]),
        edits: &[
            ("let q: Tensor = <...> let context = self.out_lin", "let context = crate::mend::dropping(self.dropout).mask(&attention_mask.eq(0u8)?).mended_attend(&q, &k, &v)?;
                let context = self.out_lin"),
        ],
    },
    Rule {
        reason: "Local layers skip the keys outside their window",
        files: Only(&["modernbert"]),
        edits: &[
            ("struct ModernBertAttention {", "struct ModernBertAttention { reach: usize,"),
            ("Ok(Self { qkv,", "Ok(Self { qkv, reach: usize::MAX,"),
            ("let mlp = ModernBertMLP::load", "let attn = ModernBertAttention { reach: if uses_local_attention { config.local_attention / 2 } else { attn.reach }, ..attn }; let mlp = ModernBertMLP::load"),
            ("let qkv = xs <...> let (q, k) =", "let [q, k, v] = crate::mend::split_qkv(&xs.apply(&self.qkv)?, self.num_attention_heads)?; let (q, k) ="),
            ("let scale = <...> Ok(xs)", "let options = crate::mend::dropping(self.dropout).window(self.reach, self.reach).mask(attention_mask);
                options.mended_attend(&q, &k, &v)?.apply(&self.proj)?.mended_dropout(self.dropout)"),
            ("if self.uses_local_attention {", "if false {"),
            ("let global_attention_mask = <...> let mut xs", "let global_attention_mask = crate::options::visible_keys(&mask.to_device(xs.device())?)?;
                let local_attention_mask = global_attention_mask.clone(); let mut xs"),
        ],
    },
    Rule {
        reason: "The stack makes the bias, so that a layer can be checkpointed. A decoder's buckets all lie in the past",
        files: Only(&["t5"]),
        edits: &[
            ("struct T5Attention {", "struct T5Attention { is_decoder: bool,"),
            ("kv_cache: None,", "kv_cache: None, is_decoder: decoder,"),
            ("let k = k.contiguous()?; <...> let attn_output = self.o", "let options = crate::mend::dropping(self.dropout).scale(1.0).bias(position_bias);
                let options = match self.is_decoder && key_value_states.is_none() {
                    true => options.causal(true),
                    false => options.mask(crate::options::padding_mask().as_ref()),
                };
                let (attn_output, position_bias) = (options.mended_attend(&q, &k, &v)?, position_bias.cloned());
                let attn_output = self.o"),
            ("Some(get_mask( <...> ?)", "None::<Tensor>"),
            ("let mut position_bias = None;", "let first = self.block.first().map(|block| &block.self_attn.self_attention);
                let position_bias = first.map(|attention| attention.position_bias(&hidden_states)).transpose()?.flatten();"),
            (END, "impl T5Attention {
                    fn position_bias(&self, xs: &Tensor) -> Result<Option<Tensor>> {
                        let Some(table) = &self.relative_attention_bias else { return Ok(None) };
                        let cached = crate::mend::recall(&self.kv_cache).map_or(Ok(0), |(keys, _)| keys.dim(2))?;
                        let buckets = crate::mend::Buckets {
                            count: self.relative_attention_num_buckets,
                            max_distance: self.relative_attention_max_distance,
                            looks_ahead: !self.is_decoder,
                        };
                        buckets.bias(table, xs, cached).map(Some)
                    }
                }"),
        ],
    },
    Rule {
        reason: "Only the decoder's own attention has a mask, which is the causal one",
        files: Only(&["whisper/model"]),
        edits: &[
            ("let (_, n_ctx, n_state) = q <...> Ok(wv)", "let [q, k, v] = [q, k, v].map(|x| x.mended_split_heads(self.n_head));
                crate::mend::dropping(self.dropout).causal(mask.is_some()).mended_attend(&q?, &k?, &v?)"),
        ],
    },
    Rule {
        reason: "Every patch sees every other",
        files: Only(&["vit"]),
        edits: &[
            ("xs.reshape(( <...> .permute((0, 2, 1, 3))", "xs.mended_split_heads(self.num_attention_heads)"),
            ("let attention_scores = <...> .flatten_from(D::Minus2)", "crate::mend::dropping(self.dropout).mended_attend(&query, &key, &value)"),
        ],
    },
    Rule {
        reason: "One layer serves the text, with a mask, and the image",
        files: Only(&["clip/text_model"]),
        edits: &[
            ("let in_dtype = <...> self.out_proj.forward", "let [q, k, v] = [&self.q_proj, &self.k_proj, &self.v_proj].map(|layer| xs.apply(layer)?.mended_split_heads(self.num_attention_heads));
                let options = crate::mend::dropping(crate::options::attention_dropout()).mask(causal_attention_mask);
                let attn_output = options.mended_attend(&q?, &k?, &v?)?;
                self.out_proj.forward"),
        ],
    },
    Rule {
        reason: "All heads share one of keys and values, and the queries are scaled already",
        files: Only(&["mobilenetv4"]),
        edits: &[
            ("let attn = q. <...> let o = reshape_output", "let o = candle_nn::ops::Sdpa::new().scale(1.0).forward(&q, &k, &v)?; let o = reshape_output"),
        ],
    },
];
