//! What `manual_seed` reaches besides dropout: initial values, and random tensors.

use candle_core::DType::{BF16, F16, F32, F64, U32};
use candle_core::{D, DType, Device, Module, Result, Shape, Tensor};
use candle_fused::var_builder::SimpleBackend;
use candle_fused::{
    AdamW, Init, Optimizer, VarBuilder, VarMap, checkpoint, fuse, linear, manual_seed, multinomial,
    ops, rand, randn, randperm, rng_state, seeded,
};

use crate::support::{assert_error, get, tensor, tracked, values};
use crate::table::device;
use crate::table::results::error;

fn by_name(vars: &VarMap) -> Vec<(String, Vec<f64>)> {
    let mut all: Vec<_> =
        vars.data().lock().unwrap().iter().map(|(name, var)| (name.clone(), values(var))).collect();
    all.sort_by(|a, b| a.0.cmp(&b.0));
    all
}

/// The mean and the standard deviation.
fn moments(values: &[f64]) -> [f64; 2] {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    [
        mean,
        (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / values.len() as f64)
            .sqrt(),
    ]
}

fn every_random_layer(seed: u64, dtype: DType, device: &Device) -> Result<VarMap> {
    manual_seed(seed);
    let vars = VarMap::new();
    let vb = VarBuilder::from_varmap(&vars, dtype, device).pp("model");
    linear(200, 100, vb.pp("linear"))?;
    linear(1, 1, vb.pp("tiny"))?;
    candle_fused::embedding(50, 40, vb.pp("embedding"))?;
    candle_fused::conv1d(2, 3, 3, Default::default(), vb.pp("conv1d"))?;
    candle_fused::conv2d_no_bias(2, 3, 3, Default::default(), vb.pp("conv2d"))?;
    candle_fused::conv_transpose1d(2, 3, 3, Default::default(), vb.pp("up1d"))?;
    candle_fused::conv_transpose2d(2, 3, 3, Default::default(), vb.pp("up2d"))?;
    candle_fused::lstm(3, 4, candle_fused::LSTMConfig::default_no_bias(), vb.pp("lstm"))?;
    candle_fused::gru(3, 4, candle_fused::GRUConfig::default_no_bias(), vb.pp("gru"))?;
    seeded(vb.clone()).get_with_hints(7, "own", Init::Uniform { lo: 1.0, up: 2.0 })?;
    Ok(vars)
}

#[test]
fn a_seed_gives_every_layer_the_same_values_on_every_device() -> Result<()> {
    for dtype in [F32, F64, BF16] {
        let first = by_name(&every_random_layer(1, dtype, &device())?);
        assert_eq!(by_name(&every_random_layer(1, dtype, &Device::Cpu)?), first);
        let other = by_name(&every_random_layer(2, dtype, &device())?);
        assert!(
            first.len() == 17
                && first.iter().zip(&other).all(|(a, b)| a.0.starts_with("model.") && a != b)
        );
    }
    let vars = every_random_layer(1, F32, &device())?;
    let [mean, deviation] = moments(&values(&get(&vars, "model.linear.weight")));
    assert!(mean.abs() < 0.003 && (deviation - 0.1).abs() < 0.002, "{mean} {deviation}");
    assert!(
        values(&get(&vars, "model.linear.bias"))
            .iter()
            .all(|bias| bias.abs() <= 200f64.sqrt().recip())
    );
    Ok(())
}

#[test]
fn values_that_exist_or_that_a_backend_chose_stay() -> Result<()> {
    struct Small(VarMap);

    impl SimpleBackend for Small {
        fn get(
            &self,
            shape: Shape,
            name: &str,
            _: Init,
            dtype: DType,
            device: &Device,
        ) -> Result<Tensor> {
            let init = if name == "bias" {
                Init::Const(0.0)
            } else {
                Init::Randn { mean: 0.0, stdev: 0.02 }
            };
            self.0.get(shape, name, init, dtype, device)
        }

        fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
            self.0.get_unchecked(name, dtype, device)
        }

        fn contains_tensor(&self, name: &str) -> bool {
            self.0.contains_tensor(name)
        }
    }

    let vars = every_random_layer(1, F32, &device())?;
    let (before, stream) = (by_name(&vars), rng_state());
    linear(200, 100, VarBuilder::from_varmap(&vars, F32, &device()).pp("model.linear"))?;
    assert_eq!((by_name(&vars), rng_state()), (before, stream));
    let layer =
        linear(64, 16, VarBuilder::from_backend(Box::new(Small(VarMap::new())), F32, device()))?;
    assert!(
        moments(&values(layer.weight()))[1] < 0.03 && values(layer.bias().unwrap()) == [0.0; 16]
    );
    Ok(())
}

