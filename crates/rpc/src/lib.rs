//! The gRPC between Highwater's nodes: generated code, connection set-up, and a broker's client for the controller.
//!
//! This crate is internal to Highwater: its items may change in any release. The packages in `proto/` carry a version,
//! and stay compatible within it.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod backoff;
pub mod channel;
pub mod controller_link;
pub mod descriptors;
#[cfg(test)]
mod golden_tests;
pub mod handshake_limiter;
mod identity;
pub mod json;
pub mod known_voters;
pub mod node_connections;
pub mod peer_auth;
pub mod replication_codec;
pub mod server;
pub mod whole_messages;

/// The service between brokers and the controller quorum.
pub mod controller {
    pub mod v1 {
        tonic::include_proto!("highwater.controller.v1");
    }
}

/// The service between the voters of the controller quorum.
pub mod raft {
    pub mod v1 {
        tonic::include_proto!("highwater.raft.v1");

        impl std::fmt::Display for Decision {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "a decision of {} bytes", self.entry.len())
            }
        }
    }
}

/// The service between a partition's leader and its followers.
pub mod replication {
    pub mod v1 {
        tonic::include_proto!("highwater.replication.v1");
    }
}

/// The service between transaction coordinators and the leaders of partitions.
pub mod transaction {
    pub mod v1 {
        tonic::include_proto!("highwater.transaction.v1");
    }
}
