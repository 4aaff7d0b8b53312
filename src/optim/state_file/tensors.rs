//! The tensors of a state file, which belong to one variable each.

use std::collections::HashMap;

use candle_core::safetensors::Load;
use candle_core::{DType, Device, Result, Tensor};
use safetensors::tensor::TensorView;

use crate::base::{Check, compute_dtype, require};
use crate::optim::driver::Slot;
use crate::optim::rule::Rule;
use crate::primitives::step::Moment;
use crate::primitives::{home, require_room};

/// Each under what follows the variable's name in its key.
pub(super) fn of_slot(slot: &Slot, moment_keys: &[&str]) -> Result<Vec<(String, Tensor)>> {
    let count = |count: u64| Tensor::new(count as i64, &Device::Cpu);
    let mut entries = vec![
        ("step".to_owned(), count(slot.steps)?),
        ("group".to_owned(), count(slot.group as u64)?),
    ];
    let mut add = |key: String, tensor: &Tensor| entries.push((key, tensor.clone()));
    for (&key, moment) in moment_keys.iter().zip(&slot.state.moments) {
        match moment {
            Moment::Wide(values) => add(key.to_owned(), values),
            Moment::Bytes { codes, tops } => {
                add(format!("{key}_codes"), codes);
                add(format!("{key}_tops"), tops);
            }
        }
    }
    slot.state.remainders.iter().for_each(|remainders| add("remainders".to_owned(), remainders));
    slot.accumulated.iter().for_each(|total| add("accumulated".to_owned(), total));
    Ok(entries)
}

/// The tensors that no slot has taken yet.
pub(super) struct Stored<'a> {
    pub check: Check,
    pub views: HashMap<String, TensorView<'a>>,
}

impl Stored<'_> {
    /// The state of the variable that `own` has, which the file calls `name`.
    pub fn take_slot<P: Rule>(
        &mut self,
        name: &str,
        own: &Slot,
        is_version_1: bool,
    ) -> Result<Slot> {
        let (var, key) = (&own.var, |key: &str| format!("{name}.{key}"));
        let (dims, wide, device) = (var.dims(), compute_dtype(var.dtype()), home(var.device()));
        let steps = self.count(&key("step"))?;
        let group = if is_version_1 { own.group } else { self.count(&key("group"))? as usize };
        let mut slot = Slot { steps, ..Slot::new(var, group) };
        for moment in P::MOMENTS.iter().filter(|_| steps > 0) {
            let [values, codes, tops] = ["", "_codes", "_tops"].map(|end| key(moment) + end);
            if wide == DType::F32 && self.views.contains_key(&codes) {
                slot.state.moments.push(Moment::Bytes {
                    codes: self.take(&codes, dims, DType::U8, device)?,
                    tops: self.take(&tops, &[Moment::group_count(var)], DType::I16, device)?,
                });
            } else if self.views.contains_key(&values) || !P::MAY_LACK_MOMENTS {
                slot.state.moments.push(Moment::Wide(self.take(&values, dims, wide, device)?));
            }
        }
        let mut optional = |key: String, dtype| {
            self.views.contains_key(&key).then(|| self.take(&key, dims, dtype, device)).transpose()
        };
        // Remainders mean nothing to a variable that has been widened since.
        slot.state.remainders =
            optional(key("remainders"), DType::I16)?.filter(|_| wide != var.dtype());
        slot.accumulated = optional(key("accumulated"), wide)?;
        Ok(slot)
    }

    fn count(&mut self, key: &str) -> Result<u64> {
        let count: i64 = self.take(key, &[], DType::I64, &Device::Cpu)?.to_scalar()?;
        require!(self.check, count >= 0, "{key} is {count}, expected 0 or more");
        Ok(count as u64)
    }

    fn take(&mut self, key: &str, dims: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
        let Some(view) = self.views.remove(key) else {
            candle_core::bail!(
                "{}: the file has no {key}, expected state for every variable",
                self.check.0
            )
        };
        require_room(2 * view.data().len(), DType::U8, device)?;
        let tensor = view.load(device)?;
        self.check.shape(key, &tensor, dims)?;
        let found = tensor.dtype();
        require!(self.check, found == dtype, "{key} has dtype {found:?}, expected {dtype:?}");
        Ok(tensor)
    }
}
