//! An optimizer's state as a safetensors file. docs/formats.md describes it.

mod settings;
mod tensors;

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use candle_core::{Device, Error, Result, Tensor};
use candle_nn::VarMap;
use settings::Settings;
use tensors::Unread;

use super::Driver;
use super::driver::Slot;
use super::rule::Rule;
use crate::base::{Check, float_variables, require};
use crate::primitives::tensor_file::TensorFile;

impl<P: Rule> Driver<P> {
    /// Writes all of the optimizer as a safetensors file: its state, groups, schedule and options, and what
    /// it has accumulated. It uses the names that `vars` has for the variables, which `VarMap::save` saves.
    ///
    /// An existing file is replaced only once the new one is complete. In a group, rank 0 writes it.
    pub fn save(&self, vars: &VarMap, path: impl AsRef<Path>) -> Result<()> {
        let (group, path) = (&self.ranks.group, path.as_ref());
        let caller = format!("{}::save", P::NAME);
        // Micro-batches belong to one rank, and the file to all.
        let is_whole =
            if self.ranks.is_parallel() { self.require_nothing_accumulated() } else { Ok(()) };
        let names = group.meet(
            &caller,
            self.ranks.serial,
            is_whole.and_then(|()| self.names(&caller, vars)),
        )?;
        let mut entries = Vec::new();
        for (at, name) in names.iter().enumerate() {
            let named = |(key, tensor)| (format!("{name}.{key}"), tensor);
            entries.extend(self.tensors_on_first_rank(at)?.into_iter().map(named));
        }
        group.on_first(|| {
            safetensors::serialize_to_file(entries, Some(settings::of(self)), path)
                .map_err(|error| Error::from(error).with_path(path))
        })
    }

    /// A slot's tensors, which its owner sends if the state is split.
    fn tensors_on_first_rank(&self, at: usize) -> Result<Vec<(String, Tensor)>> {
        let (group, own) = (&self.ranks.group, tensors::of_slot(&self.slots[at], P::MOMENTS)?);
        let Some(owner) = self.ranks.owner(at).filter(|&owner| owner > 0) else { return Ok(own) };
        let bytes = group.bytes_from(owner, safetensors::serialize(own, None)?)?;
        if group.rank() > 0 {
            return Ok(Vec::new());
        }
        Ok(candle_core::safetensors::load_buffer(&bytes, &Device::Cpu)?.into_iter().collect())
    }

    /// Restores the state, groups, schedule and options that [`save`](Self::save) wrote for the same
    /// variables. After an error the optimizer is unchanged.
    pub fn load(&mut self, vars: &VarMap, path: impl AsRef<Path>) -> Result<()> {
        let read = self.read(vars, path.as_ref()).map_err(|error| error.with_path(path));
        let read = self.ranks.group.meet(P::LOAD, self.ranks.serial, read)?;
        read.require_same_state()?;
        *self = read;
        if self.ranks.group.rank() > 0 {
            self.clear_accumulated();
        }
        Ok(())
    }

    fn read(&self, vars: &VarMap, path: &Path) -> Result<Self> {
        let (check, names) = (Check(P::LOAD), self.names(P::LOAD, vars)?);
        let file = File::open(path)
            .map_err(|error| Error::msg(format!("{}: cannot read the file: {error}", P::LOAD)))?;
        let file = TensorFile::new(file, path).map_err(|error| {
            Error::msg(format!("{}: the file is damaged, or is not safetensors: {error}", P::LOAD))
        })?;
        let settings = Settings::new::<P>(file.metadata)?;
        let (groups, mut run) = settings.read(self)?;
        let mut unread =
            Unread { check, is_version_1: settings.is_version_1(), tensors: file.tensors };
        let mut slots = Vec::new();
        for (at, (name, own)) in names.iter().zip(&self.slots).enumerate() {
            let mut slot = unread.take_slot(name, own)?;
            if self.ranks.updates(at) {
                slot.state = unread.take_state::<P>(name, &slot)?;
            } else {
                unread.skip_state::<P>(name);
            }
            let (group, count) = (slot.group, groups.len());
            require!(check, group < count, "{name}.group is {group}, expected less than {count}");
            slots.push(slot);
        }
        if let Some(key) = unread.tensors.keys().min() {
            candle_core::bail!(
                "{}: the file has {key}, expected state only for the optimizer's variables",
                P::LOAD
            )
        }
        if settings.is_version_1() {
            run.steps = slots.iter().map(|slot| slot.steps).max().unwrap_or(0);
        }
        Ok(Self { slots, groups, run, ranks: self.ranks.clone() })
    }

    /// Each slot's name. A variable with several names goes by the first in alphabetical order.
    pub(super) fn names(&self, caller: &str, vars: &VarMap) -> Result<Vec<String>> {
        let named = float_variables(vars).into_iter().rev();
        let mut by_id: HashMap<_, _> = named.map(|(name, var)| (var.id(), name)).collect();
        let name = |Slot { var, .. }: &Slot| match by_id.remove(&var.id()) {
            Some(name) => Ok(name),
            None => candle_core::bail!(
                "{caller}: vars lacks a variable of shape {:?}, expected the VarMap that holds all of the optimizer's",
                var.dims()
            ),
        };
        self.slots.iter().map(name).collect()
    }
}
