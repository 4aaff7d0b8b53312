//! Reproduces the bugs in docs/candle-faults.md. When one of these fails, Candle has fixed that bug.

use anyhow::Result;
use candle_core::DType::{BF16, F32, F64, U32};
use candle_core::{Device, Tensor, Var};
use candle_fused::attention::{AttnMask, flash_attn};
use candle_fused::kv_cache::KvCache;
use candle_fused::{Convolution, backward, ops};

use crate::support::*;
use crate::table::results::error;

fn on_cpu(seed: u64, dims: &[usize]) -> Tensor {
    tracked(random(seed, dims, F64).to_device(&Device::Cpu).unwrap())
}

/// Candle's result is far from the right one, and a backward through it fails with `advice`.
#[track_caller]
fn assert_refused(candles: &Tensor, right: &Tensor, advice: &str) {
    assert!(error(&values(candles), &values(right)) > 0.1);
    assert_error(backward(candles), advice);
    assert_error(ops::add(candles, candles).unwrap().backward(), advice);
}

#[test]
fn conv_transpose1d_is_wrong_for_a_batch() -> Result<()> {
    let (x, w) = (on_cpu(0, &[2, 3, 5]), on_cpu(1, &[3, 2, 3]));
    let right = Convolution::new().conv_transpose1d(&x, &w, None)?;
    let advice = "expected candle_fused::Convolution::conv_transpose1d";
    assert_refused(&x.conv_transpose1d(&w, 0, 0, 1, 1, 1)?, &right, advice);
    Ok(())
}

#[test]
fn conv1d_misreads_a_strided_kernel() -> Result<()> {
    let (x, w) = (on_cpu(0, &[1, 3, 7]), on_cpu(1, &[3, 2, 3]).transpose(0, 1)?);
    let right = Convolution::new().conv1d(&x, &w, None)?;
    assert_refused(
        &x.conv1d(&w, 0, 1, 1, 1)?,
        &right,
        "expected candle_fused::Convolution::conv1d",
    );
    Ok(())
}

#[test]
fn matmul_is_wrong_for_transposed_matrices_times_a_broadcast_one() -> Result<()> {
    if cfg!(any(feature = "mkl", feature = "accelerate")) {
        return Ok(());
    }
    let (a, b) = (on_cpu(0, &[2, 4, 3]).t()?, on_cpu(1, &[4, 5]).broadcast_left(2)?);
    assert_refused(&a.matmul(&b)?, &a.contiguous()?.matmul(&b)?, "expected contiguous()");
    Ok(())
}

#[test]
fn gather_misreads_an_input_that_is_larger_than_its_index() -> Result<()> {
    let (x, ids) = (on_cpu(0, &[2, 3, 4]), Tensor::zeros((2, 2, 1), U32, &Device::Cpu)?);
    let right = x.narrow(1, 0, 2)?.contiguous()?.gather(&ids, 2)?;
    assert_refused(&x.gather(&ids, 2)?, &right, "expected the input narrowed");
    Ok(())
}

#[test]
fn sum_adds_halves_in_half_precision() -> Result<()> {
    let ones = Tensor::ones((1000, 2), BF16, &Device::Cpu)?;
    assert_eq!(values(&ones.sum(0)?), [256.0; 2]);
    assert_eq!(values(&ones.to_dtype(F32)?.sum(0)?), [1000.0; 2]);
    let plane = tracked(Tensor::ones((1, 1, 32, 32), BF16, &Device::Cpu)?);
    assert_refused(
        &plane.avg_pool2d(32)?,
        &plane.max_all()?,
        "expected candle_fused::ops::avg_pool2d",
    );
    Ok(())
}

#[test]
fn pow_is_nan_for_a_negative_base_and_for_zero_to_the_zero() -> Result<()> {
    let (base, exponent) = (tensor(&[-2.0, 0.0], 2, F64), tensor(&[2.0, 0.0], 2, F64));
    assert!(values(&base.pow(&exponent)?).iter().all(|power| power.is_nan()));
    assert_eq!(values(&base.powf(2.0)?), [4.0, 0.0]);
    Ok(())
}

#[test]
fn bilinear_resizing_does_not_record_its_scale() -> Result<()> {
    let scaled = on_cpu(0, &[1, 1, 5, 5]).upsample_bilinear2d_with_scale(1.5, 1.5, false)?;
    assert_error(backward(&scaled), "expected candle_fused::ops::upsample_bilinear2d");
    Ok(())
}

