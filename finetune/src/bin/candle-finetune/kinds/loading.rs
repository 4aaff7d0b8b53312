//! Loads what any task needs: its config and tokenizer, its data, and its model.

use anyhow::{Context, Result, bail, ensure};
use candle_finetune::data::Files;
use candle_finetune::source::Base;
use candle_fused::pretrained::{Lora, LoraConfig, Weights};

use super::{Kind, Lesson};
use crate::args::Shared;
use crate::examples::Examples;
use crate::model::Model;
use crate::profile::Profile;
use crate::setup::{Setup, Trains};

/// The model's config and tokenizer for a task, unless its adapter or a flag is for another task.
pub fn open_kind<K: Kind>(setup: &Setup, flags: &Shared) -> Result<K> {
    let Profile { name, peft_task, has_reference, is_decoder, .. } = K::PROFILE;
    ensure!(
        flags.beta.is_none() || has_reference,
        "--beta is for preferences, and the task is {name}"
    );
    ensure!(
        flags.chat_template.is_none() || is_decoder,
        "--chat-template is for language models, and the task is {name}"
    );
    if let Some(folder) = &setup.source.adapter {
        let task = &setup.source.adapter_config["task_type"];
        ensure!(
            task.is_null() || task == peft_task,
            "{} is an adapter whose task_type is {:.50}, and the task is {name}; merge it first with `candle-finetune export`",
            folder.display(),
            task.to_string()
        );
    }
    K::new(setup)
}

/// Reads some files for a task, and checks that the model knows their tokens.
pub fn read_data<K: Kind>(kind: &mut K, files: &Files, setup: &Setup) -> Result<K::Data> {
    let (data, rows) = (kind.read(files, setup)?, kind.shape().footprint.vocab_size);
    let tokens = data.items().flat_map(|item| item.texts).flat_map(|text| text.tokens());
    if let Some(token) = { tokens }.find(|&token| token as usize >= rows) {
        bail!(
            "the data has the token {:?} with the id {token}, but the model has only {rows} embeddings; resize them to fit its tokenizer, as resize_token_embeddings does in transformers",
            kind.decode(&[token])?
        )
    }
    Ok(data)
}

/// With the source's adapter if it has one, or else with new adapters if there is a config for them.
pub fn load_model<K: Kind>(
    lesson: &Lesson<K>,
    setup: &Setup,
    new_adapters: Option<LoraConfig>,
) -> Result<Model<K::Network>> {
    let (kind, source) = (&lesson.kind, &setup.source);
    let mut weights = open_weights(&source.base, kind, setup)?;
    if let Some(folder) = &source.adapter {
        weights = weights.with_companions_of(folder)?;
    }
    // For a new head.
    candle_fused::manual_seed(setup.seed);
    let mut model = Model::new(weights, |vb| kind.build(vb))?;
    let lora = match (model.saved_adapter(source)?, new_adapters) {
        (Some(saved), _) => saved,
        (None, Some(config)) => new_lora(&mut model, config, lesson, setup)?,
        (None, None) => return Ok(model),
    };
    // Before the network is built, since the task decides whether its head trains.
    let lora = lora.for_model(without_verbatim_prefix(&source.base_name), K::PROFILE.peft_task);
    model.adapt(lora, |vb| kind.build(vb))?;
    if let Some(lora) = &model.lora {
        lora.trainable().with_context(|| {
            let layers = kind.shape().linear_layers.join(", ");
            format!("cannot add LoRA adapters to the model, whose Linear layers are {layers}")
        })?;
    }
    Ok(model)
}

/// Also notes in `model` the tokens whose embeddings train.
fn new_lora<K: Kind>(
    model: &mut Model<K::Network>,
    mut config: LoraConfig,
    lesson: &Lesson<K>,
    setup: &Setup,
) -> Result<Lora<'static>> {
    let tokens = K::new_tokens(lesson, &model.network, setup)?;
    for layer in tokens.layers.iter().filter(|_| !tokens.ids.is_empty()) {
        config = config.trainable_tokens(layer, &tokens.ids);
    }
    model.new_tokens = tokens.ids;
    candle_fused::manual_seed(setup.seed);
    Ok(Lora::new(model.weights.var_builder(), config)?)
}

pub(super) fn open_weights(base: &Base, kind: &impl Kind, setup: &Setup) -> Result<Weights> {
    let dtype = setup.dtype_of_weights(setup.precision(kind.shape()));
    let mut weights = base.weights(dtype, &setup.device)?;
    if setup.trains == Trains::Everything {
        weights = weights.keep_float(&["*"])?;
    }
    if let Some(quantized) = setup.quantize {
        weights = weights.quantize(quantized)?;
    }
    kind.prepare(weights)
}

/// On Windows a canonical path begins as in `\\?\C:`, and Python then cannot join it to a name with a slash.
fn without_verbatim_prefix(path: &str) -> &str {
    path.strip_prefix(r"\\?\").filter(|rest| rest.get(1..2) == Some(":")).unwrap_or(path)
}
