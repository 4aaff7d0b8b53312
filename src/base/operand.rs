//! An input of an op.

use std::ops::Deref;

use candle_core::{DType, Device, Shape, Tensor};

use super::{compute_dtype, modes};

/// A tensor, and whether its gradient is wanted. It dereferences to the tensor, unless the op has
/// not saved that for backward: then only the methods here are left.
#[derive(Clone)]
pub(crate) struct Operand {
    contents: Contents,
    is_wanted: bool,
}

#[derive(Clone)]
enum Contents {
    Values(Tensor),
    Forgotten(Shape, DType, Device),
}

impl Operand {
    /// The gradient is wanted if the tensor is tracked, except under `no_grad`.
    pub fn new(tensor: &Tensor) -> Self {
        Self::wanted_if(tensor.track_op() && !modes::current().no_grad, tensor.clone())
    }

    pub fn wanted_if(is_wanted: bool, tensor: Tensor) -> Self {
        Self { contents: Contents::Values(tensor), is_wanted }
    }

    pub fn is_wanted(&self) -> bool {
        self.is_wanted
    }

    /// Lets go of the values.
    pub fn forget(&mut self) {
        self.contents =
            Contents::Forgotten(self.shape().clone(), self.dtype(), self.device().clone());
    }

    pub fn save_if(&mut self, is_needed: bool) {
        if !is_needed {
            self.forget();
        }
    }

    pub fn values(&self) -> Option<&Tensor> {
        match &self.contents {
            Contents::Values(tensor) => Some(tensor),
            Contents::Forgotten(..) => None,
        }
    }

    pub fn shape(&self) -> &Shape {
        match &self.contents {
            Contents::Values(tensor) => tensor.shape(),
            Contents::Forgotten(shape, ..) => shape,
        }
    }

    pub fn dtype(&self) -> DType {
        match &self.contents {
            Contents::Values(tensor) => tensor.dtype(),
            Contents::Forgotten(_, dtype, _) => *dtype,
        }
    }

    pub fn device(&self) -> &Device {
        match &self.contents {
            Contents::Values(tensor) => tensor.device(),
            Contents::Forgotten(.., device) => device,
        }
    }

    /// The bytes of an element in the compute type.
    pub fn wide_size(&self) -> usize {
        compute_dtype(self.dtype()).size_in_bytes()
    }

    pub fn dims(&self) -> &[usize] {
        self.shape().dims()
    }

    pub fn rank(&self) -> usize {
        self.shape().rank()
    }

    pub fn elem_count(&self) -> usize {
        self.shape().elem_count()
    }
}

impl Deref for Operand {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        self.values().expect("an op saves each input that its backward reads")
    }
}
