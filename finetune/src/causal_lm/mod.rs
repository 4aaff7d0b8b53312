//! One decoder for every supported language model, which its `config.json` sets up.

mod attention;
mod config;
mod experts;
mod family;
mod generating;
mod head;
mod layer;
mod mlp;
mod norm;
mod pass;
mod rotary;
mod sampling;
mod sizes;

use std::sync::Arc;

use candle_core::{DType, Device, Module, Result, Tensor, bail};
use candle_fused::pretrained::{Architecture, tied_weight};
use candle_fused::{Embedding, Linear, VarBuilder, checkpoint, init, ops, seeded};
pub use config::Config;
use family::Family;
pub use generating::Seen;
use head::{Head, Labelled};
use layer::Layer;
use norm::Norm;
pub use pass::{Cache, Pass};
pub use sampling::{Sampler, Sampling};

use crate::precision::is_mixed;

/// A model that predicts the next token. Dropout acts inside [`candle_fused::training`].
///
/// ```no_run
/// use candle_core::{DType, Device, Tensor};
/// use candle_finetune::causal_lm::{CausalLm, Config, Pass};
/// use candle_fused::pretrained::Weights;
///
/// let weights = Weights::open("my-model", DType::F32, &Device::Cpu)?;
/// let model = CausalLm::new(&Config::read("my-model")?, weights.var_builder())?;
/// let reply = model.generate(&[1, 504], 20, &[2])?;
///
/// let inputs = Tensor::new(&[[1u32, 504, 2644]], &Device::Cpu)?;
/// let targets = Tensor::new(&[[-100i64, 2644, 2]], &Device::Cpu)?;
/// let hidden = model.hidden_states(&inputs, Pass::default())?;
/// let log_probs = model.log_probs(&hidden, &targets)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct CausalLm {
    config: Config,
    embedding: Embedding,
    layers: Vec<Arc<Layer>>,
    norm: Norm,
    head: Head,
}

