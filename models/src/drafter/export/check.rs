//! Holds an export against its target, by the rules under which vLLM, SGLang and z-lab's code serve it. The servers
//! refuse few of these faults: the drafter just stops helping.

use rayon::prelude::*;
use safetensors::Dtype as Stored;
use serde_json::{Value, json};

use super::BORROWED;
use super::config::{REPEATED, known_classes};
use crate::chat::Chat;
use crate::drafter::parameters::{Init, Parameter};
use crate::drafter::{ArchitectureKind, DrafterSpec};
use crate::hub::read_json;
use crate::spec::ModelSpec;
use crate::{Checkpoint, Rope, Source};

/// The keys that decide what a drafter computes, besides its architecture's own, as paths into its config.
const DECIDING: [&str; 13] = [
    "/architectures",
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
        let architecture = ArchitectureKind::of(config).filter(|_| config["architectures"][1].is_null());
        self.fault_if(
            architecture.is_none(),
            format!("architectures must be a list of just {}, not {}", known_classes(), config["architectures"]),
        );
        for key in architecture.map_or(&[][..], ArchitectureKind::keys) {
            self.fault_if(own[key].is_null(), format!("dflash_config.{key} is missing"));
        }
        let top_keys = architecture.map_or(&[][..], ArchitectureKind::top_keys);
        for key in top_keys.iter().chain(REPEATED.iter().filter(|_| !top_keys.is_empty())) {
            let [outer, inner] = [config, own].map(|keys| &keys[key]);
            self.fault_if(outer.is_null(), format!("{key} is missing at the top level, where the servers read it"));
            self.fault_if(
                !outer.is_null() && !inner.is_null() && outer != inner,
                format!("{key} is {outer}, but some readers take the {inner} in dflash_config"),
            );
        }
        self.fault_if(
            config["model_type"] != "qwen3",
            format!("model_type must be \"qwen3\" whatever the target, not {}", config["model_type"]),
        );
        for (key, assumed) in [("head_dim", "128"), ("rms_norm_eps", "1e-6"), ("max_position_embeddings", "32768")] {
            self.fault_if(config[key].is_null(), format!("{key} is missing, so readers assume {assumed}"));
        }
        self.fault_if(config["num_target_layers"].is_null(), "num_target_layers is missing");
        let outer = &config["block_size"];
        let inner = &own["block_size"];
        self.fault_if(outer.is_null() && inner.is_null(), "block_size is missing");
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
    fn rope(&mut self, config: &Value) {
        for keys in [config, &config["rope_scaling"], &config["rope_parameters"]] {
            let is_targets = |(key, value): &(&String, &Value)| {
                key.starts_with("mrope") || *key == "partial_rotary_factor" && value.as_f64() != Some(1.0)
            };
            let found = keys.as_object().into_iter().flatten().filter(is_targets);
            self.faults
                .extend(found.map(|(key, _)| format!("{key} belongs to the target's RoPE, and never to a drafter's")));
        }
        let read = |keys: Value| {
            Rope::from_config(&keys, config["max_position_embeddings"].as_u64().unwrap_or(32768) as usize)
        };
        let old = read(json!({"rope_theta": config["rope_theta"], "rope_scaling": config["rope_scaling"]}));
        let has_new = !config["rope_parameters"].is_null();
        self.fault_if(
            config["rope_theta"].is_null(),
            "rope_theta is missing, so some readers assume another RoPE base",
        );
        self.fault_if(
            has_new
                && !config["rope_theta"].is_null()
                && old != read(json!({"rope_parameters": config["rope_parameters"]})),
            "rope_theta and rope_scaling disagree with rope_parameters, so readers apply different RoPE",
        );
        self.warn_if(!has_new, "rope_parameters is missing; readers fall back on rope_theta and rope_scaling");
    }

    fn fit(&mut self, drafter: &DrafterSpec, target: &ModelSpec, chat: Option<&Chat>) {
        let mask_token = target.mask_token(Some(drafter.mask_token), chat).map(drop);
        let results = [drafter.check_fits(target), target.check_taps(&drafter.taps), mask_token];
        self.faults.extend(results.into_iter().filter_map(|result| Some(result.err()?.to_string())));
        let usual = target.default_taps();
        self.warn_if(
            drafter.taps.iter().map(|tap| tap.wrapping_sub(1)).eq(usual.iter().copied()),
            format!("its taps are each one above the usual {usual:?}; speculators and GGUF count that way, and this layout does not"),
        );
        let ours = drafter.shape.eps;
        let theirs = target.drafter.shape.eps;
        self.warn_if(ours != theirs, format!("its rms_norm_eps is {ours:e}, and the target's {theirs:e}"));
        self.warn_if(drafter.rope != target.drafter.rope, "its RoPE base or scaling is not the target's");
        self.warn_if(!target.sglang_serves(), format!("SGLang takes no {} target with DFlash", target.model_type));
    }

    fn tensors(&mut self, drafter: &DrafterSpec, weights: &Checkpoint) {
        let table = drafter.structure().table;
        let mut names = table.iter().map(|parameter| (&parameter.name, drafter.stored_name(&parameter.name, weights)));
        if let Some((ours, theirs)) = names.find(|(ours, theirs)| *ours != theirs) {
            return self.faults.push(format!(
                "the servers read the tensor {theirs} only as {ours}; a run with this drafter as `init` exports their names"
            ));
        }
        // DSpark's loaders take the target's tables from the drafter's file too.
        let may_copy = |name: &str| drafter.serving_method() == "dspark" && BORROWED[..2].contains(&name);
        let mut extra: Vec<_> = weights.names().filter(|name| !table.has(name) && !may_copy(name)).collect();
        extra.sort_unstable();
        let stray = |name| format!("the tensor {name} is no part of the drafter that config.json describes");
        self.faults.extend(extra.into_iter().map(stray));
        let inspect = |Parameter { name, shape, init, .. }: &Parameter| match weights.read(name, shape) {
            Err(_) if !weights.has(name) => Some(format!("the tensor {name} is missing")),
            Err(error) => Some(error.to_string()),
            Ok(values) if !values.iter().all(|value| value.is_finite()) => {
                Some(format!("the tensor {name} holds values that are not finite"))
            }
            // What starts at zero may stay there.
            Ok(_) if *init == Init::Constant(0.0) => None,
            Ok(values) => values.iter().all(|&value| value == 0.0).then(|| format!("the tensor {name} is all zeros")),
        };
        self.faults.extend(table.iter().as_slice().par_iter().filter_map(inspect).collect::<Vec<_>>());
        let is_other = |name| weights.raw(name, |stored, _, _| stored != Stored::BF16).unwrap_or(false);
        let has_other = table.iter().any(|parameter| is_other(&parameter.name));
        self.warn_if(has_other, "not all its tensors are bf16, so the servers will round them");
    }
}

