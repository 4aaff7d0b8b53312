//! Two small models in f64, which train on their rank's share of each batch.

use anyhow::Result;
use candle_core::{DType, Device, Module, ModuleT, Tensor};
use candle_fused::distributed::Group;
use candle_fused::{AdamW, Conv2dConfig, VarBuilder, VarMap, loss, ops};
use llama::{Config, Llama};

#[derive(Clone, Copy)]
pub enum Kind {
    Transformer,
    Cnn,
}

/// Maps the numbers of some samples to their mean loss.
type Loss = Box<dyn Fn(&[usize]) -> candle_core::Result<Tensor>>;

pub struct Model {
    pub vars: VarMap,
    pub optimizer: AdamW,
    loss: Loss,
    group: Group,
}

pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(tensor.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?)
}

#[track_caller]
pub fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64) {
    let gap = actual.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f64::total_cmp);
    assert!(actual.len() == expected.len() && gap.unwrap() < tolerance, "off by {gap:?}");
}

fn noise(seed: usize, len: usize) -> impl Iterator<Item = f64> {
    (0..len).map(move |at| (((seed * 7919 + at) as f64).sin() * 4375.85).fract())
}

fn transformer(vb: VarBuilder) -> Result<Loss> {
    let config = Config::parse(include_str!("../fixtures/odd-llama.json"))?;
    let (model, device) = (Llama::new(config, vb.clone())?, vb.device().clone());
    Ok(Box::new(move |samples| {
        let tokens =
            samples.iter().flat_map(|&sample| noise(sample, 6)).map(|x| (x.abs() * 11.0) as u32);
        model.loss(&Tensor::from_iter(tokens, &device)?.reshape(((), 6))?, false)
    }))
}

fn cnn(vb: VarBuilder, group: &Group) -> Result<Loss> {
    let config = Conv2dConfig { padding: 1, ..Default::default() };
    let convs = [("a", 2), ("b", 3)].map(|(name, inputs)| {
        candle_fused::conv2d_no_bias(inputs, 3, 3, config, vb.pp(name)).unwrap()
    });
    let norms = ["c", "d"]
        .map(|name| candle_fused::batch_norm(3, 1e-5, vb.pp(name)).unwrap().across(group));
    let device = vb.device().clone();
    Ok(Box::new(move |samples| {
        let pixels = samples.iter().flat_map(|&sample| noise(sample, 32)).map(|x| x + 3.0);
        let x = Tensor::from_iter(pixels, &device)?.reshape(((), 2, 4, 4))?;
        let x = norms[0].forward_relu_t(&convs[0].forward(&x)?, true)?;
        let x = norms[1].forward_t(&convs[1].forward(&x)?, true)?;
        let labels = Tensor::from_iter(samples.iter().map(|&sample| (sample % 3) as u32), &device)?;
        loss::cross_entropy(&ops::adaptive_avg_pool2d(&x, 1, 1)?.flatten_from(1)?, &labels)
    }))
}

impl Model {
    pub fn new(kind: Kind, group: &Group, device: &Device, splits: bool) -> Result<Self> {
        let vars = VarMap::new();
        let vb = VarBuilder::from_varmap(&vars, DType::F64, device);
        let loss = match kind {
            Kind::Transformer => transformer(vb)?,
            Kind::Cnn => cnn(vb, group)?,
        };
        // Each rank starts elsewhere, and takes the weights of rank 0.
        for (name, var) in vars.data().lock().unwrap().iter() {
            let seed = name.bytes().map(usize::from).sum::<usize>() + group.rank();
            let start = noise(seed, var.elem_count()).map(|x| 0.5 * x + f64::from(var.rank() == 1));
            var.set(&Tensor::from_iter(start, device)?.reshape(var.shape())?)?;
        }
        let optimizer =
            AdamW::new_lr(vars.all_vars(), 0.01)?.with_max_norm(0.5)?.across(group, &vars)?;
        let optimizer = if splits { optimizer.with_split_state() } else { optimizer };
        Ok(Self { vars, optimizer, loss, group: group.clone() })
    }

    /// Two uneven batches, which no number of ranks here divides. It returns their mean loss.
    pub fn step(&mut self, step: usize) -> Result<f64> {
        let mut total = 0.0;
        for batch in [12 * step..12 * step + 7, 12 * step + 7..12 * step + 12] {
            let samples: Vec<usize> = batch.collect();
            let own = &samples[self.group.share_of(samples.len())];
            let loss = (self.loss)(own)?;
            self.optimizer.accumulate(&loss, own.len())?;
            total += values(&loss)?[0] * own.len() as f64;
        }
        self.optimizer.step_accumulated()?;
        Ok(self.group.sum([total])?[0] / 12.0)
    }

    /// With the running statistics, in the order of their names.
    pub fn weights(&self) -> Result<Vec<f64>> {
        let named: std::collections::BTreeMap<_, _> =
            self.vars.data().lock().unwrap().clone().into_iter().collect();
        Ok(named.values().map(|var| values(var)).collect::<Result<Vec<_>>>()?.concat())
    }
}
