//! One encoder for BERT, RoBERTa, XLM-R, DistilBERT and MPNet, which its `config.json` sets up, with a classifier
//! and an embedder on top of it.

mod classifier;
mod config;
mod embedder;
mod embeddings;
mod family;
mod layer;
mod pooling;
mod relative_bias;
mod sentence_files;
mod texts;

use std::sync::Arc;

use candle_core::{Device, Result, Tensor, bail};
use candle_fused::ops::Sdpa;
use candle_fused::{Embedding, VarBuilder, checkpoint, embedding};
pub use classifier::Classifier;
pub use config::Config;
pub use embedder::Embedder;
use embeddings::Embeddings;
pub(crate) use family::Family;
use layer::Layer;
use relative_bias::relative_bias;
pub use sentence_files::SentenceConfig;
pub use texts::Texts;

/// A model that gives each token a hidden state. The texts of a batch lie end to end, so it computes no padding.
/// Dropout acts inside [`candle_fused::training`].
///
/// ```no_run
/// use candle_core::{DType, Device};
/// use candle_finetune::text_encoder::{Config, TextEncoder, Texts};
/// use candle_fused::pretrained::Weights;
///
/// let weights = Weights::open("my-model", DType::F32, &Device::Cpu)?;
/// let model = TextEncoder::new(&Config::read("my-model")?, weights.var_builder())?;
/// let texts = Texts::from_iter([&[101, 7592, 102][..], &[101, 2204, 2851, 102]]);
/// assert_eq!(model.hidden_states(&texts, false)?.dim(0)?, 7);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct TextEncoder {
    config: Config,
    embeddings: Embeddings,
    layers: Vec<Arc<Layer>>,
    relative_positions: Option<Embedding>,
}

impl TextEncoder {
    /// Builds the model from weights under transformers' names, with or without a prefix such as `bert`.
    pub fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let prefixed = vb.pp(config.family.prefix());
        let has_prefix = prefixed.contains_tensor("embeddings.word_embeddings.weight");
        Self::at(config, if has_prefix { prefixed } else { vb })
    }

    fn at(config: &Config, vb: VarBuilder) -> Result<Self> {
        let stack = vb.pp(config.family.layer_names().stack);
        let layers = (0..config.layers).map(|at| Layer::new(config, stack.pp(at)).map(Arc::new));
        let of_distances =
            |rows: usize| embedding(rows, config.heads, vb.pp("encoder.relative_attention_bias"));
        let encoder = Self {
            config: config.clone(),
            embeddings: Embeddings::new(config, vb.pp("embeddings"))?,
            layers: layers.collect::<Result<_>>()?,
            relative_positions: config.relative_rows.map(of_distances).transpose()?,
        };
        let first_linear = config.linear_layers()[0];
        if stack.pp(config.layers).contains_tensor(&format!("{first_linear}.weight")) {
            bail!("the weights have more layers than the {} in config.json", config.layers)
        }
        Ok(encoder)
    }

    /// The last layer's output, as `[tokens, features]`. With `checkpoint_layers`, it keeps only the input of
    /// each layer, and runs the layer again in backward.
    pub fn hidden_states(&self, texts: &Texts, checkpoint_layers: bool) -> Result<Tensor> {
        self.states(texts, None, checkpoint_layers)
    }

    /// That of each text's first token, as `[texts, features]`. The last layer then skips most of its work.
    pub fn first_states(&self, texts: &Texts, checkpoint_layers: bool) -> Result<Tensor> {
        let rows = texts.rows(|span| span.start, self.device())?.unsqueeze(0)?;
        self.states(texts, Some(rows), checkpoint_layers)
    }

    /// Where the weights are.
    pub fn device(&self) -> &Device {
        self.embeddings.words.embeddings().device()
    }

    fn states(
        &self,
        texts: &Texts,
        rows: Option<Tensor>,
        checkpoint_layers: bool,
    ) -> Result<Tensor> {
        let (lengths, limit) = (texts.lengths(), self.config.max_length());
        let longest = lengths.iter().copied().max().unwrap_or(0);
        if lengths.contains(&0) || !(1..=limit).contains(&longest) {
            bail!("TextEncoder: expected one or more texts, each of 1 to {limit} tokens")
        }
        let mut x = self.embeddings.forward(texts)?;
        let bias = self.relative_positions.as_ref().map(|table| relative_bias(table, longest));
        let bias = bias.transpose()?;
        let attention =
            Sdpa::new().sequences(lengths).dropout(layer::dropped(self.config.attention_dropout));
        for (number, layer) in (1..).zip(&self.layers) {
            let (layer, attention) = (Arc::clone(layer), attention.clone());
            let rows = rows.clone().filter(|_| number == self.layers.len());
            let forward = move |inputs: &[Tensor]| {
                layer.forward(&inputs[0], &attention.clone().bias(inputs.get(1)), rows.as_ref())
            };
            let inputs = Vec::from_iter([x].into_iter().chain(bias.clone()));
            x = if checkpoint_layers { checkpoint(forward, &inputs)? } else { forward(&inputs)? };
        }
        x.squeeze(0)
    }
}
