//! One partition on disk: segments, indexes, leader epochs, producer state, transactions, recovery, retention and compaction.
//!
//! A [`LogManager`] manages a data directory, and opens a [`Log`] for each partition in it. Every call is synchronous,
//! except that a repair awaits its peer.
//!
//! The owner of a log keeps it under a lock, and must not wait for the disk while it holds that lock. So all work on
//! files has three steps, a write included. A `begin_*` method creates a job, the job runs without the lock while
//! appends and reads continue, and a `finish_*` method applies the result. Jobs on one log may overlap. A job has no
//! effect if the log was truncated while it ran. A read uses a [`LogSnapshot`], and a truncation [takes](Log::take) the
//! log.
//!
//! This crate is internal to Highwater: its items may change in any release. Its file formats may not.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod abort_index;
mod checked_file;
mod checkpoint;
mod constraints;
mod cursor;
mod epoch_file;
mod epochs;
mod error;
mod files;
mod identity;
mod index;
pub mod inspect;
mod key_map;
mod lazy_box;
mod log;
mod manager;
pub mod power_loss;
mod producers;
mod scrub_queue;
mod segment;
mod segment_list;
mod set_aside;
#[cfg(test)]
mod tests;
mod transactions;
mod verifier;
mod warm_checkpoint;
mod warm_checkpoint_file;

pub use abort_index::AbortedTransaction;
pub use error::{FollowerAppendError, LogError, ReadError, SequenceError};
pub use log::*;
pub use manager::{LogDirEntry, LogManager, LogManagerOptions};
pub use producers::{LastMarker, ProducerSummary};
pub use set_aside::TruncatedTail;
pub use transactions::OpenTransaction;
