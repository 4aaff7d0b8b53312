//! A LoRA layer as one op, at each precision, against its formula in Candle's own ops in f64.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_fused::loss::{CrossEntropy, Loss, Reduction};
use candle_fused::pretrained::{Lora, LoraConfig};
use candle_fused::{
    Linear, Precision, VarBuilder, backward, checkpoint, linear, manual_seed, no_grad, ops,
    training, with_precision,
};

use crate::support::*;
use crate::table::{DTYPES, device};

/// The largest relative error among the output and the gradients of x, A and B.
fn error(
    [rows, inputs, outputs, rank]: [usize; 4],
    dtype: DType,
    dropout: f32,
    precision: Precision,
) -> Result<f64> {
    let (weight, bias) = (random(1, &[outputs, inputs], dtype), random(2, &[outputs], dtype));
    let tensors = HashMap::from([
        ("layer.weight".to_owned(), weight.clone()),
        ("layer.bias".to_owned(), bias.clone()),
    ]);
    let config = LoraConfig::new(&["layer"]).rank(rank).alpha(3.0 * rank as f64).dropout(dropout);
    let lora = Lora::new(VarBuilder::from_tensors(tensors, dtype, &device()), config)?;
    let (layer, vars) =
        (linear(inputs, outputs, lora.var_builder().pp("layer"))?, lora.trainable()?);
    let [a, b] = ["layer.lora_A.weight", "layer.lora_B.weight"].map(|key| get(&vars, key));
    b.set(&random(3, b.dims(), b.dtype()))?;
    let (x, upstream) =
        (tracked(random(4, &[2, rows, inputs], dtype)), random(5, &[2, rows, outputs], dtype));

    manual_seed(0);
    let y = training(|| with_precision(precision, || layer.forward(&x)))?;
    let gradients = backward(&(&y * &upstream)?)?;
    assert_eq!(y.dtype(), dtype);

    manual_seed(0);
    let wide = |tensor: &Tensor| tensor.detach().to_dtype(DType::F64);
    let (leaves, mask) =
        ([&x, &a, &b], ops::dropout(&filled(1.0, x.shape(), DType::F64), dropout)?);
    let exact @ [x, a, b] = &leaves.map(|leaf| tracked(wide(leaf).unwrap()));
    let update = (x * mask)?.broadcast_matmul(&a.t()?)?.broadcast_matmul(&b.t()?)?;
    let expected = (x.broadcast_matmul(&wide(&weight)?.t()?)?.broadcast_add(&wide(&bias)?)?
        + (update * 3.0)?)?;
    let exact_gradients = (&expected * wide(&upstream)?)?.sum_all()?.backward()?;
    let gaps = leaves
        .iter()
        .zip(exact)
        .map(|(own, exact)| gap(gradients.get(own).unwrap(), exact_gradients.get(exact).unwrap()));
    Ok(gaps.fold(gap(&y, &expected), f64::max))
}

