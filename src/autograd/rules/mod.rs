//! The derivative of each of Candle's ops, as PyTorch has it. In the rules, y is the op's result and g
//! its gradient.

mod by_op;
mod composites;
mod custom;
mod elementwise;
mod indexing;
mod matmul;
mod reader;
mod rule;
mod shapes;
mod slope;
mod spot_check;

use candle_core::Tensor;
use candle_core::op::{Op, ReduceOp};
pub(super) use reader::Reader;
pub(super) use rule::Rule;
use rule::flat;
pub(super) use spot_check::SpotChecks;

use crate::base::Moment;
use crate::base::pauses::{Activity, REMEMBERED};

impl Reader {
    /// The rule of the op that made `y`, if Candle has recorded one.
    pub fn rule_for(&self, y: &Tensor) -> Option<Rule> {
        let op = self.candle.op_of(y)?;
        let rule = composites::recognise(self, op, y).unwrap_or_else(|| self.rule_of(op, y));
        // A model may keep a view of a variable for good.
        let activity = self.pauses.activity_at(Moment::of(y));
        if activity == Activity::Forgotten && !self.viewed(y).is_variable() {
            let why = format!(
                "a tensor of shape {:?} that requires a gradient is older than the last {REMEMBERED} calls of no_grad, so it may have been made in one; expected it detached, or computed again",
                y.dims()
            );
            return Some(Rule::refused("backward", rule.inputs(), why));
        }
        Some(rule)
    }

    fn rule_of(&self, op: &Op, y: &Tensor) -> Rule {
        match op {
            Op::Cmp(x, _) | Op::Reduce(x, ReduceOp::ArgMin | ReduceOp::ArgMax, _) => {
                Rule::new("cmp", [flat(&[x])])
            }

            Op::Unary(x, kind) => elementwise::unary(*kind, x, y),
            Op::Binary(a, b, kind) => elementwise::binary(*kind, [a, b], y),
            Op::Affine { arg, mul, .. } => elementwise::affine(arg, *mul),
            Op::Powf(x, exponent) => elementwise::powf(x, *exponent),
            Op::WhereCond(condition, a, b) => elementwise::where_cond(condition, a, b),
            Op::Reduce(x, ReduceOp::Min | ReduceOp::Max, _) => elementwise::extreme(x, y),
            Op::Matmul(a, b) => matmul::rule(self, a, b),

            Op::Reduce(x, ReduceOp::Sum, _) => shapes::sum(x),
            Op::Broadcast(x) => shapes::broadcast(x),
            Op::Reshape(x) if shapes::is_reshape(x, y) => shapes::reshape(x),
            Op::Transpose(x, first, second) => shapes::transpose(x, *first, *second),
            Op::Permute(x, order) => shapes::permute(x, order),
            Op::Narrow(x, dim, start, _) => shapes::narrow(x, *dim, *start),
            Op::Cat(parts, dim) => shapes::cat(parts, *dim),
            Op::SliceScatter0(x, source, start) => shapes::slice_scatter(x, source, *start),
            Op::Copy(x) | Op::ToDType(x) | Op::ToDevice(x) => shapes::copy(x),

            // Candle records `unfold` as a reshape.
            Op::Reshape(x) => indexing::unfold(x, y),
            Op::Gather(x, ids, dim) => indexing::gather(x, ids, *dim),
            Op::IndexSelect(x, ids, dim) => indexing::index_select(x, ids, *dim),
            Op::IndexAdd(x, ids, source, dim) => indexing::index_add(x, ids, source, *dim),
            Op::Scatter(x, ids, source, dim) => indexing::scatter(x, ids, source, *dim),
            Op::ScatterAdd(x, ids, source, dim) => indexing::scatter_add(x, ids, source, *dim),
            Op::UpsampleNearest1D { arg, .. } | Op::UpsampleNearest2D { arg, .. } => {
                indexing::upsample_nearest(arg, y)
            }

            Op::Elu(x, alpha) => by_op::elu(x, *alpha),
            Op::Conv1D { arg, kernel, padding, stride, dilation }
            | Op::Conv2D { arg, kernel, padding, stride, dilation } => {
                by_op::conv([arg, kernel], [*padding, *stride, *dilation], None, y)
            }
            Op::ConvTranspose1D { arg, kernel, padding, output_padding, stride, dilation }
            | Op::ConvTranspose2D { arg, kernel, padding, output_padding, stride, dilation } => {
                by_op::conv([arg, kernel], [*padding, *stride, *dilation], Some(*output_padding), y)
            }
            Op::AvgPool2D { arg, kernel_size, stride } => {
                by_op::avg_pool(arg, *kernel_size, *stride, y)
            }
            Op::MaxPool2D { arg, kernel_size, stride } => {
                by_op::max_pool(arg, *kernel_size, *stride, y)
            }
            Op::UpsampleBilinear2D { arg, target_h, target_w, align_corners } => {
                by_op::bilinear(arg, [*target_h, *target_w], *align_corners, y)
            }

            Op::CustomOp1(x, op) => custom::of_one(x, op, y),
            Op::CustomOp2(a, b, op) => custom::of_two([a, b], op, y),
            Op::CustomOp3(a, b, c, op) => custom::of_three([a, b, c], op, y),
        }
    }
}
