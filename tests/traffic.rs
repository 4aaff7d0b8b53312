//! What the simulator's counters say about the CUDA kernels. Run it under tools/with-cuda-sim.

mod simulator;

use std::collections::BTreeSet;

use anyhow::Result;
use candle_core::{DType, Tensor, Var};
use candle_fused::loss::Reduction::Mean;
use candle_fused::ops::Sdpa;
use candle_fused::{
    AdamW, Linear, Module, Optimizer, Precision, SGD, optim, quantized, with_precision,
};
use op_table::ops::*;
use op_table::results::views;
use op_table::{self as table, Row, methods, rows, variable};
use simulator::Launch;

/// With few SMs, so that small tensors are as large for it as real ones are for an H100.
fn device() -> candle_core::Device {
    static FEW: std::sync::Once = std::sync::Once::new();
    // SAFETY: every test comes here before it does anything that reads the environment.
    FEW.call_once(|| unsafe { std::env::set_var("PTXSIM_MULTIPROCESSORS", "4") });
    table::device()
}

/// The names of the crate's kernels.
fn kernels() -> BTreeSet<String> {
    let files = std::fs::read_dir(env!("OUT_DIR"))
        .unwrap()
        .map(|entry| std::fs::read_to_string(entry.unwrap().path()).unwrap());
    let entries = |ptx: String| {
        ptx.split(".entry ")
            .skip(1)
            .filter_map(|rest| Some(rest.split_once('(')?.0.to_owned()))
            .collect::<Vec<_>>()
    };
    files.flat_map(entries).collect()
}

/// This thread's launches of the crate's kernels and copies to the host, since the last call.
fn launches() -> Vec<Launch> {
    static KERNELS: std::sync::LazyLock<BTreeSet<String>> = std::sync::LazyLock::new(kernels);
    let is_ours = |launch: &Launch| {
        KERNELS.contains(&launch.kernel) || ["fused", "memcpy_dtoh"].contains(&&launch.kernel[..])
    };
    simulator::launches().into_iter().filter(is_ours).collect()
}

/// The launches of a forward and of a backward pass.
fn passes(row: &Row, arguments: &[Tensor]) -> Result<[Vec<Launch>; 2]> {
    launches();
    let output = (row.call)(arguments)?;
    let forward = launches();
    candle_fused::backward(&output)?;
    Ok([forward, launches()])
}

fn optimizer_launches(dtype: DType) -> Result<[Vec<Launch>; 2]> {
    let var = Var::ones(1 << 17, dtype, &device())?;
    let (mut grads, mut optimizer) = (var.backward()?, AdamW::new_lr(vec![var.clone()], 0.1)?);
    launches();
    optim::clip_grad_norm(&mut grads, &[var], 1.0)?;
    let clipping = launches();
    optimizer.step(&grads)?;
    Ok([clipping, launches()])
}

#[test]
fn the_table_reaches_every_kernel_with_several_warps_and_blocks() -> Result<()> {
    let mut all: Vec<Launch> = optimizer_launches(DType::F32)?.into_iter().flatten().collect();
    candle_fused::checkpoint(
        |xs| xs[0].exp(),
        &[Var::ones(1 << 17, DType::F32, &device())?.into_inner()],
    )?;
    let matrix = candle_fused::rand((512, 256), DType::F32, &device())?;
    quantized::dequantize(&quantized::quantize(&matrix, quantized::GgmlDType::Q8_0)?)?;
    all.extend(launches());
    for row in rows().iter().chain(&methods()).filter(|row| !row.is_small()) {
        let leaves = row.tracked(&row.tensors(DType::F32, &device())?)?;
        let launched: Vec<Launch> = passes(row, &leaves)?.into_iter().flatten().collect();
        let read_back: f64 = launched
            .iter()
            .filter(|launch| launch.kernel == "memcpy_dtoh")
            .map(|launch| launch.requested)
            .sum();
        // One flag says whether an index was out of range.
        let allowed = if leaves.iter().any(|leaf| leaf.dtype().is_int()) { 8 } else { 0 };
        assert!(read_back <= allowed as f64, "{} read back {read_back} bytes", row.name());
        all.extend(launched);
        if row.op.starts_with("categorical") {
            all.extend(
                passes(row, &[views(&leaves[0])?[1].clone(), leaves[1].clone()])?
                    .into_iter()
                    .flatten(),
            );
        }
    }
    let var = Var::ones(1 << 17, DType::F32, &device())?;
    let mut optimizer = SGD::new(vec![var.clone()], 0.1)?;
    (0..2).try_for_each(|_| optimizer.accumulate(&var, 1))?;
    optimizer.step_accumulated()?;
    all.extend(launches());
    let many_rows = linear_cross_entropy(&[2100, 4], 3, false, Classes::default());
    all.extend(
        passes(&many_rows, &many_rows.tracked(&many_rows.tensors(DType::F32, &device())?)?)?
            .into_iter()
            .flatten(),
    );
    for row in rows().iter().filter(|row| row.op.starts_with("sdpa") && !row.is_small()) {
        all.extend(
            passes(row, &row.tracked(&row.tensors(DType::F16, &device())?)?)?.into_iter().flatten(),
        );
    }
    let mut missed = kernels();
    missed.retain(|kernel| {
        ["_f32", "_i64", "_64_f16", "_128_f16"].iter().any(|end| kernel.ends_with(end))
    });
    missed.retain(|kernel| {
        !all.iter()
            .any(|launch| launch.kernel == *kernel && launch.warps > 1.0 && launch.blocks > 1.0)
    });
    assert!(missed.is_empty(), "{missed:?}");
    Ok(())
}

