//! Runs a formula as an op: each kernel computes some of its outputs, and records their backward.

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};

use super::compiled::Compiled;
use super::formula::{Call, Formula};
use super::graph::Op;
use super::launch::{Launch, Source, Target};
use super::plan::{Plan, Reuse, Signature};
use super::program::Program;
use super::space::{Space, is_wide};
use super::{compose, cpu};
use crate::autograd::{Gradient, Gradients, Recording, keeps_gradient_graphs};
use crate::base::{compute_dtype, has_kernels};

/// The outputs of a call, from as few kernels as their shapes allow.
pub(super) fn apply(formula: &Formula, call: &Call) -> Result<Vec<Tensor>> {
    call.require_sound()?;
    let shapes = formula.output_shapes(call)?;
    let mut results = vec![None; shapes.len()];
    for (position, outputs) in formula.sharing_a_kernel(&shapes).into_iter().enumerate() {
        let kernel = Kernel::new(formula, call, (&outputs, &shapes), position == 0)?;
        for (&output, tensor) in outputs.iter().zip(kernel.run(call.inputs)?) {
            results[output] = Some(tensor);
        }
    }
    Ok(results.into_iter().flatten().collect())
}

struct Kernel {
    recording: Recording,
    setup: Setup,
}

/// What both directions need.
#[derive(Clone)]
struct Setup {
    name: &'static str,
    plan: Arc<Plan>,
    space: Space,
    /// For each input, where its gradient goes.
    inputs: Vec<Target>,
    /// For each input, whether backward computes its gradient, or gives it zeros.
    gradients: Vec<Wanted>,
    /// Those of forward: the outputs, and then the reductions that backward reads.
    results: Vec<Target>,
    output_count: usize,
    settings: Vec<f64>,
    dtype: DType,
    device: Device,
}

#[derive(Clone, Copy, PartialEq)]
enum Wanted {
    No,
    Computed,
    Zeros,
}

impl Kernel {
    /// For these `outputs` among all `shapes`. The first kernel of a call also gives zeros to the tracked
    /// inputs that the formula does not use.
    fn new(
        formula: &Formula,
        call: &Call,
        (outputs, shapes): (&[usize], &[Vec<usize>]),
        is_first: bool,
    ) -> Result<Self> {
        let is_read = formula.inputs_of(outputs);
        let is_used = formula.inputs_of(&Vec::from_iter(0..shapes.len()));
        // An input that only another kernel reads is a constant here.
        let own = |(at, input): (usize, &&Tensor)| match is_read[at] || is_first && !is_used[at] {
            true => Tensor::clone(input),
            false => input.detach(),
        };
        let inputs: Vec<Tensor> = call.inputs.iter().enumerate().map(own).collect();
        let recording = Recording::begin(call.check.0, &Vec::from_iter(&inputs))?;

        let read = inputs.iter().zip(&is_read).filter(|(_, is_read)| **is_read);
        let read_shapes: Vec<&[usize]> =
            read.map(|(input, _)| input.dims()).chain(call.sum_to).collect();
        let space = Space::new(&read_shapes, formula.has_reductions);
        let target =
            |dims: &[usize], dtype| Target { dims: dims.to_vec(), view: space.view(dims), dtype };
        let inputs: Vec<Target> =
            inputs.iter().map(|input| target(input.dims(), input.dtype())).collect();
        let output_target = |&at: &usize| target(call.sum_to.unwrap_or(&shapes[at]), call.dtype());
        let mut results: Vec<Target> = outputs.iter().map(output_target).collect();

        let wanted = |(&is_wanted, &is_read): (&bool, &bool)| match (is_wanted, is_read) {
            (false, _) => Wanted::No,
            (true, true) => Wanted::Computed,
            (true, false) => Wanted::Zeros,
        };
        let gradients: Vec<Wanted> = recording.wanted.iter().zip(&is_read).map(wanted).collect();
        let (dtype, sums) = (compute_dtype(call.dtype()), call.sum_to.is_some());
        let plan = formula.plan(Signature {
            outputs: outputs.to_vec(),
            wide: inputs.iter().map(|input| is_wide(&input.view)).collect(),
            wanted: gradients.iter().map(|&wanted| wanted == Wanted::Computed).collect(),
            reduces: space.reduces,
            wide_outputs: results.iter().map(|result| is_wide(&result.view)).collect(),
            reuse: match () {
                _ if keeps_gradient_graphs() => Reuse::Nothing,
                _ if dtype == call.dtype() && !sums => Reuse::ReductionsAndOutput,
                _ => Reuse::Reductions,
            },
        });
        let one_for_each_row = [space.outer_dims(), &[1]].concat();
        let reduction = Target { dims: one_for_each_row.clone(), view: one_for_each_row, dtype };
        results.resize(plan.forward.results.len(), reduction);
        let setup = Setup {
            name: call.check.0,
            plan,
            space,
            inputs,
            gradients,
            results,
            output_count: outputs.len(),
            settings: call.settings.to_vec(),
            dtype,
            device: call.device().clone(),
        };
        Ok(Self { recording, setup })
    }

    fn run(self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let Self { recording, setup } = self;
        let forward = &setup.plan.forward;
        let source = |&at: &usize| setup.source(at, inputs[at].detach(), false);
        let sources = forward.sources.iter().map(source).collect();
        let results =
            recording.forward(|| setup.launch(forward, sources, setup.results.clone()))?;
        let outputs = results[..setup.output_count].to_vec();
        if !recording.is_needed() {
            return Ok(outputs);
        }

        let (_, first_result) = setup.bounds();
        let saved = |&at: &usize| match at.checked_sub(first_result) {
            Some(result) => results[result].clone(),
            None if keeps_gradient_graphs() => inputs[at].clone(),
            None => inputs[at].detach(),
        };
        let saved = setup.plan.saved.iter().map(saved).collect();
        recording.finish(outputs, saved, move |saved, gradients| {
            setup.backward(setup.plan.saved.iter().copied().zip(saved).collect(), gradients)
        })
    }
}

