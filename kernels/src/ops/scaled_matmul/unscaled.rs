//! FP8 products whose scales are left to the kernel that reads them, for GPUs whose products cannot apply them.

use super::{ScaledMatmul, Sizes};
use crate::harness::{Case, Harness, ROUNDED};
use crate::ops::Convert;
use crate::{Dtype, Error, Op, OpCost, Operands, Result, Stream, Tensor};

/// What the rows and the columns of a product are yet to be multiplied by.
#[derive(Clone)]
pub struct ProductScales {
    pub(super) of_rows: Tensor,
    pub(super) of_cols: Tensor,
}

/// A [`ScaledMatmul`] that copies its factors' scales, and does not apply them.
#[derive(Clone, Copy)]
pub struct UnscaledMatmul<'a> {
    product: ScaledMatmul<'a>,
    scales: &'a ProductScales,
}

/// Applies a product's scales to it, in place.
#[derive(Clone, Copy)]
pub struct Rescale<'a> {
    x: &'a Tensor,
    scales: &'a ProductScales,
}

/// An operation that applies the scales of its inputs as it reads them: [`Rotary`](crate::ops::Rotary), alone or fused
/// with attention; the backward pass of RoPE or of a norm; or the fused quantisation of SwiGLU, of its gradient or of
/// the cross-entropy.
#[derive(Clone, Copy)]
pub struct WithScales<'a, O, const INPUTS: usize> {
    op: O,
    scales: [&'a ProductScales; INPUTS],
}

pub(crate) trait TakesScales<const INPUTS: usize>: Op {
    /// The inputs that may lack their scales.
    fn products(&self) -> [&Tensor; INPUTS];

    fn launch_with(&self, scales: [&ProductScales; INPUTS], stream: &Stream) -> Result<()>;
}

impl ProductScales {
    /// Room for those of `product`, in f32 rows from `make(length)`.
    pub fn room<E>(product: &Tensor, make: impl Fn(usize) -> Result<Tensor, E>) -> Result<Self, E> {
        Ok(Self { of_rows: make(product.rows())?, of_cols: make(product.cols())? })
    }

    /// Those of a range of the columns, which starts at a multiple of eight.
    pub fn slice_cols(&self, range: std::ops::Range<usize>) -> Self {
        Self { of_rows: self.of_rows.clone(), of_cols: self.of_cols.slice_cols(range) }
    }

    /// As a kernel takes them.
    pub(crate) fn arguments(scales: Option<&Self>) -> [Option<&Tensor>; 2] {
        [scales.map(|scales| &scales.of_rows), scales.map(|scales| &scales.of_cols)]
    }

    fn expect_for(&self, product: &Tensor) -> Result<()> {
        self.of_rows.expect("the scales of a product's rows", 1, product.rows(), Dtype::F32)?;
        self.of_cols.expect("the scales of a product's columns", 1, product.cols(), Dtype::F32)
    }

    fn read_by<'a>(&'a self, operands: Operands<'a>) -> Operands<'a> {
        operands.read("of_rows", &self.of_rows).read("of_cols", &self.of_cols)
    }
}

impl<'a> UnscaledMatmul<'a> {
    /// The product has no term to add.
    pub fn new(product: ScaledMatmul<'a>, scales: &'a ProductScales) -> Self {
        Self { product, scales }
    }

    fn copies(&self) -> [Convert<'a>; 2] {
        let Self { product: ScaledMatmul { a, b, .. }, scales } = *self;
        [Convert { x: &a.scales, out: &scales.of_rows }, Convert { x: &b.scales, out: &scales.of_cols }]
    }
}

impl Op for UnscaledMatmul<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        if self.product.add.is_some() {
            return Err(Error::Unsupported("nothing can be added to a product before its scales".into()));
        }
        self.product.validate(dtype)?;
        self.scales.expect_for(self.product.out)
    }

    fn operands(&self) -> Operands<'_> {
        self.product.operands().write("of_rows", &self.scales.of_rows).write("of_cols", &self.scales.of_cols)
    }

    fn cost(&self) -> OpCost {
        self.product.cost()
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.copies().iter().try_for_each(|copy| copy.cpu(stream))?;
        stream.threads(|| self.product.multiply_on_cpu())
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        self.copies().iter().try_for_each(|copy| copy.cuda(stream))?;
        self.product.launch_raw(stream)
    }
}

