//! `highwater topic reassign` and `elect`, and changing a replication factor.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use clap::Args;
use highwater_client::admin::Election;
use highwater_client::{Admin, Error, ErrorCode, TopicDescription, TopicPartition};
use highwater_metadata::display::Count;
use serde_json::json;

use crate::failure::Failure;
use crate::options::{Selector, broker_id};
use crate::output::{Progress, cell, remark, show, table};

const REASSIGN_EXAMPLES: &str = "Examples:
  highwater topic reassign orders/0 --to 3,1,2
  highwater topic reassign
  highwater topic reassign orders --cancel";
const ELECT_EXAMPLES: &str = "Examples:
  highwater topic elect
  highwater topic elect orders/0 --unclean";
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// Move a partition to other brokers; or list or cancel the moves that are under way
#[derive(Args)]
#[command(after_help = REASSIGN_EXAMPLES)]
pub struct Reassign {
    #[arg(value_name = "TOPIC[/PARTITION]")]
    target: Option<Selector>,
    /// The new replicas, preferred leader first. For a whole topic, the order rotates by partition
    #[arg(long, visible_alias = "replicas", value_name = "BROKERS", value_delimiter = ',', requires = "target")]
    #[arg(value_parser = broker_id())]
    to: Vec<i32>,
    /// Let --to name fewer brokers than a partition has now, which lowers its replication factor
    #[arg(long, requires = "to")]
    allow_fewer_replicas: bool,
    /// Stop moving, and go back to the old replicas
    #[arg(long, conflicts_with = "to", requires = "target")]
    cancel: bool,
    /// Return once the move has started
    #[arg(long, requires = "to")]
    no_wait: bool,
}

/// Give leadership back to the preferred leaders, or force a leader on an offline partition
#[derive(Args)]
#[command(after_help = ELECT_EXAMPLES)]
pub struct Elect {
    /// [default: every topic]
    #[arg(value_name = "TOPIC[/PARTITION]")]
    target: Option<Selector>,
    /// Elect a replica that may lack acknowledged records. `highwater explain` says what is at risk
    #[arg(long, requires = "target")]
    unclean: bool,
}

type Moves = Vec<(TopicPartition, Vec<i32>)>;
type Results = BTreeMap<TopicPartition, Result<(), Error>>;

impl Reassign {
    pub async fn run(self, admin: &Admin, json: bool) -> Result<(), Failure> {
        if BTreeSet::from_iter(&self.to).len() < self.to.len() {
            return Err(Failure::usage("--to names a broker twice"));
        }
        let partitions = match &self.target {
            Some(target) => target.resolve(admin).await?,
            None => Vec::new(),
        };
        if self.cancel {
            let mut results = admin.cancel_reassignments(&partitions).await?;
            results.retain(|_, result| !has_code(result, ErrorCode::NO_REASSIGNMENT_IN_PROGRESS));
            return report(&results, "cancelled", "No reassignment is under way.", json);
        }
        if !self.to.is_empty() {
            self.check_factors(admin, &partitions).await?;
            let rotated =
                |turn| self.to.iter().cycle().skip(turn % self.to.len()).take(self.to.len()).copied().collect();
            let moves: Moves = partitions.into_iter().zip((0..).map(rotated)).collect();
            let results = start(admin, &moves, !self.no_wait).await?;
            return report(&results, if self.no_wait { "moving" } else { "moved" }, "", json);
        }
        let mut moves = admin.list_reassignments().await?;
        moves.retain(|moving| self.target.as_ref().is_none_or(|target| target.includes(&moving.partition)));
        let entries = moves.iter().map(|each| {
            let topic = each.partition.topic();
            let partition = each.partition.partition();
            json!({ "topic": topic, "partition": partition, "replicas": each.replicas, "adding": each.adding, "removing": each.removing })
        });
        let rows = moves
            .iter()
            .map(|each| [each.partition.to_string(), cell(&each.replicas), cell(&each.adding), cell(&each.removing)]);
        show(json, &Vec::from_iter(entries), |_| table(["PARTITION", "REPLICAS", "ADDING", "REMOVING"], rows))
    }

