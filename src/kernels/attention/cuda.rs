//! Each product is batched over samples and key-value heads, and takes a block of the queries of
//! one member of each group of heads.

use candle_core::backend::BackendStorage;
use candle_core::{CudaStorage, Layout, Result, Storage, Tensor};

use super::Attention;
use crate::base::{Fibers, Operand, compute_dtype};
use crate::cuda::{Any, Gpu, Input, Matrices, Module, args, module};
use crate::op::{CudaKernel, Storages, cuda_gradients};

static KERNELS: Module = module!("attention");

const BLOCK_ROWS: usize = 256;
/// Rows of scores are padded to this, so that they are aligned in every dtype.
const ROW_ALIGNMENT: usize = 8;

#[derive(Clone, Copy)]
struct QueryBlock {
    member: usize,
    first: usize,
    rows: usize,
    /// How many keys the last query sees. With none, one hidden key stands in.
    keys: usize,
}

struct Call<'a> {
    op: &'a Attention,
    gpu: &'a Gpu,
    q: Input<'a>,
    k: Input<'a>,
    v: Input<'a>,
    mask: Option<Input<'a>>,
    /// q kᵀ and p, for one block.
    products: CudaStorage,
    p: CudaStorage,
}

impl Attention {
    fn matrices(&self) -> usize {
        self.batch * self.kv_heads
    }

    fn blocks(&self) -> impl Iterator<Item = QueryBlock> {
        let starts = (0..self.group()).flat_map(|member| {
            (0..self.queries).step_by(BLOCK_ROWS).map(move |first| (member, first))
        });
        starts.map(|(member, first)| {
            let rows = BLOCK_ROWS.min(self.queries - first);
            QueryBlock { member, first, rows, keys: self.visible(first + rows - 1).max(1) }
        })
    }

    fn scores_len(&self) -> usize {
        self.matrices() * BLOCK_ROWS.min(self.queries) * self.keys.next_multiple_of(ROW_ALIGNMENT)
    }

    /// A block's rows of q, y or their gradients.
    fn query_rows(&self, block: QueryBlock, dim: usize) -> Matrices {
        Matrices::new(self.group() * self.queries, dim)
            .rows(block.member * self.queries + block.first, block.rows)
    }

    /// A block's rows of k, v or their gradients.
    fn key_rows(&self, block: QueryBlock, dim: usize) -> Matrices {
        Matrices::new(self.keys, dim).rows(0, block.keys)
    }
}

impl QueryBlock {
    fn scores(self) -> Matrices {
        Matrices::new(self.rows, self.keys.next_multiple_of(ROW_ALIGNMENT)).columns(self.keys)
    }
}

impl<'a> Call<'a> {
    fn new(op: &'a Attention, gpu: &'a Gpu) -> Result<Self> {
        let (q, k, v, mask) = (
            gpu.input(&op.q)?,
            gpu.input(&op.k)?,
            gpu.input(&op.v)?,
            gpu.optional(op.mask.as_ref())?,
        );
        // Zeros, since the padding of a row is read but never written.
        let products = gpu.zeros(compute_dtype(op.q.dtype()), op.scores_len())?;
        Ok(Self { op, gpu, q, k, v, mask, products, p: gpu.buffer(op.q.dtype(), op.scores_len())? })
    }

    /// Fills `p`, and given dp also ds.
    fn probabilities(
        &mut self,
        block: QueryBlock,
        backward: Option<(&CudaStorage, &mut CudaStorage)>,
    ) -> Result<()> {
        let (op, gpu, dtype, (dp, ds)) = (self.op, self.gpu, self.op.q.dtype(), backward.unzip());
        let (q, k) = (
            (self.q.data(), op.query_rows(block, op.dim)),
            (self.k.data(), op.key_rows(block, op.dim).t()),
        );
        gpu.multiply(op.matrices(), q, k, (&mut self.products, block.scores()), false)?;
        let reach = op.keys as i64 + if op.causal { 1 - op.queries as i64 } else { 0 };
        let place = [op.kv_heads, op.group(), block.member, block.first, block.rows, op.keys];
        let args = args![gpu; &self.products, &mut self.p, dp, ds, Any(self.mask.as_ref()), op.mask_strides(), place, reach, op.scale, op.cap.unwrap_or(0.0)];
        let rows =
            Fibers::rows(op.matrices() * block.rows, block.keys.next_multiple_of(ROW_ALIGNMENT));
        gpu.over_fibers(KERNELS.kernel("attention_softmax", dtype), gpu.fibers(rows, dtype), args)
    }
}

impl CudaKernel for Attention {
    type Saved = ();

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, ())> {
        let mut y =
            gpu.buffer(self.q.dtype(), self.batch * self.heads * self.queries * self.v_dim)?;
        let mut call = Call::new(self, gpu)?;
        for block in self.blocks() {
            call.probabilities(block, None)?;
            let v = (call.v.data(), self.key_rows(block, self.v_dim));
            gpu.multiply(
                self.matrices(),
                ((&call.p, 0), block.scores()),
                v,
                (&mut y, self.query_rows(block, self.v_dim)),
                false,
            )?;
        }
        Ok((Storage::Cuda(y), ()))
    }

    fn backward(&self, gpu: &Gpu, _: &(), grad: &Tensor) -> Result<Storages> {
        let (dtype, wide, batch) = (self.q.dtype(), compute_dtype(self.q.dtype()), self.matrices());
        let (mut call, dy) = (Call::new(self, gpu)?, gpu.input(grad)?);
        let (mut dp, mut ds) =
            (gpu.zeros(wide, self.scores_len())?, gpu.buffer(dtype, self.scores_len())?);
        let total = |input: &Operand| {
            input.is_wanted().then(|| gpu.zeros(wide, input.elem_count())).transpose()
        };
        let [mut dq, mut dk, mut dv] =
            [gpu.gradient_of(&self.q)?, total(&self.k)?, total(&self.v)?];
        for block in self.blocks() {
            let (scores, dy) = (block.scores(), (dy.data(), self.query_rows(block, self.v_dim)));
            let (queries, keys, values) = (
                self.query_rows(block, self.dim),
                self.key_rows(block, self.dim),
                self.key_rows(block, self.v_dim),
            );
            gpu.multiply(batch, dy, (call.v.data(), values.t()), (&mut dp, scores), false)?;
            call.probabilities(block, Some((&dp, &mut ds)))?;
            if let Some(dq) = &mut dq {
                gpu.multiply(
                    batch,
                    ((&ds, 0), scores),
                    (call.k.data(), keys),
                    (dq, queries),
                    false,
                )?;
            }
            if let Some(dk) = &mut dk {
                gpu.multiply(
                    batch,
                    ((&ds, 0), scores.t()),
                    (call.q.data(), queries),
                    (dk, keys),
                    true,
                )?;
            }
            if let Some(dv) = &mut dv {
                gpu.multiply(batch, ((&call.p, 0), scores.t()), dy, (dv, values), true)?;
            }
        }
        let rounded = |total: Option<CudaStorage>, input: &Tensor| match total {
            Some(total) if wide != dtype => {
                total.to_dtype(&Layout::contiguous(input.shape()), dtype).map(Some)
            }
            total => Ok(total),
        };
        Ok(cuda_gradients([dq, rounded(dk, &self.k)?, rounded(dv, &self.v)?]))
    }
}
