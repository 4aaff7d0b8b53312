//! Rules for ops that pick values by index. A value that was picked twice gets both gradients.

use candle_core::{Device, Result, Tensor};

use super::elementwise::unchanged;
use super::rule::{Edge, Rule, edge};
use super::shapes::contiguous;
use crate::autograd::gradient::{Gradient, Sparse, suits_kernels};
use crate::autograd::slice::Slice;
use crate::base::compute_dtype;
use crate::cpu::SHORT_SUM;
use crate::primitives::{converted, update, widened, zeros};

/// Zeros, but for `values` added at `ids` along `dim`.
struct Scattered {
    values: Tensor,
    /// A list with one for each slab of the values, or one for each value.
    ids: Tensor,
    dim: usize,
    /// Of that dimension in the whole.
    len: usize,
}

impl Scattered {
    fn new(g: Gradient, ids: &Tensor, dim: usize, len: usize) -> Result<Self> {
        Ok(Self { values: contiguous(g)?, ids: ids.contiguous()?, dim, len })
    }

    fn into_gradient(self) -> Result<Gradient> {
        match suits_kernels(&self.values) {
            true => Ok(Gradient::Sparse(Box::new(self))),
            false => self.dense().map(Gradient::Shared),
        }
    }
}

impl Sparse for Scattered {
    fn dense(&self) -> Result<Tensor> {
        let (values, mut dims) = (widened(&self.values)?, self.values.dims().to_vec());
        dims[self.dim] = self.len;
        let empty = zeros(&dims, values.dtype(), values.device())?;
        let sums = match self.ids.rank() {
            1 => empty.index_add(&self.ids, &values, self.dim)?,
            _ => empty.scatter_add(&self.ids, &values, self.dim)?,
        };
        converted(&sums, self.values.dtype())
    }

    fn add_into(&self, total: &Tensor) -> Result<()> {
        let is_few = 4 * self.values.elem_count() < total.elem_count();
        // In place, the values of a repeated index are added in the total's own type.
        let is_accurate = total.dtype() == compute_dtype(total.dtype())
            || self.values.dims()[self.dim] <= SHORT_SUM;
        if !(is_few && is_accurate) {
            return update::add_into(total, &self.dense()?);
        }
        let mut ids = self.ids.clone();
        while ids.rank() < total.rank() - self.dim {
            ids = ids.unsqueeze(ids.rank())?;
        }
        let ids = ids.broadcast_as(self.values.shape())?.contiguous()?;
        total.scatter_add_set(&ids, &self.values, self.dim)
    }
}

pub(super) fn index_select(x: &Tensor, ids: &Tensor, dim: usize) -> Rule {
    let len = x.dims()[dim];
    let back = edge(x, [ids], move |g, [ids]| Scattered::new(g, ids, dim, len)?.into_gradient());
    Rule::new("index_select", [back])
}

pub(super) fn gather(x: &Tensor, ids: &Tensor, dim: usize) -> Rule {
    let dims = x.dims().to_vec();
    let is_smaller = (0..dims.len()).any(|other| other != dim && ids.dims()[other] != dims[other]);
    if is_smaller && !gathers_a_corner_rightly(x, ids, dim) {
        let why = format!(
            "Candle's forward read the wrong elements of an input of shape {dims:?} for an index of shape {:?}; expected the input narrowed to the index in the other dimensions, and then contiguous",
            ids.dims()
        );
        return Rule::refused("gather", vec![x.clone()], why);
    }
    let back = edge(x, [ids], move |g, [ids]| {
        let scattered = Scattered::new(g, ids, dim, dims[dim])?;
        match is_smaller {
            true => Ok(Gradient::Slice(Slice {
                dims: dims.clone(),
                ..Slice::whole(scattered.dense()?)
            })),
            false => scattered.into_gradient(),
        }
    });
    Rule::new("gather", [back])
}

/// Candle flattens the dimensions before `dim`, and those after it, of the input and the index alike. The
/// places still agree if only the first long dimension of each group is cut. On a GPU the second group must
/// be whole.
fn gathers_a_corner_rightly(x: &Tensor, ids: &Tensor, dim: usize) -> bool {
    let agree = |group: std::ops::Range<usize>| {
        let mut inner = group.skip_while(|&at| ids.dims()[at] == 1).skip(1);
        inner.all(|at| ids.dims()[at] == x.dims()[at])
    };
    let is_tail_whole = ids.dims()[dim + 1..] == x.dims()[dim + 1..];
    agree(0..dim) && (is_tail_whole || x.device().is_cpu() && agree(dim + 1..x.rank()))
}

