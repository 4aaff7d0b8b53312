//! The state of a thread that changes what ops do: its modes, and its random stream.
//!
//! A new mode is a field of [`Modes`] and a function that calls [`scoped`]. Checkpoints then replay
//! it, and kernels hide it from other tasks, with no further code.

use std::cell::Cell;

use super::random::RngState;

#[derive(Clone, Copy, Default)]
pub(crate) struct Modes {
    pub no_grad: bool,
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
    pub(super) static STREAM: Cell<Option<RngState>> = const { Cell::new(None) };
}

pub(crate) fn current() -> Modes {
    MODES.get()
}

/// Runs `work` with no gradients: the crate's ops record nothing, and return untracked tensors.
///
/// Candle's own ops still track a variable that they are given. The mode holds on this thread until
/// `work` returns or panics, and does not follow work to other threads. On a rayon worker it also
/// reaches any task that rayon runs there while one of Candle's own ops waits, so do not train and
/// evaluate in one pool at the same time.
///
/// ```
/// use candle_core::{Device, Var};
/// use candle_fused::{no_grad, ops};
///
/// let x = Var::new(&[1f32, 2.0], &Device::Cpu)?;
/// assert!(!no_grad(|| ops::silu(&x))?.track_op());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn no_grad<T>(work: impl FnOnce() -> T) -> T {
    scoped(Modes { no_grad: true, ..current() }, work)
}

/// Runs `work` under `modes`.
fn scoped<T>(modes: Modes, work: impl FnOnce() -> T) -> T {
    let _restore = Restore(&MODES, MODES.replace(modes));
    work()
}

/// Puts a thread's value back, also after a panic.
struct Restore<T: Copy + 'static>(&'static std::thread::LocalKey<Cell<T>>, T);

impl<T: Copy> Drop for Restore<T> {
    fn drop(&mut self) {
        self.0.set(self.1);
    }
}

impl ThreadState {
    /// Runs `work` in this state, in place of the thread's own.
    pub fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        let _restore = Restore(&STREAM, STREAM.replace(self.stream));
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
