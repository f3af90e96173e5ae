//! An operator, who creates and deletes topics, moves replicas and leaders, and changes the voters.

use std::collections::BTreeSet;
use std::sync::Arc;

use highwater_client::admin::{Election, NewTopic, Resource, SettingChange};
use highwater_client::{Admin, Error, ErrorCode, Producer, Record, TopicPartition};
use highwater_metadata::{MoveGoal, NodeId};
use tokio::time::sleep;
use tracing::{debug, info};

use super::{Client, Context, RETRY_PAUSE};
use crate::cluster::controller_address;
use crate::whole_nodes::history::Violation;
use crate::whole_nodes::plan::{Cleanup, RETENTION};
use crate::whole_nodes::{millis, pick};

const ACTIVITY: &str = "a change by the operator";
/// With fewer voters, the quorum would not survive a lasting fault or a wiped node.
const FEWEST_VOTERS: usize = 3;
const MOST_EXTRA_TOPICS: usize = 3;

struct Operator {
    client: Client,
    admin: Admin,
    producer: Producer,
    topics_named: usize,
    /// The topics whose creation was acknowledged, and that nobody has tried to delete.
    created: Vec<String>,
    /// The topics whose creation and deletion were both acknowledged.
    deleted: Vec<String>,
    goals: Vec<MoveGoal>,
    /// The only controller that is ever removed. An unanswered removal may take effect at any time.
    movable_voter: Option<u8>,
}

/// Creates the topics of the plan, once every broker has registered.
pub async fn create_topics(context: Arc<Context>) {
    let admin = Client::checker(context.clone()).admin();
    while !admin.describe_cluster().await.is_ok_and(|found| found.brokers.len() == context.plan.layout.brokers.len()) {
        sleep(RETRY_PAUSE).await;
    }
    for topic in &context.plan.topics {
        let new = NewTopic::new(&topic.name).partitions(topic.partitions);
        let new = match topic.cleanup {
            Cleanup::None => new,
            Cleanup::Retention => new.setting("retention.ms", RETENTION.as_millis().to_string()),
            Cleanup::Compaction => new.setting("cleanup.policy", "compact").setting("min.cleanable.dirty.ratio", "0.1"),
        };
        if let Err(error) = admin.create_topic(&new).await {
            context.history.fail(Violation::new("the topics were not created", error.to_string()));
        }
    }
}

/// Returns each partition of the plan with the brokers in its ISR.
pub async fn list_replicas(context: Arc<Context>) -> Vec<(TopicPartition, Vec<u8>)> {
    let admin = Client::checker(context.clone()).admin();
    let mut replicas = Vec::new();
    for topic in &context.plan.topics {
        match admin.describe_topic(&topic.name).await {
            Ok(described) => replicas.extend(described.partitions.iter().map(|each| {
                (
                    TopicPartition::new(topic.name.as_str(), each.partition),
                    each.isr.iter().map(|&id| id as u8).collect(),
                )
            })),
            Err(error) => context.history.fail(Violation::new("a topic was lost", error.to_string())),
        }
    }
    replicas
}

pub async fn run(mut client: Client) {
    let context = client.context.clone();
    context.history.expect_progress(ACTIVITY.to_owned());
    let controllers = &context.plan.layout.controllers;
    let mut operator = Operator {
        admin: client.admin(),
        producer: client.producer().delivery_timeout(super::API_TIMEOUT).build().expect("the settings are valid"),
        topics_named: 0,
        created: Vec::new(),
        deleted: Vec::new(),
        goals: Vec::new(),
        movable_voter: (controllers.len() > FEWEST_VOTERS).then(|| pick(&mut client.random, controllers)),
        client,
    };
    // The first change comes at once, and the others when the internal topics have all their replicas.
    let mut outcome = operator.change_setting().await;
    let mut began = context.history.now();
    while !context.stop.is_cancelled() {
        match outcome {
            Ok(()) => context.history.note_progress(ACTIVITY.to_owned(), began),
            Err(error) => debug!("the operator's change has failed: {error}"),
        }
        sleep(millis(&mut operator.client.random, 500..3000)).await;
        began = context.history.now();
        outcome = operator.change_something().await;
    }
    operator.check_topics().await;
}

impl Operator {
    async fn change_something(&mut self) -> Result<(), Error> {
        match self.client.random.u8(..10) {
            0 | 1 if self.created.len() < MOST_EXTRA_TOPICS => self.create_topic().await,
            0..3 if !self.created.is_empty() => self.delete_topic().await,
            3 | 4 => self.reassign().await,
            5 | 6 => self.start_or_cancel_moves().await,
            7 => self.elect_preferred_leaders().await,
            8 | 9 if self.movable_voter.is_some() => self.change_voters().await,
            _ => self.change_setting().await,
        }
    }

