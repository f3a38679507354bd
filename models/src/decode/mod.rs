//! Decoding with continuous batching, plain or speculative.
//!
//! A token is picked from its logits and a seed that only its row and position decide. Drafts are greedy, and a
//! drafted token is accepted if it is the token that the target picks. That is rejection sampling with a certain proposal, as
//! the servers do it, and it gives the very tokens of plain decoding.

mod batching;
mod config;
mod dry_run;
mod passes;

pub use batching::{Answer, Decoder, Request};
pub use config::DecoderConfig;

#[allow(deprecated)]
pub use crate::compat::decode::Setup;