impl ScaledMatmul<'_> {
    /// Leaves the product without its scales in [`ScaledMatmul::raw`].
    pub(super) fn launch_raw(&self, stream: &Stream) -> Result<()> {
        let Some(variant) = stream.choose(Sizes::of(self, true, stream))? else { return Ok(()) };
        let queue = stream.gpu()?;
        queue.gpu().blas()?.multiply(queue, &self.product(false), variant.algorithm)
    }
}

impl<'a> Rescale<'a> {
    /// `x` is in the activations' type.
    pub fn new(x: &'a Tensor, scales: &'a ProductScales) -> Self {
        Self { x, scales }
    }
}

impl Op for Rescale<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.x.expect("a product before its scales", self.x.rows(), self.x.cols(), dtype)?;
        self.scales.expect_for(self.x)
    }

    fn operands(&self) -> Operands<'_> {
        self.scales.read_by(Operands::default().update("x", self.x))
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| super::rescale_on_cpu(self.x, [&self.scales.of_rows, &self.scales.of_cols]))
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        super::launch_rescale(self.x, [&self.scales.of_rows, &self.scales.of_cols], None, self.x, stream)
    }
}

impl<'a, O, const INPUTS: usize> WithScales<'a, O, INPUTS> {
    /// SwiGLU's gradient takes those of `gate_up`, then those of `d_out`, and attention those of its queries, keys
    /// and values. The others take one.
    pub fn new(op: O, scales: [&'a ProductScales; INPUTS]) -> Self {
        Self { op, scales }
    }
}

impl<O: TakesScales<INPUTS>, const INPUTS: usize> Op for WithScales<'_, O, INPUTS> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.op.validate(dtype)?;
        self.scales.iter().zip(self.op.products()).try_for_each(|(scales, product)| scales.expect_for(product))
    }

    fn operands(&self) -> Operands<'_> {
        self.scales.iter().fold(self.op.operands(), |operands, scales| scales.read_by(operands))
    }

    fn cost(&self) -> OpCost {
        self.op.cost()
    }

    /// Rescales the inputs where they lie, and afterwards puts back those that the operation only reads.
    fn cpu(&self, stream: &Stream) -> Result<()> {
        let mut originals = Vec::new();
        for (scales, x) in self.scales.iter().zip(self.op.products()) {
            if !self.op.operands().writes(x) {
                let original = stream.temporary(x.rows(), x.cols(), x.dtype())?;
                Convert { x, out: &original }.cpu(stream)?;
                originals.push((original, x));
            }
            Rescale { x, scales }.cpu(stream)?;
        }
        self.op.cpu(stream)?;
        originals.iter().try_for_each(|(x, out)| Convert { x, out }.cpu(stream))
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        self.op.launch_with(self.scales, stream)
    }
}

impl Harness {
    /// Scales for `product` that differ between neighbours, from 0.5 to 1.5.
    pub(crate) fn product_scales(&self, product: &Tensor) -> Result<ProductScales> {
        ProductScales::room(product, |length| {
            let scales: Vec<_> = (length..2 * length).map(|i| 0.5 + (i * 37 % 101) as f32 / 100.0).collect();
            self.stream.tensor(1, length, &scales)
        })
    }
}

/// Half of its columns are rescaled.
pub(super) fn case([rows, cols, depth]: [usize; 3]) -> Case {
    let name = format!("fp8 matmul {rows} x {depth} -> {cols} without its scales");
    Case::new(name, ROUNDED, move |harness| {
        let [a, b] =
            &[harness.bounded(&harness.random(rows, depth)?)?, harness.bounded(&harness.random(cols, depth)?)?];
        let out = &harness.output(rows, cols)?;
        let scales = &ProductScales::room(out, |length| harness.output_as(1, length, Dtype::F32))?;
        harness.measure(UnscaledMatmul::new(ScaledMatmul { a, b, fast: true, add: None, out }, scales))?;
        let halves = out.split([cols / 2; 2]);
        harness.stream.run(Rescale::new(&halves[1], &scales.slice_cols(cols / 2..cols)))?;
        Ok(halves.into())
    })
}
