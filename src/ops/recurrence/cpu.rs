//! The steps on the CPU. Sequences do not depend on each other, so each thread takes some of them through all steps,
//! and never waits for another. A batch that is too small for that shares out each step's product instead.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::Cell;
use super::cells::{gru_backward, gru_forward, lstm_backward, lstm_forward};
use super::packing::Steps;
use super::sweep::{Flow, Sweep};
use crate::cpu::{Input, Matrix, PRODUCTS_PER_ELEMENT, Packed, Real, Scratch, pool, values, wide};
use crate::primitives::in_place;

/// With fewer, a thread would wait for the weight to come from memory.
const LEAST_SEQUENCES: usize = 8;

/// Ranges of the sorted batch with about as many rows each, and the work of all. They change no bit of a result.
fn parts(sweep: &Sweep, steps: Range<usize>) -> (Vec<Range<usize>>, usize) {
    let Sweep { steps: all, hidden, .. } = *sweep;
    let (going, rows) = (all.size(steps.start), all.rows(steps.clone()).len());
    let per_row = hidden * sweep.width() / PRODUCTS_PER_ELEMENT + sweep.width();
    let work = rows.saturating_mul(per_row);
    let threads = pool::threads_for(usize::MAX, work);
    let can_share_a_step = pool::threads_for(usize::MAX, going.saturating_mul(per_row)) > 1;
    let count = match going / LEAST_SEQUENCES {
        most if most < threads && can_share_a_step => 1,
        most => most.clamp(1, threads),
    };
    let rows_before =
        |rank: usize| -> usize { steps.clone().map(|step| all.size(step).min(rank)).sum() };
    let ranks: Vec<usize> = (0..=going).collect();
    let bound =
        |part: usize| ranks.partition_point(|&rank| rows_before(rank) * count < rows * part);
    ((0..count).map(|part| bound(part)..bound(part + 1)).collect(), work)
}

/// Cuts rows of `width` values, which come in groups of these `sizes`, into a list of groups for each part.
fn split<'a, A>(
    mut values: &'a mut [A],
    width: usize,
    sizes: &[usize],
    parts: &[Range<usize>],
) -> Vec<Vec<&'a mut [A]>> {
    let mut lists: Vec<Vec<&mut [A]>> = parts.iter().map(|_| Vec::new()).collect();
    for &size in sizes {
        let mut group = values.split_off_mut(..size * width).expect("the tensor has all rows");
        for (list, part) in lists.iter_mut().zip(parts) {
            let rows = part.end.min(size).saturating_sub(part.start);
            list.push(group.split_off_mut(..rows * width).expect("the parts follow each other"));
        }
    }
    lists
}

fn sizes_of(all: &Steps, steps: Range<usize>) -> Vec<usize> {
    steps.map(|step| all.size(step)).collect()
}

/// Lends `change` the values of several tensors that nothing else uses.
fn changing<A: Real>(
    tensors: &[&Tensor],
    lent: Vec<&mut [A]>,
    change: &mut dyn FnMut(Vec<&mut [A]>),
) -> Result<()> {
    let Some((first, rest)) = tensors.split_first() else {
        change(lent);
        return Ok(());
    };
    in_place(first, |storage| {
        let mut lent: Vec<&mut [A]> = lent.into_iter().collect();
        lent.push(wide::<A>(storage.on_cpu()));
        changing(rest, lent, change)
    })
}

fn packed<A: Real>(sweep: &Sweep, transposes: bool) -> Result<Packed<A>> {
    let weight = Input::new(sweep.weight)?;
    let values = weight.read_all::<A>(sweep.weight.elem_count())?;
    let matrix = Matrix::new(&values, sweep.width(), sweep.hidden);
    Ok(Packed::new(if transposes { matrix.t() } else { matrix }))
}

pub(super) fn forward<A: Real>(sweep: &Sweep, bias: &Tensor) -> Result<()> {
    let (Sweep { cell, steps, hidden, .. }, width) = (sweep, sweep.width());
    let (weight, bias, hidden) = (packed::<A>(sweep, true)?, values::<A>(bias)?, *hidden);
    let ((parts, work), sizes) =
        (parts(sweep, 0..steps.count()), sizes_of(steps, 0..steps.count()));
    let list_sizes = [&[steps.batch], &sizes[..]].concat();
    changing::<A>(&[sweep.gates, sweep.states, sweep.seconds], Vec::new(), &mut |lent| {
        let Ok([gates, states, seconds]) = <[_; 3]>::try_from(lent) else {
            unreachable!("three were lent")
        };
        let [states, seconds] =
            [states, seconds].map(|list| split(list, hidden, &list_sizes, &parts));
        let lists = split(gates, width, &sizes, &parts).into_iter().zip(states).zip(seconds);
        let jobs = lists.map(|((gates, states), seconds)| [gates, states, seconds]).collect();
        pool::run(work, jobs, &|_, [gates, mut states, mut seconds]: [Vec<&mut [A]>; 3]| {
            let mut from_states = Scratch::<A>::new(gates[0].len());
            for (step, gates) in
                gates.into_iter().enumerate().take_while(|(_, gates)| !gates.is_empty())
            {
                let ([h, next_h], [second, next_second]) =
                    (around(&mut states, step), around(&mut seconds, step));
                weight.multiply(&h[..next_h.len()], Some(&bias), &mut from_states);
                for (row, (gates, b)) in
                    gates.chunks_mut(width).zip(from_states.chunks(width)).enumerate()
                {
                    let units = row * hidden..(row + 1) * hidden;
                    let next = [&mut next_h[units.clone()], &mut next_second[units.clone()]];
                    match cell {
                        Cell::Lstm => lstm_forward(gates, b, &second[units], next),
                        Cell::Gru => gru_forward(gates, b, &h[units], next),
                    }
                }
            }
        });
    })
}

