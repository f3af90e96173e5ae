//! `kafka-reassign-partitions`: moves partitions as a JSON file says, under Kafka's replication throttles.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};
use highwater_client::admin::{Reassignment, Resource, SettingChange};
use highwater_client::{Admin, Error, ErrorCode, TopicPartition};
use highwater_metadata::display::Text;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::command_line::lacks;
use super::connection::Connection;
use crate::failure::{Failure, happened};
use crate::output::{cell, json_line, print};

const RATES: [&str; 2] = ["leader.replication.throttled.rate", "follower.replication.throttled.rate"];
const REPLICA_LISTS: [&str; 2] = ["leader.replication.throttled.replicas", "follower.replication.throttled.replicas"];
const ANY_DIRECTORY: &str = "any";

/// Plan, start, verify, list and cancel reassignments
#[derive(Args)]
#[command(group = ArgGroup::new("action").required(true))]
// Here --broker-list has ids, and is not the old name of --bootstrap-server.
#[command(mut_arg("bootstrap_server", |option| option.alias(None)))]
pub struct Arguments {
    #[command(flatten)]
    connection: Connection,
    #[arg(long, group = "action", requires_all = ["topics_to_move_json_file", "broker_list"])]
    generate: bool,
    #[arg(long, group = "action", requires = "reassignment_json_file")]
    execute: bool,
    #[arg(long, group = "action", requires = "reassignment_json_file")]
    verify: bool,
    #[arg(long, group = "action", requires = "reassignment_json_file")]
    cancel: bool,
    #[arg(long, group = "action")]
    list: bool,
    #[arg(long, value_name = "FILE")]
    reassignment_json_file: Option<PathBuf>,
    #[arg(long, value_name = "FILE")]
    topics_to_move_json_file: Option<PathBuf>,
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    broker_list: Vec<i32>,
    #[arg(long)]
    disable_rack_aware: bool,
    /// Bytes per second. A negative value sets none
    #[arg(long, value_name = "RATE", default_value_t = -1)]
    throttle: i64,
    /// Start although other reassignments are under way
    #[arg(long)]
    additional: bool,
    #[arg(long)]
    preserve_throttles: bool,
    #[arg(long)]
    disallow_replication_factor_change: bool,
    /// This bounds moves between directories, so it has no effect
    #[arg(long, value_name = "MS")]
    timeout: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct AssignmentFile {
    version: Option<u32>,
    partitions: Vec<AssignmentEntry>,
}

#[derive(Serialize, Deserialize)]
struct AssignmentEntry {
    topic: String,
    partition: i32,
    replicas: Vec<i32>,
    #[serde(default)]
    log_dirs: Vec<String>,
}

#[derive(Deserialize)]
struct TopicsFile {
    topics: Vec<TopicEntry>,
}

#[derive(Deserialize)]
struct TopicEntry {
    topic: String,
}

type Assignment = BTreeMap<TopicPartition, Vec<i32>>;

impl Arguments {
    pub async fn run(self) -> Result<(), Failure> {
        let wanted = self.reassignment_json_file.as_deref().map(read_assignment).transpose()?.unwrap_or_default();
        let admin = &self.connection.admin().await?;
        if let Some(file) = self.topics_to_move_json_file.as_deref().filter(|_| self.generate) {
            return self.generate(admin, read_json(file)?).await;
        }
        let moving = admin.list_reassignments().await?;
        if self.list {
            return print(&list_text(&moving));
        }
        if self.execute {
            return self.execute(admin, &wanted, &moving).await;
        }
        if self.verify {
            verify(admin, &wanted, &moving).await?;
        } else {
            cancel(admin, &wanted, &moving).await?;
        }
        if !self.preserve_throttles && (self.cancel || moving.is_empty()) {
            clear_throttles(admin, &wanted).await?;
        }
        Ok(())
    }

