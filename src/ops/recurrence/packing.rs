//! The order in which a batch of sequences goes through a recurrent layer, and the copies into and out of it.
//!
//! As in PyTorch's `PackedSequence`, the sequences are sorted with the longest first, and the rows of each step follow
//! each other. So no padding is computed or even read. Going backwards only changes which row a step takes.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use crate::autograd::{Gradient, Gradients, Recording, keeps_gradient_graphs};
use crate::base::has_kernels;
use crate::cpu::{Input, JOB, Output, Real, pool};
use crate::primitives::{copy_of, untracked, zeros};

/// The index of a row of zeros.
const BLANK: u32 = u32::MAX;

/// How many sequences are still going at each step.
#[derive(Clone)]
pub(super) struct Steps {
    pub batch: usize,
    /// Where the rows of each step begin, and after them their total.
    starts: Vec<usize>,
}

impl Steps {
    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    /// The packed rows of some steps.
    pub fn rows(&self, steps: Range<usize>) -> Range<usize> {
        self.starts[steps.start]..self.starts[steps.end]
    }

    pub fn size(&self, step: usize) -> usize {
        self.rows(step..step + 1).len()
    }

    /// A list of states has the initial ones, and then one for each packed row. This is where those begin that
    /// have taken so many steps.
    pub fn states_after(&self, steps: usize) -> usize {
        if steps == 0 { 0 } else { self.batch + self.starts[steps - 1] }
    }

    /// The state that each row of some steps starts from.
    pub fn previous_states(&self, states: &Tensor, steps: Range<usize>) -> Result<Tensor> {
        let (first, count) = (self.states_after(steps.start), self.rows(steps.clone()).len());
        let of_step = |step: usize| (self.states_after(step)..).take(self.size(step));
        if of_step(steps.end - 1).last() == Some(first + count - 1) {
            return states.narrow(0, first, count);
        }
        gathered(states, &Vec::from_iter(steps.flat_map(of_step).map(|row| row as u32)))
    }
}

pub(super) struct Packing {
    pub steps: Steps,
    /// The sequences, from the longest on.
    order: Vec<u32>,
    lengths: Vec<usize>,
    time: usize,
    is_reversed: bool,
}

impl Packing {
    /// For sequences that are padded to `time`. All rows and states can be counted in u32.
    pub fn new(lengths: Vec<usize>, time: usize, is_reversed: bool) -> Self {
        let mut order: Vec<u32> = (0..lengths.len() as u32).collect();
        order.sort_unstable_by_key(|&sequence| (time - lengths[sequence as usize], sequence));
        let mut starts = vec![0];
        for step in 0..lengths.iter().copied().max().unwrap_or(0) {
            starts.push(
                starts[step] + order.partition_point(|&sequence| lengths[sequence as usize] > step),
            );
        }
        Self { steps: Steps { batch: lengths.len(), starts }, order, lengths, time, is_reversed }
    }

    /// For each packed row, its row in `[batch * time, ..]`.
    fn sources(&self) -> Vec<u32> {
        let source = |step: usize, sequence: usize| {
            let at = if self.is_reversed { self.lengths[sequence] - 1 - step } else { step };
            (sequence * self.time + at) as u32
        };
        let of_step = |step| {
            self.order[..self.steps.size(step)].iter().map(move |&it| source(step, it as usize))
        };
        (0..self.steps.count()).flat_map(of_step).collect()
    }

    /// The packed rows of `[batch, time, features]`.
    pub fn pack(&self, input: &Tensor) -> Result<Tensor> {
        take_rows(input, self.sources(), &[self.steps.rows(0..self.steps.count()).len()])
    }

    /// `[batch, hidden]`, from the longest sequence on.
    pub fn sorted(&self, state: &Tensor) -> Result<Tensor> {
        take_rows(state, self.order.clone(), &[self.order.len()])
    }

    /// A list of states as `[batch, time, hidden]`, with zeros for the padding.
    pub fn unpack(&self, states: &Tensor) -> Result<Tensor> {
        let mut rows = vec![BLANK; self.steps.batch * self.time];
        for (row, source) in self.sources().into_iter().enumerate() {
            rows[source as usize] = (self.steps.batch + row) as u32;
        }
        take_rows(states, rows, &[self.steps.batch, self.time])
    }

