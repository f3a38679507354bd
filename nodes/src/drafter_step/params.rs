//! The parameters of `drafter-step`.

use std::mem::swap;

use dflash_models::drafter::{
    ArchitectureKind, DrafterOverrides, DrafterSpec, LayerType, Muon, Optimizer, Schedule, TokenLoss, Weighting,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::devices::Precision;

/// PyTorch's, for Muon.
const MOMENTUM: f64 = 0.95;

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Fresh {
    Random,
    Echo,
    Zero,
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct Params {
    /// dflash2 adds convolutions along the block and a selector, dspark a Markov head and a confidence head, and lilicorr the convolutions and a reranker of the likeliest tokens. By default that of init, or dflash.
    pub(super) architecture: Option<ArchitectureKind>,
    /// A slot learns the row's token (ce), the target's likeliest (target-argmax), its whole distribution (kl), the acceptance rate (tv, lk) or DSpark's mix (ce-l1). By default ce-l1 for dspark, and otherwise ce.
    pub(super) loss: Option<TokenLoss>,
    /// Training takes its softmax over this many tokens, the labels and a weighted sample of the rest. By default over the whole vocabulary.
    #[schemars(range(min = 256))]
    pub(super) shortlist: Option<usize>,
    /// Slots weigh by their place in the block (decay), or by what they add to the acceptance length (dpace).
    pub(super) weighting: Weighting,
    /// muon updates the matrices, at the same lr, and leaves the rest to adamw.
    pub(super) optimizer: Optimizer,
    /// The share of the gradients' running mean that muon keeps in a step. adamw ignores it.
    #[schemars(range(min = 0, max = 0.999))]
    momentum: f64,
    /// Has muon scale each matrix's columns to the same norm first, so that small channels of the features learn as fast as large ones. adamw ignores it.
    equilibrate: bool,
    /// The drafter's layers. By default 5.
    #[schemars(range(min = 1, max = 1024))]
    layers: Option<usize>,
    /// The peak learning rate.
    #[schemars(range(min = 0))]
    pub(super) lr: f64,
    /// What the rate does after the warm-up.
    pub(super) schedule: Schedule,
    /// The share of all steps over which the rate rises.
    #[schemars(range(min = 0, max = 1))]
    pub(super) warmup: f64,
    /// The largest norm of a step's gradient; 0 turns clipping off.
    #[schemars(range(min = 0))]
    pub(super) clip: f32,
    /// The decoupled decay.
    #[schemars(range(min = 0))]
    pub(super) weight_decay: f32,
    /// Above 0, exports and held-out rows take a moving average of the weights, whose mean age is about this share of the steps so far.
    #[schemars(range(min = 0, max = 1))]
    pub(super) average: f64,
    /// With decay, slot k weighs exp(-(k - 1) / gamma). By default 7 for blocks of 16, 5 for 10 and 4 for 8.
    pub(super) gamma: Option<f64>,
    /// auto is f32 on a CPU and bf16 on a GPU. fp8 rounds the matrix products. Master weights are always f32.
    pub(super) precision: Precision,
    /// Replicas share out the master weights and the optimizer's state. Without that, steps are a little faster.
    pub(super) shard: bool,
    /// Keeps the master weights and the optimizer's state in host memory.
    pub(super) offload: bool,
    /// A step whose loss or gradient is not finite is skipped. This many in a row stop the run.
    #[schemars(range(min = 1))]
    pub(super) max_skipped: u64,
    /// Training ends after this many held-out evaluations in a row without a better acceptance.
    #[schemars(range(min = 1))]
    pub(super) patience: Option<u64>,
    /// A drafter to start from, as a folder or a Hugging Face id. Its shape, taps and mask token apply, and its block size unless pack has one.
    pub(super) init: Option<String>,
    /// The first weights without init: noise (random), noise arranged to pass the target's last tap on to the LM head (echo), or noise with the layers' output projections at zero (zero).
    pub(super) start: Fresh,
    /// The token in the slots after the anchor. By default one that the target's chats never hold.
    mask_token_id: Option<u32>,
    /// Each layer's full_attention or sliding_attention. By default all full; with a window, all but the last slide.
    layer_types: Option<Vec<LayerType>>,
    /// The sliding layers' window. By default 2048 for the Qwen3.5 family, and none for others.
    #[schemars(range(min = 2, max = 1_048_576))]
    sliding_window: Option<usize>,
    /// Query heads. By default the target's, or 32 for the Qwen3.5 family.
    #[schemars(range(min = 1, max = 1024))]
    heads: Option<usize>,
    /// Key and value heads. By default the target's, or 8 for the Qwen3.5 family.
    #[schemars(range(min = 1, max = 1024))]
    kv_heads: Option<usize>,
    /// Dimensions in a head; 64 or 128 on a GPU. By default the target's, or 128 for the Qwen3.5 family.
    #[schemars(range(min = 2, max = 1024))]
    head_dim: Option<usize>,
    /// The MLP's width. By default the target's.
    #[schemars(range(min = 2, max = 1_048_576))]
    intermediate_size: Option<usize>,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            architecture: None,
            loss: None,
            shortlist: None,
            weighting: Weighting::Decay,
            optimizer: Optimizer::Adamw,
            momentum: MOMENTUM,
            equilibrate: false,
            layers: None,
            lr: 6e-4,
            schedule: Schedule::Cosine,
            warmup: 0.04,
            clip: 1.0,
            weight_decay: 0.0,
            average: 0.0,
            gamma: None,
            precision: Precision::Auto,
            shard: true,
            offload: false,
            max_skipped: 5,
            patience: None,
            init: None,
            start: Fresh::Random,
            mask_token_id: None,
            layer_types: None,
            sliding_window: None,
            heads: None,
            kv_heads: None,
            head_dim: None,
            intermediate_size: None,
        }
    }
}

