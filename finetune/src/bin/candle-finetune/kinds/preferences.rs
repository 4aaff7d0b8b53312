//! Chosen and rejected replies, for a decoder.

use anyhow::Result;
use candle_finetune::causal_lm::CausalLm;
use candle_finetune::data::{Example, Files, RowBatches, Table};
use candle_finetune::tasks;
use candle_finetune::trainer::Task;
use candle_fused::VarBuilder;
use candle_fused::pretrained::{Lora, Weights};
use serde_json::{Value, json};

use super::language_modelling::LanguageModelling;
use super::loading::open_weights;
use super::{Kind, Lesson, Passes};
use crate::examples::{Examples, Item};
use crate::model::Model;
use crate::profile::{Profile, Shape};
use crate::setup::Setup;
use crate::start::Start;
use crate::text::marked;

const SIDES: [&str; 2] = ["chosen", "rejected"];

pub struct Preferences {
    decoder: LanguageModelling,
    beta: f64,
    start: Start,
}

impl Kind for Preferences {
    const PROFILE: Profile = Profile {
        name: "preferences",
        learning_rate: 5e-6,
        lora_learning_rate: 5e-5,
        has_reference: true,
        ..LanguageModelling::PROFILE
    };
    type Data = Table;
    type Network = CausalLm;

    fn new(setup: &Setup) -> Result<Self> {
        Ok(Self {
            decoder: LanguageModelling::new(setup)?,
            beta: setup.beta.unwrap_or(0.1),
            start: Start::find(setup)?,
        })
    }

    fn shape(&self) -> &Shape {
        self.decoder.shape()
    }

    fn read(&mut self, files: &Files, setup: &Setup) -> Result<Table> {
        let (encoder, max_length) = (&self.decoder.encoder, self.shape().max_length);
        Table::read_preferences(files, encoder, max_length, setup.skips_refused)
    }

    fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.decoder.decode(tokens)
    }

    fn shown(&self, item: &Item, is_shortened: bool) -> Result<String> {
        let side = |at: usize| marked(&self.decoder.encoder, item.texts[at], is_shortened);
        Ok(format!("  chosen:\n{}\n  rejected:\n{}", side(0)?, side(1)?))
    }

    fn as_json(items: &[Item]) -> Value {
        let mut json = json!({});
        for (at, side) in SIDES.into_iter().enumerate() {
            let examples = || items.iter().map(|item| item.texts[at]);
            json[format!("{side}_input_ids")] = examples().map(Example::tokens).collect();
            json[format!("{side}_labels")] = examples().map(Example::labels).collect();
        }
        json
    }

    fn add_settings(&self, settings: &mut Value) {
        settings["beta"] = self.beta.into();
        settings["reference"] = self.start.fingerprints.clone();
    }

    fn prepare(&self, weights: Weights) -> Result<Weights> {
        self.decoder.prepare(weights)
    }

    fn build(&self, vb: VarBuilder) -> Result<CausalLm> {
        self.decoder.build(vb)
    }

    fn task<'a>(
        lesson: &'a Lesson<Self>,
        model: &'a Model<Self::Network>,
        setup: &Setup,
        passes: Passes,
    ) -> Result<impl Task + use<'a>> {
        Ok(tasks::Preferences {
            model: &model.network,
            reference: lesson.kind.reference(model, setup)?,
            beta: lesson.kind.beta,
            encoder: &lesson.kind.decoder.encoder,
            batches: RowBatches::new(
                &lesson.training,
                setup.batch_size(&Self::PROFILE),
                setup.seed,
            ),
            held_out: &lesson.held_out,
            tokens_per_pass: passes.tokens_per_pass,
            checkpoint_layers: passes.checkpoints_layers,
        })
    }

    fn sample(lesson: &Lesson<Self>, network: &CausalLm) -> Result<Option<String>> {
        lesson
            .kind
            .decoder
            .reply_to(lesson.held_out.items().chain(lesson.training.items()), network)
    }
}

impl Preferences {
    /// The model before its training. Under a LoRA it shares the base's weights.
    fn reference(&self, model: &Model<CausalLm>, setup: &Setup) -> Result<CausalLm> {
        let weights = match self.start.own_base(&setup.source) {
            Some(base) => open_weights(base, self, setup)?.freeze(&["*"])?,
            None => model.weights.clone(),
        };
        self.build(match &self.start.adapter {
            Some(folder) => Lora::load(weights.var_builder(), folder)?.var_builder(),
            None => weights.var_builder(),
        })
    }
}
