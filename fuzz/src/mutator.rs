//! Changes to an input that mostly leave its JSON whole, so that they reach past the syntax.

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

/// Puts parts of the seeds, and values at the edges of their types, into other places.
pub struct Mutator {
    values: Vec<Value>,
    keys: Vec<String>,
}

fn children(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(list) => list.iter_mut().collect(),
        Value::Object(map) => map.values_mut().collect(),
        _ => Vec::new(),
    }
}

impl Mutator {
    /// Takes its parts from these.
    pub fn new(seeds: &[Vec<u8>]) -> Self {
        let edges = json!([
            null,
            true,
            0,
            1,
            2,
            3,
            7,
            33,
            -1,
            0.5,
            1e308,
            u32::MAX,
            u64::MAX,
            "",
            " ",
            "\u{fdd0}0\u{fdd1}",
            "é",
            [],
            {},
            [[]],
            [{}]
        ]);
        let mut mutator = Self { values: Vec::new(), keys: vec![String::new()] };
        let parsed = seeds.iter().filter_map(|seed| serde_json::from_slice(seed).ok());
        let mut open: Vec<Value> = parsed.collect();
        while let Some(mut value) = open.pop() {
            open.extend(children(&mut value).into_iter().map(|child| child.clone()));
            mutator.keys.extend(value.as_object().into_iter().flat_map(|map| map.keys().cloned()));
            mutator.values.push(value);
        }
        let edges = edges.as_array().into_iter().flatten().cloned().cycle();
        mutator.values.extend(edges.take(mutator.values.len().max(32)));
        mutator
    }

    /// The same for the same `seed`.
    pub fn mutate(&self, input: &[u8], seed: u64) -> Vec<u8> {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        if let Some(mut value) = serde_json::from_slice(input).ok().filter(|_| random.random_ratio(7, 8)) {
            (0..random.random_range(1..=3)).for_each(|_| self.change(&mut value, random));
            return value.to_string().into();
        }
        let [start, from] = [(); 2].map(|()| random.random_range(0..=input.len()));
        let end = input.len().min(start + random.random_range(0..4));
        let copied = &input[from..input.len().min(from + random.random_range(0..24))];
        [&input[..start], if random.random() { copied } else { &[] }, &input[end..]].concat()
    }

    fn change(&self, value: &mut Value, random: &mut ChaCha8Rng) {
        let mut inner = children(value);
        if !inner.is_empty() && random.random_ratio(5, 6) {
            return self.change(inner.swap_remove(random.random_range(0..inner.len())), random);
        }
        let other = self.values.choose(random).cloned().unwrap_or_default();
        match (value, random.random_range(0..3)) {
            (Value::Array(list), 0) if !list.is_empty() => drop(list.remove(random.random_range(0..list.len()))),
            (Value::Array(list), 1) => list.insert(random.random_range(0..=list.len()), other),
            (Value::Object(map), 0) => map.retain(|_, _| random.random_ratio(3, 4)),
            (Value::Object(map), 1) => map.extend(self.keys.choose(random).cloned().zip(Some(other))),
            (value, _) => *value = other,
        }
    }
}
