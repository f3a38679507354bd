//! All that defines a drafter but its weights, and its defaults for a target.

use std::sync::Arc;

use dflash_kernels::Dtype;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::backbone::{Backbone, Mask};
use super::blocks::LARGEST_BLOCK;
use super::heads::{Architecture, ArchitectureKind, Dflash, DraftHead};
use super::parameters::ParameterTable;
use crate::keys::MOST_LAYERS;
use crate::spec::ModelSpec;
use crate::{Checkpoint, Error, Result, Rope, Shape};

/// The window of sliding layers for which neither the user nor the target's family gives one.
const USUAL_WINDOW: usize = 2048;

/// What a layer's slots see of the context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LayerType {
    /// All before the anchor, and the whole block.
    FullAttention,
    /// A window of it, and the block up to the slot itself.
    SlidingAttention,
}

/// The settings that a user may give in place of the defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[allow(missing_docs)]
#[non_exhaustive]
pub struct DrafterOverrides {
    pub architecture: Option<ArchitectureKind>,
    pub layers: Option<usize>,
    pub layer_types: Option<Vec<LayerType>>,
    pub sliding_window: Option<usize>,
    pub heads: Option<usize>,
    pub kv_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub intermediate_size: Option<usize>,
    pub mask_token_id: Option<u32>,
}

/// All that defines a drafter but its weights.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DrafterSpec {
    /// The sizes.
    pub shape: Shape,
    /// Each layer's type.
    pub layer_types: Vec<LayerType>,
    /// The sliding layers' window; `None` if there are none.
    pub sliding_window: Option<usize>,
    /// If set, whether every layer's slots see only earlier slots, whatever its type.
    pub is_causal: Option<bool>,
    /// Slots in a block, the anchor included.
    pub block_size: usize,
    /// The target's layers whose outputs are the features.
    pub taps: Vec<usize>,
    /// How many layers the target has.
    pub target_layers: usize,
    /// The token in the slots after the anchor.
    pub mask_token: u32,
    /// The RoPE base and scaling.
    pub rope: Rope,
    pub(crate) architecture: Arc<dyn Architecture>,
}

/// A drafter's parameters, and the parts that use them.
pub(super) struct Structure {
    pub(super) table: ParameterTable,
    pub(super) backbone: Backbone,
    pub(super) head: Box<dyn DraftHead>,
}

impl DrafterSpec {
    /// A new drafter for a target. `mask_token` stands unless the overrides name another.
    pub fn for_target(
        target: &ModelSpec,
        taps: &[usize],
        block_size: usize,
        mask_token: u32,
        given: &DrafterOverrides,
    ) -> Result<Self> {
        let usual = &target.drafter;
        let layers = given.layers.or(given.layer_types.as_ref().map(Vec::len)).unwrap_or(5);
        // A window without layer types would do nothing, so it makes all layers slide but the last.
        let window = given.sliding_window.or(usual.sliding_window);
        let slides = |layer| window.is_some() && layer + 1 < layers;
        let usual_type = |layer| if slides(layer) { LayerType::SlidingAttention } else { LayerType::FullAttention };
        let layer_types = given.layer_types.clone().unwrap_or_else(|| (0..layers).map(usual_type).collect());
        if layer_types.len() != layers {
            return Err(Error::Settings(format!("layer_types has {} entries for {layers} layers", layer_types.len())));
        }
        let spec = Self {
            shape: Shape {
                heads: given.heads.unwrap_or(usual.shape.heads),
                kv_heads: given.kv_heads.unwrap_or(usual.shape.kv_heads),
                head_dim: given.head_dim.unwrap_or(usual.shape.head_dim),
                intermediate: given.intermediate_size.unwrap_or(usual.shape.intermediate),
                ..usual.shape
            },
            sliding_window: layer_types.contains(&LayerType::SlidingAttention).then(|| window.unwrap_or(USUAL_WINDOW)),
            layer_types,
            is_causal: None,
            block_size,
            taps: taps.into(),
            target_layers: target.layer_count(),
            mask_token: given.mask_token_id.unwrap_or(mask_token),
            rope: usual.rope.clone(),
            architecture: Arc::new(Dflash),
        };
        spec.grown(given.architecture, false)
    }

    /// The same drafter, with the parts of another architecture if one is asked for and it is plain.
    pub fn grown_to(self, architecture: Option<ArchitectureKind>) -> Result<Self> {
        self.grown(architecture, true)
    }

    fn grown(mut self, architecture: Option<ArchitectureKind>, is_trained: bool) -> Result<Self> {
        if let Some(kind) = architecture.filter(|_| self.architecture() == ArchitectureKind::PLAIN) {
            self.architecture = kind.with_usual_sizes(&self.shape, self.block_size, is_trained);
        }
        self.check().map_err(Error::Settings).map(|()| self)
    }

