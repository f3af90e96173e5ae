//! The image and the rights from which a query is answered, and the parts that several answers have.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::QueryError;
use crate::access::{Operation, Resource};
use crate::{
    Address, BrokerRegistration, BrokerState, Cause, MetadataImage, MetadataOffset, NodeId, Suspicion, Timestamp, Topic,
};

/// Answers queries from one image.
pub struct Source<'a> {
    pub image: &'a MetadataImage,
    pub broker: NodeId,
    pub time: Timestamp,
    /// The listener whose addresses to give, or `None` for each broker's inter-broker listener.
    pub listener: Option<&'a str>,
    pub rights: Rights<'a>,
    pub suspicions: &'a [Suspicion],
}

/// What the caller may do. Lists leave out whatever the caller may not describe.
pub type Rights<'a> = &'a (dyn Fn(Operation, Resource<'_>) -> bool + Sync);

/// Who answered, when, and from which image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub broker: NodeId,
    pub time: Timestamp,
    pub position: MetadataOffset,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BrokerSummary {
    pub id: NodeId,
    pub state: BrokerState,
    pub cause: Cause,
    /// The broker's address on the listener that received the query. A fenced broker has one too, because it may be
    /// alive.
    pub address: Option<Address>,
    pub rack: Option<String>,
    /// Signs that it is alive but cannot serve. In the report of a partition, these are only those that concern it.
    #[serde(default)]
    pub suspicions: Vec<String>,
}

impl Source<'_> {
    pub(super) fn origin(&self) -> Origin {
        Origin { broker: self.broker, time: self.time, position: self.image.position }
    }

    pub(super) fn topic(&self, name: &str) -> Result<&Arc<Topic>, QueryError> {
        let topic = self.image.topic_named(name).filter(|topic| self.shows(topic));
        topic.ok_or_else(|| QueryError::UnknownTopic { topic: name.to_owned() })
    }

    pub(super) fn shows(&self, topic: &Topic) -> bool {
        (self.rights)(Operation::Describe, Resource::Topic(&topic.name))
    }

    pub(super) fn summary(&self, broker: &BrokerRegistration) -> BrokerSummary {
        let profile = &broker.profile;
        BrokerSummary {
            id: broker.id,
            state: broker.state,
            cause: broker.cause.clone(),
            address: profile.listeners.get(self.listener.unwrap_or(&profile.inter_broker_listener)).cloned(),
            rack: profile.rack.clone(),
            suspicions: Vec::new(),
        }
    }

    pub(super) fn suspicions_of(&self, broker: NodeId) -> impl Iterator<Item = &Suspicion> {
        self.suspicions.iter().filter(move |suspicion| suspicion.broker == broker)
    }
}
