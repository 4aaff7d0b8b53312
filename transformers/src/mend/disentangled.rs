//! DeBERTa's scores between what a token is and where another lies.

use candle::{DType, Result, Tensor, bail};
use candle_nn::{Embedding, ops};

/// The table of distances from -span to span - 1, projected and scaled: `[1, heads, 2 span, size]`.
pub struct Disentangled {
    /// For the term from position to content.
    pub queries: Option<Tensor>,
    /// For the term from content to position.
    pub keys: Option<Tensor>,
}

impl Disentangled {
    /// `bias[i, j] = q[i] · keys[span + d[i, j]] + k[j] · queries[span - d[j, i]]`, within the table's ends.
    pub fn bias(&self, q: &Tensor, k: &Tensor, distances: &Tensor) -> Result<Option<Tensor>> {
        let (batch, heads, len, _) = q.dims4()?;
        if k.dim(2)? != len || distances.elem_count() != len * len {
            bail!(
                "debertav2: the relative positions are {:?}, expected {len} by {len}",
                distances.dims()
            )
        }
        let distances: Vec<Vec<i64>> =
            distances.reshape((len, len))?.to_dtype(DType::I64)?.to_vec2()?;
        let to_position = self.keys.as_ref().map(|keys| term(q, keys, |i, j| (i, distances[i][j])));
        let to_content = self
            .queries
            .as_ref()
            .map(|queries| term(k, queries, |i, j| (j, distances[j][i].saturating_neg())));
        let sum = match (to_position.transpose()?, to_content.transpose()?) {
            (Some(first), Some(second)) => Some(ops::add(&first, &second)?),
            (first, second) => first.or(second),
        };
        sum.map(|sum| ops::channels_first(&sum)?.reshape((batch, heads, len, len))).transpose()
    }
}

/// For each query and key, the product of the token and the distance that `pick` names:
/// `[1, queries × keys, batch × heads]`.
fn term(
    tokens: &Tensor,
    table: &Tensor,
    pick: impl Fn(usize, usize) -> (usize, i64),
) -> Result<Tensor> {
    let ((batch, heads, len, _), rows) = (tokens.dims4()?, table.dim(2)?);
    let places = (0..len * len).map(|place| {
        let (token, distance) = pick(place / len, place % len);
        (token * rows) as u32
            + distance.saturating_add(rows as i64 / 2).clamp(0, rows as i64 - 1) as u32
    });
    // As a table with a column for each head, a pick copies a row, and backward sums rows in f32.
    let products = tokens.broadcast_matmul(&table.t()?)?.reshape((1, batch * heads, len * rows))?;
    let products = Embedding::new(ops::channels_last(&products)?.squeeze(0)?, batch * heads);
    Tensor::from_iter(places, tokens.device())?.unsqueeze(0)?.apply(&products)
}