impl CausalLm {
    /// Builds the model from weights under transformers' names.
    pub fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let (architecture, body, head) = names(config, &vb);
        architecture.declare(&vb);
        let body = vb.pp(body);
        let mut embedding = candle_fused::embedding(
            config.vocab_size,
            config.hidden_size,
            body.pp("embed_tokens"),
        )?;
        if let Some(row) = config.padding_row {
            embedding = embedding.with_padding_idx(row);
        }
        let mut layers = Vec::new();
        for (at, &layer) in config.layers.iter().enumerate() {
            layers.push(Arc::new(Layer::new(config, layer, body.pp("layers").pp(at))?));
        }
        let table = embedding.embeddings();
        let head = match config.is_tied {
            true => tied_weight(table, &vb, head)?,
            false => seeded(vb.clone()).get_with_hints(
                table.shape(),
                head,
                init::DEFAULT_KAIMING_NORMAL,
            )?,
        };
        Ok(Self {
            config: config.clone(),
            embedding,
            layers,
            norm: Norm::new(config, config.hidden_size, body.pp("norm"))?,
            head: Head { layer: Linear::new(head, None), cap: config.logit_cap },
        })
    }

    /// The output of the last norm for `ids` of shape `[batch, positions]`, as `[batch, positions, features]`.
    pub fn hidden_states(&self, ids: &Tensor, pass: Pass) -> Result<Tensor> {
        let [batch @ (1..), length @ (1..)] = *ids.dims() else {
            bail!("CausalLm: the ids have shape {:?}, expected [batch, positions]", ids.dims())
        };
        if pass.checkpoint_layers && pass.cache.is_some() {
            bail!("CausalLm: the pass has a cache and checkpoint_layers, expected one of the two")
        }
        let (positions, dims) = pass.positions(batch, length, self.config.max_length())?;
        let mask = pass.visible_keys(batch, length)?;
        let mut x = self.embedding.forward(ids)?;
        let dtype = x.dtype();
        if is_mixed(&x) {
            x = ops::to_dtype(&x, DType::F32)?;
        }
        if self.config.family.is_gemma() {
            x = (x * (self.config.hidden_size as f64).sqrt())?;
        }
        let angles = self.config.rotaries.iter().map(|rotary| rotary.angles(&positions, &dims, &x));
        let angles = angles.collect::<Result<Vec<_>>>()?;

        // A copy, so that an error leaves the cache as it was.
        let mut pasts = pass.cache.as_ref().map(|cache| cache.layers.clone());
        pasts.iter_mut().for_each(|pasts| pasts.resize(self.layers.len(), None));
        for (at, layer) in self.layers.iter().enumerate() {
            let angles = self.config.layers[at].rotary.map(|which| &angles[which]);
            x = if pass.checkpoint_layers {
                let (layer, angles, mask) = (Arc::clone(layer), angles.cloned(), mask.clone());
                checkpoint(
                    move |xs| layer.forward(&xs[0], angles.as_ref(), mask.as_ref(), None),
                    &[x],
                )?
            } else {
                layer.forward(
                    &x,
                    angles,
                    mask.as_ref(),
                    pasts.as_mut().map(|pasts| &mut pasts[at]),
                )?
            };
        }
        let hidden = ops::to_dtype(&x, dtype)?.apply(&self.norm)?;
        if let Some((cache, layers)) = pass.cache.zip(pasts) {
            *cache = Cache { layers, len: cache.len + length };
        }
        Ok(hidden)
    }

    /// The logits of these hidden states, in f32 or f64.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        self.head.logits(hidden)
    }

    /// The log-probability of each of `targets` after its hidden state, and 0 for a target of -100. It is in
    /// f32 or f64, and never holds all the logits.
    pub fn log_probs(&self, hidden: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.head.losses(hidden, targets)?.neg()
    }

    /// The mean loss of `targets` after `inputs`, both `[batch, positions]`, in f32 or f64. A target of -100
    /// does not count, so padding on the right needs no mask.
    pub fn loss(
        &self,
        inputs: &Tensor,
        targets: &Tensor,
        checkpoint_layers: bool,
    ) -> Result<Tensor> {
        // Before the forward, which a GPU would otherwise have to finish first.
        let labelled = Labelled::of(targets)?;
        let hidden = self.hidden_states(inputs, Pass { checkpoint_layers, ..Pass::default() })?;
        if targets.dims() != inputs.dims() {
            bail!(
                "CausalLm: the targets have shape {:?}, expected {:?}",
                targets.dims(),
                inputs.dims()
            )
        }
        self.head.mean_loss(&hidden, &labelled)
    }

    /// Where the weights are.
    pub fn device(&self) -> &Device {
        self.embedding.embeddings().device()
    }

    /// The layers to name in [`trainable_tokens`](candle_fused::pretrained::LoraConfig::trainable_tokens), so
    /// that a LoRA on these weights learns to read and to write a token.
    pub fn token_layers(&self) -> &'static [&'static str] {
        let is_shared = self.head.layer.weight().id() == self.embedding.embeddings().id();
        match (self.config.is_tied, is_shared) {
            (true, true) => &["embed_tokens"],
            // With rows in the table, PEFT would go by the config, and put the table in this head's place.
            (true, false) => &["lm_head"],
            (false, _) => &["embed_tokens", "lm_head"],
        }
    }
}

/// An error if one of these keys, which a model's files have and the model has not read, is of one of its layers.
/// Files with more layers or biases than their config would otherwise lose those in silence.
pub fn require_no_unused_layers<'a>(unused: impl IntoIterator<Item = &'a String>) -> Result<()> {
    let matters = |key: &&String| {
        key.contains(".layers.") && !key.contains("vision_tower") && !key.ends_with("inv_freq")
    };
    match unused.into_iter().find(matters) {
        Some(key) => {
            bail!(
                "the weights include {key}, which the model in config.json does not use; check that the config belongs to these weights"
            )
        }
        None => Ok(()),
    }
}

/// The model's class, the prefix of its body's keys, and the key of its head.
fn names(config: &Config, vb: &VarBuilder) -> (Architecture, &'static str, &'static str) {
    let class = Architecture::new(config.class);
    if config.family != Family::Gemma3WithVision {
        return (class, "model", "lm_head.weight");
    }
    // The vision tower has layers of the same short names, which PEFT must leave alone.
    let class = class.not_adapted(&["vision_tower"]);
    if vb.contains_tensor("model.language_model.embed_tokens.weight") {
        return (class, "model.language_model", "lm_head.weight");
    }
    let in_memory =
        [["language_model.model.", "model.language_model."], ["language_model.lm_head", "lm_head"]];
    (class.renamed(&in_memory), "language_model.model", "language_model.lm_head.weight")
}