#[test]
fn each_op_moves_no_more_than_it_must_as_the_manual_says() -> Result<()> {
    let (matrix, images, square) =
        ([1024, 512], [8, 16, 64, 64], |settings: [usize; 4]| settings.map(|value| (value, value)));
    let mut lines = Vec::new();
    let mut record =
        |op: &str, dtype: DType, unit: usize, needed: [f64; 2], passes: &[Vec<Launch>; 2]| {
            let unit = (unit * dtype.size_in_bytes()) as f64;
            let moved = passes
                .each_ref()
                .map(|pass| pass.iter().map(|launch| launch.moved).sum::<f64>() / unit);
            let total = |of: fn(&Launch) -> f64| passes.iter().flatten().map(of).sum::<f64>();
            // Above 1 where the threads of a warp read the same value.
            let coalescing = (total(|launch| launch.requested)
                / (32.0 * total(|launch| launch.sectors)))
            .min(1.0);
            assert!(
                moved[0] <= 1.1 * needed[0] && moved[1] <= 1.1 * needed[1],
                "{op} in {dtype:?} moves {moved:?}, and needs {needed:?}"
            );
            assert!(coalescing >= 0.85, "{op} in {dtype:?} uses {coalescing} of each sector");
            if dtype == DType::F32 {
                lines.push(format!(
                    "| {op} | {:.2} | {:.2} | {:.2} | {:.2} | {:.0}% |",
                    needed[0],
                    moved[0],
                    needed[1],
                    moved[1],
                    100.0 * coalescing
                ));
            }
        };
    for dtype in [DType::F32, DType::BF16] {
        // In sizes of the first input. A winner is a byte.
        let byte = 1.0 / dtype.size_in_bytes() as f64;
        // The channels share one map of winners, and one of f32 sums. Forward writes and reads both.
        let map_byte = byte / images[1] as f64;
        let mut cases = vec![
            (layer_norm(&matrix, 1, true), [2.0, 3.0]),
            (rms_norm(&matrix, 1), [2.0, 3.0]),
            (group_norm(&images, 4), [3.0, 5.0]),
            (batch_norm(&images, true, true), [3.0, 5.0]),
            (softmax(&matrix, 1, false), [2.0, 3.0]),
            (softmax(&[4, 128, 1024], 1, true), [2.0, 3.0]),
            (embedding(matrix, &[1024], None), [2.0, 2.0]),
            (cross_entropy(&matrix, 1, Classes::default()), [1.0, 2.0]),
            (mse(&matrix, Mean), [2.0, 3.0]),
            (binary_cross_entropy(&matrix, Mean), [2.0, 3.0]),
            (categorical_cross_entropy(&matrix, Mean), [2.0, 3.0]),
            (bce_with_logits(&matrix, Mean, None), [2.0, 3.0]),
            (dropout(&matrix, 0.1), [2.0, 2.0]),
            (split_heads([8, 128, 512], 8), [2.0, 2.0]),
            (activation("gelu", &matrix), [2.0, 3.0]),
            (prelu(&images, &[16]), [2.0, 3.0]),
            (formula("DyT", [4, 256, 512]), [2.0, 3.0]),
            (formula("layer_norm", [4, 256, 512]), [2.0, 3.0]),
            (formula("logsumexp", [4, 256, 512]), [1.0, 2.0]),
            (activation("silu_mul", &matrix), [3.0, 5.0]),
            (activation("swiglu", &matrix), [1.5, 2.5]),
            (pool(POOLS[0], images, square([2, 2, 0, 1]), false), [1.25 + byte / 4.0; 2]),
            (pool(POOLS[1], images, square([3, 1, 1, 1]), false), [2.0 + byte; 2]),
            (
                pool(POOLS[2], images, square([3, 1, 1, 1]), false),
                [3.0 + 10.0 * map_byte, 2.0 + map_byte],
            ),
        ];
        cases.extend(ROPES.map(|op| (rope(op, [8, 32, 32, 64], &[32, 32]), [2.0, 2.0])));
        for (row, needed) in cases {
            let mut tensors = row.tensors(dtype, &device())?;
            for (tensor, input) in tensors.iter_mut().zip(&row.inputs) {
                if input.is_usually_trained() {
                    *tensor = variable(tensor)?;
                }
            }
            record(&row.op, dtype, tensors[0].elem_count(), needed, &passes(&row, &tensors)?);
        }
    }
    record(
        "clipping, then AdamW",
        DType::F32,
        1 << 17,
        [3.0, 7.0],
        &optimizer_launches(DType::F32)?,
    );
    let table = lines.join("\n");
    assert!(include_str!("../docs/cuda.md").contains(&table), "docs/cuda.md should hold:\n{table}");
    Ok(())
}

