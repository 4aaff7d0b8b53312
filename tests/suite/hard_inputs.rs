//! Inputs that break naive kernels, each with its right result.

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32, F64, I64, U8, U32};
use candle_core::{D, DType, Module, ModuleT, Tensor};
use candle_fused::loss::{
    self, BinaryCrossEntropy, CategoricalCrossEntropy, CrossEntropy, Loss, Reduction,
};
use candle_fused::{BatchNorm, Embedding, GroupNorm, LayerNorm, Linear, RmsNorm, Window, ops};

use crate::support::*;
use crate::table::{DTYPES, device};

const INF: f64 = f64::INFINITY;

fn plain_layer_norm(size: usize, dtype: DType, eps: f64) -> LayerNorm {
    LayerNorm::new(filled(1.0, size, dtype), filled(0.0, size, dtype), eps)
}

fn batch_norm(channels: usize, dtype: DType) -> BatchNorm {
    BatchNorm::new_no_bias(
        channels,
        filled(0.0, channels, dtype),
        filled(1.0, channels, dtype),
        1e-5,
    )
    .unwrap()
}

#[test]
fn a_large_mean_does_not_cancel_the_variance() -> Result<()> {
    let x =
        tensor(&(0..16).map(|i| 100.0 + 0.001 * f64::from(i)).collect::<Vec<_>>(), (1, 16), F32);
    let exact = values(&plain_layer_norm(16, F64, 1e-5).forward(&x.to_dtype(F64)?)?);
    assert_close(&exact[..1], &[-1.3415], 2e-4);
    let group = GroupNorm::new(filled(1.0, 16, F32), filled(0.0, 16, F32), 16, 1, 1e-5)?;
    for y in [
        plain_layer_norm(16, F32, 1e-5).forward(&x)?,
        group.forward(&x)?,
        batch_norm(1, F32).forward_train(&x.t()?)?,
    ] {
        assert_close(&values(&y), &exact, 1e-5);
    }
    Ok(())
}

#[test]
fn an_eps_too_small_for_the_dtype_still_counts() -> Result<()> {
    let (x, bias) = (filled(3.0, (1, 8), F16), random(1, &[8], F16));
    assert_eq!(
        values(&LayerNorm::new(filled(1.0, 8, F16), bias.clone(), 1e-12).forward(&x)?),
        values(&bias)
    );
    assert_eq!(
        values(&GroupNorm::new(filled(1.0, 8, F16), bias.clone(), 8, 2, 1e-12)?.forward(&x)?),
        values(&bias)
    );
    assert_eq!(values(&RmsNorm::new(bias, 1e-12).forward(&x.zeros_like()?)?), [0.0; 8]);
    Ok(())
}

#[test]
fn half_types_are_summed_in_f32() -> Result<()> {
    assert_eq!(values(&ops::softmax_last_dim(&filled(0.0, 4096, F16))?), [1.0 / 4096.0; 4096]);
    assert_eq!(
        values(&loss::mse(&filled(1.5, 1_000_000, BF16), &filled(0.0, 1_000_000, BF16))?),
        [2.25]
    );
    let (x, bias) = (random(0, &[4096, 2], BF16), tracked(filled(0.0, 2, BF16)));
    assert_eq!(
        gradient(&LayerNorm::new(filled(1.0, 2, BF16), bias.clone(), 1e-5).forward(&x)?, &bias),
        [4096.0; 2]
    );
    assert_eq!(
        gradient(&Linear::new(random(1, &[2, 2], BF16), Some(bias.clone())).forward(&x)?, &bias),
        [4096.0; 2]
    );
    let (scalar, table) = (tracked(filled(0.0, (), BF16)), tracked(filled(0.0, (1, 2), BF16)));
    assert_eq!(
        gradient(
            &Linear::new(random(1, &[2, 2], BF16), Some(scalar.clone())).forward(&x)?,
            &scalar
        ),
        [8192.0]
    );
    assert_eq!(
        gradient(&Embedding::new(table.clone(), 2).forward(&filled(0.0, 4096, U32))?, &table),
        [4096.0; 2]
    );
    Ok(())
}

#[test]
fn dropout_rounds_once_and_takes_an_empty_tensor() -> Result<()> {
    // 3.5 / 0.9 is 3.889. With its factor rounded first, it would come out as 3.875.
    let kept = values(&ops::dropout(&filled(3.5, 100, BF16), 0.1)?);
    assert!(kept.contains(&3.890625) && kept.iter().all(|value| [0.0, 3.890625].contains(value)));
    assert_eq!(ops::dropout(&random(0, &[0, 3], F32), 0.1)?.dims(), [0, 3]);
    Ok(())
}

