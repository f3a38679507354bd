//! Reads a map into a struct by the struct's own schema, reporting every fault and not just the first.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::report::{KeyPath, Report};

/// One key of a struct of settings.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// The key.
    pub name: String,
    /// Its doc comment.
    pub about: String,
    /// The JSON types that it takes, without null.
    pub types: Vec<String>,
    /// The words that it takes, if it is a choice.
    pub choices: Vec<String>,
    /// The least number that it takes.
    pub minimum: Option<f64>,
    /// The greatest.
    pub maximum: Option<f64>,
    /// Whether it must be given.
    pub required: bool,
    /// Its default, unless that depends on the model or the machine.
    pub default: Option<Value>,
    /// Whether it is a list of numbers.
    holds_numbers: bool,
}

/// The name most like `name`, if any is close.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name: String = name.to_lowercase().chars().take(64).collect();
    let scored = known.into_iter().map(|other| (strsim::jaro_winkler(&name, other), other));
    scored
        .filter(|(score, other)| *score > 0.75 || strsim::levenshtein(&name, other) == 1)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, other)| other)
}

/// Says that a name is unknown, and which is nearest or else which there are.
pub(crate) fn unknown<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    match nearest(name, known.iter().copied()) {
        Some(other) => format!("unknown {what} {name:?}; did you mean {other:?}?"),
        None if known.is_empty() => format!("unknown {what} {name:?}; there are none"),
        None => {
            format!("unknown {what} {name:?}; use one of {}", known[..known.len().min(30)].join(", ").escape_debug())
        }
    }
}

/// A type's schema, with no references.
pub(crate) fn of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

pub(crate) fn parameters<T: JsonSchema>() -> Vec<Parameter> {
    let schema = of::<T>();
    let parameter = |(name, property): (&String, &Value)| Parameter {
        name: name.clone(),
        about: property["description"].as_str().unwrap_or_default().replace('\n', " "),
        types: words(property, &["type"]).into_iter().filter(|word| word != "null").collect(),
        choices: words(property, &["enum", "const"]),
        minimum: property["minimum"].as_f64(),
        maximum: property["maximum"].as_f64(),
        holds_numbers: property["items"]["type"] == "integer" || property["items"]["type"] == "number",
        required: schema["required"].as_array().is_some_and(|names| names.contains(&name.as_str().into())),
        default: property.get("default").filter(|default| !default.is_null()).cloned(),
    };
    schema["properties"].as_object().into_iter().flatten().map(parameter).collect()
}

/// The strings under `keys` in a schema and in its alternatives, each once.
fn words(schema: &Value, keys: &[&str]) -> Vec<String> {
    let each = |key: &str| schema[key].as_array().map_or(std::slice::from_ref(&schema[key]), Vec::as_slice);
    let own = keys.iter().flat_map(|key| each(key)).filter_map(|word| word.as_str().map(String::from));
    let alternatives = ["oneOf", "anyOf"].into_iter().flat_map(each).filter(|schema| schema.is_object());
    let mut all: Vec<_> = own.chain(alternatives.flat_map(|schema| words(schema, keys))).collect();
    all.dedup();
    all
}

/// The number or truth value that a text spells, or else the value as it is.
fn unquoted(value: Value) -> Value {
    let spelt = value.as_str().and_then(|text| super::yaml::parse(text, &mut Report::default()).ok());
    spelt.filter(|spelt| spelt.is_number() || spelt.is_boolean()).unwrap_or(value)
}

impl Parameter {
    /// The value as its type wants it, where only the quotes were wrong, or what is wrong with it.
    fn admit(&self, value: &Value) -> Result<Value, String> {
        let takes = |name: &str| self.types.iter().any(|word| word == name);
        let value = match value {
            Value::String(_) if !self.types.is_empty() && !takes("string") => unquoted(value.clone()),
            Value::Number(number) if takes("string") && !takes("number") && !takes("integer") => {
                number.to_string().into()
            }
            _ => value.clone(),
        };
        if let Some(word) =
            value.as_str().filter(|word| !self.choices.is_empty() && !self.choices.iter().any(|c| c == word))
        {
            return Err(unknown("value", word, self.choices.iter().map(String::as_str)));
        }
        let value = match value {
            Value::Array(list) if self.holds_numbers => list.into_iter().map(unquoted).collect(),
            value => value,
        };
        let low = self.minimum.unwrap_or(f64::MIN);
        let high = self.maximum.unwrap_or(f64::MAX);
        match value.as_f64() {
            Some(number) if number < low => Err(format!("must be at least {low}, not {value}")),
            Some(number) if number > high => Err(format!("must be at most {high}, not {value}")),
            Some(number) if self.types == ["integer"] && value.is_f64() && number.fract() == 0.0 => {
                Ok((number as i64).into())
            }
            Some(_) if self.types == ["integer"] && value.is_f64() => {
                Err(format!("must be a whole number, not {value}"))
            }
            None if self.types == ["integer"] || self.types == ["number"] => {
                Err(format!("must be a number, not {value}"))
            }
            _ => Ok(value),
        }
    }
}

/// Reads a struct. Faulty keys are reported and left at their defaults; `None` if a required one is among them.
pub(crate) fn parse<T: DeserializeOwned + JsonSchema>(value: &Value, path: &KeyPath, report: &mut Report) -> Option<T> {
    let parameters = parameters::<T>();
    let empty = Map::new();
    let names = || parameters.iter().map(|parameter| parameter.name.as_str());
    let Some(given) = value.as_object().or(value.is_null().then_some(&empty)) else {
        report.add(
            path.clone(),
            format!("must be a map with keys such as {}", names().take(3).collect::<Vec<_>>().join(", ")),
        );
        return None;
    };
    let mut admitted = Map::new();
    for (key, value) in given {
        match parameters.iter().find(|parameter| parameter.name == *key) {
            _ if report.is_full() => return None,
            None => report.add(path.key(key), unknown("key", key, names())),
            Some(_) if value.is_null() => {}
            Some(parameter) => match parameter.admit(value) {
                Ok(value) => _ = admitted.insert(key.clone(), value),
                Err(message) => report.add(path.key(key), message),
            },
        }
    }
    for parameter in parameters.iter().filter(|p| p.required && given.get(&p.name).is_none_or(Value::is_null)) {
        report.add(path.clone(), format!("{} is missing. {}", parameter.name, parameter.about));
    }
    loop {
        let error = match serde_path_to_error::deserialize(&Value::Object(admitted.clone())) {
            Ok(parsed) => return Some(parsed),
            Err(error) => error,
        };
        // An error with no key is a required one's absence, which was reported above.
        let mut segments = error.path().iter();
        let Some(serde_path_to_error::Segment::Map { key }) = segments.next() else { return None };
        let place = match segments.next() {
            Some(serde_path_to_error::Segment::Seq { index }) => path.key(key).index(*index),
            _ => path.key(key),
        };
        report.add(place, error.inner().to_string());
        admitted.remove(key)?;
    }
}