#[test]
fn it_has_the_results_of_its_formula_in_every_dtype() -> Result<()> {
    for shape in [[1, 3, 2, 1], [7, 20, 9, 4], [25, 70, 45, 16], [17, 40, 130, 33]] {
        for (dtype, tolerance) in DTYPES.into_iter().zip([1e-14, 1e-6, 1e-3, 8e-3]) {
            for dropout in [0.0, 0.25] {
                let error = error(shape, dtype, dropout, Precision::Full)?;
                assert!(
                    error <= tolerance,
                    "{shape:?} in {dtype:?}, with dropout {dropout}: {error}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_lower_precision_costs_no_more_than_its_rounding() -> Result<()> {
    for (precision, tolerance) in [(Precision::Bf16, 8e-3), (Precision::Int8, 1.5e-2)] {
        for (dtype, dropout) in
            [(DType::F32, 0.0), (DType::F32, 0.25), (DType::BF16, 0.0), (DType::F16, 0.25)]
        {
            let error = error([25, 130, 70, 16], dtype, dropout, precision)?;
            assert!(error <= tolerance, "{precision:?} in {dtype:?}: {error}");
        }
    }
    Ok(())
}

fn has_integer_matmuls() -> bool {
    #[cfg(target_arch = "x86_64")]
    return device().is_cpu() && is_x86_feature_detected!("avx2");
    #[cfg(target_arch = "aarch64")]
    return device().is_cpu() && std::arch::is_aarch64_feature_detected!("dotprod");
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    false
}

#[test]
fn only_a_frozen_weight_is_rounded_to_integers_and_then_in_both_directions() -> Result<()> {
    let (x, weight) =
        (tracked(random(1, &[40, 128], DType::F32)), random(2, &[64, 128], DType::F32));
    let results = |weight: &Tensor, precision| -> Result<_> {
        let layer = Linear::new(weight.clone(), None);
        let forward = || with_precision(precision, || layer.forward(&x));
        let (y, unrecorded) = (forward()?, no_grad(forward)?);
        let again = layer.clone();
        let replayed = with_precision(precision, || {
            checkpoint(move |xs| again.forward(&xs[0]), std::slice::from_ref(&x))
        })?;
        assert_eq!((values(&unrecorded), gradient(&replayed, &x)), (values(&y), gradient(&y, &x)));
        Ok([values(&y), gradient(&y, &x)])
    };
    let [integers, halves] =
        [results(&weight, Precision::Int8)?, results(&weight, Precision::Bf16)?];
    assert_eq!([0, 1].map(|at| integers[at] != halves[at]), [has_integer_matmuls(); 2]);
    let trained = tracked(weight);
    assert_eq!(results(&trained, Precision::Int8)?, halves);
    // A weight that a checkpoint computes from a variable is not frozen, in either of its runs.
    let segment = move |xs: &[Tensor]| Linear::new(trained.neg()?.neg()?, None).forward(&xs[0]);
    let y = with_precision(Precision::Int8, || checkpoint(segment, std::slice::from_ref(&x)))?;
    assert_eq!([values(&y), gradient(&y, &x)], halves);
    Ok(())
}

#[test]
fn rows_without_a_label_change_neither_the_loss_nor_a_gradient() -> Result<()> {
    let targets = Tensor::new(&[[-100i64, 2, -100], [0, -100, 4]], &device())?;
    let (x, weight) =
        (tracked(random(1, &[2, 3, 8], DType::F64)), tracked(random(2, &[5, 8], DType::F64)));
    for reduction in [Reduction::None, Reduction::Sum, Reduction::Mean] {
        let criterion = CrossEntropy::new().reduction(reduction);
        let logits = Linear::new(weight.clone(), None).forward(&x)?;
        let expected = criterion.forward(&logits.flatten_to(1)?, &targets.flatten_all()?)?;
        let actual = criterion.forward_linear(&x, &weight, None, &targets)?;
        assert_eq!(actual.dims(), if reduction == Reduction::None { &[2, 3][..] } else { &[] });
        assert_close(&values(&actual), &values(&expected), 1e-13);
        for leaf in [&x, &weight] {
            assert_close(&gradient(&actual.sqr()?, leaf), &gradient(&expected.sqr()?, leaf), 1e-11);
        }
    }
    Ok(())
}

#[test]
fn a_change_of_dtype_rounds_as_candle_does_in_both_directions() -> Result<()> {
    for (from, to) in DTYPES.into_iter().flat_map(|from| DTYPES.map(|to| (from, to))) {
        for rows in [0, 3, 700] {
            let (leaf, upstream) =
                (tracked(random(1, &[150, rows], from)), random(2, &[rows, 150], to));
            let y = ops::to_dtype(&leaf.t()?, to)?;
            assert_eq!((y.dtype(), y.dims()), (to, &[rows, 150][..]));
            if rows > 0 {
                assert_eq!(values(&y), values(&leaf.t()?.to_dtype(to)?));
                assert_eq!(
                    gradient(&(y * &upstream)?, &leaf),
                    values(&upstream.t()?.to_dtype(from)?)
                );
            }
        }
    }
    assert_error(ops::to_dtype(&random(1, &[2], DType::F32), DType::U8), "dtype is u8");
    Ok(())
}
