//! Reads and writes the op that made a tensor, which Candle keeps in a private field.
//!
//! `sorted_nodes` returns references into that field, so safe code can measure where it lies. That the
//! field is an `Option<Op>` which never changes is known only of the version that Cargo.toml pins.

use std::ops::Deref;
use std::sync::{Arc, LazyLock};

use candle_core::op::{BackpropOp, Op};
use candle_core::{DType, Device, Result, Shape, Storage, Tensor, Var, bail};

use crate::base::Moment;

/// Access to Candle's graph. There is a value of this type only if the checks have passed.
#[derive(Clone, Copy)]
pub(super) struct CandleGraph {
    /// Of the field, within what a `Tensor` points to.
    offset: usize,
}

/// What a `Tensor` wraps.
type Pointer = Arc<<Tensor as Deref>::Target>;

static CHECKED: LazyLock<Result<CandleGraph>> =
    LazyLock::new(|| CandleGraph::measure(Tensor::copy));

impl CandleGraph {
    pub fn checked() -> Result<Self> {
        match &*CHECKED {
            Ok(graph) => Ok(*graph),
            Err(error) => bail!("{error}"),
        }
    }

    /// The op that made `tensor`, if it is tracked and no variable.
    pub fn op_of(self, tensor: &Tensor) -> Option<&Op> {
        // SAFETY: every tensor has an `Option<Op>` at this offset, and never changes it.
        let op =
            unsafe { &*std::ptr::from_ref(&**tensor).byte_add(self.offset).cast::<Option<Op>>() };
        op.as_ref().filter(|_| !tensor.is_variable())
    }

    /// A tensor that Candle takes for the result of `op`. Its arguments may be on any device.
    pub fn result_of(self, op: Op, storage: Storage, shape: Shape) -> Tensor {
        // SAFETY: a `BackpropOp` has one field, of this type. The compiler checks that the sizes are equal.
        let op = unsafe { std::mem::transmute::<Option<Op>, BackpropOp>(Some(op)) };
        Tensor::from_storage(storage, shape, op, false)
    }

    /// The same over the storage of `values`, which it shares.
    pub fn view_made_by(self, op: Op, values: &Tensor) -> Tensor {
        let view = values.broadcast_as(values.shape()).expect("a shape broadcasts to itself");
        // SAFETY: a `Tensor` has one field, of this type. The compiler checks that the sizes are equal.
        let mut view = unsafe { std::mem::transmute::<Tensor, Pointer>(view) };
        let fields = Arc::get_mut(&mut view).expect("Candle has made a new tensor");
        // SAFETY: it has an `Option<Op>` at this offset, and nothing else refers to it yet.
        unsafe {
            *std::ptr::from_mut(fields).byte_add(self.offset).cast::<Option<Op>>() = Some(op);
            std::mem::transmute::<Pointer, Tensor>(view)
        }
    }

    /// How many clones of `tensor` there are, with itself.
    pub fn references_to(self, tensor: &Tensor) -> usize {
        // SAFETY: a `Tensor` has one field, of this type. The compiler checks that the sizes are equal.
        let clone = unsafe { std::mem::transmute::<Tensor, Pointer>(tensor.clone()) };
        Arc::strong_count(&clone) - 1
    }

    /// Finds the field through two kinds of op, and then reads one of them back. `copy` is Candle's.
    fn measure(copy: fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let x = Var::zeros(3, DType::F32, &Device::Cpu)?.into_inner();
        let (copied, narrowed) = (copy(&x)?, x.narrow(0, 1, 2)?);
        let first = offset_of_op(&copied, &Some(Op::Copy(x.clone())));
        let second = offset_of_op(&narrowed, &Some(Op::Narrow(x.clone(), 0, 1, 2)));
        let ids_grow = [&x, &copied, &narrowed].map(Moment::of).is_sorted_by(|a, b| a < b);
        if let Some(offset) = first.filter(|_| first == second && ids_grow) {
            let graph = Self { offset };
            let reads_back = matches!(graph.op_of(&narrowed), Some(Op::Narrow(of, 0, 1, 2)) if of.id() == x.id());
            if reads_back && graph.op_of(&narrowed.detach()).is_none() {
                return Ok(graph);
            }
        }
        bail!(
            "candle-fused cannot read the graph of this candle-core, so it cannot compute gradients; expected candle-core 0.11.1, with no patch to its Tensor or its Op"
        )
    }
}

/// Where the `Option<Op>` of `output` lies, if it is an op like `model`.
fn offset_of_op(output: &Tensor, model: &Option<Op>) -> Option<usize> {
    fn address<T>(value: &T) -> usize {
        std::ptr::from_ref(value).addr()
    }

    let (Some(Op::Copy(argument)) | Some(Op::Narrow(argument, ..))) = model else { return None };
    let (fields, within_op) = (&**output, address(argument) - address(model));
    let offset =
        address(*output.sorted_nodes().get(1)?).checked_sub(address(fields) + within_op)?;
    let fits = offset + size_of::<Option<Op>>() <= size_of_val(fields);
    (fits && offset.is_multiple_of(align_of::<Option<Op>>())).then_some(offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_candle_that_records_otherwise_is_an_error() {
        assert!(CandleGraph::measure(Tensor::copy).is_ok());
        let records_nothing = |x: &Tensor| x.detach().copy();
        let makes_no_tensor = |x: &Tensor| Ok(x.clone());
        for changed in [records_nothing, makes_no_tensor] {
            let error = CandleGraph::measure(changed).err().expect("the check fails");
            assert!(error.to_string().contains("expected candle-core 0.11.1"));
        }
    }
}
