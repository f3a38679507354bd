//! The GGUF container, version 3.

use std::io::{self, Write};

const ALIGNMENT: usize = 32;

/// A value of the metadata.
pub(super) enum Entry {
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    Text(String),
    /// All of one type, and not empty.
    List(Vec<Entry>),
}

impl Entry {
    fn type_id(&self) -> u32 {
        match self {
            Self::U32(_) => 4,
            Self::I32(_) => 5,
            Self::F32(_) => 6,
            Self::Bool(_) => 7,
            Self::Text(_) => 8,
            Self::List(_) => 9,
        }
    }

    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::U32(number) => out.extend(number.to_le_bytes()),
            Self::I32(number) => out.extend(number.to_le_bytes()),
            Self::F32(number) => out.extend(number.to_le_bytes()),
            Self::Bool(is) => out.push((*is).into()),
            Self::Text(text) => put_text(text, out),
            Self::List(entries) => {
                out.extend(entries[0].type_id().to_le_bytes());
                put_count(entries.len(), out);
                entries.iter().for_each(|entry| entry.put(out));
            }
        }
    }
}

fn put_count(count: usize, out: &mut Vec<u8>) {
    out.extend((count as u64).to_le_bytes());
}

fn put_text(text: &str, out: &mut Vec<u8>) {
    put_count(text.len(), out);
    out.extend(text.as_bytes());
}

/// A tensor before its values are read.
pub(super) struct Header {
    pub(super) name: String,
    /// Outermost first, as in safetensors.
    pub(super) shape: Vec<usize>,
    /// Otherwise it is f32.
    pub(super) is_bf16: bool,
}

impl Header {
    fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * if self.is_bf16 { 2 } else { 4 }
    }
}

/// Writes a whole file. `values` gives those of the tensor with that number, so that one is in memory at a time.
pub(super) fn write(
    out: &mut dyn Write,
    metadata: &[(String, Entry)],
    tensors: &[Header],
    values: impl Fn(usize) -> io::Result<Vec<f32>>,
) -> io::Result<()> {
    const F32: u32 = 0;
    const BF16: u32 = 30;
    let mut head = [*b"GGUF", 3u32.to_le_bytes()].concat();
    put_count(tensors.len(), &mut head);
    put_count(metadata.len(), &mut head);
    for (key, entry) in metadata {
        put_text(key, &mut head);
        head.extend(entry.type_id().to_le_bytes());
        entry.put(&mut head);
    }
    let mut offset = 0;
    for tensor in tensors {
        put_text(&tensor.name, &mut head);
        head.extend((tensor.shape.len() as u32).to_le_bytes());
        tensor.shape.iter().rev().for_each(|&size| put_count(size, &mut head));
        head.extend(if tensor.is_bf16 { BF16 } else { F32 }.to_le_bytes());
        put_count(offset, &mut head);
        offset += tensor.bytes().next_multiple_of(ALIGNMENT);
    }
    let mut padded = |mut bytes: Vec<u8>| {
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        out.write_all(&bytes)
    };
    padded(head)?;
    tensors.iter().enumerate().try_for_each(|(number, tensor)| {
        let values = values(number)?.into_iter();
        padded(match tensor.is_bf16 {
            true => values.flat_map(|value| half::bf16::from_f32(value).to_le_bytes()).collect(),
            false => values.flat_map(f32::to_le_bytes).collect(),
        })
    })
}
