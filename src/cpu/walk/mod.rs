//! Runs a kernel over every fiber of a tensor, in parallel, a cache-sized block at a time.

mod column_sums;
#[allow(unsafe_code)]
mod slices;
#[allow(unsafe_code)]
mod strip;
#[allow(unsafe_code)]
pub(crate) mod sweep;

use std::ops::Range;
use std::sync::Mutex;

use candle_core::DType;
use candle_core::backend::BackendStorage;

pub(crate) use column_sums::ColumnSums;
pub(crate) use strip::Strip;
use strip::{Block, Neighbours, transpose};

use super::buffer::{Input, Output, Scratch, Writer};
use super::simd::intrinsics::AHEAD_BYTES;
use super::simd::{Real, Stored};
use super::{BLOCK, JOB, fits_cache, pool};
use crate::base::{Fibers, compute_dtype, lock};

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

    /// The [`step`](Strip::step) of this walk.
    pub fn step<T: Stored>(&self) -> usize {
        let Fibers { len, inner, .. } = self.fibers;
        // A few long fibers would leave most lanes empty, and their copies several times too large.
        if inner == 1 || 2 * inner < T::LANES && len >= 2 * T::LANES { 1 } else { T::LANES }
    }

    /// The dtype in which to read strips of such tensors. Copied strips are best widened on the way.
    pub fn strip_dtype(&self, dtype: DType) -> DType {
        if self.fibers.inner == 1 { dtype } else { compute_dtype(dtype) }
    }

    /// A bound on the bytes that the threads hold in copies of one input or output of `dtype`.
    pub fn copy_memory(&self, dtype: DType) -> usize {
        let (Fibers { outer, len, inner }, wide) = (self.fibers, compute_dtype(dtype));
        let (step, [_, width]) = match wide {
            DType::F64 => (self.step::<f64>(), self.job_shape::<f64>()),
            _ => (self.step::<f32>(), self.job_shape::<f32>()),
        };
        let copies = usize::from(inner > 1) + usize::from(wide != dtype);
        let threads = pool::threads_for(outer * inner.div_ceil(width), outer * len * inner);
        threads * copies * len * width.next_multiple_of(step) * wide.size_in_bytes()
    }

    /// Whether this walk can read an input [under its output](Input::under_first_output), and that is
    /// worth a copy of each block.
    pub fn gains_by_overwriting(&self) -> bool {
        let Fibers { outer, len, inner } = self.fibers;
        inner == 1 && len <= JOB && !fits_cache(outer * len)
    }

    pub fn job_count<T: Stored>(&self) -> usize {
        let [outers, width] = self.job_shape::<T>();
        self.fibers.outer.div_ceil(outers) * self.fibers.inner.div_ceil(width)
    }

    /// Returns each job's state, in fiber order.
    pub fn run<T: Stored, State: Default + Send, const I: usize, const O: usize>(
        &self,
        inputs: [&Input; I],
        outputs: [&mut Output; O],
        kernel: impl Fn(Block<'_, T, I>, &mut [Writer<'_, T>; O], &mut State) + Sync,
    ) -> Vec<State> {
        let states: Vec<Mutex<State>> =
            (0..self.job_count::<T>()).map(|_| Mutex::default()).collect();
        let walk = match (self.fibers.inner, self.step::<T>()) {
            (1, _) => Self::by_rows,
            (_, 1) => Self::by_copied_rows,
            _ => Self::by_copied_strips,
        };
        walk(self, &inputs, outputs.into(), &|job, inputs, [first, fibers], writers| {
            let inputs = inputs[..I].try_into().expect("a slice for each input");
            let block =
                Block { inputs, first, fibers, len: self.fibers.len, step: self.step::<T>() };
            kernel(
                block,
                writers.try_into().expect("a writer for each output"),
                &mut lock(&states[job]),
            );
        });
        states.iter().map(|state| std::mem::take(&mut *lock(state))).collect()
    }

    /// How many outer indices and inner ones a job has.
    fn job_shape<T: Stored>(&self) -> [usize; 2] {
        let Fibers { len, inner, .. } = self.fibers;
        let width = (JOB / len).max(1).next_multiple_of(2 * T::LANES).min(inner);
        [if width < inner { 1 } else { self.outers_per_job }, width]
    }

    fn for_each_job<T: Stored>(
        &self,
        outputs: Vec<&mut Output>,
        task: &(dyn Fn(usize, Job<T>) + Sync),
    ) {
        let (Fibers { outer, len, inner }, [outers, width]) = (self.fibers, self.job_shape::<T>());
        let mut writers: Vec<_> = (outputs.into_iter())
            .map(|output| match width < inner {
                true => output.split_columns(len, inner, width).into_iter(),
                false => output.split(outers * len * inner).into_iter(),
            })
            .collect();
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
        pool::run(outer * len * inner, jobs, task);
    }

    fn by_rows<T: Stored>(&self, inputs: &[&Input], outputs: Vec<&mut Output>, kernel: &Kernel<T>) {
        let overwritten = inputs.iter().position(|input| input.is_under_first_output());
        // While a kernel writes one block, it prefetches the next one to copy, if they are short enough.
        let block = if overwritten.is_some() { AHEAD_BYTES / size_of::<T>() } else { BLOCK };
        let (len, rows_per_block) = (self.fibers.len, (block / self.fibers.len).max(1));
        self.for_each_job(outputs, &|job, Job { outers, mut writers, .. }| {
            let mut readers: [_; MAX_INPUTS] =
                std::array::from_fn(|at| Some(inputs.get(at)?.reader()));
            let mut old = overwritten.map(|at| (at, Scratch::new(rows_per_block * len)));
            for first in outers.clone().step_by(rows_per_block) {
                let fibers = rows_per_block.min(outers.end - first);
                let mut slices = readers.each_mut().map(|reader| {
                    reader.as_mut().map_or(&[][..], |reader| reader.read(first * len, fibers * len))
                });
                if let Some((at, old)) = &mut old {
                    writers[0].read_ahead(&mut old[..fibers * len]);
                    slices[*at] = &old[..fibers * len];
                }
                kernel(job, slices, [first, fibers], &mut writers);
            }
        });
    }

    fn by_copied_rows<T: Stored>(
        &self,
        inputs: &[&Input],
        outputs: Vec<&mut Output>,
        kernel: &Kernel<T>,
    ) {
        let Fibers { len, inner, .. } = self.fibers;
        self.for_each_job(outputs, &|job, Job { outers, mut writers, .. }| {
            let mut sources: Vec<_> =
                inputs.iter().map(|input| (input.reader(), Writer::buffer())).collect();
            let mut buffers: Vec<_> = writers.iter().map(|_| Writer::buffer()).collect();
            for outer in outers {
                let mut slices = [&[][..]; MAX_INPUTS];
                for (slice, (input, rows)) in slices.iter_mut().zip(&mut sources) {
                    rows.buffered().clear();
                    if let values @ [_, ..] = input.read(outer * len * inner, len * inner) {
                        transpose(values, len, rows);
                    }
                    *slice = rows.buffered();
                }
                kernel(job, slices, [outer * inner, inner], &mut buffers);
                for (buffer, writer) in buffers.iter_mut().zip(&mut writers) {
                    if writer.is_wanted() {
                        transpose(buffer.buffered(), inner, writer);
                    }
                    buffer.buffered().clear();
                }
            }
        });
    }

    fn by_copied_strips<T: Stored>(
        &self,
        inputs: &[&Input],
        outputs: Vec<&mut Output>,
        kernel: &Kernel<T>,
    ) {
        let read = inputs.iter().filter_map(|input| Some(input.data()?.0.dtype()));
        match read
            .chain(outputs.iter().map(|output| output.dtype))
            .all(|dtype| dtype == DType::BF16)
        {
            true => {
                self.by_copied_strips_of::<T, <T::Real as Real>::Narrow>(inputs, outputs, kernel)
            }
            false => self.by_copied_strips_of::<T, T::Real>(inputs, outputs, kernel),
        }
    }

    /// Copies between tensors that are read as `U` and strips of `T`.
    fn by_copied_strips_of<T: Stored, U: Stored<Real = T::Real>>(
        &self,
        inputs: &[&Input],
        outputs: Vec<&mut Output>,
        kernel: &Kernel<T>,
    ) {
        let Fibers { len, inner, .. } = self.fibers;
        self.for_each_job::<U>(outputs, &|job, Job { outers, columns, mut writers }| {
            let neighbours = Neighbours { len, inner, width: columns.len() };
            let size = len * neighbours.width.next_multiple_of(T::LANES);
            let mut strips: Vec<_> = inputs
                .iter()
                .map(|input| Scratch::new(if input.is_present() { size } else { 0 }))
                .collect();
            let mut buffers: Vec<_> = writers.iter().map(|_| Writer::buffer()).collect();
            buffers.iter_mut().for_each(|buffer| buffer.buffered().reserve(size));
            for outer in outers {
                for (input, strips) in
                    inputs.iter().zip(&mut strips).filter(|(input, _)| input.is_present())
                {
                    neighbours.gather::<T, U>(input, outer * len * inner + columns.start, strips);
                }
                let slices =
                    std::array::from_fn(|at| strips.get(at).map_or(&[][..], |strips| strips));
                kernel(
                    job,
                    slices,
                    [outer * inner + columns.start, neighbours.width],
                    &mut buffers,
                );
                for (buffer, writer) in buffers.iter_mut().zip(&mut writers) {
                    if writer.is_wanted() {
                        neighbours.scatter(buffer.buffered(), writer);
                    }
                    buffer.buffered().clear();
                }
            }
        });
    }
}

const MAX_INPUTS: usize = 3;

/// Takes the job, the inputs, the first fiber and the number of fibers, and the writers.
type Kernel<'a, T> =
    dyn Fn(usize, [&[T]; MAX_INPUTS], [usize; 2], &mut [Writer<'_, T>]) + Sync + 'a;

struct Job<'a, T: Stored> {
    outers: Range<usize>,
    columns: Range<usize>,
    writers: Vec<Writer<'a, T>>,
}
