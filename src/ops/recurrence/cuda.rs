//! The steps on CUDA: a product by cuBLAS and one kernel for each.

use std::ops::Range;

use candle_core::{CudaStorage, Result, Tensor};

use super::Cell;
use super::sweep::{Flow, Sweep};
use crate::cuda::{Gpu, InPlace, Input, Matrices, Module, args, module};
use crate::primitives::{StorageMut, in_place};

static KERNELS: Module = module!("recurrence");

/// The array from this element on.
fn from<'a>(input: &'a Input, start: usize) -> (&'a CudaStorage, usize) {
    (input.data().0, input.data().1 + start)
}

pub(super) fn forward(gpu: &Gpu, sweep: &Sweep, bias: &Tensor) -> Result<()> {
    let (Sweep { cell, steps, hidden, .. }, width) = (sweep, sweep.width());
    let (hidden, dtype) = (*hidden, sweep.gates.dtype());
    let (weight, bias) = (gpu.input(sweep.weight)?, gpu.input(bias)?);
    let [gates, states, seconds] =
        [gpu.input(sweep.gates)?, gpu.input(sweep.states)?, gpu.input(sweep.seconds)?];
    let mut from_states = gpu.buffer(dtype, steps.batch * width)?;
    for step in 0..steps.count() {
        let rows = steps.rows(step..step + 1);
        let [before, after] = [step, step + 1].map(|taken| steps.states_after(taken) * hidden);
        gpu.multiply(
            1,
            (from(&states, before), Matrices::new(rows.len(), hidden)),
            (weight.data(), Matrices::new(width, hidden).t()),
            (&mut from_states, Matrices::new(rows.len(), width)),
            false,
        )?;
        let previous = from(if *cell == Cell::Lstm { &seconds } else { &states }, before);
        let written =
            [from(&gates, rows.start * width), from(&states, after), from(&seconds, after)]
                .map(InPlace);
        let args = args![gpu; *cell == Cell::Lstm, hidden, &from_states, &bias, previous, written];
        gpu.over_span(
            KERNELS.kernel("cell_forward", dtype),
            gpu.span(rows.len() * hidden, 1),
            args,
        )?;
    }
    Ok(())
}

pub(super) fn backward(
    gpu: &Gpu,
    sweep: &Sweep,
    flow: &Flow,
    chunks: &[Range<usize>],
    after: &mut dyn FnMut(Range<usize>) -> Result<()>,
) -> Result<()> {
    for chunk in chunks {
        in_place(&flow.carried[0], |storage| match storage {
            StorageMut::Cuda(dh) => through(gpu, sweep, flow, chunk.clone(), dh),
            StorageMut::Cpu(_) => unreachable!("the op has checked its devices"),
        })?;
        after(chunk.clone())?;
    }
    Ok(())
}

fn through(
    gpu: &Gpu,
    sweep: &Sweep,
    flow: &Flow,
    chunk: Range<usize>,
    dh: &mut CudaStorage,
) -> Result<()> {
    let (Sweep { cell, steps, hidden, .. }, width) = (sweep, sweep.width());
    let (hidden, first_row) = (*hidden, steps.rows(chunk.clone()).start);
    let [gates, states, seconds] =
        [gpu.input(sweep.gates)?, gpu.input(sweep.states)?, gpu.input(sweep.seconds)?];
    let given = [gpu.optional(flow.given[0].as_ref())?, gpu.optional(flow.given[1].as_ref())?];
    let (weight, dc) = (gpu.input(sweep.weight)?, gpu.input(&flow.carried[1])?);
    let (da, db) = (gpu.input(&flow.of_inputs)?, gpu.optional(flow.of_states.as_ref())?);
    for step in chunk.rev() {
        let rows = steps.rows(step..step + 1);
        let [before, after] = [step, step + 1].map(|taken| steps.states_after(taken) * hidden);
        let previous = from(if *cell == Cell::Lstm { &seconds } else { &states }, before);
        let read = [from(&gates, rows.start * width), previous, from(&seconds, after)];
        let given = given.each_ref().map(|given| given.as_ref().map(|given| from(given, after)));
        let start = (rows.start - first_row) * width;
        let written =
            [Some(dc.data()), Some(from(&da, start)), db.as_ref().map(|db| from(db, start))]
                .map(InPlace);
        let args = args![gpu; *cell == Cell::Lstm, hidden, read, given, &mut *dh, written];
        gpu.over_span(
            KERNELS.kernel("cell_backward", sweep.gates.dtype()),
            gpu.span(rows.len() * hidden, 1),
            args,
        )?;
        gpu.multiply(
            1,
            (from(db.as_ref().unwrap_or(&da), start), Matrices::new(rows.len(), width)),
            (weight.data(), Matrices::new(width, hidden)),
            (dh, Matrices::new(rows.len(), hidden)),
            true,
        )?;
    }
    Ok(())
}
