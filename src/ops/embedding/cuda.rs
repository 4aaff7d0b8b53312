use candle_core::{CudaStorage, Result, Storage, Tensor};

use super::Lookup;
use crate::base::compute_dtype;
use crate::cuda::{Gpu, Module, args, module, pack_len};
use crate::primitives::{SKIPPED, sort_by_index};

static KERNELS: Module = module!("embedding");

/// As in embedding.cu.
const SEGMENT: usize = 64;

impl Lookup {
    pub(super) fn launch_lookup(&self, gpu: &Gpu, ids: &CudaStorage) -> Result<Storage> {
        let (dtype, len) = (self.table.dtype(), self.ids.tensor.elem_count() * self.width);
        let (mut y, table) = (gpu.buffer(dtype, len)?, gpu.input(&self.table)?);
        let span = gpu.span(len, pack_len(dtype)).in_rows_of(self.width);
        gpu.over_span(
            KERNELS.kernel("embedding_forward", dtype),
            span,
            args![gpu; &table, ids, self.width, &mut y],
        )?;
        Ok(Storage::Cuda(y))
    }

    pub(super) fn launch_sums(
        &self,
        gpu: &Gpu,
        ids: &CudaStorage,
        grad: &Tensor,
    ) -> Result<Storage> {
        let (dtype, count, dy, mut gradient) = (
            self.table.dtype(),
            self.ids.tensor.elem_count(),
            gpu.input(grad)?,
            gpu.buffer(self.table.dtype(), self.table.elem_count())?,
        );
        let [keys, starts] = sort_by_index(gpu, ids, count, self.ids.bound)?;
        let segments_len = count / SEGMENT * self.width;
        let mut segment_sums =
            gpu.buffer_if(segments_len > 0, compute_dtype(dtype), segments_len)?;
        if let Some(sums) = &mut segment_sums {
            let span = gpu.span(segments_len, pack_len(dtype)).in_rows_of(self.width);
            let args = args![gpu; &dy, &keys, count, self.width, sums];
            gpu.over_span(KERNELS.kernel("embedding_segments", dtype), span, args)?;
        }
        let span = gpu.span(self.table.elem_count(), pack_len(dtype)).in_rows_of(self.width);
        let args = args![gpu; &dy, &keys, &starts, segment_sums.as_ref(), count, self.width, self.padding.map_or(SKIPPED, |row| row as i64), &mut gradient];
        gpu.over_span(KERNELS.kernel("embedding_backward", dtype), span, args)?;
        Ok(Storage::Cuda(gradient))
    }
}
