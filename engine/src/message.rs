//! What travels over edges.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A value that nodes pass to each other. All consumers of an output share it.
pub trait Item: Any + Send + Sync {
    /// The type's name, by which ports are matched.
    const TYPE: &'static str;

    /// The memory it holds, which counts against an edge's `bytes`.
    fn bytes(&self) -> usize;
}

#[derive(Clone)]
pub(crate) struct AnyItem {
    value: Arc<dyn Any + Send + Sync>,
    pub(crate) kind: &'static str,
    bytes: usize,
}

/// One share of a step, with zero or more items.
#[derive(Clone)]
pub(crate) struct Envelope {
    pub(crate) step: u64,
    /// Counts over the whole run. Replica `index mod n` takes the envelope.
    pub(crate) index: u64,
    /// Its place among those of its step.
    pub(crate) position: usize,
    /// How many the step has.
    pub(crate) count: usize,
    pub(crate) items: Vec<AnyItem>,
}

impl Envelope {
    pub(crate) fn bytes(&self) -> u64 {
        self.items.iter().map(|item| item.bytes as u64).sum()
    }
}

/// What a step is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MarkKind {
    /// Its items are learned from.
    Train,
    /// Its items are only scored.
    Eval,
}

/// How much a source has read since the run began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// Usable rows.
    pub rows: u64,
    /// Their tokens.
    pub tokens: u64,
    /// Rows that could not be used.
    pub rejected: u64,
}

impl std::iter::Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            rows: a.rows + b.rows,
            tokens: a.tokens + b.tokens,
            rejected: a.rejected + b.rejected,
        })
    }
}

/// The end of a step. It reaches every replica, after that replica's envelopes of the step.
#[derive(Clone, Debug)]
pub struct Mark {
    /// The step, from 1.
    pub step: u64,
    /// What the step is for.
    pub kind: MarkKind,
    /// The small state of the nodes that the mark has passed, by name.
    pub state: BTreeMap<String, serde_json::Value>,
    pub(crate) counts: BTreeMap<String, Counts>,
}

#[derive(Clone)]
pub(crate) enum Message {
    Envelope(Envelope),
    Mark(Mark),
    /// The producer finished in good order.
    End,
}

/// The items of one envelope for each of a node's outputs.
#[derive(Default)]
pub struct Outputs(pub(crate) BTreeMap<usize, Vec<AnyItem>>);

impl Outputs {
    /// Adds an item for the output that was declared at position `port`.
    pub fn push<T: Item>(&mut self, port: usize, item: T) {
        self.0.entry(port).or_default().push(AnyItem { bytes: item.bytes(), kind: T::TYPE, value: Arc::new(item) });
    }

    /// One item for the first output.
    pub fn of<T: Item>(item: T) -> Self {
        let mut outputs = Self::default();
        outputs.push(0, item);
        outputs
    }
}

/// What a source yields: a step's envelopes, which the engine follows with a mark.
pub struct Step {
    /// Perhaps none.
    pub envelopes: Vec<Outputs>,
    /// What the step is for.
    pub kind: MarkKind,
    /// The source's totals, this step included.
    pub counts: Counts,
}

/// An envelope from each input that has one.
pub struct Work {
    /// The step, from 1.
    pub step: u64,
    /// Whether this replica gets no further envelope before the mark.
    pub is_last: bool,
    pub(crate) inputs: Vec<Vec<AnyItem>>,
}

impl Work {
    /// The items on the input that was declared at position `port` with the type `T`.
    pub fn items<T: Item>(&self, port: usize) -> impl Iterator<Item = &T> {
        self.inputs[port].iter().map(|item| item.value.downcast_ref().expect("the port is declared with another type"))
    }
}
