//! Admin requests: which part decides each, and the settings and elections among them.

use highwater_metadata::protocol::{AdminRequest, ElectionKind, Refusal, RefusalKind, Reply, SettingsChange};
use highwater_metadata::settings::Target;
use highwater_metadata::{Overrides, PartitionId, Reason, Record};

use super::draft::Draft;
use super::topics::{Builder, find_partition, find_topic};
use super::transition::{Trigger, Wish};
use super::{access, reassignment, refusal, topics};

/// Appending could make a list longer than a string of Kafka's protocol can be, and it could then not be described.
const LONGEST_VALUE: usize = i16::MAX as usize;

pub fn decide(draft: &mut Draft<'_>, request: AdminRequest) -> Result<Reply, Refusal> {
    Ok(Reply::Results(match request {
        AdminRequest::CreateTopics(topics) => {
            let mut builder = Builder::new(draft.image());
            return Ok(Reply::Created(topics.into_iter().map(|topic| builder.create(draft, topic)).collect()));
        }
        AdminRequest::CreatePartitions(additions) => {
            let mut builder = Builder::new(draft.image());
            additions.into_iter().map(|addition| builder.add_partitions(draft, addition)).collect()
        }
        AdminRequest::DeleteTopics(ids) => ids.into_iter().map(|id| topics::delete(draft, id)).collect(),
        AdminRequest::AlterSettings(changes) => changes.iter().map(|change| alter_settings(draft, change)).collect(),
        AdminRequest::Reassign(moves) => {
            let decide = |(id, target): (_, Option<Vec<_>>)| match target {
                Some(target) => reassignment::begin(draft, id, &target),
                None => reassignment::cancel(draft, id),
            };
            moves.into_iter().map(decide).collect()
        }
        AdminRequest::Elect { kind, partitions } => {
            if kind == ElectionKind::Unclean {
                await_log_ends(draft, &partitions)?;
            }
            partitions.into_iter().map(|id| elect(draft, kind, id)).collect()
        }
        AdminRequest::CreateRules { rules, by } => access::create_rules(draft, rules, by),
        AdminRequest::DeleteRules { filters, by } => {
            return Ok(Reply::RulesDeleted(access::delete_rules(draft, &filters, by)));
        }
        AdminRequest::ChangeCredentials { changes, by } => {
            changes.into_iter().map(|change| access::change_credential(draft, change, by.clone())).collect()
        }
    }))
}

pub fn restore_preferred_leaders(draft: &mut Draft<'_>) {
    let trigger = Trigger { reasons: &[Reason::PreferredLeader], wish: Wish::PreferredLeader };
    draft.change_all(None, &trigger, |partition, _| {
        partition.leader.is_some_and(|leader| partition.replicas.first() != Some(&leader))
    });
}

fn alter_settings(draft: &mut Draft<'_>, change: &SettingsChange) -> Result<(), Refusal> {
    let (target, current) = match change.topic {
        Some(id) => (Target::Topic, &find_topic(draft.image(), id)?.overrides),
        None => (Target::Cluster, &draft.image().defaults),
    };
    let base = if change.replace { &Overrides::new() } else { &**current };
    let edited = target.edit(base, &change.edits);
    let overrides = edited.map_err(|error| refusal(RefusalKind::InvalidSetting, error.to_string()))?;
    if let Some((name, _)) = overrides.iter().find(|(_, value)| value.len() > LONGEST_VALUE) {
        return Err(refusal(RefusalKind::InvalidSetting, format!("{name} can have {LONGEST_VALUE} bytes at most")));
    }
    if overrides != **current {
        draft.push(Record::SettingsChanged { topic: change.topic, overrides });
        draft.apply_settings(change.topic);
    }
    Ok(())
}

/// A forced election still takes the most complete live log, so it has to know them.
fn await_log_ends(draft: &mut Draft<'_>, ids: &[PartitionId]) -> Result<(), Refusal> {
    let now = draft.now;
    let (image, inquiries) = draft.image_and_inquiries();
    let offline = ids.iter().filter_map(|id| Some((*id, image.partition(*id).filter(|it| it.leader.is_none())?)));
    match offline.filter(|(id, partition)| inquiries.expects_answer(*id, partition, image, now)).count() {
        0 => Ok(()),
        _ => Err(refusal(RefusalKind::NotYet, "the live replicas have not yet said where their logs end")),
    }
}

fn elect(draft: &mut Draft<'_>, kind: ElectionKind, id: PartitionId) -> Result<(), Refusal> {
    let (name, partition) = find_partition(draft.image(), id)?;
    let preferred = partition.replicas.first().copied().unwrap_or_default();
    let (wish, failure) = match (kind, partition.leader) {
        (ElectionKind::Preferred, leader) if leader != Some(preferred) => {
            let message = format!("broker {preferred}, the preferred leader of {name}, is not in sync");
            (Wish::PreferredLeader, refusal(RefusalKind::PreferredLeaderNotAvailable, message))
        }
        (ElectionKind::Unclean, None) => {
            (Wish::UncleanElection, refusal(RefusalKind::NoLiveReplica, format!("no replica of {name} is alive")))
        }
        (_, leader) => {
            let message = format!("broker {} already leads {name}", leader.unwrap_or(preferred));
            return Err(refusal(RefusalKind::ElectionNotNeeded, message));
        }
    };
    let possible = kind == ElectionKind::Unclean || partition.isr.contains(&preferred);
    if possible && draft.change(id, &Trigger { reasons: &[Reason::Operator], wish }) { Ok(()) } else { Err(failure) }
}
