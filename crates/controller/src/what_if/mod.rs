//! Foretells what a fault would do, by running a [`ControllerState`](crate::state::ControllerState) of its own on a copy
//! of the metadata. A broker does this, so it costs the real controller nothing.
//!
//! No rule of elections is repeated here. `world` says which nodes the fault leaves working, and `trial` plays the
//! brokers' part towards the state machine. Whatever the metadata does not show is tried each way, in a trial of its
//! own, and `outcome` merges the results.

mod outcome;
mod sentences;
#[cfg(test)]
mod tests;
mod trial;
mod world;

use std::cmp::Reverse;

use highwater_metadata::query::what_if::{
    Forecast, ForecastTotals, Hypothesis, LONGEST_FORECAST, NodeFault, PartitionForecast, Situation, Unknown,
    Writability,
};
use highwater_metadata::{NodeId, PartitionId};

use self::outcome::Outcome;
use self::trial::{Assumptions, Trial};
use self::world::World;

/// Orders of return are tried only while the trials times the cluster's partitions stay below this.
const WORK_LIMIT: usize = 1_000_000;

/// This is a [`Forecaster`](highwater_metadata::query::what_if::Forecaster).
pub fn forecast(situation: &Situation, hypothesis: &Hypothesis) -> Result<Forecast, String> {
    let image = &situation.image;
    let before = World::present(situation);
    let after = World::after(situation, hypothesis)?;
    let is_touched = |id: &NodeId| {
        hypothesis.nodes.contains(id) || situation.silent_brokers.contains(id) || !after.heard.contains(id)
    };
    let topics = hypothesis.topics.iter().filter_map(|id| image.topics.get(id));
    let touched = topics
        .flat_map(|topic| topic.identified_partitions())
        .filter(|(_, partition)| !hypothesis.cut_links.is_empty() || partition.replicas.iter().any(is_touched));
    let touched: Vec<PartitionId> = touched.map(|(id, _)| id).collect();

    let run = |assumptions: &Assumptions| {
        let trial = Trial::run(situation, hypothesis, &after, assumptions);
        touched.iter().map(|&id| Outcome::of_trial(id, image, &trial, &after)).collect::<Vec<_>>()
    };
    let mut outcomes = run(&Assumptions::default());
    let mut alternatives = alternatives(situation, hypothesis, &before, &after);
    let affordable = (WORK_LIMIT / image.partitions().count().max(1)).max(4);
    let is_cut_short = alternatives.len() > affordable;
    alternatives.truncate(affordable);
    for (unknown, assumptions) in &alternatives {
        outcomes.iter_mut().zip(run(assumptions)).for_each(|(outcome, other)| outcome.merge(other, *unknown));
    }

    let affected = touched
        .iter()
        .zip(outcomes)
        .filter_map(|(&id, outcome)| outcome.into_forecast(id, situation, hypothesis, &before));
    let mut partitions: Vec<_> = affected.collect();
    partitions.sort_by_cached_key(|it| {
        let harm = (it.could_lose_records.is_some(), it.leaders.contains(&None), it.acks_all, has_new_leader(it));
        (Reverse(harm), it.topic.clone(), it.partition)
    });
    let totals = count(&partitions);
    partitions.truncate(hypothesis.limit.min(LONGEST_FORECAST));
    for partition in &mut partitions {
        partition.text = sentences::partition(partition, after.can_decide);
    }
    Ok(Forecast {
        fault: hypothesis.fault,
        nodes: hypothesis.nodes.iter().copied().collect(),
        quorum: sentences::quorum(situation, hypothesis, &after),
        totals,
        summary: sentences::summary(&totals),
        partitions,
        covers_all_topics: hypothesis.topics.len() == situation.image.topics.len(),
        notes: sentences::notes(situation, hypothesis, &after, &totals, is_cut_short),
    })
}

/// Returns the other ways in which things may go, each with the unknown that it stands for.
///
/// The order in which brokers leave needs no trials. It changes only which of the dead ones stay eligible, and all of
/// those do when they leave together.
fn alternatives(
    situation: &Situation,
    hypothesis: &Hypothesis,
    before: &World,
    after: &World,
) -> Vec<(Unknown, Assumptions)> {
    let image = &situation.image;
    let usual = Assumptions::default();
    let mut found = Vec::new();
    let is_catching_up = image.partitions().any(|(_, partition)| before.catching_up(partition).next().is_some());
    if is_catching_up {
        found.push((Unknown::CatchUp, Assumptions { caught_up: true, ..usual }));
    }
    // A node with both roles may take the quorum with it before another has handed over.
    let has_both_roles = |id: &NodeId| image.brokers.contains_key(id) && situation.voters.contains_key(id);
    if hypothesis.fault == NodeFault::Stop && !after.has_quorum && hypothesis.nodes.iter().any(has_both_roles) {
        found.push((Unknown::Order, Assumptions { no_handover: true, ..usual }));
    }
    let crashed = matches!(hypothesis.fault, NodeFault::Start | NodeFault::Restart)
        && after.returning.iter().any(|id| !before.running.contains(id));
    if crashed {
        found.push((Unknown::Shutdown, Assumptions { crashed, ..usual }));
    }
    if crashed || image.partitions().any(|(_, partition)| !partition.unverified.is_empty()) {
        found.push((Unknown::Logs, Assumptions { crashed, lost_records: true, ..usual }));
    }
    for &id in after.returning.iter().filter(|_| after.returning.len() > 1) {
        let first = Assumptions { first: Some(id), ..usual };
        found.push((Unknown::Order, first));
        found.extend(crashed.then_some((Unknown::Order, Assumptions { crashed, ..first })));
    }
    found
}

fn has_new_leader(partition: &PartitionForecast) -> bool {
    partition.leaders.iter().any(|leader| leader.is_some() && *leader != partition.leader_before)
}

fn count(partitions: &[PartitionForecast]) -> ForecastTotals {
    let count = |is_so: fn(&PartitionForecast) -> bool| partitions.iter().filter(|it| is_so(it)).count();
    ForecastTotals {
        affected: partitions.len(),
        new_leader: count(has_new_leader),
        offline: count(|it| it.leaders.contains(&None)),
        refusing_acks_all: count(|it| !it.leaders.contains(&None) && it.acks_all >= Writability::TimedOut),
        could_lose_records: count(|it| it.could_lose_records.is_some()),
        uncertain: count(|it| !it.depends_on.is_empty()),
    }
}
