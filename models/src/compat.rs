//! Earlier names and shapes of public items, as thin wrappers. The crate itself only fills `TargetModel::config`.
#![allow(deprecated, missing_docs)]

pub(crate) mod target {
    use dflash_kernels::{Cost, Dtype, Stream};
    use serde_json::Value;

    use crate::families::{Biases, Decoder};
    use crate::layers::{DeltaShape, FeedForwardSpec, LinearSpec, MixerSpec, RopeSpec};
    use crate::spec::SpecialTokens;
    use crate::target::{ModelSpec, Tapped, Target, TargetModel};
    use crate::weights::Quantisation;
    use crate::{Precision, Result, Rope, Shape, Source};

    #[deprecated(note = "ask `ModelSpec` for what differs between families")]
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Family {
        Llama,
        Mistral,
        Qwen2,
        Qwen3,
        Qwen35,
        Other,
    }

    const FAMILIES: [(&str, Family); 6] = [
        ("llama", Family::Llama),
        ("mistral", Family::Mistral),
        ("qwen2", Family::Qwen2),
        ("qwen3", Family::Qwen3),
        ("qwen3_5", Family::Qwen35),
        ("qwen3_5_text", Family::Qwen35),
    ];

    #[deprecated(note = "use `ModelSpec`")]
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Mixer {
        Attention(Option<usize>),
        Delta(DeltaShape),
    }

    #[deprecated(note = "use `ModelSpec`")]
    #[derive(Clone, Debug)]
    pub struct TargetConfig {
        pub family: Family,
        pub shape: Shape,
        pub layers: Vec<Mixer>,
        pub rope: Rope,
        pub rotary_dims: usize,
        pub tied: bool,
        pub qkv_bias: bool,
        pub output_bias: bool,
        pub mlp_bias: bool,
        pub scale_block: Option<[usize; 2]>,
        pub start_tokens: Vec<u32>,
        pub end_tokens: Vec<u32>,
        pub padding_tokens: Vec<u32>,
    }

    impl From<&ModelSpec> for TargetConfig {
        fn from(spec: &ModelSpec) -> Self {
            let mixers = || spec.layers.iter().map(|layer| &layer.mixer);
            let attention =
                mixers().find_map(|mixer| if let MixerSpec::Attention(of) = mixer { Some(of) } else { None });
            let mixer = |mixer: &MixerSpec| match mixer {
                MixerSpec::Attention(attention) => Mixer::Attention(attention.window),
                MixerSpec::LatentAttention(_) => Mixer::Attention(None),
                MixerSpec::GatedDelta(delta) => Mixer::Delta(delta.shape),
            };
            let has_bias = |linear: &LinearSpec| !linear.biases.is_empty();
            let usual = spec.drafter.shape;
            Self {
                family: FAMILIES.iter().find(|(name, _)| *name == spec.model_type).map_or(Family::Other, |of| of.1),
                shape: attention.map_or(usual, |of| Shape {
                    heads: of.heads,
                    kv_heads: of.kv_heads,
                    head_dim: of.head_dim,
                    ..usual
                }),
                layers: mixers().map(mixer).collect(),
                rope: attention.map_or(&spec.drafter.rope, |of| &of.rope.rope).clone(),
                rotary_dims: attention.map_or(usual.head_dim, |of| of.rope.dims),
                tied: spec.tied,
                qkv_bias: attention.is_some_and(|of| has_bias(&of.qkv)),
                output_bias: attention.is_some_and(|of| has_bias(&of.output)),
                mlp_bias: matches!(&spec.layers[0].feed_forward, FeedForwardSpec::Mlp(mlp) if has_bias(&mlp.down)),
                scale_block: spec.quantisation.block,
                start_tokens: spec.tokens.start.clone(),
                end_tokens: spec.tokens.end.clone(),
                padding_tokens: spec.tokens.padding.clone(),
            }
        }
    }

