//! Repairs damaged replicas with batches that it copies from their peers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use highwater_log::{Log, RepairJob, RepairRange, RepairSource};
use highwater_metadata::protocol::{BrokerRequest, Report};
use highwater_metadata::{NodeId, Offset, PartitionId};
use highwater_rpc::backoff::Backoff;
use highwater_rpc::channel::{self, MAX_MESSAGE_BYTES};
use highwater_rpc::replication::v1 as pb;
use pb::replication_client::ReplicationClient;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tracing::{info, warn};

use super::Maintenance;
use crate::replication::codec::encode_partition;
use crate::replication::partition::Partition;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(500);
/// The pause after a round that left damage. An attempt may copy a whole segment before it fails.
const RETRY_BACKOFF: Backoff = Backoff::doubling(FIRST_RETRY, Duration::from_secs(30));
/// The report of a repair is sent to the controller at most this many times. The broker's own log has it in any case.
const REPORT_ATTEMPTS: usize = 30;

/// A connection to another replica's broker.
struct Peer {
    client: ReplicationClient<Channel>,
    caller: NodeId,
    partition: PartitionId,
    /// The highest `purged_below` that the peer has reported.
    purged_below: Option<Offset>,
}

pub async fn run(maintenance: Arc<Maintenance>) {
    maintenance
        .blocking(|maintenance| {
            maintenance.snapshots.current().replicas().for_each(|replica| _ = replica.refresh_damage())
        })
        .await;
    let mut backoff = RETRY_BACKOFF;
    let mut pause = backoff.next_delay();
    loop {
        let position = maintenance.snapshots.current().image.position;
        if maintenance.shared.env.blocking_task(repair_all(maintenance.clone())).await {
            maintenance.shared.repairs.found.notified().await;
            backoff = RETRY_BACKOFF;
            pause = backoff.next_delay();
            continue;
        }
        sleep(FIRST_RETRY).await;
        // New metadata may mean that a peer is back.
        tokio::select! {
            () = maintenance.shared.repairs.found.notified() => {}
            _ = maintenance.snapshots.wait_for(|snapshot| snapshot.image.position > position) => {}
            () = sleep(pause) => pause = backoff.next_delay(),
        }
    }
}

/// Returns whether no damage is left. This blocks.
async fn repair_all(maintenance: Arc<Maintenance>) -> bool {
    let damaged = &maintenance.shared.repairs;
    let ids: Vec<_> = damaged.replicas.lock().keys().copied().collect();
    for id in ids {
        let Some(partition) = maintenance.snapshots.current().replica(id).cloned() else {
            damaged.replicas.lock().remove(&id);
            continue;
        };
        while partition.refresh_damage() && !maintenance.shared.env.stopped.is_cancelled() {
            if let Err(cause) = repair(&maintenance, &partition).await {
                let last = damaged.replicas.lock().get_mut(&id).map(|last| std::mem::replace(last, cause.clone()));
                if last.is_some_and(|last| last != cause) {
                    warn!("{partition} cannot be repaired yet: {cause}");
                }
                break;
            }
        }
    }
    damaged.replicas.lock().is_empty()
}

/// Repairs the first damaged range from the first peer that has it. This blocks.
async fn repair(maintenance: &Maintenance, partition: &Arc<Partition>) -> Result<(), String> {
    let committed = partition.inspect(|state| state.replica.state().clone());
    let image = maintenance.snapshots.current().image.clone();
    let mut peers: Vec<_> =
        committed.replicas.iter().copied().filter(|&peer| peer != maintenance.shared.node_id).collect();
    peers.retain(|&peer| image.active_epoch(peer).is_some());
    peers.sort_by_key(|&peer| (committed.fault(peer).is_some(), !committed.isr.contains(&peer)));
    let mut causes = BTreeMap::new();
    for begin in [Log::begin_repair, Log::begin_full_copy] {
        let Some(job) = partition.update(|state, _| begin(&mut state.log)) else { continue };
        for &peer in &peers {
            match repair_from(maintenance, partition, &job, peer).await {
                Ok(()) => return Ok(()),
                Err(cause) => causes.insert(peer, format!("broker {peer}: {cause}")),
            };
        }
    }
    Err(if peers.is_empty() {
        "no other replica is live".to_owned()
    } else {
        Vec::from_iter(causes.into_values()).join("; ")
    })
}

async fn repair_from(
    maintenance: &Maintenance,
    partition: &Arc<Partition>,
    job: &RepairJob,
    peer: NodeId,
) -> Result<(), String> {
    let mut source = Peer::connect(maintenance, peer, partition.id).await?;
    let mut rewrite = job.run(&mut source).await.map_err(|error| error.to_string())?;
    let installed = partition.update(|state, _| {
        let installed = state.replica.is_assigned() && state.log.install(&mut rewrite);
        if installed && job.copies_compaction() {
            state.log.raise_purged_below(source.purged_below.unwrap_or_default().min(state.log.end()));
        }
        installed
    });
    if !installed {
        return Err("the log changed meanwhile".to_owned());
    }
    let (from, to) = (job.damage().start, job.damage().end);
    info!("{partition} has been repaired from offset {from} up to {to}, with the records of broker {peer}");
    let controller = maintenance.controller.clone();
    let report = Report::Repaired { partition: partition.id, from, to, peer };
    maintenance.shared.env.spawn(async move {
        for _ in 0..REPORT_ATTEMPTS {
            if controller.try_request(BrokerRequest::Report(vec![report.clone()]), CALL_TIMEOUT).await {
                return;
            }
            sleep(FIRST_RETRY).await;
        }
    });
    Ok(())
}

impl Peer {
    async fn connect(maintenance: &Maintenance, peer: NodeId, partition: PartitionId) -> Result<Self, String> {
        let image = maintenance.snapshots.current().image.clone();
        let profile = image.brokers.get(&peer).map(|broker| &broker.profile);
        let address = profile.and_then(|profile| profile.listeners.get(&profile.inter_broker_listener));
        let address = address.ok_or("it has no address")?;
        let channel =
            in_time(channel::connect(&maintenance.shared.env.host, address, &maintenance.credentials)).await?;
        let client = ReplicationClient::new(channel.map_err(|error| error.to_string())?);
        let client = client.max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Self { client, caller: maintenance.shared.node_id, partition, purged_below: None })
    }
}

impl RepairSource for Peer {
    async fn fetch(&mut self, RepairRange { from, to, epoch }: RepairRange) -> Result<Bytes, String> {
        let partition = encode_partition(self.partition);
        let epoch = epoch.map(|epoch| epoch.0);
        let request = pb::CopyRequest { partition, from: from.0, to: to.0, epoch, caller: Some(self.caller.0) };
        let response = in_time(self.client.copy(request)).await?;
        let response = response.map_err(|status| status.message().to_owned())?.into_inner();
        let purged_below = Offset(response.purged_below);
        // The copy may already hold records whose tombstone or marker would now never follow.
        if self.purged_below.is_some_and(|earlier| purged_below > earlier.max(from)) {
            return Err("it has compacted its log during the copy".to_owned());
        }
        self.purged_below = self.purged_below.max(Some(purged_below));
        Ok(response.batches)
    }
}

async fn in_time<T>(call: impl Future<Output = T>) -> Result<T, &'static str> {
    timeout(CALL_TIMEOUT, call).await.map_err(|_| "it does not answer")
}
