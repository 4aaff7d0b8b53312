//! Weights that stay in llama.cpp's types, or are rounded to one as they load.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Error, Result, Tensor};

use super::{CHECK, State, Weights};
use crate::base::quantized::{TYPES, code_of};
use crate::base::{is_real, lock, require};
use crate::pretrained::files::Stored;
use crate::pretrained::names;
use crate::primitives::quantized::quantize;
use crate::quantized::{fitting_type, from_qtensor};

/// A tensor in a format of your own, such as GGUF, for [`Weights::from_lazy`].
pub struct LazyTensor(Stored);

impl LazyTensor {
    /// `read` gives the tensor on the CPU, in floats or in a quantized type. It is called whenever the values are needed.
    pub fn new(
        shape: &[usize],
        read: impl Fn() -> Result<QTensor> + Send + Sync + 'static,
    ) -> Self {
        Self(Stored::lazy(shape, Box::new(read)))
    }
}

impl Weights {
    /// A model with these tensors, and with the config and the tokenizer's files that `folder` has. A quantized
    /// matrix stays so, and is frozen, unless [`keep_float`](Self::keep_float) names it.
    pub fn from_lazy(
        tensors: BTreeMap<String, LazyTensor>,
        folder: &Path,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        require!(CHECK, !tensors.is_empty(), "there are no tensors, expected at least one");
        let stored = tensors.into_iter().map(|(key, LazyTensor(stored))| (key, stored));
        Self::of(stored.collect(), folder, dtype, device)
    }

    /// Rounds each matrix named `weight` to `kind` as it loads, which makes it a frozen [quantized weight](crate::quantized).
    /// Only one tensor is in floats at a time. Call it before the model is built.
    ///
    /// A matrix gets the [type that fits its rows](fitting_type), and stays in floats if none does. One that is
    /// quantized in its file keeps its type.
    pub fn quantize(self, kind: GgmlDType) -> Result<Self> {
        code_of(kind).map_err(|error| error.context(CHECK.0))?;
        let mut state = lock(&self.state);
        state.require_unbuilt("*")?;
        state.quantizing = Some(kind);
        drop(state);
        Ok(self)
    }

    /// Loads the tensors that these patterns pick as floats. A model needs that for a matrix which it gives to
    /// anything but a `Linear`, an `Embedding` or `forward_linear`, and for one that is to train. A LoRA's
    /// `modules_to_save` would otherwise start from rounded values.
    pub fn keep_float(self, patterns: &[impl AsRef<str>]) -> Result<Self> {
        let (mut state, patterns) = (lock(&self.state), names::owned(patterns));
        patterns.iter().try_for_each(|pattern| state.require_fresh_keys(pattern))?;
        state.floats.extend(patterns);
        drop(state);
        Ok(self)
    }
}

impl State {
    /// The values of a stored tensor: quantized if they are to be, and otherwise in `dtype`.
    pub(super) fn load(
        &self,
        key: &str,
        stored: &Stored,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let may_quantize = names::ends("weight", key)
            && stored.is_float()
            && is_real(dtype)
            && !self.floats.iter().any(|pattern| names::within(pattern, key));
        let shape = &stored.info.shape;
        if !may_quantize || shape.len() != 2 || shape.contains(&0) {
            return stored.load(dtype, device);
        }
        if let Some(blocks) = stored.read_lazily()?.filter(|blocks| TYPES.contains(&blocks.dtype()))
        {
            return from_qtensor(&blocks, dtype, device);
        }
        let Some(kind) = self.quantizing.and_then(|kind| fitting_type(kind, shape[1])) else {
            return stored.load(dtype, device);
        };
        let own = DType::try_from(stored.info.dtype).ok().filter(|&own| is_real(own));
        quantize(&stored.load(own.unwrap_or(DType::F32), &Device::Cpu)?, kind, dtype, device)
            .map_err(|error| Error::msg(format!("{}: cannot quantize {key}: {error}", CHECK.0)))
    }
}
