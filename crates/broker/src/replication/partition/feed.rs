//! A leader's side of a subscription: a follower that is in step is fed from memory, and one that is behind from disk.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use highwater_log::Slice;
use highwater_metadata::{Moment, NodeId, Offset};
use highwater_wire::batch::batches;

use super::{Partition, State};
use crate::replica::messages::{Marks, Mismatch, Progress, Subscribe, SubscriptionId};
use crate::replica::{LogView, Verdict};
use crate::replication::codec::Update;
use crate::replication::leader_queue::{Lane, Outbox};

/// How much one partition reads before the next on its stream has a turn.
const TURN_BYTES: usize = 1 << 20;

pub(super) struct Feed {
    outbox: Arc<Outbox>,
    subscription: SubscriptionId,
    /// The follower's log end once it has what was sent.
    next: Offset,
    sent: Option<Marks>,
    /// Whether it waits in the outbox for its turn to read from disk.
    behind: bool,
    /// Whether it waits in the outbox to send its marks.
    noticed: bool,
    /// Whether it has had new records since its marks were last due.
    flowing: bool,
}

impl Partition {
    pub(in crate::replication) fn on_subscribe(
        self: &Arc<Self>,
        outbox: &Arc<Outbox>,
        subscribe: &Subscribe,
    ) -> Verdict {
        self.update(|state, now| {
            let verdict = state.replica.on_subscribe(outbox.follower, subscribe, &state.log, now);
            if let Verdict::Early | Verdict::Stale = verdict {
                return verdict;
            }
            state.feeds.retain(|feed| feed.outbox.follower != outbox.follower);
            if let Verdict::Mismatch(mismatch) = verdict {
                outbox.send(self.id, subscribe.id, Update::Mismatch(mismatch), Lane::Live);
                return verdict;
            }
            let (outbox, next) = (outbox.clone(), subscribe.end.offset);
            state.feeds.reserve_exact(1);
            state.feeds.push(Feed {
                outbox,
                subscription: subscribe.id,
                next,
                sent: None,
                behind: false,
                noticed: false,
                flowing: false,
            });
            if next < state.log.end() {
                self.fall_behind(state, state.feeds.len() - 1);
            }
            verdict
        })
    }

    pub(in crate::replication) fn on_acknowledged(
        self: &Arc<Self>,
        follower: NodeId,
        subscription: SubscriptionId,
        progress: Progress,
    ) {
        self.update(|state, now| {
            // A follower cannot hold what it was not sent, and must not commit records by saying so.
            let feed = state.feeds.iter().find(|feed| feed.outbox.follower == follower);
            if feed.is_some_and(|feed| progress.stored <= feed.next) {
                state.replica.on_acknowledged(follower, subscription, progress, now);
            }
        });
    }

    pub(in crate::replication) fn on_stream_ended(self: &Arc<Self>, outbox: &Arc<Outbox>, last_heard: Moment) {
        self.update(|state, now| {
            if let Some(index) = state.feed_of(outbox) {
                let feed = state.feeds.swap_remove(index);
                state.replica.on_unsubscribed(outbox.follower, feed.subscription, last_heard, now);
            }
        });
    }

    pub(in crate::replication) fn on_unsubscribe(self: &Arc<Self>, outbox: &Arc<Outbox>, subscription: SubscriptionId) {
        self.update(|state, now| {
            if let Some(index) = state.feed_of(outbox).filter(|index| state.feeds[*index].subscription == subscription)
            {
                state.feeds.swap_remove(index);
                state.replica.on_unsubscribed(outbox.follower, subscription, now, now);
            }
        });
    }

    /// Whether it has followers in the ISR and hears from none of them, as when they have another leader.
    pub fn is_deserted(&self) -> bool {
        let (state, now) = (self.state.lock(), self.shared.env.clock.now());
        let isr = &state.replica.state().isr;
        let mut outboxes = state.feeds.iter().map(|feed| &feed.outbox);
        isr.len() > 1 && !outboxes.any(|outbox| isr.contains(&outbox.follower) && outbox.is_answered(now))
    }

    /// Sends the marks by themselves, unless records have taken them along since they changed.
    pub(in crate::replication) fn send_marks(&self, outbox: &Arc<Outbox>) {
        let state = &mut *self.state.lock();
        let Some(index) = state.feed_of(outbox) else { return };
        let marks = state.replica.marks(&state.log);
        let feed = &mut state.feeds[index];
        feed.noticed = false;
        let flowing = std::mem::take(&mut feed.flowing);
        if !feed.behind && feed.sent != Some(marks) {
            // The next records are probably near, and a message of its own would be in their way.
            if flowing { self.notice_marks(state) } else { self.offer(state, index, Vec::new()) }
        }
    }

