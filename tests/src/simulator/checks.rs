//! What must hold. The checks compare the disks and the cores' claims with the ledger, and share no logic with the
//! cores.

use highwater_broker::replica::{AckResult, LogAction, LogView};
use highwater_metadata::{
    Change, Election, Entry, Fault, LeaderEpoch, LogEnd, MetadataImage, NodeId, Offset, Reason, Record,
};

use super::Checked;
use super::broker::Broker;
use super::log::{Batch, Content, KEYS};
use super::world::{PARTITION, World};

#[derive(Default)]
pub struct Observations {
    pub acknowledged_in_calm: bool,
    /// The latest end offset that a client could have been told, and the epoch of the leader that told it.
    visible: (LeaderEpoch, Offset),
    /// The minimum ISR at each partition epoch.
    minimums: Vec<u16>,
}

impl World {
    /// Every replica that may be elected cleanly holds every committed record, unless the controller cannot know yet
    /// that its disk has lost some. Its broker does nothing until the controller does.
    pub fn check_candidates(&self) -> Checked {
        let Some(partition) = self.partition() else { return Ok(()) };
        let committed = self.ledger.committed();
        for &id in partition.isr.iter().chain(&partition.eligible) {
            let (broker, end) = (&self.brokers[id], self.brokers[id].disk.log.log_end());
            if broker.loss_known_to.is_none() && !self.ledger.is_prefix(committed, end) {
                return Err(format!(
                    "broker {id} is a clean candidate with its log {end}, but a log {committed} is committed"
                ));
            }
        }
        Ok(())
    }

    /// Replicas agree below their high watermarks, acknowledged writes are committed, and the visible end never moves
    /// back.
    pub fn check_replica(&mut self, id: NodeId) -> Checked {
        let Broker { process: Some(process), disk, .. } = &mut self.brokers[id] else { return Ok(()) };
        let Some(replica) = &process.replica else { return Ok(()) };
        let watermark = disk.log.prefix(replica.high_watermark());
        if watermark.offset > disk.log.end() {
            return Err(format!("the high watermark of broker {id} is {}, past its log end", watermark.offset));
        }
        let mut claims = vec![];
        process.waiters.retain(|&(epoch, end)| {
            let outcome = replica.ack_result(epoch, end.offset, true);
            claims.extend((outcome == Some(AckResult::Acknowledged)).then_some(end));
            outcome.is_none()
        });
        if let Some(epoch) = replica.leads()
            && self.ledger.is_new_report(epoch, watermark)
        {
            trace!(self, "broker {id} commits up to offset {}", watermark.offset);
            let since = &self.observations.minimums[replica.state().epoch.0 as usize..];
            self.ledger.commit(epoch, watermark, since.iter().copied().min().unwrap_or(1))?;
        }
        if let Some(end) = claims.iter().chain([&watermark]).find(|end| !self.ledger.was_committed(**end)) {
            return Err(format!("broker {id} takes a log {end} for committed, which no leader has committed"));
        }
        if !claims.is_empty() {
            *self.tally.entry("writes acknowledged").or_default() += claims.len() as u64;
            self.trial.iter_mut().for_each(|trial| trial.acknowledged = self.agenda.now());
            self.observations.acknowledged_in_calm |= self.calm_since.is_some();
        }
        let (seen_in, seen) = self.observations.visible;
        if let (Some(epoch), Some(latest)) = (replica.leads().filter(|it| *it >= seen_in), replica.latest_offset()) {
            if latest < seen {
                return Err(format!("the end offset moves back from {seen} to {latest}, at broker {id}"));
            }
            self.observations.visible = (epoch, latest);
        }
        Ok(())
    }

    /// A follower's log goes on with what was written after it, and lacks only what compaction has taken.
    pub fn check_copy(&mut self, id: NodeId, before: LogEnd, batches: &[Batch]) -> Checked {
        let after = self.brokers[id].disk.log.log_end();
        if !self.ledger.is_prefix(before, after) {
            return Err(format!("broker {id} continues its log {before} with records of another, which is {after}"));
        }
        let is_whole = batches.iter().try_fold(before.offset, |end, batch| {
            (batch.base == end && batch.content != Content::Emptied).then_some(batch.end)
        });
        if is_whole.is_some() { Ok(()) } else { self.check_contents(id) }
    }

