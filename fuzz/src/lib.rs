//! Each parser that dflash-flow has of its own, with sound inputs to start from and what must hold of its results.

mod mutator;
mod pipeline;
mod plugin;
mod rows;
mod weights;

pub use mutator::Mutator;

/// A parser under test.
pub struct Parser {
    /// What `run.sh` calls it.
    pub name: &'static str,
    /// Inputs that it accepts.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Whether it accepts this one. It panics if a result is unsound.
    pub accepts: fn(&[u8]) -> bool,
}

/// All of them.
pub const PARSERS: [Parser; 4] = [rows::PARSER, pipeline::PARSER, plugin::PARSER, weights::PARSER];

/// A folder with these files, in memory.
fn folder(files: &[(&str, &[u8])]) -> (tempfile::TempDir, dflash_models::Source) {
    let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).expect("a folder can be made");
    files.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).expect("it can be written"));
    let source = dflash_models::Source::new(&folder.path().to_string_lossy()).expect("it is a folder");
    (folder, source)
}

/// The config of a Llama with two layers.
fn config() -> serde_json::Value {
    serde_json::json!({
        "model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
        "num_attention_heads": 1, "vocab_size": 8, "tie_word_embeddings": true,
    })
}

fn lines(values: impl IntoIterator<Item = serde_json::Value>) -> Vec<Vec<u8>> {
    values.into_iter().map(|value| value.to_string().into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CASES: usize = 3000;

    #[test]
    fn every_parser_takes_its_seeds_and_gives_a_sound_result_or_an_error_for_their_mutations() {
        for Parser { name, seeds, accepts } in PARSERS {
            let seeds = seeds();
            seeds.iter().for_each(|seed| assert!(accepts(seed), "{name}: {}", seed.escape_ascii()));
            let mutator = Mutator::new(&seeds);
            let mutated = (0..CASES).map(|case| mutator.mutate(&seeds[case % seeds.len()], case as u64));
            let accepted = mutated.filter(|input| accepts(input)).count();
            assert!((CASES / 50..CASES * 49 / 50).contains(&accepted), "{name} accepts {accepted} of {CASES}");
        }
    }
}
