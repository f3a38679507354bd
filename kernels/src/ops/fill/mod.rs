//! Constants and seeded noise.

use crate::cuda::Module;
use crate::harness::{Case, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// Fills a float tensor. The noise is the same on every device, and exact in bf16 unless it is [`Fill::unrounded`].
#[derive(Clone, Copy)]
pub struct Fill<'a> {
    out: &'a Tensor,
    key: u64,
    scale: f32,
    mean: f32,
    is_rounded: bool,
}

impl<'a> Fill<'a> {
    /// The same value everywhere.
    pub fn constant(out: &'a Tensor, value: f32) -> Self {
        Self { out, key: 0, scale: 0.0, mean: value, is_rounded: false }
    }

    /// Nearly normal noise around 0: the sum of four uniform numbers, from the seed and the element's index alone.
    pub fn normal(out: &'a Tensor, seed: u64, deviation: f32) -> Self {
        Self { out, key: split_mix(seed), scale: deviation * 3f32.sqrt() / 65536.0, mean: 0.0, is_rounded: true }
    }

    /// Keeps the noise's full precision in an f32 tensor.
    pub fn unrounded(self) -> Self {
        Self { is_rounded: false, ..self }
    }
}

/// The finaliser of SplitMix64.
#[inline(always)]
fn split_mix(bits: u64) -> u64 {
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

fn module() -> Module {
    Module::new("fill", include_str!("fill.cu"))
}

impl Op for Fill<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let dtype = if self.out.dtype() == Dtype::F32 { Dtype::F32 } else { dtype };
        self.out.expect("the tensor filled", self.out.rows(), self.out.cols(), dtype)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().write("out", self.out)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| {
            cpu::for_rows(self.out, |row, out: &mut [f32]| {
                for (index, out) in (row * out.len()..).zip(out) {
                    let bits = split_mix(self.key.wrapping_add((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
                    let sum: i32 = [0, 16, 32, 48].iter().map(|shift| i32::from((bits >> shift) as u16)).sum();
                    let noise = (sum - 2 * 0xffff) as f32 * self.scale;
                    *out = self.mean + if self.is_rounded { half::bf16::from_f32(noise).to_f32() } else { noise };
                }
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { out, key, scale, mean, is_rounded } = *self;
        let is_bf16 = usize::from(out.dtype() == Dtype::Bf16);
        if scale == 0.0 && out.is_in_eights() {
            let vectors = out.cols() * out.dtype().size() / 16;
            let grid = super::spread(out.rows() * vectors);
            // SAFETY: the tensor has these rows of aligned vectors.
            return unsafe {
                stream.launch(&module(), "fill_vectors", grid, &[out, &is_bf16, &out.rows(), &vectors, &mean])
            };
        }
        let args: [&dyn crate::cuda::Argument; _] =
            [out, &is_bf16, &out.rows(), &out.cols(), &(key as usize), &scale, &mean, &usize::from(is_rounded)];
        // SAFETY: the kernel writes `rows` x `cols` elements of the stated type.
        unsafe { stream.launch(&module(), "fill", super::spread(out.count()), &args) }
    }
}

pub(super) fn suite() -> Suite {
    let noise = Case::new("fill", 0.0, |harness| {
        let unrounded = harness.output_as(3, 1001, Dtype::F32)?;
        harness.stream.run(Fill::normal(&unrounded, 7, 0.02).unrounded())?;
        let constants = [harness.output(5, 72)?, harness.output_as(3, 40, Dtype::F32)?];
        constants.iter().try_for_each(|out| harness.stream.run(Fill::constant(out, -1.5)))?;
        let [strided, whole] = constants;
        Ok(vec![strided, whole, harness.random(37, 101)?, harness.random_as(3, 1001, Dtype::F32, 0.02)?, unrounded])
    });
    Suite { checks: vec![noise], benches: vec![], modules: vec![module()] }
}
