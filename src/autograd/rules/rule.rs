//! What a rule is made of, and how it becomes the backward of a node.

use candle_core::{DType, Device, Result, Shape, Tensor, bail};

use super::reader::Reader;
use super::spot_check::SpotChecks;
use crate::autograd::gradient::{Gradient, Gradients, keeps_gradient_graphs};
use crate::autograd::node::Backward;
use crate::autograd::seal::{self, Seal};
use crate::base::Moment;
use crate::base::modes::{self, Modes, Precision};
use crate::primitives::zeros;

/// Takes g, the saved tensors, and whether each input wants a gradient.
type Formula = Box<dyn Fn(Gradient, &[Tensor], &[bool]) -> Result<Gradients> + Send + Sync>;

/// The way from g to the gradient of one input, or of several that share their work.
pub(super) struct Edge {
    inputs: Vec<Tensor>,
    /// What the formula reads. It is let go if the inputs are constants.
    saved: Vec<Tensor>,
    formula: Formula,
}

/// The edge to one input.
pub(super) fn edge<const N: usize>(
    input: &Tensor,
    saved: [&Tensor; N],
    formula: impl Fn(Gradient, [&Tensor; N]) -> Result<Gradient> + Send + Sync + 'static,
) -> Edge {
    joint_edge(&[input], &saved.map(kept), move |g, saved, _| {
        Ok(vec![Some(formula(g, std::array::from_fn(|at| &saved[at]))?)])
    })
}

pub(super) fn joint_edge(
    inputs: &[&Tensor],
    saved: &[Tensor],
    formula: impl Fn(Gradient, &[Tensor], &[bool]) -> Result<Gradients> + Send + Sync + 'static,
) -> Edge {
    let inputs = inputs.iter().copied().cloned().collect();
    Edge { inputs, saved: saved.to_vec(), formula: Box::new(formula) }
}

/// Gives `inputs` gradients of zero.
pub(super) fn flat(inputs: &[&Tensor]) -> Edge {
    let kind = |x: &&Tensor| (x.shape().clone(), x.dtype(), x.device().clone());
    let kinds: Vec<(Shape, DType, Device)> = inputs.iter().map(kind).collect();
    joint_edge(inputs, &[], move |_, _, wanted| {
        let gradient = |((shape, dtype, device), &is_wanted): (&(Shape, DType, Device), &bool)| {
            is_wanted.then(|| zeros(shape.dims(), *dtype, device).map(Gradient::Own)).transpose()
        };
        kinds.iter().zip(wanted).map(gradient).collect()
    })
}

/// A tensor as a formula needs it: without its graph, unless that is wanted for second derivatives.
pub(super) fn kept(tensor: &Tensor) -> Tensor {
    if keeps_gradient_graphs() { tensor.clone() } else { tensor.detach() }
}

pub(in crate::autograd) struct Rule {
    /// The method of `Tensor`.
    name: &'static str,
    edges: Vec<Edge>,
}

impl Rule {
    pub(super) fn new(name: &'static str, edges: impl IntoIterator<Item = Edge>) -> Self {
        Self { name, edges: edges.into_iter().collect() }
    }

    /// A rule whose backward is an error.
    pub fn refused(name: &'static str, inputs: Vec<Tensor>, why: String) -> Self {
        let inputs: Vec<&Tensor> = inputs.iter().collect();
        Self::new(name, [joint_edge(&inputs, &[], move |_, _, _| bail!("{name}: {why}"))])
    }

    pub fn inputs(&self) -> Vec<Tensor> {
        self.edges.iter().flat_map(|edge| edge.inputs.iter().cloned()).collect()
    }

    /// How many clones of `tensor` it saves.
    pub fn references_to(&self, tensor: &Tensor) -> usize {
        let saved = self.edges.iter().flat_map(|edge| &edge.saved);
        saved.filter(|saved| saved.id() == tensor.id()).count()
    }

    /// The backward of `y`. `wanted` has an entry for each of the [`inputs`](Self::inputs).
    pub fn into_backward(
        self,
        reader: &Reader,
        checks: &mut SpotChecks,
        y: &Tensor,
        mut wanted: &[bool],
    ) -> Backward {
        let (name, mut steps, mut first_input) = (self.name, Vec::new(), 0);
        for mut edge in self.edges {
            let count = edge.inputs.len();
            let own = wanted.split_off(..count).expect("an entry for each input");
            if y.elem_count() == 0 || edge.inputs.iter().all(|input| input.elem_count() == 0) {
                edge = flat(&edge.inputs.iter().collect::<Vec<_>>());
            }
            if own.contains(&true) {
                let Edge { saved, formula, .. } = edge;
                steps.push(Step { first_input, wanted: own.to_vec(), saved, formula });
            }
            first_input += count;
        }
        let saved = || steps.iter().flat_map(|step| &step.saved);
        if let Some(changed) = checks.changed_argument(reader, y, saved()) {
            let dims = changed.dims().to_vec();
            return Box::new(move |_| Err(seal::changed(name, &dims)));
        }
        let seal = Seal::new(Moment::of(y), saved());
        Box::new(move |g| {
            seal.require_intact(name, steps.iter().flat_map(|step| &step.saved))?;
            let _span = tracing::trace_span!("backward", op = name).entered();
            // Candle's forward knew nothing of the crate's modes.
            let plain = Modes { no_grad: false, precision: Precision::Full, ..modes::current() };
            modes::scoped(plain, || follow(&steps, g))
        })
    }
}

/// An edge to inputs that want a gradient.
struct Step {
    first_input: usize,
    wanted: Vec<bool>,
    saved: Vec<Tensor>,
    formula: Formula,
}

fn follow(steps: &[Step], mut g: Gradient) -> Result<Gradients> {
    let mut gradients = Gradients::new();
    let Some((last, earlier)) = steps.split_last() else { return Ok(gradients) };
    if !earlier.is_empty() {
        g = g.dense()?;
    }
    if let Gradient::Own(tensor) | Gradient::Shared(tensor) = &g {
        for step in earlier {
            step.append_gradients(Gradient::Shared(tensor.clone()), &mut gradients)?;
        }
        // The last step may overwrite g, unless an earlier result still refers to it.
        if !gradients.iter().flatten().all(|result| matches!(result, Gradient::Own(_))) {
            g = Gradient::Shared(tensor.clone());
        }
    }
    last.append_gradients(g, &mut gradients)?;
    Ok(gradients)
}

impl Step {
    fn append_gradients(&self, g: Gradient, gradients: &mut Gradients) -> Result<()> {
        gradients.resize_with(self.first_input, || None);
        gradients.extend((self.formula)(g, &self.saved, &self.wanted)?);
        Ok(())
    }
}
