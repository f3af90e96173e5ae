//! Finds the nodes that hold a role now.

use std::time::Duration;

use futures_util::future::{join_all, ready};
use futures_util::stream::{FuturesUnordered, StreamExt};
use highwater_client::TopicPartition;
use highwater_metadata::display::{List, Text};
use highwater_metadata::explain::{Evidence, Question};
use highwater_metadata::query::{Answer, PartitionQuery, PartitionReport, Query, QueryError};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DescribeGroupsRequest, DescribeQuorumRequest, DescribeTransactionsRequest,
    FindCoordinatorRequest, GroupId, TransactionalId, describe_quorum_response,
};
use tokio::time::{Instant, sleep, timeout};

use super::{Coordinated, Target};
use crate::{Cluster, Error, Node, Role, probe};

/// This is longer than any election takes at default settings.
const WAIT_LIMIT: Duration = Duration::from_secs(10);
/// How long a group or a transactional id is given to appear, since its client may only just have been started.
const NAME_WAIT_LIMIT: Duration = Duration::from_secs(2);
/// How long the brokers that may hang are waited for, once the others have said who holds a role.
const STRAGGLER_WAIT: Duration = Duration::from_millis(50);
const POLL_INTERVAL: Duration = Duration::from_millis(25);

enum Coordinator {
    Broker(i32),
    NoSuchName,
    Unknown,
}

impl Cluster {
    /// Returns the id of the node that a target names: `leader:orders/0`, `follower:orders/0`, `controller`,
    /// `coordinator:GROUP` or `transaction-coordinator:ID`. While no running node holds the role, this waits for up to
    /// ten seconds. A topic, group or transactional id that does not exist is an error.
    pub async fn find(&self, target: &str) -> Result<i32, Error> {
        let target: Target = target.parse().map_err(Error::Invalid)?;
        if target.is_group() {
            return Err(Error::Invalid(format!("{target} does not name one node")));
        }
        Ok(self.resolve(&target).await?[0].id())
    }

    /// Returns the nodes that a target names. There is at least one.
    pub(crate) async fn resolve(&self, target: &Target) -> Result<Vec<&Node>, Error> {
        let began = Instant::now();
        loop {
            let holder = match target {
                Target::Node(id) => return Ok(vec![self.node(*id)?]),
                Target::Client(_) => return Err(Error::Invalid(format!("{target} is a client, and not a node"))),
                Target::Brokers => return Ok(self.with_role(Role::Broker).collect()),
                Target::Controllers => return Ok(self.with_role(Role::Controller).collect()),
                Target::All => return Ok(self.nodes().iter().collect()),
                Target::Rack(name) => return self.in_rack(name),
                Target::Leader(partition) => self.leader(partition).await?,
                Target::Follower(partition) => self.prompt_evidence(partition).await?.and_then(|evidence| {
                    let state = &evidence.report.state;
                    let mut replicas = state.isr.iter().chain(&state.replicas).copied();
                    replicas.find(|&id| Some(id) != state.leader && self.running(id.0).is_some()).map(|id| id.0)
                }),
                Target::Controller => self.quorum().await.map(|quorum| quorum.leader_id.0),
                Target::Coordinator(kind, name) => match self.confirmed_coordinator(*kind, name).await {
                    Coordinator::Broker(id) => Some(id),
                    Coordinator::NoSuchName if began.elapsed() > NAME_WAIT_LIMIT => {
                        let noun = match kind {
                            Coordinated::Group => "group",
                            Coordinated::TransactionalId => "transactional id",
                        };
                        return Err(Error::Invalid(format!("there is no {noun} called {}", Text(name))));
                    }
                    Coordinator::NoSuchName | Coordinator::Unknown => None,
                },
            };
            match holder.and_then(|id| self.running(id)) {
                Some(node) => return Ok(vec![node]),
                None if began.elapsed() < WAIT_LIMIT => sleep(POLL_INTERVAL).await,
                None => return Err(Error::Unavailable(format!("no running node is known to be {target}"))),
            }
        }
    }

    /// Returns the brokers of a rack. There is at least one.
    pub(super) fn in_rack(&self, name: &str) -> Result<Vec<&Node>, Error> {
        let brokers: Vec<_> = self.nodes().iter().filter(|node| node.rack() == Some(name)).collect();
        let known = match self.racks() {
            _ if !brokers.is_empty() => return Ok(brokers),
            racks if racks.is_empty() => "the cluster was started without racks".to_owned(),
            racks => format!("the racks are {}", List(racks.iter().map(|name| Text(name)))),
        };
        Err(Error::Invalid(format!("there is no rack called {}; {known}", Text(name))))
    }

