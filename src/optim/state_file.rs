//! AdamW's state as a safetensors file. docs/training.md describes the format.

use std::collections::HashMap;
use std::path::Path;

use candle_core::safetensors::Load;
use candle_core::{Device, Error, Result, Tensor, Var};
use candle_nn::{ParamsAdamW, VarMap};
use safetensors::SafeTensors;

use super::adamw::{AdamW, Slot, check_params};
use crate::base::{Check, compute_dtype, require};
use crate::primitives::require_room;

const FORMAT: &str = "candle-fused.adamw";
const VERSION: &str = "1";
const MOMENTS: [&str; 2] = ["exp_avg", "exp_avg_sq"];
const LOAD: Check = Check("AdamW::load");

impl AdamW {
    /// Writes the moments, step counts and hyperparameters as a safetensors file, under the names
    /// that `vars` has for the variables. The variables themselves are saved by `VarMap::save`.
    ///
    /// An existing file is replaced only once the new one is complete.
    pub fn save(&self, vars: &VarMap, path: impl AsRef<Path>) -> Result<()> {
        let mut tensors = Vec::new();
        for (name, slot) in self.names(Check("AdamW::save"), vars)?.iter().zip(&self.slots) {
            tensors.push((format!("{name}.step"), Tensor::new(slot.steps as i64, &Device::Cpu)?));
            let moments = MOMENTS.iter().zip(slot.moments.iter().flatten());
            tensors.extend(
                moments.map(|(key, moment)| (format!("{name}.{key}"), moment.as_detached_tensor())),
            );
        }
        let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = self.params;
        let numbers = [
            ("lr", lr),
            ("beta1", beta1),
            ("beta2", beta2),
            ("eps", eps),
            ("weight_decay", weight_decay),
        ];
        let mut metadata =
            HashMap::from(numbers.map(|(key, value)| (key.to_owned(), format!("{value:?}"))));
        metadata.extend(
            [("format", FORMAT), ("version", VERSION)]
                .map(|(key, value)| (key.to_owned(), value.to_owned())),
        );
        safetensors::serialize_to_file(tensors, Some(metadata), path.as_ref())
            .map_err(|error| Error::from(error).with_path(path))
    }

    /// Takes the moments, step counts and hyperparameters from a file that [`save`](Self::save)
    /// wrote for the same variables. After an error the optimizer is as it was.
    pub fn load(&mut self, vars: &VarMap, path: impl AsRef<Path>) -> Result<()> {
        *self = self.read(vars, path.as_ref()).map_err(|error| error.with_path(path))?;
        Ok(())
    }

    fn read(&self, vars: &VarMap, path: &Path) -> Result<Self> {
        let names = self.names(LOAD, vars)?;
        let bytes = std::fs::read(path)
            .map_err(|error| Error::msg(format!("{}: cannot read the file: {error}", LOAD.0)))?;
        let unreadable = |error| {
            Error::msg(format!("{}: the file is damaged, or is not safetensors: {error}", LOAD.0))
        };
        let (_, header) = SafeTensors::read_metadata(&bytes).map_err(unreadable)?;
        let params = read_params(&header.metadata().clone().unwrap_or_default())?;
        let mut stored: HashMap<_, _> =
            SafeTensors::deserialize(&bytes).map_err(unreadable)?.tensors().into_iter().collect();
        let mut take = |name: &str, key: &str, dims: &[usize], dtype, device: &Device| {
            let key = format!("{name}.{key}");
            let Some(view) = stored.remove(&key) else {
                candle_core::bail!(
                    "{}: the file has no {key}, expected state for every variable",
                    LOAD.0
                )
            };
            // The loaded tensor, and the variable that copies it.
            require_room(2 * view.data().len(), candle_core::DType::U8, device)?;
            let tensor = view.load(device)?;
            LOAD.shape(&key, &tensor, dims)?;
            require!(
                LOAD,
                tensor.dtype() == dtype,
                "{key} has dtype {:?}, expected {dtype:?}",
                tensor.dtype()
            );
            Ok(tensor)
        };
        let mut slots = Vec::new();
        for (name, Slot { var, .. }) in names.iter().zip(&self.slots) {
            let steps: i64 =
                take(name, "step", &[], candle_core::DType::I64, &Device::Cpu)?.to_scalar()?;
            require!(LOAD, steps >= 0, "{name}.step is {steps}, expected 0 or more");
            let mut moment = |key| {
                Var::from_tensor(&take(
                    name,
                    key,
                    var.dims(),
                    compute_dtype(var.dtype()),
                    var.device(),
                )?)
            };
            let moments =
                if steps > 0 { Some([moment(MOMENTS[0])?, moment(MOMENTS[1])?]) } else { None };
            slots.push(Slot { var: var.clone(), steps: steps as u64, moments });
        }
        if let Some(key) = stored.keys().min() {
            candle_core::bail!(
                "{}: the file has {key}, expected state only for the optimizer's variables",
                LOAD.0
            )
        }
        Ok(Self { slots, params })
    }

    /// Each slot's name. A variable with several names goes by the first in alphabetical order.
    fn names(&self, check: Check, vars: &VarMap) -> Result<Vec<String>> {
        let named = crate::base::float_variables(vars).into_iter().rev();
        let mut by_id: HashMap<_, _> = named.map(|(name, var)| (var.id(), name)).collect();
        let name = |Slot { var, .. }: &Slot| match by_id.remove(&var.id()) {
            Some(name) => Ok(name),
            None => candle_core::bail!(
                "{}: vars lacks a variable of shape {:?}, expected the VarMap that holds all of the optimizer's",
                check.0,
                var.dims()
            ),
        };
        self.slots.iter().map(name).collect()
    }
}

fn read_params(metadata: &HashMap<String, String>) -> Result<ParamsAdamW> {
    let text = |key: &str| metadata.get(key).map_or("", String::as_str);
    require!(
        LOAD,
        text("format") == FORMAT,
        "the file has the format {:?}, expected {FORMAT:?}, as AdamW::save writes",
        text("format")
    );
    require!(
        LOAD,
        text("version") == VERSION,
        "the file has version {:?}, expected {VERSION}; a newer candle-fused may read it",
        text("version")
    );
    let [lr, beta1, beta2, eps, weight_decay] = ["lr", "beta1", "beta2", "eps", "weight_decay"]
        .map(|key| text(key).parse().unwrap_or(f64::NAN));
    let params = ParamsAdamW { lr, beta1, beta2, eps, weight_decay };
    check_params(LOAD, &params)?;
    Ok(params)
}
