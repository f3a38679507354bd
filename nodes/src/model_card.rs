//! What a user is told about a drafter: how it was made, how well it does, and the commands that serve it.

use std::fs;
use std::path::Path;

use dflash_engine::NodeResult;
use dflash_models::Source;
use dflash_models::chat::Chat;
use dflash_models::drafter::{DrafterSpec, Findings, Support, check_export};
use dflash_models::target::{ModelSpec, TargetModel};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

const FACTS: &str = "training.json";
const README: &str = "README.md";

/// The facts of a model card. They lie beside it, so that a later measurement can be added.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ModelCard {
    /// The target's id, or its absolute path.
    target: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    revision: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_adapter: bool,
    is_random: bool,
    /// What tells the target from others of its sizes: its config, its embedding and its LM head.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub(crate) target_identity: Value,
    sglang_serves: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    llama_refuses: bool,
    /// A line for each server, and whether that is a warning.
    #[serde(default)]
    servers: Vec<(String, bool)>,
    block_size: usize,
    /// The servers' method and the tokens that a block drafts, where they are not DFlash's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    method: Option<(String, usize)>,
    recipe: Map<String, Value>,
    /// The config that it was trained with.
    pub(crate) config: Value,
    pub(crate) step: u64,
    /// The last acceptance on held-out rows during training, with its step.
    pub(crate) held_out: Option<(u64, f64)>,
    /// What real decoding gave, as a sentence.
    pub(crate) decoded: Option<String>,
}

/// Whether the servers would serve this drafter correctly. One trained here is also held against its record.
pub fn check_drafter(drafter: &Source, target: &ModelSpec, chat: Option<&Chat>) -> Findings {
    let card = drafter.json::<ModelCard>(FACTS).ok().flatten();
    let mut findings = check_export(drafter, card.as_ref().map(|card| &card.config), target, chat);
    findings.faults.extend(card.filter(|card| card.is_random).map(|_| "it was trained for random weights".into()));
    findings
}

/// If a drafter was trained here for another target than this one, says so.
pub fn other_target(drafter: &Source, target: &Source) -> Option<String> {
    let card = drafter.json::<ModelCard>(FACTS).ok().flatten().filter(|card| !card.target_identity.is_null())?;
    let identity = TargetModel::open(target.clone(), None).and_then(|model| model.identity(0)).ok()?;
    let (key, _) = card.target_identity.as_object()?.iter().find(|(key, value)| identity[key] != **value)?;
    Some(format!("it was trained for another target, {}: the two differ in the {key}", card.target))
}

/// The settings that an export of this program was trained with.
pub fn recipe_of(export: &Path) -> Option<Map<String, Value>> {
    let ModelCard { mut recipe, block_size, .. } = ModelCard::read(export)?;
    recipe.insert("block_size".into(), block_size.into());
    Some(recipe)
}

/// The names and texts of an export's model card as it may be published under the id `repo`, so with no path of this
/// machine. `base_model` is the target's id on the Hub. `None` for an export of another program.
pub fn public_card(
    export: &Path,
    repo: &str,
    base_model: Option<&str>,
) -> NodeResult<Option<Vec<(&'static str, String)>>> {
    let Some(mut card) = ModelCard::read(export) else { return Ok(None) };
    if card.is_random {
        return Err("it was trained for random weights".into());
    }
    // A snapshot in the Hub's cache tells its model.
    let cached = card.target.split('/').find_map(|part| part.strip_prefix("models--")).map(|id| id.replace("--", "/"));
    card.target = match base_model.map(String::from).or(cached) {
        Some(id) => id,
        None if card.target.starts_with('/') => {
            return Err("its target is a folder here; give that model's id on the Hub as --base-model".into());
        }
        None => card.target,
    };
    if let Some(init) = card.recipe.get_mut("init").filter(|init| init.as_str().is_some_and(is_local)) {
        *init = "an unpublished drafter".into();
    }
    Ok(Some(card.files_of(repo)?))
}

/// A folder is recorded by its absolute path, but older exports have it as it was given.
fn is_local(name: &str) -> bool {
    name.starts_with(['/', '.']) || name.matches('/').count() != 1 || Path::new(name).exists()
}

fn absolute(path: &Path) -> String {
    std::path::absolute(path).unwrap_or_else(|_| path.into()).to_string_lossy().into_owned()
}

/// Lines that Markdown shows as they are, whatever they hold.
fn verbatim(text: &str) -> String {
    text.split(['\n', '\r']).map(|line| format!("    {line}\n")).collect()
}

impl ModelCard {
    pub(crate) fn new(target: &TargetModel, config: &DrafterSpec, mut recipe: Map<String, Value>) -> Self {
        if let Some(Value::String(init)) = recipe.get_mut("init")
            && Path::new(init).is_dir()
        {
            *init = absolute(init.as_ref());
        }
        let (name, revision) = target.source.id_and_revision();
        Self {
            target: if Path::new(name).is_dir() { absolute(name.as_ref()) } else { name.into() },
            revision: revision.map(String::from),
            is_adapter: target.source.is_adapter().unwrap_or(false),
            is_random: target.is_random(),
            target_identity: Value::Null,
            sglang_serves: target.spec.sglang_serves(),
            llama_refuses: matches!(config.support(&target.spec), [.., Support { since: Err(_), .. }]),
            servers: config
                .support(&target.spec)
                .map(|of| (of.to_string(), of.since.is_err() || of.caveat.is_some()))
                .into(),
            block_size: config.block_size,
            method: (config.serving_method() != "dflash")
                .then(|| (config.serving_method().into(), config.drafted_tokens())),
            recipe,
            config: config.to_json(&target.spec),
            step: 0,
            held_out: None,
            decoded: None,
        }
    }