#[test]
fn a_loaded_table_that_a_head_is_tied_to_stays_and_a_loras_new_base_is_seeded() -> Result<()> {
    use candle_fused::pretrained::{Lora, LoraConfig, Weights, tied_weight};

    manual_seed(1);
    // It has the very spread that the head asks for.
    let (table, folder) = ((randn((50, 200), F32, &Device::Cpu)? * 0.1)?, tempfile::tempdir()?);
    let path = folder.path().join("model.safetensors");
    table.save_safetensors("table.weight", &path)?;
    let vb = Weights::open(&path, F32, &device())?.var_builder();
    let loaded = candle_fused::embedding(50, 200, vb.pp("table"))?;
    tied_weight(loaded.embeddings(), &vb, "head.weight")?;
    let head = candle_fused::linear_no_bias(200, 50, vb.pp("head"))?;
    assert!(head.weight().is_variable() && values(head.weight()) == values(&table));

    let base = || {
        manual_seed(2);
        let lora = Lora::new(
            VarBuilder::from_varmap(&VarMap::new(), F32, &device()),
            LoraConfig::new(&["q"]),
        )?;
        linear(4, 4, lora.var_builder().pp("q")).map(|layer| values(layer.weight()))
    };
    assert_eq!(base()?, base()?);
    Ok(())
}

#[test]
fn random_tensors_have_their_distributions_and_are_the_same_on_every_device() -> Result<()> {
    let draws = |dtype, device: &Device| -> Result<[Vec<f64>; 2]> {
        manual_seed(3);
        Ok([values(&rand(100_003, dtype, device)?), values(&randn(100_003, dtype, device)?)])
    };
    for dtype in [F32, F64, F16, BF16] {
        let ([uniform, normal], on_host) = (draws(dtype, &device())?, draws(dtype, &Device::Cpu)?);
        assert!(uniform == on_host[0] && uniform.iter().all(|value| (0.0..1.0).contains(value)));
        assert!(
            error(&normal, &on_host[1]) <= if dtype.size_in_bytes() == 2 { 0.01 } else { 1e-6 }
        );
        assert!(error(&moments(&uniform), &[0.5, 12f64.sqrt().recip()]) < 0.01);
        assert!(error(&moments(&normal), &[0.0, 1.0]) < 0.01);
        // 4.55% lie past two deviations.
        assert!(normal.iter().filter(|value| value.abs() > 2.0).count().abs_diff(4550) < 250);
    }
    // The first words of Philox for a key and a counter of 0. A saved stream must go on alike in every release.
    manual_seed(0);
    let expected =
        f64::from(0x6627e8d5u32) / 2f64.powi(32) + f64::from(0xe169c58du32 >> 11) / 2f64.powi(53);
    assert_eq!(values(&rand(1, F64, &device())?), [expected]);
    assert_eq!(randn((0, 3), F16, &device())?.dims(), [0, 3]);
    Ok(())
}

