//! A lookup table.

use std::sync::Arc;

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::initial_values::seeded;
use crate::ops::adapter::Adapter;
use crate::ops::embedding::lookup;

/// Maps u8, u32, i32 or i64 ids of any rank to rows of a table.
///
/// An id out of range is an error, except that the largest u32 or i64 gives a row of zeros.
#[derive(Clone, Debug)]
pub struct Embedding {
    embeddings: Tensor,
    hidden_size: usize,
    padding_idx: Option<usize>,
    adapter: Option<Arc<Adapter>>,
}

impl Embedding {
    /// A layer over a table of shape `[rows, hidden_size]`.
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        let adapter = Adapter::claim_table(&embeddings);
        Self { embeddings, hidden_size, padding_idx: None, adapter }
    }

    /// Gives this row a zero gradient. Its values are looked up like any other's.
    #[must_use]
    pub fn with_padding_idx(self, padding_idx: usize) -> Self {
        Self { padding_idx: Some(padding_idx), ..self }
    }

    /// The table.
    pub fn embeddings(&self) -> &Tensor {
        &self.embeddings
    }

    /// The length of a row.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        match &self.adapter {
            Some(adapter) => adapter.look_up(self.hidden_size, ids, self.padding_idx),
            None => lookup(&self.embeddings, self.hidden_size, ids, self.padding_idx),
        }
    }
}

/// Loads or creates an [`Embedding`] of `in_size` rows. Its key is `weight`, which starts as
/// standard normal values.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    Ok(Embedding::new(
        candle_nn::embedding(in_size, out_size, seeded(vb))?.embeddings().clone(),
        out_size,
    ))
}
