use candle_core::{Result, Storage, Tensor};

use crate::base::Fibers;
use crate::cpu::{Input, JOB, Output, Real, Scratch, pool};

/// The fewest neighbouring fibers that are worth a job of their own.
const LEAST_WIDTH: usize = 64;

/// A job has whole fibers: those of several outer indices, or some neighbours of one.
pub(super) struct Jobs {
    outers: usize,
    width: usize,
    pub count: usize,
    /// The elements of one.
    pub len: usize,
}

impl Jobs {
    pub fn new(Fibers { outer, len, inner }: Fibers) -> Self {
        let width = (JOB / len).max(LEAST_WIDTH).min(inner);
        let outers = if width < inner { 1 } else { (JOB / (len * inner)).clamp(1, outer) };
        Self {
            outers,
            width,
            count: outer.div_ceil(outers) * inner.div_ceil(width),
            len: outers * len * width,
        }
    }
}

pub(super) fn scan<A: Real>(x: &Tensor, fibers: Fibers, from_the_end: bool) -> Result<Storage> {
    let (Fibers { outer, len, inner }, jobs) = (fibers, Jobs::new(fibers));
    let (input, mut sums) = (Input::new(x)?, Output::like(x)?);
    let writers = match jobs.width < inner {
        true => sums.split_columns::<A>(len, inner, jobs.width),
        false => sums.split::<A>(jobs.len),
    };
    pool::run(x.elem_count(), writers, &|job, mut writer| {
        let across = inner.div_ceil(jobs.width);
        let (first, column) = (job / across * jobs.outers, job % across * jobs.width);
        let width = jobs.width.min(inner - column);
        let mut values = Scratch::<A>::new(jobs.outers.min(outer - first) * len * width);
        // Whole fibers of all columns lie in one piece.
        let piece = if width == inner { values.len() } else { width };
        let mut reader = input.reader::<A>();
        for (row, values) in values.chunks_mut(piece).enumerate() {
            values.copy_from_slice(reader.read((first * len + row) * inner + column, piece));
        }
        let mut totals = vec![0.0; width];
        for matrix in values.chunks_mut(len * width) {
            add_up(matrix, &mut totals, from_the_end);
        }
        values.chunks(piece).for_each(|values| writer.append(values));
    });
    Ok(sums.finish())
}

/// Replaces each column of `matrix` with its running sums.
fn add_up<A: Real>(matrix: &mut [A], totals: &mut [f64], from_the_end: bool) {
    let add = |total: &mut f64, value: &mut A| {
        *total += value.to_f64();
        *value = A::from_f64(*total);
    };
    // A lone total stays in a register.
    let mut total = 0.0;
    totals.fill(0.0);
    let width = totals.len();
    let mut add_row =
        |row: &mut [A]| totals.iter_mut().zip(row).for_each(|(total, value)| add(total, value));
    match (width, from_the_end) {
        (1, false) => matrix.iter_mut().for_each(|value| add(&mut total, value)),
        (1, true) => matrix.iter_mut().rev().for_each(|value| add(&mut total, value)),
        (_, false) => matrix.chunks_exact_mut(width).for_each(&mut add_row),
        (_, true) => matrix.chunks_exact_mut(width).rev().for_each(&mut add_row),
    }
}
