//! The connection to one other voter.
//!
//! A follower starts an election when its leader's connection closes. So an unresponsive connection is closed only
//! after its replacement has got an answer.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use highwater_metadata::{Address, MonotonicTime, NodeId};
use highwater_rpc::channel::{self, Channel, DialError, MAX_MESSAGE_BYTES};
use highwater_rpc::raft::v1::raft_client::RaftClient;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Response, Status};

use crate::context::Context;

pub(super) struct Peer {
    pub id: NodeId,
    pub address: Address,
    context: Arc<Context>,
    state: Mutex<State>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum PeerError {
    #[error(transparent)]
    Dial(Arc<DialError>),
    #[error("{}", .0.message())]
    Failed(Status),
    #[error("it does not answer")]
    Silent,
}

/// A shorter absence is not logged, because it is normal when voters start or restart.
const LOG_ABSENCE_AFTER: Duration = Duration::from_secs(3);

#[derive(Default)]
struct State {
    current: Option<Arc<Connection>>,
    /// The previous connection, which may still recover.
    previous: Option<Arc<Connection>>,
    /// The time since which the current connection has had an unanswered request.
    awaiting_reply_since: Option<MonotonicTime>,
    /// The time since which no request has succeeded, and whether that has been logged.
    absence: Option<(MonotonicTime, bool)>,
    last_error: Option<String>,
}

struct Connection {
    /// The future is shared, so that a connection attempt outlives the short timeout of the heartbeat that started it.
    channel: Shared<BoxFuture<'static, Result<Channel, Arc<DialError>>>>,
    retired: CancellationToken,
}

impl Peer {
    pub fn new(id: NodeId, address: Address, context: Arc<Context>) -> Self {
        Self { id, address, context, state: Mutex::default() }
    }

    /// Sends a request. The caller must apply a timeout.
    pub async fn call<T, F>(&self, request: impl FnOnce(RaftClient<Channel>) -> F) -> Result<T, PeerError>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let connection = self.connection();
        let exchange = async {
            let channel = connection.channel.clone().await.map_err(PeerError::Dial)?;
            let client = RaftClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
            request(client).await.map(Response::into_inner).map_err(PeerError::Failed)
        };
        let outcome = connection.retired.run_until_cancelled(exchange).await.unwrap_or(Err(PeerError::Silent));
        self.note(&connection, outcome.as_ref().err());
        outcome
    }

    /// Closes the connections, and clears the record of the peer's absence.
    pub fn disconnect(&self) {
        let State { current, previous, .. } = std::mem::take(&mut *self.state.lock());
        current.into_iter().chain(previous).for_each(|connection| connection.retired.cancel());
    }

    /// Returns whether the last request failed.
    pub fn has_failed(&self) -> bool {
        self.state.lock().last_error.is_some()
    }

    /// Resets an absence that has not been logged yet. Time without requests must not count as absence.
    pub fn reset_silence(&self) {
        let mut state = self.state.lock();
        state.absence.take_if(|(_, logged)| !*logged);
    }

    fn connection(&self) -> Arc<Connection> {
        let now = self.context.env.clock.now();
        let mut state = self.state.lock();
        let overdue = state.awaiting_reply_since.is_some_and(|since| now - since > self.context.timing.leader_silence);
        if let Some(quiet) = state.current.take_if(|current| overdue && current.channel.peek().is_some()) {
            state.awaiting_reply_since = None;
            match state.previous {
                Some(_) => quiet.retired.cancel(),
                None => state.previous = Some(quiet),
            }
        }
        state.awaiting_reply_since.get_or_insert(now);
        let (since, logged) = state.absence.get_or_insert((now, false));
        if now - *since > LOG_ABSENCE_AFTER && !std::mem::replace(logged, true) {
            let cause = state.last_error.take().unwrap_or_else(|| PeerError::Silent.to_string());
            tracing::warn!("controller {} at {} is not available: {}", self.id, self.address, cause.escape_debug());
        }
        let dial = || {
            let connecting = channel::connect(&self.context.env.host, &self.address, &self.context.credentials);
            let channel = connecting.map(|outcome| outcome.map_err(Arc::new)).boxed().shared();
            Arc::new(Connection { channel, retired: CancellationToken::new() })
        };
        state.current.get_or_insert_with(dial).clone()
    }

    fn note(&self, connection: &Arc<Connection>, error: Option<&PeerError>) {
        let mut state = self.state.lock();
        let is_current = state.current.as_ref().is_some_and(|current| Arc::ptr_eq(current, connection));
        let answered = match error {
            None => true,
            // A status that comes from the transport, and not from the peer, has a source or the code `Unknown`.
            Some(PeerError::Failed(status)) => status.source().is_none() && status.code() != Code::Unknown,
            Some(PeerError::Dial(_) | PeerError::Silent) => false,
        };
        if is_current && answered {
            state.awaiting_reply_since = None;
            state.previous.take().inspect(|previous| previous.retired.cancel());
        }
        if is_current && matches!(error, Some(PeerError::Dial(_))) {
            state.current = None;
            state.awaiting_reply_since = None;
        }
        state.last_error = error.map(PeerError::to_string);
        if error.is_none() {
            self.context.heartbeats.on_voter_message();
            if let Some((_, true)) = state.absence.take() {
                tracing::info!("controller {} at {} is available again", self.id, self.address);
            }
        }
    }
}
