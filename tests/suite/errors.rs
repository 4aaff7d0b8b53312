//! Bad input gets a message that names the op, the argument, what came and what was expected.

use candle_core::DType::{F32, I64};
use candle_core::{Module, Tensor};
use candle_fused::loss::{self, BinaryCrossEntropyWithLogits, CrossEntropy, Loss};
use candle_fused::{
    BatchNorm, Embedding, GroupNorm, LayerNorm, Linear, Window, gradcheck, ops, rotary_emb,
};

use crate::support::*;

fn x(dims: &[usize]) -> Tensor {
    random(0, dims, F32)
}

#[test]
fn norms() {
    assert_error(
        ops::rms_norm(&x(&[2, 3]), &x(&[4]), 1e-5),
        "rms_norm: input has shape [2, 3], expected it to end with the shape of weight, [4]",
    );
    assert_error(
        ops::rms_norm(&x(&[2, 3]), &x(&[]), 1e-5),
        "rms_norm: weight has shape [], expected rank 1 or more",
    );
    assert_error(
        ops::layer_norm(&x(&[2, 3]), &x(&[3]), &x(&[2]), 1e-5),
        "layer_norm: bias has shape [2], expected [3]",
    );
    assert_error(
        LayerNorm::new_no_bias(x(&[3]), f64::NAN).forward(&x(&[3])),
        "layer_norm: eps is NaN, expected a finite number",
    );
    for groups in [0, 4] {
        assert_error(
            GroupNorm::new(x(&[6]), x(&[6]), 6, groups, 1e-5),
            "expected a divisor of num_channels, 6",
        );
    }
    let group = |weight| GroupNorm::new(x(&[weight]), x(&[6]), 6, 2, 1e-5).unwrap();
    assert_error(
        group(6).forward(&x(&[6])),
        "group_norm: input has shape [6], expected [N, 6, ...]",
    );
    assert_error(group(5).forward(&x(&[2, 6])), "group_norm: weight has shape [5], expected [6]");
    let batch = BatchNorm::new_no_bias(3, x(&[3]), x(&[3]), 1e-5).unwrap();
    assert_error(
        batch.forward_train(&x(&[2, 4])),
        "batch_norm: input has shape [2, 4], expected [N, 3, ...]",
    );
    assert_eq!(values(batch.running_mean()), values(&x(&[3])));
    assert_error(ops::softmax(&x(&[2, 3]), 2), "softmax: dimension index 2 out of range");
}

#[test]
fn lookups() {
    let layer = Embedding::new(x(&[4, 2]), 2);
    assert_error(
        layer.forward(&tensor(&[0.0, 4.0, 9.0], 3, I64)),
        "embedding: ids has 4 at position 1, expected an index in 0..4",
    );
    assert_error(layer.forward(&tensor(&[-1.0], 1, I64)), "ids has -1 at position 0");
    assert_error(
        layer.with_padding_idx(4).forward(&filled(0.0, 1, I64)),
        "padding_idx is 4, expected an index in 0..4",
    );
    assert_error(
        Embedding::new(x(&[4, 2]), 3).forward(&filled(0.0, 1, I64)),
        "weight has shape [4, 2], expected [rows, 3]",
    );
    assert_error(
        Embedding::new(x(&[0, 2]), 2).forward(&filled(0.0, 1, I64)),
        "expected an index in 0..0",
    );
    assert_error(
        rotary_emb::rope(&x(&[1, 1, 2, 3]), &x(&[2, 1]), &x(&[2, 1])),
        "rope: input has shape [1, 1, 2, 3], expected rank 4 with an even",
    );
    assert_error(
        rotary_emb::rope_i(&x(&[1, 1, 3, 4]), &x(&[3, 2]), &x(&[2, 2])),
        "rope_i: sin has shape [2, 2], expected [3 or more, 2]",
    );
}

