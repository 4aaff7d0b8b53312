//! What one kernel computes, and in which order.

use std::sync::OnceLock;

use super::cpu::Code;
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
    /// The CPU's instructions, for long rows and for flat blocks.
    pub for_cpu: [OnceLock<Code>; 2],
    #[cfg(feature = "cuda")]
    pub for_cuda: super::cuda::Modules,
}

/// `part / part.row_sum()` for a computed part, as in softmax.
struct Share {
    quotient: Id,
    part: Id,
    sum: Id,
}

impl Share {
    fn of(graph: &Graph, quotient: Id) -> Option<Self> {
        let step = graph.steps.get(quotient)?;
        let (Op::Div, &[part, sum]) = (step.op, step.operands()) else { return None };
        let is_its_sum = graph.steps[sum].op == Op::RowSum && graph.steps[sum].operands() == [part];
        (is_its_sum && !graph.steps[part].op.is_leaf()).then_some(Self { quotient, part, sum })
    }
}

const EXP: Op = Op::Call(Elementary::Exp);

impl Program {
    /// The part of `graph` that `results` need. A step in `given` is read from a tensor, whose position is
    /// `first_given` plus the step's place in that list.
    pub fn new(
        graph: &Graph,
        results: &[Id],
        (given, first_given): (&[Id], usize),
        keeps_detach: bool,
    ) -> Self {
        let shares = given.iter().filter_map(|&id| Share::of(graph, id));
        let shares: Vec<Share> = shares.filter(|share| given.contains(&share.sum)).collect();
        let ends: Vec<Id> =
            given.iter().copied().chain(shares.iter().map(|share| share.part)).collect();
        let mut sources = Vec::new();
        let mut read = |copy: &mut Graph, id: Id| {
            let position = match (given.iter().position(|&other| other == id), graph.steps[id].op) {
                (Some(place), _) => first_given + place,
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
            // Multiplying back is cheaper than computing the part again, and needs none of its inputs.
            if let Some(share) = shares.iter().find(|share| share.part == id) {
                let factors = [share.quotient, share.sum]
                    .map(|id| read(copy, id).expect("a share is given with its sum"));
                return copy.apply(Op::Mul, &factors);
            }
            match graph.steps[id].op {
                Op::Detach if !keeps_detach => operands[0],
                // A sum of exponentials is never subnormal on the CPU, so its reciprocal is finite.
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
        Self {
            graph,
            results,
            sources,
            stages,
            for_cpu: Default::default(),
            #[cfg(feature = "cuda")]
            for_cuda: Default::default(),
        }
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
