//! Whether a checkpoint is one of this very run, and what to say if not.

use anyhow::{Result, anyhow, ensure};
use candle_finetune::data::Findings;
use candle_finetune::trainer::{OtherSetting, Run};
use candle_fused::pretrained::Checkpoint;
use serde_json::Value;

use crate::job::Job;
use crate::setup::is_of_version_1;

const OTHER_EXAMPLES: &str = "the checkpoint was trained on other examples; resume with the same data, --column, --chat-template, --max-length, --held-out and --seed";

/// All that can be checked before the model loads.
pub fn require_same(run: &mut Run, job: &Job, findings: &Findings) -> Result<()> {
    let Some(checkpoint) = &run.checkpoint().cloned() else { return Ok(()) };
    let Checkpoint { step, settings: saved, .. } = checkpoint;
    let settings = &job.settings;
    ensure!(
        saved["command"] == settings["command"],
        "the checkpoint was not saved by candle-finetune; pass another --output"
    );
    run.require_same(&job.recipe.settings())?;
    run.require_same(settings)?;
    if is_of_version_1(checkpoint) && saved["data"] != settings["examples"][0] {
        // Its hash cannot tell other data from the same data with corrected labels.
        ensure!(findings.is_corrected, OTHER_EXAMPLES);
        run.keep_checkpoint();
        run.say(
            "the examples differ from those that the checkpoint was trained on. This release tokenizes or labels such data differently, which may be the reason. Training continues, and the old checkpoint is kept in case the data has changed",
        );
    }
    ensure!(
        *step < job.recipe.steps,
        "the checkpoint is at step {step} already; pass a larger --steps or --epochs"
    );
    Ok(())
}

pub fn in_terms_of_flags(error: anyhow::Error) -> anyhow::Error {
    let Some(OtherSetting { key, saved, given, .. }) = error.downcast_ref() else { return error };
    let shown = |value: &Value| if value.is_null() { "none".to_owned() } else { value.to_string() };
    match key.as_str() {
        "examples" | "skips" | "labels" => anyhow!(OTHER_EXAMPLES),
        "base" | "reference" => anyhow!(
            "the checkpoint was trained on other base weights; resume with the same --model"
        ),
        "config" => anyhow!(
            "the checkpoint was trained on a model with another config.json; resume with the same model"
        ),
        "model" => anyhow!(
            "the checkpoint has --model {saved}, but this run has {given}; resume with the model in the same place"
        ),
        "adapter" => anyhow!(
            "the checkpoint started from the adapter {}, but this run starts from {}; resume with the same --model",
            shown(saved),
            shown(given)
        ),
        "matmuls" => anyhow!("the checkpoint has another --precision; resume with the same flags"),
        _ => anyhow!(
            "the checkpoint has --{key} {}, but this run has {}; resume with the same flags",
            shown(saved),
            shown(given)
        ),
    }
}
