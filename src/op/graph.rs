//! Puts a computed result into Candle's graph. These are the crate's only `CustomOp` impls.

use std::sync::Mutex;

use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, Layout, MetalStorage, Result, Shape,
    Storage, Tensor, bail,
};

use crate::cpu::pool::lock;

/// Maps the output's gradient to one entry per input.
type Backward = Box<dyn Fn(&Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync>;

pub(crate) fn untracked(storage: Storage, shape: impl Into<Shape>) -> Tensor {
    Tensor::from_storage(storage, shape, BackpropOp::none(), false)
}

/// The elements of `tensor`, in a storage of their own.
pub(crate) fn copy_of(tensor: &Tensor) -> Result<Storage> {
    use candle_core::backend::BackendStorage;
    let (storage, layout) = tensor.storage_and_layout();
    Ok(match &*storage {
        _ if tensor.elem_count() == 0 => storage.try_clone(layout)?,
        Storage::Cpu(data) => Storage::Cpu(data.to_dtype(layout, tensor.dtype())?),
        _ => {
            let dense = tensor.detach().force_contiguous()?;
            let (storage, layout) = dense.storage_and_layout();
            storage.try_clone(layout)?
        }
    })
}

/// Whether Candle keeps the graphs of gradients, for second derivatives. Like Candle, this reads
/// the environment once per thread.
pub(crate) fn keeps_gradient_graphs() -> bool {
    thread_local! {
        static KEEPS: bool = std::env::var("CANDLE_GRAD_DO_NOT_DETACH")
            .is_ok_and(|value| !value.is_empty() && value != "0");
    }
    KEEPS.with(|keeps| *keeps)
}

/// Makes `storage` a tensor that depends on `inputs` through `backward`. If none of them is
/// tracked, `backward` is dropped with all that it holds.
pub(crate) fn attach(
    name: &'static str,
    inputs: Vec<Tensor>,
    storage: Storage,
    shape: Shape,
    backward: impl Fn(&Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let tracked: Vec<bool> = inputs.iter().map(Tensor::track_op).collect();
    let arguments = inputs.into_iter().filter(Tensor::track_op).collect();
    let backward = move |grad: &Tensor| {
        let gradients = backward(grad)?.into_iter().zip(&tracked);
        Ok(gradients.filter_map(|(gradient, tracked)| tracked.then_some(gradient)).collect())
    };
    record(name, arguments, storage, shape, Box::new(backward))
}

fn record(
    name: &'static str,
    arguments: Vec<Tensor>,
    storage: Storage,
    shape: Shape,
    backward: Backward,
) -> Result<Tensor> {
    if arguments.is_empty() {
        return Ok(untracked(storage, shape));
    }
    let node = Node { name, output: Mutex::new(Some(storage)), shape, backward };
    match &arguments[..] {
        [a] => a.apply_op1(node),
        [a, b] => a.apply_op2(b, node),
        [a, b, c] => a.apply_op3(b, c, node),
        _ => bail!("{name}: a node holds at most three tracked inputs"),
    }
}

/// The kernels run before the node is made, so its forward only hands their result to Candle.
struct Node {
    name: &'static str,
    output: Mutex<Option<Storage>>,
    shape: Shape,
    backward: Backward,
}

impl Node {
    fn gradients<const N: usize>(
        &self,
        arguments: [&Tensor; N],
        grad: &Tensor,
    ) -> Result<[Option<Tensor>; N]> {
        let mut computed = (self.backward)(grad)?.into_iter();
        let mut gradients = [const { None }; N];
        for (gradient, argument) in gradients.iter_mut().zip(arguments) {
            *gradient = match computed.next().flatten() {
                // Candle panics if a tracked intermediate is left without a gradient.
                None if !argument.is_variable() => Some(argument.zeros_like()?),
                computed => computed,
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

            fn bwd(&self, $($argument: &Tensor,)+ _: &Tensor, grad: &Tensor) -> Result<$gradients> {
                let [$($argument),+] = self.gradients([$($argument),+], grad)?;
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
