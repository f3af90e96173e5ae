//! AlterConfigs replaces all the settings of a topic, a group or a broker, or all the cluster-wide defaults.

use kafka_protocol::messages::{AlterConfigsRequest, AlterConfigsResponse, alter_configs_response};

use crate::api::admin::status;
use crate::api::configs::{Alteration, SET, alter};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_change_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;

pub struct AlterConfigs;

impl Api for AlterConfigs {
    type Request = AlterConfigsRequest;

    const VERSIONS: Versions = Versions::new(0, 2);
    const ACCESS: Access =
        Access::PerResource("AlterConfigs on the topic or the group, or for a broker on the cluster");

    fn check_limits(cx: &RequestContext<'_>, request: &AlterConfigsRequest) -> Result<(), AdminError> {
        check_change_count(cx, request.resources.len(), "resources")
    }

    fn error_response(request: &AlterConfigsRequest, _: i16, error: &mut ApiError) -> AlterConfigsResponse {
        let resources = request.resources.iter().map(|it| {
            alter_configs_response::AlterConfigsResourceResponse::default()
                .with_resource_type(it.resource_type)
                .with_resource_name(it.resource_name.clone())
                .with_error_code(error.code)
                .with_error_message(error.message())
        });
        AlterConfigsResponse::default().with_responses(resources.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: AlterConfigsRequest) -> AlterConfigsResponse {
        let alterations = request.resources.into_iter().map(|resource| Alteration {
            kind: resource.resource_type,
            name: resource.resource_name,
            operations: resource.configs.into_iter().map(|config| (config.name, SET, config.value)).collect(),
        });
        let outcomes = alter(cx, alterations.collect(), true, request.validate_only).await;
        let responses = outcomes.into_iter().map(|(alteration, outcome)| {
            let (code, message) = status(outcome);
            alter_configs_response::AlterConfigsResourceResponse::default()
                .with_error_code(code)
                .with_error_message(message)
                .with_resource_type(alteration.kind)
                .with_resource_name(alteration.name)
        });
        AlterConfigsResponse::default().with_responses(responses.collect())
    }
}
