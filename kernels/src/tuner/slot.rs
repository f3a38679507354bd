//! One kernel's table of results and its tuning lock. The locks come from the parent module, so that the model check
//! in `tests/loom.rs` runs this very file on loom's.

use std::collections::HashMap;
use std::sync::PoisonError;

use super::sync::{Mutex, RwLock};

pub(crate) struct Slot<V> {
    /// Locked only to copy a value in or out, never while tuning.
    table: RwLock<HashMap<String, V>>,
    tuning: Mutex<()>,
}

impl<V: Clone> Slot<V> {
    pub(crate) fn new() -> Self {
        Self { table: RwLock::new(HashMap::new()), tuning: Mutex::new(()) }
    }

    /// The published result, if any. Never waits for a tuning.
    pub(crate) fn get(&self, key: &str) -> Option<V> {
        self.table.read().unwrap_or_else(PoisonError::into_inner).get(key).cloned()
    }

    /// Takes the kernel's lock, looks again, and only then tunes and publishes.
    pub(crate) fn resolve(&self, key: &str, tune: impl FnOnce() -> V) -> V {
        let _tuning = self.tuning.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(value) = self.get(key) {
            return value;
        }
        let value = tune();
        self.table.write().unwrap_or_else(PoisonError::into_inner).insert(key.to_owned(), value.clone());
        value
    }
}
