//! One running replica of `drafter-step`.

use std::time::Instant;

use dflash_engine::{Event, Mark, MarkKind, NodeResult, Outputs, Work, Worker};
use dflash_kernels::{Arena, Courier, Stream};
use dflash_models::drafter::{StepMetrics, Trainer};

use super::{DrafterStep, Setup};
use crate::items::Blocks;

pub(super) struct Replica<'a> {
    pub(super) stream: Stream,
    pub(super) node: &'a DrafterStep,
    pub(super) setup: &'a Setup,
    pub(super) trainer: Trainer,
    pub(super) arena: Arena,
    pub(super) courier: Courier,
    /// All replicas have the same metrics and weights, and one of them writes them.
    pub(super) reports: bool,
    pub(super) has_learned: bool,
    pub(super) last_step: Instant,
}

impl Worker for Replica<'_> {
    fn start(&mut self) {
        self.last_step = Instant::now();
    }

    fn process(&mut self, work: &Work) -> NodeResult<Outputs> {
        let mut left: usize = work.items::<Blocks>(0).map(|blocks| blocks.passes.len()).sum();
        for blocks in work.items::<Blocks>(0) {
            let features = self.courier.deliver(&blocks.features, &self.stream)?;
            for pass in &blocks.passes {
                left -= 1;
                self.trainer.accumulate(pass, &features, work.is_last && left == 0, &self.stream, &self.arena)?;
            }
            self.stream.pace()?;
        }
        Ok(Outputs::default())
    }

    fn mark(&mut self, mark: &mut Mark) -> NodeResult {
        if mark.kind != MarkKind::Train {
            return Err("this version's drafter-step takes only training steps".into());
        }
        let (params, context, step) = (&self.node.params, &self.node.context, mark.step);
        let lr = params.lr * params.schedule.factor(step, self.setup.steps, params.warmup);
        let StepMetrics { loss, accuracy, acceptance, grad_norm, rows, tokens } =
            self.trainer.update(lr as f32, &self.stream)?;
        let seconds = std::mem::replace(&mut self.last_step, Instant::now()).elapsed().as_secs_f64();
        if self.reports {
            context.record_metrics(&serde_json::json!({
                "node": context.name, "step": step, "loss": loss, "accuracy": accuracy, "acceptance": acceptance,
                "lr": lr, "grad_norm": grad_norm, "rows": rows, "tokens": tokens,
                "tokens_per_s": tokens as f64 / seconds, "seconds": seconds,
            }))?;
        }
        if rows > 0 && !(loss + grad_norm).is_finite() {
            let found = format!("step {step} has the loss {loss} and the gradient norm {grad_norm}");
            return Err(format!("{found}; lower lr, or check the target's weights").into());
        }
        self.has_learned |= rows > 0;
        Ok(())
    }

    fn finish(&mut self) -> NodeResult {
        let (context, target) = (&self.node.context, &self.setup.features.model);
        if !self.has_learned {
            return Err("no row reached it, so there is nothing to export".into());
        }
        if self.reports && context.rank.index == 0 {
            let folder = context.output().join(&context.name);
            self.trainer.drafter().export(&folder, &target.config, &self.stream)?;
            context.notify(Event::Result(&crate::serving::instructions(&folder, target, self.setup.config.block_size)));
        }
        Ok(())
    }
}
