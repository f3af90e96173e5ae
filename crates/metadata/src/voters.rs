//! The voters of the controller quorum, as nodes tell them to each other.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Address, MetadataOffset, StorageId, Voters};

/// The voters and their addresses, at one time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VoterSet {
    /// This is `None` if the set comes from a configuration, and is not known to be committed.
    pub version: Option<VoterSetVersion>,
    pub voters: Voters,
}

/// Orders the committed voter sets of one cluster. The default is the set that the cluster was formed with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VoterSetVersion {
    /// This is zero until a lost quorum is recovered, and is then the time of that in milliseconds.
    pub generation: u64,
    /// The entry of the Raft log that holds the set.
    pub position: MetadataOffset,
}

/// What the Raft log says about a voter. It says nothing until the voters are first changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VoterDetails {
    pub address: Option<Address>,
    /// The storage that it had then. A voter may replace its disk without a change of the voters.
    pub storage: Option<StorageId>,
}

impl VoterSet {
    /// Returns whether the cluster's voters have ever been changed.
    pub fn is_changed(&self) -> bool {
        self.version > Some(VoterSetVersion::default())
    }

    pub fn generation(&self) -> u64 {
        self.version.unwrap_or_default().generation
    }
}

impl StorageId {
    pub fn from_slice(bytes: &[u8]) -> Option<Self> {
        Uuid::from_slice(bytes).ok().map(Self)
    }

    /// Returns the id as Kafka's tools write a directory id.
    pub fn to_base64(self) -> String {
        URL_SAFE_NO_PAD.encode(self.0)
    }
}
