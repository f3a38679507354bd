//! `check`, `export` and `push`: a drafter on its way to a server.

use std::fs;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use dflash_engine::write_atomically;
use dflash_models::chat::{Chat, ChatOptions};
use dflash_models::drafter::{DrafterSpec, Findings, write_gguf};
use dflash_models::target::ModelSpec;
use dflash_models::{Checkpoint, Source};

use crate::Failure;
use crate::terminal::{Terminal, one_line};

/// A drafter and its target.
#[derive(Args)]
pub(crate) struct Pair {
    /// The drafter: a folder or a Hugging Face id
    dir: String,
    /// Its target, likewise
    #[arg(long)]
    model: String,
}

/// A pair in which nothing is at fault.
struct Checked {
    drafter: Source,
    target: Source,
    spec: DrafterSpec,
    config: ModelSpec,
    chat: Option<Chat>,
}

impl Pair {
    /// Gives `tell` each finding.
    fn checked(&self, terminal: &Terminal, tell: impl Fn(&str)) -> Result<Checked, Failure> {
        crate::with_progress(terminal, |progress| {
            let drafter = Source::new(&self.dir)?.with_progress(progress.clone());
            let target = Source::new(&self.model)?.with_progress(progress.clone());
            let config = ModelSpec::load_for_drafter(&target)?;
            let chat = Chat::load(&target, &ChatOptions::default())?;
            let Findings { faults, warnings } = dflash_nodes::check_drafter(&drafter, &config, chat.as_ref());
            let labelled =
                faults.iter().map(|text| ("fault", text)).chain(warnings.iter().map(|text| ("warning", text)));
            labelled.for_each(|(label, text)| tell(&format!("{label}: {}", one_line(text))));
            if !faults.is_empty() {
                return Err(Failure::Other(format!("{} would not be served correctly", self.dir).into()));
            }
            Ok(Checked { spec: DrafterSpec::load(&drafter, Some(&config))?, drafter, target, config, chat })
        })
    }

    fn other_target(&self, Checked { drafter, target, .. }: &Checked) -> Option<String> {
        let Self { dir, model } = self;
        let how = one_line(&dflash_nodes::other_target(drafter, target)?);
        Some(format!("warning: {dir} has the sizes of {model}, but {how}. Measure it with `dflash-flow eval`."))
    }

    pub(crate) fn check(&self, terminal: &Terminal) -> Result<(), Failure> {
        let Self { dir, model } = self;
        let checked = self.checked(terminal, |finding| terminal.result(finding))?;
        let fits = || format!("{dir} fits {model}, in the layout that vLLM, SGLang and z-lab's code read.");
        terminal.result(&self.other_target(&checked).unwrap_or_else(fits));
        checked.spec.support(&checked.config).iter().for_each(|support| terminal.result(&format!("  {support}")));
        Ok(())
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// For llama.cpp
    Gguf,
}

#[derive(Args)]
pub(crate) struct ExportCommand {
    #[command(flatten)]
    pair: Pair,
    /// What to write
    #[arg(long)]
    format: Format,
    /// Store the matrices in f32. With bf16, llama.cpp rounds their inputs too, which changes a draft now and then
    #[arg(long)]
    f32: bool,
    /// The file to write. One that is there is moved aside
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

impl ExportCommand {
    pub(crate) fn execute(&self, terminal: &Terminal) -> Result<(), Failure> {
        let Self { pair, format: Format::Gguf, f32, output } = self;
        let checked = pair.checked(terminal, |finding| terminal.note(finding))?;
        let Checked { drafter, target, spec, config, chat } = &checked;
        pair.other_target(&checked).iter().for_each(|warning| terminal.note(warning));
        let [.., support] = spec.support(config);
        match (&support.since, support.caveat) {
            (Err(_), _) => return Err(Failure::Other(support.to_string().into())),
            (_, Some(_)) => terminal.note(&format!("warning: {support}")),
            _ => {}
        }
        let mut names = (1..).map(|number| output.with_added_extension(format!("previous.{number}")));
        let aside = names.find(|name| !name.exists()).filter(|_| output.is_file());
        let write = || {
            output.parent().map_or(Ok(()), fs::create_dir_all)?;
            write_atomically(output, |file| {
                write_gguf(spec, drafter, target, chat.as_ref(), *f32, file)?;
                aside.iter().try_for_each(|aside| fs::rename(output, aside))
            })
        };
        write().map_err(Failure::writing(output))?;
        aside.iter().for_each(|aside| terminal.note(&format!("The earlier file is now {}", aside.display())));
        let shown = output.display().to_string();
        terminal.result(&format!(
            "Wrote {shown}. Serve it with:\n  llama-server -m TARGET.gguf -md {} --spec-type draft-{} --spec-draft-n-max {}",
            shlex::try_quote(&shown).unwrap_or_default(),
            spec.serving_method(),
            spec.drafted_tokens()
        ));
        Ok(())
    }
}

#[derive(Args)]
pub(crate) struct PushCommand {
    /// The export's folder
    dir: PathBuf,
    /// Its id on the Hub, as in owner/name. It is made if need be. The token comes from HF_TOKEN
    repo: String,
    /// Make it private, and refuse one that is public
    #[arg(long)]
    private: bool,
    /// The target's id on the Hub, if the drafter was trained on a folder
    #[arg(long, value_name = "ID")]
    base_model: Option<String>,
}

impl PushCommand {
    pub(crate) fn execute(&self, terminal: &Terminal) -> Result<(), Failure> {
        let Self { dir, repo, private, base_model } = self;
        if !dir.is_dir() || base_model.as_ref().is_some_and(|id| id.starts_with(['/', '.'])) {
            return Err(Failure::Usage("give an export's folder, and as --base-model an id on the Hub".into()));
        }
        let source = Source::new(&dir.to_string_lossy())?;
        DrafterSpec::load(&source, None)?.check_weights(&Checkpoint::open(&source)?)?;
        let staging = tempfile::tempdir().map_err(Failure::writing(Path::new("a temporary folder")))?;
        let mut files = Vec::from(["config.json", "model.safetensors"].map(|name| (name.to_owned(), dir.join(name))));
        let card = dflash_nodes::public_card(dir, repo, base_model.as_deref())?;
        let card = card.ok_or_else(|| {
            Failure::Other(format!("{} has no training.json, so it is no export of dflash-flow", dir.display()).into())
        })?;
        for (name, text) in card {
            let path = staging.path().join(name);
            fs::write(&path, text).map_err(Failure::writing(&path))?;
            files.push((name.into(), path));
        }
        let summary = "Upload a drafter from dflash-flow";
        let address = crate::with_progress(terminal, |progress| {
            dflash_models::upload(repo, *private, &files, summary, progress)
        })?;
        terminal.result(&address);
        Ok(())
    }
}
