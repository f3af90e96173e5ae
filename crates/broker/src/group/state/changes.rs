//! Makes a consumer group's changes durable before any member hears of them.
//!
//! A change takes effect in memory at once, and answers wait until it is committed. It is never rolled back. If the log
//! refuses it, it is offered again until the log takes it, and the group makes no other change meanwhile. So the log
//! always holds a prefix of the group's changes, and members have heard of a prefix of that.

use std::collections::VecDeque;
use std::time::Duration;

use highwater_metadata::MonotonicTime;
use kafka_protocol::ResponseError;

use super::group::Group;
use super::record::Record;
use super::writes::{BATCH_BYTES, Waiter};
use super::{GroupResult, Handled, RequestId, ShardContext};

const RETRY: Duration = Duration::from_millis(250);

/// A group's changes that are not committed yet.
#[derive(Debug, Default)]
pub struct UncommittedChanges {
    /// The number of writes that were queued, and how many of those have been committed or refused.
    queued: u64,
    completed: u64,
    /// Each answer, with the value of `completed` that it waits for.
    answers: VecDeque<(u64, RequestId, GroupResult)>,
    /// The records that the log has refused, in order.
    refused: Vec<Record>,
    retry_at: Option<MonotonicTime>,
    /// Whether a write was refused or has timed out.
    is_stalled: bool,
}

impl Group {
    /// Queues the records of a change. A large change takes several batches, so it must be safe at each cut.
    pub fn write_change(&mut self, records: Vec<Record>, context: &mut ShardContext) {
        if let Some(changes) = self.changes.as_mut().filter(|changes| !changes.refused.is_empty()) {
            return changes.refused.extend(records);
        }
        let mut write = Vec::new();
        let mut size = 0;
        let mut records = records.into_iter().peekable();
        while let Some(record) = records.next() {
            size += record.size(&self.id);
            write.push(record);
            if records.peek().is_none_or(|next| size + next.size(&self.id) > BATCH_BYTES) {
                self.write(std::mem::take(&mut write), Some(Waiter::Change), context);
                context.writes.latest().is_change = true;
                self.changes.get_or_insert_default().queued += 1;
                size = 0;
            }
        }
    }

    /// Returns the answer if everything that it may reflect is committed, and otherwise sends it then.
    pub fn answer_when_committed(
        &mut self,
        request_id: RequestId,
        answer: GroupResult,
        context: &mut ShardContext,
    ) -> Handled {
        self.write_consumer_records(context);
        let Some(changes) = &mut self.changes else { return answer.map(Some) };
        changes.answers.push_back((changes.queued, request_id, answer));
        Ok(None)
    }

    /// Returns whether the group must make no change, because an earlier one is not getting committed.
    pub fn is_stalled(&self) -> bool {
        self.changes.as_ref().is_some_and(|changes| changes.is_stalled)
    }

    /// Fails the waiting requests. To their members that is like a lost answer.
    pub fn stall(&mut self, context: &mut ShardContext) {
        let Some(changes) = &mut self.changes else { return };
        changes.is_stalled = true;
        for (_, request_id, _) in changes.answers.drain(..) {
            context.reply(request_id, Err(ResponseError::CoordinatorNotAvailable));
        }
    }

    /// Call this, in log order, when a write of [`write_change`](Self::write_change) is committed or refused.
    pub fn complete_change(&mut self, records: Vec<Record>, is_committed: bool, context: &mut ShardContext) {
        self.open_writes -= 1;
        let changes = self.changes.as_mut().expect("changes outlive their writes");
        changes.completed += 1;
        if !is_committed {
            changes.refused.extend(records);
            changes.retry_at = Some(context.now.moment + RETRY);
            return self.stall(context);
        }
        while let Some((_, request_id, answer)) = changes.answers.pop_front_if(|(at, ..)| *at <= changes.completed) {
            context.reply(request_id, answer);
        }
        if changes.completed == changes.queued && changes.refused.is_empty() {
            let was_stalled = changes.is_stalled;
            self.changes = None;
            if was_stalled {
                // The members could do nothing that they were asked to.
                self.resume(context);
            }
        }
    }

    pub fn change_retry_time(&self) -> Option<MonotonicTime> {
        self.changes.as_ref()?.retry_at
    }

    pub fn retry_changes(&mut self, context: &mut ShardContext) {
        if let Some(changes) = &mut self.changes
            && changes.retry_at.take_if(|at| *at <= context.now.moment).is_some()
        {
            let records = std::mem::take(&mut changes.refused);
            self.write_change(records, context);
        }
    }
}