#[test]
fn a_zero_weight_has_finite_gradients() -> Result<()> {
    let (x, weight) =
        (tracked(tensor(&[3.0, 4.0], (1, 2), F64)), tracked(tensor(&[0.0, 1.0], 2, F64)));
    let (y, root) = (RmsNorm::new(weight.clone(), 0.0).forward(&x)?, 12.5f64.sqrt());
    assert_close(&gradient(&y, &weight), &[3.0 / root, 4.0 / root], 1e-14);
    assert_close(&gradient(&y, &x), &[-0.48 / root, 0.36 / root], 1e-14);
    Ok(())
}

#[test]
fn saturated_inputs_keep_their_digits() -> Result<()> {
    let bce = |target| {
        Ok::<_, anyhow::Error>(values(&loss::binary_cross_entropy_with_logit(
            &filled(20.0, 1, F32),
            &filled(target, 1, F32),
        )?))
    };
    assert_close(&[bce(1.0)?, bce(0.0)?].concat(), &[2.061_153_6e-9, 20.0], 1e-6);
    for activation in [ops::gelu, ops::gelu_erf, ops::silu] {
        for (dtype, size) in [(F16, 50.0), (F16, 6e4), (F32, 1e30)] {
            let x = tracked(tensor(&[size, -size], 2, dtype));
            assert_eq!(gradient(&activation(&x)?, &x), [1.0, 0.0]);
            assert_eq!(values(&activation(&x)?), [values(&x)[0], 0.0]);
        }
    }
    Ok(())
}

#[test]
fn probabilities_are_clamped_and_get_no_gradient_there() -> Result<()> {
    let (p, t) = (tracked(tensor(&[0.0, 1.0, 0.5], 3, F32)), tensor(&[1.0, 0.0, 1.0], 3, F32));
    let (binary, surprise) =
        (BinaryCrossEntropy::new().reduction(Reduction::None).forward(&p, &t)?, -1e-7f64.ln());
    assert_close(&values(&binary), &[surprise, surprise, 2f64.ln()], 1e-6);
    assert_eq!(gradient(&binary, &p), [0.0, 0.0, -2.0]);
    let categorical = CategoricalCrossEntropy::new().forward(&p, &t)?;
    assert_close(&values(&categorical), &[surprise + 2f64.ln()], 1e-6);
    assert_eq!(gradient(&categorical, &p), [0.0, 0.0, -2.0]);
    Ok(())
}

#[test]
fn minus_infinity_does_not_spoil_a_running_max() -> Result<()> {
    let (mut logits, mut one_hot) = (vec![-INF; 100_000], vec![0.0; 100_000]);
    (logits[77_777], one_hot[77_777]) = (10.0, 1.0);
    let x = tracked(tensor(&logits, (1, 100_000), F32));
    for target in [tensor(&[77_777.0], 1, I64), tensor(&one_hot, (1, 100_000), F32)] {
        let loss = loss::cross_entropy(&x, &target)?;
        assert_eq!(values(&loss), [0.0]);
        assert!(gradient(&loss, &x).iter().all(|&value| value == 0.0));
    }
    assert_eq!(values(&ops::softmax(&x, 1)?), one_hot);
    Ok(())
}

#[test]
fn nan_reaches_the_output_of_its_own_row_only() -> Result<()> {
    let x = tensor(&[0.0, f64::NAN, 1.0, 2.0, -INF, -INF], (3, 2), F32);
    let is_nan = |y: Tensor| values(&y).iter().map(|value| value.is_nan()).collect::<Vec<_>>();
    for y in [
        ops::softmax(&x, 1)?,
        ops::log_softmax(&x, 1)?,
        plain_layer_norm(2, F32, 1e-5).forward(&x)?,
    ] {
        assert_eq!(is_nan(y), [true, true, false, false, true, true]);
    }
    assert_eq!(
        is_nan(CrossEntropy::new().reduction(Reduction::None).forward(&x, &filled(0.0, 3, I64))?),
        [true, false, true]
    );
    Ok(())
}

