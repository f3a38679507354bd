//! A plugin that only takes metrics. Whatever becomes of it, the run goes on.

use dflash_engine::{Context, Mark, NodeResult, Outputs, Resume, Work, Worker};

use crate::items::Metrics;

pub(super) struct Sink<'a> {
    context: &'a Context,
    inputs: usize,
    /// `None` once it has failed, and on all ranks but the first.
    plugin: Option<Box<dyn Worker + 'a>>,
}

impl<'a> Sink<'a> {
    pub(super) fn start(
        context: &'a Context,
        inputs: usize,
        start: impl FnOnce() -> NodeResult<Box<dyn Worker + 'a>>,
    ) -> Self {
        let mut sink = Self { context, inputs, plugin: None };
        match (context.rank.index == 0).then(start).transpose() {
            Ok(plugin) => sink.plugin = plugin,
            Err(error) => sink.give_up(&error),
        }
        sink
    }

    fn give_up(&mut self, error: &dyn std::fmt::Display) {
        self.plugin = None;
        if !self.context.is_stopping() {
            tracing::warn!("training goes on without {}: {error}", self.context.name);
        }
    }

    fn attempt(&mut self, call: impl FnOnce(&mut dyn Worker) -> NodeResult) -> NodeResult {
        if let Some(Err(error)) = self.plugin.as_mut().map(|plugin| call(&mut **plugin)) {
            self.give_up(&error);
        }
        Ok(())
    }
}

impl Worker for Sink<'_> {
    fn resume(&mut self, from: &Resume) -> NodeResult {
        self.attempt(|plugin| plugin.resume(from))
    }

    fn process(&mut self, work: &Work) -> NodeResult<Outputs> {
        if (0..self.inputs).any(|port| work.items::<Metrics>(port).next().is_some()) {
            self.attempt(|plugin| plugin.process(work).map(drop))?;
        }
        Ok(Outputs::default())
    }

    fn mark(&mut self, mark: &mut Mark) -> NodeResult {
        self.attempt(|plugin| plugin.mark(mark))
    }

    fn finish(&mut self) -> NodeResult {
        self.attempt(|plugin| plugin.finish())
    }
}