    /// Describes a partition from the latest metadata that any broker has, because an isolated broker's is stale.
    /// Returns `None` if no broker answers.
    pub(crate) async fn evidence(&self, partition: &TopicPartition) -> Result<Option<Evidence>, Error> {
        combine(self.reports(partition).await)
    }

    /// Does as [`evidence`](Self::evidence), but does not wait out a broker that is starting or has a faulty disk.
    async fn prompt_evidence(&self, partition: &TopicPartition) -> Result<Option<Evidence>, Error> {
        let query = partition_query(partition);
        let (stragglers, others): (Vec<_>, Vec<_>) = self.answering().partition(|node| node.may_hang());
        let mut stragglers: FuturesUnordered<_> = stragglers.into_iter().map(|node| ask(node, &query)).collect();
        let mut others: FuturesUnordered<_> = others.into_iter().map(|node| ask(node, &query)).collect();
        let mut answers = Vec::new();
        loop {
            tokio::select! {
                Some(answer) = others.next() => answers.extend(answer),
                Some(answer) = stragglers.next() => answers.extend(answer),
                else => break,
            }
            if others.is_empty() && answers.iter().any(Result::is_ok) {
                let rest = stragglers.filter_map(ready).take_until(sleep(STRAGGLER_WAIT));
                answers.extend(rest.collect::<Vec<_>>().await);
                break;
            }
        }
        combine(partition_reports(answers))
    }

    /// Adds to the [`evidence`](Self::evidence) what the coordinators say of the oldest open transaction.
    pub(crate) async fn evidence_with_owner(&self, partition: &TopicPartition) -> Result<Option<Evidence>, Error> {
        let Some(mut evidence) = self.evidence(partition).await? else { return Ok(None) };
        while let Some(Question { brokers, query }) = evidence.next_question() {
            let asked = self.answering().filter(|node| brokers.iter().any(|broker| broker.id.0 == node.id()));
            let asking: Vec<_> = asked.map(|node| probe::query(node.port(), Query::Partition(query.clone()))).collect();
            let reports = join_all(asking).await.into_iter().filter_map(|answer| match answer {
                Some(Ok(Answer::Partition(report))) => Some(*report),
                _ => None,
            });
            evidence.add_answers(reports.collect());
        }
        Ok(Some(evidence))
    }

    pub(crate) async fn reports(&self, partition: &TopicPartition) -> Vec<Result<PartitionReport, QueryError>> {
        partition_reports(self.ask_all(partition_query(partition)).await)
    }

    /// Returns the answers of the brokers that give one in time.
    pub(crate) async fn ask_all(&self, query: Query) -> Vec<Result<Answer, QueryError>> {
        let asking: Vec<_> = self.answering().map(|node| ask(node, &query)).collect();
        join_all(asking).await.into_iter().flatten().collect()
    }

    /// Returns what the active controller says of the quorum.
    pub(crate) async fn quorum(&self) -> Option<describe_quorum_response::PartitionData> {
        self.first_answer(describe_quorum).await
    }

    /// Returns a broker that reaches the active controller.
    pub(crate) async fn broker_with_controller(&self) -> Option<&Node> {
        let port = self.first_answer(|port| async move { describe_quorum(port).await.map(|_| port) }).await?;
        self.answering().find(|broker| broker.port() == port)
    }

    /// Returns the brokers that run and are not paused.
    pub(crate) fn answering(&self) -> impl Iterator<Item = &Node> {
        self.with_role(Role::Broker).filter(|node| node.should_answer())
    }

    pub(crate) async fn leader(&self, partition: &TopicPartition) -> Result<Option<i32>, Error> {
        Ok(self.prompt_evidence(partition).await?.and_then(|evidence| evidence.report.state.leader).map(|id| id.0))
    }

    /// Finds a coordinator. FindCoordinator succeeds for any name, so the coordinator is also asked whether it has the
    /// group or the transactional id.
    async fn confirmed_coordinator(&self, kind: Coordinated, name: &str) -> Coordinator {
        let Some(node) = self.coordinator(kind, name).await.and_then(|id| self.running(id)) else {
            return Coordinator::Unknown;
        };
        let target = Target::Coordinator(kind, name.to_owned()).to_string();
        if node.may_hang() && self.shared.confirmed_targets.lock().contains(&target) {
            return Coordinator::Broker(node.id());
        }
        if node.is_paused() {
            return Coordinator::Unknown;
        }
        let exists = match kind {
            Coordinated::Group => timeout(probe::TIMEOUT, has_group(node.port(), name)).await,
            Coordinated::TransactionalId => timeout(probe::TIMEOUT, has_transactional_id(node.port(), name)).await,
        };
        match exists.ok().flatten() {
            Some(false) => Coordinator::NoSuchName,
            Some(true) => {
                self.shared.confirmed_targets.lock().insert(target);
                Coordinator::Broker(node.id())
            }
            None => Coordinator::Unknown,
        }
    }

