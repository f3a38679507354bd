//! What nodes tell each other before anything loads: needs go upstream, then descriptions come downstream.

use std::any::{Any, TypeId, type_name};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::NodeResult;

/// The settings that a node and those downstream of it insist on. They merge at forks.
#[derive(Clone, Default)]
pub struct Needs {
    /// The node that is speaking.
    pub(crate) node: String,
    /// Each need's value, and the node that said it first.
    required: BTreeMap<String, (Value, String)>,
    /// Per name, what each node added.
    added: BTreeMap<String, BTreeMap<String, Value>>,
}

impl Needs {
    /// Insists on a value. Refused, naming both nodes, if another node insists on a different one.
    pub fn require(&mut self, name: &str, value: impl Serialize) -> NodeResult {
        self.insert(name, serde_json::to_value(value)?, self.node.clone())
    }

    /// Takes a need that this node meets, so that it goes no further upstream.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> NodeResult<Option<T>> {
        Ok(self.required.remove(name).map(|(value, _)| serde_json::from_value(value)).transpose()?)
    }

    /// A need's value, which goes on upstream.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> NodeResult<Option<T>> {
        Ok(self.required.get(name).map(|(value, _)| T::deserialize(value)).transpose()?)
    }

    /// Adds this node's value to a need in which every node has a say.
    pub fn add(&mut self, name: &str, value: impl Serialize) -> NodeResult {
        self.added.entry(name.into()).or_default().insert(self.node.clone(), serde_json::to_value(value)?);
        Ok(())
    }

    /// Takes all that was added under a name, so that it goes no further upstream.
    pub fn take_all<T: DeserializeOwned>(&mut self, name: &str) -> NodeResult<Vec<T>> {
        let values = self.added.remove(name).unwrap_or_default().into_values();
        Ok(values.map(serde_json::from_value).collect::<Result<_, _>>()?)
    }

    pub(crate) fn merge(&mut self, other: &Self) -> NodeResult {
        for (name, values) in &other.added {
            self.added.entry(name.clone()).or_default().extend(values.clone());
        }
        other.required.iter().try_for_each(|(name, (value, node))| self.insert(name, value.clone(), node.clone()))
    }

    fn insert(&mut self, name: &str, value: Value, node: String) -> NodeResult {
        let (first, other) = self.required.entry(name.into()).or_insert_with(|| (value.clone(), node.clone()));
        if *first == value {
            return Ok(());
        }
        Err(format!("{other} needs {name} {first}, but {node} needs {value}; make them agree, or leave one out").into())
    }
}

/// Facts about what an output carries, one of each Rust type.
#[derive(Clone, Default)]
pub struct Description(HashMap<TypeId, Arc<dyn Any + Send + Sync>>);

impl Description {
    /// Adds a fact, or replaces the one of its type.
    pub fn with<T: Any + Send + Sync>(mut self, fact: T) -> Self {
        self.0.insert(TypeId::of::<T>(), Arc::new(fact));
        self
    }

    /// The fact of a type, which a node upstream must have given.
    pub fn get<T: Any>(&self) -> NodeResult<&T> {
        let fact = self.0.get(&TypeId::of::<T>()).and_then(|fact| fact.downcast_ref());
        fact.ok_or_else(|| format!("no node upstream describes its output with {}", type_name::<T>()).into())
    }
}

/// The number of steps that a source will send.
#[derive(Clone, Copy, Debug)]
pub struct Steps(pub u64);
