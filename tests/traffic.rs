//! What the simulator's counters say about the CUDA kernels. Run it under tools/with-cuda-sim.

mod table;

use std::collections::BTreeSet;

use anyhow::Result;
use candle_core::{DType, Tensor, Var};
use candle_fused::loss::Reduction::Mean;
use candle_fused::{AdamW, Optimizer, optim};
use table::ops::*;
use table::results::views;
use table::{Row, device, rows, variable};

struct Launch {
    kernel: String,
    requested: f64,
    /// Bytes written, and distinct bytes read: a second read of a byte is the cache's business.
    moved: f64,
    sectors: f64,
    is_parallel: bool,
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
    let mut log = vec![0u8; 1 << 20];
    // SAFETY: the simulator exports the function with this signature, and it stays within the buffer.
    let len = unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"ptxsimTakeLaunches".as_ptr());
        assert!(
            !symbol.is_null(),
            "this test needs the simulator: run it under tools/with-cuda-sim"
        );
        std::mem::transmute::<*mut libc::c_void, unsafe extern "C" fn(*mut u8, usize) -> usize>(
            symbol,
        )(log.as_mut_ptr(), log.len())
    };
    let parse = |line: &str| {
        let (kernel, numbers) = line.split_once(' ').unwrap();
        let [loaded, stored, distinct, sectors, warps, blocks] =
            numbers.split(' ').map(|number| number.parse().unwrap()).collect::<Vec<f64>>()[..]
        else {
            panic!("{line}")
        };
        Launch {
            kernel: kernel.to_owned(),
            requested: loaded + stored,
            moved: distinct + stored,
            sectors,
            is_parallel: warps > 1.0 && blocks > 1.0,
        }
    };
    str::from_utf8(&log[..len])
        .unwrap()
        .lines()
        .map(parse)
        .filter(|launch| KERNELS.contains(&launch.kernel) || launch.kernel == "memcpy_dtoh")
        .collect()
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
    all.extend(launches());
    for row in rows().iter().filter(|row| !row.is_small()) {
        let leaves = row.tracked(&row.tensors(DType::F32, &device())?)?;
        let launched: Vec<Launch> = passes(row, &leaves)?.into_iter().flatten().collect();
        let read_back: f64 = launched
            .iter()
            .filter(|launch| launch.kernel == "memcpy_dtoh")
            .map(|launch| launch.requested)
            .sum();
        let indices = leaves.iter().find(|leaf| leaf.dtype().is_int());
        let allowed = indices
            .map_or(0, |indices| if row.multiplies { 8 * indices.elem_count() + 128 } else { 8 });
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
    // The scores of attention are always aligned.
    let unreachable = ["attention_softmax_scalar_f32"];
    let mut missed = kernels();
    missed.retain(|kernel| {
        (kernel.ends_with("_f32") || kernel.ends_with("_i64"))
            && !unreachable.contains(&kernel.as_str())
    });
    missed
        .retain(|kernel| !all.iter().any(|launch| launch.kernel == *kernel && launch.is_parallel));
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
