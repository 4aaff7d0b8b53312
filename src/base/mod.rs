//! What every other folder may use: argument checks, geometry, and the state of a thread.

mod changes;
mod check;
mod fibers;
pub(crate) mod modes;
mod moment;
mod operand;
pub(crate) mod pauses;
pub(crate) mod quantized;
pub(crate) mod random;
mod reduction;
mod variables;
mod window;

use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Device};
pub(crate) use changes::{has_changed_since, note_change, storage_address};
pub(crate) use check::{Check, require};
pub(crate) use fibers::Fibers;
pub(crate) use moment::Moment;
pub(crate) use operand::Operand;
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

/// Whether the crate's ops take this dtype.
pub(crate) fn is_real(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

#[cfg(test)]
thread_local! {
    /// Sends this thread down the routes of a device that has no kernels.
    pub(crate) static AS_IF_ON_METAL: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Whether the crate has kernels for this device.
pub(crate) fn has_kernels(device: &Device) -> bool {
    #[cfg(test)]
    if AS_IF_ON_METAL.get() {
        return false;
    }
    device.is_cpu() || cfg!(feature = "cuda") && device.is_cuda()
}

/// Locks a mutex whose contents stay valid even if a holder panicked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
