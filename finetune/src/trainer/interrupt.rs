//! Ctrl-C and its like. A process has one handler, so the trainers in it share this state.

use std::io::Write;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// What a shell gives a program that Ctrl-C has ended.
const STATUS: i32 = 130;

struct State {
    listeners: usize,
    is_interrupted: bool,
}

fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State { listeners: 0, is_interrupted: false });
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// While one lives, the first signal only asks for a stop. A second ends the process, as any does otherwise.
pub(super) struct Listener(());

impl Listener {
    pub fn new() -> Self {
        static INSTALL: Once = Once::new();
        state().listeners += 1;
        // That fails if the program has a handler of its own, which then stays in charge.
        INSTALL.call_once(|| keeping_nohup(|| drop(ctrlc::set_handler(on_signal))));
        Self(())
    }

    pub fn is_interrupted(&self) -> bool {
        state().is_interrupted
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut state = state();
        state.listeners -= 1;
        state.is_interrupted &= state.listeners > 0;
    }
}

fn on_signal() {
    let mut state = state();
    if state.listeners == 0 || state.is_interrupted {
        std::process::exit(STATUS);
    }
    state.is_interrupted = true;
    drop(writeln!(std::io::stderr(), "saving after this step; interrupt again to stop at once"));
}

/// `nohup` has a process ignore hang-ups, which the handler would take over.
#[cfg(unix)]
#[expect(unsafe_code)]
fn keeping_nohup(install: impl FnOnce()) {
    // SAFETY: the struct is plain data, and without a new action the call only reads the present one.
    let is_ignored = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    };
    install();
    if is_ignored {
        // SAFETY: ignoring a signal runs no code.
        unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
    }
}

#[cfg(not(unix))]
fn keeping_nohup(install: impl FnOnce()) {
    install();
}
