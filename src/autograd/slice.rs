//! The gradient that a slice gives its whole tensor: zeros, but for one box of values.
//!
//! A loop over time steps takes many slices of one tensor. Each is added in place, so it costs its own
//! size and not that of the whole.

use candle_core::{Result, Tensor};

use crate::primitives::{copy_of, untracked, update, zeros};

pub(crate) struct Slice {
    /// Of the whole.
    pub dims: Vec<usize>,
    /// Where the box starts in each dimension.
    pub starts: Vec<usize>,
    pub values: Tensor,
}

impl Slice {
    pub fn whole(values: Tensor) -> Self {
        Self { dims: values.dims().to_vec(), starts: vec![0; values.rank()], values }
    }

    /// The same box in a tensor whose dimensions come in this order.
    pub fn permuted(self, order: &[usize]) -> Result<Self> {
        let reordered = |each: &[usize]| order.iter().map(|&dim| each[dim]).collect();
        let values = self.values.permute(order)?;
        Ok(Self { dims: reordered(&self.dims), starts: reordered(&self.starts), values })
    }

    /// Whether `dims` differ from those of the whole only by dimensions of length 1.
    pub fn fits(&self, dims: &[usize]) -> bool {
        self.dims.iter().filter(|&&len| len != 1).eq(dims.iter().filter(|&&len| len != 1))
    }

    /// The same box in a tensor of `dims`, which it [`fits`](Self::fits).
    pub fn reshaped(self, dims: &[usize]) -> Result<Self> {
        let mut long = (0..self.dims.len()).filter(|&dim| self.dims[dim] != 1);
        let side = |&len: &usize| match (len != 1).then(|| long.next()).flatten() {
            Some(dim) => (self.starts[dim], self.values.dims()[dim]),
            None => (0, 1),
        };
        let (starts, lens): (Vec<usize>, Vec<usize>) = dims.iter().map(side).unzip();
        Ok(Self { dims: dims.to_vec(), starts, values: self.values.reshape(lens)? })
    }

    /// The whole in plain Candle calls, which keep the graph of the values.
    pub fn padded(&self) -> Result<Tensor> {
        let mut padded = self.values.clone();
        for (dim, (&start, &len)) in self.starts.iter().zip(&self.dims).enumerate() {
            padded = padded.pad_with_zeros(dim, start, len - start - padded.dims()[dim])?;
        }
        Ok(padded)
    }

    /// The whole, in a storage of its own.
    pub fn dense(&self) -> Result<Tensor> {
        let total = zeros(&self.dims, self.values.dtype(), self.values.device())?;
        let mut cut = (0..self.dims.len()).filter(|&dim| self.values.dims()[dim] < self.dims[dim]);
        match (cut.next(), cut.next()) {
            (Some(dim), None) if self.values.is_contiguous() => {
                total.slice_set(&self.values, dim, self.starts[dim])?
            }
            _ => self.add_into(&total)?,
        }
        Ok(total)
    }

    /// `total` is contiguous, and nothing else refers to its storage.
    pub fn add_into(&self, total: &Tensor) -> Result<()> {
        let lens = self.values.dims();
        let share = |&dim: &usize| lens[dim] as f64 / total.dims()[dim] as f64;
        let cut = (0..lens.len()).filter(|&dim| lens[dim] < total.dims()[dim]);
        let Some(dim) = cut.min_by(|a, b| share(a).total_cmp(&share(b))) else {
            return update::add_into(total, &self.values);
        };
        // Candle writes in place along one dimension only, so this takes out the thinnest slab with the box.
        let slab = total.narrow(dim, self.starts[dim], lens[dim])?;
        let slab = untracked(copy_of(&slab)?, slab.shape());
        self.add_into(&slab)?;
        total.slice_set(&slab, dim, self.starts[dim])
    }
}
