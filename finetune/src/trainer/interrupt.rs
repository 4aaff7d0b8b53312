//! Ctrl-C, SIGTERM and hang-ups. A process has one handler for each, so the trainers in it share this state.
#![expect(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use libc::{SIGINT, SIGTERM, c_int, sighandler_t};

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
/// How many listeners there are, and the signals that they have taken over, each with what it did before.
static LISTENERS: Mutex<(usize, Vec<(c_int, sighandler_t)>)> = Mutex::new((0, Vec::new()));

/// While one lives, a signal only asks for a stop. Ctrl-C after that ends the process at once. The others do
/// not, since a terminal that closes sends two hang-ups.
pub(super) struct Listener(());

impl Listener {
    pub fn new() -> Self {
        let (count, taken) = &mut *LISTENERS.lock().unwrap_or_else(PoisonError::into_inner);
        if *count == 0 {
            IS_INTERRUPTED.store(false, Ordering::Relaxed);
            // SAFETY: the handler only does what a signal's handler may.
            let take = |signal| {
                (signal, unsafe { libc::signal(signal, on_signal as *const () as sighandler_t) })
            };
            *taken = free_signals().into_iter().map(take).collect();
        }
        *count += 1;
        Self(())
    }

    pub fn is_interrupted(&self) -> bool {
        IS_INTERRUPTED.load(Ordering::Relaxed)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let (count, taken) = &mut *LISTENERS.lock().unwrap_or_else(PoisonError::into_inner);
        *count -= 1;
        if *count == 0 {
            for (signal, before) in taken.drain(..) {
                // SAFETY: it is the default action, or ignoring the signal.
                unsafe { libc::signal(signal, before) };
            }
        }
    }
}

extern "C" fn on_signal(signal: c_int) {
    const NOTE: &[u8] =
        b"stopping after this step, to save a checkpoint; press Ctrl-C again to stop at once\n";
    // SAFETY: both calls are allowed in a signal's handler, and the note is static.
    unsafe {
        if !IS_INTERRUPTED.swap(true, Ordering::Relaxed) {
            libc::write(2, NOTE.as_ptr().cast(), NOTE.len() as _);
        } else if signal == SIGINT {
            libc::_exit(super::INTERRUPTED.into());
        }
    }
}

/// Those for which the program has no handler of its own. Hang-ups stay ignored, which is how `nohup` works.
#[cfg(unix)]
fn free_signals() -> Vec<c_int> {
    let is_free = |&signal: &c_int| {
        // SAFETY: the struct is plain data, and without a new action the call only reads the present one.
        let handler = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        };
        handler == libc::SIG_DFL || handler == libc::SIG_IGN && signal != libc::SIGHUP
    };
    [SIGINT, SIGTERM, libc::SIGHUP].into_iter().filter(is_free).collect()
}

/// Windows cannot tell whether the program has a console handler. It also resets ours after one signal, so that a
/// second Ctrl-C ends the process there too.
#[cfg(not(unix))]
fn free_signals() -> Vec<c_int> {
    vec![SIGINT, SIGTERM]
}
