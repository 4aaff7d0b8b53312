use candle_core::{Result, Storage};

use super::{Nll, Reduction};
use crate::autograd::{CpuKernel, Storages, Upstream};
use crate::cpu::{BLOCK, Input, JOB, Output, Real, pool, storage_from, values};

impl<A: Real> CpuKernel<A> for Nll {
    /// The position of each class that is not ignored.
    type Saved = Vec<usize>;

    fn forward(&self) -> Result<(Storage, Vec<usize>)> {
        let (x, classes) = (Input::new(&self.x)?, self.classes.resolve_on_host()?);
        let position = |(row, class)| Some(row * self.classes.bound + usize::try_from(class).ok()?);
        let positions: Vec<usize> = classes.into_iter().enumerate().filter_map(position).collect();
        let mut x = x.reader::<A>();
        let total = positions.iter().fold(0.0, |total, &at| total - x.read(at, 1)[0].to_f64());
        let loss = total * Reduction::Mean.scale(positions.len() as f64);
        Ok((storage_from(self.x.dtype(), [loss]), positions))
    }

    fn backward(&self, positions: &Vec<usize>, grad: &Upstream) -> Result<Storages> {
        let (mut dx, len) = (Output::gradient_of(&self.x)?, self.x.elem_count());
        let hit =
            A::from_f64(-values::<f64>(grad)?[0] * Reduction::Mean.scale(positions.len() as f64));
        pool::run(len, dx.split::<A>(JOB), &|job, mut dx| {
            let (mut block, end) = (Vec::new(), len.min((job + 1) * JOB));
            let mut hits =
                positions[positions.partition_point(|&at| at < job * JOB)..].iter().peekable();
            for start in (job * JOB..end).step_by(BLOCK) {
                block.clear();
                block.resize(BLOCK.min(end - start), A::default());
                while let Some(at) = hits.next_if(|&&at| at < start + block.len()) {
                    block[at - start] = hit;
                }
                dx.append(&block);
            }
        });
        Ok(vec![dx.finish_optional()])
    }
}
