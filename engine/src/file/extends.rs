//! `extends`: a pipeline file that starts from another.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::report::{KeyPath, Report};
use super::{variables, yaml};
use crate::{Error, Pipeline};

/// The most files in a chain.
const LONGEST_CHAIN: usize = 16;

/// One file of a chain, as it is written.
pub(crate) struct Layer {
    pub(crate) path: PathBuf,
    pub(crate) text: String,
    pub(crate) tree: Value,
}

impl Layer {
    fn parse(text: &str, path: &Path, report: &mut Report) -> Result<Self, Error> {
        let text = text.trim_start_matches('\u{feff}');
        let tree = yaml::parse(text, report).map_err(|(message, at)| Error::unreadable(path, at, message))?;
        Ok(Self { path: path.into(), text: text.into(), tree })
    }

    /// What `${here}` means in it.
    pub(crate) fn folder(&self) -> &Path {
        self.path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
    }

    /// The file that it extends: beside it, or else from the working directory.
    fn base(&self) -> Result<Option<PathBuf>, String> {
        let name = match &self.tree["extends"] {
            Value::Null => return Ok(None),
            Value::String(name) => name.strip_prefix("${here}/").unwrap_or(name),
            _ => return Err("must be the path of one pipeline file".into()),
        };
        let found = [self.folder().join(name), name.into()].into_iter().find(|path| path.is_file());
        found.map(Some).ok_or_else(|| format!("there is no file {name:?} beside this one or in the working directory"))
    }
}

/// A file and those that it extends, the nearest first.
pub(crate) fn chain(text: &str, path: &Path, report: &mut Report) -> Result<Vec<Layer>, Error> {
    let mut layers = vec![Layer::parse(text, path, report)?];
    loop {
        let last = &layers[layers.len() - 1];
        let refuse = |message: String| {
            let position = yaml::locate(&last.text, &KeyPath::default().key("extends"));
            Error::unreadable(&last.path, Some(position), format!("extends: {message}"))
        };
        let Some(base) = last.base().map_err(refuse)? else { return Ok(layers) };
        if layers.len() == LONGEST_CHAIN {
            return Err(refuse(format!("files extend each other in a circle, or more than {LONGEST_CHAIN} deep")));
        }
        layers.push(Layer::parse(&Pipeline::read(&base)?, &base, report)?);
    }
}

/// The one tree of a chain.
pub(crate) fn flatten(layers: &[Layer]) -> Value {
    let mut root = Value::Null;
    for (depth, layer) in layers.iter().enumerate().rev() {
        let mut tree = layer.tree.clone();
        if depth > 0 {
            variables::settle_here(&mut tree, &layer.folder().to_string_lossy());
        }
        if depth + 1 < layers.len() {
            remove_nodes(&mut root, &mut tree);
        }
        merge(&mut root, tree);
    }
    root.as_object_mut().map(|top| top.shift_remove("extends"));
    // `--set` must not take an inherited variable that nothing reads any more.
    if layers.len() > 1 {
        let text = root.to_string();
        let is_read = |name: &str| layers[0].tree["vars"].get(name).is_some() || text.contains(&format!("${{{name}}}"));
        root.get_mut("vars")
            .and_then(Value::as_object_mut)
            .into_iter()
            .for_each(|all| all.retain(|name, _| is_read(name)));
    }
    root
}

fn nodes(tree: &mut Value) -> Option<&mut Map<String, Value>> {
    tree.get_mut("nodes")?.as_object_mut()
}

/// Takes out the nodes that are null, with their edges, and the parameters of those that change their kind.
fn remove_nodes(base: &mut Value, own: &mut Value) {
    let (Some(old), Some(new)) = (nodes(base), nodes(own)) else { return };
    // A null that names no node stays, and is reported as a fault.
    let removed: Vec<_> = new
        .iter()
        .filter(|(name, node)| node.is_null() && old.contains_key(*name))
        .map(|(name, _)| name.clone())
        .collect();
    for all in [&mut *old, &mut *new] {
        all.retain(|name, _| !removed.contains(name));
    }
    for (name, node) in old {
        if new.get(name).and_then(|new| new.get("kind")).is_some_and(|kind| Some(kind) != node.get("kind")) {
            node.as_object_mut().map(|keys| keys.shift_remove("params"));
        }
    }
    let is_gone =
        |end: &Value| removed.iter().any(|name| end.as_str().and_then(|end| end.split('.').next()) == Some(name));
    if let Some(Value::Array(edges)) = base.get_mut("edges") {
        edges.retain(|edge| !is_gone(&edge["from"]) && !is_gone(&edge["to"]));
    }
}

/// Maps merge, and all else replaces. A reference to an earlier stage is one value.
fn merge(base: &mut Value, own: Value) {
    match (base, own) {
        (Value::Object(base), Value::Object(own)) if !base.contains_key("from") && !own.contains_key("from") => {
            own.into_iter().for_each(|(key, value)| merge(base.entry(key).or_insert(Value::Null), value));
        }
        (base, own) => *base = own,
    }
}