    /// Before training, says which servers will not take the export as it is.
    pub(crate) fn warn_of_servers(&self, node: &str) {
        for (line, _) in self.servers.iter().filter(|(_, is_warning)| *is_warning && !self.is_random) {
            tracing::warn!("not every server takes {node}'s export as it is. {line}");
        }
    }

    /// The card of an export that this program wrote.
    pub(crate) fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(FACTS)).ok()?).ok()
    }

    /// Replaces the card in an export.
    pub(crate) fn write(&self, folder: &Path) -> NodeResult {
        self.files()?
            .into_iter()
            .try_for_each(|(name, text)| crate::write_whole(&folder.join(name), |file| file.write_all(text.as_bytes())))
    }

    /// The names and texts of its files.
    pub(crate) fn files(&self) -> NodeResult<Vec<(&'static str, String)>> {
        self.files_of("DRAFTER")
    }

    fn files_of(&self, drafter: &str) -> NodeResult<Vec<(&'static str, String)>> {
        Ok(vec![(FACTS, serde_json::to_string_pretty(self)? + "\n"), (README, self.markdown(drafter))])
    }

    fn markdown(&self, drafter: &str) -> String {
        // JSON is YAML, and the Hub takes only its own ids as a base model.
        let base =
            if self.target.starts_with('/') { String::new() } else { format!("base_model: {}\n", json!(self.target)) };
        let recipe: String = self.recipe.iter().map(|(key, value)| verbatim(&format!("{key}: {value}"))).collect();
        let servers: String = self.servers.iter().map(|(line, _)| format!("- {line}\n")).collect();
        let held_out = self
            .held_out
            .map(|(step, acceptance)| format!("{acceptance:.2} on held-out rows, at step {step} of training."));
        let measured: String =
            [self.decoded.clone(), held_out].into_iter().flatten().map(|line| format!("- {line}\n")).collect();
        format!(
            "---\n{base}tags: [dflash, speculative-decoding]\n---\n# A DFlash drafter\n\nIt guesses blocks of {} tokens \
             for speculative decoding, and works only together with this target:\n\n{}\n## Acceptance length\n\n{}\n\
             ## Serving\n\nWith this drafter as `{drafter}`:\n\n{}\n{servers}\n## Recipe\n\nTrained by dflash-flow {}, up to \
             step {}.\n\n{recipe}",
            self.block_size,
            verbatim(&self.target),
            if measured.is_empty() { "Not measured; `dflash-flow eval` does that.\n" } else { &measured },
            verbatim(&self.commands(drafter)),
            env!("CARGO_PKG_VERSION"),
            self.step,
        )
    }

    /// Names are quoted for a POSIX shell.
    fn commands(&self, drafter: &str) -> String {
        if self.is_random {
            return "Its target had random weights, so it is of no use for serving.".into();
        }
        let quote = |text: &str| shlex::try_quote(text).unwrap_or_default().into_owned();
        let (first, model) = match &self.revision {
            _ if self.is_adapter => {
                ("Merge the target's adapter into its base, and save that as MERGED. ", "MERGED".into())
            }
            Some(revision) => ("", format!("{} --revision {}", quote(&self.target), quote(revision))),
            None => ("", quote(&self.target)),
        };
        let (method, drafted) = self.method.clone().unwrap_or(("dflash".into(), self.block_size - 1));
        let settings = json!({"method": method, "model": drafter, "num_speculative_tokens": drafted});
        let vllm = format!("vllm serve {model} --speculative-config {}", quote(&settings.to_string()));
        let sglang = match self.sglang_serves {
            false => "SGLang does not take a target of this family with DFlash.".into(),
            true => format!(
                "or with SGLang:\n  python -m sglang.launch_server --model-path {model} --speculative-algorithm {} \
                 --speculative-draft-model-path {} --speculative-num-draft-tokens {}",
                method.to_uppercase(),
                quote(drafter),
                drafted + 1
            ),
        };
        let own = if self.is_adapter {
            model
        } else {
            quote(&self.revision.iter().fold(self.target.clone(), |id, at| format!("{id}@{at}")))
        };
        let llama = format!(
            "or with llama.cpp:\n  dflash-flow export {} --format gguf --model {own} -o drafter.gguf\n  llama-server -m \
             TARGET.gguf -md drafter.gguf --spec-type draft-{method} --spec-draft-n-max {drafted}",
            quote(drafter),
        );
        let llama = if self.llama_refuses { "llama.cpp does not take it.".into() } else { llama };
        format!("{first}Serve it with vLLM:\n  {vllm}\n{sglang}\n{llama}")
    }

    /// Where the drafter is, and the commands that serve it.
    pub(crate) fn instructions(&self, folder: &Path) -> String {
        format!("The drafter is in {}\n{}", absolute(folder), self.commands(&absolute(folder)))
    }
}
