//! The queries of the private API that serve the page's views: logs, traces, rebalances and voters.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::display::Excerpt;
use highwater_metadata::query::{Answer, GroupQuery, LogQuery, PartitionQuery, QueryError, Source, TraceQuery};
use highwater_metadata::settings::keys;
use highwater_metadata::{PartitionId, millis};
use tokio::time::timeout;

use super::request::ClientConnection;
use super::services::ApiServices;
use crate::group::Command;
use crate::replication::{BrokerSnapshot, Partition};

/// How many queries may read records at a time. This bounds their memory, and the threads that a hung disk can hold.
pub const LOG_READS: usize = 4;
/// After this long, a log is described without what only its files can say.
const READ_TIMEOUT: Duration = Duration::from_millis(500);
const VOTER_TIMEOUT: Duration = Duration::from_millis(400);
const GROUP_ID_BYTES: usize = 1024;

pub struct Views<'a> {
    pub services: &'a ApiServices,
    pub snapshot: &'a BrokerSnapshot,
    pub source: &'a Source<'a>,
    /// Without a client, no ACLs apply.
    pub client: Option<&'a ClientConnection>,
}

impl Views<'_> {
    pub async fn log(&self, query: LogQuery) -> Result<Answer, QueryError> {
        self.require(Operation::DescribeConfigs, Resource::Topic(&query.topic))?;
        if query.with_records {
            self.require(Operation::Read, Resource::Topic(&query.topic))?;
        }
        let Some(replica) = self.replica(&query.topic, query.index)? else { return Ok(Answer::Log(None)) };
        let (mut report, job) = replica.inspect(|state| {
            let offsets = state.replica.leader_offsets(&state.log);
            state.log.begin_report(query, self.source.time, offsets.high_watermark, offsets.min_flushed_offset)
        });
        let settings = &self.services.config.node_settings;
        if let Some(retention) = &mut report.retention {
            retention.check_interval_ms = millis(settings.get(keys::LOG_RETENTION_CHECK_INTERVAL_MS));
        }
        if let Some(compaction) = &mut report.compaction {
            compaction.is_enabled = settings.get(keys::LOG_CLEANER_ENABLE);
        }
        let unread = report.clone();
        let read = read_log(self.services, move || job.run(report)).await;
        Ok(Answer::Log(Some(Box::new(read.unwrap_or(unread)))))
    }

    pub fn trace(&self, query: &TraceQuery) -> Result<Answer, QueryError> {
        self.require(Operation::Describe, Resource::Cluster)?;
        Ok(Answer::Trace(self.replica(&query.topic, query.index)?.and_then(|replica| replica.trace(query.keep))))
    }

    pub async fn rebalances(&self, GroupQuery { group }: GroupQuery) -> Result<Answer, QueryError> {
        self.require(Operation::Describe, Resource::Group(&group))?;
        // The steps name whatever the group has read, and so may a member's reason to join again.
        if self.client.is_some_and(|client| !client.permissions(self.snapshot).may_describe_every_topic()) {
            return Err(QueryError::Denied { problem: "the steps of a rebalance need Describe on every topic".into() });
        }
        if group.len() > GROUP_ID_BYTES {
            return Ok(Answer::Rebalances(None));
        }
        let shard = self.services.groups.runtime.shard_for(&group).ok_or(QueryError::NotReady)?;
        let steps = shard.request(|reply| Command::Steps(group.as_str().into(), reply)).await;
        steps.map(Answer::Rebalances).map_err(|_| QueryError::NotReady)
    }

    pub async fn voters(&self) -> Result<Answer, QueryError> {
        self.require(Operation::Describe, Resource::Cluster)?;
        Ok(Answer::Voters(self.services.controller.link.describe_voters(VOTER_TIMEOUT).await))
    }

    fn replica(&self, topic: &str, index: i32) -> Result<Option<Arc<Partition>>, QueryError> {
        let query = PartitionQuery { topic: topic.to_owned(), index, ..PartitionQuery::default() };
        Ok(self.snapshot.replica(PartitionId { topic: self.source.partition(&query)?.topic_id, index }).cloned())
    }

    fn require(&self, operation: Operation, resource: Resource<'_>) -> Result<(), QueryError> {
        let allowed = self.client.map_or(Ok(()), |client| client.require(operation, resource));
        allowed.map_err(|denied| QueryError::Denied {
            problem: match resource {
                Resource::Topic(name) | Resource::Group(name) => format!("{denied} {}", Excerpt(name)),
                _ => denied.to_string(),
            },
        })
    }
}

/// Runs a read of records in its turn. Returns `None` if that takes too long.
pub async fn read_log<T: Send + 'static>(
    services: &ApiServices,
    read: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let in_turn = async {
        let turn = services.log_reads.clone().acquire_owned().await;
        let read = move || {
            let _turn = turn;
            read()
        };
        services.env.blocking(read).await
    };
    timeout(READ_TIMEOUT, in_turn).await.ok()
}
