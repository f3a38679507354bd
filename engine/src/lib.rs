//! A pipeline file becomes a checked graph, and the graph running threads. This crate knows nothing of tensors.
//!
//! A kind of node implements [`Node`] and [`Worker`], and is added to a [`Registry`]. [`Pipeline::load`] checks a file
//! against that registry, and [`Pipeline::run`] runs it.

mod context;
mod contract;
mod editor_schema;
mod error;
mod file;
mod graph;
mod message;
mod node;
mod registry;
mod run;

pub use context::{Context, Event, Observer, Outlet};
pub use contract::{Description, Needs, Steps};
pub use error::{Error, Fault, Faults, NodeResult};
pub use file::devices::DeviceName;
pub use file::schema::{Parameter, nearest};
pub use file::spec::{Bounds, Span};
pub use file::yaml::{from_yaml, to_yaml};
pub use graph::Pipeline;
pub use graph::outline::{EdgeOutline, NodeOutline, Outline};
pub use message::{Counts, Item, Mark, MarkKind, Outputs, Step, Work};
pub use node::{Artifact, Declaration, NoParams, Node, Placement, Port, Resume, Worker, to_json};
pub use registry::{Kind, Registry};
pub use run::control::Interrupt;
pub use run::folder::{read_metrics, read_rejected, write_atomically};
pub use run::ranks::Rank;
pub use run::saves::Save;
pub use run::summary::{EdgeReport, Measurements, NodeReport, ReplicaReport, StageReport, Status, Summary};
pub use run::{Outcome, RunOptions};
