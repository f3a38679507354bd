//! speculators' `config.json`, said in z-lab's keys. The tensors have the same names in both.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::drafter::ArchitectureKind;

/// Tensors that other trainers store beside a drafter's own: the target's, and the maps of a trimmed vocabulary.
pub(crate) const BORROWED: [&str; 6] =
    ["embed_tokens.weight", "lm_head.weight", "verifier_lm_head.weight", "verifier_norm.weight", "d2t", "t2d"];

/// `None` for a config that is not speculators'. It does not say how many layers the target has.
pub(super) fn translate(config: &Value, target_layers: usize) -> Result<Option<Value>, String> {
    let Some(kind) = config["speculators_model_type"].as_str() else { return Ok(None) };
    let Some(architecture) = ArchitectureKind::deserialize(&config["speculators_model_type"])
        .ok()
        .filter(|kind| config["sample_from_anchor"] != true || kind.top_keys().contains(&"sample_from_anchor"))
    else {
        return Err(format!(
            "of speculators' drafters only dspark, and dflash and dflash2 without sample_from_anchor, are supported, and this is {kind:?}"
        ));
    };
    let mut translated: Value =
        config["transformer_layer_config"].as_object().cloned().ok_or("transformer_layer_config is missing")?.into();
    // They count the embedding as the first hidden state.
    let taps = config["aux_hidden_state_layer_ids"]
        .as_array()
        .and_then(|ids| ids.iter().map(|id| id.as_u64()?.checked_sub(1)).collect::<Option<Vec<_>>>());
    let taps = taps.ok_or("aux_hidden_state_layer_ids must list hidden states from 1 on")?;
    translated["architectures"] = json!([architecture.class()]);
    translated["dflash_config"] = json!({"target_layer_ids": taps, "mask_token_id": config["mask_token_id"]});
    ["block_size", "draft_vocab_size"]
        .into_iter()
        .chain(architecture.keys().iter().chain(architecture.top_keys()).copied())
        .for_each(|key| translated[key] = config[key].clone());
    translated["num_target_layers"] = target_layers.into();
    translated["use_sliding_window"] = true.into();
    if config["sliding_window_non_causal"] == true {
        translated["is_causal"] = false.into();
    }
    Ok(Some(translated))
}
