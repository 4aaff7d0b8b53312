//! From tokens to the first layer's input.

use candle_core::{DType, Module, Result, Tensor};
use candle_fused::{Embedding, LayerNorm, VarBuilder, embedding, layer_norm, ops};

use super::layer::{dropout, normalized};
use super::{Config, Texts};
use crate::precision::is_mixed;

pub(super) struct Embeddings {
    pub words: Embedding,
    positions: Embedding,
    padding_position: Option<usize>,
    types: Option<Embedding>,
    norm: LayerNorm,
    dropout: f32,
}

impl Embeddings {
    pub fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let table = |name: &str, rows: usize, padding: Option<usize>| -> Result<Embedding> {
            let table = embedding(rows, config.hidden_size, vb.pp(name))?;
            Ok(padding.into_iter().fold(table, Embedding::with_padding_idx))
        };
        let types = config.token_types.map(|rows| table("token_type_embeddings", rows, None));
        Ok(Self {
            words: table("word_embeddings", config.vocab_size, config.padding_row)?,
            positions: table("position_embeddings", config.position_rows, config.padding_position)?,
            padding_position: config.padding_position,
            types: types.transpose()?,
            norm: layer_norm(config.hidden_size, config.norm_eps, vb.pp("LayerNorm"))?,
            dropout: config.hidden_dropout,
        })
    }

    /// `[1, tokens, features]`
    pub fn forward(&self, texts: &Texts) -> Result<Tensor> {
        let look_up = |table: &Embedding, ids: &[u32]| {
            let rows =
                table.forward(&Tensor::new(ids, table.embeddings().device())?.unsqueeze(0)?)?;
            ops::to_dtype(&rows, if is_mixed(&rows) { DType::F32 } else { rows.dtype() })
        };
        let mut x = look_up(&self.words, texts.ids())?;
        if let Some(types) = &self.types {
            x = ops::broadcast_add(&x, &look_up(types, &[0])?)?;
        }
        x = ops::add(&x, &look_up(&self.positions, &self.positions_in(texts))?)?;
        dropout(&normalized(&x, &self.norm)?, self.dropout)
    }

    fn positions_in(&self, texts: &Texts) -> Vec<u32> {
        let padding = self.padding_position.map(|row| row as u32);
        let mut positions = Vec::with_capacity(texts.ids().len());
        for span in texts.spans() {
            let mut next = padding.map_or(0, |row| row + 1);
            for &id in &texts.ids()[span] {
                // A padding token in the text does not count.
                let counts = Some(id) != padding;
                positions.push(if counts { next } else { id });
                next += u32::from(counts);
            }
        }
        positions
    }
}
