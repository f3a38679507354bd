//! Work that repeats with other values in the same tensors, at the cost of one launch.

use std::collections::HashMap;
use std::hash::Hash;

use crate::cuda::Graph;
use crate::{Error, Stream, Tensor};

/// Recordings are dropped when there are this many.
const MOST_KEPT: usize = 128;

/// Recordings of a stream's work, by what decides their kernels and tensors. A pass over one token is hundreds of
/// kernels that take a GPU less time to run than a host to launch.
pub struct Replays<K>(HashMap<K, Option<(Graph, Vec<Tensor>)>>);

impl<K> Default for Replays<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Hash + Eq> Replays<K> {
    /// Runs `work`, or on a GPU from its third time on repeats what it launched. For one key it must always run the
    /// same operations on the same tensors, and neither read nor write one from the host.
    pub fn run<E: From<Error>>(
        &mut self,
        key: K,
        stream: &Stream,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        // A profile waits for each operation, which a recording cannot.
        let Some(queue) = stream.queue.as_ref().filter(|_| stream.device().0.profile.is_none()) else { return work() };
        if self.0.len() == MOST_KEPT {
            self.0.clear();
        }
        let Some(recording) = self.0.get_mut(&key) else {
            self.0.insert(key, None);
            return work();
        };
        let (graph, _) = match recording {
            Some(recording) => recording,
            None => {
                let (graph, used) = queue.noting_tensors(|| Graph::record(queue, work));
                recording.insert((graph?, used))
            }
        };
        // SAFETY: the recording keeps every tensor alive that its kernels were given.
        Ok(unsafe { graph.replay(queue) }?)
    }
}
