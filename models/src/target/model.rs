//! A target by its files, before any of it is on a device.

use std::sync::{Arc, OnceLock};

use dflash_kernels::{Stream, Tensor};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::loader::{EMBEDDING, HEAD, Loader, Part};
use super::{Mixer, TargetConfig};
use crate::chat::Chat;
use crate::matrix::Matrix;
use crate::shape::token_ids;
use crate::{Checkpoint, Precision, Result, Source};

/// What a plugin says of the target that it runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Foreign {
    /// Its sizes and special tokens, under the keys of a Llama's `config.json`.
    pub sizes: Value,
    /// The embedding's name in its safetensors files.
    pub embedding: String,
    /// The head's, which may be the same.
    pub head: String,
}

/// A target that has not been loaded: its config, and where its weights will come from.
pub struct TargetModel {
    /// Its files.
    pub source: Source,
    /// Its config.
    pub config: TargetConfig,
    /// The seed of random weights, if they stand in for the real ones.
    pub(super) random: Option<u64>,
    /// Set for a target that a plugin runs.
    pub(super) foreign: Option<Foreign>,
    checkpoint: Mutex<Option<Arc<Checkpoint>>>,
    /// The size in bf16 of the layers that are run, which a rehearsal finds and progress is shown against.
    pub(super) planned_bytes: OnceLock<u64>,
}

impl TargetModel {
    /// Reads the config. With a seed in `random`, no other file is needed.
    pub fn open(source: Source, random: Option<u64>) -> Result<Self> {
        Ok(Self::with(TargetConfig::load(&source)?, source, random, None))
    }

    /// A target of which only the embedding and the head are ever loaded.
    pub fn foreign(source: Source, foreign: Foreign) -> Result<Self> {
        let config =
            TargetConfig::from_sizes(&foreign.sizes).map_err(|fault| source.missing(format!("its sizes: {fault}")))?;
        Ok(Self::with(config, source, None, Some(foreign)))
    }

    fn with(config: TargetConfig, source: Source, random: Option<u64>, foreign: Option<Foreign>) -> Self {
        Self { config, source, random, foreign, checkpoint: Mutex::default(), planned_bytes: OnceLock::new() }
    }

    /// What [`TargetModel::open`] and [`TargetModel::foreign`] took besides the files.
    pub fn origin(&self) -> (Option<u64>, Option<&Foreign>) {
        (self.random, self.foreign.as_ref())
    }

    /// What tells it from other models, wherever its files lie. Of its layers the first `layers` count, and their
    /// files are fetched.
    pub fn identity(&self, layers: usize) -> Result<Value> {
        let TargetConfig { shape, rope, rotary_dims, tied, .. } = &self.config;
        let windows =
            self.config.layers.iter().map(|layer| if let Mixer::Attention(window) = layer { *window } else { None });
        let is_used = |name: &str| match name
            .split_once("layers.")
            .and_then(|(_, rest)| rest.split_once('.')?.0.parse::<usize>().ok())
        {
            _ if name.starts_with("mtp.") || name.contains("visual.") => false,
            Some(layer) => layer < layers,
            None => layers > 0 || self.foreign.is_some() || name.ends_with(EMBEDDING) || name.ends_with(HEAD),
        };
        Ok(json!({
            "model's sizes": [shape.hidden, shape.intermediate, shape.heads, shape.kv_heads, shape.head_dim, shape.vocabulary, *rotary_dims, self.config.layers.len()],
            "model's rms_norm_eps": shape.eps.to_string(),
            "model's rope_parameters": rope.to_config()[2].1,
            "model's sliding_window": windows.max().flatten(),
            "model's tie_word_embeddings": tied,
            "model's weights": if self.is_random() { "random".into() } else { self.checkpoint()?.checksum(is_used)? },
        }))
    }

    /// Whether noise stands in for its weights.
    pub fn is_random(&self) -> bool {
        self.random.is_some()
    }

    pub(super) fn checkpoint(&self) -> Result<Arc<Checkpoint>> {
        let mut checkpoint = self.checkpoint.lock();
        Ok(match &*checkpoint {
            Some(checkpoint) => checkpoint.clone(),
            None => checkpoint
                .insert(Arc::new(Checkpoint::open(&self.source)?.with_scale_block(self.config.scale_block)))
                .clone(),
        })
    }

    /// The embedding, which all nodes on a device share.
    pub(crate) fn embedding(&self, stream: &Stream) -> Result<Tensor> {
        Loader::new(self, Precision::Native, stream).embedding()
    }

    /// The weight of the norm before the head.
    pub(crate) fn final_norm(&self, stream: &Stream) -> Result<Tensor> {
        Loader::new(self, Precision::Native, stream).norm("norm.weight".into(), self.config.shape.hidden)
    }

    /// The tokens that end a reply: those of the configs, and those that the chat's turns end with.
    pub fn end_tokens(&self, chat: Option<&Chat>) -> Result<Vec<u32>> {
        let generation = if self.is_random() { None } else { self.source.json("generation_config.json")? };
        let named = token_ids(&generation.unwrap_or_default(), "eos_token_id");
        Ok([&self.config.end_tokens[..], &named, chat.map_or(&[][..], Chat::end_tokens)].concat())
    }

    /// The output head, for gradients to pass through if `backward`. It is the embedding where the config ties them.
    pub(crate) fn head(&self, precision: Precision, backward: bool, stream: &Stream) -> Result<Matrix> {
        let (name, shape) = (if self.config.tied { EMBEDDING } else { HEAD }, &self.config.shape);
        Loader::new(self, precision, stream).matrix(&[Part::whole(name, shape.vocabulary)], shape.hidden, backward)
    }
}
