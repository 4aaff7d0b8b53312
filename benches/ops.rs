//! Times ops for tools/pytorch/bench_ops.py, which times PyTorch in turn and writes the tables.
//!
//! It prints the cases as one line of JSON. Then for each line `NUMBER DTYPE` that it reads, it
//! prints one line of times in seconds. With `--memory`, that line has the memory of one pass instead.

mod gpu_cases;
mod tensor_models;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_fused::loss::Reduction::Mean;
use candle_fused::ops;
use op_table::ops::*;
use op_table::{Call, Input, Role, Row, Values, variable};
use serde_json::json;
use test_support::{memory, profile};

/// The rows and columns of each size.
const SIZES: [(&str, usize, usize); 6] = [
    ("usual", 4096, 1024),
    ("small", 32, 256),
    ("large", 40960, 1024),
    ("wide", 128, 32768),
    ("narrow", 131072, 32),
    ("odd", 4099, 1023),
];

/// In seconds.
const REPEATED_BELOW: f64 = 0.03;

fn cases(size: &str, rows: usize, columns: usize) -> Vec<Row> {
    let (matrix, even) = ([rows, columns], columns / 2 * 2);
    let images = match size {
        "small" => [2, 16, 16, 16],
        "large" => [160, 64, 56, 56],
        "wide" => [2, 8, 512, 512],
        "narrow" => [256, 256, 8, 8],
        "odd" => [21, 64, 55, 57],
        _ => [16, 64, 56, 56],
    };
    let head_dim = if size == "odd" { 62 } else { 64.min(even) };
    let time = (rows * columns / (16 * head_dim)).min(1024);
    let batch = rows * columns / (8 * time * head_dim);
    let square = |settings: [usize; 4]| settings.map(|value| (value, value));
    let mut cases = vec![
        layer_norm(&matrix, 1, true),
        rms_norm(&matrix, 1),
        group_norm(&images, 8),
        batch_norm(&images, true, true),
        softmax(&matrix, 1, false),
        softmax(&matrix, 1, true),
        softmax(&images, 1, false),
        embedding(matrix, &[rows], None),
        mse(&matrix, Mean),
        binary_cross_entropy(&matrix, Mean),
        categorical_cross_entropy(&matrix, Mean),
        bce_with_logits(&matrix, Mean, None),
        cross_entropy(&matrix, 1, Classes::default()),
        pool(POOLS[0], images, square([2, 2, 0, 1]), false),
        pool(POOLS[0], images, square([3, 2, 1, 1]), false),
        pool(POOLS[1], images, square([3, 1, 0, 1]), false),
        pool(POOLS[2], images, square([3, 1, 0, 1]), false),
    ];
    cases.extend(ROPES.map(|op| {
        rope(
            op,
            if op == "rope_thd" { [batch, time, 8, head_dim] } else { [batch, 8, time, head_dim] },
            &[time, head_dim / 2],
        )
    }));
    let activations = ["silu", "gelu", "gelu_erf", "swiglu", "silu_mul", "gelu_mul"];
    cases.extend(
        activations.map(|op| activation(op, &[rows, if op == "swiglu" { even } else { columns }])),
    );
    if ["usual", "small"].contains(&size) {
        let [samples, channels, height, width] = images;
        let halves = [samples, channels, height / 2, width / 2];
        let others = ACTIVATIONS.iter().filter(|op| !activations.contains(op));
        cases.extend(others.map(|op| activation(op, &matrix)));
        cases.extend([
            prelu(&images, &[channels]),
            batch_norm_with(&images, true, true, true),
            avg_pool(images, square([2, 2, 0, 1]), false),
            resize(RESIZINGS[0], images, (1, 1)),
            resize(RESIZINGS[1], halves, (height, width)),
            resize(RESIZINGS[2], halves, (height, width)),
            nearest1d([samples, channels, height * width / 2], height * width),
            huber(&matrix, Mean),
            nll(&matrix, false),
            tanh(&matrix),
            softplus(&matrix),
            normalize(&matrix, 1),
            cosine_similarity(&matrix, &matrix, 1),
            masked_mean(&[samples, rows / samples, columns], 1),
            broadcast_mul(&images, &[channels, 1, 1]),
            cumsum(&matrix, 1),
        ]);
        cases.extend([l1, smooth_l1, kl_div, focal].map(|loss| loss(&matrix, Mean)));
    }
    if size != "large" {
        cases.extend(
            FORMULAS
                .map(|name| formula(name, [16.min(rows / 2), rows / 16.min(rows / 2), columns])),
        );
    }
    if ["usual", "large"].contains(&size) {
        let sequences = [32, rows / 32, 128];
        cases.extend(
            [false, true].map(|is_gru| rnn(sequences, 256, Rnn { is_gru, ..Rnn::default() })),
        );
    }
    cases.extend(convolutions(size));
    let tokens = [batch, time, 8 * head_dim];
    cases.extend([add(&matrix), split_heads(tokens, 8), merge_heads([batch, 8, time, head_dim])]);
    cases.push(channels_last(&[batch, 8 * head_dim, time]));
    // The row's own expression makes the crate's mask, slowly.
    cases.push(
        Row { torch: "F.dropout(x, 0.1)".to_owned(), ..dropout(&matrix, 0.1) }
            .stock(|xs| candle_nn::ops::dropout(&xs[0], 0.1)),
    );
    if ["usual", "small", "odd"].contains(&size) {
        cases.push(chain(&matrix));
        cases.push(linear(&matrix, columns, Some(&[columns])));
        cases.push(sdpa(
            [batch, 8, time, head_dim],
            [8, time, head_dim],
            Attention { causal: true, ..Attention::default() },
        ));
        cases.push(linear_cross_entropy(
            &[rows / 4, columns],
            8 * columns,
            false,
            Classes::default(),
        ));
    }
    cases
}