    /// The result has the target's sizes, tokens and drafter defaults. It cannot be run.
    impl From<&TargetConfig> for ModelSpec {
        fn from(config: &TargetConfig) -> Self {
            let TargetConfig { start_tokens: start, end_tokens: end, padding_tokens: padding, .. } = config.clone();
            let decoder = Decoder {
                shape: config.shape,
                layers: config.layers.len(),
                rope: RopeSpec::new(config.rope.clone(), config.rotary_dims),
                tied: config.tied,
                quantisation: Quantisation { block: config.scale_block, ..Quantisation::default() },
                tokens: SpecialTokens { start, end, padding },
                biases: Biases::default(),
                qk_norm: false,
                norm_offset: 0.0,
            };
            let mixer = |(layer, mixer): (usize, &Mixer)| match *mixer {
                Mixer::Attention(window) => MixerSpec::Attention(decoder.attention(layer, window)),
                Mixer::Delta(shape) => MixerSpec::GatedDelta(decoder.gated_delta(layer, shape)),
            };
            let name = FAMILIES.iter().find(|(_, family)| *family == config.family).map_or("", |of| of.0);
            decoder.with_mixers(config.layers.iter().enumerate().map(mixer).collect()).of_type(name)
        }
    }

    impl TargetConfig {
        pub fn load(source: &Source) -> Result<Self> {
            Ok((&ModelSpec::load(source)?).into())
        }

        pub fn from_json(top: &Value) -> Result<Self, String> {
            Ok((&ModelSpec::from_json(top)?).into())
        }

        pub fn load_for_drafter(source: &Source) -> Result<Self> {
            Ok((&ModelSpec::load_for_drafter(source)?).into())
        }

        pub fn from_sizes(sizes: &Value) -> Result<Self, String> {
            Ok((&ModelSpec::from_sizes(sizes)?).into())
        }

        pub fn default_taps(&self) -> Vec<usize> {
            ModelSpec::from(self).default_taps()
        }

        pub fn check_taps(&self, taps: &[usize]) -> Result<()> {
            ModelSpec::from(self).check_taps(taps)
        }

        pub fn cache_bytes(&self, dtype: Dtype) -> (usize, usize) {
            ModelSpec::from(self).cache_bytes(0..self.layers.len(), crate::layers::CacheForm::plain(dtype))
        }
    }

    impl Tapped {
        #[deprecated(note = "use `ModelSpec::feature_width`")]
        pub fn width(&self, target: &TargetConfig) -> usize {
            ModelSpec::from(target).feature_width(self)
        }

        #[deprecated(note = "use `ModelSpec::depth`")]
        pub fn depth(&self, target: &TargetConfig) -> usize {
            ModelSpec::from(target).depth(self)
        }
    }

    impl Target {
        #[deprecated(note = "use `Target::dry_run`")]
        pub fn rehearse(
            model: &TargetModel,
            tapped: &Tapped,
            precision: Precision,
            tokens: usize,
            stream: &Stream,
        ) -> Result<(usize, Cost)> {
            Self::dry_run(model, tapped, precision, tokens, stream)
        }
    }
}

pub(crate) mod drafter {
    use std::sync::Arc;

    use dflash_kernels::{Dtype, Stream};
    use schemars::JsonSchema;
    use serde::{Deserialize, Serialize};
    use serde_json::{Value, json};

    use super::target::TargetConfig;
    use crate::chat::Chat;
    use crate::drafter::{
        ArchitectureKind, Dflash2, Drafter, DrafterOverrides, DrafterSpec, Findings, LayerType, Start, Trainer,
        check_export,
    };
    use crate::target::{ModelSpec, TargetModel};
    use crate::{Error, Precision, Result, Rope, Shape, Source};

    #[deprecated(note = "use `ArchitectureKind`")]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
    #[serde(rename_all = "lowercase")]
    pub enum Architecture {
        Dflash,
        Dflash2,
    }

    impl From<Architecture> for ArchitectureKind {
        fn from(architecture: Architecture) -> Self {
            Self::deserialize(json!(architecture)).expect("the names have stayed")
        }
    }

