//! Collects faults by the keys that lead to them, and finds their lines afterwards.

use std::fmt;

use serde_json::Value;

use super::extends::Layer;
use super::yaml;
use crate::{Error, Fault, Faults};

/// Each fault's line costs a pass over the file, and nobody reads more than this many.
const MOST_FAULTS: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Segment {
    /// A key, and how many equal keys stand before it in its map.
    Key(String, usize),
    Index(usize),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct KeyPath(pub(crate) Vec<Segment>);

impl KeyPath {
    pub(crate) fn then(&self, segment: Segment) -> Self {
        Self(self.0.iter().cloned().chain([segment]).collect())
    }

    pub(crate) fn key(&self, key: &str) -> Self {
        self.then(Segment::Key(key.into(), 0))
    }

    /// How many of its segments a tree has.
    fn depth_in(&self, tree: &Value) -> usize {
        let places = self.0.iter().scan(tree, |place, segment| {
            *place = match segment {
                Segment::Key(key, _) => place.get(key),
                Segment::Index(index) => place.get(index),
            }?;
            Some(())
        });
        places.count()
    }

    pub(crate) fn index(&self, index: usize) -> Self {
        self.then(Segment::Index(index))
    }
}

impl fmt::Display for KeyPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (depth, segment) in self.0.iter().enumerate() {
            f.write_str(if depth == 0 { "" } else { "." })?;
            match segment {
                Segment::Key(key, _) => f.write_str(key)?,
                Segment::Index(index) => write!(f, "{index}")?,
            }
        }
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Report {
    faults: Vec<(KeyPath, String)>,
    /// The places that `--set` wrote to, each with its argument.
    pub(crate) overrides: Vec<(KeyPath, String)>,
    /// Values that could not be worked out. Their further faults would be noise.
    pub(crate) unresolved: Vec<KeyPath>,
}

impl Report {
    pub(crate) fn add(&mut self, path: KeyPath, message: impl Into<String>) {
        if !self.is_full() && !self.unresolved.contains(&path) {
            self.faults.push((path, message.into()));
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.faults.len() >= MOST_FAULTS
    }

    pub(crate) fn is_clean(&self) -> bool {
        self.faults.is_empty()
    }

    /// Each fault is put in the nearest of the files that has the most of its path.
    pub(crate) fn into_error(self, layers: &[Layer]) -> Error {
        let place = |(path, message): (KeyPath, String)| {
            let set = self.overrides.iter().rev().find(|(place, _)| path.0.starts_with(&place.0));
            let (origin, position) = match set {
                Some((_, argument)) => (format!("--set {}", argument.escape_debug()), None),
                None => {
                    let layer =
                        layers.iter().rev().max_by_key(|layer| path.depth_in(&layer.tree)).unwrap_or(&layers[0]);
                    (layer.path.to_string_lossy().into_owned(), Some(yaml::locate(&layer.text, &path)))
                }
            };
            Fault { origin, position, path: path.to_string(), message }
        };
        let mut faults: Vec<_> = self.faults.into_iter().map(place).collect();
        faults.sort_by_key(|fault| fault.position);
        Error::Invalid(Faults(faults))
    }
}
