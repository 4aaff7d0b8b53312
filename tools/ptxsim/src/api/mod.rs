//! The exported C functions. Each has the arguments and the safety contract of NVIDIA's function of
//! the same name, less any trailing arguments that it ignores, which the C ABI lets it leave out.

#![allow(non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

/// Defines C functions that return a status. A body may leave early with `?` on a [`Failure`].
macro_rules! export {
    ($($(#[$meta:meta])* fn $name:ident($($argument:ident: $ty:ty),* $(,)?) $body:block)*) => {$(
        $(#[$meta])*
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $ty),*) -> u32 {
            $crate::api::call(stringify!($name), || {
                // SAFETY: the body uses only pointers that the caller vouches for.
                #[allow(unused_unsafe)]
                let () = unsafe { $body };
                Ok(())
            })
        }
    )*};
}

pub mod cublas;
pub mod curand;
pub mod device;
pub mod launch;
pub mod memory;
pub mod nccl;
pub mod stream;

use crate::{Result, counts, traffic};
use std::cell::Cell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

// The driver's statuses.
const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const INVALID_DEVICE: u32 = 101;
const INVALID_PTX: u32 = 218;
const NOT_FOUND: u32 = 500;
const LAUNCH_FAILED: u32 = 719;
const NOT_SUPPORTED: u32 = 801;
const UNKNOWN: u32 = 999;

/// Stands for any context or other object that has no state here.
const HANDLE: usize = 1;

static TRACE: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("PTXSIM_TRACE").is_some_and(|value| value != "0"));

thread_local! {
    static LAST_ERROR: Cell<&'static CStr> = const { Cell::new(c"no error on this thread") };
}

struct Failure {
    status: u32,
    message: String,
}

fn fail<T>(status: u32, message: impl Into<String>) -> Result<T, Failure> {
    Err(Failure { status, message: message.into() })
}

trait OrStatus<T> {
    fn or_status(self, status: u32) -> Result<T, Failure>;
}

impl<T> OrStatus<T> for Result<T> {
    fn or_status(self, status: u32) -> Result<T, Failure> {
        self.or_else(|message| fail(status, message))
    }
}

fn call(name: &str, body: impl FnOnce() -> Result<(), Failure>) -> u32 {
    if *TRACE {
        eprintln!("ptxsim: call {name}");
    }
    // Each library numbers its statuses differently, and an unknown one is invalid in a Rust enum.
    let is_blas = name.starts_with("cublas");
    let internal_error = if is_blas { cublas::INTERNAL_ERROR } else { UNKNOWN };
    let outcome = catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| fail(internal_error, "the simulator panicked"));
    let Err(Failure { status, message }) = outcome else { return 0 };
    // Callers of cuBLAS, cuRAND and NCCL see only the status, so the reason has to go to stderr.
    if *TRACE || is_blas || name.starts_with("curand") || name.starts_with("nccl") {
        eprintln!("ptxsim: {name}: {message}");
    }
    // Leaked, because the driver's error strings are static and callers may keep them.
    LAST_ERROR.set(Box::leak(CString::new(message).unwrap_or_default().into_boxed_c_str()));
    status
}

export! {
    /// Describes the calling thread's last failure, whatever status is asked about.
    fn cuGetErrorString(_status: u32, text: *mut *const c_char) {
        *text = LAST_ERROR.get().as_ptr();
    }
    fn cuGetErrorName(status: u32, text: *mut *const c_char) {
        let name = match status {
            0 => c"CUDA_SUCCESS",
            INVALID_VALUE => c"CUDA_ERROR_INVALID_VALUE",
            OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY",
            INVALID_DEVICE => c"CUDA_ERROR_INVALID_DEVICE",
            INVALID_PTX => c"CUDA_ERROR_INVALID_PTX",
            NOT_FOUND => c"CUDA_ERROR_NOT_FOUND",
            LAUNCH_FAILED => c"CUDA_ERROR_LAUNCH_FAILED",
            NOT_SUPPORTED => c"CUDA_ERROR_NOT_SUPPORTED",
            _ => c"CUDA_ERROR_UNKNOWN",
        };
        *text = name.as_ptr();
    }
}

/// Returns the length of the calling thread's traffic log and, if it fits, moves it into `buffer`,
/// without a terminating NUL. A thread's first call starts its log.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptxsimTakeLaunches(buffer: *mut c_char, capacity: usize) -> usize {
    // SAFETY: the caller vouches for `capacity` bytes, and the log is no longer.
    traffic::take(capacity, |log| unsafe { buffer.copy_from(log.as_ptr().cast(), log.len()) })
}

/// Writes the calling thread's launches, fills, waits, uploads and allocations since its last call. From
/// now on it only counts them, or carries them out too.
#[unsafe(no_mangle)]
pub extern "C" fn ptxsimTakeCounts(counts: &mut [u64; 5], only_counting: bool) {
    *counts = counts::take();
    counts::ONLY_COUNTING.set(only_counting);
}
