//! Bringing texts that belong together close to one another.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_fused::distributed::Group;
use candle_fused::loss::{InBatchContrastive, Loss as _};
use candle_fused::ops;

use super::gradient_cache::GradientCache;
use super::{packed_passes, retrieval, texts_of};
use crate::data::{Row, RowBatches, Table};
use crate::text_encoder::Embedder;
use crate::trainer::{Loss, Scores, Task};

/// Each anchor must pick its positive among all the positives and negatives of its batch. That is
/// sentence-transformers' `MultipleNegativesRankingLoss`, and it stays the same however a batch is cut into
/// passes or shared among ranks. The scores are those of searching all the held-out texts for each anchor.
pub struct Embeddings<'a> {
    /// The most tokens in one forward. A rank that needs several for a batch runs each of them twice.
    pub tokens_per_pass: usize,
    /// Whether each layer is run again in backward, to save memory.
    pub checkpoint_layers: bool,
    model: &'a Embedder,
    batches: RowBatches<'a>,
    held_out: &'a Table,
    group: Group,
    cache: GradientCache,
    /// Of the current batch.
    anchors: usize,
}

impl<'a> Embeddings<'a> {
    /// `held_out` may be empty, and `group` is that of the run. A batch is one pass until you say otherwise.
    pub fn new(
        model: &'a Embedder,
        batches: RowBatches<'a>,
        held_out: &'a Table,
        group: &Group,
    ) -> Self {
        let (group, cache) = (group.clone(), GradientCache::default());
        let (tokens_per_pass, checkpoint_layers) = (usize::MAX, false);
        Self {
            tokens_per_pass,
            checkpoint_layers,
            model,
            batches,
            held_out,
            group,
            cache,
            anchors: 0,
        }
    }
}

impl<'a> Task for Embeddings<'a> {
    type Example = Row<'a>;

    fn batch(&mut self, number: usize) -> Result<Vec<Row<'a>>> {
        Ok(self.batches.get(number))
    }

    fn held_out(&mut self) -> Result<Vec<Vec<Row<'a>>>> {
        let rows: Vec<Row> = self.held_out.rows().collect();
        Ok(rows.chunks(self.batches.size()).map(<[Row]>::to_vec).collect())
    }

    fn passes(&self, rows: Vec<Row<'a>>) -> Vec<Vec<Row<'a>>> {
        packed_passes(rows, self.tokens_per_pass)
    }

    fn begin(&mut self, batch: &[Row<'a>], share: Range<usize>) -> Result<()> {
        let count = |rows: &[Row]| rows.iter().map(|row| row.texts().len()).sum();
        let (before, passes) = (count(&batch[..share.start]), self.passes(batch[share].to_vec()));
        let embed = |rows: &Vec<Row>| self.model.embed(&texts_of(rows), self.checkpoint_layers);
        let loss = |all: &Tensor| contrastive_loss(batch, all);
        self.cache = GradientCache::new(&self.group, &passes, embed, [before, count(batch)], loss)?;
        self.anchors = batch.len();
        Ok(())
    }

    fn loss(&mut self, rows: &[Row<'a>]) -> Result<Loss> {
        let texts = texts_of(rows);
        let embed = || self.model.embed(&texts, self.checkpoint_layers);
        // The trainer weighs a pass by its share of the anchors.
        let [embeddings, loss] =
            self.cache.next_pass(embed, self.anchors as f64 / rows.len() as f64)?;
        let loss = Loss::new(loss, rows.len()).with_tokens(texts.ids().len());
        if candle_fused::is_grad_enabled() {
            return Ok(loss);
        }
        Ok(loss.with_outputs(embeddings.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?))
    }

    fn scores(&self, embeddings: &[f32]) -> Result<Scores> {
        retrieval::scores(self.held_out, embeddings)
    }

    fn save(&self, folder: &Path) -> Result<()> {
        self.model.complete_folder(folder)
    }
}

/// `embeddings` has the texts of one row after another.
fn contrastive_loss(batch: &[Row], embeddings: &Tensor) -> candle_core::Result<Tensor> {
    let (mut anchors, mut positives, mut negatives, mut first) = (vec![], vec![], vec![], 0);
    for row in batch {
        let end = first + row.texts().len() as u32;
        anchors.push(first);
        positives.push(first + 1);
        negatives.extend(first + 2..end);
        first = end;
    }
    let pick =
        |rows: Vec<u32>| ops::embedding(&Tensor::new(rows, embeddings.device())?, embeddings);
    InBatchContrastive::new().forward(&pick(anchors)?, &pick([positives, negatives].concat())?)
}
