//! Records an op whose forward and backward work on whole tensors, with any number of outputs.

use candle_core::{Result, Tensor};

use super::adoption::nodes_of;
use super::attach::attach_all;
use super::gradient::Gradients;
use super::node::Inputs;
use super::seal::Seal;
use crate::base::Moment;
use crate::base::modes::{self, Modes};

/// One call of such an op, from before its forward on.
pub(crate) struct Recording {
    name: &'static str,
    inputs: Inputs,
    began: Moment,
    /// For each input, whether its gradient is wanted.
    pub wanted: Vec<bool>,
}

impl Recording {
    pub fn begin(name: &'static str, inputs: &[&Tensor]) -> Result<Self> {
        // Candle also tracks some constants, such as a comparison of a variable. Those have no node.
        let inputs = match modes::is_grad_enabled() && inputs.iter().any(|input| input.track_op()) {
            true => nodes_of(&Vec::from_iter(inputs.iter().copied().cloned()))?,
            false => vec![None; inputs.len()],
        };
        let wanted = inputs.iter().map(Option::is_some).collect();
        Ok(Self { name, inputs, began: Moment::now(), wanted })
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
        let (seal, Modes { purpose, precision, .. }) = (Seal::new(began, &saved), modes::current());
        let checked = Box::new(move |gradients| {
            seal.require_intact(name, &saved)?;
            let _span = tracing::trace_span!("backward", op = name).entered();
            modes::scoped(Modes { purpose, precision, ..modes::current() }, || {
                backward(&saved, gradients)
            })
        });
        attach_all(name, inputs, outputs, checked)
    }
}

type Backward = dyn Fn(&[Tensor], Gradients) -> Result<Gradients> + Send + Sync;
