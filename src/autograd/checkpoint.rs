//! Trades time for memory, by running a segment of the model again in backward.

use candle_core::{DType, Device, Result, Tensor, TensorId, bail};

use super::graph::{self, Mark};
use super::isolated::isolated;
use super::node::node;
use super::{Gradient, Gradients, pass};
use crate::base::modes::{self, Modes, ThreadState};
use crate::base::{Check, Moment, random};
use crate::primitives::{copy_of, filled, fingerprint, leaf, require_same};

const CHECK: Check = Check("checkpoint");

/// Computes `segment(inputs)` without keeping its intermediate tensors. Backward runs the segment
/// again, and gives the inputs and every variable that the segment uses the same gradients as
/// without the checkpoint.
///
/// The second run has the modes and the random stream of the first, so [`Dropout`](crate::Dropout)
/// draws the same masks. It leaves [`BatchNorm`](crate::BatchNorm)'s running statistics alone, and
/// fires no forward hook. None of that follows work that the segment hands to other threads. If one
/// bit of the output differs, as after `Tensor::randn` or `Var::set`, backward fails. On a GPU that
/// comparison waits for the device, except under [`gather_checks`](crate::gather_checks).
///
/// The segment may capture tracked tensors, but it is quicker to pass them in `inputs`: Candle's own
/// ops above a captured tensor are backpropagated once more. Only the output leads back to the inputs: a
/// backward that reaches another tensor which the segment made from them, and kept, fails.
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
    /// The variables that it depends on, and the tokens that get a gradient through any tensor that the
    /// segment captured.
    captured: Vec<Tensor>,
    state: ThreadState,
    began: Moment,
    dims: Vec<usize>,
    fingerprint: Tensor,
}

fn record(segment: Segment, inputs: &[Tensor]) -> Result<Tensor> {
    let stream = random::stream_for(inputs.first().map_or(&Device::Cpu, Tensor::device));
    let state = ThreadState { modes: modes::current(), stream: Some(stream) };
    let (began, mark) = (Moment::now(), Mark::now());
    let stand_ins = inputs.iter().map(stand_in_for).collect::<Result<Vec<_>>>()?;
    let (stand_ins, anchors): (Vec<Tensor>, Vec<Option<TensorId>>) = stand_ins.into_iter().unzip();
    // Without inputs there is no telling the device.
    let may_use_cuda = cfg!(feature = "cuda")
        && (inputs.is_empty() || inputs.iter().any(|input| input.device().is_cuda()));
    let (output, stream) =
        isolated(state, may_use_cuda, || (segment(&stand_ins), random::rng_state()))?;
    random::set_rng_state(stream);
    let output = output?;
    CHECK.float("the output of the segment", &output)?;

    let nodes = pass::with_room_to_recurse(|| output.sorted_nodes());
    let (reached, mut captured): (Vec<Tensor>, Vec<Tensor>) =
        (nodes.iter().copied().filter(|node| node.is_variable()).cloned())
            .partition(|variable| anchors.contains(&Some(variable.id())));
    captured.extend(mark.older_tokens_in_use(&nodes));
    let is_used = |&at: &usize| reached.iter().any(|anchor| Some(anchor.id()) == anchors[at]);
    let used: Vec<usize> = (0..inputs.len()).filter(is_used).collect();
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

fn gets_gradient(input: &Tensor) -> bool {
    input.track_op() && input.dtype().is_float()
}

/// What the first run takes for `input`. For a tracked one that is a copy, which hangs from a new scalar
/// variable, its anchor: the output depends on the input if its graph has the anchor.
fn stand_in_for(input: &Tensor) -> Result<(Tensor, Option<TensorId>)> {
    if !gets_gradient(input) {
        return Ok((input.detach(), None));
    }
    let anchor = leaf(filled(0.0, 1, DType::F32, input.device())?, ());
    // No pass comes this way, unless the segment has let a tensor out.
    let copy = node(CHECK.0, &[&anchor], (copy_of(input)?, input.shape().clone()), |_, _| {
        bail!(
            "{}: backward reached a tensor that the segment made and kept, such as a side loss or a cache, whose gradient cannot reach the inputs; expected only the output to be used, or such a tensor detached",
            CHECK.0
        )
    })?;
    Ok((copy, Some(anchor.id())))
}

/// What the second run takes for `input`: for a tracked one, a new variable that collects its gradient.
fn leaf_for(input: &Tensor) -> Result<Tensor> {
    Ok(if gets_gradient(input) { leaf(copy_of(input)?, input.shape()) } else { input.detach() })
}

impl Replay {
    fn backward(&self, grad: &Tensor) -> Result<Gradients> {
        self.began.require_unchanged(CHECK.0, self.inputs.iter().chain(&self.captured))?;
        let leaves = self.inputs.iter().map(leaf_for).collect::<Result<Vec<_>>>()?;
        let again = isolated(self.state, grad.device().is_cuda(), || (self.segment)(&leaves))??;
        CHECK.shape("the output of the second run", &again, &self.dims)?;
        CHECK.float("the output of the second run", &again)?;
        require_same([fingerprint(&again)?, self.fingerprint.clone()], || {
            bail!(
                "{}: the segment gave another output when it ran again, expected the same bits; it may not draw random numbers except through this crate's dropout on its own thread, and its variables may not change before backward",
                CHECK.0
            )
        })?;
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
