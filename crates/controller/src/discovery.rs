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
use highwater_metadata::{Address, Json, NodeId, VoterSet, Voters};
use highwater_rpc::backoff::Backoff;
use highwater_rpc::controller::v1::discovery_server::{Discovery, DiscoveryServer};
use highwater_rpc::controller::v1::{DescribeVotersRequest, DescribeVotersResponse, Identity};
use highwater_rpc::known_voters::{KnownVoters, describe_voters};
use highwater_rpc::whole_messages::whole_messages;
use highwater_rpc::{json, server};
use highwater_security::{Credentials, ListenerSecurity};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tonic::body::Body;
use tonic::codegen::http;
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tower::ServiceExt;

use crate::context::Context;
use crate::listener::Acceptor;
use crate::observer;

/// Holds the bootstrap servers and the voters that were found there, so that a restart needs no other controller.
const VOTERS_FILE: &str = "voters.json";
const VOTERS_FILE_VERSION: u32 = 1;
/// Holds the voters that `kafka-storage format` has named for a new cluster. With none, this controller forms no cluster.
const INITIAL_VOTERS_FILE: &str = "initial-voters.json";
const INITIAL_VOTERS_FILE_VERSION: u32 = 1;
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
    #[error("{0}; run kafka-storage format again, or remove the file")]
    InitialVoters(String),
    #[error("node {0} is one of the controllers; give this broker another node.id")]
    BrokerIsVoter(NodeId),
}

pub(crate) struct DiscoveryService {
    pub context: Arc<Context>,
}

/// What a controller needs in order to ask the others, and to answer them meanwhile.
pub struct VoterSearch<'a> {
    pub directory: &'a Arc<DataDirectory>,
    pub settings: &'a Arc<Settings>,
    pub listener: &'a mut Box<dyn Listener>,
    pub guard: &'a Arc<ListenerSecurity>,
    pub credentials: &'a Credentials,
    pub voters: &'a Arc<KnownVoters>,
}

struct Answer {
    address: Address,
    id: NodeId,
    identity: Option<Identity>,
    voters: Option<VoterSet>,
}

/// Asks each of `servers` once. Returns the voters if a running controller has told them.
pub async fn ask_for_voters(env: &Env, servers: &[Address], credentials: &Credentials) -> Option<Voters> {
    told_voters(servers, &ask_all(env, servers, credentials).await).map(|set| set.voters)
}

/// Waits until one of the bootstrap servers tells the voters to the broker `id`.
pub async fn discover_as_broker(
    env: &Env,
    id: NodeId,
    voters: &KnownVoters,
    credentials: &Credentials,
) -> Result<(), DiscoveryError> {
    let servers = &voters.config.bootstrap_servers;
    let set = poll(env, voters, credentials, "a voter", |answers| Ok(told_voters(servers, answers))).await?;
    if set.voters.contains_key(&id) {
        return Err(DiscoveryError::BrokerIsVoter(id));
    }
    voters.learn(set);
    Ok(())
}

