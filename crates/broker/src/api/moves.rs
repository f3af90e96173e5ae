//! The part of the private API that shows, starts and cancels drains and rebalances.

use std::time::Duration;

use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::protocol::{AdminRequest, Reply};
use highwater_metadata::query::{AlterMoves, MovesReport, QueryError};
use highwater_metadata::{MetadataImage, PartitionMove};

use super::admin::{AdminOperation, invalid_request, is_current};
use super::request::ClientConnection;
use super::services::ApiServices;
use crate::error::AdminError;

/// A client cannot make a request wait for the controller longer than this.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Carries out `alter`, if there is one, and returns the part of the report that does not come from the image.
///
/// Only a client's connection can change anything, because nothing else is held to the ACLs.
pub async fn serve(
    services: &ApiServices,
    alter: Option<AlterMoves>,
    client: Option<&ClientConnection>,
) -> Result<MovesReport, QueryError> {
    let refused = |AdminError { error, message }| QueryError::Refused { code: error.code(), problem: message };
    let operation = if alter.is_some() { Operation::Alter } else { Operation::Describe };
    let right = client.map_or(Ok(()), |client| client.require(operation, Resource::Cluster));
    right.map_err(|denied| refused(denied.into()))?;
    let Some(alter) = alter else {
        return Ok(MovesReport { is_current: is_current(services).await, ..MovesReport::default() });
    };
    if client.is_none() {
        return Err(refused(invalid_request("replicas can be moved only through a Kafka listener")));
    }
    let plan = forward(services, alter).await.map_err(refused)?;
    Ok(MovesReport { plan, ..MovesReport::default() })
}

/// A controller of an earlier release could not read the request, so it is not sent before all have been upgraded.
pub fn check_level(image: &MetadataImage) -> Result<(), AdminError> {
    let too_low = |problem| AdminError::new(kafka_protocol::ResponseError::UnsupportedVersion, problem);
    image.check_operations_level().map_err(too_low)
}

async fn forward(services: &ApiServices, alter: AlterMoves) -> Result<Vec<PartitionMove>, AdminError> {
    let AlterMoves { goal, action, timeout_ms } = alter;
    let admin = AdminOperation::begin(services, Duration::from_millis(timeout_ms.into()).min(LONGEST_TIMEOUT)).await;
    check_level(admin.image()?)?;
    match admin.send_to_controller(AdminRequest::Move { goal, action }).await?.reply {
        Reply::Done => Ok(Vec::new()),
        Reply::Planned(plan) => Ok(plan),
        other => Err(AdminError::unexpected(&other)),
    }
}
