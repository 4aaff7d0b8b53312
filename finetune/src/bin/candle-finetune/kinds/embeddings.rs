//! Pairs of texts, for an encoder.

use anyhow::{Result, ensure};
use candle_finetune::data::{Files, RowBatches, Table, TextTokenizer};
use candle_finetune::tasks;
use candle_finetune::text_encoder::{Config, Embedder, SentenceConfig};
use candle_finetune::trainer::Task;
use candle_fused::VarBuilder;
use serde_json::{Value, json};

use super::{Kind, Lesson, Passes};
use crate::examples::Item;
use crate::model::Model;
use crate::profile::{Profile, Shape};
use crate::setup::Setup;
use crate::text::in_margin;

pub struct Embeddings {
    config: Config,
    shape: Shape,
    sentences: SentenceConfig,
    tokenizer: TextTokenizer,
}

impl Kind for Embeddings {
    const PROFILE: Profile = Profile {
        name: "embeddings",
        peft_task: "FEATURE_EXTRACTION",
        is_decoder: false,
        saves_base: false,
        has_reference: false,
        learning_rate: 2e-5,
        lora_learning_rate: 2e-4,
        batch_size: 32,
        tokens_per_pass: 16384,
        least_steps: 0,
        held_out_share: 0.1,
        // One pair alone has a loss of 0.
        held_out_counts: 2..=1000,
    };
    type Data = Table;
    type Network = Embedder;

    fn new(Setup { source, max_length, .. }: &Setup) -> Result<Self> {
        let config = Config::read(source.base.folder())?;
        let own_folder = source.adapter.as_deref().filter(|folder| SentenceConfig::is_in(folder));
        let sentences = SentenceConfig::read(own_folder.unwrap_or(source.base.folder()))?;
        let limit = config.max_length().min(*max_length);
        let tokenizer = source
            .text_tokenizer(limit, sentences.max_length)?
            .preparing(&sentences.prompt, sentences.lowers_case);
        let shape = Shape {
            footprint: config.footprint(),
            linear_layers: config.linear_layers(),
            max_length: tokenizer.max_length(),
        };
        Ok(Self { config, shape, sentences, tokenizer })
    }

    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn read(&mut self, files: &Files, setup: &Setup) -> Result<Table> {
        let table = Table::read_pairs(files, &self.tokenizer, setup.skips_refused)?;
        let has_others = setup.batch_size(&Self::PROFILE).get().min(table.len()) > 1;
        ensure!(
            has_others || table.rows().any(|row| row.texts().len() > 2),
            "{files} has no negatives, and a batch of one pair has no in-batch negatives either; give at least two pairs and a --batch-size of 2 or more, or add negatives"
        );
        Ok(table)
    }

    fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens)
    }

    fn shown(&self, item: &Item, is_shortened: bool) -> Result<String> {
        let mut parts = Vec::new();
        for (text, name) in item
            .texts
            .iter()
            .zip(["anchor", "positive"].into_iter().chain(std::iter::repeat("negative")))
        {
            parts.push(format!(
                "  {name}:\n{}",
                in_margin(&self.decode(&text.tokens())?, is_shortened)
            ));
        }
        Ok(parts.join("\n"))
    }

    fn as_json(items: &[Item]) -> Value {
        let column = |at: usize| Vec::from_iter(items.iter().map(|item| item.texts[at].tokens()));
        let negatives = items.iter().flat_map(|item| &item.texts[2..]).map(|text| text.tokens());
        json!({
            "anchor_input_ids": column(0), "positive_input_ids": column(1),
            "negative_input_ids": Vec::from_iter(negatives),
        })
    }

    fn remarks(lesson: &Lesson<Self>, _: &Setup) -> Vec<String> {
        vec![format!("the pooling is {}", lesson.kind.sentences.pooling_name())]
    }

    fn build(&self, vb: VarBuilder) -> Result<Embedder> {
        Ok(Embedder::new(&self.config, &self.sentences, vb)?)
    }

    fn task<'a>(
        lesson: &'a Lesson<Self>,
        model: &'a Model<Self::Network>,
        setup: &Setup,
        passes: Passes,
    ) -> Result<impl Task + use<'a>> {
        let batches =
            RowBatches::new(&lesson.training, setup.batch_size(&Self::PROFILE), setup.seed);
        let mut task =
            tasks::Embeddings::new(&model.network, batches, &lesson.held_out, &setup.group);
        task.tokens_per_pass = passes.tokens_per_pass;
        task.checkpoint_layers = passes.checkpoints_layers;
        Ok(task)
    }
}