/// Finds a controller's voters. The first time, that waits for a running controller or for all bootstrap servers.
pub async fn discover_as_controller(search: VoterSearch<'_>) -> Result<(), DiscoveryError> {
    let VoterSearch { directory, settings, listener, guard, credentials, voters: known } = search;
    let servers = &known.config.bootstrap_servers[..];
    let env = Env::new(directory.host().clone(), Handle::current());
    let id = directory.node_id();
    let path = directory.path().join(VOTERS_FILE);
    let (fs, file) = (env.fs.clone(), path.clone());
    let stored = env.blocking(move || read_versioned::<(Vec<Address>, Voters)>(&*fs, &file, VOTERS_FILE_VERSION)).await;
    // If the file is damaged, the others are asked again.
    if let Ok(Some((asked, voters))) = stored
        && asked == servers
    {
        known.learn(VoterSet { version: None, voters });
        return Ok(());
    }

    let (fs, file) = (env.fs.clone(), directory.path().join(INITIAL_VOTERS_FILE));
    let initial = env.blocking(move || read_versioned::<Voters>(&*fs, &file, INITIAL_VOTERS_FILE_VERSION)).await;
    let initial = initial.map_err(|error| DiscoveryError::InitialVoters(error.to_string()))?;

    let folder = directory.path().to_owned();
    let context =
        Context::new(env.clone(), directory.clone(), settings.clone(), known.clone(), credentials.clone(), folder);
    let context = Arc::new(context);
    let (admitted, incoming) = mpsc::channel(1);
    let acceptor = Acceptor::new(context.clone(), guard.clone(), admitted);
    let routes = Routes::new(DiscoveryServer::new(DiscoveryService { context })).prepare();
    let service = ServiceExt::<http::Request<Body>>::map_request(routes, |it| whole_messages(it, MAX_REQUEST_BYTES));
    let server = server::serve(server::Service::new(service), MAX_STREAMS, incoming);
    let only_joins = initial.as_ref().is_some_and(Voters::is_empty);
    let decide = |answers: &[Answer]| match newest_set(answers, |_, set| set.version.is_some() || !only_joins) {
        // A controller that is not among the servers leaves it to them to form the cluster.
        None => Ok(initial
            .clone()
            .map_or_else(|| founding_voters(servers, answers), |voters| Ok(Some(voters)))?
            .filter(|voters| voters.contains_key(&id))
            .map(|voters| VoterSet { version: None, voters })),
        told => Ok(told),
    };
    let may_found = initial.is_none() && directory.quorum_id().is_none();
    let voters = tokio::select! {
        voters = poll(&env, known, credentials, if may_found { "a voter, or all," } else { "a voter" }, decide) => voters,
        (_, never) = async { tokio::join!(server, acceptor.run(listener)) } => match never {},
    };
    acceptor.close();
    let set = voters?;
    known.learn(set.clone());
    // Without its version, such a set could be taken for the voters of a new cluster.
    if set.is_changed() {
        return Ok(());
    }
    let (fs, file, contents) = (env.fs.clone(), path.clone(), (servers.to_vec(), set.voters));
    if let Err(error) = env.blocking(move || write_versioned(&*fs, &file, VOTERS_FILE_VERSION, &contents)).await {
        tracing::warn!("cannot write {}: {error}; the next start asks the other controllers again", path.display());
    }
    Ok(())
}

/// Returns the voters that this controller once found at its bootstrap servers, if any. This blocks.
pub fn discovered_voters(directory: &DataDirectory) -> VoterSet {
    let path = directory.path().join(VOTERS_FILE);
    let stored = read_versioned::<(Vec<Address>, Voters)>(directory.fs(), &path, VOTERS_FILE_VERSION);
    VoterSet { version: None, voters: stored.ok().flatten().unwrap_or_default().1 }
}

/// Says with which voters this controller may form a cluster, if it finds none at its bootstrap servers. This blocks.
pub fn write_initial_voters(directory: &DataDirectory, voters: &Voters) -> std::io::Result<()> {
    write_versioned(directory.fs(), &directory.path().join(INITIAL_VOTERS_FILE), INITIAL_VOTERS_FILE_VERSION, voters)
}

#[tonic::async_trait]
impl Discovery for DiscoveryService {
    async fn describe_voters(
        &self,
        request: Request<DescribeVotersRequest>,
    ) -> Result<Response<DescribeVotersResponse>, Status> {
        let context = &self.context;
        if let Some(asker) = &request.into_inner().observer {
            observer::note(context, asker);
        }
        // The configuration of a controller that waits to be added must not lead others to form a cluster.
        let is_reliable = |set: &Arc<VoterSet>| set.version.is_some() || set.voters.contains_key(&context.id);
        let set = Some(context.voters.get()).filter(is_reliable);
        let voters = set.as_ref().map(|set| serde_json::to_vec(&set.voters)).transpose();
        Ok(Response::new(DescribeVotersResponse {
            voter: context.id.0,
            voters: voters.map_err(|error| Status::internal(error.to_string()))?.map(Into::into),
            voter_set: set.map(|set| json::encode(&*set)),
            identity: Some(Identity::of(&context.directory)),
        }))
    }
}

