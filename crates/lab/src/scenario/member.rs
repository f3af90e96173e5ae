//! A consumer in a group, which reads and commits in the background.

use std::time::Duration;

use highwater_client::Consumer;
use highwater_client::consumer::OffsetReset;
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::Error;

/// The interval of its heartbeats, which reveal a rebalance, and of its commits.
const PACE: Duration = Duration::from_millis(250);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Member {
    partitions: watch::Receiver<usize>,
    stop: oneshot::Sender<()>,
    task: AbortOnDropHandle<()>,
}

impl Member {
    pub fn join(servers: &str, group: &str, name: &str, topic: &str) -> Result<Self, Error> {
        let builder = Consumer::builder(servers).client_id(name).group(group).offset_reset(OffsetReset::Earliest);
        let builder = builder.heartbeat_interval(PACE).auto_commit_interval(PACE).session_timeout(LEAVE_TIMEOUT);
        let mut consumer = builder.build().map_err(|error| Error::Invalid(error.to_string()))?;
        consumer.subscribe([topic]).map_err(|error| Error::Invalid(error.to_string()))?;
        let ((assigned, partitions), (stop, mut stopped)) = (watch::channel(0), oneshot::channel());
        let task = tokio::spawn(async move {
            while stopped.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
                // Faults are expected here, so the member keeps polling after any error.
                if consumer.poll(PACE).await.is_err() {
                    sleep(PACE).await;
                }
                assigned.send_replace(consumer.assignment().len());
            }
            let _ = timeout(LEAVE_TIMEOUT, consumer.close()).await;
        });
        Ok(Self { partitions, stop, task: AbortOnDropHandle::new(task) })
    }

    pub fn partitions(&self) -> usize {
        *self.partitions.borrow()
    }

    pub async fn leave(self) {
        drop(self.stop);
        let _ = self.task.await;
    }
}
