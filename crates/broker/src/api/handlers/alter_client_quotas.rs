//! AlterClientQuotas sets or removes the quotas of users and client ids.

use std::collections::BTreeMap;

use highwater_metadata::FeatureLevel;
use highwater_metadata::access::Operation;
use highwater_metadata::display::Excerpt;
use highwater_metadata::protocol::AdminRequest;
use highwater_metadata::quota::{QuotaChange, QuotaEntity, QuotaKind};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_client_quotas_request::EntryData;
use kafka_protocol::messages::alter_client_quotas_response::{EntityData, EntryData as EntryResult};
use kafka_protocol::messages::{AlterClientQuotasRequest, AlterClientQuotasResponse};
use kafka_protocol::protocol::StrBytes;

use crate::api::admin::{AdminOperation, TIMEOUT, distinct, invalid_request, status};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_change_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;

pub struct AlterClientQuotas;

impl Api for AlterClientQuotas {
    type Request = AlterClientQuotasRequest;

    const VERSIONS: Versions = Versions::new(0, 1);
    const ACCESS: Access = Access::Cluster(Operation::AlterConfigs);

    fn check_limits(cx: &RequestContext<'_>, request: &AlterClientQuotasRequest) -> Result<(), AdminError> {
        check_change_count(cx, request.entries.len(), "entities")
    }

    fn error_response(request: &AlterClientQuotasRequest, _: i16, error: &mut ApiError) -> AlterClientQuotasResponse {
        let entries = request.entries.iter().map(|entry| result(entry, (error.code, error.message())));
        AlterClientQuotasResponse::default().with_entries(entries.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: AlterClientQuotasRequest) -> AlterClientQuotasResponse {
        let wanted = distinct(&request.entries, |entry| {
            BTreeMap::from_iter(entry.entity.iter().map(|part| (part.entity_type.clone(), part.entity_name.clone())))
        });
        let operation = AdminOperation::begin(cx.services, TIMEOUT).await;
        let changes = wanted.iter().map(|(entry, once)| {
            once.clone()?;
            let change = parse(entry).map_err(invalid_request)?;
            // A controller of an earlier release could not even read the request.
            if operation.image()?.feature_level < FeatureLevel::OPERATIONS {
                let message = "quotas can be set once every node has been upgraded";
                return Err(AdminError::new(ResponseError::UnsupportedVersion, message));
            }
            Ok(change)
        });
        let changes = changes.collect();
        let alter = |changes| AdminRequest::ChangeQuotas { changes, by: cx.client.requester() };
        let outcomes = operation.decide(changes, request.validate_only, alter, |_, _, _| false).await;
        let entries = wanted.iter().zip(outcomes).map(|((entry, _), outcome)| result(entry, status(outcome)));
        AlterClientQuotasResponse::default().with_entries(entries.collect())
    }
}

fn parse(entry: &EntryData) -> Result<QuotaChange, String> {
    let mut change = QuotaChange { entity: QuotaEntity::default(), values: BTreeMap::new() };
    for part in &entry.entity {
        let name = match part.entity_type.as_str() {
            QuotaEntity::USER => &mut change.entity.user,
            QuotaEntity::CLIENT_ID => &mut change.entity.client_id,
            "ip" => return Err("Highwater has no quotas by IP address; see max.connections.per.ip".to_owned()),
            other => return Err(format!("there is no entity type \"{}\"; use user or client-id", Excerpt(other))),
        };
        if name.replace(part.entity_name.as_deref().into()).is_some() {
            return Err(format!("the entity has more than one {}", part.entity_type.as_str()));
        }
    }
    for operation in &entry.ops {
        let kind = QuotaKind::from_name(&operation.key)?;
        if change.values.insert(kind, (!operation.remove).then_some(operation.value)).is_some() {
            return Err(format!("the request names {} more than once", kind.name()));
        }
    }
    change.check().map(|()| change)
}

fn result(entry: &EntryData, (code, message): (i16, Option<StrBytes>)) -> EntryResult {
    let entity = entry.entity.iter().map(|part| {
        EntityData::default().with_entity_type(part.entity_type.clone()).with_entity_name(part.entity_name.clone())
    });
    EntryResult::default().with_error_code(code).with_error_message(message).with_entity(entity.collect())
}