/// Layers of ResNet, ConvNeXt, decoders and Whisper.
fn convolutions(size: &str) -> Vec<Row> {
    let basic = |batch| conv(&[batch, 64, 56, 56], 64, Conv::new(3, 1, 1));
    match size {
        "usual" => vec![
            basic(8),
            conv(&[8, 256, 14, 14], 256, Conv::new(3, 1, 1)),
            conv(&[8, 256, 28, 28], 128, Conv::new(1, 1, 0)),
            conv(&[8, 3, 224, 224], 64, Conv::new(7, 2, 3)),
            conv(&[8, 96, 56, 56], 96, Conv::new(7, 1, 3).groups(96)),
            conv(&[8, 128, 28, 28], 64, Conv::new(4, 2, 1).transposed(0)),
            conv(&[2, 384, 3000], 384, Conv::new(3, 2, 1)),
            conv(&[2, 128, 1000], 64, Conv::new(8, 4, 2).transposed(0)),
        ],
        "large" => vec![basic(80)],
        "small" => vec![conv(&[2, 16, 16, 16], 16, Conv::new(3, 1, 1))],
        _ => Vec::new(),
    }
}

/// Four rounds of layer_norm, silu and softmax, which shows what the graph costs between kernels.
fn chain(dims: &[usize]) -> Row {
    let round = |x: Tensor, xs: &[Tensor]| {
        ops::softmax_last_dim(&ops::silu(&ops::layer_norm(&x, &xs[1], &xs[2], 1e-5)?)?)
    };
    let call = move |xs: &[Tensor]| (0..4).try_fold(xs[0].clone(), |x, _| round(x, xs));
    Row::new("chain of 12", layer_norm(dims, 1, true).inputs, "chain(x, w, b)", call)
}

