//! Where the replicas that work in one memory show each other their tensors.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::link::stopping;
use crate::cuda::Event;
use crate::{Result, Stream, Tensor};

/// A replica's tensors, and the event that completes them.
type Offer = (Vec<Tensor>, Option<Arc<Event>>);

#[derive(Default)]
struct Round {
    offers: Vec<Option<Offer>>,
    /// All the offers of the last complete round.
    result: Vec<Offer>,
    number: u64,
    is_aborted: bool,
}

/// The replicas that work in one memory. The first of them leads.
#[derive(Default)]
pub(super) struct Rendezvous {
    pub(super) replicas: Vec<usize>,
    round: Mutex<Round>,
    changed: Condvar,
}

impl Rendezvous {
    /// Waits until every replica has brought its tensors, and returns them all, ready for work on `stream`.
    pub(super) fn all_gather(&self, index: usize, stream: &Stream, tensors: &[Tensor]) -> Result<Vec<Vec<Tensor>>> {
        let ready = stream.queue.as_ref().map(|queue| queue.event().map(Arc::new)).transpose()?;
        let mut round = self.round.lock();
        let number = round.number;
        round.offers.resize(self.replicas.len(), None);
        round.offers[index] = Some((tensors.into(), ready));
        if round.offers.iter().all(Option::is_some) {
            round.result = round.offers.drain(..).flatten().collect();
            round.number += 1;
            self.changed.notify_all();
        }
        self.changed.wait_while(&mut round, |round| round.number == number && !round.is_aborted);
        if round.number == number {
            return Err(stopping());
        }
        for event in round.result.iter().filter_map(|(_, ready)| ready.as_ref()) {
            stream.gpu()?.wait_for(event)?;
        }
        Ok(round.result.iter().map(|(tensors, _)| tensors.clone()).collect())
    }

    pub(super) fn abort(&self) {
        self.round.lock().is_aborted = true;
        self.changed.notify_all();
    }

    pub(super) fn is_aborted(&self) -> bool {
        self.round.lock().is_aborted
    }
}
