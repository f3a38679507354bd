//! The tuner's locking under every interleaving that loom can find. This is the shipped file, on loom's locks.

use loom::sync::atomic::{AtomicUsize, Ordering};
use loom::sync::{self, Arc};
use loom::thread;

#[path = "../src/tuner/slot.rs"]
mod slot;
use slot::Slot;

fn choose(slot: &Slot<usize>, key: &str, tune: impl FnOnce() -> usize) -> usize {
    slot.get(key).unwrap_or_else(|| slot.resolve(key, tune))
}

#[test]
fn a_cold_key_is_tuned_once_and_all_get_that_result() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(4);
    model.check(|| {
        let slot = Arc::new(Slot::new());
        let tunings = Arc::new(AtomicUsize::new(0));
        let caller = |id: usize| {
            let slot = slot.clone();
            let tunings = tunings.clone();
            move || choose(&slot, "key", || id + 10 * tunings.fetch_add(1, Ordering::Relaxed))
        };
        let others = [1, 2].map(|id| thread::spawn(caller(id)));
        let own = caller(3)();
        assert_eq!(others.map(|other| other.join().unwrap()), [own; 2]);
        assert_eq!(tunings.load(Ordering::Relaxed), 1);
    });
}

#[test]
fn two_keys_of_one_kernel_are_never_tuned_at_once() {
    loom::model(|| {
        let slot = Arc::new(Slot::new());
        let inside = Arc::new(AtomicUsize::new(0));
        let caller = |key: &'static str| {
            let slot = slot.clone();
            let inside = inside.clone();
            let tune = move || {
                assert_eq!(inside.fetch_add(1, Ordering::SeqCst), 0);
                inside.fetch_sub(1, Ordering::SeqCst);
                key.len()
            };
            move || choose(&slot, key, tune)
        };
        let other = thread::spawn(caller("a"));
        assert_eq!((caller("bb")(), other.join().unwrap()), (2, 1));
    });
}

/// The tuning ends only after the other thread has been served, so any wait for it would be a deadlock.
#[test]
fn neither_a_hit_nor_another_kernel_waits_for_a_tuning() {
    loom::model(|| {
        let slot = Arc::new(Slot::new());
        let other_kernel = Slot::new();
        choose(&slot, "warm", || 1);
        let shared = slot.clone();
        let served = thread::spawn(move || choose(&shared, "warm", || 0) + choose(&other_kernel, "cold", || 2));
        assert_eq!(choose(&slot, "cold", || served.join().unwrap()), 3);
    });
}
