//! What MPNet adds to attention's scores: a learnt number for each head and each range of distances.

use candle_core::{Module, Result, Tensor};
use candle_fused::{Embedding, ops};

/// transformers uses so many, whatever the config says.
pub(super) const BUCKETS: usize = 32;

/// `[1, heads, length, length]`
pub(super) fn relative_bias(table: &Embedding, length: usize) -> Result<Tensor> {
    let buckets = (0..length).flat_map(|query| (0..length).map(move |key| bucket(query, key)));
    let buckets =
        Tensor::from_vec(buckets.collect(), (1, length, length), table.embeddings().device())?;
    ops::channels_first(&table.forward(&buckets)?)
}

/// Each direction has half of the buckets. Eight are for one distance each, and the rest grow by √2.
fn bucket(query: usize, key: usize) -> u32 {
    let distance = query.abs_diff(key) as u64;
    let within = match distance {
        0..8 => distance as u32,
        // 8 + 2 log₂(distance / 8)
        _ => (2 + (distance * distance).ilog2()).min(15),
    };
    within + if key > query { 16 } else { 0 }
}
