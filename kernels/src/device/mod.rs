//! The devices of a process, each opened once.

mod arena;
mod copy;
mod cost;
mod dry_run;
mod gpu_model;
mod op;
mod replay;
mod staging;
mod stream;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

pub use arena::Arena;
pub use copy::Interconnect;
pub use cost::{Cost, OpCost, Rates};
pub use gpu_model::GpuModel;
pub use op::{Op, Operands};
use parking_lot::{Mutex, ReentrantMutex};
pub use replay::Replays;
pub(crate) use stream::Forced;
pub use stream::Stream;

use crate::cuda::{self, Gpu};
use crate::memory::{Block, Store, free_host_memory};
use crate::tuner::{Cache, Tuner};
use crate::{Dtype, Error, Pool, Result};

/// What the driver takes of a GPU before a program can ask what is free.
const CONTEXT_MEMORY: u64 = 600 << 20;

/// Names a device. CPU devices with different numbers have their own threads and share their memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DeviceId {
    /// `cpu:N`.
    Cpu(usize),
    /// `cuda:N`.
    Cuda(usize),
}

impl DeviceId {
    /// The CPU on a machine without a driver or a GPU. Otherwise the first GPU, even if opening it will fail.
    pub fn auto() -> Self {
        if cuda::has_driver() && cuda::gpu_count() != Ok(0) { Self::Cuda(0) } else { Self::Cpu(0) }
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu(number) => write!(f, "cpu:{number}"),
            Self::Cuda(number) => write!(f, "cuda:{number}"),
        }
    }
}

/// How devices are opened.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceOptions {
    /// The folder for compiled code and tuning results. Without one, nothing persists.
    pub cache: Option<PathBuf>,
    /// Use only kernels that run on every supported GPU, within 99 KB of shared memory.
    pub portable: bool,
    /// Threads of each CPU device; 0 leaves it to `RAYON_NUM_THREADS` or the number of cores.
    pub threads: usize,
    /// Run one operation at a time on each device, and give each one's time to the trace.
    pub profile: bool,
    /// For planning: so many GPUs of this model stand in for the machine's own. They only take dry runs.
    pub simulated: Option<(usize, GpuModel)>,
    /// The GPU that `cuda:0` means, where the processes of a machine each take their own.
    pub first_gpu: usize,
    /// For tests alone: CPU devices train together as GPUs do, also across ranks.
    pub test_collective: bool,
}

impl DeviceOptions {
    /// The options that `DFLASH_FLOW_CACHE`, `DFLASH_FLOW_PORTABLE` and `DFLASH_FLOW_PROFILE` ask for.
    pub fn from_env() -> Self {
        let set = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let cache = set("DFLASH_FLOW_CACHE").map(PathBuf::from);
        Self {
            cache: cache.or_else(|| Some(dirs::cache_dir()?.join("dflash-flow"))),
            portable: set("DFLASH_FLOW_PORTABLE").is_some_and(|value| value != "0"),
            profile: set("DFLASH_FLOW_PROFILE").is_some_and(|value| value != "0"),
            threads: 0,
            simulated: None,
            first_gpu: 0,
            test_collective: set("DFLASH_FLOW_TEST_COLLECTIVE").is_some_and(|value| value != "0"),
        }
    }
}

/// Opens devices, and gives them one tuner.
pub struct Devices {
    options: DeviceOptions,
    tuner: Arc<Tuner>,
    host: OnceLock<Arc<Store>>,
    open: Mutex<BTreeMap<DeviceId, Device>>,
}

impl Devices {
    /// A set with no device open yet.
    pub fn with_options(options: DeviceOptions) -> Self {
        let tuner = Arc::new(Tuner::new(Cache::new(options.cache.clone())));
        Self { options, tuner, host: OnceLock::new(), open: Mutex::default() }
    }

