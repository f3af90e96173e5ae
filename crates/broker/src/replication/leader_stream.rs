//! A leader's end of a follower's stream.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt, stream};
use highwater_env::WhenWoken;
use highwater_env::directory::DataDirectory;
use highwater_log::RepairRange;
use highwater_metadata::{BrokerEpoch, LeaderEpoch, MonotonicTime, NodeId, Offset, PartitionId};
use highwater_rpc::replication::v1 as pb;
use highwater_rpc::replication_codec;
use highwater_rpc::server::{self, NodeSocket};
use highwater_rpc::whole_messages::whole_messages;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tonic::body::Body;
use tonic::codegen::http;
use tonic::server::Grpc;
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;
use tower::service_fn;
use tracing::{debug, error};

use super::background_loop::{BackgroundLoop, Progress};
use super::codec::{decode_partition, decode_progress, decode_subscribe};
use super::cpu_sharing::CpuSharing;
use super::leader_queue::{LeaderSendQueue, PING_INTERVAL, Priority};
use super::partition::PartitionShared;
use super::peer_contacts::PeerContact;
use super::snapshot::{BrokerSnapshot, Snapshots};
use crate::replica::SubscribeResult;
use crate::replica::messages::{Subscribe, SubscriptionId};

/// New leader offsets wait this long for records to travel with.
const OFFSETS_LINGER: Duration = Duration::from_millis(10);
/// When a catch-up read takes longer than this, other partitions go on without it, on up to this many threads.
const CATCH_UP_PATIENCE: Duration = Duration::from_millis(100);
const CATCH_UP_THREADS: usize = 16;
/// After the end of a stream, its subscriptions are dropped this much later for each replica. The follower's broker has
/// often died, and the failover needs the processor first.
const CLEAN_UP_DELAY_PER_REPLICA: Duration = Duration::from_micros(5);
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// This is enough to subscribe half a million partitions at once.
const MAX_FOLLOWER_MESSAGE_BYTES: usize = 64 << 20;
const MAX_COPY_REQUEST_BYTES: usize = 64 << 10;
const COPY_RESPONSE_BYTES: usize = 1 << 20;
/// A broker opens only one stream on a connection.
const MAX_STREAMS: u32 = 4;
const COPY_PATH: &str = "/highwater.replication.v1.Replication/Copy";

/// Serves one gRPC call.
pub type GrpcHandler = Arc<dyn Fn(http::Request<Body>) -> BoxFuture<'static, http::Response<Body>> + Send + Sync>;

/// Serves the followers of this broker's partitions, and the peers that repair their own replicas.
pub struct ReplicationServer {
    pub shared: Arc<PartitionShared>,
    pub snapshots: Snapshots,
    pub directory: Arc<DataDirectory>,
}

struct FollowerStream {
    server: Arc<ReplicationServer>,
    send_queue: Arc<LeaderSendQueue>,
    broker_epoch: BrokerEpoch,
    /// Subscriptions that are ahead of this broker's metadata.
    deferred: BTreeMap<PartitionId, Subscribe>,
    last_heard: MonotonicTime,
    contact: Arc<PeerContact>,
}

impl ReplicationServer {
    /// Serves the gRPC connections that the inter-broker listener passes on.
    pub async fn serve(self: Arc<Self>, sockets: mpsc::Receiver<NodeSocket>, other: GrpcHandler) {
        let service = service_fn(move |request| self.clone().route(request, other.clone()).map(Ok::<_, Infallible>));
        if let Err(failure) = server::serve(server::Service::new(service), MAX_STREAMS, sockets).await {
            error!("replication is no longer served: {failure}");
        }
    }

    /// This replaces the generated server, which would copy every batch; see [`follow`].
    async fn route(self: Arc<Self>, request: http::Request<Body>, other: GrpcHandler) -> http::Response<Body> {
        match request.uri().path() {
            replication_codec::PATH => {
                let request = whole_messages(request, MAX_FOLLOWER_MESSAGE_BYTES);
                let inbound = replication_codec::read_request(request, MAX_FOLLOWER_MESSAGE_BYTES);
                let send_queue = self.open(inbound).await;
                send_queue.map_or_else(Status::into_http, |it| {
                    replication_codec::respond(stream::poll_fn(move |task| it.poll_message(task)))
                })
            }
            COPY_PATH => {
                let copy = service_fn(|request: Request<pb::CopyRequest>| {
                    self.serve_copy(request.into_inner()).map_ok(Response::new)
                });
                Grpc::new(ProstCodec::default()).unary(copy, whole_messages(request, MAX_COPY_REQUEST_BYTES)).await
            }
            _ => other(request).await,
        }
    }

