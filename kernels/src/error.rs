//! What can go wrong on a device.

use bytesize::ByteSize;

/// The result of anything done on a device.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of a device, a library or an operation.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The named device is not on this machine.
    #[error("{device} does not exist: {reason}")]
    NoDevice {
        /// The device asked for.
        device: String,
        /// What was found instead, and the cure.
        reason: String,
    },
    /// A CUDA library could not be loaded.
    #[error(
        "{library} was not found; install it with `pip install {package}`, or set CUDA_HOME to a toolkit of CUDA 12.8 or later"
    )]
    MissingLibrary {
        /// The library's file name.
        library: &'static str,
        /// The package on PyPI that holds it.
        package: &'static str,
    },
    /// The planned memory exceeds what is free.
    #[error(
        "the pipeline does not fit on {device}: it needs {} ({needed} bytes) and {} ({free} bytes) are free. \
         It would hold {purposes}. Spread the nodes over more devices, or lower max_length, micro_batch_tokens, \
         anchors or the edges' capacities",
        ByteSize(*needed),
        ByteSize(*free)
    )]
    DoesNotFit {
        /// The device that is too small.
        device: String,
        /// Bytes planned.
        needed: u64,
        /// Bytes free.
        free: u64,
        /// The plan by purpose.
        purposes: String,
    },
    /// An allocation failed.
    #[error("{place} is out of memory: {} more could not be had; stop other programs that use it", ByteSize(*bytes))]
    OutOfMemory {
        /// Where the memory was wanted.
        place: String,
        /// The size of the failed allocation.
        bytes: u64,
    },
    /// An operation was given a tensor that does not suit it.
    #[error("{name} must be {expected}, but is {found}")]
    Shape {
        /// The argument's name.
        name: &'static str,
        /// What was required.
        expected: String,
        /// What was given.
        found: String,
    },
    /// The back end has no kernel for these sizes.
    #[error("{0}")]
    Unsupported(String),
    /// NVRTC refused a kernel.
    #[error("kernel {module} did not compile for {arch}:\n{log}")]
    Compile {
        /// The module with its settings.
        module: String,
        /// The architecture compiled for.
        arch: String,
        /// The compiler's messages.
        log: String,
    },
    /// No candidate of a kernel worked.
    #[error("kernel {kernel} could not be tuned for {key}: {reasons}")]
    Tuning {
        /// The kernel's name.
        kernel: &'static str,
        /// The sizes tuned for.
        key: String,
        /// Why each candidate failed.
        reasons: String,
    },
    /// An all-reduce between replicas or ranks failed or was abandoned.
    #[error("the all-reduce of gradients failed: {0}")]
    Collective(String),
    /// The CPU's threads could not start.
    #[error("could not start the CPU's threads: {0}")]
    Threads(#[from] rayon::ThreadPoolBuildError),
    /// The CUDA driver reported an error.
    #[error("CUDA driver: {0}")]
    Driver(#[from] cudarc::driver::DriverError),
    /// cuBLASLt reported an error.
    #[error("cuBLASLt: {0}")]
    Blas(#[from] cudarc::cublaslt::result::CublasError),
    /// NVRTC reported an error outside compilation itself.
    #[error("NVRTC: {0}")]
    Nvrtc(#[from] cudarc::nvrtc::result::NvrtcError),
}
