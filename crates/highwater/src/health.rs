//! Assesses the health of partitions and clusters. Only the suspicions need more than Kafka's standard APIs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use highwater_client::admin::{QuorumDescription, Reassignment, Setting, SettingSource};
use highwater_client::inspect::Inspector;
use highwater_client::{Admin, Broker, Error, PartitionDescription, TopicDescription, TopicPartition};
use highwater_metadata::NodeId;
use highwater_metadata::display::Count;
use highwater_metadata::query::{Answer, OverviewQuery, Query};
use serde::Serialize;
use tokio::time::timeout;

use crate::failure::is_denial;

/// The timeout for each request of a report. It is short because the request's target may be what is broken.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
/// A controller that the active one has not heard from for this long counts as down.
const SILENT_VOTER_MILLISECONDS: i64 = 5000;

#[derive(Serialize)]
pub struct TopicState {
    pub name: String,
    pub internal: bool,
    /// The settings that the topic overrides.
    pub settings: BTreeMap<String, Option<String>>,
    /// Why they are not known, if the caller may not read them.
    #[serde(skip)]
    pub settings_denied: Option<Error>,
    pub partitions: Vec<PartitionState>,
}

#[derive(Serialize)]
pub struct PartitionState {
    #[serde(skip)]
    pub name: TopicPartition,
    pub partition: i32,
    pub leader: Option<i32>,
    pub leader_epoch: Option<i32>,
    pub preferred_leader: Option<i32>,
    pub replicas: Vec<i32>,
    pub isr: Vec<i32>,
    pub min_isr: usize,
    pub start_offset: Option<i64>,
    pub end_offset: Option<i64>,
    pub state: State,
}

/// Each implies those before it, other than `Healthy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Healthy,
    UnderReplicated,
    UnderMinIsr,
    Offline,
}

pub struct ClusterState {
    pub id: Option<String>,
    /// Each live broker, and whether it answers at its advertised address.
    pub brokers: Vec<(Broker, Result<(), String>)>,
    /// `None` if the cluster has no Raft quorum to describe.
    pub quorum: Option<Result<QuorumDescription, String>>,
    pub topics: Vec<TopicState>,
    /// Signs that a broker is alive but cannot serve. Only Highwater's brokers report them.
    pub suspicions: Vec<String>,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::UnderReplicated => "under-replicated",
            Self::UnderMinIsr => "under-min-isr",
            Self::Offline => "offline",
        }
    }
}

/// Adds settings and a verdict to each description. Offsets are left out.
pub async fn assess(admin: &Admin, topics: Vec<TopicDescription>) -> Result<Vec<TopicState>, Error> {
    let names: Vec<_> = topics.iter().map(|topic| topic.name.as_str()).collect();
    let mut settings = match admin.topic_settings(&names).await {
        Err(Error::Unsupported { .. }) => Vec::new(),
        settings => settings?,
    }
    .into_iter();
    // A replica that is being added is not missing. Only the controller knows of those, and it may be down.
    let short = topics.iter().flat_map(|topic| &topic.partitions).any(|each| each.isr.len() < each.replicas.len());
    let moves = if short { timeout(REQUEST_TIMEOUT / 4, admin.list_reassignments()).await.ok() } else { None };
    let moves = moves.and_then(Result::ok).unwrap_or_default();
    let assess = |topic| topic_state(topic, settings.next().unwrap_or(Ok(Vec::new())), &moves);
    Ok(topics.into_iter().map(assess).collect())
}

impl ClusterState {
    pub async fn read(admin: &Admin) -> Result<Self, Error> {
        let cluster = admin.describe_cluster().await?;
        let ping = async |broker: Broker| {
            let silent = || format!("broker {} at {} does not answer", broker.id, broker.address);
            let answer = timeout(REQUEST_TIMEOUT, admin.ping(&broker)).await;
            let answer = answer.map_err(|_| silent()).and_then(|answer| answer.map_err(|error| error.to_string()));
            (broker, answer)
        };
        let topics = async { assess(admin, admin.list_topics().await?).await };
        let (suspicions, brokers, quorum, topics) = tokio::join!(
            suspicions(admin, &cluster.brokers),
            join_all(cluster.brokers.iter().cloned().map(ping)),
            timeout(REQUEST_TIMEOUT, admin.describe_quorum()),
            topics
        );
        let quorum = match quorum {
            Ok(Err(Error::Unsupported { .. })) => None,
            Ok(Ok(quorum)) if quorum.leader.is_some() => Some(Ok(quorum)),
            // A caller that may not describe the quorum cannot assess the cluster's health.
            Ok(Err(error)) if is_denial(&error) => return Err(error),
            Ok(Err(error)) => Some(Err(error.to_string())),
            _ => Some(Err("no controller is active".to_owned())),
        };
        Ok(Self { id: cluster.id, brokers, quorum, topics: topics?, suspicions })
    }

    pub fn partitions(&self) -> impl Iterator<Item = &PartitionState> {
        self.topics.iter().flat_map(|topic| &topic.partitions)
    }

