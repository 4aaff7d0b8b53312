//! One or several tensors, as users' closures and functions take and return them.

use candle_core::Tensor;

/// A `Tensor`, or an array, a `Vec`, a pair or a triple of them: what a [`checkpoint`](crate::checkpoint)
/// returns, and what a [`Function`](crate::Function) takes and returns. Implement it to use a struct of your own.
pub trait Tensors: Sized {
    /// The tensors, in order.
    fn into_tensors(self) -> Vec<Tensor>;

    /// The inverse of [`into_tensors`](Self::into_tensors), or `None` for a wrong number of tensors.
    fn from_tensors(tensors: Vec<Tensor>) -> Option<Self>;
}

impl Tensors for Vec<Tensor> {
    fn into_tensors(self) -> Vec<Tensor> {
        self
    }

    fn from_tensors(tensors: Vec<Tensor>) -> Option<Self> {
        Some(tensors)
    }
}

impl<const N: usize> Tensors for [Tensor; N] {
    fn into_tensors(self) -> Vec<Tensor> {
        self.into()
    }

    fn from_tensors(tensors: Vec<Tensor>) -> Option<Self> {
        tensors.try_into().ok()
    }
}

impl Tensors for Tensor {
    fn into_tensors(self) -> Vec<Tensor> {
        vec![self]
    }

    fn from_tensors(tensors: Vec<Tensor>) -> Option<Self> {
        Tensors::from_tensors(tensors).map(|[tensor]: [Tensor; 1]| tensor)
    }
}

impl Tensors for (Tensor, Tensor) {
    fn into_tensors(self) -> Vec<Tensor> {
        vec![self.0, self.1]
    }

    fn from_tensors(tensors: Vec<Tensor>) -> Option<Self> {
        <[Tensor; 2]>::from_tensors(tensors).map(Into::into)
    }
}

impl Tensors for (Tensor, Tensor, Tensor) {
    fn into_tensors(self) -> Vec<Tensor> {
        vec![self.0, self.1, self.2]
    }

    fn from_tensors(tensors: Vec<Tensor>) -> Option<Self> {
        <[Tensor; 3]>::from_tensors(tensors).map(Into::into)
    }
}

/// Puts back together what `into_tensors` took apart.
pub(super) fn rebuilt<T: Tensors>(op: &str, tensors: Vec<Tensor>) -> candle_core::Result<T> {
    let count = tensors.len();
    match T::from_tensors(tensors) {
        Some(value) => Ok(value),
        None => candle_core::bail!(
            "{op}: got {count} tensors, expected the number in a {}",
            std::any::type_name::<T>().replace("candle_core::tensor::", "")
        ),
    }
}
