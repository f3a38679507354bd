//! The tuner registry's rules, on a toy kernel that accumulates in place.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use dflash_kernels::ops::{Add, Matmul};
use dflash_kernels::tuner::{Scratch, Tunable, bucket, smaller_bucket};
use dflash_kernels::{Device, DeviceId, DeviceOptions, Devices, Dtype, Error, Result, Stream};

type Hook = Arc<dyn Fn() + Send + Sync>;

#[derive(Clone)]
struct Toy<const ID: usize> {
    size: usize,
    candidates: &'static [&'static str],
    /// Runs inside the kernel's lock, for a tuning and for a load from the cache alike.
    inside: Hook,
}

fn toy(size: usize, candidates: &'static [&'static str]) -> Toy<0> {
    Toy { size, candidates, inside: Arc::new(|| {}) }
}

impl<const ID: usize> Tunable for Toy<ID> {
    const KERNEL: &'static str = ["toy", "other toy"][ID];
    const SOURCE: &'static str = "1";
    type Candidate = &'static str;

    fn key(&self) -> String {
        self.size.to_string()
    }

    fn smaller(&self) -> Option<Self> {
        Some(Self { size: smaller_bucket(self.size)?, ..self.clone() })
    }

    fn candidates(&self, _: &Device) -> Result<Vec<&'static str>> {
        (self.inside)();
        Ok(self.candidates.to_vec())
    }

    fn scratch(&self, stream: &Stream) -> Result<Scratch> {
        Ok(Scratch { inputs: vec![stream.tensor(1, 2, &[1f32, 2.0])?], output: stream.alloc(3, 2, Dtype::F32)? })
    }

    fn run(&self, candidate: &&'static str, scratch: &Scratch, stream: &Stream) -> Result<()> {
        match *candidate {
            "slow" => std::thread::sleep(Duration::from_millis(15)),
            "wrong" => return Ok(()),
            "broken" => return Err(Error::Unsupported("it is broken".into())),
            "panics" => panic!("it panics"),
            _ => {}
        }
        stream.run(Add { x: &scratch.inputs[0], out: &scratch.output })
    }
}

fn devices(cache: Option<&Path>) -> Devices {
    let mut options = DeviceOptions::default();
    options.cache = cache.map(Into::into);
    options.threads = 2;
    Devices::with_options(options)
}

fn stream(devices: &Devices, number: usize) -> Stream {
    devices.open(DeviceId::Cpu(number)).unwrap().stream().unwrap()
}

