//! The lines of `metrics.jsonl` as TensorBoard's event records.
//!
//! The messages are the parts of `tensorflow.Event` and `tensorflow.Summary` that scalars need.

use std::time::SystemTime;

use prost::Message;
use serde_json::Value;

const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".dflash-flow";

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

/// Seconds since 1970.
pub(crate) fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// A name that sorts after those of earlier files, as TensorBoard expects.
pub(super) fn file_name() -> String {
    format!("{PREFIX}{:.6}{SUFFIX}", now())
}

pub(super) fn is_ours(name: &str) -> bool {
    name.starts_with(PREFIX) && name.ends_with(SUFFIX)
}

/// The record that starts a file.
pub(super) fn header() -> Vec<u8> {
    record(&Event { wall_time: now(), step: 0, file_version: Some("brain.Event:2".into()), summary: None })
}

/// A line's numbers, tagged `node/key`.
pub(super) fn scalars(line: &Value) -> Vec<u8> {
    let figures = line.as_object().into_iter().flatten().filter(|(key, _)| !["step", "time"].contains(&key.as_str()));
    let scalar = |(key, value): (&String, &Value)| {
        Some(Scalar { tag: format!("{}/{key}", line["node"].as_str()?), simple_value: Some(value.as_f64()? as f32) })
    };
    record(&Event {
        wall_time: line["time"].as_f64().unwrap_or_default(),
        step: line["step"].as_i64().unwrap_or_default(),
        file_version: None,
        summary: Some(Summary { value: figures.filter_map(scalar).collect() }),
    })
}

/// The length and the message, each followed by its masked CRC-32C.
fn record(event: &Event) -> Vec<u8> {
    let masked = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let message = event.encode_to_vec();
    let length = (message.len() as u64).to_le_bytes();
    [&length[..], &masked(&length), &message, &masked(&message)].concat()
}
