//! When memory runs out, a call fails with an error. An abort would end this test.

use candle_core::{DType, Device, Result, Var};
use candle_fused::loss::Reduction;
use candle_fused::{AdamW, Optimizer, backward};

use crate::allocator::{bytes, with_only};
use crate::random;
use crate::table::Row;
use crate::table::ops::*;

pub const CHECKS: &[crate::Check] = &[every_op, adamw];

const LONG: usize = 1 << 21;

/// Shapes for which working memory is large beside the inputs.
fn awkward_rows() -> Vec<Row> {
    let everything = Classes {
        smoothed: true,
        weighted: true,
        reduction: Reduction::None,
        ..Classes::default()
    };
    let square = |settings: [usize; 4]| settings.map(|value| (value, value));
    let mut rows = Vec::new();
    for dims in [[2, LONG], [LONG, 2]] {
        let [height, width] = dims;
        rows.extend([
            layer_norm(&dims, 1, true),
            group_norm(&dims, width / 2),
            batch_norm(&dims, true, true),
            softmax(&dims, 0, false),
            softmax(&dims, 1, true),
            activation("swiglu", &dims),
            embedding(dims, &[height], None),
            rope("rope_i", [1, 1, height, width], &[height, width / 2]),
            cross_entropy(&dims, 1, everything),
            cross_entropy(&[1, height, width], 1, Classes { soft: true, ..everything }),
            categorical_cross_entropy(&dims, Reduction::None),
            bce_with_logits(&dims, Reduction::Mean, Some(&dims)),
            linear(&[height, 1], width, Some(&[width])),
            linear_cross_entropy(&[height, 1], width, true, everything),
            dropout(&dims, 0.5),
            add(&dims),
            prelu(&dims, &[width]),
            formula("layer_norm", [1, height, width]),
            cumsum(&dims, 0),
            cumsum(&dims, 1),
            nll(&dims, false),
            resize(RESIZINGS[2], [1, 1, height, width], (height + 1, width - 1)),
            conv(&[1, 1, height, width], 1, Conv::new(2, 1, 0)),
            split_heads([1, height, width], 2),
            channels_last(&[1, height, width]),
        ]);
        rows.extend(POOLS.map(|op| pool(op, [1, 1, height, width], square([2, 1, 1, 1]), false)));
    }
    rows.extend([
        conv(&[1, LONG / 4, 2], 1, Conv::new(2, 1, 0)),
        conv(&[1, 1, 1], 1, Conv::new(LONG / 64, LONG / 64, 0).transposed(0)),
        rnn([LONG / 256, 4, 2], 16, Rnn { has_lengths: true, ..Rnn::default() }),
        softmax(&[LONG / 8, 20], 0, false),
        sdpa([1, 1, 2, 1], [1, LONG, 1], Attention { capped: true, ..Attention::default() }),
        sdpa(
            [1, 1, 2, 1],
            [1, LONG, 1],
            Attention { bias: Some(&[1, 1, 2, LONG]), dropout: 0.5, ..Attention::default() },
        ),
        batch_norm(&[1, LONG / 64, 128], true, true),
        sdpa([LONG / 16, 1, 1, 1], [1, 1, 1], Attention::default()),
        sdpa([1, 2, 200, 2], [2, LONG / 32, 2], Attention { causal: true, ..Attention::default() }),
    ]);
    rows
}

fn every_op() -> Result<()> {
    let (mut calls, mut refusals) = (0, 0);
    for row in awkward_rows() {
        for dtype in [DType::F32, DType::F16] {
            // Shown with --nocapture.
            println!("{} in {dtype:?}", row.name());
            let leaves = row.tracked(&row.tensors(dtype, &Device::Cpu)?)?;
            let pass = || backward(&(row.call)(&leaves)?).map(drop);
            // This counts what the crate asks for in advance, too.
            let (peak, _) = bytes(pass)?;
            for sixths in 1..6 {
                calls += 1;
                if let Err(error) = with_only(peak * sixths / 6, pass) {
                    assert!(error.to_string().contains("cannot allocate"), "{error}");
                    refusals += 1;
                }
            }
        }
    }
    // The rest needed only small blocks.
    assert!(2 * refusals > calls, "{refusals} of {calls} calls were refused");
    Ok(())
}

fn adamw() -> Result<()> {
    let vars = vec![random(&[2 * LONG])?, random(&[2 * LONG])?];
    let values =
        |vars: &[Var]| vars.iter().map(|var| var.to_vec1::<f32>()).collect::<Result<Vec<_>>>();
    let (before, grads) = (values(&vars)?, backward(&vars[0].mul(&vars[1])?)?);
    let mut optimizer = AdamW::new_lr(vars.clone(), 0.1)?;
    // Room for three of the four moments.
    let refusal = with_only(7 * 4 * LONG, || optimizer.step(&grads));
    assert!(refusal.is_err_and(|error| error.to_string().contains("cannot allocate")));
    assert!(values(&vars)? == before);
    optimizer.step(&grads)
}
