//! Which server takes a drafter, and from which version. docs/serving.md says how each fact is known.

use std::fmt;

use crate::drafter::{ArchitectureKind, DrafterSpec, LayerType};
use crate::target::ModelSpec;

/// What one server makes of a drafter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Support {
    /// The server.
    pub server: &'static str,
    /// The first version that takes it, or why none does.
    pub since: Result<&'static str, String>,
    /// What else it takes, or does not do exactly.
    pub caveat: Option<&'static str>,
}

impl fmt::Display for Support {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.since, self.caveat) {
            (Ok(version), None) => write!(f, "{}: from {version}", self.server),
            (Ok(version), Some(caveat)) => write!(f, "{}: from {version}, {caveat}", self.server),
            (Err(reason), _) => write!(f, "{}: no, {reason}", self.server),
        }
    }
}

impl DrafterSpec {
    /// For vLLM, SGLang and llama.cpp, in that order.
    pub fn support(&self, target: &ModelSpec) -> [Support; 3] {
        let has_head = self.architecture() != ArchitectureKind::PLAIN;
        let name = self.architecture().name();
        let is_newer = matches!(name, "dspark" | "lilicorr");
        let slides = self.sliding_window.is_some();
        let is_mixed = slides && self.layer_types.contains(&LayerType::FullAttention);
        let first = |needs: &[(bool, &'static str)], plain| {
            needs.iter().find(|(is, _)| *is).map_or(plain, |(_, version)| *version)
        };
        let vllm = Support {
            server: "vLLM",
            since: Ok(first(
                &[(is_newer, "0.32.0 at the latest"), (has_head, "0.28.0"), (is_mixed, "0.26.0"), (slides, "0.25.0")],
                "0.20.0",
            )),
            caveat: (has_head || is_mixed).then_some("only with its V2 model runner, which needs Triton"),
        };
        let ranks = self.architecture.config().get("lilicorr_candidate_topk").and_then(|k| k.as_u64()).unwrap_or(1);
        let sglang = match target.sglang_serves() {
            true if !ranks.is_power_of_two() || ranks > 16 => {
                Err("its LiLiCorr takes 1, 2, 4, 8 or 16 candidates".into())
            }
            true => Ok(first(&[(is_newer, "1.0.1 at the latest"), (has_head, "0.5.19"), (slides, "0.5.14")], "0.5.11")),
            false => Err(format!("it takes no {} target with DFlash", target.model_type)),
        };
        let candidates =
            self.architecture.config().get("selector_top_k").and_then(|k| k.as_u64()).unwrap_or_default() as usize;
        let llama = Support {
            server: "llama.cpp",
            since: match candidates * (candidates + 1) {
                _ if name == "lilicorr" => Err("it has no LiLiCorr".into()),
                least if least > self.shape.hidden => Err(format!("its DFlash2 needs a hidden size of {least} or more")),
                _ => Ok("b11549 at the latest"),
            },
            caveat: (is_mixed && self.is_causal.is_none()).then_some(
                "but not exactly: its sliding layers see the whole block there. Give all layer_types the same value to avoid that",
            ),
        };
        let caveat = (is_newer && target.embedding_scale != 1.0)
            .then_some("but not exactly: it scales the tokens' embeddings as this target does, and the drafter takes them unscaled");
        [vllm, Support { server: "SGLang", since: sglang, caveat }, llama]
    }
}