    /// Refuses to lower a replication factor unless that was asked for, and tells of every change of one.
    async fn check_factors(&self, admin: &Admin, partitions: &[TopicPartition]) -> Result<(), Failure> {
        let Some(first) = partitions.first() else { return Ok(()) };
        let moves = admin.list_reassignments().await?;
        let topic = admin.describe_topic(first.topic()).await?;
        let mut by_factor = BTreeMap::<usize, Vec<&TopicPartition>>::new();
        for name in partitions {
            // During a move, a partition lists its old replicas and its new ones together.
            let factor = match moves.iter().find(|moving| moving.partition == *name) {
                Some(moving) => moving.replicas.len().saturating_sub(moving.adding.len()),
                None => topic.partitions.get(name.partition() as usize).map_or(0, |each| each.replicas.len()),
            };
            by_factor.entry(factor).or_default().push(name);
        }
        let wanted = self.to.len();
        // The highest comes first, so a refusal precedes every remark.
        for (&factor, names) in by_factor.iter().rev().filter(|(factor, _)| **factor != wanted) {
            let whose = match names[..] {
                [only] => only.to_string(),
                _ => format!("{} partitions of {}", names.len(), topic.name),
            };
            let change = format!("the replication factor of {whose} from {factor} to {wanted}");
            if factor > wanted && !self.allow_fewer_replicas {
                return Err(Failure::Refused(format!(
                    "this would lower {change}; name all {factor} replicas in --to, or pass --allow-fewer-replicas"
                )));
            }
            remark(format_args!("Changing {change}."));
        }
        Ok(())
    }
}

impl Elect {
    pub async fn run(self, admin: &Admin, json: bool) -> Result<(), Failure> {
        let partitions = match &self.target {
            Some(target) => target.resolve(admin).await?,
            None => admin.list_topics().await?.iter().flat_map(TopicDescription::topic_partitions).collect(),
        };
        let election = if self.unclean { Election::Unclean } else { Election::Preferred };
        let mut results = admin.elect_leaders(election, &partitions).await?;
        results.retain(|_, result| !has_code(result, ErrorCode::ELECTION_NOT_NEEDED));
        report(&results, "elected", "No election is needed.", json)
    }
}

pub async fn change_factor(admin: &Admin, name: &str, factor: usize, wait: bool) -> Result<(), Failure> {
    let mut brokers = admin.describe_cluster().await?.brokers;
    // Only a cluster that has this query can have drained brokers.
    if let Ok(report) = admin.describe_moves().await {
        brokers.retain(|broker| !report.brokers.iter().any(|it| it.id.0 == broker.id && it.is_drained));
    }
    let racks = brokers.iter().map(|broker| (broker.id, broker.rack.as_deref())).collect();
    let mut planner = Planner { racks, loads: BTreeMap::new() };
    for topic in admin.list_topics().await? {
        topic
            .partitions
            .iter()
            .flat_map(|each| &each.replicas)
            .for_each(|id| *planner.loads.entry(*id).or_default() += 1);
    }
    if admin.list_reassignments().await?.iter().any(|moving| moving.partition.topic() == name) {
        let advice = format!("wait for that, or cancel it with `highwater topic reassign {name} --cancel`");
        return Err(Failure::Refused(format!("topic {name} is being reassigned: {advice}")));
    }
    let topic = admin.describe_topic(name).await?;
    let mut moves = Moves::new();
    for (name, partition) in topic.topic_partitions().into_iter().zip(&topic.partitions) {
        let live = Count(brokers.len() as i64, "live broker");
        let too_few = || Failure::Refused(format!("replication factor {factor} is more than the {live} can hold"));
        let replicas = planner.resize(&partition.replicas, &partition.isr, factor).ok_or_else(too_few)?;
        if replicas != partition.replicas {
            moves.push((name, replicas));
        }
    }
    Ok(start(admin, &moves, wait).await?.into_values().collect::<Result<(), Error>>()?)
}

/// Chooses replicas to add or remove.
struct Planner<'a> {
    /// The rack of each live broker.
    racks: BTreeMap<i32, Option<&'a str>>,
    loads: BTreeMap<i32, usize>,
}

