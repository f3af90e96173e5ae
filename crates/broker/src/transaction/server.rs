//! Serves the calls of coordinators and leaders, whether they are on another broker or on this one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, FuturesUnordered};
use futures_util::{FutureExt, Stream, StreamExt};
use highwater_metadata::{BrokerEpoch, NodeId};
use highwater_rpc::transaction::v1 as pb;
use highwater_rpc::whole_messages::whole_messages;
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::Mutex as AsyncMutex;
use tokio::time::timeout;
use tonic::body::Body;
use tonic::codegen::http;
use tonic::server::Grpc;
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;
use tower::service_fn;

use super::TransactionCoordinator;
use super::calls::{Call, CallResult, decode_call, encode_result};
use super::shard::Command;
use super::state::{TransactionRequest, TransactionResponse, TransactionResult};
use crate::error::PartitionError;
use crate::replica::transactions::CallStreamId;

const EXCHANGE_PATH: &str = "/highwater.transaction.v1.Transactions/Exchange";
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// A stream is not read while this many of its calls are under way.
const MAX_RUNNING_CALLS: usize = 1 << 16;

/// The id of each sender's latest stream.
#[derive(Default)]
pub struct LatestStreams(Mutex<BTreeMap<NodeId, Arc<AsyncMutex<CallStreamId>>>>);

/// The receiving end of one stream.
struct CallStream {
    coordinator: Arc<TransactionCoordinator>,
    id: CallStreamId,
    /// This is locked while the calls of a message are started, so none starts after a call of a later stream. The
    /// lock is asynchronous, since a marker's write may hang while the sender opens stream after stream.
    latest: Arc<AsyncMutex<CallStreamId>>,
    inbound: Streaming<pb::Calls>,
    running: FuturesUnordered<BoxFuture<'static, pb::CallResult>>,
}

impl TransactionCoordinator {
    pub async fn serve_grpc(self: Arc<Self>, request: http::Request<Body>) -> http::Response<Body> {
        if request.uri().path() != EXCHANGE_PATH {
            return Status::unimplemented("this listener serves replication and transactions only").into_http();
        }
        let exchange = service_fn(|request: Request<_>| self.clone().accept(request.into_inner()));
        let mut grpc = Grpc::new(ProstCodec::default()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        grpc.streaming(exchange, whole_messages(request, MAX_MESSAGE_BYTES)).await
    }

    /// Starts a call. A marker is in the log when this returns, so markers are appended in the order of their calls.
    pub(super) fn serve(&self, call: Call) -> BoxFuture<'static, CallResult> {
        match call {
            Call::WriteMarker { partition, leader_epoch, request } => {
                let snapshot = self.snapshots.current();
                let replica = snapshot.topic(partition.topic).and_then(|topic| topic.leader_partition(partition.index));
                let appended = replica.and_then(|replica| replica.append_marker(leader_epoch, &request));
                let committed = async { appended?.confirmed().await.map(|()| Vec::new()) };
                committed.map(|result| result.map_err(|error: PartitionError| error.response_error())).boxed()
            }
            Call::Verify { id, producer, partitions, add } => {
                let shard = self.runtime.shard_for(&id).ok_or(ResponseError::NotCoordinator);
                let request = TransactionRequest::Verify { producer, partitions, add };
                async move { answers(shard?.request(|reply| Command::Request { id, request, reply }).await) }.boxed()
            }
            Call::Inquire { coordinator, inquiry } => {
                let shard = self.runtime.shard_at(coordinator).ok_or(ResponseError::NotCoordinator);
                async move { answers(shard?.request(|reply| Command::Inquire(inquiry, reply)).await) }.boxed()
            }
        }
    }

    async fn accept(
        self: Arc<Self>,
        mut inbound: Streaming<pb::Calls>,
    ) -> Result<Response<impl Stream<Item = Result<pb::Results, Status>> + use<>>, Status> {
        let first = timeout(HELLO_TIMEOUT, inbound.message()).await.unwrap_or(Ok(None))?.unwrap_or_default();
        let hello = first.hello.ok_or_else(|| Status::invalid_argument("the stream must begin with a hello"))?;
        let cluster_id = self.directory.cluster_id().unwrap_or_default();
        if (hello.receiver, &hello.cluster_id) != (self.node_id.0, &cluster_id) {
            let message = format!("this address belongs to broker {} of cluster {cluster_id:?}", self.node_id);
            return Err(Status::failed_precondition(message));
        }
        let sender = NodeId(hello.sender);
        if !self.snapshots.current().image.brokers.contains_key(&sender) {
            return Err(Status::failed_precondition(format!("broker {sender} is not registered")));
        }
        let latest = self.latest_streams.0.lock().entry(sender).or_default().clone();
        let id = CallStreamId { broker_epoch: BrokerEpoch(hello.broker_epoch), number: hello.stream };
        let calls = CallStream { coordinator: self, id, latest, inbound, running: FuturesUnordered::new() };
        let results =
            stream::try_unfold(calls, async |mut calls| Ok(calls.next_results().await?.map(|it| (it, calls))));
        Ok(Response::new(results))
    }
}

impl CallStream {
    /// Starts the calls that arrive, until some have a result. Returns `None` when the sender has closed the stream.
    async fn next_results(&mut self) -> Result<Option<pb::Results>, Status> {
        loop {
            tokio::select! {
                biased;
                Some(first) = self.running.next() => {
                    let more = std::iter::from_fn(|| self.running.next().now_or_never().flatten());
                    return Ok(Some(pb::Results { results: [first].into_iter().chain(more).collect() }));
                }
                message = self.inbound.message(), if self.running.len() < MAX_RUNNING_CALLS => match message? {
                    None => return Ok(None),
                    Some(ping) if ping.calls.is_empty() => return Ok(Some(pb::Results::default())),
                    Some(message) => self.start(message.calls).await?,
                },
            }
        }
    }

    async fn start(&mut self, calls: Vec<pb::Call>) -> Result<(), Status> {
        let mut latest = self.latest.lock().await;
        if !latest.advance_to(self.id) {
            return Err(Status::aborted("the sender has opened a later stream"));
        }
        for call in calls {
            let id = call.id;
            let call = decode_call(call).ok_or_else(|| Status::invalid_argument("a call is malformed"))?;
            self.running.push(self.coordinator.serve(call).map(move |result| encode_result(id, result)).boxed());
        }
        Ok(())
    }
}

fn answers(result: TransactionResult) -> CallResult {
    match result? {
        TransactionResponse::Verified(included) => Ok(included),
        TransactionResponse::Owned(is_owned) => Ok(vec![is_owned]),
        other => unreachable!("the coordinator gave the answer to another kind of request: {other:?}"),
    }
}
