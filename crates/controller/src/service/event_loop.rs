//! The active controller's event loop. It handles one request at a time: read the image, decide, commit, apply and
//! reply.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::display::Count;
use highwater_metadata::protocol::{Reply, Request, RequestErrorKind};
use highwater_metadata::{Change, Entry, Event, MetadataImage, MetadataOffset, Reason, Record, summarize};
use highwater_rpc::controller::v1::Identity;
use highwater_rpc::json::{self, run_blocking_if_large};
use highwater_rpc::raft::v1::Decision;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use crate::context::Context;
use crate::heartbeats::random_id;
use crate::raft::{LeaderId, NotLeading, Voter};
use crate::state::voter_change;

pub(crate) struct QueuedRequest {
    pub request: Request,
    /// `None` means that nothing was done. The sender is dropped if the outcome is unknown.
    pub answer: oneshot::Sender<Option<(Reply, MetadataOffset)>>,
}

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// The approximate size of one partition state in an encoded entry.
const PARTITION_BYTES: usize = 200;
/// At most this many partition events are logged for one entry. The rest are only counted.
const PARTITION_LINES: usize = 16;

/// Acts as the active controller whenever this voter leads, and rejects requests otherwise.
pub(crate) async fn run(context: &Context, voter: &Voter, requests: &mut mpsc::Receiver<QueuedRequest>) -> Infallible {
    loop {
        let (leadership, reason) = reject_until(voter.elected(), requests).await;
        let logged = (reason != Reason::Started).then(|| context.committed.borrow().image.history.latest());
        let mut controller = ActiveController { context, voter, leadership, logged };
        let serving = async {
            loop {
                let Err(NotLeading) = controller.serve(reason.clone(), requests).await;
                context.heartbeats.controller_state().0.deactivate();
                reject_until(sleep(RETRY_PAUSE), requests).await;
            }
        };
        tokio::select! {
            biased;
            () = voter.deposed(leadership) => {}
            () = serving => {}
        }
        context.heartbeats.controller_state().0.deactivate();
        context.active.send_replace(None);
    }
}

async fn reject_until<T>(event: impl Future<Output = T>, requests: &mut mpsc::Receiver<QueuedRequest>) -> T {
    tokio::pin!(event);
    loop {
        tokio::select! {
            biased;
            value = &mut event => return value,
            Some(queued) = requests.recv() => drop(queued.answer.send(None)),
        }
    }
}

struct ActiveController<'a> {
    context: &'a Context,
    voter: &'a Voter,
    leadership: LeaderId,
    /// The last event that some controller has logged. This is unknown while a starting voter replays its entries.
    logged: Option<u64>,
}

impl ActiveController<'_> {
    async fn serve(
        &mut self,
        reason: Reason,
        requests: &mut mpsc::Receiver<QueuedRequest>,
    ) -> Result<Infallible, NotLeading> {
        let heartbeats = &self.context.heartbeats;
        let term = self.leadership.term;
        reject_until(self.voter.confirm(self.leadership), requests).await?;
        self.log_events();
        {
            let (mut controller_state, now) = heartbeats.controller_state();
            controller_state.activate(term, reason, now);
        }
        loop {
            let successor = {
                let (controller_state, now) = heartbeats.controller_state();
                controller_state.successor(&self.image(), now)
            };
            if let Some((successor, reason)) = successor {
                tracing::warn!("giving way to controller {successor}, because {reason}");
                reject_until(self.voter.hand_over_to(successor, Some(&reason)), requests).await;
                return Err(NotLeading);
            }
            let (mut records, time, wait) = {
                let time = self.context.env.wall_clock();
                let (mut controller_state, now) = heartbeats.controller_state();
                (
                    controller_state.poll(&self.image(), now, time),
                    time,
                    controller_state.deadline().map(|deadline| deadline - now),
                )
            };
            records.extend(voter_change::record_of(&self.voter.committed_voters(), &self.image()));
            let idle = records.is_empty();
            if !idle {
                self.commit(Entry { time, records }).await?;
            }
            // The controller is announced only after its first entry, which may be the one that creates the cluster.
            self.context.active.send_if_modified(|active| active.replace(term).is_none());
            if idle {
                tokio::select! {
                    Some(queued) = requests.recv() => self.decide(queued).await?,
                    () = heartbeats.changed.notified() => {}
                    () = sleep(wait.unwrap_or_default().max(Duration::from_millis(1))), if wait.is_some() => {}
                }
            }
        }
    }

    async fn decide(&mut self, queued: QueuedRequest) -> Result<(), NotLeading> {
        // The sender has given up, and may since have sent a later request that this one must not undo.
        if queued.answer.is_closed() {
            return Ok(());
        }
        let time = self.context.env.wall_clock();
        let decision = {
            let (mut controller_state, now) = self.context.heartbeats.controller_state();
            controller_state.decide(&self.image(), queued.request, now, time)
        };
        if !decision.records.is_empty() {
            self.commit(Entry { time, records: decision.records }).await?;
        } else if !matches!(&decision.reply, Reply::Refused(refusal) if refusal.kind == RequestErrorKind::NotYet) {
            // No commit will prove that this voter still leads, so a majority must confirm that its image is the
            // latest.
            if let Err(error) = self.voter.confirm(self.leadership).await {
                let _ = queued.answer.send(None);
                return Err(error);
            }
        }
        let _ = queued.answer.send(Some((decision.reply, self.image().position)));
        Ok(())
    }

    async fn commit(&mut self, entry: Entry) -> Result<(), NotLeading> {
        let founding = entry.records.iter().find_map(|record| match record {
            Record::ClusterCreated { cluster_id } => {
                Some(Identity { cluster_id: cluster_id.clone(), quorum_id: random_id(&self.context.env) })
            }
            _ => None,
        });
        let partitions = entry.records.iter().map(|record| match record {
            Record::TopicCreated { partitions, .. } | Record::PartitionsAdded { partitions, .. } => {
                partitions.states().len()
            }
            Record::PartitionsChanged { changes, .. } => changes.len(),
            Record::RulesAdded { rules, .. } | Record::RulesRemoved { rules, .. } => rules.len(),
            _ => 1,
        });
        let bytes = partitions.sum::<usize>() * PARTITION_BYTES;
        let entry = run_blocking_if_large(&self.context.env, bytes, move || json::encode(&entry)).await;
        self.voter.commit(self.leadership, Decision { entry, founding }).await?;
        self.log_events();
        Ok(())
    }

    fn image(&self) -> Arc<MetadataImage> {
        self.context.committed.borrow().image.clone()
    }

    fn log_events(&mut self) {
        let history = &self.image().history;
        let Some(logged) = self.logged.replace(history.latest()) else { return };
        let events: Vec<_> = history.since(logged).into_iter().cloned().collect();
        let summarized = summarize(&events);
        // Each unclean election has an event, so there may still be many.
        let mut partition_lines = 0;
        for event in &summarized {
            partition_lines += usize::from(matches!(event.change, Change::Partition { .. }));
            if matches!(event.change, Change::Partition { .. }) && partition_lines > PARTITION_LINES {
                tracing::debug!("{event}");
            } else if is_alarming(event) {
                tracing::warn!("{event}");
            } else {
                tracing::info!("{event}");
            }
        }
        if partition_lines > PARTITION_LINES {
            let unlisted = Count((partition_lines - PARTITION_LINES) as i64, "more partition");
            tracing::info!("{unlisted} changed as well; see `highwater events`");
        }
    }
}

/// Returns whether the event means that records are unavailable or may be lost.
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
