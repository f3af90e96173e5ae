//! Estimates the memory that transactional ids use, and limits its growth.
//!
//! Only growth is refused. Whatever a log holds is loaded, and a transaction can always end.

use kafka_protocol::ResponseError;

use super::ShardContext;
use super::entry::Entry;
use super::metadata::TransactionMetadata;
use super::rules::Change;

/// Clients show this error to the application. They would retry a coordinator's other errors without a word.
pub const OVER_LIMIT: ResponseError = ResponseError::PolicyViolation;
/// A transaction's record lists all its partitions, so this bounds the size of that record.
pub const MAX_PARTITIONS: usize = 20_000;

/// An entry, with its places in the manager's maps.
const ENTRY_BYTES: usize = 2 * size_of::<Entry>() + 256;
/// The first node of a map of partitions.
const TRANSACTION_BYTES: usize = 640;
/// A partition in that map, and in the task that sends its marker.
const PARTITION_BYTES: usize = 1024;

/// The limit that has refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Memory,
    Partitions,
}

pub fn entry_bytes(entry: &Entry) -> usize {
    let states = entry.committed.iter().chain(entry.next());
    states.map(|state| state_bytes(entry, state)).max().unwrap_or(0)
}

/// Returns whether the limits allow a change. New ids leave the last quarter to the transactions of the existing ones.
pub fn may_write(entry: &Entry, change: &Change, context: &mut ShardContext) -> bool {
    let Some(next) = &change.next else { return true };
    let more = state_bytes(entry, next).saturating_sub(entry.charged);
    let share = if entry.committed.is_some() { context.config.memory } else { context.config.memory / 4 * 3 };
    let exceeded = if next.partitions.len() > MAX_PARTITIONS {
        Limit::Partitions
    } else if more > 0 && context.used + context.elsewhere + more > share {
        Limit::Memory
    } else {
        return true;
    };
    context.exceeded = Some((exceeded, entry.id.clone()));
    false
}

fn state_bytes(entry: &Entry, state: &TransactionMetadata) -> usize {
    let partitions = state.partitions.len();
    ENTRY_BYTES + entry.id.len() + partitions.min(1) * TRANSACTION_BYTES + partitions * PARTITION_BYTES
}
