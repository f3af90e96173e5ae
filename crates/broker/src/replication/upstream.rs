//! A follower's end of its stream to one leader: dialling, subscribing, and passing on what arrives.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::stream;
use highwater_metadata::{Address, BrokerEpoch, Moment, NodeId, PartitionId};
use highwater_proto::channel;
use highwater_proto::follow::{self, Inbound};
use highwater_proto::replication::v1 as pb;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Uplink;
use super::convert::decode_update;
use crate::context::Context;
use crate::partition::Partition;
use crate::replica::messages::SubscriptionId;
use crate::view::View;

const FIRST_REDIAL: Duration = Duration::from_millis(10);
const LONGEST_REDIAL: Duration = Duration::from_millis(500);
/// Leaders ping every second or sooner, so this is several pings.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// A leader that died is usually replaced sooner than this, and then there is nothing to warn of.
const WARN_AFTER: Duration = Duration::from_secs(4);

/// The brokers that this one has followed. Each has a task, which sleeps while no partition follows it.
#[derive(Default)]
pub struct Upstreams {
    by_leader: Mutex<BTreeMap<NodeId, Arc<Upstream>>>,
    subscriptions: AtomicU64,
}

struct Upstream {
    leader: NodeId,
    wanted: Mutex<BTreeMap<PartitionId, Arc<Partition>>>,
    changed: Notify,
}

/// Where one run of the leader's process listens.
#[derive(PartialEq)]
struct Target {
    broker_epoch: BrokerEpoch,
    address: Address,
}

/// Closes the stream when its task gives up on it.
struct OpenUplink(Arc<Uplink>);

impl Upstreams {
    /// Has a partition of the current view subscribe to its leader.
    pub fn want(&self, context: &Arc<Context>, leader: NodeId, partition: &Arc<Partition>) {
        let mut by_leader = self.by_leader.lock();
        let upstream = by_leader.entry(leader).or_insert_with(|| {
            let upstream = Arc::new(Upstream { leader, wanted: Mutex::default(), changed: Notify::new() });
            context.spawn(upstream.clone().run(context.clone()));
            upstream
        });
        upstream.wanted.lock().insert(partition.id, partition.clone());
        upstream.changed.notify_one();
    }
}

impl Upstream {
    async fn run(self: Arc<Self>, context: Arc<Context>) {
        let mut pause = FIRST_REDIAL;
        let mut outage = Outage::default();
        loop {
            // A new stream subscribes everything that the view has, which includes these.
            self.wanted.lock().clear();
            let view = context.view();
            let target = self.target(&view).filter(|_| view.replicas_led_by(self.leader).next().is_some());
            drop(view);
            let Some(target) = target else {
                outage = Outage::default();
                self.changed.notified().await;
                continue;
            };
            let began = context.clock.now();
            let moved = context.view_where(|view| self.target(view).as_ref() != Some(&target));
            tokio::select! {
                Err(cause) = self.follow(&context, &target, &mut outage) => {
                    outage.on_failure(self.leader, &cause, context.clock.now());
                }
                _ = moved => continue,
            }
            pause =
                if context.clock.now() - began > LONGEST_REDIAL { FIRST_REDIAL } else { LONGEST_REDIAL.min(pause * 2) };
            _ = timeout(pause, self.changed.notified()).await;
        }
    }

    fn target(&self, view: &View) -> Option<Target> {
        let broker = view.image.brokers.get(&self.leader)?;
        let address = broker.profile.listeners.get(&broker.profile.inter_broker_listener)?.clone();
        Some(Target { broker_epoch: broker.epoch, address })
    }

    /// Runs one stream until it fails, and returns why.
    async fn follow(&self, context: &Context, target: &Target, outage: &mut Outage) -> Result<Infallible, String> {
        let opening = timeout(SILENCE_LIMIT, self.open(context, &target.address));
        let (OpenUplink(uplink), inbound) = &mut opening.await.map_err(|_| "it does not answer")??;
        outage.on_connected(self.leader);
        let broker_epoch = context.broker_epoch();
        let subscribe = |partition: &Arc<Partition>| {
            let number = context.upstreams.subscriptions.fetch_add(1, Ordering::Relaxed);
            partition.subscribe(uplink, SubscriptionId { broker_epoch, number });
        };
        self.wanted.lock().clear();
        context.view().replicas_led_by(self.leader).for_each(subscribe);

        let mut last_heard = context.clock.now();
        let mut silence = std::pin::pin!(sleep(SILENCE_LIMIT));
        let mut changed = std::pin::pin!(self.changed.notified());
        loop {
            tokio::select! {
                biased;
                () = &mut changed => {
                    changed.set(self.changed.notified());
                    let wanted = std::mem::take(&mut *self.wanted.lock());
                    wanted.values().for_each(subscribe);
                }
                received = inbound.message() => {
                    let message = received.map_err(|status| status.message().to_owned())?.ok_or("it closed the stream")?;
                    let view = context.view();
                    for update in message.updates {
                        let (id, subscription, update) =
                            decode_update(update, broker_epoch).ok_or("it sent a malformed message")?;
                        if let Some(partition) = view.replica(id) {
                            partition.on_update(subscription, update);
                        }
                    }
                    uplink.on_received(message.sent.unwrap_or_default(), message.ping);
                    last_heard = context.clock.now();
                }
                () = &mut silence => match (last_heard + SILENCE_LIMIT) - context.clock.now() {
                    Duration::ZERO => return Err("it has fallen silent".into()),
                    left => silence.set(sleep(left)),
                },
            }
        }
    }

    async fn open(&self, context: &Context, address: &Address) -> Result<(OpenUplink, Inbound), String> {
        let channel = channel::connect(address, &context.credentials).await.map_err(|error| error.to_string())?;
        let uplink = OpenUplink(Arc::new(Uplink::new(pb::Hello {
            cluster_id: context.directory.cluster_id().unwrap_or_default(),
            follower: context.me.0,
            broker_epoch: context.broker_epoch().0,
            leader: self.leader.0,
        })));
        let outgoing = uplink.0.clone();
        let inbound = follow::call(channel, stream::poll_fn(move |task| outgoing.poll_message(task))).await;
        Ok((uplink, inbound.map_err(|status| format!("{address}: {}", status.message()))?))
    }
}

impl Drop for OpenUplink {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Says once that a leader is out of reach, and once that it is back.
#[derive(Default)]
struct Outage {
    since: Option<Moment>,
    told: bool,
}

impl Outage {
    fn on_failure(&mut self, leader: NodeId, cause: &str, now: Moment) {
        if now - *self.since.get_or_insert(now) >= WARN_AFTER && !self.told {
            self.told = true;
            warn!("cannot replicate from broker {leader}, and keeps trying: {cause}");
        }
    }

    fn on_connected(&mut self, leader: NodeId) {
        if std::mem::take(self).told {
            info!("replicating from broker {leader} again");
        }
    }
}
