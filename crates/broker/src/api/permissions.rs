//! Checks what a client may do, against the ACLs of one snapshot.
//!
//! Handlers find topics through [`Permissions`], which checks the ACLs before the lookup. So a client that is denied
//! gets the same response whether or not the topic exists.

use std::collections::BTreeMap;
use std::sync::Arc;

use highwater_metadata::access::{Operation, Resource, ResourceType};
use highwater_metadata::display::Excerpt;
use highwater_metadata::protocol::Requester;
use highwater_metadata::{MetadataImage, TopicId};
use parking_lot::Mutex;
use tracing::warn;

use super::request::ClientConnection;
use crate::error::{Denied, PartitionError};
use crate::replication::{BrokerSnapshot, LocalTopic};

/// A connection remembers the names of this many topics.
const MAX_KNOWN_TOPICS: usize = 64;

/// A topic that a request names, or the error for all its partitions.
pub type TopicLookup<'a> = Result<&'a LocalTopic, PartitionError>;

/// The topics that a connection has been allowed to use by their ids.
#[derive(Default)]
pub struct KnownTopics(Mutex<BTreeMap<TopicId, Arc<str>>>);

#[derive(Clone, Copy)]
pub struct Permissions<'a> {
    client: &'a ClientConnection,
    snapshot: &'a BrokerSnapshot,
}

impl ClientConnection {
    pub fn permissions<'a>(&'a self, snapshot: &'a BrokerSnapshot) -> Permissions<'a> {
        Permissions { client: self, snapshot }
    }

    /// Calls [`Permissions::require`] with the latest ACLs that this broker has.
    pub fn require(&self, operation: Operation, resource: Resource<'_>) -> Result<(), Denied> {
        if self.services.config.authorizer.is_enabled() {
            self.permissions(&self.services.snapshot()).require(operation, resource)?;
        }
        Ok(())
    }

    pub fn requester(&self) -> Requester {
        Requester { principal: self.principal.clone(), host: self.peer.ip().to_canonical() }
    }
}

impl<'a> Permissions<'a> {
    /// Checks an operation without logging a denial. Use this to filter a list, or when any of several rights would do.
    #[inline]
    pub fn allows(self, operation: Operation, resource: Resource<'_>) -> bool {
        let ClientConnection { services, principal, peer, .. } = self.client;
        services.config.authorizer.allows(self.image(), principal, peer.ip(), operation, resource)
    }

    /// Checks an operation on a resource that the client has named, and logs a denial.
    #[inline]
    pub fn require(self, operation: Operation, resource: Resource<'_>) -> Result<(), Denied> {
        if self.allows(operation, resource) { Ok(()) } else { Err(self.deny(operation, resource)) }
    }

    pub fn may_describe(self, topic: &str) -> bool {
        self.allows(Operation::Describe, Resource::Topic(topic))
    }

    pub fn may_describe_everything(self) -> bool {
        let ClientConnection { services, principal, peer, .. } = self.client;
        services.config.authorizer.may_describe_everything(self.image(), principal, peer.ip())
    }

    /// Returns whether no topic is hidden from the client, or ever could be under these ACLs.
    pub fn may_describe_every_topic(self) -> bool {
        let ClientConnection { services, principal, peer, .. } = self.client;
        services.config.authorizer.may_describe_every(self.image(), principal, peer.ip(), ResourceType::Topic)
    }

    pub fn may_write_some_topic(self) -> bool {
        let ClientConnection { services, principal, peer, .. } = self.client;
        services.config.authorizer.allows_on_some(
            self.image(),
            principal,
            peer.ip(),
            Operation::Write,
            ResourceType::Topic,
        )
    }

    /// Create or Delete on the cluster covers every topic.
    pub fn require_on_cluster_or_topic(self, operation: Operation, topic: &str) -> Result<(), Denied> {
        if self.allows(operation, Resource::Cluster) { Ok(()) } else { self.require(operation, Resource::Topic(topic)) }
    }

    #[inline]
    pub fn topic_named(self, operation: Operation, name: &str) -> Result<&'a LocalTopic, PartitionError> {
        self.require(operation, Resource::Topic(name))?;
        self.snapshot.topic_named(name)
    }

    /// Looks up a topic by id. ACLs refer to topics by name, and an unknown id has no name. So that the two cases look
    /// alike, the id of a topic that the client may not describe is reported as unknown too.
    ///
    /// librdkafka would then stall silently when its right is revoked. So a connection that has used the id before is
    /// checked against the name that the id had, whether or not the topic still exists.
    pub fn topic(self, operation: Operation, id: TopicId) -> Result<&'a LocalTopic, PartitionError> {
        let found = self.snapshot.topic(id);
        if !self.client.services.config.authorizer.is_enabled() {
            return found;
        }
        let mut known = self.client.known_topics.0.lock();
        if let Some(name) = known.get(&id) {
            self.require(operation, Resource::Topic(name))?;
            return found;
        }
        let topic = found?;
        let name = &topic.topic.name;
        if let Err(denied) = self.require(operation, Resource::Topic(name)) {
            return Err(if self.may_describe(name) { denied.into() } else { PartitionError::UnknownTopicId });
        }
        if known.len() < MAX_KNOWN_TOPICS {
            known.insert(id, name.clone());
        }
        Ok(topic)
    }

    /// Returns Kafka's `authorized_operations` field, which has one bit for each operation code.
    pub fn operations(self, resource: Resource<'_>) -> i32 {
        use Operation::{
            Alter, AlterConfigs, ClusterAction, Create, Delete, Describe, DescribeConfigs, IdempotentWrite, Read, Write,
        };
        let applicable: &[Operation] = match resource {
            Resource::Cluster => {
                &[Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite]
            }
            Resource::Topic(_) => &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs],
            Resource::Group(_) => &[Read, Delete, Describe],
            Resource::TransactionalId(_) => &[Write, Describe],
        };
        if resource == Resource::Cluster && !self.allows(Describe, resource) {
            return 0;
        }
        applicable.iter().filter(|operation| self.allows(**operation, resource)).map(|it| 1 << it.code()).sum()
    }

    fn image(self) -> &'a MetadataImage {
        &self.snapshot.image
    }

    #[cold]
    fn deny(self, operation: Operation, resource: Resource<'_>) -> Denied {
        if let Some(left_out) = self.client.services.env.log_limits.allow("denied operation") {
            let principal = Excerpt(&self.client.principal);
            let host = self.client.peer.ip().to_canonical();
            warn!("denied {principal} at {host} the operation {operation} on {resource}{left_out}");
        }
        Denied { operation, resource_type: resource.resource_type() }
    }
}
