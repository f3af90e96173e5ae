//! The shell of the group coordinator, with one group. A transaction commits its own number as the offset of a
//! partition of the input topic.

use std::collections::BTreeMap;

use highwater_broker::RequestId;
use highwater_broker::group_state::{
    Commit, CommitTransaction, GroupConfig, GroupMetadataManager, GroupRequest, GroupResponse, Loader, MemberIdentity,
    OffsetAndMetadata,
};
use highwater_metadata::Offset;
use highwater_wire::batch::{Marker, batches};
use kafka_protocol::ResponseError;

use super::cluster::{INPUT_TOPIC, Partition};
use super::coordinator::DEFAULT_SETTINGS;
use super::replicas::ReplicaId;
use super::world::{Then, World};

const GROUP: &str = "group";

pub struct GroupShard {
    manager: GroupMetadataManager,
    replies: BTreeMap<RequestId, Then<GroupResponse>>,
}

impl World {
    pub fn commit_offset(
        &mut self,
        at: ReplicaId,
        input: usize,
        number: usize,
        transaction: CommitTransaction,
        then: Then<GroupResponse>,
    ) {
        let position = OffsetAndMetadata { offset: Offset(number as i64), leader_epoch: -1, metadata: "".into() };
        let commit = Commit {
            member: MemberIdentity::default(),
            generation: -1,
            knows_member_epochs: false,
            retention: None,
            topics: vec![(INPUT_TOPIC.into(), vec![(input as i32, position)])],
            topic_ids: None,
            transaction: Some(transaction),
        };
        let now = self.now();
        let request_id = RequestId(self.next_number());
        let replica = &mut self.partitions[at];
        let Some(shard) = &mut replica.groups else {
            let error =
                replica.leads().map_or(ResponseError::NotCoordinator, |_| ResponseError::CoordinatorLoadInProgress);
            return self.resolve(then, Err(error));
        };
        if replica.is_unfollowed && shard.manager.is_confirmed() {
            shard.manager.require_leadership_check(now);
        }
        shard.replies.insert(request_id, then);
        shard.manager.handle(request_id, &GROUP.into(), GroupRequest::Commit(commit), now);
        self.run_group_shard(at);
    }

    /// Returns the number of the transaction whose offset the group has for a partition of the input topic.
    pub fn fetch_offset(&mut self, at: ReplicaId, input: usize, stable: bool) -> Result<Option<usize>, ResponseError> {
        let now = self.now();
        let shard = self.partitions[at].groups.as_mut().ok_or(ResponseError::NotCoordinator)?;
        let topics = Some([(INPUT_TOPIC.into(), [input as i32].into())].into());
        shard.manager.handle(RequestId(0), &GROUP.into(), GroupRequest::Fetch { topics, stable, member: None }, now);
        let (_, result) = shard.manager.take_replies().pop().expect("a fetch is answered at once");
        let GroupResponse::Offsets(mut topics) = result? else { panic!("a fetch was not answered with offsets") };
        let (_, fetched) = topics.remove(0).1.remove(0);
        Ok(fetched?.map(|committed| committed.position.offset.0 as usize))
    }

    /// Does what the coordinator on this replica has to do, if there is one. The group has no members, and so no timers.
    pub fn run_group_shard(&mut self, at: ReplicaId) {
        if at.partition != Partition::OFFSETS || !self.partitions[at].has_committed_its_start() {
            return;
        }
        let mut shard = self.partitions[at].groups.take().unwrap_or_else(|| self.load_groups(at));
        let now = self.now();
        let replica = &mut self.partitions[at];
        let high_watermark = replica.high_watermark;
        while let Some((offset, marker)) = replica.markers.pop_front_if(|(offset, _)| *offset < high_watermark) {
            shard.manager.handle_high_watermark(offset, now);
            shard.manager.handle_marker(&marker);
        }
        shard.manager.handle_high_watermark(high_watermark, now);
        shard.manager.poll(now);
        while let Some(batch) = shard.manager.poll_batch() {
            match self.append_checked(at, batch.batch, batch.verification) {
                Ok(end) => shard.manager.handle_appended(end),
                Err(error @ ResponseError::InvalidProducerEpoch) => shard.manager.handle_append_rejected(error),
                Err(_) => shard.manager.handle_append_failed(),
            }
        }
        for (request_id, result) in shard.manager.take_replies() {
            self.resolve(shard.replies.remove(&request_id).expect("a request is answered once"), result);
        }
        self.partitions[at].groups = Some(shard);
    }

    pub fn drop_group_shard(&mut self, at: ReplicaId) {
        for then in self.partitions[at].groups.take().into_iter().flat_map(|shard| shard.replies.into_values()) {
            self.resolve(then, Err(ResponseError::NotCoordinator));
        }
    }

    fn load_groups(&mut self, at: ReplicaId) -> Box<GroupShard> {
        let replica = &mut self.partitions[at];
        let end = replica.high_watermark;
        replica.markers.retain(|(offset, _)| *offset >= end);
        let mut loader = Loader::default();
        for batch in replica.chunks(Offset(0)..end).iter().flat_map(|chunk| batches(chunk)) {
            let batch = batch.expect("the log is intact");
            if let Some(marker) = Marker::parse(batch) {
                loader.replay_marker(&marker);
                continue;
            }
            let transaction = batch.producer().filter(|_| batch.is_transactional());
            for record in batch.payload(usize::MAX).expect("the log is intact").records() {
                let record = record.expect("the log is intact");
                assert!(loader.replay(&record, transaction), "a coordinator cannot read its own record");
            }
        }
        let image = self.cluster.brokers[at.broker()].image.clone();
        let manager = loader.finish(GroupConfig::new(&DEFAULT_SETTINGS), image, 0, self.next_connection(), self.now());
        Box::new(GroupShard { manager, replies: BTreeMap::new() })
    }
}
