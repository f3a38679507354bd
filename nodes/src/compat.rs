//! Earlier names and shapes of public items, as aliases and thin wrappers. Nothing else in the crate uses them.
#![allow(deprecated, missing_docs)]

use dflash_engine::NodeResult;
use dflash_kernels::{Options, Stream};
use dflash_models::Source;
use dflash_models::chat::Chat;
use dflash_models::decode::Setup;
use dflash_models::drafter::Findings;
use dflash_models::target::TargetConfig;

use crate::evaluate::Examiner;
use crate::forecast::Forecast;
use crate::{DryRun, check_drafter};

impl Forecast {
    #[deprecated(note = "use `Forecast::per_stage`")]
    pub fn for_each_stage(options: Options) -> impl Fn() -> Self {
        Self::per_stage(options.into())
    }
}

#[deprecated(note = "use `DryRun`")]
pub type Rehearsed = DryRun;

#[deprecated(note = "use `check_drafter`")]
pub fn check_export(drafter: &Source, target: &TargetConfig, chat: Option<&Chat>) -> Findings {
    check_drafter(drafter, &target.into(), chat)
}

impl Examiner {
    #[deprecated(note = "use `Examiner::load`")]
    pub fn new(setup: &Setup, arena_bytes: usize, stream: Stream, most: usize, seed: u64) -> NodeResult<Self> {
        Self::load(&setup.into(), arena_bytes, stream, most, seed)
    }
}
