//! The grouped products' checks, and the benchmarks of whole routed layers.

use super::cuda::{Kernel, TILINGS};
use super::{ExpertMatmul, Factor};
use crate::harness::{Case, Harness, ROUNDED, Suite};
use crate::ops::{Activation, Combine, Fp8, Gather, Quantise, Quantised, Route, Router, Routing, Scatter, mix};
use crate::{Arena, Dtype, Op, OpCost, Result, Stream, Tensor};

#[derive(Clone, Copy, Debug)]
enum Load {
    /// The n-th expert is chosen 1/n as readily as the first.
    Skewed,
    /// All tokens choose alike, so that most experts get none.
    Alike,
}

#[derive(Clone, Copy)]
struct Sizes {
    tokens: usize,
    experts: usize,
    top_k: usize,
    hidden: usize,
    width: usize,
    is_fp8: bool,
}

impl Sizes {
    fn name(&self) -> String {
        let Self { tokens, experts, top_k, hidden, width, is_fp8 } = *self;
        format!("{tokens} x {top_k} of {experts} experts, {hidden} x {width}{}", if is_fp8 { ", fp8" } else { "" })
    }

    fn logits(&self, load: Load, stream: &Stream) -> Result<Tensor> {
        let gumbel = |at: usize| -(-(((mix(at as u64) >> 40) as f32 + 0.5) / 2f32.powi(24)).min(0.999_999).ln()).ln();
        let logit = |at: usize| match load {
            Load::Skewed => gumbel(at) - ((at * 37 % self.experts + 1) as f32).ln(),
            Load::Alike => gumbel(at % self.experts),
        };
        stream.tensor(self.tokens, self.experts, &(0..self.tokens * self.experts).map(logit).collect::<Vec<_>>())
    }
}

/// A matrix, and in FP8 its quantised form.
struct Operand(Tensor, Option<Quantised>);

impl Operand {
    fn random(harness: &Harness, rows: usize, cols: usize, deviation: f32, is_fp8: bool) -> Result<Self> {
        let values = harness.refill(harness.output(rows, cols)?, deviation)?;
        let quantised = is_fp8.then(|| harness.quantised(&values, false, Fp8::E4m3, false)).transpose()?;
        Ok(Self(values, quantised))
    }

    fn factor(&self) -> Factor<'_> {
        self.1.as_ref().map_or((&self.0).into(), Factor::from)
    }

    fn quantise(&self, stream: &Stream) -> Result<()> {
        self.1.iter().try_for_each(|out| stream.run(Quantise { x: &self.0, transpose: false, out }))
    }
}

/// Devices order an expert's slots differently, so cases state their rows by token and choice.
impl Harness {
    pub(in crate::ops) fn in_slots(&self, by_choice: &Tensor, routing: &Routing) -> Result<Tensor> {
        let table = self.output(by_choice.rows(), by_choice.cols())?;
        let indices = &routing.slots.reshape(routing.slot_count(), 1);
        self.stream.run(Scatter { x: by_choice, indices, table: &table }).map(|()| table)
    }

    fn by_choice(&self, table: &Tensor, routing: &Routing) -> Result<Tensor> {
        let out = self.output(table.rows(), table.cols())?;
        let indices = &routing.slots.reshape(routing.slot_count(), 1);
        self.stream.run(Gather { table, indices, out: &out }).map(|()| out)
    }
}

fn check(sizes: Sizes, load: Load, activation: Activation) -> Case {
    let Sizes { tokens, experts, top_k, hidden, width, is_fp8 } = sizes;
    Case::new(format!("expert matmul {}, {load:?}, {activation:?}", sizes.name()), ROUNDED, move |harness| {
        let stream = &harness.stream;
        let routing = &Routing::room(&harness.arena, tokens, experts, top_k)?;
        stream.run(Route::new(Router::softmax(experts, top_k), &sizes.logits(load, stream)?, routing))?;
        let has_bias = matches!(activation, Activation::ClampedSwiGlu(_));
        let bias = |height| has_bias.then(|| harness.random_as(1, experts * height, Dtype::F32, 1.0)).transpose();
        let x = Operand::random(harness, tokens, hidden, 1.0, is_fp8)?;
        let gate_up = Operand::random(harness, experts * 2 * width, hidden, 0.0625, is_fp8)?;
        let inner = &harness.output(tokens * top_k, width)?;
        let first = ExpertMatmul::gate_up(x.factor(), gate_up.factor(), activation, routing, inner);
        stream.run(first.biased(bias(2 * width)?.as_ref()))?;

        let mut x = Operand::random(harness, tokens * top_k, width, 1.0, is_fp8)?;
        x.0 = harness.in_slots(&x.0, routing)?;
        x.quantise(stream)?;
        let down = Operand::random(harness, experts * hidden, width, 0.0625, is_fp8)?;
        let out = &harness.output(tokens * top_k, hidden)?;
        stream.run(ExpertMatmul::down(x.factor(), down.factor(), routing, out).biased(bias(hidden)?.as_ref()))?;
        Ok(vec![harness.by_choice(inner, routing)?, harness.by_choice(out, routing)?])
    })
}

