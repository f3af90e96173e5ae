//! Which nodes run, which reach each other, and whose disks work. No decision of the controller changes these facts.

use std::collections::BTreeSet;

use highwater_metadata::query::what_if::{Hypothesis, NodeFault, Situation};
use highwater_metadata::{NodeId, PartitionRegistration};

pub struct World<'a> {
    /// The brokers whose process runs.
    pub running: BTreeSet<NodeId>,
    /// Those of them that the active controller hears.
    pub heard: BTreeSet<NodeId>,
    /// Those of them that come back, or come back again.
    pub returning: BTreeSet<NodeId>,
    /// The voters that can store a decision, and reach a majority of such voters.
    pub electable: BTreeSet<NodeId>,
    pub voters_up: BTreeSet<NodeId>,
    pub has_quorum: bool,
    /// Whether decisions are made, and reach a broker.
    pub can_decide: bool,
    fault: Option<&'a Hypothesis>,
}

impl<'a> World<'a> {
    pub fn present(situation: &Situation) -> Self {
        let image = &situation.image;
        let runs = |id: &NodeId| image.active_epoch(*id).is_some() && !situation.silent_brokers.contains(id);
        let running: BTreeSet<_> = image.brokers.keys().copied().filter(runs).collect();
        let voters_up: BTreeSet<_> = situation.voters.iter().filter(|(_, is_up)| **is_up).map(|(id, _)| *id).collect();
        let has_quorum = situation.active_controller.is_some();
        Self {
            heard: running.clone(),
            running,
            returning: BTreeSet::new(),
            electable: voters_up.clone(),
            voters_up,
            has_quorum,
            can_decide: has_quorum,
            fault: None,
        }
    }

    pub fn after(situation: &Situation, hypothesis: &'a Hypothesis) -> Result<Self, String> {
        let mut world = Self { fault: Some(hypothesis), ..Self::present(situation) };
        let nodes = &hypothesis.nodes;
        let brokers = nodes.iter().copied().filter(|id| situation.image.brokers.contains_key(id));
        match hypothesis.fault {
            NodeFault::Kill | NodeFault::Stop | NodeFault::Pause | NodeFault::PowerCut | NodeFault::Wipe => {
                world.running.retain(|id| !nodes.contains(id));
                world.voters_up.retain(|id| !nodes.contains(id));
            }
            fault @ (NodeFault::Start | NodeFault::Resume | NodeFault::Restart) => {
                world.returning =
                    brokers.filter(|id| fault == NodeFault::Restart || !world.running.contains(id)).collect();
                world.running.extend(&world.returning);
                world.voters_up.extend(nodes.iter().filter(|id| situation.voters.contains_key(id)));
            }
            NodeFault::DiskError | NodeFault::DiskHang => world.voters_up.retain(|id| !nodes.contains(id)),
            // A voter whose disk is full goes on from its reserve.
            NodeFault::DiskFull | NodeFault::Isolate | NodeFault::Cut => {}
        }
        let reached_from = |from: NodeId| world.voters_up.iter().filter(|to| !hypothesis.cuts(from, **to)).count();
        let is_electable = |id: &NodeId| 2 * reached_from(*id) > situation.voters.len();
        world.electable = world.voters_up.iter().copied().filter(is_electable).collect();
        world.has_quorum = !world.electable.is_empty();
        // A broker serves only once the controller has registered its new process.
        if !world.has_quorum && hypothesis.fault != NodeFault::Resume {
            world.running.retain(|id| !world.returning.contains(id));
        }
        world.heard = world.heard_brokers(situation, hypothesis)?;
        world.can_decide = world.has_quorum && (world.running.is_empty() || !world.heard.is_empty());
        Ok(world)
    }

    pub fn is_cut(&self, one: NodeId, other: NodeId) -> bool {
        self.fault.is_some_and(|fault| fault.cuts(one, other))
    }

    /// Returns the fault of the broker's disk, if it has one.
    pub fn disk_fault(&self, id: NodeId) -> Option<NodeFault> {
        let fault = self.fault.filter(|it| it.nodes.contains(&id))?.fault;
        matches!(fault, NodeFault::DiskFull | NodeFault::DiskError | NodeFault::DiskHang).then_some(fault)
    }

    /// Returns whether a broker gets what the leader appends, and can store it.
    pub fn follows(&self, id: NodeId, leader: NodeId) -> bool {
        self.running.contains(&id) && self.disk_fault(id).is_none() && !self.is_cut(id, leader)
    }

    /// Returns the replicas outside the ISR that nothing known keeps from joining it.
    pub fn catching_up(&self, partition: &PartitionRegistration) -> impl Iterator<Item = NodeId> {
        let leader = partition.leader.filter(|&id| self.can_decide && self.follows(id, id));
        partition.replicas.iter().copied().filter(move |&id| {
            leader.is_some_and(|leader| self.follows(id, leader))
                && self.heard.contains(&id)
                && !partition.isr.contains(&id)
                && partition.fault(id).is_none()
        })
    }

    fn heard_brokers(&self, situation: &Situation, hypothesis: &Hypothesis) -> Result<BTreeSet<NodeId>, String> {
        let reaches_all = |voter: &NodeId| self.running.iter().all(|id| !hypothesis.cuts(*id, *voter));
        if situation.active_controller.is_some_and(|it| self.electable.contains(&it) && reaches_all(&it)) {
            return Ok(self.running.clone());
        }
        let mut heard = BTreeSet::new();
        for &id in &self.running {
            match self.electable.iter().filter(|voter| !hypothesis.cuts(id, **voter)).count() {
                0 => {}
                reached if reached == self.electable.len() => _ = heard.insert(id),
                _ => {
                    return Err(format!(
                        "broker {id} would reach only some of the controllers, so the outcome depends on which of \
                         them is active afterwards"
                    ));
                }
            }
        }
        Ok(heard)
    }
}