impl Params {
    pub(super) fn faults(&self) -> Vec<(&'static str, String)> {
        let mut faults = Vec::new();
        if self.gamma.is_some_and(|gamma| gamma <= 0.0) {
            faults.push(("gamma", "must be above 0".into()));
        }
        if let Some((types, layers)) =
            self.layer_types.as_ref().zip(self.layers).filter(|(types, layers)| types.len() != *layers)
        {
            faults.push(("layer_types", format!("has {} entries for {layers} layers", types.len())));
        }
        if let Some((heads, kv_heads)) = self.heads.zip(self.kv_heads).filter(|(heads, kv_heads)| heads % kv_heads != 0)
        {
            faults.push(("kv_heads", format!("must divide heads, and {kv_heads} does not divide {heads}")));
        }
        faults
    }

    /// The keys that a run's identity leaves out. Checkpoints that do not name a part of the recipe have the paper's.
    pub(super) fn free(&self) -> Vec<&'static str> {
        let keys = [
            ("max_skipped", true),
            ("patience", true),
            ("shard", true),
            ("offload", true),
            ("architecture", self.architecture == Some(ArchitectureKind::PLAIN)),
            ("start", self.start == Fresh::Random || self.init.is_some()),
            ("loss", self.loss == Some(TokenLoss::Ce)),
            ("shortlist", self.shortlist.is_none()),
            ("average", self.average == 0.0),
            ("weighting", self.weighting == Weighting::Decay),
            ("optimizer", self.optimizer == Optimizer::Adamw),
            ("momentum", self.optimizer == Optimizer::Adamw || self.momentum == MOMENTUM),
            ("equilibrate", self.optimizer == Optimizer::Adamw || !self.equilibrate),
        ];
        keys.into_iter().filter_map(|(key, is_free)| is_free.then_some(key)).collect()
    }

    pub(super) fn muon(&self) -> Muon {
        let mut muon = Muon::default();
        muon.momentum = self.momentum as f32;
        muon.equilibrate = self.equilibrate;
        muon
    }

    pub(super) fn overrides(&self) -> DrafterOverrides {
        let mut overrides = DrafterOverrides::default();
        self.clone().swap_shape(&mut overrides);
        overrides
    }

    /// Fills in the shape that the drafter turned out to have.
    pub(super) fn adopt(&mut self, spec: &DrafterSpec) {
        self.swap_shape(&mut spec.as_overrides());
    }

    fn swap_shape(&mut self, other: &mut DrafterOverrides) {
        swap(&mut self.architecture, &mut other.architecture);
        swap(&mut self.layers, &mut other.layers);
        swap(&mut self.layer_types, &mut other.layer_types);
        swap(&mut self.sliding_window, &mut other.sliding_window);
        swap(&mut self.heads, &mut other.heads);
        swap(&mut self.kv_heads, &mut other.kv_heads);
        swap(&mut self.head_dim, &mut other.head_dim);
        swap(&mut self.intermediate_size, &mut other.intermediate_size);
        swap(&mut self.mask_token_id, &mut other.mask_token_id);
    }
}
