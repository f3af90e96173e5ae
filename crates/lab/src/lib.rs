//! Local Highwater clusters of real processes, for tests and for learning. They need neither root nor Docker.
//!
//! ```no_run
//! # async fn example() -> Result<(), highwater_lab::Error> {
//! let cluster = highwater_lab::Cluster::builder().controllers(1).start().await?;
//! println!("connect to {}", cluster.bootstrap_servers());
//! cluster.kill(2).await?;
//! cluster.start(2).await?;
//! cluster.ready().await?;
//! # Ok(())
//! # }
//! ```
//!
//! Brokers have the ids 1, 2, 3 and so on, and controllers 101, 102, 103. The nodes run the `highwater` program: see
//! [`Builder::program`]. Every `async` function needs a Tokio runtime.

#![warn(missing_docs)]

// The body of an `async fn` is compiled again in each crate that awaits it. So the large ones return a `BoxFuture`,
// and are compiled only here.

mod builder;
#[allow(missing_docs)]
mod chaos;
#[allow(missing_docs)]
mod check;
mod checker;
mod client_relay;
mod cluster;
mod cluster_dir;
mod description;
mod disk_fault;
mod error;
mod exit;
mod fault;
mod fault_history;
mod http;
mod membership;
mod network;
mod node;
mod node_config;
mod node_ids;
mod ports;
mod probe;
mod recording;
mod role;
#[allow(missing_docs)]
mod scenario;
#[allow(missing_docs)]
mod server;
mod throttles;
mod traffic;
mod values;
mod verdict;

pub use builder::Builder;
pub use checker::{
    Checker, CheckerBuilder, Divergence, Finding, StuckPartition, TornTransaction, TransactionChecker,
    TransactionCheckerBuilder, TransactionVerdict, Verdict,
};
pub use client_relay::{ArmedFault, HeldRequest, Moment, Release, RequestRule};
pub use cluster::Cluster;
pub use error::Error;
pub use exit::Exit;
pub use fault::{Applied, FaultStatus};
pub use highwater_client::IsolationLevel;
pub use highwater_client::consumer::GroupProtocol;
pub use highwater_client::producer::Acks;
pub use kafka_protocol::ResponseError;
pub use kafka_protocol::messages::ApiKey;
pub use node::Node;
pub use role::Role;
pub use traffic::{FindingKind, TrafficFinding, TrafficVerdict};

/// The parts that only the `highwater` command and the fuzz targets use. They may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use highwater_page::{Records, Tone, glossary};

    pub use crate::builder::check_shape;
    pub use crate::chaos::{Chaos, KINDS, Report, Workload};
    pub use crate::check::{
        Check, CheckError, CheckReport, Feed, FeedRecord, OutputKey, Promise, SUPERVISE_COMMAND, Stall, Trial,
        TrialReport, TrialResult, supervise,
    };
    pub use crate::client_relay::{ADMIN_CLIENT_ID, RelayThread, Route, read_request, start_relays};
    pub use crate::fault::{check_fault, spell_fault, what_if_query};
    pub use crate::http::send;
    pub use crate::recording::Recording;
    pub use crate::scenario::{Chapter, LESSONS, LineError, Question, Run, Scenario, Step, UNITS, theory};
    pub use crate::server::{BoundPort, Server};
    pub use crate::values::{parse_byte_rate, parse_duration};
}
