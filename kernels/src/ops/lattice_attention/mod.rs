//! LiLiCorr's attention among the candidates of a block, with a learnt bias by the distance between their slots.

mod cpu;

use super::Lattice;
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor};

const TILE: usize = 64;

/// Unmasked attention within each block.
#[derive(Clone, Copy)]
pub struct LatticeAttention<'a> {
    lattice: Lattice<'a>,
    qkv: &'a Tensor,
    biases: [&'a Tensor; 2],
    scores: &'a Tensor,
    probabilities: &'a Tensor,
    out: &'a Tensor,
}

/// The gradients of a [`LatticeAttention`] that has run. It overwrites the probabilities.
#[derive(Clone, Copy)]
pub struct LatticeAttentionBackward<'a> {
    of: LatticeAttention<'a>,
    d_qkv: &'a Tensor,
    d_biases: [&'a Tensor; 2],
}

impl<'a> LatticeAttention<'a> {
    /// The shape of the scores and of the probabilities.
    pub fn square_shape(lattice: Lattice<'_>, heads: usize) -> (usize, usize) {
        (lattice.candidates() * heads, lattice.length().next_multiple_of(8))
    }

    /// Of the f32 `biases`, the first has a row per head, with the distance 0 in its middle column. The second is one
    /// row, added within a slot. `scores` is working memory in f32, and the backward pass needs `probabilities`.
    pub fn new(
        lattice: Lattice<'a>,
        qkv: &'a Tensor,
        biases: [&'a Tensor; 2],
        [scores, probabilities]: [&'a Tensor; 2],
        out: &'a Tensor,
    ) -> Self {
        Self { lattice, qkv, biases, scores, probabilities, out }
    }

    /// With the gradient of the output in `out`, writes `d_qkv` and adds to `d_biases`.
    pub fn backward(self, d_qkv: &'a Tensor, d_biases: [&'a Tensor; 2]) -> LatticeAttentionBackward<'a> {
        LatticeAttentionBackward { of: self, d_qkv, d_biases }
    }

    fn heads(&self) -> usize {
        self.biases[0].rows()
    }

    fn head_dim(&self) -> usize {
        self.out.cols() / self.heads()
    }

    fn scale(&self) -> f32 {
        (self.head_dim() as f32).sqrt().recip()
    }

    /// The column of the distance 0.
    fn centre(&self) -> usize {
        self.biases[0].cols() / 2
    }

    fn cost_of(&self, products: usize, bytes: usize) -> OpCost {
        let cost = OpCost::moving(bytes + 3 * self.scores.bytes() + 2 * self.probabilities.bytes());
        cost.multiplying(products * 2 * self.out.count() * self.lattice.length(), 0.25)
    }

    fn tiles(&self, cols: usize) -> Grid {
        let tiles = self.lattice.length().div_ceil(TILE) * cols.div_ceil(TILE);
        Grid { blocks: [self.lattice.blocks() * self.heads(), tiles], threads: 128, shared: 0 }
    }

    fn by_slots(&self) -> Grid {
        Grid {
            blocks: [self.lattice.blocks() * self.heads(), self.lattice.slots],
            threads: 32 * self.lattice.ranks,
            shared: 0,
        }
    }

    /// `scores = a bᵀ`, for each head of each block.
    fn dots(&self, a: &Tensor, b: &Tensor, stream: &Stream) -> Result<()> {
        super::require_vectors(self.head_dim())?;
        let length = self.lattice.length();
        let args: [&dyn Argument; _] = [a, b, self.scores, &self.heads(), &self.head_dim(), &length];
        // SAFETY: the shapes were validated, and the scores' rows are padded.
        unsafe { stream.launch(&module(), "dots", self.tiles(length), &args) }
    }

    /// `out = probabilities x`, perhaps with their transpose.
    fn mix(&self, is_transposed: bool, x: &Tensor, out: &Tensor, stream: &Stream) -> Result<()> {
        let args: [&dyn Argument; _] = [
            self.probabilities,
            &usize::from(is_transposed),
            x,
            out,
            &self.heads(),
            &self.head_dim(),
            &self.lattice.length(),
        ];
        // SAFETY: the shapes were validated, and the softmax has filled the padding with zeros.
        unsafe { stream.launch(&module(), "mix", self.tiles(self.head_dim()), &args) }
    }
}

fn module() -> Module {
    Module::new(
        "lattice_attention",
        concat!(include_str!("../lattice_shape.cuh"), include_str!("lattice_attention.cu")),
    )
}

fn thirds(qkv: &Tensor) -> [Tensor; 3] {
    qkv.split([qkv.cols() / 3; 3])
}

