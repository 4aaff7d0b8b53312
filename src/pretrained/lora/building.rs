//! Decides what the model gets for each key: the base's tensor or a copy, and with which updates.

use std::sync::Arc;

use candle_core::{DType, Result, Shape, Tensor, Var, bail};
use candle_nn::{Init, VarBuilder};

use super::state::{Own, State};
use crate::base::{compute_dtype, lock, require, storage_address};
use crate::layers::initial_values::{drawn, seeded};
use crate::ops::adapter::{Adapter, CHECK, LowRank, Rows, Updates};
use crate::ops::embedding::lookup;
use crate::pretrained::names::{self, layer_of};
use crate::pretrained::weights::{Weights, tied_in_base};
use crate::primitives::quantized::to_floats;
use crate::primitives::{are_equal, converted, copy_of, leaf, untracked};

const FACTORS: [&str; 2] = ["lora_A.weight", "lora_B.weight"];
const TABLE_FACTORS: [&str; 2] = ["lora_embedding_A", "lora_embedding_B"];
pub(super) const ROWS: &str = "token_adapter.trainable_tokens_delta";

pub(super) struct Request<'r, 'a> {
    pub base: VarBuilder<'a>,
    pub key: &'r str,
    pub shape: Shape,
    pub init: Init,
    pub dtype: DType,
}

impl Request<'_, '_> {
    /// The key of something that the adapter keeps for this layer.
    fn beside(&self, name: &str) -> String {
        format!("{}.{name}", layer_of(self.key))
    }
}

impl State {
    pub(super) fn hand_out(&mut self, request: &Request) -> Result<Tensor> {
        let key = request.key;
        self.require_not_new_by_chance(request)?;
        let original = self.borrow(request);
        let tensor = match self.table_of(key) {
            Some(table) if self.head_follows(request, &table)? => self.handed_out[&table].clone(),
            table => {
                let tensor = self.values(request, original)?;
                self.adapt(request, &tensor, table.as_deref())?;
                tensor
            }
        };
        if let (Some(weights), true) = (&self.weights, self.handed_out.is_empty()) {
            lock(&weights.state).loans.lend(&self.set);
        }
        self.handed_out.insert(key.to_owned(), tensor.clone());
        if self.stored.is_some() && self.ties.contains_key(key) {
            self.require_rows_tied_as_in_peft()?;
        }
        Ok(tensor)
    }

    /// `with_labels` makes a head that the base lacks, for a saved adapter to fill.
    fn require_not_new_by_chance(&self, request: &Request) -> Result<()> {
        let Some((weights, key)) = Weights::behind(&request.base, request.key) else {
            return Ok(());
        };
        let mut weights = lock(&weights.state);
        let key = weights.settle_name(&key);
        let is_random = weights.is_new(&key) && !weights.is_named_as_new(&key);
        require!(
            CHECK,
            !is_random || self.stored.is_none() || self.saved(request.key).is_some(),
            "neither the base nor the adapter has {key}, expected it there or named in `Weights::initialize`"
        );
        Ok(())
    }

    fn borrow(&mut self, request: &Request) -> Result<Tensor> {
        let Request { base, key, shape, init, dtype } = request;
        let original = match self.ties.get(*key).and_then(|table| self.borrowed.get(table)) {
            Some(table) => tied_in_base(table, base, key)?,
            None => seeded(base.clone()).get_with_hints_dtype(shape, key, *init, *dtype)?,
        };
        self.borrowed.insert((*key).to_owned(), original.clone());
        Ok(original)
    }

    /// The key that `key` is tied to, unless the base has values of its own for it.
    pub(super) fn table_of(&self, key: &str) -> Option<String> {
        let table = self.ties.get(key)?;
        let address = |key: &str| self.borrowed.get(key).map(storage_address);
        (address(key) == address(table)).then(|| table.clone())
    }

    /// Whether a tied head is the very tensor of its table, with all that the adapter does to that.
    fn head_follows(&self, head: &Request, table: &str) -> Result<bool> {
        let updates = self.adapters.get(table).map(|adapter| &adapter.updates);
        if updates.is_some_and(|updates| updates.low_rank.is_some()) {
            return Ok(self.config.keeps_ties && names::within("embed_tokens", table));
        }
        let table_rows = updates.and_then(|updates| updates.rows.as_ref());
        let has_own_rows =
            self.tokens_of(head).is_some_and(|ids| table_rows.is_none_or(|rows| rows.ids != ids));
        if has_own_rows || self.is_target(head) {
            return Ok(false);
        }
        let follows = match (self.own.get(table), self.saved(head.key), self.saved(table)) {
            (Some(Own::Trained(_)), ..) if !self.config.keeps_ties => false,
            (Some(_), Some(own), Some(table)) => own.has_values_of(table)?,
            // PEFT's option has no effect on some models, and then it saves no head.
            (Some(Own::Trained(_)), None, Some(_)) => self.config.is_of_version_1,
            (Some(_), ..) => true,
            (None, saved, _) => saved.is_none() && self.module_to_train(head).is_none(),
        };
        if follows {
            self.set.note_use(head.key);
        }
        Ok(follows)
    }