    /// Takes one turn at reading from disk for a follower that is behind. It blocks.
    pub(in crate::replication) fn catch_up(self: &Arc<Self>, outbox: &Arc<Outbox>, lane: Lane) {
        let Some((subscription, slice)) = self.update(|state, now| self.next_slice(state, outbox, now)) else { return };
        let bytes = slice.read();
        self.update(|state, now| {
            // A leader never truncates. So while the subscription lasts, these are the bytes that were found.
            let same = |index: &usize| state.feeds[*index].subscription == subscription;
            let Some(index) = state.feed_of(outbox).filter(same) else { return };
            if !self.send_slice(state, index, &slice, bytes, lane, now) {
                return;
            }
            // Under load, more is appended during every read. Only a read under the lock can close that last gap.
            if state.feeds[index].next >= state.replica.high_watermark()
                && let Some((_, last)) = self.next_slice(state, outbox, now)
            {
                self.send_slice(state, index, &last, last.read(), lane, now);
            }
            if let Some(index) = state.feed_of(outbox).filter(|&index| state.feeds[index].behind) {
                self.fall_behind(state, index);
            }
        });
    }

    /// Passes what was just appended at `from` on to the followers that are in step.
    pub(super) fn feed_followers(&self, state: &mut State, from: Offset, chunks: Vec<Bytes>) {
        for index in 0..state.feeds.len() {
            if !state.feeds[index].behind {
                assert_eq!(state.feeds[index].next, from, "a feed of {self} that is in step has missed records");
                state.feeds[index].flowing = true;
                self.offer(state, index, chunks.clone());
            }
        }
    }

    /// Has changed marks sent shortly. Under load the next records take them along first, at no cost.
    pub(super) fn notice_marks(&self, state: &mut State) {
        if state.feeds.iter().all(|feed| feed.noticed || feed.behind) {
            return;
        }
        let marks = Some(state.replica.marks(&state.log));
        for feed in state.feeds.iter_mut().filter(|feed| !feed.noticed && !feed.behind && feed.sent != marks) {
            feed.noticed = true;
            feed.outbox.notice(self.id);
        }
    }

    /// Sends what brings a feed to the log end, if the stream's window has room.
    fn offer(&self, state: &mut State, index: usize, chunks: Vec<Bytes>) {
        let marks = state.replica.marks(&state.log);
        let feed = &mut state.feeds[index];
        if feed.outbox.offer(self.id, feed.subscription, Update::Records { from: feed.next, chunks, marks }) {
            (feed.next, feed.sent) = (state.log.end(), Some(marks));
        } else {
            self.fall_behind(state, index);
        }
    }

    fn fall_behind(&self, state: &mut State, index: usize) {
        let feed = &mut state.feeds[index];
        feed.behind = true;
        let awaited = state.replica.state().isr.contains(&feed.outbox.follower);
        feed.outbox.queue(self.id, if awaited { Lane::Live } else { Lane::CatchUp });
    }

    /// What a feed that is behind needs next. If there is nothing, the feed is in step again, or has ended.
    fn next_slice(&self, state: &mut State, outbox: &Arc<Outbox>, now: Moment) -> Option<(SubscriptionId, Slice)> {
        let index = state.feed_of(outbox).filter(|&index| state.feeds[index].behind)?;
        let Feed { next, subscription, .. } = state.feeds[index];
        let (start, end) = (state.log.start(), state.log.end());
        if next == end {
            state.feeds[index].behind = false;
            return None;
        }
        let ending = if next < start && next != LogView::restart_point(&state.log).offset {
            Update::Mismatch(Mismatch::Restart(LogView::restart_point(&state.log)))
        } else {
            match state.log.read(next.max(start), end, TURN_BYTES, true) {
                // The follower was sent to the log start itself, because the batch that holds it could not be read.
                Ok(Some(slice)) if slice.first_offset() < next => {
                    Update::Mismatch(Mismatch::Restart(LogView::restart_point(&state.log)))
                }
                Ok(Some(slice)) => return Some((subscription, slice)),
                Ok(None) => Update::Unavailable(format!("the leader has no batch between offsets {next} and {end}")),
                Err(error) => Update::Unavailable(error.to_string()),
            }
        };
        self.end_feed(state, index, ending, now);
        None
    }

    /// Returns whether the feed goes on.
    fn send_slice(
        &self,
        state: &mut State,
        index: usize,
        slice: &Slice,
        bytes: io::Result<Bytes>,
        lane: Lane,
        now: Moment,
    ) -> bool {
        let bytes = match bytes {
            Ok(bytes) => bytes,
            Err(error) => {
                self.end_feed(state, index, Update::Unavailable(error.to_string()), now);
                return false;
            }
        };
        // The slice may reach on through a compaction gap, and the follower's log does not.
        let end = batches(&bytes).flatten().last().map_or(slice.next_offset(), |last| Offset(last.next_offset()));
        let marks = state.replica.marks(&state.log);
        let feed = &mut state.feeds[index];
        feed.outbox.send(
            self.id,
            feed.subscription,
            Update::Records { from: feed.next, chunks: vec![bytes], marks },
            lane,
        );
        (feed.next, feed.sent) = (end, Some(marks));
        feed.behind = feed.next < state.log.end();
        true
    }

    fn end_feed(&self, state: &mut State, index: usize, ending: Update, now: Moment) {
        let feed = state.feeds.swap_remove(index);
        feed.outbox.send(self.id, feed.subscription, ending, Lane::Live);
        state.replica.on_unsubscribed(feed.outbox.follower, feed.subscription, now, now);
    }
}

impl State {
    fn feed_of(&self, outbox: &Arc<Outbox>) -> Option<usize> {
        self.feeds.iter().position(|feed| Arc::ptr_eq(&feed.outbox, outbox))
    }
}