impl Setup {
    /// Where the gradients of the outputs, and the results of forward, begin among the plan's tensors.
    fn bounds(&self) -> (usize, usize) {
        (self.inputs.len(), self.inputs.len() + self.output_count)
    }

    fn source(&self, position: usize, tensor: Tensor, is_own: bool) -> Source {
        let (first_gradient, first_result) = self.bounds();
        let like = match position {
            _ if position < first_gradient => &self.inputs[position],
            _ if position < first_result => &self.results[position - first_gradient],
            _ => &self.results[position - first_result],
        };
        Source { tensor, view: like.view.clone(), is_own }
    }

    fn backward(&self, saved: Vec<(usize, &Tensor)>, upstream: Gradients) -> Result<Gradients> {
        let reached: Vec<bool> = upstream.iter().map(Option::is_some).collect();
        let program = self.plan.backward(reached);
        let mut given = Vec::new();
        for gradient in upstream {
            let is_own = !matches!(gradient, Some(Gradient::Shared(_)));
            given.push(gradient.map(Gradient::into_tensor).transpose()?.map(|it| (it, is_own)));
        }
        let mut sources = Vec::new();
        for &position in &program.sources {
            let (tensor, is_own) = match saved.iter().find(|(other, _)| *other == position) {
                Some((_, tensor)) => (Tensor::clone(tensor), false),
                None => given[position - self.inputs.len()].take().expect("the output was reached"),
            };
            sources.push(self.source(position, tensor, is_own));
        }
        let wanted = self.inputs.iter().zip(&self.gradients);
        let targets = wanted.clone().filter(|(_, wanted)| **wanted == Wanted::Computed);
        let targets: Vec<Target> = targets.map(|(target, _)| target.clone()).collect();

        let mut computed = match self.passed_through(&program, &sources, &targets) {
            Some(gradients) => gradients,
            None if keeps_gradient_graphs() => self
                .recorded(&program, &sources, targets)?
                .into_iter()
                .map(Gradient::Shared)
                .collect(),
            None => {
                self.launch(&program, sources, targets)?.into_iter().map(Gradient::fresh).collect()
            }
        }
        .into_iter();
        let gradient = |(target, wanted): (&Target, &Wanted)| match wanted {
            Wanted::No => Ok(None),
            Wanted::Computed => Ok(computed.next()),
            Wanted::Zeros => Ok(Some(Gradient::fresh(target.zeros(&self.device)?))),
        };
        wanted.map(gradient).collect()
    }

    /// Runs a backward as an op in its turn, so that it has a derivative, in which the same branches add nothing.
    fn recorded(
        &self,
        program: &Program,
        sources: &[Source],
        results: Vec<Target>,
    ) -> Result<Vec<Tensor>> {
        let tensors: Vec<&Tensor> = sources.iter().map(|source| &source.tensor).collect();
        let recording = Recording::begin(self.name, &tensors)?;
        let signature = Signature {
            outputs: (0..results.len()).collect(),
            wide: sources.iter().map(|source| is_wide(&source.view)).collect(),
            wanted: recording.wanted.clone(),
            reduces: self.space.reduces,
            wide_outputs: results.iter().map(|result| is_wide(&result.view)).collect(),
            reuse: Reuse::Nothing,
        };
        let target = |Source { tensor, view, .. }: &Source| Target {
            dims: tensor.dims().to_vec(),
            view: view.clone(),
            dtype: tensor.dtype(),
        };
        let wanted = |&is_wanted: &bool| if is_wanted { Wanted::Computed } else { Wanted::No };
        let setup = Setup {
            plan: Arc::new(Plan::of_specialised(
                program.graph.clone(),
                program.results.clone(),
                signature,
            )),
            inputs: sources.iter().map(target).collect(),
            gradients: recording.wanted.iter().map(wanted).collect(),
            output_count: results.len(),
            results,
            ..self.clone()
        };
        Kernel { recording, setup }.run(&tensors)
    }

    /// The gradients, if each is that of an output as it is, as for a sum. Then no kernel need run.
    fn passed_through(
        &self,
        program: &Program,
        sources: &[Source],
        targets: &[Target],
    ) -> Option<Vec<Gradient>> {
        let unchanged = |(&result, target): (&usize, &Target)| {
            let Op::Input(at) = program.graph.steps[result].op else { return None };
            let tensor = &sources[at].tensor;
            let is_same = tensor.dims() == target.dims && tensor.dtype() == target.dtype;
            (is_same && target.view == self.space.dims).then(|| Gradient::Shared(tensor.clone()))
        };
        program.results.iter().zip(targets).map(unchanged).collect()
    }

    fn launch(
        &self,
        program: &Compiled,
        sources: Vec<Source>,
        targets: Vec<Target>,
    ) -> Result<Vec<Tensor>> {
        let Self { space, settings, device, .. } = self;
        let launch =
            Launch { program, space, sources, targets, settings, dtype: self.dtype, device };
        if space.outer_dims().contains(&0) || space.row_len() == 0 && !space.reduces {
            return launch.targets.iter().map(|target| target.zeros(device)).collect();
        }
        match device {
            _ if !has_kernels(device) => compose::run(&launch),
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => {
                super::cuda::run(&crate::cuda::Gpu::new(device)?, &launch, &program.for_cuda)
            }
            _ if self.dtype == DType::F64 => cpu::run::<f64>(&launch, &program.for_cpu),
            _ => cpu::run::<f32>(&launch, &program.for_cpu),
        }
    }
}