#[test]
fn losses() {
    assert_error(loss::mse(&x(&[4, 1]), &x(&[4])), "mse: target has shape [4], expected [4, 1]");
    assert_error(
        BinaryCrossEntropyWithLogits::new().pos_weight(x(&[2])).forward(&x(&[3]), &x(&[3])),
        "pos_weight has shape [2], expected one that broadcasts to [3]",
    );
    let (logits, classes) = (x(&[2, 3]), tensor(&[0.0, 3.0], 2, I64));
    assert_error(
        loss::cross_entropy(&logits, &classes),
        "cross_entropy: target has 3 at position 1, expected an index in 0..3",
    );
    assert_error(
        loss::cross_entropy(&logits, &filled(0.0, 3, I64)),
        "expected integer classes of shape [2] or float probabilities of shape [2, 3]",
    );
    assert_error(loss::cross_entropy(&x(&[2, 0]), &classes), "expected at least one class");
    assert_error(
        CrossEntropy::new().label_smoothing(1.5).forward(&logits, &classes),
        "label_smoothing is 1.5, expected a number from 0 to 1",
    );
    assert_error(
        CrossEntropy::new().weight(x(&[2])).forward(&logits, &classes),
        "weight has shape [2], expected [3]",
    );
    assert_error(CrossEntropy::new().class_dim(2).forward(&logits, &classes), "class_dim");
    let fused = |loss: CrossEntropy, weight: &[usize], bias: &[usize]| {
        loss.forward_linear(&logits, &x(weight), Some(&x(bias)), &classes)
    };
    assert_error(fused(CrossEntropy::new(), &[3, 3], &[3]), "target has 3 at position 1");
    assert_error(
        fused(CrossEntropy::new(), &[4, 2], &[4]),
        "hidden has shape [2, 3], expected [..., 2]",
    );
    assert_error(fused(CrossEntropy::new(), &[4, 3], &[3]), "bias has shape [3], expected [4]");
    assert_error(
        fused(CrossEntropy::new().class_dim(0), &[4, 3], &[4]),
        "class_dim is 0, expected the last dimension",
    );
    assert_error(
        loss::get("hinge"),
        "\"hinge\", expected one of mse, binary_crossentropy, categorical_crossentropy",
    );
}

#[test]
fn pooling() {
    let pool = |window| ops::max_pool2d(&x(&[1, 1, 4, 4]), window);
    assert_error(pool(Window::new(0, 1)), "max_pool2d: kernel is (0, 0), expected 1 to 65536");
    assert_error(pool(Window::new(2, (1, 0))), "stride is (1, 0), expected 1 to");
    assert_error(pool(Window::new(2, 1).dilation(0)), "dilation is (0, 0)");
    assert_error(
        pool(Window::new((2, 7), 1).padding(1)),
        "the window spans 7, expected at most the padded width of the input, 6",
    );
    assert_error(
        pool(Window::new(2, 1).padding(2)),
        "a window covers only padding along the input",
    );
    assert_error(
        pool(Window::new(2, 1).padding(1).dilation(5)),
        "a window covers only padding along the input",
    );
    assert_error(
        ops::min_channel_energy_conv2d(&x(&[4, 4]), Window::new(2, 2)),
        "expected [batch, channels, height, width]",
    );
    assert_error(
        ops::closest_to_target_pool2d(&x(&[1, 1, 4, 4]), Window::new(2, 2), f64::NAN),
        "target is NaN, expected a finite number",
    );
}

#[test]
fn products_and_activations() {
    assert_error(
        Linear::new(x(&[2, 3]), None).forward(&x(&[4, 2])),
        "linear: input has shape [4, 2], expected [..., 3]",
    );
    assert_error(
        Linear::new(x(&[3]), None).forward(&x(&[3])),
        "linear: weight has shape [3], expected [outputs, inputs]",
    );
    assert_error(
        Linear::new(x(&[2, 3]), Some(x(&[3]))).forward(&x(&[4, 3])),
        "bias has shape [3], expected one that broadcasts with [4, 2]",
    );
    assert_error(
        ops::swiglu(&x(&[2, 3])),
        "swiglu: input has shape [2, 3], expected an even last dimension",
    );
    assert_error(
        ops::silu_mul(&x(&[2, 3]), &x(&[3])),
        "silu_mul: up has shape [3], expected [2, 3]",
    );
    let (q, k) = (x(&[1, 4, 2, 3]), x(&[1, 2, 5, 3]));
    assert_error(
        ops::sdpa(&q, &x(&[2, 5, 3]), &k, None, false, 1.0, 1.0),
        "sdpa: k has shape [2, 5, 3], expected [batch, heads, length, dim]",
    );
    assert_error(
        ops::sdpa(&q, &k, &x(&[1, 2, 4, 3]), None, false, 1.0, 1.0),
        "v has shape [1, 2, 4, 3], expected [1, 2, 5, 3]",
    );
    assert_error(
        ops::sdpa(&x(&[1, 3, 2, 3]), &k, &k, None, false, 1.0, 1.0),
        "k has 2 heads, expected a divisor of the 3 of q",
    );
    assert_error(
        ops::sdpa(&q, &k, &k, Some(&x(&[2, 4])), false, 1.0, 1.0),
        "mask has shape [2, 4], expected one that broadcasts to [1, 4, 2, 5]",
    );
    assert_error(ops::Sdpa::new().dropout(1.0).forward(&q, &k, &k), "sdpa: dropout is 1");
    let packed = x(&[1, 2, 5, 3]);
    let of_sequences = |options: ops::Sdpa| options.forward(&packed, &packed, &packed);
    assert_error(
        of_sequences(ops::Sdpa::new().sequences(&[2, 2])),
        "the 4 positions of the sequences",
    );
    assert_error(
        of_sequences(ops::Sdpa::new().sequences(&[2, 3]).mask(&x(&[3]))),
        "both `sequences` and `mask` are set",
    );
    assert_error(
        of_sequences(ops::Sdpa::new().sequences(&[2, 3]).bias(&x(&[5, 5]))),
        "bias has shape [5, 5]",
    );
    assert_error(
        ops::Sdpa::new().bias(&x(&[2, 4])).forward(&q, &k, &k),
        "sdpa: bias has shape [2, 4], expected one that broadcasts to",
    );
    assert_error(ops::sdpa(&q, &k, &k, None, false, f32::NAN, 1.0), "scale is NaN");
    assert_error(
        ops::sdpa(&q, &k, &k, None, false, 1.0, 0.0),
        "softcapping is 0, expected a finite number above 0",
    );
    assert_error(ops::dropout(&q, 1.0), "dropout: drop_p is 1");
}

