//! What a model's `forward` has no argument for. It reaches the layers through the thread.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle::{Module, Result, Tensor, TensorId, bail};
use candle_nn::loss::{CrossEntropy, Loss};
use candle_nn::{Linear, Mode, checkpoint, mode};

/// Options for a call of a supported model. One that the model has not used is an error.
///
/// They reach as far as [`no_grad`](candle_nn::no_grad) does.
///
/// ```
/// # use candle::{Result, Tensor};
/// # use candle_fused_transformers as candle_transformers;
/// use candle_nn::loss::CrossEntropy;
/// use candle_transformers::models::qwen3::ModelForCausalLM;
/// use candle_transformers::{training, Options};
///
/// fn loss(model: &mut ModelForCausalLM, [ids, mask, targets]: [&Tensor; 3]) -> Result<Tensor> {
///     let options = Options::new().padding_mask(mask).checkpoint_layers(true);
///     training(|| options.loss(&CrossEntropy::new(), targets, || model.forward(ids, 0)))
/// }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    padding_mask: Option<Tensor>,
    attention_dropout: f64,
    checkpoint_layers: bool,
}

impl Options {
    /// No options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hides the positions where `[batch, positions]` is 0, as transformers' `attention_mask` does. It
    /// serves the decoders, which need none if they are padded on the right, and T5's input.
    pub fn padding_mask(self, mask: &Tensor) -> Self {
        Self { padding_mask: Some(mask.clone()), ..self }
    }

    /// transformers' `attention_dropout` for the decoders, CLIP and SigLIP, in place of the config's. It
    /// acts inside [`training`](crate::training).
    pub fn attention_dropout(self, attention_dropout: f64) -> Self {
        Self { attention_dropout, ..self }
    }

    /// Keeps only the input of each transformer layer, and runs the layer again in backward. It acts
    /// inside [`training`](crate::training) and [`evaluating`](crate::evaluating).
    pub fn checkpoint_layers(self, checkpoint_layers: bool) -> Self {
        Self { checkpoint_layers, ..self }
    }

    /// Calls `forward` with these options.
    pub fn run<T>(&self, forward: impl FnOnce() -> Result<T>) -> Result<T> {
        Call::new(self, None)?.run(forward)
    }

    /// The cross-entropy of the logits that `forward` returns, which must be the model's own, untouched.
    /// A supported language model makes them a few rows at a time, by [`CrossEntropy::forward_linear`].
    pub fn loss(
        &self,
        criterion: &CrossEntropy,
        targets: &Tensor,
        forward: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        let call = Call::new(self, Some((criterion.clone(), targets.clone())))?;
        let output = call.run(forward);
        // Also after an error: the loss's checkpoints hold the call, which must not hold the loss.
        let from_head = lock(&call.loss).take();
        let output = output?;
        match from_head {
            None => criterion.forward(&output, targets),
            Some((stand_in, loss)) if stand_in == output.id() => Ok(loss),
            Some(_) => bail!("Options::loss: the logits were changed, expected the model's own"),
        }
    }
}

/// A call in progress, and what the model has taken from it.
#[derive(Default)]
struct Call {
    options: Options,
    /// `[batch, 1, 1, keys]`
    visible_keys: Option<Tensor>,
    criterion: Option<(CrossEntropy, Tensor)>,
    /// The id of what the head returned in place of logits, and the loss.
    loss: Mutex<Option<(TensorId, Tensor)>>,
    used_mask: AtomicBool,
    used_dropout: AtomicBool,
    used_checkpoints: AtomicBool,
}

thread_local! {
    static CURRENT: RefCell<Option<Arc<Call>>> = const { RefCell::new(None) };
}

fn current() -> Option<Arc<Call>> {
    CURRENT.with_borrow(Clone::clone)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Call {
    fn new(options: &Options, criterion: Option<(CrossEntropy, Tensor)>) -> Result<Arc<Self>> {
        if current().is_some() {
            bail!(
                "Options: another call of run or loss is in progress, expected all options in one"
            )
        }
        let visible_keys = options.padding_mask.as_ref().map(visible_keys).transpose()?;
        Ok(Arc::new(Self { options: options.clone(), visible_keys, criterion, ..Self::default() }))
    }

    fn enter<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Arc<Call>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
            }
        }
        let _restore = Restore(CURRENT.replace(Some(Arc::clone(self))));
        work()
    }

    fn run<T>(self: &Arc<Self>, forward: impl FnOnce() -> Result<T>) -> Result<T> {
        let output = self.enter(forward)?;
        let options = [
            ("padding_mask", self.visible_keys.is_some(), &self.used_mask),
            ("attention_dropout", self.options.attention_dropout != 0.0, &self.used_dropout),
            ("checkpoint_layers", self.options.checkpoint_layers, &self.used_checkpoints),
        ];
        match options.iter().find(|(_, is_set, used)| *is_set && !used.load(Ordering::Relaxed)) {
            Some((name, ..)) => {
                bail!("Options: the model has not used {name}, so it does not support that option")
            }
            None => Ok(output),
        }
    }
}

/// A padding mask of any dtype, as attention takes it.
pub(crate) fn visible_keys(mask: &Tensor) -> Result<Tensor> {
    let Ok((batch, keys)) = mask.dims2() else {
        bail!("the padding mask has shape {:?}, expected [batch, positions]", mask.dims())
    };
    mask.ne(0u8)?.reshape((batch, 1, 1, keys))
}

/// The padding mask as attention takes it, for a caller that will apply it.
pub(crate) fn padding_mask() -> Option<Tensor> {
    let call = current()?;
    call.used_mask.store(true, Ordering::Relaxed);
    call.visible_keys.clone()
}

pub(crate) fn attention_dropout() -> f64 {
    let Some(call) = current() else { return 0.0 };
    call.used_dropout.store(true, Ordering::Relaxed);
    call.options.attention_dropout
}

/// `forward(state, inputs)`, as a checkpoint if that was asked for. `state` has the layer's cache.
pub(crate) fn layer<S: Clone + Send + 'static>(
    state: &mut S,
    inputs: &[Tensor],
    forward: impl Fn(&mut S, &[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    let Some(call) = current().filter(|call| call.options.checkpoint_layers) else {
        return forward(state, inputs);
    };
    call.used_checkpoints.store(true, Ordering::Relaxed);
    // A second run would fill the cache again.
    if mode() == Mode::Inference {
        return forward(state, inputs);
    }
    let copy = Arc::new(Mutex::new(state.clone()));
    let held = Arc::clone(&copy);
    let output = checkpoint(move |xs| call.enter(|| forward(&mut lock(&held), xs)), inputs)?;
    // The run has emptied the copy's cache.
    state.clone_from(&lock(&copy));
    Ok(output)
}

/// The logits, or inside [`Options::loss`] a stand-in for them.
pub(crate) fn head(hidden: &Tensor, layer: &Linear) -> Result<Tensor> {
    let call = current();
    let Some((call, (criterion, targets))) =
        call.as_ref().and_then(|call| Some((call, call.criterion.as_ref()?)))
    else {
        return layer.forward(hidden);
    };
    let loss = criterion.forward_linear(hidden, layer.weight(), layer.bias(), targets)?;
    // Models convert their logits to f32, which leaves this as it is.
    let stand_in = Tensor::new(0f32, hidden.device())?;
    if lock(&call.loss).replace((stand_in.id(), loss)).is_some() {
        bail!("Options::loss: the logits were made twice, expected one call of the model")
    }
    Ok(stand_in)
}
