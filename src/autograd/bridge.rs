//! Lets Candle's own `loss.backward()` drive the crate's graph.
//!
//! Each node has a proxy in Candle's graph: a scalar on the CPU, which hangs from the proxies of the
//! node's inputs. The output of one of the crate's ops hangs from its proxy alone:
//!
//! ```text
//! x ── proxy of x ── proxy of x.tanh() ── proxy of f ── f(x.tanh())
//! ```
//!
//! So Candle never sees the ops below `f`, and only orders the visits. The gradients stay in the crate's
//! [`Pending`], until they reach a variable. In place of a gradient, a
//! proxy gets a ticket: a scalar whose graph holds the pass. So a pass lives for as long as Candle has a
//! visit left to make, and one that fails leaves nothing behind.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use candle_core::op::Op;
use candle_core::{
    CpuStorage, CustomOp1, CustomOp2, CustomOp3, Error, Layout, Result, Shape, Storage, Tensor,
    TensorId, bail,
};

use super::candle_graph::CandleGraph;
use super::gradient::Gradient;
use super::node::{Backward, InputChain, Inputs, Listing, Node, Source};
use super::pending::Pending;
use super::shortcuts::Depth;
use crate::base::pauses::Pauses;
use crate::base::{Moment, lock};

/// The node of an op, with its proxy. `made` gets that proxy, and tells when the node's tensor was made.
pub(super) fn node(
    candle: CandleGraph,
    inputs: Inputs,
    backward: Backward,
    candle_depth: usize,
    made: impl FnOnce(&Tensor) -> Moment,
) -> Arc<Node> {
    let node = Arc::new_cyclic(|node| {
        let below: Vec<&Depth> = inputs.iter().flatten().map(|input| &input.depth).collect();
        let proxy = proxy(candle, node.clone(), &Depth::shortcuts(&below), &inputs);
        let made = made(&proxy);
        Node {
            made,
            maker: Some(Pauses::of_this_thread().owner),
            candle_depth,
            depth: Depth::above(&below, &proxy),
            proxy: proxy.into(),
            source: Source::Op(backward),
            inputs: InputChain(inputs),
            _listing: Listing(made),
        }
    });
    node.listed()
}

/// The proxy of `node`, which has these inputs.
///
/// Ops hang from a proxy of a variable, which hands Candle the sum of their gradients. Candle would add up a
/// whole tensor for each op, though a loop may take thousands of slices, and on Arm it rounds bf16 sums towards zero.
fn proxy(candle: CandleGraph, node: Weak<Node>, shortcuts: &[Tensor], inputs: &Inputs) -> Tensor {
    let argument = |input: &Arc<Node>| match input.variable() {
        Some(variable) => input.proxy.get_or_init(|| relay(candle, &[variable])).clone(),
        None => input.proxy.get().expect("an op's node is made with its proxy").clone(),
    };
    let arguments: Vec<Tensor> = inputs.iter().flatten().map(argument).collect();
    let stop = Stop { candle, name: "proxy", role: Role::Proxy(node) };
    scalar(stop, &shortcuts.iter().chain(&arguments).collect::<Vec<_>>())
}

fn relay(candle: CandleGraph, arguments: &[&Tensor]) -> Tensor {
    scalar(Stop { candle, name: "relay", role: Role::Relay }, arguments)
}

/// The tensor that users get, over the storage of `result`. It keeps `node` alive, which the caller sets next.
pub(super) fn output(
    candle: CandleGraph,
    name: &'static str,
    result: &Tensor,
    proxy: &Tensor,
    node: Arc<OnceLock<Arc<Node>>>,
) -> Tensor {
    let stop = Stop { candle, name, role: Role::Output(node) };
    candle.view_made_by(Op::CustomOp1(proxy.clone(), Arc::new(Box::new(stop))), result)
}

/// A scalar 1 that hangs from `arguments`, of which there is at least one.
fn scalar(stop: Stop, arguments: &[&Tensor]) -> Tensor {
    let candle = stop.candle;
    let op = match *arguments {
        [a] => Op::CustomOp1(a.clone(), Arc::new(Box::new(stop))),
        [a, b] => Op::CustomOp2(a.clone(), b.clone(), Arc::new(Box::new(stop))),
        [a, b, c] => Op::CustomOp3(a.clone(), b.clone(), c.clone(), Arc::new(Box::new(stop))),
        _ => {
            // A custom op has at most three arguments.
            let parts = arguments.chunks(arguments.len().div_ceil(3));
            let relays: Vec<Tensor> = parts.map(|part| relay(candle, part)).collect();
            return scalar(stop, &relays.iter().collect::<Vec<_>>());
        }
    };
    candle.result_of(op, Storage::Cpu(CpuStorage::F32(vec![1.0])), ().into())
}

/// What one call of `Tensor::backward` has found so far.
#[derive(Default)]
struct Pass {
    pending: Pending,
    /// The proxies that have a ticket and wait for their visit.
    expected: HashSet<TensorId>,
}

thread_local! {
    /// The calls that are running, nested in each other. Each lends every op its gradient from one local
    /// variable, so the address of that names the call.
    static RUNNING: RefCell<Vec<(usize, Weak<Mutex<Pass>>)>> = RefCell::default();
}

