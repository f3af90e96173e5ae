//! A broker's own metrics. All but the request durations are computed for each scrape.

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::api::Histograms;
use crate::broker::Broker;

impl Broker {
    /// Adds this broker's metrics as they are now. It takes each replica's lock in turn, so call it off the workers.
    /// Without `with_names`, those that would name a topic are left out.
    pub fn register_metrics(&self, registry: &mut Registry, with_names: bool) {
        let (mut replicas, mut leaders) = (0_i64, 0_i64);
        let lag = Family::<_, Gauge>::default();
        for partition in self.services.view().replicas() {
            replicas += 1;
            partition.inspect(|state| {
                leaders += i64::from(state.replica.leads().is_some());
                for peer in state.replica.peers().filter(|_| with_names) {
                    // All that is known of a follower that has not been heard from is that it may have nothing.
                    let stored = peer.progress.map_or(state.log.start(), |progress| progress.stored);
                    let labels = [("topic", partition.topic.to_string()), ("follower", peer.id.to_string())];
                    lag.get_or_create(&labels).inc_by((state.log.log_end().offset - stored).max(0));
                }
            });
        }
        registry.register("replicas", "Partitions that this broker holds", ConstGauge::new(replicas));
        registry.register("leader_partitions", "Partitions that this broker leads", ConstGauge::new(leaders));
        registry.register("replica_lag_records", "Records of this leader that a follower lacks", lag);
        registry.register_collector(Box::new(Histograms::of(&self.services.request_times)));
    }
}
