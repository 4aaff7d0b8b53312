//! Texts with labels, for an encoder.

use anyhow::{Result, ensure};
use candle_finetune::data::{Classes, Files, RowBatches, Table, TextTokenizer};
use candle_finetune::quoted;
use candle_finetune::tasks;
use candle_finetune::text_encoder::{Classifier, Config};
use candle_finetune::trainer::Task;
use candle_fused::VarBuilder;
use candle_fused::pretrained::Weights;
use serde_json::{Value, json};

use super::{Kind, Lesson, Passes};
use crate::examples::Item;
use crate::model::Model;
use crate::profile::{Profile, Shape};
use crate::setup::{Setup, Trains};
use crate::text::{in_margin, listed};

pub struct Classification {
    config: Config,
    shape: Shape,
    tokenizer: TextTokenizer,
    /// Empty until the data has been read.
    labels: Vec<String>,
}

impl Kind for Classification {
    const PROFILE: Profile = Profile {
        name: "classification",
        peft_task: "SEQ_CLS",
        is_decoder: false,
        saves_base: true,
        has_reference: false,
        learning_rate: 5e-5,
        lora_learning_rate: 5e-4,
        batch_size: 16,
        tokens_per_pass: 4096,
        least_steps: 200,
        held_out_share: 0.1,
        held_out_counts: 1..=1000,
    };
    type Data = Table;
    type Network = Classifier;

    fn new(setup: &Setup) -> Result<Self> {
        let config = Config::read(setup.source.base.folder())?;
        let max_length = config.max_length().min(setup.max_length);
        let tokenizer = setup.source.text_tokenizer(max_length, None)?;
        let has_head = config.labels().is_some() || setup.source.adapter.is_some();
        ensure!(
            has_head || setup.trains != Trains::Nothing,
            "{} has no single-label classification head, so there is nothing to evaluate; train it first",
            setup.source.base_name
        );
        // An adapter has learnt its classes, so it cannot take others.
        let are_fixed = setup.trains == Trains::Nothing || setup.source.adapter.is_some();
        let of_source = Config::read(setup.source.folder_of_config())?;
        let labels = of_source.labels().filter(|_| are_fixed).unwrap_or_default().to_vec();
        let shape = Shape {
            footprint: config.footprint(),
            linear_layers: config.linear_layers(),
            max_length: tokenizer.max_length(),
        };
        Ok(Self { config, shape, tokenizer, labels })
    }

    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn read(&mut self, files: &Files, setup: &Setup) -> Result<Table> {
        let classes = match self.labels.is_empty() {
            true => Classes::Found { of_model: self.config.labels() },
            false => Classes::Fixed(&self.labels),
        };
        let (table, labels) =
            Table::read_classes(files, &self.tokenizer, classes, setup.skips_refused)?;
        let are_numbers = labels.iter().zip(0..).all(|(name, number)| name.parse() == Ok(number));
        ensure!(
            are_numbers || !self.labels.is_empty() || setup.source.adapter.is_none(),
            "the adapter does not name its classes, so the labels must be their numbers from 0; or put the classifier's config.json into its folder"
        );
        self.labels = labels;
        Ok(table)
    }

    fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens)
    }

    fn shown(&self, item: &Item, is_shortened: bool) -> Result<String> {
        let text = in_margin(&self.decode(&item.texts[0].tokens())?, is_shortened);
        Ok(format!("{text}\n  has the label ⟦{}⟧", self.labels[item.label as usize].escape_debug()))
    }

    fn as_json(items: &[Item]) -> Value {
        let ids: Vec<_> = items.iter().map(|item| item.texts[0].tokens()).collect();
        json!({ "input_ids": ids, "labels": Vec::from_iter(items.iter().map(|item| item.label)) })
    }

    fn remarks(Lesson { kind, training, .. }: &Lesson<Self>, setup: &Setup) -> Vec<String> {
        let mut counts = vec![0; kind.labels.len()];
        training.rows().for_each(|row| counts[row.label() as usize] += 1);
        let classes = kind
            .labels
            .iter()
            .zip(counts)
            .map(|(name, count)| format!("{}: {count}", quoted(name)));
        let mut remarks = vec![format!(
            "training examples in each of the {} classes: {}",
            kind.labels.len(),
            listed(classes)
        )];
        if setup.source.adapter.is_none()
            && kind.config.labels().is_some_and(|own| own != kind.labels)
        {
            remarks.push("the model was trained on other classes, so its classification head is reinitialized".to_owned());
        }
        remarks
    }

    fn add_settings(&self, settings: &mut Value) {
        settings["labels"] = json!(self.labels);
    }

    fn prepare(&self, weights: Weights) -> Result<Weights> {
        Ok(Classifier::weights_for(&self.config, &self.labels, weights)?)
    }

    fn build(&self, vb: VarBuilder) -> Result<Classifier> {
        Ok(Classifier::new(&self.config, self.labels.len(), vb)?)
    }

    fn task<'a>(
        lesson: &'a Lesson<Self>,
        model: &'a Model<Self::Network>,
        setup: &Setup,
        passes: Passes,
    ) -> Result<impl Task + use<'a>> {
        Ok(tasks::Classification {
            model: &model.network,
            labels: &lesson.kind.labels,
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
}