impl Planner<'_> {
    /// Changes a partition's replica count. It adds brokers from unused racks first, and then the emptiest. It removes
    /// replicas that are out of sync first, and then those on the fullest brokers, other than the preferred leader.
    fn resize(&mut self, replicas: &[i32], isr: &[i32], factor: usize) -> Option<Vec<i32>> {
        let mut replicas = replicas.to_vec();
        while replicas.len() != factor {
            let load = |id: &i32| self.loads.get(id).copied().unwrap_or(0);
            if replicas.len() < factor {
                let sharing = |rack| replicas.iter().filter(|id| self.racks.get(id) == Some(rack)).count();
                let unused = self.racks.iter().filter(|(id, _)| !replicas.contains(id));
                let (&added, _) = unused.min_by_key(|(id, rack)| (sharing(rack), load(id)))?;
                self.loads.insert(added, load(&added) + 1);
                replicas.push(added);
            } else {
                let &removed = replicas.iter().max_by_key(|id| (!isr.contains(id), **id != replicas[0], load(id)))?;
                self.loads.insert(removed, load(&removed).saturating_sub(1));
                replicas.retain(|id| *id != removed);
            }
        }
        Some(replicas)
    }
}

/// Starts the reassignments, which must all be of one topic.
async fn start(admin: &Admin, moves: &Moves, wait: bool) -> Result<Results, Failure> {
    let Some((first, _)) = moves.first() else { return Ok(Results::new()) };
    let results = admin.reassign(moves).await?;
    let accepted: Vec<_> = moves.iter().filter(|(name, _)| results.get(name).is_some_and(Result::is_ok)).collect();
    let mut progress = Progress::new(accepted.len() as u64);
    let mut astray_rounds = 0;
    while wait && !accepted.is_empty() {
        let moving = admin.list_reassignments().await?;
        let topic = admin.describe_topic(first.topic()).await?;
        let is_moving = |name| moving.binary_search_by(|each| each.partition.cmp(name)).is_ok();
        let shown = |name: &TopicPartition| topic.partitions.get(name.partition() as usize).map(|each| &each.replicas);
        let left: Vec<_> = accepted.iter().filter(|(name, to)| is_moving(name) || shown(name) != Some(to)).collect();
        let done = accepted.len() - left.len();
        progress.report(done as u64, format!("{done} of {} moved", Count(accepted.len() as i64, "partition")));
        let Some((name, _)) = left.first() else { break };
        // Metadata may trail the controller for a moment, but not for this long.
        astray_rounds = if left.iter().any(|(name, _)| is_moving(name)) { 0 } else { astray_rounds + 1 };
        if astray_rounds > 25 {
            return Err(Failure::Refused(format!("the reassignment of {name} was cancelled or replaced")));
        }
        tokio::time::sleep(PROGRESS_INTERVAL).await;
    }
    Ok(results)
}

fn has_code(result: &Result<(), Error>, code: ErrorCode) -> bool {
    result.as_ref().is_err_and(|error| error.code() == Some(code))
}

/// Prints what became of each partition, and fails if any was refused.
fn report(results: &Results, success: &str, nothing: &str, json: bool) -> Result<(), Failure> {
    let entries = results.iter().map(|(name, result)| {
        let error = result.as_ref().err().map(ToString::to_string);
        json!({ "topic": name.topic(), "partition": name.partition(), "error": error })
    });
    let succeeded = results.iter().filter(|(_, result)| result.is_ok()).map(|(name, _)| format!("{name} {success}\n"));
    show(
        json,
        &Vec::from_iter(entries),
        |_| if results.is_empty() { nothing.to_owned() } else { succeeded.collect() },
    )?;
    match &results.values().filter_map(|result| result.as_ref().err()).collect::<Vec<_>>()[..] {
        [] => Ok(()),
        [only] => Err((*only).clone().into()),
        errors => {
            errors.iter().for_each(remark);
            Err(Failure::Refused(format!("{} of {} partitions were refused", errors.len(), results.len())))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growing_prefers_a_new_rack_and_then_the_emptiest_broker() {
        let racks = [(1, Some("a")), (2, Some("a")), (3, Some("b")), (4, Some("b"))].into();
        let mut planner = Planner { racks, loads: [(3, 1)].into() };
        assert_eq!(planner.resize(&[1], &[1], 2), Some(vec![1, 4]));
        assert_eq!(planner.resize(&[1], &[1], 2), Some(vec![1, 3]));
        assert_eq!(planner.resize(&[1], &[1], 5), None);
    }

    #[test]
    fn shrinking_drops_what_is_out_of_sync_and_otherwise_keeps_the_preferred_leader() {
        let mut planner = Planner { racks: BTreeMap::new(), loads: [(1, 9), (2, 5)].into() };
        assert_eq!(planner.resize(&[1, 2, 3], &[1, 2, 3], 2), Some(vec![1, 3]));
        assert_eq!(planner.resize(&[1, 2, 3], &[3], 1), Some(vec![3]));
    }
}
