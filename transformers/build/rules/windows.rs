//! Sliding windows as transformers has them: the query's own position and those before it, in the cache
//! too. src/configs/ checks `layer_types` against the layers that have one here.

use super::Files::Only;
use super::Rule;

pub const RULES: &[Rule] = &[
    Rule {
        reason: "Stock has one mask for all layers, which is a key too wide and leaves the cache open",
        files: Only(&["gemma2", "qwen2_moe", "starcoder2"]),
        edits: &[
            ("struct Attention {", "struct Attention { window: Option<usize>,"),
            ("kv_cache: None,", "kv_cache: None, window: None,"),
            ("let attention_mask = if seq_len <= 1 { <...> };", "let attention_mask: Option<Tensor> = None;"),
            ("let key_states = crate::utils::repeat_kv <...> .apply(&self.o_proj)", "crate::mend::causal(self.window).mended_attend(&query_states, &key_states, &value_states)?.apply(&self.o_proj)"),
        ],
    },
    Rule {
        reason: "Every layer has the window",
        files: Only(&["starcoder2"]),
        edits: &[("window: None,", "window: cfg.sliding_window,")],
    },
    Rule {
        reason: "Every other layer has it, and the scale is the config's",
        files: Only(&["gemma2"]),
        edits: &[
            ("layers.push(layer)", "let mut layer = layer; layer.self_attn.window = cfg.sliding_window.filter(|_| layer_idx % 2 == 0); layers.push(layer)"),
            ("struct Attention {", "struct Attention { scale: f64,"),
            ("window: None,", "window: None, scale: (cfg.query_pre_attn_scalar as f64).powf(-0.5),"),
            ("causal(self.window)", "causal(self.window).scale(self.scale).softcap(self.attn_logit_softcapping)"),
        ],
    },
    Rule {
        reason: "Every other one of the first layers has it, if the config asks",
        files: Only(&["qwen2_moe"]),
        edits: &[("layers.push(layer)", "let mut layer = layer;
            layer.self_attn.window = (cfg.use_sliding_window && layer_idx % 2 == 0 && layer_idx < cfg.max_window_layers).then_some(cfg.sliding_window);
            layers.push(layer)")],
    },
    Rule {
        reason: "The layers without rotation have it, if the config asks",
        files: Only(&["smol/smollm3"]),
        edits: &[
            ("if use_sliding_window { <...> }", "let window = cfg.sliding_window.filter(|_| use_sliding_window && cfg.should_skip_rope(layer_idx));"),
            ("struct SmolLM3Attention {", "struct SmolLM3Attention { window: Option<usize>,"),
            ("skip_rope, })", "skip_rope, window })"),
            ("let causal = if l == 1 { <...> };", "let causal: Option<Tensor> = None;"),
            ("let k = repeat_kv <...> .apply(&self.o_proj)", "crate::mend::causal(self.window).mended_attend(&q, &k, &v)?.apply(&self.o_proj)"),
        ],
    },
    Rule {
        reason: "The later layers have it, if the config asks. Its attention also serves qwen3_moe",
        files: Only(&["qwen3"]),
        edits: &[
            ("struct Qwen3Attention {", "struct Qwen3Attention { pub(crate) window: Option<usize>,"),
            ("rotary_emb, kv_cache,", "rotary_emb, kv_cache, window: None,"),
            ("causal(None)", "causal(self.window)"),
            ("if cfg.use_sliding_window { <...> }", ""),
            ("layers.push( <...> );", "layers.push($1);
                layers[i].self_attn.window = cfg.sliding_window.filter(|_| cfg.use_sliding_window && i >= cfg.max_window_layers);"),
        ],
    },
    Rule {
        reason: "There every layer has the window, if the config asks",
        files: Only(&["qwen3_moe"]),
        edits: &[("let self_attn = <...> ;", "let mut self_attn = $1;
            self_attn.window = cfg.sliding_window.filter(|_| cfg.use_sliding_window);")],
    },
    Rule {
        reason: "The mask is a key too wide. Its cache has the right size",
        files: Only(&["gemma4/text"]),
        edits: &[("j + sliding_window < i", "j + sliding_window <= i")],
    },
    Rule {
        reason: "Stock reads the window and never uses it",
        files: Only(&["recurrent_gemma"]),
        edits: &[
            ("struct SdpaAttention {", "struct SdpaAttention { window: usize,"),
            ("kv_cache: None,", "kv_cache: None, window: cfg.attention_window_size,"),
            ("let attention_mask = if seq_len <= 1 { <...> };", "let attention_mask: Option<Tensor> = None;"),
            ("let key_states = self.repeat_kv <...> self.o_proj.forward(&xs)", "crate::mend::causal(Some(self.window)).mended_attend(&query_states, &key_states, &value_states)?.apply(&self.o_proj)"),
        ],
    },
    Rule {
        reason: "Stock leaves the cache open. The config's window has a half on each side of the query",
        files: Only(&["based"]),
        edits: &[
            ("struct SlidingWindowAttention {", "struct SlidingWindowAttention { window: usize,"),
            ("kv_cache: None,", "kv_cache: None, window: cfg.swa.window_size / 2 + 1,"),
            ("let attention_mask = if seq_len <= 1 { <...> };", "let attention_mask: Option<Tensor> = None;"),
            ("let scale = 1f64 <...> .apply(&self.out_proj)", "let out = crate::mend::causal(Some(self.window)).mended_attend(&q, &k, &v)?.apply(&self.out_proj)"),
        ],
    },
];