/// The pass that has lent `grad`.
fn pass_of(grad: &Tensor) -> Arc<Mutex<Pass>> {
    let call = std::ptr::from_ref(grad).addr();
    RUNNING.with_borrow_mut(|running| {
        running.retain(|(_, pass)| pass.strong_count() > 0);
        let known = running.iter().find(|(other, _)| *other == call);
        known.and_then(|(_, pass)| pass.upgrade()).unwrap_or_else(|| {
            let pass = Arc::default();
            running.push((call, Arc::downgrade(&pass)));
            pass
        })
    })
}

/// The crate's only custom op: a place where Candle's backward calls in.
struct Stop {
    candle: CandleGraph,
    name: &'static str,
    role: Role,
}

enum Role {
    Output(Arc<OnceLock<Arc<Node>>>),
    Proxy(Weak<Node>),
    /// Has no work of its own.
    Relay,
    Ticket {
        _pass: Arc<Mutex<Pass>>,
    },
}

impl Stop {
    /// Candle visits `tensor`. The result is what it must add to the gradient of each argument.
    fn visit(
        &self,
        arguments: &[&Tensor],
        tensor: &Tensor,
        grad: &Tensor,
    ) -> Result<Vec<Option<Tensor>>> {
        let shared = pass_of(grad);
        let mut pass = lock(&shared);
        if let Role::Output(node) = &self.role {
            pass.pending.add(node.get().ok_or_else(lost)?, Gradient::Shared(grad.clone()))?;
        } else if !pass.expected.remove(&tensor.id()) || grad.to_scalar::<f32>()? != 1.0 {
            // Candle has dropped a ticket early, or lends gradients from several places.
            return Err(lost());
        }
        if let Role::Proxy(node) = &self.role {
            let node = node.upgrade().ok_or_else(lost)?;
            if let Some(gradient) = pass.pending.take(node.made) {
                pass.pending.pass_on(&node, gradient)?;
            }
        }
        let for_candle = |&argument: &&Tensor| {
            if argument.is_variable() {
                let gradient = pass.pending.take(Moment::of(argument));
                return gradient.map(Gradient::into_tensor).transpose();
            }
            let role = Role::Ticket { _pass: Arc::clone(&shared) };
            let ticket = || scalar(Self { candle: self.candle, name: "ticket", role }, &[argument]);
            Ok(pass.expected.insert(argument.id()).then(ticket))
        };
        arguments.iter().map(for_candle).collect()
    }
}

fn lost() -> Error {
    Error::msg(
        "backward: a gradient did not arrive whole, so this build of candle-core runs backward in a way that candle-fused does not know; expected that of candle-core 0.11.1, or candle_fused::backward",
    )
}

macro_rules! custom_op {
    ($trait:ident, $gradients:ty, $($argument:ident),+) => {
        #[allow(unused_variables)]
        impl $trait for Stop {
            fn name(&self) -> &'static str {
                self.name
            }

            fn cpu_fwd(&self, $($argument: &CpuStorage, _: &Layout),+) -> Result<(CpuStorage, Shape)> {
                bail!("{}: Candle ran this op's forward a second time, expected only its backward", self.name)
            }

            fn bwd(&self, $($argument: &Tensor,)+ tensor: &Tensor, grad: &Tensor) -> Result<$gradients> {
                let mut gradients = self.visit(&[$($argument),+], tensor, grad)?.into_iter();
                $(let $argument = gradients.next().flatten();)+
                Ok(($($argument),+))
            }
        }
    };
}
custom_op!(CustomOp1, Option<Tensor>, a);
custom_op!(CustomOp2, (Option<Tensor>, Option<Tensor>), a, b);
custom_op!(CustomOp3, (Option<Tensor>, Option<Tensor>, Option<Tensor>), a, b, c);

#[cfg(test)]
mod tests {
    use candle_core::{Device, Var};

    use super::*;

    /// Plays the part of a Candle that has changed.
    #[test]
    fn a_broken_assumption_is_an_error() -> Result<()> {
        let candle = CandleGraph::checked()?;
        let relay = Stop { candle, name: "relay", role: Role::Relay };
        let x = Var::new(0f32, &Device::Cpu)?;
        let (one, two) = (Tensor::new(1f32, &Device::Cpu)?, Tensor::new(2f32, &Device::Cpu)?);
        let ticket_from = |grad: &Tensor| {
            let pass = pass_of(grad);
            lock(&pass).expected.insert(x.id());
            pass
        };
        let is_refused = |grad| {
            let outcome = relay.visit(&[], &x, grad);
            outcome.is_err_and(|error| error.to_string().contains("did not arrive whole"))
        };

        let held = ticket_from(&one);
        assert!(!is_refused(&one));
        drop(held);
        drop(ticket_from(&one));
        assert!(is_refused(&one), "a ticket was dropped early");
        let _from_two_places = (ticket_from(&one), ticket_from(&two));
        assert!(is_refused(&two), "half of the gradient is in another pass");
        Ok(())
    }
}
