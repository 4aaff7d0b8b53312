//! Checkpoints, each a folder `step-N` under the output folder.
//!
//! A checkpoint is written under another name and renamed once it is on disk, and only then is the
//! one before it removed. So an interrupted save leaves the last checkpoint whole.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_fused::{AdamW, VarMap};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
const SETTINGS: &str = "training.json";
const OPTIMIZER: &str = "optimizer.safetensors";
const UNFINISHED: &str = ".unfinished";

/// What a resumed run must have in common with the one that saved.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub model: String,
    pub lora_rank: Option<usize>,
    pub batch_size: usize,
    pub seq_len: usize,
    pub text_fingerprint: u64,
}

#[derive(Serialize, Deserialize)]
struct Versioned<S> {
    version: u32,
    settings: S,
}

pub struct Checkpoints {
    pub folder: PathBuf,
    pub settings: Settings,
    /// Files to copy into each checkpoint under these names, so that it loads as a model.
    pub companions: Vec<(&'static str, Vec<u8>)>,
}

/// The step and the path of each complete checkpoint in `folder`, oldest first.
pub fn list(folder: &Path) -> Vec<(usize, PathBuf)> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let step = |path: &Path| path.file_name()?.to_str()?.strip_prefix("step-")?.parse().ok();
    let mut all: Vec<_> = paths
        .filter(|path| path.join(SETTINGS).is_file())
        .filter_map(|path| Some((step(&path)?, path)))
        .collect();
    all.sort();
    all
}

impl Checkpoints {
    fn weights_file(&self) -> &'static str {
        if self.settings.lora_rank.is_some() {
            "adapter_model.safetensors"
        } else {
            "model.safetensors"
        }
    }

    pub fn save(&self, step: usize, vars: &VarMap, optimizer: &AdamW) -> Result<PathBuf> {
        let (unfinished, finished, older) = (
            self.folder.join(UNFINISHED),
            self.folder.join(format!("step-{step}")),
            list(&self.folder),
        );
        if unfinished.exists() {
            fs::remove_dir_all(&unfinished)?;
        }
        fs::create_dir_all(&unfinished)?;
        vars.save(unfinished.join(self.weights_file()))?;
        optimizer.save(vars, unfinished.join(OPTIMIZER))?;
        fs::write(
            unfinished.join(SETTINGS),
            serde_json::to_string_pretty(&Versioned {
                version: VERSION,
                settings: &self.settings,
            })?,
        )?;
        self.companions
            .iter()
            .try_for_each(|(name, contents)| fs::write(unfinished.join(name), contents))?;
        fs::read_dir(&unfinished)?
            .try_for_each(|entry| File::options().write(true).open(entry?.path())?.sync_all())?;
        fs::rename(&unfinished, &finished)?;
        #[cfg(unix)]
        File::open(&self.folder)?.sync_all()?;
        older.iter().try_for_each(|(_, path)| fs::remove_dir_all(path))?;
        Ok(finished)
    }

    /// Loads the latest checkpoint, and returns its step.
    pub fn resume(&self, vars: &mut VarMap, optimizer: &mut AdamW) -> Result<usize> {
        let (step, path) = list(&self.folder)
            .pop()
            .with_context(|| format!("{} has no checkpoint to resume", self.folder.display()))?;
        let saved: Versioned<serde_json::Value> =
            serde_json::from_slice(&fs::read(path.join(SETTINGS))?)
                .with_context(|| format!("{SETTINGS} is damaged"))?;
        ensure!(
            saved.version == VERSION,
            "the checkpoint has version {}, expected {VERSION}",
            saved.version
        );
        let saved: Settings = serde_json::from_value(saved.settings)?;
        ensure!(
            saved == self.settings,
            "resume with the same model, text and options:\n  saved: {saved:?}\n  given: {:?}",
            self.settings
        );
        vars.load(path.join(self.weights_file()))?;
        optimizer.load(vars, path.join(OPTIMIZER))?;
        Ok(step)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device};
    use candle_fused::{Init, Optimizer};

    use super::*;

    fn run(folder: &Path, seq_len: usize) -> Result<(Checkpoints, VarMap, AdamW)> {
        let (vars, settings) = (
            VarMap::new(),
            Settings {
                model: "tiny".into(),
                lora_rank: None,
                batch_size: 2,
                seq_len,
                text_fingerprint: 7,
            },
        );
        vars.get(2, "w", Init::Const(1.0), DType::F32, &Device::Cpu)?;
        let optimizer = AdamW::new_lr(vars.all_vars(), 0.25)?;
        Ok((
            Checkpoints { folder: folder.into(), settings, companions: Vec::new() },
            vars,
            optimizer,
        ))
    }

    fn assert_resumes_after_one_step(folder: &Path) -> Result<()> {
        let (checkpoints, mut vars, mut optimizer) = run(folder, 8)?;
        assert_eq!(checkpoints.resume(&mut vars, &mut optimizer)?, 1);
        assert_eq!(vars.all_vars()[0].to_vec1::<f32>()?, [0.7475; 2]);
        Ok(())
    }

    #[test]
    fn a_failed_save_leaves_the_last_checkpoint_whole() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let (checkpoints, mut vars, mut optimizer) = run(folder.path(), 8)?;
        optimizer.backward_step(&vars.all_vars()[0])?;
        checkpoints.save(1, &vars, &optimizer)?;
        // This stops after the weights, since the map lacks the optimizer's variable.
        assert!(checkpoints.save(2, &VarMap::new(), &optimizer).is_err());
        assert_resumes_after_one_step(folder.path())?;
        assert!(run(folder.path(), 9)?.0.resume(&mut vars, &mut optimizer).is_err());
        checkpoints.save(3, &vars, &optimizer)?;
        assert_eq!(fs::read_dir(folder.path())?.count(), 1);
        Ok(())
    }

    #[test]
    fn the_sample_of_format_version_1_opens() -> Result<()> {
        assert_resumes_after_one_step(
            &Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/finetune-v1"),
        )
    }
}
