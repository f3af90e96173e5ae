//! What AddRaftVoter and RemoveRaftVoter share: forwarding a change of the voters.

use std::time::Duration;

use highwater_metadata::display::Excerpt;
use highwater_metadata::protocol::{Reply, Request, RequestErrorKind, VoterChange};
use highwater_metadata::{FeatureLevel, NodeId, StorageId};
use kafka_protocol::ResponseError;
use tokio::time::{Instant, timeout_at};
use uuid::Uuid;

use super::admin::{AdminOperation, AdminResult, MIN_ADMIN_TIMEOUT, invalid_request};
use super::services::ApiServices;
use crate::error::AdminError;

pub fn voter_id(id: i32) -> Result<NodeId, AdminError> {
    if id < 0 { Err(invalid_request(format!("{id} is not a node id"))) } else { Ok(NodeId(id)) }
}

/// The zero id stands for whichever directory the controller has.
pub fn storage_id(directory_id: Uuid) -> Option<StorageId> {
    (!directory_id.is_nil()).then_some(StorageId(directory_id))
}

/// Sends the change to the controller, and waits until this broker's metadata shows it.
pub async fn change_voters(
    services: &ApiServices,
    cluster_id: Option<&str>,
    change: VoterChange,
    timeout: Duration,
) -> AdminResult {
    let deadline = Instant::now() + timeout.max(MIN_ADMIN_TIMEOUT);
    let admin = AdminOperation::begin(services, timeout).await;
    let image = admin.image()?;
    if let Some(other) = cluster_id.filter(|id| Some(*id) != image.cluster_id.as_deref()) {
        let message = format!("the request is for cluster \"{}\", which is not this one", Excerpt(other));
        return Err(AdminError::new(ResponseError::InconsistentClusterId, message));
    }
    // An older controller could not read the request.
    if image.feature_level < FeatureLevel::OPERATIONS {
        let message = format!(
            "changing the voters needs feature level {}, and the cluster is at {}; upgrade every node first",
            FeatureLevel::OPERATIONS,
            image.feature_level
        );
        return Err(AdminError::new(ResponseError::UnsupportedVersion, message));
    }
    let limit = deadline.saturating_duration_since(Instant::now());
    let answer = services.controller.link.call(Request::ChangeVoters(change.clone()), limit).await;
    let answer = answer.map_err(|error| AdminError::new(ResponseError::RequestTimedOut, error.to_string()))?;
    _ = timeout_at(deadline, services.snapshots.wait_for_position(answer.position)).await;
    let Reply::Refused(refusal) = answer.reply else { return Ok(()) };
    // A repeated request fails if its first attempt was applied.
    let is_done = match change {
        VoterChange::Add { .. } => refusal.kind == RequestErrorKind::DuplicateVoter,
        VoterChange::Remove { id, .. } => {
            let voters = &services.snapshot().image.voters;
            refusal.kind == RequestErrorKind::VoterNotFound && !voters.is_empty() && !voters.contains(&id)
        }
    };
    if answer.repeated && is_done { Ok(()) } else { Err(refusal.into()) }
}
