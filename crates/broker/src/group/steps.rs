//! Notes each step of the rebalances of a few small groups, for as long as somebody asks for them.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use highwater_metadata::MonotonicTime;
use highwater_metadata::query::{GroupReport, GroupStep, MemberReport};

use super::state::{GroupId, GroupMetadataManager};
use crate::coordinator::Now;

/// The steps of a group are dropped this long after they were last asked for.
const LIFETIME: Duration = Duration::from_secs(300);
const WATCHED_GROUPS: usize = 4;
const KEPT_STEPS: usize = 32;
/// A group with more members, or with more partitions, has no steps.
const MOST_MEMBERS: usize = 16;
const MOST_PARTITIONS: usize = 256;
const NAME_BYTES: usize = 255;

/// The steps of the groups of one shard.
#[derive(Default)]
pub(super) struct RebalanceSteps(BTreeMap<GroupId, Watched>);

struct Watched {
    ends: MonotonicTime,
    steps: VecDeque<GroupStep>,
}

impl RebalanceSteps {
    /// Starts or prolongs the watch on a group, which need not exist yet. Returns its steps, oldest first.
    pub fn watch(&mut self, group: &GroupId, manager: &GroupMetadataManager, now: Now) -> Option<Vec<GroupStep>> {
        if self.0.len() == WATCHED_GROUPS && !self.0.contains_key(group) {
            let stalest = self.0.iter().min_by_key(|(_, watched)| watched.ends).map(|(id, _)| id.clone());
            self.0.retain(|id, _| Some(id) != stalest.as_ref());
        }
        let ends = now.moment + LIFETIME;
        self.0.entry(group.clone()).or_insert_with(|| Watched { ends, steps: VecDeque::new() }).ends = ends;
        self.on_request(group, manager, now);
        Some(self.0.get(group)?.steps.iter().cloned().collect())
    }

    /// Call this after each request to a group.
    pub fn on_request(&mut self, group: &GroupId, manager: &GroupMetadataManager, now: Now) {
        if self.0.get_mut(group).is_some_and(|watched| !watched.observe(group, manager, now)) {
            self.0.remove(group);
        }
    }

    /// Call this after each poll. A group at rest changes without a request only through a timer.
    pub fn on_poll(&mut self, manager: &GroupMetadataManager, had_timers: bool, now: Now) {
        self.0.retain(|group, watched| {
            let is_at_rest = watched.steps.back().is_some_and(|step| step.members.is_empty() || step.state == "Stable");
            (is_at_rest && !had_timers) || watched.observe(group, manager, now)
        });
    }
}

impl Watched {
    /// Adds a step if the group has changed. Returns whether to go on watching.
    fn observe(&mut self, group: &GroupId, manager: &GroupMetadataManager, now: Now) -> bool {
        let Some(report) = manager.report_if_small(group, MOST_MEMBERS).filter(|_| now.moment < self.ends) else {
            return false;
        };
        let assignments = report.members.iter().flat_map(|member| member.owns.values().chain(member.gains.values()));
        if assignments.map(Vec::len).sum::<usize>() > MOST_PARTITIONS {
            return false;
        }
        let GroupReport { protocol, state, generation, rebalancing, members, .. } = report;
        let time = self.steps.back().map_or(now.wall, |last| last.time);
        let members = members.into_iter().map(without_times).collect();
        let step =
            GroupStep { time, protocol, state, generation, cause: rebalancing.map(|it| it.to_string()), members };
        if self.steps.back() != Some(&step) {
            self.steps.drain(..self.steps.len().saturating_sub(KEPT_STEPS - 1));
            self.steps.push_back(GroupStep { time: now.wall, ..step });
        }
        true
    }
}

fn without_times(member: MemberReport) -> MemberReport {
    let shorten = |name: &str| name[..name.floor_char_boundary(NAME_BYTES)].to_owned();
    MemberReport {
        id: shorten(&member.id),
        client_id: shorten(&member.client_id),
        instance_id: member.instance_id.as_deref().map(shorten),
        deadline_ms: None,
        last_heard_ms: 0,
        ..member
    }
}
