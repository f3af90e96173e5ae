//! Reports damaged replicas and mends them from their peers, and serves a peer that does the same.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use highwater_log::{Log, RepairJob, Wanted};
use highwater_metadata::protocol::{BrokerRequest, Report};
use highwater_metadata::{Fault, LeaderEpoch, NodeId, Offset, PartitionId};
use highwater_proto::channel::{self, MAX_MESSAGE_BYTES};
use highwater_proto::replication::v1 as pb;
use parking_lot::Mutex;
use pb::replication_client::ReplicationClient;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tonic::Status;
use tonic::transport::Channel;
use tracing::{error, info, warn};

use crate::context::Context;
use crate::partition::Partition;
use crate::replication::{decode_partition, encode_partition};

const COPY_BYTES: usize = 1 << 20;
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The bounds of the pause after a round that left damage. An attempt may copy a whole segment before it fails.
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// How often a repair is offered to the controller for its history. The broker's own log has it in any case.
const REPORT_ATTEMPTS: usize = 30;

/// The replicas here with known damage.
#[derive(Default)]
pub struct Damaged {
    /// Each with why the last attempt failed, so that the same cause is logged once.
    replicas: Mutex<BTreeMap<PartitionId, String>>,
    found: Notify,
}

/// A connection to a peer, for a blocking thread.
struct Peer<'a> {
    context: &'a Context,
    client: ReplicationClient<Channel>,
    partition: PartitionId,
    /// The highest that it has named.
    purged_below: Offset,
}

/// The fault of a replica whose disk is otherwise in order.
pub fn damage_fault(log: &Log) -> Option<Fault> {
    log.damage().map(|damage| Fault::Damaged { from: damage.start, to: damage.end })
}

impl Damaged {
    /// Brings a replica's fault in line with its log, and returns whether that is damaged.
    pub fn review(&self, context: &Context, partition: &Arc<Partition>) -> bool {
        partition.update(|state, _| {
            let fault = damage_fault(&state.log).filter(|_| state.replica.is_assigned());
            let mut replicas = self.replicas.lock();
            match fault {
                Some(Fault::Damaged { from, to }) if !replicas.contains_key(&partition.id) => {
                    error!("{partition} is damaged on this broker from offset {from} up to {to}");
                    replicas.insert(partition.id, String::new());
                    self.found.notify_one();
                }
                Some(_) => {}
                None => _ = replicas.remove(&partition.id),
            }
            drop(replicas);
            if matches!(state.fault, None | Some(Fault::Damaged { .. })) && state.fault != fault {
                state.fault.clone_from(&fault);
                context.courier.summon(partition);
            }
            fault.is_some()
        })
    }
}

pub async fn run(context: Arc<Context>) {
    let shared = context.clone();
    context
        .blocking(move || shared.view().replicas().for_each(|replica| _ = shared.damaged.review(&shared, replica)))
        .await;
    let mut pause = FIRST_RETRY;
    loop {
        let (shared, position) = (context.clone(), context.view().image.position);
        if context.blocking(move || mend_all(&shared)).await {
            context.damaged.found.notified().await;
            pause = FIRST_RETRY;
            continue;
        }
        sleep(FIRST_RETRY).await;
        // New metadata may mean that a peer is back.
        tokio::select! {
            () = context.damaged.found.notified() => {}
            _ = context.view_where(|view| view.image.position > position) => {}
            () = sleep(pause) => pause = LONGEST_RETRY.min(pause * 2),
        }
    }
}

/// Answers a peer's request for batches.
pub async fn serve_copy(context: &Context, request: pb::CopyRequest) -> Result<pb::CopyResponse, Status> {
    let id = decode_partition(request.partition).ok_or_else(|| Status::invalid_argument("no partition is named"))?;
    let partition = context.view().replica(id).cloned().ok_or_else(|| Status::not_found("it has no such replica"))?;
    let wanted = Wanted { from: Offset(request.from), to: Offset(request.to), epoch: request.epoch.map(LeaderEpoch) };
    let copy = move || -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
        let (slice, purged_below) =
            partition.inspect(|state| (state.log.read_for_repair(wanted, COPY_BYTES), state.log.purged_below()));
        let batches = slice?.map(|slice| slice.read()).transpose()?.unwrap_or_default();
        Ok(pb::CopyResponse { batches, purged_below: purged_below.0 })
    };
    context.blocking(copy).await.map_err(|error| Status::unavailable(error.to_string()))
}

