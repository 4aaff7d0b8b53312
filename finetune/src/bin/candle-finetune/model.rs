//! The model to train, with or without adapters.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use candle_core::Tensor;
use candle_finetune::causal_lm::{CausalLm, Pass};
use candle_finetune::data::Example;
use candle_finetune::trainer::Trained;
use candle_fused::no_grad;
use candle_fused::pretrained::{Checkpoint, Lora, LoraConfig, Weights};
use serde::Deserialize;

use crate::job::Job;

/// The most tokens of a sample reply.
const SAMPLE_TOKENS: usize = 48;
/// A model has not learnt its end token if it gives that less than this probability after a simple reply. SmolLM2
/// gives it 1e-10 before its instruction tuning.
const UNTRAINED_PROBABILITY: f64 = 1e-3;

pub struct Model {
    pub network: CausalLm,
    /// The tokens whose rows train beside the adapters.
    pub new_tokens: Vec<u32>,
    weights: Weights,
    lora: Option<Lora<'static>>,
}

impl Model {
    pub fn load(job: &Job, resumed: Option<&Checkpoint>) -> Result<Self> {
        let mut weights = job.base.weights(job.dtype_of_weights(), &job.device)?;
        if job.args.lora.is_none() {
            weights = weights.keep_float(&["*"])?;
        }
        if let Some(kind) = job.args.quantize {
            weights = weights.quantize(kind)?;
            if job.config.has_experts() {
                // A router is small, and its rounding would send tokens to other experts.
                weights = weights.keep_float(&["gate"])?;
            }
        }
        let base = CausalLm::new(&job.config, weights.var_builder())?;
        let is_of_text_layer =
            |key: &&String| key.contains(".layers.") && !key.contains("vision_tower");
        if let Some(key) = weights
            .report()
            .unused
            .iter()
            .filter(is_of_text_layer)
            .find(|key| !key.ends_with("inv_freq"))
        {
            bail!("the files have {key}, which the model of their config.json does not use");
        }
        weights.require_finite()?;
        let Some(rank) = job.args.lora else {
            return Ok(Self { network: base, new_tokens: Vec::new(), weights, lora: None });
        };

        let new_tokens = match resumed {
            Some(resumed) => {
                Option::<Vec<u32>>::deserialize(&resumed.settings["tokens"])?.unwrap_or_default()
            }
            None => untrained_tokens(job, &base)?,
        };
        let mut config = LoraConfig::new(job.config.linear_layers())
            .rank(rank.into())
            .alpha(2.0 * f64::from(rank))
            .for_model(&job.model, "CAUSAL_LM");
        for layer in base.token_layers().iter().filter(|_| !new_tokens.is_empty()) {
            config = config.trainable_tokens(layer, &new_tokens);
        }
        candle_fused::manual_seed(job.args.seed);
        let lora = Lora::new(weights.var_builder(), config)?;
        let network = CausalLm::new(&job.config, lora.var_builder())?;
        Ok(Self { network, new_tokens, weights, lora: Some(lora) })
    }

    pub fn trained(&self) -> Trained<'_> {
        match &self.lora {
            Some(lora) => Trained::Lora(lora, &self.weights),
            None => Trained::Weights(&self.weights),
        }
    }

    pub fn summary(&self, job: &Job, parameter_count: usize) -> Result<String> {
        let place = if job.device.is_cpu() { "the CPU" } else { "a GPU" };
        let mut text =
            format!("training {:.1} million weights on {place}", parameter_count as f64 / 1e6);
        if job.group.size() > 1 {
            text += &format!(", in {} processes", job.group.size());
        }
        if job.args.quantize.is_some() && job.base.is_quantized() {
            text += "\nthe file's quantized matrices keep their types, whatever --quantize says";
        }
        if !self.new_tokens.is_empty() {
            let tokens = job.encoder.decode(&self.new_tokens)?;
            text += &format!(
                "\nthe model has not learnt to end a turn, so the embeddings of {tokens:?} train too"
            );
        }
        Ok(text)
    }

    /// The end of an example's prompt, and how the model goes on. Quotes keep control characters off the terminal.
    pub fn sample(&self, Job { held_out, training, encoder, .. }: &Job) -> Result<String> {
        let example =
            held_out.examples().chain(training.examples()).next().context("there is no example")?;
        let (tokens, unlabelled) =
            (example.tokens(), example.labels().iter().take_while(|&&label| label < 0).count());
        // In plain text every token counts.
        let prompt =
            &tokens[..if unlabelled > 1 { unlabelled } else { tokens.len().div_ceil(2).min(24) }];
        let reply = self.network.generate(prompt, SAMPLE_TOKENS, encoder.stops())?;
        let shown = &prompt[prompt.len().saturating_sub(24)..];
        Ok(format!("{:?} -> {:?}", encoder.decode(shown)?, encoder.decode(&reply)?))
    }
}

/// The special tokens of the chats, if the model does not know the one that ends a turn. A base model has never
/// seen them, and adapters cannot make a frozen head tell one untrained token from the next.
fn untrained_tokens(job: &Job, base: &CausalLm) -> Result<Vec<u32>> {
    if !job.training.findings.formats.keys().any(|format| format.starts_with("chats")) {
        return Ok(Vec::new());
    }
    let tokens = job.encoder.simple_chat(job.config.max_length());
    let is_known =
        |tokens: &Vec<u32>| tokens.iter().all(|&id| (id as usize) < job.config.vocab_size());
    let Some(tokens) = tokens.filter(is_known) else { return Ok(Vec::new()) };
    let (last, ids) = (tokens.len() - 1, Tensor::new(&tokens[..], &job.device)?.unsqueeze(0)?);
    let log_prob = no_grad(|| {
        let hidden = base.hidden_states(&ids.narrow(1, 0, last)?, Pass::default())?;
        base.log_probs(&hidden.narrow(1, last - 1, 1)?, &ids.narrow(1, last, 1)?)
    })?;
    // Averaged, so that all ranks decide alike.
    let [total] = job.group.sum([log_prob.sum_all()?.to_scalar::<f32>()?.into()])?;
    if total / job.group.size() as f64 >= UNTRAINED_PROBABILITY.ln() {
        return Ok(Vec::new());
    }
    let all = job.training.examples().flat_map(Example::tokens);
    let is_special = |&token: &u32| {
        job.encoder.is_added(token)
            && job.encoder.decode(&[token]).is_ok_and(|text| !text.trim().is_empty())
    };
    let mut distinct = BTreeSet::new();
    distinct.extend(all);
    Ok(distinct.into_iter().filter(is_special).collect())
}
