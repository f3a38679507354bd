//! A target by its files, before any of it is on a device.

use std::collections::HashMap;

use dflash_kernels::{DeviceId, Stream, Tensor};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::chat::Chat;
use crate::keys::token_ids;
use crate::layers::Norm;
use crate::spec::ModelSpec;
use crate::split::Cut;
use crate::weights::{FrozenWeights, Loader, Matrix, Part, TensorNames};
use crate::{Precision, Result, Source};

/// What a plugin says of the target that it runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Foreign {
    /// Its sizes and special tokens, under the keys of a Llama's `config.json`.
    pub sizes: Value,
    /// The embedding's name in its safetensors files.
    pub embedding: String,
    /// The LM head's, which may be the same.
    pub head: String,
}

/// A target that has not been loaded: its spec, and where its weights will come from.
pub struct TargetModel {
    /// Its files.
    pub source: Source,
    /// What its config describes.
    pub spec: ModelSpec,
    /// The spec in its earlier shape.
    #[deprecated(note = "use `spec`; this copy is not read")]
    #[allow(deprecated)]
    pub config: crate::compat::target::TargetConfig,
    pub(crate) weights: FrozenWeights,
    /// Set for a target that a plugin runs.
    foreign: Option<Foreign>,
    /// By the layers that are run and their devices. Replicas on the same ones must be cut alike to share their weights.
    pub(crate) cuts: Mutex<HashMap<(usize, Vec<DeviceId>), Cut>>,
}

impl TargetModel {
    /// Reads the config. With a seed in `random`, no other file is needed.
    pub fn open(source: Source, random: Option<u64>) -> Result<Self> {
        Ok(Self::with(ModelSpec::load(&source)?, source, random, None))
    }

    /// A target of which only the embedding and the LM head are ever loaded.
    pub fn foreign(source: Source, foreign: Foreign) -> Result<Self> {
        let mut spec =
            ModelSpec::from_sizes(&foreign.sizes).map_err(|fault| source.missing(format!("its sizes: {fault}")))?;
        spec.names = TensorNames {
            prefixes: &[""],
            embedding: foreign.embedding.clone(),
            lm_head: vec![foreign.head.clone()],
            ..spec.names
        };
        Ok(Self::with(spec, source, None, Some(foreign)))
    }

    #[allow(deprecated)]
    fn with(spec: ModelSpec, source: Source, random: Option<u64>, foreign: Option<Foreign>) -> Self {
        let weights =
            FrozenWeights::new(source.clone(), random, spec.names.clone(), spec.tied, spec.quantisation.clone());
        Self { config: (&spec).into(), spec, source, weights, foreign, cuts: Mutex::default() }
    }

    /// What [`TargetModel::open`] and [`TargetModel::foreign`] took besides the files.
    pub fn origin(&self) -> (Option<u64>, Option<&Foreign>) {
        (self.weights.random, self.foreign.as_ref())
    }

    /// What tells it from other models, wherever its files lie. Of its layers the first `layers` count, and their
    /// files are fetched.
    pub fn identity(&self, layers: usize) -> Result<Value> {
        let TensorNames { embedding, lm_head, is_unused, .. } = &self.spec.names;
        let layer_of = |name: &str| name.split_once("layers.")?.1.split_once('.')?.0.parse::<usize>().ok();
        let is_used = |name: &str| match layer_of(name) {
            _ if is_unused(name) => false,
            Some(layer) => layer < layers,
            None => layers > 0 || self.foreign.is_some() || name.ends_with(embedding) || name.ends_with(&lm_head[0]),
        };
        let weights = if self.is_random() { "random".into() } else { self.weights.checkpoint()?.checksum(is_used)? };
        let entries = self.spec.identity.clone().into_iter().chain([("weights".into(), weights.into())]);
        Ok(entries.map(|(key, value)| (format!("model's {key}"), value)).collect::<Map<_, _>>().into())
    }

    /// Whether noise stands in for its weights.
    pub fn is_random(&self) -> bool {
        self.weights.random.is_some()
    }

    /// Whether some of its matrices can stay in 4 bits. An adapter is merged into expanded ones.
    pub(crate) fn has_4bit(&self) -> Result<bool> {
        Ok(self.spec.quantisation.four_bit.is_some() && !self.source.is_adapter()?)
    }

    /// The tokens that end a reply: those of the configs, and those that the chat's turns end with.
    pub fn end_tokens(&self, chat: Option<&Chat>) -> Result<Vec<u32>> {
        let generation = if self.is_random() { None } else { self.source.json("generation_config.json")? };
        let named = token_ids(&generation.unwrap_or_default(), "eos_token_id");
        Ok([&self.spec.tokens.end[..], &named, chat.map_or(&[][..], Chat::end_tokens)].concat())
    }

    /// The embedding, which all nodes on a device share.
    pub(crate) fn embedding(&self, loader: &Loader<'_>) -> Result<Tensor> {
        loader.table(&self.spec.names.embedding, (self.spec.vocabulary, self.spec.hidden))
    }

    /// The norm before the LM head.
    pub(crate) fn final_norm(&self, stream: &Stream) -> Result<Norm> {
        self.spec.final_norm.load(&self.weights.loader(Precision::Native, stream))
    }

    /// The LM head, without the logit scale, and for gradients to pass through if `backward`.
    pub(crate) fn lm_head(&self, precision: Precision, backward: bool, stream: &Stream) -> Result<Matrix> {
        let ModelSpec { hidden, vocabulary, tied, names, .. } = &self.spec;
        let is_tied = *tied && (self.is_random() || stream.is_dry_run() || !self.weights.has_own_lm_head()?);
        let name = if is_tied { &names.embedding } else { &names.lm_head[0] };
        self.weights.loader(precision, stream).matrix(&[Part::whole(name, *vocabulary)], *hidden, 1.0, backward)
    }
}
