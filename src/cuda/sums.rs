//! The second stage of sums that span several blocks.

use candle_core::backend::BackendStorage;
use candle_core::{CudaStorage, DType, Result};

use super::{Any, Gpu, Input, Module, args, module};
use crate::base::{Fibers, compute_dtype};

pub(super) static SUMS: Module = module!("sums");

impl Gpu {
    /// Room for one sum and one weight from each block, as `store_block_totals` writes them.
    pub fn block_totals(&self, blocks: usize) -> Result<CudaStorage> {
        self.buffer(DType::F64, 2 * blocks)
    }

    /// The sum of the blocks' sums times a factor, as a scalar of `dtype`, and that factor in f64.
    /// Without one given, it is 1 over the sum of their weights, or 0 if that is 0.
    pub fn finish_totals(
        &self,
        totals: &CudaStorage,
        blocks: usize,
        factor: Option<f64>,
        dtype: DType,
    ) -> Result<[CudaStorage; 2]> {
        let (mut result, mut used) = (self.buffer(dtype, 1)?, self.buffer(DType::F64, 1)?);
        let args = args![self; totals, blocks, factor.is_none(), factor.unwrap_or(0.0), Any(&mut result), &mut used];
        self.over_span(SUMS.kernel("finish_totals", DType::F64), self.span(1, 1), args)?;
        Ok([result, used])
    }

    /// Writes the sum of each channel of `[outer, len, inner]`, which has `len` channels, to `sums`.
    pub fn sum_channels(
        &self,
        tensor: &Input,
        Fibers { outer, len, inner }: Fibers,
        sums: &mut CudaStorage,
    ) -> Result<()> {
        let dtype = tensor.data().0.dtype();
        let (wide, pieces) = (compute_dtype(dtype), self.pieces_of_rows(outer * len, inner));
        let mut planes = self.buffer(wide, outer * len * pieces)?;
        let rows = Fibers::rows(outer * len * pieces, inner / pieces);
        self.sum_fibers(tensor.data(), rows, &mut planes)?;
        if pieces > 1 {
            let parts = std::mem::replace(&mut planes, self.buffer(wide, outer * len)?);
            self.sum_fibers((&parts, 0), Fibers::rows(outer * len, pieces), &mut planes)?;
        }
        self.sum_rows(&planes, [outer, len], sums)
    }

    /// Adds the rows of `partials` in a fixed order.
    pub fn sum_rows(
        &self,
        partials: &CudaStorage,
        [rows, columns]: [usize; 2],
        sums: &mut CudaStorage,
    ) -> Result<()> {
        self.sum_fibers((partials, 0), Fibers { outer: 1, len: rows, inner: columns }, sums)
    }

    pub fn sum_fibers(
        &self,
        terms: (&CudaStorage, usize),
        fibers: Fibers,
        sums: &mut CudaStorage,
    ) -> Result<()> {
        let plan = self.fibers(SUMS.kernel("sum_fibers", terms.0.dtype()), fibers)?;
        self.over_fibers(plan, args![self; terms, Any(sums)])
    }
}
