//! Members of a group, which read, commit and fetch offsets, and from time to time leave, crash or pause.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use highwater_client::consumer::{Assignor, Control, GroupProtocol, OffsetReset, RebalanceListener};
use highwater_client::{BoxError, IsolationLevel, TopicPartition};
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::{GroupId, OffsetCommitRequest, TopicName};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::reader::{POLL_TIMEOUT, note_error, note_read};
use super::{API_TIMEOUT, Client, Context, REQUEST_TIMEOUT, raw_request};
use crate::whole_nodes::history::owners::OwnershipId;
use crate::whole_nodes::history::records::Cursor;
use crate::whole_nodes::plan::Cleanup;
use crate::whole_nodes::{millis, pick};

const SESSION_TIMEOUT: Duration = Duration::from_secs(6);
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(700);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(12);
const OFFSET_COMMIT_VERSION: i16 = 9;

/// One life of a member. Its consumer has a clone as its listener.
#[derive(Clone)]
struct Member {
    context: Arc<Context>,
    group: &'static str,
    name: String,
    owned: Arc<Mutex<BTreeMap<TopicPartition, (OwnershipId, Cursor)>>>,
}

pub async fn run(mut client: Client, protocol: GroupProtocol) {
    let context = client.context.clone();
    let group = if protocol == GroupProtocol::Classic { "classic" } else { "consumer" };
    let topics = Vec::from_iter(context.plan.topics.iter().filter(|topic| topic.cleanup != Cleanup::Retention));
    let partitions = Vec::from_iter(topics.iter().flat_map(|topic| topic.partitions()));
    partitions.iter().for_each(|partition| context.history.expect_progress(activity(group, partition)));
    // All members of a group need the same assignor.
    let assignors = [Assignor::Range, Assignor::RoundRobin, Assignor::CooperativeSticky, Assignor::CooperativeSticky];
    let assignor = pick(&mut fastrand::Rng::with_seed(context.plan.seed), &assignors);
    for life in (0..).take_while(|_| !context.stop.is_cancelled()) {
        let name = format!("{}.{life}", client.name);
        let member = Member { context: context.clone(), group, name, owned: Arc::default() };
        let mut builder = client.consumer().group(group).group_protocol(protocol).offset_reset(OffsetReset::Earliest);
        if protocol == GroupProtocol::Classic {
            builder =
                builder.assignors([assignor]).session_timeout(SESSION_TIMEOUT).heartbeat_interval(HEARTBEAT_INTERVAL);
        }
        let mut consumer = builder.max_poll_interval(MAX_POLL_INTERVAL).build().expect("the settings are valid");
        consumer.subscribe_with(topics.iter().map(|topic| &topic.name), member.clone()).expect("it has a group");

        let end = context.history.now() + millis(&mut client.random, 5000..60_000);
        let mut next_commit = Duration::ZERO;
        while !client.is_stopped() && context.history.now() < end {
            match consumer.poll(POLL_TIMEOUT).await {
                Ok(records) => {
                    let mut owned = member.owned.lock();
                    for record in &records {
                        let (_, cursor) = owned.get_mut(&record.partition).expect("the listener has heard of it");
                        note_read(&context.history, cursor, record);
                    }
                }
                Err(error) => note_error(&client, error).await,
            }
            if context.history.now() >= next_commit {
                if client.random.u8(..3) == 0 {
                    member.fetch_offsets(&consumer, &partitions).await;
                }
                member.commit(&consumer).await;
                next_commit = context.history.now() + millis(&mut client.random, 100..1500);
            }
        }
        if client.random.bool() {
            debug!("{} leaves", member.name);
            _ = timeout(API_TIMEOUT, consumer.close()).await;
        } else {
            debug!("{} is dropped", member.name);
            if client.random.bool() {
                member.commit_after_pause(&consumer, SESSION_TIMEOUT + millis(&mut client.random, 0..4000));
            }
            drop(consumer);
        }
        sleep(millis(&mut client.random, 0..3000)).await;
    }
}

