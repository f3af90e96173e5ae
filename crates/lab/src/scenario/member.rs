//! A consumer in a group, which reads and commits in the background, and measures how long it goes without records.

use std::time::{Duration, Instant};

use highwater_client::consumer::{Assignor, Control, GroupProtocol, OffsetReset, RebalanceListener};
use highwater_client::{BoxError, Consumer, TopicPartition};
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::Error;

/// The interval of its commits and, in a classic group, of its heartbeats, which reveal a rebalance.
const PACE: Duration = Duration::from_millis(250);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Member {
    group: String,
    partitions: watch::Receiver<usize>,
    pauses: watch::Sender<Pauses>,
    stop: oneshot::Sender<()>,
    task: AbortOnDropHandle<()>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct MemberOptions {
    /// Without this, it has the client's defaults.
    pub protocol: Option<RebalanceProtocol>,
    pub rack: Option<String>,
    /// How long it takes to give up partitions.
    pub revoke: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RebalanceProtocol {
    Eager,
    Cooperative,
    /// This is KIP-848.
    Consumer,
}

struct Pauses {
    /// When it last got records, or when the measurement began.
    since: Instant,
    longest: Duration,
}

struct SlowRevoke(Duration);

impl Member {
    pub fn join(servers: &str, group: &str, name: &str, topic: &str, options: &MemberOptions) -> Result<Self, Error> {
        let builder = Consumer::builder(servers).client_id(name).group(group).offset_reset(OffsetReset::Earliest);
        let builder = options.rack.iter().fold(builder.auto_commit_interval(PACE), |builder, rack| builder.rack(rack));
        let classic = builder.clone().heartbeat_interval(PACE).session_timeout(LEAVE_TIMEOUT);
        let builder = match options.protocol {
            None => classic,
            Some(RebalanceProtocol::Eager) => classic.assignors([Assignor::Range]),
            Some(RebalanceProtocol::Cooperative) => classic.assignors([Assignor::CooperativeSticky]),
            Some(RebalanceProtocol::Consumer) => builder.group_protocol(GroupProtocol::Consumer),
        };
        let mut consumer = builder.build().map_err(|error| Error::Invalid(error.to_string()))?;
        consumer
            .subscribe_with([topic], SlowRevoke(options.revoke))
            .map_err(|error| Error::Invalid(error.to_string()))?;
        let (assigned, partitions) = watch::channel(0);
        let (stop, mut stopped) = oneshot::channel();
        let pauses = watch::Sender::new(Pauses::begin());
        let measured = pauses.clone();
        let task = tokio::spawn(async move {
            while stopped.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
                match consumer.poll(PACE).await {
                    Ok(records) if records.is_empty() => {}
                    Ok(_) => measured.send_modify(Pauses::end_pause),
                    // Faults are expected here, so the member keeps polling after any error.
                    Err(_) => sleep(PACE).await,
                }
                assigned.send_replace(consumer.assignment().len());
            }
            let _ = timeout(LEAVE_TIMEOUT, consumer.close()).await;
        });
        Ok(Self { group: group.to_owned(), partitions, pauses, stop, task: AbortOnDropHandle::new(task) })
    }

    pub fn group(&self) -> &str {
        &self.group
    }

    pub fn partitions(&self) -> usize {
        *self.partitions.borrow()
    }

    pub fn forget_pauses(&self) {
        self.pauses.send_replace(Pauses::begin());
    }

    /// Waits for its next record, since a pause may be going on. Returns the longest time for which it has had none.
    pub async fn longest_pause(&self) -> Duration {
        // This fails only without a sender, and `self` holds one.
        let _ = self.pauses.subscribe().changed().await;
        self.pauses.borrow().longest
    }

    pub async fn leave(self) {
        drop(self.stop);
        let _ = self.task.await;
    }
}

impl Pauses {
    fn begin() -> Self {
        Self { since: Instant::now(), longest: Duration::ZERO }
    }

    fn end_pause(&mut self) {
        self.longest = self.longest.max(self.since.elapsed());
        self.since = Instant::now();
    }
}

impl RebalanceListener for SlowRevoke {
    async fn on_revoked(&mut self, _: &Control, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        if !partitions.is_empty() {
            sleep(self.0).await;
        }
        Ok(())
    }
}