#[test]
fn kernels_without_a_backward_cut_the_graph() -> Result<()> {
    let x = Var::ones((1, 2, 2, 8), F32, &Device::Cpu)?;
    assert!(!candle_nn::ops::softmax_last_dim(&x)?.track_op());
    assert!(!flash_attn::<f32>(&x, &x, &x, 1.0, AttnMask::causal(), None, None)?.track_op());
    Ok(())
}

#[test]
fn writing_in_place_cuts_the_graph() -> Result<()> {
    let (x, room) = (on_cpu(0, &[1, 2]), Tensor::zeros((1, 2), F64, &Device::Cpu)?);
    room.slice_set(&x, 0, 0)?;
    room.scatter_add_set(&Tensor::zeros((1, 2), U32, &Device::Cpu)?, &x, 0)?;
    let (keys, _) = KvCache::new(0, 4).append(&x, &x)?;
    assert!(!room.track_op() && !keys.track_op());
    Ok(())
}

#[test]
fn a_binary_op_of_empty_tensors_forgets_the_second() -> Result<()> {
    let [a, b] = [0, 1].map(|seed| on_cpu(seed, &[2]));
    let grads = backward(&(a.narrow(0, 0, 0)? * b.narrow(0, 0, 0)?)?)?;
    assert!(grads.get(&a).is_some() && grads.get(&b).is_none());
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn some_of_candles_cuda_kernels_fail_on_empty_tensors() {
    let empty = Tensor::zeros((0, 2), F32, &crate::table::device()).unwrap();
    assert!(empty.to_dtype(F64).is_err());
}

#[cfg(feature = "cuda")]
#[test]
fn avg_pool2d_divides_in_f32_on_cuda() -> Result<()> {
    let mean = values(&filled(1.0, (1, 1, 3, 1), F64).avg_pool2d((3, 1))?)[0];
    assert_eq!(mean, 3.0 * f64::from(1.0f32 / 3.0));
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn index_add_panics_on_cuda_for_a_view_with_an_offset() -> Result<()> {
    let (x, ids) = (filled(0.0, 3, F64).narrow(0, 1, 2)?, filled(0.0, 1, U32));
    let add_to = |x: &Tensor| x.index_add(&ids, &filled(1.0, 1, F64), 0);
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| add_to(&x))).is_err());
    assert_eq!(values(&add_to(&x.force_contiguous()?)?), [1.0, 0.0]);
    Ok(())
}

#[test]
fn candles_own_pass_has_its_own_rules_above_the_last_op_of_the_crate() -> Result<()> {
    let x = tracked(tensor(&[1.0, 2.0, 3.0, 4.0], (1, 1, 2, 2), F64));
    let pooled = x.max_pool2d(2)?;
    assert_eq!(gradient(&pooled, &x), [0.0, 0.0, 0.0, 0.25]);
    assert_eq!(values(backward(&pooled)?.get(&x).unwrap()), [0.0, 0.0, 0.0, 1.0]);
    let below_a_loss = candle_fused::loss::mse(&pooled, &filled(3.5, (1, 1, 1, 1), F64))?;
    assert_eq!(gradient(&below_a_loss, &x), [0.0, 0.0, 0.0, 1.0]);
    Ok(())
}

#[test]
fn bf16_sums_and_products_round_towards_zero_on_arm_but_not_in_backward() -> Result<()> {
    let filled = |value: f64| Tensor::full(value, 64, &Device::Cpu)?.to_dtype(BF16);
    // bf16 has steps of 1/128 here. The exact results are 1 + 0.75 steps and 1 + 20.75 steps.
    let (sum, product) =
        ([filled(1.0)?, filled(0.75 / 128.0)?], [filled(1.0625)?, filled(1.09375)?]);
    let steps = |tensor: &Tensor| (values(tensor)[0] - 1.0) * 128.0;
    let lost = if cfg!(target_arch = "aarch64") { 1.0 } else { 0.0 };
    assert_eq!(steps(&(&product[0] * &product[1])?), 21.0 - lost);
    assert_eq!(steps(&ops::broadcast_mul(&product[0], &product[1])?), 21.0);
    assert_eq!(steps(&ops::add(&sum[0], &sum[1])?), 1.0);
    if cfg!(target_arch = "aarch64") {
        assert_eq!(steps(&(&sum[0] + &sum[1])?), 0.0);
    }
    let x = tracked(filled(1.0)?);
    let chained = ((&x * &product[0])? * &product[1])?;
    assert_eq!(steps(backward(&chained)?.get(&x).unwrap()), 21.0);
    let joined = ((&x * &sum[0])? + (&x * &sum[1])?)?;
    assert_eq!(steps(backward(&joined)?.get(&x).unwrap()), 1.0);
    Ok(())
}
