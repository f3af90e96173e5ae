//! The Group view: a group's members, its progress in each partition, and the steps of its rebalances.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use highwater_client::admin::GroupOffset;
use highwater_metadata::explain::GroupExplanation;
use highwater_metadata::query::{
    Answer, GroupQuery, GroupStep, MemberReport, PartitionsQuery, Query, ReaderReport, TraceQuery,
};
use highwater_metadata::{NodeId, Offset};
use serde::Serialize;
use tokio::time::timeout;

use super::{ViewChoice, ViewSource};

const LISTED_MEMBERS: usize = 16;
const LISTED_PARTITIONS: usize = 24;
/// A member's lists of partitions are cut to this many topics, and to this many partitions of each.
const LISTED_ASSIGNMENTS: usize = 32;
/// A connection that is fetching shows itself more often than this.
const ACTIVE_READER_MS: u64 = 2000;
/// A leader that does not answer must not hide the rest of the group.
const OFFSETS_TIMEOUT: Duration = Duration::from_millis(1500);
const POSITION_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Serialize)]
pub(super) struct GroupView {
    group: String,
    /// This is `None` if the group does not exist yet.
    explanation: Option<GroupExplanation>,
    member_count: usize,
    /// This is `None` if the offsets could not be had in time.
    partitions: Option<Vec<Partition>>,
    partition_count: usize,
    lag: Option<i64>,
    /// This is `None` for a group that is too large for them.
    steps: Option<Vec<GroupStep>>,
}

#[derive(Serialize)]
struct Partition {
    topic: String,
    index: i32,
    /// The id of its member, and its client id.
    owner: Option<(String, String)>,
    committed: Option<i64>,
    position: Option<Offset>,
    end: Option<i64>,
    lag: Option<i64>,
}

pub(super) async fn view(source: &ViewSource, choice: &ViewChoice) -> Option<GroupView> {
    let group = &choice.group;
    let query = || GroupQuery { group: group.clone() };
    let coordinator = source.inspector.group_coordinator(group).await.ok()?;
    let Answer::Rebalances(steps) = source.ask(coordinator, Query::Rebalances(query())).await? else { return None };
    let mut explanation = match source.ask(coordinator, Query::Group(query())).await {
        Some(Answer::Group(report)) => Some(report.explain()),
        _ => None,
    };
    let described = timeout(OFFSETS_TIMEOUT, source.admin.describe_group(group)).await;
    let offsets = described.ok().and_then(Result::ok).map(|described| described.offsets);
    let all = offsets.as_deref().unwrap_or_default();
    let members = explanation.as_ref().map_or(&[][..], |explanation| &explanation.members);
    let listed = all.iter().take(LISTED_PARTITIONS);
    let asking: Vec<_> = listed.map(|offset| describe(source, coordinator, members, offset)).collect();
    let partitions = join_all(asking).await;
    let member_count = members.len();
    explanation.iter_mut().for_each(shorten);
    Some(GroupView {
        group: group.clone(),
        explanation,
        member_count,
        partitions: offsets.is_some().then_some(partitions),
        partition_count: all.len(),
        lag: all.iter().filter_map(GroupOffset::lag).reduce(i64::saturating_add),
        steps,
    })
}

async fn describe(source: &ViewSource, broker: NodeId, members: &[MemberReport], offset: &GroupOffset) -> Partition {
    let topic = offset.partition.topic().to_owned();
    let index = offset.partition.partition();
    let owner = members.iter().find(|member| member.owns.get(&topic).is_some_and(|owned| owned.contains(&index)));
    let position = async {
        let owner = owner?;
        let query = PartitionsQuery { topic: topic.clone(), from: index, limit: 1, troubled: false };
        let Answer::Partitions(page) = source.ask(broker, Query::Partitions(query)).await? else { return None };
        let query = Query::Trace(TraceQuery { topic: topic.clone(), index, keep: None });
        let Answer::Trace(trace) = source.ask(page.partitions.first()?.leader?, query).await? else { return None };
        position_of(owner, &trace?.readers)
    };
    Partition {
        position: timeout(POSITION_TIMEOUT, position).await.ok().flatten(),
        owner: owner.map(|owner| (owner.id.clone(), owner.client_id.clone())),
        topic,
        index,
        committed: offset.committed,
        end: offset.end,
        lag: offset.lag(),
    }
}

/// A fetch names no group, so a member is known only by its client id and its host. If several connections have those
/// and disagree, the position is unknown.
fn position_of(member: &MemberReport, readers: &[ReaderReport]) -> Option<Offset> {
    let alike = readers.iter().filter(|reader| reader.client_id == member.client_id && reader.host == member.host);
    let (active, idle): (Vec<_>, Vec<_>) = alike.partition(|reader| reader.last_heard_ms < ACTIVE_READER_MS);
    let candidates = if active.is_empty() { idle } else { active };
    let position = candidates.first()?.position;
    candidates.iter().all(|reader| reader.position == position).then_some(position)
}

fn shorten(explanation: &mut GroupExplanation) {
    explanation.waits_for.truncate(LISTED_MEMBERS);
    explanation.members.truncate(LISTED_MEMBERS);
    let lists = explanation.members.iter_mut().flat_map(|it| [&mut it.owns, &mut it.gives_up, &mut it.gains]);
    for list in lists {
        *list = BTreeMap::from_iter(std::mem::take(list).into_iter().take(LISTED_ASSIGNMENTS));
        list.values_mut().for_each(|indexes| indexes.truncate(LISTED_ASSIGNMENTS));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_is_given_only_if_the_connections_that_could_be_the_member_agree() {
        let member = MemberReport { client_id: "app".into(), host: "10.0.0.1".into(), ..MemberReport::default() };
        let reader = |client_id: &str, position, last_heard_ms| ReaderReport {
            client_id: client_id.into(),
            host: member.host.clone(),
            position: Offset(position),
            last_heard_ms,
        };
        assert_eq!(position_of(&member, &[reader("other", 9, 0), reader("app", 3, 9000)]), Some(Offset(3)));
        assert_eq!(position_of(&member, &[reader("app", 3, 9000), reader("app", 7, 0)]), Some(Offset(7)));
        assert_eq!(position_of(&member, &[reader("app", 3, 0), reader("app", 7, 0)]), None);
    }
}
