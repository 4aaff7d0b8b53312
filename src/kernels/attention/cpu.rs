use std::ops::Range;

use candle_core::{Result, Storage};

use super::Attention;
use crate::cpu::sweep::lane_max;
use crate::cpu::{
    Input, Matrix, Output, Reader, Real, Simd, Writer, even_part, pool, sum, update, vectorized,
};
use crate::op::{CpuKernel, Operator, Storages, Upstream};

/// Queries in a block: enough for efficient products, and few enough for the scores to stay in cache.
const BLOCK_ROWS: usize = 96;

/// One call's inputs. A head here counts through the whole batch.
struct Call<'a> {
    op: &'a Attention,
    inputs: [Input<'a>; 3],
    mask: Input<'a>,
}

/// A job's working memory, for one block.
struct Workspace<A> {
    p: Vec<A>,
    /// 1 - tanh², under a cap.
    cap_slopes: Vec<A>,
}

impl Attention {
    /// How many scores a block has at most.
    fn block_len(&self) -> usize {
        BLOCK_ROWS.min(self.queries) * self.keys
    }

    fn work(&self) -> usize {
        (self.batch * self.heads * self.queries).saturating_mul(self.keys * (1 + self.dim / 8))
    }

    pub(super) fn cpu_memory(&self) -> usize {
        let (heads, dims) = (self.batch * self.heads, self.dim + self.v_dim);
        let (in_backward, is_widened) =
            (usize::from(self.is_recorded()), self.q.wide_size() != self.q.dtype().size_in_bytes());
        let scores = (1 + in_backward + usize::from(self.cap.is_some())) * self.block_len();
        let keys_and_values = (in_backward + usize::from(is_widened)) * self.keys * dims;
        let per_thread =
            scores + keys_and_values + 3 * (BLOCK_ROWS.min(self.queries) * dims + self.keys);
        (pool::threads_for(heads, self.work()) * self.q.wide_size())
            .saturating_mul(per_thread)
            .saturating_add(heads * pool::BYTES_PER_JOB)
    }

    fn workspace<A>(&self) -> Workspace<A> {
        let slopes = if self.cap.is_some() { self.block_len() } else { 0 };
        Workspace {
            p: Vec::with_capacity(self.block_len()),
            cap_slopes: Vec::with_capacity(slopes),
        }
    }
}

impl<'a> Call<'a> {
    fn new(op: &'a Attention) -> Result<Self> {
        Ok(Self {
            op,
            inputs: [Input::new(&op.q)?, Input::new(&op.k)?, Input::new(&op.v)?],
            mask: Input::optional(op.mask.as_ref())?,
        })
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

    /// Each block's queries, and how many keys the last of them sees.
    fn blocks(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        let rows = even_part(self.op.queries, BLOCK_ROWS);
        let blocks = (0..self.op.queries)
            .step_by(rows)
            .map(move |first| first..self.op.queries.min(first + rows));
        blocks.map(|queries| (queries.clone(), self.op.visible(queries.end - 1)))
    }

    /// Fills `workspace` for some queries of one head, which see at most `keys` keys.
    fn probabilities<A: Real>(
        &self,
        head: usize,
        queries: Range<usize>,
        q: Matrix<A>,
        k: Matrix<A>,
        workspace: &mut Workspace<A>,
    ) {
        let (op, Workspace { p, cap_slopes }) = (self.op, workspace);
        q.times_into(k.t(), p);
        let (keys, [per_sample, per_head, per_query, per_key]) =
            (p.len() / queries.len(), op.mask_strides());
        cap_slopes.resize(if op.cap.is_some() { p.len() } else { 0 }, A::default());
        let mut mask = self.mask.reader::<A>();
        vectorized!(|simd| for (row, (query, scores)) in
            queries.clone().zip(p.chunks_exact_mut(keys)).enumerate()
        {
            let (s, hidden) = scores.split_at_mut(op.visible(query));
            hidden.fill(A::default());
            match op.cap {
                None => update!(simd, [s], || ([s * op.scale], [])),
                Some(cap) => {
                    let slopes = &mut cap_slopes[row * keys..][..s.len()];
                    update!(simd, [s, slopes], || {
                        let tanh = (s * (op.scale / cap)).tanh();
                        ([tanh * cap, 1.0 - tanh * tanh], [])
                    })
                }
            };
            let start =
                head / op.heads * per_sample + head % op.heads * per_head + query * per_query;
            match mask.read(start, if per_key == 0 { 1 } else { s.len() }) {
                [] => [],
                &[shift] => update!(simd, [s], || ([s + shift.to_f64()], [])),
                mask => update!(simd, [s], |mask| ([s + mask], [])),
            };
            normalize(simd, s);
        })
    }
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
        let (call, length, dim, v_dim) = (Call::new(self)?, self.queries, self.dim, self.v_dim);
        let mut y = Output::new(self.q.dtype(), self.batch * self.heads * length * v_dim)?;
        pool::run(self.work(), y.split::<A>(length * v_dim), &|head, mut y| {
            let ([q, kv @ ..], (mut workspace, mut rows)) =
                (&mut call.readers::<A>(), (self.workspace(), Vec::new()));
            let [k, v] = call.keys_and_values::<A>(head / self.group(), kv);
            for (queries, keys) in call.blocks() {
                let count = queries.len();
                if keys == 0 {
                    y.append_zeros(count * v_dim);
                    continue;
                }
                let q = q.read((head * length + queries.start) * dim, count * dim);
                call.probabilities(
                    head,
                    queries,
                    Matrix::new(q, count, dim),
                    Matrix::new(k, keys, dim),
                    &mut workspace,
                );
                Matrix::new(&workspace.p, count, keys)
                    .times_into(Matrix::new(v, keys, v_dim), &mut rows);
                y.append(&rows);
            }
        });
        Ok((y.finish(), ()))
    }

