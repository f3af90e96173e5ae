//! DescribeConfigs returns the settings of topics, groups and brokers, and the levels of loggers.

use std::collections::HashSet;

use highwater_metadata::access::{self, Operation};
use highwater_metadata::settings::{Description, Source};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};
use kafka_protocol::protocol::StrBytes;
use tokio::task::yield_now;

use crate::api::admin::{distinct, status};
use crate::api::catch_up::SHORT_CATCH_UP;
use crate::api::configs::{BROKER, GROUP, TOPIC, describe};
use crate::api::convert::text;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_name_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;

/// The memory that one description may take while it is built. That is enough for about 10,000 topics.
const MAX_DESCRIPTION_BYTES: usize = 64 << 20;
/// Other connections get a turn after this many resources.
const RESOURCES_PER_TURN: usize = 16;

pub struct DescribeConfigs;

impl Api for DescribeConfigs {
    type Request = DescribeConfigsRequest;

    const VERSIONS: Versions = Versions::new(0, 4);
    const ACCESS: Access =
        Access::PerResource("DescribeConfigs on the topic or the group, or for a broker on the cluster");

    fn check_limits(_: &RequestContext<'_>, request: &DescribeConfigsRequest) -> Result<(), AdminError> {
        check_name_count(request.resources.len(), "resources")
    }

    fn error_response(request: &DescribeConfigsRequest, _: i16, error: &mut ApiError) -> DescribeConfigsResponse {
        let resources = request.resources.iter().map(|it| {
            DescribeConfigsResult::default()
                .with_resource_type(it.resource_type)
                .with_resource_name(it.resource_name.clone())
                .with_error_code(error.code)
                .with_error_message(error.message())
        });
        DescribeConfigsResponse::default().with_results(resources.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
        // A resource that is named twice is answered once.
        let resources = distinct(&request.resources, |it| (it.resource_type, it.resource_name.clone()));
        let is_unknown = |name: &str| cx.services.snapshot().image.topic_named(name).is_none();
        let may_ask = |name: &str| {
            cx.client
                .permissions(&cx.services.snapshot())
                .allows(Operation::DescribeConfigs, access::Resource::Topic(name))
        };
        // A broker's or a group's settings may just have been changed through another broker.
        let may_be_stale = request.resources.iter().any(|it| match it.resource_type {
            TOPIC => may_ask(&it.resource_name) && is_unknown(&it.resource_name),
            kind => kind == BROKER || kind == GROUP,
        });
        if may_be_stale {
            cx.catch_up(SHORT_CATCH_UP).await;
        }
        let _alone =
            if resources.len() > RESOURCES_PER_TURN { Some(cx.services.long_description.lock().await) } else { None };
        let mut results = Vec::new();
        let mut bytes = 0;
        for (resource, _) in resources {
            if !results.is_empty() && results.len() % RESOURCES_PER_TURN == 0 {
                yield_now().await;
            }
            let wanted: HashSet<_> = resource.configuration_keys.iter().flatten().map(StrBytes::as_str).collect();
            let found = if bytes < MAX_DESCRIPTION_BYTES {
                describe(cx, resource.resource_type, &resource.resource_name)
            } else {
                let message = "the response is full; ask for fewer resources or settings at a time";
                Err(AdminError::new(ResponseError::PolicyViolation, message))
            };
            let settings = found.iter().flatten().filter(|setting| wanted.is_empty() || wanted.contains(setting.name));
            let configs: Vec<_> = settings.map(|setting| to_wire(setting, &request, cx.version)).collect();
            bytes += configs.iter().map(memory).sum::<usize>();
            let (code, message) = status(found.map(drop));
            let result = DescribeConfigsResult::default()
                .with_error_code(code)
                .with_error_message(message)
                .with_resource_type(resource.resource_type)
                .with_resource_name(resource.resource_name.clone());
            results.push(result.with_configs(configs));
        }
        DescribeConfigsResponse::default().with_results(results)
    }
}

fn to_wire(setting: &Description, request: &DescribeConfigsRequest, version: i16) -> DescribeConfigsResourceResult {
    // Version 0 has `is_default` in the place of the source.
    let source = if version == 0 { (setting.source == Source::Default).into() } else { setting.source as i8 };
    let synonyms = setting.synonyms.iter().filter(|_| request.include_synonyms).map(|synonym| {
        DescribeConfigsSynonym::default()
            .with_name(StrBytes::from_static_str(synonym.name))
            .with_value(synonym.value.as_deref().map(text))
            .with_source(synonym.source as i8)
    });
    DescribeConfigsResourceResult::default()
        .with_name(StrBytes::from_static_str(setting.name))
        .with_value(setting.value.as_deref().map(text))
        .with_read_only(setting.read_only)
        .with_config_source(source)
        .with_is_sensitive(setting.secret)
        .with_synonyms(synonyms.collect())
        .with_config_type(setting.kind.code())
        .with_documentation(request.include_documentation.then(|| StrBytes::from_static_str(setting.documentation)))
}

/// Estimates the memory of one config in a response: its size before or after encoding, whichever is larger.
fn memory(setting: &DescribeConfigsResourceResult) -> usize {
    let length = |text: &Option<StrBytes>| text.as_ref().map_or(0, |text| text.len());
    let synonyms = setting.synonyms.iter().map(|synonym| size_of_val(synonym) + length(&synonym.value));
    size_of_val(setting) + length(&setting.value) + length(&setting.documentation) + synonyms.sum::<usize>()
}
