//! The quorum and the brokers' link to it, over real sockets and files.

mod cluster;
mod elections;
mod health;
mod storage;
mod votes;

/// This is far longer than any test waits, so that no result is caused by a timeout.
const NEVER: &str = "600000";
