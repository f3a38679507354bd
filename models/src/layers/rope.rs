//! The rotary position embedding (RoPE): its settings in `config.json`, and the frequencies that follow.

use std::f64::consts::TAU;

use dflash_kernels::ops::RotaryTable;
use dflash_kernels::{Dtype, Stream, Tensor};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::Result;
use crate::workspace::Workspace;

/// What transformers assumes for a config that is older than the key.
const DEFAULT_BASE: f64 = 10_000.0;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
enum Scaling {
    Default,
    Linear { factor: f64 },
    Llama3 { factor: f64, low_freq_factor: f64, high_freq_factor: f64, original_max_position_embeddings: usize },
    Yarn(Yarn),
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
struct Yarn {
    factor: f64,
    original_max_position_embeddings: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    attention_factor: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mscale: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mscale_all_dim: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    beta_fast: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    beta_slow: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    truncate: Option<bool>,
}

/// A RoPE base and its scaling.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// `rope_theta`.
    pub base: f64,
    scaling: Scaling,
}

/// A config's RoPE keys. As in transformers, `rope_scaling` wins over `rope_parameters` unless it is null.
pub(crate) fn rope_keys(config: &Value) -> Map<String, Value> {
    let keys = [&config["rope_scaling"], &config["rope_parameters"]]
        .into_iter()
        .filter_map(Value::as_object)
        .find(|keys| !keys.is_empty());
    let mut keys = keys.cloned().unwrap_or_default();
    keys.retain(|_, value| !value.is_null());
    for name in ["rope_theta", "partial_rotary_factor"] {
        let stated = [&config[name], &config["rope_parameters"][name]].into_iter().find(|value| !value.is_null());
        stated.into_iter().for_each(|value| _ = keys.entry(name).or_insert(value.clone()));
    }
    keys
}

impl Rope {
    /// Reads the RoPE keys of a config, in the form of transformers 4 or 5.
    pub(crate) fn from_config(config: &Value, max_positions: usize) -> Result<Self, String> {
        let mut keys = rope_keys(config);
        let kind = keys.get("type").cloned().unwrap_or("default".into());
        keys.entry("rope_type").or_insert(kind);
        let original = keys.entry("original_max_position_embeddings").or_insert(max_positions.into()).as_f64();
        if keys["rope_type"] == "yarn" {
            keys.entry("factor").or_insert(json!(original.map(|original| max_positions as f64 / original)));
        }
        let base = keys.get("rope_theta").map_or(Some(DEFAULT_BASE), Value::as_f64).filter(|&base| base > 1.0);
        let scaling = Scaling::deserialize(Value::Object(keys))
            .map_err(|error| format!("its RoPE scaling is not supported: {error}"))?;
        Ok(Self { base: base.ok_or("rope_theta must be a number above 1")?, scaling })
    }

    pub(crate) fn unscaled(base: f64) -> Self {
        Self { base, scaling: Scaling::Default }
    }

    /// What a drafter takes over from this target: the base, and only `llama3` or YaRN scaling.
    pub(crate) fn for_drafter(&self) -> Self {
        let scaling =
            if matches!(self.scaling, Scaling::Linear { .. }) { Scaling::Default } else { self.scaling.clone() };
        Self { base: self.base, scaling }
    }