#[test]
fn an_ignored_row_counts_for_nothing_whatever_it_holds() -> Result<()> {
    let x = tracked(tensor(&[0.0, 0.0, f64::NAN, INF], (2, 2), F32));
    let cases = [
        (CrossEntropy::new(), tensor(&[0.0, -100.0], 2, I64)),
        (CrossEntropy::new(), tensor(&[0.0, u32::MAX.into()], 2, U32)),
        (CrossEntropy::new().ignore_index(255), tensor(&[0.0, 255.0], 2, U8)),
    ];
    for (loss, target) in cases {
        let loss = loss.forward(&x, &target)?;
        assert_close(&values(&loss), &[2f64.ln()], 1e-6);
        assert_eq!(gradient(&loss, &x), [-0.5, 0.5, 0.0, 0.0]);
    }
    let nothing = CrossEntropy::new().label_smoothing(0.1).forward(&x, &filled(-100.0, 2, I64))?;
    assert_eq!((values(&nothing), gradient(&nothing, &x)), (vec![0.0], vec![0.0; 4]));
    Ok(())
}

#[test]
fn options_of_cross_entropy_work_together() -> Result<()> {
    let loss = CrossEntropy::new()
        .weight(tensor(&[0.2, 0.3], 2, F32))
        .label_smoothing(0.1)
        .class_dim(D::Minus2);
    let value = loss.forward(
        &tensor(&[1.0, 2.0, 3.0, 0.4], (2, 2), F64).t()?,
        &tensor(&[-100.0, 1.0], 2, I64),
    )?;
    // PyTorch's value.
    assert_close(&values(&value), &[2.5404506137088982], 1e-7);
    Ok(())
}

#[test]
fn there_is_no_limit_on_the_number_of_rows() -> Result<()> {
    let x = tracked(tensor(&[1.0, 3.0].repeat(65_537), (65_537, 2), F32));
    assert_eq!(values(&plain_layer_norm(2, F32, 0.0).forward(&x)?), [-1.0, 1.0].repeat(65_537));
    let loss =
        CrossEntropy::new().reduction(Reduction::None).forward(&x, &filled(1.0, 65_537, U32))?;
    let share = 1.0 / (1.0 + 2f64.exp());
    assert_close(&gradient(&loss, &x), &[share, -share].repeat(65_537), 1e-6);
    Ok(())
}

#[test]
#[ignore = "needs 9 GB of memory"]
fn offsets_go_past_32_bits() -> Result<()> {
    let (rows, tail) = ((1 << 23) + 16, random(0, &[16, 256], BF16));
    // An embedding moves the last rows into place, since Candle's own copies count in 32 bits.
    let ids = Tensor::from_iter(
        (0..rows as u32).map(|row| if row < 1 << 23 { u32::MAX } else { row % 16 }),
        &device(),
    )?;
    let x = Embedding::new(tail.clone(), 256).forward(&ids)?;
    let norm = plain_layer_norm(256, BF16, 1e-5);
    let last =
        |y: Tensor| Ok::<_, anyhow::Error>(values(&ops::silu(&y.narrow(0, rows - 16, 16)?)?));
    assert_eq!(last(norm.forward(&x)?)?, values(&ops::silu(&norm.forward(&tail)?)?));
    assert_eq!(last(ops::softmax(&x, 1)?)?, values(&ops::silu(&ops::softmax(&tail, 1)?)?));
    Ok(())
}

#[test]
fn a_window_always_has_a_winner() -> Result<()> {
    for dtype in DTYPES {
        let x =
            tracked(tensor(&[-INF, -INF, 0.0, f64::NAN, f64::NAN, f64::NAN], (1, 1, 1, 6), dtype));
        let window = Window::new((1, 2), (1, 2));
        for y in [
            ops::max_pool2d(&x, window)?,
            ops::closest_to_target_pool2d(&x, window, 0.0)?,
            ops::min_channel_energy_conv2d(&x, window)?,
        ] {
            assert!(
                matches!(values(&y)[..], [low, a, b] if low == -INF && a.is_nan() && b.is_nan())
            );
            assert_eq!(gradient(&y, &x), [1.0, 0.0, 0.0, 1.0, 1.0, 0.0]);
        }
    }
    Ok(())
}

#[test]
fn ceil_mode_drops_a_last_window_that_lies_in_the_padding() -> Result<()> {
    let window = Window::new((1, 2), (1, 2)).padding((0, 1)).ceil_mode(true);
    assert_eq!(
        values(&ops::max_pool2d(
            &tensor(&[-1.0, -2.0, -3.0, -5.0, -4.0], (1, 1, 1, 5), F32),
            window
        )?),
        [-1.0, -2.0, -4.0]
    );
    Ok(())
}

