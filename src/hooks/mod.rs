//! Wrappers that show a layer's activations or gradients to a function, and change neither.

mod guard;
mod recorder;
mod stats;

use std::fmt;
use std::sync::Arc;

use candle_core::{Module, ModuleT, Result, Shape, Tensor};
pub use guard::FiniteGuard;
pub use recorder::{LayerStats, Recorder};
pub use stats::Stats;

use crate::autograd::{Gradient, attach};
use crate::base::{Operand, modes};
use crate::primitives::copy_of;

/// What a forward hook sees.
#[derive(Debug)]
pub struct ForwardHookCtx {
    input: Tensor,
    output: Tensor,
}

impl ForwardHookCtx {
    /// What the layer was given.
    pub fn input(&self) -> &Tensor {
        &self.input
    }

    /// What the layer returned.
    pub fn output(&self) -> &Tensor {
        &self.output
    }

    /// The shape of [`input`](Self::input).
    pub fn input_shape(&self) -> &Shape {
        self.input.shape()
    }

    /// The shape of [`output`](Self::output).
    pub fn output_shape(&self) -> &Shape {
        self.output.shape()
    }
}

/// What a backward hook sees.
#[derive(Debug)]
pub struct BackwardHookCtx {
    grad_output: Tensor,
}

impl BackwardHookCtx {
    /// The gradient of the loss by the layer's output, summed over all uses of that output.
    pub fn grad_output(&self) -> &Tensor {
        &self.grad_output
    }
}

type Hook<Ctx> = Arc<dyn Fn(&Ctx) -> Result<()> + Send + Sync>;

fn observe_forward(hook: &Hook<ForwardHookCtx>, input: &Tensor, output: Tensor) -> Result<Tensor> {
    if !modes::current().replaying {
        hook(&ForwardHookCtx { input: input.clone(), output: output.clone() })?;
    }
    Ok(output)
}

fn observe_backward(hook: &Hook<BackwardHookCtx>, _: &Tensor, output: Tensor) -> Result<Tensor> {
    if !Operand::new(&output).is_wanted() {
        return Ok(output);
    }
    // A node's result is a row-major copy. A transposed output must keep its strides, or a later
    // matrix product could round differently.
    let mut order: Vec<usize> = (0..output.rank()).collect();
    if !output.is_contiguous() {
        order.sort_by_key(|&dim| std::cmp::Reverse(output.stride()[dim]));
    }
    let mut inverse: Vec<usize> = (0..output.rank()).collect();
    inverse.sort_by_key(|&dim| order[dim]);
    let permuted = |tensor: &Tensor, order: &[usize]| {
        if order.is_sorted() { Ok(tensor.clone()) } else { tensor.permute(order) }
    };
    let (stored, hook, back) = (permuted(&output, &order)?, Arc::clone(hook), inverse.clone());
    let observed = attach(
        "backward_hook",
        std::slice::from_ref(&stored),
        copy_of(&stored)?,
        stored.shape().clone(),
        move |grad| {
            hook(&BackwardHookCtx { grad_output: permuted(grad, &back)? })?;
            Ok(vec![Some(Gradient::Shared(Tensor::clone(grad)))])
        },
    )?;
    permuted(&observed, &inverse)
}

macro_rules! hooked {
    ($(#[$doc:meta])* $name:ident, $context:ident, $observe:ident, $module:ident::$forward:ident($($train:ident)?)) => {
        $(#[$doc])*
        #[derive(Clone)]
        pub struct $name<M> {
            inner: M,
            hook: Hook<$context>,
        }

        impl<M> $name<M> {
            /// Wraps a layer. An error from `hook` becomes the error of the pass.
            pub fn new(inner: M, hook: impl Fn(&$context) -> Result<()> + Send + Sync + 'static) -> Self {
                Self { inner, hook: Arc::new(hook) }
            }

            /// The wrapped layer.
            pub fn inner(&self) -> &M {
                &self.inner
            }

            /// The wrapped layer, to change.
            pub fn inner_mut(&mut self) -> &mut M {
                &mut self.inner
            }

            /// The wrapped layer, without the hook.
            pub fn into_inner(self) -> M {
                self.inner
            }
        }

        impl<M: $module> $module for $name<M> {
            fn $forward(&self, xs: &Tensor $(, $train: bool)?) -> Result<Tensor> {
                $observe(&self.hook, xs, self.inner.$forward(xs $(, $train)?)?)
            }
        }

        impl<M: fmt::Debug> fmt::Debug for $name<M> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("inner", &self.inner).finish_non_exhaustive()
            }
        }
    };
}

hooked! {
    /// Calls a hook once after each forward pass of a layer that succeeds.
    ForwardHooked, ForwardHookCtx, observe_forward, Module::forward()
}
hooked! {
    /// [`ForwardHooked`] for a layer with a training flag.
    ForwardHookedT, ForwardHookCtx, observe_forward, ModuleT::forward_t(train)
}
hooked! {
    /// Calls a hook when a backward pass reaches the output of a layer, once for each forward call.
    /// An output that depends on no variable has no gradient, and calls nothing.
    BackwardHooked, BackwardHookCtx, observe_backward, Module::forward()
}
hooked! {
    /// [`BackwardHooked`] for a layer with a training flag.
    BackwardHookedT, BackwardHookCtx, observe_backward, ModuleT::forward_t(train)
}

/// Gives a type with `forward_hook` and `backward_hook` the methods that attach both.
macro_rules! watch_methods {
    () => {
        /// Wraps `layer` in both hooks, under this name.
        pub fn watch<M>(
            &self,
            name: &str,
            layer: M,
        ) -> $crate::ForwardHooked<$crate::BackwardHooked<M>> {
            let layer = $crate::BackwardHooked::new(layer, self.backward_hook(name));
            $crate::ForwardHooked::new(layer, self.forward_hook(name))
        }

        /// [`watch`](Self::watch) for a layer with a training flag.
        pub fn watch_t<M>(
            &self,
            name: &str,
            layer: M,
        ) -> $crate::ForwardHookedT<$crate::BackwardHookedT<M>> {
            let layer = $crate::BackwardHookedT::new(layer, self.backward_hook(name));
            $crate::ForwardHookedT::new(layer, self.forward_hook(name))
        }
    };
}
use watch_methods;
