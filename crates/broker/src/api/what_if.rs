//! Answers what a fault would do. This gathers the facts and resolves the targets, and the controller's code does the rest.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::display::Excerpt;
use highwater_metadata::protocol::QuorumMember;
use highwater_metadata::query::what_if::{Forecast, Hypothesis, NodeFault, NodeTarget, Situation, WhatIfQuery};
use highwater_metadata::query::{PartitionQuery, QueryError, Source};
use highwater_metadata::{NodeId, OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use tokio::time::{sleep, timeout};

use super::request::ClientConnection;
use super::services::ApiServices;
use crate::coordinator::partition_for;

/// This is long enough to outlast the election of a controller.
const QUORUM_TIMEOUT: Duration = Duration::from_secs(3);
/// How long this broker waits for the decisions that it has not got yet.
const METADATA_WAIT: Duration = Duration::from_millis(500);
/// A voter is down if the active controller has not heard it for the longer time, or for the shorter one if this broker
/// does not hear it either.
const VOTER_SILENCE: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(5)];
/// A voter that has only just started is heard within this time, so one that seems down gets a second look after it.
const VOTER_RETURN: Duration = Duration::from_millis(300);

pub async fn answer(
    services: &ApiServices,
    query: WhatIfQuery,
    source: &Source<'_>,
    client: Option<&ClientConnection>,
) -> Result<Forecast, QueryError> {
    let require = |resource: Resource<'_>, name: &str| {
        let refusal = |denied| QueryError::Denied { problem: format!("{denied} {}", Excerpt(name)).trim_end().into() };
        client.map_or(Ok(()), |client| client.require(Operation::Describe, resource)).map_err(refusal)
    };
    require(Resource::Cluster, "")?;
    for target in query.targets.iter().chain(&query.peer) {
        match target {
            NodeTarget::Leader { topic, .. } | NodeTarget::Follower { topic, .. } => {
                require(Resource::Topic(topic), topic)?;
            }
            NodeTarget::GroupCoordinator(group) => require(Resource::Group(group), group)?,
            NodeTarget::TransactionCoordinator(id) => require(Resource::TransactionalId(id), id)?,
            _ => {}
        }
    }
    let turn = services.forecasts.clone().lock_owned().await;
    let mut situation = observe(services).await;
    if situation.voters.values().any(|is_up| !is_up) {
        sleep(VOTER_RETURN).await;
        situation = observe(services).await;
    }
    let hypothesis = resolve(&query, &situation, &Source { image: &situation.image, ..*source })?;
    let forecast = services.config.forecaster;
    let forecasting = services.env.blocking(move || {
        let _turn = turn;
        forecast(&situation, &hypothesis)
    });
    forecasting.await.map_err(|problem| QueryError::Unforeseeable { problem })
}

async fn observe(services: &ApiServices) -> Situation {
    let link = &services.controller.link;
    let answering = link.answering_voters();
    let has_majority = 2 * answering.values().filter(|answers| **answers).count() > answering.len();
    let may_be_active = has_majority || link.active_controller().is_some_and(|id| answering.get(&id) == Some(&true));
    let status = if may_be_active { link.quorum(QUORUM_TIMEOUT).await.ok() } else { None };
    let mut images = link.images();
    let Some(status) = status else {
        let image = Arc::clone(&images.borrow());
        return Situation { image, voters: answering, silent_brokers: link.silent_brokers(), ..Situation::default() };
    };
    _ = timeout(METADATA_WAIT, async { images.wait_for(|it| it.position >= status.committed).await.is_ok() }).await;
    // These times are all by the controller's clock.
    let now = status.voters.iter().filter_map(|voter| voter.last_heard).max().unwrap_or_default();
    let is_up = |voter: &QuorumMember| {
        let limit = VOTER_SILENCE[usize::from(answering.get(&voter.id) != Some(&false))];
        voter.last_heard.is_some_and(|heard| now - heard < limit)
    };
    let image = Arc::clone(&images.borrow());
    Situation {
        image,
        voters: status.voters.iter().map(|voter| (voter.id, is_up(voter))).collect(),
        active_controller: Some(status.leader),
        controller_settings: status.settings,
        silent_brokers: BTreeSet::new(),
        suspects: link.suspicions().iter().flat_map(|it| [Some(it.broker), it.peer]).flatten().collect(),
    }
}