/// The median of what `measure` returns, after one call to warm up. Past a second, that call serves.
fn median(mut measure: impl FnMut() -> candle_core::Result<f64>) -> candle_core::Result<f64> {
    let first = measure()?;
    if first > 1.0 {
        return Ok(first);
    }
    let (started, mut times) = (Instant::now(), Vec::new());
    while times.is_empty()
        || started.elapsed() < Duration::from_millis(if times.len() < 5 { 400 } else { 60 })
    {
        times.push(measure()?);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

fn wall<T>(device: &Device, work: impl Fn() -> candle_core::Result<T>) -> candle_core::Result<f64> {
    median(|| {
        let started = Instant::now();
        work()?;
        device.synchronize()?;
        Ok(started.elapsed().as_secs_f64())
    })
}

fn time(
    row: &Row,
    constants: &[Tensor],
    last_round: Option<&serde_json::Value>,
    device: &Device,
) -> Result<serde_json::Value> {
    let track = |(input, tensor): (&Input, &Tensor)| {
        if input.is_usually_trained() { variable(tensor) } else { Ok(tensor.clone()) }
    };
    let leaves =
        row.inputs.iter().zip(constants).map(track).collect::<candle_core::Result<Vec<_>>>()?;
    let pass = || candle_fused::backward(&(row.call)(&leaves)?);
    let kernel = median(|| {
        let (result, times) = profile::kernel_times(device, pass);
        result.map(|_| times.values().sum())
    })?;
    // Stock Candle lacks some ops, dtypes and backwards, and is not timed again where it is slow.
    let stock =
        |name: &str, call: Option<&Call>, work: &dyn Fn(&Call) -> candle_core::Result<()>| {
            let is_due = last_round
                .is_none_or(|times| times[name].as_f64().is_some_and(|time| time < REPEATED_BELOW));
            call.filter(|_| is_due).and_then(|call| wall(device, || work(call)).ok())
        };
    Ok(json!({
        "kernel": kernel,
        "backward": wall(device, pass)?,
        "by_hand": row.by_hand.as_ref().map(|call| wall(device, || candle_fused::backward(&call(&leaves)?))).transpose()?,
        "plain": wall(device, || (row.call)(&leaves)?.backward())?,
        "forward": wall(device, || (row.call)(constants))?,
        "stock": stock("stock", row.slow.as_ref().or(row.stock.as_ref()), &|call| call(&leaves)?.backward().map(drop)),
        "stock_forward": stock("stock_forward", row.stock.as_ref(), &|call| call(constants).map(drop)),
    }))
}

/// A model's whole pass, and its backward alone.
fn time_model(row: &Row, constants: &[Tensor], device: &Device) -> Result<serde_json::Value> {
    let leaves = row.tracked(constants)?;
    let alone = median(|| {
        let loss = (row.call)(&leaves)?;
        device.synchronize()?;
        let started = Instant::now();
        candle_fused::backward(&loss)?;
        // PyTorch's backward frees its graph too.
        drop(loss);
        device.synchronize()?;
        Ok(started.elapsed().as_secs_f64())
    })?;
    let whole = wall(device, || candle_fused::backward(&(row.call)(&leaves)?))?;
    Ok(json!({ "backward": whole, "backward_alone": alone }))
}

/// How far one pass raises the resident size.
fn memory_of(row: &Row, constants: &[Tensor]) -> Result<serde_json::Value> {
    let leaves = row.tracked(constants)?;
    // This sets the peak back to the current size.
    std::fs::write("/proc/self/clear_refs", "5")?;
    let before = memory::peak_mib()?;
    candle_fused::backward(&(row.call)(&leaves)?)?;
    Ok(json!({ "mib": memory::peak_mib()? - before }))
}

fn main() -> Result<()> {
    anyhow::ensure!(
        std::env::args().any(|argument| argument == "--serve"),
        "run this through tools/pytorch/bench_ops.py"
    );
    if std::env::args().any(|argument| argument == "--keep-freed-memory") {
        anyhow::ensure!(
            candle_fused::keep_freed_memory(),
            "this allocator cannot keep freed memory"
        );
    }
    let device = op_table::device();
    let all: Vec<_> = SIZES
        .iter()
        .flat_map(|&(size, rows, columns)| {
            cases(size, rows, columns).into_iter().map(move |row| (size, row))
        })
        .chain(gpu_cases::all().into_iter().map(|row| ("gpu", row)))
        .chain(tensor_models::all().into_iter().map(|row| ("models", row)))
        .collect();
    let describe = |input: &Input| {
        let range = match input.values {
            Values::Between(low, high) => [low, high],
            Values::Below(bound) => [0.0, bound as f64],
            _ => unreachable!("the benchmark has no other inputs"),
        };
        json!({ "name": input.name, "dims": input.dims, "range": range, "integer": input.role == Role::Index, "trained": input.is_usually_trained() })
    };
    let listed = all.iter().map(|(size, row)| json!({ "size": size, "op": row.op, "torch": row.torch, "multiplies": row.multiplies, "inputs": row.inputs.iter().map(describe).collect::<Vec<_>>() }));
    println!("{}", json!({ "cuda": device.is_cuda(), "cases": listed.collect::<Vec<_>>() }));
    let (mut last_line, mut inputs, mut last_round) = (String::new(), Vec::new(), None);
    for line in std::io::stdin().lines() {
        let line = line?;
        let (case, dtype) = line.rsplit_once(' ').context("expected NUMBER DTYPE")?;
        let (size, row) = all.get(case.parse::<usize>()?).context("no such case")?;
        let dtype: DType = dtype.parse()?;
        // A repeated request is a further round.
        if line != last_line {
            (inputs, last_round) = (row.tensors(dtype, &device)?, None);
        }
        let times = match *size {
            _ if std::env::args().any(|argument| argument == "--memory") => {
                memory_of(row, &inputs)?
            }
            "models" => time_model(row, &inputs, &device)?,
            _ => time(row, &inputs, last_round.as_ref(), &device)?,
        };
        println!("{times}");
        (last_line, last_round) = (line, Some(times));
    }
    Ok(())
}
