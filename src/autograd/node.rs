//! A node of the crate's graph: how the gradient of one tensor gives those of its inputs.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::ThreadId;

use candle_core::{Result, Tensor};

use super::gradient::{Gradient, Gradients};
use super::shortcuts::Depth;
use crate::base::{Moment, lock};

/// Maps the gradient of a tensor to one for each input.
pub(super) type Backward = Box<dyn Fn(Gradient) -> Result<Gradients> + Send + Sync>;

/// The node of each input, or `None` for a constant.
pub(super) type Inputs = Vec<Option<Arc<Node>>>;

pub(super) enum Source {
    Variable(Tensor),
    Op(Backward),
}

/// The fields are dropped in this order, so `inputs` are the last to hold what lies below.
pub(super) struct Node {
    /// When its tensor was made. That names the node, and is later than all its inputs.
    pub made: Moment,
    /// For an op, the thread that made the node.
    pub maker: Option<ThreadId>,
    /// How many of Candle's own ops lead to it in a row.
    pub candle_depth: usize,
    /// The scalar that stands for it in Candle's graph. See [`bridge`](super::bridge).
    pub proxy: OnceLock<Tensor>,
    pub depth: Depth,
    pub source: Source,
    pub inputs: InputChain,
    pub _listing: Listing,
}

/// The nodes that are alive, so that each tensor gets only one.
static LISTED: Mutex<BTreeMap<Moment, Weak<Node>>> = Mutex::new(BTreeMap::new());

impl Node {
    pub fn find(made: Moment) -> Option<Arc<Self>> {
        lock(&LISTED).get(&made).and_then(Weak::upgrade)
    }

    /// Lets [`find`](Self::find) find it. If another thread was quicker, this returns that one's node.
    pub fn listed(self: Arc<Self>) -> Arc<Self> {
        let mut listed = lock(&LISTED);
        let entry = listed.entry(self.made).or_default();
        let earlier = entry.upgrade();
        if earlier.is_none() {
            *entry = Arc::downgrade(&self);
        }
        // Dropping a node takes the lock.
        drop(listed);
        earlier.unwrap_or(self)
    }

    pub fn of_variable(variable: Tensor) -> Arc<Self> {
        let made = Moment::of(&variable);
        let node = Self {
            made,
            maker: None,
            candle_depth: 0,
            proxy: OnceLock::new(),
            depth: Depth::default(),
            source: Source::Variable(variable),
            inputs: InputChain(Vec::new()),
            _listing: Listing(made),
        };
        Arc::new(node).listed()
    }

    pub fn variable(&self) -> Option<&Tensor> {
        match &self.source {
            Source::Variable(variable) => Some(variable),
            Source::Op(_) => None,
        }
    }

    pub fn tracked_inputs(&self) -> impl Iterator<Item = &Arc<Self>> {
        self.inputs.0.iter().flatten()
    }
}

/// Takes a node off the list when it is dropped.
pub(super) struct Listing(pub Moment);

impl Drop for Listing {
    fn drop(&mut self) {
        let mut listed = lock(&LISTED);
        if listed.get(&self.0).is_some_and(|node| node.strong_count() == 0) {
            listed.remove(&self.0);
        }
    }
}

/// Frees the nodes below in a loop, where recursion would overflow the stack.
pub(super) struct InputChain(pub Inputs);

impl Drop for InputChain {
    fn drop(&mut self) {
        while let Some(input) = self.0.pop() {
            if let Some(mut freed) = input.and_then(Arc::into_inner) {
                self.0.append(&mut freed.inputs.0);
            }
        }
    }
}
