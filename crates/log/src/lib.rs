//! One partition on disk: segments, indexes, leader epochs, producer state, recovery and clean-up.
//!
//! A [`Storage`] is a data directory, and hands out a [`Log`] for each partition in it. Everything is synchronous. The
//! owner of a log keeps it under a lock, so slow work comes in three steps: a `begin_*` method takes what the work
//! needs, the job runs without the lock while appends and reads go on, and a last method takes in the result. Jobs on
//! one log may overlap, and one that a truncation has overtaken has no effect.
//!
//! This crate is internal to Highwater: its items may change in any release. Its file formats may not.

mod checked_file;
mod checkpoint;
mod cursor;
mod epoch_file;
mod epochs;
mod error;
mod files;
mod identity;
mod index;
pub mod inspect;
mod key_map;
mod log;
pub mod outage;
mod placement;
mod producers;
mod segment;
mod set_aside;
mod storage;
mod survey;
mod suspects;
#[cfg(test)]
mod tests;

pub use error::{FollowError, LogError, ReadError, SequenceError};
pub use log::*;
pub use set_aside::Cut;
pub use storage::{Found, Storage, StorageOptions};
