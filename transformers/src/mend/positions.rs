//! Ways of telling positions that stock has wrong.

use candle::{DType, Device, Module, Result, Tensor, bail};
use candle_nn::ops;

use crate::models::phi3;

/// RoBERTa counts the tokens that are not padding, from the padding's id on.
pub fn positions_after_padding(ids: &Tensor, padding: u32) -> Result<Tensor> {
    let mut rows: Vec<Vec<u32>> = ids.to_dtype(DType::U32)?.to_vec2()?;
    for row in &mut rows {
        let tokens = row.iter_mut().filter(|id| **id != padding);
        tokens.zip(padding + 1..).for_each(|(id, position)| *id = position);
    }
    Tensor::from_vec(rows.concat(), ids.shape(), ids.device())
}

/// T5's relative positions. Half of the buckets hold one distance each, and the rest grow geometrically.
pub struct Buckets {
    pub count: usize,
    pub max_distance: usize,
    /// Whether later keys have buckets, which are then the second half.
    pub looks_ahead: bool,
}

impl Buckets {
    /// `[1, heads, queries, keys]`, for the positions of `xs` after so many `cached` ones.
    pub fn bias(&self, table: &impl Module, xs: &Tensor, cached: usize) -> Result<Tensor> {
        let (queries, keys) = (xs.dim(1)?, cached + xs.dim(1)?);
        let buckets =
            (cached..keys).flat_map(|query| (0..keys).map(move |key| self.of(query, key)));
        let buckets = Tensor::from_iter(buckets, xs.device())?.reshape((1, queries, keys))?;
        ops::channels_first(&table.forward(&buckets)?)?.to_dtype(xs.dtype())
    }

    fn of(&self, query: usize, key: usize) -> u32 {
        let count = if self.looks_ahead { self.count / 2 } else { self.count };
        let (first, distance) = match self.looks_ahead && key > query {
            true => (count, key - query),
            false => (0, query.saturating_sub(key)),
        };
        let exact = count / 2;
        if distance < exact {
            return (first + distance) as u32;
        }
        // In f32, as transformers does, since some distances lie on a boundary.
        let span = (self.max_distance as f64 / exact as f64).ln() as f32;
        let step = (distance as f32 / exact as f32).ln() / span * (count - exact) as f32;
        (first + exact.saturating_add(step as usize).min(count.saturating_sub(1))) as u32
    }
}

/// Phi-3's rotation for long contexts. Its table has the rows for short sequences, then those for long.
#[derive(Clone, Copy, Debug)]
pub struct LongRope {
    short_len: usize,
    long_len: usize,
    theta: f64,
    /// The factor of the sines and cosines.
    pub gain: f64,
}

impl LongRope {
    pub fn new(config: &phi3::Config) -> Self {
        let long_len = config.max_position_embeddings;
        let original = config.rope_scaling.as_ref().and(config.original_max_position_embeddings);
        let short_len = original.unwrap_or(long_len);
        let gain = match long_len > short_len {
            true => ((long_len as f64).ln() / (short_len as f64).ln()).sqrt(),
            false => 1.0,
        };
        Self { short_len, long_len, theta: config.rope_theta, gain }
    }

    pub fn angles(
        self,
        scaling: &phi3::RopeScaling,
        dim: usize,
        device: &Device,
    ) -> Result<Tensor> {
        let mut angles = Vec::new();
        for (len, factors) in
            [(self.short_len, &scaling.short_factor), (self.long_len, &scaling.long_factor)]
        {
            if factors.len() != dim / 2 {
                bail!("phi3: rope_scaling has {} factors, expected {}", factors.len(), dim / 2)
            }
            let power = |pair: usize| self.theta.powf((2 * pair) as f64 / dim as f64) as f32;
            let speeds: Vec<f32> =
                (0..).zip(factors).map(|(pair, factor)| 1.0 / (factor * power(pair))).collect();
            angles.extend(
                (0..len)
                    .flat_map(|position| speeds.iter().map(move |speed| position as f32 * speed)),
            );
        }
        Tensor::from_vec(angles, ((), dim / 2), device)
    }

    /// The row of the first of `len` positions from `offset` on.
    pub fn first_row(self, offset: usize, len: usize) -> usize {
        match offset + len > self.short_len {
            true => self.short_len + offset,
            false => offset,
        }
    }
}
