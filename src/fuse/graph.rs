//! A formula as a list of steps, each of which reads earlier ones.

use std::collections::HashMap;

/// The place of a step in its graph.
pub(super) type Id = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Op {
    Input(usize),
    /// The bits of an f64.
    Constant(u64),
    /// A number that comes with each call, such as the slope of a leaky ReLU.
    Setting(usize),
    RowLength,

    Detach,
    Abs,
    Sqrt,
    Call(Elementary),

    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Max,
    Min,
    /// Comparisons give 1 or 0.
    Lt,
    Le,
    Eq,
    Ne,

    /// The second operand where the first is not 0, and otherwise the third.
    Select,

    /// Of a narrow operand, that is the sum of as many copies as the row has elements.
    RowSum,
    RowMax,
    /// Only in a traced formula. A [`Plan`](super::plan::Plan) has a sum and a division.
    RowMean,
}

/// The functions that take many instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Elementary {
    Exp,
    ExpM1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tanh,
    Sigmoid,
    Softplus,
    Erf,
    Floor,
    Round,
}

impl Elementary {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Op {
    fn arity(self) -> usize {
        use Op::*;
        match self {
            Input(_) | Constant(_) | Setting(_) | RowLength => 0,
            Detach | Abs | Sqrt | Call(_) | RowSum | RowMax | RowMean => 1,
            Add | Sub | Mul | Div | Pow | Max | Min | Lt | Le | Eq | Ne => 2,
            Select => 3,
        }
    }

    pub fn is_leaf(self) -> bool {
        self.arity() == 0
    }

    pub fn is_reduction(self) -> bool {
        matches!(self, Self::RowSum | Self::RowMax | Self::RowMean)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Step {
    pub op: Op,
    operands: [Id; 3],
    /// Whether it has a value for each element of a row. If not it is *narrow*, with one for the whole row.
    pub is_wide: bool,
}

impl Step {
    pub fn operands(&self) -> &[Id] {
        &self.operands[..self.op.arity()]
    }
}

/// Adding a step that is there already gives the old one, which removes common subexpressions.
#[derive(Clone, Debug, Default)]
pub(super) struct Graph {
    pub steps: Vec<Step>,
    known: HashMap<Step, Id>,
}

impl Graph {
    pub fn input(&mut self, position: usize, is_wide: bool) -> Id {
        self.insert(Step { op: Op::Input(position), operands: [0; 3], is_wide })
    }

    pub fn constant(&mut self, value: f64) -> Id {
        self.apply(Op::Constant(value.to_bits()), &[])
    }

    pub fn value_of(&self, id: Id) -> Option<f64> {
        match self.steps[id].op {
            Op::Constant(bits) => Some(f64::from_bits(bits)),
            _ => None,
        }
    }

    pub fn is_wide(&self, id: Id) -> bool {
        self.steps[id].is_wide
    }

    pub fn apply(&mut self, op: Op, given: &[Id]) -> Id {
        if let [a, b] = *given
            && let Some(simpler) = self.simplified(op, a, b)
        {
            return simpler;
        }
        let mut operands = [0; 3];
        operands[..op.arity()].copy_from_slice(given);
        if matches!(op, Op::Add | Op::Mul | Op::Eq | Op::Ne) {
            operands[..2].sort_unstable();
        }
        let is_wide = !op.is_reduction() && given.iter().any(|&id| self.is_wide(id));
        self.insert(Step { op, operands, is_wide })
    }

    fn insert(&mut self, step: Step) -> Id {
        *self.known.entry(step).or_insert_with(|| {
            self.steps.push(step);
            self.steps.len() - 1
        })
    }

    /// Folds constants, and makes the rewrites that change no bit and no shape.
    fn simplified(&mut self, op: Op, a: Id, b: Id) -> Option<Id> {
        Some(match (op, self.value_of(a), self.value_of(b)) {
            (Op::Add, Some(a), Some(b)) => self.constant(a + b),
            (Op::Sub, Some(a), Some(b)) => self.constant(a - b),
            (Op::Mul, Some(a), Some(b)) => self.constant(a * b),
            (Op::Div, Some(a), Some(b)) => self.constant(a / b),
            (Op::Mul, Some(1.0), _) => b,
            (Op::Mul | Op::Div, _, Some(1.0)) => a,
            (Op::Div, _, Some(divisor @ (2.0 | 4.0 | 8.0))) => {
                let factor = self.constant(1.0 / divisor);
                self.apply(Op::Mul, &[a, factor])
            }
            (Op::Add, ..) => match (self.negation_of(a), self.negation_of(b)) {
                (_, Some(b)) => self.apply(Op::Sub, &[a, b]),
                (Some(a), _) => self.apply(Op::Sub, &[b, a]),
                _ => return None,
            },
            _ => return None,
        })
    }

    /// x, if this step is -x.
    fn negation_of(&self, id: Id) -> Option<Id> {
        match (self.steps[id].op, self.steps[id].operands()) {
            (Op::Mul, &[a, b]) if self.value_of(a) == Some(-1.0) => Some(b),
            (Op::Mul, &[a, b]) if self.value_of(b) == Some(-1.0) => Some(a),
            _ => None,
        }
    }

    /// For each step, whether `results` depend on it. The search ends at steps that are `given`.
    pub fn needed_for(&self, results: &[Id], given: &[Id]) -> Vec<bool> {
        let mut needed = vec![false; self.steps.len()];
        results.iter().for_each(|&id| needed[id] = true);
        for (id, step) in self.steps.iter().enumerate().rev() {
            if needed[id] && !given.contains(&id) {
                step.operands().iter().for_each(|&operand| needed[operand] = true);
            }
        }
        needed
    }

    /// A graph of only what `results` need, which removes dead subexpressions, and their places in it.
    /// `copy` adds each step, given its old place and the new places of its operands. For a step that is
    /// `given`, those mean nothing.
    pub fn rebuilt(
        &self,
        results: &[Id],
        given: &[Id],
        copy: &mut dyn FnMut(&mut Self, Id, &[Id]) -> Id,
    ) -> (Self, Vec<Id>) {
        let (needed, mut graph) = (self.needed_for(results, given), Self::default());
        let mut places = vec![0; self.steps.len()];
        for (id, step) in self.steps.iter().enumerate() {
            if needed[id] {
                let operands = step.operands.map(|operand| places[operand]);
                places[id] = copy(&mut graph, id, &operands[..step.op.arity()]);
            }
        }
        (graph, results.iter().map(|&id| places[id]).collect())
    }
}
