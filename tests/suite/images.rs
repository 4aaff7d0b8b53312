//! Convolutions, resampling and activations on inputs that the table does not have.

use anyhow::Result;
use candle_core::DType::{F16, F32, F64, I64};
use candle_core::{Module, Tensor};
use candle_fused::{
    Activation, BatchNorm, Conv2dConfig, Convolution, Embedding, PReLU, VarBuilder, Window, loss,
    ops,
};

use crate::support::*;
use crate::table::device;

fn x(dims: &[usize]) -> Tensor {
    random(0, dims, F32)
}

#[test]
fn bad_geometry_is_an_error() {
    let (plain, images, weight) = (Convolution::new(), x(&[1, 4, 5, 5]), x(&[4, 4, 3, 3]));
    let conv = |settings: Convolution| settings.conv2d(&images, &weight, None);
    let transposed = |settings: Convolution| settings.conv_transpose2d(&images, &weight, None);
    assert_error(conv(plain.stride((1, 0))), "conv2d: stride is 0, expected 1 to 2^30");
    assert_error(conv(plain.dilation(0)), "dilation is 0");
    assert_error(conv(plain.padding(usize::MAX)), "padding is 18446744073709551615");
    assert_error(conv(plain.padding(1 << 30)), "expected at most 2^48 elements");
    assert_error(conv(plain.dilation(3)), "the kernel spans 7, expected at most the 5 positions");
    assert_error(conv(plain.groups(0)), "groups is 0, expected a divisor");
    assert_error(conv(plain.groups(2)), "expected 8 channels");
    assert_error(
        conv(plain.stride(2).output_padding(1)),
        "expected 0 unless the convolution is transposed",
    );
    assert_error(
        plain.groups(2).conv2d(&images, &x(&[3, 2, 1, 1]), None),
        "groups is 2, expected a divisor",
    );
    assert_error(
        transposed(plain.padding(4)),
        "padding is 4, expected less than half of the 7 outputs",
    );
    assert_error(transposed(plain.stride(2).output_padding(2)), "expected less than the stride");
    assert_error(
        plain.conv2d(&images, &weight, Some(&x(&[3]))),
        "bias has shape [3], expected [4]",
    );
    assert_error(plain.conv2d(&images, &x(&[4, 4, 0, 3]), None), "expected no empty axis");
    assert_error(plain.padding(2).conv2d(&x(&[1, 4, 0, 5]), &weight, None), "an axis of length 0");
    assert_error(plain.conv1d(&images, &weight, None), "expected [batch, channels, length]");
    assert_error(
        plain.stride((1, 2)).conv1d(&x(&[1, 1, 4]), &x(&[1, 1, 2]), None),
        "expected one number",
    );
    for groups in [0, 2] {
        let config = Conv2dConfig { groups, ..Default::default() };
        let layer = candle_fused::conv2d(4, 3, 1, config, VarBuilder::zeros(F32, &device()));
        assert_error(layer, &format!("conv2d: groups is {groups}, expected a divisor of"));
    }
    assert_error(ops::avg_pool2d(&images, Window::new(2, 0)), "avg_pool2d: stride is (0, 0)");
    assert_error(ops::upsample_nearest2d(&images, 0, 2), "the size is [0, 2], expected 1 or more");
    assert_error(
        ops::adaptive_avg_pool2d(&x(&[1, 1, 0, 2]), 1, 1),
        "expected spatial dimensions that are not empty",
    );
    assert_error(
        ops::upsample_bilinear2d(&images, usize::MAX, 2, true),
        "expected at most 2^48 elements",
    );
    assert_error(ops::upsample_nearest1d(&images, 2), "expected [batch, channels, length]");
}

#[test]
fn bad_settings_of_activations_and_losses_are_errors() {
    let matrix = x(&[2, 4]);
    assert_error(ops::leaky_relu(&matrix, f64::NAN), "leaky_relu: negative_slope is NaN");
    assert_error(
        ops::activate_mul(&matrix, &matrix, Activation::Swiglu),
        "expected an elementwise one",
    );
    assert_error(
        PReLU::new(x(&[3]), false).forward(&matrix),
        "prelu: weight has shape [3], expected one value, or",
    );
    assert_error(
        PReLU::new(x(&[4]), true).forward(&matrix),
        "expected one value, since is_scalar is set",
    );
    assert_error(loss::huber(&matrix, &matrix, -1.0), "huber: delta is -1, expected 0 or more");
    assert_error(loss::nll(&matrix, &filled(4.0, 2, I64)), "nll: target has 4 at position 0");
}

#[test]
fn far_apart_taps_and_windows_cost_no_more_than_near_ones() -> Result<()> {
    let (images, weight) =
        (tracked(filled(2.0, (1, 1, 2, 2), F32)), tracked(filled(3.0, (1, 1, 3, 3), F32)));
    let far = Convolution::new().padding(1 << 30).dilation(1 << 30);
    for y in [far.conv2d(&images, &weight, None)?, far.conv_transpose2d(&images, &weight, None)?] {
        assert_eq!((values(&y), gradient(&y, &images)), (vec![6.0; 4], vec![3.0; 4]));
        assert_eq!(gradient(&y, &weight), [0.0, 0.0, 0.0, 0.0, 8.0, 0.0, 0.0, 0.0, 0.0]);
    }
    let y = far.conv1d(&filled(2.0, (1, 1, 1), F32), &filled(3.0, (1, 1, 3), F32), None)?;
    assert_eq!(values(&y), [6.0]);
    let y = Convolution::new().padding(1).stride(1 << 30).conv2d(&images, &weight, None)?;
    assert_eq!((values(&y), gradient(&y, &images)), (vec![24.0], vec![3.0; 4]));
    Ok(())
}

