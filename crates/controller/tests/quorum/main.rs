//! The quorum and the brokers' link to it, over real sockets and files.

mod cluster;
mod elections;
mod health;
mod storage;
mod votes;

/// Far longer than any test waits, so that whatever happens is not the work of a timeout.
const NEVER: &str = "600000";
