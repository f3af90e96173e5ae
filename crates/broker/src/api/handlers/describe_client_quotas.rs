//! DescribeClientQuotas lists the quotas whose entity matches a filter.

use std::collections::BTreeMap;

use highwater_metadata::access::Operation;
use highwater_metadata::display::Excerpt;
use highwater_metadata::quota::{EntityName, QuotaEntity, QuotaValues};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_client_quotas_response::{EntityData, EntryData, ValueData};
use kafka_protocol::messages::{DescribeClientQuotasRequest, DescribeClientQuotasResponse};

use crate::api::admin::{invalid_request, recent_snapshot};
use crate::api::convert::text;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;
use crate::error::AdminError;

const MATCH_EXACT: i8 = 0;
const MATCH_DEFAULT: i8 = 1;
const MATCH_ANY: i8 = 2;
/// No quota has this type, so a filter for it matches nothing.
const IP: &str = "ip";

pub struct DescribeClientQuotas;

/// The types that an entity must have, each with its name unless any will do.
type Filter<'a> = BTreeMap<&'a str, Option<EntityName>>;

impl Api for DescribeClientQuotas {
    type Request = DescribeClientQuotasRequest;

    const VERSIONS: Versions = Versions::new(0, 1);
    const ACCESS: Access = Access::Cluster(Operation::DescribeConfigs);

    fn error_response(_: &DescribeClientQuotasRequest, _: i16, error: &mut ApiError) -> DescribeClientQuotasResponse {
        let response = DescribeClientQuotasResponse::default().with_entries(None);
        response.with_error_code(error.code).with_error_message(error.message())
    }

    async fn handle(cx: &RequestContext<'_>, request: DescribeClientQuotasRequest) -> DescribeClientQuotasResponse {
        let filter = match parse(&request) {
            Ok(filter) => filter,
            Err(error) => return Self::error_response(&request, cx.version, &mut error.into()),
        };
        let is_match = |entity: &QuotaEntity| {
            let is_wanted = |(entity_type, name): &(&str, &EntityName)| {
                filter.get(entity_type).is_some_and(|wanted| wanted.as_ref().is_none_or(|wanted| wanted == *name))
            };
            entity.parts().filter(is_wanted).count() == filter.len()
                && (!request.strict || entity.parts().count() == filter.len())
        };
        let snapshot = recent_snapshot(cx.services).await;
        let entries = snapshot.image.quotas.iter().filter(|(entity, _)| is_match(entity)).map(describe);
        DescribeClientQuotasResponse::default().with_error_message(None).with_entries(Some(entries.collect()))
    }
}

fn parse(request: &DescribeClientQuotasRequest) -> Result<Filter<'_>, AdminError> {
    let mut filter = Filter::new();
    for component in &request.components {
        let entity_type = component.entity_type.as_str();
        if ![QuotaEntity::USER, QuotaEntity::CLIENT_ID, IP].contains(&entity_type) {
            let error =
                if entity_type.is_empty() { ResponseError::InvalidRequest } else { ResponseError::UnsupportedVersion };
            let message = format!("there is no entity type \"{}\"; use user or client-id", Excerpt(entity_type));
            return Err(AdminError::new(error, message));
        }
        let name = match (component.match_type, component._match.as_deref()) {
            (MATCH_EXACT, name @ Some(_)) | (MATCH_DEFAULT, name @ None) => Some(name.into()),
            (MATCH_ANY, None) => None,
            _ => return Err(invalid_request("the match type must be 0 with a name, or 1 or 2 without one")),
        };
        if filter.insert(entity_type, name).is_some() {
            return Err(invalid_request(format!("the filter has {entity_type} more than once")));
        }
    }
    if filter.contains_key(IP) && filter.len() > 1 {
        return Err(invalid_request("a filter for ip cannot also have a user or a client-id"));
    }
    Ok(filter)
}

fn describe((entity, values): (&QuotaEntity, &QuotaValues)) -> EntryData {
    let entity = entity.parts().map(|(entity_type, name)| {
        EntityData::default().with_entity_type(text(entity_type)).with_entity_name(name.as_str().map(text))
    });
    let values = values.iter().map(|(kind, value)| ValueData::default().with_key(text(kind.name())).with_value(*value));
    EntryData::default().with_entity(entity.collect()).with_values(values.collect())
}
