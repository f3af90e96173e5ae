//! Waits until the cluster is whole again.

use std::time::Duration;

use futures_util::future::join_all;
use highwater_client::TopicPartition;
use highwater_metadata::query::{Answer, HealthCounts, OverviewQuery, Query};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use crate::fault::{has_damage, replica_directory};
use crate::{Cluster, Error, Node, Role, probe};

pub(super) const RECOVERY_TIMEOUT: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Waits until every replica is repaired and in sync, and every controller has all that is committed.
pub(super) async fn recover(cluster: &Cluster, damaged: &mut Vec<(i32, TopicPartition)>) -> Result<(), Error> {
    let deadline = Instant::now() + RECOVERY_TIMEOUT;
    while let Some(obstacle) = obstacle(cluster, damaged).await {
        if let Some(exit) = cluster.unexpected_exit() {
            return Err(Error::Exited(exit));
        }
        if Instant::now() > deadline {
            let waited = RECOVERY_TIMEOUT.as_secs();
            return Err(Error::Unavailable(format!("{waited} s after the last fault was healed, {obstacle}")));
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

async fn obstacle(cluster: &Cluster, damaged: &mut Vec<(i32, TopicPartition)>) -> Option<String> {
    // A replica stays in the ISR until its broker has found the damage, so only its files tell.
    while let Some((id, partition)) = damaged.last() {
        // A replica that has been moved away needs no repair.
        let directory = cluster.node(*id).ok().map(|node| replica_directory(node, partition));
        if let Some(directory) = directory.filter(|directory| directory.exists())
            && !matches!(spawn_blocking(move || has_damage(&directory)).await, Ok(Ok(false)))
        {
            return Some(format!("broker {id} has not repaired {partition}"));
        }
        damaged.pop();
    }
    // Every broker is asked, since only one that has restarted is sure to know that it has.
    let ask = async |node: &Node| match probe::query(node.port(), Query::Overview(OverviewQuery::default())).await {
        Some(Ok(Answer::Overview(overview))) => {
            let healthy = HealthCounts { partitions: overview.tally.partitions, ..HealthCounts::default() };
            (overview.tally != healthy).then(|| format!("broker {} knows of replicas that are not in sync", node.id()))
        }
        _ => Some(format!("broker {} does not answer", node.id())),
    };
    let asking: Vec<_> = cluster.with_role(Role::Broker).map(ask).collect();
    if let Some(obstacle) = join_all(asking).await.into_iter().flatten().next() {
        return Some(obstacle);
    }
    let Some(quorum) = cluster.quorum().await else { return Some("no controller is active".to_owned()) };
    if let Some(voter) = quorum.current_voters.iter().find(|voter| voter.log_end_offset < quorum.high_watermark) {
        return Some(format!("controller {} is behind", voter.replica_id.0));
    }
    // The active controller still reports a wiped voter's old position, so each voter is asked directly.
    for node in cluster.with_role(Role::Controller) {
        let ready = timeout(probe::TIMEOUT, crate::http::send(&node.http_address(), "GET", "/health/ready", "")).await;
        if !matches!(ready, Ok(Ok((200, _)))) {
            return Some(format!("controller {} is not ready", node.id()));
        }
    }
    None
}
