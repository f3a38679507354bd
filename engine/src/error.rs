//! Faults of a pipeline file, and failures of a run.

use std::fmt;
use std::path::PathBuf;

/// What a node's code returns. The engine adds the node's name to an error.
pub type NodeResult<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Why a pipeline could not be loaded or did not finish.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file or the settings are wrong. Nothing has run.
    #[error("{0}")]
    Invalid(Faults),
    /// A node failed or panicked.
    #[error("{node}: {cause}")]
    Node {
        /// The node's name, with the replica's if it has several.
        node: String,
        /// What the node reported.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
    /// A file of the run could not be written.
    #[error("cannot write {}: {source}; once that is mended, the same command continues the run", path.display())]
    Write {
        /// The file or folder.
        path: PathBuf,
        /// The system's reason.
        source: std::io::Error,
    },
    /// The output folder holds something that the run would overwrite.
    #[error("{} {reason}", path.display())]
    Occupied {
        /// The output folder.
        path: PathBuf,
        /// What is there, and the cure.
        reason: String,
    },
    /// A folder holds no run that can be read.
    #[error("cannot read {}: {source}; name the output folder of a run", path.display())]
    NoRun {
        /// The run's summary.
        path: PathBuf,
        /// The reason.
        source: std::io::Error,
    },
    /// The run was asked to stop, and did.
    #[error(
        "stopped{}; the same command continues the run",
        saved.map(|step| format!(" with step {step} saved")).unwrap_or_default()
    )]
    Interrupted {
        /// The step of the stage's newest checkpoint, if this process knows it.
        saved: Option<u64>,
    },
    /// Nothing moved for too long.
    #[error("{0}. Raise stall_timeout if that much time is normal")]
    Stalled(String),
    /// Another process of the run failed, vanished or disagrees.
    #[error("{0}")]
    Ranks(String),
}

impl Error {
    /// A pipeline file that cannot be read as far as its keys.
    pub(crate) fn unreadable(path: &std::path::Path, position: Option<(usize, usize)>, message: String) -> Self {
        Self::Invalid(Faults(vec![Fault {
            origin: path.display().to_string(),
            position,
            path: String::new(),
            message,
        }]))
    }

    pub(crate) fn writing(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Self {
        move |source| Self::Write { path: path.into(), source }
    }
}

/// One thing wrong with a pipeline file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The file, or the `--set` that the value came from.
    pub origin: String,
    /// Line and column in the file, from 1.
    pub position: Option<(usize, usize)>,
    /// The keys that lead to the value, such as `nodes.drafter.params.lr`.
    pub path: String,
    /// What is wrong, and the cure.
    pub message: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.origin)?;
        if let Some((line, column)) = self.position {
            write!(f, ":{line}:{column}")?;
        }
        if !self.path.is_empty() {
            write!(f, ": {}", self.path.escape_debug())?;
        }
        write!(f, ": {}", self.message)
    }
}

/// All that is wrong with a pipeline file, in the file's order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Faults(pub Vec<Fault>);

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.0.len();
        write!(f, "the pipeline has {count} fault{}", if count == 1 { "" } else { "s" })?;
        self.0.iter().try_for_each(|fault| write!(f, "\n{fault}"))
    }
}
