//! A follower's end of its stream to one leader. It connects, subscribes, and passes the leader's updates to the
//! partitions.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use highwater_env::WhenWoken;
use highwater_env::directory::DataDirectory;
use highwater_metadata::{Address, BrokerEpoch, MonotonicTime, NodeId, PartitionId};
use highwater_rpc::backoff::Backoff;
use highwater_rpc::channel;
use highwater_rpc::replication::v1 as pb;
use highwater_rpc::replication_codec::{self, Inbound};
use highwater_security::Credentials;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::codec::decode_update;
use super::cpu_sharing::CpuSharing;
use super::follower_queue::FollowerSendQueue;
use super::partition::{Partition, PartitionShared, SLOW_WRITE, SubscribeQueue};
use super::snapshot::{BrokerSnapshot, Snapshots};
use super::throttle::DelayedReceipts;
use crate::controller_channel::ControllerChannel;
use crate::replica::messages::SubscriptionId;

const RECONNECT_BACKOFF: Backoff = Backoff::doubling(Duration::from_millis(10), MAX_RECONNECT_BACKOFF);
const MAX_RECONNECT_BACKOFF: Duration = Duration::from_millis(500);
/// Leaders ping every second or sooner, so this is several pings.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// A leader that died is usually replaced sooner than this, and then there is nothing to warn of.
const WARN_AFTER: Duration = Duration::from_secs(4);
/// The stream is not read while this much waits behind writes that are under way.
const UNWRITTEN_BYTES: usize = 8 << 20;

/// Starts one fetcher for each other broker.
pub struct ReplicaFetcherManager {
    pub shared: Arc<PartitionShared>,
    pub snapshots: Snapshots,
    pub controller: ControllerChannel,
    pub directory: Arc<DataDirectory>,
    pub credentials: Credentials,
    /// The number of the next subscription, to whichever leader.
    pub next_subscription: AtomicU64,
}

/// The task that follows one leader. Even without a partition, it keeps a stream to an active broker, whose
/// pings then show whether this one could follow it.
struct ReplicaFetcher {
    manager: Arc<ReplicaFetcherManager>,
    queue: Arc<SubscribeQueue>,
}

/// The address of one registration of the leader.
#[derive(PartialEq)]
struct Target {
    broker_epoch: BrokerEpoch,
    address: Address,
}

/// Closes the stream when its task gives up on it.
struct SendQueueGuard(Arc<FollowerSendQueue>);

impl ReplicaFetcherManager {
    pub async fn run(self: Arc<Self>) {
        let subscriptions = &self.shared.subscriptions;
        let mut known_epoch = BrokerEpoch::default();
        loop {
            let known = known_epoch;
            tokio::select! {
                queue = subscriptions.next_unclaimed() => {
                    self.shared.env.spawn(ReplicaFetcher { manager: self.clone(), queue }.run());
                }
                snapshot = self.snapshots.wait_for(|snapshot| snapshot.image.latest_broker_epoch() != known) => {
                    known_epoch = snapshot.image.latest_broker_epoch();
                    let others = snapshot.image.brokers.keys().filter(|id| **id != self.shared.node_id);
                    others.for_each(|&id| drop(subscriptions.of(id)));
                }
            }
        }
    }
}

