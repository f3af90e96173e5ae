//! Helps a client over the moment in which a leader dies.
//!
//! A client asks for metadata as soon as its connection breaks, which is some milliseconds before there is a new leader.
//! If it is told the dead one, it does not ask again for a second or more. So that answer waits for the election.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::{
    Address, BrokerRegistration, MetadataImage, NodeId, PartitionRegistration, TRANSACTIONS_TOPIC, Topic, TopicId,
};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use tokio::time::{Instant, sleep_until};

use super::convert::known_epoch;
use super::request::RequestContext;
use crate::replication::{BrokerSnapshot, SUSPECTED_FOR};

const FETCH_WAIT_IN_FAILOVER: Duration = Duration::from_millis(50);
/// This is about as long as Kafka takes to notice that a broker has died.
const LISTED_FOR_TRANSACTIONS: Duration = Duration::from_secs(10);
/// Every librdkafka that retires unlisted brokers, which is 2.10 and later, sends at least this version of Metadata.
const RETIRES_BROKERS_SINCE: i16 = 12;

/// The topics of a Metadata request. `None` stands for all.
type Wanted<'a> = Option<&'a [MetadataRequestTopic]>;

impl RequestContext<'_> {
    /// Waits while the answer would name a broker that has probably just died. `names` says whether it would name one.
    pub async fn await_successor(&self, names: impl Fn(&BrokerSnapshot, NodeId) -> bool) {
        let closed_streams = &self.services.closed_streams;
        loop {
            let evidence_changed = closed_streams.changed();
            let mut snapshots = self.services.snapshots.subscribe();
            let snapshot = snapshots.borrow_and_update().clone();
            let suspects = closed_streams.suspects(&snapshot.image);
            let Some(&(_, end)) = suspects.iter().find(|(id, _)| names(&snapshot, *id)) else { return };
            drop(snapshot);
            tokio::select! {
                biased;
                () = sleep_until(self.arrived + SUSPECTED_FOR) => return,
                () = sleep_until(end) => {}
                () = evidence_changed => {}
                _ = snapshots.changed() => {}
            }
        }
    }

    /// Waits while a partition of the wanted topics has a leader that has probably just died.
    pub async fn await_leaders(&self, wanted: Wanted<'_>) {
        self.await_successor(|snapshot, id| self.describes(snapshot, wanted, |it| it.leader == Some(id))).await;
    }

    /// Waits for `records` until a fetch's deadline. Returns whether the fetch may wait again.
    ///
    /// A client sends a broker one fetch at a time, and its other requests queue behind that. To move a partition here,
    /// it needs up to three turns: for metadata, for the epoch's end, and for a fetch that includes the partition. So
    /// during a failover, a fetch of idle partitions is answered early.
    pub async fn await_records(&self, records: impl Future<Output = ()>, deadline: Instant) -> bool {
        let closed_streams = &self.services.closed_streams;
        let evidence_changed = closed_streams.changed();
        let is_hurried = closed_streams.is_failover_under_way();
        let deadline = if is_hurried { deadline.min(self.arrived + FETCH_WAIT_IN_FAILOVER) } else { deadline };
        tokio::select! {
            biased;
            () = records => Instant::now() < deadline,
            () = sleep_until(deadline) => false,
            () = evidence_changed => true,
        }
    }

    /// Returns the address under which Metadata lists a broker. A fenced one stays listed in two cases, both for
    /// librdkafka, which retires a broker that leaves the list:
    ///
    /// - If the same answer moves a partition off that broker, the retirement races with the move, and may undo it until
    ///   the client's next scan, up to a second later.
    /// - If a transactional producer has the broker cached as a group's coordinator, its next offsets wait for ever.
    ///   While the broker is listed, failed connections make the producer look the coordinator up again.
    pub fn listed_address<'a>(
        &self,
        snapshot: &BrokerSnapshot,
        wanted: Wanted<'_>,
        broker: &'a BrokerRegistration,
    ) -> Option<&'a Address> {
        let may_have_led = || {
            self.version >= RETIRES_BROKERS_SINCE
                && self.services.closed_streams.has_just_departed(broker.id, broker.epoch)
                && self.describes(snapshot, wanted, |it| it.replicas.contains(&broker.id))
        };
        let may_be_cached = || {
            self.services.env.wall_clock() < broker.cause.time + LISTED_FOR_TRANSACTIONS
                && broker.id != self.services.node_id
                && snapshot.image.topic_named(TRANSACTIONS_TOPIC).is_some()
        };
        let address = || broker.profile.listeners.get(&*self.client.listener);
        self.client.address_of(broker).or_else(|| address().filter(|_| may_have_led() || may_be_cached()))
    }

    /// Returns whether [`is_client_ahead`] holds for any of these topics' partitions, each given with its epoch.
    pub fn names_later_epoch<'a>(
        &self,
        mut topics: impl Iterator<Item = (&'a str, impl Iterator<Item = (i32, i32)>)>,
    ) -> bool {
        let snapshot = self.services.snapshot();
        topics.any(|(name, mut partitions)| {
            let topic = snapshot.image.topic_named(name);
            topic.is_some_and(|topic| partitions.any(|(index, epoch)| is_client_ahead(topic, index, epoch)))
                && self.client.permissions(&snapshot).may_describe(name)
        })
    }

    /// Returns whether the answer for the wanted topics has a partition that satisfies `condition`.
    fn describes(
        &self,
        snapshot: &BrokerSnapshot,
        wanted: Wanted<'_>,
        condition: impl Fn(&PartitionRegistration) -> bool,
    ) -> bool {
        let permissions = self.client.permissions(snapshot);
        let matches =
            |topic: &Topic| topic.partitions.iter().any(|it| condition(it)) && permissions.may_describe(&topic.name);
        match wanted {
            Some(wanted) => wanted.iter().filter_map(|topic| find(&snapshot.image, topic)).any(|topic| matches(topic)),
            None => snapshot.image.topics.values().any(|topic| matches(topic)),
        }
    }
}

/// Returns whether a client knows a later leader epoch of a partition than this broker does. It has then heard of an
/// election first, and would back off from the error.
pub fn is_client_ahead(topic: &Topic, index: i32, current_leader_epoch: i32) -> bool {
    topic.partition(index).is_some_and(|state| known_epoch(current_leader_epoch) > Some(state.leader_epoch))
}

fn find<'a>(image: &'a MetadataImage, wanted: &MetadataRequestTopic) -> Option<&'a Arc<Topic>> {
    match wanted.name.as_ref().filter(|_| wanted.topic_id.is_nil()) {
        Some(name) => image.topic_named(name),
        None => image.topics.get(&TopicId(wanted.topic_id)),
    }
}
