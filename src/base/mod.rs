//! What every other folder may use: argument checks, geometry, and the state of a thread.

mod check;
mod fibers;
mod reduction;
pub(crate) mod replay;
mod variables;
mod window;

use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Device};
pub(crate) use check::{Check, require};
pub(crate) use fibers::Fibers;
pub use reduction::Reduction;
pub(crate) use variables::float_variables;
pub(crate) use window::Axis;
pub use window::Window;

/// The type that `dtype` is computed in.
pub(crate) fn compute_dtype(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 => DType::F32,
        other => other,
    }
}

/// Whether the crate has kernels for this device.
pub(crate) fn has_kernels(device: &Device) -> bool {
    device.is_cpu() || cfg!(feature = "cuda") && device.is_cuda()
}

/// Locks a mutex whose contents stay valid even if a holder panicked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