fn resolve(query: &WhatIfQuery, situation: &Situation, source: &Source<'_>) -> Result<Hypothesis, QueryError> {
    let everyone = nodes_of(&NodeTarget::All, situation, source)?;
    let peers = query.peer.as_ref().map(|peer| nodes_of(peer, situation, source)).transpose()?.unwrap_or_default();
    let mut nodes = BTreeSet::new();
    let mut cut_links = BTreeSet::new();
    for target in &query.targets {
        let named = nodes_of(target, situation, source)?;
        let others = match (query.fault, target) {
            // A rack is cut off as a whole, so its brokers still reach each other.
            (NodeFault::Isolate, NodeTarget::Rack(_)) => &everyone - &named,
            (NodeFault::Isolate, _) => everyone.clone(),
            (NodeFault::Cut, _) => peers.clone(),
            _ => BTreeSet::new(),
        };
        for &id in &named {
            cut_links.extend(others.iter().filter(|other| **other != id).map(|other| (id, *other)));
        }
        nodes.extend(named);
    }
    let topics = match &query.topic {
        Some(topic) => vec![source.partition(&PartitionQuery { topic: topic.clone(), ..Default::default() })?.topic_id],
        None => {
            let topics = situation.image.topics.values();
            topics
                .filter(|it| (source.rights)(Operation::Describe, Resource::Topic(&it.name)))
                .map(|it| it.id)
                .collect()
        }
    };
    Ok(Hypothesis { fault: query.fault, nodes, cut_links, topics, limit: query.limit })
}

/// Returns the nodes that a target names. There is at least one.
fn nodes_of(target: &NodeTarget, situation: &Situation, source: &Source<'_>) -> Result<BTreeSet<NodeId>, QueryError> {
    let image = &situation.image;
    let brokers = image.brokers.keys().copied();
    let voters = situation.voters.keys().copied();
    let partition = |topic: &String, index| {
        source.partition(&PartitionQuery { topic: topic.clone(), index, ..Default::default() }).map(|it| it.state)
    };
    let coordinator = |topic, key: &str| {
        let leader = image.topic_named(topic).and_then(|topic| topic.partition(partition_for(key, topic))?.leader);
        (leader.into_iter().collect(), format!("no broker is the coordinator of {}", Excerpt(key)))
    };
    let (nodes, problem): (BTreeSet<_>, String) = match target {
        NodeTarget::Node(id) => {
            (brokers.chain(voters).filter(|known| known == id).collect(), format!("the cluster has no node {id}"))
        }
        NodeTarget::Leader { topic, index } => {
            (partition(topic, *index)?.leader.into_iter().collect(), format!("{topic}/{index} has no leader"))
        }
        NodeTarget::Follower { topic, index } => {
            let state = partition(topic, *index)?;
            let replicas = state.isr.iter().chain(&state.replicas).copied();
            let followers = replicas.filter(|&id| Some(id) != state.leader && image.active_epoch(id).is_some());
            (followers.take(1).collect(), format!("{topic}/{index} has no live follower"))
        }
        NodeTarget::Controller => (situation.active_controller.into_iter().collect(), "no controller is active".into()),
        NodeTarget::GroupCoordinator(group) => coordinator(OFFSETS_TOPIC, group),
        NodeTarget::TransactionCoordinator(id) => coordinator(TRANSACTIONS_TOPIC, id),
        NodeTarget::Rack(name) => {
            let in_rack = brokers.filter(|id| image.brokers[id].profile.rack.as_ref() == Some(name));
            (in_rack.collect(), format!("there is no rack called {}", Excerpt(name)))
        }
        NodeTarget::Brokers => return Ok(brokers.collect()),
        NodeTarget::Controllers => return Ok(voters.collect()),
        NodeTarget::All => return Ok(brokers.chain(voters).collect()),
    };
    if nodes.is_empty() { Err(QueryError::Unforeseeable { problem }) } else { Ok(nodes) }
}
