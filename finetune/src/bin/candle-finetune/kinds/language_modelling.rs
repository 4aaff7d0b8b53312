//! Text and chats, for a decoder.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use candle_core::Tensor;
use candle_finetune::causal_lm::{CausalLm, Config, Pass};
use candle_finetune::data::{Batches, Dataset, Encoder, Example, Files};
use candle_finetune::tasks;
use candle_finetune::trainer::Task;
use candle_fused::pretrained::Weights;
use candle_fused::{VarBuilder, no_grad};
use serde_json::{Value, json};

use super::{Kind, Lesson, NewTokens, Passes};
use crate::examples::{Examples, Item};
use crate::model::Model;
use crate::profile::{Profile, Shape};
use crate::setup::Setup;
use crate::text::{in_margin, marked};

/// The most tokens and lines of a sample reply.
const SAMPLE_TOKENS: usize = 48;
const SAMPLE_LINES: usize = 6;
/// A model has not learnt its end token if it gives that less than this probability after a simple reply. SmolLM2
/// gives it 1e-10 before its instruction tuning.
const UNTRAINED_PROBABILITY: f64 = 1e-3;

pub struct LanguageModelling {
    config: Config,
    shape: Shape,
    pub encoder: Encoder,
}

impl Kind for LanguageModelling {
    const PROFILE: Profile = Profile {
        name: "language modelling",
        peft_task: "CAUSAL_LM",
        is_decoder: true,
        saves_base: false,
        has_reference: false,
        learning_rate: 1e-4,
        lora_learning_rate: 5e-4,
        batch_size: 8,
        tokens_per_pass: 2048,
        least_steps: 0,
        held_out_share: 0.05,
        held_out_counts: 1..=200,
    };
    type Data = Dataset;
    type Network = CausalLm;

    fn new(setup: &Setup) -> Result<Self> {
        let config = Config::read(setup.source.base.folder())?;
        let encoder = setup.source.encoder(setup.chat_template.as_deref(), &setup.date)?;
        let shape = Shape {
            footprint: config.footprint(),
            linear_layers: config.linear_layers(),
            max_length: config.max_length().min(setup.max_length),
        };
        Ok(Self { config, shape, encoder })
    }

    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn read(&mut self, files: &Files, setup: &Setup) -> Result<Dataset> {
        Dataset::read_files(files, &self.encoder, self.shape.max_length, setup.skips_refused)
    }

    fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.encoder.decode(tokens)
    }

    fn shown(&self, item: &Item, is_shortened: bool) -> Result<String> {
        marked(&self.encoder, item.texts[0], is_shortened)
    }

    fn as_json(items: &[Item]) -> Value {
        let examples = || items.iter().map(|item| item.texts[0]);
        let ids: Vec<_> = examples().map(Example::tokens).collect();
        let labels: Vec<_> = examples().map(Example::labels).collect();
        json!({ "input_ids": ids, "labels": labels })
    }

    fn prepare(&self, weights: Weights) -> Result<Weights> {
        Ok(self.config.with_float_routers(weights)?)
    }

    fn build(&self, vb: VarBuilder) -> Result<CausalLm> {
        Ok(CausalLm::new(&self.config, vb)?)
    }

    fn task<'a>(
        lesson: &'a Lesson<Self>,
        model: &'a Model<Self::Network>,
        setup: &Setup,
        passes: Passes,
    ) -> Result<impl Task + use<'a>> {
        Ok(tasks::LanguageModelling {
            model: &model.network,
            encoder: &lesson.kind.encoder,
            batches: Batches::new(&lesson.training, setup.batch_size(&Self::PROFILE), setup.seed),
            held_out: &lesson.held_out,
            tokens_per_pass: passes.tokens_per_pass,
            checkpoint_layers: passes.checkpoints_layers,
        })
    }

    /// The special tokens of the chats, if the model does not know the one that ends a turn. A base model has never
    /// seen them, and adapters cannot make a frozen head tell one untrained token from the next.
    fn new_tokens(lesson: &Lesson<Self>, base: &CausalLm, setup: &Setup) -> Result<NewTokens> {
        let (encoder, layers) = (&lesson.kind.encoder, base.token_layers());
        if let Some(ids) = setup.resumed_setting("tokens") {
            return Ok(NewTokens {
                ids: serde_json::from_value::<Option<_>>(ids)?.unwrap_or_default(),
                layers,
            });
        }
        if !lesson.training.has_chats() || lesson.kind.ends_its_turns(base, setup)? {
            return Ok(NewTokens::default());
        }
        let is_special = |&token: &u32| {
            encoder.is_added(token)
                && encoder.decode(&[token]).is_ok_and(|text| !text.trim().is_empty())
        };
        let mut distinct = BTreeSet::new();
        distinct.extend(lesson.training.examples().flat_map(Example::tokens));
        Ok(NewTokens { ids: distinct.into_iter().filter(is_special).collect(), layers })
    }

    fn sample(lesson: &Lesson<Self>, network: &CausalLm) -> Result<Option<String>> {
        lesson.kind.reply_to(lesson.held_out.items().chain(lesson.training.items()), network)
    }
}

impl LanguageModelling {
    /// The first example's prompt, and the model's reply to it.
    pub fn reply_to<'a>(
        &self,
        mut items: impl Iterator<Item = Item<'a>>,
        network: &CausalLm,
    ) -> Result<Option<String>> {
        let example = items.next().context("there is no example")?.texts[0];
        let (tokens, unlabelled) =
            (example.tokens(), example.labels().iter().take_while(|&&label| label < 0).count());
        // In plain text every token counts.
        let prompt =
            &tokens[..if unlabelled > 1 { unlabelled } else { tokens.len().div_ceil(2).min(24) }];
        let reply = network.generate(prompt, SAMPLE_TOKENS, self.encoder.stops())?;
        let text = self.decode(&reply)?;
        let mut shown = Vec::from_iter(text.lines().take(SAMPLE_LINES)).join("\n");
        if reply.len() == SAMPLE_TOKENS || text.lines().count() > SAMPLE_LINES {
            shown += " …";
        } else if shown.is_empty() {
            shown += "(empty)";
        }
        let [prompt, reply] = [self.decode(prompt)?, shown].map(|text| in_margin(&text, true));
        Ok(Some(format!("  prompt:\n{prompt}\n  reply:\n{reply}")))
    }

    /// Also true if the template has no token to tell by.
    fn ends_its_turns(&self, base: &CausalLm, setup: &Setup) -> Result<bool> {
        let tokens = self.encoder.simple_chat(self.config.max_length());
        let is_known =
            |tokens: &Vec<u32>| tokens.iter().all(|&id| (id as usize) < self.config.vocab_size());
        let Some(tokens) = tokens.filter(is_known) else { return Ok(true) };
        let (last, ids) =
            (tokens.len() - 1, Tensor::new(&tokens[..], &setup.device)?.unsqueeze(0)?);
        let log_prob = no_grad(|| {
            let hidden = base.hidden_states(&ids.narrow(1, 0, last)?, Pass::default())?;
            base.log_probs(&hidden.narrow(1, last - 1, 1)?, &ids.narrow(1, last, 1)?)
        })?;
        // Averaged, so that all ranks decide alike.
        let [total] = setup.group.sum([log_prob.sum_all()?.to_scalar::<f32>()?.into()])?;
        Ok(total / setup.group.size() as f64 >= UNTRAINED_PROBABILITY.ln())
    }
}
