//! Items as they cross to a plugin and back: JSON, with their tensors in shared memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use dflash_engine::{Item, NodeResult, Outputs, Work};
use dflash_kernels::{Device, DeviceCopier, Dtype, Pool, Stream, Transfer};
use dflash_models::chat::Tokens;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::items::{Features, FeaturesInfo, Metrics, Row, Rows, RowsInfo};

/// Tensors start at multiples of this many bytes.
const ALIGNMENT: u64 = 64;
/// The most bytes in a tensor of an item that only plugins know.
const LARGEST_TENSOR: u64 = 4 << 30;
const SIZES: [(&str, u64); 8] =
    [("u8", 1), ("bf16", 2), ("f16", 2), ("f32", 4), ("i32", 4), ("u32", 4), ("f64", 8), ("i64", 8)];

/// A tensor in shared memory, row-major and little-endian.
#[derive(Clone, Serialize, Deserialize)]
struct Shared {
    dtype: String,
    shape: Vec<u64>,
    offset: u64,
}

#[derive(Serialize, Deserialize)]
struct WireRow {
    #[serde(default)]
    epoch: u64,
    number: u64,
    input_ids: Vec<u32>,
    loss_mask: Vec<u8>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct WireItem {
    rows: Vec<WireRow>,
    tensors: BTreeMap<String, Shared>,
    data: Value,
}

/// An item of a type that a pipeline file names, and that only plugins read.
struct Opaque {
    kind: String,
    rows: Rows,
    tensors: Vec<(String, Shared, Vec<u8>)>,
    data: Value,
    bytes: usize,
}

impl Item for Opaque {
    const TYPE: &'static str = "opaque";

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn kind(&self) -> &str {
        &self.kind
    }
}

/// A memory file for each direction. They have no names, so they go with the last process that has them open.
pub(super) struct Memory {
    to_plugin: File,
    from_plugin: File,
}

impl Memory {
    pub(super) fn new() -> std::io::Result<Self> {
        let file = || memfd_create("dflash-flow", MemfdFlags::CLOEXEC).map(File::from);
        Ok(Self { to_plugin: file()?, from_plugin: file()? })
    }

    /// As if a plugin had written these bytes.
    pub(super) fn holding(bytes: &[u8]) -> std::io::Result<Self> {
        let memory = Self::new()?;
        memory.from_plugin.write_all_at(bytes, 0).map(|()| memory)
    }

    /// The paths by which the plugin opens them.
    pub(super) fn paths(&self) -> Value {
        let path = |file: &File| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        serde_json::json!({"input": path(&self.to_plugin), "output": path(&self.from_plugin)})
    }
}

/// What a plugin's items must stay within, since the nodes after it have planned their memory.
pub(super) struct Limits<'a> {
    pub(super) rows: Option<&'a RowsInfo>,
    pub(super) features: Option<&'a FeaturesInfo>,
    pub(super) vocabulary: Option<u32>,
}

/// One replica's side of the crossing.
pub(super) struct Wire<'a> {
    memory: Memory,
    limits: Limits<'a>,
    copier: DeviceCopier,
    pool: Pool,
    stream: Stream,
    /// The rows of the last call.
    sent: Vec<Rows>,
}

impl<'a> Wire<'a> {
    pub(super) fn new(memory: Memory, limits: Limits<'a>, host: &Device, origins: &[Device]) -> NodeResult<Self> {
        Ok(Self {
            memory,
            limits,
            copier: DeviceCopier::new(host, origins),
            pool: host.pool(),
            stream: host.stream()?,
            sent: vec![],
        })
    }

