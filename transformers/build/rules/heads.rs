//! Heads as transformers has them: tied as the config and the files say, and declared for saving.

use super::Files::Only;
use super::Rule;
use crate::pattern::END;

pub const RULES: &[Rule] = &[
    Rule {
        reason: "A head that the config ties has other values if the files have",
        files: Only(&["llama", "qwen3", "phi3", "helium", "olmo", "olmo2", "qwen3_moe", "smol/smollm3"]),
        edits: &[(
            "if cfg.tie_word_embeddings { <...> ( <name> ().clone(), None)",
            r#"if cfg.tie_word_embeddings { $1(candle_nn::pretrained::tied_weight($2(), &vb, "lm_head.weight")?, None)"#,
        )],
    },
    Rule {
        reason: "The config decides, and not whether the files have a head",
        files: Only(&["qwen2"]),
        edits: &[(
            "let lm_head = <...> };",
            "let lm_head = Linear::from_weights(crate::mend::lm_head(base_model.embed_tokens.embeddings(), cfg.tie_word_embeddings, &vb)?, None);",
        )],
    },
    Rule {
        reason: "Stock never ties these",
        files: Only(&["mistral", "mixtral", "qwen2_moe", "stable_lm"]),
        edits: &[(
            "let lm_head = <...> ;",
            "let is_tied = cfg.extras.tie_word_embeddings == Some(true);
            let lm_head = Linear::from_weights(crate::mend::lm_head(embed_tokens.embeddings(), is_tied, &vb)?, None);",
        )],
    },
    Rule {
        reason: "Stock always ties these",
        files: Only(&["gemma", "gemma2", "gemma3", "starcoder2"]),
        edits: &[(
            "let lm_head = <...> ;",
            "let is_tied = cfg.extras.tie_word_embeddings != Some(false);
            let lm_head = candle_nn::Linear::new(crate::mend::lm_head(embed_tokens.embeddings(), is_tied, &vb)?, None);",
        )],
    },
    Rule {
        reason: "The files decide, since transformers calls every T5 tied. Each stack has a name for the table too",
        files: Only(&["t5"]),
        edits: &[
            ("assert!(cfg.is_encoder_decoder);", r#"if !cfg.is_encoder_decoder { candle::bail!("is_encoder_decoder is false, expected true") }"#),
            (
                "shared: shared.clone(),",
                r#"shared: Arc::new(Embedding::from_weights(candle_nn::pretrained::tied_weight(shared.embeddings(), &vb, "embed_tokens.weight")?)?),"#,
            ),
            (
                "let lm_head = if <...> };",
                r#"let weight = crate::mend::t5_head(shared.embeddings(), tie_word_embeddings, &vb)?;
                let lm_head = Some(Linear { layer: candle_nn::Linear::new(weight, None), span: tracing::span!(tracing::Level::TRACE, "linear") });"#,
            ),
        ],
    },
    Rule {
        reason: "Its head lies beside the model",
        files: Only(&["whisper/model"]),
        edits: &[
            ("pub struct TextDecoder {", "pub struct TextDecoder { head: Tensor,"),
            ("Ok(Self { token_embedding,", "let head = token_embedding.embeddings().clone(); Ok(Self { token_embedding, head,"),
            (
                "let decoder = <...> ;",
                r#"let mut decoder = $1; let is_tied = config.extras.tie_word_embeddings != Some(false);
                decoder.head = crate::mend::head_weight(&decoder.head, is_tied, vb, "proj_out.weight")?;"#,
            ),
        ],
    },
    Rule {
        reason: "Stock never ties it. The classifiers are in src/heads/",
        files: Only(&["bert"]),
        edits: &[
            ("pub struct Config {", "pub struct Config { pub tie_word_embeddings: Option<bool>,"),
            ("type_vocab_size: 2,", "type_vocab_size: 2, tie_word_embeddings: None,"),
            ("let decoder = <...> ;", "let decoder = crate::mend::bert_head(config, &vb)?;"),
            (
                r#"let bert = BertModel::load(vb.pp("bert")"#,
                r#"candle_nn::pretrained::Architecture::new("BertForMaskedLM").declare(&vb); let bert = BertModel::load(vb.pp("bert")"#,
            ),
            (END, "pub use crate::heads::bert::*;"),
        ],
    },
    Rule {
        reason: "Stock always ties it",
        files: Only(&["distilbert"]),
        edits: &[
            (
                "let decoder = Linear::from_weights(ws,",
                r#"let is_tied = config.extras.tie_word_embeddings != Some(false);
                let decoder = Linear::from_weights(crate::mend::head_weight(&ws, is_tied, &vb, "vocab_projector.weight")?,"#,
            ),
            (END, "pub use crate::heads::distilbert::*;"),
        ],
    },
    Rule {
        reason: "The same. New heads have transformers' values, and a mean is taken in f32 at least",
        files: Only(&["modernbert"]),
        edits: &[
            (
                "Linear::new(decoder_weights,",
                r#"Linear::new(crate::mend::head_weight(&decoder_weights, config.extras.tie_word_embeddings != Some(false), &vb, "decoder.weight")?,"#,
            ),
            ("impl ModernBertHead { fn load <...> ;", r#"impl ModernBertHead { pub(crate) fn load(vb: VarBuilder, config: &Config) -> Result<Self> {
                let dense = crate::heads::modernbert::dense(config, vb.pp("dense"))?;"#),
            ("let classifier = linear( <...> )?;", r#"let classifier = crate::heads::modernbert::classifier(config, vb.pp("classifier"))?;"#),
            (
                "let model = ModernBert::load(vb.clone(), config)?; let classifier",
                r#"crate::heads::modernbert::declare("Sequence", config, &vb); let model = ModernBert::load(vb.clone(), config)?; let classifier"#,
            ),
            ("let unsqueezed_mask = <...> }", "crate::heads::masked_mean(&output, mask)? }"),
            (END, "pub use crate::heads::modernbert::ModernBertForTokenClassification;"),
        ],
    },
    Rule {
        reason: "The head that predicts tokens has a bias. The one for classes has dropout, and transformers' values",
        files: Only(&["xlm_roberta"]),
        edits: &[
            ("struct XLMRobertaLMHead {", "struct XLMRobertaLMHead { decoder: candle_nn::Linear,"),
            ("impl XLMRobertaLMHead { fn new(", "impl XLMRobertaLMHead { fn new(table: &Tensor, "),
            (
                "Ok(Self { dense, layer_norm })",
                "let is_tied = cfg.extras.tie_word_embeddings != Some(false);
                Ok(Self { dense, layer_norm, decoder: crate::mend::decoder_with_bias(table, is_tied, &vb)? })",
            ),
            ("= XLMRobertaLMHead::new(", "= XLMRobertaLMHead::new(roberta.embeddings.word_embeddings.embeddings(), "),
            ("hidden_states.broadcast_matmul(shared_embeddings)", "hidden_states.mended_head(&self.decoder)"),
            (", shared_embeddings: &Tensor)", ")"),
            ("self.lm_head.forward( <...> ;", "self.lm_head.forward(&hidden_states)?;"),
            ("struct XLMRobertaClassificationHead { <...> }", "struct XLMRobertaClassificationHead { dense: candle_nn::Linear, out_proj: candle_nn::Linear, dropout: f64 }"),
            (
                "fn new(num_labels: usize, cfg: &Config, vb: VarBuilder) -> Result<Self> { let dense <...> out_proj })",
                r#"fn new(num_labels: usize, cfg: &Config, vb: VarBuilder) -> Result<Self> {
                let layer = |outputs, name| crate::heads::linear(cfg.hidden_size, outputs, cfg.extras.deviation(), vb.pp(name));
                Ok(Self { dense: layer(cfg.hidden_size, "dense")?, out_proj: layer(num_labels, "out_proj")?, dropout: crate::heads::xlm_roberta::dropout(cfg) })"#,
            ),
            ("forward(&cls_states)", "forward(&cls_states.mended_dropout(self.dropout)?)"),
            ("hidden_states.tanh()?", "hidden_states.tanh()?.mended_dropout(self.dropout)?"),
            (
                "pub fn new(num_labels: usize, <...> {",
                r#"pub fn new(num_labels: usize, $1 { crate::heads::xlm_roberta::declare("Sequence", num_labels, cfg, &vb);"#,
            ),
            (END, "pub use crate::heads::xlm_roberta::XLMRobertaForTokenClassification;"),
        ],
    },
    Rule {
        reason: "Both classifiers have a bias, and transformers' values",
        files: Only(&["debertav2"]),
        edits: &[
            (
                "let deberta = DebertaV2Model::load(vb.clone(), config)?; let dropout",
                r#"crate::heads::declare_deberta("Token", id2label_len, &vb); let deberta = DebertaV2Model::load(vb.clone(), config)?; let dropout"#,
            ),
            (
                "let deberta = DebertaV2Model::load(vb.clone(), config)?; let pooler",
                r#"crate::heads::declare_deberta("Sequence", id2label_len, &vb); let deberta = DebertaV2Model::load(vb.clone(), config)?; let pooler"#,
            ),
            ("candle_nn::linear_no_bias( config.hidden_size, id2label_len,", "crate::heads::linear(config.hidden_size, id2label_len, config.initializer_range,"),
            ("candle_nn::linear(output_dim, id2label_len,", "crate::heads::linear(output_dim, id2label_len, config.initializer_range,"),
            ("candle_nn::linear( pooler_hidden_size, pooler_hidden_size,", "crate::heads::linear(pooler_hidden_size, pooler_hidden_size, config.initializer_range,"),
        ],
    },
    Rule {
        reason: "transformers has other names for its layers than the files have",
        files: Only(&["vit"]),
        edits: &[(r#"let vb_v = vb.pp("vit");"#, r#"crate::heads::declare_vit(num_labels, &vb); let vb_v = vb.pp("vit");"#)],
    },
    Rule {
        reason: "PyTorch's MultiheadAttention reads that layer's weight, and would pass its adapter by",
        files: Only(&["siglip"]),
        edits: &[(
            "let text_model = TextModel::new(",
            r#"candle_nn::pretrained::Architecture::new("SiglipModel").not_adapted(&["head.attention.out_proj"]).declare(&vb);
            let text_model = TextModel::new("#,
        )],
    },
];
