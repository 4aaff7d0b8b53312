//! The fixtures, with what only this package's models need of them.

use candle::{Result, Tensor};
use candle_fused_transformers::Options;
use candle_nn::loss;
pub use reference_fixtures::*;

/// The simulator is too slow for more.
const ON_CUDA: [&str; 6] = ["llama-lora", "gemma3-window", "bert", "t5", "whisper", "vit"];

pub type Model = Box<dyn FnMut(&Inputs) -> Result<Tensor>>;

/// Runs `check` on each fixture that `is_wanted`, and names all that fail.
pub fn for_each(
    is_wanted: impl Fn(&Fixture) -> bool,
    check: impl Fn(&Fixture) -> anyhow::Result<()>,
) {
    let paths = std::fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().path());
    let names =
        paths.filter(|path| path.is_file()).map(|path| path.file_stem().unwrap().to_owned());
    let mut fixtures: Vec<_> = names.map(|name| Fixture::read(name.to_str().unwrap())).collect();
    fixtures.retain(|fixture| {
        is_wanted(fixture) && (!cfg!(feature = "cuda") || ON_CUDA.contains(&&*fixture.name))
    });
    assert!(!fixtures.is_empty());
    let failure =
        |fixture: &Fixture| Some(format!("{}: {:#}", fixture.name, check(fixture).err()?));
    let failures: Vec<String> = fixtures.iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

pub trait WithOptions {
    /// What the config and the inputs ask for, where the model has no argument for it.
    fn options(&self, inputs: &Inputs) -> Options;

    /// From plain logits.
    fn loss_of(&self, model: &mut Model, inputs: &Inputs) -> Result<Tensor>;
}

impl WithOptions for Fixture {
    fn options(&self, inputs: &Inputs) -> Options {
        let mut options = Options::new();
        if self.padded && self.generates() {
            options = options.padding_mask(&inputs.mask);
        }
        if self.family == "clip" {
            options =
                options.attention_dropout(self.config["attention_dropout"].as_f64().unwrap_or(0.0));
        }
        options
    }

    fn loss_of(&self, model: &mut Model, inputs: &Inputs) -> Result<Tensor> {
        loss::cross_entropy(&self.options(inputs).run(|| model(inputs))?, &self.targets()?)
    }
}
