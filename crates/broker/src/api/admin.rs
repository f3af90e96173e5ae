//! What the administrative handlers share: current metadata, one result for each item, and repeated items.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::display::Excerpt;
use highwater_metadata::protocol::{AdminRequest, Reply, Request};
use highwater_metadata::settings::keys;
use highwater_metadata::{MetadataImage, NodeId, Topic};
use highwater_rpc::controller_link::ControllerResponse;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use tokio::time::{Instant, timeout_at};

use super::convert::text;
use super::request::RequestContext;
use super::services::ApiServices;
use crate::error::{AdminError, Denied};
use crate::replication::BrokerSnapshot;

/// A message may quote what the client sent, and has to fit a string of the protocol.
const MAX_MESSAGE_BYTES: usize = 2000;
/// This applies to requests that have no timeout field. It lets the error arrive before clients give up, at 30 s by
/// default.
pub const TIMEOUT: Duration = Duration::from_secs(20);
/// A listing must work while no controller is active, so it waits only this long for current metadata.
const LISTING_TIMEOUT: Duration = Duration::from_millis(500);
/// Kafka takes a timeout of zero to mean that the client will not wait for the result. Here the result is known soon,
/// so every request waits at least this long.
pub const MIN_ADMIN_TIMEOUT: Duration = Duration::from_secs(2);
/// The [`Access`](super::definition::Access) of the request has checked this right. It covers every topic, because it
/// also lets the client change the ACLs.
pub const MAY_ALTER_CLUSTER: Result<(), Denied> = Ok(());

pub type AdminResult = Result<(), AdminError>;

/// The controller calls of one administrative request, which share a deadline.
pub struct AdminOperation<'a> {
    services: &'a ApiServices,
    deadline: Instant,
    /// The metadata that was committed when the request arrived, or the reason why that is not known.
    image: Result<Arc<MetadataImage>, AdminError>,
}

impl<'a> AdminOperation<'a> {
    /// Catches up with the controller. A name must mean the topic that has it now, even if another broker has only just
    /// created that, or replaced an older one with it.
    pub async fn begin(services: &'a ApiServices, timeout: Duration) -> Self {
        let deadline = Instant::now() + timeout.max(MIN_ADMIN_TIMEOUT);
        Self { services, deadline, image: current_image(services, deadline).await }
    }

    pub fn image(&self) -> Result<&MetadataImage, AdminError> {
        self.image.as_deref().map_err(Clone::clone)
    }

    /// Looks up a topic. `right` is the result of the ACL check. It is applied first, so that a denial does not reveal
    /// whether the topic exists.
    pub fn topic(&self, right: Result<(), Denied>, name: &str) -> Result<&Arc<Topic>, AdminError> {
        right?;
        self.image()?.topic_named(name).ok_or_else(|| unknown_topic(name))
    }

    /// Sends a request whose reply is not a plain result for each item.
    pub async fn send_to_controller(&self, request: AdminRequest) -> Result<ControllerResponse, AdminError> {
        send_to_controller(self.services, request, false, self.deadline).await
    }

    /// Sends the valid items to the controller, and returns a result for every item.
    ///
    /// If the request was retried, the first attempt may have been applied, and the retry then fails because of it.
    /// `is_done` detects that case from the images before and after.
    pub async fn decide<T: Clone>(
        &self,
        items: Vec<Result<T, AdminError>>,
        validate_only: bool,
        request: impl FnOnce(Vec<T>) -> AdminRequest,
        is_done: impl Fn(&T, &MetadataImage, &MetadataImage) -> bool,
    ) -> Vec<AdminResult> {
        let valid: Vec<_> = items.iter().flatten().cloned().collect();
        let Some(before) = self.image.as_ref().ok().filter(|_| !valid.is_empty()) else {
            return items.into_iter().map(|item| item.and_then(|_| self.image().map(drop))).collect();
        };
        let count = valid.len();
        let (results, repeated) =
            match send_to_controller(self.services, request(valid), validate_only, self.deadline).await {
                Ok(answer) => match answer.reply {
                    Reply::Results(results) if results.len() == count => {
                        (results.into_iter().map(|result| Ok(result?)).collect(), answer.repeated)
                    }
                    other => (vec![Err(AdminError::unexpected(&other)); count], false),
                },
                Err(error) => (vec![Err(error); count], false),
            };
        let after = self.services.snapshot().image.clone();
        let mut results = results.into_iter();
        let outcome = |item: Result<T, AdminError>| {
            let item = item?;
            match results.next().expect("there is a result for each valid item") {
                Err(_) if repeated && !validate_only && is_done(&item, before, &after) => Ok(()),
                outcome => outcome,
            }
        };
        items.into_iter().map(outcome).collect()
    }
}

/// The controller takes milliseconds to suggest a correction for an unknown config name. So only the first few unknown
/// names of a request are sent to it, and the rest are rejected here.
#[derive(Default)]
pub struct UnknownConfigBudget(usize);

