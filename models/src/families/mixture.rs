//! The expert layers that families start from, under Qwen's tensor names.

use dflash_kernels::ops::{Activation, Router};
use serde_json::{Value, json};

use super::Decoder;
use crate::keys::{required, size};
use crate::layers::{ExpertLayout, ExpertsSpec, FeedForwardSpec, RouterSpec};
use crate::spec::ModelSpec;

/// A softmax router. transformers saves the number of experts under another key than some models are published with.
pub(super) fn router(config: &Value, count_key: &str, top_k_key: &str) -> Result<Router, String> {
    let count = size(config, "num_local_experts")?.map_or_else(|| required(config, count_key), Ok)?;
    Ok(Router::softmax(count, required(config, top_k_key)?))
}

impl Decoder {
    /// The experts of this width in the module whose tensors' names start with `prefix`.
    pub(super) fn experts(&self, prefix: &str, rule: Router, width: usize) -> ExpertsSpec {
        let weight = format!("{prefix}gate.weight");
        ExpertsSpec {
            router: RouterSpec { rule, weight, bias: None, choice_bias: None, expert_scales: None, own_norm: None },
            prefix: format!("{prefix}experts."),
            layout: ExpertLayout::Plain(["gate_proj", "up_proj", "down_proj"]),
            hidden: self.shape.hidden,
            width,
            activation: Activation::SwiGlu,
            shared: None,
            shared_gate: None,
        }
    }
}

impl ModelSpec {
    /// Puts experts in place of the MLP of each layer for which `experts_of` has some.
    pub(super) fn with_experts(
        mut self,
        rule: Router,
        experts_of: impl Fn(usize) -> Option<ExpertsSpec>,
    ) -> Result<Self, String> {
        for (number, layer) in self.layers.iter_mut().enumerate() {
            if let Some(experts) = experts_of(number) {
                layer.feed_forward = FeedForwardSpec::Experts(experts.into());
            }
        }
        self.routed_by(rule)
    }

    /// Checks its router, and makes that a part of its identity.
    pub(super) fn routed_by(mut self, rule: Router) -> Result<Self, String> {
        rule.check().map_err(|error| error.to_string())?;
        let Router { experts, top_k, normalises, scale, groups, kept_groups, .. } = rule;
        self.identity
            .insert("router".into(), json!([experts, top_k, normalises, scale.to_string(), groups, kept_groups]));
        Ok(self)
    }
}
