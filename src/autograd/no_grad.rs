//! The mode in which nothing gets a gradient.

use candle_core::{Result, Tensor};

use crate::base::Moment;
use crate::base::modes::{self, Modes};

/// Runs `work` with no gradients, as `torch.no_grad` does: every tensor that it computes is a constant.
///
/// The crate's ops record nothing, and return detached tensors. Candle's own ops still record a variable
/// that they are given, so a tensor that `work` returns is detached, also from an `Option`, a `Vec`, a pair, a
/// triple or Candle's `Result`. One that leaves in another way, such as in a struct or an `anyhow::Result`,
/// still says true to `track_op`. [`backward`](crate::backward) and the crate's ops know it for a constant
/// all the same, on this thread. `detach` such a tensor before it goes to another thread.
///
/// `clone` computes nothing in Candle, and gives the same variable. For a snapshot, call `copy`.
///
/// The mode holds on this thread until `work` returns or panics, and does not follow work to other
/// threads. On a rayon worker it also reaches any task that rayon runs there while one of Candle's own ops
/// waits, so do not train and evaluate in one pool at the same time.
///
/// ```
/// use candle_core::{Device, Var};
/// use candle_fused::{backward, no_grad};
///
/// let w = Var::new(3f32, &Device::Cpu)?;
/// let old = no_grad(|| w.sqr())?;
/// let grads = backward(&(w.sqr()? - old)?)?;
/// assert_eq!(grads.get(&w).unwrap().to_scalar::<f32>()?, 6.0);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn no_grad<T>(work: impl FnOnce() -> T) -> T {
    let began = Moment::now();
    let mut outcome = modes::scoped(Modes { no_grad: true, ..modes::current() }, work);
    for tensor in tensors_in(&mut outcome) {
        if Moment::of(tensor) > began && !tensor.is_variable() {
            *tensor = tensor.detach();
        }
    }
    outcome
}

/// `tensor`, without its graph under `no_grad`. For results that do not come from an op.
pub(crate) fn as_recorded(tensor: &Tensor) -> Tensor {
    if modes::current().no_grad { tensor.detach() } else { tensor.clone() }
}

/// The tensors in `value`, if its type is one of those that closures usually return.
fn tensors_in<T>(value: &mut T) -> Vec<&mut Tensor> {
    macro_rules! look_in {
        ($($holder:ty: $pattern:pat => $tensors:expr;)*) => { $(
            if typeid::of::<T>() == typeid::of::<$holder>() {
                // SAFETY: the types are the same but for lifetimes, and the holder has none.
                let $pattern = unsafe { &mut *std::ptr::from_mut(value).cast::<$holder>() };
                return $tensors.into_iter().collect();
            }
            if typeid::of::<T>() == typeid::of::<Result<$holder>>() {
                // SAFETY: as above.
                let outcome = unsafe { &mut *std::ptr::from_mut(value).cast::<Result<$holder>>() };
                return outcome.iter_mut().flat_map(|$pattern| $tensors).collect();
            }
        )* };
    }
    look_in! {
        Tensor: tensor => [tensor];
        (Tensor, Tensor): (a, b) => [a, b];
        (Tensor, Tensor, Tensor): (a, b, c) => [a, b, c];
        Option<Tensor>: tensors => tensors;
        Vec<Tensor>: tensors => tensors;
    }
    Vec::new()
}
