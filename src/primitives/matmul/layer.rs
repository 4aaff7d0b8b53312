//! The matmuls of a layer: its rows times a weight that may be quantized or have a LoRA, and LoRA's thin ones.

use candle_core::{DType, Result, Storage, Tensor};

use super::{as_multiplied, product, product_over, stored_form};
use crate::base::compute_dtype;
use crate::base::modes::{self, Precision, allows_bf16};
use crate::base::quantized::{Quantized, type_of};
use crate::cpu::{
    Banded, Blocks, FEW_ROWS, Factor, Format, Input, Source, Word, allocate, multiply_few_rows,
    prefers_library, values,
};
use crate::primitives::quantized::{self, Picked};
use crate::primitives::{cast, require_room, untracked, widened};

/// The most values of a quantized weight that are floats at once, where it is multiplied in parts.
const PART_LEN: usize = 1 << 24;

/// `x · weight + bias + narrow · wide`, rounded once.
pub(crate) struct LayerProduct<'a> {
    pub x: &'a Tensor,
    pub weight: &'a Tensor,
    /// Whether the weight gets no gradient, so that the product may be in 8-bit integers.
    pub is_frozen: bool,
    pub bias: Option<&'a Tensor>,
    /// `[narrow, wide]`, in the compute type.
    pub update: Option<[&'a Tensor; 2]>,
}

impl LayerProduct<'_> {
    /// `dtype` has the compute type of the operands.
    pub fn multiply(&self, dtype: DType) -> Result<Storage> {
        let (layout, wide) = (Quantized::of(self.weight)?, compute_dtype(dtype));
        let is_single_on_cpu = self.x.device().is_cpu() && wide == DType::F32;
        let has_few_rows =
            self.x.dim(0)? <= FEW_ROWS && layout.is_none_or(|layout| layout.is_transposed);
        if is_single_on_cpu && !has_few_rows {
            let format = Format::fastest(self.coarsest_word()?);
            let gains = format.word() != Word::F32 || self.update.is_some() && !prefers_library();
            if gains || layout.is_some() {
                return self.in_bands(format, dtype);
            }
        }
        // cuBLAS rounds only to the type of its operands.
        let is_direct = [wide, self.x.dtype(), self.weight.dtype()].contains(&dtype);
        let total = match layout {
            None if self.update.is_none() && is_direct => {
                return product(self.x, self.weight, self.bias, dtype);
            }
            None => untracked(product(self.x, self.weight, self.bias, wide)?, self.shape()?),
            Some(layout) if is_single_on_cpu => self.row_by_row(layout)?,
            Some(layout) => self.in_parts(layout)?,
        };
        if let Some([narrow, wide]) = self.update {
            product_over(&total, narrow, wide, true)?;
        }
        cast(&total, dtype)
    }

    fn shape(&self) -> Result<(usize, usize)> {
        Ok((self.x.dim(0)?, self.weight.dim(1)?))
    }

    /// Smaller products would not repay the rounding.
    fn coarsest_word(&self) -> Result<Word> {
        let ((rows, columns), depth) = (self.shape()?, self.x.dim(1)?);
        let weight_dtype =
            if type_of(self.weight).is_some() { self.x.dtype() } else { self.weight.dtype() };
        Ok(if rows < 32 || columns < 32 || depth < 16 {
            Word::F32
        } else if self.is_frozen && depth >= 64 && modes::current().precision == Precision::Int8 {
            Word::Int8
        } else if allows_bf16([self.x.dtype(), weight_dtype]) {
            Word::Bf16
        } else {
            Word::F32
        })
    }

    fn in_bands(&self, format: Format, dtype: DType) -> Result<Storage> {
        let bias = self.bias.map(values::<f32>).transpose()?;
        with_sources([self.x, self.weight], &|operands| {
            let multiply = |update: Option<[Source; 2]>| {
                Banded { format, operands, update, scale: 1.0 }.into_storage(dtype, bias.as_deref())
            };
            match self.update {
                Some(update) => with_sources(update, &|update| multiply(Some(update))),
                None => multiply(None),
            }
        })
    }

    /// The product without the update, in f32, for a few rows on the CPU.
    fn row_by_row(&self, layout: Quantized) -> Result<Tensor> {
        let ((rows, columns), storage) = (self.shape()?, self.weight.storage_and_layout().0);
        let mut totals = allocate(rows * columns)?;
        totals.resize(rows * columns, 0.0);
        multiply_few_rows(&values::<f32>(self.x)?, Blocks::new(&storage, layout)?, &mut totals);
        let total =
            Tensor::from_vec(totals, (columns, rows), self.x.device())?.t()?.contiguous()?;
        self.bias.map_or(Ok(total.clone()), |bias| total.broadcast_add(&widened(&bias.detach())?))
    }

    /// The same in the compute type, from a few stored rows of a quantized weight at a time.
    fn in_parts(&self, layout: Quantized) -> Result<Tensor> {
        let ([count, len], (rows, columns)) = (layout.shape, self.shape()?);
        let (x, wide) = (as_multiplied(self.x, self.x.dtype())?, compute_dtype(self.x.dtype()));
        let bias = self.bias.map(|bias| widened(&bias.detach())).transpose()?;
        let (step, mut results) = ((PART_LEN / len).clamp(1, count.div_ceil(2)), Vec::new());
        for first in (0..count).step_by(step) {
            let height = step.min(count - first);
            let part = quantized::rows(
                self.weight,
                layout,
                Picked::Range(first..first + height),
                x.dtype(),
            )?;
            let part = untracked(part, (height, len));
            if layout.is_transposed {
                let bias = bias.as_ref().map(|bias| bias.narrow(0, first, height)).transpose()?;
                results
                    .push(untracked(product(&x, &part.t()?, bias.as_ref(), wide)?, (rows, height)));
            } else if let Some(total) = results.first() {
                product_over(total, &x.narrow(1, first, height)?, &part, true)?;
            } else {
                let total = product(&x.narrow(1, first, height)?, &part, bias.as_ref(), wide)?;
                results.push(untracked(total, (rows, columns)));
            }
        }
        require_room(2 * rows * columns, wide, x.device())?;
        Tensor::cat(&results, 1)?.contiguous()
    }
}

