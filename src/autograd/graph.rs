//! Direct edges between the crate's ops, inside Candle's graph.
//!
//! An op makes two nodes. Its token is a scalar that holds the backward, and its output hangs from
//! the token. When another op of the crate takes that output, it hangs from the token instead:
//!
//! ```text
//! x ── token of f ── token of g ── g(f(x))
//!          └── f(x), which is freed unless a backward or the user holds it
//! ```
//!
//! Candle still orders the visits, but the gradients between tokens travel as [parcels](parcel).

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use candle_core::{DType, Result, Shape, Storage, Tensor, TensorId};

use super::node::node;
use super::parcel::{self, Keeper, PassId};
use super::{Gradient, Gradients, Upstream, pass};
use crate::base::lock;
use crate::primitives::{filled, filled_like, untracked};

/// What one of the crate's nodes is.
enum Role {
    Token { made: Mark, last_linked: Mark },
    Output { token: Tensor },
}

static ROLES: LazyLock<Mutex<HashMap<TensorId, Role>>> = LazyLock::new(Mutex::default);
static TOKENS_MADE: AtomicU64 = AtomicU64::new(0);

/// A node holds this, and so keeps its entry in [`ROLES`] for as long as it lives.
#[derive(Default)]
struct Entry(OnceLock<TensorId>);

impl Entry {
    fn fill(&self, node: &Tensor, role: Role) {
        lock(&ROLES).insert(*self.0.get_or_init(|| node.id()), role);
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let role = self.0.get().and_then(|id| lock(&ROLES).remove(id));
        // Outside the lock, since this may free a token.
        drop(role);
    }
}

/// Makes `storage` a tensor that depends on `inputs`, which are tracked. `backward` maps its gradient
/// to theirs. If there are no inputs, `backward` is dropped with all that it holds.
pub(crate) fn attach(
    name: &'static str,
    inputs: &[Tensor],
    storage: Storage,
    shape: Shape,
    backward: impl Fn(&Upstream) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    attach_boxed(name, inputs, (storage, shape), Box::new(backward))
}

type Backward = Box<dyn Fn(&Upstream) -> Result<Gradients> + Send + Sync>;

fn attach_boxed(
    name: &'static str,
    inputs: &[Tensor],
    result: (Storage, Shape),
    backward: Backward,
) -> Result<Tensor> {
    if inputs.is_empty() {
        return Ok(untracked(result.0, result.1));
    }
    let [token_entry, output_entry] = [(); 2].map(|()| Arc::new(Entry::default()));
    let held = Arc::clone(&token_entry);
    let token = node_above(name, inputs, token_shape(&inputs[0]), move |token, count| {
        let _held = &held;
        let incoming = match pass::begin(PassId::of(count)) {
            None => parcel::receive(name, token, count)?.pop().flatten(),
            upstream => upstream,
        };
        match incoming {
            Some(gradient) if pass::stops_at(PassId::of(count), token) => {
                pass::collect(token, gradient).map(|()| Vec::new())
            }
            Some(gradient) => backward(&Upstream::new(gradient)?),
            None => Ok(Vec::new()),
        }
    })?;
    let made = Mark(TOKENS_MADE.fetch_add(1, Ordering::Relaxed));
    token_entry.fill(&token, Role::Token { made, last_linked: made });

    let (held, to) = (Arc::clone(&output_entry), token.clone());
    let anchor = anchor_beside(&token)?;
    let arguments: Vec<&Tensor> = [&token].into_iter().chain(&anchor).collect();
    let output = node(name, &arguments, result, move |_, grad| {
        let (_held, pass) = (&held, PassId::of(grad));
        // Any pass but the crate's own comes to its first token this way.
        let needs_keeper = to.elem_count() == 0 && !pass::is_ours(pass);
        let keeper = needs_keeper.then(|| Keeper::in_scalar(pass, to.device())).transpose()?;
        Ok(vec![parcel::send(pass, &to, vec![Some(Gradient::Shared(grad.clone()))])?, keeper])
    })?;
    output_entry.fill(&output, Role::Output { token });
    Ok(output)
}

/// A scalar, or on CUDA an empty tensor: see [`parcel`].
fn token_shape(input: &Tensor) -> Shape {
    if input.device().is_cuda() { 0.into() } else { ().into() }
}

/// For an empty token, the constant whose gradient holds a [`Keeper`]. Nothing reads its value.
fn anchor_beside(token: &Tensor) -> Result<Option<Tensor>> {
    match token.device() {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(device) => {
            let storage = crate::cuda::Gpu::new(device)?.buffer(DType::F32, 1)?;
            Ok(Some(untracked(Storage::Cuda(storage), ())))
        }
        _ => Ok(None),
    }
}

/// The scalar at which a pass from `output` starts, and takes its gradient from [`pass::begin`].
pub(super) fn start_for(output: &Tensor) -> Result<Tensor> {
    if let Some(Role::Output { token }) = lock(&ROLES).get(&output.id())
        && token.elem_count() > 0
    {
        return Ok(token.clone());
    }
    node_above("backward", std::slice::from_ref(output), ().into(), |_, grad| {
        Ok(vec![pass::begin(PassId::of(grad))])
    })
}

