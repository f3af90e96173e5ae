//! A cluster's nodes, links and past faults, as the HTTP API, the page and a recording show them.

use highwater_metadata::NodeId;
use highwater_page::{Brokers, Note, Tone};
use serde_json::{Value, json};

use crate::disk_fault::DiskFault;
use crate::fault_history::FaultRecord;
use crate::network::LinkFault;
use crate::values::millis;
use crate::{Cluster, Node, Role};

pub(crate) fn describe(cluster: &Cluster) -> Value {
    let links = cluster.shared.network.links().into_iter().map(|((from, to), fault)| match fault {
        LinkFault::Cut => json!({ "from": from, "to": to, "state": "cut" }),
        LinkFault::Slow(delay) => json!({ "from": from, "to": to, "state": "slow", "delay_ms": millis(delay) }),
    });
    json!({
        "bootstrap_servers": cluster.bootstrap_servers(),
        "nodes": Value::from_iter(cluster.nodes().iter().map(describe_node)),
        "links": Value::from_iter(links),
    })
}

pub(crate) fn describe_node(node: &Node) -> Value {
    let state = match node.pid() {
        None => "down",
        Some(_) if node.is_paused() => "paused",
        Some(_) => "running",
    };
    let role = node.role().to_string();
    let address = node.address();
    let http_address = node.http_address();
    let disk = node.disk_fault.get().map_or("ok", DiskFault::kind);
    json!({
        "id": node.id(), "role": role, "state": state, "disk": disk, "address": address, "http_address": http_address,
        "rack": node.rack(),
    })
}

pub(crate) fn brokers(cluster: &Cluster) -> Brokers {
    cluster.with_role(Role::Broker).map(|node| (NodeId(node.id()), node.address())).collect()
}

/// Returns the latest `limit` faults that were applied, and as many firings of request faults.
pub(crate) fn fault_notes(cluster: &Cluster, limit: usize) -> Vec<Note> {
    let (applied, fired): (Vec<_>, Vec<_>) = cluster.fault_history().into_iter().partition(|it| it.client.is_none());
    let latest = [applied, fired].into_iter().flat_map(|mut all| all.split_off(all.len().saturating_sub(limit)));
    let note = |FaultRecord { wall_time, fault, message, .. }| Note {
        time: wall_time.into(),
        subject: format!("fault {fault}"),
        text: message,
        tone: Tone::Warning,
        ..Note::default()
    };
    latest.map(note).collect()
}