async fn poll(
    env: &Env,
    known: &KnownVoters,
    credentials: &Credentials,
    needed: &str,
    decide: impl Fn(&[Answer]) -> Result<Option<VoterSet>, DiscoveryError>,
) -> Result<VoterSet, DiscoveryError> {
    let servers = &known.config.bootstrap_servers;
    let mut backoff = RETRY_BACKOFF;
    let mut warn_at = Some(Instant::now() + WARN_AFTER);
    let mut answers: Vec<Answer> = Vec::new();
    loop {
        // The servers need not all answer in the same round.
        let mut latest = ask_all(env, servers, credentials).await;
        // The node stops when it calls the voters of another cluster. Without a version they are not stored, so it
        // starts again once its servers are corrected.
        for answer in latest.iter_mut().filter(|it| it.identity.as_ref().is_some_and(|it| known.is_foreign(it))) {
            answer.voters.iter_mut().for_each(|set| set.version = None);
        }
        answers.retain(|earlier| latest.iter().all(|answer| answer.address != earlier.address));
        answers.extend(latest);
        if let Some(voters) = decide(&answers)? {
            return Ok(voters);
        }
        if warn_at.take_if(|at| *at <= Instant::now()).is_some() {
            let servers = Vec::from_iter(servers.iter().map(Address::to_string)).join(", ");
            tracing::warn!("waiting to learn who the voters are; {needed} of {servers} must be running and reachable");
        }
        sleep(backoff.next_delay()).await;
    }
}

async fn ask_all(env: &Env, servers: &[Address], credentials: &Credentials) -> Vec<Answer> {
    join_all(servers.iter().map(|address| ask(env, address, credentials))).await.into_iter().flatten().collect()
}

async fn ask(env: &Env, address: &Address, credentials: &Credentials) -> Option<Answer> {
    let response = describe_voters(env, address, credentials, DescribeVotersRequest::default()).await?;
    let voters = match (response.voter_set, response.voters) {
        (Some(set), _) => Some(VoterSet::from_json(&set).ok()?),
        (None, Some(voters)) => Some(VoterSet { version: None, voters: serde_json::from_slice(&voters).ok()? }),
        (None, None) => None,
    };
    Some(Answer { address: address.clone(), id: NodeId(response.voter), identity: response.identity, voters })
}

/// Returns the voters that a running controller has told a broker.
fn told_voters(servers: &[Address], answers: &[Answer]) -> Option<VoterSet> {
    // With fewer voters than servers, each server may be a quorum of its own. All nodes must then choose the same one.
    newest_set(answers, |address, set| set.is_changed() || set.voters.len() >= servers.len() || *address == servers[0])
}

/// Returns the newest of the usable sets, and the first of several such.
fn newest_set(answers: &[Answer], is_usable: impl Fn(&Address, &VoterSet) -> bool) -> Option<VoterSet> {
    let sets = answers.iter().filter_map(|it| it.voters.as_ref().filter(|set| is_usable(&it.address, set)));
    let mut set = sets.rev().max_by_key(|set| set.version)?.clone();
    for answer in answers {
        // A controller may know itself only by an address that means nothing on another machine.
        if let Some(address) = set.voters.get_mut(&answer.id).filter(|address| address.is_loopback()) {
            *address = answer.address.clone();
        }
    }
    Some(set)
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
        Answer { address: at(host), id: NodeId(id), identity: None, voters: (!told.is_empty()).then(|| set(told)) }
    }

    fn set(entries: &[(i32, &str)]) -> VoterSet {
        VoterSet { version: None, voters: voters(entries) }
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
        assert_eq!(told, Some(set(&[(1, "a"), (2, "b"), (3, "c")])));
    }

    #[test]
    fn of_several_separate_quorums_only_the_first_is_joined() {
        let servers = [at("a"), at("b")];
        let alone = |host| answer(host, 1, &[(1, "localhost")]);
        assert_eq!(told_voters(&servers, &[alone("b")]), None);
        assert_eq!(told_voters(&servers, &[alone("a"), alone("b")]), Some(set(&[(1, "a")])));
    }
}
