//! The end of an expert layer: each token's weighted sum of its experts' outputs.

use super::{Route, Router, Routing};
use crate::cuda::{Argument, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// `out = residual + sigmoid(gate) shared + Σ weight x[slot]`.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Combine<'a> {
    /// A row per slot.
    pub x: &'a Tensor,
    /// The slots and their weights.
    pub routing: &'a Routing,
    /// The shared expert's output, like `out`.
    pub shared: Option<&'a Tensor>,
    /// One f32 column. Without it the shared expert weighs 1.
    pub gate: Option<&'a Tensor>,
    /// Like `out`, which it may be.
    pub residual: Option<&'a Tensor>,
    /// A row per token.
    pub out: &'a Tensor,
}

fn module(top_k: usize) -> Module {
    Module::new("combine", include_str!("combine.cu")).define("TOP_K", top_k)
}

impl<'a> Combine<'a> {
    /// With no shared expert.
    pub fn new(x: &'a Tensor, routing: &'a Routing, residual: Option<&'a Tensor>, out: &'a Tensor) -> Self {
        Self { x, routing, shared: None, gate: None, residual, out }
    }

    /// Sets the shared expert's output and its gate.
    pub fn sharing(self, shared: Option<&'a Tensor>, gate: Option<&'a Tensor>) -> Self {
        Self { shared, gate, ..self }
    }
}

impl Op for Combine<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { x, routing, shared, gate, residual, out } = *self;
        x.expect("the experts' outputs", routing.slot_count(), x.cols(), dtype)?;
        out.expect("an expert layer's output", routing.shape().0, x.cols(), dtype)?;
        gate.map_or(Ok(()), |gate| gate.expect("the shared expert's gate", out.rows(), 1, Dtype::F32))?;
        [shared, residual].into_iter().flatten().try_for_each(|term| term.expect_like("a term of the sum", out))
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("x", self.x)
            .read("slots", &self.routing.slots)
            .read("weights", &self.routing.weights)
            .read("shared", self.shared)
            .read("gate", self.gate)
            .read("residual", self.residual)
            .write_over("out", self.out, "residual")
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { x, routing, shared, gate, residual, out } = *self;
        stream.threads(|| {
            cpu::for_rows(out, |token, row: &mut [f32]| {
                match residual {
                    Some(residual) if residual.address() == out.address() => {}
                    Some(residual) => row.copy_from_slice(residual.row(token)),
                    None => row.fill(0.0),
                }
                if let Some(shared) = shared {
                    cpu::add_scaled(row, gate.map_or(1.0, |gate| cpu::sigmoid(gate.row(token)[0])), shared.row(token));
                }
                for (&slot, &weight) in routing.slots.row::<u32>(token).iter().zip(routing.weights.row(token)) {
                    cpu::add_scaled(row, weight, x.row(slot as usize));
                }
            })
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, routing, shared, gate, residual, out } = *self;
        let grid = super::by_vectors(out)?;
        let args: [&dyn Argument; _] =
            [x, &routing.slots, &routing.weights, &shared, &gate, &residual, out, &out.cols()];
        // SAFETY: the shapes were validated, and a routing names no slot past its own.
        unsafe { stream.launch(&module(routing.shape().1), "combine", grid, &args) }
    }
}

fn case(tokens: usize, width: usize, is_shared: bool) -> Case {
    let name = format!("combine {tokens} x 8 experts x {width}{}", if is_shared { " + shared" } else { "" });
    Case::new(name, ROUNDED, move |harness| {
        let routing = &Routing::room(&harness.arena, tokens, 16, 8)?;
        let logits = &harness.random_as(tokens, 16, Dtype::F32, 1.0)?;
        harness.stream.run(Route::new(Router::softmax(16, 8), logits, routing))?;
        let x = &harness.in_slots(&harness.random(8 * tokens, width)?, routing)?;
        let shared = is_shared.then(|| harness.random(tokens, width)).transpose()?;
        let gate = is_shared.then(|| logits.slice_cols(3..4));
        let out = &harness.random(tokens, width)?;
        let op = Combine::new(x, routing, is_shared.then_some(out), out).sharing(shared.as_ref(), gate.as_ref());
        harness.measure(op).map(|()| vec![out.clone()])
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![case(37, 2880, true), case(1, 72, false)],
        benches: vec![case(4096, 2048, true)],
        modules: vec![module(8)],
    }
}
