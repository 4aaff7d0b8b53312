//! A set is the planes that share their winners. Jobs go through the sets a block at a time.

mod choose;
mod route;

use candle_core::{Result, Storage, Tensor};
use choose::{Choices, Chooser};
use route::{Router, TOGETHER, Winner};

use super::{Score, Selection};
use crate::autograd::{CpuKernel, Storages, Upstream};
use crate::cpu::{BLOCK, Input, JOB, Output, Real, allocate, pool, update, vectorized};

pub(crate) enum Winners {
    Bytes(Vec<u8>),
    Words(Vec<u32>),
}

impl<A: Real> CpuKernel<A> for Selection {
    type Saved = Winners;

    fn forward(&self) -> Result<(Storage, Winners)> {
        match self.has_byte_winners() {
            true => self.select::<A, u8>().map(|(y, winners)| (y, Winners::Bytes(winners))),
            false => self.select::<A, u32>().map(|(y, winners)| (y, Winners::Words(winners))),
        }
    }

    fn backward(&self, saved: &Winners, grad: &Upstream) -> Result<Storages> {
        match saved {
            Winners::Bytes(winners) => self.gradient::<A, u8>(winners, grad),
            Winners::Words(winners) => self.gradient::<A, u32>(winners, grad),
        }
    }
}

impl Selection {
    fn sets(&self) -> usize {
        self.batch * self.channels / self.sharing()
    }

    fn sets_per_block(&self) -> usize {
        let plane = self.input_plane().max(self.output_plane());
        if self.sharing() == 1 { (BLOCK / plane).clamp(1, self.sets()) } else { 1 }
    }

    fn sets_per_job(&self) -> usize {
        JOB.div_ceil(self.sharing() * self.input_plane())
    }

    fn select<A: Real, W: Winner>(&self) -> Result<(Storage, Vec<W>)> {
        let (input_len, output_len) = (self.input_plane(), self.output_plane());
        let (sharing, per_job, per_block) =
            (self.sharing(), self.sets_per_job(), self.sets_per_block());
        // The chooser grows with the output, so an absurd size must be refused first.
        let mut y = Output::new(self.x.dtype(), self.sets() * sharing * output_len)?;
        let mut winners = allocate(self.sets() * output_len)?;
        winners.resize(self.sets() * output_len, W::default());
        let (x, chooser) = (Input::new(&self.x)?, Chooser::<A>::new(self));
        // A maximum is its own score, and needs no fetching.
        let router = (self.score != Score::Value).then(|| Router::new(self));
        let writers = y.split::<A>(per_job * sharing * output_len).into_iter();
        let jobs = writers.zip(winners.chunks_mut(per_job * output_len)).collect();
        pool::run(self.x.elem_count() * 4, jobs, &|job, (mut y, winners)| {
            let (mut x, mut chosen) = (x.reader::<A>(), Choices::<A>::default());
            let mut scores = Vec::new();
            // Growing by steps would hold the old room and the new at once.
            chosen.scores.reserve_exact(per_block * sharing.min(TOGETHER) * output_len + A::LANES);
            vectorized!(|simd| for (block, winners) in
                winners.chunks_mut(per_block * output_len).enumerate()
            {
                let (first, sets) = (job * per_job + block * per_block, winners.len() / output_len);
                let planes = x.read(first * sharing * input_len, sets * input_len);
                match self.score {
                    Score::Value => chooser.arrange(planes, &mut scores, |x| x),
                    Score::Closeness(target) => {
                        let target = A::from_f64(target);
                        let closeness = |x| if x > target { target - x } else { x - target };
                        chooser.arrange(planes, &mut scores, closeness);
                    }
                    Score::LowChannelSum => {
                        // This room is free until the winners are chosen.
                        let total = &mut chosen.scores;
                        planes.clone_into(total);
                        for plane in first * sharing + 1..(first + 1) * sharing {
                            let plane = x.read(plane * input_len, input_len);
                            update!(simd, [total], |plane| ([total + plane], []));
                        }
                        chooser.arrange(total, &mut scores, |sum| A::default() - sum);
                    }
                }
                chooser.choose(simd, sets, &scores, &mut chosen);
                for (winner, &lane) in winners.iter_mut().zip(&chosen.places) {
                    *winner = W::from_lane(lane);
                }
                if let Some(router) = &router {
                    let (source, room) = ((&mut x, first), &mut chosen.scores);
                    router.route_block::<A, W, false>(winners, source, &mut y, room);
                } else {
                    y.append(&chosen.scores[..winners.len()]);
                }
            })
        });
        Ok((y.finish(), winners))
    }

    fn gradient<A: Real, W: Winner>(&self, winners: &[W], grad: &Tensor) -> Result<Storages> {
        let (dy, mut dx, router) =
            (Input::new(grad)?, Output::gradient_of(&self.x)?, Router::new(self));
        let (output_len, per_job, per_block) =
            (self.output_plane(), self.sets_per_job(), self.sets_per_block());
        let writers = dx.split::<A>(per_job * self.sharing() * self.input_plane()).into_iter();
        let jobs = writers.zip(winners.chunks(per_job * output_len)).collect();
        pool::run(self.x.elem_count() * 2, jobs, &|job, (mut dx, winners)| {
            let (mut dy, mut routed) = (dy.reader(), Vec::new());
            for (block, winners) in winners.chunks(per_block * output_len).enumerate() {
                let source = (&mut dy, job * per_job + block * per_block);
                router.route_block::<A, W, true>(winners, source, &mut dx, &mut routed);
            }
        });
        Ok(vec![Some(dx.finish())])
    }
}