    /// From a list of states, that of each sequence after its own last step.
    pub fn last(&self, states: &Tensor) -> Result<Tensor> {
        let mut rows = vec![BLANK; self.steps.batch];
        for (rank, &sequence) in self.order.iter().enumerate() {
            rows[sequence as usize] =
                (self.steps.states_after(self.lengths[sequence as usize]) + rank) as u32;
        }
        take_rows(states, rows, &[self.steps.batch])
    }
}

/// The states after each of `time` steps, from the list of a batch of whole sequences.
///
/// Each has a storage and a node of its own. A view would keep the whole list alive, and Candle's own backward would pad
/// its gradient to that size.
pub(super) fn split_by_step(list: &Tensor, batch: usize, time: usize) -> Result<Vec<Tensor>> {
    let views = |list: &Tensor| {
        (1..=time).map(|steps| list.narrow(0, steps * batch, batch)).collect::<Result<Vec<_>>>()
    };
    if batch == 0 || keeps_gradient_graphs() {
        return views(list);
    }
    let recording = Recording::begin("split_by_step", &[list])?;
    let copy = |view: &Tensor| Ok(untracked(copy_of(view)?, view.shape()));
    let states = views(&list.detach())?.iter().map(copy).collect::<Result<_>>()?;
    let (dims, dtype, device) = (list.dims().to_vec(), list.dtype(), list.device().clone());
    recording.finish(states, Vec::new(), move |_, gradients| {
        let whole = zeros(&dims, dtype, &device)?;
        for (steps, gradient) in (1..).zip(gradients) {
            if let Some(gradient) = gradient {
                whole.slice_set(&gradient.into_tensor()?.contiguous()?, 0, steps * batch)?;
            }
        }
        Ok(vec![Some(Gradient::fresh(whole))])
    })
}

/// Some rows of `x`, each at most once, with these `leading` dimensions. The gradient is then a copy of the same kind.
fn take_rows(x: &Tensor, rows: Vec<u32>, leading: &[usize]) -> Result<Tensor> {
    let recording = Recording::begin("take_rows", &[x])?;
    let (&width, own_leading) = x.dims().split_last().expect("the op has checked its shapes");
    let taken = recording
        .forward(|| gathered(&x.detach(), &rows)?.reshape([leading, &[width]].concat()))?;
    let own_leading = own_leading.to_vec();
    let backward = move |_: &[Tensor], mut gradients: Gradients| {
        let mut inverse = vec![BLANK; own_leading.iter().product()];
        for (place, &row) in rows.iter().enumerate().filter(|(_, row)| **row != BLANK) {
            inverse[row as usize] = place as u32;
        }
        let gradient = gradients.remove(0).expect("the only output was reached").into_tensor()?;
        Ok(vec![Some(Gradient::fresh(take_rows(&gradient, inverse, &own_leading)?))])
    };
    Ok(recording.finish(vec![taken], Vec::new(), backward)?.remove(0))
}

/// These rows of an untracked tensor, as a matrix.
fn gathered(x: &Tensor, rows: &[u32]) -> Result<Tensor> {
    let width = x.dims()[x.rank() - 1];
    match x.dtype() {
        dtype if rows.is_empty() || x.elem_count() == 0 => {
            zeros(&[rows.len(), width], dtype, x.device())
        }
        _ if !(x.device().is_cpu() && has_kernels(x.device())) => {
            x.contiguous()?.reshape(((), width))?.index_select(&Tensor::new(rows, x.device())?, 0)
        }
        DType::F64 => gathered_on_cpu::<f64>(x, rows, width),
        _ => gathered_on_cpu::<f32>(x, rows, width),
    }
}

fn gathered_on_cpu<A: Real>(x: &Tensor, rows: &[u32], width: usize) -> Result<Tensor> {
    let (input, per_job) = (Input::new(x)?, JOB.div_ceil(width));
    let mut output = Output::new(x.dtype(), rows.len() * width)?;
    pool::run(rows.len() * width, output.split::<A>(per_job * width), &|job, mut writer| {
        let mut reader = input.reader();
        for &row in rows[job * per_job..].iter().take(per_job) {
            match row {
                BLANK => writer.append_zeros(width),
                _ => writer.append_from(&mut reader, row as usize * width, width),
            }
        }
    });
    Ok(untracked(output.finish(), (rows.len(), width)))
}