impl Op for LatticeAttention<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { lattice, qkv, biases: [relative, same], scores, probabilities, out } = *self;
        lattice.validate()?;
        let heads = self.heads().max(1);
        relative.expect("the bias by distance", heads, 2 * self.centre().max(lattice.slots - 1) + 1, Dtype::F32)?;
        same.expect("the bias within a slot", 1, heads, Dtype::F32)?;
        out.expect("the lattice's attention", lattice.candidates(), self.head_dim() * heads, dtype)?;
        qkv.expect("the lattice's queries, keys and values", out.rows(), 3 * out.cols(), dtype)?;
        let (rows, cols) = Self::square_shape(lattice, heads);
        scores.expect("the lattice's scores", rows, cols, Dtype::F32)?;
        probabilities.expect("the lattice's probabilities", rows, cols, dtype)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("slot_rows", self.lattice.slot_rows)
            .read("qkv", self.qkv)
            .read("relative", self.biases[0])
            .read("same", self.biases[1])
            .write("scores", self.scores)
            .write("probabilities", self.probabilities)
            .write("out", self.out)
    }

    fn cost(&self) -> OpCost {
        self.cost_of(2, self.qkv.bytes() + self.out.bytes())
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| cpu::forward(self))
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self {
            lattice: Lattice { slot_rows, slots, ranks }, biases: [relative, same], scores, probabilities, ..
        } = *self;
        let [q, k, v] = &thirds(self.qkv);
        self.dots(q, k, stream)?;
        let args: [&dyn Argument; _] = [
            scores,
            probabilities,
            slot_rows,
            &slots,
            &ranks,
            &self.heads(),
            &self.scale(),
            relative,
            &self.centre(),
            same,
        ];
        // SAFETY: the shapes were validated.
        unsafe { stream.launch(&module(), "softmax", self.by_slots(), &args) }?;
        self.mix(false, v, self.out, stream)
    }
}

impl Op for LatticeAttentionBackward<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.of.validate(dtype)?;
        self.d_qkv.expect_like("the gradient of the lattice's queries, keys and values", self.of.qkv)?;
        self.d_biases.iter().zip(self.of.biases).try_for_each(|(d, bias)| d.expect_like("a bias's gradient", bias))
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("qkv", self.of.qkv)
            .read("d_out", self.of.out)
            .write("scores", self.of.scores)
            .update("probabilities", self.of.probabilities)
            .write("d_qkv", self.d_qkv)
            .update("d_relative", self.d_biases[0])
            .update("d_same", self.d_biases[1])
    }

    fn cost(&self) -> OpCost {
        self.of.cost_of(4, 2 * (self.of.qkv.bytes() + self.of.out.bytes() + self.of.probabilities.bytes()))
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| cpu::backward(self))
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { of, d_qkv, d_biases: [d_relative, d_same] } = *self;
        let Lattice { slots, ranks, .. } = of.lattice;
        let [q, k, v] = &thirds(of.qkv);
        let [d_q, d_k, d_v] = &thirds(d_qkv);
        of.dots(of.out, v, stream)?;
        of.mix(true, of.out, d_v, stream)?;
        let args: [&dyn Argument; _] =
            [of.scores, of.probabilities, &slots, &ranks, &of.heads(), &of.scale(), d_relative, &of.centre(), d_same];
        // SAFETY: the shapes were validated.
        unsafe { stream.launch(&module(), "softmax_backward", of.by_slots(), &args) }?;
        of.mix(false, k, d_q, stream)?;
        of.mix(true, q, d_k, stream)
    }
}

/// Every seventh slot is absent.
fn case([blocks, block_size, ranks]: [usize; 3], heads: usize, head_dim: usize, times_backward: bool) -> Case {
    let name = format!(
        "lattice_attention{} {blocks} x {} x {ranks}, {heads} heads of {head_dim}",
        if times_backward { " backward" } else { "" },
        block_size - 1
    );
    Case::new(name, ROUNDED, move |harness| {
        let slot_rows = (0..blocks * block_size).map(|slot| if slot % 7 == 6 { super::NO_ROW as usize } else { slot });
        let slot_rows = &harness.column(slot_rows)?;
        let lattice = Lattice::new(slot_rows, block_size, ranks);
        let width = heads * head_dim;
        let qkv = &harness.random(lattice.candidates(), 3 * width)?;
        let biases = |deviation| -> Result<_> {
            Ok([
                harness.random_as(heads, 2 * block_size + 1, Dtype::F32, deviation)?,
                harness.random_as(1, heads, Dtype::F32, deviation)?,
            ])
        };
        let [relative, same] = &biases(1.0)?;
        let (rows, cols) = LatticeAttention::square_shape(lattice, heads);
        let squares = [&harness.output_as(rows, cols, Dtype::F32)?, &harness.output_as(rows, cols, qkv.dtype())?];
        let out = harness.output(lattice.candidates(), width)?;
        harness.measure(LatticeAttention::new(lattice, qkv, [relative, same], squares, &out))?;
        let d_out = &harness.random(lattice.candidates(), width)?;
        let d_qkv = harness.output(lattice.candidates(), 3 * width)?;
        let d_biases = biases(10.0)?;
        let backward =
            LatticeAttention::new(lattice, qkv, [relative, same], squares, d_out).backward(&d_qkv, d_biases.each_ref());
        if times_backward { harness.measure(backward) } else { harness.stream.run(backward) }?;
        Ok([out].into_iter().chain(thirds(&d_qkv)).chain(d_biases).collect())
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![case([3, 16, 8], 2, 128, false), case([5, 8, 3], 3, 72, false), case([2, 6, 32], 2, 40, false)],
        benches: vec![case([512, 16, 8], 8, 128, false), case([512, 16, 8], 8, 128, true)],
        modules: vec![module()],
    }
}
