//! Launches collectives on all of a process's GPUs at once, and in one order on every rank.
//!
//! Each memory queues its part, and the thread that completes a collective launches it for all. So none is ever
//! pending on one GPU while another GPU's thread has yet to come. Groups take turns, a round each.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::link::{Link, Submission, stopping};
use crate::{Error, Result};

/// One group's queues.
struct Lane {
    link: Option<Arc<dyn Link>>,
    /// One for each memory. `None` ends a round.
    queues: Vec<VecDeque<Option<Submission>>>,
    launched: u64,
}

#[derive(Default)]
struct State {
    lanes: Vec<Lane>,
    turn: usize,
    is_launching: bool,
    failure: Option<String>,
}

/// The order among the groups of a process. Every rank must make its groups in the same order, and their members must
/// end the same rounds: see [`Member::end_round`](super::Member::end_round).
#[derive(Default)]
pub struct Launcher {
    state: Mutex<State>,
    changed: Condvar,
}

impl Launcher {
    /// Adds a group that has so many memories in this process, and returns its lane.
    pub(super) fn add(&self, memories: usize) -> usize {
        let lanes = &mut self.state.lock().lanes;
        lanes.push(Lane { link: None, queues: (0..memories).map(|_| VecDeque::new()).collect(), launched: 0 });
        lanes.len() - 1
    }

    pub(super) fn attach(&self, lane: usize, link: Arc<dyn Link>) {
        let mut state = self.state.lock();
        state.lanes[lane].link = Some(link.clone());
        if state.failure.is_some() {
            drop(state);
            link.abort();
        }
    }

    /// Queues a submission or the end of a round, and launches all that is then due. It never waits for another thread.
    pub(super) fn submit(&self, lane: usize, local: usize, entry: Option<Submission>) {
        let mut state = self.state.lock();
        state.lanes[lane].queues[local].push_back(entry);
        while !state.is_launching && state.failure.is_none() {
            let turn = state.turn;
            let Lane { link: Some(link), queues, .. } = &mut state.lanes[turn] else { return };
            if queues.iter().any(VecDeque::is_empty) {
                return;
            }
            let link = link.clone();
            let Some(submissions) = queues
                .iter_mut()
                .flat_map(VecDeque::pop_front)
                .collect::<Vec<_>>()
                .into_iter()
                .collect::<Option<Vec<_>>>()
            else {
                state.turn = (turn + 1) % state.lanes.len();
                continue;
            };
            state.is_launching = true;
            let launched = MutexGuard::unlocked(&mut state, || link.launch(&submissions));
            state.is_launching = false;
            match launched {
                Ok(()) => state.lanes[turn].launched += 1,
                Err(Error::Collective(cause)) => state.failure = Some(cause),
                Err(error) => state.failure = Some(error.to_string()),
            }
            self.changed.notify_all();
        }
    }

    /// Waits until a lane has launched so many submissions, and returns its link.
    pub(super) fn wait(&self, lane: usize, count: u64) -> Result<Arc<dyn Link>> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.failure.is_none() && state.lanes[lane].launched < count);
        match &state.failure {
            Some(cause) => Err(Error::Collective(cause.clone())),
            None => state.lanes[lane].link.clone().ok_or_else(stopping),
        }
    }

    pub(super) fn abort(&self, lane: usize) {
        let mut state = self.state.lock();
        state.failure.get_or_insert_with(|| "the run is stopping".into());
        let link = state.lanes[lane].link.clone();
        drop(state);
        self.changed.notify_all();
        link.iter().for_each(|link| link.abort());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, channel};

    use super::*;
    use crate::Stream;

    /// Notes its name at each launch, once `held` has closed.
    struct Noting(char, Arc<Mutex<String>>, Mutex<Receiver<()>>);

    impl Link for Noting {
        fn launch(&self, _: &[Submission]) -> Result<()> {
            self.1.lock().push(self.0);
            let _ = self.2.lock().recv();
            Ok(())
        }

        fn complete(&self, _: usize, _: &Stream) -> Result<()> {
            Ok(())
        }

        fn abort(&self) {}
    }

    fn work() -> Option<Submission> {
        Some(Submission { collectives: Vec::new(), ready: None })
    }

    #[test]
    fn groups_launch_in_turn_and_only_what_all_their_memories_have_given() {
        let launcher = Launcher::default();
        let order = Arc::<Mutex<String>>::default();
        for name in ['a', 'b'] {
            launcher.attach(launcher.add(2), Arc::new(Noting(name, order.clone(), Mutex::new(channel().1))));
        }
        let rounds = |lane, local| {
            [work(), work(), None, work(), None].into_iter().for_each(|entry| launcher.submit(lane, local, entry))
        };
        rounds(1, 0);
        rounds(1, 1);
        rounds(0, 1);
        assert_eq!(*order.lock(), "");
        rounds(0, 0);
        assert_eq!(*order.lock(), "aabbab");
    }

    #[test]
    fn an_abort_wakes_the_waiters_while_a_launch_is_stuck() {
        let launcher = Launcher::default();
        let order = Arc::<Mutex<String>>::default();
        let (holder, held) = channel();
        launcher.attach(launcher.add(1), Arc::new(Noting('a', order.clone(), Mutex::new(held))));
        std::thread::scope(|scope| {
            scope.spawn(|| launcher.submit(0, 0, work()));
            let waiter = scope.spawn(|| launcher.wait(0, 1).map(drop));
            while order.lock().is_empty() {
                std::thread::yield_now();
            }
            launcher.abort(0);
            assert!(waiter.join().unwrap().is_err());
            drop(holder);
        });
    }
}