    #[deprecated(note = "use `DrafterOverrides`")]
    #[derive(Clone, Debug, Default, PartialEq, Serialize)]
    pub struct Overrides {
        pub architecture: Option<Architecture>,
        pub layers: Option<usize>,
        pub layer_types: Option<Vec<LayerType>>,
        pub sliding_window: Option<usize>,
        pub heads: Option<usize>,
        pub kv_heads: Option<usize>,
        pub head_dim: Option<usize>,
        pub intermediate_size: Option<usize>,
        pub mask_token_id: Option<u32>,
    }

    #[deprecated(note = "use `DrafterSpec`")]
    #[derive(Clone, Debug, PartialEq)]
    pub struct DrafterConfig {
        pub shape: Shape,
        pub layer_types: Vec<LayerType>,
        pub sliding_window: Option<usize>,
        pub is_causal: Option<bool>,
        pub block_size: usize,
        pub taps: Vec<usize>,
        pub target_layers: usize,
        pub mask_token: u32,
        pub rope: Rope,
        pub dflash2: Option<Dflash2>,
    }

    /// Makes one struct from another that has these fields too.
    macro_rules! convert {
        (overrides $from:expr => $to:ident { $($other:tt)* }) => {
            convert!($from => $to [layers layer_types sliding_window heads kv_heads head_dim intermediate_size mask_token_id] $($other)*)
        };
        (config $from:expr => $to:ident { $($other:tt)* }) => {
            convert!($from => $to [shape layer_types sliding_window is_causal block_size taps target_layers mask_token rope] $($other)*)
        };
        ($from:expr => $to:ident [$($field:ident)*] $($other:tt)*) => {
            $to { $($field: $from.$field.clone(),)* $($other)* }
        };
    }

    impl From<&DrafterConfig> for DrafterSpec {
        fn from(config: &DrafterConfig) -> Self {
            let architecture = match config.dflash2 {
                Some(sizes) => Arc::new(sizes),
                None => ArchitectureKind::PLAIN.with_usual_sizes(&config.shape, config.block_size, false),
            };
            convert!(config config => Self { architecture })
        }
    }

    impl DrafterConfig {
        /// Refuses an architecture that this shape cannot hold.
        fn of(spec: DrafterSpec) -> Result<Self, String> {
            let dflash2 = match Architecture::deserialize(json!(spec.architecture())).map_err(|e| e.to_string())? {
                Architecture::Dflash => None,
                Architecture::Dflash2 => Some(Dflash2::read(&spec.architecture.config().into())?),
            };
            Ok(convert!(config spec => Self { dflash2 }))
        }

        pub fn for_target(
            target: &TargetConfig,
            taps: &[usize],
            block_size: usize,
            mask_token: u32,
            given: &Overrides,
        ) -> Result<Self> {
            let given =
                convert!(overrides given => DrafterOverrides { architecture: given.architecture.map(Into::into) });
            let spec = DrafterSpec::for_target(&target.into(), taps, block_size, mask_token, &given)?;
            Self::of(spec).map_err(Error::Settings)
        }

        pub fn grown_to(self, architecture: Option<Architecture>) -> Result<Self> {
            Self::of(DrafterSpec::from(&self).grown_to(architecture.map(Into::into))?).map_err(Error::Settings)
        }

        pub fn architecture(&self) -> Architecture {
            if self.dflash2.is_some() { Architecture::Dflash2 } else { Architecture::Dflash }
        }

        pub fn feature_width(&self) -> usize {
            DrafterSpec::from(self).feature_width()
        }

        pub fn as_overrides(&self) -> Overrides {
            let overrides = DrafterSpec::from(self).as_overrides();
            convert!(overrides overrides => Overrides { architecture: Some(self.architecture()) })
        }

        pub fn check_fits(&self, target: &TargetConfig) -> Result<()> {
            DrafterSpec::from(self).check_fits(&target.into())
        }

        pub fn load(source: &Source, target: Option<&TargetConfig>) -> Result<Self> {
            Self::of(DrafterSpec::load(source, target.map(ModelSpec::from).as_ref())?).map_err(Error::Settings)
        }

