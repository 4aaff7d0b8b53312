//! Running a model without its adapter.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use candle_core::{Result, Tensor, bail};

use super::{Lora, overwrite_unnoticed};
use crate::base::lock;
use crate::no_grad;
use crate::ops::adapter::{AdapterSet, CHECK};
use crate::primitives::{copy_of, untracked};

impl Lora<'_> {
    /// Runs `work` under [`no_grad`], while the model gives the results of its base. That makes it its own
    /// reference model, as PEFT's `disable_adapter` does.
    ///
    /// A loss that was computed before can still go backward afterwards. The adapter is off on every
    /// thread, and a forward that would record gradients meanwhile is an error.
    ///
    /// ```
    /// use candle_core::{DType, Device, Module, Tensor};
    /// use candle_fused::pretrained::{Lora, LoraConfig};
    /// use candle_fused::{VarBuilder, linear};
    ///
    /// let lora = Lora::new(VarBuilder::zeros(DType::F32, &Device::Cpu), LoraConfig::new(&["up"]))?;
    /// let model = linear(4, 4, lora.var_builder().pp("up"))?;
    /// let x = Tensor::ones((1, 4), DType::F32, &Device::Cpu)?;
    /// let (tuned, reference) = (model.forward(&x)?, lora.disabled(|| model.forward(&x))?);
    /// assert!(tuned.track_op() && !reference.track_op());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn disabled<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let state = lock(&self.state);
        state.require_complete()?;
        state.set.is_off.store(true, Ordering::SeqCst);
        let mut off = Off { set: Arc::clone(&state.set), hidden: Vec::new() };
        // Any op may read a module's copy, so for now it gets the base's values.
        for key in state.own.keys() {
            let Some(base) = state.borrowed.get(key) else {
                bail!(
                    "{}: the base has no {key} of the adapter's shape, expected the base that the adapter was trained on",
                    CHECK.0
                )
            };
            let own = &state.handed_out[key];
            off.hidden.push([own.clone(), untracked(copy_of(own)?, own.shape())]);
            overwrite_unnoticed(own, &base.contiguous()?)?;
        }
        drop(state);
        let result = no_grad(work);
        off.restore()?;
        result
    }
}

struct Off {
    set: Arc<AdapterSet>,
    /// Each copy, with the values that it is to get back.
    hidden: Vec<[Tensor; 2]>,
}

impl Off {
    fn restore(&mut self) -> Result<()> {
        self.hidden.drain(..).try_for_each(|[own, values]| overwrite_unnoticed(&own, &values))
    }
}

impl Drop for Off {
    fn drop(&mut self) {
        // Something is left only while another error, or a panic, is on its way.
        drop(self.restore());
        self.set.is_off.store(false, Ordering::SeqCst);
    }
}
