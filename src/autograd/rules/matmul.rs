//! The rule for `y = a · b`, with any number of batch dimensions:
//!
//! ```text
//! da = g · bᵀ        db = aᵀ · g
//! ```

use candle_core::op::Op;
use candle_core::{Result, Tensor};

use super::reader::Reader;
use super::rule::{Edge, Rule, edge};
use crate::autograd::factors::Factors;
use crate::autograd::gradient::{Gradient, suits_kernels};
use crate::primitives::matmul::batched_product;

pub(super) fn rule(reader: &Reader, a: &Tensor, b: &Tensor) -> Rule {
    if stacks_the_wrong_rows(a, b) {
        let why = "Candle's forward is wrong for these strides of the left operand when the right one is broadcast; expected contiguous() on the left operand";
        return Rule::refused("matmul", vec![a.clone(), b.clone()], why.to_owned());
    }
    let to_a = operand(reader, a, b, |g, b| Ok([g, b.t()?]));
    let to_b = operand(reader, b, a, |g, a| Ok([a.t()?, g]));
    Rule::new("matmul", [to_a, to_b])
}

/// The edge to `x`, whose gradient is the product of what `factors` makes of g and the other operand.
fn operand(
    reader: &Reader,
    x: &Tensor,
    other: &Tensor,
    factors: fn(Tensor, &Tensor) -> Result<[Tensor; 2]>,
) -> Edge {
    // For `w.t()` this goes straight to w, whose gradient then needs no transposing copy.
    let (x, is_transposed) = match reader.op_below(x) {
        Some(Op::Transpose(w, first, second)) if first + second + 3 == 2 * w.rank() => (w, true),
        _ => (x, false),
    };
    let shape = x.shape().clone();
    edge(x, [other], move |g, [other]| {
        let [left, right] = match factors(g.into_tensor()?, other)? {
            [left, right] if is_transposed => [right.t()?, left.t()?],
            as_they_are => as_they_are,
        };
        if !suits_kernels(&left) {
            let product = left.contiguous()?.matmul(&right.contiguous()?)?;
            product.reshape(&shape).map(Gradient::Shared)
        } else if shape.rank() == 2 {
            let dtype = left.dtype();
            Ok(Gradient::Factors(Factors::new("matmul", [left.t()?, right], dtype)))
        } else {
            Ok(Gradient::new(batched_product(&left, &right)?, &shape))
        }
    })
}

/// If all of a batch share `b`, Candle's own CPU product takes the matrices of `a` for one tall matrix,
/// even where their rows do not follow each other.
fn stacks_the_wrong_rows(a: &Tensor, b: &Tensor) -> bool {
    let batch_stride = |x: &Tensor| {
        let innermost = (0..x.rank() - 2).rfind(|&dim| x.dims()[dim] > 1)?;
        Some(x.stride()[innermost])
    };
    let [.., rows, depth] = *a.dims() else { return false };
    let is_stacked = batch_stride(b) == Some(0) && batch_stride(a) == Some(rows * depth);
    let uses_a_library = candle_core::utils::has_mkl() || candle_core::utils::has_accelerate();
    is_stacked && a.stride()[a.rank() - 2] != depth && a.device().is_cpu() && !uses_a_library
}
