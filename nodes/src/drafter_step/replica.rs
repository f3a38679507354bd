//! One running replica of `drafter-step`.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Instant;

use dflash_engine::{Event, Mark, MarkKind, NodeResult, Outputs, Resume, Save, StageReport, Work, Worker};
use dflash_kernels::{Arena, DeviceCopier, Stream};
use dflash_models::drafter::{StepMetrics, Trainer};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::exporter::{Exporter, Standing};
use super::rate::Rate;
use super::{DrafterStep, Setup};
use crate::items::{Blocks, Metrics};

/// What the drafter knows besides its tensors. All replicas have the same, and it travels on every mark.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct History {
    updates: u64,
    /// Steps left out because they were not finite.
    skipped: u64,
    /// The acceptance of the first step and of the last, on their own rows.
    trained: Option<(f64, f64)>,
    /// The held-out acceptance before the first step.
    initial: Option<f64>,
    /// The last and the best, each with its step.
    last: Option<(u64, f64)>,
    best: Option<(u64, f64)>,
    /// The evaluations since the best.
    #[serde(default)]
    stale: u64,
    /// `None` until the first update, and in the checkpoints of releases that could not shorten a run.
    #[serde(default)]
    rate: Option<Rate>,
}

/// What the first replica of the first rank has, since it writes for all.
pub(super) struct Keeper {
    pub(super) exporter: Arc<Exporter>,
    /// For the copies to the host, which run beside the next step.
    pub(super) stream: Arc<Stream>,
}

pub(super) struct Replica<'a> {
    pub(super) stream: Stream,
    pub(super) node: &'a DrafterStep,
    pub(super) setup: &'a Setup,
    pub(super) trainer: Trainer,
    pub(super) arena: Arena,
    pub(super) copier: DeviceCopier,
    pub(super) keeper: Option<Keeper>,
    pub(super) progress: Progress,
}

/// What changes from step to step.
#[derive(Default)]
pub(super) struct Progress {
    history: History,
    step: u64,
    last_step: Option<Instant>,
    /// The step's line of metrics, until its last mark.
    line: serde_json::Map<String, Value>,
    skipped_in_a_row: u64,
    /// Closes when a checkpoint has read the weights and moments.
    copying: Option<Receiver<()>>,
    /// The last step whose checkpoint refreshed the export.
    exported: Option<u64>,
}

