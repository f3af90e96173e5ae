//! One request of a client and its answer, as a relay saw them.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use highwater_wire::HasLayout;
use kafka_protocol::protocol::Request;
use uuid::Uuid;

use super::topics::MetadataCache;

use super::fetch_sessions::FetchSession;

/// The client id of the lab's own clients, or the start of it. They use up no request fault that does not name them.
pub(crate) const LAB_CLIENT_ID: &str = crate::probe::CLIENT_ID;
/// The client id of the `highwater` admin commands, which count as the lab's own clients.
pub const ADMIN_CLIENT_ID: &str = "highwater-admin";
pub(crate) const CHECKER_CLIENT_ID: &str = "highwater-checker";
const PAGE_CLIENT_ID: &str = "highwater-page";

/// Is told of every [`Exchange`]. Add one with [`Cluster::observe`](crate::Cluster::observe).
pub(crate) trait ExchangeObserver: Send + Sync + 'static {
    /// Runs on the relays' thread, once for each request: before the client can see the answer, or as soon as it is
    /// certain that the client gets none. A request that `late` holds back is reported once the broker has had it, and
    /// so after any retry. The requests of one connection come in their order. All clients wait meanwhile, so this must
    /// be quick.
    fn observe(&self, exchange: &Exchange);

    /// Runs when a request arrives. The exchange has neither a response nor an outcome yet.
    fn request_arrived(&self, _exchange: &Exchange) {}

    /// Runs when a connection has ended, after its last exchange.
    fn connection_closed(&self, _connection: u64) {}
}

/// A request, and what became of it. The bodies share the relay's buffers, so copy whatever is kept for long.
#[derive(Clone, Debug)]
pub(crate) struct Exchange {
    /// The connection's number, which is unique in the cluster and grows with each new connection.
    pub connection: u64,
    /// This is empty if the client sent none.
    pub client_id: Arc<str>,
    pub broker: i32,
    pub api_key: i16,
    pub version: i16,
    /// The request's body, without its size and header.
    pub request: Bytes,
    /// The session of a fetch, with the changes that this request makes. It also has the partitions that the request
    /// leaves out. It is `None` for a session that the relay has forgotten.
    pub fetch_session: Option<Arc<FetchSession>>,
    /// The response with its header and without its size, as `highwater_wire::decode_response` takes it. It can be
    /// present although the client never got it.
    pub response: Option<Bytes>,
    pub arrived_at: Instant,
    /// When the request was passed to the broker. It is `None` if the broker never got it.
    pub delivered_at: Option<Instant>,
    /// When the client was answered, or when it became certain that it would not be.
    pub ended_at: Instant,
    pub outcome: Outcome,
    /// The request fault or the client's link fault that touched it, as `highwater fault` spells it.
    pub fault: Option<Arc<str>>,
    pub(super) metadata: Arc<MetadataCache>,
}

/// What the client got for a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// It got the broker's answer.
    Answered,
    /// It got an error that a fault made up. The broker never saw the request.
    Injected,
    /// It expects no answer, because this is a write with `acks=0`.
    NoAnswerExpected,
    /// It closed the connection first, as it does when a request times out.
    ClientClosed,
    /// The broker's side closed first, as it does when the broker dies.
    BrokerClosed,
    /// A fault closed the connection: one that hit this request, or an earlier request on the same connection.
    FaultClosed,
}

impl Exchange {
    /// Returns whether the request came from the lab itself or from an admin command, and not from the user's program.
    pub fn is_from_lab(&self) -> bool {
        is_lab_client(&self.client_id)
    }

    /// Returns the name of a topic in the request or the response, which has its name or its id. Returns `None` for an
    /// id that no client has been told.
    pub fn topic_name(&self, name: &str, id: Uuid) -> Option<Arc<str>> {
        self.metadata.topic_name(name, id)
    }

    /// Returns `None` if the request is of another API, or malformed. Record batches are not copied.
    pub fn decode_request<R: Request + HasLayout>(&self) -> Option<R> {
        (self.api_key == R::KEY).then(|| highwater_wire::decode_request(self.request.clone(), self.version).ok())?
    }

    /// Returns `None` if the request is of another API than `R`, or has no well-formed response.
    pub fn decode_response<R: Request<Response: HasLayout>>(&self) -> Option<R::Response> {
        let frame = self.response.clone().filter(|_| self.api_key == R::KEY)?;
        highwater_wire::decode_response::<R>(frame, self.version).ok().map(|(_, response)| response)
    }
}

pub(super) fn is_lab_client(client_id: &str) -> bool {
    client_id.starts_with(LAB_CLIENT_ID) || [ADMIN_CLIENT_ID, CHECKER_CLIENT_ID, PAGE_CLIENT_ID].contains(&client_id)
}
