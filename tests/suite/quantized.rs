//! Layers on quantized weights, against the same layers in f64 on the values that Candle reads from the blocks.

use std::borrow::Cow;
use std::collections::HashMap;

use anyhow::Result;
use candle_core::quantized::{QStorage, QTensor};
use candle_core::{DType, Device, Module, Tensor, safetensors};
use candle_fused::loss::CrossEntropy;
use candle_fused::pretrained::{LazyTensor, Lora, LoraConfig, Weights, tied_weight};
use candle_fused::quantized::GgmlDType::{self, *};
use candle_fused::quantized::{
    dequantize, fitting_type, from_qtensor, quantize, to_qtensor, type_of,
};
use candle_fused::{Embedding, Linear, VarBuilder, backward, embedding, linear, manual_seed, ops};

use crate::support::*;
use crate::table::{DTYPES, device};

const TYPES: [GgmlDType; 10] = [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K];

/// A weight, and its values in f64.
fn weight(kind: GgmlDType, dims: &[usize], dtype: DType) -> Result<[Tensor; 2]> {
    let blocks = to_qtensor(&random(1, dims, DType::F32), kind)?;
    let values = blocks.dequantize(&Device::Cpu)?.to_dtype(DType::F64)?.to_device(&device())?;
    Ok([from_qtensor(&blocks, dtype, &device())?, values])
}

/// The output of `op` and the gradient of x, for an upstream gradient that varies.
fn results(x: &Tensor, op: impl Fn(&Tensor) -> candle_core::Result<Tensor>) -> Result<[Tensor; 2]> {
    let x = tracked(x.clone());
    let y = op(&x)?;
    let upstream = random(7, y.dims(), DType::BF16).to_dtype(y.dtype())?;
    let gradients = backward(&(&y * upstream)?)?;
    Ok([y, gradients.get(&x).expect("a gradient").clone()])
}

#[track_caller]
fn assert_same(actual: [Tensor; 2], expected: [Tensor; 2], tolerance: f64) {
    for (actual, expected) in actual.iter().zip(&expected) {
        let gap = gap(actual, expected);
        assert!(gap <= tolerance, "{gap} in {:?} of shape {:?}", actual.dtype(), actual.dims());
    }
}

fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-14,
        DType::F32 => 1e-6,
        DType::F16 => 1e-3,
        _ => 8e-3,
    }
}

#[test]
fn any_bits_are_read_as_candle_reads_them() -> Result<()> {
    for kind in TYPES {
        let len = 6 * 512 / kind.block_size() * kind.type_size();
        let bytes: Vec<u8> = values(&random(2, &[len], DType::F64))
            .iter()
            .map(|value| (value * 1e6) as i64 as u8)
            .collect();
        let blocks =
            QTensor::new(QStorage::from_data(Cow::Owned(bytes), &Device::Cpu, kind)?, (6, 512))?;
        let weight = from_qtensor(&blocks, DType::F32, &device())?;
        assert_eq!(
            (type_of(&weight), weight.dims(), weight.dtype()),
            (Some(kind), &[6, 512][..], DType::F32)
        );
        let (actual, expected) =
            (values(&dequantize(&weight)?), values(&blocks.dequantize(&Device::Cpu)?));
        assert!(
            actual.iter().zip(&expected).all(|(a, b)| a == b || a.is_nan() && b.is_nan()),
            "{kind:?}"
        );
    }
    Ok(())
}

#[test]
fn rounding_keeps_a_group_of_equal_values_and_a_view_and_refuses_what_it_cannot_hold() -> Result<()>
{
    let matrix =
        Tensor::cat(&[random(1, &[1, 256], DType::F32), filled(0.5, (1, 256), DType::F32)], 0)?;
    for kind in TYPES {
        assert_close(
            &values(&dequantize(&quantize(&matrix.narrow(0, 1, 1)?, kind)?)?),
            &[0.5; 256],
            0.02,
        );
    }
    assert_error(quantize(&filled(f64::NAN, (1, 32), DType::F32), Q8_0), "NaN");
    assert_error(quantize(&filled(1e9, (1, 32), DType::F32), Q4_0), "huge");
    assert_error(quantize(&matrix.narrow(1, 0, 96)?, Q4K), "a multiple of 256");
    assert_error(quantize(&matrix.flatten_all()?, Q8_0), "has shape [512]");
    assert_error(quantize(&matrix, Q8K), "expected one of");
    assert_eq!(
        [576, 512, 100].map(|columns| fitting_type(Q4K, columns)),
        [Some(Q5_0), Some(Q4K), None]
    );
    Ok(())
}

#[test]
fn linear_gives_the_output_and_the_gradient_of_its_values() -> Result<()> {
    for (case, kind) in TYPES.into_iter().enumerate() {
        for (at, rows) in [1, 5, 37].into_iter().enumerate() {
            let dtype = DTYPES[(case + at) % 4];
            let [weight, exact] = weight(kind, &[43, 256 * (1 + case % 2)], dtype)?;
            let (x, bias) = (random(3, &[1, rows, weight.dim(1)?], dtype), random(4, &[43], dtype));
            let reference = Linear::new(exact, Some(bias.to_dtype(DType::F64)?));
            let layer = Linear::new(weight, Some(bias));
            let expected = results(&x.to_dtype(DType::F64)?, |x| reference.forward(x))?;
            assert_same(results(&x, |x| layer.forward(x))?, expected, tolerance(dtype));
        }
    }
    Ok(())
}

