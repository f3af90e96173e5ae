//! Numbers client connections, so that a coordinator can tell a request on an abandoned one.
//!
//! A client repeats an unanswered request on a new connection. If the first copy was only delayed, it arrives on the
//! older connection, perhaps during the producer's next transaction, and must then have no effect.

use std::sync::atomic::{AtomicU64, Ordering};

/// A connection that this broker accepted later has a higher id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(pub u64);

#[derive(Debug, Default)]
pub struct ConnectionIds(AtomicU64);

impl ConnectionIds {
    /// Returns an id above those of all the connections so far.
    pub fn next(&self) -> ConnectionId {
        ConnectionId(self.0.fetch_add(1, Ordering::Relaxed))
    }
}

impl ConnectionId {
    /// Records that a client, whose newest connection so far is `self`, has used `connection`. Returns false if the
    /// client has abandoned that connection.
    pub fn advance_to(&mut self, connection: Self) -> bool {
        *self = connection.max(*self);
        *self == connection
    }
}