impl ReplicaFetcher {
    async fn run(self) {
        let ReplicaFetcherManager { shared, snapshots, .. } = &*self.manager;
        let clock = &shared.env.clock;
        let mut backoff = RECONNECT_BACKOFF;
        let mut reconnect_log = ReconnectLog::default();
        loop {
            // A new stream subscribes every partition in the snapshot, which includes the queued ones.
            self.queue.partitions.clear();
            let snapshot = snapshots.current();
            let is_needed = self.is_active(&snapshot) || snapshot.replicas_led_by(self.queue.leader).next().is_some();
            let target = self.target(&snapshot).filter(|_| is_needed);
            drop(snapshot);
            let Some(target) = target else {
                reconnect_log = ReconnectLog::default();
                tokio::select! {
                    () = self.queue.changed.notified() => {}
                    _ = snapshots.wait_for(|snapshot| self.is_active(snapshot) && self.target(snapshot).is_some()) => {}
                }
                continue;
            };
            let began = clock.now();
            let moved = snapshots.wait_for(|snapshot| self.target(snapshot).as_ref() != Some(&target));
            let mut was_open = false;
            let failure = tokio::select! {
                Err(cause) = self.follow(&target, &mut reconnect_log, &mut was_open) => Some(cause),
                _ = WhenWoken::new(moved) => None,
            };
            let leader = self.queue.leader;
            if was_open {
                snapshots.current().replicas_led_by(leader).for_each(|partition| partition.on_leader_lost(leader));
            }
            let Some(cause) = failure else { continue };
            reconnect_log.on_failure(leader, &cause, clock.now());
            if clock.now() - began > MAX_RECONNECT_BACKOFF {
                backoff = RECONNECT_BACKOFF;
            }
            _ = timeout(backoff.next_delay(), self.queue.changed.notified()).await;
        }
    }

    fn is_active(&self, snapshot: &BrokerSnapshot) -> bool {
        snapshot.image.active_epoch(self.queue.leader).is_some()
    }

    fn target(&self, snapshot: &BrokerSnapshot) -> Option<Target> {
        let broker = snapshot.image.brokers.get(&self.queue.leader)?;
        let address = broker.profile.listeners.get(&broker.profile.inter_broker_listener)?.clone();
        Some(Target { broker_epoch: broker.epoch, address })
    }

    /// Runs one stream until it fails, and returns why.
    async fn follow(
        &self,
        target: &Target,
        reconnect_log: &mut ReconnectLog,
        was_open: &mut bool,
    ) -> Result<Infallible, String> {
        let ReplicaFetcherManager { shared, snapshots, controller, next_subscription, .. } = &*self.manager;
        let clock = &shared.env.clock;
        let opening = timeout(SILENCE_LIMIT, self.open(&target.address));
        let (SendQueueGuard(send_queue), inbound) = &mut opening.await.map_err(|_| "it does not answer")??;
        *was_open = true;
        reconnect_log.on_connected(self.queue.leader);
        shared.closed_streams.on_opened(self.queue.leader);
        let broker_epoch = controller.broker_epoch();
        let subscribe = |partition: &Arc<Partition>| {
            let number = next_subscription.fetch_add(1, Ordering::Relaxed);
            partition.subscribe(send_queue, SubscriptionId { broker_epoch, number });
        };
        self.queue.partitions.clear();
        snapshots.current().replicas_led_by(self.queue.leader).for_each(subscribe);

        let mut unwritten = Unwritten::default();
        let mut cpu_sharing = CpuSharing::default();
        let mut last_heard = clock.now();
        let mut silence = WhenWoken::new(sleep(SILENCE_LIMIT));
        let mut changed = WhenWoken::new(self.queue.changed.notified());
        let mut receipts = DelayedReceipts::default();
        let mut receipt_due = std::pin::pin!(sleep(Duration::ZERO));
        loop {
            if !receipts.is_empty() {
                let mut paid = None;
                let wait = receipts.release(&mut shared.throttles.received.lock(), clock.now(), |it| paid = Some(it));
                paid.inspect(|&total| send_queue.on_throttled_paid(total));
                receipt_due.set(sleep(wait.unwrap_or_default()));
            }
            tokio::select! {
                biased;
                () = &mut changed => {
                    changed = WhenWoken::new(self.queue.changed.notified());
                    self.queue.partitions.take().for_each(|partition| subscribe(&partition));
                }
                received = inbound.message() => {
                    if !matches!(received, Ok(Some(_))) {
                        shared.closed_streams.on_closed(self.queue.leader, target.broker_epoch);
                    }
                    let message = received.map_err(|status| status.message().to_owned())?.ok_or("it closed the stream")?;
                    let snapshot = snapshots.current();
                    for update in message.updates {
                        let (id, subscription, update) =
                            decode_update(update, broker_epoch).ok_or("it sent a malformed message")?;
                        if let Some(partition) = snapshot.replica(id) {
                            unwritten.add(partition, partition.on_update(subscription, update));
                        }
                    }
                    if unwritten.bytes >= UNWRITTEN_BYTES {
                        _ = timeout(SLOW_WRITE, std::mem::take(&mut unwritten).wait(shared)).await;
                    }
                    let sent = message.sent.unwrap_or_default();
                    if cpu_sharing.ends_step(sent.catch_up) {
                        cpu_sharing.yield_core();
                        // The step is written here, and the other streams and the clients get their turn.
                        tokio::task::yield_now().await;
                        cpu_sharing.yield_core();
                    }
                    last_heard = clock.now();
                    send_queue.on_received(sent, message.ping, last_heard);
                    receipts.on_message(sent.throttled, message.throttled_rate, &shared.throttles.received, last_heard);
                }
                () = &mut receipt_due, if !receipts.is_empty() => {}
                () = &mut silence => match (last_heard + SILENCE_LIMIT) - clock.now() {
                    Duration::ZERO => return Err("it has fallen silent".into()),
                    left => silence = WhenWoken::new(sleep(left)),
                },
            }
        }
    }