#[test]
fn statistics_of_too_little_change_nothing() -> Result<()> {
    let norm = batch_norm(5, F32);
    assert_error(
        norm.forward_train(&random(0, &[1, 5, 1, 1], F32)),
        "more than one value per channel",
    );
    assert_eq!(norm.forward_train(&random(0, &[0, 5, 9], F32))?.dims(), [0, 5, 9]);
    norm.forward_t(&random(0, &[4, 5], F32), false)?;
    assert_eq!(
        (values(norm.running_mean()), values(norm.running_var())),
        (vec![0.0; 5], vec![1.0; 5])
    );
    Ok(())
}

#[test]
fn the_gradients_of_a_tensor_used_twice_add_up() -> Result<()> {
    type Function = fn(&Tensor) -> candle_core::Result<Tensor>;
    let tied: Function = |table| {
        let ids = tensor(&[2.0, 0.0, 2.0], 3, U32);
        CrossEntropy::new().forward_linear(
            &Embedding::new(table.clone(), 4).forward(&ids)?,
            table,
            None,
            &ids,
        )
    };
    let attends_to_itself: Function =
        |x| x.reshape((1, 1, 3, 4)).and_then(|x| ops::sdpa(&x, &x, &x, None, true, 0.5, 1.0));
    for f in [
        tied,
        attends_to_itself,
        |x| loss::mse(x, x),
        |x| ops::silu_mul(x, x),
        |x| Linear::new(x.clone(), None).forward(x),
    ] {
        let x = tracked(random(0, &[3, 4], F64));
        let report = candle_fused::gradcheck::gradient_check(f, &x)?;
        assert!(report.passed(), "{report}");
        assert_close(
            &values(candle_fused::backward(&f(&x)?)?.get(&x).unwrap()),
            &gradient(&f(&x)?, &x),
            1e-13,
        );
    }
    Ok(())
}

#[test]
fn ids_of_every_integer_type_work_and_the_largest_gives_zeros() -> Result<()> {
    let table = tracked(tensor(&[1.0, 2.0, 3.0, 4.0], (2, 2), F32));
    let (layer, device) = (Embedding::new(table.clone(), 2), device());
    for ids in [
        Tensor::new(1u8, &device)?,
        Tensor::new(1u32, &device)?,
        Tensor::new(1i32, &device)?,
        Tensor::new(1i64, &device)?,
    ] {
        assert_eq!(layer.forward(&ids)?.to_vec1::<f32>()?, [3.0, 4.0]);
    }
    for ids in [Tensor::new(&[u32::MAX, 0], &device)?, Tensor::new(&[i64::MAX, 0], &device)?] {
        let rows = layer.forward(&ids)?;
        assert_eq!(
            (values(&rows), gradient(&rows, &table)),
            (vec![0.0, 0.0, 1.0, 2.0], vec![1.0, 1.0, 0.0, 0.0])
        );
    }
    Ok(())
}

/// transformers masks with the least float. A log-sum-exp in one float would make each weight 1 in backward.
#[test]
fn attention_under_a_huge_mask_on_every_key_has_the_gradient_of_a_mean() -> Result<()> {
    for dtype in [DType::F32, DType::BF16] {
        let [q, k, v] = [0, 1, 2].map(|seed| tracked(random(seed, &[1, 1, 4, 64], dtype)));
        let mask = filled(f32::MIN.into(), (1, 4), DType::F32);
        let y = ops::Sdpa::new().mask(&mask).forward(&q, &k, &v)?;
        assert_eq!(gradient(&y, &v), [1.0; 256]);
    }
    Ok(())
}

#[test]
fn half_attention_reads_heads_of_any_strides_and_gives_only_what_is_tracked() -> Result<()> {
    let packed = tracked(random(0, &[2, 70, 3, 2, 64], DType::BF16));
    let head = |which| packed.narrow(2, which, 1)?.squeeze(2)?.transpose(1, 2);
    let attend = |[q, k, v]: [Tensor; 3]| ops::Sdpa::new().causal(true).forward(&q, &k, &v);
    let heads = [head(0)?, head(1)?, head(2)?];
    let dense = heads.clone().map(|head| tracked(head.contiguous().unwrap()));
    let (strided, expected) = (attend(heads)?, attend(dense.clone())?);
    assert_eq!(values(&strided), values(&expected));
    let whole = strided.backward()?.remove(&packed).unwrap();
    for which in 0..3 {
        let alone = attend(
            [0, 1, 2].map(|at| if at == which { dense[at].clone() } else { dense[at].detach() }),
        )?;
        let part = whole.narrow(2, which, 1)?.squeeze(2)?.transpose(1, 2)?;
        assert_eq!(gradient(&alone, &dense[which]), values(&part));
    }
    Ok(())
}
