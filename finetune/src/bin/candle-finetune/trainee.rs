//! The model and its optimizer.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::DType;
use candle_finetune::causal_lm::CausalLm;
use candle_finetune::data::{Batch, Example};
use candle_fused::distributed::Group;
use candle_fused::pretrained::{Checkpoint, Checkpoints, Lora, LoraConfig, Weights};
use candle_fused::{AdamW, Optimizer, ParamsAdamW, RngState, VarMap, gather_checks, no_grad};
use candle_fused::{evaluating, training};
use serde_json::{Value, json};

use crate::args::Precision;
use crate::job::{Job, SAMPLE_TOKENS};
use crate::report::Step;

const OPTIMIZER_FILE: &str = "optimizer.safetensors";

pub struct Trainee<'a> {
    job: &'a Job<'a>,
    model: CausalLm,
    weights: Weights,
    lora: Option<Lora<'static>>,
    /// Every weight, or with LoRA the adapters alone.
    vars: VarMap,
    optimizer: AdamW,
}

impl<'a> Trainee<'a> {
    pub fn load(job: &'a Job, resumed: Option<&Checkpoint>) -> Result<Self> {
        let args = job.args;
        if !job.device.is_cpu() {
            candle_fused::keep_freed_memory();
        }
        candle_fused::manual_seed(args.seed);
        let dtype = if job.precision == Precision::Bf16 { DType::BF16 } else { DType::F32 };
        let weights = Weights::open(&job.folder, dtype, &job.device)?;
        let adapt = |rank: u16| {
            let config = LoraConfig::new(job.config.linear_layers())
                .rank(rank.into())
                .alpha(2.0 * f64::from(rank));
            Lora::new(weights.var_builder(), config.for_model(&job.model, "CAUSAL_LM"))
        };
        let lora = args.lora.map(adapt).transpose()?;
        let model = CausalLm::new(
            &job.config,
            lora.as_ref().map_or(weights.var_builder(), Lora::var_builder),
        )?;
        let unused = weights.report().unused;
        if let Some(key) =
            unused.iter().find(|key| key.contains(".layers.") && !key.ends_with("inv_freq"))
        {
            anyhow::bail!(
                "the files have {key}, which the model of their config.json does not use"
            );
        }
        weights.require_same(job.group)?;
        let mut vars =
            lora.as_ref().map_or_else(|| weights.trainable(), Lora::trainable_as_saved)?;
        // Before `across`, so that every rank goes on from the weights of rank 0.
        if let Some(Checkpoint { path, .. }) = resumed {
            let file = path.join(if lora.is_some() {
                "adapter_model.safetensors"
            } else {
                "model.safetensors"
            });
            vars.load(&file).with_context(|| format!("cannot resume from {}", file.display()))?;
        }

        let params =
            ParamsAdamW { lr: args.lr(), weight_decay: args.weight_decay, ..Default::default() };
        let mut optimizer = AdamW::new(vars.all_vars(), params.clone())?.with_max_norm(1.0)?;
        let norms_and_biases = vars.all_vars().into_iter().filter(|var| var.rank() < 2).collect();
        optimizer.add_group(norms_and_biases, ParamsAdamW { weight_decay: 0.0, ..params })?;
        optimizer = optimizer.across(job.group, &vars)?.with_split_state();
        if args.eight_bit_moments {
            optimizer = optimizer.with_8_bit_moments();
        }
        if let Some(Checkpoint { path, .. }) = resumed {
            optimizer.load(&vars, path.join(OPTIMIZER_FILE))?;
        }
        // After the load, since a resumed run may have more steps.
        let optimizer = optimizer.with_schedule(job.schedule())?;
        Ok(Self { job, model, weights, lora, vars, optimizer })
    }

    pub fn summary(&self) -> String {
        let count: usize = self.vars.all_vars().iter().map(|var| var.elem_count()).sum();
        let place = if self.job.device.is_cpu() { "the CPU" } else { "a GPU" };
        let ranks = if self.job.group.size() > 1 {
            format!(", in {} processes", self.job.group.size())
        } else {
            String::new()
        };
        format!("training {:.1} million weights on {place}{ranks}", count as f64 / 1e6)
    }

    pub fn step(&mut self, step: usize, batches: Vec<Vec<Example>>) -> Result<Step> {
        let (started, learning_rate) = (Instant::now(), self.optimizer.scheduled_learning_rate());
        // Dropout then depends on the step alone, and a checkpoint need not hold the stream.
        let group = self.job.group;
        group.manual_seed(self.job.args.seed);
        candle_fused::set_rng_state(RngState {
            draws: (step as u64) << 32,
            ..candle_fused::rng_state()
        });
        let parts: Vec<Batch> = batches
            .into_iter()
            .flat_map(|batch| parts(self.job, batch))
            .collect::<candle_core::Result<_>>()?;
        let mut mean = Mean::default();
        for part in &parts {
            let loss = gather_checks(|| {
                let loss = training(|| self.loss(part, self.job.args.checkpointing))?;
                match (parts.len(), group.size()) {
                    (1, 1) => self.optimizer.backward_step(&loss)?,
                    _ => self.optimizer.accumulate(&loss, part.counted)?,
                }
                Ok(loss)
            })?;
            mean.add(&loss, part)?;
        }
        self.optimizer.step_accumulated()?;
        let gradient_norm = self.optimizer.gradient_norm().unwrap_or_default();
        ensure!(gradient_norm.is_finite(), "the run has diverged at step {step}; try a lower --lr");
        let [tokens] = group.sum([parts.iter().map(|part| part.tokens as f64).sum()])?;
        let (loss, tokens) = (mean.over(group)?.unwrap_or_default(), tokens as usize);
        let seconds = started.elapsed().as_secs_f64();
        Ok(Step { loss, learning_rate, gradient_norm, tokens, seconds })
    }

