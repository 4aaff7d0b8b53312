//! A hook that stops at the first NaN or infinity.

use candle_core::{Result, Tensor, bail};

use super::{BackwardHookCtx, ForwardHookCtx};
use crate::primitives::to_host;

/// Fails a pass at the first watched layer whose output, or the gradient of that, holds NaN or
/// infinity. The error names the layer. On a GPU each check copies the tensor to the host.
///
/// ```
/// use candle_core::{Device, Module, Tensor};
/// use candle_fused::FiniteGuard;
///
/// let layer = FiniteGuard::new().watch("log", |x: &Tensor| x.log());
/// let error = layer.forward(&Tensor::new(&[1f32, 0.0], &Device::Cpu)?).unwrap_err();
/// assert!(error.to_string().contains("the output of layer `log` has -inf at position 1"));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct FiniteGuard;

impl FiniteGuard {
    /// A guard. One serves any number of layers.
    pub fn new() -> Self {
        Self
    }

    super::watch_methods!();

    /// The hook that checks a layer's output.
    pub fn forward_hook(&self, name: &str) -> impl Fn(&ForwardHookCtx) -> Result<()> + use<> {
        let name = name.to_owned();
        move |ctx| {
            let Some(fault) = first_fault(ctx.output())? else { return Ok(()) };
            let origin =
                if first_fault(ctx.input())?.is_some() { "not finite either" } else { "finite" };
            bail!("finite guard: the output of layer `{name}` has {fault}; its input is {origin}")
        }
    }

    /// The hook that checks the gradient of a layer's output.
    pub fn backward_hook(&self, name: &str) -> impl Fn(&BackwardHookCtx) -> Result<()> + use<> {
        let name = name.to_owned();
        move |ctx| {
            let Some(fault) = first_fault(ctx.grad_output())? else { return Ok(()) };
            bail!("finite guard: the gradient that reaches layer `{name}` has {fault}")
        }
    }
}

fn first_fault(tensor: &Tensor) -> Result<Option<String>> {
    let fault = to_host(tensor)?.into_iter().enumerate().find(|(_, value)| !value.is_finite());
    Ok(fault.map(|(position, value)| {
        format!("{value} at position {position} of shape {:?}", tensor.dims())
    }))
}
