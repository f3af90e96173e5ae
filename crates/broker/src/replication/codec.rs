//! Converts between the replication messages and their protobuf form. A decoder returns `None` if a field is missing.

use bytes::Bytes;
use highwater_metadata::{BrokerEpoch, LeaderEpoch, LogEnd, Offset, PartitionId, TopicId};
use highwater_rpc::replication::v1 as pb;
use pb::update::Kind;
use uuid::Uuid;

use crate::replica::messages::{LeaderOffsets, Mismatch, ReplicaOffsets, Subscribe, SubscriptionId};

/// What a leader sends under one subscription.
pub enum Update {
    /// `chunks` hold whole batches, and go on from `from`.
    Records {
        from: Offset,
        chunks: Vec<Bytes>,
        leader_offsets: LeaderOffsets,
    },
    Mismatch(Mismatch),
    /// The leader cannot read what the follower needs, for this reason. This ends the subscription.
    Unavailable(String),
}

pub fn encode_partition(id: PartitionId) -> Option<pb::Partition> {
    let (topic_id_high, topic_id_low) = id.topic.0.as_u64_pair();
    Some(pb::Partition { topic_id_high, topic_id_low, index: id.index })
}

pub fn decode_partition(partition: Option<pb::Partition>) -> Option<PartitionId> {
    let pb::Partition { topic_id_high, topic_id_low, index } = partition?;
    Some(PartitionId { topic: TopicId(Uuid::from_u64_pair(topic_id_high, topic_id_low)), index })
}

pub fn encode_subscribe(id: PartitionId, subscribe: &Subscribe) -> pb::Subscribe {
    pb::Subscribe {
        partition: encode_partition(id),
        subscription: subscribe.id.number,
        leader_epoch: subscribe.leader_epoch.0,
        end: Some(encode_end(subscribe.end)),
        progress: encode_progress(subscribe.progress),
    }
}

pub fn decode_subscribe(message: pb::Subscribe, broker_epoch: BrokerEpoch) -> Option<(PartitionId, Subscribe)> {
    let subscribe = Subscribe {
        id: SubscriptionId { broker_epoch, number: message.subscription },
        leader_epoch: LeaderEpoch(message.leader_epoch),
        end: decode_end(message.end?),
        progress: decode_progress(message.progress)?,
    };
    (subscribe.progress.written <= subscribe.end.offset).then_some((decode_partition(message.partition)?, subscribe))
}

pub fn encode_progress(ReplicaOffsets { written, flushed, start }: ReplicaOffsets) -> Option<pb::Progress> {
    Some(pb::Progress { stored: written.0, flushed: flushed.0, start: start.0 })
}

pub fn decode_progress(progress: Option<pb::Progress>) -> Option<ReplicaOffsets> {
    let pb::Progress { stored, flushed, start } = progress?;
    Some(ReplicaOffsets { written: Offset(stored), flushed: Offset(flushed), start: Offset(start) })
}

pub fn encode_update(id: PartitionId, subscription: SubscriptionId, update: Update) -> pb::Update {
    let kind = match update {
        Update::Records { from, chunks, leader_offsets } => Kind::Records(pb::Records {
            from: from.0,
            chunks,
            high_watermark: leader_offsets.high_watermark.0,
            log_start: leader_offsets.log_start.0,
            flushed_by_all: leader_offsets.min_flushed_offset.0,
            purged_below: leader_offsets.purged_below.0,
        }),
        Update::Mismatch(Mismatch::Diverged(end)) => Kind::Diverged(encode_end(end)),
        Update::Mismatch(Mismatch::BelowLogStart(point)) => Kind::Restart(encode_end(point)),
        Update::Unavailable(cause) => Kind::Unavailable(cause),
    };
    pb::Update { partition: encode_partition(id), subscription: subscription.number, kind: Some(kind) }
}

pub fn decode_update(message: pb::Update, broker_epoch: BrokerEpoch) -> Option<(PartitionId, SubscriptionId, Update)> {
    let update = match message.kind? {
        Kind::Records(records) => Update::Records {
            from: Offset(records.from),
            chunks: records.chunks,
            leader_offsets: LeaderOffsets {
                high_watermark: Offset(records.high_watermark),
                log_start: Offset(records.log_start),
                min_flushed_offset: Offset(records.flushed_by_all),
                purged_below: Offset(records.purged_below),
            },
        },
        Kind::Diverged(end) => Update::Mismatch(Mismatch::Diverged(decode_end(end))),
        Kind::Restart(point) => Update::Mismatch(Mismatch::BelowLogStart(decode_end(point))),
        Kind::Unavailable(cause) => Update::Unavailable(cause),
    };
    Some((decode_partition(message.partition)?, SubscriptionId { broker_epoch, number: message.subscription }, update))
}

fn encode_end(end: LogEnd) -> pb::LogEnd {
    pb::LogEnd { epoch: end.epoch.map(|epoch| epoch.0), offset: end.offset.0 }
}

fn decode_end(end: pb::LogEnd) -> LogEnd {
    LogEnd { epoch: end.epoch.map(LeaderEpoch), offset: Offset(end.offset) }
}