    async fn generate(&self, admin: &Admin, file: TopicsFile) -> Result<(), Failure> {
        let live = admin.describe_cluster().await?.brokers;
        let mut racks = BTreeMap::new();
        for id in &self.broker_list {
            let broker = live.iter().find(|broker| broker.id == *id).ok_or_else(|| unknown_broker(*id))?;
            if racks.insert(*id, broker.rack.as_deref().filter(|_| !self.disable_rack_aware)).is_some() {
                return Err(Failure::usage(format_args!("--broker-list names broker {id} twice")));
            }
        }
        let current = read_replicas(admin, file.topics.iter().map(|entry| &*entry.topic)).await?;
        let mut placer = Placer { racks, leaders: BTreeMap::new(), followers: BTreeMap::new() };
        let mut proposed = Assignment::new();
        for (name, replicas) in &current {
            let problem = || format!("{} has {} replicas, and --broker-list has fewer", label(name), replicas.len());
            proposed.insert(name.clone(), placer.place(replicas.len()).ok_or_else(|| Failure::Refused(problem()))?);
        }
        print(&format!(
            "Current partition replica assignment\n{}\n\nProposed partition reassignment configuration\n{}",
            to_json(&current),
            to_json(&proposed)
        ))
    }

    async fn execute(&self, admin: &Admin, wanted: &Assignment, moving: &[Reassignment]) -> Result<(), Failure> {
        if !moving.is_empty() && !self.additional {
            let advice = "pass --additional to start these as well, or to change the throttle";
            return Err(Failure::Refused(format!("a reassignment is under way; {advice}")));
        }
        let live = admin.describe_cluster().await?.brokers;
        if let Some(id) = wanted.values().flatten().find(|id| live.iter().all(|broker| broker.id != **id)) {
            return Err(unknown_broker(*id));
        }
        let mut current = read_replicas(admin, wanted.keys().map(TopicPartition::topic)).await?;
        current.retain(|name, _| wanted.contains_key(name));
        // Each move is the replicas that have the records, and those that it ends with.
        let mut moves: BTreeMap<_, _> = moving
            .iter()
            .map(|it| (&it.partition, (without(&it.replicas, &it.adding), without(&it.replicas, &it.removing))))
            .collect();
        for (name, target) in wanted {
            let replicas = current.get(name).ok_or_else(|| Failure::Refused(format!("there is no {}", label(name))))?;
            let (_, old_target) = moves.entry(name).or_insert_with(|| (replicas.clone(), replicas.clone()));
            if self.disallow_replication_factor_change && old_target.len() != target.len() {
                return Err(Failure::Refused(format!("this would change the replication factor of {}", label(name))));
            }
            old_target.clone_from(target);
        }
        print(&format!(
            "Current partition replica assignment\n\n{}\n\nSave this to use as the --reassignment-json-file option \
             during rollback",
            to_json(&current)
        ))?;
        if self.throttle >= 0 {
            let live: Vec<_> = live.iter().map(|broker| broker.id).collect();
            set_throttles(admin, &moves, &live, self.throttle).await?;
        }
        all_accepted(admin.reassign(&Vec::from_iter(wanted.clone())).await?, None)?;
        print(&format!(
            "Successfully started partition reassignment{} for {}",
            plural(wanted.len()),
            cell(wanted.keys().map(label))
        ))
    }
}

/// Spreads each partition over the racks, and the leaders and the followers over the brokers.
struct Placer<'a> {
    racks: BTreeMap<i32, Option<&'a str>>,
    leaders: BTreeMap<i32, usize>,
    followers: BTreeMap<i32, usize>,
}

impl Placer<'_> {
    fn place(&mut self, factor: usize) -> Option<Vec<i32>> {
        let mut replicas = Vec::new();
        while replicas.len() < factor {
            let loads = if replicas.is_empty() { &mut self.leaders } else { &mut self.followers };
            let mates =
                |rack: &Option<&str>| replicas.iter().filter(|id| rack.is_some() && self.racks[*id] == *rack).count();
            let free = self.racks.iter().filter(|(id, _)| !replicas.contains(*id));
            // Among equals, the broker after the last one comes first, which keeps the followers even to the end.
            let wraps = |id: &i32| replicas.last().is_some_and(|last| id < last);
            let (&id, _) = free.min_by_key(|(id, rack)| (mates(rack), loads.get(*id).copied(), wraps(id)))?;
            *loads.entry(id).or_default() += 1;
            replicas.push(id);
        }
        Some(replicas)
    }
}

