//! The controllers' Raft quorum, and changes of its voters.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use kafka_protocol::messages::add_raft_voter_request::Listener;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::describe_quorum_response::ReplicaState;
use kafka_protocol::messages::{AddRaftVoterRequest, DescribeQuorumRequest, RemoveRaftVoterRequest};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::{Admin, only};
use crate::error::{Error, ErrorCode, check, check_explained};
use crate::metadata::known;
use crate::partition::topic_name;

/// The controllers' Raft quorum.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QuorumDescription {
    /// The active controller.
    pub leader: Option<i32>,
    /// The Raft term.
    pub epoch: i32,
    /// How much of the metadata log is committed.
    pub high_watermark: i64,
    /// The controllers.
    pub voters: Vec<Voter>,
    /// The brokers and controllers that have no vote.
    pub observers: Vec<Voter>,
}

/// One controller, or one observer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Voter {
    /// Its `node.id`.
    pub id: i32,
    /// How much of the metadata log it has, if the leader knows.
    pub log_end: Option<i64>,
    /// When the leader last heard from it, in milliseconds since 1970.
    pub last_heard: Option<i64>,
    /// The id of its directory as Kafka's tools write it, if the leader knows.
    pub directory_id: Option<String>,
    /// A voter's `HOST:PORT`.
    pub address: Option<String>,
    /// The name of the listener at that address.
    pub listener: Option<String>,
}

impl Admin {
    /// Describes the controllers.
    pub async fn describe_quorum(&self) -> Result<QuorumDescription, Error> {
        const SUBJECT: &str = "the controller quorum";
        let log = TopicData::default()
            .with_topic_name(topic_name("__cluster_metadata"))
            .with_partitions(vec![PartitionData::default()]);
        let request = DescribeQuorumRequest::default().with_topics(vec![log]);
        self.ask_controller("describing the quorum", &request, |response| {
            check_explained(response.error_code, &response.error_message, SUBJECT)?;
            let log = only(only(response.topics, SUBJECT)?.partitions, SUBJECT)?;
            check(log.error_code, SUBJECT)?;
            let listener = |id| response.nodes.iter().find(|node| node.node_id == id)?.listeners.first();
            let describe = |voter: &ReplicaState| Voter {
                directory_id: Some(voter.replica_directory_id)
                    .filter(|id| !id.is_nil())
                    .map(|id| URL_SAFE_NO_PAD.encode(id)),
                address: listener(voter.replica_id).map(|it| join_address(&it.host, it.port)),
                listener: listener(voter.replica_id).map(|it| it.name.to_string()),
                id: voter.replica_id.0,
                log_end: known(voter.log_end_offset),
                last_heard: known(voter.last_fetch_timestamp),
            };
            Ok(QuorumDescription {
                leader: known(log.leader_id.0),
                epoch: log.leader_epoch,
                high_watermark: log.high_watermark,
                voters: log.current_voters.iter().map(describe).collect(),
                observers: log.observers.iter().map(describe).collect(),
            })
        })
        .await
    }

    /// Makes the controller that runs at `address`, a `HOST:PORT`, a voter. This returns once it has the whole log and
    /// the change is committed. With a `directory_id`, the controller must have that directory.
    pub async fn add_controller(&self, id: i32, address: &str, directory_id: Option<&str>) -> Result<(), Error> {
        let subject = format!("controller {id}");
        let (host, port) =
            split_address(address).ok_or_else(|| invalid(&subject, format!("{address:?} is not HOST:PORT")))?;
        let directory_id = parse_directory_id(&subject, directory_id)?;
        let before = self.describe_quorum().await?;
        let name = before.voters.iter().find_map(|voter| voter.listener.clone()).unwrap_or_default();
        let listener =
            Listener::default().with_name(name.into()).with_host(StrBytes::from(host.to_owned())).with_port(port);
        let request = AddRaftVoterRequest::default()
            .with_cluster_id(None)
            .with_timeout_ms(self.controller_timeout())
            .with_voter_id(id)
            .with_voter_directory_id(directory_id)
            .with_listeners(vec![listener]);
        let outcome = self.ask_controller("adding a controller", &request, |response| {
            check_explained(response.error_code, &response.error_message, &subject)
        });
        match outcome.await {
            // The answer to an earlier attempt was lost.
            Err(error) if error.code() == Some(ErrorCode::DUPLICATE_VOTER) && !before.has_voter(id) => Ok(()),
            outcome => outcome,
        }
    }

    /// Takes a controller out of the voters, whether it is running or not. With a `directory_id`, the controller must
    /// not be known to have another directory.
    pub async fn remove_controller(&self, id: i32, directory_id: Option<&str>) -> Result<(), Error> {
        let subject = format!("controller {id}");
        let request = RemoveRaftVoterRequest::default()
            .with_cluster_id(None)
            .with_voter_id(id)
            .with_voter_directory_id(parse_directory_id(&subject, directory_id)?);
        let before = self.describe_quorum().await?;
        let outcome = self.ask_controller("removing a controller", &request, |response| {
            check_explained(response.error_code, &response.error_message, &subject)
        });
        match outcome.await {
            // The answer to an earlier attempt may have been lost.
            Err(error) if error.code() == Some(ErrorCode::VOTER_NOT_FOUND) && before.has_voter(id) => {
                if self.describe_quorum().await?.has_voter(id) { Err(error) } else { Ok(()) }
            }
            outcome => outcome,
        }
    }
}

impl QuorumDescription {
    fn has_voter(&self, id: i32) -> bool {
        self.voters.iter().any(|voter| voter.id == id)
    }
}

fn split_address(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.trim().rsplit_once(':')?;
    let unbracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    Some((unbracketed.unwrap_or(host), port.parse().ok()?))
}

fn join_address(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

fn parse_directory_id(subject: &str, text: Option<&str>) -> Result<Uuid, Error> {
    let Some(text) = text else { return Ok(Uuid::nil()) };
    let id = URL_SAFE_NO_PAD.decode(text).ok().and_then(|bytes| Uuid::from_slice(&bytes).ok());
    id.ok_or_else(|| invalid(subject, format!("{text:?} is not a directory id, which has 22 characters")))
}

fn invalid(subject: &str, message: String) -> Error {
    Error::Refused { code: ErrorCode::INVALID_REQUEST, subject: subject.to_owned(), message: Some(message) }
}
