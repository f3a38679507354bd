//! What a user is told about a finished drafter.

use std::path::Path;

use dflash_models::target::{Family, TargetModel};

/// Where the drafter is, and the commands that serve it. Names are quoted for a POSIX shell.
pub(crate) fn instructions(folder: &Path, target: &TargetModel, block_size: usize) -> String {
    let absolute =
        |path: &Path| std::path::absolute(path).unwrap_or_else(|_| path.into()).to_string_lossy().into_owned();
    let (drafter, name) = (absolute(folder), target.source.name());
    if target.is_random() {
        return format!("The drafter is in {drafter}. Its target had random weights, so it is of no use for serving.");
    }
    let quote = |text: &str| shlex::try_quote(text).unwrap_or_default().into_owned();
    let model = quote(&if Path::new(name).is_dir() { absolute(name.as_ref()) } else { name.into() });
    let settings = serde_json::json!({"method": "dflash", "model": drafter, "num_speculative_tokens": block_size - 1});
    let vllm = format!("vllm serve {model} --speculative-config {}", quote(&settings.to_string()));
    let sglang = match target.config.family {
        Family::Qwen2 => "SGLang takes no qwen2 target with DFlash.".into(),
        _ => format!(
            "or with SGLang:\n  python -m sglang.launch_server --model-path {model} --speculative-algorithm DFLASH \
             --speculative-draft-model-path {} --speculative-num-draft-tokens {block_size}",
            quote(&drafter)
        ),
    };
    format!("The drafter is in {drafter}\nServe it with vLLM:\n  {vllm}\n{sglang}")
}