        pub fn from_json(config: &Value) -> Result<Self, String> {
            Self::of(DrafterSpec::from_json(config)?)
        }

        pub fn to_json(&self, target: &TargetConfig) -> Value {
            DrafterSpec::from(self).to_json(&target.into())
        }

        pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
            DrafterSpec::from(self).tensors()
        }

        pub fn parameters(&self) -> usize {
            DrafterSpec::from(self).parameter_count()
        }

        pub fn cache_bytes(&self, dtype: Dtype) -> usize {
            DrafterSpec::from(self).cache_bytes(dtype)
        }
    }

    #[deprecated(note = "use `check_export`")]
    pub fn check(source: &Source, trained: Option<&Value>, target: &TargetConfig, chat: Option<&Chat>) -> Findings {
        check_export(source, trained, &target.into(), chat)
    }

    #[deprecated(note = "use `ModelSpec::mask_token`")]
    pub fn choose_mask_token(given: Option<u32>, target: &TargetConfig, chat: Option<&Chat>) -> Result<u32> {
        ModelSpec::from(target).mask_token(given, chat)
    }

    impl Drafter {
        #[deprecated(note = "use `Drafter::load`")]
        pub fn new(
            config: &DrafterConfig,
            start: &Start,
            target: &TargetModel,
            precision: Precision,
            stream: &Stream,
        ) -> Result<Self> {
            Self::load(&config.into(), start, target, precision, stream)
        }
    }

    impl Trainer {
        #[deprecated(note = "use `Trainer::dry_run_pass`")]
        pub fn rehearse(&mut self, tokens: usize, blocks: usize, stream: &Stream) -> Result<usize> {
            self.dry_run_pass(tokens, blocks, stream)
        }

        #[deprecated(note = "use `Trainer::dry_run_update`")]
        pub fn rehearse_update(&mut self, stream: &Stream) -> Result<usize> {
            self.dry_run_update(stream)
        }
    }
}

pub(crate) mod decode {
    use std::sync::Arc;

    use dflash_kernels::ops::Sampling;
    use dflash_kernels::{Cost, Device, Stream};

    use super::drafter::DrafterConfig;
    use crate::decode::{Decoder, DecoderConfig};
    use crate::drafter::Start;
    use crate::target::TargetModel;
    use crate::{Precision, Result};

    #[deprecated(note = "use `DecoderConfig`")]
    #[derive(Clone)]
    pub struct Setup {
        pub model: Arc<TargetModel>,
        pub precision: Precision,
        pub drafter: Option<(DrafterConfig, Start)>,
        pub rows: usize,
        pub cache_tokens: usize,
        pub max_length: usize,
        pub sampling: Sampling,
        pub end_tokens: Vec<u32>,
    }

    impl From<&Setup> for DecoderConfig {
        fn from(setup: &Setup) -> Self {
            let Setup { model, precision, drafter, rows, cache_tokens, max_length, sampling, end_tokens } =
                setup.clone();
            let drafter = drafter.map(|(config, start)| ((&config).into(), start));
            Self {
                drafter,
                rows,
                cache_tokens,
                sampling,
                keep_4bit: Some(false),
                ..Self::new(model, precision, max_length, end_tokens)
            }
        }
    }

    impl Setup {
        pub fn shrink_to(&mut self, device: &Device, sharers: usize) -> Result<()> {
            let mut config = DecoderConfig::from(&*self);
            config.shrink_to(device, sharers)?;
            self.rows = config.rows;
            self.cache_tokens = config.cache_tokens;
            Ok(())
        }

        pub fn block_size(&self) -> usize {
            DecoderConfig::from(self).block_size()
        }

        pub fn rehearse(&self, stream: &Stream) -> Result<(usize, [Cost; 2])> {
            DecoderConfig::from(self).dry_run(stream)
        }
    }

    impl<T> Decoder<T> {
        #[deprecated(note = "use `Decoder::load`")]
        pub fn new(setup: &Setup, arena_bytes: usize, stream: &Stream) -> Result<Self> {
            Self::load(&setup.into(), arena_bytes, stream)
        }
    }
}
