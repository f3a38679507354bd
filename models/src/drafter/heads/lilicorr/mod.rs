//! LiLiCorr (arXiv 2608.20530): a small transformer over each block's likeliest tokens, which scores them as a chain.

mod head;
mod layer;
mod network;

use std::sync::Arc;

use dflash_kernels::ops::{Convolution, TopK};
use serde_json::{Map, Value, json};

use super::{Architecture, ArchitectureKind, DraftHead, Registration, entries};
use crate::drafter::TokenLoss;
use crate::drafter::backbone::{BlockConvolutions, Pointwise, Sublayer};
use crate::drafter::parameters::ParameterTable;
use crate::keys::{LARGEST_SIZE, MOST_LAYERS, only, optional, required, size};
use crate::{Result, Shape};

pub(super) const REGISTRATION: Registration = Registration {
    name: "lilicorr",
    class: "LiLiCorrDraftModel",
    other_classes: &[],
    keys: &[
        "projector_type",
        "lilicorr_candidate_topk",
        "lilicorr_hidden_size",
        "lilicorr_factor_dim",
        "lilicorr_num_layers",
        "lilicorr_num_heads",
        "lilicorr_mlp_ratio",
        "lilicorr_logit_scale",
        "lilicorr_vector_eps",
    ],
    top_keys: &[],
    loss: TokenLoss::Ce,
    needs_teacher: true,
    takes_shortlist: false,
    usual: |shape, block_size, _| Arc::new(Lilicorr::usual(shape, block_size)),
    read: |config| Ok(Arc::new(Lilicorr::read(config)?)),
};

/// Modules as the servers name them, and as Model-Optimizer does.
const OTHER_NAMES: [(&str, &str); 5] = [
    (".feature_norm.", ".feature_mlp.0."),
    (".feature_mlp.up_proj.", ".feature_mlp.1."),
    (".feature_mlp.down_proj.", ".feature_mlp.3."),
    (".mlp.up_proj.", ".mlp.0."),
    (".mlp.down_proj.", ".mlp.2."),
];

#[derive(Clone, Copy, Debug)]
struct Lilicorr {
    /// That of its tables, which serve shorter blocks too.
    block_size: usize,
    top_k: usize,
    width: usize,
    factor_width: usize,
    layers: usize,
    heads: usize,
    mlp_ratio: f64,
    logit_scale: f64,
    vector_eps: f64,
    /// Set if the backbone has DFlash2's convolutions.
    conv_group_size: Option<usize>,
}

impl Lilicorr {
    /// The published sizes, but no wider than the backbone, and with heads that a GPU can read in vectors.
    fn usual(shape: &Shape, block_size: usize) -> Self {
        let width = shape.hidden.min(1024);
        Self {
            block_size,
            top_k: 8,
            width,
            factor_width: width,
            layers: 2,
            heads: [8, 4, 2].into_iter().find(|heads| width.is_multiple_of(8 * heads)).unwrap_or(1),
            mlp_ratio: 2.0,
            logit_scale: 8.0,
            vector_eps: 1e-4,
            conv_group_size: Some(16),
        }
    }

    fn read(config: &Value) -> Result<Self, String> {
        let own = &config["dflash_config"];
        only(own, json!({"lilicorr_enabled": true, "conv_kernel_size": Convolution::TAPS}))?;
        let conv_group_size = size(own, "conv_group_size")?;
        if conv_group_size.is_none() != own["conv_kernel_size"].is_null() {
            return Err("dflash_config must have both conv_kernel_size and conv_group_size, or neither".into());
        }
        let positive = |key: &str| match optional::<f64>(own, key)? {
            Some(value) if value > 0.0 && value <= LARGEST_SIZE as f64 => Ok(value),
            Some(value) => Err(format!("{key} is {value}, but must be above 0 and at most {LARGEST_SIZE}")),
            None => Err(format!("{key} is missing")),
        };
        Ok(Self {
            block_size: required(own, "block_size").or_else(|_| required(config, "block_size"))?,
            top_k: required(own, "lilicorr_candidate_topk")?,
            width: required(own, "lilicorr_hidden_size")?,
            factor_width: required(own, "lilicorr_factor_dim")?,
            layers: required(own, "lilicorr_num_layers")?,
            heads: required(own, "lilicorr_num_heads")?,
            mlp_ratio: positive("lilicorr_mlp_ratio")?,
            logit_scale: positive("lilicorr_logit_scale")?,
            vector_eps: positive("lilicorr_vector_eps")?,
            conv_group_size,
        })
    }

    fn mlp_width(&self) -> usize {
        (self.width as f64 * self.mlp_ratio) as usize
    }
}

impl Architecture for Lilicorr {
    fn kind(&self) -> ArchitectureKind {
        ArchitectureKind(&REGISTRATION)
    }

    fn config(&self) -> Map<String, Value> {
        let mut config = entries(json!({
            "projector_type": "lilicorr",
            "lilicorr_enabled": true,
            "lilicorr_candidate_topk": self.top_k,
            "lilicorr_hidden_size": self.width,
            "lilicorr_factor_dim": self.factor_width,
            "lilicorr_num_layers": self.layers,
            "lilicorr_num_heads": self.heads,
            "lilicorr_mlp_ratio": self.mlp_ratio,
            "lilicorr_logit_scale": self.logit_scale,
            "lilicorr_vector_eps": self.vector_eps,
        }));
        if let Some(group) = self.conv_group_size {
            config.extend(entries(json!({"conv_kernel_size": Convolution::TAPS, "conv_group_size": group})));
        }
        config
    }

    fn check(&self, &Shape { hidden, vocabulary, .. }: &Shape, block_size: usize) -> Result<(), String> {
        let Self { top_k, width, heads, layers, .. } = *self;
        let most = TopK::MOST.min(vocabulary);
        let fault = if let Some(group) = self.conv_group_size.filter(|&group| !hidden.is_multiple_of(group)) {
            format!("conv_group_size {group} must divide the hidden size {hidden}")
        } else if top_k > most {
            format!("lilicorr_candidate_topk can be {most} at most, not {top_k}")
        } else if !width.is_multiple_of(heads) {
            format!("lilicorr_num_heads {heads} must divide its lilicorr_hidden_size {width}")
        } else if layers > MOST_LAYERS || !(1..=LARGEST_SIZE).contains(&self.mlp_width()) {
            format!(
                "head can have {MOST_LAYERS} layers, with MLPs 1 to {LARGEST_SIZE} wide, not {layers} and {}",
                self.mlp_width()
            )
        } else if block_size > self.block_size {
            format!("head was trained for blocks of {}, so it cannot take {block_size}", self.block_size)
        } else {
            return Ok(());
        };
        Err(format!("LiLiCorr's {fault}"))
    }

    fn weights_fix_block_size(&self) -> bool {
        true
    }

    fn reads_context(&self) -> bool {
        true
    }

    fn other_name(&self, tensor: &str) -> Option<String> {
        let (ours, theirs) = OTHER_NAMES.iter().find(|(ours, _)| tensor.contains(ours))?;
        tensor.starts_with(layer::PREFIX).then(|| tensor.replace(ours, theirs))
    }

    fn sublayer(&self, table: &mut ParameterTable, module: &str, shape: &Shape) -> Box<dyn Sublayer> {
        match self.conv_group_size {
            Some(group) => Box::new(BlockConvolutions::declare(table, module, shape.hidden, group)),
            None => Box::new(Pointwise),
        }
    }

    fn head(&self, table: &mut ParameterTable, shape: &Shape) -> Box<dyn DraftHead> {
        Box::new(network::Network::declare(table, *self, shape))
    }
}