    /// `None` if nothing is held out.
    pub fn held_out_loss(&mut self) -> Result<Option<f64>> {
        let mut mean = Mean::default();
        for part in parts(self.job, self.job.held_out.examples().collect()) {
            let part = part?;
            mean.add(&no_grad(|| evaluating(|| self.loss(&part, false)))?, &part)?;
        }
        let loss = mean.over(self.job.group)?;
        ensure!(
            loss.is_none_or(f64::is_finite),
            "the run has diverged, and its held-out loss is not finite; try a lower --lr"
        );
        Ok(loss)
    }

    /// The end of an example's prompt, and how the model goes on. Quotes keep control characters off the terminal.
    pub fn sample(&mut self) -> Result<String> {
        let Job { held_out, training, encoder, .. } = self.job;
        let example =
            held_out.examples().chain(training.examples()).next().context("there is no example")?;
        let (tokens, unlabelled) =
            (example.tokens(), example.labels().iter().take_while(|&&label| label < 0).count());
        // In plain text every token counts.
        let prompt =
            &tokens[..if unlabelled > 1 { unlabelled } else { tokens.len().div_ceil(2).min(24) }];
        let reply = self.model.generate(prompt, SAMPLE_TOKENS, encoder.stops())?;
        let shown = &prompt[prompt.len().saturating_sub(24)..];
        Ok(format!("{:?} -> {:?}", encoder.decode(shown)?, encoder.decode(&reply)?))
    }

    pub fn save(&self, checkpoints: &Checkpoints, step: usize) -> Result<PathBuf> {
        let saved = match self.job.group.rank() {
            0 => self.write(checkpoints, step),
            // The others only send their part of the optimizer's state.
            _ => self.optimizer.save(&self.vars, "").map(|()| PathBuf::new()),
        };
        Ok(self.job.group.agree(saved)?)
    }

    fn write(&self, checkpoints: &Checkpoints, step: usize) -> candle_core::Result<PathBuf> {
        checkpoints.save(step, &self.vars, &self.job.settings, |folder| {
            match &self.lora {
                Some(lora) => {
                    lora.save(folder).and_then(|()| self.weights.save_tokenizer(folder))?
                }
                None => self.weights.save(folder)?,
            }
            if let Some(source) = &self.job.chat_template {
                std::fs::write(folder.join("chat_template.jinja"), source)?;
            }
            add_stops(&folder.join("generation_config.json"), self.job.encoder.stops())?;
            self.optimizer.save(&self.vars, folder.join(OPTIMIZER_FILE))
        })
    }

    fn loss(
        &mut self,
        batch: &Batch,
        checkpointing: bool,
    ) -> candle_core::Result<candle_core::Tensor> {
        let products = match self.job.precision {
            Precision::F32 => candle_fused::Precision::Full,
            Precision::Mixed | Precision::Bf16 => candle_fused::Precision::Bf16,
        };
        candle_fused::with_precision(products, || {
            self.model.loss(&batch.inputs, &batch.targets, checkpointing)
        })
    }
}

/// This rank's share of `examples`, in passes.
fn parts<'a>(
    job: &'a Job,
    examples: Vec<Example<'a>>,
) -> impl Iterator<Item = candle_core::Result<Batch>> + 'a {
    let own = examples[job.group.share_of(examples.len())].to_vec();
    Batch::parts(own, job.args.tokens_per_pass.get(), &job.device)
}

/// A loss over several batches.
#[derive(Default)]
struct Mean {
    total: f64,
    counted: f64,
}

impl Mean {
    fn add(&mut self, loss: &candle_core::Tensor, batch: &Batch) -> Result<()> {
        self.total += f64::from(loss.detach().to_dtype(DType::F32)?.to_scalar::<f32>()?)
            * batch.counted as f64;
        self.counted += batch.counted as f64;
        Ok(())
    }

    /// The mean over the batches of all ranks, if there were any.
    fn over(&self, group: &Group) -> Result<Option<f64>> {
        let [total, counted] = group.sum([self.total, self.counted])?;
        Ok((counted > 0.0).then(|| total / counted))
    }
}

/// Makes transformers stop at each token that ends a reply. A base model's file lacks that of its template.
fn add_stops(path: &Path, stops: &[u32]) -> std::io::Result<()> {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    let mut config: serde_json::Map<String, Value> =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
    let known = config.get("eos_token_id").map_or(0, |ids| ids.as_array().map_or(1, Vec::len));
    if stops.len() <= known {
        return Ok(());
    }
    config.insert("eos_token_id".to_owned(), json!(stops));
    // With this key, transformers would take the model's config in its place.
    config.remove("_from_model_config");
    std::fs::write(path, format!("{:#}\n", Value::from(config)))
}