    /// The module with which the key trains in full, if it does.
    fn module_to_train(&self, request: &Request) -> Option<String> {
        let key = request.key;
        let of_task = ["pre_classifier", "classifier", "score"].into_iter();
        let of_task = of_task.filter(|_| self.config.is_for_classes());
        let mut patterns = self.config.whole.iter().map(String::as_str).chain(of_task);
        let named = patterns.find_map(|pattern| self.module_around(pattern, key));
        // Random values that are in no file.
        let is_new = Weights::behind(&request.base, key)
            .is_some_and(|(weights, key)| lock(&weights.state).is_new(&key));
        let new = self.architecture.head_module(key).map_or(layer_of(key), String::as_str);
        let is_saved_or_new = self.stored.is_none() || self.saved(key).is_some();
        named.filter(|_| is_saved_or_new).or(is_new.then(|| self.architecture.name_in_memory(new)))
    }

    fn is_target(&self, request: &Request) -> bool {
        if !names::ends("weight", request.key) {
            return false;
        }
        if self.stored.is_some() {
            let mut firsts = [FACTORS[0], TABLE_FACTORS[0]].into_iter();
            return firsts.any(|name| self.saved(&request.beside(name)).is_some());
        }
        let names_it = |pattern: &String| self.names_layer(pattern, layer_of(request.key));
        self.config.targets.iter().any(names_it)
            && !self.architecture.not_adapted.iter().any(names_it)
    }

    fn tokens_of(&self, request: &Request) -> Option<Vec<u32>> {
        let layer = layer_of(request.key);
        let (_, ids) = self.config.tokens.iter().find(|(name, _)| self.names_layer(name, layer))?;
        names::ends("weight", request.key).then(|| ids.clone())
    }

    /// A constant view of the base's tensor, or a tensor of the adapter's own.
    fn values(&mut self, request: &Request, original: Result<Tensor>) -> Result<Tensor> {
        let Request { key, shape, dtype, .. } = request;
        // A view has an id of its own, so other models that share the base's tensor get no adapter.
        let mut frozen = original.and_then(|tensor| tensor.detach().reshape(shape));
        if let Some(table) = self.table_of(key).filter(|_| self.is_target(request)) {
            require!(
                CHECK,
                !(self.config.keeps_ties && self.own.contains_key(&table)),
                "{key} is a target, and is tied to {table}, which trains in full; expected only one of the two"
            );
        }
        let module = self.module_to_train(request);
        if names::is_statistic(key) {
            let variable = self.variable(key, request, shape, *dtype, || frozen)?;
            self.own.insert((*key).to_owned(), module.map_or(Own::Statistic, Own::Trained));
            return Ok(variable.into_inner());
        }
        if let Some(module) = module {
            if let (Err(_), Some(table)) = (&frozen, self.ties.get(*key)) {
                frozen = Ok(self.handed_out[table].detach());
            }
            let variable = self.trained(key, request, shape, *dtype, || frozen)?;
            self.own.insert((*key).to_owned(), Own::Trained(module));
            self.set.note_modules();
            return Ok(variable.into_inner());
        }
        self.saved_constant(request, frozen.as_ref().ok())?.map_or(frozen, Ok)
    }

    /// PEFT also saves frozen tensors: tables that may have been resized, and the weight of an adapted head.
    fn saved_constant(
        &mut self,
        request: &Request,
        base: Option<&Tensor>,
    ) -> Result<Option<Tensor>> {
        let Request { key, shape, dtype, .. } = request;
        let last_part = key.rsplit('.').next().unwrap_or(key);
        let names = [(*key).to_owned(), request.beside(&format!("base_layer.{last_part}"))];
        let Some((name, stored)) = names.iter().find_map(|name| Some((name, self.saved(name)?)))
        else {
            return Ok(None);
        };
        let values = stored.load(*dtype, request.base.device())?;
        CHECK.shape(name, &values, shape.dims())?;
        self.set.note_use(name);
        if let Some(base) = base {
            let as_saved =
                converted(&to_floats(base, DType::try_from(stored.info.dtype)?)?, *dtype)?;
            if are_equal(&as_saved, &values)? {
                return Ok(None);
            }
        }
        require!(
            CHECK,
            name == key || self.table_of(key).is_none(),
            "the adapter has other values for {key} than the table that it is tied to, expected the base that it was trained on"
        );
        self.own.insert((*key).to_owned(), Own::Frozen(name.clone()));
        Ok(Some(untracked(copy_of(&values)?, shape)))
    }

