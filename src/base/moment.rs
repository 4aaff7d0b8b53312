//! A clock that orders the crate's own events with the making of Candle's tensors.

use std::hash::{Hash, Hasher};
use std::sync::LazyLock;

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, Storage, Tensor};

/// The number in a tensor's id. Candle draws all ids from one counter, so a tensor is later than all
/// that it was computed from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(pub(super) usize);

/// Detaching a variable is the cheapest way to draw an id.
static VARIABLE: LazyLock<Tensor> = LazyLock::new(|| {
    Tensor::from_storage(Storage::Cpu(CpuStorage::F32(vec![0.0])), (), BackpropOp::none(), true)
});

impl Moment {
    /// When `tensor` was made.
    pub fn of(tensor: &Tensor) -> Self {
        let mut number = IdNumber(0);
        tensor.id().hash(&mut number);
        Self(number.0)
    }

    pub fn now() -> Self {
        Self::of(&VARIABLE.detach())
    }
}

/// An id shows its number only to a hasher.
struct IdNumber(usize);

impl Hasher for IdNumber {
    fn write_usize(&mut self, number: usize) {
        self.0 = number;
    }

    fn write(&mut self, _: &[u8]) {}

    fn finish(&self) -> u64 {
        self.0 as u64
    }
}
