//! Holds an export against its target, by the rules under which vLLM, SGLang and z-lab's code serve it. The servers
//! refuse few of these faults: the drafter just stops helping.

use rayon::prelude::*;
use safetensors::Dtype as Stored;
use serde_json::{Value, json};

use super::{Architecture, Dflash2, DrafterConfig, choose_mask_token};
use crate::chat::Chat;
use crate::source::read_json;
use crate::target::{Family, TargetConfig};
use crate::{Checkpoint, Rope, Source};

/// The keys that decide what a drafter computes, as paths into its config.
const DECIDING: [&str; 15] = [
    "/architectures",
    "/dflash_config/conv_group_size",
    "/dflash_config/selector_top_k",
    "/dflash_config/target_layer_ids",
    "/dflash_config/mask_token_id",
    "/block_size",
    "/layer_types",
    "/sliding_window",
    "/is_causal",
    "/head_dim",
    "/num_attention_heads",
    "/num_key_value_heads",
    "/rms_norm_eps",
    "/rope_theta",
    "/rope_parameters",
];

/// What a check found.
#[derive(Debug, Default)]
pub struct Findings {
    /// Reasons why it would not be served correctly.
    pub faults: Vec<String>,
    /// What is odd, but may be meant.
    pub warnings: Vec<String>,
}

impl Findings {
    fn fault_if(&mut self, is: bool, text: impl Into<String>) {
        self.faults.extend(is.then(|| text.into()));
    }

    fn warn_if(&mut self, is: bool, text: impl Into<String>) {
        self.warnings.extend(is.then(|| text.into()));
    }

    fn keys(&mut self, config: &Value) {
        let own = &config["dflash_config"];
        let architecture = Architecture::of(config).filter(|known| config["architectures"] == json!([known.class()]));
        self.fault_if(
            architecture.is_none(),
            format!(
                r#"architectures must be ["DFlashDraftModel"] or ["DFlash2DraftModel"], not {}"#,
                config["architectures"]
            ),
        );
        for key in Dflash2::KEYS {
            self.fault_if(
                architecture == Some(Architecture::Dflash2) && own[key].is_null(),
                format!("dflash_config.{key} is missing"),
            );
        }
        self.fault_if(
            config["model_type"] != "qwen3",
            format!("model_type must be \"qwen3\" whatever the target, not {}", config["model_type"]),
        );
        for (key, assumed) in [("head_dim", "128"), ("rms_norm_eps", "1e-6"), ("max_position_embeddings", "32768")] {
            self.fault_if(config[key].is_null(), format!("{key} is missing, so readers assume {assumed}"));
        }
        for key in ["block_size", "num_target_layers"] {
            self.fault_if(config[key].is_null(), format!("{key} is missing"));
        }
        let (outer, inner) = (&config["block_size"], &own["block_size"]);
        self.fault_if(
            !inner.is_null() && !outer.is_null() && inner != outer,
            format!("block_size is {outer}, but readers take the {inner} in dflash_config"),
        );
        self.fault_if(
            !own["causal"].is_null(),
            "dflash_config.causal is obeyed by vLLM alone; use a top-level is_causal",
        );
        let slides = config["layer_types"].as_array().is_some_and(|types| types.contains(&"sliding_attention".into()));
        self.fault_if(
            slides && config["use_sliding_window"] != true,
            "it has sliding layers, but use_sliding_window is not true: z-lab's code runs it unwindowed, and the servers refuse it",
        );
    }

    /// transformers 4 reads `rope_theta` and `rope_scaling`, and 5 may read `rope_parameters`. All must find the same.
    fn rotary(&mut self, config: &Value) {
        for keys in [config, &config["rope_scaling"], &config["rope_parameters"]] {
            let is_targets = |(key, value): &(&String, &Value)| {
                key.starts_with("mrope") || *key == "partial_rotary_factor" && value.as_f64() != Some(1.0)
            };
            let found = keys.as_object().into_iter().flatten().filter(is_targets);
            self.faults.extend(
                found.map(|(key, _)| {
                    format!("{key} belongs to the target's rotary embedding, and never to a drafter's")
                }),
            );
        }
        let read = |keys: Value| {
            Rope::from_config(&keys, config["max_position_embeddings"].as_u64().unwrap_or(32768) as usize)
        };
        let old = read(json!({"rope_theta": config["rope_theta"], "rope_scaling": config["rope_scaling"]}));
        let has_new = !config["rope_parameters"].is_null();
        self.fault_if(
            config["rope_theta"].is_null(),
            "rope_theta is missing, so some readers assume another rotary base",
        );
        self.fault_if(
            has_new
                && !config["rope_theta"].is_null()
                && old != read(json!({"rope_parameters": config["rope_parameters"]})),
            "rope_theta and rope_scaling disagree with rope_parameters, so readers turn positions differently",
        );
        self.warn_if(!has_new, "rope_parameters is missing; readers fall back on rope_theta and rope_scaling");
    }

