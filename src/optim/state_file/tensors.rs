//! The tensors of a state file, which belong to one variable each.

use std::collections::HashMap;

use candle_core::{DType, Device, Result, Tensor};

use crate::base::{Check, compute_dtype, require};
use crate::optim::driver::Slot;
use crate::optim::rule::Rule;
use crate::primitives::home;
use crate::primitives::step::{Moment, State};
use crate::primitives::tensor_file::Stored;

/// Each under what follows the variable's name in its key.
pub(super) fn of_slot(slot: &Slot, moment_names: &[&str]) -> Result<Vec<(String, Tensor)>> {
    let count = |count: u64| Tensor::new(count as i64, &Device::Cpu);
    let mut entries = vec![
        ("step".to_owned(), count(slot.steps)?),
        ("group".to_owned(), count(slot.group as u64)?),
    ];
    let mut add = |key: String, tensor: &Tensor| entries.push((key, tensor.clone()));
    for (name, moment) in moment_names.iter().zip(&slot.state.moments) {
        let [values_key, codes_key, tops_key] = moment_keys(name);
        match moment {
            Moment::Wide(values) => add(values_key, values),
            Moment::Bytes { codes, tops } => {
                add(codes_key, codes);
                add(tops_key, tops);
            }
        }
    }
    slot.state.remainders.iter().for_each(|remainders| add("remainders".to_owned(), remainders));
    slot.accumulated.iter().for_each(|total| add("accumulated".to_owned(), total));
    Ok(entries)
}

/// The keys of a moment's values, codes and tops.
fn moment_keys(moment: &str) -> [String; 3] {
    ["", "_codes", "_tops"].map(|end| format!("{moment}{end}"))
}

/// The tensors that no slot has taken yet.
pub(super) struct Unread {
    pub check: Check,
    pub is_version_1: bool,
    pub tensors: HashMap<String, Stored>,
}

impl Unread {
    /// All but the state of the variable that `own` has, which the file calls `name`.
    pub fn take_slot(&mut self, name: &str, own: &Slot) -> Result<Slot> {
        let (var, key) = (&own.var, |key: &str| format!("{name}.{key}"));
        let steps = self.count(&key("step"))?;
        let group = match self.is_version_1 {
            true => own.group,
            false => self.count(&key("group"))?.try_into().unwrap_or(usize::MAX),
        };
        let accumulated = self.optional(&key("accumulated"), var, compute_dtype(var.dtype()))?;
        Ok(Slot { steps, accumulated, ..Slot::new(var, group) })
    }

    pub fn take_state<P: Rule>(&mut self, name: &str, slot: &Slot) -> Result<State> {
        let (var, mut moments) = (&slot.var, Vec::new());
        let (dims, wide, device) = (var.dims(), compute_dtype(var.dtype()), home(var.device()));
        for moment in P::MOMENTS.iter().filter(|_| slot.steps > 0) {
            let [values, codes, tops] = moment_keys(&format!("{name}.{moment}"));
            if wide == DType::F32 && self.tensors.contains_key(&codes) {
                moments.push(Moment::Bytes {
                    codes: self.take(&codes, dims, DType::U8, device)?,
                    tops: self.take(&tops, &[Moment::group_count(var)], DType::I16, device)?,
                });
            } else if self.tensors.contains_key(&values) || !P::MAY_LACK_MOMENTS {
                moments.push(Moment::Wide(self.take(&values, dims, wide, device)?));
            }
        }
        let remainders = self.optional(&format!("{name}.remainders"), var, DType::I16)?;
        // They mean nothing to a variable that has been widened since.
        Ok(State { moments, remainders: remainders.filter(|_| wide != var.dtype()) })
    }

    /// Leaves a variable's state to the rank that keeps it.
    pub fn skip_state<P: Rule>(&mut self, name: &str) {
        let moments = P::MOMENTS.iter().flat_map(|moment| moment_keys(&format!("{name}.{moment}")));
        for key in moments.chain([format!("{name}.remainders")]) {
            self.tensors.remove(&key);
        }
    }

    fn count(&mut self, key: &str) -> Result<u64> {
        let count: i64 = self.take(key, &[], DType::I64, &Device::Cpu)?.to_scalar()?;
        require!(self.check, count >= 0, "{key} is {count}, expected 0 or more");
        Ok(count as u64)
    }

    /// A tensor of the shape of `var`, if the file has the key.
    fn optional(&mut self, key: &str, var: &Tensor, dtype: DType) -> Result<Option<Tensor>> {
        let is_there = self.tensors.contains_key(key);
        is_there.then(|| self.take(key, var.dims(), dtype, home(var.device()))).transpose()
    }

    fn take(&mut self, key: &str, dims: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
        let Some(stored) = self.tensors.remove(key) else {
            candle_core::bail!(
                "{}: the file has no {key}, expected state for every variable",
                self.check.0
            )
        };
        self.check.dims(key, &stored.info.shape, dims)?;
        let found = DType::try_from(stored.info.dtype)?;
        require!(self.check, found == dtype, "{key} has dtype {found:?}, expected {dtype:?}");
        stored.load(dtype, device)
    }
}
