//! AddRaftVoter makes a running controller a voter.

use std::net::IpAddr;

use highwater_metadata::Address;
use highwater_metadata::access::Operation;
use highwater_metadata::display::Excerpt;
use highwater_metadata::protocol::VoterChange;
use kafka_protocol::messages::add_raft_voter_request::Listener;
use kafka_protocol::messages::{AddRaftVoterRequest, AddRaftVoterResponse};

use crate::api::admin::{invalid_request, status};
use crate::api::convert::millis;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;
use crate::api::voters::{change_voters, storage_id, voter_id};
use crate::error::AdminError;

const LONGEST_HOST_NAME: usize = 253;

pub struct AddRaftVoter;

impl Api for AddRaftVoter {
    type Request = AddRaftVoterRequest;

    /// Version 1 is for controllers that add themselves, which do not speak Kafka's protocol here.
    const VERSIONS: Versions = Versions::new(0, 0);
    const ACCESS: Access = Access::Cluster(Operation::Alter);

    fn error_response(_: &AddRaftVoterRequest, _: i16, error: &mut ApiError) -> AddRaftVoterResponse {
        AddRaftVoterResponse::default().with_error_code(error.code).with_error_message(error.message())
    }

    async fn handle(cx: &RequestContext<'_>, request: AddRaftVoterRequest) -> AddRaftVoterResponse {
        let outcome = async {
            let change = VoterChange::Add {
                id: voter_id(request.voter_id)?,
                address: address(&request.listeners, cx.services.config.controller_listener.as_deref())?,
                storage: storage_id(request.voter_directory_id),
            };
            change_voters(cx.services, request.cluster_id.as_deref(), change, millis(request.timeout_ms)).await
        };
        let (code, message) = status(outcome.await);
        AddRaftVoterResponse::default().with_error_code(code).with_error_message(message)
    }
}

/// Returns the only listener's address, or else that of the listener on which brokers reach the controllers.
fn address(listeners: &[Listener], name: Option<&str>) -> Result<Address, AdminError> {
    let name = name.unwrap_or("CONTROLLER");
    let listener = listeners.iter().find(|listener| listeners.len() == 1 || listener.name.eq_ignore_ascii_case(name));
    let listener = listener.ok_or_else(|| invalid_request(format!("the request has no listener called {name}")))?;
    let host = listener.host.as_str();
    let is_name = (1..=LONGEST_HOST_NAME).contains(&host.len())
        && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    if listener.port == 0 || !host.parse::<IpAddr>().map_or(is_name, |address| !address.is_unspecified()) {
        let message = format!("other nodes cannot dial host \"{}\" at port {}", Excerpt(host), listener.port);
        return Err(invalid_request(message));
    }
    Ok(Address { host: host.to_owned(), port: listener.port })
}
