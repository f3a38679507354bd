//! Earlier names and shapes of public items, as aliases and thin wrappers. Nothing else in the crate uses them.
#![allow(deprecated, missing_docs)]

use dflash_kernels::Options;

use crate::forecast::Forecast;

impl Forecast {
    #[deprecated(note = "use `Forecast::per_stage`")]
    pub fn for_each_stage(options: Options) -> impl Fn() -> Self {
        Self::per_stage(options.into())
    }
}
