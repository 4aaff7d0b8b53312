use candle_core::{Result, Storage, Tensor};

use super::Exchange;
use crate::autograd::{CpuKernel, Storages, Upstream};
use crate::cpu::{
    BLOCK, Input, JOB, Output, Real, Rows, Scratch, Stored, even_part, map, pool, vectorized,
    with_stored,
};

impl<A: Real> CpuKernel<A> for Exchange {
    type Saved = ();

    fn forward(&self) -> Result<(Storage, ())> {
        Ok((exchange::<A>(&self.x, self.axes)?, ()))
    }

    fn backward(&self, _: &(), grad: &Upstream) -> Result<Storages> {
        Ok(vec![Some(exchange::<A>(grad, self.exchanged_axes())?)])
    }
}

fn exchange<A: Real>(x: &Tensor, axes: [usize; 4]) -> Result<Storage> {
    match axes {
        [_, rows, columns, 1] if rows.min(columns) >= 4 && rows * columns >= BLOCK => {
            transpose::<A>(x, rows, columns)
        }
        _ => with_stored!(x.dtype(), self::exchange_as::<A, _>(x, axes)),
    }
}

/// Transposes matrices, through a copy of each job's rectangle that stays in the cache.
fn transpose<A: Real>(x: &Tensor, rows: usize, columns: usize) -> Result<Storage> {
    let (input, mut y) = (Input::new(x)?, Output::like(x)?);
    let height = even_part(rows, (JOB / columns).max(128));
    let width = even_part(columns, JOB / height);
    let cuts = |len: usize, part: usize| -> Vec<usize> {
        (0..len).step_by(part).map(|first| part.min(len - first)).collect()
    };
    let (heights, widths) = (cuts(rows, height), cuts(columns, width));
    pool::run(x.elem_count(), y.split_grid::<A>(&widths, &heights), &|job, mut y| {
        let (down, across) = (job % heights.len(), job / heights.len() % widths.len());
        let (count, len, sample) =
            (heights[down], widths[across], job / heights.len() / widths.len());
        let corner = (sample * rows + down * height) * columns + across * width;
        let (stride, pitch) = (len.next_multiple_of(A::LANES), count.next_multiple_of(A::LANES));
        let (mut x, mut copy) = (input.reader::<A>(), Scratch::<A>::new(count * stride));
        for (row, to) in copy.chunks_exact_mut(stride).enumerate() {
            to[..len].copy_from_slice(x.read(corner + row * columns, len));
        }
        let mut lines = Scratch::<A>::new(stride * pitch);
        Rows { data: &copy, count, len: stride, stride }.transpose(&mut lines, pitch);
        lines.chunks_exact(pitch).take(len).for_each(|line| y.append(&line[..count]));
    });
    Ok(y.finish())
}

/// A job takes a rectangle of the two middle axes, so that it reads and writes long runs.
fn exchange_as<A: Real, T: Stored<Real = A>>(
    x: &Tensor,
    [batch, first, second, dim]: [usize; 4],
) -> Result<Storage> {
    let (input, mut y) = (Input::new(x)?, Output::like(x)?);
    // A line of the output is the `first` rows that share b and j. If those are the longer side, a job
    // takes part of every line of a sample, and otherwise some whole lines.
    let by_parts = first > second && first * second * dim > JOB;
    let (lines, rows) = if by_parts {
        (second, JOB.div_ceil(second * dim))
    } else {
        (JOB.div_ceil(first * dim), first)
    };
    let writers = match by_parts {
        true => y.split_columns::<T>(lines, first * dim, rows * dim),
        false => y.split::<T>(lines * first * dim),
    };
    pool::run(x.elem_count(), writers, &|job, mut y| {
        let (y, mut x, parts) = (&mut y, input.reader::<T>(), first.div_ceil(rows));
        let (first_line, first_row) = (job / parts * lines, job % parts * rows);
        vectorized!(|simd| for line in (first_line..batch * second).take(lines) {
            let start = (line / second * first * second + line % second) * dim;
            for row in (first_row..first).take(rows) {
                let at = start + row * second * dim;
                // What the next line reads.
                x.prefetch(at + dim, dim.min(BLOCK));
                let x = x.read(at, dim);
                map!(simd, [y], |x| [x]);
            }
        })
    });
    Ok(y.finish())
}
