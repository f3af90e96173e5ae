//! A broker's own metrics. All but the request durations are computed for each scrape.

use std::time::Duration;

use highwater_metadata::{SuspicionKind, Timestamp};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::api::Histograms;
use crate::broker::Broker;
use crate::fetch_session::CacheUsage;
use crate::replication::PartitionState;

/// The transactions in the partitions that a broker leads. They come from the logs, so they include those that no
/// coordinator knows.
#[derive(Default)]
struct TransactionMetrics {
    open: i64,
    oldest: Duration,
    stable_lag: Family<[(&'static str, String); 1], Gauge>,
}

impl Broker {
    /// Adds this broker's current metrics. This takes each replica's lock in turn, so call it on a blocking thread.
    /// Without `with_names`, the metrics that would name a topic are left out.
    pub fn register_metrics(&self, registry: &mut Registry, with_names: bool) {
        let mut replicas = 0_i64;
        let mut leaders = 0_i64;
        let lag = Family::<_, Gauge>::default();
        let mut transactions = TransactionMetrics::default();
        let now = self.services.env.wall_clock();
        for partition in self.services.snapshot().replicas() {
            replicas += 1;
            partition.inspect(|state| {
                if state.replica.leads().is_some() {
                    leaders += 1;
                    transactions.add(state, with_names.then_some(&partition.topic), now);
                }
                for follower in state.replica.followers().filter(|_| with_names) {
                    // A follower that has not reported in this epoch counts as empty.
                    let written = follower.progress.map_or(state.log.start(), |progress| progress.written);
                    let labels = [("topic", partition.topic.to_string()), ("follower", follower.id.to_string())];
                    lag.get_or_create(&labels).inc_by((state.log.log_end().offset - written).max(0));
                }
            });
        }
        registry.register("replicas", "Partitions that this broker holds", ConstGauge::new(replicas));
        registry.register("leader_partitions", "Partitions that this broker leads", ConstGauge::new(leaders));
        registry.register("replica_lag_records", "Records of this leader that a follower lacks", lag);
        let (sent, received) = self.replicas.throttled_bytes();
        registry.register("replication_throttled_sent_bytes", "Sent under a throttle", ConstCounter::new(sent));
        registry.register("replication_throttled_received_bytes", "Received under one", ConstCounter::new(received));
        self.services.quotas.register_metrics(registry, with_names);
        transactions.register(registry);
        register_fetch_sessions(registry, self.services.fetch_sessions.usage());
        let suspicions = self.suspicions();
        let counts = Family::<_, Gauge>::default();
        for broker in self.image().brokers.keys() {
            for kind in SuspicionKind::ALL {
                let count = suspicions.iter().filter(|it| (it.broker, it.kind) == (*broker, kind)).count();
                let labels = [("broker", broker.to_string()), ("kind", kind.name().to_owned())];
                counts.get_or_create(&labels).set(count as i64);
            }
        }
        registry.register("suspicions", "Signs that a broker is alive but cannot serve", counts);
        registry.register_collector(Box::new(Histograms::of(&self.services.request_times)));
    }
}

fn register_fetch_sessions(registry: &mut Registry, usage: CacheUsage) {
    let gauge = |count: usize| ConstGauge::new(count as i64);
    registry.register("incremental_fetch_sessions", "Fetch sessions that this broker keeps", gauge(usage.sessions));
    registry.register("incremental_fetch_partitions_cached", "Partitions in those sessions", gauge(usage.partitions));
    registry.register("incremental_fetch_session_bytes", "The memory that is charged to them", gauge(usage.bytes));
    registry.register(
        "incremental_fetch_session_evictions",
        "Fetch sessions that were ended for lack of room",
        ConstCounter::new(usage.evictions),
    );
}

impl TransactionMetrics {
    fn add(&mut self, state: &PartitionState, topic: Option<&str>, now: Timestamp) {
        for open in state.log.open_transactions() {
            self.open += 1;
            self.oldest = self.oldest.max(now - open.began);
        }
        if let Some(topic) = topic {
            let high_watermark = state.replica.high_watermark();
            let lag = high_watermark - state.log.stable_offset(high_watermark);
            self.stable_lag.get_or_create(&[("topic", topic.to_owned())]).inc_by(lag);
        }
    }

    fn register(self, registry: &mut Registry) {
        registry.register(
            "open_transactions",
            "Open transactions, counted in each partition that this broker leads",
            ConstGauge::new(self.open),
        );
        registry.register(
            "oldest_open_transaction_age_seconds",
            "The age of the oldest open transaction in a partition that this broker leads",
            ConstGauge::new(self.oldest.as_secs_f64()),
        );
        registry.register(
            "last_stable_offset_lag_records",
            "Offsets between this leader's last stable offset and its high watermark",
            self.stable_lag,
        );
    }
}
