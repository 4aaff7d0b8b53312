//! Records the steps that a closure takes.
//!
//! An [`Expr`](super::Expr) is `Copy` and has no lifetime, so it cannot point to its graph. The thread holds
//! that while the closure runs.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::Result;

use super::graph::{Graph, Id, Op};
use crate::base::{Check, require};

pub(super) const MOST_STEPS: usize = 1024;
pub(super) const MOST_REDUCTIONS: usize = 32;
/// Of inputs, and of outputs.
pub(super) const MOST_TENSORS: usize = 32;

/// A step, and the number of the trace that it belongs to. No trace has the number 0.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Traced {
    trace: u64,
    id: Id,
}

struct Trace {
    number: u64,
    graph: Graph,
    has_strangers: bool,
}

thread_local! {
    /// The innermost is last.
    static RUNNING: RefCell<Vec<Trace>> = const { RefCell::new(Vec::new()) };
}

/// Adds a step to the formula that this thread is tracing. Faults are reported when the closure returns.
pub(super) fn record(op: Op, operands: &[Traced]) -> Traced {
    RUNNING.with_borrow_mut(|running| {
        let Some(trace) = running.last_mut() else { return Traced::default() };
        trace.has_strangers |= operands.iter().any(|operand| operand.trace != trace.number);
        if trace.has_strangers || trace.graph.steps.len() > MOST_STEPS {
            return Traced::default();
        }
        let operands: Vec<Id> = operands.iter().map(|operand| operand.id).collect();
        let id = match op {
            Op::Input(position) => trace.graph.input(position, true),
            op => trace.graph.apply(op, &operands),
        };
        Traced { trace: trace.number, id }
    })
}

/// Ends the innermost trace, also after a panic.
struct Ending;

impl Drop for Ending {
    fn drop(&mut self) {
        RUNNING.with_borrow_mut(Vec::pop);
    }
}

/// The graph that `formula` builds from so many inputs, and the places of its outputs.
pub(super) fn trace(
    check: Check,
    inputs: usize,
    formula: Box<dyn FnOnce() -> Vec<Traced> + '_>,
) -> Result<(Graph, Vec<Id>)> {
    static STARTED: AtomicU64 = AtomicU64::new(1);
    let require_count = |what: &str, count: usize| {
        require!(
            check,
            (1..=MOST_TENSORS).contains(&count),
            "the formula has {count} {what}, expected from 1 to {MOST_TENSORS}"
        );
        Ok(())
    };
    require_count("inputs", inputs)?;
    let number = STARTED.fetch_add(1, Ordering::Relaxed);
    let trace = Trace { number, graph: Graph::default(), has_strangers: false };
    RUNNING.with_borrow_mut(|running| running.push(trace));
    let _ending = Ending;
    let outputs = formula();
    let (graph, has_strangers) = RUNNING.with_borrow_mut(|running| {
        let trace = running.last_mut().expect("`Ending` has not run");
        (std::mem::take(&mut trace.graph), trace.has_strangers)
    });

    require_count("outputs", outputs.len())?;
    require!(
        check,
        graph.steps.len() <= MOST_STEPS,
        "the formula has more than {MOST_STEPS} steps, expected at most that many; split it into several"
    );
    require!(
        check,
        !has_strangers && outputs.iter().all(|output| output.trace == number),
        "the formula uses an Expr from another formula or another thread, expected only those that its own closure makes"
    );
    let reductions = graph.steps.iter().filter(|step| step.op.is_reduction()).count();
    require!(
        check,
        reductions <= MOST_REDUCTIONS,
        "the formula has {reductions} row reductions, expected at most {MOST_REDUCTIONS}; split it into several"
    );
    Ok((graph, outputs.iter().map(|output| output.id).collect()))
}