    /// Gives a matrix its updates. `table` is the key that it is tied to.
    fn adapt(&mut self, request: &Request, weight: &Tensor, table: Option<&str>) -> Result<()> {
        let (key, is_trained) = (request.key, weight.is_variable());
        let (is_target, tokens) = (self.is_target(request) && !is_trained, self.tokens_of(request));
        if weight.rank() != 2 {
            require!(
                CHECK,
                !is_target && tokens.is_none(),
                "the target {} has a weight of shape {:?}, expected a Linear layer's",
                layer_of(key),
                weight.dims()
            );
            return Ok(());
        }
        let rows_of = |table: &str| self.adapters.get(table)?.updates.rows.clone();
        let rows = match (tokens, table.and_then(rows_of)) {
            (Some(ids), Some(shared)) if shared.ids == ids => Some(shared),
            (Some(ids), _) => Some(self.rows(request, weight, &ids)?),
            (None, shared) => shared,
        };
        require!(
            CHECK,
            rows.is_none() || !is_trained,
            "{key} trains in full and has trainable tokens, expected only one of the two"
        );
        let low_rank = is_target.then(|| self.low_rank(request, weight)).transpose()?;
        let is_changed = is_trained || low_rank.is_some();
        let updates =
            Updates { low_rank, rows, leaves_head_alone: is_changed && !self.config.keeps_ties };
        self.adapters.insert(key.to_owned(), Adapter::attach(key, weight, updates, &self.set));
        Ok(())
    }

    fn low_rank(&mut self, request: &Request, weight: &Tensor) -> Result<LowRank> {
        let is_of_table = self.saved(&request.beside(TABLE_FACTORS[0])).is_some();
        let ((rows, columns), rank) = (weight.dims2()?, self.config.rank);
        let (names, inputs, outputs) =
            if is_of_table { (TABLE_FACTORS, rows, columns) } else { (FACTORS, columns, rows) };
        let (dtype, bound) = (compute_dtype(weight.dtype()), 1.0 / (inputs as f64).sqrt());
        let mut factor = |name: &str, shape: Shape, init| {
            let key = request.beside(name);
            if self.stored.is_some() && self.saved(&key).is_none() {
                bail!("{}: the adapter lacks {key}, expected it in the adapter's file", CHECK.0)
            }
            self.trained(&key, request, &shape, dtype, || {
                drawn(init, None, &shape, dtype, weight.device())
            })
        };
        let factors = [
            factor(names[0], (rank, inputs).into(), Init::Uniform { lo: -bound, up: bound })?,
            factor(names[1], (outputs, rank).into(), Init::Const(0.0))?,
        ];
        Ok(LowRank {
            factors,
            is_of_table,
            scale: self.config.scale(),
            dropout: self.config.dropout,
        })
    }

    fn rows(&mut self, request: &Request, weight: &Tensor, ids: &[u32]) -> Result<Arc<Rows>> {
        let ((rows, width), dtype) = (weight.dims2()?, compute_dtype(weight.dtype()));
        if let Some(id) = ids.iter().find(|&&id| id as usize >= rows) {
            bail!(
                "{}: {} has the trainable token {id}, expected one in 0..{rows}",
                CHECK.0,
                request.key
            )
        }
        let old = || {
            converted(
                &lookup(&weight.detach(), width, &Tensor::new(ids, weight.device())?, None)?,
                dtype,
            )
        };
        let values =
            self.trained(&request.beside(ROWS), request, &(ids.len(), width).into(), dtype, old)?;
        Ok(Arc::new(Rows::new(ids, values, rows)?))
    }

    /// A variable for the optimizer.
    fn trained(
        &mut self,
        key: &str,
        request: &Request,
        shape: &Shape,
        dtype: DType,
        initial: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Var> {
        let variable = self.variable(key, request, shape, dtype, initial)?;
        self.variables.insert(key.to_owned(), variable.clone());
        Ok(variable)
    }

    /// A variable with its saved values, or else with `initial` ones.
    fn variable(
        &self,
        key: &str,
        request: &Request,
        shape: &Shape,
        dtype: DType,
        initial: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Var> {
        let values = match self.saved(key) {
            Some(stored) => stored.load(dtype, request.base.device())?,
            None => to_floats(&initial()?, dtype)?,
        };
        CHECK.shape(key, &values, shape.dims())?;
        self.set.note_use(key);
        Var::from_tensor(&leaf(copy_of(&values)?, shape))
    }
}
