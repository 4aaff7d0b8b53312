//! Kernels outside the graph, for gradients and variables: sums, scaling and the AdamW step.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, Device, Result, Storage, Tensor, Var};
use candle_nn::ParamsAdamW;

use super::{StorageMut, copy_of, in_place, untracked, widened};
use crate::base::{compute_dtype, has_kernels, note_change, storage_address};

/// Calls a CPU kernel in the compute type of `tensor`.
macro_rules! on_cpu {
    ($tensor:expr, $kernel:ident($($argument:expr),*)) => {
        match $tensor.dtype() {
            DType::F64 => cpu::$kernel::<f64>($($argument),*),
            _ => cpu::$kernel::<f32>($($argument),*),
        }
    };
}

/// Σ x, as a scalar of the compute type.
pub(crate) fn sum(x: &Tensor) -> Result<Tensor> {
    total(x, false)
}

/// Σ x², as a scalar of the compute type.
pub(crate) fn square_sum(x: &Tensor) -> Result<Tensor> {
    total(x, true)
}

fn total(x: &Tensor, squares: bool) -> Result<Tensor> {
    let storage = match x.device() {
        device if x.elem_count() == 0 => {
            return Tensor::zeros((), compute_dtype(x.dtype()), device);
        }
        Device::Cpu => on_cpu!(x, total(x, squares)),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::total(&crate::cuda::Gpu::new(device)?, x, squares),
        _ if squares => return widened(&x.detach())?.sqr()?.sum_all(),
        _ => return widened(&x.detach())?.sum_all(),
    };
    Ok(untracked(storage?, ()))
}

/// `x * factor`, rounded once.
pub(crate) fn scaled(x: &Tensor, factor: f64) -> Result<Tensor> {
    let storage = match x.device() {
        _ if x.elem_count() == 0 => return Ok(x.clone()),
        Device::Cpu => on_cpu!(x, scaled(x, factor)),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::scaled(&crate::cuda::Gpu::new(device)?, x, factor),
        _ => return (widened(&x.detach())? * factor)?.to_dtype(x.dtype()),
    };
    Ok(untracked(storage?, x.shape()))
}

/// Multiplies `x` by a scalar tensor. Both are of the compute type.
pub(crate) fn scale(x: &Tensor, factor: &Tensor) -> Result<()> {
    in_place(x, |storage| match storage {
        StorageMut::Cpu(storage) => on_cpu!(x, scale(storage, x.elem_count(), factor)),
        #[cfg(feature = "cuda")]
        StorageMut::Cuda(storage) => cuda::scale(storage, x.elem_count(), factor),
    })
}

/// `a + b`, for tensors of one shape and dtype that are not empty, on a device that has kernels.
pub(crate) fn add(a: &Tensor, b: &Tensor) -> Result<Storage> {
    match a.device() {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::add(&crate::cuda::Gpu::new(device)?, a, b),
        _ => on_cpu!(a, add(a, b)),
    }
}

/// Adds `addend` to `total`. They are as for [`add`], and have separate storages.
pub(crate) fn add_into(total: &Tensor, addend: &Tensor) -> Result<()> {
    in_place(total, |storage| match storage {
        StorageMut::Cpu(storage) => on_cpu!(total, add_into(storage, addend)),
        #[cfg(feature = "cuda")]
        StorageMut::Cuda(storage) => cuda::add_into(storage, addend),
    })
}

/// `gradient` in a form that a kernel can read, without a copy, while it changes `var`.
pub(crate) fn readable_beside(gradient: &Tensor, var: &Var) -> Result<Tensor> {
    match gradient.is_contiguous() && storage_address(gradient) != storage_address(var) {
        true => Ok(gradient.detach()),
        false => Ok(untracked(copy_of(gradient)?, gradient.shape())),
    }
}

/// The coefficients of one AdamW step:
///
/// ```text
/// m += (g - m) blend1       v += (g² - v) blend2       p = p decay - rate m / (√v unbias + eps)
/// ```
#[derive(Clone, Copy)]
pub(crate) struct AdamStep {
    blend1: f64,
    blend2: f64,
    decay: f64,
    rate: f64,
    unbias: f64,
    eps: f64,
}

impl AdamStep {
    /// `step` counts from 1.
    pub fn new(params: &ParamsAdamW, step: u64) -> Self {
        let correction = |beta: f64| 1.0 - beta.powf(step as f64);
        Self {
            blend1: 1.0 - params.beta1,
            blend2: 1.0 - params.beta2,
            decay: 1.0 - params.lr * params.weight_decay,
            rate: params.lr / correction(params.beta1),
            unbias: 1.0 / correction(params.beta2).sqrt(),
            eps: params.eps,
        }
    }

    fn compose(self, var: &Var, [m, v]: &[Var; 2], gradient: &Tensor) -> Result<()> {
        let blend =
            |old: &Var, new: Tensor, share: f64| (old.detach() * (1.0 - share))? + (new * share)?;
        let gradient = widened(gradient)?;
        let (next_m, next_v) =
            (blend(m, gradient.clone(), self.blend1)?, blend(v, gradient.sqr()?, self.blend2)?);
        let change = ((&next_m * self.rate)? / next_v.sqrt()?.affine(self.unbias, self.eps)?)?;
        var.set(&((widened(&var.detach())? * self.decay)? - change)?.to_dtype(var.dtype())?)?;
        m.set(&next_m)?;
        v.set(&next_v)
    }
}

/// The moments are of the compute type, and the gradient is of that or of the variable's dtype.
pub(crate) fn adamw(
    var: &Var,
    moments: &[Var; 2],
    gradient: &Tensor,
    step: AdamStep,
) -> Result<()> {
    if var.elem_count() == 0 {
        return Ok(());
    }
    note_change(var);
    if !has_kernels(var.device()) {
        return step.compose(var, moments, gradient);
    }
    let _span = tracing::trace_span!("step", op = "adamw").entered();
    in_place(var, |p| {
        in_place(&moments[0], |m| {
            in_place(&moments[1], |v| match (p, m, v) {
                (StorageMut::Cpu(p), StorageMut::Cpu(m), StorageMut::Cpu(v)) => {
                    on_cpu!(var, adamw(p, [m, v], gradient, step))
                }
                #[cfg(feature = "cuda")]
                (StorageMut::Cuda(p), StorageMut::Cuda(m), StorageMut::Cuda(v)) => {
                    cuda::adamw(p, [m, v], gradient, step)
                }
                #[cfg(feature = "cuda")]
                _ => unreachable!("the moments are made on the device of the variable"),
            })
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_composed_adamw_step_matches_the_kernel() -> Result<()> {
        let random = || Tensor::rand(0.1f64, 1.0, 50, &Device::Cpu);
        let (start, gradient) = ([random()?, random()?, random()?], random()?);
        let [fused, composed] =
            [(); 2].map(|()| start.each_ref().map(|values| Var::from_tensor(values).unwrap()));
        let step = AdamStep::new(&ParamsAdamW::default(), 3);
        adamw(&fused[0], &[fused[1].clone(), fused[2].clone()], &gradient, step)?;
        step.compose(&composed[0], &[composed[1].clone(), composed[2].clone()], &gradient)?;
        for (fused, composed) in fused.iter().zip(&composed) {
            assert!(fused.sub(composed)?.abs()?.max(0)?.to_scalar::<f64>()? < 1e-15);
        }
        Ok(())
    }
}
