//! Cross-entropy of `hidden · weightᵀ + bias`, a chunk of rows at a time.
//!
//! Under a mean or a sum every row's upstream gradient is the same number, so forward can finish
//! each chunk's gradients while it has the logits, and backward only scales them. Otherwise, and
//! for a second backward, the logits are made again.

use std::sync::Mutex;

use candle_core::{DType, Result, Shape, Storage, Tensor};

use super::{CHECK, CrossEntropy, Options, Reduction, Target};
use crate::base::{compute_dtype, lock, require};
use crate::cpu::even_part;
use crate::kernels::linear::{linear, product_dims};
use crate::op::{self, Backward, Kernels, Operator};
use crate::primitives::matmul::{add_product, as_rows, product, summing_row};
use crate::primitives::{SKIPPED, copy_of, leaf, untracked, update, widened};

struct LinearCrossEntropy {
    hidden: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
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
        CHECK.operand("bias", bias, hidden)?;
        CHECK.shape("bias", bias, &dims[dim..])?;
    }
    let checked = Target::new(target, hidden, &dims, dim, options)?;
    if hidden.elem_count() == 0 || weight.elem_count() == 0 {
        return super::cross_entropy(&linear(hidden, weight, bias)?, target, dim, options);
    }
    op::apply(LinearCrossEntropy {
        hidden: hidden.clone(),
        weight: weight.clone(),
        bias: bias.cloned(),
        target: checked,
        options: options.clone(),
    })
}

impl Operator for LinearCrossEntropy {
    fn name(&self) -> &'static str {
        "linear_cross_entropy"
    }

    fn inputs(&self) -> Vec<&Tensor> {
        [&self.hidden, &self.weight]
            .into_iter()
            .chain(&self.bias)
            .chain(self.target.soft())
            .collect()
    }

    fn output_shape(&self) -> Shape {
        self.options.reduction.output_shape(&self.hidden.dims()[..self.hidden.rank() - 1])
    }

    fn compose(&self) -> Result<Tensor> {
        let bias = self.bias.as_ref().map(widened).transpose()?;
        let logits = linear(&widened(&self.hidden)?, &widened(&self.weight)?, bias.as_ref())?;
        let loss = CrossEntropy {
            dim: logits.rank() - 1,
            logits,
            target: self.target.clone(),
            options: self.options.clone(),
        };
        loss.compose()?.to_dtype(self.hidden.dtype())
    }
}

impl Kernels for LinearCrossEntropy {
    fn run(self) -> Result<(Storage, Backward)> {
        let (wide, device) = (compute_dtype(self.hidden.dtype()), self.hidden.device().clone());
        let (scale, one) = (self.scale()?, Tensor::ones((), wide, &device)?);
        let reduces = self.options.reduction != Reduction::None;
        // In f16 the gradient of the logits would underflow, so the mean's factor comes last.
        let (early, late) =
            if wide == self.hidden.dtype() { (scale.clone(), one) } else { (one, scale.clone()) };
        let eager = reduces && self.is_tracked();
        let (losses, gradients) = self.by_chunks(eager.then_some(&early))?;
        let loss = if reduces { (update::sum(&losses)? * scale)? } else { losses };
        let output = copy_of(&loss.to_dtype(self.hidden.dtype())?)?;
        let ready = Mutex::new(eager.then_some(gradients));
        let backward = move |grad: &Tensor| {
            let grad = widened(&grad.detach())?;
            let ready = lock(&ready).take();
            let gradients = ready.map_or_else(
                || Ok(self.by_chunks(Some(if reduces { &early } else { &grad }))?.1),
                Result::Ok,
            )?;
            let factor = reduces.then(|| &grad * &late).transpose()?;
            let finish = |(gradient, input): (Option<Tensor>, &Tensor)| {
                let Some(gradient) = gradient else { return Ok(None) };
                factor.iter().try_for_each(|factor| update::scale(&gradient, factor))?;
                gradient.to_dtype(input.dtype())?.reshape(input.shape()).map(Some)
            };
            gradients.into_iter().zip(self.inputs()).map(finish).collect()
        };
        Ok((output, Box::new(backward)))
    }
}

impl LinearCrossEntropy {
    fn row_count(&self) -> usize {
        self.hidden.elem_count() / self.weight.dims()[1]
    }