/// `scale a · b` in the compute type, where one side of the result is a LoRA's rank. Only the thread's precision
/// lets it round an f32 operand, and a half one beside it does not.
pub(crate) fn thin_product(a: &Tensor, b: &Tensor, scale: f64) -> Result<Tensor> {
    let (shape, wide) = ((a.dim(0)?, b.dim(1)?), compute_dtype(a.dtype()));
    let rounds = allows_bf16([DType::F32; 2]) && ![a.dtype(), b.dtype()].contains(&DType::F16);
    if a.device().is_cpu() && wide == DType::F32 && a.dim(0)?.min(a.dim(1)?) > FEW_ROWS {
        let format = Format::of_floats::<f32>(rounds);
        let storage = with_sources([a, b], &|operands| {
            Banded { format, operands, update: None, scale: scale as f32 }.into_storage(wide, None)
        });
        return Ok(untracked(storage?, shape));
    }
    let storage = match rounds {
        true => product(a, b, None, wide)?,
        false => product(&widened(a)?, &widened(b)?, None, wide)?,
    };
    if scale == 1.0 { Ok(untracked(storage, shape)) } else { untracked(storage, shape) * scale }
}

fn with_sources(
    [a, b]: [&Tensor; 2],
    work: &dyn Fn([Source; 2]) -> Result<Storage>,
) -> Result<Storage> {
    with_source(a, &|a| with_source(b, &|b| work([a, b])))
}

fn with_source(matrix: &Tensor, work: &dyn Fn(Source) -> Result<Storage>) -> Result<Storage> {
    if let Some(layout) = Quantized::of(matrix)? {
        return work(Source::Quantized(Blocks::new(&matrix.storage_and_layout().0, layout)?));
    }
    let (stored, transposes) = stored_form(matrix)?;
    work(Source::Floats(Factor::new(&Input::new(&stored)?, stored.dims2()?.into(), transposes)))
}
