//! What a run needs of its weights, to start or to go on.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use candle_core::{Result, Tensor, Var};
use candle_nn::VarMap;

use super::Weights;
use super::files::{self, WEIGHTS_FILE, about};
use super::weights::CHECK;
use crate::base::{float_variables, is_real, lock, note_change, require};
use crate::primitives::gradients::Squares;
use crate::primitives::quantized::in_parts;

impl Weights {
    /// Sets the model's variables, and BatchNorm's statistics, to what [`save`](Self::save) wrote to `folder`.
    pub fn resume_from(&self, folder: impl AsRef<Path>) -> Result<()> {
        let mut tensors = lock(&self.state).handed_out.clone();
        tensors.retain(|_, tensor| tensor.is_variable());
        set_from(&folder.as_ref().join(WEIGHTS_FILE), &tensors)
    }

    /// A hash of the tensors that the model has read, as they are in the files. It is the same on every
    /// machine and in every release, so a resumed run can tell that its base has changed.
    pub fn fingerprint(&self) -> Result<u64> {
        let keys = lock(&self.state).handed_out.keys().cloned().collect();
        self.fingerprint_of(&keys)
    }

    /// What [`fingerprint`](Self::fingerprint) would give for a model that has read these keys.
    pub fn fingerprint_of(&self, keys: &BTreeSet<String>) -> Result<u64> {
        // FNV-1a over words, with a rotation that lets the high bits reach the low ones.
        let mix =
            |hash: u64, word: u64| (hash ^ word).wrapping_mul(0x100_0000_01b3).rotate_left(23);
        let (state, mut hash) = (lock(&self.state), 0xcbf2_9ce4_8422_2325);
        for (_, stored) in state.stored.iter().filter(|(key, _)| keys.contains(*key)) {
            let bytes = stored.bytes()?;
            let (words, rest) = bytes.as_chunks();
            hash = words.iter().copied().map(u64::from_le_bytes).fold(hash, mix);
            hash = rest.iter().copied().map(u64::from).fold(hash, mix);
        }
        Ok(hash)
    }

    /// Once the model is built: an error that names a tensor with NaN or infinity in it, if there is one.
    pub fn require_finite(&self) -> Result<()> {
        let state = lock(&self.state);
        for (key, tensor) in state.handed_out.iter().filter(|(_, tensor)| is_real(tensor.dtype())) {
            for part in in_parts(tensor) {
                require!(
                    CHECK,
                    Squares::of([&part?])?.norm()?.is_finite(),
                    "{key} has NaN, infinite or huge values, expected finite weights"
                );
            }
        }
        Ok(())
    }
}

pub(super) fn named_tensors(vars: &VarMap) -> BTreeMap<String, Tensor> {
    float_variables(vars).into_iter().map(|(name, var)| (name, var.into_inner())).collect()
}

/// Gives each variable the values under its key in a file. None changes unless the file has them all.
pub(super) fn set_from(path: &Path, variables: &BTreeMap<String, Tensor>) -> Result<()> {
    let stored = files::open(&[path.to_owned()])?;
    for (key, tensor) in variables {
        if stored.get(key).is_none_or(|stored| stored.info.shape != tensor.dims()) {
            return Err(about(
                path,
                format!("expected {key} of shape {:?} in this file", tensor.dims()),
            ));
        }
    }
    for (key, tensor) in variables {
        note_change(tensor);
        Var::from_tensor(tensor)?.set(&stored[key].load(tensor.dtype(), tensor.device())?)?;
    }
    Ok(())
}
