//! Trades time for memory, by running a segment of the model again in backward.

use candle_core::{Device, Result, Tensor, bail};

use super::adoption::nodes_of;
use super::attach::attach_all;
use super::gradient::{Gradients, keeps_gradient_graphs};
use super::isolated::isolated;
use super::pass;
use super::seal::Seal;
use super::tensors::{Tensors, rebuilt};
use crate::base::modes::{self, Modes, ThreadState};
use crate::base::{Check, Moment, random, require};
use crate::primitives::{copy_of, fingerprint, require_same, untracked};

const CHECK: Check = Check("checkpoint");

/// Computes `segment(inputs)` without keeping its intermediate tensors. Backward runs the segment
/// again, and gives the inputs and every variable that the segment uses the same gradients as
/// without the checkpoint. The segment returns a tensor, or [several](Tensors).
///
/// The second run has the modes and the random stream of the first, so [`Dropout`](crate::Dropout)
/// and [`randn`](crate::randn) draw the same values. It leaves [`BatchNorm`](crate::BatchNorm)'s running statistics alone, and
/// fires no forward hook. None of that follows work that the segment hands to other threads. If one
/// bit of the output differs, as after `Tensor::randn` or `Var::set`, backward fails. On a GPU that
/// comparison waits for the device, except under [`gather_checks`](crate::gather_checks).
///
/// The segment may capture tensors that require a gradient.
/// A tensor that it makes and keeps besides its output, such as a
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
pub fn checkpoint<T: Tensors>(
    segment: impl Fn(&[Tensor]) -> Result<T> + Send + Sync + 'static,
    inputs: &[Tensor],
) -> Result<T> {
    let outputs = if modes::current().no_grad || keeps_gradient_graphs() {
        segment(inputs)?.into_tensors().iter().map(super::as_recorded).collect()
    } else {
        record(Box::new(move |inputs| segment(inputs).map(T::into_tensors)), inputs)?
    };
    rebuilt(CHECK.0, outputs)
}

type Segment = Box<dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync>;

/// What the second run needs.
struct Replay {
    segment: Segment,
    inputs: Vec<Tensor>,
    state: ThreadState,
    /// When the first run began. What is older belongs to the enclosing pass.
    began: Moment,
    /// The variables and the older tensors that the outputs depend on.
    ends: Vec<Moment>,
    /// The inputs, and the variables among the ends.
    read: Vec<Tensor>,
    seal: Seal,
    output_count: usize,
    tracked: Vec<TrackedOutput>,
}

struct TrackedOutput {
    position: usize,
    dims: Vec<usize>,
    fingerprint: Tensor,
}

fn record(segment: Segment, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let stream = random::stream_for(inputs.first().map_or(&Device::Cpu, Tensor::device));
    let state = ThreadState { modes: modes::current(), stream: Some(stream) };
    let began = Moment::now();
    // Without inputs there is no telling the device.
    let may_use_cuda = cfg!(feature = "cuda")
        && (inputs.is_empty() || inputs.iter().any(|input| input.device().is_cuda()));
    let (outputs, stream) =
        isolated(state, may_use_cuda, || (segment(inputs), random::rng_state()))?;
    random::set_rng_state(stream);
    let outputs = outputs?;
    if let Some(first) = outputs.first().filter(|_| !outputs.iter().any(|it| it.dtype().is_float()))
    {
        CHECK.float("the output of the segment", first)?;
    }

    let roots = nodes_of(&outputs)?;
    let mut results: Vec<Tensor> = outputs.iter().map(Tensor::detach).collect();
    let (mut tracked, mut copies) = (Vec::new(), Vec::new());
    for (position, output) in outputs.iter().enumerate().filter(|(at, _)| roots[*at].is_some()) {
        CHECK.float("the output of the segment", output)?;
        let dims = output.dims().to_vec();
        tracked.push(TrackedOutput { position, dims, fingerprint: fingerprint(output)? });
        // A view could keep a larger intermediate alive.
        copies.push(untracked(copy_of(output)?, output.shape()));
    }
    let positions: Vec<usize> = tracked.iter().map(|output| output.position).collect();
    let ends = pass::ends_below(roots.into_iter().flatten().collect(), began);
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
        output_count: outputs.len(),
        tracked,
    };
    let backward = Box::new(move |gradients| replay.backward(gradients));
    let attached = attach_all(CHECK.0, ends.into_iter().map(Some).collect(), copies, backward)?;
    for (position, output) in positions.into_iter().zip(attached) {
        results[position] = output;
    }
    Ok(results)
}

impl Replay {
    fn backward(&self, gradients: Gradients) -> Result<Gradients> {
        self.seal.require_intact(CHECK.0, &self.read)?;
        let is_on_cuda = self.tracked.iter().any(|output| output.fingerprint.device().is_cuda());
        let again = isolated(self.state, is_on_cuda, || (self.segment)(&self.inputs))??;
        require!(
            CHECK,
            again.len() == self.output_count,
            "the second run gave {} outputs, expected {}",
            again.len(),
            self.output_count
        );
        let mut roots = Vec::new();
        for (first, gradient) in self.tracked.iter().zip(gradients) {
            first.require_repeated(&again[first.position])?;
            roots.extend(gradient.map(|gradient| (again[first.position].clone(), gradient)));
        }
        pass::between(roots, self.began, self.ends.iter().copied())
    }
}

impl TrackedOutput {
    fn require_repeated(&self, again: &Tensor) -> Result<()> {
        CHECK.shape("the output of the second run", again, &self.dims)?;
        CHECK.float("the output of the second run", again)?;
        require_same([fingerprint(again)?, self.fingerprint.clone()], || {
            bail!(
                "{}: the segment gave another output when it ran again, expected the same bits; it may draw random numbers only through this crate's functions, such as dropout and randn, on its own thread, and its variables may not change before backward",
                CHECK.0
            )
        })
    }
}
