//! Parameters that name what an earlier stage writes, as `{from: node}` or `{from: node.artifact}`.

use std::collections::HashMap;
use std::path::Path;

use petgraph::graph::NodeIndex;
use serde_json::Value;

use super::Graph;
use crate::file::report::{KeyPath, Report};
use crate::file::schema::unknown;
use crate::file::spec::File;
use crate::{Kind, Registry};

/// A parameter's place in the file, and the node that it names.
pub(super) struct Reference {
    path: KeyPath,
    writer: String,
}

/// Replaces each reference among a node's parameters, alone, in a list or as a map's `path`, by its path in the output folder.
pub(super) fn resolve(
    params: &mut Value,
    path: &KeyPath,
    kind: &Kind,
    (file, registry): (&File, &Registry),
    report: &mut Report,
) -> Vec<Reference> {
    let mut references = Vec::new();
    for &(key, content) in kind.reads {
        let entries = match params.get_mut(key) {
            Some(Value::Array(list)) => list.iter_mut().enumerate().map(|(i, e)| (path.key(key).index(i), e)).collect(),
            single => Vec::from_iter(single.map(|entry| (path.key(key), entry))),
        };
        let entries = entries.into_iter().map(|(path, entry): (KeyPath, &mut Value)| match entry.get("path") {
            Some(_) => (path.key("path"), &mut entry["path"]),
            None => (path, entry),
        });
        for (path, entry) in entries.filter(|(_, entry)| entry.get("from").is_some()) {
            let name = entry["from"].as_str().filter(|_| entry.as_object().is_some_and(|keys| keys.len() == 1));
            let name = name.ok_or_else(|| "write it as {from: node} or {from: node.artifact}".to_owned());
            match name.and_then(|name| locate(name, content, file, registry)) {
                Ok((writer, found)) => {
                    references.push(Reference { path, writer });
                    *entry = found.into();
                }
                Err(message) => {
                    report.add(path, message);
                    // Any path will do to check the rest.
                    *entry = file.output.clone().into();
                }
            }
        }
    }
    references
}

/// The node that `node` or `node.artifact` names, and the path of its artifact with this content.
fn locate(text: &str, content: &str, file: &File, registry: &Registry) -> Result<(String, String), String> {
    let (node, artifact) = text.split_once('.').map_or((text, None), |(node, artifact)| (node, Some(artifact)));
    let spec = file.nodes.get(node).ok_or_else(|| unknown("node", node, file.nodes.keys().map(String::as_str)))?;
    let kind =
        registry.find(spec["kind"].as_str().unwrap_or_default()).map_err(|_| format!("{node} has no known kind"))?;
    if let Some(name) = artifact.filter(|name| kind.writes.iter().all(|written| written.name != *name)) {
        return Err(unknown("artifact", name, kind.writes.iter().map(|written| written.name)));
    }
    let mut named = kind.writes.iter().filter(|written| artifact.is_none_or(|name| name == written.name));
    let Some(found) = named.find(|written| written.content == content) else {
        return Err(format!("this takes {content}, which {text} (a {}) does not write", kind.declaration.kind));
    };
    let folder = Path::new(&file.output).join(node);
    let path = if found.path.is_empty() { folder } else { folder.join(found.path) };
    Ok((node.into(), path.to_string_lossy().into_owned()))
}

/// Refuses a reference to a node whose stage has not finished by then.
pub(super) fn check_order(graph: &Graph, stages: &[Vec<NodeIndex>], report: &mut Report) {
    let numbered =
        || stages.iter().enumerate().flat_map(|(number, nodes)| nodes.iter().map(move |&node| (number, node)));
    let stage_of: HashMap<_, _> = numbered().map(|(number, node)| (graph[node].name.as_str(), number)).collect();
    for (own, node) in numbered() {
        for Reference { path, writer } in &graph[node].references {
            let reason = match stage_of.get(writer.as_str()) {
                Some(&stage) if stage == own => "runs in the same stage, so its files are not there yet".into(),
                Some(&stage) if stage > own => format!("runs later; give this node `after: {writer}`"),
                _ => continue,
            };
            report.add(path.clone(), format!("{writer} {reason}"));
        }
    }
}
