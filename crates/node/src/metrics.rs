//! The text of `/metrics`. Gauges are worked out for each scrape, and cost nothing in between.

use std::fmt;

use highwater_controller::Status;
use highwater_metadata::{BrokerState, MetadataImage, PartitionRegistration};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::group_lag::GroupLag;
use crate::roles::Roles;

pub(crate) fn render(roles: &Roles, with_names: bool, group_lag: GroupLag) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("highwater");
    let broker = roles.broker.get();
    let controller = roles.controller.get();
    let image = roles.image();
    // A node that has not heard from the cluster yet knows nothing, which is not the same as zero.
    if image.cluster_id.is_some() {
        register_cluster(&mut registry, &image);
    }
    if let Some(controller) = controller {
        register_raft(&mut registry, &controller.status());
    }
    if let Some(broker) = broker {
        broker.register_metrics(&mut registry, with_names);
        let lags = Family::<_, Gauge>::default();
        for ((group, topic), lag) in group_lag.series {
            lags.get_or_create(&[("group", group.to_string()), ("topic", topic.to_string())]).set(lag);
        }
        registry.register("group_lag_records", "Records after a group's committed offsets", lags);
        if with_names {
            let left_out = ConstGauge::new(group_lag.left_out as i64);
            registry.register("group_lag_series_omitted", "Series of group lag that are past the limit", left_out);
        }
    }
    let mut text = String::new();
    encode(&mut text, &registry)?;
    Ok(text)
}

/// Registers the cluster-wide metrics, from this node's latest image.
fn register_cluster(registry: &mut Registry, image: &MetadataImage) {
    let partitions = |holds: fn(&PartitionRegistration) -> bool| {
        image.topics.values().flat_map(|topic| &topic.partitions).filter(|partition| holds(partition)).count()
    };
    let fenced = image.brokers.values().filter(|broker| broker.state == BrokerState::Fenced).count();
    for (name, help, count) in [
        ("live_brokers", "Brokers that are not fenced", image.brokers.len() - fenced),
        ("fenced_brokers", "Brokers that are starting, stopped or taken for dead", fenced),
        ("topics", "Topics in the cluster", image.topics.len()),
        ("partitions", "Partitions in the cluster", partitions(|_| true)),
        ("under_replicated_partitions", "Partitions with a replica outside the ISR", partitions(is_under_replicated)),
        ("under_min_isr_partitions", "Partitions that refuse acks=all writes", partitions(|it| !it.has_min_isr())),
        ("offline_partitions", "Partitions without a leader", partitions(|it| it.leader.is_none())),
        (
            "faulty_partitions",
            "Partitions with a replica whose disk is in trouble",
            partitions(|it| !it.faults.is_empty()),
        ),
    ] {
        registry.register(name, help, ConstGauge::new(count as i64));
    }
    let totals = image.history.totals();
    registry.register("isr_shrinks", "Replicas that left an ISR", ConstCounter::new(totals.isr_shrinks));
    registry.register("isr_expansions", "Replicas that joined an ISR", ConstCounter::new(totals.isr_expansions));
    let elections = Family::<_, Counter>::default();
    elections.get_or_create(&[("kind", "clean")]).inc_by(totals.clean_elections);
    elections.get_or_create(&[("kind", "unclean")]).inc_by(totals.unclean_elections);
    registry.register("elections", "Elections of partition leaders", elections);
    let position = ConstGauge::new(image.position.0 as i64);
    registry.register("metadata_position", "The last entry of the controller's log that this node applied", position);
}

/// Returns whether the partition is under-replicated. A replica that a reassignment is still adding does not count.
fn is_under_replicated(partition: &PartitionRegistration) -> bool {
    partition.isr.len() + partition.adding().count() < partition.replicas.len()
}

fn register_raft(registry: &mut Registry, status: &Status) {
    for (name, help, value) in [
        ("raft_term", "This controller's Raft term", status.term as i64),
        ("raft_leader", "The id of the Raft leader, or -1", status.leader.map_or(-1, |id| id.0.into())),
        ("active_controller", "1 if this node is the active controller", status.active.into()),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
}
