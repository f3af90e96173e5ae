//! The JSON form in which metadata is stored and sent between nodes.

use crate::protocol::{Heartbeat, QuorumStatus, Reply, Request};
use crate::query::VoterReport;
use crate::{Entry, EntryId, MetadataImage, Reason, Suspicions, VoterSet};

/// A type that is stored or sent as JSON. Its methods are not generic, so its serde code is compiled only in this
/// crate, and not again in each crate that encodes or decodes it.
pub trait Json: Sized {
    fn to_json(&self) -> Vec<u8>;
    fn from_json(json: &[u8]) -> serde_json::Result<Self>;
}

macro_rules! impl_json {
    ($($name:ty),*) => {$(
        impl Json for $name {
            fn to_json(&self) -> Vec<u8> {
                serde_json::to_vec(self).expect("metadata types have a JSON form")
            }

            fn from_json(json: &[u8]) -> serde_json::Result<Self> {
                serde_json::from_slice(json)
            }
        }
    )*};
}

impl_json!(VoterReport);
impl_json!(Entry, EntryId, Heartbeat, MetadataImage, QuorumStatus, Reason, Reply, Request, Suspicions);
impl_json!(VoterSet);
