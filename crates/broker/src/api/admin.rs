//! What the administrative handlers share: current metadata, one result for each item, and repeated items.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::protocol::{AdminRequest, Reply, Request};
use highwater_metadata::settings::keys;
use highwater_metadata::words::Excerpt;
use highwater_metadata::{Image, NodeId, Topic};
use highwater_proto::link::Answer;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use tokio::time::{Instant, timeout_at};

use super::convert::text;
use super::request::Call;
use super::services::ApiServices;
use crate::error::{AdminError, Denied};
use crate::replication::View;

/// A message may quote what the client sent, and has to fit a string of the protocol.
const LONGEST_MESSAGE: usize = 2000;
/// For requests that bring no timeout. It lets the reason arrive before clients give up, at 30 s by default.
pub const TIMEOUT: Duration = Duration::from_secs(20);
/// A listing should work while no controller does.
const LISTING_PATIENCE: Duration = Duration::from_millis(500);
/// Kafka takes a timeout of zero to mean that the caller will not wait for the outcome. Here that is soon known.
pub const LEAST_ADMIN_TIMEOUT: Duration = Duration::from_secs(2);
/// The [`Access`](super::definition::Access) of the request has checked this right. It covers every topic, because it
/// also lets the client change the ACLs.
pub const MAY_ALTER_CLUSTER: Result<(), Denied> = Ok(());

pub type Outcome = Result<(), AdminError>;

/// One request's dealings with the controller.
pub struct Errand<'a> {
    services: &'a ApiServices,
    deadline: Instant,
    /// Everything that was committed when the request came, or why that is not known.
    image: Result<Arc<Image>, AdminError>,
}

impl<'a> Errand<'a> {
    /// Catches up with the controller. A name must mean the topic that has it now, even if another broker has only just
    /// created that, or replaced an older one with it.
    pub async fn begin(services: &'a ApiServices, timeout: Duration) -> Self {
        let deadline = Instant::now() + timeout.max(LEAST_ADMIN_TIMEOUT);
        Self { services, deadline, image: current_image(services, deadline).await }
    }

    pub fn image(&self) -> Result<&Image, AdminError> {
        self.image.as_deref().map_err(Clone::clone)
    }

    /// `right` is the outcome of the caller's check. It comes first, so that a refusal tells nothing of the topic.
    pub fn topic(&self, right: Result<(), Denied>, name: &str) -> Result<&Arc<Topic>, AdminError> {
        right?;
        self.image()?.topic_named(name).ok_or_else(|| unknown_topic(name))
    }

    /// For a request whose reply is not a plain result for each item.
    pub async fn consult(&self, request: AdminRequest) -> Result<Answer, AdminError> {
        consult(self.services, request, false, self.deadline).await
    }

