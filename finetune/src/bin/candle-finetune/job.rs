//! All that a run settles before its model loads, whatever the task: the data's split, the recipe and the settings.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use candle_core::DType;
use candle_finetune::trainer::Recipe;
use candle_fused::pretrained::read_json;
use serde_json::{Value, json};

use crate::adapters::Adapters;
use crate::args::{Args, Precision};
use crate::examples::Examples;
use crate::kinds::{Kind, Lesson, open_kind, read_data};
use crate::profile::{Profile, Shape};
use crate::setup::Setup;

const USUAL_EPOCHS: f64 = 3.0;
/// The most that a task's `least_steps` may raise them to.
const MOST_EPOCHS: f64 = 20.0;

pub struct Job<'a> {
    pub args: &'a Args,
    pub setup: &'a Setup,
    pub profile: Profile,
    pub shape: Shape,
    pub adapters: Option<Adapters>,
    pub recipe: Recipe,
    /// The tokens of each example, with those held out last.
    pub lengths: Vec<u32>,
    pub training_examples: usize,
    /// What a resumed run must match, besides the recipe.
    pub settings: Value,
}

impl<'a> Job<'a> {
    pub fn new<K: Kind>(args: &'a Args, setup: &'a Setup) -> Result<(Self, Lesson<K>)> {
        let (mut kind, profile) = (open_kind::<K>(setup, &args.shared)?, K::PROFILE);
        let adapters = Adapters::of(args, &setup.source, &profile)?;
        let mut training = read_data(&mut kind, &setup.files, setup)?;
        let share_of = |share: f64| (training.count() as f64 * share).round() as usize;
        let usual_count = share_of(profile.held_out_share).min(*profile.held_out_counts.end());
        let count = Some(args.held_out.map_or(usual_count, share_of))
            .filter(|count| count >= profile.held_out_counts.start());
        let held_out = match &setup.held_out_files {
            Some(files) => read_data(&mut kind, files, setup)?,
            None => training.split_off(count.unwrap_or(0), args.seed),
        };
        let fingerprints = [training.fingerprint(), held_out.fingerprint()];
        setup.group.require_same("the data", fingerprints)?;
        ensure!(
            args.patience.is_none() || held_out.count() > 0,
            "--patience needs a validation set, but nothing is held out; raise --held-out, or leave --patience out"
        );

        let (batch_size, precision) = (setup.batch_size(&profile), setup.precision(kind.shape()));
        let per_epoch =
            training.count().div_ceil(batch_size.get()) as f64 / f64::from(args.accumulate);
        let usual_epochs =
            (profile.least_steps as f64 / per_epoch).ceil().clamp(USUAL_EPOCHS, MOST_EPOCHS);
        let steps = (args.epochs.unwrap_or(usual_epochs) * per_epoch).ceil() as usize;
        let usual_rate =
            if adapters.is_some() { profile.lora_learning_rate } else { profile.learning_rate };
        let recipe = args.recipe(Recipe::new(steps, usual_rate), precision);
        recipe.check()?;

        let skips = [&training, &held_out].iter().any(|data| data.findings().0.skipped > 0);
        let mut settings = json!({
            "command": "candle-finetune", "date": setup.date, "model": setup.source.base_name,
            "config": config_of(setup)?, "examples": fingerprints, "skips": skips, "batch-size": batch_size,
            "precision": format!("{precision:?}"), "quantize": setup.quantize.map(|kind| format!("{kind:?}")),
            "lora": null,
        });
        adapters.iter().for_each(|adapters| adapters.add_settings(&mut settings));
        kind.add_settings(&mut settings);
        // These only inform other commands, so a checkpoint that lacks them still matches.
        let source_dtype = setup.source.settings.get("source-dtype").cloned();
        let source_dtype =
            source_dtype.unwrap_or(json!(setup.stored_dtype.map(|dtype| format!("{dtype:?}"))));
        for (key, value) in [("chats", training.has_chats().into()), ("source-dtype", source_dtype)]
        {
            settings[key] = setup.resumed_setting(key).unwrap_or(value);
        }

        let items = training.items().chain(held_out.items());
        let job = Self {
            args,
            setup,
            shape: kind.shape().clone(),
            adapters,
            recipe,
            lengths: items
                .map(|item| item.texts.iter().map(|text| text.len() as u32).sum())
                .collect(),
            training_examples: training.count(),
            settings,
            profile,
        };
        Ok((job, Lesson { kind, training, held_out }))
    }

    pub fn batch_size(&self) -> NonZeroUsize {
        self.setup.batch_size(&self.profile)
    }

    pub fn precision(&self) -> Precision {
        self.setup.precision(&self.shape)
    }

    pub fn dtype_of_weights(&self) -> DType {
        self.setup.dtype_of_weights(self.precision())
    }
}

/// Without the keys that only say where it is from.
fn config_of(setup: &Setup) -> Result<Value> {
    let mut config = read_json(setup.source.base.folder().join("config.json"))?;
    for key in ["_name_or_path", "transformers_version"] {
        config.as_object_mut().map(|keys| keys.remove(key));
    }
    Ok(config)
}