    /// Returns the brokers that hold replicas but are not live.
    pub fn missing_brokers(&self) -> BTreeSet<i32> {
        let holders = self.partitions().flat_map(|partition| &partition.replicas).copied();
        holders.filter(|id| self.brokers.iter().all(|(broker, _)| broker.id != *id)).collect()
    }

    /// Returns one sentence for each thing that is wrong.
    pub fn problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        match &self.quorum {
            Some(Ok(quorum)) => problems.extend(silent_voters(quorum).map(|id| format!("controller {id} is down"))),
            Some(Err(problem)) => problems.push(problem.clone()),
            None => {}
        }
        problems.extend(self.missing_brokers().iter().map(|id| format!("broker {id} is down")));
        problems.extend(self.brokers.iter().filter_map(|(_, answer)| answer.clone().err()));
        problems.extend(self.suspicions.iter().cloned());
        for state in [State::Offline, State::UnderMinIsr, State::UnderReplicated] {
            let names: Vec<_> = self.partitions().filter(|each| each.state == state).map(|each| &each.name).collect();
            if !names.is_empty() {
                let first: Vec<_> = names.iter().take(5).map(ToString::to_string).collect();
                let more = if names.len() > first.len() { " and more" } else { "" };
                let count = Count(names.len() as i64, "partition");
                problems.push(format!("{count} {}: {}{more}", state.name(), first.join(", ")));
            }
        }
        problems
    }
}

/// Asks every broker, since one that is cut off from the controller knows only that. Each passes on the controller's
/// suspicions as of its last heartbeat, so for each suspect one broker's list is enough.
async fn suspicions(admin: &Admin, brokers: &[Broker]) -> Vec<String> {
    let inspector = Inspector::new(admin);
    let ask = |broker| {
        let Broker { id, address, .. }: &Broker = broker;
        inspector.ask_at(NodeId(*id), address, Query::Overview(OverviewQuery::default()))
    };
    let mut by_suspect = BTreeMap::new();
    for answer in join_all(brokers.iter().map(ask)).await {
        if let Ok(Answer::Overview(overview)) = answer {
            for suspect in overview.brokers.into_iter().filter(|broker| !broker.suspicions.is_empty()) {
                by_suspect.entry(suspect.id).or_insert(suspect.suspicions);
            }
        }
    }
    by_suspect.into_values().flatten().collect()
}

pub fn silent_voters(quorum: &QuorumDescription) -> impl Iterator<Item = i32> {
    // The times are the leader's, so they are compared with each other and not with this machine's clock.
    let now = quorum.voters.iter().filter_map(|voter| voter.last_heard).max().unwrap_or(0);
    let followers = quorum.voters.iter().filter(|voter| Some(voter.id) != quorum.leader);
    followers
        .filter(move |voter| voter.last_heard.is_none_or(|time| now - time > SILENT_VOTER_MILLISECONDS))
        .map(|voter| voter.id)
}

fn topic_state(topic: TopicDescription, settings: Result<Vec<Setting>, Error>, moves: &[Reassignment]) -> TopicState {
    let settings_denied = settings.as_ref().err().filter(|error| is_denial(error)).cloned();
    let settings = settings.unwrap_or_default();
    let min_isr = settings.iter().find(|setting| setting.name == "min.insync.replicas");
    let min_isr = min_isr.and_then(|setting| setting.value.as_ref()?.parse().ok()).unwrap_or(1);
    let partitions = topic.topic_partitions().into_iter().zip(topic.partitions).map(|(name, partition)| {
        let moving = moves.binary_search_by(|moving| moving.partition.cmp(&name));
        partition_state(name, partition, min_isr, moving.map_or(&[], |index| &moves[index].adding))
    });
    let overrides = settings.into_iter().filter(|setting| setting.source == SettingSource::Topic);
    TopicState {
        settings: overrides.map(|setting| (setting.name, setting.value)).collect(),
        settings_denied,
        partitions: partitions.collect(),
        name: topic.name,
        internal: topic.internal,
    }
}

fn partition_state(
    name: TopicPartition,
    described: PartitionDescription,
    min_isr: usize,
    adding: &[i32],
) -> PartitionState {
    let PartitionDescription { partition, leader, leader_epoch, replicas, isr, .. } = described;
    let settled = || replicas.iter().filter(|replica| !adding.contains(replica));
    let min_isr = min_isr.min(settled().count());
    let state = if leader.is_none() {
        State::Offline
    } else if isr.len() < min_isr {
        State::UnderMinIsr
    } else if settled().any(|replica| !isr.contains(replica)) {
        State::UnderReplicated
    } else {
        State::Healthy
    };
    let preferred_leader = replicas.first().copied();
    let start_offset = None;
    let end_offset = None;
    PartitionState {
        name,
        partition,
        leader,
        leader_epoch,
        preferred_leader,
        replicas,
        isr,
        min_isr,
        start_offset,
        end_offset,
        state,
    }
}
