//! Muon, as PyTorch defines it with `adjust_lr_fn="match_rms_adamw"`, so that it takes AdamW's rates.

use dflash_kernels::ops::{ColumnNorms, Convert, Descend, Equilibrate, Fill, Matmul, Momentum, Normalise, SumSquares};
use dflash_kernels::{Dtype, Member, Tensor};

use super::{Step, Update};
use crate::Result;
use crate::drafter::backbone::Backbone;
use crate::drafter::parameters::Role;
use crate::workspace::Workspace;

/// Each round takes a singular value `s` to `a s + b s³ + c s⁵`.
const COEFFICIENTS: [f32; 3] = [3.4445, -4.775, 2.0315];
const ROUNDS: usize = 5;
/// The root mean square of a typical step of AdamW, over its rate.
const ADAMW_STEP: f32 = 0.2;

/// What can be set of Muon. The default is PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Muon {
    /// The share of the gradients' running mean that a step keeps.
    pub momentum: f32,
    /// Whether a direction's columns are scaled to the same norm before it is orthogonalised.
    pub equilibrate: bool,
}

impl Default for Muon {
    fn default() -> Self {
        Self { momentum: Momentum::DECAY, equilibrate: false }
    }
}

/// A column's norm follows the size of its input channel, and the target's channels differ a hundredfold. Scaling the
/// columns both before and after gives `fc` the step that it would take on features of one size.
fn orthogonalise_equilibrated(matrix: &Tensor, is_fc: bool, work: Workspace<'_>) -> Result<()> {
    let norms = &work.take_as(1, matrix.cols(), Dtype::F32)?;
    let partials = &work.take_as(1, SumSquares::PARTIALS, Dtype::F32)?;
    let equilibrate = Equilibrate::new(matrix, norms, partials);
    work.run(ColumnNorms::new(matrix, norms))?;
    work.run(SumSquares { x: norms, minus: None, partials })?;
    work.run(equilibrate)?;
    orthogonalise(matrix, work)?;
    if is_fc { work.run(equilibrate) } else { Ok(()) }
}

/// Takes the singular values of an f32 matrix to about 1, by Newton-Schulz rounds in bf16.
fn orthogonalise(matrix: &Tensor, Workspace { stream, arena }: Workspace<'_>) -> Result<()> {
    let rows = matrix.rows();
    let cols = matrix.cols();
    let [a, b, c] = COEFFICIENTS;
    let mut x = &arena.take(rows, cols)?;
    let mut next = &arena.take(rows, cols)?;
    let side = rows.min(cols);
    let gram = &arena.take(side, side)?;
    let factor = &arena.take(side, side)?;
    let partials = &arena.take_as(1, SumSquares::PARTIALS, Dtype::F32)?;
    stream.run(SumSquares { x: matrix, minus: None, partials })?;
    stream.run(Normalise { x: matrix, partials, out: x })?;
    // A CPU computes in f32, and rounds each result afterwards.
    let multiply = |product: Matmul<'_>, out: &Tensor| -> Result<()> {
        stream.run(product)?;
        if out.dtype() == Dtype::Bf16 {
            return Ok(());
        }
        arena.scope(|| {
            let rounded = &arena.take_as(out.rows(), out.cols(), Dtype::Bf16)?;
            stream.run(Convert { x: out, out: rounded })?;
            Ok(stream.run(Convert { x: rounded, out })?)
        })
    };
    for _ in 0..ROUNDS {
        // Both squares are symmetric, so either may be read transposed.
        let (square, product) = match rows > cols {
            true => (Matmul::gram(x, gram), Matmul::linear(x, factor, next)),
            false => (Matmul::linear(x, x, gram), Matmul::input_gradient(factor, x, next)),
        };
        multiply(square, gram)?;
        multiply(Matmul::linear(gram, gram, factor).mixed(c, b, gram), factor)?;
        multiply(product.mixed(1.0, a, x), next)?;
        (x, next) = (next, x);
    }
    Ok(stream.run(Convert { x, out: matrix })?)
}

impl Update<'_> {
    /// The gradients of all else must have been cleared. Each matrix is orthogonalised by one member of the group and
    /// summed with the others' zeros, which shares out the work and gives all the same bits.
    pub(super) fn muon(&self, member: Option<&mut Member>, work: Workspace<'_>) -> Result<()> {
        let Step { table, muon, clipping, lr, weight_decay, .. } = self.step;
        let Workspace { stream, arena } = work;
        let parameters = || table.iter().filter(|parameter| parameter.role == Role::Matrix);
        let matrices = |flat: &Tensor| parameters().filter_map(|one| one.view_in(flat, &self.span)).collect::<Vec<_>>();
        let directions = matrices(self.gradients);
        let (own, members) = member.as_deref().map_or((0, 1), Member::place);
        let mut loads = vec![0; members];
        let means = parameters().filter_map(|one| Some((one.view_in(self.moments[0], &self.span)?, &one.name)));
        for (gradients, (ref mean, name)) in directions.iter().zip(means) {
            stream.run(Momentum { gradients, mean, clipping }.with(muon.momentum))?;
            let idlest = (0..members).min_by_key(|&member| loads[member]).unwrap_or(0);
            loads[idlest] += gradients.count() * gradients.rows().min(gradients.cols());
            match idlest == own {
                true if muon.equilibrate => {
                    arena.scope(|| orthogonalise_equilibrated(gradients, name == Backbone::FC, work))?
                }
                true => arena.scope(|| orthogonalise(gradients, work))?,
                false => stream.run(Fill::constant(gradients, 0.0))?,
            }
        }
        if let Some(member) = member {
            member.all_reduce(stream, self.gradients)?;
        }
        let rounded = self.bf16.map(matrices).unwrap_or_default();
        let keep = 1.0 - lr * weight_decay;
        for (index, (weights, directions)) in matrices(self.master).iter().zip(&directions).enumerate() {
            let rate = lr * ADAMW_STEP * (weights.rows().max(weights.cols()) as f32).sqrt();
            stream.run(Descend { weights, directions, rounded: rounded.get(index), keep, rate, clipping })?;
        }
        Ok(())
    }
}