#[test]
fn fused_attention_takes_three_launches_reads_heads_in_place_and_writes_no_scores() -> Result<()> {
    let device = device();
    for dim in [64, 128] {
        let (time, heads, kv_heads) = (384, 2, 1);
        let vars = [heads, kv_heads, kv_heads]
            .map(|heads| Var::ones((1, time, heads, dim), DType::BF16, &device).unwrap());
        let [q, k, v] = vars.each_ref().map(|var| var.detach().transpose(1, 2).unwrap());
        let requested = [false, true].map(|causal| {
            simulator::launches();
            Sdpa::new().causal(causal).forward(&q, &k, &v).unwrap();
            let [launch] = &simulator::launches()[..] else { panic!("a strided head was copied") };
            launch.requested
        });
        assert!(requested[1] < 0.8 * requested[0], "causal blocks are not skipped: {requested:?}");

        let leaves = [q, k, v].map(|heads| variable(&heads.contiguous().unwrap()).unwrap());
        let mask = Tensor::zeros((1, 1, 1, time), DType::F32, &device)?;
        launches();
        let y = Sdpa::new()
            .causal(true)
            .mask(&mask)
            .dropout(0.1)
            .forward(&leaves[0], &leaves[1], &leaves[2])?;
        candle_fused::backward(&y)?;
        let launched = launches();
        // y and the three gradients, and six floats for each query.
        let results = 2 * (2 * heads + 2 * kv_heads) * time * dim + 24 * heads * time;
        assert_eq!(launched.len(), 3, "{launched:?}");
        assert_eq!(launched.iter().map(|launch| launch.stored).sum::<f64>(), results as f64);
    }
    Ok(())
}

#[test]
fn mixed_precision_gives_cublas_and_the_fused_attention_bf16() -> Result<()> {
    let heads = Var::ones((1, 2, 64, 64), DType::F32, &device())?;
    let layer = Linear::new(Tensor::ones((64, 64), DType::F32, &device())?, None);
    for (precision, expected) in [(Precision::Full, 0), (Precision::Bf16, 1)] {
        let count = |name: &str, op: &dyn Fn() -> candle_core::Result<Tensor>| -> Result<usize> {
            simulator::launches();
            let y = with_precision(precision, op)?;
            let gradients = candle_fused::backward(&y)?;
            assert_eq!([y.dtype(), gradients.get(&heads).unwrap().dtype()], [DType::F32; 2]);
            Ok(simulator::launches().iter().filter(|launch| launch.kernel.ends_with(name)).count())
        };
        // Both operands of both products, and the three kernels of attention.
        assert_eq!(count("cast_f32_bf16", &|| layer.forward(&heads))?, 4 * expected);
        assert_eq!(
            count("_64_bf16", &|| Sdpa::new().forward(&heads, &heads, &heads))?,
            3 * expected
        );
    }
    Ok(())
}