    async fn open(&self, address: &Address) -> Result<(SendQueueGuard, Inbound), String> {
        let ReplicaFetcherManager { shared, controller, directory, credentials, .. } = &*self.manager;
        let channel =
            channel::connect(&shared.env.host, address, credentials).await.map_err(|error| error.to_string())?;
        let send_queue = SendQueueGuard(Arc::new(FollowerSendQueue::new(pb::Hello {
            cluster_id: directory.cluster_id().unwrap_or_default(),
            follower: shared.node_id.0,
            broker_epoch: controller.broker_epoch().0,
            leader: self.queue.leader.0,
        })));
        let outgoing = send_queue.0.clone();
        let shared = shared.clone();
        let messages = stream::poll_fn(move |task| outgoing.poll_message(task)).map(move |message| {
            pb::FollowerMessage { throttled_rate: shared.throttles.follower_rate.get(), ..message }
        });
        let inbound = replication_codec::call(channel, messages).await;
        Ok((send_queue, inbound.map_err(|status| format!("{address}: {}", status.message()))?))
    }
}

impl Drop for SendQueueGuard {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// The records that were staged behind another write, since the stream last waited for the disk.
#[derive(Default)]
struct Unwritten {
    bytes: usize,
    partitions: BTreeMap<PartitionId, Weak<Partition>>,
}

impl Unwritten {
    fn add(&mut self, partition: &Arc<Partition>, bytes: usize) {
        if bytes > 0 {
            self.bytes += bytes;
            self.partitions.insert(partition.id, Arc::downgrade(partition));
        }
    }

    async fn wait(self, shared: &PartitionShared) {
        for partition in self.partitions.values().filter_map(Weak::upgrade) {
            loop {
                let written = shared.follower_written.notified();
                if !partition.is_writing_briskly() {
                    break;
                }
                written.await;
            }
        }
    }
}

/// Logs once that a leader is unreachable, and once that it is back.
#[derive(Default)]
struct ReconnectLog {
    since: Option<MonotonicTime>,
    is_logged: bool,
}

impl ReconnectLog {
    fn on_failure(&mut self, leader: NodeId, cause: &str, now: MonotonicTime) {
        if now - *self.since.get_or_insert(now) >= WARN_AFTER && !self.is_logged {
            self.is_logged = true;
            warn!("cannot replicate from broker {leader}, and keeps trying: {cause}");
        }
    }

    fn on_connected(&mut self, leader: NodeId) {
        if std::mem::take(self).is_logged {
            info!("replicating from broker {leader} again");
        }
    }
}
