use candle_core::{Result, Storage, Tensor};

use super::{Form, Rope};
use crate::autograd::{CpuKernel, Storages, Upstream};
use crate::base::Fibers;
use crate::cpu::{
    Input, Output, Real, SHORT_SUM, Stored, Walk, gradient_from, map, pool, update, values,
    vectorized, with_stored,
};

impl<A: Real> CpuKernel<A> for Rope {
    type Saved = ();

    fn forward(&self) -> Result<(Storage, ())> {
        Ok((with_stored!(self.x.dtype(), self.turn::<A, _>(&self.x, 1.0))?, ()))
    }

    fn backward(&self, _: &(), grad: &Upstream) -> Result<Storages> {
        let turn_back = || with_stored!(grad.dtype(), self.turn::<A, _>(grad, -1.0));
        let dx = self.x.is_wanted().then(turn_back).transpose()?;
        let sums = if self.trains_tables() { self.table_gradients::<A>(grad)? } else { Vec::new() };
        let table = |table, which: usize| {
            gradient_from(table, || sums.iter().map(|pair| pair[which]).collect())
        };
        Ok(vec![dx, table(&self.cos, 0), table(&self.sin, 1)])
    }
}

impl Rope {
    /// The table row of each row of x from `first` on, found without a division per row.
    fn table_rows(&self, first: usize) -> impl Iterator<Item = usize> {
        let (per_step, per_sample) = (self.rows_per_step(), self.heads * self.time);
        let sample_stride = if self.cos.rank() == 3 { self.time } else { 0 };
        let (mut base, mut in_sample) = (first / per_sample * sample_stride, first % per_sample);
        let (mut step, mut in_step) = (first / per_step % self.time, first % per_step);
        std::iter::repeat_with(move || {
            let row = base + step;
            (in_step, in_sample) = (in_step + 1, in_sample + 1);
            if in_step == per_step {
                (in_step, step) = (0, if step + 1 == self.time { 0 } else { step + 1 });
            }
            if in_sample == per_sample {
                (in_sample, base) = (0, base + sample_stride);
            }
            row
        })
    }

    fn turn<A: Real, T: Stored<Real = A>>(&self, x: &Tensor, direction: f64) -> Result<Storage> {
        let (dim, pairs) = (self.dim, self.dim / 2);
        let (mut cos, mut sin) = (values::<A>(&self.cos)?, values::<A>(&self.sin)?);
        sin.iter_mut().for_each(|sin| *sin *= A::from_f64(direction));
        if self.form == Form::Interleaved {
            cos = cos.iter().flat_map(|&cos| [cos, cos]).collect();
            sin = sin.iter().flat_map(|&sin| [A::default() - sin, sin]).collect();
        }
        let mut y = Output::like(x)?;
        let walk = Walk::new(Fibers::rows(x.elem_count() / dim, dim));
        walk.run::<T, (), 1, 1>([&Input::new(x)?], [&mut y], |block, [y], _| {
            let rows = block.inputs[0].chunks_exact(dim).zip(self.table_rows(block.first));
            vectorized!(|simd| for (x, row) in rows {
                if self.form == Form::Interleaved {
                    let (cos, sin) = (&cos[row * dim..][..dim], &sin[row * dim..][..dim]);
                    map!(simd, [y], |x, cos, sin| [x.mul_add(cos, x.swap_pairs() * sin)]);
                } else {
                    let (cos, sin) = (&cos[row * pairs..][..pairs], &sin[row * pairs..][..pairs]);
                    let (a, b) = x.split_at(pairs);
                    map!(simd, y, |a, b, cos, sin| [
                        a.mul_add(cos, -(b * sin)),
                        b.mul_add(cos, a * sin)
                    ]);
                }
            })
        });
        Ok(y.finish())
    }

    /// `[dcos, dsin]` for each element of the tables.
    fn table_gradients<A: Real>(&self, grad: &Tensor) -> Result<Vec<[f64; 2]>> {
        let (dim, pairs) = (self.dim, self.dim / 2);
        let mut users = vec![Vec::new(); self.cos.elem_count() / pairs];
        for (row, table_row) in
            self.table_rows(0).take(self.batch * self.heads * self.time).enumerate()
        {
            users[table_row].push(row);
        }
        let (x, dy) = (Input::new(&self.x)?, Input::new(grad)?);
        let rows = pool::map(grad.elem_count(), users, &|_, users| {
            // Σ dy x and Σ dy partner(x), for each value of a head.
            let (mut straight, mut crossed) = (vec![A::default(); dim], vec![A::default(); dim]);
            let (mut x, mut dy, mut partner) = (x.reader::<A>(), dy.reader::<A>(), Vec::<A>::new());
            let mut totals = vec![[0.0; 2]; pairs];
            for run in users.chunks(SHORT_SUM) {
                vectorized!(|simd| for row in run {
                    let (x, dy) = (x.read(row * dim, dim), dy.read(row * dim, dim));
                    partner.clear();
                    match self.form {
                        Form::Interleaved => {
                            partner.extend(x.chunks_exact(2).flat_map(|pair| [pair[1], pair[0]]))
                        }
                        _ => partner.extend(x[pairs..].iter().chain(&x[..pairs])),
                    }
                    update!(simd, [straight, crossed], |x, partner, dy| (
                        [dy.mul_add(x, straight), dy.mul_add(partner, crossed)],
                        []
                    ));
                });
                for (pair, [by_cos, by_sin]) in totals.iter_mut().enumerate() {
                    let (a, b) = if self.form == Form::Interleaved {
                        (2 * pair, 2 * pair + 1)
                    } else {
                        (pair, pair + pairs)
                    };
                    *by_cos += straight[a].to_f64() + straight[b].to_f64();
                    *by_sin += crossed[b].to_f64() - crossed[a].to_f64();
                }
                straight.fill(A::default());
                crossed.fill(A::default());
            }
            totals
        });
        Ok(rows.concat())
    }
}
