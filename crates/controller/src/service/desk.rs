//! The active controller's loop. One decision at a time: read the image, decide, commit, apply, answer.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use highwater_metadata::protocol::{RefusalKind, Reply, Request};
use highwater_metadata::words::Count;
use highwater_metadata::{Change, Entry, Event, Image, Position, Reason, Record};
use highwater_proto::controller::v1::Identity;
use highwater_proto::json::{self, by_size};
use highwater_proto::raft::v1::Decision;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use super::health::random_id;
use crate::context::Context;
use crate::raft::{LeaderId, NotLeading, Voter};

pub(crate) struct Job {
    pub request: Request,
    /// `None` says that nothing was done. It is dropped if the outcome is unknown.
    pub answer: oneshot::Sender<Option<(Reply, Position)>>,
}

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// About what a partition takes in an entry.
const PARTITION_BYTES: usize = 200;
/// An entry gets this many lines about partitions. The rest are counted.
const PARTITION_LINES: usize = 16;

/// Decides whenever this voter leads.
pub(crate) async fn run(context: &Context, voter: &Voter, jobs: &mut mpsc::Receiver<Job>) -> Infallible {
    loop {
        let (leadership, reason) = turn_away_until(voter.elected(), jobs).await;
        let logged = (reason != Reason::Started).then(|| context.committed.borrow().image.history.latest());
        let mut desk = Desk { context, voter, leadership, logged };
        let office = async {
            loop {
                let Err(NotLeading) = desk.serve(reason.clone(), jobs).await;
                context.health.decider().0.deactivate();
                turn_away_until(sleep(RETRY_PAUSE), jobs).await;
            }
        };
        tokio::select! {
            biased;
            () = voter.deposed(leadership) => {}
            () = office => {}
        }
        context.health.decider().0.deactivate();
        context.active.send_replace(None);
    }
}

async fn turn_away_until<T>(event: impl Future<Output = T>, jobs: &mut mpsc::Receiver<Job>) -> T {
    tokio::pin!(event);
    loop {
        tokio::select! {
            biased;
            value = &mut event => return value,
            Some(job) = jobs.recv() => drop(job.answer.send(None)),
        }
    }
}

struct Desk<'a> {
    context: &'a Context,
    voter: &'a Voter,
    leadership: LeaderId,
    /// The last event that is in some controller's log. It is unknown while a starting voter replays its entries.
    logged: Option<u64>,
}

impl Desk<'_> {
    async fn serve(&mut self, reason: Reason, jobs: &mut mpsc::Receiver<Job>) -> Result<Infallible, NotLeading> {
        let (health, term) = (&self.context.health, self.leadership.term);
        turn_away_until(self.voter.confirm(self.leadership), jobs).await?;
        self.log_events();
        {
            let (mut decider, now) = health.decider();
            decider.activate(term, reason, now);
        }
        loop {
            let (records, time, wait) = {
                let (time, (mut decider, now)) = (SystemTime::now().into(), health.decider());
                (decider.poll(&self.image(), now, time), time, decider.deadline().map(|deadline| deadline - now))
            };
            let idle = records.is_empty();
            if !idle {
                self.commit(Entry { time, records }).await?;
            }
            // Not before the first entry, which creates the cluster that brokers are told about.
            self.context.active.send_if_modified(|active| active.replace(term).is_none());
            if idle {
                tokio::select! {
                    Some(job) = jobs.recv() => self.decide(job).await?,
                    () = health.news.notified() => {}
                    () = sleep(wait.unwrap_or_default().max(Duration::from_millis(1))), if wait.is_some() => {}
                }
            }
        }
    }

    async fn decide(&mut self, job: Job) -> Result<(), NotLeading> {
        // Its sender has given up, and may since have sent something that must not be overtaken.
        if job.answer.is_closed() {
            return Ok(());
        }
        let time = SystemTime::now().into();
        let decision = {
            let (mut decider, now) = self.context.health.decider();
            decider.decide(&self.image(), job.request, now, time)
        };
        if !decision.records.is_empty() {
            self.commit(Entry { time, records: decision.records }).await?;
        } else if !matches!(&decision.reply, Reply::Refused(refusal) if refusal.kind == RefusalKind::NotYet) {
            // No entry will show that this voter still leads, and so that its image is the latest.
            if let Err(error) = self.voter.confirm(self.leadership).await {
                let _ = job.answer.send(None);
                return Err(error);
            }
        }
        let _ = job.answer.send(Some((decision.reply, self.image().position)));
        Ok(())
    }

    async fn commit(&mut self, entry: Entry) -> Result<(), NotLeading> {
        let founding = entry.records.iter().find_map(|record| match record {
            Record::ClusterCreated { cluster_id } => {
                Some(Identity { cluster_id: cluster_id.clone(), quorum_id: random_id() })
            }
            _ => None,
        });
        let partitions = entry.records.iter().map(|record| match record {
            Record::TopicCreated { partitions, .. } | Record::PartitionsAdded { partitions, .. } => partitions.len(),
            Record::PartitionsChanged { changes, .. } => changes.len(),
            Record::RulesAdded { rules, .. } | Record::RulesRemoved { rules, .. } => rules.len(),
            _ => 1,
        });
        let entry = by_size(partitions.sum::<usize>() * PARTITION_BYTES, move || json::encode(&entry)).await;
        self.voter.commit(self.leadership, Decision { entry, founding }).await?;
        self.log_events();
        Ok(())
    }

    fn image(&self) -> Arc<Image> {
        self.context.committed.borrow().image.clone()
    }

    fn log_events(&mut self) {
        let history = &self.image().history;
        let Some(logged) = self.logged.replace(history.latest()) else { return };
        let (mut lines, mut unlisted) = (0, 0);
        for event in history.since(logged) {
            let partitions = match event.change {
                Change::Partition { .. } => 1,
                Change::MorePartitions { count, .. } => count,
                _ => 0,
            };
            lines += partitions.min(1);
            if partitions > 0 && lines > PARTITION_LINES {
                unlisted += partitions;
            } else if is_alarming(event) {
                tracing::warn!("{event}");
            } else {
                tracing::info!("{event}");
            }
        }
        if unlisted > 0 {
            tracing::info!("{} changed as well; see `highwater events`", Count(unlisted as i64, "more partition"));
        }
    }
}

/// Whether records are unavailable, or may be lost.
fn is_alarming(event: &Event) -> bool {
    match &event.change {
        Change::Partition { after, election, .. } => {
            after.leader.is_none() || election.as_ref().is_some_and(|election| election.is_unclean())
        }
        Change::MorePartitions { offline, .. } => *offline > 0,
        Change::Truncated { .. } => event.cuts_committed_records(),
        _ => false,
    }
}
