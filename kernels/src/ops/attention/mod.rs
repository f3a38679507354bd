//! Grouped-query attention in which each query sees its own [`Span`] of keys. That covers a target's causal and
//! windowed attention over packed rows, and the drafter's anchored attention. No score matrix exists in memory.

mod cases;
mod cpu;
mod cuda;
mod gradient;
mod int8;
mod into_rotary;
mod jobs;
mod rotated;
mod visibility;

pub(super) use cases::suite;
pub use into_rotary::AttentionIntoRotaryBackward;
pub use rotated::RotaryIntoAttention;
use rotated::Unready;
pub use visibility::{Span, Visibility};

use crate::{Dtype, Error, Op, OpCost, Operands, Result, Stream, Tensor};

/// The share of a plain product's rate that the kernels reach.
const EFFICIENCY: f64 = 0.75;
/// The same for the backward pass's five products.
const BACKWARD_EFFICIENCY: f64 = 0.6;
/// The same for the forward pass with heads above 256, whose scores are computed once for each slice of the values.
const WIDE_EFFICIENCY: f64 = 0.3;
/// The most value dimensions whose sums fit a warp's registers.
pub(super) const WIDEST_SLICE: usize = 256;

/// `out = softmax(scale q kᵀ) v` per head, over the visible keys.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct FlashAttention<'a> {
    /// A row per query, heads side by side.
    pub q: &'a Tensor,
    /// A row per key; each head serves a group of neighbouring query heads.
    pub k: &'a Tensor,
    /// As many heads as `k`, which may be narrower.
    pub v: &'a Tensor,
    /// Dimensions in a head of `q` and `k`.
    pub head_dim: usize,
    /// What multiplies the scores.
    pub scale: f32,
    /// What each query sees.
    pub visibility: &'a Visibility,
    /// Like `out`; its sigmoid multiplies the result.
    pub gate: Option<&'a Tensor>,
    /// One f32 row: for each head a further logit of the softmax, which has no value.
    pub sinks: Option<&'a Tensor>,
    /// A row per query.
    pub out: &'a Tensor,
    /// Saved for the backward pass: f32, a row per key head and a column per query and head of the group.
    pub logsumexps: Option<&'a Tensor>,
    /// Whether the scores come from queries and keys in INT8, and in the backward pass the gradient of the
    /// probabilities from `d_out` and values in INT8. That is faster only where there is no `wgmma`.
    pub is_int8: bool,
    /// A GPU's working memory for keys in INT8. Without it, each run allocates its own.
    pub packed: Option<&'a Tensor>,
}

/// The gradients of an ungated [`FlashAttention`] with blocks.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct FlashAttentionBackward<'a> {
    /// The forward pass as it was run, with its `logsumexps`.
    pub forward: FlashAttention<'a>,
    /// The gradient of its output.
    pub d_out: &'a Tensor,
    /// Working memory like `logsumexps`.
    pub offsets: &'a Tensor,
    /// Receives the queries' gradient.
    pub d_q: &'a Tensor,
    /// Receives the keys' gradient.
    pub d_k: &'a Tensor,
    /// Receives the values' gradient.
    pub d_v: &'a Tensor,
    /// Working memory for a GPU's sums. Without it, each run allocates its own.
    pub sums: Option<&'a Tensor>,
}

