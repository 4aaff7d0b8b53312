//! Records an op whose forward and backward work on whole tensors, with any number of outputs.

use candle_core::{Result, Tensor};

use super::adoption::nodes_of;
use super::attach::attach_all;
use super::gradient::Gradients;
use super::seal::Seal;
use crate::base::{Moment, Operand, modes};

/// One call of such an op, from before its forward on.
pub(crate) struct Recording {
    name: &'static str,
    inputs: Vec<Tensor>,
    began: Moment,
    /// For each input, whether its gradient is wanted.
    pub wanted: Vec<bool>,
}

impl Recording {
    pub fn begin(name: &'static str, inputs: &[&Tensor]) -> Self {
        let is_wanted =
            |input: &&Tensor| input.dtype().is_float() && Operand::new(input).is_wanted();
        Self {
            name,
            inputs: inputs.iter().copied().cloned().collect(),
            began: Moment::now(),
            wanted: inputs.iter().map(is_wanted).collect(),
        }
    }

    /// Whether a backward may follow.
    pub fn is_needed(&self) -> bool {
        self.wanted.contains(&true)
    }

    /// Runs the forward in its `tracing` span.
    pub fn forward<T>(&self, work: impl FnOnce() -> T) -> T {
        tracing::trace_span!("forward", op = self.name).in_scope(work)
    }

    /// Makes the untracked `outputs` depend on the inputs. `backward` gets the `saved` tensors, unless one of
    /// them has changed, and the gradients of the outputs. It returns an entry for each input.
    pub fn finish(
        self,
        outputs: Vec<Tensor>,
        saved: Vec<Tensor>,
        backward: impl Fn(&[Tensor], Gradients) -> Result<Gradients> + Send + Sync + 'static,
    ) -> Result<Vec<Tensor>> {
        if !self.is_needed() {
            return Ok(outputs);
        }
        self.attach(outputs, saved, Box::new(backward))
    }

    fn attach(
        self,
        outputs: Vec<Tensor>,
        saved: Vec<Tensor>,
        backward: Box<Backward>,
    ) -> Result<Vec<Tensor>> {
        let Self { name, inputs, began, .. } = self;
        let (seal, precision) = (Seal::new(began, &saved), modes::current().precision);
        let checked = Box::new(move |gradients| {
            seal.require_intact(name, &saved)?;
            let _span = tracing::trace_span!("backward", op = name).entered();
            modes::with_precision(precision, || backward(&saved, gradients))
        });
        attach_all(name, nodes_of(&inputs)?, outputs, checked)
    }
}

type Backward = dyn Fn(&[Tensor], Gradients) -> Result<Gradients> + Send + Sync;