#[test]
fn an_infinite_input_reaches_only_the_windows_over_it() -> Result<()> {
    let line = tensor(&[1.0, 1.0, 1.0, 1.0, f64::INFINITY], (1, 1, 5), F32);
    let weight = tracked(filled(1.0, (1, 1, 2), F32));
    let y = Convolution::new().conv1d(&line, &weight, None)?;
    assert_eq!(
        (values(&y), gradient(&y, &weight)),
        (vec![2.0, 2.0, 2.0, f64::INFINITY], vec![4.0, f64::INFINITY])
    );
    Ok(())
}

#[test]
fn a_fused_relu_with_running_statistics_keeps_infinities_out_of_the_gradient() -> Result<()> {
    let norm = BatchNorm::new_no_bias(1, filled(0.0, 1, F32), filled(4.0, 1, F32), 0.0)?;
    let input = tracked(tensor(&[f64::NEG_INFINITY, 0.0, f64::INFINITY], (3, 1), F32));
    assert_eq!(gradient(&norm.forward_relu_t(&input, false)?, &input), [0.0, 0.0, 0.5]);
    Ok(())
}

#[test]
fn resampling_adds_to_the_gradient_of_a_skip_connection() -> Result<()> {
    let image = tracked(x(&[1, 1, 2, 2]));
    let loss = (ops::upsample_nearest2d(&image, 4, 4)?.sum_all()? + image.sum_all()?)?;
    assert_eq!(gradient(&loss, &image), [5.0; 4]);
    Ok(())
}

#[test]
fn nearest_picks_the_input_that_pytorch_picks_in_f32() -> Result<()> {
    // Output 41 of 82 lies exactly where the second input starts.
    let line = ops::upsample_nearest1d(&tensor(&[0.0, 1.0], (1, 1, 2), F32), 82)?;
    assert_eq!(values(&line)[40..43], [0.0, 0.0, 1.0]);
    Ok(())
}

#[test]
fn activations_do_not_overflow_and_have_pytorchs_slope_at_a_kink() -> Result<()> {
    let slope = |function: &dyn Fn(&Tensor) -> candle_core::Result<Tensor>, at: f64, dtype| {
        let input = tracked(filled(at, 1, dtype));
        gradient(&function(&input).unwrap(), &input)[0]
    };
    let relu = |x: &Tensor| ops::activate(x, Activation::Relu);
    assert_eq!([slope(&ops::mish, 95.0, F32), slope(&ops::mish, 12.0, F16)], [1.0; 2]);
    assert_eq!(slope(&|x| ops::selu(x, 1.5, 1.25), 200.0, F32), 1.25);
    assert_eq!(
        [slope(&relu, 0.0, F32), slope(&|x| ops::leaky_relu(x, 0.25), 0.0, F32)],
        [0.0, 0.25]
    );
    assert_eq!(slope(&|x| relu(x)?.sqrt(), -1.0, F32), 0.0);
    assert!(values(&relu(&filled(f64::NAN, 1, F32))?)[0].is_nan());
    Ok(())
}

#[test]
fn a_long_sum_of_one_thing_is_off_by_a_few_roundings() -> Result<()> {
    // The simulator is slow, and a plain f32 sum of the fewer terms is already 1e-4 off.
    let len = if device().is_cpu() { 1 << 20 } else { 1 << 14 };
    let tenth = values(&filled(0.1, 1, F32))[0];
    let assert_total = |output: Tensor, of: &Tensor| {
        let totals = gradient(&(output * 0.1).unwrap(), of);
        assert_close(&totals, &vec![tenth * len as f64; totals.len()], 2e-6);
    };
    let (one, line) =
        (|dims: &[usize]| tracked(filled(1.0, dims, F32)), filled(1.0, (1, 2, len), F32));
    let table = one(&[1, 2]);
    assert_total(Embedding::new(table.clone(), 2).forward(&filled(0.0, len, I64))?, &table);
    let (weight, bias) = (one(&[2, 1, 1]), one(&[2]));
    let y = Convolution::new().groups(2).conv1d(&line, &weight, Some(&bias))?;
    assert_total(y.clone(), &weight);
    assert_total(y, &bias);
    assert_total(PReLU::new(bias.clone(), false).forward(&line.neg()?)?.neg()?, &bias);
    let pixel = one(&[1, 1, 1, 1]);
    for (height, width) in [(1, len), (len, 1)] {
        assert_total(ops::upsample_nearest2d(&pixel, height, width)?, &pixel);
        let mean = ops::adaptive_avg_pool2d(&filled(0.1, (1, 1, height, width), F32), 1, 1)?;
        assert_close(&values(&mean.to_dtype(F64)?), &[tenth], 2e-6);
    }
    Ok(())
}