fn activity(group: &str, partition: &TopicPartition) -> String {
    format!("a commit of the group {group} for {partition}")
}

impl Member {
    async fn commit(&self, consumer: &Control) {
        let history = &self.context.history;
        let began = history.now();
        let positions = consumer.positions();
        let mut commits = Vec::new();
        for (partition, &offset) in &positions {
            let commit = history.offsets.lock().begin(self.group, partition, offset, None, began);
            commits.push((partition, commit, self.owned.lock().get(partition).map(|(ownership, _)| *ownership)));
        }
        if let Err(error) = consumer.commit_offsets(positions.clone()).await {
            return debug!("{} cannot commit: {error}", self.name);
        }
        for (partition, commit, ownership) in commits {
            // After a timeout, the first attempt may still be under way, and arrive after a later commit.
            if history.now() - began < REQUEST_TIMEOUT {
                history.offsets.lock().acknowledge(&commit, history.now());
            }
            history.note_progress(activity(self.group, partition), began);
            if let Some(ownership) = ownership {
                history.check(history.owners.lock().confirm(ownership, began));
            }
        }
    }

    /// Commits one position much later, as a process does that was paused. The Rust client would refuse that by itself.
    fn commit_after_pause(&self, consumer: &Control, pause: Duration) {
        let metadata = consumer.group_metadata().expect("it has a group");
        let Some((member_id, generation)) = metadata.member_id().zip(metadata.generation()) else { return };
        let Some((partition, offset)) = consumer.positions().pop_first() else { return };
        let Some(&(ownership, _)) = self.owned.lock().get(&partition) else { return };
        let position = OffsetCommitRequestPartition::default().with_partition_index(partition.partition());
        let topic = OffsetCommitRequestTopic::default().with_name(TopicName(partition.topic().to_owned().into()));
        let request = OffsetCommitRequest::default()
            .with_group_id(GroupId(self.group.into()))
            .with_member_id(member_id.to_owned().into())
            .with_generation_id_or_member_epoch(generation)
            .with_topics(vec![topic.with_partitions(vec![position.with_committed_offset(offset)])]);
        let Self { context, group, .. } = self.clone();
        tokio::spawn(async move {
            sleep(pause).await;
            let history = &context.history;
            history.offsets.lock().begin(group, &partition, offset, None, history.now());
            for &broker in &context.plan.layout.brokers {
                let began = history.now();
                let response = raw_request::send(&context, broker, OFFSET_COMMIT_VERSION, &request).await;
                if response.is_some_and(|response| response.topics[0].partitions[0].error_code == 0) {
                    history.check(history.owners.lock().confirm(ownership, began));
                }
            }
        });
    }

    async fn fetch_offsets(&self, consumer: &Control, partitions: &[TopicPartition]) {
        let history = &self.context.history;
        let began = history.now();
        let Ok(fetched) = consumer.committed(partitions).await else { return };
        for partition in partitions {
            let offset = fetched.get(partition).copied();
            history.check(history.offsets.lock().check_fetch(self.group, partition, offset, began).map(drop));
        }
    }
}

impl RebalanceListener for Member {
    async fn on_assigned(&mut self, _: &Control, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        let history = &self.context.history;
        for partition in partitions {
            debug!("{} gets {partition}", self.name);
            let ownership = history.owners.lock().assign(self.group, &self.name, partition, history.now());
            let isolation = IsolationLevel::ReadUncommitted;
            let cursor = Cursor { reader: self.name.clone(), partition: partition.clone(), isolation, next: None };
            self.owned.lock().insert(partition.clone(), (ownership, cursor));
        }
        Ok(())
    }

    async fn on_revoked(&mut self, consumer: &Control, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        self.commit(consumer).await;
        self.on_lost(consumer, partitions).await
    }

    async fn on_lost(&mut self, _: &Control, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        for partition in partitions {
            debug!("{} no longer has {partition}", self.name);
            self.owned.lock().remove(partition);
        }
        Ok(())
    }
}
