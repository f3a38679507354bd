//! The checked reading of keys in a `config.json`.

use serde::Deserialize;
use serde_json::Value;

/// No size in a config may pass this, so that products of two or three cannot overflow.
pub(crate) const LARGEST_SIZE: usize = 1 << 20;
pub(crate) const MOST_LAYERS: usize = 1024;

pub(crate) fn optional<'a, T: Deserialize<'a>>(config: &'a Value, key: &str) -> Result<Option<T>, String> {
    Option::deserialize(&config[key]).map_err(|error| format!("{key}: {error}"))
}

pub(crate) fn size(config: &Value, key: &str) -> Result<Option<usize>, String> {
    match optional(config, key)? {
        Some(size) if !(1..=LARGEST_SIZE).contains(&size) => {
            Err(format!("{key} is {size}, outside 1 to {LARGEST_SIZE}"))
        }
        size => Ok(size),
    }
}

pub(crate) fn required(config: &Value, key: &str) -> Result<usize, String> {
    size(config, key)?.ok_or_else(|| format!("{key} is missing"))
}

/// A switch that is off unless the config sets it.
pub(crate) fn flag(config: &Value, key: &str) -> Result<bool, String> {
    optional(config, key).map(Option::unwrap_or_default)
}

/// The token ids under a key that holds one, a list or none.
pub(crate) fn token_ids(config: &Value, key: &str) -> Vec<u32> {
    let values = config[key].as_array().map_or(std::slice::from_ref(&config[key]), Vec::as_slice);
    values.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

/// A finite number above 0, or `usual`.
pub(crate) fn positive(config: &Value, key: &str, usual: f32) -> Result<f32, String> {
    let value = optional(config, key)?.unwrap_or(usual);
    if value > 0.0 && value.is_finite() { Ok(value) } else { Err(format!("{key} is {value}, but must be above 0")) }
}

/// Refuses a config that gives any of these keys another value than the one that is implemented.
pub(crate) fn only(config: &Value, implemented: Value) -> Result<(), String> {
    for (key, value) in implemented.as_object().into_iter().flatten() {
        let given = &config[key];
        if !(given.is_null() || given == value || given.as_f64().is_some_and(|given| Some(given) == value.as_f64())) {
            return Err(format!("{key} {given} is not supported; only {value} is"));
        }
    }
    Ok(())
}
