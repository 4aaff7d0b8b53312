use candle_core::cuda::CudaStorageSlice;
use candle_core::{CudaStorage, DType, Result, Storage};

use super::Picked;
use crate::base::quantized::{Quantized, code_of};
use crate::cuda::{Gpu, Module, args, module, pack_len};

static KERNELS: Module = module!("quantized");

pub(super) fn replace(storage: &mut CudaStorage, bytes: &[u8]) -> Result<()> {
    storage.slice = CudaStorageSlice::F8E8M0(storage.device.clone_htod(bytes)?);
    Ok(())
}

pub(super) fn rows(
    blocks: &CudaStorage,
    layout: Quantized,
    picked: Picked,
    dtype: DType,
) -> Result<Storage> {
    let (gpu, columns) = (&Gpu::new(&blocks.device)?, layout.shape[1]);
    let len = picked.len() * columns;
    let (first_row, ids) = match picked {
        Picked::Range(rows) => (rows.start, None),
        Picked::OnGpu(ids, _) => (0, Some(ids)),
        Picked::OnHost(_) => unreachable!("the op has checked its devices"),
    };
    let mut values = gpu.buffer(dtype, len)?;
    // The offset is a field of its own, since the blocks need not be aligned.
    let first_byte = layout.first_byte + first_row * layout.row_bytes();
    let args = args![gpu; blocks, first_byte, layout.row_bytes(), code_of(layout.kind)?, ids, columns, &mut values];
    gpu.over_span(KERNELS.kernel("dequantize", dtype), gpu.span(len, pack_len(dtype)), args)?;
    Ok(Storage::Cuda(values))
}
