//! Queues rebalances for the cluster's history. The queue is bounded, so that no group can flood the controller.

use std::collections::VecDeque;
use std::time::Duration;

use highwater_metadata::protocol::Report;

/// The least time between two calls to the controller, each of which is one entry in its log.
pub const INTERVAL: Duration = Duration::from_secs(1);

const PER_CALL: usize = 128;
const PER_GROUP: usize = 4;
const CAPACITY: usize = 1024;

/// When there are too many reports, the oldest are dropped, because the latest one shows a group's current state.
#[derive(Debug, Default)]
pub struct Reports {
    waiting: VecDeque<Report>,
}

impl Reports {
    pub fn push(&mut self, report: Report) {
        let same_group = |other: &Report| group(other) == group(&report);
        if self.waiting.iter().filter(|other| same_group(other)).count() >= PER_GROUP {
            let oldest = self.waiting.iter().position(same_group);
            self.waiting.remove(oldest.unwrap_or_default());
        } else if self.waiting.len() >= CAPACITY {
            self.waiting.pop_front();
        }
        self.waiting.push_back(report);
    }

    /// Returns the reports for one call.
    pub fn take(&mut self) -> Vec<Report> {
        self.waiting.drain(..self.waiting.len().min(PER_CALL)).collect()
    }
}

fn group(report: &Report) -> Option<&str> {
    if let Report::Rebalanced { group, .. } = report { Some(group) } else { None }
}

#[cfg(test)]
mod tests {
    use highwater_metadata::Reason;

    use super::*;

    fn report(group: &str, generation: i32) -> Report {
        Report::Rebalanced { group: group.into(), generation, members: 1, reason: Reason::Operator }
    }

    #[test]
    fn a_flapping_group_crowds_out_only_itself() {
        let mut reports = Reports::default();
        reports.push(report("calm", 1));
        (1..=5000).for_each(|generation| reports.push(report("flapping", generation)));
        let latest = (4997..=5000).map(|generation| report("flapping", generation));
        assert_eq!(reports.take(), [report("calm", 1)].into_iter().chain(latest).collect::<Vec<_>>());
    }

    #[test]
    fn many_groups_are_reported_in_bounded_calls_from_a_bounded_queue() {
        let mut reports = Reports::default();
        (0..1500).for_each(|group| reports.push(report(&group.to_string(), 1)));
        let calls: Vec<_> = std::iter::repeat_with(|| reports.take()).take_while(|call| !call.is_empty()).collect();
        assert_eq!(calls.iter().map(Vec::len).collect::<Vec<_>>(), [PER_CALL; CAPACITY / PER_CALL]);
        assert_eq!(calls.concat().last(), Some(&report("1499", 1)));
    }
}