/// All of a routed layer from its logits on, as one operation to time.
#[derive(Clone, Copy)]
struct Layer<'a> {
    route: Route<'a>,
    inputs: [&'a Operand; 2],
    products: [ExpertMatmul<'a>; 2],
    combine: Combine<'a>,
}

impl Op for Layer<'_> {
    fn validate(&self, _: Dtype) -> Result<()> {
        Ok(())
    }

    fn cost(&self) -> OpCost {
        let [first, second] = self.products.map(|product| product.cost());
        OpCost { flops: first.flops + second.flops, ..first }
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.run(self.route)?;
        for (input, product) in self.inputs.iter().zip(self.products) {
            input.quantise(stream)?;
            stream.run(product)?;
        }
        stream.run(self.combine)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        self.cpu(stream)
    }
}

fn bench(sizes: Sizes) -> Case {
    let Sizes { tokens, experts, top_k, hidden, width, is_fp8 } = sizes;
    Case::new(format!("expert layer {}", sizes.name()), ROUNDED, move |harness| {
        let stream = &harness.stream;
        let routing = &Routing::room(&Arena::new(stream, 20 * tokens * top_k + (1 << 16))?, tokens, experts, top_k)?;
        let x = &Operand::random(harness, tokens, hidden, 1.0, is_fp8)?;
        let gate_up = Operand::random(harness, experts * 2 * width, hidden, 0.02, is_fp8)?;
        let inner = &Operand::random(harness, tokens * top_k, width, 1.0, is_fp8)?;
        let down = Operand::random(harness, experts * hidden, width, 0.02, is_fp8)?;
        let each = &harness.output(tokens * top_k, hidden)?;
        let out = &harness.output(tokens, hidden)?;
        harness.measure(Layer {
            route: Route::new(Router::softmax(experts, top_k), &sizes.logits(Load::Skewed, stream)?, routing),
            inputs: [x, inner],
            products: [
                ExpertMatmul::gate_up(x.factor(), gate_up.factor(), Activation::SwiGlu, routing, &inner.0),
                ExpertMatmul::down(inner.factor(), down.factor(), routing, each),
            ],
            combine: Combine::new(each, routing, Some(&x.0), out),
        })?;
        Ok(vec![out.clone()])
    })
}

pub(in crate::ops) fn suite() -> Suite {
    let mut suite = Suite::default();
    for is_fp8 in [false, true] {
        let sizes = |tokens, top_k, experts, hidden, width| Sizes { tokens, experts, top_k, hidden, width, is_fp8 };
        suite.checks.extend([
            check(sizes(700, 4, 24, 1104, 208), Load::Skewed, Activation::SwiGlu),
            check(sizes(300, 1, 6, 256, 128), Load::Alike, Activation::SwiGlu),
            check(sizes(1, 8, 40, 320, 48), Load::Skewed, Activation::GeGlu),
            check(sizes(130, 2, 5, 144, 400), Load::Alike, Activation::ClampedSwiGlu(1.5)),
        ]);
        for tokens in [4096, 16384, 1] {
            suite.benches.extend([sizes(tokens, 8, 128, 2048, 768), sizes(tokens, 8, 256, 2048, 512)].map(bench));
        }
        let activation = is_fp8.then_some(Activation::SwiGlu);
        let kernel =
            Kernel { is_fp8, has_bias: is_fp8, activation, experts: 0, top_k: 0, inputs: 0, width: 0, tokens: (0, 0) };
        suite.modules.extend(TILINGS.iter().map(|tiling| kernel.module_of(tiling)));
    }
    suite
}
