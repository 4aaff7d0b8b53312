//! The size "gpu": the cases that say most in a few minutes there. Each outgrows an H100's cache.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Mutex;

use candle_core::{Module, Result, Tensor};
use candle_fused::loss::Reduction::Mean;
use candle_fused::pretrained::{Lora, LoraConfig};
use candle_fused::quantized::{GgmlDType, quantize};
use candle_fused::{Linear, VarBuilder};
use op_table::ops::*;
use op_table::{Input, Role, Row};

const MATRIX: [usize; 2] = [8192, 4096];
const RANK: usize = 16;

/// The most telling come first, in case the time runs out.
pub fn all() -> Vec<Row> {
    let images = [64, 64, 112, 112];
    let causal = Attention { causal: true, ..Attention::default() };
    let square = |settings: [usize; 4]| settings.map(|value| (value, value));
    vec![
        sdpa([8, 9, 2048, 64], [3, 2048, 64], causal),
        sdpa([2, 32, 2048, 128], [8, 2048, 128], causal),
        rms_norm(&MATRIX, 1),
        layer_norm(&MATRIX, 1, true),
        softmax(&MATRIX, 1, false),
        cross_entropy(&[1024, 49152], 1, Classes::default()),
        activation("silu_mul", &MATRIX),
        linear(&MATRIX, 4096, None),
        lora_linear(),
        quantized_linear(),
        linear_cross_entropy(&[8192, 576], 49152, false, Classes::default()),
        packed_attention(),
        formula("DyT", [8, 1024, 4096]),
        formula("rms_norm", [8, 1024, 4096]),
        conv(&[64, 64, 56, 56], 64, Conv::new(3, 1, 1)),
        conv(&[64, 256, 14, 14], 256, Conv::new(3, 1, 1)),
        conv(&[64, 96, 56, 56], 96, Conv::new(7, 1, 3).groups(96)),
        batch_norm(&images, true, true),
        pool(POOLS[0], images, square([3, 2, 1, 1]), false),
        embedding([49152, 576], &[65536], None),
        avg_pool(images, square([2, 2, 0, 1]), false),
        resize("upsample_bilinear2d", [64, 64, 56, 56], (112, 112)),
        activation("mish", &MATRIX),
        prelu(&images, &[64]),
        kl_div(&MATRIX, Mean),
        focal(&MATRIX, Mean),
        contrastive([8192, 768], 0, false),
        cumsum(&MATRIX, 1),
        rnn([128, 128, 512], 512, Rnn::default()),
        rnn([128, 128, 512], 512, Rnn { is_gru: true, ..Rnn::default() }),
    ]
}

/// An encoder's attention over 64 texts of 134 to 512 tokens, which lie end to end.
fn packed_attention() -> Row {
    let lengths: Vec<usize> = (0..64).map(|at| 512 - 6 * at).collect();
    let (tokens, sequences) = (lengths.iter().sum(), Some(&lengths[..]));
    let options = Attention { sequences, ..Attention::default() };
    let row = sdpa([1, 12, tokens, 64], [12, tokens, 64], options);
    // The row's own expression writes the scores out, slowly.
    Row { torch: format!("padded_attention({lengths:?}, q, k, v)"), ..row }
}

/// PyTorch multiplies by the floats.
fn quantized_linear() -> Row {
    frozen_linear("linear, q4_k", "F.linear(x, w)", |weight| {
        Ok(Linear::new(quantize(weight, GgmlDType::Q4K)?, None))
    })
}

fn lora_linear() -> Row {
    let torch = "F.linear(x, w) + F.linear(F.linear(x, a), b)";
    let mut row = frozen_linear("linear, LoRA", torch, |weight| {
        let tensors = HashMap::from([("layer.weight".to_owned(), weight.clone())]);
        let base = VarBuilder::from_tensors(tensors, weight.dtype(), weight.device());
        let lora = Lora::new(base, LoraConfig::new(&["layer"]).rank(RANK).alpha(RANK as f64))?;
        let (outputs, inputs) = weight.dims2()?;
        candle_fused::linear_no_bias(inputs, outputs, lora.var_builder().pp("layer"))
    });
    // These are for PyTorch. A `Lora` makes its own.
    row.inputs.push(Input::new("a", Role::Weight, &[RANK, 4096]));
    row.inputs.push(Input::new("b", Role::Weight, &[4096, RANK]));
    row
}

/// A layer on a weight that gets no gradient. Only the first call in each dtype builds it.
fn frozen_linear(op: &str, torch: &str, build: fn(&Tensor) -> Result<Linear>) -> Row {
    let mut inputs = linear(&MATRIX, 4096, None).inputs;
    inputs[1].role = Role::Constant;
    let layers = Mutex::new(HashMap::new());
    let call = move |xs: &[Tensor]| match layers.lock().unwrap().entry(xs[1].dtype()) {
        Entry::Occupied(layer) => Linear::forward(layer.get(), &xs[0]),
        Entry::Vacant(place) => place.insert(build(&xs[1])?).forward(&xs[0]),
    };
    Row { multiplies: true, ..Row::new(op, inputs, torch, call) }
}
