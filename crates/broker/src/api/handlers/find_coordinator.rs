//! FindCoordinator names the broker that coordinates a group or a transactional id, and creates their internal topic on
//! first use.

use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::{Address, MetadataImage, NodeId, OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use crate::api::convert::copy_text;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_name_count;
use crate::api::request::{Disconnect, RequestContext};
use crate::api::topic_creation::ensure_internal_topic;
use crate::api::transactions::check_enabled;
use crate::coordinator::partition_for;
use crate::error::{AdminError, Denied};

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const BATCHED_SINCE: i16 = 4;

pub struct FindCoordinator;

impl Api for FindCoordinator {
    type Request = FindCoordinatorRequest;

    const VERSIONS: Versions = Versions::new(0, 6);
    const ACCESS: Access = Access::PerResource("Describe on the group, or on the transactional id");

    fn check_limits(_: &RequestContext<'_>, request: &FindCoordinatorRequest) -> Result<(), AdminError> {
        check_name_count(request.coordinator_keys.len(), "keys")
    }

    fn error_response(request: &FindCoordinatorRequest, _: i16, error: &mut ApiError) -> FindCoordinatorResponse {
        let keys = request.coordinator_keys.iter().map(|key| {
            let result = Coordinator::default().with_key(key.clone()).with_node_id((-1).into()).with_port(-1);
            result.with_error_code(error.code).with_error_message(error.message())
        });
        FindCoordinatorResponse::default().with_coordinators(keys.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
        let keys = if cx.version >= BATCHED_SINCE { request.coordinator_keys } else { vec![request.key] };
        let right = |key: &StrBytes| match request.key_type {
            GROUP => cx.client.require(Operation::Describe, Resource::Group(key)),
            TRANSACTION => cx.client.require(Operation::Describe, Resource::TransactionalId(key)),
            _ => Ok(()),
        };
        let rights: Vec<_> = keys.iter().map(right).collect();
        let topic = if request.key_type == TRANSACTION { TRANSACTIONS_TOPIC } else { OFFSETS_TOPIC };
        // The topic is not created for a client that may describe none of the keys.
        let prepared =
            if rights.iter().any(Result::is_ok) { prepare(cx, request.key_type, topic).await } else { Ok(()) };
        let prepared = prepared.map_err(|refusal| (refusal.error, copy_text(&refusal.message)));
        let allowed = || keys.iter().zip(&rights).filter(|(_, right)| right.is_ok());
        cx.await_successor(|snapshot, id| allowed().any(|(key, _)| leader(&snapshot.image, topic, key) == Some(id)))
            .await;
        let image = cx.services.snapshot().image.clone();
        let find = |(key, right): (StrBytes, Result<(), Denied>)| {
            let right = right.map_err(|denied| (denied.into(), copy_text(&denied.to_string())));
            let found = match right.and(prepared.clone()).and_then(|()| locate(cx, &image, topic, &key)) {
                Ok((id, address)) => Coordinator::default()
                    .with_node_id(id.0.into())
                    .with_host(copy_text(&address.host))
                    .with_port(address.port.into())
                    .with_error_message(None),
                Err((error, message)) => Coordinator::default()
                    .with_node_id((-1).into())
                    .with_port(-1)
                    .with_error_code(error.code())
                    .with_error_message(Some(message)),
            };
            found.with_key(key)
        };
        let mut coordinators: Vec<_> = keys.into_iter().zip(rights).map(find).collect();
        let Some(found) = coordinators.pop_if(|_| cx.version < BATCHED_SINCE) else {
            return FindCoordinatorResponse::default().with_coordinators(coordinators);
        };
        FindCoordinatorResponse::default()
            .with_error_code(found.error_code)
            .with_error_message(found.error_message)
            .with_node_id(found.node_id)
            .with_host(found.host)
            .with_port(found.port)
    }
}

async fn prepare(cx: &RequestContext<'_>, key_type: i8, topic: &str) -> Result<(), AdminError> {
    match key_type {
        GROUP => {}
        TRANSACTION => check_enabled(cx).await?,
        _ => {
            let message = "only consumer groups and transactional ids have a coordinator";
            return Err(AdminError::new(ResponseError::InvalidRequest, message));
        }
    }
    ensure_internal_topic(cx.services, topic).await
}

fn leader(image: &MetadataImage, topic: &str, key: &str) -> Option<NodeId> {
    let topic = image.topic_named(topic)?;
    topic.partition(partition_for(key, topic))?.leader
}

fn locate<'a>(
    cx: &RequestContext<'_>,
    image: &'a MetadataImage,
    topic: &str,
    key: &str,
) -> Result<(NodeId, &'a Address), (ResponseError, StrBytes)> {
    let found = leader(image, topic, key).and_then(|id| Some((id, cx.client.address_of(image.brokers.get(&id)?)?)));
    let message = || format!("the coordinator's partition of {topic} has no leader on this listener");
    let (id, address) = found.ok_or_else(|| (ResponseError::CoordinatorNotAvailable, message().into()))?;
    if id == cx.services.node_id && cx.services.stale_coordinator.doubts(image) {
        // A client keeps asking the broker that it is connected to, so only a disconnect makes it ask another.
        _ = cx.client.disconnect.set(Disconnect::StaleCoordinator);
        let message = "this broker is cut off from the cluster, and does not know the coordinator";
        return Err((ResponseError::CoordinatorNotAvailable, message.into()));
    }
    Ok((id, address))
}
