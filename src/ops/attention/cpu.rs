use std::ops::Range;

use candle_core::{DType, Result, Storage};

use super::Attention;
use crate::autograd::{CpuKernel, Operator, Storages, Upstream};
use crate::base::Operand;
use crate::base::modes::allows_bf16;
use crate::cpu::sweep::lane_max;
use crate::cpu::{
    Format, Input, Matrix, Output, Product, Reader, Real, Simd, Writer, allocate, even_part, pool,
    sum, update, vectorized,
};
use crate::ops::dropout::FactorBuffer;

/// Queries in a block: enough for efficient products, and few enough for the scores to stay in cache.
const BLOCK_ROWS: usize = 96;

/// One call's inputs. A head here counts through the whole batch.
struct Call<'a> {
    op: &'a Attention,
    inputs: [Input<'a>; 3],
    mask: Input<'a>,
    bias: Input<'a>,
    format: Format,
}

/// Some queries of one head, and the keys that any of them sees.
struct Block {
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
    /// The number of their sequence, and its first position. Without sequences, both are 0.
    sequence: usize,
    start: usize,
}

impl Block {
    /// The block's rows of a head's keys or values.
    fn key_rows<'a, A: Real>(&self, all: &'a [A], dim: usize) -> Matrix<'a, A> {
        Matrix::new(&all[self.keys.start * dim..], self.keys.len(), dim)
    }

    fn scores<'a, A: Real>(&self, values: &'a [A]) -> Matrix<'a, A> {
        Matrix::new(values, self.queries.len(), self.keys.len())
    }
}

/// A job's working memory, for one block.
struct Workspace<A> {
    p: Vec<A>,
    /// 1 - tanh², under a cap.
    cap_slopes: Vec<A>,
    /// p m, under dropout.
    dropped: Vec<A>,
    factors: FactorBuffer<A>,
}

impl<A> Workspace<A> {
    /// What multiplies the values.
    fn weights(&self) -> &[A] {
        if self.dropped.is_empty() { &self.p } else { &self.dropped }
    }
}

