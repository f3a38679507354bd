//! All between an attention layer's two FP8 products, which with many rows is one kernel.

use super::DecodeAttention;
use crate::cuda::{Argument, Grid, Module};
use crate::ops::{QuantiseBounded, Quantised, StoreKv, quantise, store_kv};
use crate::{Dtype, Error, Op, OpCost, Operands, Result, Stream};

/// The most key heads, and the most query heads for each, that one block takes.
const MOST_HEADS: usize = 8;

/// [`StoreKv`], then [`DecodeAttention`] of those queries over that table, then [`QuantiseBounded`] by rows to E4M3. What the
/// queries, the new keys and attention's own output hold afterwards is unspecified.
#[derive(Clone, Copy)]
pub struct FusedDecodeAttention<'a> {
    store: StoreKv<'a>,
    attention: DecodeAttention<'a>,
    out: &'a Quantised,
}

pub(super) fn module([kv_heads, group]: [usize; 2], head_dim: usize, rotary: usize) -> Module {
    let source = concat!(
        include_str!("../runs.cuh"),
        include_str!("../pieces.cuh"),
        include_str!("../quantise/round.cuh"),
        include_str!("../rope/rotation.cuh"),
        include_str!("../store_kv/heads.cuh"),
        include_str!("results.cuh"),
        include_str!("fp8.cuh"),
        include_str!("fused.cu")
    );
    Module::new("fused decode attention", source)
        .define("E5M2", 0)
        .define("FP8", 1)
        .define("HEAD", head_dim)
        .define("VALUE", head_dim)
        .define("ROTARY", rotary)
        .define("GROUP", group)
        .define("THREADS", 32 * kv_heads)
        .define("WIDTH", kv_heads * group * head_dim)
}

impl<'a> FusedDecodeAttention<'a> {
    /// Each token must be stored where its run says that it lies.
    pub fn new(store: StoreKv<'a>, attention: DecodeAttention<'a>, out: &'a Quantised) -> Self {
        Self { store, attention, out }
    }

    fn quantise(&self) -> QuantiseBounded<'a> {
        QuantiseBounded::new(self.attention.out, self.out)
    }

    /// Whether a block for each row fills the GPU, and can take all of its row.
    fn is_one_kernel(&self) -> bool {
        let Self { store, attention, .. } = self;
        let has_single_tokens = attention.runs.longest == 1 && attention.runs.count() == attention.q.rows();
        let fits = attention.scales.is_some() && attention.kv_heads().max(attention.group()) <= MOST_HEADS;
        has_single_tokens && fits && store.has_usual_rope() && attention.splits() == 1
    }
}

impl Op for FusedDecodeAttention<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { store, attention, .. } = self;
        store.validate(dtype)?;
        attention.validate(dtype)?;
        self.quantise().validate(dtype)?;
        let follows = store.q.is_some_and(|q| q.x.is_same_view(attention.q)) && store.table.k.is_same_view(attention.k);
        if follows {
            return Ok(());
        }
        Err(Error::Unsupported("a fused attention takes the queries and the table that it stores".into()))
    }

    fn operands(&self) -> Operands<'_> {
        let DecodeAttention { runs, gate, sinks, partials, out, .. } = self.attention;
        self.store
            .operands()
            .read("runs", &runs.table)
            .read("gate", gate)
            .read("sinks", sinks)
            .write("partials", partials)
            .write("out", out)
            .write("values", &self.out.values)
            .write("scales", &self.out.scales)
    }

    fn cost(&self) -> OpCost {
        let apart = self.store.cost().bytes + self.attention.cost().bytes + self.quantise().cost().bytes;
        let between = 2 * (self.attention.q.bytes() + self.attention.out.bytes()) + self.store.k.x.bytes();
        OpCost::moving(if self.is_one_kernel() { apart - between } else { apart })
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.store.cpu(stream)?;
        self.attention.cpu(stream)?;
        self.quantise().cpu(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { store: StoreKv { q, k, v, indices, table }, attention, out } = *self;
        stream.device().require_fp8()?;
        let Some(q) = q.filter(|_| self.is_one_kernel()) else {
            self.store.cuda(stream)?;
            attention.cuda(stream)?;
            return self.quantise().cuda(stream);
        };
        let args: [&dyn Argument; _] = [
            q.x,
            k.x,
            v,
            &q.weight,
            &q.eps,
            &k.weight,
            &k.eps,
            k.angles,
            indices,
            &table.tokens(),
            &table.k,
            &table.v,
            &table.scales.as_ref(),
            &store_kv::LEAST_CACHED_SCALE,
            &attention.runs.table,
            &attention.reach(),
            &attention.scale,
            &attention.gate,
            &attention.sinks,
            &quantise::LEAST_SCALE,
            &out.values,
            &out.scales,
        ];
        let module = module([table.heads(), attention.group()], table.head_dim, k.angles.cols());
        // SAFETY: the shapes were validated, the runs against them, and the kernel checks each index.
        unsafe { stream.launch(&module, "fused", Grid::line(v.rows(), 32 * table.heads()), &args) }
    }
}
