//! What is still candle-nn's own has right gradients, or docs/switching.md says that it has none.

use anyhow::Result;
use candle_core::DType::{F32, F64};
use candle_core::{Device, Module, Tensor};
use candle_fused::gradcheck::GradCheck;
use candle_fused::{Activation, attention, kv_cache, ops, rotary_emb, sampling};

use crate::table::{Values, variable};

type Function<'a> = &'a dyn Fn(&[Tensor]) -> candle_core::Result<Tensor>;

fn inputs(shapes: &[&[usize]]) -> Vec<Tensor> {
    let input = |(seed, dims): (u64, &&[usize])| {
        Values::Between(-2.0, 2.0).tensor(dims, seed, F64, &Device::Cpu).unwrap()
    };
    (0..).zip(shapes).map(input).collect()
}

#[track_caller]
fn assert_right(shapes: &[&[usize]], function: Function) {
    let report = GradCheck::new().run(function, &inputs(shapes)).unwrap();
    assert!(report.passed(), "{report}");
}

#[test]
fn the_functions_and_containers_are_right() {
    let (image, angles): (&[usize], &[usize]) = (&[2, 4, 2, 6], &[2, 3]);
    assert_right(&[image], &|xs| ops::pixel_shuffle(&xs[0], 2));
    assert_right(&[image], &|xs| ops::pixel_unshuffle(&xs[0], 2));
    assert_right(&[image], &|xs| ops::replication_pad2d(&xs[0], 1));
    assert_right(&[image, &[6]], &|xs| ops::rms_norm_slow(&xs[0], &xs[1], 1e-5));
    assert_right(&[image, &[6], &[6]], &|xs| ops::layer_norm_slow(&xs[0], &xs[1], &xs[2], 1e-5));
    assert_right(&[image, angles, angles], &|xs| rotary_emb::rope_slow(&xs[0], &xs[1], &xs[2]));
    assert_right(&[image, angles, angles], &|xs| rotary_emb::rope_i_slow(&xs[0], &xs[1], &xs[2]));
    assert_right(&[image], &|xs| {
        let layers =
            candle_fused::seq().add(ops::Identity::new()).add(candle_fused::func(|x| x.tanh()));
        xs[0].apply(&layers)?.apply_t(&candle_fused::func_t(|x, _| x.sqr()), true)
    });
}

/// At kinks, and where `exp` overflows, they need `ops::activate`.
#[test]
fn the_activation_variants_are_right_between_their_kinks() {
    use Activation::*;
    #[rustfmt::skip]
    let variants = [
        Gelu, NewGelu, Relu, Relu2, Relu6, Silu, Sigmoid, HardSigmoid, Swiglu, Swish, Mish, HardSwish,
        Elu(0.5), LeakyRelu(0.1), GeluPytorchTanh,
    ];
    for variant in variants {
        assert_right(&[&[3, 10]], &|xs| variant.forward(&(&xs[0] * 4.0)?));
    }
}

#[test]
fn the_inference_helpers_cut_the_graph() -> Result<()> {
    let x = variable(&inputs(&[&[1, 2, 2, 4]])[0].to_dtype(F32)?)?;
    let outputs = [
        kv_cache::KvCache::new(2, 8).append(&x, &x)?.0,
        attention::flash_attn::<f32>(&x, &x, &x, 1.0, attention::AttnMask::None, None, None)?,
        sampling::gumbel_softmax(&x, 1.0, 3)?,
    ];
    assert_eq!(outputs.map(|output| output.track_op()), [false; 3]);
    Ok(())
}
