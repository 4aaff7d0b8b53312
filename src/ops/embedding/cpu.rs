use candle_core::{CpuStorage, DType, Result, Storage, Tensor};

use super::Lookup;
use crate::autograd::{self, Phase, Sparse};
use crate::base::compute_dtype;
use crate::cpu::{
    BLOCK, Input, JOB, LongSum, Output, Reader, Real, fits_cache, pool, update, vectorized, wide,
};
use crate::primitives::update::add_into;
use crate::primitives::{SKIPPED, in_place, untracked};

/// Fetches rows a little before their use, since their order is one that no hardware can guess.
#[derive(Clone, Copy)]
struct Lookahead {
    rows: usize,
    width: usize,
    /// How much of a row is fetched.
    len: usize,
}

impl Lookahead {
    fn new(op: &Lookup) -> Self {
        let (width, is_small) = (op.width, fits_cache(op.ids.tensor.elem_count() * op.width));
        Self {
            rows: (512 / width).clamp(1, 16),
            width,
            len: if is_small { 0 } else { width.min(BLOCK) },
        }
    }

    fn fetch<A: Real>(self, matrix: &Reader<A>, row: usize) {
        matrix.prefetch(row * self.width, self.len);
    }
}

/// The positions of each id, in order, by a counting sort.
struct Uses {
    /// Those of `id` lie between `starts[id]` and `starts[id + 1]`.
    starts: Vec<usize>,
    positions: Vec<usize>,
    ahead: Lookahead,
}

impl Uses {
    fn new(op: &Lookup, ids: &[i64]) -> Self {
        let kept = (ids.iter().enumerate())
            .filter_map(|(position, &id)| Some((usize::try_from(id).ok()?, position)))
            .filter(|&(id, _)| Some(id) != op.padding);
        let (mut starts, mut total) = (vec![0; op.ids.bound + 1], 0);
        kept.clone().for_each(|(id, _)| starts[id] += 1);
        for end in &mut starts {
            total += *end;
            *end = total;
        }
        let mut positions = vec![0; total];
        for (id, position) in kept.rev() {
            starts[id] -= 1;
            positions[starts[id]] = position;
        }
        Self { starts, positions, ahead: Lookahead::new(op) }
    }

    /// Also starts to fetch the rows of `dy` that later ids need.
    fn of<A: Real>(&self, id: usize, dy: &Reader<A>) -> &[usize] {
        let range = self.starts[id]..self.starts[id + 1];
        let later =
            self.positions.iter().skip(range.start + self.ahead.rows).take(range.len().min(4));
        later.for_each(|&position| self.ahead.fetch(dy, position));
        &self.positions[range]
    }
}

impl Lookup {
    fn rows_per_job(&self) -> usize {
        JOB.div_ceil(self.width)
    }

    fn sum_rows<'a, A: Real>(
        &self,
        dy: &mut Reader<A>,
        rows: &[usize],
        total: &'a mut Vec<A>,
    ) -> &'a [A] {
        total.clear();
        total.resize(self.width, A::default());
        let mut long = LongSum::default();
        vectorized!(|simd| for row in rows {
            let dy = dy.read(row * self.width, self.width);
            long.make_room(total, 1);
            update!(simd, [total], |dy| ([total + dy], []));
        });
        long.finish(total);
        total
    }

    pub(super) fn look_up<A: Real>(&self, ids: &[i64]) -> Result<Storage> {
        let (width, rows_per_job, ahead) = (self.width, self.rows_per_job(), Lookahead::new(self));
        let (mut output, table) =
            (Output::new(self.table.dtype(), ids.len() * width)?, Input::new(&self.table)?);
        pool::run(ids.len() * width, output.split::<A>(rows_per_job * width), &|job, mut rows| {
            let mut table = table.reader();
            for (at, &id) in ids.iter().enumerate().skip(job * rows_per_job).take(rows_per_job) {
                if let Some(later) =
                    ids.get(at + ahead.rows).and_then(|&id| usize::try_from(id).ok())
                {
                    ahead.fetch(&table, later);
                }
                match id {
                    SKIPPED => rows.append_zeros(width),
                    id => rows.append_from(&mut table, id as usize * width, width),
                }
            }
        });
        Ok(output.finish())
    }
}

/// The gradient of the table: each row is the sum of the rows of `dy` that used it.
pub(super) struct RowSums {
    op: Lookup,
    uses: Uses,
    dy: Tensor,
}

impl RowSums {
    pub fn new(op: &Lookup, ids: &[i64], dy: &Tensor) -> Self {
        Self { op: op.clone(), uses: Uses::new(op, ids), dy: dy.clone() }
    }

    fn write<A: Real>(&self) -> Result<Storage> {
        let (op, width, rows_per_job) = (&self.op, self.op.width, self.op.rows_per_job());
        let (mut gradient, dy) = (Output::gradient_of(&op.table)?, Input::new(&self.dy)?);
        let work = op.table.elem_count() + self.dy.elem_count();
        pool::run(work, gradient.split::<A>(rows_per_job * width), &|job, mut rows| {
            let (mut dy, mut total) = (dy.reader::<A>(), Vec::new());
            for id in (job * rows_per_job..op.ids.bound).take(rows_per_job) {
                match self.uses.of(id, &dy) {
                    [] => rows.append_zeros(width),
                    [only] => rows.append_from(&mut dy, only * width, width),
                    several => rows.append(op.sum_rows(&mut dy, several, &mut total)),
                }
            }
        });
        Ok(gradient.finish())
    }

    /// Adds to the rows in use, which spares a tied table a second gradient of its own size.
    fn add_to_rows<A: Real>(&self, gradient: &mut [A]) -> Result<()> {
        let (op, dy) = (&self.op, Input::new(&self.dy)?);
        let jobs = gradient.chunks_mut(op.rows_per_job() * op.width).collect();
        pool::run(self.dy.elem_count(), jobs, &|job, rows: &mut [A]| {
            let (mut dy, mut total) = (dy.reader::<A>(), Vec::new());
            for (id, row) in (job * op.rows_per_job()..).zip(rows.chunks_mut(op.width)) {
                if let positions @ [_, ..] = self.uses.of(id, &dy) {
                    let sums = op.sum_rows(&mut dy, positions, &mut total);
                    row.iter_mut().zip(sums).for_each(|(total, &sum)| *total += sum);
                }
            }
        });
        Ok(())
    }
}

impl Sparse for RowSums {
    fn dense(&self) -> Result<Tensor> {
        let storage = autograd::run_kernel(Phase::Backward, &self.op, || match self.dy.dtype() {
            DType::F64 => self.write::<f64>(),
            _ => self.write::<f32>(),
        });
        Ok(untracked(storage?, self.op.table.shape()))
    }

    fn add_into(&self, total: &Tensor) -> Result<()> {
        if total.dtype() != compute_dtype(total.dtype()) {
            return add_into(total, &self.dense()?);
        }
        autograd::run_kernel(Phase::Backward, &self.op, || {
            in_place(total, |storage| match storage.on_cpu() {
                CpuStorage::F64(gradient) => self.add_to_rows(gradient),
                gradient => self.add_to_rows::<f32>(wide(gradient)),
            })
        })
    }
}
