//! What all the adapters of one `Lora` share. It lives as long as any layer that has one of them.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{Result, bail};

use super::CHECK;
use crate::base::modes::is_grad_enabled;
use crate::base::{lock, require};

#[derive(Debug, Default)]
pub(crate) struct AdapterSet {
    /// What has no effect so far, each with the error that says so.
    unused: Mutex<BTreeMap<String, String>>,
    pub is_off: AtomicBool,
    pub is_merged: AtomicBool,
    /// Whether some modules train in full.
    has_modules: AtomicBool,
}

impl AdapterSet {
    pub fn await_use(&self, key: &str, complaint: String) {
        lock(&self.unused).insert(key.to_owned(), complaint);
    }

    pub fn note_use(&self, key: &str) {
        lock(&self.unused).remove(key);
    }

    pub fn require_all_used(&self) -> Result<()> {
        match lock(&self.unused).values().next() {
            Some(complaint) => bail!("{}: {complaint}", CHECK.0),
            None => Ok(()),
        }
    }

    pub fn note_modules(&self) {
        self.has_modules.store(true, Ordering::Relaxed);
    }

    pub(super) fn has_modules(&self) -> bool {
        self.has_modules.load(Ordering::Relaxed)
    }

    /// Whether a forward applies the updates. It is an error if it would apply only some.
    pub(super) fn is_on(&self) -> Result<bool> {
        self.require_all_used()?;
        let is_off = self.is_off.load(Ordering::SeqCst);
        require!(
            CHECK,
            !(is_off && is_grad_enabled()),
            "the adapter is disabled, expected every forward to run under `no_grad` until it is enabled again"
        );
        Ok(!is_off)
    }
}
