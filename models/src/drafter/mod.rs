//! The DFlash drafter: its shape, its blocks, its forward and backward pass, its training and its export.

mod blocks;
mod check;
mod config;
mod drafting;
mod export;
mod layer;
mod layouts;
mod mask_token;
mod model;
mod parameters;
mod schedule;
mod snapshot;
mod trainer;

pub use blocks::{AnchoredRow, Pass, can_anchor, draw_anchors};
pub use check::{Findings, check};
pub use config::{DrafterConfig, LayerType, Overrides, default_gamma};
pub(crate) use drafting::Drafting;
pub use export::export;
pub use mask_token::choose_mask_token;
pub use model::Drafter;
pub use parameters::Start;
pub use schedule::Schedule;
pub use snapshot::{HostState, Named, Snapshot};
pub use trainer::{Recipe, StepMetrics, Trainer};
