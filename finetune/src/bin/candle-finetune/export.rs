//! `candle-finetune export`: from a tuned model to a folder for transformers, or a file for llama.cpp.
//! docs/results.md and docs/gguf.md are its manuals.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use candle_core::DType;
use candle_core::quantized::GgmlDType;
use candle_finetune::export::{Exported, export_folder, export_gguf, export_gguf_adapter};
use candle_finetune::gguf;
use candle_finetune::source::Source;
use clap::Parser;
use indicatif::DecimalBytes;

use crate::showing::about_checkpoint;
use crate::text::as_text;

/// Writes a model with its adapter merged in: as a folder for transformers, or as a GGUF file for llama.cpp.
#[derive(Parser)]
#[command(bin_name = "candle-finetune export")]
pub struct Export {
    /// The model: a training run's --output folder, a model's or an adapter's folder, a GGUF file, or a name on the
    /// Hugging Face Hub.
    #[arg(value_name = "RUN")]
    model: String,
    /// Where to write: a new or empty folder, or a file whose name ends in .gguf.
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// The dtype of the weights: f32, f16 or bf16. GGUF also takes q8_0, q6_k, q5_k, q4_k, q4_0 and so on [default:
    /// the original model's dtype for a folder, and f16 for GGUF].
    #[arg(long, visible_alias = "dtype", value_name = "TYPE", value_parser = gguf::type_named)]
    quantize: Option<GgmlDType>,
    /// Write only the LoRA adapter, unmerged, as a GGUF file for llama.cpp's --lora.
    #[arg(long, conflicts_with = "quantize")]
    adapter: bool,
}

impl Export {
    pub fn run(&self) -> Result<()> {
        let (source, exported) =
            if gguf::has_extension(&self.output) { self.as_gguf() } else { self.as_folder() }?;
        let mut lines = vec![format!(
            "wrote the {} to {} ({})",
            if self.adapter { "adapter" } else { "model" },
            self.output.display(),
            DecimalBytes(exported.bytes)
        )];
        lines.extend(about_checkpoint(&source));
        lines.extend(exported.notes.iter().map(|note| format!("note: {note}")));
        // The export is whole, even if nobody reads this.
        drop(writeln!(std::io::stdout(), "{}", as_text(&lines.join("\n"))));
        Ok(())
    }

    fn as_gguf(&self) -> Result<(Source, Exported)> {
        let source = Source::find(&self.model)?;
        let kind = self.quantize.unwrap_or(GgmlDType::F16);
        let exported = match self.adapter {
            true => export_gguf_adapter(&source, &self.output)?,
            false => export_gguf(&source, &self.output, kind)?,
        };
        Ok((source, exported))
    }

    fn as_folder(&self) -> Result<(Source, Exported)> {
        let output = self.output.display();
        ensure!(
            !self.adapter,
            "--adapter writes a GGUF file, and {output} does not end in .gguf; for PEFT, a run's step-N is the adapter already"
        );
        let dtype = match self.quantize {
            None => None,
            Some(GgmlDType::F32) => Some(DType::F32),
            Some(GgmlDType::F16) => Some(DType::F16),
            Some(GgmlDType::BF16) => Some(DType::BF16),
            Some(_) => bail!(
                "only a GGUF file can be quantized, and {output} does not end in .gguf; a folder takes f32, f16 or bf16"
            ),
        };
        let source = Source::find(&self.model)?;
        let exported = export_folder(&source, &self.output, dtype)?;
        Ok((source, exported))
    }
}
