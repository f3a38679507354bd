//! Which matrices a `quantization_config` says are in 4 bits. A plan, which reads no weights, goes by this.

use std::collections::HashSet;

use dflash_kernels::ops::FourBit;
use regex::RegexSet;
use serde_json::Value;

/// Modules, named in any of the ways that the quantising libraries have.
#[derive(Debug, Default)]
struct Modules {
    /// Each stands for the modules that have it as some consecutive parts of their name.
    names: HashSet<String>,
    patterns: RegexSet,
}

impl Modules {
    /// `None` if one is a regular expression that only Python reads.
    fn new<'a>(all: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let mut names = HashSet::new();
        let mut patterns = Vec::new();
        for name in all {
            match name.strip_prefix("re:").or(name.strip_prefix("-:")) {
                Some(pattern) => patterns.push(format!("^(?:{pattern})")),
                None if name == "Linear" => patterns.push(String::new()),
                None if name.contains('*') => {
                    patterns.push(format!(r"(^|\.){}($|\.)", regex::escape(name).replace(r"\*", ".*")))
                }
                None => drop(names.insert(name.to_owned())),
            }
        }
        Some(Self { names, patterns: RegexSet::new(patterns).ok()? })
    }

    fn has(&self, module: &str) -> bool {
        let parts: Vec<_> = module.split('.').collect();
        let mut runs = (1..=parts.len()).flat_map(|length| parts.windows(length));
        self.patterns.is_match(module) || runs.any(|run| self.names.contains(&run.join(".")))
    }
}

#[derive(Debug)]
pub(crate) struct Declared {
    /// The first that has a module gives its format.
    rules: Vec<(Modules, Option<FourBit>)>,
    ignored: Modules,
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn entries(map: &Value) -> impl Iterator<Item = (&str, &Value)> {
    map.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value))
}

fn integers(group_size: &Value, is_reordered: bool) -> FourBit {
    FourBit::Int4 { group: group_size.as_u64().map(|size| size as usize), is_reordered }
}

/// By modelopt's name.
fn of_algorithm(keys: &Value) -> Option<FourBit> {
    matches!(keys["quant_algo"].as_str()?, "NVFP4" | "W4A16_NVFP4").then_some(FourBit::Nvfp4)
}

/// By one of compressed-tensors' schemes.
fn of_scheme(weights: &Value) -> Option<FourBit> {
    let format = match weights["type"].as_str()? {
        "float" if weights["group_size"] == 32 => FourBit::Mxfp4,
        "float" => FourBit::Nvfp4,
        _ => integers(&weights["group_size"], matches!(weights["actorder"].as_str(), Some("group" | "dynamic"))),
    };
    (weights["num_bits"] == 4).then_some(format)
}

impl Declared {
    /// `None` unless some matrices can be kept in 4 bits.
    pub(super) fn read(keys: &Value) -> Option<Self> {
        let all = |format| vec![(vec!["Linear"], format)];
        let mut rules = match keys["quant_method"].as_str() {
            Some("mxfp4") => all(Some(FourBit::Mxfp4)),
            Some("awq" | "gptq") => {
                all((keys["bits"] != 8).then(|| integers(&keys["group_size"], keys["desc_act"] == true)))
            }
            _ if keys["quantized_layers"].is_object() => {
                let layers = entries(&keys["quantized_layers"]).filter(|(_, keys)| of_algorithm(keys).is_some());
                vec![(layers.map(|(name, _)| name).collect(), Some(FourBit::Nvfp4))]
            }
            _ if keys["quant_algo"].is_string() => all(of_algorithm(keys)),
            _ => entries(&keys["config_groups"])
                .map(|(_, group)| (strings(&group["targets"]).collect(), of_scheme(&group["weights"])))
                .collect(),
        };
        rules.iter().find(|(targets, format)| format.is_some() && !targets.is_empty())?;
        rules.sort_by_key(|(targets, _)| targets.contains(&"Linear"));
        let rules = rules.into_iter().map(|(targets, format)| Some((Modules::new(targets)?, format)));
        let listed =
            ["ignore", "exclude_modules", "modules_to_not_convert"].into_iter().flat_map(|key| strings(&keys[key]));
        let skipped = entries(&keys["dynamic"]).map(|(pattern, _)| pattern).filter(|pattern| pattern.starts_with("-:"));
        Some(Self { rules: rules.collect::<Option<_>>()?, ignored: Modules::new(listed.chain(skipped))? })
    }

    /// The format of the tensor whose name follows one of these prefixes.
    pub(super) fn format_of(&self, name: &str, prefixes: &[&str]) -> Option<FourBit> {
        let module = name.strip_suffix(".weight").unwrap_or(name);
        let is_among = |modules: &Modules| prefixes.iter().any(|prefix| modules.has(&format!("{prefix}{module}")));
        self.rules.iter().find(|(modules, _)| is_among(modules)).filter(|_| !is_among(&self.ignored))?.1
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_librarys_lists_tell_the_experts_from_the_rest() {
        let int4 = |group| FourBit::Int4 { group, is_reordered: false };
        let scheme =
            |bits, targets| json!({"targets": targets, "weights": {"num_bits": bits, "type": "int", "group_size": 32}});
        for (keys, expected) in [
            (
                json!({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.1.self_attn*", "model.layers.1.mlp.gate"]}),
                FourBit::Nvfp4,
            ),
            (
                json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": {
                    "model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4"}, "model.layers.1.self_attn.q_proj": {"quant_algo": "FP8"},
                }}),
                FourBit::Nvfp4,
            ),
            (json!({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}), FourBit::Mxfp4),
            (
                json!({"quant_method": "awq", "group_size": 64, "modules_to_not_convert": ["gate", "q_proj"]}),
                int4(Some(64)),
            ),
            (json!({"quant_method": "gptq", "bits": 4, "group_size": -1, "dynamic": {"-:.*attn.*": {}}}), int4(None)),
            (json!({"config_groups": {"a": scheme(4, ["Linear"])}, "ignore": ["re:.*self_attn.*"]}), int4(Some(32))),
            (json!({"config_groups": {"a": scheme(4, ["Linear"]), "b": scheme(8, ["re:.*q_proj$"])}}), int4(Some(32))),
        ] {
            let declared = Declared::read(&keys).unwrap();
            let of = |name| declared.format_of(name, &["model.language_model.", "model."]);
            assert_eq!(of("layers.1.mlp.experts.0.gate_proj.weight"), Some(expected), "{keys}");
            assert_eq!(of("layers.1.self_attn.q_proj.weight"), None, "{keys}");
        }
        assert!(
            Declared::read(&json!({"quant_method": "fp8"})).or(Declared::read(&json!({"quant_algo": "FP8"}))).is_none()
        );
    }
}
