//! What travels over edges.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{NodeResult, Save};

/// A value that nodes pass to each other. All consumers of an output share it.
pub trait Item: Any + Send + Sync {
    /// The type's name, by which ports are matched.
    const TYPE: &'static str;

    /// The memory it holds, which counts against an edge's `bytes`.
    fn bytes(&self) -> usize;

    /// This item's type, where one Rust type stands for several that pipeline files name.
    fn kind(&self) -> &str {
        Self::TYPE
    }
}

/// [`Item`] without its type.
pub(crate) trait Erased: Any + Send + Sync {
    fn kind(&self) -> &str;
    fn bytes(&self) -> usize;
}

impl<T: Item> Erased for T {
    fn kind(&self) -> &str {
        Item::kind(self)
    }

    fn bytes(&self) -> usize {
        Item::bytes(self)
    }
}

pub(crate) type AnyItem = Arc<dyn Erased>;

/// One share of a step, with zero or more items.
#[derive(Clone)]
pub(crate) struct Envelope {
    pub(crate) step: u64,
    pub(crate) kind: MarkKind,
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
        self.items.iter().map(|item| item.bytes() as u64).sum()
    }
}

/// What a step is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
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

/// Where the nodes that a mark has passed stand, by name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Place {
    /// The sources' totals.
    pub(crate) counts: BTreeMap<String, Counts>,
    /// The envelopes that each node has answered, so that a resumed run deals the next to the same replica.
    pub(crate) sent: BTreeMap<String, u64>,
}

impl Place {
    pub(crate) fn extend(&mut self, other: &Self) {
        self.counts.extend(other.counts.clone());
        self.sent.extend(other.sent.clone());
    }
}

/// The end of a step, or of a part of one. It reaches every replica, after that replica's envelopes of the step.
#[derive(Clone, Debug)]
pub struct Mark {
    /// The step, from 1.
    pub step: u64,
    /// What the step is for.
    pub kind: MarkKind,
    /// The small state of the nodes that the mark has passed, by name.
    pub state: BTreeMap<String, serde_json::Value>,
    /// False if another part of this step follows, such as held-out rows after the training.
    pub ends_step: bool,
    /// The checkpoint that is due here. Only nodes that feed no edge see it.
    pub save: Option<Arc<Save>>,
    /// How many envelopes came before it.
    pub(crate) envelopes: usize,
    pub(crate) place: Place,
    /// Whether the stage ends here if the held-out rows show no gain.
    pub(crate) may_be_last: bool,
    pub(crate) attached: Attached,
}

/// The items on a mark, each with its output.
#[derive(Clone, Default)]
pub(crate) struct Attached(pub(crate) Vec<(usize, AnyItem)>);

impl std::fmt::Debug for Attached {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} items", self.0.len())
    }
}

impl Mark {
    pub(crate) fn new(step: u64, after: &Step) -> Self {
        let kind = after.kind;
        let ends_step = after.ends_step;
        let envelopes = after.envelopes.len();
        let (state, place, attached) = Default::default();
        Self { step, kind, state, ends_step, save: None, envelopes, place, may_be_last: false, attached }
    }

    /// Sends an item that is known only now on the output at position `port`. The first replica of each consumer
    /// processes it just before this mark.
    pub fn attach<T: Item>(&mut self, port: usize, item: T) {
        self.attached.0.push((port, Arc::new(item)));
    }

    /// Takes in what another mark of its step has gathered.
    pub(crate) fn absorb(&mut self, other: &Self) {
        self.state.extend(other.state.clone());
        self.place.extend(&other.place);
        self.may_be_last |= other.may_be_last;
        self.envelopes = self.envelopes.max(other.envelopes);
    }

    /// The one mark for those on two inputs.
    pub(crate) fn merge(mut self, other: Self) -> NodeResult<Self> {
        if (self.kind, self.ends_step) != (other.kind, other.ends_step) {
            return Err(
                format!("in step {}, one of its inputs has held-out rows and another has none; remove `holdout` from the loaders that feed it", self.step).into()
            );
        }
        self.absorb(&other);
        Ok(self)
    }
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
pub struct Outputs {
    pub(crate) items: BTreeMap<usize, Vec<AnyItem>>,
    pub(crate) later: Option<Box<dyn FnOnce() -> NodeResult<Self>>>,
}

impl Outputs {
    /// Items that are made only when their turn to be sent has come, so that a source need not hold a whole step.
    pub fn later(make: impl FnOnce() -> NodeResult<Self> + 'static) -> Self {
        Self { later: Some(Box::new(make)), ..Self::default() }
    }

    /// Adds an item for the output that was declared at position `port`.
    pub fn push<T: Item>(&mut self, port: usize, item: T) {
        self.items.entry(port).or_default().push(Arc::new(item));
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
    /// False if another part of this step follows.
    pub ends_step: bool,
}

impl Step {
    /// A whole step of training.
    pub fn train(envelopes: Vec<Outputs>, counts: Counts) -> Self {
        Self { envelopes, kind: MarkKind::Train, counts, ends_step: true }
    }
}

/// An envelope from each input that has one.
pub struct Work {
    /// The step, from 1.
    pub step: u64,
    /// What the mark that follows is for.
    pub kind: MarkKind,
    /// The envelope's place among those before that mark, from 0.
    pub position: usize,
    /// Whether this replica gets no further envelope before the mark.
    pub is_last: bool,
    pub(crate) inputs: Vec<Vec<AnyItem>>,
}

impl Work {
    /// The items on the input that was declared at position `port` with the type `T`.
    pub fn items<T: Item>(&self, port: usize) -> impl Iterator<Item = &T> {
        let items = self.inputs[port].iter().map(|item| &**item as &dyn Any);
        items.map(|item| item.downcast_ref().expect("the port is declared with another type"))
    }
}
