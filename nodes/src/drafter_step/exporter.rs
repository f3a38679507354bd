//! Keeps a drafter's export up to date, from whichever thread has its weights.

use std::path::PathBuf;

use dflash_engine::NodeResult;
use dflash_models::drafter::{Named, export};
use parking_lot::Mutex;

use crate::model_card::ModelCard;

/// The folder within an export that has the weights with the best held-out acceptance.
pub(super) const BEST: &str = "best";

/// How far the weights have come.
#[derive(Clone, Copy)]
pub(super) struct Standing {
    pub(super) step: u64,
    /// The last held-out acceptance, with its step.
    pub(super) held_out: Option<(u64, f64)>,
}

pub(super) struct Exporter {
    folder: PathBuf,
    config: String,
    card: ModelCard,
    /// The step that the export holds, so that a slow checkpoint does not put an older one back.
    written: Mutex<u64>,
}

impl Exporter {
    pub(super) fn new(folder: PathBuf, card: ModelCard) -> Self {
        Self { folder, config: format!("{:#}\n", card.config), card, written: Mutex::new(0) }
    }

    /// Refreshes the export, and if these weights are the best so far the one in `best` within it.
    pub(super) fn write(&self, weights: &[Named], Standing { step, held_out }: Standing, is_best: bool) -> NodeResult {
        let mut written = self.written.lock();
        let mut card = self.card.clone();
        (card.step, card.held_out) = (step, held_out);
        let mut files = card.files()?;
        files.push(("config.json", self.config.clone()));
        if step > *written {
            export(&self.folder, weights, &files)?;
            *written = step;
        }
        Ok(if is_best { export(&self.folder.join(BEST), weights, &files) } else { Ok(()) }?)
    }

    pub(super) fn instructions(&self) -> String {
        self.card.instructions(&self.folder)
    }
}