    /// The factor of the reduction, as a scalar. This also checks the range of the classes.
    fn scale(&self) -> Result<Tensor> {
        let (wide, device, reduction) =
            (compute_dtype(self.hidden.dtype()), self.hidden.device(), self.options.reduction);
        let constant =
            |weight: usize| Tensor::ones((), wide, device)? * reduction.scale(weight as f64);
        match (&self.target, &self.options.weight) {
            (Target::Soft(_), _) => constant(self.row_count()),
            (Target::Classes(classes), Some(weights)) if reduction == Reduction::Mean => {
                let (classes, kept) = classes.resolve_to_tensors()?;
                let weights = weights.to_dtype(wide)?.contiguous()?.index_select(&classes, 0)?;
                let total = update::sum(&kept.where_cond(&weights, &weights.zeros_like()?)?)?;
                total.eq(0.0)?.where_cond(&total, &total.recip()?)
            }
            (Target::Classes(classes), _) => constant(
                classes.resolve_on_host()?.iter().filter(|&&class| class != SKIPPED).count(),
            ),
        }
    }

    /// The loss of each row. Given the gradient of those, or one for all of them, also the gradients
    /// of the tracked inputs. All are in the compute type.
    fn by_chunks(&self, upstream: Option<&Tensor>) -> Result<(Tensor, Vec<Option<Tensor>>)> {
        let (rows, (classes, features), wide) =
            (self.row_count(), self.weight.dims2()?, compute_dtype(self.hidden.dtype()));
        // A GPU multiplies half types faster; the CPU would widen the weight for every chunk.
        let operand_dtype: DType =
            if self.hidden.device().is_cpu() { wide } else { self.hidden.dtype() };
        let (hidden, weight) = (
            as_rows(&self.hidden)?.to_dtype(operand_dtype)?,
            self.weight.detach().to_dtype(operand_dtype)?,
        );
        let bias = self.bias.as_ref().map(|bias| widened(&bias.detach())).transpose()?;
        let soft = self.target.soft().map(as_rows).transpose()?;
        let upstream = upstream.map(|grad| grad.flatten_all()?.broadcast_as(rows)).transpose()?;
        let wanted =
            |input: Option<&Tensor>| upstream.is_some() && input.is_some_and(Tensor::track_op);
        let options = Options { reduction: Reduction::None, ..self.options.clone() };
        let (mut losses, mut dh, mut dt, mut dw, mut db) =
            (Vec::new(), Vec::new(), Vec::new(), None, None);
        let chunk = even_part(rows, (rows / 16).clamp(256, 2048));
        for start in (0..rows).step_by(chunk) {
            let len = chunk.min(rows - start);
            let h = hidden.narrow(0, start, len)?;
            let logits = leaf(product(&h, &weight.t()?, bias.as_ref(), wide)?, (len, classes));
            let target = match (&self.target, &soft) {
                (Target::Classes(all), _) => Target::Classes(all.narrow(start, len)?),
                (Target::Soft(all), soft) => {
                    let part = widened(&soft.as_ref().unwrap_or(all).narrow(0, start, len)?)?;
                    Target::Soft(if wanted(Some(all)) {
                        leaf(copy_of(&part)?, part.shape())
                    } else {
                        part
                    })
                }
            };
            let (loss, backward) =
                CrossEntropy { logits, target, dim: 1, options: options.clone() }.run()?;
            losses.push(untracked(loss, len));
            let Some(upstream) = &upstream else { continue };
            let mut gradients = backward(&upstream.narrow(0, start, len)?)?.into_iter().flatten();
            drop(backward);
            let Some(dlogits) =
                gradients.next().map(|dlogits| dlogits.to_dtype(operand_dtype)).transpose()?
            else {
                continue;
            };
            dt.extend(gradients);
            if wanted(Some(&self.hidden)) {
                dh.push(untracked(product(&dlogits, &weight, None, wide)?, (len, features)));
            }
            if wanted(Some(&self.weight)) {
                accumulate(&mut dw, &dlogits.t()?, &h)?;
            }
            if wanted(self.bias.as_ref()) {
                accumulate(&mut db, &summing_row(&dlogits)?, &dlogits)?;
            }
        }
        let joined =
            |parts: Vec<Tensor>| (!parts.is_empty()).then(|| Tensor::cat(&parts, 0)).transpose();
        let mut gradients = vec![joined(dh)?, dw];
        gradients.extend(self.bias.is_some().then_some(db));
        gradients.push(joined(dt)?);
        Ok((Tensor::cat(&losses, 0)?, gradients))
    }
}

fn accumulate(total: &mut Option<Tensor>, a: &Tensor, b: &Tensor) -> Result<()> {
    match total {
        Some(total) => add_product(total, a, b)?,
        None => {
            *total = Some(untracked(
                product(a, b, None, compute_dtype(a.dtype()))?,
                (a.dim(0)?, b.dim(1)?),
            ))
        }
    }
    Ok(())
}
