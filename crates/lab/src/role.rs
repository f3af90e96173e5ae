//! The two kinds of node in a local cluster.

use std::fmt;

/// What a node does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// A broker holds partitions and serves clients.
    Broker,
    /// A controller is a voter in the quorum that keeps the metadata.
    Controller,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Broker => "broker",
            Self::Controller => "controller",
        })
    }
}
