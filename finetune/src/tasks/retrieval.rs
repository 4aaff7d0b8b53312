//! How well embeddings find each anchor's positives, as sentence-transformers' `InformationRetrievalEvaluator`
//! measures it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use candle_core::{Device, Tensor};
use candle_fused::ops;

use crate::data::Table;
use crate::trainer::Scores;

/// How many results of a search count.
const DEPTH: usize = 10;
/// The anchors whose similarities are held at a time.
const CHUNK: usize = 256;

/// A text that occurs several times is one query, or one document. Each is known by the row of its first embedding.
#[derive(Default)]
struct Search {
    /// With the places of their positives among the documents.
    queries: BTreeMap<u32, BTreeSet<usize>>,
    documents: Vec<u32>,
    texts: usize,
}

impl Search {
    fn of(table: &Table) -> Self {
        let (mut search, mut query_rows, mut places) =
            (Self::default(), BTreeMap::new(), BTreeMap::new());
        for row in table.rows() {
            let mut query = 0;
            for (column, text) in row.texts().enumerate() {
                let own_row = search.texts as u32;
                search.texts += 1;
                if column == 0 {
                    query = *query_rows.entry(text.tokens()).or_insert(own_row);
                    continue;
                }
                let place = *places.entry(text.tokens()).or_insert_with(|| {
                    search.documents.push(own_row);
                    search.documents.len() - 1
                });
                if column == 1 {
                    search.queries.entry(query).or_default().insert(place);
                }
            }
        }
        search
    }
}

/// `embeddings` has the texts of one row after another.
pub(super) fn scores(table: &Table, embeddings: &[f32]) -> Result<Scores> {
    let Search { queries, documents, texts } = Search::of(table);
    let all = ops::normalize(&Tensor::from_slice(embeddings, (texts, ()), &Device::Cpu)?, 1)?;
    let pick = |rows: Vec<u32>| ops::embedding(&Tensor::new(rows, &Device::Cpu)?, &all);
    let (corpus, queries, mut totals) = (pick(documents)?, Vec::from_iter(queries), [0.0; 4]);
    for chunk in queries.chunks(CHUNK) {
        let cosines =
            ops::linear(&pick(chunk.iter().map(|(row, _)| *row).collect())?, &corpus, None)?;
        for ((_, relevant), cosines) in chunk.iter().zip(cosines.to_vec2::<f32>()?) {
            let figures = figures_of(&cosines, relevant);
            totals.iter_mut().zip(figures).for_each(|(total, figure)| *total += figure);
        }
    }
    let names = ["accuracy@1", "recall@10", "mrr@10", "ndcg@10"];
    let figures = names.into_iter().zip(totals.map(|total| total / queries.len() as f64)).collect();
    let details = format!(
        "for the retrieval metrics, the number of queries is {} and the corpus size is {}",
        queries.len(),
        corpus.dim(0)?
    );
    Ok(Scores { figures, details: Some(details) })
}

fn figures_of(cosines: &[f32], relevant: &BTreeSet<usize>) -> [f64; 4] {
    // A tie goes against the model, so that one with equal embeddings scores nothing.
    let mut ranked = Vec::from_iter(0..cosines.len());
    let order = |a: &usize, b: &usize| {
        cosines[*b]
            .total_cmp(&cosines[*a])
            .then_with(|| relevant.contains(a).cmp(&relevant.contains(b)))
    };
    if ranked.len() > DEPTH {
        ranked.select_nth_unstable_by(DEPTH, order);
        ranked.truncate(DEPTH);
    }
    ranked.sort_by(order);
    let hits = Vec::from_iter((0..ranked.len()).filter(|&rank| relevant.contains(&ranked[rank])));
    let gain = |rank: usize| 1.0 / (rank as f64 + 2.0).log2();
    let best_gain: f64 = (0..relevant.len().min(DEPTH)).map(gain).sum();
    [
        f64::from(hits.first() == Some(&0)),
        hits.len() as f64 / relevant.len() as f64,
        hits.first().map_or(0.0, |&rank| 1.0 / (rank as f64 + 1.0)),
        hits.iter().copied().map(gain).sum::<f64>() / best_gain,
    ]
}
