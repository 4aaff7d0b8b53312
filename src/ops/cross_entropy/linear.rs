//! Cross-entropy of `hidden · weightᵀ + bias`, a chunk of rows at a time. An adapter on the weight adds
//! more such products.
//!
//! Under a mean or a sum every row's upstream gradient is the same number, so forward can finish
//! each chunk's gradients while it has the logits, and backward only scales them. Otherwise, and
//! for a second backward, the logits are made again.

use std::sync::Mutex;

use candle_core::{DType, Result, Shape, Storage, Tensor};

use super::labelled::Labelled;
use super::{CHECK, CrossEntropy, Options, Reduction, Target};
use crate::autograd::{self, Gradient, Gradients, Kernels, Operator, Phase, Upstream, run_kernel};
use crate::base::{Operand, compute_dtype, lock, require};
use crate::cpu::even_part;
use crate::ops::adapter::{Adapter, Terms};
use crate::ops::linear::{linear, product_dims};
use crate::primitives::matmul::{
    LayerProduct, as_multiplied, as_rows, product, product_over, summing_row,
};
use crate::primitives::quantized::to_floats;
use crate::primitives::{SKIPPED, converted, copy_of, require_room, untracked, update, widened};

struct LinearCrossEntropy {
    hidden: Operand,
    weight: Operand,
    is_frozen: bool,
    bias: Option<Operand>,
    /// An adapter's thin pairs of a hidden state and a weight, in the compute type.
    updates: Vec<[Operand; 2]>,
    target: Target,
    options: Options,
}

pub(crate) fn linear_cross_entropy(
    hidden: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    target: &Tensor,
    dim: usize,
    options: &Options,
) -> Result<Tensor> {
    let dims = product_dims(CHECK, "hidden", hidden, weight)?;
    require!(
        CHECK,
        dim + 1 == dims.len(),
        "class_dim is {dim}, expected the last dimension for forward_linear"
    );
    if let Some(bias) = bias {
        CHECK.parameter("bias", bias, hidden)?;
        CHECK.shape("bias", bias, &dims[dim..])?;
    }
    let checked = Target::new(target, hidden, &dims, dim, options)?;
    let terms = match Adapter::claim(weight) {
        Some(adapter) => adapter.terms(hidden, bias)?,
        None => Terms { weight: weight.clone(), bias: bias.cloned(), updates: Vec::new() },
    };
    if hidden.elem_count() == 0 || weight.elem_count() == 0 {
        let loss = super::cross_entropy(&terms.sum(hidden)?, target, dim, options)?;
        return loss.to_dtype(loss_dtype(hidden, options));
    }
    if let Some(labelled) = Labelled::of(&checked)? {
        let mut terms = terms;
        for [narrow, _] in &mut terms.updates {
            *narrow = labelled.rows_of(narrow)?;
        }
        let losses = apply(&labelled.rows_of(hidden)?, &terms, labelled.target()?, options)?;
        return match options.reduction {
            Reduction::None => labelled.spread(&losses),
            _ => Ok(losses),
        };
    }
    apply(hidden, &terms, checked, options)
}

fn apply(hidden: &Tensor, terms: &Terms, checked: Target, options: &Options) -> Result<Tensor> {
    #[cfg(feature = "cuda")]
    let checked = match checked {
        Target::Classes(classes) => Target::Classes(classes.checked_once()?),
        soft => soft,
    };
    autograd::apply(LinearCrossEntropy {
        hidden: Operand::new(hidden),
        weight: Operand::new(&terms.weight),
        is_frozen: !terms.weight.track_op(),
        bias: terms.bias.as_ref().map(Operand::new),
        updates: terms.updates.iter().map(|pair| pair.each_ref().map(Operand::new)).collect(),
        target: checked,
        options: options.clone(),
    })
}

fn loss_dtype(hidden: &Tensor, options: &Options) -> DType {
    if options.is_unrounded { compute_dtype(hidden.dtype()) } else { hidden.dtype() }
}

impl Operator for LinearCrossEntropy {
    fn name(&self) -> &'static str {
        "linear_cross_entropy"
    }

    fn inputs(&self) -> Vec<&Operand> {
        self.pairs().flatten().chain(&self.bias).chain(self.target.soft()).collect()
    }

    fn constants(&self) -> Vec<&Tensor> {
        self.options.weight.iter().collect()
    }

    fn output_shape(&self) -> Shape {
        self.options.reduction.output_shape(&self.hidden.dims()[..self.hidden.rank() - 1])
    }

    fn working_memory(&self) -> usize {
        // Each row's class and loss. The ops on each chunk ask for themselves.
        32 * self.row_count()
    }

    fn compose(&self) -> Result<Tensor> {
        let bias = self.bias.as_deref().map(widened).transpose()?;
        let hidden = widened(&self.hidden)?;
        let mut logits = linear(&hidden, &to_floats(&self.weight, hidden.dtype())?, bias.as_ref())?;
        for [narrow, wide] in &self.updates {
            logits = (logits + linear(narrow, wide, None)?)?;
        }
        let loss = CrossEntropy {
            dim: logits.rank() - 1,
            logits: Operand::new(&logits),
            target: self.target.clone(),
            options: self.options.clone(),
        };
        loss.compose()?.to_dtype(loss_dtype(&self.hidden, &self.options))
    }
}

