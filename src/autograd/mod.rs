//! Automatic differentiation: the graph, the backward pass, and the rules for Candle's ops.
//! docs/autograd.md explains how they fit together.
//!
//! One of the crate's ops is a struct that holds its inputs and options, implements [`Operator`] and a
//! kernel trait for each device, and is run by [`apply`]. One with several outputs uses a [`Recording`].

mod adoption;
mod apply;
mod attach;
mod bridge;
#[allow(unsafe_code)]
mod candle_graph;
mod checkpoint;
mod factors;
mod function;
mod gradient;
mod isolated;
mod kernel;
#[allow(unsafe_code)]
mod no_grad;
mod node;
mod operator;
mod pass;
mod pending;
mod recall;
mod recording;
mod rules;
mod seal;
mod shortcuts;
mod slice;
mod step_gradients;
mod tensors;
#[cfg(test)]
mod tests;
mod upstream;

pub(crate) use apply::apply;
pub(crate) use attach::attach;
pub use checkpoint::checkpoint;
pub(crate) use factors::Factors;
pub use function::{Function, FunctionContext};
pub(crate) use gradient::{Gradient, Gradients, Sparse, keeps_gradient_graphs};
pub(crate) use kernel::{CpuKernel, Kernels, Phase, SavedBy, Storages, run_kernel};
#[cfg(feature = "cuda")]
pub(crate) use kernel::{CudaKernel, cuda_gradients};
pub(crate) use no_grad::as_recorded;
pub use no_grad::no_grad;
pub(crate) use operator::Operator;
pub use pass::backward;
pub(crate) use recording::Recording;
pub(crate) use step_gradients::StepGradients;
pub use tensors::Tensors;
pub(crate) use upstream::Upstream;
