//! RemoveRaftVoter takes a controller out of the voters, whether it is running or not.

use highwater_metadata::access::Operation;
use highwater_metadata::protocol::VoterChange;
use kafka_protocol::messages::{RemoveRaftVoterRequest, RemoveRaftVoterResponse};

use crate::api::admin::{TIMEOUT, status};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;
use crate::api::voters::{change_voters, storage_id, voter_id};

pub struct RemoveRaftVoter;

impl Api for RemoveRaftVoter {
    type Request = RemoveRaftVoterRequest;

    const VERSIONS: Versions = Versions::new(0, 0);
    const ACCESS: Access = Access::Cluster(Operation::Alter);

    fn error_response(_: &RemoveRaftVoterRequest, _: i16, error: &mut ApiError) -> RemoveRaftVoterResponse {
        RemoveRaftVoterResponse::default().with_error_code(error.code).with_error_message(error.message())
    }

    async fn handle(cx: &RequestContext<'_>, request: RemoveRaftVoterRequest) -> RemoveRaftVoterResponse {
        let outcome = async {
            let change = VoterChange::Remove {
                id: voter_id(request.voter_id)?,
                storage: storage_id(request.voter_directory_id),
            };
            change_voters(cx.services, request.cluster_id.as_deref(), change, TIMEOUT).await
        };
        let (code, message) = status(outcome.await);
        RemoveRaftVoterResponse::default().with_error_code(code).with_error_message(message)
    }
}