/// The states before and after a step.
fn around<'a, A>(list: &'a mut [&mut [A]], step: usize) -> [&'a mut [A]; 2] {
    let [before, after] =
        list.get_disjoint_mut([step, step + 1]).expect("the list has the initial state too");
    [before, after]
}

pub(super) fn backward<A: Real>(
    sweep: &Sweep,
    flow: &Flow,
    chunks: &[Range<usize>],
    after: &mut dyn FnMut(Range<usize>) -> Result<()>,
) -> Result<()> {
    let weight = packed::<A>(sweep, false)?;
    let written: Vec<&Tensor> =
        flow.carried.iter().chain([&flow.of_inputs]).chain(&flow.of_states).collect();
    for chunk in chunks {
        let [h, c] = flow.given.each_ref().map(Option::as_ref);
        let tensors = [Some(sweep.gates), Some(sweep.states), Some(sweep.seconds), h, c];
        let inputs =
            tensors.iter().map(|&tensor| Input::optional(tensor)).collect::<Result<Vec<_>>>()?;
        let mut readers: Vec<_> = inputs.iter().map(Input::reader::<A>).collect();
        let mut read = readers
            .iter_mut()
            .zip(tensors)
            .map(|(reader, tensor)| reader.read(0, tensor.map_or(0, Tensor::elem_count)));
        let [gates, states, seconds, given_h, given_c] =
            [(); 5].map(|()| read.next().unwrap_or_default());
        let back =
            Back { sweep, weight: &weight, gates, states, seconds, given: [given_h, given_c] };
        changing::<A>(&written, Vec::new(), &mut |lent| back.through(chunk.clone(), lent))?;
        after(chunk.clone())?;
    }
    Ok(())
}

/// What backward reads. A gradient that was not given is empty.
struct Back<'a, A: Real> {
    sweep: &'a Sweep<'a>,
    weight: &'a Packed<A>,
    gates: &'a [A],
    states: &'a [A],
    seconds: &'a [A],
    given: [&'a [A]; 2],
}

/// What one thread writes: the carried gradients of its sequences, and those of their gates for each step.
struct Part<'a, A> {
    carried: [&'a mut [A]; 2],
    of_inputs: Vec<&'a mut [A]>,
    of_states: Option<Vec<&'a mut [A]>>,
}

impl<A: Real> Back<'_, A> {
    /// `written` has the tensors of the [`Flow`].
    fn through(&self, steps: Range<usize>, written: Vec<&mut [A]>) {
        let Sweep { steps: all, hidden, .. } = *self.sweep;
        let ((parts, work), sizes) =
            (parts(self.sweep, steps.clone()), sizes_of(all, steps.clone()));
        let mut lists = written
            .into_iter()
            .enumerate()
            .map(|(at, values)| match at {
                0 | 1 => split(values, hidden, &[all.batch], &parts).into_iter(),
                _ => split(values, self.sweep.width(), &sizes, &parts).into_iter(),
            })
            .collect::<Vec<_>>();
        let mut next_part = || {
            let mut own = lists.iter_mut().filter_map(Iterator::next);
            let carried = [own.next()?.pop()?, own.next()?.pop()?];
            Some(Part { carried, of_inputs: own.next()?, of_states: own.next() })
        };
        pool::run(
            work,
            std::iter::from_fn(&mut next_part).collect(),
            &|index, mut part: Part<A>| {
                for step in steps.clone().rev() {
                    self.step(step, step - steps.start, parts[index].start, &mut part);
                }
            },
        );
    }

    /// Takes the sequences from `first` on back through one step, which is at `place` in the part's lists.
    fn step(&self, step: usize, place: usize, first: usize, part: &mut Part<A>) {
        let (Sweep { steps, hidden, .. }, width) = (self.sweep, self.sweep.width());
        let (hidden, rows) = (*hidden, part.of_inputs[place].len() / width);
        let [before, after] =
            [step, step + 1].map(|taken| (steps.states_after(taken) + first) * hidden);
        for (carried, given) in part
            .carried
            .iter_mut()
            .zip(self.given)
            .filter(|(_, given)| rows > 0 && !given.is_empty())
        {
            carried
                .iter_mut()
                .zip(&given[after..][..rows * hidden])
                .for_each(|(carried, &given)| *carried += given);
        }
        for row in 0..rows {
            let gates =
                &self.gates[(steps.rows(step..step + 1).start + first + row) * width..][..width];
            let units = |start: usize| start + row * hidden..start + (row + 1) * hidden;
            let [dh, dc] = part.carried.each_mut().map(|carried| &mut carried[units(0)]);
            let (da, second) =
                (&mut part.of_inputs[place][row * width..][..width], &self.seconds[units(after)]);
            match &mut part.of_states {
                None => lstm_backward(gates, [&self.seconds[units(before)], second], [dh, dc], da),
                Some(db) => gru_backward(
                    gates,
                    [&self.states[units(before)], second],
                    dh,
                    [da, &mut db[place][row * width..][..width]],
                ),
            }
        }
        if rows > 0 {
            let db = &part.of_states.as_ref().unwrap_or(&part.of_inputs)[place];
            self.weight.multiply(db, None, part.carried[0]);
        }
    }
}