    async fn create_topic(&mut self) -> Result<(), Error> {
        self.topics_named += 1;
        let name = format!("extra-{}", self.topics_named);
        info!("the operator creates {name}");
        self.admin.create_topic(&NewTopic::new(&name).partitions(self.client.random.i32(1..=2))).await?;
        // Nobody reads this record. It gives the deletion a segment to remove.
        _ = self.producer.send(Record::new(&name).value("value")).await;
        self.created.push(name);
        Ok(())
    }

    async fn delete_topic(&mut self) -> Result<(), Error> {
        let name = self.created.remove(0);
        info!("the operator deletes {name}");
        self.admin.delete_topic(&name).await?;
        self.deleted.push(name);
        Ok(())
    }

    async fn change_setting(&mut self) -> Result<(), Error> {
        let topic = pick(&mut self.client.random, &self.client.context.plan.topics).name;
        let bytes = self.client.random.u32(2048..20_000).to_string();
        info!("the operator sets segment.bytes of {topic} to {bytes}");
        self.admin.alter_settings(&Resource::Topic(topic), &[SettingChange::set("segment.bytes", bytes)]).await
    }

    async fn reassign(&mut self) -> Result<(), Error> {
        let Client { context, random, .. } = &mut self.client;
        let partition = pick(random, &context.plan.partitions());
        let mut replicas = Vec::from_iter(context.plan.layout.brokers.iter().map(|&id| i32::from(id)));
        random.shuffle(&mut replicas);
        replicas.truncate(context.plan.replicas);
        info!("the operator moves {partition} to {replicas:?}");
        self.admin.reassign(&[(partition, replicas)]).await?.into_values().collect()
    }

    async fn start_or_cancel_moves(&mut self) -> Result<(), Error> {
        if let Some(&goal) = self.goals.last() {
            info!("the operator cancels {goal}");
            self.admin.cancel_moves(goal).await?;
            self.goals.pop();
            return Ok(());
        }
        let Client { context, random, .. } = &mut self.client;
        let broker = NodeId(pick(random, &context.plan.layout.brokers).into());
        let goal = pick(random, &[MoveGoal::Drain { broker }, MoveGoal::Drain { broker }, MoveGoal::Rebalance]);
        info!("the operator starts {goal}");
        self.goals.push(goal);
        self.admin.start_moves(goal, None).await.map(drop)
    }

    async fn elect_preferred_leaders(&mut self) -> Result<(), Error> {
        info!("the operator elects the preferred leaders");
        let results = self.admin.elect_leaders(Election::Preferred, &self.client.context.plan.partitions()).await?;
        let is_needless = |error: &Error| error.code() == Some(ErrorCode::ELECTION_NOT_NEEDED);
        results.into_values().filter(|result| !result.as_ref().is_err_and(is_needless)).collect()
    }

    /// Adds a controller that does not vote. If all do, this removes one.
    async fn change_voters(&mut self) -> Result<(), Error> {
        let quorum = self.admin.describe_quorum().await?;
        let controllers = &self.client.context.plan.layout.controllers;
        let votes = |id: u8| quorum.voters.iter().any(|voter| voter.id == i32::from(id));
        if let Some(&id) = controllers.iter().find(|&&id| !votes(id)) {
            info!("the operator adds the voter {id}");
            return self.admin.add_controller(id.into(), &controller_address(id).to_string(), None).await;
        }
        let id = self.movable_voter.expect("there are enough controllers");
        info!("the operator removes the voter {id}");
        self.admin.remove_controller(id.into(), None).await
    }

    async fn check_topics(&self) {
        // The broker that answers may be a moment behind the last change.
        sleep(super::REQUEST_TIMEOUT).await;
        let listed = loop {
            match self.admin.list_topics().await {
                Ok(topics) => break BTreeSet::from_iter(topics.into_iter().map(|topic| topic.name)),
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        };
        if let Some(name) = self.created.iter().find(|&name| !listed.contains(name)) {
            self.client.history().fail(Violation::new("a topic was lost", name.clone()));
        }
        if let Some(name) = self.deleted.iter().find(|&name| listed.contains(name)) {
            self.client.history().fail(Violation::new("a deleted topic came back", name.clone()));
        }
    }
}
