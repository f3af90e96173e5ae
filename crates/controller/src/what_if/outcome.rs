//! What a partition's state means for its clients, and how the results of several trials make one forecast.

use std::collections::BTreeSet;

use highwater_metadata::query::what_if::{
    Hypothesis, LossRisk, NodeFault, PartitionForecast, Situation, Unknown, Writability,
};
use highwater_metadata::{Fault, MetadataImage, NodeId, PartitionId, PartitionRegistration, Reason};

use super::trial::Trial;
use super::world::World;

#[derive(Clone, PartialEq)]
pub struct Outcome {
    leaders: Vec<Option<NodeId>>,
    isr: BTreeSet<NodeId>,
    catching_up: BTreeSet<NodeId>,
    acks_all: Writability,
    waits_for: BTreeSet<NodeId>,
    interrupted: bool,
    loss: Option<LossRisk>,
    depends_on: BTreeSet<Unknown>,
}

impl Outcome {
    pub fn of_trial(id: PartitionId, image: &MetadataImage, trial: &Trial, world: &World<'_>) -> Self {
        let [before, after] = [image, &trial.image].map(|it| it.partition(id).expect("no trial deletes a partition"));
        let mut outcome = Self::of_state(after, world);
        outcome.interrupted = before.leader.is_some() && after.leader.is_some() && trial.interrupted.contains(&id);
        outcome.loss = (after.unclean_epoch() != before.unclean_epoch()).then_some(LossRisk::UncleanElection);
        let election = after.leadership().filter(|_| after.leader_epoch != before.leader_epoch);
        let compared = election.and_then(|it| it.election.as_ref()).map_or(&[][..], |election| election.logs());
        for &(rival, _) in compared.iter().filter(|(rival, _)| Some(*rival) != after.leader) {
            outcome.leaders.push(Some(rival));
            outcome.catching_up.append(&mut outcome.isr);
            outcome.depends_on.insert(Unknown::Logs);
        }
        // A leader that is cut off drops its followers one by one, and the one that it keeps longest is preferred.
        if let Some(Reason::LeaderCutOff { connected, .. }) = election.map(|it| &it.cause.reason) {
            for &rival in connected.iter().filter(|id| Some(**id) != after.leader && before.isr.contains(id)) {
                outcome.leaders.push(Some(rival));
                outcome.catching_up.append(&mut outcome.isr);
                outcome.depends_on.insert(Unknown::Order);
            }
        }
        outcome
    }

    /// Adds what another trial has found. The unknown counts only if that is a further leader, or more or less harm.
    pub fn merge(&mut self, other: Self, unknown: Unknown) {
        let new: Vec<_> = other.leaders.iter().copied().filter(|it| !self.leaders.contains(it)).collect();
        let fails = |outcome: &Self| outcome.acks_all >= Writability::TimedOut;
        let is_first_doubt = self.depends_on.is_empty() && fails(&other) != fails(self);
        if !new.is_empty() || other.loss > self.loss || is_first_doubt {
            self.depends_on.insert(unknown);
            self.depends_on.extend(other.depends_on);
        }
        self.leaders.extend(new);
        self.catching_up.extend(other.catching_up.iter().chain(self.isr.symmetric_difference(&other.isr)));
        self.isr.retain(|id| other.isr.contains(id));
        self.acks_all = self.acks_all.max(other.acks_all);
        self.waits_for.extend(other.waits_for);
        self.interrupted |= other.interrupted;
        self.loss = self.loss.max(other.loss);
    }

    /// Returns `None` if the fault does not affect the partition. The text is left empty.
    pub fn into_forecast(
        mut self,
        id: PartitionId,
        situation: &Situation,
        hypothesis: &Hypothesis,
        before: &World<'_>,
    ) -> Option<PartitionForecast> {
        let partition = situation.image.partition(id)?;
        let flushes_each_write =
            situation.image.topics[&id.topic].overrides.get("flush.messages").is_some_and(|it| it == "1");
        let risk =
            risk_to_copies(partition, hypothesis).filter(|risk| !(*risk == LossRisk::Unflushed && flushes_each_write));
        self.loss = self.loss.max(risk);
        let present = Self::of_state(partition, before);
        if self == present {
            return None;
        }
        if partition.replicas.iter().any(|id| situation.suspects.contains(id) && !hypothesis.nodes.contains(id)) {
            self.depends_on.insert(Unknown::Suspect);
        }
        Some(PartitionForecast {
            topic: situation.image.topics[&id.topic].name.clone(),
            partition: id.index,
            leader_before: present.leaders[0],
            leaders: self.leaders,
            catching_up: self.catching_up.difference(&self.isr).copied().collect(),
            isr: self.isr.into_iter().collect(),
            min_isr: partition.min_isr,
            acks_all: self.acks_all,
            waits_for: self.waits_for.into_iter().collect(),
            interrupted: self.interrupted,
            could_lose_records: self.loss,
            depends_on: self.depends_on.into_iter().collect(),
            text: String::new(),
        })
    }

    /// While nothing can be decided, the metadata may name a leader that is dead, and followers that do not follow.
    fn of_state(partition: &PartitionRegistration, world: &World<'_>) -> Self {
        let leader = partition.leader.filter(|id| world.running.contains(id));
        let catching_up: BTreeSet<_> = world.catching_up(partition).collect();
        let cannot_write = |id| {
            matches!(world.disk_fault(id), Some(NodeFault::DiskFull | NodeFault::DiskError))
                || matches!(partition.fault(id), Some(Fault::DiskFull | Fault::DiskFailed { .. }))
        };
        let acks_all = match leader {
            None => Writability::Refused,
            Some(leader) if cannot_write(leader) => Writability::Refused,
            Some(_) if partition.isr.len() + catching_up.len() < partition.min_isr.into() => Writability::Refused,
            Some(leader) if partition.isr.iter().any(|&id| !world.follows(id, leader)) => Writability::TimedOut,
            Some(_) if partition.has_min_isr() => Writability::Accepted,
            Some(_) => Writability::AfterCatchUp,
        };
        let candidates = partition.leader.iter().chain(&partition.eligible).chain(&partition.unverified);
        Self {
            leaders: vec![leader],
            isr: partition.isr.iter().copied().filter(|_| leader.is_some()).collect(),
            catching_up,
            acks_all,
            waits_for: candidates.copied().filter(|id| leader.is_none() && !world.running.contains(id)).collect(),
            interrupted: false,
            loss: None,
            depends_on: BTreeSet::new(),
        }
    }
}

/// Committed records are safe while a replica that is known to have them all keeps its files. If none is known to, any
/// unverified one may be the last that does.
fn risk_to_copies(partition: &PartitionRegistration, hypothesis: &Hypothesis) -> Option<LossRisk> {
    let risk = match hypothesis.fault {
        NodeFault::PowerCut => LossRisk::Unflushed,
        NodeFault::Wipe => LossRisk::Wiped,
        _ => return None,
    };
    let is_hit = |id: &NodeId| hypothesis.nodes.contains(id);
    let complete = || partition.isr.iter().chain(&partition.eligible);
    (complete().all(is_hit) && complete().chain(&partition.unverified).any(is_hit)).then_some(risk)
}
