//! Copies between float types.

use half::bf16;
use half::slice::HalfFloatSliceExt;

use crate::cuda::Module;
use crate::harness::{Case, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// `out = x`, rounded to the nearest value of `out`'s float type.
#[derive(Clone, Copy)]
pub struct Convert<'a> {
    /// The values.
    pub x: &'a Tensor,
    /// A tensor of the same shape.
    pub out: &'a Tensor,
}

fn module() -> Module {
    Module::new("convert", include_str!("convert.cu"))
}

impl Op for Convert<'_> {
    fn validate(&self, _: Dtype) -> Result<()> {
        self.out.expect("the converted tensor", self.x.rows(), self.x.cols(), self.out.dtype())
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("x", self.x).write("out", self.out)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { x, out } = *self;
        stream.threads(|| match (x.dtype(), out.dtype()) {
            (Dtype::Bf16, Dtype::Bf16) => cpu::for_rows::<bf16>(out, |i, out| out.copy_from_slice(x.row(i))),
            (Dtype::Bf16, _) => cpu::for_rows(out, |i, out| x.row::<bf16>(i).convert_to_f32_slice(out)),
            (_, Dtype::Bf16) => cpu::for_rows::<bf16>(out, |i, out| out.convert_from_f32_slice(x.row(i))),
            _ => cpu::for_rows::<f32>(out, |i, out| out.copy_from_slice(x.row(i))),
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, out } = *self;
        let [x_is_bf16, out_is_bf16] = [x, out].map(|tensor| usize::from(tensor.dtype() == Dtype::Bf16));
        let (kernel, each) =
            if x.is_in_eights() && out.is_in_eights() { ("convert_eights", 8) } else { ("convert", 1) };
        let grid = super::spread(x.count() / each);
        // SAFETY: both tensors have `rows` x `cols` elements of the stated types.
        unsafe { stream.launch(&module(), kernel, grid, &[x, &x_is_bf16, out, &out_is_bf16, &x.rows(), &x.cols()]) }
    }
}

pub(super) fn suite() -> Suite {
    let both_ways = Case::new("convert", 0.0, |harness| {
        let values: Vec<_> = (0..5 * 33).map(|i| (i as f32).sin()).collect();
        let x = harness.stream.tensor(5, 33, &values)?;
        let rounded = harness.stream.alloc(5, 33, Dtype::Bf16)?;
        let back = harness.output_as(5, 33, Dtype::F32)?;
        harness.stream.run(Convert { x: &x, out: &rounded })?;
        harness.stream.run(Convert { x: &rounded, out: &back })?;
        let copy = harness.output(9, 72)?;
        harness.stream.run(Convert { x: &harness.random(9, 72)?, out: &copy })?;
        let in_f32 = harness.output_as(9, 72, Dtype::F32)?;
        let again = harness.output(9, 72)?;
        harness.stream.run(Convert { x: &copy, out: &in_f32 })?;
        harness.stream.run(Convert { x: &in_f32, out: &again })?;
        Ok(vec![rounded, back, copy, again])
    });
    Suite { checks: vec![both_ways], benches: vec![], modules: vec![module()] }
}
