//! Attention as cuBLAS products around a softmax kernel, which takes every case.
//!
//! Each product is batched over samples and key-value heads, and takes a block of the queries of
//! one member of each group of heads.

use candle_core::backend::BackendStorage;
use candle_core::{CudaStorage, Layout, Result, Tensor};

use crate::autograd::{Storages, cuda_gradients};
use crate::base::{Fibers, Operand, compute_dtype};
use crate::cuda::{Any, Gpu, Input, Matrices, Module, args, module};
use crate::ops::attention::Attention;
use crate::ops::dropout::Mask;

static KERNELS: Module = module!("attention");

const BLOCK_ROWS: usize = 256;
/// Rows of scores are padded to this, so that they are aligned in every dtype.
const ROW_ALIGNMENT: usize = 8;

#[derive(Clone, Copy)]
struct QueryBlock {
    member: usize,
    first: usize,
    rows: usize,
    first_key: usize,
    /// How many keys any query sees. With none, one hidden key stands in.
    keys: usize,
}

struct Call<'a> {
    op: &'a Attention,
    gpu: &'a Gpu,
    q: Input<'a>,
    k: Input<'a>,
    v: Input<'a>,
    mask: Option<Input<'a>>,
    bias: Option<Input<'a>>,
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
            let keys = self.visible_to_any(&(first..first + rows));
            QueryBlock { member, first, rows, first_key: keys.start, keys: keys.len().max(1) }
        })
    }

    fn scores_len(&self) -> usize {
        let keys = self.keys.min(self.before + BLOCK_ROWS + self.after);
        self.matrices() * BLOCK_ROWS.min(self.queries) * keys.next_multiple_of(ROW_ALIGNMENT)
    }

    /// The fields of `Place` in attention.cu.
    fn place(&self, block: QueryBlock) -> [usize; 8] {
        let QueryBlock { member, first, rows, first_key, .. } = block;
        [self.kv_heads, self.group(), member, first, rows, first_key, self.queries, self.keys]
    }

    /// Sums what `probabilities` left in `dp` into a block of the bias's gradient.
    fn sum_for_bias(
        &self,
        gpu: &Gpu,
        block: QueryBlock,
        dp: &CudaStorage,
        dbias: &mut CudaStorage,
    ) -> Result<()> {
        let samples = if self.shares_bias() { self.batch } else { 1 };
        let (count, kernel) = (
            self.matrices() / samples * block.rows * block.keys,
            KERNELS.kernel("attention_bias_sum", dp.dtype()),
        );
        let pitch = block.keys.next_multiple_of(ROW_ALIGNMENT);
        let args = args![gpu; dp, dbias, self.place(block), block.keys, pitch, samples];
        gpu.over_span(kernel, gpu.span(count, 1), args)
    }

    /// A block's rows of q, y or their gradients.
    fn query_rows(&self, block: QueryBlock, dim: usize) -> Matrices {
        Matrices::new(self.group() * self.queries, dim)
            .rows(block.member * self.queries + block.first, block.rows)
    }

    /// A block's rows of k, v or their gradients.
    fn key_rows(&self, block: QueryBlock, dim: usize) -> Matrices {
        Matrices::new(self.keys, dim).rows(block.first_key, block.keys)
    }
}

impl QueryBlock {
    fn scores(self) -> Matrices {
        Matrices::new(self.rows, self.keys.next_multiple_of(ROW_ALIGNMENT)).columns(self.keys)
    }
}

impl<'a> Call<'a> {
    fn new(op: &'a Attention, gpu: &'a Gpu) -> Result<Self> {
        let (q, k, v) = (gpu.input(&op.q)?, gpu.input(&op.k)?, gpu.input(&op.v)?);
        let (mask, bias) = (gpu.optional(op.mask.as_ref())?, gpu.optional(op.bias.as_deref())?);
        // Zeros, since the padding of a row is read but never written.
        let products = gpu.zeros(compute_dtype(op.q.dtype()), op.scores_len())?;
        let p = gpu.buffer(op.q.dtype(), op.scores_len())?;
        Ok(Self { op, gpu, q, k, v, mask, bias, products, p })
    }

    /// Fills `p` with p m, and given dy vᵀ also ds. With a bias, its gradient then replaces dy vᵀ.
    fn probabilities(
        &mut self,
        block: QueryBlock,
        backward: Option<(&mut CudaStorage, &mut CudaStorage)>,
    ) -> Result<()> {
        let (op, gpu, dtype, (dp, ds)) = (self.op, self.gpu, self.op.q.dtype(), backward.unzip());
        let (q, k) = (
            (self.q.data(), op.query_rows(block, op.dim)),
            (self.k.data(), op.key_rows(block, op.dim).t()),
        );
        gpu.multiply(op.matrices(), q, k, (&mut self.products, block.scores()), false)?;
        let (words, kept_scale) = Mask::fields(op.dropout);
        let args = args![
            gpu; &self.products, &mut self.p, dp, ds, op.place(block), op.before, op.after,
            Any(self.mask.as_ref()), op.mask_strides(), Any(self.bias.as_ref()), op.shares_bias(),
            words, kept_scale, op.scale, op.cap.unwrap_or(0.0),
        ];
        let rows =
            Fibers::rows(op.matrices() * block.rows, block.keys.next_multiple_of(ROW_ALIGNMENT));
        gpu.over_fibers(gpu.fibers(KERNELS.kernel("attention_softmax", dtype), rows)?, args)
    }
}

impl Attention {
    pub(super) fn forward_by_blocks(&self, gpu: &Gpu) -> Result<CudaStorage> {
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
        Ok(y)
    }

    pub(super) fn backward_by_blocks(&self, gpu: &Gpu, grad: &Tensor) -> Result<Storages> {
        let (dtype, wide, batch) = (self.q.dtype(), compute_dtype(self.q.dtype()), self.matrices());
        let (mut call, dy) = (Call::new(self, gpu)?, gpu.input(grad)?);
        let (mut dp, mut ds) =
            (gpu.zeros(wide, self.scores_len())?, gpu.buffer(dtype, self.scores_len())?);
        let total = |input: &Operand| {
            input.is_wanted().then(|| gpu.zeros(wide, input.elem_count())).transpose()
        };
        let [mut dq, mut dk, mut dv] =
            [gpu.gradient_of(&self.q)?, total(&self.k)?, total(&self.v)?];
        let mut dbias = self.bias.as_ref().map(total).transpose()?.flatten();
        for block in self.blocks() {
            let (scores, dy) = (block.scores(), (dy.data(), self.query_rows(block, self.v_dim)));
            let (queries, keys, values) = (
                self.query_rows(block, self.dim),
                self.key_rows(block, self.dim),
                self.key_rows(block, self.v_dim),
            );
            gpu.multiply(batch, dy, (call.v.data(), values.t()), (&mut dp, scores), false)?;
            call.probabilities(block, Some((&mut dp, &mut ds)))?;
            if let Some(dbias) = &mut dbias {
                self.sum_for_bias(gpu, block, &dp, dbias)?;
            }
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
        Ok(cuda_gradients([dq, rounded(dk, &self.k)?, rounded(dv, &self.v)?, dbias]))
    }
}
