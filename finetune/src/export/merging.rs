//! Adds an adapter's update to a tensor.

use anyhow::Result;
use candle_core::Tensor;

/// Rows are merged and rounded in parts of about so many values, so that a large table is in memory only once.
const PART_VALUES: usize = 1 << 22;

/// Some rows of a tensor.
pub(super) struct Part {
    pub merged: Tensor,
    /// What the adapter has added to them.
    pub change: Option<Tensor>,
}

/// `values + b a` for an `update` of `[a, b]`, from the first rows to the last. What is no matrix is one part.
pub(super) fn merged_parts<'a>(
    values: &'a Tensor,
    update: Option<&'a [Tensor; 2]>,
) -> impl Iterator<Item = Result<Part>> + 'a {
    let (rows, columns) = values.dims2().unwrap_or((1, 1));
    let rows_at_once = PART_VALUES.div_ceil(columns.max(1));
    (0..rows).step_by(rows_at_once).map(move |start| {
        let rows_of = |all: &Tensor| all.narrow(0, start, rows_at_once.min(rows - start));
        let own = if values.rank() == 2 { rows_of(values)? } else { values.clone() };
        let Some([a, b]) = update else { return Ok(Part { merged: own, change: None }) };
        let change = rows_of(b)?.contiguous()?.matmul(a)?;
        Ok(Part { merged: (own + &change)?, change: Some(change) })
    })
}
