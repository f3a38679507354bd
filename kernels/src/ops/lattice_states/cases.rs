//! The checks of the lattice's states.

use super::{AddSlotStates, JoinAnchor, LatticeOfRuns, SumCandidates, module};
use crate::Dtype;
use crate::harness::{Case, ROUNDED, Suite};
use crate::ops::lattice_shape::ragged_slots;
use crate::ops::{Lattice, Run, Runs};

const WIDTH: usize = 1096;

pub(in crate::ops) fn suite() -> Suite {
    let of_runs = Case::new("lattice of runs", 0.0, |harness| {
        let runs = [(0, 5, 9), (5, 2, 0), (7, 8, 3)];
        let runs = runs.map(|(first, count, position)| Run { first, count, position, base: 10 * first, slot: 0 });
        let runs = &Runs::new(&harness.stream, &harness.arena, &runs)?;
        let slot_rows = &harness.column(0..24)?;
        let context_rows = &harness.column(0..3)?;
        harness.stream.run(LatticeOfRuns::new(runs, slot_rows, context_rows))?;
        Ok(vec![harness.as_floats(slot_rows)?, harness.as_floats(context_rows)?])
    });
    let states = Case::new("lattice states", ROUNDED, |harness| {
        let stream = &harness.stream;
        let (slot_rows, counted) = &ragged_slots(harness, 5, 6)?;
        let lattice = Lattice::new(slot_rows, 6, 3);
        let tables = [&harness.random_as(5, WIDTH, Dtype::F32, 1.0)?, &harness.random_as(3, WIDTH, Dtype::F32, 1.0)?];
        let states = harness.random(lattice.candidates(), WIDTH)?;
        stream.run(AddSlotStates::new(lattice, &harness.random(*counted, WIDTH)?, tables, &states))?;
        let d_of_slots = harness.output(*counted, WIDTH)?;
        stream.run(SumCandidates::new(lattice, &states, &d_of_slots))?;

        let anchors = &harness.random(5, WIDTH)?;
        let joined = harness.output(lattice.candidates(), 3 * WIDTH)?;
        stream.run(JoinAnchor::new(&states, anchors, &joined))?;
        let d_joined = &harness.random(lattice.candidates(), 3 * WIDTH)?;
        let d_states = harness.output(lattice.candidates(), WIDTH)?;
        let d_anchors = harness.random(5, WIDTH)?;
        stream.run(JoinAnchor::new(&states, anchors, d_joined).backward(&d_states, &d_anchors))?;
        Ok(vec![states, d_of_slots, joined, d_states, d_anchors])
    });
    Suite { checks: vec![of_runs, states], benches: vec![], modules: vec![module()] }
}
