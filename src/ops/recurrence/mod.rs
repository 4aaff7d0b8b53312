//! LSTM and GRU layers. With a = x wᵢᵀ + bᵢ and b = h wₕᵀ + bₕ, cut into one part for each gate:
//!
//! ```text
//! LSTM   i, f, o = σ(a + b)    g = tanh(a + b)        c' = f c + i g     h' = o tanh c'
//! GRU    r, z = σ(a + b)       n = tanh(a + r b)      h' = n + z (h - n)
//! ```

mod cells;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod packing;
mod sequence;
mod sweep;

use candle_core::{DType, Result, Tensor};
use packing::{Packing, Steps, split_by_step};

use super::add::add;
use super::cast::{cast_up, to_dtype};
use super::linear::linear;
use crate::autograd::keeps_gradient_graphs;
use crate::base::{Check, has_kernels, require};
use crate::fuse::Builtin;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cell {
    Lstm,
    Gru,
}

impl Cell {
    pub fn check(self) -> Check {
        Check(if self == Self::Lstm { "lstm" } else { "gru" })
    }

    pub fn gates(self) -> usize {
        if self == Self::Lstm { 4 } else { 3 }
    }
}

/// One layer in one direction. A state is a list of tensors: h, and for an LSTM then c.
#[derive(Clone, Debug)]
pub(crate) struct Recurrence {
    pub cell: Cell,
    /// For the input, and for h.
    pub weights: [Tensor; 2],
    pub biases: [Option<Tensor>; 2],
}

/// Every state of a batch of sequences.
pub(crate) struct Trajectory {
    packing: Packing,
    /// A list of states for each part of one. They are in the compute type.
    states: Vec<Tensor>,
    dtype: DType,
}

impl Recurrence {
    pub fn hidden_size(&self) -> usize {
        self.weights[1].dims()[1]
    }

    fn require_sound(&self, input: &Tensor, rank: usize, state: &[&Tensor]) -> Result<()> {
        let (check, features) = (self.cell.check(), self.weights[0].dims()[1]);
        check.float("input", input)?;
        require!(
            check,
            input.rank() == rank && input.dims()[rank - 1] == features,
            "input has shape {:?}, expected [batch, {}{features}]",
            input.dims(),
            if rank == 3 { "time, " } else { "" }
        );
        for parameter in self.weights.iter().chain(self.biases.iter().flatten()) {
            check.parameter("a weight", parameter, input)?;
        }
        for (name, part) in ["the state's h", "the state's c"].into_iter().zip(state) {
            check.parameter(name, part, input)?;
            check.shape(name, part, &[input.dims()[0], self.hidden_size()])?;
        }
        Ok(())
    }

    /// The state after one step, as two `Linear`s and a fused cell.
    pub fn step(&self, input: &Tensor, state: &[&Tensor]) -> Result<Vec<Tensor>> {
        static LSTM_C: Builtin<4> =
            Builtin::new(|[i, f, g, c]| f.sigmoid() * c + i.sigmoid() * g.tanh());
        static LSTM_H: Builtin<2> = Builtin::new(|[o, c]| o.sigmoid() * c.tanh());
        static GRU_H: Builtin<5> = Builtin::new(|[r, z, a, b, h]| {
            let n = (a + r.sigmoid() * b).tanh();
            n + z.sigmoid() * (h - n)
        });
        self.require_sound(input, 2, state)?;
        let (check, hidden) = (self.cell.check(), self.hidden_size());
        let a = linear(input, &self.weights[0], self.biases[0].as_ref())?;
        let b =
            linear(&to_dtype(state[0], input.dtype())?, &self.weights[1], self.biases[1].as_ref())?;
        let sum = add(&a, &b)?;
        let gate = |all: &Tensor, at: usize| all.narrow(1, at * hidden, hidden);
        let [first, second] = [gate(&sum, 0)?, gate(&sum, 1)?];
        match self.cell {
            Cell::Lstm => {
                let c = LSTM_C.apply(check, [&first, &second, &gate(&sum, 2)?, state[1]], &[])?;
                Ok(vec![LSTM_H.apply(check, [&gate(&sum, 3)?, &c], &[])?, c])
            }
            Cell::Gru => Ok(vec![GRU_H.apply(
                check,
                [&first, &second, &gate(&a, 2)?, &gate(&b, 2)?, state[0]],
                &[],
            )?]),
        }
    }