/// Returns whether no damage is left. It blocks.
fn mend_all(context: &Arc<Context>) -> bool {
    let damaged = &context.damaged;
    let ids: Vec<_> = damaged.replicas.lock().keys().copied().collect();
    for id in ids {
        let Some(partition) = context.view().replica(id).cloned() else {
            damaged.replicas.lock().remove(&id);
            continue;
        };
        while damaged.review(context, &partition) && !context.stopped.is_cancelled() {
            if let Err(cause) = mend(context, &partition) {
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

/// Mends the first damage from the first peer that can help. It blocks.
fn mend(context: &Arc<Context>, partition: &Arc<Partition>) -> Result<(), String> {
    let (committed, image) = (partition.inspect(|state| state.replica.state().clone()), context.view().image.clone());
    let mut peers: Vec<_> = committed.replicas.iter().copied().filter(|&peer| peer != context.me).collect();
    peers.retain(|&peer| image.active_epoch(peer).is_some());
    peers.sort_by_key(|&peer| (committed.fault(peer).is_some(), !committed.isr.contains(&peer)));
    let mut causes = BTreeMap::new();
    for begin in [Log::begin_repair, Log::begin_refill] {
        let Some(job) = partition.update(|state, _| begin(&mut state.log)) else { continue };
        for &peer in &peers {
            match mend_from(context, partition, &job, peer) {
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

fn mend_from(context: &Arc<Context>, partition: &Arc<Partition>, job: &RepairJob, peer: NodeId) -> Result<(), String> {
    let mut source = Peer::connect(context, peer, partition.id)?;
    let rewrite = job.run(&mut |wanted| source.copy(wanted)).map_err(|error| error.to_string())?;
    let installed = partition.update(|state, _| {
        let installed = state.replica.is_assigned() && state.log.install(rewrite);
        if installed && job.copies_compaction() {
            state.log.raise_purged_below(source.purged_below.min(state.log.end()));
        }
        installed
    });
    if !installed {
        return Err("the log changed meanwhile".to_owned());
    }
    let (from, to) = (job.damage().start, job.damage().end);
    info!("{partition} has been repaired from offset {from} up to {to}, with the records of broker {peer}");
    let (shared, report) = (context.clone(), Report::Repaired { partition: partition.id, from, to, peer });
    context.spawn(async move {
        for _ in 0..REPORT_ATTEMPTS {
            if shared.tell(BrokerRequest::Report(vec![report.clone()]), CALL_TIMEOUT).await {
                return;
            }
            sleep(FIRST_RETRY).await;
        }
    });
    Ok(())
}

impl<'a> Peer<'a> {
    fn connect(context: &'a Context, peer: NodeId, partition: PartitionId) -> Result<Self, String> {
        let image = context.view().image.clone();
        let profile = image.brokers.get(&peer).map(|broker| &broker.profile);
        let address = profile.and_then(|profile| profile.listeners.get(&profile.inter_broker_listener));
        let channel = wait(context, channel::connect(address.ok_or("it has no address")?, &context.credentials))?;
        let client = ReplicationClient::new(channel.map_err(|error| error.to_string())?);
        let client = client.max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Self { context, client, partition, purged_below: Offset(0) })
    }

    fn copy(&mut self, Wanted { from, to, epoch }: Wanted) -> Result<Bytes, String> {
        let (partition, epoch) = (encode_partition(self.partition), epoch.map(|epoch| epoch.0));
        let response =
            wait(self.context, self.client.copy(pb::CopyRequest { partition, from: from.0, to: to.0, epoch }))?;
        let response = response.map_err(|status| status.message().to_owned())?.into_inner();
        self.purged_below = self.purged_below.max(Offset(response.purged_below));
        Ok(response.batches)
    }
}

/// Blocks until `call` ends, times out, or the broker stops.
fn wait<T>(context: &Context, call: impl Future<Output = T>) -> Result<T, &'static str> {
    let bounded = context.stopped.run_until_cancelled(async { timeout(CALL_TIMEOUT, call).await });
    context.runtime.block_on(bounded).ok_or("this broker is stopping")?.map_err(|_| "it does not answer")
}