    /// Finds the coordinator for a name. If brokers disagree, the isolated one is wrong, and it is the one that cannot
    /// describe the quorum.
    async fn coordinator(&self, kind: Coordinated, name: &str) -> Option<i32> {
        let key_type = match kind {
            Coordinated::Group => 0,
            Coordinated::TransactionalId => 1,
        };
        let request = &FindCoordinatorRequest::default().with_key_type(key_type).with_key(name.to_owned().into());
        self.first_answer(|port| async move {
            describe_quorum(port).await?;
            probe::call(port, 2, request).await.filter(|found| found.error_code == 0).map(|found| found.node_id.0)
        })
        .await
    }

    async fn first_answer<T, F: Future<Output = Option<T>>>(&self, ask: impl Fn(u16) -> F) -> Option<T> {
        let asking: FuturesUnordered<_> = self.answering().map(|node| ask(node.port())).collect();
        timeout(probe::TIMEOUT, asking.filter_map(ready).next()).await.ok()?
    }

    fn running(&self, id: i32) -> Option<&Node> {
        self.node(id).ok().filter(|node| node.pid().is_some())
    }
}

async fn ask(broker: &Node, query: &Query) -> Option<Result<Answer, QueryError>> {
    probe::query(broker.port(), query.clone()).await.inspect(|_| broker.mark_answered())
}

fn partition_query(partition: &TopicPartition) -> Query {
    let topic = partition.topic().to_owned();
    Query::Partition(PartitionQuery { topic, index: partition.partition(), ..Default::default() })
}

fn partition_reports(answers: Vec<Result<Answer, QueryError>>) -> Vec<Result<PartitionReport, QueryError>> {
    let reports = answers.into_iter().filter_map(|answer| match answer {
        Ok(Answer::Partition(report)) => Some(Ok(*report)),
        other => other.err().map(Err),
    });
    reports.collect()
}

/// A refusal counts only if no broker has given a report.
fn combine(reports: Vec<Result<PartitionReport, QueryError>>) -> Result<Option<Evidence>, Error> {
    let mut evidence = None::<Evidence>;
    let mut refusal = None;
    for report in reports {
        match (report, &mut evidence) {
            (Ok(report), Some(evidence)) => evidence.add(report),
            (Ok(report), None) => evidence = Some(Evidence::new(report)),
            (Err(error), _) => refusal = Some(error),
        }
    }
    match (evidence, refusal) {
        (None, Some(error)) => Err(Error::Invalid(error.to_string())),
        (evidence, _) => Ok(evidence),
    }
}

/// Returns `None` if the broker cannot tell. Each group protocol has its own request, which knows only its own groups.
async fn has_group(port: u16, group: &str) -> Option<bool> {
    let groups = vec![GroupId(group.to_owned().into())];
    let request = DescribeGroupsRequest::default().with_groups(groups.clone());
    let classic = probe::call(port, 0, &request).await?.groups.pop().filter(|classic| classic.error_code == 0)?;
    if classic.group_state.as_str() != "Dead" {
        return Some(true);
    }
    let described = probe::call(port, 0, &ConsumerGroupDescribeRequest::default().with_group_ids(groups)).await;
    Some(described.is_some_and(|described| described.groups.iter().any(|group| group.error_code == 0)))
}

/// Returns `None` if the broker cannot tell.
async fn has_transactional_id(port: u16, id: &str) -> Option<bool> {
    let ids = vec![TransactionalId(id.to_owned().into())];
    let request = DescribeTransactionsRequest::default().with_transactional_ids(ids);
    let described = probe::call(port, 0, &request).await?.transaction_states.pop()?;
    match ResponseError::try_from_code(described.error_code) {
        None => Some(true),
        Some(ResponseError::TransactionalIdNotFound) => Some(false),
        Some(_) => None,
    }
}

async fn describe_quorum(port: u16) -> Option<describe_quorum_response::PartitionData> {
    let log = TopicData::default().with_topic_name(probe::topic_name("__cluster_metadata"));
    let request =
        DescribeQuorumRequest::default().with_topics(vec![log.with_partitions(vec![PartitionData::default()])]);
    probe::call(port, 0, &request).await?.topics.pop()?.partitions.pop().filter(|log| log.error_code == 0)
}
