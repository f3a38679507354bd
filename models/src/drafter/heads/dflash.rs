//! Plain DFlash (arXiv 2602.06036): each slot takes its likeliest token.

use std::sync::Arc;

use dflash_kernels::ops::{Sample, Sampling};

use super::{Architecture, ArchitectureKind, Draft, DraftHead, HeadInput, HeadLoss, HeadPass, Registration};
use crate::drafter::TokenLoss;
use crate::drafter::parameters::ParameterTable;
use crate::{Result, Shape};

pub(super) const REGISTRATION: Registration = Registration {
    name: "dflash",
    class: "DFlashDraftModel",
    other_classes: &[],
    keys: &[],
    top_keys: &[],
    loss: TokenLoss::Ce,
    needs_teacher: false,
    takes_shortlist: true,
    usual: |_, _, _| Arc::new(Dflash),
    read: |_| Ok(Arc::new(Dflash)),
};

#[derive(Debug)]
pub(crate) struct Dflash;

impl Architecture for Dflash {
    fn kind(&self) -> ArchitectureKind {
        ArchitectureKind(&REGISTRATION)
    }

    fn head(&self, _: &mut ParameterTable, _: &Shape) -> Box<dyn DraftHead> {
        Box::new(Self)
    }
}

impl DraftHead for Dflash {
    fn loss<'a>(&'a self, _: HeadInput<'a>, _: HeadPass<'a>) -> Result<Box<dyn HeadLoss + 'a>> {
        Ok(Box::new(Self))
    }

    fn choose(&self, input: HeadInput<'_>, Draft { logits, seeds, out, .. }: Draft<'_>) -> Result<()> {
        input.work.run(Sample { logits, sampling: Sampling::GREEDY, seeds, out })
    }
}

impl HeadLoss for Dflash {
    fn uses_logits(&self) -> bool {
        false
    }
}
