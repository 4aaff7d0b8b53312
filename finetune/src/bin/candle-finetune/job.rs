//! All that is settled before the model loads: the data, the steps, and what a resumed run must match.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use candle_core::Device;
use candle_finetune::causal_lm::Config;
use candle_finetune::data::{Batches, Dataset, Encoder, Example};
use candle_fused::distributed::Group;
use candle_fused::optim::Schedule;
use candle_fused::pretrained::{self, Checkpoint};
use serde_json::{Value, json};

use crate::args::{Args, Decay, Precision};

/// The most tokens of a sample reply.
pub const SAMPLE_TOKENS: usize = 48;

pub struct Job<'a> {
    pub args: &'a Args,
    pub group: &'a Group,
    /// A name on the Hub, or the one true path of a folder.
    pub model: String,
    pub folder: PathBuf,
    pub config: Config,
    pub chat_template: Option<String>,
    pub encoder: Encoder,
    pub training: Dataset,
    pub held_out: Dataset,
    pub device: Device,
    pub precision: Precision,
    pub steps: usize,
    pub settings: Value,
    max_length: usize,
}

impl<'a> Job<'a> {
    pub fn new(args: &'a Args, group: &'a Group, resumed: Option<&Checkpoint>) -> Result<Self> {
        // Before a download that may take long.
        for path in [&args.data].into_iter().chain(&args.held_out_file) {
            std::fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        let device = device(args.device.as_deref(), group)?;
        let precision = args.precision.unwrap_or(if device.is_cpu() {
            Precision::F32
        } else {
            Precision::Mixed
        });
        let find = || pretrained::find_if(&args.model, |json| Config::from_json(json).map(drop));
        if group.size() > 1 {
            // So that one rank downloads it, and not all at once.
            group.on_first(|| find().map(drop))?;
        }
        let folder = find()?;
        let model = std::fs::canonicalize(&args.model)
            .map_or(args.model.clone(), |path| path.display().to_string());
        let config = Config::read(&folder)?;
        let max_length = config.max_length().min(args.max_length as usize);

        let read = |path: &PathBuf| {
            std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let chat_template = args.chat_template.as_ref().map(read).transpose()?;
        let chat_template =
            chat_template.map(|source| source.trim_start_matches('\u{feff}').to_owned());
        // Some templates print the date, and a resumed run must see the same tokens.
        let first_day = resumed.and_then(|resumed| resumed.settings["date"].as_str());
        let date =
            first_day.map_or_else(|| jiff::ZonedDateTime::now().date().to_string(), str::to_owned);
        let encoder = Encoder::read(&folder, chat_template.as_deref(), &date)?;
        let mut training = Dataset::read(&args.data, &encoder, max_length)?;
        let share_of = |share: f64| (training.len() as f64 * share).round() as usize;
        let held_out = match &args.held_out_file {
            Some(path) => Dataset::read(path, &encoder, max_length)?,
            None => training
                .split_off(args.held_out.map_or(share_of(0.05).min(200), share_of), args.seed),
        };

        let per_epoch =
            training.len().div_ceil(args.batch_size.get()) as f64 / f64::from(args.accumulate);
        let steps = args.steps.map_or((args.epochs * per_epoch).ceil() as usize, Into::into);
        ensure!(steps <= 1_000_000_000, "that makes {steps} steps, expected at most a billion");
        ensure!(
            args.warm_up.is_none_or(|warm_up| warm_up < steps),
            "--warm-up is not shorter than the {steps} steps"
        );
        let settings = json!({
            "command": "candle-finetune", "date": date, "model": model, "data": training.fingerprint(),
            "lora": args.lora, "lr": format!("{:e}", args.lr()), "weight-decay": args.weight_decay.to_string(),
            "schedule": format!("{:?}", args.schedule), "batch-size": args.batch_size, "accumulate": args.accumulate,
            "precision": format!("{precision:?}"), "eight-bit-moments": args.eight_bit_moments, "seed": args.seed,
        });
        if let Some(saved) = resumed.map(|resumed| &resumed.settings) {
            require_same(saved, &settings)?;
        }
        let start = resumed.map(|resumed| resumed.step);
        group.require_same(
            "the data, the steps or the checkpoint",
            (training.fingerprint(), steps, start),
        )?;
        let config = config.limited_to(max_length + SAMPLE_TOKENS);
        Ok(Self {
            args,
            group,
            model,
            folder,
            config,
            chat_template,
            encoder,
            training,
            held_out,
            device,
            precision,
            steps,
            settings,
            max_length,
        })
    }

    pub fn summary(&self) -> String {
        let (Self { training, held_out, steps, max_length, .. }, mut notes) = (self, String::new());
        let (too_long, left_out) =
            (training.too_long + held_out.too_long, training.left_out + held_out.left_out);
        if self.group.size() > self.args.batch_size.get() {
            notes += "\nthere are more ranks than examples in a batch, so some are idle; see --batch-size";
        }
        if too_long > 0 {
            notes += &format!(
                "\n{too_long} records were longer than {max_length} tokens, and were cut; see --max-length"
            );
        }
        if left_out > 0 {
            notes += &format!(
                "\n{left_out} records had nothing to learn within {max_length} tokens, and were left out"
            );
        }
        format!(
            "{} examples to train on in {steps} steps, and {} held out{notes}",
            training.len(),
            held_out.len()
        )
    }

    pub fn schedule(&self) -> Schedule {
        let decay = match self.args.schedule {
            Decay::Cosine => Schedule::cosine(self.steps),
            Decay::Linear => Schedule::linear(self.steps),
            Decay::Constant => Schedule::constant(),
        };
        decay.warm_up(self.args.warm_up.unwrap_or(self.steps / 20))
    }

    pub fn batches(&self) -> Batches<'_> {
        Batches::new(&self.training, self.args.batch_size, self.args.seed)
    }

    /// The batches of a step, which counts from 1.
    pub fn examples<'d>(&self, batches: &mut Batches<'d>, step: usize) -> Vec<Vec<Example<'d>>> {
        let count = usize::from(self.args.accumulate);
        ((step - 1) * count..step * count).map(|number| batches.get(number)).collect()
    }
}

fn device(name: Option<&str>, group: &Group) -> Result<Device> {
    let ordinal = match name {
        None => return Ok(group.device()?),
        Some("cpu") => return Ok(Device::Cpu),
        Some("cuda") => None,
        Some(name) => {
            let ordinal = name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
            Some(ordinal.context("--device is not cpu, cuda or cuda:N")?)
        }
    };
    ensure!(cfg!(feature = "cuda"), "this build has no CUDA; install it with `--features cuda`");
    let device = ordinal.map_or_else(|| group.device(), Device::new_cuda)?;
    ensure!(device.is_cuda(), "there is no GPU");
    Ok(device)
}

fn require_same(saved: &Value, given: &Value) -> Result<()> {
    ensure!(saved["command"] == given["command"], "the checkpoint is not one of candle-finetune");
    match given.as_object().into_iter().flatten().find(|(key, value)| saved[key] != **value) {
        Some((key, _)) if key == "data" => bail!(
            "the checkpoint was trained on other examples; resume with the same data, --max-length, --held-out and --seed"
        ),
        Some((key, value)) => bail!(
            "the checkpoint has --{key} {}, and this run {value}; resume with the same flags",
            saved[key]
        ),
        None => Ok(()),
    }
}
