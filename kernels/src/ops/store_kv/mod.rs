//! All between the projection and attention in decoding: the heads' norms, RoPE, and the write to the KV cache.

use super::rope::far_angles;
use super::{DecodeAttention, Fp8, KvTable, NO_ROW, Rotary, Run, Runs, Scatter};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Error, Op, OpCost, Operands, Result, Stream, Tensor};

const THREADS: usize = 128;
/// With fewer tokens than this, each one's heads are shared out over several blocks.
const BLOCKS_WANTED: usize = 1024;
const HEADS: [usize; 3] = [64, 128, 256];
/// The scale of a head of zeros. Attention divides by it, and sums the quotients.
pub(super) const LEAST_CACHED_SCALE: f32 = 1e-20;

/// Runs [`Rotary`] in place on new tokens' queries and keys, and caches their keys and values. A table in FP8 gets each
/// head rounded to E4M3 with a scale of its own; the CPU imitates that.
#[derive(Clone, Copy)]
pub struct StoreKv<'a> {
    pub(super) q: Option<Rotary<'a>>,
    pub(super) k: Rotary<'a>,
    pub(super) v: &'a Tensor,
    pub(super) indices: &'a Tensor,
    pub(super) table: &'a KvTable,
}

fn module(head_dim: usize, rotary: usize, is_fp8: bool) -> Module {
    let source = match is_fp8 {
        true => concat!(
            include_str!("../quantise/round.cuh"),
            include_str!("../rope/rotation.cuh"),
            include_str!("heads.cuh"),
            include_str!("store_kv.cu")
        ),
        false => concat!(include_str!("../rope/rotation.cuh"), include_str!("heads.cuh"), include_str!("store_kv.cu")),
    };
    let module = Module::new("store_kv", source).define("E5M2", 0).define("FP8", is_fp8.into());
    module.define("HEAD", head_dim).define("ROTARY", rotary).define("THREADS", THREADS)
}

impl<'a> StoreKv<'a> {
    /// `q` and `k` share their angles. `indices` is a column of places in the table, of which none may occur twice.
    pub fn new(q: Option<Rotary<'a>>, k: Rotary<'a>, v: &'a Tensor, indices: &'a Tensor, table: &'a KvTable) -> Self {
        Self { q, k, v, indices, table }
    }

    /// Whether the kernel can rotate these heads itself.
    pub(super) fn has_usual_rope(&self) -> bool {
        let rotary = self.k.angles.cols();
        HEADS.contains(&self.table.head_dim) && rotary.is_power_of_two() && rotary >= 16
    }

    fn rotaries(&self) -> impl Iterator<Item = Rotary<'a>> {
        self.q.into_iter().chain([self.k])
    }

    fn scatters(&self) -> [Scatter<'a>; 2] {
        [(self.k.x, &self.table.k), (self.v, &self.table.v)].map(|(x, table)| Scatter {
            x,
            indices: self.indices,
            table,
        })
    }

    fn round_into_table(&self, scales: &Tensor) {
        let tokens = self.table.tokens();
        for (side, Scatter { x, indices, table }) in self.scatters().into_iter().enumerate() {
            let places = (0..x.rows()).map(|row| (row, indices.row::<u32>(row)[0] as usize));
            for (row, index) in places.filter(|&(_, index)| index < tokens) {
                for (head, exact) in x.row::<f32>(row).chunks(self.table.head_dim).enumerate() {
                    let peak = exact.iter().fold(0f32, |peak, value| peak.max(value.abs()));
                    let scale = (peak / Fp8::E4m3.largest()).max(LEAST_CACHED_SCALE);
                    // SAFETY: the table is this operation's alone, and `x` is no part of it.
                    let (rounded, scales) = unsafe { (table.row_mut(head * tokens + index), scales.row_mut(head)) };
                    rounded.iter_mut().zip(exact).for_each(|(to, value)| *to = Fp8::E4m3.round(value * scale.recip()));
                    scales[2 * index + side] = scale;
                }
            }
        }
    }
}

