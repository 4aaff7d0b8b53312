//! The state of a thread that changes what ops do: its modes, and its random stream.
//!
//! A new mode is a field of [`Modes`] and a function that calls [`scoped`]. Checkpoints then replay
//! it, and kernels hide it from other tasks, with no further code.

use std::cell::Cell;

use candle_core::DType;

use super::pauses::Pauses;
use super::random::{RngState, replace_stream};

/// What a model is being run for. [`mode`] tells, so that a layer needs no flag passed down to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Outside the other two.
    #[default]
    Inference,
    /// Inside [`evaluating`].
    Evaluation,
    /// Inside [`training`].
    Training,
}

/// The type to which matmuls and convolutions may round their f32 operands. See [`with_precision`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// No rounding.
    #[default]
    Full,
    /// 11 significant bits, on the tensor cores of an A100 or later. CPUs ignore it.
    Tf32,
    /// 8 significant bits, on those tensor cores, on AMD's CPUs from Zen 4 on, and on Intel's with AMX.
    Bf16,
    /// As `Bf16`, but on a CPU with AVX2 or later, the matmuls of `Linear` and `forward_linear` with a frozen weight
    /// are in 8-bit integers, forward and backward. Each is then off by about 1%.
    Int8,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Modes {
    pub no_grad: bool,
    pub purpose: Mode,
    pub precision: Precision,
    /// Checks on a GPU wait for the end of `gather_checks`.
    pub gathers_checks: bool,
    /// A checkpoint's segment is running again, and must skip its side effects.
    pub replaying: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct ThreadState {
    pub modes: Modes,
    /// `None` until it is seeded or first used.
    pub stream: Option<RngState>,
}

thread_local! {
    static MODES: Cell<Modes> = Cell::default();
}

pub(crate) fn current() -> Modes {
    MODES.get()
}

/// Whether the crate's ops record gradients here: false inside [`no_grad`](crate::no_grad).
pub fn is_grad_enabled() -> bool {
    !current().no_grad
}

/// Runs `work` in training mode. [LoRA](crate::pretrained::Lora)'s dropout acts, and in the models of
/// `candle-fused-transformers`:
///
/// - A language model returns `[batch, positions, vocabulary]`, not the last position alone.
/// - KV caches are emptied, and neither read nor filled.
/// - BatchNorm uses the batch's statistics, and updates the running ones.
/// - Dropout acts at the config's rates.
///
/// Layers that take a `train` flag follow that flag. The mode reaches as far as [`no_grad`](crate::no_grad) does.
pub fn training<T>(work: impl FnOnce() -> T) -> T {
    scoped(Modes { purpose: Mode::Training, ..current() }, work)
}

/// Runs `work` for a held-out loss: with all positions and no caches, as in [`training`], but with
/// running statistics and no dropout. Add [`no_grad`](crate::no_grad) if no backward will follow.
pub fn evaluating<T>(work: impl FnOnce() -> T) -> T {
    scoped(Modes { purpose: Mode::Evaluation, ..current() }, work)
}

/// This thread's mode: that of the innermost [`training`] or [`evaluating`].
pub fn mode() -> Mode {
    current().purpose
}

/// Lets the matmuls in `work` round their f32 operands, for speed: those of `Linear`, the convolutions,
/// `sdpa` and `forward_linear`, and those of a recurrent layer, except for its steps on the CPU.
///
/// Sums stay in f32 and tensors keep their dtype, so any f32 model runs under it unedited. Hardware that
/// would gain nothing ignores it, and so do matmuls too small to gain, f64, and Candle's own `matmul`.
/// An op keeps the precision of its forward for its backward, wherever that is called. The mode reaches
/// as far as [`no_grad`](crate::no_grad) does.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fused::{Linear, Module, Precision, with_precision};
///
/// let x = Tensor::ones((64, 64), DType::F32, &Device::Cpu)?;
/// let layer = Linear::new(x.clone(), None);
/// let y = with_precision(Precision::Bf16, || layer.forward(&x))?;
/// assert_eq!(y.dtype(), DType::F32);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn with_precision<T>(precision: Precision, work: impl FnOnce() -> T) -> T {
    scoped(Modes { precision, ..current() }, work)
}

/// This thread's precision: that of the innermost [`with_precision`].
pub fn precision() -> Precision {
    current().precision
}

/// Whether a product of operands of these dtypes may round them to bf16. An f32 operand follows a
/// half one, as it must for cuBLAS.
pub(crate) fn allows_bf16(dtypes: [DType; 2]) -> bool {
    dtypes.contains(&DType::BF16)
        || dtypes == [DType::F32; 2] && matches!(precision(), Precision::Bf16 | Precision::Int8)
}

/// Runs `work` under `modes`.
pub(crate) fn scoped<T>(modes: Modes, work: impl FnOnce() -> T) -> T {
    let _restore = Restore(switch_to, switch_to(modes));
    work()
}

/// Sets this thread's modes, and returns those that it had.
fn switch_to(modes: Modes) -> Modes {
    let earlier = MODES.replace(modes);
    match (earlier.no_grad, modes.no_grad) {
        (false, true) => Pauses::of_this_thread().begin(),
        (true, false) => Pauses::of_this_thread().end(),
        _ => {}
    }
    earlier
}

/// Sets a thread's value back, also after a panic.
struct Restore<T: Copy>(fn(T) -> T, T);

impl<T: Copy> Drop for Restore<T> {
    fn drop(&mut self) {
        self.0(self.1);
    }
}

impl ThreadState {
    /// Runs `work` in this state, in place of the thread's own.
    pub fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        let _restore = Restore(replace_stream, replace_stream(self.stream));
        scoped(self.modes, work)
    }
}

/// Hides this thread's state from the unrelated tasks that rayon may run on it while `work` waits.
pub(crate) fn hidden<T>(work: impl FnOnce() -> T) -> T {
    match rayon::current_thread_index() {
        Some(_) => ThreadState::default().enter(work),
        None => work(),
    }
}
