//! `json.dumps` as Python spells it, which is what transformers gives templates as `tojson`.

use std::io::{self, Write};

use minijinja::value::{Kwargs, Value};
use minijinja::{Error, ErrorKind};
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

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

    /// Rust switches to an exponent where Python does, but writes it with no sign and no padding.
    fn write_f64<W: ?Sized + Write>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        let text = format!("{value:?}");
        match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
            Some((digits, exponent)) => write!(out, "{digits}e{exponent:+03}"),
            None => out.write_all(text.as_bytes()),
        }
    }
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

pub(super) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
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