struct Saved {
    /// The factor of the reduction is the product of these: one for the gradient of the logits, and
    /// one for the finished gradients.
    early: Tensor,
    late: Tensor,
    /// What forward has computed, for the first backward.
    ready: Mutex<Option<Vec<Option<Tensor>>>>,
}

impl Kernels for LinearCrossEntropy {
    type Saved = Saved;

    fn forward(&self) -> Result<(Storage, Saved)> {
        let (dtype, wide) = (self.hidden.dtype(), compute_dtype(self.hidden.dtype()));
        let (scale, one) = (self.scale()?, Tensor::ones((), wide, self.hidden.device())?);
        // In f16 the gradient of the logits would underflow, so the mean's factor comes last.
        let (early, late) = if wide == dtype { (scale.clone(), one) } else { (one, scale.clone()) };
        let eager = self.reduces() && self.is_recorded();
        let (losses, gradients) = self.by_chunks(eager.then_some(&early))?;
        let loss = if self.reduces() { (update::sum(&losses)? * scale)? } else { losses };
        let ready = Mutex::new(eager.then_some(gradients));
        let loss = converted(&loss, loss_dtype(&self.hidden, &self.options))?;
        Ok((copy_of(&loss)?, Saved { early, late, ready }))
    }

    fn backward(&self, Saved { early, late, ready }: &Saved, grad: &Upstream) -> Result<Gradients> {
        let (grad, ready) = (widened(&grad.detach())?, lock(ready).take());
        let gradients = match ready {
            Some(gradients) => gradients,
            None => self.by_chunks(Some(if self.reduces() { early } else { &grad }))?.1,
        };
        let factor = self.reduces().then(|| &grad * late).transpose()?;
        let finish = |(gradient, input): (Option<Tensor>, &Operand)| {
            let Some(gradient) = gradient else { return Ok(None) };
            factor.iter().try_for_each(|factor| update::scale(&gradient, factor))?;
            Ok(Some(Gradient::Own(converted(&gradient, input.dtype())?.reshape(input.shape())?)))
        };
        gradients.into_iter().zip(self.inputs()).map(finish).collect()
    }
}

/// One of the products that make up the logits, and its gradients so far.
struct Pair {
    hidden: Tensor,
    weight: Tensor,
    is_frozen: bool,
    wants: [bool; 2],
    hidden_gradients: Vec<Tensor>,
    weight_gradient: Option<Tensor>,
}

impl Pair {
    fn new([hidden, weight]: [&Operand; 2], is_frozen: bool, wants: [bool; 2]) -> Result<Self> {
        let (hidden, weight) = (as_rows(hidden)?, as_multiplied(weight, hidden.dtype())?);
        Ok(Self {
            hidden,
            weight,
            is_frozen,
            wants,
            hidden_gradients: Vec::new(),
            weight_gradient: None,
        })
    }

    /// Adds what the logits of the rows from `start` on give.
    fn backward(&mut self, dlogits: &Tensor, start: usize) -> Result<()> {
        let (len, features) = (dlogits.dim(0)?, self.weight.dim(1)?);
        if self.wants[0] {
            let (weight, is_frozen) = (&self.weight, self.is_frozen);
            let product = LayerProduct { x: dlogits, weight, is_frozen, bias: None, update: None };
            let gradient = product.multiply(compute_dtype(dlogits.dtype()))?;
            self.hidden_gradients.push(untracked(gradient, (len, features)));
        }
        if self.wants[1] {
            let hidden = self.hidden.narrow(0, start, len)?;
            accumulate(&mut self.weight_gradient, &dlogits.t()?, &hidden)?;
        }
        Ok(())
    }
}

impl LinearCrossEntropy {
    fn pairs(&self) -> impl Iterator<Item = [&Operand; 2]> {
        [[&self.hidden, &self.weight]]
            .into_iter()
            .chain(self.updates.iter().map(<[_; 2]>::each_ref))
    }

    fn reduces(&self) -> bool {
        self.options.reduction != Reduction::None
    }

    fn row_count(&self) -> usize {
        self.hidden.elem_count() / self.weight.dims()[1]
    }

    /// The factor of the reduction, as a scalar. On the CPU this also checks the range of the classes.
    fn scale(&self) -> Result<Tensor> {
        let (wide, device, reduction) =
            (compute_dtype(self.hidden.dtype()), self.hidden.device(), self.options.reduction);
        let constant =
            |weight: usize| Tensor::ones((), wide, device)? * reduction.scale(weight as f64);
        let Target::Classes(classes) = &self.target else { return constant(self.row_count()) };
        let weights = self.options.weight.as_ref().filter(|_| reduction == Reduction::Mean);
        let total = match weights {
            Some(weights) => {
                let (classes, kept) = classes.resolve_to_tensors()?;
                let weights =
                    weights.detach().to_dtype(wide)?.contiguous()?.index_select(&classes, 0)?;
                update::sum(&kept.where_cond(&weights, &weights.zeros_like()?)?)?
            }
            None if !classes.is_resolved => {
                let classes = classes.resolve_on_host()?;
                return constant(classes.iter().filter(|&&class| class != SKIPPED).count());
            }
            None if reduction != Reduction::Mean => return constant(1),
            None => update::sum(&classes.tensor.ne(SKIPPED)?.to_dtype(wide)?)?,
        };
        total.eq(0.0)?.where_cond(&total, &total.recip()?)
    }

