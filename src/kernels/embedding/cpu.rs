use candle_core::{Result, Storage, Tensor};

use super::Lookup;
use crate::cpu::{BLOCK, Input, JOB, Output, Real, pool, update, vectorized};
use crate::op::{CpuKernel, Gradients, SKIPPED};

impl<A: Real> CpuKernel<A> for Lookup {
    type Saved = Vec<i64>;

    fn forward(&self) -> Result<(Storage, Vec<i64>)> {
        let (width, rows_per_job) = (self.width, JOB.div_ceil(self.width));
        let mut output = Output::new(self.table.dtype(), self.ids.tensor.elem_count() * width)?;
        let (ids, table) = (self.ids.resolve_on_host()?, Input::new(&self.table)?);
        pool::run(ids.len() * width, output.split::<A>(rows_per_job * width), &|job, mut rows| {
            for (at, &id) in ids.iter().enumerate().skip(job * rows_per_job).take(rows_per_job) {
                if let Some(next) = ids.get(at + 1).and_then(|&id| usize::try_from(id).ok()) {
                    table.prefetch(next * width, width.min(BLOCK));
                }
                match id {
                    SKIPPED => rows.append_zeros(width),
                    id => rows.append_from(&table, id as usize * width, width),
                }
            }
        });
        Ok((output.finish(), ids))
    }

    fn backward(&self, ids: &Vec<i64>, grad: &Tensor) -> Result<Gradients> {
        let (width, rows_per_job) = (self.width, JOB.div_ceil(self.width));
        let mut uses: Vec<(usize, usize)> = (ids.iter().enumerate())
            .filter_map(|(position, &id)| Some((usize::try_from(id).ok()?, position)))
            .filter(|&(id, _)| Some(id) != self.padding)
            .collect();
        uses.sort_unstable();
        let (mut gradient, dy) = (Output::like(&self.table)?, Input::new(grad)?);
        let work = self.table.elem_count() + grad.elem_count();
        pool::run(work, gradient.split::<A>(rows_per_job * width), &|job, mut rows| {
            let (mut next, end) =
                (job * rows_per_job, self.ids.bound.min((job + 1) * rows_per_job));
            let from = |row| uses.partition_point(|&(id, _)| id < row);
            let (mut total, mut staging) = (Vec::new(), Vec::new());
            for same_id in uses[from(next)..from(end)].chunk_by(|a, b| a.0 == b.0) {
                let (id, first) = same_id[0];
                rows.append_zeros((id - next) * width);
                next = id + 1;
                if same_id.len() == 1 {
                    rows.append_from(&dy, first * width, width);
                    continue;
                }
                total.clear();
                total.resize(width, A::default());
                vectorized!(|simd| for (_, position) in same_id {
                    let dy = dy.read(position * width, width, &mut staging);
                    update!(simd, [total], |dy| ([total + dy], []));
                });
                rows.append(&total);
            }
            rows.append_zeros((end - next) * width);
        });
        Ok(vec![Some(gradient.finish())])
    }
}
