//! Finds the voters from the addresses of controllers, as `controller.quorum.bootstrap.servers` gives them.
//!
//! A running controller tells anyone the voters. Before the first has started, each controller tells only its own id,
//! and the voters are those at all of the addresses.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use highwater_env::Env;
use highwater_env::directory::DataDirectory;
use highwater_env::net::Listener;
use highwater_env::versioned::{read_versioned, write_versioned};
use highwater_metadata::settings::Settings;
use highwater_metadata::{Address, NodeId, Voters};
use highwater_rpc::backoff::Backoff;
use highwater_rpc::controller::v1::discovery_client::DiscoveryClient;
use highwater_rpc::controller::v1::discovery_server::{Discovery, DiscoveryServer};
use highwater_rpc::controller::v1::{DescribeVotersRequest, DescribeVotersResponse};
use highwater_rpc::whole_messages::whole_messages;
use highwater_rpc::{channel, server};
use highwater_security::{Credentials, ListenerSecurity};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tonic::body::Body;
use tonic::codegen::http;
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tower::ServiceExt;

use crate::context::Context;
use crate::listener::Acceptor;

/// Holds the bootstrap servers and the voters that were found there, so that a restart needs no other controller.
const VOTERS_FILE: &str = "voters.json";
const VOTERS_FILE_VERSION: u32 = 1;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_BACKOFF: Backoff = Backoff::gradual(Duration::from_millis(10), Duration::from_millis(500));
const WARN_AFTER: Duration = Duration::from_secs(3);
const MAX_STREAMS: u32 = 4;
const MAX_REQUEST_BYTES: usize = 1024;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DiscoveryError {
    #[error(
        "the controllers at {0} and {1} are both node {2}; give each its own node.id, and list each once in \
         controller.quorum.bootstrap.servers"
    )]
    SameId(Address, Address, NodeId),
    #[error(
        "this controller, node {0}, is not among the voters that controller.quorum.bootstrap.servers leads to, and a \
         voter cannot be added later; list every controller there on all of them, or set process.roles=broker"
    )]
    NotAVoter(NodeId),
    #[error("node {0} is one of the controllers; give this broker another node.id")]
    BrokerIsVoter(NodeId),
}

pub(crate) struct DiscoveryService {
    pub id: NodeId,
    pub voters: Option<Voters>,
}

/// What a controller needs in order to ask the others, and to answer them meanwhile.
pub struct VoterSearch<'a> {
    pub directory: &'a Arc<DataDirectory>,
    pub settings: &'a Arc<Settings>,
    pub listener: &'a mut Box<dyn Listener>,
    pub guard: &'a Arc<ListenerSecurity>,
    pub credentials: &'a Credentials,
}

struct Answer {
    address: Address,
    id: NodeId,
    voters: Option<Voters>,
}

/// Asks each of `servers` once. Returns the voters if a running controller has told them.
pub async fn ask_for_voters(env: &Env, servers: &[Address], credentials: &Credentials) -> Option<Voters> {
    told_voters(servers, &ask_all(env, servers, credentials).await)
}

/// Waits until one of `servers` tells the voters to the broker `id`.
pub async fn discover_as_broker(
    env: &Env,
    id: NodeId,
    servers: &[Address],
    credentials: &Credentials,
) -> Result<Voters, DiscoveryError> {
    let voters = poll(env, servers, credentials, "one of", |answers| Ok(told_voters(servers, answers))).await?;
    if voters.contains_key(&id) { Err(DiscoveryError::BrokerIsVoter(id)) } else { Ok(voters) }
}

/// Returns a controller's voters. The first time, that waits for a running controller or for all of `servers`.
pub async fn discover_as_controller(search: VoterSearch<'_>, servers: &[Address]) -> Result<Voters, DiscoveryError> {
    let VoterSearch { directory, settings, listener, guard, credentials } = search;
    let env = Env::new(directory.host().clone(), Handle::current());
    let id = directory.node_id();
    let path = directory.path().join(VOTERS_FILE);
    let (fs, file) = (env.fs.clone(), path.clone());
    let stored = env.blocking(move || read_versioned::<(Vec<Address>, Voters)>(&*fs, &file, VOTERS_FILE_VERSION)).await;
    // If the file is damaged, the others are asked again. The Raft log refuses any other voters than its own.
    if let Ok(Some((asked, voters))) = stored
        && asked == servers
    {
        return Ok(voters);
    }

    let folder = directory.path().to_owned();
    let context =
        Context::new(env.clone(), directory.clone(), settings.clone(), Voters::new(), credentials.clone(), folder);
    let (admitted, incoming) = mpsc::channel(1);
    let acceptor = Acceptor::new(Arc::new(context), guard.clone(), admitted);
    let routes = Routes::new(DiscoveryServer::new(DiscoveryService { id, voters: None })).prepare();
    let service = ServiceExt::<http::Request<Body>>::map_request(routes, |it| whole_messages(it, MAX_REQUEST_BYTES));
    let server = server::serve(server::Service::new(service), MAX_STREAMS, incoming);
    let decide = |answers: &[Answer]| match told_voters(servers, answers) {
        None => founding_voters(servers, answers),
        told => Ok(told),
    };
    let voters = tokio::select! {
        voters = poll(&env, servers, credentials, "all of", decide) => voters,
        (_, never) = async { tokio::join!(server, acceptor.run(listener)) } => match never {},
    };
    acceptor.close();
    let voters = voters?;
    if !voters.contains_key(&id) {
        return Err(DiscoveryError::NotAVoter(id));
    }
    let (fs, file, contents) = (env.fs.clone(), path.clone(), (servers.to_vec(), voters.clone()));
    if let Err(error) = env.blocking(move || write_versioned(&*fs, &file, VOTERS_FILE_VERSION, &contents)).await {
        tracing::warn!("cannot write {}: {error}; the next start asks the other controllers again", path.display());
    }
    Ok(voters)
}