    /// The device of that name.
    pub fn open(&self, id: DeviceId) -> Result<Device> {
        let mut open = self.open.lock();
        if let Some(device) = open.get(&id) {
            return Ok(device.clone());
        }
        let (backend, store) = match id {
            DeviceId::Cpu(_) => {
                let threads = rayon::ThreadPoolBuilder::new().num_threads(self.options.threads);
                let threads = threads.thread_name(move |i| format!("{id}/{i}")).build()?;
                (Backend::Cpu(threads), self.host.get_or_init(|| Store::new(self.host_memory())).clone())
            }
            DeviceId::Cuda(ordinal) if let Some((count, model)) = self.options.simulated => {
                if ordinal >= count {
                    return Err(Error::NoDevice {
                        device: id.to_string(),
                        reason: format!("the plan is for {count} GPU(s), numbered from 0"),
                    });
                }
                let store = Store::new((model.memory * f64::from(1 << 30)) as u64 - CONTEXT_MEMORY);
                store.reserve("libraries", cuda::LIBRARY_MEMORY);
                (Backend::Simulated(model), store)
            }
            DeviceId::Cuda(ordinal) => {
                let gpu = Gpu::open(self.options.first_gpu + ordinal, self.options.portable)?;
                let store = Store::new(gpu.free_memory()?);
                store.reserve("libraries", cuda::LIBRARY_MEMORY);
                (Backend::Cuda(gpu), store)
            }
        };
        let (model, software) = match &backend {
            Backend::Cpu(threads) => (format!("CPU, {} threads", threads.current_num_threads()), crate::cpu::name()),
            Backend::Cuda(gpu) => (gpu.model(), gpu.software()),
            Backend::Simulated(model) => (model.name.into(), String::new()),
        };
        let tuner = self.tuner.clone();
        let timing = Mutex::new(());
        let profile = self.options.profile.then(ReentrantMutex::default);
        let test_collective = self.options.test_collective;
        let scales_products = !self.options.portable
            && match &backend {
                Backend::Cpu(_) => true,
                Backend::Cuda(gpu) => gpu.fits(true, 0),
                Backend::Simulated(model) => model.is_hopper(),
            };
        let inner =
            Inner { id, backend, model, software, store, tuner, timing, profile, test_collective, scales_products };
        let device = Device(Arc::new(inner));
        open.insert(id, device.clone());
        Ok(device)
    }

    /// A simulated machine has at least twice as much as its GPUs together, as rented ones do.
    fn host_memory(&self) -> u64 {
        let of_gpus = self.options.simulated.map_or(0.0, |(count, model)| 2.0 * count as f64 * model.memory);
        free_host_memory().max((of_gpus * f64::from(1 << 30)) as u64)
    }

    /// The device that is meant where none is named: the first GPU, or else the CPU.
    pub fn auto(&self) -> DeviceId {
        if self.options.simulated.is_some() { DeviceId::Cuda(0) } else { DeviceId::auto() }
    }

    /// The devices that have been opened.
    pub fn opened(&self) -> Vec<Device> {
        self.open.lock().values().cloned().collect()
    }

    /// Refuses a plan that exceeds the free memory of any open device.
    pub fn check_fit(&self) -> Result<()> {
        let mut devices = self.opened();
        // What the host lacks mostly follows from what is too large for a GPU, so that is said first.
        devices.sort_by_key(|device| !device.is_gpu());
        devices.iter().try_for_each(|device| device.0.store.check_fit(device.id().to_string()))
    }

    /// The registry that all these devices tune through.
    pub fn tuner(&self) -> &Tuner {
        &self.tuner
    }
}

pub(crate) enum Backend {
    Cpu(rayon::ThreadPool),
    Cuda(Arc<Gpu>),
    Simulated(GpuModel),
}

pub(crate) struct Inner {
    id: DeviceId,
    pub(crate) backend: Backend,
    model: String,
    /// Whatever besides the model decides which kernel is fastest: driver, compiler, libraries.
    pub(crate) software: String,
    pub(crate) store: Arc<Store>,
    pub(crate) tuner: Arc<Tuner>,
    /// Held while candidates are timed, so that two tunings do not disturb each other.
    pub(crate) timing: Mutex<()>,
    /// In a profile, held during each operation, and set while one is being timed.
    pub(crate) profile: Option<ReentrantMutex<Cell<bool>>>,
    test_collective: bool,
    scales_products: bool,
}

