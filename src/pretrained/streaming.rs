//! A model's tensors one at a time, for writing them in another format.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Result, Tensor};
use candle_nn::VarBuilder;

use super::{Lora, Weights, names, tied_weight};
use crate::base::lock;
use crate::ops::adapter::{Adapter, LowRank, Rows};

/// The parts of PEFT's keys that belong to an update, and not to the model.
const OF_UPDATES: [&str; 6] =
    ["lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "token_adapter", "base_layer"];

/// Reads the tensors of a model, each with what a saved adapter does to it, and holds none that it has given out.
pub struct TensorStream {
    weights: Weights,
    lora: Option<Lora<'static>>,
}

/// A tensor of an adapted model is `values + b a`.
#[non_exhaustive]
pub struct StreamedTensor {
    /// The base's tensor, unless the adapter holds one in its place.
    pub values: Tensor,
    /// Whether `values` comes from the adapter.
    pub is_replaced: bool,
    /// `[a, b]`, of the shapes `[rank, columns]` and `[rows, rank]`. They include the scale, and trainable rows.
    pub update: Option<[Tensor; 2]>,
}

impl TensorStream {
    /// `weights` are in f32 and not yet in use. `adapter` is a folder for [`Lora::load`].
    pub fn new(weights: Weights, adapter: Option<&Path>) -> Result<Self> {
        let weights = weights.keep_float(&["*"])?.freeze(&["*"])?;
        let lora = adapter.map(|folder| Lora::load(weights.var_builder(), folder)).transpose()?;
        Ok(Self { weights, lora })
    }

    /// For [`Architecture::declare`](crate::pretrained::Architecture::declare), and to ask which keys there are.
    pub fn var_builder(&self) -> VarBuilder<'static> {
        self.lora.as_ref().map_or_else(|| self.weights.var_builder(), Lora::var_builder)
    }

    /// Notes that the config ties `head` to `table`, and says whether they are one tensor in the base, and in the
    /// adapted model. If the head is to be taken, that must come before the table.
    pub fn tie(&self, head: &str, table: &str, shape: &[usize]) -> Result<[bool; 2]> {
        let is_tied = |vb: VarBuilder| -> Result<bool> {
            let table = vb.get(shape, table)?;
            Ok(tied_weight(&table, &vb, head)?.id() == table.id())
        };
        Ok([is_tied(self.weights.var_builder())?, is_tied(self.var_builder())?])
    }

    /// The shapes of the tensors that the adapter holds whole, such as a new head's, by their keys in the model.
    pub fn whole_in_adapter(&self) -> BTreeMap<String, Vec<usize>> {
        let Some(lora) = &self.lora else { return BTreeMap::new() };
        let is_whole = |key: &str| !OF_UPDATES.iter().any(|part| names::within(part, key));
        let state = lock(&lora.state);
        let whole = state.stored.iter().flatten().filter(|(key, _)| is_whole(key));
        whole.map(|(key, stored)| (key.clone(), stored.info.shape.clone())).collect()
    }

    /// Reads a tensor.
    pub fn take(&self, key: &str, shape: &[usize]) -> Result<StreamedTensor> {
        let values = self.var_builder().get(shape, key)?;
        let update = Adapter::claim(&values).map(|adapter| update_of(&adapter)).transpose()?;
        let mut is_replaced = false;
        if let Some(lora) = &self.lora {
            let mut state = lock(&lora.state);
            let owner: &str = if state.is_shared(key) { &state.ties[key] } else { key };
            is_replaced = state.own.contains_key(owner);
            state.handed_out.remove(key);
            state.borrowed.remove(key);
            state.adapters.remove(key);
            state.ties.remove(key);
        }
        lock(&self.weights.state).handed_out.remove(key);
        Ok(StreamedTensor { values: values.detach(), is_replaced, update: update.flatten() })
    }

    /// An error if the adapter has a tensor that belongs to none that was taken.
    pub fn finish(self) -> Result<()> {
        self.lora.map_or(Ok(()), |lora| lock(&lora.state).set.require_all_used())
    }
}

fn update_of(adapter: &Adapter) -> Result<Option<[Tensor; 2]>> {
    let low_rank = adapter.updates.low_rank.as_ref().map(factors_of).transpose()?;
    let rows = adapter.updates.rows.as_ref().map(|rows| as_factors(rows, &adapter.weight));
    Ok(match (low_rank, rows.transpose()?) {
        (Some([a, b]), Some([c, d])) => Some([Tensor::cat(&[a, c], 0)?, Tensor::cat(&[b, d], 1)?]),
        (low_rank, rows) => low_rank.or(rows),
    })
}

fn factors_of(low_rank: &LowRank) -> Result<[Tensor; 2]> {
    let [a, b] = low_rank.a_and_b()?.map(|factor| factor.detach());
    Ok([a.contiguous()?, (b * low_rank.scale)?])
}

/// The change of each row, and the matrix that puts it in its place.
fn as_factors(rows: &Rows, weight: &Tensor) -> Result<[Tensor; 2]> {
    let ids = Tensor::new(&rows.ids[..], weight.device())?;
    let changes = rows.values.as_tensor().detach().sub(&weight.index_select(&ids, 0)?)?;
    let all = Tensor::arange(0, weight.dim(0)? as u32, weight.device())?;
    Ok([changes, all.unsqueeze(1)?.broadcast_eq(&ids)?.to_dtype(DType::F32)?])
}