    async fn open(
        self: &Arc<Self>,
        mut inbound: Streaming<pb::FollowerMessage>,
    ) -> Result<Arc<LeaderSendQueue>, Status> {
        let first = timeout(HELLO_TIMEOUT, inbound.message()).await.unwrap_or(Ok(None))?.unwrap_or_default();
        let hello =
            first.hello.as_ref().ok_or_else(|| Status::invalid_argument("the stream must begin with a hello"))?;
        let cluster_id = self.directory.cluster_id().unwrap_or_default();
        if (hello.leader, &hello.cluster_id) != (self.shared.node_id.0, &cluster_id) {
            let message = format!("this address belongs to broker {} of cluster {cluster_id:?}", self.shared.node_id);
            return Err(Status::failed_precondition(message));
        }
        let send_queue = Arc::new(LeaderSendQueue::new(NodeId(hello.follower)));
        let stream = FollowerStream {
            server: self.clone(),
            send_queue: send_queue.clone(),
            broker_epoch: BrokerEpoch(hello.broker_epoch),
            deferred: BTreeMap::new(),
            last_heard: self.shared.env.clock.now(),
            contact: self.shared.peer_contacts.of(NodeId(hello.follower)),
        };
        self.shared.env.spawn(stream.run(first, inbound));
        Ok(send_queue)
    }

    /// Answers a peer's request for batches.
    async fn serve_copy(&self, request: pb::CopyRequest) -> Result<pb::CopyResponse, Status> {
        let id =
            decode_partition(request.partition).ok_or_else(|| Status::invalid_argument("no partition is named"))?;
        let partition =
            self.snapshots.current().replica(id).cloned().ok_or_else(|| Status::not_found("it has no such replica"))?;
        let wanted =
            RepairRange { from: Offset(request.from), to: Offset(request.to), epoch: request.epoch.map(LeaderEpoch) };
        let reader = partition.clone();
        let copy = move || -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
            let log = reader.inspect(|state| state.log.snapshot(wanted.from));
            let slice = log.read_for_repair(wanted, COPY_RESPONSE_BYTES)?;
            let batches = slice.map(|slice| slice.read()).transpose()?.unwrap_or_default();
            Ok(pb::CopyResponse { batches, purged_below: log.purged_below().0 })
        };
        let copied = partition.read_unless_held_up(copy).await.unwrap_or_else(|error| Err(error.into()));
        copied.map_err(|error| Status::unavailable(error.to_string()))
    }
}

impl FollowerStream {
    async fn run(mut self, first: pb::FollowerMessage, inbound: Streaming<pb::FollowerMessage>) {
        let server = self.server.clone();
        let env = &server.shared.env;
        let catch_up = env.spawn(serve_lagging_partitions(server.clone(), self.send_queue.clone()));
        let offsets_updates = env.spawn(send_offsets_update(server.snapshots.clone(), self.send_queue.clone()));
        let cause = self.listen(first, inbound).await;
        debug!("the stream of follower {} has ended: {cause}", self.send_queue.follower);
        catch_up.abort();
        offsets_updates.abort();
        self.send_queue.close();
        let replicas = u32::try_from(server.snapshots.current().replicas().count()).unwrap_or(u32::MAX);
        let until_eviction = (self.last_heard + server.shared.lag_limit) - env.clock.now();
        sleep((CLEAN_UP_DELAY_PER_REPLICA * replicas).min(until_eviction / 2)).await;
        // This runs on a blocking thread, because there may be very many partitions.
        let snapshot = server.snapshots.current();
        let send_queue = self.send_queue.clone();
        let last_heard = self.last_heard;
        env.blocking(move || snapshot.replicas().for_each(|it| it.on_stream_ended(&send_queue, last_heard))).await;
    }

    /// Returns why the stream has ended.
    async fn listen(&mut self, first: pb::FollowerMessage, mut inbound: Streaming<pb::FollowerMessage>) -> String {
        let lag_limit = self.server.shared.lag_limit;
        let mut snapshot_updates = self.server.snapshots.subscribe();
        let ping_interval = PING_INTERVAL.min(lag_limit / 4).max(Duration::from_millis(1));
        let mut ping_due = WhenWoken::new(sleep(Duration::ZERO));
        let mut silence = WhenWoken::new(sleep(lag_limit));
        let mut message = Some(first);
        loop {
            if let Some(message) = message.take()
                && self.on_message(message).is_none()
            {
                return "it sent a malformed message".into();
            }
            tokio::select! {
                biased;
                _ = snapshot_updates.changed(), if !self.deferred.is_empty() => self.retry_deferred(),
                () = &mut ping_due => {
                    ping_due = WhenWoken::new(sleep(ping_interval));
                    self.send_queue.ping();
                }
                received = inbound.message() => match received {
                    Ok(Some(received)) => message = Some(received),
                    Ok(None) => return "it closed the stream".into(),
                    Err(status) => return status.message().into(),
                },
                () = &mut silence => match (self.last_heard + lag_limit) - self.server.shared.env.clock.now() {
                    Duration::ZERO => return "it has been silent for the lag limit".into(),
                    left => silence = WhenWoken::new(sleep(left)),
                },
            }
        }
    }

