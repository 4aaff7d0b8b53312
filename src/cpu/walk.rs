//! Runs a kernel over every fiber of a tensor, in parallel, a cache-sized block at a time.
//!
//! Kernels see [`Strip`]s. Along the last dimension a strip is one row, reduced across the lanes
//! of a vector. Along another dimension it is a vector's worth of neighbouring fibers, copied so
//! that each has a lane to itself. A kernel written with the methods of `Strip` serves both.

use std::ops::Range;
use std::sync::Mutex;

use fearless_simd::Simd;

use super::intrinsics::prefetch;
use super::scratch::Scratch;
use super::vector::{Real, Vector};
use super::{BLOCK, Input, JOB, Output, Writer, pool, vectorized};
use crate::op::Fibers;

#[derive(Clone, Copy)]
pub(crate) struct Strip {
    /// The index of the first fiber.
    pub first: usize,
    /// How many fibers the strip holds.
    pub count: usize,
    /// The distance between two elements of one fiber: 1 for a row, else the lane count.
    pub step: usize,
}

impl Strip {
    /// Turns sums by lane into each fiber's sum, in that fiber's lanes.
    #[inline(always)]
    pub fn sum<S: Simd, A: Real>(self, lanes: Vector<S, A>) -> Vector<S, A> {
        if self.step == 1 { Vector::splat(lanes.simd(), lanes.total()) } else { lanes }
    }

    #[inline(always)]
    pub fn max<S: Simd, A: Real>(self, simd: S, values: &[A]) -> Vector<S, A> {
        let lanes = super::sweep::lane_max(simd, values);
        if self.step == 1 { Vector::splat(simd, lanes.largest()) } else { lanes }
    }

    /// This strip's part of a list with one value per fiber.
    #[inline(always)]
    pub fn load<S: Simd, A: Real>(self, simd: S, per_fiber: &[A]) -> Vector<S, A> {
        match self.step {
            1 => Vector::splat(simd, per_fiber[self.first].to_f64()),
            _ => Vector::load(simd, &per_fiber[self.first..][..self.count]),
        }
    }

    /// Appends one value per fiber.
    #[inline(always)]
    pub fn push<S: Simd, A: Real>(self, values: Vector<S, A>, per_fiber: &mut Vec<A>) {
        match self.step {
            1 => per_fiber.push(values.lanes()[0]),
            _ => per_fiber.extend_from_slice(&values.lanes()[..self.count]),
        }
    }
}

/// Consecutive strips of each input. The kernel appends as many values to each writer.
pub(crate) struct Block<'a, A, const I: usize> {
    pub inputs: [&'a [A]; I],
    /// The index of the first fiber.
    pub first: usize,
    fibers: usize,
    len: usize,
    step: usize,
}

impl<'a, A, const I: usize> Block<'a, A, I> {
    #[inline(always)]
    pub fn strips(&self) -> impl Iterator<Item = (Strip, [&'a [A]; I])> + use<'a, A, I> {
        let Self { inputs, first, fibers, len, step } = *self;
        (0..fibers).step_by(step).map(move |at| {
            let strip = Strip { first: first + at, count: step.min(fibers - at), step };
            (strip, inputs.map(|input| input.get(at * len..(at + step) * len).unwrap_or_default()))
        })
    }
}

pub(crate) struct Walk {
    fibers: Fibers,
    outers_per_job: usize,
}

impl Walk {
    pub fn new(fibers: Fibers) -> Self {
        Self { fibers, outers_per_job: (JOB / (fibers.len * fibers.inner)).max(1) }
    }

    pub fn elements(count: usize) -> Self {
        Self::new(Fibers::rows(count, 1))
    }

    /// For kernels that keep a sum per column: jobs have enough rows for those partial sums to be
    /// cheap, and few enough for them to stay accurate.
    pub fn summing_columns(mut self) -> Self {
        self.outers_per_job = self.outers_per_job.max((self.fibers.outer / 16).clamp(8, 256));
        self
    }

    /// The [`Strip::step`] of this walk.
    pub fn step<A: Real>(&self) -> usize {
        if self.fibers.inner == 1 { 1 } else { A::LANES }
    }

    /// Returns each job's state, in fiber order.
    pub fn run<A: Real, State: Default + Send, const I: usize, const O: usize>(
        &self,
        inputs: [&Input; I],
        outputs: [&mut Output; O],
        kernel: impl Fn(Block<'_, A, I>, &mut [Writer<'_, A>; O], &mut State) + Sync,
    ) -> Vec<State> {
        let jobs = self.jobs(outputs.into());
        let states: Vec<Mutex<State>> = jobs.iter().map(|_| Mutex::default()).collect();
        self.run_jobs(&inputs, jobs, &|job, inputs, [first, fibers], writers| {
            let inputs = inputs[..I].try_into().expect("a slice for each input");
            let block =
                Block { inputs, first, fibers, len: self.fibers.len, step: self.step::<A>() };
            kernel(
                block,
                writers.try_into().expect("a writer for each output"),
                &mut pool::lock(&states[job]),
            );
        });
        states.iter().map(|state| std::mem::take(&mut *pool::lock(state))).collect()
    }

    fn jobs<'a, A: Real>(&self, outputs: Vec<&'a mut Output>) -> Vec<Job<'a, A>> {
        let Fibers { outer, len, inner } = self.fibers;
        let width = (JOB / len).max(1).next_multiple_of(2 * A::LANES).min(inner);
        let outers = if width < inner { 1 } else { self.outers_per_job };
        let split = |output: &'a mut Output| {
            if width < inner {
                output.split_columns(len, inner, width)
            } else {
                output.split(outers * len * inner)
            }
        };
        let mut writers: Vec<_> =
            outputs.into_iter().map(|output| split(output).into_iter()).collect();
        let mut jobs = Vec::new();
        for start in (0..outer).step_by(outers) {
            for column in (0..inner).step_by(width) {
                let writers = writers.iter_mut().filter_map(Iterator::next).collect();
                jobs.push(Job {
                    outers: start..outer.min(start + outers),
                    columns: column..inner.min(column + width),
                    writers,
                });
            }
        }
        jobs
    }

    fn run_jobs<A: Real>(&self, inputs: &[&Input], jobs: Vec<Job<A>>, kernel: &Kernel<A>) {
        let Fibers { outer, len, inner } = self.fibers;
        pool::run(outer * len * inner, jobs, &|job, Job { outers, columns, mut writers }| {
            let mut staging: [Vec<A>; MAX_INPUTS] = Default::default();
            if inner == 1 {
                let rows_per_block = (BLOCK / len).max(1);
                for first in outers.clone().step_by(rows_per_block) {
                    let (fibers, mut sources) =
                        (rows_per_block.min(outers.end - first), inputs.iter());
                    let slices = staging.each_mut().map(|staging| {
                        sources
                            .next()
                            .map_or(&[][..], |input| input.read(first * len, fibers * len, staging))
                    });
                    kernel(job, slices, [first, fibers], &mut writers);
                }
                return;
            }
            let panel = Panel { len, inner, width: columns.len() };
            let size = len * panel.width.next_multiple_of(A::LANES);
            let mut strips: Vec<_> = inputs
                .iter()
                .map(|input| Scratch::new(if input.is_present() { size } else { 0 }))
                .collect();
            let mut buffers: Vec<_> = writers.iter().map(|_| Writer::buffer()).collect();
            buffers.iter_mut().for_each(|buffer| buffer.buffered().reserve(size));
            for outer in outers {
                for (input, strips) in inputs.iter().zip(&mut strips) {
                    panel.gather(input, outer * len * inner + columns.start, strips);
                }
                let slices =
                    std::array::from_fn(|at| strips.get(at).map_or(&[][..], |strips| strips));
                kernel(job, slices, [outer * inner + columns.start, panel.width], &mut buffers);
                for (buffer, writer) in buffers.iter_mut().zip(&mut writers) {
                    panel.scatter(buffer.buffered(), writer);
                }
            }
        });
    }
}

