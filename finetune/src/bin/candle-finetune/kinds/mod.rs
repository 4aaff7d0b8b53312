//! The tasks that the command knows. Each is a [`Kind`] in a file of its own, and [`dispatch`] picks one.

mod classification;
mod embeddings;
mod language_modelling;
mod loading;
mod preferences;

use anyhow::{Result, bail};
use candle_finetune::data::Files;
use candle_finetune::quoted;
use candle_finetune::text_encoder;
use candle_finetune::trainer::Task;
use candle_fused::VarBuilder;
use candle_fused::pretrained::{Weights, read_json};
pub use loading::{load_model, open_kind, read_data};
use serde_json::Value;

use crate::examples::{Examples, Item};
use crate::model::Model;
use crate::profile::{Profile, Shape};
use crate::setup::Setup;

/// A task, with the config and the tokenizer of its model.
pub trait Kind: Sized {
    const PROFILE: Profile;
    type Data: Examples;
    type Network;

    fn new(setup: &Setup) -> Result<Self>;

    fn shape(&self) -> &Shape;

    /// The data to train on comes first.
    fn read(&mut self, files: &Files, setup: &Setup) -> Result<Self::Data>;

    fn decode(&self, tokens: &[u32]) -> Result<String>;

    /// An example, for the user to read.
    fn shown(&self, item: &Item, is_shortened: bool) -> Result<String>;

    /// The keys that `--show-batches` prints for these examples.
    fn as_json(items: &[Item]) -> Value;

    fn build(&self, vb: VarBuilder) -> Result<Self::Network>;

    fn task<'a>(
        lesson: &'a Lesson<Self>,
        model: &'a Model<Self::Network>,
        setup: &Setup,
        passes: Passes,
    ) -> Result<impl Task + use<'a, Self>>;

    /// What else to tell the user before the training.
    fn remarks(_: &Lesson<Self>, _: &Setup) -> Vec<String> {
        Vec::new()
    }

    /// Adds what else a resumed run must match.
    fn add_settings(&self, _settings: &mut Value) {}

    /// Before the model is built from them.
    fn prepare(&self, weights: Weights) -> Result<Weights> {
        Ok(weights)
    }

    /// The tokens whose rows must train beside a new LoRA, and the layers that have those rows.
    fn new_tokens(_: &Lesson<Self>, _base: &Self::Network, _: &Setup) -> Result<NewTokens> {
        Ok(NewTokens::default())
    }

    /// What the model makes of one example, to show before and after the training.
    fn sample(_lesson: &Lesson<Self>, _network: &Self::Network) -> Result<Option<String>> {
        Ok(None)
    }
}

/// A task with its data.
pub struct Lesson<K: Kind> {
    pub kind: K,
    pub training: K::Data,
    pub held_out: K::Data,
}

/// How a batch is taken, so that it fits into memory.
#[derive(Clone, Copy)]
pub struct Passes {
    pub tokens_per_pass: usize,
    pub checkpoints_layers: bool,
}

#[derive(Default)]
pub struct NewTokens {
    pub ids: Vec<u32>,
    pub layers: &'static [&'static str],
}

/// Something to do with whichever task the records ask for.
pub trait Action {
    type Output;

    fn run<K: Kind>(self) -> Result<Self::Output>;
}

/// The first record and the model decide the task.
pub fn dispatch<A: Action>(setup: &Setup, action: A) -> Result<A::Output> {
    let keys = setup.files.first_keys()?;
    let has = |key: &str| keys.iter().any(|own| own == key);
    let config = read_json(setup.source.base.folder().join("config.json"))?;
    let is_encoder = text_encoder::Config::is_of_encoder(&config);
    let (files, model) = (&setup.files, &setup.source.base_name);
    let is_of_pairs = has("anchor") && has("positive") && !has("text");
    // With --skip-refused, a labelled text may be a stray among others.
    let is_labelled = has("text") && has("label") && !setup.skips_refused;
    let is_of_chats = ["messages", "conversations", "completion", "output"].into_iter().any(has);
    match is_encoder {
        true if has("anchor") || has("positive") => action.run::<embeddings::Embeddings>(),
        true if has("text") || has("label") => action.run::<classification::Classification>(),
        true if keys.is_empty() => bail!(
            "{model} is an encoder, which learns from records with text and label, or with anchor and positive, but {files} is empty or plain text"
        ),
        true => bail!(
            "{model} is an encoder, which learns from text and label, or from anchor and positive, but {files} begins with the keys {}; map your columns to those keys, as in --column text=review",
            quoted(&keys)
        ),
        false if has("chosen") && has("rejected") => action.run::<preferences::Preferences>(),
        false if (is_of_pairs || is_labelled) && !is_of_chats => bail!(
            "{files} has {}, which needs an encoder such as sentence-transformers/all-MiniLM-L6-v2, but the model_type of {model} is {:.50}{}",
            if is_of_pairs { "pairs to embed" } else { "labelled texts to classify" },
            config["model_type"].to_string(),
            if is_of_pairs {
                ""
            } else {
                "; for a language model to learn the texts, pass --column ignore=label"
            }
        ),
        false => action.run::<language_modelling::LanguageModelling>(),
    }
}
