//! A whole batch of packed sequences as one op, in the compute type.
//!
//! Forward multiplies all inputs at once, and then goes through the steps. It keeps the gates, h, and one more value
//! for each unit. Backward goes back through a few steps at a time, and multiplies out their share of the weights'
//! gradients while that of their gates is still in the cache.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use super::packing::Steps;
use super::sweep::{Flow, Sweep};
use super::{Cell, Recurrence, cpu};
use crate::autograd::{Gradient, Gradients, Recording};
use crate::primitives::matmul::{product, product_over, summing_row};
use crate::primitives::{require_room, untracked, update, zeros};

/// The rows that backward takes at a time, on the CPU and on a GPU. With more, the CPU's sums for the weights would be
/// less accurate than PyTorch's, which takes one step at a time.
const CHUNK_ROWS: [usize; 2] = [64, 16384];

/// The list of states, for each part of a state.
pub(super) fn run(
    layer: Recurrence,
    steps: &Steps,
    x: &Tensor,
    initial: &[Tensor],
) -> Result<Vec<Tensor>> {
    let (cell, hidden, dtype, device) = (layer.cell, layer.hidden_size(), x.dtype(), x.device());
    let width = cell.gates() * hidden;
    let or_zeros =
        |bias: &Option<Tensor>| bias.clone().map_or_else(|| zeros(&[width], dtype, device), Ok);
    let biases = [or_zeros(&layer.biases[0])?, or_zeros(&layer.biases[1])?];
    let inputs: Vec<&Tensor> =
        [x].into_iter().chain(&layer.weights).chain(&biases).chain(initial).collect();
    let recording = Recording::begin(cell.check().0, &inputs)?;

    let (x, [w_ih, w_hh]) = (x.detach(), layer.weights.each_ref().map(Tensor::detach));
    let rows = x.dims()[0];
    let list = || zeros(&[steps.batch + rows, hidden], dtype, device);
    let lists = [list()?, list()?];
    let gates = recording.forward(|| {
        for (list, part) in lists.iter().zip(initial).filter(|_| steps.batch > 0) {
            list.slice_set(&part.detach(), 0, 0)?;
        }
        if rows == 0 {
            return zeros(&[0, width], dtype, device);
        }
        // The CPU copies the weight into panels.
        require_room(2 * w_hh.elem_count(), dtype, device)?;
        let gates = untracked(product(&x, &w_ih.t()?, Some(&biases[0]), dtype)?, (rows, width));
        let [states, seconds] = &lists;
        Sweep { cell, steps, hidden, weight: &w_hh, gates: &gates, states, seconds }
            .forward(&biases[1])?;
        Ok(gates)
    })?;

    let (steps, wanted) = (steps.clone(), recording.wanted.clone());
    let outputs = lists[..initial.len()].to_vec();
    // Each of x and its weight is read only for the other's gradient.
    let only_if = |is_read: bool, tensor: &Tensor| {
        if is_read { Ok(tensor.clone()) } else { zeros(&[0, tensor.dims()[1]], dtype, device) }
    };
    let [states, seconds] = lists;
    let saved =
        vec![only_if(wanted[1], &x)?, only_if(wanted[0], &w_ih)?, w_hh, gates, states, seconds];
    recording.finish(outputs, saved, move |saved, gradients| {
        let [x, w_ih, weight, gates, states, seconds] = saved else {
            unreachable!("those were saved")
        };
        Sweep { cell, steps: &steps, hidden, weight, gates, states, seconds }.gradients(
            [x, w_ih],
            &wanted,
            gradients,
        )
    })
}

