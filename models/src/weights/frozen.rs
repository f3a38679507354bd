//! Where a target's frozen weights come from, and the names under which its files hold them.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use dflash_kernels::Stream;
use dflash_kernels::ops::FourBit;
use parking_lot::Mutex;

use super::adapter::Adapter;
use super::{Checkpoint, Form, Loader, Precision, Quantisation};
use crate::{Result, Source};

/// Where a checkpoint keeps the tensors that no layer owns.
#[derive(Clone, Debug)]
pub(crate) struct TensorNames {
    /// What may stand before the names of the embedding and the layers, the usual one last.
    pub(crate) prefixes: &'static [&'static str],
    pub(crate) embedding: String,
    /// The whole names that the LM head may have, the usual one first.
    pub(crate) lm_head: Vec<String>,
    /// Whether a tensor is no part of the language model, as a vision tower's.
    pub(crate) is_unused: fn(&str) -> bool,
}

/// Where a target's weights come from.
pub(crate) struct FrozenWeights {
    pub(super) source: Source,
    /// The seed of random weights, if they stand in for the real ones.
    pub(crate) random: Option<u64>,
    names: TensorNames,
    is_tied: bool,
    quantisation: Quantisation,
    checkpoint: Mutex<Option<Arc<Checkpoint>>>,
    /// The size in bf16 of each range of layers, which a dry run finds and progress is shown against.
    planned_bytes: Mutex<HashMap<Range<usize>, u64>>,
}

impl FrozenWeights {
    pub(crate) fn new(
        source: Source,
        random: Option<u64>,
        names: TensorNames,
        is_tied: bool,
        quantisation: Quantisation,
    ) -> Self {
        Self {
            source,
            random,
            names,
            is_tied,
            quantisation,
            checkpoint: Mutex::default(),
            planned_bytes: Mutex::default(),
        }
    }

    /// Its files, opened on first use.
    pub(crate) fn checkpoint(&self) -> Result<Arc<Checkpoint>> {
        let mut slot = self.checkpoint.lock();
        if let Some(checkpoint) = &*slot {
            return Ok(checkpoint.clone());
        }
        let mut checkpoint = Checkpoint::open(&self.source)?;
        checkpoint.quantisation = self.quantisation.clone();
        let modules: HashSet<_> = checkpoint.names().filter_map(|name| Some(name.rsplit_once('.')?.0)).collect();
        checkpoint.adapter = Adapter::open(&self.source, |name| self.adapted_name(&checkpoint, &modules, name))?;
        Ok(slot.insert(Arc::new(checkpoint)).clone())
    }

    /// Whether an LM head is stored that differs from the embedding. transformers then uses it, though the config ties them.
    pub(crate) fn has_own_lm_head(&self) -> Result<bool> {
        let checkpoint = self.checkpoint()?;
        let Ok(head) = self.stored_name(&checkpoint, &self.names.lm_head[0]) else { return Ok(false) };
        let embedding = checkpoint.find(&self.stored_name(&checkpoint, &self.names.embedding)?)?;
        Ok(checkpoint.find(&head)?.zip(embedding).is_none_or(|(head, embedding)| head.bytes() != embedding.bytes()))
    }

    pub(crate) fn loader<'a>(&'a self, precision: Precision, stream: &'a Stream) -> Loader<'a> {
        Loader { weights: self, precision, keeps_4bit: false, stream, bytes: None }
    }

    /// The 4-bit format that the config gives a layer's tensor.
    pub(super) fn declared_format(&self, name: &str) -> Option<FourBit> {
        self.quantisation.four_bit.as_ref()?.format_of(name, self.names.prefixes)
    }

    /// Calls `load` with a loader for these layers, which reports its progress.
    pub(crate) fn with_progress<T>(
        &self,
        layers: Range<usize>,
        Form { precision, keeps_4bit }: Form,
        stream: &Stream,
        load: impl FnOnce(&Loader<'_>) -> Result<T>,
    ) -> Result<T> {
        let bytes = Cell::new(0);
        let total = self.planned_bytes.lock().get(&layers).copied();
        let loaded = load(&Loader { bytes: Some((&bytes, total)), keeps_4bit, ..self.loader(precision, stream) })?;
        self.planned_bytes.lock().insert(layers, bytes.get());
        Ok(loaded)
    }

    /// The stored name of a tensor that an adapter names as transformers does, among the checkpoint's `modules`.
    fn adapted_name(
        &self,
        checkpoint: &Checkpoint,
        modules: &HashSet<&str>,
        name: &str,
    ) -> Result<Option<String>, String> {
        let TensorNames { prefixes, embedding, lm_head, is_unused } = &self.names;
        if is_unused(name) {
            return Ok(None);
        }
        let bare = prefixes.iter().filter_map(|prefix| name.strip_prefix(prefix)).min_by_key(|rest| rest.len());
        let bare = if lm_head.iter().any(|head| head == name) { &lm_head[0] } else { bare.unwrap_or(name) };
        if self.is_tied && (bare == embedding || bare == lm_head[0]) {
            return Err(
                "changes the embedding or the LM head, which the model ties; merge the adapter with PEFT".into()
            );
        }
        let stored = self.stored_name(checkpoint, bare).map_err(|error| error.to_string())?;
        match stored.rsplit_once('.').is_some_and(|(module, _)| modules.contains(module)) {
            true => Ok(Some(stored)),
            false => Err(format!("has no {stored} in the base to go to; is it that model's adapter?")),
        }
    }

    pub(super) fn stored_name(&self, checkpoint: &Checkpoint, name: &str) -> Result<String> {
        let TensorNames { prefixes, embedding, lm_head, .. } = &self.names;
        if name == lm_head[0] {
            let reason = format!(
                "the tensor {name} is missing, and config.json does not set tie_word_embeddings; set it if the LM head \
                 is the embedding"
            );
            return lm_head
                .iter()
                .find(|name| checkpoint.has_matrix(name))
                .cloned()
                .ok_or_else(|| self.source.missing(reason));
        }
        let prefix = prefixes.iter().find(|prefix| checkpoint.has_matrix(&format!("{prefix}{embedding}")));
        Ok(format!("{}{name}", prefix.or(prefixes.last()).unwrap_or(&"")))
    }
}
