//! An architecture by its name, as pipeline files and configs give it.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{ARCHITECTURES, Architecture, Registration};
use crate::Shape;
use crate::drafter::TokenLoss;

/// One of the drafter architectures, without its sizes.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub struct ArchitectureKind(pub(super) &'static Registration);

impl ArchitectureKind {
    /// The paper's, from which any other can be grown.
    pub const PLAIN: Self = Self(&super::dflash::REGISTRATION);

    /// The loss that it was published with.
    pub fn usual_loss(self) -> TokenLoss {
        self.0.loss
    }

    /// Whether it needs the target's final hidden state with any loss.
    pub fn needs_teacher(self) -> bool {
        self.0.needs_teacher
    }

    pub(crate) fn takes_shortlist(self) -> bool {
        self.0.takes_shortlist
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        ARCHITECTURES.iter().map(Self)
    }

    /// The one that a config names first.
    pub(crate) fn of(config: &Value) -> Option<Self> {
        let named = config["architectures"][0].as_str()?;
        Self::all().find(|kind| kind.class() == named || kind.0.other_classes.contains(&named))
    }

    /// Its name under `architectures`.
    pub(crate) fn class(self) -> &'static str {
        self.0.class
    }

    pub(crate) fn name(self) -> &'static str {
        self.0.name
    }

    /// The keys that the servers need in `dflash_config`.
    pub(crate) fn keys(self) -> &'static [&'static str] {
        self.0.keys
    }

    /// Those that they need at the top of the config, where they then read the taps and the mask token too.
    pub(crate) fn top_keys(self) -> &'static [&'static str] {
        self.0.top_keys
    }

    /// On a backbone that `is_trained`, each slot keeps its label.
    pub(crate) fn with_usual_sizes(self, shape: &Shape, block_size: usize, is_trained: bool) -> Arc<dyn Architecture> {
        (self.0.usual)(shape, block_size, is_trained)
    }

    pub(crate) fn with_sizes_of(self, config: &Value) -> Result<Arc<dyn Architecture>, String> {
        (self.0.read)(config)
    }
}

impl PartialEq for ArchitectureKind {
    fn eq(&self, other: &Self) -> bool {
        self.0.name == other.0.name
    }
}

impl fmt::Debug for ArchitectureKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.name)
    }
}

impl TryFrom<String> for ArchitectureKind {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let unknown = || format!("unknown architecture {name:?}; use one of {:?}", Vec::from_iter(Self::all()));
        Self::all().find(|kind| kind.0.name == name).ok_or_else(unknown)
    }
}

impl From<ArchitectureKind> for String {
    fn from(kind: ArchitectureKind) -> Self {
        kind.0.name.into()
    }
}

impl JsonSchema for ArchitectureKind {
    fn schema_name() -> Cow<'static, str> {
        "Architecture".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "enum": Vec::from_iter(Self::all())})
    }
}
