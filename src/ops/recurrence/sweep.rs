//! What each device's steps are given.

use candle_core::Tensor;

use super::Cell;
use super::packing::Steps;

/// What the steps read and write. The tensors are contiguous.
pub(super) struct Sweep<'a> {
    pub cell: Cell,
    pub steps: &'a Steps,
    pub hidden: usize,
    /// That of h.
    pub weight: &'a Tensor,
    /// For each packed row: the input's part of the gates before forward, and the gates after it.
    pub gates: &'a Tensor,
    /// The list of h.
    pub states: &'a Tensor,
    /// The same for an LSTM's c, or for the part of a GRU's n that comes from h.
    pub seconds: &'a Tensor,
}

impl Sweep<'_> {
    pub fn width(&self) -> usize {
        self.cell.gates() * self.hidden
    }
}

/// The gradients that backward carries from step to step.
pub(super) struct Flow {
    /// Those of the lists of h and of c.
    pub given: [Option<Tensor>; 2],
    /// Those of the state before the latest step, as `[batch, hidden]`.
    pub carried: [Tensor; 2],
    /// For the rows of the current steps, those of the input's part of the gates.
    pub of_inputs: Tensor,
    /// The same for the part that comes from h, unless they are equal.
    pub of_states: Option<Tensor>,
}
