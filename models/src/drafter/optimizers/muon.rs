//! Muon, as PyTorch defines it with `adjust_lr_fn="match_rms_adamw"`, so that it takes AdamW's rates.

use dflash_kernels::ops::{Convert, Descend, Fill, Matmul, Momentum, Normalise, SumSquares};
use dflash_kernels::{Dtype, Member, Tensor};

use super::{Step, Update};
use crate::Result;
use crate::drafter::parameters::Role;
use crate::workspace::Workspace;

/// Each round takes a singular value `s` to `a s + b s³ + c s⁵`.
const COEFFICIENTS: [f32; 3] = [3.4445, -4.775, 2.0315];
const ROUNDS: usize = 5;
/// The root mean square of a typical step of AdamW, over its rate.
const ADAMW_STEP: f32 = 0.2;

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
        let Step { table, clipping, lr, weight_decay, .. } = self.step;
        let Workspace { stream, arena } = work;
        let matrices = |flat: &Tensor| {
            let all = table.iter().filter(|parameter| parameter.role == Role::Matrix);
            all.filter_map(|parameter| parameter.view_in(flat, &self.span)).collect::<Vec<_>>()
        };
        let directions = matrices(self.gradients);
        let (own, members) = member.as_deref().map_or((0, 1), Member::place);
        let mut loads = vec![0; members];
        for (gradients, mean) in directions.iter().zip(&matrices(&self.moments[0])) {
            stream.run(Momentum { gradients, mean, clipping })?;
            let idlest = (0..members).min_by_key(|&member| loads[member]).unwrap_or(0);
            loads[idlest] += gradients.count() * gradients.rows().min(gradients.cols());
            match idlest == own {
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