    /// The loss of each row. Given the gradient of those, or one for all of them, also the gradients
    /// that are wanted. All are in the compute type.
    fn by_chunks(&self, upstream: Option<&Tensor>) -> Result<(Tensor, Vec<Option<Tensor>>)> {
        let (rows, classes, wide) =
            (self.row_count(), self.weight.dim(0)?, compute_dtype(self.hidden.dtype()));
        let bias = self.bias.as_ref().map(|bias| widened(&bias.detach())).transpose()?;
        let soft = self.target.soft().map(|soft| as_rows(soft)).transpose()?;
        let upstream = upstream.map(|grad| grad.flatten_all()?.broadcast_as(rows)).transpose()?;
        let wanted =
            |input: Option<&Operand>| upstream.is_some() && input.is_some_and(Operand::is_wanted);
        let options = Options { reduction: Reduction::None, ..self.options.clone() };
        let pairs = self.pairs().enumerate().map(|(at, pair)| {
            Pair::new(pair, at == 0 && self.is_frozen, pair.map(|input| wanted(Some(input))))
        });
        let mut pairs = pairs.collect::<Result<Vec<_>>>()?;
        let (mut losses, mut dt, mut db) = (Vec::new(), Vec::new(), None);
        let chunk = even_part(rows, (rows / 16).clamp(256, 2048));
        for start in (0..rows).step_by(chunk) {
            let len = chunk.min(rows - start);
            let logits = LayerProduct {
                x: &pairs[0].hidden.narrow(0, start, len)?,
                weight: &pairs[0].weight.t()?,
                is_frozen: self.is_frozen,
                bias: bias.as_ref(),
                update: None,
            };
            let logits = untracked(logits.multiply(wide)?, (len, classes));
            for Pair { hidden, weight, .. } in &pairs[1..] {
                product_over(&logits, &hidden.narrow(0, start, len)?, &weight.t()?, true)?;
            }
            let logits = Operand::wanted_if(upstream.is_some(), logits);
            let target = match (&self.target, &soft) {
                (Target::Classes(all), _) => Target::Classes(all.narrow(start, len)?),
                (Target::Soft(all), soft) => {
                    let part = widened(&soft.as_ref().unwrap_or(all).narrow(0, start, len)?)?;
                    Target::Soft(Operand::wanted_if(wanted(Some(all)), part))
                }
            };
            let op = CrossEntropy { logits, target, dim: 1, options: options.clone() };
            let (loss, saved) = run_kernel(Phase::Forward, &op, || op.forward())?;
            losses.push(untracked(loss, len));
            let Some(upstream) = &upstream else { continue };
            let grad = Upstream::new(Gradient::Shared(upstream.narrow(0, start, len)?))?;
            let mut gradients = run_kernel(Phase::Backward, &op, || op.backward(&saved, &grad))?
                .into_iter()
                .flatten();
            drop((op, saved));
            let Some(dlogits) = gradients.next() else { continue };
            let dlogits = dlogits.into_tensor()?;
            dt.extend(gradients.next().map(Gradient::into_tensor).transpose()?);
            pairs[1..].iter_mut().try_for_each(|pair| pair.backward(&dlogits, start))?;
            let dlogits = as_multiplied(&dlogits, self.hidden.dtype())?;
            pairs[0].backward(&dlogits, start)?;
            if wanted(self.bias.as_ref()) {
                accumulate(&mut db, &summing_row(&dlogits)?, &dlogits)?;
            }
        }
        let mut gradients = Vec::new();
        for pair in pairs {
            gradients.extend([joined(pair.hidden_gradients)?, pair.weight_gradient]);
        }
        gradients.extend(self.bias.is_some().then_some(db));
        gradients.push(joined(dt)?);
        Ok((joined(losses)?.expect("there are rows"), gradients))
    }
}

fn joined(parts: Vec<Tensor>) -> Result<Option<Tensor>> {
    let Some(first) = parts.first() else { return Ok(None) };
    require_room(parts.iter().map(Tensor::elem_count).sum(), first.dtype(), first.device())?;
    Tensor::cat(&parts, 0).map(Some)
}

fn accumulate(total: &mut Option<Tensor>, a: &Tensor, b: &Tensor) -> Result<()> {
    match total {
        Some(total) => product_over(total, a, b, true)?,
        None => {
            *total = Some(untracked(
                product(a, b, None, compute_dtype(a.dtype()))?,
                (a.dim(0)?, b.dim(1)?),
            ))
        }
    }
    Ok(())
}
