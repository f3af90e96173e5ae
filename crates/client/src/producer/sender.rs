//! The producer's background task, which moves batches from the accumulator to the connections, and responses back.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use kafka_protocol::messages::InitProducerIdRequest;
use tokio::time::{Instant, sleep_until};

use super::Shared;
use super::accumulator::Work;
use super::link::{Link, LinkEvents};
use super::queue::ProducerIdAndEpoch;
use crate::cluster::Cluster;
use crate::error::{Error, check};

pub(super) struct Sender {
    shared: Arc<Shared>,
    links: BTreeMap<i32, Link>,
    events: LinkEvents,
    asking_identity: Option<BoxFuture<'static, Result<ProducerIdAndEpoch, Error>>>,
    ask_identity_at: Instant,
}

impl Sender {
    pub fn new(shared: Arc<Shared>) -> Self {
        let ask_identity_at = Instant::now();
        Self { shared, links: BTreeMap::new(), events: LinkEvents::default(), asking_identity: None, ask_identity_at }
    }

    /// Runs until the producer is closed and every batch has an outcome.
    pub async fn run(mut self) {
        let shared = self.shared.clone();
        let mut metadata = shared.cluster.watch();
        let mut timer = pin!(sleep_until(Instant::now()));
        let mut timer_set = false;
        loop {
            let now = Instant::now();
            let Some(mut work) = self.exchange(now) else { return };
            let sent = !work.requests.is_empty();
            self.send(&mut work, now);
            if sent {
                // Each round takes one batch from each partition, and there may be more.
                continue;
            }
            self.watch_links(&mut work, now);
            // A timer that fires early costs one idle round, which is cheaper than moving it for every request.
            if let Some(time) = work.wake_at.filter(|time| !timer_set || *time < timer.deadline()) {
                timer.as_mut().reset(time);
                timer_set = true;
            }
            tokio::select! {
                () = poll_fn(|context| self.poll(context)) => {}
                () = shared.wake_sender.notified() => {}
                () = &mut timer, if timer_set => timer_set = false,
                _ = metadata.changed() => shared.accumulator.lock().update(&shared.cluster.metadata()),
            }
        }
    }

    /// Passes the link events to the accumulator and drains it, under one lock. Returns `None` once there will be no
    /// more work.
    fn exchange(&mut self, now: Instant) -> Option<Work> {
        let Shared { accumulator, cluster, config, room, .. } = &*self.shared;
        cluster.apply_hints(std::mem::take(&mut self.events.hints));
        let mut accumulator = accumulator.lock();
        let buffered = accumulator.stats.buffered_bytes;
        for (outgoing, answer) in self.events.answers.drain(..) {
            accumulator.answer(outgoing, answer, now);
        }
        for (broker, error) in self.events.unreachable.drain(..) {
            accumulator.report_send_error(Some(broker), &error);
        }
        let work = accumulator.drain(now, |broker| {
            self.links.entry(broker).or_insert_with(|| Link::new(broker, now)).room(cluster, config.max_in_flight, now)
        });
        if accumulator.blocked_senders > 0 && accumulator.stats.buffered_bytes < buffered {
            room.notify_one();
        }
        (!(accumulator.closed && accumulator.is_idle())).then_some(work)
    }

    fn send(&mut self, work: &mut Work, now: Instant) {
        let Shared { cluster, config, refresher, .. } = &*self.shared;
        for (broker, batches) in std::mem::take(&mut work.requests) {
            let link = self.links.get_mut(&broker).expect("a link had room");
            link.send(batches, config, work.protocol, cluster.config.request_timeout, &mut self.events);
        }
        work.stale_topics.iter().for_each(|topic| refresher.request(topic));
        if let Some(transactions) = self.shared.transactions.as_ref().filter(|_| work.needs_partitions_added) {
            transactions.partitions_wanted.notify_one();
        }
        if work.needs_identity && self.asking_identity.is_none() {
            if now >= self.ask_identity_at {
                self.asking_identity = Some(init_producer_id(cluster.clone()).boxed());
            } else {
                work.wake_by(self.ask_identity_at);
            }
        }
    }

    /// Aborts a connection that has timed out, or whose broker is silent while another has become the leader.
    fn watch_links(&self, work: &mut Work, now: Instant) {
        let Shared { cluster, refresher, .. } = &*self.shared;
        for (broker, link) in &self.links {
            if link.deadline().is_some_and(|deadline| deadline <= now) {
                link.abort("the request timed out");
                continue;
            }
            link.wake_at(now).into_iter().for_each(|time| work.wake_by(time));
            for outgoing in link.overdue(now) {
                refresher.request(&outgoing.partition.topic);
                if cluster.metadata().has_moved(&outgoing.partition, *broker) {
                    link.abort("another broker has become the leader");
                    break;
                }
            }
        }
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let backoff = self.shared.config.retry_backoff;
        let mut happened = false;
        for link in self.links.values_mut() {
            happened |= link.poll(context, backoff, &mut self.events);
        }
        if let Some(Poll::Ready(result)) = self.asking_identity.as_mut().map(|asking| asking.poll_unpin(context)) {
            happened = true;
            self.asking_identity = None;
            self.ask_identity_at = Instant::now() + backoff;
            match result {
                Ok(identity) => self.shared.accumulator.lock().identity = Some(identity),
                Err(error) => {
                    self.shared.accumulator.lock().report_send_error(None, &error);
                    self.shared.room.notify_one();
                }
            }
        }
        if happened { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.shared.accumulator.lock().abandon();
        self.shared.room.notify_one();
    }
}

async fn init_producer_id(cluster: Arc<Cluster>) -> Result<ProducerIdAndEpoch, Error> {
    let request = &InitProducerIdRequest::default().with_transactional_id(None).with_transaction_timeout_ms(i32::MAX);
    let asking = cluster.ask_any(|connection| async move {
        let response = connection.call(request).await?;
        check(response.error_code, "a producer id")?;
        Ok(ProducerIdAndEpoch { id: response.producer_id.0, epoch: response.producer_epoch })
    });
    asking.await
}
