//! The way into a layer's attention or MLP and the way out, which DFlash2 wraps in convolutions along the block.

use dflash_kernels::Tensor;
use dflash_kernels::ops::{BlockConv, BlockConvBackward, Convolution, Maker, RmsNorm};

use super::parameters::ConvTensors;
use crate::Result;
use crate::matrix::{Matrix, Products};

const INPUT: usize = 0;
const OUTPUT: usize = 1;

/// What the way out of a sublayer takes.
#[derive(Clone, Copy)]
pub(super) enum Inner<'a> {
    Ready(&'a Tensor),
    ToMake(Maker<'a>),
}

/// A sublayer's convolutions, with all that they leave for the backward pass.
struct Wrap {
    base: Tensor,
    projection: Matrix,
    slots: Tensor,
    /// The dynamic kernels of both sides.
    dynamic: Tensor,
    /// The normed input after its convolution.
    input: Tensor,
    /// The output before its own.
    output: Tensor,
}

/// One sublayer in one pass.
pub(super) struct Sublayer {
    /// The input after its norm. The backward pass leaves its gradient here.
    pub(super) normed: Tensor,
    wrap: Option<Wrap>,
}

/// One side's part of a base kernel, and of the dynamic kernels.
fn side_of(side: usize, base: &Tensor, dynamic: &Tensor) -> [Tensor; 2] {
    let (taps, width) = (Convolution::TAPS, dynamic.cols() / 2);
    [base.slice_rows(side * taps..(side + 1) * taps), dynamic.slice_cols(side * width..(side + 1) * width)]
}

impl Wrap {
    fn convolve(
        &self,
        side: usize,
        x: &Tensor,
        add: Option<&Tensor>,
        out: &Tensor,
        products: Products<'_>,
    ) -> Result<()> {
        let [base, dynamic] = &side_of(side, &self.base, &self.dynamic);
        Ok(products.stream.run(BlockConv { of: Convolution { x, slots: &self.slots, base, dynamic }, add, out })?)
    }

    fn convolve_backward(&self, side: usize, [x, d_out, d_x]: [&Tensor; 3], to: &Backward<'_>) -> Result<()> {
        let (gradients, d_dynamic) = to.convs.as_ref().expect("the gradients have the shape of the weights");
        let ([base, dynamic], [d_base, d_dynamic]) =
            (&side_of(side, &self.base, &self.dynamic), &side_of(side, &gradients.base, d_dynamic));
        let of = Convolution { x, slots: &self.slots, base, dynamic };
        Ok(to.products.stream.run(BlockConvBackward { of, d_out, d_x, d_base, d_dynamic })?)
    }
}

impl Sublayer {
    /// Takes the memory for so many rows. `slots` has each row's place in its block.
    pub(super) fn new(
        (rows, hidden): (usize, usize),
        convs: Option<&ConvTensors<Matrix>>,
        slots: &Tensor,
        Products { arena, .. }: Products<'_>,
    ) -> Result<Self> {
        let wrap = |ConvTensors { base, projection }: &ConvTensors<Matrix>| -> Result<_> {
            let [dynamic, input, output] = [projection.outputs(), hidden, hidden].map(|cols| arena.take(rows, cols));
            let (base, projection, slots) = (base.clone(), projection.clone(), slots.clone());
            Ok(Wrap { base, projection, slots, dynamic: dynamic?, input: input?, output: output? })
        };
        Ok(Self { normed: arena.take(rows, hidden)?, wrap: convs.map(wrap).transpose()? })
    }

    /// `out = weight(convolve(norm(x)))`.
    pub(super) fn enter(
        &self,
        x: &Tensor,
        (norm, eps): (&Tensor, f32),
        weight: &Matrix,
        out: &Tensor,
        products: Products<'_>,
    ) -> Result<()> {
        let norm = Maker::Norm(RmsNorm { x, weight: norm, eps, out: &self.normed });
        let Some(wrap) = &self.wrap else { return products.linear_of(norm, true, weight, None, out) };
        products.linear_of(norm, true, &wrap.projection, None, &wrap.dynamic)?;
        wrap.convolve(INPUT, &self.normed, None, &wrap.input, products)?;
        products.linear(&wrap.input, weight, None, out)
    }

    /// `out = residual + convolve(weight(inner))`.
    pub(super) fn leave(
        &self,
        inner: Inner<'_>,
        weight: &Matrix,
        residual: &Tensor,
        out: &Tensor,
        products: Products<'_>,
    ) -> Result<()> {
        let project = |add, out| match inner {
            Inner::Ready(x) => products.linear(x, weight, add, out),
            Inner::ToMake(maker) => products.linear_of(maker, true, weight, add, out),
        };
        let Some(wrap) = &self.wrap else { return project(Some(residual), out) };
        project(None, &wrap.output)?;
        wrap.convolve(OUTPUT, &wrap.output, Some(residual), out, products)
    }

    /// Starts the way back, with working memory that must last until it ends.
    pub(super) fn backward<'a>(
        &'a self,
        gradients: Option<&'a ConvTensors>,
        products: Products<'a>,
    ) -> Result<Backward<'a>> {
        let d_dynamic = self.wrap.as_ref().map(|wrap| products.arena.take(wrap.dynamic.rows(), wrap.dynamic.cols()));
        Ok(Backward { sublayer: self, convs: gradients.zip(d_dynamic.transpose()?), products })
    }
}

/// The way back through a [`Sublayer`].
pub(super) struct Backward<'a> {
    sublayer: &'a Sublayer,
    /// The gradients of the convolutions' weights, and that of the dynamic kernels.
    convs: Option<(&'a ConvTensors, Tensor)>,
    products: Products<'a>,
}

impl Backward<'_> {
    /// From the gradient of the sublayer's output to that of `inner`, in `d_inner`.
    pub(super) fn leave(
        &self,
        d_out: &Tensor,
        inner: &Tensor,
        weights: (&Matrix, &Tensor),
        d_inner: &Tensor,
    ) -> Result<()> {
        let Some(wrap) = &self.sublayer.wrap else {
            return self.products.backward(d_out, inner, weights, None, d_inner);
        };
        self.products.arena.scope(|| {
            let d_output = &self.products.arena.take(d_out.rows(), d_out.cols())?;
            wrap.convolve_backward(OUTPUT, [&wrap.output, d_out, d_output], self)?;
            self.products.backward(d_output, inner, weights, None, d_inner)
        })
    }

    /// From the gradient of what [`Sublayer::enter`] made to that of the normed input, in its place.
    pub(super) fn enter(&self, d_out: &Tensor, weights: (&Matrix, &Tensor)) -> Result<()> {
        let (Sublayer { normed, wrap }, products) = (self.sublayer, self.products);
        let Some((wrap, (gradients, d_dynamic))) = wrap.as_ref().zip(self.convs.as_ref()) else {
            return products.backward(d_out, normed, weights, None, normed);
        };
        products.backward(d_out, &wrap.input, weights, None, &wrap.input)?;
        // The output has served, and makes room.
        wrap.convolve_backward(INPUT, [normed, &wrap.input, &wrap.output], self)?;
        products.backward(d_dynamic, normed, (&wrap.projection, &gradients.projection), Some(&wrap.output), normed)
    }
}