/// Heads of keys and values, with the writers of dq, dk and dv. All that add to one part of the bias's
/// gradient are in one job, so the order of that sum is fixed.
struct BackwardJob<'a, A: Real> {
    kv_heads: Vec<(usize, [Writer<'a, A>; 3])>,
    dbias: &'a mut [A],
}

impl Attention {
    /// How many scores a block has at most.
    fn block_len(&self) -> usize {
        let [queries, keys] = self.longest();
        BLOCK_ROWS.min(queries) * keys.min(self.before + BLOCK_ROWS + self.after)
    }

    fn work(&self) -> usize {
        let [_, keys] = self.longest();
        (self.batch * self.heads * self.queries).saturating_mul(keys * (1 + self.dim / 8))
    }

    pub(super) fn cpu_memory(&self) -> usize {
        let (heads, dims) = (self.batch * self.heads, self.dim + self.v_dim);
        let (in_backward, is_widened) =
            (usize::from(self.is_recorded()), self.q.wide_size() != self.q.dtype().size_in_bytes());
        let optional = usize::from(self.cap.is_some()) + usize::from(self.dropout.is_some());
        let scores = (1 + in_backward + optional) * self.block_len();
        let keys_and_values = (in_backward + usize::from(is_widened)) * self.keys * dims;
        let per_thread =
            scores + keys_and_values + 4 * (BLOCK_ROWS.min(self.queries) * dims + self.keys);
        (pool::threads_for(heads, self.work()) * self.q.wide_size())
            .saturating_mul(per_thread)
            .saturating_add(heads * pool::BYTES_PER_JOB)
    }

    fn workspace<A>(&self) -> Workspace<A> {
        let room = |is_used: bool| Vec::with_capacity(if is_used { self.block_len() } else { 0 });
        Workspace {
            p: room(true),
            cap_slopes: room(self.cap.is_some()),
            dropped: room(self.dropout.is_some()),
            factors: Vec::new(),
        }
    }
}

impl<'a> Call<'a> {
    fn new<A: Real>(op: &'a Attention) -> Result<Self> {
        Ok(Self {
            op,
            inputs: [Input::new(&op.q)?, Input::new(&op.k)?, Input::new(&op.v)?],
            mask: Input::optional(op.mask.as_ref())?,
            bias: Input::optional(op.bias.as_deref())?,
            // Scores are rounded too, so this takes the mode even if the inputs are bf16.
            format: Format::of_floats::<A>(
                op.q.dtype() != DType::F16 && allows_bf16([A::DTYPE; 2]),
            ),
        })
    }

    fn product<'m, A: Real>(&self, a: Matrix<'m, A>, b: Matrix<'m, A>) -> Product<'m, A> {
        Product::of(a, b, self.format)
    }

    fn readers<A: Real>(&self) -> [Reader<'_, A>; 3] {
        self.inputs.each_ref().map(Input::reader)
    }

    fn keys_and_values<'s, A: Real>(
        &self,
        kv_head: usize,
        [k, v]: &'s mut [Reader<A>; 2],
    ) -> [&'s [A]; 2] {
        let [k_len, v_len] = [self.op.dim, self.op.v_dim].map(|dim| self.op.keys * dim);
        [k.read(kv_head * k_len, k_len), v.read(kv_head * v_len, v_len)]
    }

    fn blocks(&self, head: usize) -> impl Iterator<Item = Block> {
        let op = self.op;
        let whole = op.sequences.is_none().then_some([0..op.queries, 0..op.keys]);
        let spans = op.sequences.iter().flat_map(|all| &all.spans);
        let all = spans.map(|span| [span.clone(), span.clone()]).chain(whole).enumerate();
        all.filter(|(_, [queries, _])| !queries.is_empty()).flat_map(
            move |(sequence, [own, keys])| {
                let rows = even_part(own.len(), BLOCK_ROWS);
                own.clone().step_by(rows).map(move |first| {
                    let queries = first..own.end.min(first + rows);
                    let keys = overlap(op.visible_to_any(&queries), &keys);
                    Block { head, queries, keys, sequence, start: own.start }
                })
            },
        )
    }

    /// Fills `workspace` for a block.
    fn probabilities<A: Real>(
        &self,
        block: &Block,
        q: Matrix<A>,
        k: Matrix<A>,
        workspace: &mut Workspace<A>,
    ) {
        let (op, Workspace { p, cap_slopes, dropped, factors }) = (self.op, workspace);
        self.product(q, k.t()).write_to(p);
        let (head, width) = (block.head, block.keys.len());
        let [per_sample, per_head, per_query, per_key] = op.mask_strides();
        let [most_queries, most_keys] = op.longest();
        let place = |head: usize, query: usize, key: usize| {
            (head * most_queries + query - block.start) * most_keys + key - block.start
        };
        let mask_start = head / op.heads * per_sample + head % op.heads * per_head;
        let bias_head = if op.shares_bias() { head % op.heads } else { head };
        cap_slopes.resize(if op.cap.is_some() { p.len() } else { 0 }, A::default());
        let (mut mask, mut bias) = (self.mask.reader::<A>(), self.bias.reader::<A>());
        vectorized!(|simd| for (row, (query, scores)) in
            block.queries.clone().zip(p.chunks_exact_mut(width)).enumerate()
        {
            let visible = overlap(op.visible(query), &block.keys);
            let (earlier, rest) = scores.split_at_mut(visible.start - block.keys.start);
            let (s, later) = rest.split_at_mut(visible.len());
            earlier.fill(A::default());
            later.fill(A::default());
            match op.cap {
                None => update!(simd, [s], || ([s * op.scale], [])),
                Some(cap) => {
                    let slopes = &mut cap_slopes[row * width + earlier.len()..][..s.len()];
                    update!(simd, [s, slopes], || {
                        let tanh = (s * (op.scale / cap)).tanh();
                        ([tanh * cap, 1.0 - tanh * tanh], [])
                    })
                }
            };
            let start = mask_start + query * per_query + visible.start * per_key;
            let mask = mask.read(start, if per_key == 0 { 1 } else { s.len() });
            let bias = bias.read(place(bias_head, query, visible.start), s.len());
            for addend in [mask, bias] {
                match addend {
                    [] => [],
                    &[shift] => update!(simd, [s], || ([s + shift.to_f64()], [])),
                    addend => update!(simd, [s], |addend| ([s + addend], [])),
                };
            }
            normalize(simd, s);
        });
        let Some(dropout) = op.dropout else { return };
        dropped.clone_from(p);
        for (query, weights) in block.queries.clone().zip(dropped.chunks_exact_mut(width)) {
            let first = place(block.sequence * op.heads + head, query, block.keys.start);
            let factors = dropout.factors(first, width, factors);
            vectorized!(|simd| {
                update!(simd, [weights], |factors| ([weights * factors], []));
            });
        }
    }
}

