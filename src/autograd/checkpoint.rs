//! Trades time for memory, by running a segment of the model again in backward.

use candle_core::{Device, Result, Tensor, bail};

use super::adoption::node_of;
use super::attach::attach_to_nodes;
use super::gradient::{Gradient, Gradients, keeps_gradient_graphs};
use super::isolated::isolated;
use super::pass;
use super::seal::Seal;
use crate::base::modes::{self, Modes, ThreadState};
use crate::base::{Check, Moment, random};
use crate::primitives::{copy_of, fingerprint, require_same};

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
/// The segment may capture tracked tensors. A tensor that it makes and keeps besides its output, such as a
/// side loss, gets right gradients too, but holds on to the intermediates that it needs.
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
    if modes::current().no_grad || keeps_gradient_graphs() {
        return segment(inputs).map(|output| super::as_recorded(&output));
    }
    record(Box::new(segment), inputs)
}

type Segment = Box<dyn Fn(&[Tensor]) -> Result<Tensor> + Send + Sync>;

/// What the second run needs.
struct Replay {
    segment: Segment,
    inputs: Vec<Tensor>,
    state: ThreadState,
    /// When the first run began. What is older belongs to the enclosing pass.
    began: Moment,
    /// The variables and the older tensors that the output depends on.
    ends: Vec<Moment>,
    /// The inputs, and the variables among the ends.
    read: Vec<Tensor>,
    seal: Seal,
    dims: Vec<usize>,
    fingerprint: Tensor,
}

fn record(segment: Segment, inputs: &[Tensor]) -> Result<Tensor> {
    let stream = random::stream_for(inputs.first().map_or(&Device::Cpu, Tensor::device));
    let state = ThreadState { modes: modes::current(), stream: Some(stream) };
    let began = Moment::now();
    // Without inputs there is no telling the device.
    let may_use_cuda = cfg!(feature = "cuda")
        && (inputs.is_empty() || inputs.iter().any(|input| input.device().is_cuda()));
    let (output, stream) =
        isolated(state, may_use_cuda, || (segment(inputs), random::rng_state()))?;
    random::set_rng_state(stream);
    let output = output?;
    CHECK.float("the output of the segment", &output)?;

    let Some(root) = node_of(&output)? else { return Ok(output.detach()) };
    let ends = pass::ends_below(root, began);
    let variables = ends.iter().filter_map(|end| end.variable());
    let read: Vec<Tensor> = inputs.iter().chain(variables).cloned().collect();
    let replay = Replay {
        segment,
        inputs: inputs.to_vec(),
        state: ThreadState { modes: Modes { replaying: true, ..state.modes }, ..state },
        began,
        ends: ends.iter().map(|end| end.made).collect(),
        seal: Seal::new(began, &read),
        read,
        dims: output.dims().to_vec(),
        fingerprint: fingerprint(&output)?,
    };
    attach_to_nodes(
        CHECK.0,
        ends.into_iter().map(Some).collect(),
        (copy_of(&output)?, output.shape().clone()),
        Box::new(move |gradient| replay.backward(gradient)),
    )
}

impl Replay {
    fn backward(&self, gradient: Gradient) -> Result<Gradients> {
        self.seal.require_intact(CHECK.0, &self.read)?;
        let is_on_cuda = self.fingerprint.device().is_cuda();
        let again = isolated(self.state, is_on_cuda, || (self.segment)(&self.inputs))??;
        CHECK.shape("the output of the second run", &again, &self.dims)?;
        CHECK.float("the output of the second run", &again)?;
        require_same([fingerprint(&again)?, self.fingerprint.clone()], || {
            bail!(
                "{}: the segment gave another output when it ran again, expected the same bits; it may not draw random numbers except through this crate's dropout on its own thread, and its variables may not change before backward",
                CHECK.0
            )
        })?;
        pass::between(&again, gradient, self.began, self.ends.iter().copied())
    }
}