    /// The same drafter with blocks of another size, and the same weights.
    pub fn with_block_size(self, block_size: usize) -> Result<Self> {
        Self { block_size, ..self }.grown_to(None)
    }

    /// The same for training, whose export must have the weights of that block size.
    pub fn with_block_size_to_train(self, block_size: usize) -> Result<Self> {
        if self.architecture.weights_fix_block_size() && block_size != self.block_size {
            return Err(Error::Settings(format!(
                "this {:?} drafter has weights for blocks of {}, so it cannot be trained at a block_size of {block_size}",
                self.architecture(),
                self.block_size
            )));
        }
        self.with_block_size(block_size)
    }

    /// Which kind of drafter it is.
    pub fn architecture(&self) -> ArchitectureKind {
        self.architecture.kind()
    }

    /// The tokens that one block drafts.
    pub fn drafted_tokens(&self) -> usize {
        self.block_size - usize::from(!self.architecture.drafts_from_anchor())
    }

    /// The name of the servers' method of speculative decoding that takes it, in lower case.
    pub fn serving_method(&self) -> &'static str {
        self.architecture.method()
    }

    /// The width of a token's taps.
    pub(crate) fn feature_width(&self) -> usize {
        self.taps.len() * self.shape.hidden
    }

    /// The overrides that would give this drafter.
    pub fn as_overrides(&self) -> DrafterOverrides {
        DrafterOverrides {
            architecture: Some(self.architecture()),
            layers: Some(self.layer_types.len()),
            layer_types: Some(self.layer_types.clone()),
            sliding_window: self.sliding_window,
            heads: Some(self.shape.heads),
            kv_heads: Some(self.shape.kv_heads),
            head_dim: Some(self.shape.head_dim),
            intermediate_size: Some(self.shape.intermediate),
            mask_token_id: Some(self.mask_token),
        }
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let Self { block_size, sliding_window, .. } = *self;
        if !(1..=MOST_LAYERS).contains(&self.layer_types.len()) || !(2..=LARGEST_BLOCK).contains(&block_size) {
            return Err(format!(
                "a drafter has 1 to {MOST_LAYERS} layers and blocks of 2 to {LARGEST_BLOCK}, not {} and {block_size}",
                self.layer_types.len()
            ));
        }
        match sliding_window {
            Some(window) if window < block_size => {
                Err(format!("sliding_window {window} must be at least the block size {block_size}"))
            }
            _ => self.shape.check().and(self.architecture.check(&self.shape, block_size)),
        }
    }

    /// Refuses a drafter that was made for another target, naming both sizes.
    pub(crate) fn check_fits(&self, target: &ModelSpec) -> Result<()> {
        let pairs = [
            ("hidden size", self.shape.hidden, target.hidden),
            ("vocabulary", self.shape.vocabulary, target.vocabulary),
            ("number of target layers", self.target_layers, target.layer_count()),
        ];
        match pairs.into_iter().find(|(_, ours, theirs)| ours != theirs) {
            Some((what, ours, theirs)) => {
                Err(Error::Settings(format!("the drafter's {what} is {ours}, but the target's is {theirs}")))
            }
            None => Ok(()),
        }
    }

    pub(super) fn structure(&self) -> Structure {
        let mask = |layer_type: &LayerType| {
            let window = self.sliding_window.filter(|_| *layer_type == LayerType::SlidingAttention);
            Mask { window, causal: self.is_causal.unwrap_or(window.is_some()) }
        };
        let mut table = ParameterTable::default();
        let masks = self.layer_types.iter().map(mask);
        let backbone = Backbone::declare(&mut table, self.shape, self.taps.len(), masks, |table, module| {
            self.architecture.sublayer(table, module, &self.shape)
        });
        let head = self.architecture.head(&mut table, &self.shape);
        Structure { table, backbone, head }
    }

    /// The names and shapes of its tensors.
    pub(crate) fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        self.structure().table.iter().map(|parameter| (parameter.name.clone(), parameter.shape.clone())).collect()
    }

    /// The name of one of its tensors in a file, which another trainer may have written.
    pub(super) fn stored_name(&self, tensor: &str, file: &Checkpoint) -> String {
        self.architecture
            .other_name(tensor)
            .filter(|other| !file.has(tensor) && file.has(other))
            .unwrap_or(tensor.into())
    }

    /// The number of its weights.
    pub fn parameter_count(&self) -> usize {
        self.tensors().iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()
    }

    /// The bytes of KV cache for each token.
    pub(crate) fn cache_bytes(&self, dtype: Dtype) -> usize {
        let context = if self.architecture.reads_context() { dtype.bytes(1, self.shape.hidden) } else { 0 };
        context + self.layer_types.len() * dtype.bytes(1, 2 * self.shape.attention_widths().1)
    }
}