/// The edge to the source of a scatter.
fn gathered(source: &Tensor, ids: &Tensor, dim: usize) -> Edge {
    edge(source, [ids], move |g, [ids]| {
        contiguous(g)?.gather(&ids.contiguous()?, dim).map(Gradient::fresh)
    })
}

pub(super) fn scatter_add(x: &Tensor, ids: &Tensor, source: &Tensor, dim: usize) -> Rule {
    Rule::new("scatter_add", [gathered(source, ids, dim), unchanged(x)])
}

pub(super) fn scatter(x: &Tensor, ids: &Tensor, source: &Tensor, dim: usize) -> Rule {
    let to_rest = edge(x, [ids], move |g, [ids]| {
        let g = g.into_tensor()?;
        let overwritten = zeros(ids.dims(), g.dtype(), g.device())?;
        g.scatter(&ids.contiguous()?, &overwritten, dim).map(Gradient::fresh)
    });
    Rule::new("scatter", [gathered(source, ids, dim), to_rest])
}

pub(super) fn index_add(x: &Tensor, ids: &Tensor, source: &Tensor, dim: usize) -> Rule {
    let to_source = edge(source, [ids], move |g, [ids]| {
        contiguous(g)?.index_select(&ids.contiguous()?, dim).map(Gradient::fresh)
    });
    Rule::new("index_add", [to_source, unchanged(x)])
}

fn indices(places: impl Iterator<Item = usize>, device: &Device) -> Result<Tensor> {
    Tensor::from_iter(places.map(|place| place as i64), device)
}

/// `y` has windows of `x` along one dimension, and their elements along a new last one.
pub(super) fn unfold(x: &Tensor, y: &Tensor) -> Rule {
    let Some((dim, step)) = (0..x.rank()).find_map(|dim| Some((dim, step_along(x, y, dim)?)))
    else {
        let why = format!(
            "Candle's windows of shape {:?} do not lie in an input of shape {:?}; expected index_select in place of unfold",
            y.dims(),
            x.dims()
        );
        return Rule::refused("unfold", vec![x.clone()], why);
    };
    let (rank, len, windows, size) = (x.rank(), x.dims()[dim], y.dims()[dim], y.dims()[x.rank()]);
    let back = edge(x, [], move |g, []| {
        let order: Vec<usize> = (0..=dim).chain([rank]).chain(dim + 1..rank).collect();
        let g = contiguous(Gradient::Shared(g.into_tensor()?.permute(order)?))?
            .flatten(dim, dim + 1)?;
        let ids = indices((0..windows * size).map(|at| at / size * step + at % size), g.device())?;
        Scattered::new(Gradient::Shared(g), &ids, dim, len)?.into_gradient()
    });
    Rule::new("unfold", [back])
}

/// The distance between the windows, if the strides of `y` show `x` unfolded along `dim`.
fn step_along(x: &Tensor, y: &Tensor, dim: usize) -> Option<usize> {
    let axis = |tensor: &Tensor, at: usize| Some((*tensor.dims().get(at)?, tensor.stride()[at]));
    let ((len, stride), (windows, jump)) = (axis(x, dim)?, axis(y, dim)?);
    let ((size, inner_stride), step) = (axis(y, x.rank())?, jump.checked_div(stride).unwrap_or(0));
    let others_stay = (0..x.rank()).all(|at| at == dim || axis(x, at) == axis(y, at));
    let fits = windows.saturating_sub(1) * step + size <= len;
    (others_stay && inner_stride == stride && fits).then_some(step)
}

pub(super) fn upsample_nearest(x: &Tensor, y: &Tensor) -> Rule {
    let (inputs, outputs) = (x.dims().to_vec(), y.dims().to_vec());
    let back = edge(x, [], move |g, []| {
        let g = g.into_tensor()?;
        let mut sums = widened(&g)?;
        for dim in 2..inputs.len() {
            // Candle finds the input in f64. PyTorch does so in f32, and now and then finds its neighbour.
            let scale = inputs[dim] as f64 / outputs[dim] as f64;
            let input_of = |output: usize| ((output as f64 * scale) as usize).min(inputs[dim] - 1);
            let ids = indices((0..outputs[dim]).map(input_of), g.device())?;
            sums = Scattered::new(Gradient::Shared(sums), &ids, dim, inputs[dim])?.dense()?;
        }
        converted(&sums, g.dtype()).map(Gradient::fresh)
    });
    Rule::new("upsample_nearest", [back])
}
