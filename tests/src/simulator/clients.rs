//! The ordinary life of the partition: producers, clean-up, and an operator.

use highwater_broker::replica::LogView;
use highwater_metadata::protocol::{AdminRequest, ElectionKind, NewTopic, Request};
use highwater_metadata::{NodeId, Offset};

use super::Checked;
use super::agenda::Event;
use super::broker::Broker;
use super::log::{Batch, Content, KEYS, Removal};
use super::world::{PARTITION, World};

impl World {
    /// Writes to every broker that takes itself for the leader. Once the faults are over, one acknowledgement is enough.
    pub fn write(&mut self) -> Checked {
        if self.observations.acknowledged_in_calm {
            return Ok(());
        }
        self.agenda.within(5, 1200, Event::Write);
        if self.partition().is_none() {
            self.create_topic();
        }
        self.plan.broker_ids().try_for_each(|id| self.write_to(id))
    }

    pub fn write_to(&mut self, id: NodeId) -> Checked {
        let Broker { process: Some(process), disk, .. } = &mut self.brokers[id] else { return Ok(()) };
        let (now, is_able) = (process.clock(self.agenda.now()), process.pause.is_none() && process.can_write());
        let Some(replica) = process.replica.as_mut().filter(|it| is_able && it.leads().is_some()) else {
            return Ok(());
        };
        let acks_all = self.trial.is_some() || self.agenda.chance(70);
        let Ok(epoch) = replica.check_append(acks_all) else { return Ok(()) };
        // A key is in use for a while and then left alone, so that some values are replaced and some deletions last.
        let key = (self.agenda.now().as_secs() / 2 % u64::from(KEYS - 2)) as u8 + self.agenda.rng.u8(..3);
        let content = if self.agenda.chance(35) { Content::Tombstone(key) } else { Content::Value(key) };
        let base = disk.log.end();
        let batch = Batch { epoch, base, end: base + self.agenda.rng.i64(1..=3), content };
        trace!(self, "broker {id} appends {content:?} at {base}..{} in epoch {epoch}", batch.end);
        self.ledger.write(disk.log.log_end(), batch)?;
        disk.log.append(batch);
        replica.on_append(batch.end, now);
        process.waiters.extend(acks_all.then_some((epoch, batch.log_end())));
        self.run_effects(id)
    }

    /// One replica expires or compacts part of what it knows to be committed.
    pub fn clean_up(&mut self) -> Checked {
        if !(self.plan.compact || self.plan.expire) || self.calm_since.is_some() {
            return Ok(());
        }
        self.agenda.within(20, self.plan.clean_up_millis, Event::CleanUp);
        let id = self.any_broker();
        let broker = &mut self.brokers[id];
        let Some(leader_offsets) = broker.replica().map(|replica| replica.leader_offsets(&broker.disk.log)) else {
            return Ok(());
        };
        let log = &mut broker.disk.log;
        let somewhere = Offset(
            self.agenda.rng.i64(log.start().0.min(leader_offsets.high_watermark.0)..=leader_offsets.high_watermark.0),
        );
        let limit = if self.agenda.chance(50) { leader_offsets.high_watermark } else { somewhere };
        if self.plan.expire && self.agenda.chance(15) {
            // Retention goes by whole segments. A client may delete the leader's records up to any offset.
            let is_leader = broker.replica().is_some_and(|replica| replica.leads().is_some());
            let log = &mut broker.disk.log;
            let start = log.from(limit).first().filter(|_| !is_leader).map_or(limit, |batch| batch.base.min(limit));
            log.advance_start(start);
            trace!(self, "broker {id} moves its log start to {}", log.start());
        } else if self.plan.compact && self.plan.cleaners.contains(&id) {
            let removed = log.compact(limit, leader_offsets.min_flushed_offset);
            if !removed.is_empty() {
                trace!(self, "broker {id} compacts below {limit}");
            }
            for (batch, removal) in removed {
                self.ledger.remove(batch, removal);
                if removal == Removal::Purged {
                    trace!(self, "broker {id} purges {:?} at {}", batch.content, batch.base);
                    self.count("tombstones purged");
                }
            }
            self.check_contents(id)?;
        }
        self.run_effects(id)
    }

    pub fn administer(&mut self, request: AdminRequest) {
        self.receive_call(Request::Admin { request, validate_only: false });
    }

    /// Forces an election, if every complete replica has lost its storage. Nothing else may need an operator.
    pub fn rescue(&mut self) {
        if self.partition().is_some_and(|it| it.leader.is_none() && it.eligible.is_empty() && it.unverified.is_empty())
        {
            self.administer(AdminRequest::Elect { kind: ElectionKind::Unclean, partitions: vec![PARTITION] });
        }
    }

    pub fn any_broker(&mut self) -> NodeId {
        self.brokers.0[self.agenda.rng.usize(..self.plan.brokers)].id
    }

    fn create_topic(&mut self) {
        let settings = [
            ("min.insync.replicas", self.plan.min_isr.to_string()),
            ("unclean.leader.election.enable", self.plan.unclean.to_string()),
        ];
        self.administer(AdminRequest::CreateTopics(vec![NewTopic {
            id: PARTITION.topic,
            name: "t".to_owned(),
            partitions: Some(1),
            replication_factor: Some(self.plan.replication_factor as i16),
            assignment: Vec::new(),
            overrides: settings.into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
            automatic: false,
        }]));
    }
}
