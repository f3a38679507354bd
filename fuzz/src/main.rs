//! libFuzzer's entry. `DFLASH_FUZZ` names the parser, and its seeds are written to `DFLASH_FUZZ_CORPUS`.
#![no_main]
#![allow(missing_docs)]

use std::sync::LazyLock;

use dflash_fuzz::{Mutator, PARSERS, Parser};
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};

static PARSER: LazyLock<&Parser> = LazyLock::new(|| {
    let name = std::env::var("DFLASH_FUZZ").unwrap_or_default();
    PARSERS.iter().find(|parser| parser.name == name).expect("DFLASH_FUZZ names a parser")
});
static MUTATOR: LazyLock<Mutator> = LazyLock::new(|| Mutator::new(&(PARSER.seeds)()));

fuzz_target!(
    init: {
        let corpus = std::env::var("DFLASH_FUZZ_CORPUS").expect("DFLASH_FUZZ_CORPUS is a folder");
        for (number, seed) in (PARSER.seeds)().iter().enumerate() {
            std::fs::write(format!("{corpus}/seed-{number}"), seed).expect("the corpus can be written");
        }
    },
    |input: &[u8]| {
        (PARSER.accepts)(input);
    }
);

fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    let mutated = seed.is_multiple_of(2).then(|| MUTATOR.mutate(&data[..size], seed.into()));
    match mutated.filter(|mutated| mutated.len() <= most) {
        Some(mutated) => {
            data[..mutated.len()].copy_from_slice(&mutated);
            mutated.len()
        }
        None => fuzzer_mutate(data, size, most),
    }
});
