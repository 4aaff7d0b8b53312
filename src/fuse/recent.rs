//! A small cache of what takes long to make.

use std::sync::{Arc, Mutex};

use crate::base::lock;

/// Past this many, the oldest is dropped, and made again if it is needed.
const MOST_ENTRIES: usize = 64;

#[derive(Debug)]
pub(super) struct Recent<Key, Value>(Mutex<Vec<(Key, Arc<Value>)>>);

impl<Key, Value> Default for Recent<Key, Value> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Key: PartialEq, Value> Recent<Key, Value> {
    pub fn get_or_make(&self, key: Key, make: impl FnOnce(&Key) -> Value) -> Arc<Value> {
        let mut entries = lock(&self.0);
        if let Some((_, value)) = entries.iter().find(|(known, _)| *known == key) {
            return Arc::clone(value);
        }
        if entries.len() == MOST_ENTRIES {
            entries.remove(0);
        }
        let value = Arc::new(make(&key));
        entries.push((key, Arc::clone(&value)));
        value
    }
}
