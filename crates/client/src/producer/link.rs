//! The producer's connection to one broker, and the requests in flight on it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use highwater_wire::produce::TOPIC_IDS_SINCE;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{ApiKey, ProduceRequest, ProduceResponse, TransactionalId};
use rustc_hash::FxHashMap;
use tokio::time::Instant;

use super::accumulator::{LinkState, Outgoing};
use super::config::{Acks, ProducerConfig};
use super::queue::Answer;
use super::transaction_state::Protocol;
use crate::cluster::{Cluster, SLOW_RESPONSE};
use crate::config::wire_milliseconds;
use crate::connection::{Connection, Frame, Response, THROTTLE_CHECK_INTERVAL};
use crate::error::{Error, check_explained};
use crate::metadata::{Broker, Leader, LeaderHints, known};
use crate::partition::by_topic;

pub(super) struct Link {
    broker: i32,
    state: State,
    in_flight: VecDeque<Request>,
    /// The time since which the link has waited without progress.
    waiting_since: Instant,
    /// Whether the last connection, or the last attempt at one, failed.
    failed: bool,
}

/// The responses and errors that a link has collected for the accumulator.
#[derive(Default)]
pub(super) struct LinkEvents {
    pub answers: Vec<(Outgoing, Answer)>,
    pub hints: LeaderHints,
    pub unreachable: Vec<(i32, Error)>,
}

enum State {
    Closed { retry_at: Instant },
    Connecting(BoxFuture<'static, Result<Connection, Error>>),
    Open(Connection),
}

struct Request {
    batches: Vec<Outgoing>,
    reply: Reply,
    /// The end of the request timeout, in which a throttle time does not count.
    times_out: Instant,
    /// The end of the first of the batches' delivery timeouts.
    expires: Option<Instant>,
}

enum Reply {
    Response(Response<ProduceRequest>),
    Written(Frame),
}

impl Link {
    pub fn new(broker: i32, now: Instant) -> Self {
        let state = State::Closed { retry_at: now };
        Self { broker, state, in_flight: VecDeque::new(), waiting_since: now, failed: false }
    }

    /// Returns whether a request can be sent now, and starts to connect if there is no connection.
    pub fn room(&mut self, cluster: &Arc<Cluster>, max_in_flight: usize, now: Instant) -> LinkState {
        if matches!(&self.state, State::Open(connection) if !connection.is_open()) && self.in_flight.is_empty() {
            self.state = State::Closed { retry_at: now };
            self.failed = true;
        }
        if matches!(self.state, State::Closed { retry_at } if retry_at <= now) {
            let cluster = cluster.clone();
            let broker = self.broker;
            self.state =
                State::Connecting(async move { cluster.connect(&cluster.metadata().target(broker)?).await }.boxed());
            self.waiting_since = now;
        }
        match &self.state {
            State::Open(connection) if connection.throttled_until().is_some() => LinkState::Busy,
            State::Open(connection) if connection.is_open() && self.in_flight.len() < max_in_flight => LinkState::Free,
            State::Open(_) => LinkState::Busy,
            _ if self.failed || self.is_overdue(now) => LinkState::Troubled,
            _ => LinkState::Busy,
        }
    }

    pub fn send(
        &mut self,
        mut batches: Vec<Outgoing>,
        config: &ProducerConfig,
        protocol: Option<Protocol>,
        timeout: Duration,
        events: &mut LinkEvents,
    ) {
        let State::Open(connection) = &self.state else { unreachable!("only an open link has room") };
        let request = produce_request(&mut batches, config, timeout);
        let versions = protocol.map_or(0..=TOPIC_IDS_SINCE - 1, Protocol::produce_versions);
        let reply = connection.version_among(ApiKey::Produce as i16, versions).and_then(|version| match config.acks {
            Acks::None => connection.send_one_way(&request, version).map(Reply::Written),
            Acks::Leader | Acks::All => connection.send(&request, version).map(Reply::Response),
        });
        match reply {
            Ok(reply) => {
                let now = Instant::now();
                if self.in_flight.is_empty() {
                    self.waiting_since = now;
                }
                let expires = batches.iter().map(|each| each.batch.created + config.delivery_timeout).min();
                self.in_flight.push_back(Request { batches, reply, times_out: now + timeout, expires });
            }
            Err(error) => events.answers.extend(batches.into_iter().map(|each| (each, Answer::Unsent(error.clone())))),
        }
    }

    /// Returns the batches whose response is late enough to check whether the broker still leads.
    pub fn overdue(&self, now: Instant) -> impl Iterator<Item = &Outgoing> {
        let requests = self.is_overdue(now).then_some(&self.in_flight);
        requests.into_iter().flatten().flat_map(|request| &request.batches)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.in_flight.iter().flat_map(|request| request.expires.into_iter().chain([request.times_out])).min()
    }

