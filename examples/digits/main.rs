//! Trains a small convolutional network on handwritten digits. README.md beside this file credits
//! the data.
//!
//! ```text
//! cargo run --release --example digits -- --pool closest --norm group --stats
//! ```

use anyhow::{Result, ensure};
use candle_core::{D, DType, Device, ModuleT, Tensor};
use candle_fused::{
    AdamW, ClosestToTargetPool2d, Conv2dConfig, FiniteGuard, MaxPool2d, MinChannelEnergyConv2d,
    Optimizer, Recorder, VarBuilder, VarMap, Window, encoding, loss, ops,
};
use clap::{Parser, ValueEnum};
use rand::SeedableRng;
use rand::seq::SliceRandom;

const CLASSES: usize = 10;
const BATCH: usize = 32;

/// Trains a small convolutional network on 8 x 8 handwritten digits.
#[derive(Parser)]
struct Options {
    /// What each window passes on.
    #[arg(long, value_enum, default_value = "max")]
    pool: Pool,
    #[arg(long, value_enum, default_value = "batch")]
    norm: Norm,
    #[arg(long, default_value = "cross_entropy", ignore_case = true, value_parser = loss::names())]
    loss: String,
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    epochs: u32,
    /// Print statistics of each layer's output and gradient in the last step.
    #[arg(long)]
    stats: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Pool {
    /// The largest value.
    Max,
    /// The closest to 1.
    Closest,
    /// Those at the position with the smallest sum over channels.
    MinEnergy,
    /// The mean.
    Average,
}

#[derive(Clone, Copy, ValueEnum)]
enum Norm {
    Batch,
    Group,
    Layer,
    Rms,
}

type Layer = Box<dyn ModuleT + Sync>;

fn network(options: &Options, vb: VarBuilder) -> Result<Vec<(String, Layer)>> {
    let mut layers: Vec<(String, Layer)> = Vec::new();
    for (stage, inputs, channels, side) in [(1, 1, 16, 8), (2, 16, 32, 4)] {
        let (vb, window) = (vb.pp(stage), Window::new(2, 2));
        let conv = candle_fused::conv2d_no_bias(
            inputs,
            channels,
            3,
            Conv2dConfig { padding: 1, ..Default::default() },
            vb.pp("conv"),
        )?;
        let norm: Layer = match options.norm {
            Norm::Batch => Box::new(candle_fused::batch_norm(channels, 1e-5, vb.pp("norm"))?),
            Norm::Group => Box::new(candle_fused::group_norm(4, channels, 1e-5, vb.pp("norm"))?),
            Norm::Layer => {
                Box::new(candle_fused::layer_norm_nd((channels, side, side), 1e-5, vb.pp("norm"))?)
            }
            Norm::Rms => {
                Box::new(candle_fused::rms_norm_nd((channels, side, side), 1e-5, vb.pp("norm"))?)
            }
        };
        let pool: Layer = match options.pool {
            Pool::Max => Box::new(MaxPool2d::new(window)),
            Pool::Closest => Box::new(ClosestToTargetPool2d::new(window, 1.0)),
            Pool::MinEnergy => Box::new(MinChannelEnergyConv2d::new(window)),
            Pool::Average => Box::new(move |x: &Tensor| ops::avg_pool2d(x, window)),
        };
        let stage_layers: [(_, Layer); 4] = [
            ("conv", Box::new(conv)),
            ("norm", norm),
            ("gelu", Box::new(ops::gelu)),
            ("pool", pool),
        ];
        layers.extend(stage_layers.map(|(name, layer)| (format!("{name}{stage}"), layer)));
    }
    let head = candle_fused::linear(32 * 2 * 2, CLASSES, vb.pp("head"))?;
    layers.push(("head".to_owned(), Box::new(move |x: &Tensor| x.flatten_from(1)?.apply(&head))));
    Ok(layers)
}

/// The logits. With a recorder, every layer is watched by it and by a guard.
fn forward(
    layers: &[(String, Layer)],
    images: &Tensor,
    train: bool,
    recorder: Option<&Recorder>,
) -> candle_core::Result<Tensor> {
    layers.iter().try_fold(images.clone(), |x, (name, layer)| {
        let layer = candle_fused::func_t(|x, train| layer.forward_t(x, train));
        match recorder {
            Some(recorder) => {
                FiniteGuard::new().watch_t(name, recorder.watch_t(name, layer)).forward_t(&x, train)
            }
            None => layer.forward_t(&x, train),
        }
    })
}

/// The images and their labels.
fn digits(device: &Device) -> Result<(Tensor, Tensor)> {
    let numbers =
        include_str!("digits.csv").lines().flat_map(|line| line.split(',')).map(str::parse);
    let table = Tensor::from_vec(numbers.collect::<Result<Vec<u32>, _>>()?, ((), 65), device)?;
    let images = (table.narrow(1, 0, 64)?.to_dtype(DType::F32)?.reshape(((), 1, 8, 8))? / 16.0)?;
    Ok((images, table.narrow(1, 64, 1)?.flatten_all()?.contiguous()?))
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (device, vars, recorder) = (Device::cuda_if_available(0)?, VarMap::new(), Recorder::new());
    let (layers, criterion) = (
        network(&options, VarBuilder::from_varmap(&vars, DType::F32, &device))?,
        loss::get(&options.loss)?,
    );
    // Two of the losses take logits, and the others probabilities.
    let predict: fn(&Tensor) -> candle_core::Result<Tensor> =
        match options.loss.to_lowercase().as_str() {
            "cross_entropy" | "binary_crossentropy_with_logits" => |logits| Ok(logits.clone()),
            _ => ops::softmax_last_dim,
        };
    let (images, labels) = digits(&device)?;
    let targets = encoding::one_hot(labels.clone(), CLASSES, 1f32, 0f32)?;
    let (held_out, mut training): (Vec<u32>, Vec<u32>) =
        (0..labels.elem_count() as u32).partition(|index| index % 5 == 0);
    let (held_out, mut random) =
        (Tensor::new(held_out, &device)?, rand::rngs::StdRng::seed_from_u64(0));
    let mut optimizer = AdamW::new_lr(vars.all_vars(), 0.0)?;
    for epoch in 1..=options.epochs {
        optimizer.set_learning_rate(
            0.01 * f64::from(options.epochs + 1 - epoch) / f64::from(options.epochs),
        );
        training.shuffle(&mut random);
        let mut total = 0.0;
        for batch in training.chunks(BATCH) {
            let picked = Tensor::new(batch, &device)?;
            let logits = forward(
                &layers,
                &images.index_select(&picked, 0)?,
                true,
                options.stats.then_some(&recorder),
            )?;
            let loss = criterion.forward(&predict(&logits)?, &targets.index_select(&picked, 0)?)?;
            optimizer.backward_step(&loss)?;
            total += loss.to_scalar::<f32>()? * batch.len() as f32;
        }
        ensure!(total.is_finite(), "the loss is not finite; --stats names the layer");
        let guesses = forward(&layers, &images.index_select(&held_out, 0)?, false, None)?
            .argmax(D::Minus1)?;
        let accuracy: f32 = guesses
            .eq(&labels.index_select(&held_out, 0)?)?
            .to_dtype(DType::F32)?
            .mean_all()?
            .to_scalar()?;
        println!(
            "epoch {epoch:>2}  loss {:.4}  held-out accuracy {:.1}%",
            total / training.len() as f32,
            100.0 * accuracy
        );
    }
    if options.stats {
        println!("\n{recorder}");
    }
    Ok(())
}
