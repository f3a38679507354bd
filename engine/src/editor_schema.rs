//! The JSON Schema of pipeline files, for editors.

use serde_json::{Value, json};

use crate::file::schema::of;
use crate::file::spec::{Checkpoint, EdgeSpec, File, NodeSpec};
use crate::{Kind, Registry};

/// A struct's schema as a file may meet it: no unknown key, but merge keys, and a variable in place of any value.
fn as_written(mut schema: Value) -> Value {
    let Some(keywords) = schema.as_object_mut() else { return schema };
    keywords.retain(|keyword, _| !["$schema", "title"].contains(&keyword.as_str()));
    for property in schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flat_map(|p| p.values_mut())
    {
        let shown =
            ["description", "default"].map(|key| (key, property.as_object_mut().and_then(|p| p.shift_remove(key))));
        *property = json!({"anyOf": [with_variables(property.take()), {"type": "null"}]});
        shown.into_iter().filter_map(|(key, value)| Some((key, value?))).for_each(|(key, value)| property[key] = value);
    }
    schema["patternProperties"] = json!({"^<<$": true});
    schema["additionalProperties"] = false.into();
    schema
}

fn with_variables(mut schema: Value) -> Value {
    if let Some(items) = schema.get_mut("items") {
        *items = with_variables(items.take());
    }
    json!({"anyOf": [schema, {"type": "string", "pattern": "\\$\\{"}]})
}

/// Lets the parameters that take artifacts name them.
fn with_references(mut schema: Value, kind: &Kind) -> Value {
    let reference = json!({
        "type": "object", "properties": {"from": {"type": "string"}}, "required": ["from"], "additionalProperties": false,
    });
    for &(key, _) in kind.reads {
        let takes_list = kind.parameters.iter().any(|p| p.name == key && p.types.iter().any(|name| name == "array"));
        let path = json!({"anyOf": [{"type": "string"}, reference]});
        let entry = json!({"type": "object", "properties": {"path": path}, "required": ["path"]});
        let list = json!({"type": "array", "items": {"anyOf": [path, entry]}});
        if let Some(forms) = schema["properties"][key]["anyOf"].as_array_mut() {
            forms.extend([reference.clone()].into_iter().chain(takes_list.then_some(list)));
        }
    }
    schema
}

/// The schema of the nodes, with any key left out and any node null.
fn without_required(mut nodes: Value) -> Value {
    let node = &mut nodes["anyOf"][0]["anyOf"][0]["additionalProperties"];
    node["required"] = json!([]);
    for kind in node["allOf"].as_array_mut().into_iter().flatten() {
        kind["then"]["properties"]["params"]["required"] = json!([]);
    }
    *node = json!({"anyOf": [node.take(), {"type": "null"}]});
    nodes
}

impl Registry {
    /// The schema of a pipeline file that may name these kinds.
    pub fn schema(&self) -> Value {
        let name = |kind: &Kind| kind.declaration.kind;
        let of_kind = |kind: &Kind| {
            let params = json!({"properties": {"params": with_references(as_written(kind.schema.clone()), kind)}});
            json!({"if": {"properties": {"kind": {"const": name(kind)}}, "required": ["kind"]}, "then": params})
        };
        let choice = |kind: &Kind| json!({"const": name(kind), "description": kind.declaration.about});
        let mut node = of::<NodeSpec>();
        node["properties"]["kind"]["oneOf"] = self.kinds().iter().map(choice).collect();
        let mut node = as_written(node);
        node["allOf"] = self.kinds().iter().map(of_kind).collect();
        let mut file = of::<File>();
        file["properties"]["nodes"]["additionalProperties"] = node;
        file["properties"]["nodes"]["propertyNames"] = json!({"pattern": "^[A-Za-z0-9_-]{1,100}$"});
        file["properties"]["edges"]["items"] = as_written(of::<EdgeSpec>());
        file["properties"]["checkpoint"]["allOf"] = json!([as_written(of::<Checkpoint>())]);
        let mut file = as_written(file);
        file["patternProperties"]["^x-"] = true.into();
        // A file that extends another gives only what differs, and the merged pipeline is what must be whole.
        let whole = file["properties"]["nodes"].take();
        file["properties"]["nodes"] = json!({"description": whole["description"]});
        file["if"] = json!({"required": ["extends"]});
        file["else"] = json!({"properties": {"nodes": whole}});
        file["then"] = json!({"properties": {"nodes": without_required(whole)}});
        file["title"] = "A dflash-flow pipeline".into();
        file["$schema"] = "http://json-schema.org/draft-07/schema#".into();
        file
    }
}