    /// The items of inputs that carry these types, each with whether those are a drafter's metrics.
    pub(super) fn send<'t>(
        &mut self,
        work: &Work,
        types: impl Iterator<Item = (&'t str, bool)>,
    ) -> NodeResult<Vec<Vec<WireItem>>> {
        let Self { memory: Memory { to_plugin, .. }, copier, sent, .. } = self;
        let mut end = 0u64;
        let mut inputs = Vec::new();
        sent.clear();
        let mut place = |bytes: usize| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + bytes as u64;
            start
        };
        let mut with_rows = |rows: &Rows| {
            sent.push(rows.clone());
            let row = |Row { epoch, number, tokens, .. }: &Row| WireRow {
                epoch: *epoch,
                number: *number,
                input_ids: tokens.ids.clone(),
                loss_mask: tokens.mask.iter().map(|&is| is.into()).collect(),
            };
            WireItem { rows: rows.0.iter().map(row).collect(), ..WireItem::default() }
        };
        for (port, (kind, are_metrics)) in types.enumerate() {
            let mut items = Vec::new();
            match kind {
                Rows::TYPE => items.extend(work.items(port).map(&mut with_rows)),
                _ if are_metrics => {
                    items.extend(
                        work.items(port).map(|Metrics { line }| WireItem { data: line.clone(), ..WireItem::default() }),
                    );
                }
                Features::TYPE => {
                    for Features { rows, values } in work.items(port) {
                        let tensor = copier.copy_to_host(values)?;
                        let offset = place(tensor.bytes());
                        let shape = vec![tensor.rows() as u64, tensor.cols() as u64];
                        tensor.visit_bytes(|at, part| to_plugin.write_all_at(part, offset + at as u64))?;
                        let dtype = if tensor.dtype() == Dtype::Bf16 { "bf16" } else { "f32" }.into();
                        items.push(WireItem {
                            tensors: [("features".into(), Shared { dtype, shape, offset })].into(),
                            ..with_rows(rows)
                        });
                    }
                }
                _ => {
                    for Opaque { rows, tensors, data, .. } in work.items(port) {
                        let mut item = WireItem { data: data.clone(), ..with_rows(rows) };
                        for (name, shared, bytes) in tensors {
                            let offset = place(bytes.len());
                            to_plugin.write_all_at(bytes, offset)?;
                            item.tensors.insert(name.clone(), Shared { offset, ..shared.clone() });
                        }
                        items.push(item);
                    }
                }
            }
            inputs.push(items);
        }
        Ok(inputs)
    }

    /// Takes in one envelope's items for outputs that carry these types, and counts their rows and tokens.
    pub(super) fn receive(&self, ports: Vec<Vec<WireItem>>, types: &[&str]) -> NodeResult<(Outputs, [usize; 2])> {
        if ports.len() > types.len() {
            return Err(
                format!("it has items for {} outputs, but the pipeline declares {}", ports.len(), types.len()).into()
            );
        }
        let mut outputs = Outputs::default();
        let mut counts = [0, 0];
        for (port, (items, &kind)) in ports.into_iter().zip(types).enumerate() {
            for WireItem { rows, tensors, data } in items {
                let rows = Rows(rows.into_iter().map(|row| self.row(row)).collect::<Result<_, _>>()?);
                counts = [counts[0] + rows.0.len(), counts[1] + rows.tokens()];
                let limits = self.limits.rows.filter(|_| [Rows::TYPE, Features::TYPE].contains(&kind));
                if let Some(most) =
                    limits.filter(|most| rows.0.len() > most.most_rows || rows.tokens() > most.most_tokens)
                {
                    let found = (rows.0.len(), rows.tokens());
                    let most = (most.most_rows, most.most_tokens);
                    return Err(format!(
                        "a micro-batch has {found:?} rows and tokens, but at most {most:?} were planned for"
                    )
                    .into());
                }
                match kind {
                    Rows::TYPE | Features::TYPE if rows.0.is_empty() => {}
                    Rows::TYPE => outputs.push(port, rows),
                    Features::TYPE => {
                        let values =
                            self.features(tensors.get("features").ok_or("it has no tensor named features")?, &rows)?;
                        outputs.push(port, Features { rows, values });
                    }
                    _ => outputs.push(port, self.opaque(kind, rows, tensors, data)?),
                }
            }
        }
        Ok((outputs, counts))
    }

    fn row(&self, WireRow { epoch, number, input_ids: ids, loss_mask: mask }: WireRow) -> Result<Row, String> {
        if ids.is_empty() || ids.len() != mask.len() {
            return Err(format!("row {number} has {} input_ids and {} entries in loss_mask", ids.len(), mask.len()));
        }
        if let Some((id, size)) = ids.iter().max().zip(self.limits.vocabulary).filter(|(id, size)| *id >= size) {
            return Err(format!("row {number} has the token {id}, outside the target's vocabulary of {size}"));
        }
        // A prompt that comes back as it went keeps its later turns.
        let same =
            self.sent.iter().flat_map(|rows| rows.0.iter()).find(|row| row.number == number && row.tokens.ids == ids);
        let prompt = same.and_then(|row| row.prompt.clone());
        let mask = mask.into_iter().map(|is| is != 0).collect();
        Ok(Row { epoch, number, tokens: Tokens { ids, mask }, prompt })
    }

    /// A tensor's bytes, if it lies within the shared memory.
    fn size(&self, Shared { dtype, shape, offset }: &Shared) -> NodeResult<u64> {
        let (_, each) =
            SIZES.iter().find(|(name, _)| name == dtype).ok_or_else(|| format!("the dtype {dtype:?} is unknown"))?;
        let bytes = shape.iter().fold(*each, |bytes, &size| bytes.saturating_mul(size));
        let there = self.memory.from_plugin.metadata()?.len();
        if offset.saturating_add(bytes) > there {
            return Err(format!(
                "a tensor of the shape {shape:?} at {offset} passes the shared memory's {there} bytes"
            )
            .into());
        }
        Ok(bytes)
    }

    /// Read with system calls and not mapped, so that nothing the plugin does to the file can crash this process.
    fn features(&self, shared: &Shared, rows: &Rows) -> NodeResult<Transfer> {
        let FeaturesInfo { model, tapped, .. } = self.limits.features.ok_or("it has not described its features")?;
        let size = (rows.tokens(), model.spec.feature_width(tapped));
        let dtype = [("f32", Dtype::F32), ("bf16", Dtype::Bf16)].into_iter().find(|(name, _)| *name == shared.dtype);
        let Some((_, dtype)) = dtype.filter(|_| shared.shape == [size.0 as u64, size.1 as u64]) else {
            return Err(format!(
                "its features are {} of the shape {:?}, but must be f32 or bf16 of the shape [{}, {}]",
                shared.dtype, shared.shape, size.0, size.1
            )
            .into());
        };
        self.size(shared)?;
        let read = |at: usize, part: &mut [u8]| -> NodeResult {
            Ok(self.memory.from_plugin.read_exact_at(part, shared.offset + at as u64)?)
        };
        Ok(Transfer::new(&self.stream, self.pool.take_filled(size, dtype, read)?)?)
    }

    fn opaque(&self, kind: &str, rows: Rows, shared: BTreeMap<String, Shared>, data: Value) -> NodeResult<Opaque> {
        let mut tensors = Vec::new();
        let mut bytes = rows.bytes() + data.to_string().len();
        for (name, shared) in shared {
            let size = Some(self.size(&shared)?).filter(|&size| size <= LARGEST_TENSOR);
            let mut values = vec![0; size.ok_or_else(|| format!("its tensor {name:?} has over 4 GiB"))? as usize];
            self.memory.from_plugin.read_exact_at(&mut values, shared.offset)?;
            bytes += values.len();
            tensors.push((name, shared, values));
        }
        Ok(Opaque { kind: kind.into(), rows, tensors, data, bytes })
    }
}
