//! The LoRA that a run trains: a new one, or the one that `--model` names.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use candle_finetune::source::Source;
use candle_fused::pretrained::LoraConfig;
use serde_json::{Value, json};

use crate::args::Args;
use crate::profile::Profile;

pub enum Adapters {
    New { rank: usize, alpha: Option<f64>, dropout: f32, targets: Vec<String> },
    Saved { rank: usize, folder: PathBuf },
}

impl Adapters {
    /// `None` if every weight trains.
    pub fn of(args: &Args, source: &Source, profile: &Profile) -> Result<Option<Self>> {
        let (alpha, dropout) = (args.lora_alpha, args.lora_dropout.unwrap_or(0.0) as f32);
        let has_options =
            alpha.is_some() || args.lora_dropout.is_some() || !args.lora_targets.is_empty();
        ensure!(
            dropout == 0.0 || !profile.has_reference,
            "DPO runs without dropout, so --lora-dropout would do nothing"
        );
        let Some(folder) = &source.adapter else {
            let Some(rank) = args.lora else {
                ensure!(
                    !has_options,
                    "--lora-alpha, --lora-dropout and --lora-targets need --lora RANK"
                );
                return Ok(None);
            };
            return Ok(Some(Self::New {
                rank: rank.into(),
                alpha,
                dropout,
                targets: args.lora_targets.clone(),
            }));
        };

        let config = &source.adapter_config;
        let shown = folder.display();
        let rank = config["r"].as_u64().with_context(|| {
            format!("the adapter in {shown} has no rank (r) in its adapter_config.json")
        })?;
        let has_target = |name: &String| {
            config["target_modules"].as_array().is_some_and(|all| all.contains(&json!(name)))
        };
        let differs = [
            ("lora", args.lora.is_some_and(|given| u64::from(given) != rank)),
            ("lora-alpha", alpha.is_some_and(|given| config["lora_alpha"].as_f64() != Some(given))),
            (
                "lora-dropout",
                args.lora_dropout
                    .is_some_and(|given| config["lora_dropout"].as_f64() != Some(given)),
            ),
            ("lora-targets", !args.lora_targets.iter().all(has_target)),
        ];
        if let Some((flag, _)) = differs.iter().find(|(_, differs)| *differs) {
            bail!(
                "the adapter in {shown} was created with a different --{flag}; leave that flag out to keep training it, or merge it with `candle-finetune export` and train a new adapter on the result"
            )
        }
        Ok(Some(Self::Saved { rank: rank as usize, folder: folder.canonicalize()? }))
    }

    pub fn rank(&self) -> usize {
        let (Self::New { rank, .. } | Self::Saved { rank, .. }) = self;
        *rank
    }

    /// That of new adapters, whose default targets are `linear_layers`.
    pub fn config(&self, linear_layers: &[&str]) -> Option<LoraConfig> {
        let Self::New { rank, alpha, dropout, targets } = self else { return None };
        let is_default = targets.is_empty() || targets == &["all-linear"];
        let config =
            if is_default { LoraConfig::new(linear_layers) } else { LoraConfig::new(targets) };
        Some(config.rank(*rank).alpha(alpha.unwrap_or(2.0 * *rank as f64)).dropout(*dropout))
    }

    /// A default is left out, as it is in the checkpoints that had no such flag.
    pub fn add_settings(&self, settings: &mut Value) {
        settings["lora"] = self.rank().into();
        match self {
            Self::Saved { folder, .. } => settings["adapter"] = folder.to_string_lossy().into(),
            Self::New { rank, alpha, dropout, targets } => {
                settings["lora-alpha"] = json!(alpha.filter(|&alpha| alpha != 2.0 * *rank as f64));
                settings["lora-dropout"] = json!((*dropout > 0.0).then(|| dropout.to_string()));
                settings["lora-targets"] = json!((!targets.is_empty()).then(|| targets.join(",")));
            }
        }
    }
}
