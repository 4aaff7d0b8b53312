//! What one kernel computes, and in which order.

use super::graph::{Elementary, Graph, Id, Op};

/// A graph with no dead steps. A kernel runs it for each row in *stages*: a stage goes along the row once,
/// and the reductions that it finishes are known to the next.
#[derive(Debug)]
pub(super) struct Program {
    pub graph: Graph,
    pub results: Vec<Id>,
    /// For each `Op::Input`, its position among the tensors of the [`Plan`](super::plan::Plan).
    pub sources: Vec<usize>,
    /// For each step, the first stage in which it can be computed.
    stages: Vec<usize>,
}

/// `part / part.row_sum()` for a computed part, as in softmax.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share {
    quotient: Id,
    part: Id,
    sum: Id,
}

impl Share {
    fn of(graph: &Graph, quotient: Id) -> Option<Self> {
        let step = graph.steps[quotient];
        let (Op::Div, &[part, sum]) = (step.op, step.operands()) else { return None };
        let is_its_sum = graph.steps[sum].op == Op::RowSum && graph.steps[sum].operands() == [part];
        (is_its_sum && !graph.steps[part].op.is_leaf()).then_some(Self { quotient, part, sum })
    }

    /// The share that a forward graph's only output is, if nothing else reads its part. Backward may then get that back
    /// as the output times the sum, which is cheaper than computing it again and needs none of its inputs. The product
    /// is a rounding off, so it would not do for another reader, such as a comparison.
    pub fn recoverable(graph: &Graph, output: Id) -> Option<Self> {
        let share = Self::of(graph, output)?;
        let readers = graph.steps.iter().filter(|step| step.operands().contains(&share.part));
        (readers.count() == 2).then_some(share)
    }
}

/// Steps that a program reads from tensors, in place of computing them.
#[derive(Clone, Debug, Default)]
pub(super) struct Given {
    /// Each with the position of its tensor.
    pub steps: Vec<(Id, usize)>,
    /// If its quotient and its sum are among those, so is its part.
    pub share: Option<Share>,
}

const EXP: Op = Op::Call(Elementary::Exp);

impl Program {
    /// The part of `graph` that `results` need.
    pub fn new(graph: &Graph, results: &[Id], given: &Given, keeps_detach: bool) -> Self {
        let mut ends: Vec<Id> = given.steps.iter().map(|&(id, _)| id).collect();
        let share =
            given.share.filter(|share| ends.contains(&share.quotient) && ends.contains(&share.sum));
        ends.extend(share.map(|share| share.part));
        let mut sources = Vec::new();
        let mut read = |copy: &mut Graph, id: Id| {
            let position =
                match (given.steps.iter().find(|(other, _)| *other == id), graph.steps[id].op) {
                    (Some(&(_, position)), _) => position,
                    (None, Op::Input(position)) => position,
                    (None, _) => return None,
                };
            if !sources.contains(&position) {
                sources.push(position);
            }
            Some(
                copy.input(sources.iter().position(|&other| other == position)?, graph.is_wide(id)),
            )
        };
        let (graph, results) = graph.rebuilt(results, &ends, &mut |copy, id, operands| {
            if let Some(input) = read(copy, id) {
                return input;
            }
            if let Some(share) = share.filter(|share| share.part == id) {
                let factors = [share.quotient, share.sum]
                    .map(|id| read(copy, id).expect("a share is given with its sum"));
                return copy.apply(Op::Mul, &factors);
            }
            match graph.steps[id].op {
                Op::Detach if !keeps_detach => operands[0],
                // A sum of exponentials is never subnormal, so its reciprocal is finite.
                Op::Div
                    if Share::of(graph, id)
                        .is_some_and(|share| graph.steps[share.part].op == EXP) =>
                {
                    let one = copy.constant(1.0);
                    let reciprocal = copy.apply(Op::Div, &[one, operands[1]]);
                    copy.apply(Op::Mul, &[operands[0], reciprocal])
                }
                op => copy.apply(op, operands),
            }
        });
        let mut stages: Vec<usize> = Vec::new();
        for step in &graph.steps {
            let latest = step.operands().iter().map(|&operand| stages[operand]).max();
            stages.push(latest.unwrap_or(0) + usize::from(step.op.is_reduction()));
        }
        Self { graph, results, sources, stages }
    }

    pub fn stage_count(&self) -> usize {
        self.stages.iter().max().map_or(0, |last| last + 1)
    }

    /// The results that are known in `stage`, each with its position.
    pub fn results_of(&self, stage: usize) -> impl DoubleEndedIterator<Item = (usize, Id)> {
        self.results.iter().copied().enumerate().filter(move |&(_, id)| self.stages[id] == stage)
    }

    /// The narrow steps that are computed from other narrow ones before `stage` goes along the row.
    pub fn narrow_steps(&self, stage: usize) -> Vec<Id> {
        let is_due = |&id: &Id| {
            let step = self.graph.steps[id];
            self.stages[id] == stage
                && !step.is_wide
                && !step.op.is_leaf()
                && !step.op.is_reduction()
        };
        (0..self.stages.len()).filter(is_due).collect()
    }

    /// The reductions that `stage` finishes.
    pub fn reductions(&self, stage: usize) -> Vec<Id> {
        let is_due =
            |&id: &Id| self.stages[id] == stage + 1 && self.graph.steps[id].op.is_reduction();
        (0..self.stages.len()).filter(is_due).collect()
    }

    /// The wide steps that `root` needs and that are not yet `computed`, each after its operands. They are then
    /// marked so. Depth comes first, so that a step mostly follows one of its operands.
    pub fn wide_steps_for(&self, root: Id, computed: &mut [bool]) -> Vec<Id> {
        let (mut order, mut path) = (Vec::new(), vec![root]);
        while let Some(&id) = path.last() {
            let is_missing = |id: Id| self.graph.is_wide(id) && !computed[id];
            let operands = self.graph.steps[id].operands();
            match operands.iter().copied().find(|&operand| is_missing(operand)) {
                _ if !is_missing(id) => drop(path.pop()),
                Some(operand) => path.push(operand),
                None => {
                    computed[id] = true;
                    order.push(id);
                }
            }
        }
        order
    }
}
