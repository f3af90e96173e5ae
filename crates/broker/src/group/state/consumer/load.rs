//! Builds a consumer group from its records.
//!
//! Compaction may have left them in any order, and the last change may have been cut off. So only the presence of two
//! records counts: the group's epoch makes it a consumer group, and a member's metadata makes it a member. Any other
//! record without these is left over from a change that was cut off, and is deleted.

use std::collections::BTreeMap;
use std::sync::Arc;

use highwater_metadata::{PartitionId, Timestamp};

use super::member::CurrentAssignment;
use super::{ConsumerGroup, ConsumerMetadata, ConsumerRecord};
use crate::group::state::group::{Group, GroupState};
use crate::group::state::record::Record;
use crate::group::state::{GroupMetadataValue, MemberId, ShardContext};

/// The latest record of each key.
#[derive(Debug, Default)]
pub struct StoredConsumerGroup {
    epoch: Option<i32>,
    target_epoch: Option<(i32, Timestamp)>,
    members: BTreeMap<MemberId, StoredMember>,
}

#[derive(Debug, Default, PartialEq)]
struct StoredMember {
    metadata: Option<Box<ConsumerMetadata>>,
    target: Option<Arc<[PartitionId]>>,
    current: Option<Arc<CurrentAssignment>>,
}

impl StoredConsumerGroup {
    pub fn replay(&mut self, record: ConsumerRecord) {
        match record {
            ConsumerRecord::Epoch(epoch) => self.epoch = epoch,
            ConsumerRecord::TargetEpoch(target_epoch) => self.target_epoch = target_epoch,
            ConsumerRecord::Member(id, metadata) => self.update(id, |member| member.metadata = metadata),
            ConsumerRecord::Target(id, target) => self.update(id, |member| member.target = target),
            ConsumerRecord::Current(id, current) => self.update(id, |member| member.current = current),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.epoch.is_none() && self.target_epoch.is_none() && self.members.is_empty()
    }

    fn update(&mut self, id: MemberId, set: impl FnOnce(&mut StoredMember)) {
        let member = self.members.entry(id.clone()).or_default();
        set(member);
        if *member == StoredMember::default() {
            self.members.remove(&id);
        }
    }
}

impl Group {
    /// Adds what the log has of a consumer group to the classic group and the offsets that it has under the same id.
    pub fn restore_consumer_group(&mut self, stored: StoredConsumerGroup, context: &mut ShardContext) {
        let mut consumer = ConsumerGroup { id: self.id.clone(), ..ConsumerGroup::default() };
        let mut tombstones = Vec::new();
        for (id, StoredMember { metadata, target, current }) in stored.members {
            if stored.epoch.is_some() && metadata.is_some() {
                consumer.apply(&ConsumerRecord::Member(id.clone(), metadata));
                consumer.apply(&ConsumerRecord::Target(id.clone(), target));
                consumer.apply(&ConsumerRecord::Current(id, current));
            } else {
                tombstones.extend(ConsumerRecord::member_tombstones(&id).map(Record::Consumer));
            }
        }
        if stored.epoch.is_none() {
            tombstones.push(Record::Consumer(ConsumerRecord::TargetEpoch(None)));
        } else {
            consumer.apply(&ConsumerRecord::Epoch(stored.epoch));
            consumer.apply(&ConsumerRecord::TargetEpoch(stored.target_epoch));
            // The topics may have changed while no coordinator ran.
            consumer.check_target_at = (!consumer.is_empty()).then_some(context.now.moment);
            if self.generation > 0 || self.state != GroupState::Empty {
                tombstones.push(Record::GroupMetadata(None));
            }
            self.restore(GroupMetadataValue::default());
            self.consumer = Some(Box::new(consumer));
        }
        self.write_change(tombstones, context);
    }
}
