//! Carries out a scenario's steps, one at a time.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use highwater_client::TopicPartition;
use highwater_client::admin::{NewTopic, Resource, SettingChange};
use tokio::time::sleep;

use super::producer::TransactionalProducer;
use super::{Action, LineError, Member, Step, WRITER_ID};
use crate::checker::{Ledger, Load, Shape};
use crate::{Cluster, Error};

/// A scenario in progress, with the clients that its steps have started. Dropping it ends those.
pub struct Run<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) topics: BTreeMap<String, Topic>,
    pub(super) members: BTreeMap<String, Member>,
    pub(super) producers: BTreeMap<String, TransactionalProducer>,
    /// The outcome of the latest `write`.
    pub(super) last_write: String,
    /// How many batches the latest `produce` made.
    pub(super) last_batches: u64,
    /// The outcome of the latest `consume`.
    pub(super) last_consumed: String,
    /// The controllers' term at the first step.
    pub(super) first_term: Option<i32>,
    /// Each load is a writer of its own. Writer 0 makes the `write` steps.
    writers: u32,
}

pub(super) struct Topic {
    pub ledger: Arc<Ledger>,
    pub loads: Vec<Load>,
    partitions: i32,
    /// How many records `produce` has sent to it.
    produced: usize,
}

impl<'a> Run<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            topics: BTreeMap::new(),
            members: BTreeMap::new(),
            producers: BTreeMap::new(),
            last_write: String::new(),
            last_batches: 0,
            last_consumed: String::new(),
            first_term: None,
            writers: 0,
        }
    }

    /// Runs a step, and describes its result. Steps must run in order, because each relies on the parser's checks.
    pub async fn step(&mut self, step: &Step) -> Result<String, LineError> {
        let cluster = self.cluster;
        if self.first_term.is_none() {
            self.first_term = Some(cluster.quorum().await.map_or(0, |quorum| quorum.leader_epoch));
        }
        let outcome = tokio::select! {
            outcome = self.perform(&step.action) => outcome,
            exit = cluster.exited() => Err(Error::Exited(exit)),
        };
        outcome.map_err(|error| LineError { line: step.line, problem: error.to_string() })
    }

    fn producer(&mut self, name: &str) -> &mut TransactionalProducer {
        self.producers.get_mut(name).expect("the parser has seen it start")
    }

    /// Pauses are measured from a group's latest change of members.
    fn forget_pauses(&self, group: &str) {
        self.members.values().filter(|member| member.group() == group).for_each(Member::forget_pauses);
    }

    fn perform<'b>(&'b mut self, action: &'b Action) -> BoxFuture<'b, Result<String, Error>> {
        Box::pin(async move {
            let cluster = self.cluster;
            match action {
                Action::Topic { name, partitions, replicas, settings } => {
                    let topic = match &replicas[..] {
                        [] => NewTopic::new(name).partitions(*partitions),
                        // Each partition has another preferred leader.
                        _ => NewTopic::new(name)
                            .replicas((0..*partitions).map(|index| rotated(replicas, index)).collect()),
                    };
                    let topic = settings.iter().fold(topic, |topic, (name, value)| topic.setting(name, value));
                    let partitions = cluster.ensure_topic(name, &topic).await?;
                    self.topics.insert(
                        name.clone(),
                        Topic { ledger: Ledger::new(name).into(), loads: vec![], partitions, produced: 0 },
                    );
                    Ok("created".to_owned())
                }
                Action::Alter { topic, settings } => {
                    let changes: Vec<_> =
                        settings.iter().map(|(name, value)| SettingChange::set(name, value)).collect();
                    let altered = cluster.admin().alter_settings(&Resource::Topic(topic.clone()), &changes).await;
                    altered.map(|()| "changed".to_owned()).map_err(|error| Error::Unavailable(error.to_string()))
                }
                Action::Grow { topic, partitions } => {
                    let grown = cluster.admin().grow_topic(topic, *partitions).await;
                    grown.map_err(|error| Error::Unavailable(error.to_string()))?;
                    cluster.await_partition(&TopicPartition::new(topic.as_str(), partitions - 1)).await;
                    self.topics.get_mut(topic).expect("the parser has seen it created").partitions = *partitions;
                    Ok(format!("it has {partitions} partitions"))
                }
                Action::Produce(step) => {
                    let topic = self.topics.get_mut(&step.topic).expect("the parser has seen it created");
                    let (batches, outcome) = step.run(&cluster.bootstrap_servers(), topic.produced + 1).await?;
                    topic.produced += step.count;
                    self.last_batches = batches;
                    Ok(outcome)
                }
                Action::Consume(step) => {
                    self.last_consumed = step.run(&cluster.bootstrap_servers()).await?;
                    Ok(self.last_consumed.clone())
                }
                Action::Write(batch) => {
                    self.last_write = batch.write(cluster, &self.topics[batch.partition.topic()].ledger).await?;
                    Ok(self.last_write.clone())
                }
                Action::Load { topic, acks, rate } => {
                    self.writers += 1;
                    let topic = self.topics.get_mut(topic).expect("the parser has seen it created");
                    let shape = Shape { acks: *acks, rate: *rate, partitions: topic.partitions };
                    topic.loads.push(Load::start(
                        &cluster.bootstrap_servers(),
                        WRITER_ID,
                        topic.ledger.clone(),
                        self.writers,
                        shape,
                    )?);
                    Ok(format!("writing {rate} records a second"))
                }
                Action::Join { group, member, topic, options } => {
                    self.forget_pauses(group);
                    let joining = Member::join(&cluster.bootstrap_servers(), group, member, topic, options)?;
                    self.members.insert(member.clone(), joining);
                    Ok("joining".to_owned())
                }
                Action::Leave { member } => {
                    let leaving = self.members.remove(member).expect("the parser has seen it join");
                    self.forget_pauses(leaving.group());
                    leaving.leave().await;
                    Ok("left".to_owned())
                }
                Action::Producer { name, transactional_id, timeout } => {
                    let servers = cluster.bootstrap_servers();
                    let producer = TransactionalProducer::start(&servers, name, transactional_id, *timeout).await?;
                    Ok(self.producers.entry(name.clone()).or_insert(producer).answer().to_owned())
                }
                Action::Send { producer, partition, count } => {
                    Ok(self.producer(producer).send(partition, *count).await)
                }
                Action::End { producer, commit } => Ok(self.producer(producer).end(*commit).await),
                Action::Fault(fault) => Ok(cluster.apply(fault).await?.to_string()),
                Action::Wait(time) => {
                    sleep(*time).await;
                    Ok(String::new())
                }
                Action::Explain(partition) => {
                    let evidence = cluster.evidence_with_owner(partition).await?;
                    Ok(evidence.map_or("No broker answers.".to_owned(), |evidence| evidence.explain().to_string()))
                }
                Action::Expect(measure, test) => self.expect(measure, test).await,
            }
        })
    }
}

fn rotated(replicas: &[i32], index: i32) -> Vec<i32> {
    replicas.iter().cycle().skip(index as usize % replicas.len()).take(replicas.len()).copied().collect()
}
