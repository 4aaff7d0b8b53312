//! A hook that keeps statistics of activations and gradients.

use std::fmt::{self, Display, Formatter};
use std::sync::{Arc, Mutex};

use candle_core::Result;

use super::{BackwardHookCtx, ForwardHookCtx, Stats};
use crate::base::lock;

/// Keeps statistics of the latest output of each watched layer, and of its gradient. `Display`
/// prints them as a table. Clones share their records. On a GPU each tensor is copied to the host.
///
/// ```
/// use candle_core::{Device, Module, Tensor, Var};
/// use candle_fused::{Activation, Recorder};
///
/// let recorder = Recorder::new();
/// let relu = recorder.watch("relu", Activation::Relu);
/// let x = Var::new(&[-1f32, 3.0], &Device::Cpu)?;
/// relu.forward(&x)?.sum_all()?.backward()?;
/// assert_eq!(recorder.layers()[0].activation.unwrap().zeros, 1);
/// println!("{recorder}");
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Recorder {
    layers: Arc<Mutex<Vec<LayerStats>>>,
}

/// What a [`Recorder`] knows of one layer.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LayerStats {
    /// The name that the layer is watched under.
    pub name: String,
    /// How many forward passes there have been.
    pub calls: usize,
    /// The shape of the latest output.
    pub shape: Vec<usize>,
    /// The latest output.
    pub activation: Option<Stats>,
    /// The latest gradient of the output.
    pub gradient: Option<Stats>,
}

impl Recorder {
    /// A recorder that watches nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    super::watch_methods!();

    /// The hook that records a layer's output.
    pub fn forward_hook(&self, name: &str) -> impl Fn(&ForwardHookCtx) -> Result<()> + use<> {
        let (recorder, row) = (self.clone(), self.row(name));
        move |ctx| {
            let activation = Some(Stats::of(ctx.output())?);
            let layer = &mut lock(&recorder.layers)[row];
            (layer.activation, layer.shape) = (activation, ctx.output().dims().to_vec());
            layer.calls += 1;
            Ok(())
        }
    }

    /// The hook that records the gradient of a layer's output.
    pub fn backward_hook(&self, name: &str) -> impl Fn(&BackwardHookCtx) -> Result<()> + use<> {
        let (recorder, row) = (self.clone(), self.row(name));
        move |ctx| {
            let gradient = Some(Stats::of(ctx.grad_output())?);
            lock(&recorder.layers)[row].gradient = gradient;
            Ok(())
        }
    }

    /// The records, in the order in which the layers were first watched.
    pub fn layers(&self) -> Vec<LayerStats> {
        lock(&self.layers).clone()
    }

    /// Forgets what was recorded, and goes on watching.
    pub fn clear(&self) {
        for layer in lock(&self.layers).iter_mut() {
            *layer = LayerStats { name: std::mem::take(&mut layer.name), ..LayerStats::default() };
        }
    }

    fn row(&self, name: &str) -> usize {
        let mut layers = lock(&self.layers);
        layers.iter().position(|layer| layer.name == name).unwrap_or_else(|| {
            layers.push(LayerStats { name: name.to_owned(), ..LayerStats::default() });
            layers.len() - 1
        })
    }
}

impl Display for Recorder {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let layers = self.layers();
        let label = |layer: &LayerStats| format!("{} {:?}", layer.name, layer.shape);
        let width = layers.iter().map(|layer| label(layer).chars().count()).fold(5, usize::max);
        write!(f, "{:width$}  {:8}", "layer", "")?;
        ["mean", "std", "min", "max", "zeros", "not finite"]
            .iter()
            .try_for_each(|title| write!(f, " {title:>10}"))?;
        for layer in &layers {
            for (label, kind, stats) in [
                (label(layer), "output", layer.activation),
                (String::new(), "gradient", layer.gradient),
            ] {
                write!(f, "\n{label:width$}  {kind:8}")?;
                let Some(Stats { count, non_finite, zeros, mean, std, min, max }) = stats else {
                    write!(f, " {:>10}", "none")?;
                    continue;
                };
                [mean, std, min, max].iter().try_for_each(|value| write!(f, " {value:>10.2e}"))?;
                write!(
                    f,
                    " {:>9.1}% {non_finite:>10}",
                    100.0 * zeros as f64 / count.max(1) as f64
                )?;
            }
        }
        Ok(())
    }
}
