//! The committed metadata of one partition.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::report::Truncation;
use crate::{
    Cause, Election, Fault, LeaderEpoch, MoveGoal, NodeId, Offset, PartitionEpoch, Reason, Timestamp, TruncationCause,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PartitionRegistration {
    /// The assigned replicas, with the preferred leader first. During a reassignment, these are both the target and the
    /// old replicas.
    pub replicas: Vec<NodeId>,
    pub leader: Option<NodeId>,
    pub leader_epoch: LeaderEpoch,
    pub epoch: PartitionEpoch,
    /// The in-sync replicas. The ISR includes the leader, and is empty if there is no leader.
    pub isr: Vec<NodeId>,
    /// The effective `min.insync.replicas`, capped at the replica count. The high watermark does not advance while the
    /// ISR is smaller.
    pub min_isr: u16,
    /// Replicas outside the ISR that still hold every committed record. Kafka calls them eligible leader replicas
    /// (ELR).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub eligible: Vec<NodeId>,
    /// Replicas that held every committed record, but may have lost their tail since.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unverified: Vec<NodeId>,
    /// Replicas that have a problem with their files. They do not join the ISR.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<(NodeId, Fault)>,
    /// Replicas whose broker came back with new storage, and that have not been in the ISR since.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub wiped: Vec<NodeId>,
    /// Replicas that have not been in the ISR since an unclean election chose another leader. Compaction may have
    /// removed records, from their logs or the leader's, in favour of later records that the election discarded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stale: Vec<NodeId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reassignment: Option<Arc<Reassignment>>,
    /// The reasons for the current state, which are derived when a record is applied. They are for explanations, and
    /// no decision depends on them other than through [`Self::unclean_epoch`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub story: Option<Arc<PartitionHistory>>,
}

impl PartitionRegistration {
    pub fn has_min_isr(&self) -> bool {
        self.isr.len() >= usize::from(self.min_isr)
    }

    pub fn fault(&self, replica: NodeId) -> Option<&Fault> {
        self.faults.iter().find(|(id, _)| *id == replica).map(|(_, fault)| fault)
    }

    /// Returns the fault that the replica's broker has reported, and must keep up to date.
    pub fn reported_fault(&self, replica: NodeId) -> Option<&Fault> {
        self.fault(replica).filter(|fault| !matches!(fault, Fault::DiskStalled { .. }))
    }

    /// Returns the replicas that the partition will have once any reassignment is complete.
    pub fn target(&self) -> &[NodeId] {
        self.reassignment.as_ref().map_or(&self.replicas, |it| &it.target)
    }

    /// Returns the drain or rebalance that is moving the partition.
    pub fn move_goal(&self) -> Option<MoveGoal> {
        self.reassignment.as_ref()?.goal
    }

    /// Returns the replicas that a reassignment is adding.
    pub fn adding(&self) -> impl Iterator<Item = NodeId> {
        self.reassignment.iter().flat_map(|it| it.target.iter().copied().filter(|id| !it.original.contains(id)))
    }

    /// Returns the replicas that a reassignment will remove.
    pub fn removing(&self) -> impl Iterator<Item = NodeId> {
        self.reassignment.iter().flat_map(|it| self.replicas.iter().copied().filter(|id| !it.target.contains(id)))
    }

    /// Returns the latest leader change, or `None` if there has been none since the partition was created.
    pub fn leadership(&self) -> Option<&Leadership> {
        self.story.as_ref()?.leadership.as_ref()
    }

    /// Returns why a replica is not in the ISR. Returns `None` if it is, or if it has been out since the partition was
    /// created.
    pub fn absence(&self, replica: NodeId) -> Option<&Cause> {
        self.story.as_ref()?.absences.iter().find(|(id, _)| *id == replica).map(|(_, cause)| &**cause)
    }

    /// Returns the latest election that may have lost committed records.
    pub fn loss(&self) -> Option<&Loss> {
        self.story.as_ref()?.loss.as_deref()
    }

    /// Returns the leader epoch that the latest unclean election began.
    pub fn unclean_epoch(&self) -> Option<LeaderEpoch> {
        self.loss().map(|loss| loss.leader_epoch)
    }

    /// Derives the history of this state, which follows `before` because of `cause`.
    pub(crate) fn history_after(
        &self,
        before: &Self,
        cause: &Arc<Cause>,
        election: Option<&Election>,
        also: &[Reason],
    ) -> PartitionHistory {
        let mut story = before.story.as_deref().cloned().unwrap_or_default();
        if self.leader != before.leader || election.is_some() {
            story.leadership = Some(Leadership { cause: cause.clone(), election: election.cloned() });
        }
        let is_absent = |id: &NodeId| self.replicas.contains(id) && !self.isr.contains(id);
        story.absences.retain(|(id, _)| is_absent(id));
        let left = self.replicas.iter().filter(|id| before.isr.contains(id) || !before.replicas.contains(id));
        for &id in left.filter(|id| is_absent(id)) {
            let own = also.iter().find(|reason| reason.broker() == Some(id));
            let own = own.map(|reason| Arc::new(Cause { time: cause.time, reason: reason.clone() }));
            story.absences.push((id, own.unwrap_or_else(|| cause.clone())));
        }
        if let Some(election) = election.filter(|election| election.is_unclean()) {
            let leader_log = election.logs().iter().find(|(id, _)| Some(*id) == self.leader);
            story.loss = Some(Box::new(Loss {
                time: cause.time,
                leader_epoch: self.leader_epoch,
                kept: leader_log.map(|(_, end)| end.offset).unwrap_or_default(),
                awaited: before.eligible.iter().chain(&before.unverified).copied().collect(),
                cut: None,
            }));
        }
        if let Some(loss) = &mut story.loss {
            loss.awaited.retain(|id| is_absent(id) && !self.wiped.contains(id));
        }
        story
    }

    /// Records a replica's truncation, if it shows what an unclean election lost.
    pub(crate) fn note_truncation(&mut self, replica: NodeId, truncation: &Truncation) {
        let story = Arc::make_mut(self.story.get_or_insert_default());
        if let Some(loss) = story.loss.as_mut().filter(|loss| loss.explains(truncation)) {
            loss.awaited.retain(|id| *id != replica);
            let cut = LostRange { from: truncation.from, to: truncation.to, committed: truncation.committed };
            loss.cut = Some(loss.cut.map_or(cut, |known| LostRange {
                from: known.from.min(cut.from),
                to: known.to.max(cut.to),
                committed: known.committed.max(cut.committed),
            }));
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionChange {
    pub index: i32,
    /// The new state, without the derived `story` field.
    pub state: PartitionRegistration,
    /// How the leader was chosen, if this change chose one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub election: Option<Election>,
    /// Further reasons, when several things happened to the partition at once.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also: Vec<Reason>,
    /// Further partitions of the topic that were in the same state, and change in the same way. This needs
    /// [`FeatureLevel::SHARED_STATES`](crate::FeatureLevel::SHARED_STATES).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub alike: Vec<i32>,
}

impl PartitionChange {
    /// Returns the index of every partition that this changes.
    pub fn indexes(&self) -> impl Iterator<Item = i32> {
        std::iter::once(self.index).chain(self.alike.iter().copied())
    }
}

/// A reassignment in progress. It completes when every target replica is in the ISR.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Reassignment {
    /// The replicas to restore if the reassignment is cancelled.
    pub original: Vec<NodeId>,
    pub target: Vec<NodeId>,
    /// The bytes per second that a broker may send to, or receive for, the replicas that throttled moves are adding.
    /// It needs [`FeatureLevel::OPERATIONS`](crate::FeatureLevel::OPERATIONS).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub throttle: Option<u64>,
    /// The drain or rebalance that started it, if one did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub goal: Option<MoveGoal>,
}

/// The facts that are needed to explain a partition after its events have left the cluster's history.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PartitionHistory {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leadership: Option<Leadership>,
    /// Why each replica outside the ISR left it, or was assigned.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub absences: Vec<(NodeId, Arc<Cause>)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss: Option<Box<Loss>>,
}

/// The latest change of a partition's leader.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Leadership {
    pub cause: Arc<Cause>,
    /// How the leader was chosen, if there is one.
    pub election: Option<Election>,
}

/// An unclean election, and as much as is known of what it lost.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Loss {
    pub time: Timestamp,
    /// The leader epoch that the election started.
    pub leader_epoch: LeaderEpoch,
    /// Where the elected leader's log ended.
    pub kept: Offset,
    /// The replicas that may hold the lost records, and have not returned yet. Once this is empty, nothing more will
    /// become known.
    pub awaited: Vec<NodeId>,
    /// The records that returning replicas have truncated.
    pub cut: Option<LostRange>,
}

impl Loss {
    /// Returns whether this election caused the truncation.
    pub fn explains(&self, truncation: &Truncation) -> bool {
        truncation.cause == TruncationCause::NotInLeader
            && truncation.epoch < Some(self.leader_epoch)
            && truncation.leader_epoch >= self.leader_epoch
    }
}

/// The records from `from` up to `to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LostRange {
    pub from: Offset,
    pub to: Offset,
    /// At least this many of them were committed.
    pub committed: i64,
}