impl Op for StoreKv<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { k, v, indices, table, .. } = *self;
        self.rotaries().try_for_each(|rotary| rotary.validate(dtype))?;
        let fits = |rotary: Rotary<'_>| {
            rotary.x.is_same_view(rotary.out)
                && rotary.angles.is_same_view(k.angles)
                && rotary.head_dim == table.head_dim
        };
        if !self.rotaries().all(fits) {
            let rule = "queries and keys are rotated in place, by the same angles, in heads of the KV cache's size";
            return Err(Error::Unsupported(rule.into()));
        }
        k.x.expect("the new keys", k.x.rows(), table.heads() * table.head_dim, dtype)?;
        v.expect_like("the new values", k.x)?;
        indices.expect("their places in the KV cache", v.rows(), 1, Dtype::U32)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .update("q", self.q.map(|q| q.x))
            .update("k", self.k.x)
            .read("v", self.v)
            .read("q.weight", self.q.and_then(|q| q.weight))
            .read("k.weight", self.k.weight)
            .read("angles", self.k.angles)
            .read("indices", self.indices)
            .write("table.k", &self.table.k)
            .write("table.v", &self.table.v)
            .write("table.scales", self.table.scales.as_ref())
    }

    fn cost(&self) -> OpCost {
        let rotated: usize = self.rotaries().map(|rotary| 2 * rotary.x.bytes()).sum();
        OpCost::moving(rotated + self.v.bytes() + 2 * self.v.count() * self.table.v.dtype().size())
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.rotaries().try_for_each(|rotary| rotary.cpu(stream))?;
        match &self.table.scales {
            Some(scales) => stream.threads(|| self.round_into_table(scales)),
            None => self.scatters().iter().try_for_each(|scatter| scatter.cpu(stream)),
        }
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { q, k, v, indices, table } = *self;
        let KvTable { head_dim, ref scales, .. } = *table;
        let rotates = self.has_usual_rope();
        if !rotates {
            self.rotaries().try_for_each(|rotary| rotary.cuda(stream))?;
            if scales.is_none() {
                return self.scatters().iter().try_for_each(|scatter| scatter.cuda(stream));
            }
        }
        super::require_head("head_dim", head_dim, &HEADS)?;
        let q = q.filter(|_| rotates);
        let q_heads = q.map_or(0, |q| q.x.cols() / head_dim);
        let shares = ((q_heads + 2 * table.heads()) * head_dim).div_ceil(THREADS * 8);
        let blocks = [v.rows(), (BLOCKS_WANTED / v.rows().max(1)).clamp(1, shares)];
        let module = module(head_dim, if rotates { k.angles.cols() } else { head_dim }, scales.is_some());
        let args: [&dyn Argument; _] = [
            &q.map(|q| q.x),
            k.x,
            v,
            &q_heads,
            &table.heads(),
            &q.and_then(|q| q.weight),
            &q.map_or(0.0, |q| q.eps),
            &k.weight.filter(|_| rotates),
            &k.eps,
            &rotates.then_some(k.angles),
            indices,
            &table.tokens(),
            &table.k,
            &table.v,
            &scales.as_ref(),
            &LEAST_CACHED_SCALE,
        ];
        // SAFETY: the shapes were validated, and the kernel checks each index.
        unsafe { stream.launch(&module, "store_kv", Grid { blocks, threads: THREADS, shared: 0 }, &args) }
    }
}

/// What was cached is checked through the attention that reads it.
fn case(tokens: usize, [heads, kv_heads, head_dim, rotary]: [usize; 4], normed: bool, is_fp8: bool) -> Case {
    let name = format!(
        "store_kv {tokens} x {heads}/{kv_heads} heads, {rotary} of {head_dim}{}",
        if is_fp8 { ", fp8" } else { "" }
    );
    Case::new(name, ROUNDED, move |harness| {
        let qkv = harness.random(tokens, (heads + 2 * kv_heads) * head_dim)?;
        let [q, k, v] = &qkv.split([heads, kv_heads, kv_heads].map(|count| count * head_dim));
        let angles = &far_angles(harness, tokens, rotary)?;
        let weights = harness.random_as(2, head_dim, Dtype::F32, 0.5)?;
        let [of_q, of_k] = &[0, 1].map(|row| weights.slice_rows(row..row + 1));
        let rotary = |x, weight, eps| Rotary { x, head_dim, weight: normed.then_some(weight), eps, angles, out: x };
        let table = &KvTable::new(tokens + 4, kv_heads, head_dim, is_fp8, &harness.stream)?;
        let indices = &harness.column((6..tokens + 4).rev().chain([NO_ROW as usize, 5]))?;
        harness.measure(StoreKv::new(Some(rotary(q, of_q, 0.1)), rotary(k, of_k, 0.3), v, indices, table))?;

        let run = Run { first: 0, count: 1, position: tokens - 2, base: 5, slot: 0 };
        let runs = &Runs::new(&harness.stream, &harness.arena, &[run])?;
        let width = DecodeAttention::working_width(runs, heads, kv_heads, head_dim);
        let partials = &harness.output_as(1, width, Dtype::F32)?;
        let out = harness.output(1, q.cols())?;
        harness.stream.run(DecodeAttention::over(&q.slice_rows(0..1), table, runs, partials, &out))?;
        Ok(vec![qkv, out])
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![
            case(20, [9, 3, 64, 64], false, false),
            case(2100, [8, 2, 128, 128], true, false),
            case(20, [4, 1, 512, 128], true, false),
            case(20, [9, 3, 64, 64], false, true),
            case(20, [8, 2, 128, 128], true, true),
            case(20, [6, 1, 256, 64], true, true),
            case(20, [4, 2, 128, 96], false, true),
        ],
        benches: vec![case(256, [32, 8, 128, 128], true, true), case(4096, [32, 8, 128, 128], true, true)],
        modules: vec![module(64, 64, false), module(128, 128, true), module(256, 64, true)],
    }
}
