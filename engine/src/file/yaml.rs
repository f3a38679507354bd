//! All use of serde_yaml. Its own `Value` stops at the first repeated key and keeps no positions, so this module
//! builds the tree itself, and finds a position by parsing again and failing there on purpose.

use std::collections::HashMap;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::report::{KeyPath, Report, Segment};

/// The most values that a file may hold once its aliases are written out.
const MOST_VALUES: usize = 100_000;
/// The same for its text.
const MOST_TEXT: usize = 16 << 20;

/// The most brackets that may be open. The scanner takes time in the square of that.
const MOST_BRACKETS: usize = 1000;

/// A file that is not YAML: the message, and the line and column.
pub(crate) type Syntax = (String, Option<(usize, usize)>);

/// The tree of a document with merge keys applied. Repeated keys go to the report, and the first of them counts.
pub(crate) fn parse(text: &str, report: &mut Report) -> Result<Value, Syntax> {
    let depths = text.bytes().scan(0usize, |depth, byte| {
        *depth = (*depth + usize::from(b"[{".contains(&byte))).saturating_sub(usize::from(b"]}".contains(&byte)));
        Some(*depth)
    });
    if depths.max() > Some(MOST_BRACKETS) {
        return Err((format!("it has over {MOST_BRACKETS} brackets open at once"), None));
    }
    let mut reader = Reader { path: KeyPath::default(), report, values: 0, text: 0 };
    (&mut reader)
        .deserialize(serde_yaml::Deserializer::from_str(text))
        .map_err(|error| (error.to_string(), position(&error)))
}

/// The tree of a pipeline file as it is written, for a program that makes one from another.
pub fn from_yaml(text: &str) -> Result<Value, String> {
    parse(text, &mut Report::default()).map_err(|(message, _)| message)
}

/// A tree as YAML.
pub fn to_yaml(value: &Value) -> String {
    serde_yaml::to_string(value).expect("every JSON value is YAML")
}

fn position(error: &serde_yaml::Error) -> Option<(usize, usize)> {
    error.location().map(|location| (location.line(), location.column()))
}

/// The line and column of a path, or of the nearest place above it that the file has.
pub(crate) fn locate(text: &str, path: &KeyPath) -> (usize, usize) {
    let find = |depth| position(&Seek(&path.0[..depth]).deserialize(serde_yaml::Deserializer::from_str(text)).err()?);
    (0..=path.0.len()).rev().find_map(find).unwrap_or((1, 1))
}

struct Reader<'a> {
    path: KeyPath,
    report: &'a mut Report,
    values: usize,
    text: usize,
}

impl<'de> DeserializeSeed<'de> for &mut Reader<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        self.values += 1;
        if self.values > MOST_VALUES || self.text > MOST_TEXT {
            return Err(de::Error::custom(format!("its aliases expand past {MOST_VALUES} values or 16 MiB")));
        }
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Reader<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a plain value, a list or a map, with no !tag")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        // JSON would make null of infinity, and null means "the default".
        Ok(if value.is_finite() { value.into() } else { value.to_string().into() })
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        self.text += value.len();
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let mut values = Vec::new();
        loop {
            self.path.0.push(Segment::Index(values.len()));
            let value = list.next_element_seed(&mut *self)?;
            self.path.0.pop();
            let Some(value) = value else { return Ok(values.into()) };
            values.push(value);
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut map = Map::new();
        let mut seen = HashMap::<String, usize>::new();
        while let Some(key) = entries.next_key::<String>()? {
            let before = *seen.entry(key.clone()).and_modify(|count| *count += 1).or_default();
            self.text += key.len();
            self.path.0.push(Segment::Key(key.clone(), before));
            let value = entries.next_value_seed(&mut *self)?;
            if before > 0 {
                self.report.add(self.path.clone(), format!("{key:?} appears twice; rename or remove one"));
            } else if key == "<<" {
                for source in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice) {
                    let source =
                        source.as_object().ok_or_else(|| de::Error::custom("<< takes a map or a list of maps"))?;
                    source.iter().for_each(|(key, value)| _ = map.entry(key).or_insert_with(|| value.clone()));
                }
            } else {
                map.insert(key, value);
            }
            self.path.0.pop();
        }
        Ok(map.into())
    }
}

/// Walks down the rest of a path, and fails at its end.
struct Seek<'a>(&'a [Segment]);

/// A visitor that accepts nothing.
struct Refuse;

impl Visitor<'_> for Refuse {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("nothing")
    }
}

impl<'de> DeserializeSeed<'de> for Seek<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        if self.0.is_empty() { deserializer.deserialize_any(Refuse) } else { deserializer.deserialize_any(self) }
    }
}

impl<'de> Visitor<'de> for Seek<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list or a map")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        for index in 0.. {
            let next = match self.0[0] == Segment::Index(index) {
                true => list.next_element_seed(Seek(&self.0[1..]))?,
                false => list.next_element::<IgnoredAny>()?.map(drop),
            };
            if next.is_none() {
                break;
            }
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let mut seen = 0;
        while let Some(on_path) = entries.next_key_seed(SeekKey { path: self.0, seen: &mut seen })? {
            if on_path {
                entries.next_value_seed(Seek(&self.0[1..]))?
            } else {
                entries.next_value::<IgnoredAny>().map(drop)?
            }
        }
        Ok(())
    }
}

/// Says whether a key is the path's next, and fails if it is the path's last.
struct SeekKey<'a> {
    path: &'a [Segment],
    seen: &'a mut usize,
}

impl<'de> DeserializeSeed<'de> for SeekKey<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for SeekKey<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<bool, E> {
        let Segment::Key(wanted, before) = &self.path[0] else { return Ok(false) };
        *self.seen += usize::from(key == wanted);
        let on_path = key == wanted && *self.seen == before + 1;
        if on_path && self.path.len() == 1 { Err(E::custom("here")) } else { Ok(on_path) }
    }
}