/// A handle to an open device.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<Inner>);

impl Device {
    /// The device's name.
    pub fn id(&self) -> DeviceId {
        self.0.id
    }

    /// What kind of device it is. Devices of one model share their tuning results.
    pub fn model(&self) -> &str {
        &self.0.model
    }

    /// Whether it is a GPU.
    pub fn is_gpu(&self) -> bool {
        !matches!(self.0.backend, Backend::Cpu(_))
    }

    /// The type of activations and frozen matrices: f32 on a CPU, bf16 on a GPU.
    pub fn dtype(&self) -> Dtype {
        if self.is_gpu() { Dtype::Bf16 } else { Dtype::F32 }
    }

    /// A new queue of work.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(self.clone(), None)
    }

    /// A stream that does nothing but note what real work would need. Its allocations enter the device's memory plan
    /// under `purpose`, and [`Stream::warm_up`] compiles and tunes every kernel that was run on it.
    pub fn dry_run(&self, purpose: &str) -> Result<Stream> {
        Stream::new(self.clone(), Some(purpose.to_owned()))
    }

    /// A dry run that stays out of the memory plan, for [`Stream::take_cost`] and [`Stream::unplanned_bytes`].
    pub fn costing(&self) -> Result<Stream> {
        Stream::new(self.clone(), Some(String::new()))
    }

    /// An empty pool of this device's memory.
    pub fn pool(&self) -> Pool {
        self.gpu().map_or_else(|| Pool::new(Block::host), Gpu::pool)
    }

    /// Enters memory in the plan that [`Devices::check_fit`] checks.
    pub fn reserve(&self, purpose: &str, bytes: usize) {
        self.0.store.reserve(purpose, bytes);
    }

    /// The planned bytes by purpose.
    pub fn plan(&self) -> BTreeMap<String, u64> {
        self.0.store.plan()
    }

    /// The bytes that were free when it was opened.
    pub fn free(&self) -> u64 {
        self.0.store.free
    }

    /// Those less the planned ones. Below zero, the plan does not fit.
    pub fn room(&self) -> i64 {
        self.free().cast_signed() - self.plan().values().sum::<u64>().cast_signed()
    }

    /// Lets copies between two GPUs go directly, if they have peer access.
    pub fn reach(&self, other: &Self) -> Result<()> {
        self.gpu().zip(other.gpu()).map_or(Ok(()), |(own, other)| own.reach(other))
    }

    pub(crate) fn has_test_collective(&self) -> bool {
        self.0.test_collective && !self.is_gpu()
    }

    /// Whether it only stands in for a GPU, in a plan.
    pub fn is_simulated(&self) -> bool {
        matches!(self.0.backend, Backend::Simulated(_))
    }

    /// Whether its FP8 products apply their own scales. Otherwise those take a pass over the result, unless they are
    /// left to the kernel that reads it. A CPU that is limited to portable kernels says no, as the GPUs that run them do.
    pub fn scales_products(&self) -> bool {
        self.0.scales_products
    }

    /// Whether it is a GPU that runs the portable kernels. Its FP8 products need no bounded rows, and its attention
    /// gains by INT8.
    pub fn is_portable_gpu(&self) -> bool {
        self.is_gpu() && !self.scales_products()
    }

    /// Refuses FP8 on a GPU that does not have it.
    pub(crate) fn require_fp8(&self) -> Result<()> {
        match &self.0.backend {
            Backend::Cuda(gpu) => gpu.require_fp8(),
            Backend::Simulated(GpuModel { name, fp8_tflops: None, .. }) => {
                Err(Error::Unsupported(format!("the {name} has no fp8; set precision to auto")))
            }
            _ => Ok(()),
        }
    }

    /// Whether both devices work in the same memory: two CPU devices, or one GPU.
    pub fn shares_memory_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.store, &other.0.store)
    }

    pub(crate) fn gpu(&self) -> Option<&Arc<Gpu>> {
        match &self.0.backend {
            Backend::Cpu(_) | Backend::Simulated(_) => None,
            Backend::Cuda(gpu) => Some(gpu),
        }
    }
}