    /// Runs `[batch, time, features]` from `initial` on. Without `lengths`, all sequences are whole.
    pub fn run(
        &self,
        input: &Tensor,
        initial: &[&Tensor],
        lengths: Option<&[usize]>,
        is_reversed: bool,
    ) -> Result<Trajectory> {
        self.require_sound(input, 3, initial)?;
        let (check, (batch, time, _)) = (self.cell.check(), input.dims3()?);
        require!(
            check,
            batch.saturating_mul(time + 1) < u32::MAX as usize,
            "input has shape {:?}, expected fewer than 2^32 steps in all",
            input.dims()
        );
        let lengths = lengths.map_or_else(|| vec![time; batch], <[usize]>::to_vec);
        require!(
            check,
            lengths.len() == batch,
            "there are {} lengths, expected one for each of {batch} sequences",
            lengths.len()
        );
        let longest = lengths.iter().copied().max().unwrap_or(0);
        require!(
            check,
            longest <= time,
            "a length is {longest}, expected at most the input's {time} steps"
        );

        let packing = Packing::new(lengths, time, is_reversed);
        let x = cast_up(&packing.pack(input)?)?;
        let initial = initial
            .iter()
            .map(|part| cast_up(&packing.sorted(part)?))
            .collect::<Result<Vec<_>>>()?;
        let [first, second] =
            self.biases.each_ref().map(|bias| bias.as_ref().map(cast_up).transpose());
        let wide = Self {
            cell: self.cell,
            weights: [cast_up(&self.weights[0])?, cast_up(&self.weights[1])?],
            biases: [first?, second?],
        };
        let states = match !has_kernels(x.device()) || keeps_gradient_graphs() {
            true => wide.step_by_step(&packing.steps, &x, initial)?,
            false => sequence::run(wide, &packing.steps, &x, &initial)?,
        };
        Ok(Trajectory { packing, states, dtype: input.dtype() })
    }

    /// The composition, for Metal and for second derivatives.
    fn step_by_step(
        &self,
        steps: &Steps,
        x: &Tensor,
        mut state: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let mut lists: Vec<Vec<Tensor>> = state.iter().map(|part| vec![part.clone()]).collect();
        for step in 0..steps.count() {
            let rows = steps.rows(step..step + 1);
            let going = state
                .iter()
                .map(|part| part.narrow(0, 0, rows.len()))
                .collect::<Result<Vec<_>>>()?;
            state = self.step(&x.narrow(0, rows.start, rows.len())?, &Vec::from_iter(&going))?;
            lists.iter_mut().zip(&state).for_each(|(list, part)| list.push(part.clone()));
        }
        lists.iter().map(|list| Tensor::cat(list, 0)).collect()
    }
}

impl Trajectory {
    /// h as `[batch, time, hidden]`, with zeros for the padding.
    pub fn outputs(&self) -> Result<Tensor> {
        to_dtype(&self.packing.unpack(&self.states[0])?, self.dtype)
    }

    /// The state of each sequence after its own last step.
    pub fn last(&self) -> Result<Vec<Tensor>> {
        self.states.iter().map(|list| to_dtype(&self.packing.last(list)?, self.dtype)).collect()
    }

    /// The state after each of `time` steps, if all sequences are whole and go forwards.
    pub fn each_step(&self, time: usize) -> Result<Vec<Vec<Tensor>>> {
        let mut states = vec![Vec::new(); time];
        for list in &self.states {
            let parts =
                split_by_step(&to_dtype(list, self.dtype)?, self.packing.steps.batch, time)?;
            states.iter_mut().zip(parts).for_each(|(state, part)| state.push(part));
        }
        Ok(states)
    }
}
