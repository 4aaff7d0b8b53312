//! A formula's forward and backward for one kind of call.

use std::sync::Arc;

use super::compiled::Compiled;
use super::derivative::gradients;
use super::graph::{Graph, Id, Op};
use super::program::{Given, Program, Share};
use super::recent::Recent;
use super::shifts::cancels_out;

/// All that the programs depend on. Lengths, strides and dtypes do not matter to them.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Signature {
    /// Which of the formula's outputs are computed.
    pub outputs: Vec<usize>,
    /// For each input, whether it varies along a row.
    pub wide: Vec<bool>,
    /// For each input, whether it gets a gradient.
    pub wanted: Vec<bool>,
    /// False if there are no row reductions, or the rows have one element.
    pub reduces: bool,
    /// For each output, whether its tensor varies along a row. If not, a wide value is summed, as for a loss.
    pub wide_outputs: Vec<bool>,
    pub reuse: Reuse,
}

/// What backward may read instead of computing it again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reuse {
    /// For second derivatives, which need everything as a function of the inputs.
    Nothing,
    Reductions,
    /// For an output that has not been summed, or rounded to a half type.
    ReductionsAndOutput,
}

/// The programs read tensors by their position in one list: the inputs, the gradients of the outputs, and the
/// results of forward.
#[derive(Debug)]
pub(super) struct Plan {
    signature: Signature,
    graph: Graph,
    outputs: Vec<Id>,
    /// The results of forward that backward reads.
    given: Given,
    /// Its results are the outputs, and then the reductions that backward reads.
    pub forward: Compiled,
    /// The positions of the tensors to keep for backward, whichever outputs then have a gradient.
    pub saved: Vec<usize>,
    /// By which outputs have a gradient.
    backwards: Recent<Vec<bool>, Compiled>,
}

impl Plan {
    pub fn new(traced: &Graph, outputs: &[Id], signature: Signature) -> Self {
        let (graph, outputs) = specialised(traced, outputs, &signature);
        Self::of_specialised(graph, outputs, signature)
    }

    /// For a graph whose steps have their widths already.
    pub fn of_specialised(graph: Graph, outputs: Vec<Id>, signature: Signature) -> Self {
        let first_result = signature.wide.len() + outputs.len();
        let (mut given, mut saved) = reused(&graph, &outputs, &signature);
        // The reductions that are read follow the outputs, with no gaps.
        let mut results = outputs.clone();
        for (id, position) in
            given.steps.iter_mut().filter(|(_, position)| *position >= first_result + outputs.len())
        {
            *position = first_result + results.len();
            results.push(*id);
        }
        saved.extend(given.steps.iter().map(|&(_, position)| position));
        let forward = Compiled::new(Program::new(&graph, &results, &Given::default(), false));
        Self { signature, graph, outputs, given, forward, saved, backwards: Recent::default() }
    }

    /// The program whose results are the wanted gradients, when these outputs have one.
    pub fn backward(&self, reached: Vec<bool>) -> Arc<Compiled> {
        self.backwards.get_or_make(reached, |reached| {
            let (graph, results) =
                differentiated(&self.graph, &self.outputs, reached, &self.signature);
            let keeps_detach = self.signature.reuse == Reuse::Nothing;
            Compiled::new(Program::new(&graph, &results, &self.given, keeps_detach))
        })
    }
}

/// The graph for inputs of these widths. A reduction of a narrow value is that value.
fn specialised(traced: &Graph, outputs: &[Id], signature: &Signature) -> (Graph, Vec<Id>) {
    let outputs: Vec<Id> = signature.outputs.iter().map(|&at| outputs[at]).collect();
    let (mut graph, mut outputs) =
        traced.rebuilt(&outputs, &[], &mut |graph, id, operands| match traced.steps[id].op {
            Op::Input(position) => graph.input(position, signature.wide[position]),
            op if op.is_reduction() && !(signature.reduces && graph.is_wide(operands[0])) => {
                operands[0]
            }
            Op::RowMean => {
                let (sum, len) =
                    (graph.apply(Op::RowSum, operands), graph.apply(Op::RowLength, &[]));
                graph.apply(Op::Div, &[sum, len])
            }
            Op::RowMax if cancels_out(traced, id, &outputs) => {
                let maximum = graph.apply(Op::RowMax, operands);
                graph.apply(Op::Detach, &[maximum])
            }
            op => graph.apply(op, operands),
        });
    for (output, &is_wide) in outputs.iter_mut().zip(&signature.wide_outputs) {
        if graph.is_wide(*output) && !is_wide {
            *output = graph.apply(Op::RowSum, &[*output]);
        }
    }
    (graph, outputs)
}

/// `graph` with the steps of its backward, and the wanted gradients among them.
fn differentiated(
    graph: &Graph,
    outputs: &[Id],
    reached: &[bool],
    signature: &Signature,
) -> (Graph, Vec<Id>) {
    let (mut graph, input_count) = (graph.clone(), signature.wide.len());
    let mut seeds = Vec::new();
    for (position, &output) in outputs.iter().enumerate().filter(|(at, _)| reached[*at]) {
        seeds.push((output, graph.input(input_count + position, signature.wide_outputs[position])));
    }
    let wanted = (0..input_count).filter(|&at| signature.wanted[at]);
    let inputs: Vec<Id> = wanted.map(|at| graph.input(at, signature.wide[at])).collect();
    let results = gradients(&mut graph, &seeds, &inputs);
    (graph, results)
}

/// The results of forward that backward reads, and the positions of the inputs that it reads.
fn reused(graph: &Graph, outputs: &[Id], signature: &Signature) -> (Given, Vec<usize>) {
    if !signature.wanted.contains(&true) {
        return (Given::default(), Vec::new());
    }
    let (whole, results) = differentiated(graph, outputs, &vec![true; outputs.len()], signature);
    let backward = |given: &Given| Program::new(&whole, &results, given, false);
    let (input_count, mut given) = (signature.wide.len(), Given::default());
    let first_result = input_count + outputs.len();
    if signature.reuse != Reuse::Nothing {
        let reductions = (0..graph.steps.len()).filter(|&id| graph.steps[id].op.is_reduction());
        given.steps = reductions.zip(first_result + outputs.len()..).collect();
    }
    let mut program = backward(&given);
    // A lone output is read too, unless backward would then hold more wide tensors.
    if let (&[output], Reuse::ReductionsAndOutput) = (outputs, signature.reuse)
        && !graph.steps[output].op.is_leaf()
    {
        let steps = [&[(output, first_result)], &given.steps[..]].concat();
        let with_output = Given { steps, share: Share::recoverable(graph, output) };
        let wide_reads = |program: &Program| {
            program.graph.steps.iter().filter(|step| step.is_wide && step.op.is_leaf()).count()
        };
        let other = backward(&with_output);
        if wide_reads(&other) <= wide_reads(&program) {
            (given, program) = (with_output, other);
        }
    }
    given.steps.retain(|(_, position)| program.sources.contains(position));
    // The backward of only some outputs has other steps, so it may need an input where this one has found a result.
    let mut inputs =
        if outputs.len() > 1 { backward(&Given::default()).sources } else { program.sources };
    inputs.retain(|&position| position < input_count);
    (given, inputs)
}