    fn backward(&self, _: &(), grad: &Upstream) -> Result<Storages> {
        let (call, dy) = (Call::new(self)?, Input::new(grad)?);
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
        let jobs = by_kv_head.map(|((dq, dk), dv)| [dq, dk, dv]).collect();
        pool::run(self.work(), jobs, &|kv_head, writers| call.differentiate(kv_head, &dy, writers));
        Ok(vec![dq.finish_optional(), dk.finish_optional(), dv.finish_optional()])
    }
}

impl Call<'_> {
    /// The gradients of one head of keys and values, and of the query heads that share it.
    fn differentiate<A: Real>(
        &self,
        kv_head: usize,
        dy: &Input,
        [mut dq, mut dk, mut dv]: [Writer<'_, A>; 3],
    ) {
        let (op, length, dim, v_dim) = (self.op, self.op.queries, self.op.dim, self.op.v_dim);
        let ([q, kv @ ..], mut dy) = (&mut self.readers::<A>(), dy.reader());
        let (mut workspace, mut ds, mut rows) =
            (op.workspace(), Vec::with_capacity(op.block_len()), Vec::new());
        let [k, v] = self.keys_and_values::<A>(kv_head, kv);
        let (mut dk_total, mut dv_total) =
            (vec![A::default(); k.len()], vec![A::default(); v.len()]);
        for head in kv_head * op.group()..(kv_head + 1) * op.group() {
            for (queries, keys) in self.blocks() {
                let (first, count) = (head * length + queries.start, queries.len());
                if keys == 0 {
                    dq.append_zeros(count * dim);
                    continue;
                }
                let q = Matrix::new(q.read(first * dim, count * dim), count, dim);
                let dy = Matrix::new(dy.read(first * v_dim, count * v_dim), count, v_dim);
                let (k, v) = (Matrix::new(k, keys, dim), Matrix::new(v, keys, v_dim));
                self.probabilities(head, queries, q, k, &mut workspace);
                if dv.is_wanted() {
                    Matrix::new(&workspace.p, count, keys).t().add_times(dy, &mut dv_total);
                }
                dy.times_into(v.t(), &mut ds);
                vectorized!(|simd| for (row, (d, p)) in
                    ds.chunks_exact_mut(keys).zip(workspace.p.chunks_exact(keys)).enumerate()
                {
                    let mean = sum!(simd, |p, d| [p * d])[0].total();
                    update!(simd, [d], |p| ([p * (d - mean) * op.scale], []));
                    if let Some(slopes) = workspace.cap_slopes.get(row * keys..(row + 1) * keys) {
                        update!(simd, [d], |slopes| ([d.weigh(slopes)], []));
                    }
                });
                let ds = Matrix::new(&ds, count, keys);
                if dq.is_wanted() {
                    ds.times_into(k, &mut rows);
                    dq.append(&rows);
                }
                if dk.is_wanted() {
                    ds.t().add_times(q, &mut dk_total);
                }
            }
        }
        dk.append(&dk_total);
        dv.append(&dv_total);
    }
}
