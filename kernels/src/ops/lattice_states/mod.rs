//! What LiLiCorr's candidates take from their slots and from their block's anchor.

mod cases;

pub(super) use cases::suite;

use super::{Lattice, NO_ROW, Runs, by_vectors};
use crate::cuda::{Argument, Grid, Module};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// Lays the blocks of a decoding pass out as a [`Lattice`] whose block size is that of the longest.
#[derive(Clone, Copy)]
pub struct LatticeOfRuns<'a> {
    runs: &'a Runs,
    slot_rows: &'a Tensor,
    context_rows: &'a Tensor,
}

/// Adds to each candidate its slot's state, and a learnt row for the slot's place and for its own rank.
#[derive(Clone, Copy)]
pub struct AddSlotStates<'a> {
    lattice: Lattice<'a>,
    of_slots: &'a Tensor,
    tables: [&'a Tensor; 2],
    states: &'a Tensor,
}

/// The gradient of the slots' states in [`AddSlotStates`]: the sum over each one's candidates.
#[derive(Clone, Copy)]
pub struct SumCandidates<'a> {
    lattice: Lattice<'a>,
    d_states: &'a Tensor,
    d_of_slots: &'a Tensor,
}

/// `[state, anchor, state * anchor]` for each candidate, with its block's anchor.
#[derive(Clone, Copy)]
pub struct JoinAnchor<'a> {
    states: &'a Tensor,
    anchors: &'a Tensor,
    out: &'a Tensor,
}

/// The gradients of [`JoinAnchor`].
#[derive(Clone, Copy)]
pub struct JoinAnchorBackward<'a> {
    of: JoinAnchor<'a>,
    d_states: &'a Tensor,
    d_anchors: &'a Tensor,
}

impl<'a> LatticeOfRuns<'a> {
    /// `context_rows` receives, for each block, the row in the KV cache of the token before its anchor.
    pub fn new(runs: &'a Runs, slot_rows: &'a Tensor, context_rows: &'a Tensor) -> Self {
        Self { runs, slot_rows, context_rows }
    }
}

impl<'a> AddSlotStates<'a> {
    /// `of_slots` has a row for each of the logits. The f32 `tables` have one for each slot, and for each rank.
    pub fn new(lattice: Lattice<'a>, of_slots: &'a Tensor, tables: [&'a Tensor; 2], states: &'a Tensor) -> Self {
        Self { lattice, of_slots, tables, states }
    }
}

impl<'a> SumCandidates<'a> {
    /// Writes the rows of `d_of_slots` that the lattice names.
    pub fn new(lattice: Lattice<'a>, d_states: &'a Tensor, d_of_slots: &'a Tensor) -> Self {
        Self { lattice, d_states, d_of_slots }
    }
}

impl<'a> JoinAnchor<'a> {
    /// `anchors` has a row per block.
    pub fn new(states: &'a Tensor, anchors: &'a Tensor, out: &'a Tensor) -> Self {
        Self { states, anchors, out }
    }

    /// With the gradient of the output in `out`, writes `d_states` and adds to `d_anchors`.
    pub fn backward(self, d_states: &'a Tensor, d_anchors: &'a Tensor) -> JoinAnchorBackward<'a> {
        JoinAnchorBackward { of: self, d_states, d_anchors }
    }

    fn length(&self) -> usize {
        self.states.rows() / self.anchors.rows().max(1)
    }
}

fn module() -> Module {
    let source =
        concat!(include_str!("../runs.cuh"), include_str!("../lattice_shape.cuh"), include_str!("lattice_states.cu"));
    Module::new("lattice_states", source)
}