    fn fit(&mut self, drafter: &DrafterConfig, target: &TargetConfig, chat: Option<&Chat>) {
        let mask_token = choose_mask_token(Some(drafter.mask_token), target, chat).map(drop);
        let results = [drafter.check_fits(target), target.check_taps(&drafter.taps), mask_token];
        self.faults.extend(results.into_iter().filter_map(|result| Some(result.err()?.to_string())));
        let usual = target.default_taps();
        self.warn_if(
            drafter.taps.iter().map(|tap| tap.wrapping_sub(1)).eq(usual.iter().copied()),
            format!("its taps are each one above the usual {usual:?}; speculators and GGUF count that way, and this layout does not"),
        );
        let (ours, theirs) = (drafter.shape.eps, target.shape.eps);
        self.warn_if(ours != theirs, format!("its rms_norm_eps is {ours:e}, and the target's {theirs:e}"));
        self.warn_if(drafter.rope != target.rope.for_drafter(), "its rotary base or scaling is not the target's");
        self.warn_if(target.family == Family::Qwen2, "SGLang takes no qwen2 target with DFlash");
    }

    fn tensors(&mut self, drafter: &DrafterConfig, weights: &Checkpoint) {
        let expected = drafter.tensors();
        let mut extra: Vec<_> =
            weights.names().filter(|name| expected.iter().all(|(known, _)| known != name)).collect();
        extra.sort_unstable();
        self.faults.extend(
            extra
                .into_iter()
                .map(|name| format!("the tensor {name} is no part of the drafter that config.json describes")),
        );
        let inspect = |(name, shape): &(String, Vec<usize>)| match weights.read(name, shape) {
            Err(_) if !weights.has(name) => Some(format!("the tensor {name} is missing")),
            Err(error) => Some(error.to_string()),
            Ok(values) if !values.iter().all(|value| value.is_finite()) => {
                Some(format!("the tensor {name} holds values that are not finite"))
            }
            // A dynamic kernel starts at zero, and is optional.
            Ok(_) if name.ends_with("kernel_projection.weight") => None,
            Ok(values) => values.iter().all(|&value| value == 0.0).then(|| format!("the tensor {name} is all zeros")),
        };
        self.faults.extend(expected.par_iter().filter_map(inspect).collect::<Vec<_>>());
        let is_other =
            |(name, _): &(String, _)| weights.raw(name, |stored, _, _| stored != Stored::BF16).unwrap_or(false);
        self.warn_if(expected.iter().any(is_other), "not all its tensors are bf16, so the servers will round them");
    }
}

/// Checks the drafter in `source`. `trained` is the config that it was trained with, if that is known: only against
/// that can a wrong value be told from one that is merely unusual.
pub fn check(source: &Source, trained: Option<&Value>, target: &TargetConfig, chat: Option<&Chat>) -> Findings {
    let mut findings = Findings::default();
    let config = source.require("config.json").and_then(|path| read_json::<serde_json::Map<_, _>>(&path));
    let mut config: Value = match config {
        Ok(config) => config.into(),
        Err(error) => return Findings { faults: vec![error.to_string()], ..findings },
    };
    if !config["speculators_model_type"].is_null() {
        let fault =
            "it is in speculators' layout, which only vLLM reads; a run with it as `init` exports the common one";
        return Findings { faults: vec![fault.into()], ..findings };
    }
    findings.keys(&config);
    findings.rotary(&config);
    for (path, trained) in trained.into_iter().flat_map(|trained| DECIDING.map(|path| (path, trained))) {
        let [is, was] = [&config, trained].map(|config| config.pointer(path).unwrap_or(&Value::Null));
        let is_same = is == was || is.as_f64().is_some_and(|number| Some(number) == was.as_f64());
        findings.fault_if(!is_same, format!("{} is {is}, but it was trained with {was}", path[1..].replace('/', ".")));
    }
    // Those have been reported, and must not hide the rest.
    let architecture = Architecture::of(&config).unwrap_or(Architecture::Dflash);
    (config["architectures"], config["use_sliding_window"]) = (json!([architecture.class()]), true.into());
    match DrafterConfig::from_json(&config) {
        Err(fault) => findings.fault_if(!findings.faults.contains(&fault), fault),
        Ok(drafter) => {
            findings.fit(&drafter, target, chat);
            match Checkpoint::open(source) {
                Ok(weights) => findings.tensors(&drafter, &weights),
                Err(error) => findings.faults.push(error.to_string()),
            }
        }
    }
    findings
}
