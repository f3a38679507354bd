//! Training data: files, the rows in them, and the steps that rows are dealt into.

pub(crate) mod files;
pub(crate) mod row;
pub(crate) mod steps;
