//! The DFlash drafter: its shape, its blocks, its forward and backward pass, its training and its export.

mod architecture;
mod blocks;
mod check;
mod config;
mod drafting;
mod echo;
mod export;
mod layer;
mod layouts;
mod loss;
mod mask_token;
mod model;
mod muon;
mod parameters;
mod schedule;
mod snapshot;
mod start;
mod sublayer;
mod trainer;

pub use architecture::{Architecture, Dflash2};
pub use blocks::{AnchoredRow, Pass, can_anchor, draw_anchors};
pub use check::{Findings, check};
pub use config::{DrafterConfig, LayerType, Overrides, default_gamma};
pub(crate) use drafting::Drafting;
pub use export::export;
pub use loss::{Loss, Objective, Weighting};
pub use mask_token::choose_mask_token;
pub use model::Drafter;
pub use schedule::Schedule;
pub use snapshot::{HostState, Named, Snapshot};
pub use start::Start;
pub use trainer::{Optimizer, Recipe, StepMetrics, Trainer};