    /// Has the controller decide the items that are in order, and returns an outcome for every item.
    ///
    /// If the request had to be sent again, the first copy may have been applied, and the second then be refused for
    /// it. `is_done` tells that case from the images before and after.
    pub async fn decide<T: Clone>(
        &self,
        items: Vec<Result<T, AdminError>>,
        validate_only: bool,
        request: impl FnOnce(Vec<T>) -> AdminRequest,
        is_done: impl Fn(&T, &Image, &Image) -> bool,
    ) -> Vec<Outcome> {
        let valid: Vec<_> = items.iter().flatten().cloned().collect();
        let Some(before) = self.image.as_ref().ok().filter(|_| !valid.is_empty()) else {
            return items.into_iter().map(|item| item.and_then(|_| self.image().map(drop))).collect();
        };
        let count = valid.len();
        let (results, repeated) = match consult(self.services, request(valid), validate_only, self.deadline).await {
            Ok(answer) => match answer.reply {
                Reply::Results(results) if results.len() == count => {
                    (results.into_iter().map(|result| Ok(result?)).collect(), answer.repeated)
                }
                other => (vec![Err(AdminError::unexpected(&other)); count], false),
            },
            Err(error) => (vec![Err(error); count], false),
        };
        let (after, mut results) = (self.services.view().image.clone(), results.into_iter());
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

/// Looking for the setting that a wrong name was meant to be takes the controller milliseconds. So it does that for the
/// first few of a request, and the rest are refused here.
#[derive(Default)]
pub struct Misspellings(usize);

impl Misspellings {
    const EXPLAINED: usize = 8;

    /// Checks the names of one topic's settings.
    pub fn check<'a>(&mut self, mut names: impl Iterator<Item = &'a str>) -> Outcome {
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

/// A view with everything that the controller has committed so far, or else the latest that there is.
pub async fn recent_view(services: &ApiServices) -> Arc<View> {
    _ = current_image(services, Instant::now() + LISTING_PATIENCE).await;
    services.view()
}

/// An image with everything that the controller has committed so far.
async fn current_image(services: &ApiServices, deadline: Instant) -> Result<Arc<Image>, AdminError> {
    let answer = consult(services, AdminRequest::AlterSettings(Vec::new()), true, deadline).await.map_err(|_| {
        AdminError::new(ResponseError::RequestTimedOut, "no controller is active, so nothing was changed")
    })?;
    let behind = |_| AdminError::new(ResponseError::RequestTimedOut, "this broker is behind the controller");
    Ok(timeout_at(deadline, services.snapshots.wait_for_position(answer.position)).await.map_err(behind)?.image.clone())
}

/// The first item with each key, and a refusal if there are more. Kafka acts on none of them then.
pub fn distinct<T, K: Eq + Hash>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<(T, Outcome)> {
    let (mut places, mut firsts) = (HashMap::new(), Vec::new());
    for item in items {
        let place = *places.entry(key(&item)).or_insert(firsts.len());
        match firsts.get_mut(place) {
            Some((_, outcome)) => *outcome = Err(invalid_request("the request names this more than once")),
            None => firsts.push((item, Ok(()))),
        }
    }
    firsts
}

/// The error code and the message for a response.
pub fn status(outcome: Outcome) -> (i16, Option<StrBytes>) {
    let Err(AdminError { error, mut message }) = outcome else { return (0, None) };
    message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
    (error.code(), Some(text(message)))
}

pub fn invalid_request(message: impl Into<String>) -> AdminError {
    AdminError::new(ResponseError::InvalidRequest, message)
}

pub fn unknown_topic(name: &str) -> AdminError {
    AdminError::new(ResponseError::UnknownTopicOrPartition, format!("there is no topic called \"{}\"", Excerpt(name)))
}

/// Has the controller decide, and waits until this broker shows the outcome.
pub async fn administer(
    services: &ApiServices,
    request: AdminRequest,
    validate_only: bool,
    timeout: Duration,
) -> Result<Reply, AdminError> {
    let deadline = Instant::now() + timeout.max(LEAST_ADMIN_TIMEOUT);
    Ok(consult(services, request, validate_only, deadline).await?.reply)
}

async fn consult(
    services: &ApiServices,
    request: AdminRequest,
    validate_only: bool,
    deadline: Instant,
) -> Result<Answer, AdminError> {
    let timeout = deadline.saturating_duration_since(Instant::now());
    let answer = services.controller.link.call(Request::Admin { request, validate_only }, timeout).await;
    let answer = answer.map_err(|error| AdminError::new(ResponseError::RequestTimedOut, error.to_string()))?;
    // It is committed, so the caller is told so even if this broker is slow to follow.
    _ = timeout_at(deadline, services.snapshots.wait_for_position(answer.position)).await;
    match answer.reply {
        Reply::Refused(refusal) => Err(refusal.into()),
        _ => Ok(answer),
    }
}

/// The broker that clients know as the controller, and send administrative requests to. Any broker takes those, so
/// this is the active controller only if that is a broker too.
pub fn admin_broker(call: &Call<'_>, view: &View) -> NodeId {
    let reachable = |id: &NodeId| view.image.brokers.get(id).is_some_and(|it| call.caller.address_of(it).is_some());
    let candidates = call.services.controller.link.active_controller().into_iter().chain([call.services.node_id]);
    candidates.chain(view.image.brokers.keys().copied()).find(reachable).unwrap_or(call.services.node_id)
}

pub fn duplicate_resource(refused: AdminError) -> AdminError {
    AdminError::new(ResponseError::DuplicateResource, refused.message)
}
