//! Fused ops for what lies between the layers. They copy less than Candle's, and keep no input alive.

use super::Files::Only;
use super::Rule;
use crate::pattern::END;

pub const RULES: &[Rule] = &[
    Rule {
        reason: "Residual adds",
        files: Only(&["llama", "modernbert", "clip/text_model", "mobilenetv4", "qwen2", "mistral", "mixtral", "gemma", "gemma3", "phi3"]),
        edits: &[
            ("+ residual)?", ".mended_add(&residual))?"),
        ],
    },
    Rule {
        reason: "Residual adds",
        files: Only(&["qwen2", "mistral", "mixtral", "gemma", "gemma3", "phi3"]),
        edits: &[
            ("residual + xs", "residual.mended_add(&xs)"),
        ],
    },
    Rule {
        reason: "Residual adds",
        files: Only(&["clip/text_model", "convnext"]),
        edits: &[
            ("xs + residual", "xs.mended_add(&residual)"),
        ],
    },
    Rule {
        reason: "Residual adds",
        files: Only(&["qwen3"]),
        edits: &[
            ("+ h)?", ".mended_add(&h))?"),
            ("x + h2", "x.mended_add(&h2)"),
        ],
    },
    Rule {
        reason: "Residual adds",
        files: Only(&["t5", "resnet"]),
        edits: &[
            ("+ ys)?", ".mended_add(&ys))?"),
        ],
    },
    Rule {
        reason: "Residual adds",
        files: Only(&["bert"]),
        edits: &[
            ("+ input_tensor)?", ".mended_add(&input_tensor))?"),
            ("(&input_embeddings + token_type_embeddings)?", "input_embeddings.mended_add(&token_type_embeddings)?"),
        ],
    },
    Rule {
        reason: "Residual adds",
        files: Only(&["distilbert"]),
        edits: &[
            (".broadcast_add(hidden_states)", ".mended_add(hidden_states)"),
            ("(&ffn_output + sa_output)", "ffn_output.mended_add(&sa_output)"),
        ],
    },
    Rule {
        reason: "Residual adds",
        files: Only(&["modernbert"]),
        edits: &[
            ("+ mlp_out)?", ".mended_add(&mlp_out))?"),
        ],
    },
    Rule {
        reason: "Residual adds",
        files: Only(&["vit"]),
        edits: &[
            ("+ xs)?", ".mended_add(&xs))?"),
            ("+ input_tensor", ".mended_add(input_tensor)"),
        ],
    },
    Rule {
        reason: "Residual adds, and the turn from channels to positions",
        files: Only(&["whisper/model"]),
        edits: &[
            ("+ attn)?", ".mended_add(&attn))?"),
            ("(&x + attn <...> ?)?;", "x.mended_add(&attn$1?)?;"),
            ("x + mlp", "x.mended_add(&mlp)"),
            ("= x.transpose(1, 2)?", "= candle_nn::ops::channels_last(&x)?"),
        ],
    },
    Rule {
        reason: "A gated activation is one op",
        files: Only(&["qwen2", "qwen3", "mistral", "mixtral", "gemma", "gemma3"]),
        edits: &[
            ("let lhs = <...> .apply(&self.act_fn)?;", "let lhs = $1;"),
            ("(lhs * rhs)?", "candle_nn::ops::activate_mul(&lhs, &rhs, self.act_fn)?"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["llama"]),
        edits: &[
            ("(candle_nn::ops::silu( <...> )? * <...> )?;", "candle_nn::ops::activate_mul($1, &$2, self.activation)?;"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["phi3"]),
        edits: &[
            ("let gate = up_states <...> act_fn))?;", "let up_states = crate::mend::gated_halves(&up_states, self.act_fn)?;"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["modernbert"]),
        edits: &[
            ("let xs = xs.chunk <...> &xs[1])?", "let xs = crate::mend::gated_halves(&xs, candle_nn::Activation::Gelu)?"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["clip/text_model"]),
        edits: &[
            ("xs * nn::ops::sigmoid(& <...> ?)?,", "nn::ops::activate_mul(&$1?, xs, nn::Activation::Sigmoid),"),
        ],
    },
    Rule {
        reason: "Its norm is composed by hand",
        files: Only(&["gemma", "gemma3"]),
        edits: &[
            ("let x_dtype = <...> + 1.0)?)", "crate::mend::offset_rms_norm(x, &self.weight, self.eps)"),
        ],
    },
    Rule {
        reason: "Its products, norm and gate are composed by hand",
        files: Only(&["t5"]),
        edits: &[
            ("struct Linear { weight: Tensor,", "struct Linear { layer: candle_nn::Linear,"),
            ("Linear { weight, span }", "Linear { layer: candle_nn::Linear::new(weight, None), span }"),
            ("let weight = self.weight <...> xs.matmul(&w)", "crate::mend::in_dtype_of(xs, &self.layer)?.forward(xs)"),
            ("let dtype = xs.dtype(); <...> Ok(xs)", "candle_nn::RmsNorm::new(self.weight.to_dtype(xs.dtype())?, self.variance_epsilon).forward(xs)"),
            ("let hidden_gelu = <...> (&hidden_linear)?", "let xs = candle_nn::ops::activate_mul(&xs.apply(&self.wi_0)?, &xs.apply(&self.wi_1)?, self.act)?"),
        ],
    },
    Rule {
        reason: "BatchNorm and ReLU are one op, and the pool pads by itself",
        files: Only(&["resnet"]),
        edits: &[
            (".apply_t(& <name> , false)? .relu()?", ".mended_norm_relu(&$1)?"),
            (".pad_with_same(D::Minus1 <...> (3, 2)?", ".mended_max_pool2d(candle_nn::Window::new(3, 2).padding(1))?"),
            (".mean(D::Minus1)? .mean(D::Minus1)?", ".mended_image_mean()?.flatten_from(1)?"),
        ],
    },
    Rule {
        reason: "Channels move in one op",
        files: Only(&["convnext"]),
        edits: &[
            (".permute((0, 2, 3, 1))", ".mended_channels_last()"),
            (".permute((0, 3, 1, 2))", ".mended_channels_first()"),
            (".mean(D::Minus2)? .mean(D::Minus1)?", ".mended_image_mean()?.flatten_from(1)?"),
        ],
    },
    Rule {
        reason: "The mean of an image is one op",
        files: Only(&["mobilenetv4"]),
        edits: &[
            (".mean_keepdim(D::Minus1)?.mean_keepdim(D::Minus2)?", ".mended_image_mean()?"),
        ],
    },
    Rule {
        reason: "So is a layer scale",
        files: Only(&["convnext", "mobilenetv4"]),
        edits: &[
            (".broadcast_mul(&g.reshape((1, (), 1, 1))?)", ".mended_scale_channels(g)"),
        ],
    },
    Rule {
        reason: "`Options::loss` needs the layer inside",
        files: Only(&["with_tracing"]),
        edits: &[
            (END, "impl Linear { pub(crate) fn layer(&self) -> &candle_nn::Linear { &self.inner } }"),
        ],
    },
    Rule {
        reason: "A head can give the loss in place of the logits",
        files: Only(&["qwen2", "qwen3", "mistral", "mixtral", "phi3"]),
        edits: &[
            (".apply(&self.lm_head)", ".mended_head(self.lm_head.layer())"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["gemma"]),
        edits: &[
            (".apply(&self.lm_head)", ".mended_head(&self.lm_head)"),
        ],
    },
    Rule {
        reason: "The same, unless the logits are capped",
        files: Only(&["gemma3"]),
        edits: &[
            ("let logits = xs <...> .apply(&self.lm_head)?;", "let hidden = xs $1;
                if self.final_logit_softcapping.is_none() { return hidden.mended_head(&self.lm_head); }
                let logits = hidden.apply(&self.lm_head)?;"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["llama"]),
        edits: &[
            ("self.lm_head.forward(&x)", "x.mended_head(self.lm_head.layer())"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["bert", "distilbert"]),
        edits: &[
            ("self.decoder .forward(& <...> ?)", "$1?.mended_head(self.decoder.layer())"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["modernbert"]),
        edits: &[
            ("= xs.apply(&self.decoder)", "= xs.mended_head(&self.decoder)"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["whisper/model"]),
        edits: &[
            ("let b_size = <...> Ok(logits)", "x.mended_head(&candle_nn::Linear::new(self.head.clone(), None))"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["t5"]),
        edits: &[
            ("sequence_output.matmul( <...> ?)?", "sequence_output.mended_head(&candle_nn::Linear::new(self.shared.embeddings().clone(), None))?"),
            ("lm_head.forward(&sequence_output)", "sequence_output.mended_head(&crate::mend::in_dtype_of(&sequence_output, &lm_head.layer)?)"),
        ],
    },
];
