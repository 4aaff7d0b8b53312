//! A summary of a tensor's values.

use candle_core::{Result, Tensor};

use crate::primitives::to_host;

/// A summary of a tensor. The mean, deviation and extremes leave out NaN and infinity, and are NaN
/// if nothing else is left.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// How many elements there are.
    pub count: usize,
    /// How many are NaN or infinite.
    pub non_finite: usize,
    /// How many are exactly zero.
    pub zeros: usize,
    /// The mean.
    pub mean: f64,
    /// The standard deviation, without Bessel's correction.
    pub std: f64,
    /// The smallest value.
    pub min: f64,
    /// The largest value.
    pub max: f64,
}

impl Stats {
    pub(super) fn of(tensor: &Tensor) -> Result<Self> {
        let mut values = to_host(tensor)?;
        values.retain(|value| value.is_finite());
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        Ok(Self {
            count: tensor.elem_count(),
            non_finite: tensor.elem_count() - values.len(),
            zeros: values.iter().filter(|&&value| value == 0.0).count(),
            mean,
            std: (squares / values.len() as f64).sqrt(),
            min: values.iter().copied().fold(f64::NAN, f64::min),
            max: values.iter().copied().fold(f64::NAN, f64::max),
        })
    }
}
