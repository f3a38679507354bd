//! Values as Python and Jinja2 write and test them, where minijinja differs. transformers' `tojson` is `json.dumps`.

use std::io::{self, Write};

use minijinja::value::{Kwargs, Value, ValueKind};
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

const WIDEST_MARGIN: usize = 1024;

struct Python {
    indent: Option<usize>,
    comma: String,
    colon: String,
    ascii: bool,
    depth: usize,
    /// Whether the list or map that is being closed had entries.
    filled: bool,
}

impl Python {
    fn line<W: ?Sized + Write>(&self, out: &mut W) -> io::Result<()> {
        self.indent.map_or(Ok(()), |indent| write!(out, "\n{:1$}", "", indent.min(64) * self.depth))
    }

    fn open<W: ?Sized + Write>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        (self.depth, self.filled) = (self.depth + 1, false);
        out.write_all(bracket)
    }

    fn entry<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.filled = true;
        out.write_all(if first { b"" } else { self.comma.as_bytes() })?;
        self.line(out)
    }

    fn close<W: ?Sized + Write>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        if std::mem::replace(&mut self.filled, true) {
            self.line(out)?;
        }
        out.write_all(bracket)
    }
}

impl Formatter for Python {
    fn begin_array<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"[")
    }

    fn begin_array_value<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.entry(out, first)
    }

    fn end_array<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"]")
    }

    fn begin_object<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"{")
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.entry(out, first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.colon.as_bytes())
    }

    fn end_object<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"}")
    }

    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        if !self.ascii {
            return out.write_all(text.as_bytes());
        }
        text.encode_utf16()
            .try_for_each(|unit| if unit < 127 { out.write_all(&[unit as u8]) } else { write!(out, "\\u{unit:04x}") })
    }

    fn write_f64<W: ?Sized + Write>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        out.write_all(float(value).as_bytes())
    }
}

/// Rust switches to an exponent where Python does, but writes it with no sign and no padding.
fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// Python's `str`, if minijinja would write the value otherwise.
fn python_str(value: &Value) -> Option<String> {
    let repr =
        |value: &Value| python_str(value).or_else(|| value.as_str().map(quoted)).unwrap_or_else(|| value.to_string());
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Number if !value.is_integer() => f64::try_from(value.clone()).ok().map(float),
        ValueKind::Seq => Some(format!("[{}]", items().map(|item| repr(&item)).collect::<Vec<_>>().join(", "))),
        ValueKind::Map => {
            let entry = |key: Value| format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default()));
            Some(format!("{{{}}}", items().map(entry).collect::<Vec<_>>().join(", ")))
        }
        _ => None,
    }
}

/// Python's `repr` of a string.
fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let spell = |c: char| match c {
        '\n' | '\r' | '\t' | '\\' => c.escape_default().to_string(),
        _ if c == quote => format!("\\{c}"),
        _ if c.is_control() || c == '\u{a0}' => format!("\\x{:02x}", u32::from(c)),
        _ => c.to_string(),
    };
    format!("{quote}{}{quote}", text.chars().map(spell).collect::<String>())
}

/// Jinja2's, which keeps a last line break.
fn indent(
    text: &str,
    width: Option<usize>,
    first: Option<bool>,
    blank: Option<bool>,
    named: Kwargs,
) -> Result<String, Error> {
    let margin = " ".repeat(width.or(named.get("width")?).unwrap_or(4).min(WIDEST_MARGIN));
    let [first, blank] = [first.or(named.get("first")?), blank.or(named.get("blank")?)].map(|is| is == Some(true));
    let line = |(number, line): (usize, &str)| {
        let is_indented = if number == 0 { first } else { blank || !line.is_empty() };
        format!("{}{line}", if is_indented { &margin } else { "" })
    };
    Ok(format!("{text}\n").lines().enumerate().map(line).collect::<Vec<_>>().join("\n"))
}

pub(super) fn install(environment: &mut Environment<'_>) {
    environment.add_filter("tojson", tojson);
    environment.add_filter("indent", indent);
    environment.add_filter("string", |value: &Value| python_str(value).unwrap_or_else(|| value.to_string()));
    environment.set_formatter(|out, state, value| {
        super::growth::check(value)?;
        minijinja::escape_formatter(out, state, python_str(value).map(Value::from).as_ref().unwrap_or(value))
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    // Jinja2 asks for a length and for items, which strings and maps have too.
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::Seq | ValueKind::String | ValueKind::Map)
    });
}

/// With its usual separators, and text left as it is.
pub(super) fn dumps(value: &serde_json::Value) -> String {
    let mut text = Vec::new();
    let comma = ", ".into();
    let colon = ": ".into();
    let python = Python { indent: None, comma, colon, ascii: false, depth: 0, filled: false };
    value.serialize(&mut Serializer::with_formatter(&mut text, python)).expect("a value can be written to memory");
    String::from_utf8(text).expect("JSON is UTF-8")
}

fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let failure = |error: serde_json::Error| Error::new(ErrorKind::InvalidOperation, error.to_string());
    let mut json = serde_json::to_value(value).map_err(failure)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let indent: Option<usize> = options.get("indent")?;
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        _ => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    let mut text = Vec::new();
    let python = Python { indent, comma, colon, ascii, depth: 0, filled: false };
    json.serialize(&mut Serializer::with_formatter(&mut text, python)).map_err(failure)?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}
