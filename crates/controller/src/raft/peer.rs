//! The connection to one other voter.
//!
//! A follower takes the end of its leader's connection for the end of the leader. So a connection that has gone quiet
//! is closed only after its replacement has been answered.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use highwater_metadata::{Address, Moment, NodeId};
use highwater_proto::channel::{self, Channel, DialError, MAX_MESSAGE_BYTES};
use highwater_proto::raft::v1::raft_client::RaftClient;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Response, Status};

use crate::context::Context;

pub(super) struct Peer {
    pub id: NodeId,
    address: Address,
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

/// Voters that start together, or restart, are away for less than this, and are not worth a line.
const QUIET_ABSENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
struct State {
    current: Option<Arc<Connection>>,
    /// The one before, which may still come back to life.
    previous: Option<Arc<Connection>>,
    /// Since when the current connection has owed an answer.
    owing_since: Option<Moment>,
    /// Since when nothing has succeeded, and whether that has been logged.
    absence: Option<(Moment, bool)>,
    last_error: Option<String>,
}

struct Connection {
    /// Shared, so that a dial outlasts the short timeout of the heartbeat that began it.
    channel: Shared<BoxFuture<'static, Result<Channel, Arc<DialError>>>>,
    retired: CancellationToken,
}

impl Peer {
    pub fn new(id: NodeId, address: Address, context: Arc<Context>) -> Self {
        Self { id, address, context, state: Mutex::default() }
    }

    /// The caller sets the timeout.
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

    /// Closes the connections, and forgets that the voter was missed: this one has no more use for it.
    pub fn hang_up(&self) {
        let State { current, previous, .. } = std::mem::take(&mut *self.state.lock());
        current.into_iter().chain(previous).for_each(|connection| connection.retired.cancel());
    }

    /// Time in which nothing was asked of the voter is no absence.
    pub fn excuse(&self) {
        let mut state = self.state.lock();
        state.absence.take_if(|(_, logged)| !*logged);
    }

    fn connection(&self) -> Arc<Connection> {
        let now = self.context.clock.now();
        let mut state = self.state.lock();
        let overdue = state.owing_since.is_some_and(|since| now - since > self.context.timing.leader_silence);
        if let Some(quiet) = state.current.take_if(|current| overdue && current.channel.peek().is_some()) {
            state.owing_since = None;
            match state.previous {
                Some(_) => quiet.retired.cancel(),
                None => state.previous = Some(quiet),
            }
        }
        state.owing_since.get_or_insert(now);
        let (since, logged) = state.absence.get_or_insert((now, false));
        if now - *since > QUIET_ABSENCE && !std::mem::replace(logged, true) {
            let cause = state.last_error.take().unwrap_or_else(|| PeerError::Silent.to_string());
            tracing::warn!("controller {} at {} is not available: {}", self.id, self.address, cause.escape_debug());
        }
        let dial = || {
            let (address, credentials) = (self.address.clone(), self.context.credentials.clone());
            let channel =
                async move { channel::connect(&address, &credentials).await.map_err(Arc::new) }.boxed().shared();
            Arc::new(Connection { channel, retired: CancellationToken::new() })
        };
        state.current.get_or_insert_with(dial).clone()
    }

    fn note(&self, connection: &Arc<Connection>, error: Option<&PeerError>) {
        let mut state = self.state.lock();
        let is_current = state.current.as_ref().is_some_and(|current| Arc::ptr_eq(current, connection));
        let answered = match error {
            None => true,
            // A status that the transport made up has a source, or else one of its own codes.
            Some(PeerError::Failed(status)) => status.source().is_none() && status.code() != Code::Unknown,
            Some(PeerError::Dial(_) | PeerError::Silent) => false,
        };
        if is_current && answered {
            state.owing_since = None;
            state.previous.take().inspect(|previous| previous.retired.cancel());
        }
        if is_current && matches!(error, Some(PeerError::Dial(_))) {
            (state.current, state.owing_since) = (None, None);
        }
        state.last_error = error.map(PeerError::to_string);
        if error.is_none() {
            self.context.health.heard_voter();
            if let Some((_, true)) = state.absence.take() {
                tracing::info!("controller {} at {} is available again", self.id, self.address);
            }
        }
    }
}
