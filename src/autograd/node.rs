//! Puts a computed result into Candle's graph. These are the crate's only `CustomOp` impls.

use std::cell::RefCell;
use std::sync::Mutex;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, Layout, MetalStorage, Result, Shape,
    Storage, Tensor, bail,
};

use crate::base::lock;

/// Maps a node and its gradient to what Candle adds to the gradient of each argument.
type Visit = dyn Fn(&Tensor, &Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync;

/// Makes `storage` a tensor that depends on one to three `arguments`. Backward calls `visit` there.
pub(super) fn node(
    name: &'static str,
    arguments: &[&Tensor],
    (storage, shape): (Storage, Shape),
    visit: impl Fn(&Tensor, &Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let held =
        Held { visit: Box::new(visit), _arguments: arguments.iter().copied().cloned().collect() };
    let node = Node { name, result: Mutex::new(Some((storage, shape))), held: Some(held) };
    match *arguments {
        [a] => a.apply_op1(node),
        [a, b] => a.apply_op2(b, node),
        [a, b, c] => a.apply_op3(b, c, node),
        _ => unreachable!("a node has one to three arguments"),
    }
}

/// The kernels run before the node is made, so its forward only hands their result to Candle.
struct Node {
    name: &'static str,
    result: Mutex<Option<(Storage, Shape)>>,
    /// `None` only while the node is dropped.
    held: Option<Held>,
}

/// All through which a node keeps the graph above it alive.
struct Held {
    visit: Box<Visit>,
    /// Candle lets go of its own references first, so these are the last.
    _arguments: Vec<Tensor>,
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

            #[allow(unused_variables)]
            fn bwd(&self, $($argument: &Tensor,)+ node: &Tensor, grad: &Tensor) -> Result<$gradients> {
                let held = self.held.as_ref().expect("the node is alive");
                let mut gradients = (held.visit)(node, grad)?.into_iter();
                $(let $argument = gradients.next().flatten();)+
                Ok(($($argument),+))
            }
        }
    };
    (@forward $method:ident, $device:ident, $storage:ty, $($argument:ident),+) => {
        #[allow(unused_variables)]
        fn $method(&self, $($argument: &$storage, _: &Layout),+) -> Result<($storage, Shape)> {
            match lock(&self.result).take() {
                Some((Storage::$device(storage), shape)) => Ok((storage, shape)),
                _ => bail!("{}: the result is not on the device of the inputs", self.name),
            }
        }
    };
}
custom_op!(CustomOp1, Option<Tensor>, a);
custom_op!(CustomOp2, (Option<Tensor>, Option<Tensor>), a, b);
custom_op!(CustomOp3, (Option<Tensor>, Option<Tensor>, Option<Tensor>), a, b, c);

thread_local! {
    /// While a node is dropped: the others that this has set free.
    static FREED: RefCell<Option<Vec<Held>>> = const { RefCell::new(None) };
}

/// Frees a chain of nodes in a loop, where recursion would overflow the stack.
impl Drop for Node {
    fn drop(&mut self) {
        let is_first = FREED.try_with(|freed| {
            let mut freed = freed.borrow_mut();
            let is_first = freed.is_none();
            freed.get_or_insert_default().extend(self.held.take());
            is_first
        });
        if is_first == Ok(true) {
            let _done = EndOfDrop;
            while let Some(held) = FREED.with_borrow_mut(|freed| freed.as_mut()?.pop()) {
                drop(held);
            }
        }
    }
}

/// Ends the loop, also if a user's closure panics when it is dropped.
struct EndOfDrop;

impl Drop for EndOfDrop {
    fn drop(&mut self) {
        drop(FREED.take());
    }
}