    /// A log holds what was written, less what compaction has taken, and no deleted key has come back.
    pub fn check_contents(&self, id: NodeId) -> Checked {
        let log = &self.brokers[id].disk.log;
        let mut held = log.from(log.start()).iter().rev().filter(|it| it.content != Content::Emptied).peekable();
        let mut deleted_at = [None; KEYS as usize];
        for write in self.ledger.writes(log.start(), log.log_end()) {
            let (offset, key) = (write.batch.base, usize::from(write.batch.content.key().unwrap_or(0)));
            if held.next_if(|batch| **batch == write.batch).is_some() {
                if let (Content::Value(_), Some(deleted)) = (write.batch.content, deleted_at[key]) {
                    return Err(format!(
                        "key {key} has come back: broker {id} has its value at {offset}, but not its tombstone at {deleted}"
                    ));
                }
            } else if write.purged && !write.superseded {
                deleted_at[key] = Some(offset);
            } else if !write.superseded && offset >= log.start() {
                return Err(format!("broker {id} lacks offset {offset}, which no compaction has taken"));
            }
        }
        held.next().map_or(Ok(()), |batch| Err(format!("broker {id} has {batch:?}, which does not belong in its log")))
    }

    /// A follower never cuts what is committed. It may start afresh, but only if it lacks something committed anyway,
    /// or has kept nothing that the leader has.
    pub fn check_log_action(&mut self, id: NodeId, start: Offset, before: LogEnd, action: LogAction) -> Checked {
        let held = self.ledger.common(before, self.ledger.committed());
        match action {
            LogAction::Truncate { to, .. } => {
                self.count("truncations");
                let is_current = self.brokers[id].replica().map(|replica| replica.state().leader_epoch)
                    == self.partition().map(|partition| partition.leader_epoch);
                if to < held.offset && start < held.offset && is_current {
                    return Err(format!(
                        "broker {id} truncates to {to}, though its log is committed up to {}",
                        held.offset
                    ));
                }
            }
            LogAction::TruncateFullyAndStartAt(_) => {
                self.count("followers started afresh");
                if held != self.ledger.committed() {
                    self.ledger.lose(id, Offset(0), before);
                }
            }
        }
        Ok(())
    }

    /// Records are lost only by an election that says so in the history, and then only as the settings allow.
    pub fn check_entry(&mut self, before: &MetadataImage, entry: &Entry) -> Checked {
        let image = self.quorum.image().clone();
        self.check_moves(entry)?;
        self.check_operations(before, entry)?;
        entry.records.iter().filter_map(grey_move).for_each(|what| self.count(what));
        for broker in &mut self.brokers.0 {
            let registered = image.brokers.get(&broker.id).map_or(0, |it| it.incarnation.0.as_u128());
            broker.loss_known_to.take_if(|first| u128::from(*first) <= registered);
            // A late request from before a wipe tells the controller of that loss again.
            if let Some((old, new)) = before.brokers.get(&broker.id).zip(image.brokers.get(&broker.id))
                && new.storage != old.storage
                && registered < old.incarnation.0.as_u128()
            {
                self.ledger.lose(broker.id, Offset(0), broker.disk.log.log_end());
            }
        }
        let Some(partition) = image.partition(PARTITION) else { return Ok(()) };
        let changes = entry.records.iter().flat_map(|record| match record {
            Record::PartitionsChanged { changes, .. } => &changes[..],
            _ => &[],
        });
        if self.observations.minimums.is_empty() {
            self.observations.minimums.push(partition.min_isr);
        }
        for change in changes {
            let (state, previous) = (&change.state, self.observations.minimums.last().copied());
            self.observations.minimums.push(state.min_isr);
            if Some(state.min_isr) < previous {
                self.ledger.weaken(state.min_isr);
            }
            if let Some(election) = &change.election {
                self.check_election(before, state.leader, state.leader_epoch, election)?;
            }
            if state.has_min_isr() {
                let unaware = self.brokers.0.iter().filter(|it| it.loss_known_to.is_some()).map(|it| it.id);
                self.ledger.replenish(unaware, state.min_isr);
            }
        }
        if partition.leader.is_some_and(|leader| !partition.isr.contains(&leader))
            || partition.isr.iter().any(|id| image.active_epoch(*id).is_none() || !partition.replicas.contains(id))
            || (partition.leader.is_none() && !partition.isr.is_empty())
        {
            return Err(format!("the leader, the ISR and the brokers do not fit together: {partition:?}"));
        }
        Ok(())
    }