impl Replica<'_> {
    fn note(&mut self, figures: Value) {
        self.progress.line.extend(figures.as_object().cloned().unwrap_or_default());
    }

    fn update(&mut self, step: u64) -> NodeResult {
        let params = &self.node.params;
        let progress = &mut self.progress;
        let lr = params.lr * progress.history.rate.get_or_insert(Rate::over(self.setup.steps)).factor(step, params);
        if let Some(copying) = progress.copying.take() {
            let _ = tracing::debug_span!("waiting for the checkpoint's copy").in_scope(|| copying.recv());
        }
        let StepMetrics { loss, accuracy, slot_accuracy, acceptance, grad_norm, rows, tokens } =
            self.trainer.update(lr as f32, &self.stream, &self.arena)?;
        let seconds = progress.last_step.replace(Instant::now()).map_or(0.0, |last| last.elapsed().as_secs_f64());
        let history = &mut progress.history;
        if grad_norm.is_finite() {
            (history.updates, progress.skipped_in_a_row) = (self.trainer.updates(), 0);
            history.trained = Some((history.trained.map_or(acceptance, |(first, _)| first), acceptance));
        } else if rows > 0 {
            history.skipped += 1;
            progress.skipped_in_a_row += 1;
            if self.keeper.is_some() {
                tracing::warn!(
                    "{}: step {step} is skipped, since its loss or gradient is not finite",
                    self.node.context.name
                );
            }
        }
        let skipped = history.skipped;
        self.note(json!({
            "loss": loss, "accuracy": accuracy, "acceptance": acceptance, "lr": lr, "grad_norm": grad_norm,
            "rows": rows, "tokens": tokens, "tokens_per_s": tokens as f64 / seconds, "seconds": seconds,
            "skipped": skipped, "slot_accuracy": slot_accuracy, "cross_entropy": self.trainer.cross_entropy(),
        }));
        Ok(())
    }

    /// Ends the held-out rows that follow a step, or that come before the first.
    fn score(&mut self, mark: &Mark) -> NodeResult {
        let StepMetrics { loss, accuracy, slot_accuracy, acceptance, rows, .. } = self.trainer.scores(&self.stream)?;
        if rows == 0 || !loss.is_finite() {
            return Ok(());
        }
        let history = &mut self.progress.history;
        if !mark.ends_step {
            history.initial = Some(acceptance);
            self.note(json!({"initial_acceptance": acceptance}));
            return Ok(());
        }
        history.last = Some((mark.step, acceptance));
        history.stale += 1;
        if history.best.is_none_or(|(_, best)| acceptance > best) {
            history.best = history.last;
            history.stale = 0;
            self.export(true)?;
        }
        self.report_patience();
        self.note(json!({
            "eval_loss": loss, "eval_accuracy": accuracy, "eval_acceptance": acceptance, "eval_slot_accuracy": slot_accuracy,
            "eval_cross_entropy": self.trainer.cross_entropy(),
        }));
        Ok(())
    }

    fn report_patience(&self) {
        let left = self.node.params.patience.map(|patience| patience.saturating_sub(self.progress.history.stale));
        left.into_iter().for_each(|left| self.node.context.set_patience(left));
    }

    /// Every replica takes part, since each may hold some of the weights.
    fn export(&mut self, is_best: bool) -> NodeResult {
        let weights = self.trainer.gather_weights(self.keeper.is_some(), &self.stream)?;
        self.keeper.iter().try_for_each(|keeper| keeper.exporter.write(&weights, self.standing(), is_best))
    }

    fn standing(&self) -> Standing {
        Standing { step: self.progress.step, held_out: self.progress.history.last }
    }

    /// A whole state's copy to the host overlaps the next step, whose update waits for it. Shards are gathered now.
    fn save(&mut self, save: &Save) -> NodeResult {
        // A skipped step changes nothing, but may be the first of a run that has diverged.
        if self.progress.skipped_in_a_row > 0 && !save.ends_run() {
            save.decline();
            return Ok(());
        }
        self.progress.exported = Some(self.progress.step);
        let gathered = (!self.trainer.has_whole_state())
            .then(|| self.trainer.gather_state(self.keeper.is_some(), &self.stream))
            .transpose()?;
        let Some(Keeper { exporter, stream }) = &self.keeper else { return Ok(()) };
        let exporter = exporter.clone();
        let stream = stream.clone();
        let (copied, copying) = channel();
        let snapshot = self.trainer.snapshot();
        let standing = self.standing();
        let has_learned = self.trainer.updates() > 0 && self.progress.skipped_in_a_row == 0;
        self.progress.copying = Some(copying);
        save.write_then(&self.node.context, move |folder| {
            let read = || tracing::debug_span!("copy", to = "the checkpoint").in_scope(|| snapshot.read(&stream));
            let state = gathered.map_or_else(read, Ok)?;
            drop((copied, snapshot));
            let weights = state.write(folder)?;
            Ok(move || if has_learned { exporter.write(&weights, standing, false) } else { Ok(()) })
        })
    }

    /// What the run has to say of its acceptance.
    fn verdict(&self) -> String {
        let History { initial, last, best, trained, skipped, stale, .. } = &self.progress.history;
        let name = &self.node.context.name;
        let mut lines = Vec::new();
        match (initial, last, trained) {
            (Some(before), Some((_, after)), _) => {
                lines.push(format!("{name}: held-out acceptance {before:.2} before, {after:.2} after"));
            }
            (None, Some((_, after)), _) => lines.push(format!("{name}: held-out acceptance {after:.2}")),
            (_, None, Some((before, after))) if self.node.given.is_some() => lines.push(format!(
                "{name}: acceptance {before:.2} before, {after:.2} after, on training rows; set the loader's holdout \
                 for a fair figure"
            )),
            _ => {}
        }
        if let Some((step, best)) = best.filter(|best| Some(*best) != *last) {
            lines.push(format!("{name}/best holds step {step}, whose held-out acceptance was {best:.2}"));
        }
        if self.progress.step < self.setup.steps && self.node.params.patience.is_some_and(|patience| *stale >= patience)
        {
            lines.push(format!(
                "{name}: ended at step {}, after {stale} evaluations without a gain",
                self.progress.step
            ));
        }
        if *skipped > 0 {
            lines.push(format!("{name}: {skipped} steps were skipped, since their loss or gradient was not finite"));
        }
        lines.into_iter().map(|line| line + "\n").collect()
    }
}

