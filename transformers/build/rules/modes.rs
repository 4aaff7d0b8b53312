//! What `training` and `evaluating` change in every model.

use super::Files::{AllBut, Only};
use super::{ALL, Rule};

pub const RULES: &[Rule] = &[
    Rule {
        reason: "BatchNorm is fixed in evaluation mode. VGG has a flag of its own",
        files: AllBut(&["vgg"]),
        edits: &[(".apply_t(", ".mended_apply_t(")],
    },
    Rule {
        reason: "The same",
        files: Only(&["segformer"]),
        edits: &[(
            "forward_t(&hidden_states, false)",
            "forward_t(&hidden_states, crate::mend::is_training())",
        )],
    },
    Rule {
        reason: "Only the last position has logits. For these two, that position is the result",
        files: AllBut(&["csm", "siglip"]),
        edits: &[
            (".narrow(1, <name> - 1, 1)", ".mended_last($1)"),
            (".i((.., seq_len - 1, ..))", ".mended_last_squeezed(seq_len)"),
            ("xs.i(seq_len - 1)", "xs.transpose(0, 1)?.mended_last_squeezed(seq_len)"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["t5"]),
        edits: &[(
            ".narrow(1, decoder_output <...> .squeeze(1)",
            ".mended_last_squeezed(decoder_output.dim(1)?)",
        )],
    },
    Rule {
        reason: "Its head must then take all positions",
        files: Only(&["mpt"]),
        edits: &[(".matmul(&self.wte", ".broadcast_matmul(&self.wte")],
    },
    Rule {
        reason: "A loss needs logits, not probabilities",
        files: Only(&["modernbert"]),
        edits: &[(
            "softmax(&xs, D::Minus1)",
            "if crate::mend::keeps_state() { softmax(&xs, D::Minus1) } else { Ok(xs) }",
        )],
    },
    Rule {
        reason: "Keys and values are kept between calls",
        files: ALL,
        edits: &[
            (".append(&k", ".mended_append(&k"),
            ("&self.kv_cache {", "crate::mend::recall(&self.kv_cache) {"),
            ("&cache.kvs[block_idx] {", "crate::mend::recall(&cache.kvs[block_idx]) {"),
            ("self.kv_cache = Some(", "self.kv_cache = crate::mend::keep("),
            ("cache.kvs[block_idx] = Some(", "cache.kvs[block_idx] = crate::mend::keep("),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["falcon"]),
        edits: &[(
            "&self.blocks[0].self_attention.kv_cache",
            "crate::mend::recall(&self.blocks[0].self_attention.kv_cache)",
        )],
    },
    Rule {
        reason: "So are the inputs of a convolution",
        files: Only(&["lfm2"]),
        edits: &[
            (
                "&cache.conv_states[block_idx] {",
                "crate::mend::recall(&cache.conv_states[block_idx]) {",
            ),
            ("conv_states[block_idx] = Some(", "conv_states[block_idx] = crate::mend::keep("),
        ],
    },
    Rule {
        reason: "So is the position",
        files: Only(&["blip_text"]),
        edits: &[
            (
                "let embedding_output =",
                "self.past_kv_len = crate::mend::kept(self.past_kv_len); let embedding_output =",
            ),
            ("+= seq_len", "+= crate::mend::kept(seq_len)"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["pixtral/llava"]),
        edits: &[
            ("let logits =", "self.pos = crate::mend::kept(self.pos); let logits ="),
            ("+= seq_len", "+= crate::mend::kept(seq_len)"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["mimi/transformer"]),
        edits: &[
            (
                "if let Some(rope) = &self.rope",
                "self.pos = crate::mend::kept(self.pos); if let Some(rope) = &self.rope",
            ),
            ("+= k.dim(2)?", "+= crate::mend::kept(k.dim(2)?)"),
            (
                "let pos = self.layers[0]",
                "if !crate::mend::keeps_state() { self.layers[0].self_attn.kv_cache.reset(); } let pos = self.layers[0]",
            ),
        ],
    },
    Rule {
        reason: "So is the audio, which only the first call takes",
        files: Only(&["voxtral/model"]),
        edits: &[
            (
                "if !cache.audio_processed {",
                "if !cache.audio_processed || !crate::mend::keeps_state() {",
            ),
            ("cache.cached_audio_embeds = Some(", "cache.cached_audio_embeds = crate::mend::keep("),
            ("cache.audio_processed = true", "cache.audio_processed = crate::mend::keeps_state()"),
        ],
    },
    Rule {
        reason: "So is a recurrent state",
        files: Only(&["recurrent_gemma"]),
        edits: &[
            ("self.recurrent_states.as_ref()", "crate::mend::recall(&self.recurrent_states)"),
            ("self.recurrent_states = Some(", "self.recurrent_states = crate::mend::keep("),
            ("self.conv1d_state = Some(", "self.conv1d_state = crate::mend::keep("),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["based"]),
        edits: &[
            (
                "let k = std::cmp::min(3, l); <...> &xs], 2)?;",
                "if crate::mend::keeps_state() { let k = std::cmp::min(3, l); $1 &xs], 2)?; }",
            ),
            (
                "self.k_state = k.sum <...> let aqk",
                "if crate::mend::keeps_state() { self.k_state = k.sum $1 } let aqk",
            ),
        ],
    },
];
