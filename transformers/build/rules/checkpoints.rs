//! Each layer runs through `options::layer`, which can make it a checkpoint.

use super::Files::Only;
use super::Rule;

pub const RULES: &[Rule] = &[
    Rule {
        reason: "The layer holds its cache",
        files: Only(&["qwen2", "mistral", "mixtral", "gemma", "gemma3", "phi3"]),
        edits: &[
            ("xs = layer.forward(&xs, <...> , seqlen_offset)?", "let mask = ($1).cloned();
                xs = crate::options::layer(layer, &[xs], move |layer, xs| layer.forward(&xs[0], mask.as_ref(), seqlen_offset))?"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["qwen3"]),
        edits: &[
            ("layer.forward(&h, causal.as_ref(), offset)", "crate::options::layer(layer, &[h], move |layer, xs| layer.forward(&xs[0], None, offset))"),
        ],
    },
    Rule {
        reason: "The caller holds the cache",
        files: Only(&["llama"]),
        edits: &[
            ("x = block.forward(&x, <...> )?;", "let block = block.clone(); x = crate::options::layer(cache, &[x], move |cache, xs| block.forward(&xs[0], $1))?;"),
        ],
    },
    Rule {
        reason: "A checkpoint keeps a copy of its layer",
        files: Only(&["distilbert"]),
        edits: &[
            ("struct HiddenActLayer {", "#[derive(Clone)] struct HiddenActLayer {"),
            ("struct MultiHeadSelfAttention {", "#[derive(Clone)] struct MultiHeadSelfAttention {"),
            ("struct FFN {", "#[derive(Clone)] struct FFN {"),
            ("struct TransformerBlock {", "#[derive(Clone)] struct TransformerBlock {"),
        ],
    },
    Rule {
        reason: "The mask is an input",
        files: Only(&["bert", "distilbert"]),
        edits: &[
            ("layer.forward(&hidden_states, attention_mask)", "crate::options::layer(&mut layer.clone(), &[hidden_states, attention_mask.clone()], |layer, xs| layer.forward(&xs[0], &xs[1]))"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["modernbert"]),
        edits: &[
            ("layer.forward(&xs, <...> )?", "crate::options::layer(&mut layer.clone(), &[xs, global_attention_mask.clone()], |layer, xs| layer.forward(&xs[0], &xs[1], &xs[1]))?"),
        ],
    },
    Rule {
        reason: "The bias and the encoder's output are inputs",
        files: Only(&["t5"]),
        edits: &[
            ("(hidden_states, position_bias) = block <...> )? }", "let inputs: Vec<Tensor> = [&hidden_states].into_iter().chain(&position_bias).chain(encoder_hidden_states).cloned().collect();
                hidden_states = crate::options::layer(block, &inputs, |block, xs| Ok(block.forward(&xs[0], xs.get(1), xs.get(2))?.0))? }"),
        ],
    },
    Rule {
        reason: "So is the audio",
        files: Only(&["whisper/model"]),
        edits: &[
            ("block.forward(&x, None, None, flush_kv_cache)", "crate::options::layer(block, &[x], move |block, xs| block.forward(&xs[0], None, None, flush_kv_cache))"),
            ("block.forward(&x, Some(xa), <...> )?", "crate::options::layer(block, &[x, xa.clone(), self.mask.clone()], move |block, xs| block.forward(&xs[0], xs.get(1), xs.get(2), flush_kv_cache))?"),
        ],
    },
    Rule {
        reason: "It has one input",
        files: Only(&["vit"]),
        edits: &[
            ("xs.apply(layer)", "crate::options::layer(&mut layer.clone(), &[xs], |layer, xs| layer.forward(&xs[0]))"),
        ],
    },
    Rule {
        reason: "The mask is a constant",
        files: Only(&["clip/text_model"]),
        edits: &[
            ("xs = layer.forward(&xs, causal_attention_mask)", "let mask = causal_attention_mask.cloned(); xs = crate::options::layer(&mut layer.clone(), &[xs], move |layer, xs| layer.forward(&xs[0], mask.as_ref()))"),
        ],
    },
];