impl Worker for Replica<'_> {
    fn resume(&mut self, from: &Resume) -> NodeResult {
        (self.progress.history, self.progress.step) = (History::deserialize(&from.state)?, from.step);
        let DrafterStep { context, params, .. } = self.node;
        let is_own = |stage: &&StageReport| stage.steps == from.step && stage.nodes.contains(&context.name);
        let total = context.earlier_stages().iter().find(is_own).and_then(|stage| stage.total);
        let rate = self.progress.history.rate.or(total.map(Rate::over));
        self.progress.history.rate = rate.map(|rate| rate.resumed(from.step + 1, self.setup.steps, params));
        self.report_patience();
        Ok(self.trainer.restore(&from.folder, self.progress.history.updates, &self.stream)?)
    }

    fn start(&mut self) {
        self.progress.last_step = Some(Instant::now());
    }

    fn process(&mut self, work: &Work) -> NodeResult<Outputs> {
        let mut left: usize = work.items::<Blocks>(0).map(|blocks| blocks.passes.len()).sum();
        for blocks in work.items::<Blocks>(0) {
            let features = self.copier.receive(&blocks.features, &self.stream)?;
            let stream = &self.stream;
            for pass in &blocks.passes {
                left -= 1;
                match work.kind {
                    MarkKind::Train => {
                        self.trainer.accumulate(pass, &features, work.is_last && left == 0, stream, &self.arena)
                    }
                    MarkKind::Eval => self.trainer.score(pass, &features, stream, &self.arena),
                }?;
            }
            stream.pace()?;
        }
        Ok(Outputs::default())
    }

    fn mark(&mut self, mark: &mut Mark) -> NodeResult {
        let context = &self.node.context;
        let step = mark.step;
        self.progress.step = step;
        let is_training = mark.kind == MarkKind::Train;
        if is_training { self.update(step) } else { self.score(mark) }?;
        // Held-out rows lie between a step's update and its last mark.
        if is_training != mark.ends_step {
            self.trainer.use_average(is_training, &self.stream, &self.arena)?;
        }
        if !mark.ends_step {
            self.trainer.end_round();
            return Ok(());
        }
        let line = std::mem::take(&mut self.progress.line);
        if self.keeper.is_some() {
            mark.attach(0, Metrics { line: context.record_line(step, &line.into())? });
            context.note(&format!("{}'s skipped steps", context.name), self.progress.history.skipped.into());
        }
        let streak = self.progress.skipped_in_a_row;
        if streak >= self.node.params.max_skipped {
            return Err(format!(
                "the loss or the gradient was not finite in {streak} steps in a row, up to step {step}. No checkpoint \
                 was made of them; lower lr, or check the target's weights"
            )
            .into());
        }
        mark.state.insert(context.name.clone(), serde_json::to_value(&self.progress.history)?);
        mark.save.as_deref().map_or(Ok(()), |save| self.save(save)).map(|()| self.trainer.end_round())
    }

    fn finish(&mut self) -> NodeResult {
        match &self.progress.history {
            History { updates: 0, skipped: 0, .. } => Err("no row reached it, so there is nothing to export")?,
            History { updates: 0, .. } => Err("no step had a finite loss and gradient; check the target's weights")?,
            _ => {}
        }
        if self.progress.skipped_in_a_row > 1 {
            return Err("its last steps were not finite, so its weights are not exported; lower lr".into());
        }
        if self.progress.exported != Some(self.progress.step) {
            self.export(false)?;
        }
        self.trainer.end_round();
        let Some(Keeper { exporter, .. }) = &self.keeper else { return Ok(()) };
        self.node.context.notify(Event::Result(&(self.verdict() + &exporter.instructions())));
        Ok(())
    }
}
