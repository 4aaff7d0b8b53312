//! Finds a row's maximum that only keeps `exp` in range, as in softmax or logsumexp.
//!
//! The outputs would be the same for any other number in its place, so the terms of its gradient cancel. Leaving
//! them out saves two reductions and their rounding.

use super::graph::{Elementary, Graph, Id, Op};

/// How a value changes when d is added to the maximum.
#[derive(Clone, Copy, PartialEq)]
enum Change {
    None,
    /// By this multiple of d.
    Added(f64),
    /// By a factor of e to this multiple of d.
    Multiplied(f64),
    Unknown,
}

impl Change {
    fn added(multiple: Option<f64>) -> Self {
        multiple.map_or(Self::Unknown, |by| if by == 0.0 { Self::None } else { Self::Added(by) })
    }

    fn multiplied(multiple: Option<f64>) -> Self {
        match Self::added(multiple) {
            Self::Added(by) => Self::Multiplied(by),
            other => other,
        }
    }

    fn as_addend(self) -> Option<f64> {
        match self {
            Self::None => Some(0.0),
            Self::Added(by) => Some(by),
            _ => None,
        }
    }

    fn as_factor(self) -> Option<f64> {
        match self {
            Self::None => Some(0.0),
            Self::Multiplied(by) => Some(by),
            _ => None,
        }
    }
}

/// Whether `outputs` provably do not depend on the value of `maximum`.
pub(super) fn cancels_out(graph: &Graph, maximum: Id, outputs: &[Id]) -> bool {
    let mut changes = vec![Change::None; graph.steps.len()];
    changes[maximum] = Change::Added(1.0);
    for id in maximum + 1..graph.steps.len() {
        changes[id] = change_of(graph, id, &changes);
    }
    outputs.iter().all(|&output| changes[output] == Change::None)
}

fn change_of(graph: &Graph, id: Id, changes: &[Change]) -> Change {
    let (op, operands) = (graph.steps[id].op, graph.steps[id].operands());
    let of = |position: usize| changes[operands[position]];
    let is_zero = |position: usize| graph.value_of(operands[position]) == Some(0.0);
    let sign = if matches!(op, Op::Sub | Op::Div) { -1.0 } else { 1.0 };
    let combined = |a: Option<f64>, b: Option<f64>| Some(a? + sign * b?);
    match op {
        _ if operands.iter().all(|&operand| changes[operand] == Change::None) => Change::None,
        Op::Add | Op::Sub => match (of(0), of(1)) {
            (a @ Change::Multiplied(_), b) if a == b => a,
            (a, b) => Change::added(combined(a.as_addend(), b.as_addend())),
        },
        Op::Mul | Op::Div => {
            match (of(0), of(1), graph.value_of(operands[0]), graph.value_of(operands[1])) {
                (Change::Added(by), _, _, Some(factor)) => {
                    Change::added(Some(by * factor.powf(sign)))
                }
                (_, Change::Added(by), Some(factor), _) if op == Op::Mul => {
                    Change::added(Some(by * factor))
                }
                (a, b, ..) => Change::multiplied(combined(a.as_factor(), b.as_factor())),
            }
        }
        Op::Call(Elementary::Exp) => Change::multiplied(of(0).as_addend()),
        Op::Call(Elementary::Log) => Change::added(of(0).as_factor()),
        Op::RowSum | Op::RowMean => Change::multiplied(of(0).as_factor()),
        Op::Select if of(0) == Change::None => match (of(1), of(2)) {
            (a, b) if a == b => a,
            (a @ Change::Multiplied(_), _) if is_zero(2) => a,
            (_, b @ Change::Multiplied(_)) if is_zero(1) => b,
            _ => Change::Unknown,
        },
        // After a `detach`, too, the terms of the gradient no longer cancel.
        _ => Change::Unknown,
    }
}