impl Op for LatticeOfRuns<'_> {
    fn validate(&self, _: Dtype) -> Result<()> {
        Lattice::new(self.slot_rows, self.runs.longest, 1).validate()?;
        self.slot_rows.expect("the slots' rows", self.runs.count() * self.runs.longest, 1, Dtype::U32)?;
        self.context_rows.expect("the anchors' rows", self.runs.count(), 1, Dtype::U32)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("runs", &self.runs.table)
            .write("slot_rows", self.slot_rows)
            .write("context_rows", self.context_rows)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let runs = self.runs;
        stream.threads(|| {
            cpu::for_rows(self.slot_rows, |slot, row: &mut [u32]| {
                let run = runs.read(slot / runs.longest);
                let place = slot % runs.longest;
                row[0] = if place < run.count { (run.first + place) as u32 } else { NO_ROW };
            });
            cpu::for_rows(self.context_rows, |block, row: &mut [u32]| {
                let run = runs.read(block);
                row[0] = run.position.checked_sub(1).map_or(NO_ROW, |before| (run.base + before) as u32);
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let args: [&dyn Argument; _] = [&self.runs.table, &self.runs.longest, self.slot_rows, self.context_rows];
        // SAFETY: the shapes were validated.
        unsafe { stream.launch(&module(), "lay_out", Grid::line(self.runs.count(), 32), &args) }
    }
}

impl Op for AddSlotStates<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { lattice, of_slots, tables: [by_slot, by_rank], states } = *self;
        SumCandidates::new(lattice, states, of_slots).validate(dtype)?;
        by_slot.expect("the slots' table", lattice.slots, states.cols(), Dtype::F32)?;
        by_rank.expect("the ranks' table", lattice.ranks, states.cols(), Dtype::F32)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("slot_rows", self.lattice.slot_rows)
            .read("of_slots", self.of_slots)
            .read("by_slot", self.tables[0])
            .read("by_rank", self.tables[1])
            .update("states", self.states)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { lattice, of_slots, tables: [by_slot, by_rank], states } = *self;
        stream.threads(|| {
            cpu::for_rows(states, |candidate, state| {
                let slot = candidate / lattice.ranks;
                let learnt = [by_slot.row(slot % lattice.slots), by_rank.row(candidate % lattice.ranks)];
                let terms = lattice.row_of(slot).map(|row| of_slots.row(row)).into_iter().chain(learnt);
                terms.for_each(|term| cpu::add_scaled(state, 1.0, term));
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { lattice: Lattice { slot_rows, slots, ranks }, of_slots, tables: [by_slot, by_rank], states } = *self;
        let args: [&dyn Argument; _] = [slot_rows, &slots, &ranks, of_slots, by_slot, by_rank, states, &states.cols()];
        // SAFETY: the shapes were validated, and the lattice names rows of the slots.
        unsafe { stream.launch(&module(), "add_slots", by_vectors(states)?, &args) }
    }
}

impl Op for SumCandidates<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.lattice.validate()?;
        self.d_states.expect("the candidates' states", self.lattice.candidates(), self.d_states.cols(), dtype)?;
        self.d_of_slots.expect("the slots' states", self.d_of_slots.rows(), self.d_states.cols(), dtype)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("slot_rows", self.lattice.slot_rows)
            .read("d_states", self.d_states)
            .write("d_of_slots", self.d_of_slots)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { lattice, d_states, d_of_slots } = *self;
        stream.threads(|| {
            for (slot, row) in
                (0..lattice.blocks() * lattice.slots).filter_map(|slot| Some((slot, lattice.row_of(slot)?)))
            {
                // SAFETY: the output is this operation's alone.
                let sum = unsafe { d_of_slots.row_mut::<f32>(row) };
                sum.fill(0.0);
                (0..lattice.ranks)
                    .for_each(|rank| cpu::add_scaled(sum, 1.0, d_states.row(slot * lattice.ranks + rank)));
            }
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { lattice: Lattice { slot_rows, slots, ranks }, d_states, d_of_slots } = *self;
        let mut grid = by_vectors(d_states)?;
        grid.blocks[0] /= ranks;
        let args: [&dyn Argument; _] = [slot_rows, &slots, &ranks, d_states, d_of_slots, &d_states.cols()];
        // SAFETY: the shapes were validated, and the lattice names rows of the slots.
        unsafe { stream.launch(&module(), "sum_slots", grid, &args) }
    }
}

impl Op for JoinAnchor<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let width = self.anchors.cols();
        self.anchors.expect("the anchors' states", self.anchors.rows(), width, dtype)?;
        self.states.expect("the candidates' states", self.anchors.rows() * self.length(), width, dtype)?;
        self.out.expect("the candidates with their anchors", self.states.rows(), 3 * width, dtype)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("states", self.states).read("anchors", self.anchors).write("out", self.out)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| {
            cpu::for_rows(self.out, |candidate, out: &mut [f32]| {
                let state = self.states.row::<f32>(candidate);
                let anchor = self.anchors.row::<f32>(candidate / self.length());
                let (copies, products) = out.split_at_mut(2 * state.len());
                copies[..state.len()].copy_from_slice(state);
                copies[state.len()..].copy_from_slice(anchor);
                products.iter_mut().zip(state.iter().zip(anchor)).for_each(|(out, (a, b))| *out = a * b);
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { states, anchors, out } = *self;
        let args: [&dyn Argument; _] = [states, anchors, &self.length(), out, &states.cols()];
        // SAFETY: the shapes were validated.
        unsafe { stream.launch(&module(), "join", by_vectors(states)?, &args) }
    }
}

impl Op for JoinAnchorBackward<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.of.validate(dtype)?;
        self.d_states.expect_like("the candidates' gradient", self.of.states)?;
        self.d_anchors.expect_like("the anchors' gradient", self.of.anchors)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("states", self.of.states)
            .read("anchors", self.of.anchors)
            .read("d_out", self.of.out)
            .write("d_states", self.d_states)
            .update("d_anchors", self.d_anchors)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let JoinAnchor { states, anchors, out } = self.of;
        let length = self.of.length();
        let [d_own, d_anchor, d_both] = &out.split([states.cols(); 3]);
        let add = |sum: &mut [f32], direct: &[f32], d_both: &[f32], other: &[f32]| {
            let terms = direct.iter().zip(d_both.iter().zip(other));
            sum.iter_mut().zip(terms).for_each(|(sum, (direct, (d, other)))| *sum += direct + d * other);
        };
        stream.threads(|| {
            cpu::for_rows(self.d_states, |row, d_state: &mut [f32]| {
                d_state.fill(0.0);
                add(d_state, d_own.row(row), d_both.row(row), anchors.row(row / length));
            });
            cpu::for_rows(self.d_anchors, |block, sum| {
                (block * length..(block + 1) * length)
                    .for_each(|row| add(sum, d_anchor.row(row), d_both.row(row), states.row(row)));
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { of: JoinAnchor { states, anchors, out }, d_states, d_anchors } = *self;
        let args: [&dyn Argument; _] = [states, anchors, &self.of.length(), out, d_states, d_anchors, &states.cols()];
        // SAFETY: the shapes were validated.
        unsafe { stream.launch(&module(), "join_backward", by_vectors(anchors)?, &args) }
    }
}
