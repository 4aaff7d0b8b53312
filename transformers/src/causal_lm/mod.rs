//! Any supported language model, chosen by its `config.json`.

mod config;

use candle::{DType, Device, Result, Tensor, bail};
use candle_nn::loss::CrossEntropy;
use candle_nn::{VarBuilder, no_grad};
pub use config::Config;
use config::Family;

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
    device: Device,
    max_length: usize,
}

impl CausalLm {
    /// Builds the model from weights under transformers' names.
    pub fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let device = vb.device().clone();
        Ok(Self { forward: build(&config.family, vb)?, device, max_length: config.max_length() })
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
        let options = Options::new().checkpoint_layers(checkpoint_layers);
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

fn build(family: &Family, vb: VarBuilder) -> Result<Forward> {
    macro_rules! boxed {
        ($model:expr) => {{
            let mut model = $model?;
            Box::new(move |ids, cached| model.forward(ids, cached))
        }};
    }
    Ok(match family {
        Family::Llama(config) => {
            let model = llama::Llama::load(vb.clone(), config)?;
            let mut cache = llama::Cache::new(true, vb.dtype(), config, vb.device())?;
            Box::new(move |ids, cached| model.forward(ids, cached, &mut cache))
        }
        Family::Qwen2(config) => boxed!(qwen2::ModelForCausalLM::new(config, vb)),
        Family::Qwen3(config) => boxed!(qwen3::ModelForCausalLM::new(config, vb)),
        Family::Mistral(config) => boxed!(mistral::Model::new(config, vb)),
        Family::Mixtral(config) => boxed!(mixtral::Model::new(config, vb)),
        Family::Gemma(config) => boxed!(gemma::Model::new(false, config, vb)),
        Family::Gemma3(config) => boxed!(gemma3::Model::new(false, config, vb)),
        Family::Phi3(config) => boxed!(phi3::Model::new(config, vb)),
    })
}
