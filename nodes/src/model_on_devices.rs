//! A node's target on the node's devices, opened in one call.

use std::sync::Arc;

use dflash_engine::{Context, NodeResult};
use dflash_kernels::Device;
use dflash_models::target::{Layout, TargetModel};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::devices::{self, Precision};
use crate::forecast::Remarks;

/// Where a target's weights come from.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Weights {
    #[default]
    Pretrained,
    Random,
}

/// A target whose config has been read, with a device for each thread. No weights are loaded yet.
pub(crate) struct ModelOnDevices {
    pub(crate) model: Arc<TargetModel>,
    pub(crate) devices: Vec<Device>,
    precision: Precision,
}

impl ModelOnDevices {
    /// Opens both, and settles what `precision` means on those devices.
    pub(crate) fn open(
        model: &str,
        weights: Weights,
        precision: &mut Precision,
        context: &Context,
    ) -> NodeResult<Self> {
        let devices = devices::open_devices(context)?;
        *precision = precision.on(&devices)?;
        let random = (weights == Weights::Random).then_some(context.seed);
        let model = Arc::new(TargetModel::open(devices::source(model, context)?, random)?);
        Ok(Self { model, devices, precision: *precision })
    }

    /// For each thread, what `place` makes of the devices of its replica: one, or those that it is split over.
    pub(crate) fn place<T: Clone>(
        &self,
        context: &Context,
        mut place: impl FnMut(&[Device]) -> NodeResult<T>,
    ) -> NodeResult<Vec<T>> {
        let mut placed = Vec::new();
        for group in context.device_groups() {
            placed.resize(group.end, place(&self.devices[group.clone()])?);
        }
        Ok(placed)
    }

    /// What its matrix products compute in.
    pub(crate) fn precision(&self) -> dflash_models::Precision {
        self.precision.of_products()
    }

    /// The precision, and what tells the target from others by its first `layers`. Their files are fetched only if the
    /// stage fits its devices.
    pub(crate) fn identity(&self, layers: usize, context: &Context) -> NodeResult<[Value; 2]> {
        devices::stage_devices(context).check_fit()?;
        Ok([self.model.identity(layers)?, self.precision.identity()])
    }
}

/// After the dry runs, given each thread's layout: plans the memory that threads share, and says where the layers lie.
pub(crate) fn settle(layouts: &[&Layout], context: &Context) {
    for layout in context.device_groups().iter().map(|group| layouts[group.start]) {
        layout.reserve(&format!("{}'s activations", context.name));
        if layout.keeps_4bit() || layout.devices().count() > 1 {
            Remarks::add(context, layout.to_string());
        }
    }
}
