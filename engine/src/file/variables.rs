//! `--set` and `${name}`.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::report::{KeyPath, Report};
use super::{schema, spec, yaml};

/// Variables may be defined by others this deep.
const DEEPEST: usize = 32;
/// And may bring this many bytes into a file in all.
const MOST_EXPANDED: usize = 16 << 20;

/// Applies `KEY=VALUE`, where the key is a variable or a dotted path.
pub(crate) fn set(root: &mut Value, argument: &str, report: &mut Report) {
    let mut path = KeyPath::default();
    let result = set_at(root, argument, &mut path);
    let path =
        if result.is_ok() { path } else { KeyPath::default().key(argument.split('=').next().unwrap_or_default()) };
    report.overrides.push((path.clone(), argument.into()));
    if let Err(message) = result {
        report.add(path, message);
    }
}

fn set_at(root: &mut Value, argument: &str, path: &mut KeyPath) -> Result<(), String> {
    let (key, text) = argument.split_once('=').ok_or("write it as KEY=VALUE")?;
    let variables: Vec<String> = root["vars"].as_object().into_iter().flat_map(Map::keys).cloned().collect();
    let top: Vec<_> = schema::parameters::<spec::File>().into_iter().map(|parameter| parameter.name).collect();
    let keys: Vec<_> =
        if variables.iter().any(|name| name == key) { vec!["vars", key] } else { key.split('.').collect() };
    if !top.iter().any(|name| name == keys[0]) {
        return Err(schema::unknown("variable or key", keys[0], variables.iter().chain(&top).map(String::as_str)));
    }
    let mut place = root;
    for (depth, &key) in keys.iter().enumerate() {
        if place.is_null() {
            *place = Map::new().into();
        }
        place = match (place, key.parse::<usize>()) {
            (Value::Object(map), _) if keys[0] == "nodes" && depth == 1 && keys.len() > 2 && !map.contains_key(key) => {
                return Err(schema::unknown("node", key, map.keys().map(String::as_str)));
            }
            (Value::Object(map), _) => {
                *path = path.key(key);
                map.entry(key).or_insert(Value::Null)
            }
            (Value::Array(list), Ok(index)) if index < list.len() => {
                *path = path.index(index);
                &mut list[index]
            }
            _ => return Err(format!("{path} has no entry {key:?}; lists count from 0")),
        };
    }
    // Only what is written as a list, a map, a quoted text or one word is YAML: `*.jsonl` and `a #b` are plain text.
    let is_yaml = text.starts_with(['[', '{', '"', '\'']) || !text.contains([' ', '&', '|', '>', '#', ':']);
    let parsed = yaml::parse(text, &mut Report::default()).ok().filter(|_| is_yaml);
    *place = parsed.unwrap_or_else(|| text.into());
    Ok(())
}

/// Replaces every `${name}`, and removes `vars` and the `x-` keys, which only hold anchors.
pub(crate) fn expand(root: &mut Value, here: &str, report: &mut Report) {
    let Some(top) = root.as_object_mut() else { return };
    top.retain(|key, _| !key.starts_with("x-"));
    let mut definitions = match top.shift_remove("vars") {
        Some(Value::Object(map)) => map,
        None | Some(Value::Null) => Map::new(),
        Some(_) => {
            report.add(KeyPath::default().key("vars"), "must be a map of names and values");
            Map::new()
        }
    };
    definitions.entry("output").or_insert_with(|| top.get("output").cloned().unwrap_or(spec::DEFAULT_OUTPUT.into()));
    definitions.entry("here").or_insert_with(|| escape(here).into());
    let mut scope = Scope { definitions, values: HashMap::new(), open: Vec::new(), expanded: 0 };
    scope.walk(root, &KeyPath::default(), &mut |path, message| {
        report.add(path.clone(), message);
        report.unresolved.push(path.clone());
    });
}

/// Text that expands to itself.
fn escape(text: &str) -> String {
    text.replace("${", "$${")
}

/// Replaces `${here}` alone, in a file that another extends.
pub(crate) fn settle_here(value: &mut Value, here: &str) {
    match value {
        Value::String(text) => {
            let parts: Vec<_> = text.split("$${").map(|part| part.replace("${here}", &escape(here))).collect();
            *text = parts.join("$${");
        }
        Value::Array(list) => list.iter_mut().for_each(|value| settle_here(value, here)),
        Value::Object(map) => map.values_mut().for_each(|value| settle_here(value, here)),
        _ => {}
    }
}

/// Makes a tree expand to itself.
pub(crate) fn escape_all(value: &mut Value) {
    match value {
        Value::String(text) => *text = escape(text),
        Value::Array(list) => list.iter_mut().for_each(escape_all),
        Value::Object(map) => map.values_mut().for_each(escape_all),
        _ => {}
    }
}

struct Scope {
    definitions: Map<String, Value>,
    values: HashMap<String, Result<Value, String>>,
    /// The variables being worked out, outermost first.
    open: Vec<String>,
    expanded: usize,
}

impl Scope {
    fn walk(&mut self, value: &mut Value, path: &KeyPath, fault: &mut dyn FnMut(&KeyPath, String)) {
        match value {
            Value::String(text) => match self.text(text) {
                Ok(expanded) => *value = expanded,
                Err(message) => fault(path, message),
            },
            Value::Array(list) => {
                list.iter_mut().enumerate().for_each(|(i, value)| self.walk(value, &path.index(i), fault))
            }
            Value::Object(map) => map.iter_mut().for_each(|(key, value)| self.walk(value, &path.key(key), fault)),
            _ => {}
        }
    }

    fn text(&mut self, text: &str) -> Result<Value, String> {
        let mut result = String::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once("${") {
            if let Some(before) = before.strip_suffix('$') {
                result.extend([before, "${"]);
                rest = after;
                continue;
            }
            let (name, after) = after.split_once('}').ok_or("${ has no closing }; write $${ for the text itself")?;
            result += before;
            rest = after;
            match self.variable(name)? {
                value if text.len() == name.len() + 3 => return Ok(value),
                Value::String(value) => result += &value,
                value @ (Value::Number(_) | Value::Bool(_)) => result += &value.to_string(),
                _ => return Err(format!("the variable {name:?} is not text or a number, so it must stand alone")),
            }
        }
        Ok((result + rest).into())
    }

    fn variable(&mut self, name: &str) -> Result<Value, String> {
        if self.expanded > MOST_EXPANDED || self.open.len() > DEEPEST {
            return Err(format!("the variables expand past 16 MiB or {DEEPEST} levels"));
        }
        if self.open.iter().any(|open| open == name) {
            return Err(format!("a variable is defined by itself: {} -> {name}", self.open.join(" -> ")));
        }
        if !self.values.contains_key(name) {
            let unknown = || schema::unknown("variable", name, self.definitions.keys().map(String::as_str));
            let mut value = self.definitions.get(name).ok_or_else(unknown)?.clone();
            let mut fault = None;
            self.open.push(name.into());
            self.walk(&mut value, &KeyPath::default(), &mut |_, message| _ = fault.get_or_insert(message));
            self.open.pop();
            self.values.insert(name.into(), fault.map_or(Ok(value), Err));
        }
        let value = self.values[name].clone()?;
        self.expanded += value.to_string().len();
        Ok(value)
    }
}
