//! Fine-tunes a BERT to sort short texts, and reports its accuracy on a quarter that it has not seen.
//!
//! ```sh
//! cargo run --release -p candle-fused-transformers --features hub --example classify_text
//! ```

use std::path::PathBuf;

use anyhow::{Context, Error, Result, ensure};
use candle::{DType, Device, Tensor};
use candle_fused_transformers::models::bert::{BertForSequenceClassification, Config};
use candle_fused_transformers::{evaluating, training};
use candle_nn::pretrained::{Lora, LoraConfig, Weights, read_json};
use candle_nn::{AdamW, Optimizer, loss, no_grad};
use clap::Parser;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use tokenizers::{PaddingParams, Tokenizer, TruncationParams};

const BATCH: usize = 16;

#[derive(Parser)]
struct Args {
    /// Lines of a label, a tab and a text. The default is 160 model-written, model-labelled requests
    data: Option<PathBuf>,
    /// A name on the Hugging Face Hub, or a folder
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    #[arg(long, default_value_t = 4)]
    epochs: usize,
    /// Train adapters and the head, in place of all weights
    #[arg(long)]
    lora: bool,
    /// Save the tuned model here, and with --lora the adapters in its folder `adapter`
    #[arg(long)]
    output: Option<PathBuf>,
}

/// Pairs of a label and a text.
fn parse(data: &str) -> Result<Vec<(&str, &str)>> {
    let lines = (1..)
        .zip(data.trim_start_matches('\u{feff}').lines())
        .filter(|(_, line)| !line.trim().is_empty());
    lines
        .map(|(number, line)| {
            let (label, text) = line
                .split_once('\t')
                .with_context(|| format!("line {number} has no tab after its label"))?;
            Ok((label.trim(), text))
        })
        .collect()
}

fn main() -> Result<()> {
    let (args, device) = (Args::parse(), Device::cuda_if_available(0)?);
    let data = match &args.data {
        Some(path) => std::fs::read_to_string(path)
            .with_context(|| format!("cannot read {} as UTF-8", path.display()))?,
        None => include_str!("requests.tsv").to_owned(),
    };
    let (mut examples, mut random) = (parse(&data)?, StdRng::seed_from_u64(0));
    let mut labels: Vec<&str> = examples.iter().map(|(label, _)| *label).collect();
    labels.sort();
    labels.dedup();
    ensure!(labels.len() > 1 && examples.len() >= 4, "expected two labels and four lines, or more");
    examples.shuffle(&mut random);
    let held_out = examples.split_off(examples.len() * 3 / 4);

    let folder = candle_nn::pretrained::find(&args.model)?;
    candle_nn::manual_seed(0);
    let weights = Weights::open(&folder, DType::F32, &device)?.with_labels(&labels);
    let adapters = LoraConfig::new(&["query", "value"]).for_model(&args.model, "SEQ_CLS");
    let lora = args.lora.then(|| Lora::new(weights.var_builder(), adapters)).transpose()?;
    let vb = lora.as_ref().map_or(weights.var_builder(), Lora::var_builder);
    let config: Config = serde_json::from_value(read_json(folder.join("config.json"))?)?;
    let model = BertForSequenceClassification::load(vb, &config, labels.len())?;
    println!("{}", weights.report());

    let mut tokenizer = Tokenizer::from_file(folder.join("tokenizer.json")).map_err(Error::msg)?;
    let truncation =
        TruncationParams { max_length: config.max_position_embeddings, ..Default::default() };
    tokenizer
        .with_padding(Some(PaddingParams::default()))
        .with_truncation(Some(truncation))
        .map_err(Error::msg)?;
    let logits_and_classes = |batch: &[(&str, &str)]| -> Result<(Tensor, Tensor)> {
        let texts: Vec<&str> = batch.iter().map(|(_, text)| *text).collect();
        let encoded = tokenizer.encode_batch(texts, true).map_err(Error::msg)?;
        let ids =
            Tensor::new(encoded.iter().map(|text| text.get_ids()).collect::<Vec<_>>(), &device)?;
        let mask = Tensor::new(
            encoded.iter().map(|text| text.get_attention_mask()).collect::<Vec<_>>(),
            &device,
        )?;
        let logits = model.forward(&ids, &ids.zeros_like()?, Some(&mask))?;
        let classes =
            batch.iter().map(|(label, _)| labels.partition_point(|other| other < label) as u32);
        Ok((logits, Tensor::from_iter(classes, &device)?))
    };

    let mut optimizer = match &lora {
        Some(lora) => AdamW::new_lr(lora.trainable()?.all_vars(), 3e-3)?,
        None => AdamW::new_lr(weights.trainable()?.all_vars(), 1e-4)?,
    };
    for epoch in 1..=args.epochs {
        examples.shuffle(&mut random);
        for batch in examples.chunks(BATCH) {
            let (logits, classes) = training(|| logits_and_classes(batch))?;
            optimizer.backward_step(&loss::cross_entropy(&logits, &classes)?)?;
        }
        let mut right = 0;
        for batch in held_out.chunks(BATCH) {
            let (logits, classes) = no_grad(|| evaluating(|| logits_and_classes(batch)))?;
            right += usize::from(logits.argmax(1)?.eq(&classes)?.sum_all()?.to_scalar::<u8>()?);
        }
        let percent = 100.0 * right as f64 / held_out.len() as f64;
        println!("epoch {epoch}: held-out accuracy {percent:.1}% ({right} of {})", held_out.len());
    }
    if let Some(output) = args.output {
        if let Some(lora) = lora {
            lora.save(output.join("adapter"))?;
            lora.merge()?;
        }
        weights.save(output)?;
    }
    Ok(())
}
