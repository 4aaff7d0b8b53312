//! Work on tensors outside the graph. Each function picks the device once, and records nothing.

pub(crate) mod checks;
mod equality;
mod fingerprint;
pub(crate) mod gradients;
mod in_place;
mod indices;
pub(crate) mod matmul;
mod memory;
pub(crate) mod quantized;
pub(crate) mod step;
pub(crate) mod tensor_file;
mod tensors;
pub(crate) mod update;

pub(crate) use equality::are_equal;
pub(crate) use fingerprint::{fingerprint, require_same};
pub(crate) use in_place::{StorageMut, in_place, output_over};
#[cfg(feature = "cuda")]
pub(crate) use indices::cuda::sort_by_index;
pub(crate) use indices::{Indices, SKIPPED};
pub use memory::keep_freed_memory;
pub(crate) use tensors::{
    cast, converted, copy_of, filled, filled_like, home, leaf, require_room, to_host, untracked,
    widened, zeros,
};

/// Calls a CPU kernel in the compute type of `tensor`.
macro_rules! on_cpu {
    ($tensor:expr, $module:ident::$kernel:ident($($argument:expr),*)) => {
        match $tensor.dtype() {
            candle_core::DType::F64 => $module::$kernel::<f64>($($argument),*),
            _ => $module::$kernel::<f32>($($argument),*),
        }
    };
}
use on_cpu;
