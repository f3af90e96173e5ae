//! A forecast in words.

use highwater_metadata::NodeId;
use highwater_metadata::display::{Brokers, Count, List};
use highwater_metadata::query::what_if::{
    ForecastTotals, Hypothesis, LossRisk, NodeFault, PartitionForecast, QuorumForecast, Situation, Unknown, Writability,
};

use super::world::World;

pub fn quorum(situation: &Situation, hypothesis: &Hypothesis, after: &World<'_>) -> QuorumForecast {
    let before = situation.active_controller.is_some();
    let voters = situation.voters.len();
    let working = if after.has_quorum { after.electable.len() } else { after.voters_up.len() };
    let needed = voters / 2 + 1;
    let count = format!("{working} of {voters} working, {needed} needed");
    let text = match (situation.active_controller, after.has_quorum) {
        (Some(active), true) if hypothesis.fault == NodeFault::Restart && hypothesis.nodes.contains(&active) => {
            format!("The controllers would have their quorum after the restart ({count}), and hold an election.")
        }
        (Some(active), true) if after.electable.contains(&active) => {
            format!("The controllers would keep their quorum ({count}).")
        }
        (Some(active), true) => {
            format!("The controllers would keep their quorum ({count}), and elect a successor to {active}.")
        }
        (None, true) => format!("The controllers would regain their quorum ({count})."),
        (_, false) => {
            let cause = if working < needed { count } else { format!("no {needed} of them in touch") };
            let verb = if before { "lose their" } else { "still have no" };
            format!("The controllers would {verb} quorum ({cause}), so no failed replica could be replaced.")
        }
    };
    QuorumForecast {
        before,
        after: after.has_quorum,
        voters: situation.voters.keys().copied().collect(),
        up: after.voters_up.iter().copied().collect(),
        text,
    }
}

pub fn summary(totals: &ForecastTotals) -> String {
    if totals.affected == 0 {
        return "No partition would be affected.".to_owned();
    }
    let parts = [
        (totals.new_leader, "with a new leader"),
        (totals.offline, "offline"),
        (totals.refusing_acks_all, "taking no acks=all writes"),
        (totals.could_lose_records, "at risk of losing records"),
    ];
    let parts: Vec<_> = parts.iter().filter(|(count, _)| *count > 0).map(|(n, what)| format!("{n} {what}")).collect();
    let affected = Count(totals.affected as i64, "partition");
    match (&parts[..], totals.uncertain) {
        ([], _) => format!("{affected} would be affected, with no change of leader."),
        (_, 0) => format!("{affected} would be affected: {}.", List(&parts)),
        (_, uncertain) => format!("{affected} would be affected, {uncertain} in doubt. At worst: {}.", List(&parts)),
    }
}

pub fn partition(it: &PartitionForecast, can_decide: bool) -> String {
    let mut leaders: Vec<NodeId> = it.leaders.iter().flatten().copied().collect();
    leaders.sort_unstable();
    let may_be_offline = it.leaders.contains(&None);
    let named = Brokers(&leaders, "or");
    let mut clauses = Vec::new();
    if it.interrupted {
        clauses.push("offline during the restart".to_owned());
    }
    clauses.push(match it.leader_before {
        _ if leaders.is_empty() && !can_decide => "offline, with no controller to elect a leader".to_owned(),
        _ if leaders.is_empty() && it.waits_for.is_empty() => "offline".to_owned(),
        _ if leaders.is_empty() => format!("offline, waiting for {}", Brokers(&it.waits_for, "or")),
        _ if may_be_offline => format!("either offline, or led by {named}"),
        Some(before) if leaders == [before] => format!("{named} still leads"),
        Some(before) if !leaders.contains(&before) => format!("{named} takes over from broker {before}"),
        _ => format!("{named} leads"),
    });
    if !may_be_offline {
        let is_short = it.isr.len() + it.catching_up.len() < it.min_isr.into();
        clauses.extend((!it.isr.is_empty() && it.acks_all != Writability::TimedOut).then(|| {
            let joining = (!it.catching_up.is_empty()).then(|| format!(", and later {}", List(&it.catching_up)));
            format!("in sync: {}{}", List(&it.isr), joining.unwrap_or_default())
        }));
        clauses.extend(match it.acks_all {
            Writability::Accepted => None,
            Writability::AfterCatchUp => Some(format!("refuses acks=all writes until {} are in sync", it.min_isr)),
            Writability::TimedOut => Some("acks=all writes time out, waiting for a failed replica".to_owned()),
            Writability::Refused if is_short || !it.catching_up.is_empty() => {
                Some(format!("refuses acks=all writes, which need {} in sync", it.min_isr))
            }
            Writability::Refused => Some("refuses writes, because the leader cannot store them".to_owned()),
        });
    }
    clauses.extend(it.could_lose_records.map(|risk| {
        let cause = match risk {
            LossRisk::Unflushed => "that no complete replica has flushed",
            LossRisk::UncleanElection => "in an unclean election",
            LossRisk::Wiped => "because no complete replica is left",
        };
        format!("could lose records {cause}")
    }));
    let unknowns = it.depends_on.iter().map(|unknown| match unknown {
        Unknown::Order => "which node is quickest",
        Unknown::Logs => "what the logs hold",
        Unknown::Shutdown => "whether the last stop was clean",
        Unknown::CatchUp => "whether a replica catches up first",
        Unknown::Suspect => "what becomes of a suspect broker",
    });
    let unknowns: Vec<_> = unknowns.collect();
    clauses.extend((!unknowns.is_empty()).then(|| format!("this depends on {}", unknowns.join(", and on "))));
    clauses.join("; ")
}

pub fn notes(
    situation: &Situation,
    hypothesis: &Hypothesis,
    after: &World<'_>,
    totals: &ForecastTotals,
    is_cut_short: bool,
) -> Vec<String> {
    let fault = hypothesis.fault;
    let voters_hit = hypothesis.nodes.iter().filter(|id| situation.voters.contains_key(id)).count();
    let is_disk = matches!(fault, NodeFault::DiskFull | NodeFault::DiskError | NodeFault::DiskHang);
    let is_abrupt = !matches!(fault, NodeFault::Start | NodeFault::Resume);
    let notes = [
        (hypothesis.topics.len() < situation.image.topics.len(), "The cluster has other topics, which are left out."),
        (
            situation.active_controller.is_none(),
            "No controller is active, so this rests on what one broker last heard, and on who answers it.",
        ),
        (after.has_quorum && !after.can_decide, "No broker would reach a controller, so no leader could change."),
        (
            fault == NodeFault::Wipe && 2 * voters_hit >= situation.voters.len() && voters_hit > 0,
            "Half of the controllers or more would lose their disks, so the cluster's metadata could be lost.",
        ),
        (is_abrupt && totals.new_leader > 0, "A write with acks=1 is lost if only the old leader has it."),
        (
            !after.returning.is_empty() && fault != NodeFault::Resume,
            "This assumes that each broker comes back with its own disk.",
        ),
        (is_disk && totals.affected > 0, "This is for partitions that are written to. An idle one may not notice."),
        (is_cut_short, "The brokers can return in too many orders to try, so other leaders are possible."),
    ];
    notes.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_owned()).collect()
}
