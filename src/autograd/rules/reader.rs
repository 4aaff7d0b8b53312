//! What the rules may look at in Candle's graph.

use candle_core::Tensor;
use candle_core::op::Op;

use crate::autograd::candle_graph::CandleGraph;
use crate::base::Moment;
use crate::base::pauses::{Activity, Pauses};

/// Candle's graph as one thread sees it.
pub(in crate::autograd) struct Reader {
    pub candle: CandleGraph,
    pub pauses: Pauses,
}

impl Reader {
    /// For a rule that spans several ops: the op that made `tensor`, if a gradient surely passes through it.
    pub(super) fn op_below<'a>(&self, tensor: &'a Tensor) -> Option<&'a Op> {
        let op = self.candle.op_of(tensor)?;
        (self.pauses.activity_at(Moment::of(tensor)) == Activity::Recording).then_some(op)
    }

    /// The tensor that `tensor` is a view of, or else itself.
    pub(super) fn viewed<'a>(&self, mut tensor: &'a Tensor) -> &'a Tensor {
        loop {
            tensor = match self.candle.op_of(tensor) {
                Some(Op::Broadcast(x) | Op::Reshape(x)) => x,
                Some(Op::Narrow(x, ..) | Op::Transpose(x, ..) | Op::Permute(x, _)) => x,
                _ => return tensor,
            };
        }
    }
}
