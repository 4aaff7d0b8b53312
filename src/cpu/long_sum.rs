//! Keeps a sum of very many terms within a few roundings.

use super::{Real, SHORT_SUM};

/// The f64 totals that running sums in the compute type are moved to, every few additions.
#[derive(Default)]
pub(crate) struct LongSum {
    additions: usize,
    /// Empty until the first move.
    totals: Vec<f64>,
}

impl LongSum {
    /// Call this before each of the `sums` gets so many more `additions`.
    #[inline(always)]
    pub fn make_room<A: Real>(&mut self, sums: &mut [A], additions: usize) {
        if self.additions >= SHORT_SUM && !A::IS_DOUBLE {
            self.additions = 0;
            self.totals.resize(sums.len(), 0.0);
            for (total, sum) in self.totals.iter_mut().zip(sums) {
                *total += std::mem::take(sum).to_f64();
            }
        }
        self.additions += additions;
    }

    /// Leaves the whole sums in `sums`, and starts afresh.
    #[inline(always)]
    pub fn finish<A: Real>(&mut self, sums: &mut [A]) {
        for (sum, total) in sums.iter_mut().zip(&self.totals) {
            *sum = A::from_f64(total + sum.to_f64());
        }
        self.totals.clear();
        self.additions = 0;
    }
}
