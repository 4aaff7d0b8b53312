//! A formula's forward and backward for one kind of call.

use std::sync::{Arc, Mutex};

use super::derivative::gradients;
use super::graph::{Graph, Id, Op};
use super::program::Program;
use super::shifts::cancels_out;
use crate::base::lock;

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
    /// For outputs that have not been rounded to a half type.
    ReductionsAndOutputs,
}

/// The programs read tensors by their position in one list: the inputs, the gradients of the outputs, and the
/// results of forward.
#[derive(Debug)]
pub(super) struct Plan {
    signature: Signature,
    graph: Graph,
    /// The outputs, and then the reductions that backward reads.
    results: Vec<Id>,
    /// The results that backward may read, in their places.
    reusable: Vec<Id>,
    pub forward: Program,
    /// By which outputs have a gradient.
    backwards: Mutex<Vec<(Vec<bool>, Arc<Program>)>>,
}

/// Stands for a result that backward does not read.
const UNREAD: Id = Id::MAX;

impl Plan {
    pub fn new(traced: &Graph, outputs: &[Id], signature: Signature) -> Self {
        let (graph, outputs) = specialised(traced, outputs, &signature);
        Self::of_specialised(graph, outputs, signature)
    }

    /// For a graph whose steps have their widths already.
    pub fn of_specialised(graph: Graph, outputs: Vec<Id>, signature: Signature) -> Self {
        let (reused_outputs, reductions) = reused(&graph, &outputs, &signature);
        let results = [outputs, reductions.clone()].concat();
        let forward = Program::new(&graph, &results, (&[], 0), false);
        let reusable = [reused_outputs, reductions].concat();
        Self { signature, graph, results, reusable, forward, backwards: Mutex::default() }
    }

    /// The program whose results are the wanted gradients, when these outputs have one.
    pub fn backward(&self, reached: &[bool]) -> Arc<Program> {
        let mut backwards = lock(&self.backwards);
        if let Some((_, program)) = backwards.iter().find(|(known, _)| known == reached) {
            return Arc::clone(program);
        }
        let outputs = &self.results[..reached.len()];
        let (graph, results) = differentiated(&self.graph, outputs, reached, &self.signature);
        let first_result = self.signature.wide.len() + outputs.len();
        let keeps_detach = self.signature.reuse == Reuse::Nothing;
        let program = Program::new(&graph, &results, (&self.reusable, first_result), keeps_detach);
        backwards.push((reached.to_vec(), Arc::new(program)));
        Arc::clone(&backwards[backwards.len() - 1].1)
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

/// The outputs that backward may read, in their places, and the reductions that it does read. It takes the
/// outputs unless it would then hold more wide tensors.
fn reused(graph: &Graph, outputs: &[Id], signature: &Signature) -> (Vec<Id>, Vec<Id>) {
    let mut reused_outputs = vec![UNREAD; outputs.len()];
    if signature.reuse == Reuse::Nothing || !signature.wanted.contains(&true) {
        return (reused_outputs, Vec::new());
    }
    let (whole, results) = differentiated(graph, outputs, &vec![true; outputs.len()], signature);
    let is_reduction = |&id: &Id| graph.steps[id].op.is_reduction();
    let mut reductions: Vec<Id> = (0..graph.steps.len()).filter(is_reduction).collect();
    let first_result = signature.wide.len() + outputs.len();
    let backward = |outputs: &[Id]| {
        Program::new(&whole, &results, (&[outputs, &reductions].concat(), first_result), false)
    };
    let wide_reads = |program: &Program| {
        program.graph.steps.iter().filter(|step| step.is_wide && step.op.is_leaf()).count()
    };
    let mut chosen = backward(&reused_outputs);
    if signature.reuse == Reuse::ReductionsAndOutputs {
        let unless_leaf = |&id: &Id| if graph.steps[id].op.is_leaf() { UNREAD } else { id };
        let candidates: Vec<Id> = outputs.iter().map(unless_leaf).collect();
        let with_outputs = backward(&candidates);
        if wide_reads(&with_outputs) <= wide_reads(&chosen) {
            (reused_outputs, chosen) = (candidates, with_outputs);
        }
    }
    let mut positions = first_result + outputs.len()..;
    reductions
        .retain(|_| positions.next().is_some_and(|position| chosen.sources.contains(&position)));
    (reused_outputs, reductions)
}