/// A node of zeros that depends on `inputs`. `visit` maps it and its gradient in Candle to their
/// gradients; an input that it leaves out gets none.
fn node_above(
    name: &'static str,
    inputs: &[Tensor],
    shape: Shape,
    visit: impl Fn(&Tensor, &Tensor) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    let groups = inputs.chunks(inputs.len().div_ceil(3));
    let edges = groups.map(|group| Edge::to(name, group)).collect::<Result<Vec<_>>>()?;
    let ends: Vec<Tensor> = edges.iter().map(|edge| edge.end().clone()).collect();
    let zeros = (filled(0.0, shape.elem_count(), DType::F32, inputs[0].device())?, shape);
    node(name, &ends.iter().collect::<Vec<_>>(), zeros, move |scalar, grad| {
        let mut gradients = visit(scalar, grad)?.into_iter();
        edges.iter().map(|edge| edge.carry(PassId::of(grad), &mut gradients)).collect()
    })
}

enum Edge {
    /// To a variable, or to the result of one of Candle's own ops.
    Plain(Tensor),
    /// To a scalar that takes a parcel of so many gradients.
    Direct(Tensor, usize),
}

impl Edge {
    fn to(name: &'static str, inputs: &[Tensor]) -> Result<Self> {
        let [input] = inputs else { return Self::to_several(name, inputs) };
        let mut roles = lock(&ROLES);
        let end = match roles.get(&input.id()) {
            Some(Role::Output { token }) => token.clone(),
            Some(Role::Token { .. }) => input.clone(),
            None => return Ok(Self::Plain(input.clone())),
        };
        if let Some(Role::Token { last_linked, .. }) = roles.get_mut(&end.id()) {
            *last_linked = Mark::now();
        }
        Ok(Self::Direct(end, 1))
    }

    /// A node has at most three arguments, so further ones hang from a scalar that passes theirs on.
    fn to_several(name: &'static str, inputs: &[Tensor]) -> Result<Self> {
        let relay = node_above(name, inputs, token_shape(&inputs[0]), move |relay, count| {
            parcel::receive(name, relay, count)
        })?;
        Ok(Self::Direct(relay, inputs.len()))
    }

    fn end(&self) -> &Tensor {
        match self {
            Self::Plain(end) | Self::Direct(end, _) => end,
        }
    }

    /// Takes this edge's share of `gradients`, and returns what Candle must add at its end.
    fn carry(
        &self,
        pass: PassId,
        gradients: &mut impl Iterator<Item = Option<Gradient>>,
    ) -> Result<Option<Tensor>> {
        let mut next = || gradients.next().flatten();
        match self {
            Self::Direct(end, width) => {
                parcel::send(pass, end, (0..*width).map(|_| next()).collect())
            }
            Self::Plain(end) => match next() {
                Some(gradient) if end.is_variable() && pass::is_ours(pass) => {
                    pass::collect(end, gradient).map(|()| None)
                }
                Some(gradient) => gradient.into_tensor().map(Some),
                None if end.is_variable() => Ok(None),
                // Candle panics if a tracked intermediate is left without a gradient.
                None => filled_like(0.0, end).map(Some),
            },
        }
    }
}

/// A point in the making of the graph: how many tokens there had been.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct Mark(u64);

impl Mark {
    pub fn now() -> Self {
        Self(TOKENS_MADE.load(Ordering::Relaxed))
    }

    /// The tokens among `nodes` that are older than this mark, and that may get a gradient from a newer
    /// node: by a direct edge, or from one of Candle's ops through their output.
    pub fn older_tokens_in_use(self, nodes: &[&Tensor]) -> Vec<Tensor> {
        let roles = lock(&ROLES);
        let (mut with_output, mut tokens) = (HashSet::new(), Vec::new());
        // An output comes before its token.
        for &node in nodes {
            match roles.get(&node.id()) {
                Some(Role::Output { token }) => {
                    with_output.insert(token.id());
                }
                Some(Role::Token { made, last_linked })
                    if *made < self
                        && (*last_linked >= self || with_output.contains(&node.id())) =>
                {
                    tokens.push(node.clone())
                }
                _ => {}
            }
        }
        tokens
    }
}

/// How many tokens and outputs there are, in all graphs.
pub(super) fn live_nodes() -> usize {
    lock(&ROLES).len()
}

/// Whether Candle keeps the graphs of gradients, for second derivatives. Like Candle, this reads
/// the environment once per thread.
pub(super) fn keeps_gradient_graphs() -> bool {
    thread_local! {
        static KEEPS: bool = std::env::var("CANDLE_GRAD_DO_NOT_DETACH")
            .is_ok_and(|value| !value.is_empty() && value != "0");
    }
    KEEPS.with(|keeps| *keeps)
}
