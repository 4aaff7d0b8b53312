//! Sums down the columns of a walk's rows, such as the gradient of a norm's weight.

use super::Walk;
use crate::cpu::simd::Real;
use crate::cpu::{LongSum, SHORT_SUM};

/// One job's sum for each column. A kernel adds to those of either `for_block` or `for_row`.
#[derive(Default)]
pub(crate) struct ColumnSums<A> {
    running: Vec<A>,
    long: LongSum,
}

impl<A: Real> ColumnSums<A> {
    /// The sums to add a block's rows to. They stay in the compute type until the job ends.
    #[inline(always)]
    pub fn for_block(&mut self, columns: usize) -> &mut Vec<A> {
        self.running.resize(columns, A::default());
        &mut self.running
    }

    /// The sums to add one row to. They move to f64 every few rows, which is more accurate and slower.
    #[inline(always)]
    pub fn for_row(&mut self, columns: usize) -> &mut Vec<A> {
        self.long.make_room(&mut self.running, 1);
        self.for_block(columns)
    }

    /// Adds up the jobs' sums in job order, so that the number of threads changes no bit.
    pub fn total<'a>(columns: usize, jobs: impl Iterator<Item = &'a mut Self>) -> Vec<f64> {
        let mut totals = vec![0.0; columns];
        for Self { running, long } in jobs {
            long.finish(running);
            for (total, sum) in totals.iter_mut().zip(running) {
                *total += sum.to_f64();
            }
        }
        totals
    }
}

impl Walk {
    /// For kernels that keep a sum per column: jobs have enough rows for those partial sums to be
    /// cheap, and few enough for them to stay accurate.
    pub fn summing_columns(mut self) -> Self {
        self.outers_per_job = self.outers_per_job.max((self.fibers.outer / 16).clamp(8, 256));
        self
    }

    /// How many values of the compute type the jobs' [`ColumnSums`] hold for one column.
    pub fn column_sum_len(&self, is_by_row: bool) -> usize {
        // An f64 total takes the room of two.
        let has_totals = is_by_row && self.fibers.outer > SHORT_SUM;
        self.job_count::<f32>() * if has_totals { 3 } else { 1 }
    }
}