    /// Returns the next time at which a timeout or a backoff ends.
    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let own = match self.state {
            State::Closed { retry_at } => Some(retry_at),
            // While the link waits for its throttle time, `waiting_since` is the end of that.
            State::Open(_) if self.waiting_since > now => Some(self.waiting_since.min(now + THROTTLE_CHECK_INTERVAL)),
            State::Open(_) if self.in_flight.is_empty() => None,
            _ => Some(self.waiting_since + SLOW_RESPONSE),
        };
        own.filter(|time| *time > now).into_iter().chain(self.deadline()).min()
    }

    /// Aborts the requests in flight. [`Self::poll`] returns their failures.
    pub fn abort(&self, cause: &str) {
        if let State::Open(connection) = &self.state {
            connection.close(cause);
        }
    }

    /// Collects new events, and returns whether there were any.
    pub fn poll(&mut self, context: &mut Context<'_>, backoff: Duration, events: &mut LinkEvents) -> bool {
        let mut happened = false;
        if let State::Connecting(connecting) = &mut self.state
            && let Poll::Ready(result) = connecting.poll_unpin(context)
        {
            happened = true;
            self.failed = result.is_err();
            self.state = result.map(State::Open).unwrap_or_else(|error| {
                events.unreachable.push((self.broker, error));
                State::Closed { retry_at: Instant::now() + backoff }
            });
        }
        while let Some(request) = self.in_flight.front_mut()
            && let Poll::Ready(result) = request.reply.poll(context)
            && let Some(Request { batches, .. }) = self.in_flight.pop_front()
        {
            happened = true;
            let now = Instant::now();
            let read_from = self.throttled_until().unwrap_or(now);
            let throttled = read_from.saturating_duration_since(self.waiting_since.max(now));
            self.in_flight.iter_mut().for_each(|request| request.times_out += throttled);
            self.waiting_since = read_from;
            match result {
                Ok(Some(response)) => read_response(batches, &response, events),
                Ok(None) => events.answers.extend(batches.into_iter().map(|each| (each, Answer::Stored(None)))),
                Err(error) => {
                    events.answers.extend(batches.into_iter().map(|each| (each, Answer::Failed(error.clone()))))
                }
            }
        }
        happened
    }

    fn throttled_until(&self) -> Option<Instant> {
        if let State::Open(connection) = &self.state { connection.throttled_until() } else { None }
    }

    fn is_overdue(&self, now: Instant) -> bool {
        now >= self.waiting_since + SLOW_RESPONSE
    }
}

impl Reply {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<ProduceResponse>, Error>> {
        match self {
            Self::Response(response) => response.poll_unpin(context).map_ok(Some),
            Self::Written(written) => written.poll_unpin(context).map_ok(|_| None),
        }
    }
}

fn produce_request(batches: &mut [Outgoing], config: &ProducerConfig, timeout: Duration) -> ProduceRequest {
    let entries = batches.iter_mut().map(|Outgoing { partition, batch, .. }| {
        let records = Some(batch.encode(config.codec));
        (&*partition, PartitionProduceData::default().with_index(partition.partition).with_records(records))
    });
    let topics = by_topic(entries, |name, each| TopicProduceData::default().with_name(name).with_partition_data(each));
    let acks = match config.acks {
        Acks::None => 0,
        Acks::Leader => 1,
        Acks::All => -1,
    };
    ProduceRequest::default()
        .with_transactional_id(config.transactional_id.as_deref().map(|id| TransactionalId(id.to_owned().into())))
        .with_acks(acks)
        .with_timeout_ms(wire_milliseconds(timeout))
        .with_topic_data(topics)
}

fn read_response(batches: Vec<Outgoing>, response: &ProduceResponse, events: &mut LinkEvents) {
    let mut results = FxHashMap::default();
    for topic in &response.responses {
        results.extend(topic.partition_responses.iter().map(|each| ((topic.name.as_str(), each.index), each)));
    }
    let endpoints = response.node_endpoints.iter();
    events
        .hints
        .brokers
        .extend(endpoints.map(|node| Broker::new(node.node_id, &node.host, node.port, node.rack.as_deref())));
    for outgoing in batches {
        let partition = &outgoing.partition;
        let result = results.get(&(partition.topic(), partition.partition)).ok_or_else(|| Error::left_out(partition));
        let result = result.and_then(|result| {
            if let Some(id) = known(result.current_leader.leader_id.0) {
                events
                    .hints
                    .leaders
                    .push((partition.clone(), Leader { id, epoch: result.current_leader.leader_epoch }));
            }
            check_explained(result.error_code, &result.error_message, partition).map(|()| known(result.base_offset))
        });
        events.answers.push((outgoing, result.map_or_else(Answer::Failed, Answer::Stored)));
    }
}
