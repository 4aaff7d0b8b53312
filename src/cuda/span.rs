//! The geometry of kernels on span.cuh.

use candle_core::{DType, Result};

use super::module::Kernel;
use super::{Args, Gpu, Grid};

/// As in the header.
const THREADS: usize = 256;
/// So many waves of blocks leave no SM idle for long, whatever the occupancy.
const BLOCKS_PER_MULTIPROCESSOR: usize = 128;

/// Elements in 16 bytes.
pub(crate) fn pack_len(dtype: DType) -> usize {
    16 / dtype.size_in_bytes()
}

#[derive(Clone, Copy)]
pub(crate) struct Span {
    count: usize,
    /// Elements in a pack, or 0 if they go one by one.
    pack: usize,
    pub blocks: usize,
}

impl Span {
    /// Packs may not straddle two rows of this length.
    pub fn in_rows_of(self, len: usize) -> Self {
        if len.is_multiple_of(self.pack) { self } else { Self { pack: 0, ..self } }
    }

    /// For a kernel that keeps a sum for each block: no more blocks than run at once.
    pub fn summing(self, gpu: &Gpu, kernel: Kernel) -> Result<Self> {
        Ok(Self { blocks: self.blocks.min(gpu.resident_blocks(kernel, "", THREADS)?), ..self })
    }
}

impl Gpu {
    /// `count` elements, `pack` to a thread where they are aligned.
    pub fn span(&self, count: usize, pack: usize) -> Span {
        let most = BLOCKS_PER_MULTIPROCESSOR * self.multiprocessors;
        Span { count, pack, blocks: count.div_ceil(pack * THREADS).clamp(1, most) }
    }

    pub fn over_span(&self, kernel: Kernel, span: Span, args: Args) -> Result<()> {
        let packs = if args.aligned { span.count.checked_div(span.pack).unwrap_or(0) } else { 0 };
        self.launch(kernel, "", Grid::new(span.blocks, THREADS), &[span.count, packs], args)
    }

    /// Runs a kernel over the elements of arrays of its dtype.
    pub fn over_elements(&self, kernel: Kernel, count: usize, args: Args) -> Result<()> {
        self.over_span(kernel, self.span(count, pack_len(kernel.dtype)), args)
    }
}
