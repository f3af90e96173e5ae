//! IncrementalAlterConfigs changes single settings of a topic, a group, a broker or the cluster, and the levels of loggers.

use kafka_protocol::messages::{
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, incremental_alter_configs_response,
};

use crate::api::admin::status;
use crate::api::configs::{Alteration, alter};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_change_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;

pub struct IncrementalAlterConfigs;

impl Api for IncrementalAlterConfigs {
    type Request = IncrementalAlterConfigsRequest;

    const VERSIONS: Versions = Versions::new(0, 1);
    const ACCESS: Access =
        Access::PerResource("AlterConfigs on the topic or the group, or for a broker on the cluster");

    fn check_limits(cx: &RequestContext<'_>, request: &IncrementalAlterConfigsRequest) -> Result<(), AdminError> {
        check_change_count(cx, request.resources.len(), "resources")
    }

    fn error_response(
        request: &IncrementalAlterConfigsRequest,
        _: i16,
        error: &mut ApiError,
    ) -> IncrementalAlterConfigsResponse {
        let resources = request.resources.iter().map(|it| {
            incremental_alter_configs_response::AlterConfigsResourceResponse::default()
                .with_resource_type(it.resource_type)
                .with_resource_name(it.resource_name.clone())
                .with_error_code(error.code)
                .with_error_message(error.message())
        });
        IncrementalAlterConfigsResponse::default().with_responses(resources.collect())
    }

    async fn handle(
        cx: &RequestContext<'_>,
        request: IncrementalAlterConfigsRequest,
    ) -> IncrementalAlterConfigsResponse {
        let alterations = request.resources.into_iter().map(|resource| Alteration {
            kind: resource.resource_type,
            name: resource.resource_name,
            operations: resource.configs.into_iter().map(|it| (it.name, it.config_operation, it.value)).collect(),
        });
        let outcomes = alter(cx, alterations.collect(), false, request.validate_only).await;
        let responses = outcomes.into_iter().map(|(alteration, outcome)| {
            let (code, message) = status(outcome);
            incremental_alter_configs_response::AlterConfigsResourceResponse::default()
                .with_error_code(code)
                .with_error_message(message)
                .with_resource_type(alteration.kind)
                .with_resource_name(alteration.name)
        });
        IncrementalAlterConfigsResponse::default().with_responses(responses.collect())
    }
}
