//! A tiny random target on the CPU, for the unit tests.

use std::sync::Arc;

use dflash_kernels::{Arena, DeviceId, DeviceOptions, Devices, Stream, Tensor};
use serde_json::json;

use crate::target::{Tapped, Target, TargetModel};
use crate::workspace::Workspace;
use crate::{Precision, Source};

pub(crate) struct Fixture {
    stream: Stream,
    arena: Arena,
    pub(crate) model: Arc<TargetModel>,
}

impl Fixture {
    /// Five layers, and a vocabulary of 16.
    pub(crate) fn new(model_type: &str) -> Self {
        let config = json!({
            "model_type": model_type, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 5,
            "vocab_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
            "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
        });
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let stream = Devices::with_options(DeviceOptions::default()).open(DeviceId::Cpu(0)).unwrap().stream().unwrap();
        let model = TargetModel::open(Source::new(folder.path().to_str().unwrap()).unwrap(), Some(1)).unwrap();
        Self { arena: Arena::new(&stream, 64 << 20).unwrap(), stream, model: model.into() }
    }

    pub(crate) fn work(&self) -> Workspace<'_> {
        Workspace { stream: &self.stream, arena: &self.arena }
    }

    pub(crate) fn features(&self, tapped: &Tapped, rows: &[&[u32]]) -> Tensor {
        let target = Target::load(&self.model, tapped, Precision::Native, &self.stream).unwrap();
        let features = self.arena.take(rows.concat().len(), target.feature_width()).unwrap();
        target.forward(rows, &features, &self.stream, &self.arena).unwrap();
        features
    }
}
