//! Any supported language model, chosen by its `config.json`.
//!
//! It also follows the keys that the models' own `Config`s lack: rotary scaling, the newer `rope_parameters`,
//! attention dropout, and Llama's head size, biases and activation.

mod config;

use candle::{DType, Device, Result, Tensor, bail};
use candle_nn::loss::CrossEntropy;
use candle_nn::{VarBuilder, no_grad};
pub use config::Config;

use crate::models::{gemma, gemma3, llama, mistral, mixtral, phi3, qwen2, qwen3};
use crate::{Options, evaluating};

/// Maps ids and the number of cached positions to logits.
type Forward = Box<dyn FnMut(&Tensor, usize) -> Result<Tensor>>;

/// A model that predicts the next token.
///
/// ```no_run
/// # use candle::{DType, Device};
/// # use candle_fused_transformers as candle_transformers;
/// use candle_nn::pretrained::Weights;
/// use candle_transformers::causal_lm::{CausalLm, Config};
///
/// let weights = Weights::open("my-model", DType::F32, &Device::Cpu)?;
/// let mut model = CausalLm::new(&Config::read("my-model")?, weights.var_builder())?;
/// let reply = model.generate(&[1, 504], 20, &[2])?;
/// # Ok::<(), candle::Error>(())
/// ```
pub struct CausalLm {
    forward: Forward,
    options: Options,
    device: Device,
    max_length: usize,
}

impl CausalLm {
    /// Builds the model from weights under transformers' names.
    pub fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let (device, dropout) = (vb.device().clone(), config.get("attention_dropout").as_f64());
        Ok(Self {
            forward: config.extras.enter(|| build(config, vb))?,
            options: Options::new().attention_dropout(dropout.unwrap_or(0.0)),
            device,
            max_length: config.max_length(),
        })
    }

    /// The mean loss of `targets` after `inputs`, both `[batch, positions]`. A target of -100 does not count, so
    /// padding on the right needs no mask. Call it inside [`training`](crate::training) or [`evaluating`].
    pub fn loss(
        &mut self,
        inputs: &Tensor,
        targets: &Tensor,
        checkpoint_layers: bool,
    ) -> Result<Tensor> {
        let (_, length) = inputs.dims2()?;
        if length > self.max_length {
            bail!(
                "CausalLm: the inputs have {length} positions, expected at most {}",
                self.max_length
            )
        }
        let options = self.options.clone().checkpoint_layers(checkpoint_layers);
        options.loss(&CrossEntropy::new(), targets, || (self.forward)(inputs, 0))
    }

    /// The likeliest token each time, until one of `stops`, `count` tokens, or the model's limit.
    pub fn generate(&mut self, prompt: &[u32], count: usize, stops: &[u32]) -> Result<Vec<u32>> {
        no_grad(|| {
            // This empties the caches.
            let first = Tensor::zeros((1, 1), DType::U32, &self.device)?;
            evaluating(|| (self.forward)(&first, 0))?;
            let (mut tokens, mut cached) = (prompt.to_vec(), 0);
            while tokens.len() < prompt.len().saturating_add(count).min(self.max_length) {
                let new = Tensor::new(&tokens[cached..], &self.device)?.unsqueeze(0)?;
                let next = (self.forward)(&new, cached)?.flatten_all()?.argmax(0)?.to_scalar()?;
                if stops.contains(&next) {
                    break;
                }
                cached = tokens.len();
                tokens.push(next);
            }
            Ok(tokens.split_off(prompt.len()))
        })
    }
}

fn build(config: &Config, mut vb: VarBuilder) -> Result<Forward> {
    macro_rules! boxed {
        ($model:expr) => {{
            let mut model = $model?;
            Box::new(move |ids, cached| model.forward(ids, cached))
        }};
    }
    // These two always ask for a head of their own.
    if ["mistral", "mixtral"].contains(&config.model_type)
        && config.get("tie_word_embeddings") == true
    {
        vb = vb.rename_f(|key| key.replace("lm_head", "model.embed_tokens"));
    }
    Ok(match config.model_type {
        "llama" => {
            let config = config.parsed::<llama::LlamaConfig>()?.into_config(false);
            let mut cache = llama::Cache::new(true, vb.dtype(), &config, vb.device())?;
            let model = llama::Llama::load(vb, &config)?;
            Box::new(move |ids, cached| model.forward(ids, cached, &mut cache))
        }
        "qwen2" => boxed!(qwen2::ModelForCausalLM::new(&config.parsed()?, vb)),
        "qwen3" => boxed!(qwen3::ModelForCausalLM::new(&config.parsed()?, vb)),
        "mistral" => boxed!(mistral::Model::new(&config.parsed()?, vb)),
        "mixtral" => boxed!(mixtral::Model::new(&config.parsed()?, vb)),
        "gemma" => boxed!(gemma::Model::new(false, &config.parsed()?, vb)),
        "gemma3_text" => boxed!(gemma3::Model::new(false, &config.parsed()?, vb)),
        _ => boxed!(phi3::Model::new(&config.parsed()?, vb)),
    })
}