impl<'a> FlashAttentionBackward<'a> {
    /// Writes the gradients of queries, keys and values, given that of the output.
    pub fn new(
        forward: FlashAttention<'a>,
        d_out: &'a Tensor,
        offsets: &'a Tensor,
        [d_q, d_k, d_v]: [&'a Tensor; 3],
    ) -> Self {
        Self { forward, d_out, offsets, d_q, d_k, d_v, sums: None }
    }

    /// The length of the f32 row that [`FlashAttentionBackward::with_sums`] takes.
    pub fn sums_length(&self) -> usize {
        jobs::parts(&self.forward).iter().sum()
    }

    /// Gives it working memory.
    pub fn with_sums(self, sums: Option<&'a Tensor>) -> Self {
        Self { sums, ..self }
    }
}

impl<'a> FlashAttention<'a> {
    /// Attention with the scale `head_dim^-0.5`, no gate, and nothing saved for a backward pass.
    pub fn new([q, k, v]: [&'a Tensor; 3], head_dim: usize, visibility: &'a Visibility, out: &'a Tensor) -> Self {
        let scale = (head_dim as f32).sqrt().recip();
        Self {
            q,
            k,
            v,
            head_dim,
            scale,
            visibility,
            gate: None,
            sinks: None,
            out,
            logsumexps: None,
            is_int8: false,
            packed: None,
        }
    }

    /// Sets the scale.
    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Sets the gate.
    pub fn gated(self, gate: Option<&'a Tensor>) -> Self {
        Self { gate, ..self }
    }

    /// Sets the sinks.
    pub fn with_sinks(self, sinks: Option<&'a Tensor>) -> Self {
        Self { sinks, ..self }
    }

    /// Saves what the backward pass needs.
    pub fn saving(self, logsumexps: &'a Tensor) -> Self {
        Self { logsumexps: Some(logsumexps), ..self }
    }

    /// Sets whether it is in INT8, which it only is if its heads allow that.
    pub fn in_int8(self, is_wanted: bool) -> Self {
        Self { is_int8: is_wanted && self.fits_int8(), ..self }
    }

    /// The length of the f32 row that [`FlashAttention::with_packed`] takes.
    pub fn packed_length(&self) -> usize {
        int8::packed_length(self.k, self.head_dim)
    }

    /// Gives it working memory.
    pub fn with_packed(self, packed: Option<&'a Tensor>) -> Self {
        Self { packed, ..self }
    }

    fn fits_int8(&self) -> bool {
        int8::HEADS.contains(&self.head_dim) && self.v.cols() == self.k.cols()
    }

    /// Adds all but the queries and keys.
    fn other_operands(&self, operands: Operands<'a>) -> Operands<'a> {
        operands
            .read("v", self.v)
            .read("visibility", &self.visibility.spans)
            .read("gate", self.gate)
            .read("sinks", self.sinks)
            .write("out", self.out)
            .write("logsumexps", self.logsumexps)
            .write("packed", self.packed)
    }

    /// Those of one product over the visible pairs of a query and a key.
    fn product_flops(&self) -> usize {
        2 * self.visibility.pairs * self.q.cols()
    }

    fn value_dim(&self) -> usize {
        self.v.cols() / (self.k.cols() / self.head_dim)
    }

    fn group(&self) -> usize {
        self.q.cols() / self.k.cols()
    }

    fn expect_numbers(&self, name: &'static str, tensor: &Tensor) -> Result<()> {
        tensor.expect(name, self.k.cols() / self.head_dim, self.q.rows() * self.group(), Dtype::F32)
    }
}

/// Refuses values, a gate, sinks or an output that do not go with these queries and keys.
pub(super) fn expect_outputs(
    [q, k, v]: [&Tensor; 3],
    head_dim: usize,
    gate: Option<&Tensor>,
    sinks: Option<&Tensor>,
    out: &Tensor,
) -> Result<()> {
    v.expect("the values", k.rows(), v.cols().next_multiple_of(k.cols() / head_dim), k.dtype())?;
    out.expect("attention's output", q.rows(), q.cols() / k.cols() * v.cols(), q.dtype())?;
    gate.map_or(Ok(()), |gate| gate.expect_like("attention's gate", out))?;
    sinks.map_or(Ok(()), |sinks| sinks.expect("attention's sinks", 1, q.cols() / head_dim, Dtype::F32))
}

/// Refuses heads that the CUDA kernels are not written for.
pub(super) fn require_heads(head_dim: usize, value_dim: usize) -> Result<()> {
    super::require_head("head_dim", value_dim, &[64, 128, 256, 512])?;
    // Latent attention's keys have a rotary part besides.
    super::require_head("a head of the keys", head_dim, &[value_dim, value_dim + 64])
}

impl Op for FlashAttention<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { q, k, v, head_dim, visibility, gate, sinks, out, logsumexps, .. } = *self;
        k.expect("the keys", visibility.keys, k.cols().next_multiple_of(head_dim), dtype)?;
        q.expect("the queries", visibility.spans.rows(), q.cols().next_multiple_of(k.cols()), dtype)?;
        expect_outputs([q, k, v], head_dim, gate, sinks, out)?;
        if self.is_int8 && !self.fits_int8() {
            return Err(Error::Unsupported(format!("attention in INT8 takes heads of {:?}", int8::HEADS)));
        }
        self.packed.iter().try_for_each(|all| all.expect("the packed keys", 1, self.packed_length(), Dtype::F32))?;
        logsumexps.map_or(Ok(()), |logsumexps| self.expect_numbers("attention's logsumexps", logsumexps))
    }

    fn operands(&self) -> Operands<'_> {
        self.other_operands(Operands::default().read("q", self.q).read("k", self.k))
    }

    fn cost(&self) -> OpCost {
        let of_values = 2 * self.visibility.pairs * self.out.cols();
        let efficiency = if self.head_dim > 256 { WIDE_EFFICIENCY } else { EFFICIENCY };
        OpCost::moving(self.operands().bytes()).multiplying(self.product_flops() + of_values, efficiency)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        cpu::with_rounded(self, stream, |op| stream.threads(|| cpu::forward(op)))
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        cuda::forward(self, Unready::default(), stream)
    }
}

impl Op for FlashAttentionBackward<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let forward = &self.forward;
        if forward.gate.or(forward.sinks).is_some() || forward.logsumexps.is_none() {
            return Err(Error::Unsupported("attention's backward pass takes logsumexps, and no gate or sinks".into()));
        }
        forward.validate(dtype)?;
        forward.v.expect_like("the values", forward.k)?;
        forward.expect_numbers("attention's offsets", self.offsets)?;
        self.sums.iter().try_for_each(|sums| sums.expect("attention's sums", 1, self.sums_length(), Dtype::F32))?;
        self.d_out.expect_like("the gradient of attention's output", forward.q)?;
        self.d_q.expect_like("the queries' gradient", forward.q)?;
        self.d_k.expect_like("the keys' gradient", forward.k)?;
        self.d_v.expect_like("the values' gradient", forward.k)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("q", self.forward.q)
            .read("k", self.forward.k)
            .read("v", self.forward.v)
            .read("visibility", &self.forward.visibility.spans)
            .read("out", self.forward.out)
            .read("logsumexps", self.forward.logsumexps)
            .read("d_out", self.d_out)
            .write("offsets", self.offsets)
            .write("d_q", self.d_q)
            .write("d_k", self.d_k)
            .write("d_v", self.d_v)
            .write("sums", self.sums)
    }

    fn cost(&self) -> OpCost {
        OpCost::moving(self.operands().bytes()).multiplying(5 * self.forward.product_flops(), BACKWARD_EFFICIENCY)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        cpu::backward(self, stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        gradient::launch(self, stream)
    }
}