async fn verify(admin: &Admin, wanted: &Assignment, moving: &[Reassignment]) -> Result<(), Failure> {
    let topics = admin.list_topics().await?;
    let lines = wanted.iter().map(|(name, target)| {
        let topic = topics.iter().find(|topic| topic.name == name.topic());
        let partition = topic.and_then(|topic| topic.partitions.get(usize::try_from(name.partition()).ok()?));
        let replicas = partition.map_or(&[][..], |partition| &partition.replicas);
        let is_moving = moving.iter().any(|it| it.partition == *name);
        let name = label(name);
        if is_moving {
            format!("Reassignment of partition {name} is still in progress.\n")
        } else if replicas == target {
            format!("Reassignment of partition {name} is completed.\n")
        } else {
            let (replicas, target) = (cell(replicas), cell(target));
            format!("There is no active reassignment of partition {name}, but replica set is {replicas} rather than {target}.\n")
        }
    });
    print(&format!("Status of partition reassignment:\n{}\n", String::from_iter(lines)))
}

async fn cancel(admin: &Admin, wanted: &Assignment, moving: &[Reassignment]) -> Result<(), Failure> {
    let names: Vec<_> = moving.iter().map(|it| it.partition.clone()).filter(|name| wanted.contains_key(name)).collect();
    if names.is_empty() {
        return print("None of the specified partition reassignments are active.");
    }
    all_accepted(admin.cancel_reassignments(&names).await?, Some(ErrorCode::NO_REASSIGNMENT_IN_PROGRESS))?;
    print(&format!(
        "Successfully cancelled partition reassignment{} for: {}",
        plural(names.len()),
        cell(names.iter().map(label))
    ))
}

/// As in Kafka, the replicas that have the records are throttled as leaders, and the new ones as followers.
async fn set_throttles(
    admin: &Admin,
    moves: &BTreeMap<&TopicPartition, (Vec<i32>, Vec<i32>)>,
    live: &[i32],
    rate: i64,
) -> Result<(), Failure> {
    let mut lists = BTreeMap::<&str, [Vec<String>; 2]>::new();
    let mut brokers = BTreeSet::new();
    for (name, (sources, target)) in moves {
        for (list, ids) in lists.entry(name.topic()).or_default().iter_mut().zip([sources, &without(target, sources)]) {
            list.extend(ids.iter().map(|id| format!("{}:{id}", name.partition())));
            brokers.extend(ids.iter().copied().filter(|id| live.contains(id)));
        }
    }
    for (topic, lists) in lists {
        let changes: Vec<_> =
            REPLICA_LISTS.iter().zip(lists).map(|(name, list)| SettingChange::set(*name, list.join(","))).collect();
        admin.alter_settings(&Resource::Topic(topic.to_owned()), &changes).await?;
    }
    for id in brokers {
        admin
            .alter_settings(&Resource::Broker(id), &RATES.map(|name| SettingChange::set(name, rate.to_string())))
            .await?;
    }
    print(&format!(
        "Warning: the throttle stays until --verify finds the reassignment complete.\n\
         The inter-broker throttle limit was set to {rate} B/s"
    ))
}

async fn clear_throttles(admin: &Admin, wanted: &Assignment) -> Result<(), Failure> {
    let brokers: Vec<_> = admin.describe_cluster().await?.brokers.iter().map(|broker| broker.id).collect();
    print(&format!("Clearing broker-level throttles on broker{} {}", plural(brokers.len()), cell(&brokers)))?;
    for id in brokers {
        admin.alter_settings(&Resource::Broker(id), &RATES.map(SettingChange::reset)).await?;
    }
    let topics: BTreeSet<_> = wanted.keys().map(TopicPartition::topic).collect();
    print(&format!("Clearing topic-level throttles on topic{} {}", plural(topics.len()), Text(&cell(&topics))))?;
    for topic in topics {
        let cleared =
            admin.alter_settings(&Resource::Topic(topic.to_owned()), &REPLICA_LISTS.map(SettingChange::reset)).await;
        happened(cleared, Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION))?;
    }
    Ok(())
}