impl UnknownConfigBudget {
    const EXPLAINED: usize = 8;

    /// Checks the names of one topic's settings.
    pub fn check<'a>(&mut self, mut names: impl Iterator<Item = &'a str>) -> AdminResult {
        let wrong = names.find(|name| keys::ALL.iter().all(|row| row.topic_name != Some(name)));
        self.0 += usize::from(wrong.is_some());
        match wrong.filter(|_| self.0 > Self::EXPLAINED) {
            Some(name) => Err(AdminError::new(
                ResponseError::InvalidConfig,
                format!("\"{}\" is not a topic setting", Excerpt(name)),
            )),
            None => Ok(()),
        }
    }
}

/// Returns a snapshot with everything that the controller has committed so far, or else the latest snapshot.
pub async fn recent_snapshot(services: &ApiServices) -> Arc<BrokerSnapshot> {
    is_current(services).await;
    services.snapshot()
}

/// Waits briefly until this broker has everything that the controller has committed, and returns whether it has.
pub async fn is_current(services: &ApiServices) -> bool {
    current_image(services, Instant::now() + LISTING_TIMEOUT).await.is_ok()
}

/// Returns an image with everything that the controller has committed so far.
async fn current_image(services: &ApiServices, deadline: Instant) -> Result<Arc<MetadataImage>, AdminError> {
    let answer =
        send_to_controller(services, AdminRequest::AlterSettings(Vec::new()), true, deadline).await.map_err(|_| {
            AdminError::new(ResponseError::RequestTimedOut, "no controller is active, so nothing was changed")
        })?;
    let behind = |_| AdminError::new(ResponseError::RequestTimedOut, "this broker is behind the controller");
    Ok(timeout_at(deadline, services.snapshots.wait_for_position(answer.position)).await.map_err(behind)?.image.clone())
}

/// Returns the first item with each key, with an error if the key is repeated. Kafka then acts on none of those items.
pub fn distinct<T, K: Eq + Hash>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<(T, AdminResult)> {
    let mut places = HashMap::new();
    let mut firsts = Vec::new();
    for item in items {
        let place = *places.entry(key(&item)).or_insert(firsts.len());
        match firsts.get_mut(place) {
            Some((_, outcome)) => *outcome = Err(invalid_request("the request names this more than once")),
            None => firsts.push((item, Ok(()))),
        }
    }
    firsts
}

/// Returns the error code and the message for a response.
pub fn status(outcome: AdminResult) -> (i16, Option<StrBytes>) {
    let Err(AdminError { error, mut message }) = outcome else { return (0, None) };
    message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
    (error.code(), Some(text(message)))
}

pub fn invalid_request(message: impl Into<String>) -> AdminError {
    AdminError::new(ResponseError::InvalidRequest, message)
}

pub fn unknown_topic(name: &str) -> AdminError {
    AdminError::new(ResponseError::UnknownTopicOrPartition, format!("there is no topic called \"{}\"", Excerpt(name)))
}

/// Sends a request to the controller, and waits until this broker's metadata shows the result.
pub async fn forward(
    services: &ApiServices,
    request: AdminRequest,
    validate_only: bool,
    timeout: Duration,
) -> Result<Reply, AdminError> {
    let deadline = Instant::now() + timeout.max(MIN_ADMIN_TIMEOUT);
    Ok(send_to_controller(services, request, validate_only, deadline).await?.reply)
}

async fn send_to_controller(
    services: &ApiServices,
    request: AdminRequest,
    validate_only: bool,
    deadline: Instant,
) -> Result<ControllerResponse, AdminError> {
    let timeout = deadline.saturating_duration_since(Instant::now());
    let answer = services.controller.link.call(Request::Admin { request, validate_only }, timeout).await;
    let answer = answer.map_err(|error| AdminError::new(ResponseError::RequestTimedOut, error.to_string()))?;
    // The change is committed, so the client gets its result even if this broker is slow to apply it.
    _ = timeout_at(deadline, services.snapshots.wait_for_position(answer.position)).await;
    match answer.reply {
        Reply::Refused(refusal) => Err(refusal.into()),
        _ => Ok(answer),
    }
}

/// Returns the broker that clients see as the controller, and send administrative requests to. Any broker accepts
/// those, so this is the active controller only if that node is a broker too.
pub fn admin_broker(cx: &RequestContext<'_>, snapshot: &BrokerSnapshot) -> NodeId {
    let reachable = |id: &NodeId| snapshot.image.brokers.get(id).is_some_and(|it| cx.client.address_of(it).is_some());
    let candidates = cx.services.controller.link.active_controller().into_iter().chain([cx.services.node_id]);
    candidates.chain(snapshot.image.brokers.keys().copied()).find(reachable).unwrap_or(cx.services.node_id)
}

pub fn duplicate_resource(refused: AdminError) -> AdminError {
    AdminError::new(ResponseError::DuplicateResource, refused.message)
}
