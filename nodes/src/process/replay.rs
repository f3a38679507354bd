//! The reading of a plugin's answers with no process behind them, for the fuzzer.

use std::sync::Arc;

use dflash_engine::NodeResult;
use dflash_kernels::{DeviceId, DeviceOptions, Devices};
use dflash_models::Source;
use dflash_models::target::{Tapped, TargetModel};
use serde::Deserialize;

use super::replica::Envelope;
use super::wire::{Limits, Memory, Wire};
use super::{Described, DescribedFeatures};
use crate::items::{FeaturesInfo, RowsInfo};

/// Reads a line as the answer to `describe` and then to `process`, of a plugin whose outputs are rows, features and a
/// type of its own, and which has written `shared`.
#[doc(hidden)]
pub fn replay_answer(line: &[u8], shared: &[u8], model: &Source) -> NodeResult {
    #[derive(Deserialize)]
    struct Reply {
        outputs: Envelope,
    }
    let described: Described = serde_json::from_slice(line)?;
    let (model, tapped) = match described.features {
        Some(DescribedFeatures { foreign: Some(foreign), taps, final_state, .. }) => {
            let model = TargetModel::foreign(model.clone(), foreign)?;
            let taps = crate::target_forward::settle_taps(&model, taps.as_deref(), &mut Default::default())?;
            (model, Tapped { taps, final_state })
        }
        _ => (TargetModel::open(model.clone(), None)?, Tapped::only(&[0])),
    };
    let host = Devices::with_options(DeviceOptions::default()).open(DeviceId::Cpu(0))?;
    let rows =
        RowsInfo { model: String::new(), chat: None, mask_token: None, max_length: 4, most_tokens: 4, most_rows: 2 };
    let vocabulary = Some(model.spec.vocabulary as u32);
    let features = FeaturesInfo { model: Arc::new(model), tapped, devices: Vec::new(), most_bytes: 0 };
    let limits = Limits { rows: Some(&rows), features: Some(&features), vocabulary };
    let wire = Wire::new(Memory::holding(shared)?, limits, &host, &[])?;
    let Reply { outputs } = serde_json::from_slice(line)?;
    wire.receive(outputs, &["rows", "features", "own"]).map(drop)
}
