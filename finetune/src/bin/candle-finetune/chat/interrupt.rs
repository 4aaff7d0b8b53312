//! Ctrl-C during a reply.

use std::sync::atomic::{AtomicBool, Ordering};

use libc::{SIG_DFL, SIGINT, c_int, sighandler_t};

/// A signal's handler can reach nothing but a static.
static IS_PRESSED: AtomicBool = AtomicBool::new(false);

/// While it listens, the first Ctrl-C is only noted. A second ends the process, in case a pass takes long.
pub struct Interrupt {
    /// What the signal did before.
    before: Option<sighandler_t>,
}

impl Interrupt {
    pub fn listen_if(is_wanted: bool) -> Self {
        IS_PRESSED.store(false, Ordering::Relaxed);
        // SAFETY: the handler only does what a signal's handler may.
        let listen = || unsafe { libc::signal(SIGINT, on_signal as *const () as sighandler_t) };
        Self { before: is_wanted.then(listen) }
    }

    pub fn is_pressed(&self) -> bool {
        IS_PRESSED.load(Ordering::Relaxed)
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        if let Some(before) = self.before {
            // SAFETY: it is what `signal` has returned.
            unsafe { libc::signal(SIGINT, before) };
        }
    }
}

extern "C" fn on_signal(_: c_int) {
    IS_PRESSED.store(true, Ordering::Relaxed);
    // SAFETY: the call is allowed in a signal's handler.
    unsafe { libc::signal(SIGINT, SIG_DFL) };
}
