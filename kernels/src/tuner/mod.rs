//! The registry through which every kernel picks its fastest candidate, with one lock per kernel.

mod autotune;
mod slot;

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{self, Arc};

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use slot::Slot;

pub use crate::cache::Cache;
use crate::cache::{Section, digest};
use crate::cuda::Module;
use crate::{Device, Error, Result, Stream, Tensor};

/// Token counts up to this share one key.
const SMALLEST_BUCKET: usize = 256;
/// Token counts from this on share one key: any such size fills a GPU many times over.
const LARGEST_BUCKET: usize = 16384;

/// The size that stands for `tokens` in a key.
pub fn bucket(tokens: usize) -> usize {
    tokens.next_power_of_two().clamp(SMALLEST_BUCKET, LARGEST_BUCKET)
}

/// The bucket below this one, if there is one.
pub fn smaller_bucket(bucket: usize) -> Option<usize> {
    (bucket > SMALLEST_BUCKET).then_some(bucket / 2)
}

/// Buffers that candidates run on. A call's own arguments never reach the tuner.
pub struct Scratch {
    /// Whatever the kernel reads, filled with realistic values.
    pub inputs: Vec<Tensor>,
    /// What it writes. The tuner fills it with noise before each check.
    pub output: Tensor,
}

/// A kernel at one set of sizes, with several ways to run. Pass it to [`Stream::choose`].
pub trait Tunable: Sized + Send + 'static {
    /// The kernel's name. Each name has its own lock.
    const KERNEL: &'static str;
    /// The code that the candidates are made from. Stored results are void once it changes.
    const SOURCE: &'static str;
    /// One way to run. Its text names it in the cache.
    type Candidate: Clone + Display + Send + Sync + 'static;

    /// The sizes: exact where they come from the model, and a [`bucket`] where they count tokens.
    fn key(&self) -> String;

    /// The same kernel at the next smaller bucket, so that a warm-up reaches every key.
    fn smaller(&self) -> Option<Self> {
        None
    }

    /// The candidates that fit the device, the default first.
    fn candidates(&self, device: &Device) -> Result<Vec<Self::Candidate>>;

    /// The CUDA module that a candidate launches from, to be compiled outside the kernel's lock.
    fn module(&self, _candidate: &Self::Candidate) -> Option<Module> {
        None
    }

    /// Buffers of the key's sizes.
    fn scratch(&self, stream: &Stream) -> Result<Scratch>;

    /// Runs one candidate on those buffers.
    fn run(&self, candidate: &Self::Candidate, scratch: &Scratch, stream: &Stream) -> Result<()>;
}

/// The stored result of one tuning.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// The kernel's name.
    pub kernel: String,
    /// The sizes.
    pub key: String,
    /// The device's model.
    pub device: String,
    /// The fastest candidate.
    pub winner: String,
    /// Each candidate's microseconds, or why it was refused.
    pub results: Vec<(String, Result<f64, String>)>,
}

/// A winner of any kernel's candidate type, or the reasons why there is none.
type Outcome = Result<Arc<dyn Any + Send + Sync>, String>;

/// The registry. All devices of a [`Devices`](crate::Devices) share one.
pub struct Tuner {
    kernels: RwLock<HashMap<&'static str, Arc<Slot<Outcome>>>>,
    cache: Cache,
    /// The results in use, and those adopted from an earlier run, by a hash of all that they depend on.
    choices: RwLock<BTreeMap<String, Record>>,
    tuned: AtomicUsize,
    loaded: AtomicUsize,
}

impl Tuner {
    pub(crate) fn new(cache: Cache) -> Self {
        Self {
            kernels: RwLock::default(),
            choices: RwLock::default(),
            cache,
            tuned: AtomicUsize::new(0),
            loaded: AtomicUsize::new(0),
        }
    }

    /// Where compiled code and winners persist.
    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    /// How many keys this registry has tuned.
    pub fn tuned(&self) -> usize {
        self.tuned.load(Ordering::Relaxed)
    }

    /// How many keys it has taken from the cache.
    pub fn loaded(&self) -> usize {
        self.loaded.load(Ordering::Relaxed)
    }

    /// The results that this registry has used.
    pub fn choices(&self) -> BTreeMap<String, Record> {
        self.choices.read().clone()
    }

    /// Prefers an earlier run's [`Tuner::choices`] to the cache, where the device and its software are the same.
    pub fn adopt(&self, choices: BTreeMap<String, Record>) {
        self.choices.write().extend(choices);
    }

    /// Every result in the cache, in order.
    pub fn records(&self) -> Vec<Record> {
        let entries = self.cache.read_all(Section::Winners);
        let mut records: Vec<Record> = entries.iter().filter_map(|body| serde_json::from_slice(body).ok()).collect();
        records.sort_by(|a, b| (&a.device, &a.kernel, &a.key).cmp(&(&b.device, &b.kernel, &b.key)));
        records
    }