    /// `rope_theta`, `rope_scaling` and `rope_parameters`, in agreement, so that every reader finds the same.
    pub(crate) fn to_config(&self) -> [(&'static str, Value); 3] {
        let mut parameters = json!(self.scaling);
        let scaling = if self.scaling == Scaling::Default { Value::Null } else { parameters.clone() };
        parameters["rope_theta"] = self.base.into();
        [("rope_theta", self.base.into()), ("rope_scaling", scaling), ("rope_parameters", parameters)]
    }

    /// The angle per position of each pair among `dims` dimensions.
    pub fn frequencies(&self, dims: usize) -> Vec<f32> {
        let frequency = |pair: usize| {
            // In f32 like transformers: far positions multiply the last bit into a visible angle.
            let plain = 1.0 / (self.base as f32).powf((2 * pair) as f32 / dims as f32);
            let (factor, kept) = match &self.scaling {
                Scaling::Default => return plain,
                Scaling::Linear { factor } => (factor, 0.0),
                Scaling::Llama3 {
                    factor,
                    low_freq_factor: low,
                    high_freq_factor: high,
                    original_max_position_embeddings,
                } => {
                    let turns = *original_max_position_embeddings as f64 * f64::from(plain) / TAU;
                    (factor, (turns - low) / (high - low))
                }
                Scaling::Yarn(yarn) => {
                    let ramp = yarn.ramp(self.base, dims);
                    (&yarn.factor, (ramp.end - pair as f64) / (ramp.end - ramp.start))
                }
            };
            let kept = kept.clamp(0.0, 1.0);
            (f64::from(plain) * (kept + (1.0 - kept) / factor)) as f32
        };
        (0..dims / 2).map(frequency).collect()
    }

    /// What multiplies latent attention's scores under YaRN.
    pub(crate) fn score_scale(&self) -> f32 {
        let Scaling::Yarn(yarn) = &self.scaling else { return 1.0 };
        yarn.gain(yarn.mscale_all_dim.unwrap_or(0.0)).powi(2) as f32
    }

    /// What multiplies cosine and sine.
    pub fn scale(&self) -> f32 {
        let Scaling::Yarn(yarn) = &self.scaling else { return 1.0 };
        let gain = |strength| yarn.gain(strength);
        let stated = yarn.mscale.zip(yarn.mscale_all_dim).filter(|&(one, all)| one != 0.0 && all != 0.0);
        yarn.attention_factor.unwrap_or(stated.map_or(gain(1.0), |(one, all)| gain(one) / gain(all))) as f32
    }
}

impl Yarn {
    fn gain(&self, strength: f64) -> f64 {
        1.0 + 0.1 * strength * self.factor.max(1.0).ln()
    }

    /// The pairs over which frequencies go from kept to divided by the factor.
    fn ramp(&self, base: f64, dims: usize) -> std::ops::Range<f64> {
        let pair_with =
            |turns: f64| (self.original_max_position_embeddings as f64 / (turns * TAU)).log(base) * dims as f64 / 2.0;
        let mut start = pair_with(self.beta_fast.unwrap_or(32.0));
        let mut end = pair_with(self.beta_slow.unwrap_or(1.0));
        if self.truncate != Some(false) {
            (start, end) = (start.floor(), end.ceil());
        }
        let start = start.max(0.0);
        let end = end.min(dims as f64 - 1.0);
        start..if end == start { end + 0.001 } else { end }
    }
}

/// RoPE over the first dimensions of each head.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RopeSpec {
    pub(crate) rope: Rope,
    /// How many dimensions are rotated.
    pub(crate) dims: usize,
    /// How many of their pairs, the last ones, have a frequency of 0.
    pub(crate) still_pairs: usize,
}

/// A [`RopeSpec`]'s frequencies on a device.
pub(crate) struct Frequencies {
    values: Tensor,
    scale: f32,
}

impl RopeSpec {
    pub(crate) fn new(rope: Rope, dims: usize) -> Self {
        Self { rope, dims, still_pairs: 0 }
    }

    pub(crate) fn load(&self, stream: &Stream) -> Result<Frequencies> {
        let mut frequencies = self.rope.frequencies(self.dims);
        frequencies[self.dims / 2 - self.still_pairs..].fill(0.0);
        let write = |values: &Tensor| stream.write(values, &frequencies);
        let values = stream.frozen(&format!("{self:?}"), (1, self.dims / 2), Dtype::F32, write)?;
        Ok(Frequencies { values, scale: self.rope.scale() })
    }
}

impl Frequencies {
    /// The cosines and sines at a column of positions.
    pub(crate) fn angles(&self, positions: &Tensor, work: Workspace<'_>) -> Result<Tensor> {
        let out = work.take_as(positions.rows(), 2 * self.values.cols(), Dtype::F32)?;
        work.run(RotaryTable { positions, frequencies: &self.values, scale: self.scale, out: &out }).map(|()| out)
    }
}
