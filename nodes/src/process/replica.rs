//! One running replica of `process`.

use dflash_engine::{Counts, Mark, NodeResult, Outputs, Resume, Step, Work, Worker};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Process;
use super::child::Child;
use super::wire::{Wire, WireItem};

/// State rides on every mark, so it has to be small.
const LARGEST_STATE: usize = 1 << 20;

/// Items for each output.
pub(super) type Envelope = Vec<Vec<WireItem>>;

/// What a checkpoint keeps of the node.
#[derive(Default, Serialize, Deserialize)]
struct SavedState {
    /// The plugin's own.
    state: Value,
    /// A source's totals.
    counts: Counts,
}

pub(super) struct Replica<'a> {
    node: &'a Process,
    child: Child,
    wire: Wire<'a>,
    number: usize,
    step: u64,
    counts: Counts,
}

impl<'a> Replica<'a> {
    pub(super) fn new(node: &'a Process, child: Child, wire: Wire<'a>, number: usize) -> Self {
        Self { node, child, wire, number, step: 0, counts: Counts::default() }
    }

    fn receive(&mut self, envelope: Envelope) -> NodeResult<Outputs> {
        let types: Vec<_> = self.node.ports[1].iter().map(|port| port.item.as_str()).collect();
        let received = self.wire.receive(envelope, &types);
        let (outputs, [rows, tokens]) =
            received.map_err(|fault| self.child.fail(&format!("sent a wrong item: {fault}")))?;
        self.counts.rows += rows as u64;
        self.counts.tokens += tokens as u64;
        Ok(outputs)
    }
}

impl Worker for Replica<'_> {
    fn resume(&mut self, from: &Resume) -> NodeResult {
        let SavedState { state, counts } = Option::deserialize(&from.state)?.unwrap_or_default();
        (self.step, self.counts) = (from.step, counts);
        self.child.call::<IgnoredAny>("resume", json!({"step": from.step, "state": state})).map(drop)
    }

    fn next_step(&mut self) -> NodeResult<Option<Step>> {
        #[derive(Deserialize)]
        struct Reply {
            envelopes: Option<Vec<Envelope>>,
        }
        self.step += 1;
        let Reply { envelopes: Some(envelopes) } = self.child.call("next", json!({"step": self.step}))? else {
            return Ok(None);
        };
        let envelopes = envelopes.into_iter().map(|envelope| self.receive(envelope)).collect::<NodeResult<_>>()?;
        Ok(Some(Step::train(envelopes, self.counts)))
    }

    fn process(&mut self, work: &Work) -> NodeResult<Outputs> {
        #[derive(Deserialize)]
        struct Reply {
            outputs: Envelope,
        }
        let types =
            self.node.ports[0].iter().map(|port| port.item.as_str()).zip(self.node.takes_metrics.iter().copied());
        let inputs = tracing::trace_span!("copy", to = "the plugin").in_scope(|| self.wire.send(work, types))?;
        let Reply { outputs } =
            self.child.call("process", json!({"step": work.step, "kind": work.kind, "inputs": inputs}))?;
        tracing::trace_span!("copy", from = "the plugin").in_scope(|| self.receive(outputs))
    }

    fn mark(&mut self, mark: &mut Mark) -> NodeResult {
        #[derive(Deserialize)]
        struct Reply {
            #[serde(default)]
            state: Value,
            metrics: Option<Map<String, Value>>,
        }
        if !mark.ends_step {
            return Ok(());
        }
        let Reply { state, metrics } = self.child.call("mark", json!({"step": mark.step}))?;
        let context = &self.node.context;
        if !state.is_null() && context.devices.len() > 1 {
            return Err(self.child.fail("keeps state, and a node with state has one replica; list one device"));
        } else if state.to_string().len() > LARGEST_STATE {
            return Err(self.child.fail("keeps over 1 MiB of state; keep the rest in files in its folder"));
        }
        if let Some(mut metrics) = metrics.filter(|metrics| self.number == 0 && !metrics.is_empty()) {
            metrics.retain(|key, _| !["node", "step"].contains(&key.as_str()));
            context.record_metrics(mark.step, &metrics.into())?;
        }
        mark.state.insert(context.name.clone(), serde_json::to_value(SavedState { state, counts: self.counts })?);
        Ok(())
    }

    fn finish(&mut self) -> NodeResult {
        self.child.call::<IgnoredAny>("finish", json!({}))?;
        self.child.close()
    }
}
