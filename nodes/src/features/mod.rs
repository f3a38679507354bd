//! Features on disk: a safetensors shard for each micro-batch, and a manifest.

mod read;
mod write;

use dflash_engine::MarkKind;
use dflash_models::target::{Foreign, Tapped};
pub use read::FeatureRead;
use serde::{Deserialize, Serialize};
pub use write::FeatureWrite;

const FORMAT: u32 = 1;
const MANIFEST: &str = "features.json";
/// A shard's tensor with the CRC-32 of its features, and that of its numbers. Shards of the first release lack it.
const CHECKSUMS: &str = "checksums";
/// Its u32 tensors.
const NUMBERS: [&str; 5] = ["input_ids", "loss_mask", "lengths", "rows", "epochs"];

fn checksum_of(numbers: [&Vec<u32>; 5]) -> u32 {
    let mut hash = crc32fast::Hasher::new();
    numbers.iter().for_each(|values| hash.update(bytemuck::cast_slice(values)));
    hash.finalize()
}

/// Written last, so that a folder with one is complete.
#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    /// The target as it was named, and what tells it from others.
    model: String,
    identity: serde_json::Value,
    /// The seed of its weights, if they were random.
    random: Option<u64>,
    foreign: Option<Foreign>,
    taps: Vec<usize>,
    /// Whether the target's final hidden state follows them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    final_state: bool,
    mask_token: Option<u32>,
    max_length: usize,
    most_tokens: usize,
    most_rows: usize,
    most_bytes: usize,
    steps: u64,
    shards: usize,
}

impl Manifest {
    fn tapped(&self) -> Tapped {
        Tapped { taps: self.taps.clone(), final_state: self.final_state }
    }
}

/// A shard's place in the run, which is its name. Shards sort in the order they were sent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Shard {
    step: u64,
    /// How many marks of its step came before it.
    part: usize,
    position: usize,
    rank: usize,
    is_held_out: bool,
}

impl Shard {
    fn kind(&self) -> MarkKind {
        if self.is_held_out { MarkKind::Eval } else { MarkKind::Train }
    }

    fn name(&self) -> String {
        let Self { step, part, position, rank, .. } = self;
        let kind = if self.is_held_out { "eval" } else { "train" };
        format!("{step:07}-{part}-{position:04}-{rank}-{kind}.safetensors")
    }

    fn named(name: &str) -> Option<Self> {
        let parts: Vec<_> = name.strip_suffix(".safetensors")?.split('-').collect();
        let [step, part, position, rank, kind] = parts[..] else { return None };
        let [part, position, rank] = [part.parse().ok()?, position.parse().ok()?, rank.parse().ok()?];
        Some(Self { step: step.parse().ok()?, part, position, rank, is_held_out: kind == "eval" })
            .filter(|shard| shard.name() == name)
    }

    fn all_in(folder: &std::path::Path) -> std::io::Result<Vec<Self>> {
        let names = folder.read_dir()?.map(|entry| Ok(entry?.file_name())).collect::<std::io::Result<Vec<_>>>()?;
        let mut shards: Vec<_> = names.iter().filter_map(|name| Self::named(name.to_str()?)).collect();
        shards.sort_unstable();
        Ok(shards)
    }
}