#[tonic::async_trait]
impl Discovery for DiscoveryService {
    async fn describe_voters(
        &self,
        _: Request<DescribeVotersRequest>,
    ) -> Result<Response<DescribeVotersResponse>, Status> {
        let voters = self.voters.as_ref().map(serde_json::to_vec).transpose();
        let voters = voters.map_err(|error| Status::internal(error.to_string()))?;
        Ok(Response::new(DescribeVotersResponse { voter: self.id.0, voters: voters.map(Into::into) }))
    }
}

async fn poll(
    env: &Env,
    servers: &[Address],
    credentials: &Credentials,
    needed: &str,
    decide: impl Fn(&[Answer]) -> Result<Option<Voters>, DiscoveryError>,
) -> Result<Voters, DiscoveryError> {
    let mut backoff = RETRY_BACKOFF;
    let mut warn_at = Some(Instant::now() + WARN_AFTER);
    let mut answers: Vec<Answer> = Vec::new();
    loop {
        // The servers need not all answer in the same round.
        let latest = ask_all(env, servers, credentials).await;
        answers.retain(|earlier| latest.iter().all(|answer| answer.address != earlier.address));
        answers.extend(latest);
        if let Some(voters) = decide(&answers)? {
            return Ok(voters);
        }
        if warn_at.take_if(|at| *at <= Instant::now()).is_some() {
            let servers = Vec::from_iter(servers.iter().map(Address::to_string)).join(", ");
            tracing::warn!("waiting to learn who the voters are; {needed} {servers} must be running and reachable");
        }
        sleep(backoff.next_delay()).await;
    }
}

async fn ask_all(env: &Env, servers: &[Address], credentials: &Credentials) -> Vec<Answer> {
    let questions = servers.iter().map(|address| timeout(ANSWER_TIMEOUT, ask(env, address, credentials)));
    join_all(questions).await.into_iter().flatten().flatten().collect()
}

async fn ask(env: &Env, address: &Address, credentials: &Credentials) -> Option<Answer> {
    let mut client = DiscoveryClient::new(channel::connect(&env.host, address, credentials).await.ok()?);
    let response = client.describe_voters(DescribeVotersRequest {}).await.ok()?.into_inner();
    let voters = response.voters.map(|json| serde_json::from_slice(&json)).transpose().ok()?;
    Some(Answer { address: address.clone(), id: NodeId(response.voter), voters })
}

/// Returns the voters that a running controller has told.
fn told_voters(servers: &[Address], answers: &[Answer]) -> Option<Voters> {
    // With fewer voters than servers, each server may be a quorum of its own. All nodes must then choose the same one.
    let mut voters = answers.iter().find_map(|answer| {
        answer.voters.clone().filter(|voters| voters.len() >= servers.len() || answer.address == servers[0])
    })?;
    for answer in answers {
        // A controller may know itself only by an address that means nothing on another machine.
        if let Some(address) = voters.get_mut(&answer.id).filter(|address| address.is_loopback()) {
            *address = answer.address.clone();
        }
    }
    Some(voters)
}

/// Returns the voters of a new quorum, once every server has told its id.
fn founding_voters(servers: &[Address], answers: &[Answer]) -> Result<Option<Voters>, DiscoveryError> {
    let mut voters = Voters::new();
    for Answer { address, id, .. } in answers.iter().filter(|answer| answer.voters.is_none()) {
        if let Some(other) = voters.insert(*id, address.clone()) {
            return Err(DiscoveryError::SameId(other, address.clone(), *id));
        }
    }
    Ok((voters.len() == servers.len()).then_some(voters))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(host: &str) -> Address {
        Address { host: host.to_owned(), port: 9093 }
    }

    fn voters(entries: &[(i32, &str)]) -> Voters {
        entries.iter().map(|&(id, host)| (NodeId(id), at(host))).collect()
    }

    fn answer(host: &str, id: i32, told: &[(i32, &str)]) -> Answer {
        Answer { address: at(host), id: NodeId(id), voters: (!told.is_empty()).then(|| voters(told)) }
    }

    #[test]
    fn a_new_quorum_needs_a_distinct_id_from_every_server() {
        let servers = [at("a"), at("b")];
        assert_eq!(founding_voters(&servers, &[answer("a", 1, &[])]), Ok(None));
        let all = [answer("a", 1, &[]), answer("b", 5, &[])];
        assert_eq!(founding_voters(&servers, &all), Ok(Some(voters(&[(1, "a"), (5, "b")]))));
        assert!(founding_voters(&servers, &[answer("a", 1, &[]), answer("b", 1, &[])]).is_err());
        assert_eq!(founding_voters(&servers, &[answer("a", 1, &[]), answer("b", 5, &[(5, "b")])]), Ok(None));
    }

    #[test]
    fn one_running_controller_tells_all_voters() {
        let told = told_voters(&[at("b")], &[answer("b", 2, &[(1, "a"), (2, "localhost"), (3, "c")])]);
        assert_eq!(told, Some(voters(&[(1, "a"), (2, "b"), (3, "c")])));
    }

    #[test]
    fn of_several_separate_quorums_only_the_first_is_joined() {
        let servers = [at("a"), at("b")];
        let alone = |host| answer(host, 1, &[(1, "localhost")]);
        assert_eq!(told_voters(&servers, &[alone("b")]), None);
        assert_eq!(told_voters(&servers, &[alone("a"), alone("b")]), Some(voters(&[(1, "a")])));
    }
}
