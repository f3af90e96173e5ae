//! Resolves a node's id and its controller quorum.

use std::net::UdpSocket;

use highwater_metadata::settings::{Settings, keys};
use highwater_metadata::{Address, NodeId, Voters};

use super::listeners::{is_everywhere, machine_name, parse_address};
use super::{Problem, Roles};

pub(super) fn node_id(settings: &Settings) -> Result<NodeId, Problem> {
    let node = settings.get(keys::NODE_ID);
    match settings.get(keys::BROKER_ID) {
        Some(broker) if broker != node => Err(Problem::TwoIds { node, broker }),
        _ if node < 0 => Err(Problem::NoId),
        _ => Ok(NodeId(node)),
    }
}

/// Returns the addresses at which the node has to ask for the voters. There are none if it knows them.
pub(super) fn bootstrap_servers(settings: &Settings) -> Result<Vec<Address>, Problem> {
    let setting = keys::CONTROLLER_QUORUM_BOOTSTRAP_SERVERS.name();
    let mut servers = Vec::new();
    if settings.is_set(keys::CONTROLLER_QUORUM_VOTERS) {
        return Ok(servers);
    }
    for entry in settings.get(keys::CONTROLLER_QUORUM_BOOTSTRAP_SERVERS) {
        // Kafka takes these with a listener's name before them too.
        let Some(address) = parse_voter_address(entry.split_once("://").map_or(&entry, |(_, rest)| rest)) else {
            return Err(Problem::Malformed { setting, entry, form: "host:port, such as localhost:9093" });
        };
        if servers.contains(&address) {
            return Err(Problem::Repeated { setting, what: format!("the address {address}") });
        }
        servers.push(address);
    }
    Ok(servers)
}

/// Returns the voters. There are none if the node has to ask `bootstrap_servers` for them, or if it is the only
/// controller and no setting gives its address.
pub(super) fn voters(
    settings: &Settings,
    id: NodeId,
    roles: Roles,
    bootstrap_servers: &[Address],
) -> Result<Voters, Problem> {
    let voters = parse_voters(keys::CONTROLLER_QUORUM_VOTERS.name(), settings.get(keys::CONTROLLER_QUORUM_VOTERS))?;
    if voters.is_empty() {
        return match bootstrap_servers {
            [only] if roles.controller && is_this_node(only, settings) => Ok([(id, only.clone())].into()),
            [] if roles.controller => Ok(voters),
            [] => Err(Problem::NoVoters),
            _ if settings.is_set(keys::NODE_ID) => Ok(voters),
            _ => Err(Problem::NoId),
        };
    }
    let is_alone = voters.len() == 1 && voters.contains_key(&id) && roles.controller;
    match (roles.controller, voters.contains_key(&id)) {
        _ if !is_alone && !settings.is_set(keys::NODE_ID) => Err(Problem::NoId),
        (false, true) => Err(Problem::BrokerIsVoter(id)),
        _ => Ok(voters),
    }
}

/// Parses entries of the form `id@host:port`.
pub(crate) fn parse_voters(setting: &'static str, entries: Vec<String>) -> Result<Voters, Problem> {
    let mut voters = Voters::new();
    for entry in entries {
        let Some((voter, address)) = parse_voter(&entry) else {
            return Err(Problem::Malformed { setting, entry, form: "id@host:port, such as 1@localhost:9093" });
        };
        if voters.values().any(|other| *other == address) {
            return Err(Problem::Repeated { setting, what: format!("the address {address}") });
        }
        if voters.insert(voter, address).is_some() {
            return Err(Problem::Repeated { setting, what: format!("the id {voter}") });
        }
    }
    Ok(voters)
}

fn parse_voter(entry: &str) -> Option<(NodeId, Address)> {
    let (id, address) = entry.split_once('@')?;
    Some((NodeId(id.trim().parse().ok().filter(|id| *id >= 0)?), parse_voter_address(address)?))
}

fn parse_voter_address(text: &str) -> Option<Address> {
    let mut address = parse_address(text).filter(|address| address.port != 0)?;
    if is_everywhere(&address.host) {
        address.host = "localhost".to_owned();
    }
    Some(address)
}

/// Returns whether the address is this node's. If it were another node's, this one would form a second cluster instead
/// of joining.
fn is_this_node(address: &Address, settings: &Settings) -> bool {
    let listeners = settings.get(keys::LISTENERS);
    let advertised = settings.get(keys::ADVERTISED_LISTENERS);
    let own = || listeners.iter().chain(&advertised).filter_map(|entry| parse_address(entry.split_once("://")?.1));
    let has_port = listeners.is_empty() || own().any(|own| own.port == address.port);
    let has_name = address.host == machine_name() || own().any(|own| own.host == address.host);
    // Only an address of this machine can be bound.
    has_port && (has_name || UdpSocket::bind((address.host.as_str(), 0)).is_ok())
}