#[test]
fn random_indices_have_their_distributions() -> Result<()> {
    manual_seed(4);
    let mut orders = std::collections::BTreeMap::<Vec<u32>, usize>::new();
    for _ in 0..3000 {
        *orders.entry(randperm(3, &Device::Cpu)?.to_vec1()?).or_default() += 1;
    }
    assert!(
        orders.len() == 6 && orders.values().all(|count| count.abs_diff(500) < 80),
        "{orders:?}"
    );

    let weights = tensor(&[0.0, 6.0, 3.0, 0.0, 1.0, 0.0], 6, F32);
    let shares = |drawn: &Tensor| {
        let drawn = values(drawn);
        Vec::from_iter((0..6).map(|class| {
            drawn.iter().filter(|&&it| it == f64::from(class)).count() as f64 / drawn.len() as f64
        }))
    };
    let (with, without) = (
        multinomial(&weights, 20_000, true)?,
        multinomial(&weights.broadcast_left(20_000)?, 3, false)?,
    );
    assert_eq!((with.dtype(), without.dims()), (U32, &[20_000, 3][..]));
    for drawn in [with, without.narrow(1, 0, 1)?] {
        assert!(error(&shares(&drawn), &[0.0, 0.6, 0.3, 0.0, 0.1, 0.0]) < 0.02);
    }
    assert!(
        without
            .to_vec2::<u32>()?
            .iter()
            .all(|row| [1, 2, 4].iter().all(|class| row.contains(class)))
    );

    let stream = rng_state();
    assert_error(multinomial(&weights, 4, false), "has 3 that are positive, expected at least 4");
    assert_error(
        multinomial(&weights.neg()?, 1, true),
        "has -6, expected finite numbers, 0 or more",
    );
    assert_error(randn(3, U32, &device()), "randn: dtype is u32");
    assert_eq!(rng_state(), stream);
    Ok(())
}

#[test]
fn they_replay_inside_a_checkpoint() -> Result<()> {
    let segment = |xs: &[Tensor]| {
        let device = xs[0].device();
        let noise = (randn(8, F32, device)? + rand(8, F32, device)?)?;
        let shuffled = (&xs[0] * &noise)?.index_select(&randperm(8, device)?, 0)?;
        shuffled.index_select(&multinomial(&noise.abs()?, 5, true)?, 0)
    };
    let x = [tracked(tensor(&[1.0; 8], 8, F32))];
    let [plain, replayed] = [false, true].map(|is_checkpointed| {
        manual_seed(5);
        let y = if is_checkpointed { checkpoint(segment, &x) } else { segment(&x) }.unwrap();
        (values(&y), values(candle_fused::backward(&y).unwrap().get(&x[0]).unwrap()), rng_state())
    });
    assert_eq!(plain, replayed);
    Ok(())
}

type Weights = Vec<(String, Vec<f64>)>;

/// The loss of each step, and the trained weights, of a variational autoencoder of points near a line.
fn trained_vae(seed: u64) -> Result<(Vec<f64>, Weights)> {
    manual_seed(seed);
    let (device, vars) = (device(), VarMap::new());
    let vb = VarBuilder::from_varmap(&vars, F32, &device);
    let (hidden, encoder, decoder) = (
        linear(12, 32, vb.pp("hidden"))?,
        linear(32, 4, vb.pp("encoder"))?,
        linear(2, 12, vb.pp("decoder"))?,
    );
    let sample = fuse(|[mean, log_variance, noise]| {
        let divergence = 0.5 * (mean.sqr() + log_variance.exp() - 1.0 - log_variance).row_sum();
        [mean + (0.5 * log_variance).exp() * noise, divergence]
    })?;
    let points = ops::broadcast_mul(&randn((256, 1), F32, &device)?, &randn(12, F32, &device)?)?;
    let mut optimizer = AdamW::new_lr(vars.all_vars(), 0.02)?.with_max_norm(5.0)?;
    let mut losses = Vec::new();
    for _ in 0..40 {
        let x = points.index_select(&randperm(256, &device)?.narrow(0, 0, 32)?, 0)?;
        let code = encoder
            .forward(&ops::dropout(&ops::tanh(&hidden.forward(&x)?)?, 0.1)?)?
            .chunk(2, D::Minus1)?;
        let [z, divergence] = sample.apply([&code[0], &code[1], &randn((32, 2), F32, &device)?])?;
        let loss = ((candle_fused::loss::mse(&decoder.forward(&z)?, &x)? * 12.0)?
            + divergence.mean_all()?)?;
        optimizer.backward_step(&loss)?;
        losses.extend(values(&loss));
    }
    Ok((losses, by_name(&vars)))
}

#[test]
fn a_vae_trained_from_scratch_has_the_same_bits_from_the_same_seed() -> Result<()> {
    let (first, again, other) = (trained_vae(6)?, trained_vae(6)?, trained_vae(7)?);
    assert!(first == again && first.1 != other.1);
    assert!(first.0[39] < first.0[0] / 4.0, "{:?}", first.0);
    Ok(())
}
