//! DescribeCluster lists the live brokers, and on request the fenced ones too.

use highwater_metadata::BrokerState;
use highwater_metadata::access::Resource;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{DescribeClusterRequest, DescribeClusterResponse};

use crate::api::admin::admin_broker;
use crate::api::convert::{OPERATIONS_NOT_ASKED, text};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;

const BROKER_ENDPOINTS: i8 = 1;
const CONTROLLER_ENDPOINTS: i8 = 2;

pub struct DescribeCluster;

impl Api for DescribeCluster {
    type Request = DescribeClusterRequest;

    const VERSIONS: Versions = Versions::new(0, 2);
    const ACCESS: Access =
        Access::PerResource("Nothing for the brokers, and Describe on the cluster for the authorized operations");

    fn error_response(_: &DescribeClusterRequest, _: i16, error: &mut ApiError) -> DescribeClusterResponse {
        DescribeClusterResponse::default().with_error_code(error.code).with_error_message(error.message())
    }

    async fn handle(cx: &RequestContext<'_>, request: DescribeClusterRequest) -> DescribeClusterResponse {
        let refusal = |error: ResponseError, message: &str| {
            DescribeClusterResponse::default().with_error_code(error.code()).with_error_message(Some(text(message)))
        };
        match request.endpoint_type {
            BROKER_ENDPOINTS => {}
            CONTROLLER_ENDPOINTS => {
                return refusal(
                    ResponseError::MismatchedEndpointType,
                    "this is a broker; use it as a bootstrap server",
                );
            }
            _ => return refusal(ResponseError::UnsupportedEndpointType, "there is no such type of endpoint"),
        }
        let snapshot = cx.services.snapshot();
        let brokers = snapshot.image.brokers.values().filter_map(|broker| {
            let is_fenced = broker.state == BrokerState::Fenced;
            let address = broker.profile.listeners.get(&*cx.client.listener);
            let address = address.filter(|_| !is_fenced || request.include_fenced_brokers)?;
            let described =
                DescribeClusterBroker::default().with_broker_id(broker.id.0.into()).with_is_fenced(is_fenced);
            let described = described.with_host(text(&*address.host)).with_port(address.port.into());
            Some(described.with_rack(broker.profile.rack.as_deref().map(text)))
        });
        let asked = request.include_cluster_authorized_operations;
        let operations =
            if asked { cx.client.permissions(&snapshot).operations(Resource::Cluster) } else { OPERATIONS_NOT_ASKED };
        DescribeClusterResponse::default()
            .with_error_message(None)
            .with_cluster_id(text(snapshot.image.cluster_id.as_deref().unwrap_or_default()))
            .with_controller_id(admin_broker(cx, &snapshot).0.into())
            .with_brokers(brokers.collect())
            .with_cluster_authorized_operations(operations)
    }
}
