//! This broker's streams of calls to the other brokers. Each is opened by its first call, and calls that are ready
//! together share a message.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream;
use highwater_env::Env;
use highwater_env::directory::DataDirectory;
use highwater_metadata::{Address, BrokerEpoch, MetadataImage, NodeId};
use highwater_rpc::channel::{self, MAX_MESSAGE_BYTES};
use highwater_rpc::transaction::v1 as pb;
use highwater_security::Credentials;
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use pb::transactions_client::TransactionsClient;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{MissedTickBehavior, interval, timeout};
use tracing::debug;

use super::calls::{Call, CallResult, decode_result, encode_call};
use crate::controller_channel::ControllerChannel;

/// While calls wait and nothing is heard, a ping is sent this often.
const PING_INTERVAL: Duration = Duration::from_secs(1);
/// A stream is given up when this many pings in a row have no answer.
const MAX_UNANSWERED_PINGS: u32 = 4;
const OPEN_TIMEOUT: Duration = Duration::from_secs(5);
const CALLS_PER_MESSAGE: usize = 256;

pub struct Peers {
    env: Env,
    directory: Arc<DataDirectory>,
    controller: ControllerChannel,
    credentials: Credentials,
    links: Mutex<Links>,
}

#[derive(Default)]
struct Links {
    by_broker: BTreeMap<NodeId, Link>,
    streams_opened: u64,
}

struct Link {
    /// The registration of the other broker that the stream was opened to.
    broker_epoch: BrokerEpoch,
    /// Every call in this queue has had a caller that waited for it, and a stream that stalls is dropped with its queue.
    calls: mpsc::UnboundedSender<QueuedCall>,
}

type QueuedCall = (Call, oneshot::Sender<CallResult>);

impl Peers {
    pub fn new(
        env: Env,
        directory: Arc<DataDirectory>,
        controller: ControllerChannel,
        credentials: Credentials,
    ) -> Self {
        Self { env, directory, controller, credentials, links: Mutex::default() }
    }

    /// Queues a call at once. If it fails with NETWORK_EXCEPTION it may still take effect, but never after a later call
    /// to the same broker.
    pub fn call(&self, image: &MetadataImage, broker: NodeId, call: Call) -> BoxFuture<'static, CallResult> {
        let (reply, result) = oneshot::channel();
        let registration = image.brokers.get(&broker);
        let address =
            registration.and_then(|it| Some((it.epoch, it.profile.listeners.get(&it.profile.inter_broker_listener)?)));
        if let Some((broker_epoch, address)) = address {
            let links = &mut *self.links.lock();
            if links
                .by_broker
                .get(&broker)
                .is_none_or(|link| link.calls.is_closed() || link.broker_epoch < broker_epoch)
            {
                links.streams_opened += 1;
                let calls = self.open(broker, address.clone(), links.streams_opened);
                links.by_broker.insert(broker, Link { broker_epoch, calls });
            }
            _ = links.by_broker[&broker].calls.send((call, reply));
        }
        Box::pin(async { result.await.unwrap_or(Err(ResponseError::NetworkException)) })
    }

    fn open(&self, broker: NodeId, address: Address, stream: u64) -> mpsc::UnboundedSender<QueuedCall> {
        let hello = pb::Hello {
            cluster_id: self.directory.cluster_id().unwrap_or_default(),
            sender: self.directory.node_id().0,
            broker_epoch: self.controller.broker_epoch().0,
            stream,
            receiver: broker.0,
        };
        let (sender, calls) = mpsc::unbounded_channel();
        let env = self.env.clone();
        let credentials = self.credentials.clone();
        self.env.spawn(async move {
            if let Err(cause) = run_stream(&env, &address, &credentials, hello, calls).await {
                debug!("the stream of transaction calls to broker {broker} has ended: {cause}");
            }
        });
        sender
    }
}

/// Runs one stream until it fails or is replaced.
async fn run_stream(
    env: &Env,
    address: &Address,
    credentials: &Credentials,
    hello: pb::Hello,
    mut calls: mpsc::UnboundedReceiver<QueuedCall>,
) -> Result<(), String> {
    let (outbound, mut messages) = mpsc::unbounded_channel();
    _ = outbound.send(pb::Calls { hello: Some(hello), calls: Vec::new() });
    let open = async {
        let channel = channel::connect(&env.host, address, credentials).await.map_err(|error| error.to_string())?;
        let mut client = TransactionsClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let response = client.exchange(stream::poll_fn(move |task| messages.poll_recv(task))).await;
        response.map_err(|status| status.message().to_owned())
    };
    let mut inbound = timeout(OPEN_TIMEOUT, open).await.map_err(|_| "it does not answer")??.into_inner();

    let mut waiting = BTreeMap::new();
    let mut last_id = 0;
    let mut queued = Vec::new();
    let mut pings = interval(PING_INTERVAL);
    pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut silent_ticks = 0;
    loop {
        tokio::select! {
            biased;
            received = inbound.message() => {
                let message = received.map_err(|status| status.message().to_owned())?.ok_or("it closed the stream")?;
                silent_ticks = 0;
                for result in message.results {
                    let reply: oneshot::Sender<_> = waiting.remove(&result.id).ok_or("it answered an unknown call")?;
                    _ = reply.send(decode_result(result));
                }
            }
            _ = pings.tick(), if !waiting.is_empty() => {
                if silent_ticks > MAX_UNANSWERED_PINGS {
                    return Err("it has fallen silent".into());
                }
                if silent_ticks > 0 {
                    _ = outbound.send(pb::Calls::default());
                }
                silent_ticks += 1;
            }
            count = calls.recv_many(&mut queued, CALLS_PER_MESSAGE) => {
                if count == 0 {
                    return Ok(());
                }
                let calls = queued.drain(..).map(|(call, reply)| {
                    last_id += 1;
                    waiting.insert(last_id, reply);
                    encode_call(last_id, call)
                });
                _ = outbound.send(pb::Calls { hello: None, calls: calls.collect() });
            }
        }
    }
}