/// Each on a device of its own, so that only the kernel's lock keeps them apart.
fn on_threads<T: Send>(devices: &Devices, count: usize, work: impl Fn(usize, &Stream) -> T + Sync) -> Vec<T> {
    let start = &Barrier::new(count);
    let work = &work;
    std::thread::scope(|scope| {
        let spawn = |number| {
            let stream = stream(devices, number);
            scope.spawn(move || (start.wait(), work(number, &stream)).1)
        };
        (0..count).map(spawn).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn stress_cold_keys_and_cache_loads_from_many_threads() {
    const KEYS: usize = 12;
    let cache = tempfile::tempdir().unwrap();
    for expected in [(KEYS, 0), (0, KEYS)] {
        let devices = devices(Some(cache.path()));
        let entered = Arc::new(AtomicUsize::new(0));
        let inside = Arc::new(AtomicUsize::new(0));
        let entries = entered.clone();
        // Holds the window open, so that a missing lock shows on every run and not by luck.
        let hook: Hook = Arc::new(move || {
            entries.fetch_add(1, SeqCst);
            let others = inside.fetch_add(1, SeqCst);
            std::thread::sleep(Duration::from_millis(3));
            inside.fetch_sub(1, SeqCst);
            assert_eq!(others, 0, "two threads are inside one kernel's lock");
        });
        on_threads(&devices, 8, |number, stream| {
            for size in (0..KEYS).map(|i| (i + number / 2) % KEYS) {
                assert_eq!(
                    stream.choose(Toy { inside: hook.clone(), ..toy(size, &["slow", "fast"]) }).unwrap(),
                    Some("fast")
                );
            }
        });
        assert_eq!(((devices.tuner().tuned(), devices.tuner().loaded()), entered.load(SeqCst)), (expected, KEYS));
    }
}

#[test]
fn a_tuning_holds_up_neither_hits_nor_other_kernels() {
    let devices = devices(None);
    let rendezvous = Arc::new(Barrier::new(2));
    stream(&devices, 0).choose(toy(1, &["slow", "fast"])).unwrap();
    let chosen = on_threads(&devices, 2, |number, stream| {
        let held = rendezvous.clone();
        let other = Toy::<1> { size: 2, candidates: &["slow", "fast"], inside: Arc::new(|| {}) };
        if number == 0 {
            return vec![
                stream
                    .choose(Toy { inside: Arc::new(move || _ = (held.wait(), held.wait())), ..toy(2, &["fast"]) })
                    .unwrap(),
            ];
        }
        rendezvous.wait();
        let chosen = vec![stream.choose(toy(1, &[])).unwrap(), stream.choose(other).unwrap()];
        rendezvous.wait();
        chosen
    });
    assert_eq!(chosen.concat(), [Some("fast"); 3]);
}

#[test]
fn a_wrong_or_failing_candidate_is_refused_however_fast() {
    let cache = tempfile::tempdir().unwrap();
    let devices = devices(Some(cache.path()));
    assert_eq!(stream(&devices, 0).choose(toy(1, &["broken", "slow", "wrong"])).unwrap(), Some("slow"));
    let results = &devices.tuner().records()[0].results;
    assert!(
        results[0].1.as_ref().unwrap_err().contains("broken")
            && results[2].1.as_ref().unwrap_err().contains("away from the default")
    );
}

#[test]
fn when_all_fail_or_the_tuning_panics_every_waiter_gets_the_reasons() {
    let devices = devices(None);
    for (size, candidates, reason) in
        [(1, &["broken", "broken"], "broken: it is broken"), (2, &["fast", "panics"], "it panics")]
    {
        for error in on_threads(&devices, 8, |_, stream| stream.choose(toy(size, candidates)).unwrap_err().to_string())
        {
            assert!(error.contains(reason), "{error}");
        }
    }
    assert_eq!(stream(&devices, 0).choose(toy(3, &["slow", "fast"])).unwrap(), Some("fast"));
}

#[test]
fn a_thousand_lengths_tune_only_their_buckets_and_a_second_run_none() {
    let cache = tempfile::tempdir().unwrap();
    let accumulate = || {
        let devices = devices(Some(cache.path()));
        let stream = stream(&devices, 0);
        let values: Vec<_> = (0..8000).map(|i| (i as f32).sin()).collect();
        let x = stream.tensor(1000, 8, &values).unwrap();
        let sum = stream.alloc(8, 8, Dtype::F32).unwrap();
        (1..=1000)
            .map(|rows| x.slice_rows(0..rows))
            .for_each(|x| stream.run(Matmul::weight_gradient(&x, &x, &sum)).unwrap());
        let expected: f64 = (0..1000).map(|row| (1000 - row) as f64 * f64::from(values[8 * row]).powi(2)).sum();
        let sum = stream.read(&sum).unwrap();
        assert!((f64::from(sum[0]) / expected - 1.0).abs() < 1e-5, "the tuning must not touch the caller's sum");
        (devices.tuner().tuned(), sum)
    };
    let cold = accumulate();
    let warm = accumulate();
    assert_eq!((cold.0, warm.0), (3, 0));
    assert_eq!(cold.1, warm.1);
}

#[test]
fn a_warm_up_tunes_every_size_up_to_the_rehearsed_one() {
    let devices = devices(None);
    let dry_run = devices.open(DeviceId::Cpu(0)).unwrap().dry_run("test").unwrap();
    assert_eq!(dry_run.choose(toy(bucket(3000), &["slow", "fast"])).unwrap(), None);
    dry_run.warm_up(&|_, _| {}).unwrap();
    assert_eq!(devices.tuner().tuned(), 5);
    for tokens in [1, 300, 1025, 3000] {
        assert_eq!(stream(&devices, 1).choose(toy(bucket(tokens), &[])).unwrap(), Some("fast"));
    }
}

#[test]
fn a_truncated_entry_two_writers_or_an_unwritable_folder_cost_only_time() {
    let folder = tempfile::tempdir().unwrap();
    let tunings = |cache: &Path| {
        let devices = devices(Some(cache));
        assert_eq!(stream(&devices, 0).choose(toy(1, &["slow", "fast"])).unwrap(), Some("fast"));
        devices.tuner().tuned()
    };
    std::thread::scope(|scope| _ = [0, 1].map(|_| scope.spawn(|| tunings(folder.path()))));
    assert_eq!(tunings(folder.path()), 0);
    let entries: Vec<_> =
        folder.path().join("winners").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    let [entry] = &entries[..] else { panic!("{entries:?}") };
    let text = std::fs::read_to_string(entry).unwrap();
    for damaged in [&text[..text.len() / 2], "", &text.replace("\"winner\":\"fast\"", "\"winner\":\"slow\"")] {
        std::fs::write(entry, damaged).unwrap();
        assert_eq!((tunings(folder.path()), tunings(folder.path())), (1, 0));
    }
    // No user, root included, can write below a file.
    assert_eq!((tunings(&entry.join("below")), tunings(&entry.join("below"))), (1, 1));
}