#[test]
fn some_rows_and_a_transpose_work_and_any_other_view_is_an_error() -> Result<()> {
    let [weight, exact] = weight(Q5_0, &[64, 64], DType::F32)?;
    let views: [fn(&Tensor) -> candle_core::Result<Tensor>; 4] = [
        |all| all.narrow(0, 7, 20),
        |all| all.narrow(0, 5, 1),
        Tensor::t,
        |all| all.narrow(0, 3, 40)?.t(),
    ];
    for view in views {
        let [layer, reference] = [&weight, &exact].map(|all| Linear::new(view(all).unwrap(), None));
        let x = random(3, &[9, layer.weight().dim(1)?], DType::F32);
        let expected = results(&x.to_dtype(DType::F64)?, |x| reference.forward(x))?;
        assert_same(results(&x, |x| layer.forward(x))?, expected, 1e-6);
    }
    for view in [weight.narrow(1, 32, 32)?, weight.reshape((256, 16))?] {
        let x = random(3, &[2, view.dim(1)?], DType::F32);
        assert_error(Linear::new(view, None).forward(&x), "expected whole rows");
    }
    assert_error(
        Embedding::new(weight.t()?, 64).forward(&Tensor::new(&[1u32], &device())?),
        "transpose",
    );
    Ok(())
}

#[test]
fn a_table_gives_its_rows_and_a_head_its_loss() -> Result<()> {
    for (kind, dtype) in [Q8_0, Q4K, Q6K, Q2K].into_iter().zip(DTYPES) {
        let [weight, exact] = weight(kind, &[50, 256], dtype)?;
        let (table, ids) = (
            Embedding::new(weight.clone(), 256),
            Tensor::new(&[[49, 0], [u32::MAX, 49]], &device())?,
        );
        let expected = Embedding::new(exact.to_dtype(dtype)?, 256).forward(&ids)?;
        assert_eq!(
            (values(&table.forward(&ids)?), table.forward(&ids)?.dtype()),
            (values(&expected), dtype)
        );
        assert_error(
            table.forward(&Tensor::new(&[50u32], &device())?),
            "expected an index in 0..50",
        );
        assert_eq!(table.forward(&ids.narrow(0, 0, 0)?)?.dims(), [0, 2, 256]);

        let targets = Tensor::from_iter(
            (0..60).map(|row| if row % 4 == 0 { -100 } else { row % 50i64 }),
            &device(),
        )?;
        let x = (random(3, &[60, 256], dtype) / 8.0)?;
        let expected = results(&x.to_dtype(DType::F64)?, |x| {
            candle_fused::loss::Loss::forward(
                &CrossEntropy::new(),
                &Linear::new(exact.clone(), None).forward(x)?,
                &targets,
            )
        })?;
        let actual =
            results(&x, |x| CrossEntropy::new().forward_linear(x, &weight, None, &targets))?;
        assert_same(actual, expected, tolerance(dtype));
    }
    Ok(())
}

#[test]
fn no_other_op_reads_the_blocks_as_numbers() -> Result<()> {
    let [weight, exact] = weight(Q8_0, &[32, 32], DType::F32)?;
    let (x, ids) = (exact.to_dtype(DType::F32)?, Tensor::new(&[31u32], &device())?);
    for outcome in [
        x.matmul(&weight),
        x.matmul(&weight.t()?),
        &x + &weight,
        &weight + &weight,
        &weight * 2.0,
        weight.sqr(),
        weight.sum_all(),
        weight.max(1),
        weight.to_dtype(DType::BF16),
        weight.t()?.contiguous(),
        weight.index_select(&ids, 0),
        Tensor::cat(&[&weight, &weight], 0),
        Tensor::cat(&[&weight, &x], 1),
        weight.to_vec2::<f32>().map(|_| x.clone()),
        candle_core::Var::from_tensor(&weight).map(candle_core::Var::into_inner),
    ] {
        assert!(outcome.is_err());
    }
    let sum = candle_fused::fuse(|[a, b]| a + b)?;
    for outcome in [
        ops::softmax_last_dim(&weight),
        ops::add(&x, &weight),
        ops::to_dtype(&weight, DType::F16),
        sum.apply([&x, &weight]),
        Linear::new(x.clone(), None).forward(&weight),
        Linear::new(weight.clone(), None).forward(&weight.t()?),
    ] {
        assert_error(outcome, "is quantized to Q8_0");
    }
    Ok(())
}

/// A table, a layer and a head that is tied to the table.
fn loss(vb: VarBuilder) -> candle_core::Result<Tensor> {
    let (table, ids) =
        (embedding(40, 64, vb.pp("embed_tokens"))?, Tensor::arange(0u32, 40, &device())?);
    let (layer, head) =
        (linear(64, 64, vb.pp("layer"))?, tied_weight(table.embeddings(), &vb, "lm_head.weight")?);
    CrossEntropy::new().forward_linear(
        &(layer.forward(&table.forward(&ids)?)? / 8.0)?,
        &head,
        None,
        &ids,
    )
}