impl DrafterSpec {
    /// Refuses weights that are not this drafter's, or are damaged. It takes no target.
    pub fn check_weights(&self, weights: &Checkpoint) -> crate::Result<()> {
        let mut findings = Findings::default();
        findings.tensors(self, weights);
        findings.faults.into_iter().next().map_or(Ok(()), |fault| Err(crate::Error::Settings(fault)))
    }
}

/// Checks the drafter in `source`. `trained` is the config that it was trained with, if that is known: only against
/// that can a wrong value be told from one that is merely unusual.
pub fn check_export(source: &Source, trained: Option<&Value>, target: &ModelSpec, chat: Option<&Chat>) -> Findings {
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
    findings.rope(&config);
    if config["block_size"].is_null() {
        config["block_size"] = config["dflash_config"]["block_size"].clone();
    }
    let own = ArchitectureKind::all().flat_map(ArchitectureKind::keys).collect::<std::collections::BTreeSet<_>>();
    let own = own.into_iter().map(|key| format!("/dflash_config/{key}"));
    let own = own.chain(ArchitectureKind::all().flat_map(ArchitectureKind::top_keys).map(|key| format!("/{key}")));
    for (path, trained) in DECIDING.map(String::from).into_iter().chain(own).zip(trained.into_iter().cycle()) {
        let [is, was] = [&config, trained].map(|config| config.pointer(&path).unwrap_or(&Value::Null));
        let is_same = is == was || is.as_f64().is_some_and(|number| Some(number) == was.as_f64());
        findings.fault_if(!is_same, format!("{} is {is}, but it was trained with {was}", path[1..].replace('/', ".")));
    }
    // Those have been reported, and must not hide the rest.
    let architecture = ArchitectureKind::of(&config).unwrap_or(ArchitectureKind::PLAIN);
    (config["architectures"], config["use_sliding_window"]) = (json!([architecture.class()]), true.into());
    match DrafterSpec::from_json(&config) {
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
