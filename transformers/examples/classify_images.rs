//! Fine-tunes ResNet-18 on handwritten digits, and reports its accuracy on a fifth that it has not seen.
//!
//! ```sh
//! cargo run --release -p candle-fused-transformers --features hub --example classify_images
//! ```

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle::{DType, Device, IndexOp, Tensor};
use candle_fused_transformers::models::resnet;
use candle_fused_transformers::{evaluating, training};
use candle_nn::pretrained::Weights;
use candle_nn::{AdamW, Optimizer, loss, no_grad, ops};
use clap::Parser;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

const BATCH: usize = 32;
const SIDE: usize = 64;

#[derive(Parser)]
struct Args {
    /// Lines of 64 pixels from 0 to 16 and then the digit, between commas
    #[arg(default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/digits/digits.csv"))]
    data: PathBuf,
    /// A name on the Hugging Face Hub, or a folder
    #[arg(long, default_value = "timm/resnet18.a1_in1k")]
    model: String,
    #[arg(long, default_value_t = 3)]
    epochs: usize,
    /// Save the tuned model here
    #[arg(long)]
    output: Option<PathBuf>,
}

fn parse(data: &str) -> Result<Vec<Vec<u8>>> {
    let lines = (1..)
        .zip(data.trim_start_matches('\u{feff}').lines())
        .filter(|(_, line)| !line.trim().is_empty());
    lines
        .map(|(number, line)| {
            let row: Option<Vec<u8>> =
                line.split(',').map(|field| field.trim().parse().ok()).collect();
            row.filter(|row| row.len() == 65 && row[64] < 10)
                .with_context(|| format!("line {number} is not 64 pixels and a digit"))
        })
        .collect()
}

/// Enlarged grey images in three channels, with about the mean and spread that the model knows.
fn images_and_digits(rows: &[Vec<u8>], device: &Device) -> Result<(Tensor, Tensor)> {
    let table = Tensor::new(rows.to_vec(), device)?;
    let pixels =
        table.i((.., ..64))?.to_dtype(DType::F32)?.affine(0.25, -2.0)?.reshape(((), 1, 8, 8))?;
    let images = ops::upsample_bilinear2d(&pixels, SIDE, SIDE, false)?.repeat((1, 3, 1, 1))?;
    Ok((images, table.i((.., 64))?.to_dtype(DType::U32)?))
}

fn main() -> Result<()> {
    let (args, device) = (Args::parse(), Device::cuda_if_available(0)?);
    let data = std::fs::read_to_string(&args.data)
        .with_context(|| format!("cannot read {} as UTF-8", args.data.display()))?;
    let (mut rows, mut random) = (parse(&data)?, StdRng::seed_from_u64(0));
    ensure!(rows.len() >= 2 * BATCH, "expected {} lines or more", 2 * BATCH);
    rows.shuffle(&mut random);
    let held_out = rows.split_off(rows.len() * 4 / 5);

    candle_nn::manual_seed(0);
    let weights = Weights::open(candle_nn::pretrained::find(&args.model)?, DType::F32, &device)?
        .freeze(&["layer1"])?
        .initialize(&["fc"])?
        .with_labels(&["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"]);
    let model = resnet::resnet18(10, weights.var_builder())?;
    println!("{}", weights.report());

    let mut optimizer = AdamW::new_lr(weights.trainable()?.all_vars(), 1e-3)?;
    for epoch in 1..=args.epochs {
        rows.shuffle(&mut random);
        for batch in rows.chunks_exact(BATCH) {
            let (images, digits) = images_and_digits(batch, &device)?;
            optimizer.backward_step(&loss::cross_entropy(
                &training(|| images.apply(&model))?,
                &digits,
            )?)?;
        }
        optimizer.set_learning_rate(optimizer.learning_rate() / 4.0);
        let mut right = 0;
        for batch in held_out.chunks(BATCH) {
            let (images, digits) = images_and_digits(batch, &device)?;
            let logits = no_grad(|| evaluating(|| images.apply(&model)))?;
            right += usize::from(logits.argmax(1)?.eq(&digits)?.sum_all()?.to_scalar::<u8>()?);
        }
        let percent = 100.0 * right as f64 / held_out.len() as f64;
        println!("epoch {epoch}: held-out accuracy {percent:.1}% ({right} of {})", held_out.len());
    }
    if let Some(output) = args.output {
        weights.save(output)?;
    }
    Ok(())
}