impl Sweep<'_> {
    fn forward(&self, bias: &Tensor) -> Result<()> {
        match self.gates.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(device) => {
                super::cuda::forward(&crate::cuda::Gpu::new(device)?, self, bias)
            }
            _ if self.gates.dtype() == DType::F64 => cpu::forward::<f64>(self, bias),
            _ => cpu::forward::<f32>(self, bias),
        }
    }

    /// Goes back through `chunks` of steps, and calls `after` each.
    fn backward(
        &self,
        flow: &Flow,
        chunks: &[Range<usize>],
        after: &mut dyn FnMut(Range<usize>) -> Result<()>,
    ) -> Result<()> {
        match self.gates.device() {
            _ if chunks.is_empty() => Ok(()),
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(device) => {
                super::cuda::backward(&crate::cuda::Gpu::new(device)?, self, flow, chunks, after)
            }
            _ if self.gates.dtype() == DType::F64 => {
                cpu::backward::<f64>(self, flow, chunks, after)
            }
            _ => cpu::backward::<f32>(self, flow, chunks, after),
        }
    }

    /// Runs of steps, from the last on.
    fn chunks(&self) -> Vec<Range<usize>> {
        let most = CHUNK_ROWS[usize::from(!self.gates.device().is_cpu())];
        let mut chunks: Vec<Range<usize>> = Vec::new();
        for step in (0..self.steps.count()).rev() {
            match chunks.last_mut() {
                Some(chunk) if self.steps.rows(step..chunk.end).len() <= most => chunk.start = step,
                _ => chunks.push(step..step + 1),
            }
        }
        chunks
    }

    /// Those of x, the two weights, the two biases and the initial state.
    fn gradients(
        &self,
        [x, w_ih]: [&Tensor; 2],
        wanted: &[bool],
        upstream: Gradients,
    ) -> Result<Gradients> {
        let (steps, hidden, width, features) = (self.steps, self.hidden, self.width(), x.dims()[1]);
        let (dtype, chunks) = (self.gates.dtype(), self.chunks());
        let room = |dims: &[usize]| zeros(dims, dtype, self.gates.device());
        require_room(2 * self.weight.elem_count(), dtype, self.gates.device())?;
        let mut given = [None, None];
        for (given, gradient) in given.iter_mut().zip(upstream) {
            *given = gradient.map(|gradient| gradient.into_tensor()?.contiguous()).transpose()?;
        }
        let most_rows =
            chunks.iter().map(|chunk| steps.rows(chunk.clone()).len()).max().unwrap_or(0);
        let flow = Flow {
            given,
            carried: [room(&[steps.batch, hidden])?, room(&[steps.batch, hidden])?],
            of_inputs: room(&[most_rows, width])?,
            of_states: (self.cell == Cell::Gru).then(|| room(&[most_rows, width])).transpose()?,
        };
        let shapes: [&[usize]; 5] = [
            &[self.gates.dims()[0], features],
            &[width, features],
            &[width, hidden],
            &[width],
            &[width],
        ];
        let totals = shapes
            .iter()
            .zip(wanted)
            .map(|(dims, is_wanted)| is_wanted.then(|| room(dims)).transpose());
        let mut totals = totals.collect::<Result<Vec<Option<Tensor>>>>()?;

        self.backward(&flow, &chunks, &mut |chunk| {
            let rows = steps.rows(chunk.clone());
            let da = flow.of_inputs.narrow(0, 0, rows.len())?;
            let db = flow.of_states.as_ref().unwrap_or(&flow.of_inputs).narrow(0, 0, rows.len())?;
            for (position, total) in totals.iter().enumerate() {
                let Some(total) = total else { continue };
                match position {
                    0 => total.slice_set(
                        &untracked(product(&da, w_ih, None, dtype)?, (rows.len(), features)),
                        0,
                        rows.start,
                    ),
                    1 => product_over(total, &da.t()?, &x.narrow(0, rows.start, rows.len())?, true),
                    2 => product_over(
                        total,
                        &db.t()?,
                        &steps.previous_states(self.states, chunk.clone())?,
                        true,
                    ),
                    3 => product_over(total, &summing_row(&da)?, &da, true),
                    _ => product_over(total, &summing_row(&db)?, &db, true),
                }?;
            }
            Ok(())
        })?;

        for (carried, given) in flow.carried.into_iter().zip(flow.given) {
            if let Some(given) = given.filter(|_| steps.batch > 0) {
                update::add_into(&carried, &given.narrow(0, 0, steps.batch)?)?;
            }
            totals.push(Some(carried));
        }
        Ok(totals.into_iter().map(|total| total.map(Gradient::fresh)).collect())
    }
}
