//! UnregisterBroker makes the cluster forget a broker. Unlike Kafka, it refuses one that runs or holds replicas.

use highwater_metadata::NodeId;
use highwater_metadata::access::Operation;
use highwater_metadata::protocol::AdminRequest;
use kafka_protocol::messages::{UnregisterBrokerRequest, UnregisterBrokerResponse};

use crate::api::admin::{AdminOperation, TIMEOUT, status};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::moves::check_level;
use crate::api::request::RequestContext;

pub struct UnregisterBroker;

impl Api for UnregisterBroker {
    type Request = UnregisterBrokerRequest;

    const VERSIONS: Versions = Versions::new(0, 0);
    const ACCESS: Access = Access::Cluster(Operation::Alter);

    fn error_response(_: &UnregisterBrokerRequest, _: i16, error: &mut ApiError) -> UnregisterBrokerResponse {
        UnregisterBrokerResponse::default().with_error_code(error.code).with_error_message(error.message())
    }

    async fn handle(cx: &RequestContext<'_>, request: UnregisterBrokerRequest) -> UnregisterBrokerResponse {
        let admin = AdminOperation::begin(cx.services, TIMEOUT).await;
        let id = admin.image().and_then(check_level).map(|()| NodeId(request.broker_id.0));
        let mut outcomes = admin
            .decide(
                vec![id],
                false,
                |ids| AdminRequest::UnregisterBroker(ids[0]),
                |id, before, after| before.brokers.contains_key(id) && !after.brokers.contains_key(id),
            )
            .await;
        let (code, message) = status(outcomes.remove(0));
        UnregisterBrokerResponse::default().with_error_code(code).with_error_message(message)
    }
}
