//! `candle-finetune export`: from a tuned model to a file for llama.cpp. docs/gguf.md is its manual.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_core::quantized::GgmlDType;
use candle_finetune::gguf;
use candle_finetune::source::Source;
use clap::Parser;

use crate::showing::as_text;

/// Writes a model with its adapter merged in, or the adapter alone, as a GGUF file for llama.cpp.
#[derive(Parser)]
#[command(bin_name = "candle-finetune export")]
pub struct Export {
    /// A run's folder, a model's or an adapter's folder, a GGUF file, or a name on the Hugging Face Hub.
    #[arg(value_name = "RUN")]
    model: String,
    /// The file to write.
    #[arg(value_name = "OUT.gguf")]
    output: PathBuf,
    /// The type of the matrices: f32, f16, bf16, q8_0, q6_k, q5_k, q4_k, q4_0 and so on.
    #[arg(long, value_name = "TYPE", default_value = "f16", value_parser = gguf::type_named)]
    quantize: GgmlDType,
    /// Write the adapter alone, for llama.cpp's --lora.
    #[arg(long, conflicts_with = "quantize")]
    adapter: bool,
}

impl Export {
    /// With a `--model`, the word `export` is the name of a file to train on.
    pub fn if_asked_for() -> Option<Self> {
        let words = Vec::from_iter(std::env::args_os().skip(1));
        let is_model_flag =
            |word: &OsString| word == "--model" || word.as_encoded_bytes().starts_with(b"--model=");
        (words.first()? == "export" && !words.iter().any(is_model_flag))
            .then(|| Self::parse_from(words))
    }

    pub fn run(&self) -> Result<()> {
        let output = self.output.display();
        ensure!(
            gguf::has_extension(&self.output),
            "{output} does not end in .gguf, expected a GGUF file to write"
        );
        let source = Source::find(&self.model)?;
        let (what, exported) = match self.adapter {
            true => ("the adapter", gguf::export_adapter(&source, &self.output)?),
            false => ("the model", gguf::export_model(&source, &self.output, self.quantize)?),
        };
        let mut lines =
            vec![format!("wrote {what} to {output}, in {:.1} MB", exported.bytes as f64 / 1e6)];
        if !source.settings.is_null() {
            let checkpoint = source.adapter.as_deref().unwrap_or(source.base.folder());
            lines.push(format!("it is that of {}", checkpoint.display()));
        }
        lines.extend(exported.notes.iter().map(|note| format!("note: {note}")));
        // The file is whole, even if nobody reads this.
        drop(writeln!(std::io::stdout(), "{}", as_text(&lines.join("\n"))));
        Ok(())
    }
}