fn overlap(a: Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// Softmax in place, with zeros for a row of minus infinity.
#[inline(always)]
fn normalize<S: Simd, A: Real>(simd: S, s: &mut [A]) {
    let max = lane_max(simd, s).largest();
    let max = if max == f64::NEG_INFINITY { 0.0 } else { max };
    let [total] = update!(simd, [s], || {
        let e = (s - max).exp_nonpositive();
        ([e], [e])
    });
    let scale = if total.total() == 0.0 { 0.0 } else { 1.0 / total.total() };
    update!(simd, [s], || ([s * scale], []));
}

impl<A: Real> CpuKernel<A> for Attention {
    type Saved = ();

    fn forward(&self) -> Result<(Storage, ())> {
        let (call, length, dim, v_dim) =
            (Call::new::<A>(self)?, self.queries, self.dim, self.v_dim);
        let mut y = Output::new(self.q.dtype(), self.batch * self.heads * length * v_dim)?;
        pool::run(self.work(), y.split::<A>(length * v_dim), &|head, mut y| {
            let ([q, kv @ ..], (mut workspace, mut rows)) =
                (&mut call.readers::<A>(), (self.workspace(), Vec::new()));
            let [k, v] = call.keys_and_values::<A>(head / self.group(), kv);
            for block in call.blocks(head) {
                let count = block.queries.len();
                if block.keys.is_empty() {
                    y.append_zeros(count * v_dim);
                    continue;
                }
                let q = q.read((head * length + block.queries.start) * dim, count * dim);
                let (q, k) = (Matrix::new(q, count, dim), block.key_rows(k, dim));
                call.probabilities(&block, q, k, &mut workspace);
                call.product(block.scores(workspace.weights()), block.key_rows(v, v_dim))
                    .write_to(&mut rows);
                y.append(&rows);
            }
        });
        Ok((y.finish(), ()))
    }

    fn backward(&self, _: &(), grad: &Upstream) -> Result<Storages> {
        let (call, dy) = (Call::new::<A>(self)?, Input::new(grad)?);
        let [mut dq, mut dk, mut dv] = [
            Output::gradient_of(&self.q)?,
            Output::gradient_of(&self.k)?,
            Output::gradient_of(&self.v)?,
        ];
        let by_kv_head = dq
            .split::<A>(self.group() * self.queries * self.dim)
            .into_iter()
            .zip(dk.split(self.keys * self.dim))
            .zip(dv.split(self.keys * self.v_dim));

        let bias_len = self.bias.as_ref().filter(|bias| bias.is_wanted()).map(Operand::elem_count);
        let mut dbias = allocate(bias_len.unwrap_or(0))?;
        dbias.resize(bias_len.unwrap_or(0), A::default());
        let samples_per_job = if bias_len.is_some() && self.shares_bias() { self.batch } else { 1 };
        let count = self.batch / samples_per_job * self.kv_heads;
        let part_len = (dbias.len() / count).max(1);
        let mut parts = dbias.chunks_mut(part_len);
        let mut jobs: Vec<BackwardJob<A>> = (0..count)
            .map(|_| BackwardJob {
                kv_heads: Vec::with_capacity(samples_per_job),
                dbias: parts.next().unwrap_or_default(),
            })
            .collect();
        for (kv_head, ((dq, dk), dv)) in by_kv_head.enumerate() {
            jobs[kv_head % count].kv_heads.push((kv_head, [dq, dk, dv]));
        }
        pool::run(self.work(), jobs, &|_, job| {
            for (kv_head, writers) in job.kv_heads {
                call.differentiate(kv_head, &dy, writers, job.dbias);
            }
        });
        let dbias = bias_len.map(|_| Storage::Cpu(A::to_cpu_storage_owned(dbias)));
        Ok(vec![dq.finish_optional(), dk.finish_optional(), dv.finish_optional(), dbias])
    }
}

impl Call<'_> {
    /// The gradients of one head of keys and values, and of the query heads that share it. It adds to
    /// `dbias`, which is `[group, queries, keys]` or empty.
    fn differentiate<A: Real>(
        &self,
        kv_head: usize,
        dy: &Input,
        [mut dq, mut dk, mut dv]: [Writer<'_, A>; 3],
        dbias: &mut [A],
    ) {
        let (op, length, dim, v_dim) = (self.op, self.op.queries, self.op.dim, self.op.v_dim);
        let ([q, kv @ ..], mut dy) = (&mut self.readers::<A>(), dy.reader());
        let (mut workspace, mut ds, mut rows) =
            (op.workspace(), Vec::with_capacity(op.block_len()), Vec::new());
        let [k, v] = self.keys_and_values::<A>(kv_head, kv);
        let (mut dk_total, mut dv_total) =
            (vec![A::default(); k.len()], vec![A::default(); v.len()]);
        let heads = kv_head * op.group()..(kv_head + 1) * op.group();
        for block in heads.flat_map(|head| self.blocks(head)) {
            let (first, count) = (block.head * length + block.queries.start, block.queries.len());
            if block.keys.is_empty() {
                dq.append_zeros(count * dim);
                continue;
            }
            let q = Matrix::new(q.read(first * dim, count * dim), count, dim);
            let dy = Matrix::new(dy.read(first * v_dim, count * v_dim), count, v_dim);
            let (k, v) = (block.key_rows(k, dim), block.key_rows(v, v_dim));
            self.probabilities(&block, q, k, &mut workspace);
            if dv.is_wanted() {
                let total = &mut dv_total[block.keys.start * v_dim..];
                self.product(block.scores(workspace.weights()).t(), dy).add_to(total);
            }
            self.product(dy, v.t()).write_to(&mut ds);
            self.differentiate_scores(&block, &workspace, &mut ds, dbias);
            if dq.is_wanted() {
                self.product(block.scores(&ds), k).write_to(&mut rows);
                dq.append(&rows);
            }
            if dk.is_wanted() {
                let total = &mut dk_total[block.keys.start * dim..];
                self.product(block.scores(&ds).t(), q).add_to(total);
            }
        }
        dk.append(&dk_total);
        dv.append(&dv_total);
    }

    /// Turns dy vᵀ into ds.
    fn differentiate_scores<A: Real>(
        &self,
        block: &Block,
        workspace: &Workspace<A>,
        ds: &mut [A],
        dbias: &mut [A],
    ) {
        let (op, width) = (self.op, block.keys.len());
        let [most_queries, most_keys] = op.longest();
        let first_row = block.head % op.group() * most_queries + block.queries.start - block.start;
        vectorized!(|simd| for (row, d) in ds.chunks_exact_mut(width).enumerate() {
            let place = row * width..(row + 1) * width;
            let p = &workspace.p[place.clone()];
            if let Some(dropout) = op.dropout {
                let (dropped, scale) = (&workspace.dropped[place.clone()], dropout.scale());
                update!(simd, [d], |dropped| ([dropped.eq(0.0).select(0.0, d * scale)], []));
            }
            // Where one key has most of the weight, its dp - mean is little but the mean's rounding. The
            // mean of what is left takes that away.
            let mean = sum!(simd, |p, d| [p * d])[0].total();
            let [rest] = update!(simd, [d], |p| ([d - mean], [p * (d - mean)]));
            let rest = rest.total();
            if !dbias.is_empty() {
                let total = &mut dbias
                    [(first_row + row) * most_keys + block.keys.start - block.start..][..width];
                update!(simd, [total], |p, d| ([total + p * (d - rest)], []));
            }
            match workspace.cap_slopes.get(place) {
                None => update!(simd, [d], |p| ([p * (d - rest) * op.scale], [])),
                Some(slopes) => update!(simd, [d], |p, slopes| (
                    [(p * (d - rest) * op.scale).weigh(slopes)],
                    []
                )),
            };
        })
    }
}
