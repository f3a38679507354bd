//! From the text of a pipeline file to typed settings, with every fault on the way noted.

pub(crate) mod devices;
pub(crate) mod extends;
pub(crate) mod report;
pub(crate) mod schema;
pub(crate) mod spec;
pub(crate) mod variables;
pub(crate) mod yaml;
