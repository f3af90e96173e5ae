//! A page of the cluster's history, and who may see each event.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Rights, Source};
use crate::access::{Operation, Resource};
use crate::{Change, Event, FeatureLevel, Subject, summarize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EventsQuery {
    /// The sequence number of the last event that the caller has.
    pub after: u64,
    /// Only the events of this topic and its partitions. It need not exist.
    pub topic: Option<String>,
    /// Only this many, from the newest back.
    pub newest: Option<usize>,
    /// How long the broker may wait for there to be any.
    pub wait_ms: u32,
    /// Events of a higher level are left out, since the caller could not read them. A request that names none is
    /// taken for one of the first level.
    #[serde(default)]
    pub feature_level: FeatureLevel,
    /// Whether the many partition events of one cause are replaced by a summary.
    pub summarize: bool,
}

impl Default for EventsQuery {
    fn default() -> Self {
        Self { after: 0, topic: None, newest: None, wait_ms: 0, feature_level: FeatureLevel::LATEST, summarize: false }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EventPage {
    pub cluster_id: Option<String>,
    /// Oldest first.
    pub events: Vec<Arc<Event>>,
    /// The latest sequence number that this broker knows. It is below `after` if the broker is behind.
    pub latest: u64,
    /// How many events after `after`, of whatever topic, the bounded history no longer has.
    pub dropped: u64,
}

impl EventsQuery {
    /// Returns whether to show an event. The caller must be able to learn the same through Kafka's API. For ACLs, users
    /// and nodes, that takes Describe on the cluster.
    pub fn matches(&self, event: &Event, rights: Rights<'_>) -> bool {
        let resource = match &event.subject {
            Subject::Cluster | Subject::Controller { .. } | Subject::Broker { .. } => Resource::Cluster,
            Subject::Topic { topic } | Subject::Partition { topic, .. } => Resource::Topic(topic),
            Subject::Group { group } => Resource::Group(group),
            Subject::Transaction { transactional_id } => Resource::TransactionalId(transactional_id),
        };
        let may_see_change = || match &event.change {
            Change::Setting { .. } | Change::Quota { .. } => rights(Operation::DescribeConfigs, resource),
            Change::TransactionAborted { transactional_id: Some(id), .. } => {
                rights(Operation::Describe, Resource::TransactionalId(id))
            }
            _ => true,
        };
        event.required_level() <= self.feature_level
            && (self.topic.is_none() || event.subject.topic() == self.topic.as_deref())
            && rights(Operation::Describe, resource)
            && may_see_change()
    }
}

impl Source<'_> {
    pub fn events(&self, query: &EventsQuery) -> EventPage {
        let latest = self.image.history.latest();
        let mut events = self.image.history.since(query.after);
        let dropped = latest.saturating_sub(query.after).saturating_sub(events.len() as u64);
        events.retain(|event| query.matches(event, self.rights));
        let mut events: Vec<_> = events.into_iter().cloned().collect();
        if query.summarize {
            events = summarize(&events);
        }
        events.drain(..events.len().saturating_sub(query.newest.unwrap_or(usize::MAX)));
        EventPage { cluster_id: self.image.cluster_id.clone(), events, latest, dropped }
    }
}