fn tensors() -> HashMap<String, Tensor> {
    let shapes: [(&str, &[usize]); 3] =
        [("embed_tokens.weight", &[40, 64]), ("layer.weight", &[64, 64]), ("layer.bias", &[64])];
    (0..)
        .zip(shapes)
        .map(|(seed, (key, dims))| (key.to_owned(), random(seed, dims, DType::F32)))
        .collect()
}

/// The loss and each gradient of a LoRA that has moved from its start.
fn lora_results(base: VarBuilder) -> Result<Vec<Tensor>> {
    manual_seed(0);
    let lora = Lora::new(base, LoraConfig::new(&["layer"]).trainable_tokens("embed_tokens", &[3]))?;
    loss(lora.var_builder())?;
    let vars = lora.trainable()?;
    let b = get(&vars, "layer.lora_B.weight");
    b.set(&random(9, b.dims(), DType::F32))?;
    let loss = loss(lora.var_builder())?;
    let (gradients, keys) = (
        backward(&loss)?,
        [
            "layer.lora_A.weight",
            "layer.lora_B.weight",
            "embed_tokens.token_adapter.trainable_tokens_delta",
        ],
    );
    Ok(keys
        .iter()
        .map(|key| gradients.get(&get(&vars, key)).unwrap().clone())
        .chain([loss])
        .collect())
}

#[test]
fn weights_that_are_quantized_as_they_load_train_a_lora_as_their_values_do() -> Result<()> {
    let folder = tempfile::tempdir()?;
    safetensors::save(&tensors(), folder.path().join("model.safetensors"))?;
    let open = || Weights::open(folder.path(), DType::F32, &device())?.quantize(Q4K);
    let (mut rounded, mut lazy) = (tensors(), std::collections::BTreeMap::new());
    for (key, tensor) in &mut rounded {
        let (floats, kind) =
            (tensor.to_device(&Device::Cpu)?, if tensor.rank() == 2 { Q5_0 } else { F32 });
        *tensor =
            QTensor::quantize(&floats, kind)?.dequantize(&Device::Cpu)?.to_device(&device())?;
        lazy.insert(
            key.clone(),
            LazyTensor::new(tensor.dims(), move || QTensor::quantize(&floats, kind)),
        );
    }
    let expected = lora_results(VarBuilder::from_tensors(rounded, DType::F32, &device()))?;
    for weights in [open()?, Weights::from_lazy(lazy, folder.path(), DType::F32, &device())?] {
        for (actual, expected) in lora_results(weights.var_builder())?.iter().zip(&expected) {
            assert!(gap(actual, expected) < 1e-5);
        }
        assert_eq!(type_of(&weights.var_builder().get((64, 64), "layer.weight")?), Some(Q5_0));
        weights.require_finite()?;
        assert_error(weights.trainable(), "is quantized and cannot train");
    }

    let weights = open()?;
    let lora = Lora::new(weights.var_builder(), LoraConfig::new(&["layer"]))?;
    loss(lora.var_builder())?;
    assert_error(lora.merge(), "layer.weight is quantized");
    assert_error(weights.clone().quantize(Q8_0), "is in use already");

    // What stays a float trains, and what was rounded is saved as it was in the file.
    let (weights, saved) =
        (open()?.keep_float(&["layer"])?.freeze(&["embed_tokens"])?, folder.path().join("saved"));
    loss(weights.var_builder())?;
    assert_eq!(weights.trainable()?.all_vars().len(), 2);
    weights.save(&saved)?;
    for (key, tensor) in safetensors::load(saved.join("model.safetensors"), &Device::Cpu)? {
        assert_eq!(values(&tensor), values(&tensors()[&key]));
    }
    Ok(())
}

#[test]
fn a_quantized_table_is_not_saved_with_the_values_of_a_trained_head_that_was_its_copy() -> Result<()>
{
    let (folder, table) = (tempfile::tempdir()?, random(1, &[4, 32], DType::F32));
    let tensors =
        HashMap::from(["lm_head.weight", "model.table.weight"].map(|key| (key, table.clone())));
    safetensors::save(&tensors, folder.path().join("model.safetensors"))?;
    let weights = Weights::open(folder.path(), DType::F32, &device())?;
    let weights = weights.quantize(Q8_0)?.keep_float(&["lm_head"])?.freeze(&["model"])?;
    tensors.keys().try_for_each(|key| weights.var_builder().get((4, 32), key).map(drop))?;
    get(&weights.trainable()?, "lm_head.weight").set(&table.zeros_like()?)?;
    weights.save(folder.path().join("saved"))?;
    let saved = safetensors::load(folder.path().join("saved/model.safetensors"), &Device::Cpu)?;
    assert_eq!(values(&saved["model.table.weight"]), values(&table));
    assert_eq!(values(&saved["lm_head.weight"]), [0.0; 128]);
    Ok(())
}
