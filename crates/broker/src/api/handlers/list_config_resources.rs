//! ListConfigResources lists the resources that DescribeConfigs can be asked about.

use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{ListConfigResourcesRequest, ListConfigResourcesResponse};

use crate::api::admin::recent_snapshot;
use crate::api::configs::{BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP, TOPIC};
use crate::api::convert::text;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;

const TYPES: &[i8] = &[TOPIC, BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP];

pub struct ListConfigResources;

impl Api for ListConfigResources {
    type Request = ListConfigResourcesRequest;

    const VERSIONS: Versions = Versions::new(0, 1);
    const ACCESS: Access = Access::Cluster(Operation::DescribeConfigs);

    fn error_response(_: &ListConfigResourcesRequest, _: i16, error: &mut ApiError) -> ListConfigResourcesResponse {
        ListConfigResourcesResponse::default().with_error_code(error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: ListConfigResourcesRequest) -> ListConfigResourcesResponse {
        let response = ListConfigResourcesResponse::default();
        // Version 0 lists only the subscriptions to client metrics, of which there are none.
        if cx.version == 0 {
            return response;
        }
        let wanted = if request.resource_types.is_empty() { TYPES } else { &request.resource_types };
        if !wanted.iter().all(|kind| TYPES.contains(kind)) {
            return response.with_error_code(ResponseError::UnsupportedVersion.code());
        }
        let snapshot = recent_snapshot(cx.services).await;
        let image = &snapshot.image;
        // Kafka lists every name. Here a right on the cluster does not reveal the names that the ACLs hide.
        let permissions = cx.client.permissions(&snapshot);
        let is_visible = |resource: Resource<'_>| {
            [Operation::Describe, Operation::DescribeConfigs].into_iter().any(|it| permissions.allows(it, resource))
        };
        let names = |kind| -> Vec<String> {
            match kind {
                TOPIC => {
                    let visible = image.topic_ids.keys().filter(|name| is_visible(Resource::Topic(name)));
                    visible.map(ToString::to_string).collect()
                }
                BROKER | BROKER_LOGGER => {
                    let reachable = image.brokers.values().filter(|broker| cx.client.address_of(broker).is_some());
                    reachable.map(|broker| broker.id.to_string()).collect()
                }
                GROUP => image.group_settings.keys().filter(|id| is_visible(Resource::Group(id))).cloned().collect(),
                _ => Vec::new(),
            }
        };
        let resources = TYPES.iter().filter(|kind| wanted.contains(kind)).flat_map(|&kind| {
            let resource =
                move |name| ConfigResource::default().with_resource_type(kind).with_resource_name(text(name));
            names(kind).into_iter().map(resource)
        });
        response.with_config_resources(resources.collect())
    }
}
