//! A broker's own metrics. All but the request durations are computed for each scrape.

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::api::Histograms;
use crate::broker::Broker;

impl Broker {
    /// Adds this broker's current metrics. This takes each replica's lock in turn, so call it on a blocking thread.
    /// Without `with_names`, the metrics that would name a topic are left out.
    pub fn register_metrics(&self, registry: &mut Registry, with_names: bool) {
        let mut replicas = 0_i64;
        let mut leaders = 0_i64;
        let lag = Family::<_, Gauge>::default();
        for partition in self.services.snapshot().replicas() {
            replicas += 1;
            partition.inspect(|state| {
                leaders += i64::from(state.replica.leads().is_some());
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
        registry.register_collector(Box::new(Histograms::of(&self.services.request_times)));
    }
}
