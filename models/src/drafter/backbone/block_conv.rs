//! A sublayer wrapped in two causal convolutions along the block, whose taps depend on the slot.

use dflash_kernels::Tensor;
use dflash_kernels::ops::{BlockConv, BlockConvBackward, Convolution, RmsNorm};

use super::Slots;
use super::sublayer::{Projections, Sublayer, SublayerPass};
use crate::Result;
use crate::drafter::parameters::{Gradients, Init, MatrixId, ParameterTable, PlainId};
use crate::workspace::{Computed, Input, Output};

const INPUT: usize = 0;
const OUTPUT: usize = 1;
const TAPS: usize = Convolution::TAPS;

/// One convolution on the normed input, and one on the output before the residual add.
pub(crate) struct BlockConvolutions {
    /// A row for each side and tap.
    base: PlainId,
    projection: MatrixId,
}

struct ConvPass<'a> {
    convolutions: &'a BlockConvolutions,
    of: Projections,
    slots: Slots<'a>,
    normed: Tensor,
    /// The dynamic kernels of both sides.
    dynamic: Tensor,
    /// The normed input after its convolution.
    input: Tensor,
    /// The output before its own.
    output: Tensor,
}

impl BlockConvolutions {
    /// Declares them around a module, with `group` channels to a value of a dynamic kernel. They start as the identity.
    pub(crate) fn declare(table: &mut ParameterTable, module: &str, hidden: usize, group: usize) -> Self {
        let prefix = &format!("{module}_conv.");
        let projection = [("kernel_projection", 2 * TAPS * hidden / group)];
        Self {
            base: table.plain(format!("{prefix}base_kernel"), vec![2, TAPS, hidden], Init::Rows(&[1.0, 0.0])),
            projection: table.linear(prefix, &projection, hidden, Init::Constant(0.0)),
        }
    }
}

impl Sublayer for BlockConvolutions {
    fn is_pointwise(&self) -> bool {
        false
    }

    fn begin<'a>(&'a self, of: Projections, normed: Tensor, slots: Slots<'a>) -> Result<Box<dyn SublayerPass + 'a>> {
        let dynamic = slots.work.take(normed.rows(), slots.weights[self.projection].outputs())?;
        let input = slots.work.take_like(&normed)?;
        let output = slots.work.take_like(&normed)?;
        Ok(Box::new(ConvPass { convolutions: self, of, slots, normed, dynamic, input, output }))
    }
}

/// One side's part of a base kernel, and of the dynamic kernels.
fn side_of(side: usize, base: &Tensor, dynamic: &Tensor) -> [Tensor; 2] {
    let width = dynamic.cols() / 2;
    [base.slice_rows(side * TAPS..(side + 1) * TAPS), dynamic.slice_cols(side * width..(side + 1) * width)]
}

impl ConvPass<'_> {
    fn with_convolution(&self, side: usize, x: &Tensor, run: impl FnOnce(Convolution<'_>) -> Result<()>) -> Result<()> {
        let [base, dynamic] = &side_of(side, &self.slots.weights[self.convolutions.base], &self.dynamic);
        run(Convolution { x, slots: self.slots.places, base, dynamic })
    }
}

impl SublayerPass for ConvPass<'_> {
    fn normed(&self) -> &Tensor {
        &self.normed
    }

    fn enter(&self, norm: RmsNorm<'_>, out: &Output) -> Result<()> {
        let Slots { work, weights, .. } = self.slots;
        work.fused_linear(Input::RmsNorm(norm), true, &weights[self.convolutions.projection], None, &self.dynamic)?;
        self.with_convolution(INPUT, &self.normed, |of| work.run(BlockConv { of, add: None, out: &self.input }))?;
        work.linear(&self.input, &weights[self.of.input], None, out)
    }

    fn leave(&self, inner: Input<'_>, residual: &Tensor, out: &Tensor) -> Result<()> {
        let Slots { work, weights, .. } = self.slots;
        work.fused_linear(inner, true, &weights[self.of.output], None, &self.output)?;
        self.with_convolution(OUTPUT, &self.output, |of| work.run(BlockConv { of, add: Some(residual), out }))
    }

    fn backward(
        &self,
        d_out: Input<'_>,
        (inner, d_inner): (Input<'_>, &Output),
        inside: &dyn Fn() -> Result<Computed>,
        gradients: &Gradients,
    ) -> Result<Output> {
        let Self { convolutions, normed, input, output, slots: Slots { work, weights, .. }, .. } = self;
        let matrix = |id| weights.with_gradient(id, gradients);
        let d_dynamic = &work.take_like(&self.dynamic)?;
        let convolve_backward = |side, x, d_out: &Tensor, d_x: &Tensor| {
            let [d_base, d_dynamic] = &side_of(side, &gradients[convolutions.base], d_dynamic);
            self.with_convolution(side, x, |of| work.run(BlockConvBackward { of, d_out, d_x, d_base, d_dynamic }))
        };
        work.scope(|| {
            let d_output = &work.take_like(output)?;
            convolve_backward(OUTPUT, output, d_out.tensor(), d_output)?;
            work.linear_backward(d_output, inner, matrix(self.of.output), None, d_inner)
        })?;
        work.linear_backward(inside()?.input(), input, matrix(self.of.input), None, input)?;
        // The output has served, and makes room.
        convolve_backward(INPUT, normed, input, output)?;
        work.linear_backward(d_dynamic, normed, matrix(convolutions.projection), Some(output), normed)?;
        Ok(normed.into())
    }
}
