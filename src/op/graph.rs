//! Puts a computed result into Candle's graph. These are the crate's only `CustomOp` impls.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, DType, Layout, MetalStorage, Result,
    Shape, Storage, Tensor, bail,
};

use super::pass::{self, PassId};
use crate::base::lock;
use crate::primitives::{copy_of, untracked};

/// Maps a node's result and its gradient to one entry per argument.
type NodeBackward = Box<dyn Fn(&Tensor, &Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync>;

/// Whether Candle keeps the graphs of gradients, for second derivatives. Like Candle, this reads
/// the environment once per thread.
pub(crate) fn keeps_gradient_graphs() -> bool {
    thread_local! {
        static KEEPS: bool = std::env::var("CANDLE_GRAD_DO_NOT_DETACH")
            .is_ok_and(|value| !value.is_empty() && value != "0");
    }
    KEEPS.with(|keeps| *keeps)
}

/// Makes `storage` a tensor that depends on `inputs` through `backward`, which maps that tensor and
/// its gradient to one new tensor for each tracked input. If no input is tracked, `backward` is
/// dropped with all that it holds.
pub(crate) fn attach(
    name: &'static str,
    inputs: Vec<Tensor>,
    storage: Storage,
    shape: Shape,
    backward: impl Fn(&Tensor, &Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let tracked: Vec<bool> = inputs.iter().map(Tensor::track_op).collect();
    let arguments = inputs.into_iter().filter(Tensor::track_op).collect();
    let backward = move |result: &Tensor, grad: &Tensor| {
        let gradients = backward(result, grad)?.into_iter().zip(&tracked);
        Ok(gradients.filter_map(|(gradient, tracked)| tracked.then_some(gradient)).collect())
    };
    record(name, arguments, storage, shape, Box::new(backward))
}

/// Like [`attach`] for one input, whose gradient other tensors may share.
pub(crate) fn attach_shared(
    name: &'static str,
    input: &Tensor,
    storage: Storage,
    shape: Shape,
    backward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    let backward: NodeBackward = Box::new(move |_, grad| Ok(vec![Some(backward(grad)?)]));
    input.apply_op1(Node {
        name,
        output: Mutex::new(Some(storage)),
        shape,
        backward,
        owns_gradients: false,
    })
}

fn record(
    name: &'static str,
    mut arguments: Vec<Tensor>,
    storage: Storage,
    shape: Shape,
    mut backward: NodeBackward,
) -> Result<Tensor> {
    if arguments.len() > 3 {
        backward = link(name, &mut arguments, backward)?;
    }
    let node = |storage, shape| Node {
        name,
        output: Mutex::new(Some(storage)),
        shape,
        backward,
        owns_gradients: true,
    };
    match &arguments[..] {
        [] => Ok(untracked(storage, shape)),
        [a] => a.apply_op1(node(storage, shape)),
        [a, b] => a.apply_op2(b, node(storage, shape)),
        [a, b, c, ..] => a.apply_op3(b, c, node(storage, shape)),
    }
}

/// A Candle node has at most three arguments. This moves all but two behind a scalar node, whose
/// backward collects their gradients from a mailbox.
fn link(
    name: &'static str,
    arguments: &mut Vec<Tensor>,
    backward: NodeBackward,
) -> Result<NodeBackward> {
    let rest = arguments.split_off(2);
    let scalar = copy_of(&Tensor::zeros((), DType::F32, rest[0].device())?)?;
    let mailbox = Arc::new(Mutex::new(HashMap::new()));
    let inbox = Arc::clone(&mailbox);
    let collect = move |_: &Tensor, grad: &Tensor| match lock(&inbox).remove(&PassId::of(grad)) {
        Some(gradients) => Ok(gradients),
        None => bail!("{name}: the gradients of some inputs were not delivered"),
    };
    arguments.push(record(name, rest, scalar, ().into(), Box::new(collect))?);
    Ok(Box::new(move |result, grad| {
        let mut gradients = backward(result, grad)?;
        lock(&mailbox).insert(PassId::of(grad), gradients.split_off(2));
        Ok(gradients)
    }))
}

/// The kernels run before the node is made, so its forward only hands their result to Candle.
struct Node {
    name: &'static str,
    output: Mutex<Option<Storage>>,
    shape: Shape,
    backward: NodeBackward,
    /// Whether nothing else refers to the gradients, so that a pass may keep and change them.
    owns_gradients: bool,
}

impl Node {
    fn gradients<const N: usize>(
        &self,
        arguments: [&Tensor; N],
        result: &Tensor,
        grad: &Tensor,
    ) -> Result<[Option<Tensor>; N]> {
        let mut computed = (self.backward)(result, grad)?.into_iter();
        let mut gradients = [const { None }; N];
        for (gradient, argument) in gradients.iter_mut().zip(arguments) {
            *gradient = match (computed.next().flatten(), argument.is_variable()) {
                // Candle panics if a tracked intermediate is left without a gradient.
                (None, false) => Some(argument.zeros_like()?),
                (Some(gradient), true) if self.owns_gradients => {
                    pass::offer(PassId::of(grad), argument, gradient)?
                }
                (computed, _) => computed,
            };
        }
        Ok(gradients)
    }
}

macro_rules! custom_op {
    ($trait:ident, $gradients:ty, $($argument:ident),+) => {
        impl $trait for Node {
            fn name(&self) -> &'static str {
                self.name
            }

            custom_op!(@forward cpu_fwd, Cpu, CpuStorage, $($argument),+);
            custom_op!(@forward cuda_fwd, Cuda, CudaStorage, $($argument),+);
            custom_op!(@forward metal_fwd, Metal, MetalStorage, $($argument),+);

            fn bwd(&self, $($argument: &Tensor,)+ result: &Tensor, grad: &Tensor) -> Result<$gradients> {
                let [$($argument),+] = self.gradients([$($argument),+], result, grad)?;
                Ok(($($argument),+))
            }
        }
    };
    (@forward $method:ident, $device:ident, $storage:ty, $($argument:ident),+) => {
        #[allow(unused_variables)]
        fn $method(&self, $($argument: &$storage, _: &Layout),+) -> Result<($storage, Shape)> {
            match lock(&self.output).take() {
                Some(Storage::$device(storage)) => Ok((storage, self.shape.clone())),
                _ => bail!("{}: the result is not on the device of the inputs", self.name),
            }
        }
    };
}
custom_op!(CustomOp1, Option<Tensor>, a);
custom_op!(CustomOp2, (Option<Tensor>, Option<Tensor>), a, b);
custom_op!(CustomOp3, (Option<Tensor>, Option<Tensor>, Option<Tensor>), a, b, c);
