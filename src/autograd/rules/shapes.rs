//! Rules for ops that move, repeat or add up values. Most give a view of g, and copy nothing.

use candle_core::{Result, Tensor};

use super::rule::{Rule, edge};
use crate::autograd::gradient::{Gradient, suits_kernels};
use crate::autograd::slice::Slice;
use crate::base::storage_address;
use crate::primitives::{converted, copy_of, untracked, update, zeros};

/// `g` with its values in row-major order.
pub(super) fn contiguous(g: Gradient) -> Result<Tensor> {
    match g.into_tensor()? {
        g if !g.is_contiguous() && suits_kernels(&g) => Ok(untracked(copy_of(&g)?, g.shape())),
        g => g.contiguous(),
    }
}

/// Adds up `g` over the dimensions in which `dims` broadcast to its shape. Half types are added in f32.
pub(super) fn sum_to(g: &Tensor, dims: &[usize]) -> Result<Tensor> {
    let sums = update::sum_to(g, dims, suits_kernels(g))?;
    converted(&sums, g.dtype())
}

pub(super) fn sum(x: &Tensor) -> Rule {
    let shape = x.shape().clone();
    let spread =
        edge(x, [], move |g, []| g.into_tensor()?.broadcast_as(&shape).map(Gradient::Shared));
    Rule::new("sum", [spread])
}

pub(super) fn broadcast(x: &Tensor) -> Rule {
    let (dims, count) = (x.dims().to_vec(), x.elem_count());
    let summed = edge(x, [], move |g, []| match g.into_tensor()? {
        g if g.elem_count() == count => reshaped(Gradient::Shared(g), &dims),
        g => sum_to(&g, &dims).map(Gradient::fresh),
    });
    Rule::new("broadcast_as", [summed])
}

/// Whether `y` has the elements of `x` in the same order.
pub(super) fn is_reshape(x: &Tensor, y: &Tensor) -> bool {
    let long_axes = |tensor: &Tensor| -> Vec<(usize, usize)> {
        let axes = tensor.dims().iter().copied().zip(tensor.stride().iter().copied());
        axes.filter(|&(len, _)| len != 1).collect()
    };
    let is_in_order = x.is_contiguous() && y.is_contiguous()
        || storage_address(x) != storage_address(y)
        || long_axes(x) == long_axes(y);
    x.elem_count() == y.elem_count() && is_in_order
}

pub(super) fn reshape(x: &Tensor) -> Rule {
    let dims = x.dims().to_vec();
    Rule::new("reshape", [edge(x, [], move |g, []| reshaped(g, &dims))])
}

fn reshaped(g: Gradient, dims: &[usize]) -> Result<Gradient> {
    match g {
        Gradient::Slice(slice) if slice.fits(dims) => slice.reshaped(dims).map(Gradient::Slice),
        Gradient::Shared(g) if g.is_contiguous() => g.reshape(dims).map(Gradient::Shared),
        g => contiguous(g)?.reshape(dims).map(Gradient::fresh),
    }
}

pub(super) fn transpose(x: &Tensor, first: usize, second: usize) -> Rule {
    let mut order = Vec::from_iter(0..x.rank());
    order.swap(first, second);
    permute(x, &order)
}

pub(super) fn permute(x: &Tensor, order: &[usize]) -> Rule {
    let mut inverse = Vec::from_iter(0..order.len());
    inverse.sort_by_key(|&dim| order[dim]);
    let back = edge(x, [], move |g, []| match g {
        Gradient::Slice(slice) => slice.permuted(&inverse).map(Gradient::Slice),
        g => g.into_tensor()?.permute(&inverse[..]).map(Gradient::Shared),
    });
    Rule::new("permute", [back])
}

pub(super) fn narrow(x: &Tensor, dim: usize, start: usize) -> Rule {
    let len = x.dims()[dim];
    let placed = edge(x, [], move |g, []| {
        let mut slice = match g {
            Gradient::Slice(slice) => slice,
            g => Slice::whole(g.into_tensor()?),
        };
        (slice.dims[dim], slice.starts[dim]) = (len, slice.starts[dim] + start);
        Ok(Gradient::Slice(slice))
    });
    Rule::new("narrow", [placed])
}

pub(super) fn cat(parts: &[Tensor], dim: usize) -> Rule {
    let mut end = 0;
    let share = |part: &Tensor| {
        let (start, len) = (end, part.dims()[dim]);
        end += len;
        edge(part, [], move |g, []| g.into_tensor()?.narrow(dim, start, len).map(Gradient::Shared))
    };
    Rule::new("cat", parts.iter().map(share))
}

/// `source` has replaced the rows of `x` from `start` on.
pub(super) fn slice_scatter(x: &Tensor, source: &Tensor, start: usize) -> Rule {
    let (dims, rows) = (source.dims().to_vec(), source.dims()[0]);
    let to_rest = edge(x, [], move |g, []| {
        let g = g.into_tensor()?;
        g.slice_scatter0(&zeros(&dims, g.dtype(), g.device())?, start).map(Gradient::fresh)
    });
    let to_source = edge(source, [], move |g, []| {
        g.into_tensor()?.narrow(0, start, rows).map(Gradient::Shared)
    });
    Rule::new("slice_scatter", [to_rest, to_source])
}

/// A copy, which may have another dtype or device.
pub(super) fn copy(x: &Tensor) -> Rule {
    let (dtype, device) = (x.dtype(), x.device().clone());
    let back = move |g: &Tensor| converted(g, dtype)?.to_device(&device);
    let copied = edge(x, [], move |g, []| match g {
        Gradient::Slice(slice) => {
            Ok(Gradient::Slice(Slice { values: back(&slice.values)?, ..slice }))
        }
        Gradient::Own(g) => back(&g).map(Gradient::fresh),
        g => back(&g.into_tensor()?).map(Gradient::Shared),
    });
    Rule::new("copy", [copied])
}