    fn on_message(&mut self, message: pb::FollowerMessage) -> Option<()> {
        self.last_heard = self.server.shared.env.clock.now();
        self.send_queue.on_heard(self.last_heard);
        // A follower sends its hello before it has heard anything, so only later messages show that the link works both
        // ways.
        if message.hello.is_none() {
            self.contact.on_answer(self.last_heard);
        }
        self.send_queue.follower_rate.set(message.throttled_rate);
        if let Some(traffic) = message.received {
            self.send_queue.on_received(traffic);
        }
        let snapshot = self.server.snapshots.current();
        for subscribe in message.subscribes {
            let (id, subscribe) = decode_subscribe(subscribe, self.broker_epoch)?;
            self.subscribe(&snapshot, id, subscribe);
        }
        for acknowledge in message.acknowledges {
            let id = decode_partition(acknowledge.partition)?;
            let progress = decode_progress(acknowledge.progress)?;
            let subscription = SubscriptionId { broker_epoch: self.broker_epoch, number: acknowledge.subscription };
            if let Some(deferred) = self.deferred.get_mut(&id).filter(|deferred| deferred.id == subscription) {
                deferred.progress = progress;
            } else if let Some(partition) = snapshot.replica(id) {
                partition.on_acknowledged(self.send_queue.follower, subscription, progress);
            }
        }
        for unsubscribe in message.unsubscribes {
            let subscription = SubscriptionId { broker_epoch: self.broker_epoch, number: unsubscribe.subscription };
            if let Some(partition) = snapshot.replica(decode_partition(unsubscribe.partition)?) {
                partition.on_unsubscribe(&self.send_queue, subscription);
            }
        }
        Some(())
    }

    fn subscribe(&mut self, snapshot: &BrokerSnapshot, id: PartitionId, subscribe: Subscribe) {
        match snapshot.replica(id).map(|partition| partition.on_subscribe(&self.send_queue, &subscribe)) {
            None | Some(SubscribeResult::Deferred) => self.deferred.insert(id, subscribe),
            Some(_) => self.deferred.remove(&id),
        };
    }

    fn retry_deferred(&mut self) {
        let snapshot = self.server.snapshots.current();
        for (id, subscribe) in std::mem::take(&mut self.deferred) {
            self.subscribe(&snapshot, id, subscribe);
        }
    }
}

impl Drop for FollowerStream {
    fn drop(&mut self) {
        self.send_queue.close();
    }
}

/// Reads from disk for the lagging partitions, in round-robin order, as the windows and throttles allow.
async fn serve_lagging_partitions(server: Arc<ReplicationServer>, send_queue: Arc<LeaderSendQueue>) {
    let reader = BackgroundLoop::new(&server.shared.env, CATCH_UP_PATIENCE, CATCH_UP_THREADS);
    let cpu_sharing = Arc::new(Mutex::new(CpuSharing::default()));
    loop {
        match send_queue.throttled_wait() {
            Some(wait) => _ = timeout(wait, send_queue.catch_up_due.notified()).await,
            None => send_queue.catch_up_due.notified().await,
        }
        let send_queue = send_queue.clone();
        let server = server.clone();
        let cpu_sharing = cpu_sharing.clone();
        let round = move |_: &Progress| {
            let ReplicationServer { shared, snapshots, .. } = &*server;
            let find = |id| snapshots.current().replica(id).cloned();
            let turn = |priority| {
                let Some(id) = send_queue.next_lagging(priority) else { return false };
                find(id).inspect(|partition| partition.catch_up(&send_queue, priority));
                true
            };
            let throttled_turn = || {
                let rates_of = |id| find(id)?.throttled_rates(&send_queue);
                let next = send_queue.next_throttled(rates_of, &shared.throttles.sent, shared.env.clock.now());
                let Some(id) = next else { return false };
                find(id).inspect(|partition| partition.catch_up_throttled(&send_queue));
                true
            };
            let has_read = turn(Priority::Live) | turn(Priority::CatchUp) | throttled_turn();
            let mut cpu_sharing = cpu_sharing.lock();
            if cpu_sharing.ends_step(send_queue.catch_up_total()) {
                cpu_sharing.yield_core();
            }
            has_read
        };
        reader.run(round).await;
    }
}

async fn send_offsets_update(snapshots: Snapshots, send_queue: Arc<LeaderSendQueue>) {
    loop {
        send_queue.offsets_update_due.notified().await;
        sleep(OFFSETS_LINGER).await;
        let partitions = send_queue.take_offsets_updates();
        // The snapshot is taken second, so that it has every partition that is listed and still assigned.
        let snapshot = snapshots.current();
        for partition in partitions.into_iter().filter_map(|id| snapshot.replica(id)) {
            partition.send_offsets_update(&send_queue);
        }
    }
}