    /// What still keeps the cluster from being whole.
    pub fn what_is_amiss(&self) -> Option<String> {
        let Some(partition) = self.partition() else { return Some("the topic does not exist".to_owned()) };
        let committed = self.ledger.committed();
        let is_behind = |id: &&NodeId| {
            let broker = &self.brokers[**id];
            broker.disk.log.log_end() != committed
                || broker.replica().is_none_or(|replica| replica.high_watermark() != committed.offset)
        };
        if partition.isr.len() < partition.replicas.len() || partition.reassignment.is_some() {
            Some(format!("the ISR is not full: {partition:?}"))
        } else if let Some(operation) = self.quorum.image().running_moves().next() {
            Some(format!("an operation is still running: {operation:?}"))
        } else if !self.observations.acknowledged_in_calm {
            Some("no write has been acknowledged".to_owned())
        } else if self.plan.rebalance_seconds < 10
            && partition.leader != partition.replicas.first().copied()
            && !self.brokers[partition.replicas[0]].has_hung_repeatedly()
        {
            Some(format!("the preferred leader does not lead: {partition:?}"))
        } else if let Some(id) = partition.replicas.iter().find(is_behind) {
            Some(format!("broker {id} has not settled on the committed log {committed}"))
        } else {
            let silent = self.brokers.0.iter().find(|broker| !broker.disk.unreported.is_empty());
            silent.map(|broker| format!("a truncation of broker {} is not in the history", broker.id))
        }
    }

    fn check_election(
        &mut self,
        before: &MetadataImage,
        leader: Option<NodeId>,
        epoch: LeaderEpoch,
        election: &Election,
    ) -> Checked {
        self.count(match election {
            Election::InSync => "elections from the ISR",
            Election::Eligible => "elections of an eligible replica",
            Election::MostComplete { .. } => "elections among unverified replicas",
            Election::Unclean { .. } => "unclean elections",
            Election::AllStorageNew { .. } => "elections with all storage new",
        });
        let Some(&(_, kept)) = election.logs().iter().find(|(id, _)| Some(*id) == leader) else { return Ok(()) };
        let image = self.quorum.image();
        let allows_unclean = image.topics[&PARTITION.topic].overrides["unclean.leader.election.enable"] == "true";
        if matches!(election, Election::Unclean { forced: false, .. }) && !allows_unclean {
            return Err(format!("epoch {epoch} begins with an unclean election that nobody allowed"));
        }
        let tells = |change: &Change| matches!(change, Change::Partition { election: Some(it), .. } if it == election);
        if !image.history.since(before.history.latest()).iter().any(|event| tells(&event.change)) {
            return Err(format!("the election of epoch {epoch} is not in the history"));
        }
        // A damaged log loses every comparison, so it counts against the promise like a disk that is lost.
        let fault = |id| before.partition(PARTITION).and_then(|partition| partition.fault(id));
        for &(id, end) in election.logs().iter().filter(|(id, _)| matches!(fault(*id), Some(Fault::Damaged { .. }))) {
            self.ledger.lose(id, Offset(0), end);
        }
        if self.ledger.elect(epoch, kept, election)? {
            trace!(self, "LOSS, reported: the committed log is now {}", self.ledger.committed());
            self.count("reported losses");
        }
        // Earlier leaders no longer speak for the partition.
        self.observations.visible = (epoch, self.observations.visible.1.min(self.ledger.committed().offset));
        Ok(())
    }
}

fn grey_move(record: &Record) -> Option<&'static str> {
    Some(match record {
        Record::ControllerChanged { reason: Reason::ControllerUnreachable { .. }, .. } => {
            "unreachable controllers replaced"
        }
        Record::BrokerChanged { reason: Reason::Deaf { .. }, .. } => "deaf brokers fenced",
        Record::BrokerChanged { reason: Reason::MetadataStalled { .. }, .. } => "brokers fenced for stuck metadata",
        Record::BrokerChanged { reason: Reason::RuntimeStalled { .. }, .. } => "brokers fenced for a stalled runtime",
        Record::PartitionsChanged { reason: Reason::LeaderCutOff { .. }, .. } => "cut-off leaders replaced",
        Record::PartitionsChanged { reason: Reason::Faulty { fault: Fault::DiskStalled { .. }, .. }, .. } => {
            "replicas removed for a stalled disk"
        }
        _ => return None,
    })
}
