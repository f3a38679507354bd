//! Splits a file of any supported kind into rows of JSON. The kind is told by the content, since names often lie.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::Type;
use serde::Deserializer;
use serde::de::{Error, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

/// The longest row, in bytes.
pub(super) const LONGEST_ROW: usize = 16 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const BUFFER: usize = 1 << 20;

/// One row, as it is met.
pub(super) struct Record<'a> {
    /// Cut just past the limit, if it is longer.
    pub(super) text: &'a [u8],
    /// Where the text stands in the file itself, if it does.
    pub(super) offset: Option<u64>,
    /// Its line, in JSON Lines.
    pub(super) line: Option<u32>,
}

type Sink<'a> = &'a mut dyn FnMut(Record<'_>) -> io::Result<()>;

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

/// Gives `sink` each row of the file. Of a table, only the `columns` that matter are read.
pub(super) fn split(path: &Path, columns: &dyn Fn(&str) -> bool, sink: Sink<'_>) -> io::Result<()> {
    let mut file = BufReader::with_capacity(BUFFER, File::open(path)?);
    // A pipe cannot be read again.
    let is_seekable = file.get_ref().metadata()?.is_file();
    let unpacked: Box<dyn Read> = match file.fill_buf()? {
        [b'P', b'A', b'R', b'1', ..] => return table(File::open(path)?, columns, sink),
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        // The second is a frame to skip, which parallel compressors write first.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(file)?;
            decoder.window_log_max(31)?;
            Box::new(decoder)
        }
        _ => return json(file, is_seekable, sink),
    };
    let mut start = Vec::new();
    let mut unpacked = unpacked.take(BUFFER as u64);
    unpacked.read_to_end(&mut start)?;
    json(start.chain(BufReader::with_capacity(BUFFER, unpacked.into_inner())), false, sink)
}

fn json(mut reader: impl BufRead, is_in_place: bool, sink: Sink<'_>) -> io::Result<()> {
    let start = reader.fill_buf()?;
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [_, 0, ..] | [0, ..] = start {
        return Err(invalid("it is UTF-16 or not text at all; save it as UTF-8"));
    }
    let mark = if start.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
    let mut first_lines = start[mark..].split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(|l| !l.is_empty());
    match first_lines.next() {
        Some(b"{" | [b'[', ..]) => {
            let is_array = start[mark..].trim_ascii_start()[0] == b'[';
            reader.consume(mark);
            values(reader, is_array, sink)
        }
        // Lines that end in a carriage return alone, which no JSON string can hold.
        Some(line) if line.split(|&byte| byte == b'\r').skip(1).any(|rest| rest.starts_with(b"{")) => {
            reader.consume(mark);
            values(reader, false, sink)
        }
        _ => lines(reader, is_in_place, sink),
    }
}

fn lines(mut reader: impl BufRead, is_in_place: bool, sink: Sink<'_>) -> io::Result<()> {
    let mut text = Vec::new();
    let mut offset = 0;
    for line in 1.. {
        text.clear();
        let mut length = reader.by_ref().take(LONGEST_ROW as u64 + 8).read_until(b'\n', &mut text)?;
        if length == 0 {
            break;
        }
        // Files that were joined end to end have the mark on later lines too.
        let mut row = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text);
        match if text.ends_with(b"\n") { 0 } else { reader.skip_until(b'\n')? } {
            0 => row = row.trim_ascii(),
            rest => length += rest,
        }
        if !row.is_empty() {
            let start = offset + (row.as_ptr() as usize - text.as_ptr() as usize) as u64;
            sink(Record { text: row, offset: is_in_place.then_some(start), line: Some(line) })?;
        }
        offset += length as u64;
    }
    Ok(())
}

/// Fails once more than a row's worth has been read since the count was last cleared.
struct Metered<'a, R>(R, &'a Cell<usize>);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.get() > LONGEST_ROW + BUFFER {
            return Err(invalid("a row is longer than 16 MiB; as JSON Lines, only that row would be rejected"));
        }
        self.0.read(buffer).inspect(|length| self.1.set(self.1.get() + length))
    }
}

struct Elements<F>(F);

impl<'de, F: FnMut(&RawValue) -> io::Result<()>> Visitor<'de> for Elements<F> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an array of rows")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<(), A::Error> {
        while let Some(row) = elements.next_element::<Box<RawValue>>()? {
            self.0(&row).map_err(A::Error::custom)?;
        }
        Ok(())
    }
}

/// An array of rows, or rows that are each spread over lines. Neither can be read on past a fault.
fn values(reader: impl Read, is_array: bool, sink: Sink<'_>) -> io::Result<()> {
    let pending = Cell::new(0);
    let rows = Cell::new(0);
    let mut parser = serde_json::Deserializer::from_reader(BufReader::with_capacity(BUFFER, Metered(reader, &pending)));
    let mut take = |row: &RawValue| {
        pending.set(0);
        rows.set(rows.get() + 1);
        sink(Record { text: row.get().as_bytes(), offset: None, line: None })
    };
    let broken = |error: serde_json::Error| invalid(format!("it breaks off after row {}: {error}", rows.get()));
    if !is_array {
        return parser.into_iter::<Box<RawValue>>().try_for_each(|row| take(&row.map_err(broken)?));
    }
    parser.deserialize_seq(Elements(take)).map_err(broken)?;
    parser.end().map_err(|error| {
        invalid(format!(
            "more follows its array (line {}). If each line is a list of messages, write it as {{\"messages\": [...]}}",
            error.line()
        ))
    })
}

fn table(file: File, columns: &dyn Fn(&str) -> bool, sink: Sink<'_>) -> io::Result<()> {
    let reader = SerializedFileReader::new(file)?;
    let schema = reader.metadata().file_metadata().schema();
    let wanted: Vec<_> = schema.get_fields().iter().filter(|field| columns(field.name())).cloned().collect();
    if wanted.is_empty() {
        let names: Vec<_> = schema.get_fields().iter().map(|field| field.name()).take(12).collect();
        return Err(invalid(format!(
            "its columns are {names:?}, which make no known form of row; name them in fields"
        )));
    }
    let projection = Type::group_type_builder(schema.name()).with_fields(wanted).build()?;
    let mut text = Vec::new();
    for row in reader.get_row_iter(Some(projection))?.with_batch_size(64) {
        let mut row = row?.to_json_value();
        drop_nulls(&mut row);
        text.clear();
        serde_json::to_writer(&mut text, &row)?;
        sink(Record { text: &text, offset: None, line: None })?;
    }
    Ok(())
}

/// A table gives every object all the keys that any object in its column has.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Array(list) => list.iter_mut().for_each(drop_nulls),
        Value::Object(map) => map.retain(|_, value| {
            drop_nulls(value);
            !value.is_null()
        }),
        _ => {}
    }
}
