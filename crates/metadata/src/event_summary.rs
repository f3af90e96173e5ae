//! Folds the many partition events that have one cause, such as a broker's failure, into one event.

use std::mem::discriminant;
use std::sync::Arc;
use std::time::Duration;

use crate::{Change, Event, MoveGoal, Reason, Subject};

/// A cause that changes at most this many partitions is shown event by event.
const LARGEST_UNFOLDED: usize = 8;
/// Events with the same kind of reason belong together unless they are further apart than this.
const LONGEST_GAP: Duration = Duration::from_secs(10);

/// Returns the events with each large group replaced by one summary, in the place of its first event.
///
/// The moves of a drain or a rebalance are left out, because its own events sum them up. An event that may have lost
/// records is never folded.
pub fn summarize(events: &[Arc<Event>]) -> Vec<Arc<Event>> {
    let mut shown: Vec<_> = events.iter().cloned().map(Some).collect();
    for group in groups(events) {
        let is_move = move_goal(&events[group[0]]).is_some();
        if is_move || group.iter().map(|&place| partitions(&events[place])).sum::<usize>() > LARGEST_UNFOLDED {
            group.iter().for_each(|&place| shown[place] = None);
            shown[group[0]] = (!is_move).then(|| summary(events, &group, group[0]));
        }
    }
    shown.into_iter().flatten().collect()
}

/// Makes room at the cost of large groups alone. It keeps their newest events, as many as fit into `limit` but at least
/// `least`, and replaces the older events of each group by a summary.
pub(crate) fn fold_oldest(events: &[Arc<Event>], limit: usize, least: usize) -> Vec<Arc<Event>> {
    let mut groups = groups(events);
    groups.retain(|group| group.len() > LARGEST_UNFOLDED);
    let mut places = groups.concat();
    places.sort_unstable();
    let kept = limit.saturating_sub(events.len() - places.len() + groups.len()).max(least);
    let first_kept = places.get(places.len().saturating_sub(kept)).copied().unwrap_or(usize::MAX);
    let mut remaining: Vec<_> = events.iter().cloned().map(Some).collect();
    for mut group in groups {
        group.retain(|place| *place < first_kept);
        let Some(&last) = group.last() else { continue };
        group.iter().for_each(|&place| remaining[place] = None);
        remaining[last] = move_goal(&events[last]).is_none().then(|| summary(events, &group, last));
    }
    remaining.into_iter().flatten().collect()
}

/// Returns the places of the partition events that have the same cause.
fn groups(events: &[Arc<Event>]) -> Vec<Vec<usize>> {
    let mut closed = Vec::new();
    let mut open: Vec<Vec<usize>> = Vec::new();
    for (place, event) in events.iter().enumerate().filter(|(_, event)| partitions(event) > 0) {
        let last_of = |group: &[usize]| &*events[group[group.len() - 1]];
        closed.extend(open.extract_if(.., |group| ends_group(event, last_of(group))));
        match open.iter_mut().find(|group| has_same_cause(event, last_of(group))) {
            Some(group) => group.push(place),
            None => open.push(vec![place]),
        }
    }
    closed.extend(open);
    closed
}

fn has_same_cause(one: &Event, other: &Event) -> bool {
    match (move_goal(one), move_goal(other)) {
        (None, None) if one.reason.broker().is_none() => one.reason == other.reason,
        (None, None) => {
            discriminant(&one.reason) == discriminant(&other.reason) && one.reason.broker() == other.reason.broker()
        }
        (one, other) => one == other,
    }
}

/// A group ends after a pause, and when its broker comes back or fails again.
fn ends_group(event: &Event, last: &Event) -> bool {
    let is_return = |event: &Event| matches!(event.reason, Reason::CaughtUp { .. });
    let is_turn = move_goal(event).is_none()
        && event.reason.broker().is_some_and(|broker| last.reason.broker() == Some(broker))
        && is_return(event) != is_return(last);
    move_goal(last).is_none() && (is_turn || event.time - last.time > LONGEST_GAP)
}

/// Returns the drain or rebalance that the event is a step of.
fn move_goal(event: &Event) -> Option<MoveGoal> {
    let also = if let Change::Partition { also, .. } = &event.change { &also[..] } else { &[] };
    also.iter().chain([&event.reason]).find_map(|reason| match reason {
        Reason::Moving { goal } | Reason::MovesCancelled { goal } => Some(*goal),
        _ => None,
    })
}

/// Returns for how many partitions an event stands, or 0 if it may not be folded.
fn partitions(event: &Event) -> usize {
    match &event.change {
        Change::Partition { election: Some(election), .. } if election.is_unclean() => 0,
        Change::Partition { .. } => 1,
        Change::MorePartitions { count, .. } => *count,
        _ => 0,
    }
}

/// Sums up a group. The summary has the sequence number and the time of the event at `place`.
fn summary(events: &[Arc<Event>], group: &[usize], place: usize) -> Arc<Event> {
    let (mut count, mut leaders, mut leaderless) = (0, 0, 0);
    for event in group.iter().map(|&place| &events[place]) {
        count += partitions(event);
        match &event.change {
            Change::Partition { after, election, .. } => {
                leaders += usize::from(election.is_some());
                leaderless += usize::from(after.leader.is_none());
            }
            Change::MorePartitions { new_leaders, offline, .. } => {
                leaders += new_leaders;
                leaderless += offline;
            }
            _ => {}
        }
    }
    let first = &events[group[0]];
    let is_one_topic = group.iter().all(|&place| events[place].subject.topic() == first.subject.topic());
    let subject = match (first.reason.broker(), first.subject.topic()) {
        (Some(id), _) => Subject::Broker { id },
        (None, Some(topic)) if is_one_topic => Subject::Topic { topic: topic.into() },
        (None, _) => Subject::Cluster,
    };
    let Event { sequence, time, .. } = *events[place];
    let change = Change::MorePartitions { count, new_leaders: leaders, offline: leaderless };
    Arc::new(Event { sequence, time, subject, change, reason: first.reason.clone() })
}