fn list_text(moving: &[Reassignment]) -> String {
    if moving.is_empty() {
        return "No partition reassignments found.".to_owned();
    }
    let part = |name, ids: &[i32]| if ids.is_empty() { String::new() } else { format!(" {name}: {}.", cell(ids)) };
    let lines = moving.iter().map(|it| {
        let parts = [part("replicas", &it.replicas), part("adding", &it.adding), part("removing", &it.removing)];
        format!("{}:{}\n", label(&it.partition), parts.concat())
    });
    format!("Current partition reassignments:\n{}", String::from_iter(lines))
}

async fn read_replicas(admin: &Admin, topics: impl Iterator<Item = &str>) -> Result<Assignment, Failure> {
    let mut assignment = Assignment::new();
    for name in BTreeSet::from_iter(topics) {
        let topic = admin.describe_topic(name).await?;
        assignment
            .extend(topic.topic_partitions().into_iter().zip(topic.partitions.iter().map(|it| it.replicas.clone())));
    }
    Ok(assignment)
}

fn read_assignment(path: &Path) -> Result<Assignment, Failure> {
    let file: AssignmentFile = read_json(path)?;
    let invalid = |problem: String| Failure::usage(format_args!("{}: {problem}", path.display()));
    if file.version.is_some_and(|version| version != 1) || file.partitions.is_empty() {
        return Err(invalid("expected version 1, and at least one partition".to_owned()));
    }
    let mut assignment = Assignment::new();
    for AssignmentEntry { topic, partition, replicas, log_dirs } in file.partitions {
        let name = TopicPartition::new(topic.as_str(), partition);
        if log_dirs.iter().any(|directory| directory != ANY_DIRECTORY) {
            return Err(lacks("log_dirs other than \"any\", since a broker has one directory"));
        }
        if replicas.is_empty() || BTreeSet::from_iter(&replicas).len() < replicas.len() {
            return Err(invalid(format!("{} needs at least one replica, and none twice", label(&name))));
        }
        if assignment.insert(name.clone(), replicas).is_some() {
            return Err(invalid(format!("{} is listed twice", label(&name))));
        }
    }
    Ok(assignment)
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Failure> {
    let invalid =
        |error: &dyn std::error::Error| Failure::usage(format_args!("cannot read {}: {error}", path.display()));
    let text = std::fs::read_to_string(path).map_err(|error| invalid(&error))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| invalid(&error))
}

fn to_json(assignment: &Assignment) -> String {
    let partitions = assignment.iter().map(|(name, replicas)| AssignmentEntry {
        topic: name.topic().to_owned(),
        partition: name.partition(),
        replicas: replicas.clone(),
        log_dirs: vec![ANY_DIRECTORY.to_owned(); replicas.len()],
    });
    json_line(&AssignmentFile { version: Some(1), partitions: partitions.collect() })
}

fn all_accepted(
    results: BTreeMap<TopicPartition, Result<(), Error>>,
    excused: Option<ErrorCode>,
) -> Result<(), Failure> {
    let errors = results.into_values().filter_map(|result| happened(result, excused).err());
    let errors: Vec<_> = errors.map(|error| error.to_string()).collect();
    if errors.is_empty() { Ok(()) } else { Err(Failure::Refused(errors.join("; "))) }
}

fn unknown_broker(id: i32) -> Failure {
    Failure::Refused(format!("broker {id} is not a live broker of this cluster"))
}

fn without(ids: &[i32], others: &[i32]) -> Vec<i32> {
    ids.iter().copied().filter(|id| !others.contains(id)).collect()
}

/// Kafka's way to write a partition.
fn label(name: &TopicPartition) -> String {
    format!("{}-{}", Text(name.topic()), name.partition())
}

fn plural(count: usize) -> &'static str {
    if count == 1 { "" } else { "s" }
}
