//! Cross-entropy of logits. With C classes, class weights w, smoothing s, and targets t that are
//! one-hot if given as indices, a row's loss and gradients are:
//!
//! ```text
//! q = w ((1 - s) t + s / C)       loss = -Σ q ln p
//! dx = g (p Σq - q)               dt = -g (1 - s) w ln p
//! ```
//!
//! A class with q = 0 adds nothing even where ln p is infinite, and an ignored row has q = 0
//! throughout. The mean divides by the rows' Σ w t for indices, and by the row count otherwise.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod labelled;
pub(crate) mod linear;
pub(crate) mod nll;

use candle_core::{DType, Result, Shape, Tensor};

use super::softmax::compose_log_softmax;
use crate::autograd::{self, Operator};
use crate::base::{Check, Fibers, Operand, Reduction, compute_dtype, require};
use crate::cpu::Walk;
use crate::primitives::{Indices, widened};

const CHECK: Check = Check("cross_entropy");

#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub reduction: Reduction,
    pub ignore_index: i64,
    pub smoothing: f64,
    pub weight: Option<Tensor>,
    /// Whether the loss of half inputs stays in f32.
    pub is_unrounded: bool,
}

#[derive(Clone)]
enum Target {
    Classes(Indices),
    Soft(Operand),
}

impl Target {
    /// Checks `target` against logits of shape `dims` that have the dtype and device of `like`.
    fn new(
        target: &Tensor,
        like: &Tensor,
        dims: &[usize],
        dim: usize,
        options: &Options,
    ) -> Result<Self> {
        CHECK.fraction("label_smoothing", options.smoothing)?;
        if let Some(weight) = &options.weight {
            CHECK.constant("weight", weight, like)?;
            CHECK.shape("weight", weight, &[dims[dim]])?;
        }
        CHECK.device("target", target, like)?;
        let rows = row_dims(dims, dim);
        require!(
            CHECK,
            dims[dim] > 0 || rows.contains(&0),
            "logits have shape {dims:?}, expected at least one class"
        );
        let soft = target.dtype().is_float();
        require!(
            CHECK,
            target.dims() == if soft { dims } else { &rows },
            "target has shape {:?} and dtype {}, expected integer classes of shape {rows:?} or float probabilities of shape {dims:?}",
            target.dims(),
            target.dtype().as_str()
        );
        if soft {
            CHECK.operand("target", target, like)?;
            return Ok(Self::Soft(Operand::new(target)));
        }
        let ignored = [Some(options.ignore_index), Some(u32::MAX.into())];
        Indices::new(CHECK, "target", target, dims[dim], ignored).map(Self::Classes)
    }

    fn soft(&self) -> Option<&Operand> {
        match self {
            Self::Soft(target) => Some(target),
            Self::Classes(_) => None,
        }
    }
}

fn row_dims(dims: &[usize], class_dim: usize) -> Vec<usize> {
    [&dims[..class_dim], &dims[class_dim + 1..]].concat()
}

struct CrossEntropy {
    logits: Operand,
    target: Target,
    dim: usize,
    options: Options,
}

pub(crate) fn cross_entropy(
    logits: &Tensor,
    target: &Tensor,
    dim: usize,
    options: &Options,
) -> Result<Tensor> {
    CHECK.float("logits", logits)?;
    let target = Target::new(target, logits, logits.dims(), dim, options)?;
    autograd::apply(CrossEntropy {
        logits: Operand::new(logits),
        target,
        dim,
        options: options.clone(),
    })
}

impl CrossEntropy {
    fn fibers(&self) -> Fibers {
        Fibers::along(self.logits.dims(), self.dim)
    }

    /// The two coefficients of q = w (sharp t + uniform).
    fn smoothing(&self) -> (f64, f64) {
        (1.0 - self.options.smoothing, self.options.smoothing / self.fibers().len as f64)
    }
}

impl Operator for CrossEntropy {
    fn name(&self) -> &'static str {
        CHECK.0
    }

    fn inputs(&self) -> Vec<&Operand> {
        std::iter::once(&self.logits).chain(self.target.soft()).collect()
    }

    fn constants(&self) -> Vec<&Tensor> {
        self.options.weight.iter().collect()
    }

    fn output_shape(&self) -> Shape {
        self.options.reduction.output_shape(&row_dims(self.logits.dims(), self.dim))
    }

    fn working_memory(&self) -> usize {
        let (fibers, walk, size) =
            (self.fibers(), Walk::new(self.fibers()), self.logits.wide_size());
        let has_weights = self.is_dense() || self.options.weight.is_some();
        let weights =
            if has_weights { (3 * walk.step::<f32>() + 2) * fibers.len * size } else { 0 };
        let copies = 4 * walk.copy_memory(self.logits.dtype());
        (24 + 12 * size) * fibers.count() + weights + copies
    }

    fn compose(&self) -> Result<Tensor> {
        let (fibers, (sharp, uniform)) = (self.fibers(), self.smoothing());
        let (dtype, device) = (compute_dtype(self.logits.dtype()), self.logits.device());
        let as_rows = |tensor: &Tensor| {
            let tensor = widened(tensor)?.reshape((fibers.outer, fibers.len, fibers.inner))?;
            tensor.transpose(1, 2)?.reshape((fibers.count(), fibers.len))
        };
        let w = match &self.options.weight {
            Some(weight) => weight.to_dtype(dtype)?,
            None => Tensor::ones(fibers.len, dtype, device)?,
        };
        let mut x = as_rows(&self.logits)?;
        let zeros = x.zeros_like()?;
        let (q, weight) = match &self.target {
            Target::Soft(t) => {
                (as_rows(t)?.affine(sharp, uniform)?.broadcast_mul(&w)?, fibers.count() as f64)
            }
            Target::Classes(classes) => {
                let (classes, kept) = classes.resolve_to_tensors()?;
                let kept = kept.unsqueeze(1)?.broadcast_as(x.shape())?;
                let all = Tensor::arange(0, fibers.len as i64, device)?;
                let t = (classes.unsqueeze(1)?.broadcast_eq(&all)? * &kept)?.to_dtype(dtype)?;
                let weight =
                    t.broadcast_mul(&w)?.sum_all()?.to_device(&candle_core::Device::Cpu)?;
                let q = kept.where_cond(&t.affine(sharp, uniform)?.broadcast_mul(&w)?, &zeros)?;
                x = kept.where_cond(&x, &zeros)?;
                (q, weight.to_dtype(DType::F64)?.to_scalar()?)
            }
        };
        let log_p = compose_log_softmax(&x, 1)?;
        let impossible = (q.eq(0.0)? * log_p.eq(f64::NEG_INFINITY)?)?;
        let losses = (q * impossible.where_cond(&zeros, &log_p)?)?.sum(1)?.neg()?;
        let losses = losses.reshape(row_dims(self.logits.dims(), self.dim))?;
        self.options.reduction.compose(losses, weight)?.to_dtype(self.logits.dtype())
    }
}