    pub(crate) fn choose<T: Tunable>(&self, kernel: &T, stream: &Stream) -> Result<T::Candidate> {
        let device = stream.device();
        let slot = self.slot(T::KERNEL);
        let key = format!("{} on {}", kernel.key(), device.model());
        let outcome = slot.get(&key).unwrap_or_else(|| {
            if let Some(gpu) = device.gpu() {
                // A module that does not compile fails again, and is reported, when its candidate runs.
                self.modules(kernel, device).iter().for_each(|module| drop(gpu.load(module, &self.cache)));
            }
            let waiting = tracing::debug_span!("tuning lock", kernel = T::KERNEL).entered();
            slot.resolve(&key, || {
                drop(waiting);
                match catch_unwind(AssertUnwindSafe(|| self.settle(kernel, stream))) {
                    Ok(winner) => winner.map(|winner| Arc::new(winner) as _),
                    Err(panic) => Err(format!("the tuning panicked: {}", panic_text(&*panic))),
                }
            })
        });
        let winner = outcome.and_then(|any| any.downcast_ref().cloned().ok_or("two kernels have this name".into()));
        winner.map_err(|reasons| Error::Tuning { kernel: T::KERNEL, key, reasons })
    }

    /// The modules that choosing and running this kernel will need.
    pub(crate) fn modules<T: Tunable>(&self, kernel: &T, device: &Device) -> Vec<Module> {
        let candidates = kernel.candidates(device).unwrap_or_default();
        let needed = self.stored(kernel, device, &candidates).map_or(candidates, |winner| vec![winner]);
        needed.iter().filter_map(|candidate| kernel.module(candidate)).collect()
    }

    /// The time of the winner, if the cache has one.
    pub(crate) fn seconds<T: Tunable>(&self, kernel: &T, device: &Device) -> Option<f64> {
        let Record { winner, results, .. } = self.record(&identity::<T>(&kernel.key(), device))?;
        Some(results.into_iter().find(|(name, _)| *name == winner)?.1.ok()? / 1e6)
    }

    fn record(&self, identity: &[&str]) -> Option<Record> {
        let known = self.choices.read().get(&digest(identity)).cloned();
        known.or_else(|| serde_json::from_slice(&self.cache.read(Section::Winners, identity)?).ok())
    }

    fn slot(&self, kernel: &'static str) -> Arc<Slot<Outcome>> {
        let known = self.kernels.read().get(kernel).cloned();
        known.unwrap_or_else(|| self.kernels.write().entry(kernel).or_insert_with(|| Arc::new(Slot::new())).clone())
    }

    fn stored<T: Tunable>(&self, kernel: &T, device: &Device, candidates: &[T::Candidate]) -> Option<T::Candidate> {
        let key = kernel.key();
        let identity = identity::<T>(&key, device);
        let record = self.record(&identity)?;
        let winner = candidates.iter().find(|candidate| candidate.to_string() == record.winner)?;
        self.choices.write().insert(digest(&identity), record);
        Some(winner.clone())
    }

    /// Finds the winner in the cache or by autotuning. Runs under the kernel's lock.
    fn settle<T: Tunable>(&self, kernel: &T, stream: &Stream) -> Result<T::Candidate, String> {
        let device = stream.device();
        let key = kernel.key();
        let candidates = kernel.candidates(device).map_err(|error| error.to_string())?;
        match &candidates[..] {
            [] => return Err("no candidate fits this device".into()),
            [only] => return Ok(only.clone()),
            _ => {}
        }
        if let Some(winner) = self.stored(kernel, device, &candidates) {
            self.loaded.fetch_add(1, Ordering::Relaxed);
            return Ok(winner);
        }
        let _tuning = tracing::debug_span!("tuning", kernel = T::KERNEL, key).entered();
        let times = autotune::time_candidates(kernel, &candidates, stream).map_err(|error| error.to_string())?;
        let entrants = || candidates.iter().zip(&times);
        let fastest = entrants().filter_map(|(c, time)| Some((c, time.as_ref().ok()?))).min_by_key(|(_, time)| **time);
        let Some((winner, _)) = fastest else {
            let reasons = entrants().filter_map(|(c, time)| Some(format!("{c}: {}", time.as_ref().err()?)));
            return Err(reasons.collect::<Vec<_>>().join("; "));
        };
        self.tuned.fetch_add(1, Ordering::Relaxed);
        tracing::debug!(%winner, "tuned");
        let record = Record {
            kernel: T::KERNEL.into(),
            key: key.clone(),
            device: device.model().into(),
            winner: winner.to_string(),
            results: entrants().map(|(c, time)| (c.to_string(), time.clone().map(|t| t.as_secs_f64() * 1e6))).collect(),
        };
        let body = serde_json::to_vec(&record).map_err(|error| error.to_string())?;
        self.cache.write(Section::Winners, &identity::<T>(&key, device), &body);
        self.choices.write().insert(digest(&identity::<T>(&key, device)), record);
        Ok(winner.clone())
    }
}

/// All that a stored winner depends on.
fn identity<'a, T: Tunable>(key: &'a str, device: &'a Device) -> [&'a str; 6] {
    [T::KERNEL, T::SOURCE, crate::cuda::PRELUDE, key, device.model(), &device.0.software]
}

fn panic_text(panic: &(dyn Any + Send)) -> &str {
    panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
