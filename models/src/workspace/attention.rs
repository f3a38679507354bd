//! Attention over whole rows, with the working memory that a GPU needs for it.

use dflash_kernels::Dtype;
use dflash_kernels::ops::{
    AttentionIntoRotaryBackward, FlashAttention, FlashAttentionBackward, Rotary, RotaryBackward, RotaryIntoAttention,
    WithScales,
};

use super::{Output, Workspace};
use crate::{Precision, Result};

impl Workspace<'_> {
    /// Whether attention between products in this precision is in INT8. Only GPUs other than Hopper gain by that.
    pub(crate) fn attends_in_int8(self, precision: Precision) -> bool {
        precision == Precision::Fp8 && self.stream.device().is_portable_gpu()
    }

    fn with_room(self, op: FlashAttention<'_>, run: impl FnOnce(FlashAttention<'_>) -> Result<()>) -> Result<()> {
        self.scope(|| {
            let packed = op.is_int8.then(|| self.take_as(1, op.packed_length(), Dtype::F32)).transpose()?;
            run(op.with_packed(packed.as_ref()))
        })
    }

    pub(crate) fn attend(self, op: FlashAttention<'_>) -> Result<()> {
        self.with_room(op, |op| self.run(op))
    }

    /// The same after RoPE of its queries and keys, which with its values are these `outputs` of one product.
    pub(crate) fn rotate_and_attend(
        self,
        rotaries: [Rotary<'_>; 2],
        op: FlashAttention<'_>,
        outputs: [&Output; 3],
    ) -> Result<()> {
        self.with_room(op, |op| {
            let Some(fused) = RotaryIntoAttention::new(rotaries, op) else {
                outputs.iter().zip(rotaries).try_for_each(|(output, rotary)| output.read_by(rotary, self))?;
                return outputs[2].rescale(self).and_then(|()| self.run(op));
            };
            match outputs.map(|output| output.scales.as_ref()) {
                [Some(q), Some(k), Some(v)] => self.run(WithScales::new(fused, [q, k, v])),
                _ => self.run(fused),
            }
        })
    }

    /// Attention's backward pass, then those of RoPE for its queries and keys, whose inputs are these `outputs`.
    pub(crate) fn attend_and_rotate_backward(
        self,
        op: FlashAttentionBackward<'_>,
        [of_queries, of_keys]: [RotaryBackward<'_>; 2],
        [queries, keys]: &[Output; 2],
    ) -> Result<()> {
        self.scope(|| {
            let sums = self.stream.device().is_gpu().then(|| self.take_as(1, op.sums_length(), Dtype::F32));
            let sums = sums.transpose()?;
            let op = op.with_sums(sums.as_ref());
            match AttentionIntoRotaryBackward::new(op, of_queries) {
                Some(fused) => queries.read_by(fused, self),
                None => self.run(op).and_then(|()| queries.read_by(of_queries, self)),
            }?;
            keys.read_by(of_keys, self)
        })
    }
}
