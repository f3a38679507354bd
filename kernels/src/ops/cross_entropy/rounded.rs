//! The loss of a chunk of logits, with its gradient in FP8.

use super::{CrossEntropy, Outcome, THREADS};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, Harness, ROUNDED};
use crate::ops::quantise::LEAST_SCALE;
use crate::ops::scaled_matmul::TakesScales;
use crate::ops::{Convert, Fp8, FusedQuantise, ProductScales, Quantise, ScaledMatmul, WithScales};
use crate::{Dtype, Error, Op, OpCost, Operands, Result, Stream, Tensor};

/// [`CrossEntropy`] without a teacher, fused with [`Quantise`] of its gradient to E5M2. It never saves the logits' own.
pub type CrossEntropyQuantise<'a> = FusedQuantise<'a, CrossEntropy<'a>>;

/// Scales take registers, and a processor is to hold several blocks.
fn threads(has_scales: bool) -> usize {
    if has_scales { THREADS / 2 } else { THREADS }
}

pub(super) fn module(has_scales: bool) -> Module {
    let source = concat!(include_str!("../quantise/round.cuh"), include_str!("rounded.cu"));
    let module = Module::new("rounded cross_entropy", source).define("E5M2", 1);
    module.define("THREADS", threads(has_scales)).define("SCALED", has_scales.into())
}

impl Op for CrossEntropyQuantise<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        if self.saves || self.op.teacher.is_some() || self.out.format != Fp8::E5m2 {
            return Err(Error::Unsupported(
                "only a label's gradient is quantised as it is made, and to E5M2 alone".into(),
            ));
        }
        self.op.validate(dtype)?;
        Quantise { x: self.op.logits, transpose: false, out: self.out }.validate(dtype)
    }

    fn operands(&self) -> Operands<'_> {
        self.op.operands().write("values", &self.out.values).write("scales", &self.out.scales)
    }

    fn cost(&self) -> OpCost {
        OpCost::moving(self.operands().bytes() - self.op.logits.bytes())
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.op.cpu(stream)?;
        Quantise { x: self.op.logits, transpose: false, out: self.out }.cpu(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        launch(self, None, stream)
    }
}

impl TakesScales<1> for CrossEntropyQuantise<'_> {
    fn products(&self) -> [&Tensor; 1] {
        [self.op.logits]
    }

    fn launch_with(&self, [scales]: [&ProductScales; 1], stream: &Stream) -> Result<()> {
        launch(self, Some(scales), stream)
    }
}

fn launch(fused: &CrossEntropyQuantise<'_>, scales: Option<&ProductScales>, stream: &Stream) -> Result<()> {
    stream.device().require_fp8()?;
    let CrossEntropy { logits, labels, weights, outcomes, .. } = fused.op;
    let [of_rows, of_cols] = &ProductScales::arguments(scales);
    let out = fused.out;
    let args: [&dyn Argument; _] =
        [logits, of_rows, of_cols, &logits.cols(), labels, weights, outcomes, &LEAST_SCALE, &out.values, &out.scales];
    let grid = Grid::line(logits.rows(), threads(scales.is_some()));
    // SAFETY: the shapes were validated.
    unsafe { stream.launch(&module(scales.is_some()), "rounded_cross_entropy", grid, &args) }
}

/// The gradient is checked through the product that takes it. Its label's term is exact, and the others are small.
fn score(harness: &Harness, logits: &Tensor, labels: &Tensor, has_scales: bool) -> Result<Vec<Tensor>> {
    let stream = &harness.stream;
    let slots = logits.rows();
    let weights = &harness.random_as(slots, 1, Dtype::F32, 1.0)?;
    let outcomes = &harness.output_as(slots, Outcome::WIDTH, Dtype::F32)?;
    let a = &harness.fp8_room(logits, false, Fp8::E5m2)?;
    let op = CrossEntropyQuantise::new(CrossEntropy { logits, labels, teacher: None, weights, outcomes }, false, a);
    let scales = &harness.product_scales(logits)?;
    if has_scales { harness.measure(WithScales::new(op, [scales])) } else { harness.measure(op) }?;
    let b = &harness.quantised(&harness.random(64, logits.cols())?, false, Fp8::E4m3, false)?;
    let out = harness.output(slots, 64)?;
    stream.run(ScaledMatmul { a, b, fast: false, add: None, out: &out })?;
    Ok((0..Outcome::WIDTH).map(|col| outcomes.slice_cols(col..col + 1)).chain([out]).collect())
}

fn name(slots: usize, vocabulary: usize, has_scales: bool) -> String {
    format!("fp8 cross entropy {slots} x {vocabulary}{}", if has_scales { " with scales" } else { "" })
}

pub(super) fn case(slots: usize, vocabulary: usize, has_scales: bool) -> Case {
    Case::new(name(slots, vocabulary, has_scales), ROUNDED, move |harness| {
        let logits = &harness.random_as(slots, vocabulary, harness.stream.dtype(), 2.0)?;
        score(harness, logits, &harness.column((0..slots).map(|slot| slot * 7919 % vocabulary))?, has_scales)
    })
}

/// Two tokens of a row share the highest logit, in one piece or in two. The label is the first, and then the second.
pub(super) fn ties_case(has_scales: bool) -> Case {
    const VOCABULARY: usize = 40_016;
    // The scales of columns repeat after 101.
    const PAIRS: [[usize; 2]; 4] = [[9, 14], [3, 104], [40, 40 + 101 * 392], [39_914, 40_015]];
    Case::new(name(8, VOCABULARY, has_scales) + ", ties", ROUNDED, move |harness| {
        let logit = |pair: [usize; 2], token| if pair.contains(&token) { 8.0 } else { (token % 7) as f32 / -2.0 };
        let rows = PAIRS.into_iter().flat_map(|pair| [pair; 2]);
        let values: Vec<f32> = rows.flat_map(|pair| (0..VOCABULARY).map(move |token| logit(pair, token))).collect();
        let logits = &harness.output(8, VOCABULARY)?;
        harness.stream.run(Convert { x: &harness.stream.tensor(8, VOCABULARY, &values)?, out: logits })?;
        score(harness, logits, &harness.column(PAIRS.into_iter().flatten())?, has_scales)
    })
}