#[test]
fn glue() {
    assert_error(ops::add(&x(&[2, 3]), &x(&[3])), "add: b has shape [3], expected [2, 3]");
    assert_error(
        ops::split_heads(&x(&[2, 6]), 2),
        "split_heads: input has shape [2, 6], expected [batch, time, features]",
    );
    for heads in [0, 4] {
        assert_error(
            ops::split_heads(&x(&[1, 2, 6]), heads),
            "expected a divisor of the 6 features",
        );
    }
    assert_error(
        ops::merge_heads(&x(&[1, 2, 6])),
        "merge_heads: input has shape [1, 2, 6], expected [batch, heads",
    );
}

#[test]
fn absurd_sizes_are_refused() {
    let huge = |dims: &[usize]| x(&[]).broadcast_as(dims).unwrap();
    assert_error(ops::silu(&huge(&[1 << 30, 1 << 30])), "expected at most 2^48 elements");
    assert_error(
        Linear::new(huge(&[1 << 40, 1]), None).forward(&huge(&[1 << 40, 1])),
        "the output has shape",
    );
    assert_error(
        ops::max_pool2d(&x(&[1, 1, 4, 4]), Window::new(2, 1).padding(usize::MAX)),
        "padding is",
    );
    assert_error(
        ops::max_pool2d(&x(&[1, 1, 4, 4]), Window::new(60_000, 1).padding(30_000)),
        "expected at most 8388608 positions",
    );
    assert_error(gradcheck::gradient_check(ops::silu, &huge(&[1 << 20])), "fast(true)");
    // Each of these would need 128 TiB, which is more than an address space.
    let (wide, tall, ids) = (
        huge(&[1 << 23, 1 << 22]),
        huge(&[1 << 45, 1]),
        filled(0.0, (), I64).broadcast_as(1usize << 45).unwrap(),
    );
    assert!(
        ops::softmax(&wide, 1).is_err()
            && loss::mse(&wide, &wide).is_err()
            && loss::cross_entropy(&tall, &ids).is_err()
    );
    assert!(
        ops::rms_norm(&tall.t().unwrap(), &huge(&[1 << 45]), 1e-5).is_err()
            && Linear::new(x(&[1, 1]), None).forward(&tall).is_err()
    );
    assert!(
        ops::max_pool2d(&huge(&[1, 1, 1 << 45, 1]), Window::new(1, 1)).is_err()
            && Embedding::new(x(&[1, 1]), 1).forward(&ids).is_err()
    );
    assert!(ops::dropout(&wide, 0.5).is_err() && ops::add(&wide, &wide).is_err());
    assert!(Linear::new(x(&[1 << 23, 0]), None).forward(&x(&[1 << 22, 0])).is_err());
    assert!(Linear::new(x(&[1, 1]), Some(wide.clone())).forward(&x(&[1, 1])).is_err());
    let (one, long) = (x(&[1, 1, 1, 1]), huge(&[1, 1, 1 << 45, 1]));
    assert!(ops::sdpa(&one, &long, &long, None, false, 1.0, 1.0).is_err());
}
