//! Trades time for memory, by running a segment of the model again in backward.

use std::collections::HashSet;

use candle_core::{Device, Result, Tensor, TensorId};

use super::graph::{self, Mark};
use super::isolated::isolated;
use super::{Gradient, Gradients, pass};
use crate::base::modes::{self, Modes, ThreadState};
use crate::base::{Check, Moment, random, require};
use crate::primitives::{copy_of, fingerprint, leaf};

const CHECK: Check = Check("checkpoint");

/// Computes `segment(inputs)` without keeping its intermediate tensors. Backward runs the segment
/// again, and gives the inputs and every variable that the segment uses the same gradients as
/// without the checkpoint.
///
/// The second run has the modes and the random stream of the first, so [`Dropout`](crate::Dropout)
/// draws the same masks. It leaves [`BatchNorm`](crate::BatchNorm)'s running statistics alone, and
/// fires no forward hook. None of that follows work that the segment hands to other threads. If one
/// bit of the output differs, as after `Tensor::randn` or `Var::set`, backward fails. On a GPU that
/// comparison waits for the device.
///
/// The segment may capture tracked tensors, but it is quicker to pass them in `inputs`: Candle's own
/// ops above a captured tensor are backpropagated once more.
///
/// On a rayon worker the segment runs on threads of its own, while the worker blocks. So it should not
/// send work back to that worker's pool.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fused::{Module, VarBuilder, VarMap, checkpoint, gradcheck, linear, ops};
///
/// let vars = VarMap::new();
/// let layer = linear(8, 8, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
/// let x = Tensor::randn(0f32, 1.0, (4, 8), &Device::Cpu)?;
/// let y = checkpoint(move |xs| ops::silu(&layer.forward(&xs[0])?), &[x])?;
/// assert!(gradcheck::audit(&vars, &y.sum_all()?.backward()?)?.passed());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn checkpoint(
    segment: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
    inputs: &[Tensor],
) -> Result<Tensor> {
    if modes::current().no_grad || graph::keeps_gradient_graphs() {
        return segment(inputs).map(|output| super::as_recorded(&output));
    }
    record(Box::new(segment), inputs)
}

type Segment = Box<dyn Fn(&[Tensor]) -> Result<Tensor> + Send + Sync>;

/// What the second run needs.
struct Replay {
    segment: Segment,
    inputs: Vec<Tensor>,
    /// The positions of the tracked inputs that the output depends on.
    used: Vec<usize>,
    /// The variables that it depends on, and the tokens above any tensor that the segment captured.
    captured: Vec<Tensor>,
    state: ThreadState,
    began: Moment,
    dims: Vec<usize>,
    fingerprint: Tensor,
}

fn record(segment: Segment, inputs: &[Tensor]) -> Result<Tensor> {
    let stream = random::stream_for(inputs.first().map_or(&Device::Cpu, Tensor::device));
    let state = ThreadState { modes: modes::current(), stream: Some(stream) };
    let (began, mark, leaves) = (Moment::now(), Mark::now(), leaves_for(inputs)?);
    let (output, stream) = isolated(state, inputs, || (segment(&leaves), random::rng_state()))?;
    random::set_rng_state(stream);
    let output = output?;
    CHECK.float("the output of the segment", &output)?;

    let mut captured =
        pass::nodes_of(&output, |node| node.is_variable() || mark.follows_token(node))?;
    let reached: HashSet<TensorId> = captured.iter().map(Tensor::id).collect();
    let used: Vec<usize> =
        (0..inputs.len()).filter(|&at| reached.contains(&leaves[at].id())).collect();
    captured.retain(|node| leaves.iter().all(|leaf| leaf.id() != node.id()));
    let arguments: Vec<Tensor> =
        used.iter().map(|&at| &inputs[at]).chain(&captured).cloned().collect();
    if arguments.is_empty() {
        return Ok(output.detach());
    }
    for argument in &arguments {
        CHECK.device("a tracked input or variable", argument, &output)?;
    }
    let replay = Replay {
        segment,
        inputs: inputs.to_vec(),
        used,
        captured,
        state: ThreadState { modes: Modes { replaying: true, ..state.modes }, ..state },
        began,
        dims: output.dims().to_vec(),
        fingerprint: fingerprint(&output)?,
    };
    graph::attach(CHECK.0, &arguments, copy_of(&output)?, output.shape().clone(), move |grad| {
        replay.backward(grad)
    })
}

/// The inputs, with a new variable in place of each tracked one, at which the segment's graph starts.
fn leaves_for(inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let cut = |input: &Tensor| match input.track_op() && input.dtype().is_float() {
        true => Ok(leaf(copy_of(input)?, input.shape())),
        false => Ok(input.detach()),
    };
    inputs.iter().map(cut).collect()
}

impl Replay {
    fn backward(&self, grad: &Tensor) -> Result<Gradients> {
        self.began.require_unchanged(CHECK.0, self.inputs.iter().chain(&self.captured))?;
        let leaves = leaves_for(&self.inputs)?;
        let again = isolated(self.state, &leaves, || (self.segment)(&leaves))??;
        CHECK.shape("the output of the second run", &again, &self.dims)?;
        CHECK.float("the output of the second run", &again)?;
        require!(
            CHECK,
            fingerprint(&again)?.to_scalar::<f64>()? == self.fingerprint.to_scalar::<f64>()?,
            "the segment gave another output when it ran again, expected the same bits; it may not draw random numbers except through this crate's dropout on its own thread, and its variables may not change before backward"
        );
        // What lies above a captured tensor belongs to the enclosing pass, which has the rest of its gradient.
        let stops = self.captured.iter().map(Tensor::id).collect();
        let mut collected = pass::run(
            &again,
            Gradient::Shared(grad.clone()),
            pass::Options { stops, holds_factors: false },
        )?;
        let ends = self.used.iter().map(|&at| &leaves[at]).chain(&self.captured);
        Ok(ends.map(|end| collected.remove(&end.id())).collect())
    }
}
