//! The DFlash drafter: its shape, its blocks, its forward and backward pass, its training and its export.

mod average;
mod backbone;
mod blocks;
mod drafting;
mod echo;
mod export;
#[cfg(test)]
mod gradient_check;
mod heads;
mod losses;
mod mask_token;
mod model;
mod optimizers;
mod parameters;
mod shards;
mod snapshot;
mod spec;
mod start;
mod trainer;
mod zero_init;

pub use blocks::{AnchoredRow, Pass, can_anchor, draw_anchors};
pub(crate) use drafting::Drafting;
pub use export::{Findings, Support, check_export, export, write_gguf};
pub use heads::ArchitectureKind;
pub use heads::dflash2::Dflash2;
pub use losses::{Loss, Objective, TokenLoss, Weighting, default_gamma};
pub use model::{Drafter, Training};
pub use optimizers::{Muon, Optimizer, Schedule};
pub use parameters::Named;
pub use shards::StateLayout;
pub use snapshot::{HostState, Snapshot};
pub use spec::{DrafterOverrides, DrafterSpec, LayerType};
pub use start::Start;
pub use trainer::{Recipe, StepMetrics, Trainer};

#[allow(deprecated)]
pub use crate::compat::drafter::{Architecture, DrafterConfig, Overrides, check, choose_mask_token};
