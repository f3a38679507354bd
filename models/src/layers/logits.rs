//! From a target's final hidden state to its own logits. A drafter's take the LM head alone, as in the servers.

use dflash_kernels::Tensor;
use dflash_kernels::ops::SoftCap;

use crate::Result;
use crate::weights::Matrix;
use crate::workspace::Workspace;

#[derive(Clone, Copy, Debug)]
pub(crate) struct LogitsSpec {
    /// What multiplies them.
    pub(crate) scale: f32,
    /// The soft cap on their size.
    pub(crate) cap: Option<f32>,
}

impl LogitsSpec {
    /// The logits of normalised states, which are overwritten.
    pub(crate) fn compute(self, states: &Tensor, lm_head: &Matrix, work: Workspace<'_>) -> Result<Tensor> {
        work.scale(states, self.scale)?;
        let logits = work.take(states.rows(), lm_head.outputs())?;
        work.linear(states, lm_head, None, &logits)?;
        self.cap.iter().try_for_each(|&cap| work.run(SoftCap::new(&logits, cap))).map(|()| logits)
    }
}