const MAX_INPUTS: usize = 3;
/// Rows of a panel that are copied side by side.
const BAND: usize = 4;

/// Takes the job, the inputs, the first fiber and the number of fibers, and the writers.
type Kernel<'a, A> =
    dyn Fn(usize, [&[A]; MAX_INPUTS], [usize; 2], &mut [Writer<'_, A>]) + Sync + 'a;

struct Job<'a, A> {
    outers: Range<usize>,
    columns: Range<usize>,
    writers: Vec<Writer<'a, A>>,
}

/// `width` neighbouring fibers whose elements lie `inner` apart.
struct Panel {
    len: usize,
    inner: usize,
    width: usize,
}

impl Panel {
    fn gather<A: Real>(&self, input: &Input, start: usize, strips: &mut [A]) {
        if !input.is_present() {
            return;
        }
        let mut staging: [Vec<A>; BAND] = Default::default();
        for first in (0..self.len).step_by(BAND) {
            let (count, mut next) = (BAND.min(self.len - first), first..self.len);
            let rows = staging.each_mut().map(|staging| {
                next.next().map_or(&[][..], |at| {
                    input.read::<A>(start + at * self.inner, self.width, staging)
                })
            });
            vectorized!(|simd| for column in (0..self.width).step_by(A::LANES) {
                let to = &mut strips[column * self.len + first * A::LANES..][..count * A::LANES];
                for (row, to) in rows.iter().zip(to.chunks_exact_mut(A::LANES)) {
                    prefetch(row.as_ptr().wrapping_add(column + BAND * self.inner));
                    Vector::load(simd, &row[column..]).store(to);
                }
            })
        }
    }

    fn scatter<A: Real>(&self, strips: &mut Vec<A>, writer: &mut Writer<'_, A>) {
        if writer.is_wanted() {
            let padded = self.width.next_multiple_of(A::LANES);
            let mut rows = Scratch::new(BAND * padded);
            for first in (0..self.len).step_by(BAND) {
                let count = BAND.min(self.len - first);
                let ahead = writer.address();
                vectorized!(|simd| for column in (0..self.width).step_by(A::LANES) {
                    let from = &strips[column * self.len + first * A::LANES..][..count * A::LANES];
                    for (at, from) in from.chunks_exact(A::LANES).enumerate() {
                        prefetch(ahead.0.wrapping_add((at * self.inner + column) * ahead.1));
                        Vector::load_whole(simd, from).store(&mut rows[at * padded + column..]);
                    }
                });
                rows.chunks(padded).take(count).for_each(|row| writer.append(&row[..self.width]));
            }
        }
        strips.clear();
    }
}

/// Adds the jobs' column sums in job order.
pub(crate) fn add_partials<'a, A: Real>(
    columns: usize,
    partials: impl Iterator<Item = &'a Vec<A>>,
) -> Vec<f64> {
    let mut totals = vec![0.0; columns];
    for partial in partials {
        for (total, value) in totals.iter_mut().zip(partial) {
            *total += value.to_f64();
        }
    }
    totals
}
