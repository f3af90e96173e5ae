//! The committed metadata of brokers and of the active controller, and their addresses.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{BrokerEpoch, Cause, ConfigMap, IncarnationId, MetadataOffset, NodeId, StorageId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Controller {
    pub id: NodeId,
    pub term: u64,
    /// The reason why it became active.
    pub cause: Cause,
}

/// A broker's latest registration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BrokerRegistration {
    pub id: NodeId,
    pub epoch: BrokerEpoch,
    pub incarnation: IncarnationId,
    pub storage: StorageId,
    pub profile: BrokerInfo,
    pub state: BrokerState,
    /// The reason for the current state.
    pub cause: Cause,
    /// The position of the entry that set the current state.
    pub since: MetadataOffset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BrokerState {
    /// The broker is not ready yet, or its session has expired. It leads nothing, is in no ISR, and is hidden from
    /// clients.
    Fenced,
    Active,
    /// The broker is in controlled shutdown, and gets no new leaderships.
    Stopping,
}

impl fmt::Display for BrokerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fenced => "fenced",
            Self::Active => "active",
            Self::Stopping => "stopping",
        })
    }
}

/// The parts of a broker's configuration that the rest of the cluster needs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BrokerInfo {
    /// The advertised address of each listener, by its name in upper case.
    pub listeners: BTreeMap<String, Address>,
    /// The name of the listener to which followers connect.
    pub inter_broker_listener: String,
    pub rack: Option<String>,
    /// The broker's explicit values of the settings that the controller acts on, such as `min.insync.replicas`.
    pub overrides: ConfigMap,
    /// Whether the broker authenticates its clients or enforces ACLs.
    #[serde(default)]
    pub guarded: bool,
}

/// A host, by name or IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
}

impl Address {
    /// Returns whether this can only mean the machine on which it is used.
    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// The controller quorum, as `controller.quorum.voters` gives it.
pub type Voters = BTreeMap<NodeId, Address>;
