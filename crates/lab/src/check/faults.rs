//! Plays the trials. Each fault is set off by a request of the service, and so hits the same step on any machine.

use std::time::{Duration, Instant};

use highwater_client::TopicPartition;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;

use super::intercept::Intercept;
use super::journal::{EventKind, FedRecord, Journal};
use super::runner::{Runner, StallCause};
use super::settle::AUTO_COMMIT_WAIT;
use super::topology::ClusterWait;
use super::trial::{Trial, TrialRun};
use super::{CheckError, Promise, topology};
use crate::Error;
use crate::client_relay::{Moment, Release, RequestRule};

const REFUSALS: u64 = 5;
/// A service that commits as it goes has done so by then. Another is not waited for.
const PROMPT_COMMIT_WAIT: Duration = Duration::from_secs(1);
/// The limit on waits that only sharpen a fault.
const STEP_LIMIT: Duration = Duration::from_secs(5);
/// A second instance has this long to join, and three times what the first took to start.
const JOIN_LIMIT: Duration = Duration::from_secs(15);
/// Records go on arriving during a rebalance, at this interval and up to this number.
const TRICKLE_INTERVAL: Duration = Duration::from_millis(100);
const TRICKLE_RECORDS: usize = 40;

impl Runner<'_> {
    pub(super) async fn play(&mut self, trial: Trial) -> Result<TrialRun, CheckError> {
        self.run = TrialRun::begin(trial);
        match trial {
            Trial::Baseline => self.play_baseline().await?,
            _ => self.play_fault().await?,
        }
        self.catch_up().await?;
        self.run.ended = Instant::now();
        Ok(self.run.clone())
    }

    /// Returns why no further trial would tell anything.
    pub(super) fn obstacle(&self, run: &TrialRun) -> Option<&'static str> {
        let is_broken = |record: &FedRecord| match self.check.promise {
            Promise::AtLeastOnce => !record.is_out(),
            Promise::ExactlyOnce => record.copies.len() != 1,
        };
        if run.gave_up {
            Some("the service is stuck")
        } else if run.trial == Trial::Baseline && self.journal.lock().records.iter().any(is_broken) {
            Some("the baseline failed")
        } else {
            None
        }
    }

    async fn play_fault(&mut self) -> Result<(), Error> {
        self.wait_until(self.check.timeout, Self::is_reading).await?;
        match self.run.trial {
            Trial::Baseline => {}
            Trial::LostWriteReply => self.disturb_writes(RequestRule::lose_reply(ApiKey::Produce)).await?,
            Trial::RefusedWrite => {
                let refusal = RequestRule::fail(ApiKey::Produce, ResponseError::NotEnoughReplicas);
                self.disturb_writes(refusal.count(REFUSALS)).await?;
            }
            Trial::LostCommitReply => self.lose_commit_reply().await?,
            Trial::KillBeforeRead => self.kill_before_read().await?,
            Trial::KillBeforeWrite => self.kill_before_write().await?,
            Trial::KillAfterWrite => {
                let held = self.hold_write(Moment::After).await?;
                self.kill_at(held, "The service was killed when a write had been stored.").await;
            }
            Trial::KillBeforeCommit => {
                let held = self.hold_commit(Moment::Before).await?;
                self.kill_at(held, "The service was killed before its commit arrived.").await;
            }
            Trial::KillAfterCommit => {
                let held = self.hold_commit(Moment::After).await?;
                self.kill_at(held, "The service was killed when its commit had been stored.").await;
            }
            Trial::Rebalance => self.rebalance().await?,
            Trial::LeaderDies => self.kill_leader().await?,
            Trial::CoordinatorDies => self.kill_coordinator().await?,
            Trial::FrozenLeader => self.freeze_leader().await?,
        }
        self.settle().await?;
        self.end_stall().await?;
        if self.commits_when_idle {
            self.wait_for_commits(PROMPT_COMMIT_WAIT).await?;
        }
        self.restore_cluster().await
    }

    async fn disturb_writes(&mut self, rule: RequestRule) -> Result<(), Error> {
        let armed = self.cluster.arm(rule.topic(&self.check.output));
        self.feed_round().await?;
        if self.wait_until(self.check.timeout, |_, _| armed.times_fired() > 0).await? {
            self.run.fault_at = armed.fired_at();
            self.wait_until(2 * STEP_LIMIT, |runner, journal| {
                let mut records = journal.records_since(runner.run.began).iter();
                records.all(|record| record.is_out() || journal.is_committed_past(record))
            })
            .await?;
        } else {
            self.run.not_tried = Some("the service sent no write".to_owned());
        }
        armed.disarm();
        Ok(())
    }

    async fn lose_commit_reply(&mut self) -> Result<(), Error> {
        if let Some((held, _)) = self.hold_commit(Moment::After).await? {
            self.fault("The connection closed before the reply to a commit.");
            held.release(Release::Drop);
        }
        Ok(())
    }

    async fn kill_before_read(&mut self) -> Result<(), Error> {
        let intercept = Intercept::arm(self.cluster, (ApiKey::Fetch, Moment::Before), Some(&self.check.input), || true);
        let held = self.wait_for_request(intercept, "fetch").await?;
        self.feed_round().await?;
        self.kill_at(held, "The service was killed as it asked for more records.").await;
        Ok(())
    }

    async fn kill_before_write(&mut self) -> Result<(), Error> {
        let held = self.hold_write(Moment::Before).await?;
        if held.is_some() {
            // This is the time for a commit that does not wait for the write.
            self.wait_until(AUTO_COMMIT_WAIT, |runner, journal| {
                let mut records = journal.records_since(runner.run.began).iter();
                records.any(|record| !record.is_out() && journal.is_committed_past(record))
            })
            .await?;
        }
        self.kill_at(held, "The service was killed while its writes were held up.").await;
        Ok(())
    }

    async fn kill_at(&mut self, held: Option<(Intercept, i32)>, note: &str) {
        let Some((held, _)) = held else { return };
        self.run.fault_at = Some(Instant::now());
        self.kill_service(note, self.run.trial == Trial::KillAfterWrite).await;
        held.release(Release::Drop);
    }

    async fn rebalance(&mut self) -> Result<(), Error> {
        if self.journal.lock().client.session_timeout.is_none() {
            self.run.not_tried = Some("the service joins no group".to_owned());
            return Ok(());
        }
        let limit = self.check.timeout.min(JOIN_LIMIT + 3 * self.start_time());
        let second = self.start_instance(2)?;
        let has_joined = |journal: &Journal| journal.members.values().any(|member| member.process == second);
        let has_ended = |runner: &Self| runner.exit_codes.contains_key(&second);
        self.wait_until(limit, |runner, journal| has_joined(journal) || has_ended(runner)).await?;
        if has_joined(&self.journal.lock()) {
            self.fault("A second instance joined the group.");
            let is_over = |runner: &Self, journal: &Journal| {
                has_ended(runner) || journal.members.values().any(|it| it.process == second && it.assigned_at.is_some())
            };
            for _ in 0..TRICKLE_RECORDS {
                self.feed(1).await?;
                if self.wait_until(TRICKLE_INTERVAL, is_over).await? {
                    break;
                }
            }
            self.wait_until(self.check.timeout, is_over).await?;
            self.feed_round().await?;
            self.settle().await?;
            self.wait_for_commits(PROMPT_COMMIT_WAIT).await?;
        } else {
            self.run.not_tried = Some(match self.exit_codes.get(&second) {
                Some(code) => format!("a second instance ended with exit code {code}"),
                None => format!("a second instance did not join within {} s", limit.as_secs()),
            });
        }
        if let Some(mut instance) = self.instances.pop_if(|instance| instance.process == second) {
            self.journal.lock().note("The second instance was stopped with SIGTERM.");
            instance.stop().await;
            self.remove_leftovers(second).await;
            self.journal.lock().forget_fetches();
        }
        Ok(())
    }

    async fn kill_leader(&mut self) -> Result<(), Error> {
        let Some((held, leader)) = self.hold_write(Moment::Before).await? else { return Ok(()) };
        for follower in topology::OUTPUT_REPLICAS.into_iter().filter(|&id| id != leader) {
            self.cluster.cut(leader, follower).await?;
        }
        self.journal.lock().note(format!("Broker {leader}, the output's leader, was cut off from its followers."));
        let cut_at = Instant::now();
        held.release(Release::Continue);
        while !self.has_unreplicated_records(leader).await? {
            if cut_at.elapsed() > 3 * STEP_LIMIT {
                self.run.not_tried = Some("the leader stored no write while it was cut off".to_owned());
                return self.cluster.heal().await;
            }
            self.tick().await?;
        }
        // A service that does not wait for the followers is given the time to believe that all is well.
        let is_hasty = |kind: &EventKind| matches!(kind, EventKind::Write(write) if write.acks != -1);
        if self.journal.lock().events.iter().any(|event| is_hasty(&event.kind)) {
            self.wait_for_commits(AUTO_COMMIT_WAIT).await?;
        }
        self.fault(&format!("Broker {leader} died, and a follower without its last records took over."));
        self.cluster.kill(leader).await
    }

    async fn has_unreplicated_records(&self, leader: i32) -> Result<bool, Error> {
        for index in 0..self.check.partitions {
            let evidence = self.cluster.evidence(&TopicPartition::new(&*self.check.output, index)).await?;
            let mut replicas = evidence.iter().flat_map(|evidence| &evidence.replicas);
            if replicas.any(|(id, replica)| id.0 == leader && replica.log_end.offset > replica.high_watermark) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn kill_coordinator(&mut self) -> Result<(), Error> {
        let Some((held, coordinator)) = self.hold_commit(Moment::Before).await? else { return Ok(()) };
        self.fault(&format!("Broker {coordinator}, the coordinator, died before a commit reached it."));
        self.cluster.kill(coordinator).await?;
        held.release(Release::Drop);
        Ok(())
    }

    async fn freeze_leader(&mut self) -> Result<(), Error> {
        let Some((held, leader)) = self.hold_write(Moment::Before).await? else { return Ok(()) };
        self.cluster.pause(leader).await?;
        self.fault(&format!("Broker {leader}, the output's leader, froze, and a follower took over."));
        self.stall_cause = Some(StallCause::FrozenBroker(leader));
        held.release(Release::Continue);
        Ok(())
    }

    /// Heals the links only now, because bytes that wait at a cut would still reach the followers.
    async fn restore_cluster(&mut self) -> Result<(), Error> {
        if !matches!(self.run.trial, Trial::LeaderDies | Trial::CoordinatorDies | Trial::FrozenLeader) {
            return Ok(());
        }
        self.cluster.heal().await?;
        for node in self.cluster.nodes().iter().filter(|node| node.pid().is_none()) {
            self.cluster.start(node.id()).await?;
        }
        self.cluster.ready().await?;
        let wait = ClusterWait::begin();
        while !topology::is_whole(self.check, self.cluster).await {
            wait.pause("the replicas were not back in sync").await?;
        }
        Ok(())
    }

    /// Feeds records, and holds the writes to the output that follow. Returns the broker of the first, too.
    async fn hold_write(&mut self, moment: Moment) -> Result<Option<(Intercept, i32)>, Error> {
        let intercept = Intercept::arm(self.cluster, (ApiKey::Produce, moment), Some(&self.check.output), || true);
        self.feed_round().await?;
        self.wait_for_request(intercept, "write").await
    }

    /// Feeds records, and holds the first commit after the service has read any of them. A transactional service
    /// commits by ending its transaction.
    async fn hold_commit(&mut self, moment: Moment) -> Result<Option<(Intercept, i32)>, Error> {
        let (api, topic) = match &*self.journal.lock() {
            journal if journal.client.is_transactional => (ApiKey::EndTxn, None),
            journal if !journal.committed.is_empty() => (ApiKey::OffsetCommit, Some(&*self.check.input)),
            _ => {
                self.run.not_tried = Some("the service has committed no offsets".to_owned());
                return Ok(None);
            }
        };
        let journal = self.journal.clone();
        let began = self.run.began;
        let has_read =
            move || journal.lock().events_since(began).iter().any(|it| matches!(it.kind, EventKind::Read { .. }));
        let intercept = Intercept::arm(self.cluster, (api, moment), topic, has_read);
        self.feed_round().await?;
        self.wait_for_request(intercept, "commit").await
    }

    /// Gives up when the service has long been done with the trial's records, or is stuck.
    async fn wait_for_request(&mut self, intercept: Intercept, noun: &str) -> Result<Option<(Intercept, i32)>, Error> {
        self.wait_until(self.check.timeout, |runner, journal| {
            let is_done = journal.records_since(runner.run.began).iter().all(FedRecord::is_out);
            let quiet = journal.active_at.max(runner.run.began).elapsed();
            intercept.broker().is_some() || is_done && quiet > AUTO_COMMIT_WAIT
        })
        .await?;
        if intercept.broker().is_none() {
            self.run.not_tried = Some(format!("the service sent no {noun}"));
        }
        Ok(intercept.broker().map(|broker| (intercept, broker)))
    }

    fn fault(&mut self, note: &str) {
        self.run.fault_at = Some(Instant::now());
        self.journal.lock().note(note);
    }
}
