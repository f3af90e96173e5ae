//! The state of one assigned partition: its polled and fetched positions, and the records in between. This module uses
//! no I/O and no clock.

use std::collections::VecDeque;

use tokio::time::Instant;
use uuid::Uuid;

use super::completed_fetch::{CompletedFetch, Reader};
use super::config::OffsetReset;
use super::error::ConsumeError;
use super::read_replica::ReadReplica;
use crate::coordinator::Position;
use crate::metadata::Leader;
use crate::offsets::OffsetSpec;
use crate::partition::TopicPartition;

/// How many of the latest leader epochs are remembered, to find where a log has diverged.
const REMEMBERED_EPOCHS: usize = 32;

pub(super) struct Cursor {
    pub partition: TopicPartition,
    /// This differs each time that the partition is assigned.
    pub assignment_id: u64,
    /// This increases whenever the position jumps. Together with the assignment id, it identifies obsolete responses.
    jumps: u64,
    pub place: PositionState,
    pub paused: bool,
    /// Whether a request about it is in flight.
    pub busy: bool,
    /// Whether it is in the queue of partitions that have something to poll.
    pub listed: bool,
    /// No request is sent before this time, unless the leader changes.
    pub backoff: Option<(Instant, Option<Leader>)>,
    /// An error that is returned after the records already fetched. Nothing more is fetched until then.
    pub error: Option<ConsumeError>,
    /// Where reading stops, as of the last fetch.
    pub end: Option<i64>,
    pub topic_id: Uuid,
    /// Whether the group assigned it by `topic_id`. A new topic of the same name may then belong to another member.
    pub is_pinned: bool,
    /// Whether it is pinned, and the metadata has another id for its topic. It is then neither fetched nor committed.
    pub is_replaced: bool,
    pub replica: ReadReplica,
    /// The broker of the last fetch, whose session may hold the partition.
    pub fetched_from: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CursorVersion(u64, u64);

pub(super) enum PositionState {
    /// The position is the group's committed offset, which has not been fetched yet.
    Committed,
    Spec(OffsetSpec),
    /// There is no position until the caller seeks.
    Stopped,
    Reading(Box<Reading>),
}

pub(super) struct Reading {
    /// The position after the last record that was returned to the caller.
    pub polled: Position,
    pub fetched: Position,
    /// The leader epoch in which `fetched` was last known to be in the leader's log.
    pub verified_in: i32,
    pub reader: Option<Reader>,
    chunks: VecDeque<Reader>,
    /// The size of `chunks`.
    pub queued_bytes: usize,
    epochs: VecDeque<(i32, i64)>,
}

/// The request that a partition needs next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NextRequest {
    Offset(OffsetSpec),
    /// The leader has changed, so the position must be validated with OffsetForLeaderEpoch.
    Verify(Position),
    Fetch(Position),
    /// The known leader is older than records that were read, or is that of another topic with the same name.
    NewerMetadata,
    Nothing,
}

impl Cursor {
    pub fn new(partition: TopicPartition, pinned_to: Option<Uuid>, assignment_id: u64) -> Self {
        Self {
            partition,
            assignment_id,
            jumps: 0,
            place: PositionState::Committed,
            paused: false,
            busy: false,
            listed: false,
            backoff: None,
            error: None,
            end: None,
            topic_id: pinned_to.unwrap_or_default(),
            is_pinned: pinned_to.is_some(),
            is_replaced: false,
            replica: ReadReplica::Leader,
            fetched_from: None,
        }
    }

    pub fn version(&self) -> CursorVersion {
        CursorVersion(self.assignment_id, self.jumps)
    }

    pub fn reading(&self) -> Option<&Reading> {
        if let PositionState::Reading(reading) = &self.place { Some(reading) } else { None }
    }

    pub fn reading_mut(&mut self) -> Option<&mut Reading> {
        if let PositionState::Reading(reading) = &mut self.place { Some(reading) } else { None }
    }

    pub fn position(&self) -> Option<Position> {
        self.reading().map(|reading| reading.polled)
    }

    pub fn has_pending(&self) -> bool {
        let has_records = self.reading().is_some_and(|reading| reading.reader.is_some() || !reading.chunks.is_empty());
        !self.paused && (has_records || self.error.is_some())
    }

    /// Drops whatever was fetched or is being fetched.
    pub fn seek(&mut self, position: Position) {
        self.jump(PositionState::Reading(Box::new(Reading {
            polled: position,
            fetched: position,
            verified_in: -1,
            reader: None,
            chunks: VecDeque::new(),
            queued_bytes: 0,
            epochs: VecDeque::new(),
        })));
    }

    /// Drops the position too, so that the group is asked for it again.
    pub fn seek_to_committed(&mut self) {
        self.jump(PositionState::Committed);
    }

    /// Drops what was fetched but not polled.
    pub fn rewind(&mut self) {
        let Some(reading) = self.reading_mut() else { return };
        let position = reading.polled;
        let mut epochs = std::mem::take(&mut reading.epochs);
        epochs.retain(|(_, first)| *first < position.offset);
        self.seek(position);
        self.reading_mut().expect("it was just set").epochs = epochs;
    }

    /// Applies `auto.offset.reset`, because there is no offset or because this one is not in the log.
    pub fn reset(&mut self, policy: OffsetReset) {
        let partition = self.partition.clone();
        let position = self.position();
        self.jump(policy.spec().map_or(PositionState::Stopped, PositionState::Spec));
        if policy == OffsetReset::None {
            self.error = Some(match position {
                Some(Position { offset, .. }) => ConsumeError::OffsetOutOfRange { partition, offset },
                None => ConsumeError::NoOffset { partition },
            });
        }
    }

    /// Records the topic's id, and resets the position if the topic was recreated.
    ///
    /// A pinned cursor keeps its id, and waits to be revoked. It keeps its position too, because the other id may be an
    /// older one, from a broker that lags.
    pub fn see_topic(&mut self, id: Uuid, policy: OffsetReset) {
        if self.is_pinned {
            let is_replaced = id != self.topic_id && !id.is_nil();
            if is_replaced && !self.is_replaced {
                self.rewind();
            }
            self.is_replaced = is_replaced;
            return;
        }
        let known = std::mem::replace(&mut self.topic_id, id);
        if known != id && !known.is_nil() && !id.is_nil() && self.reading().is_some() {
            self.reset(policy);
        }
    }

    pub fn need(&self, leader: Leader) -> NextRequest {
        match &self.place {
            _ if self.is_replaced => NextRequest::NewerMetadata,
            PositionState::Spec(spec) => NextRequest::Offset(*spec),
            PositionState::Committed | PositionState::Stopped => NextRequest::Nothing,
            PositionState::Reading(reading) => match reading.fetched.epoch {
                Some(epoch) if leader.epoch >= 0 && leader.epoch < epoch => NextRequest::NewerMetadata,
                Some(epoch) if leader.epoch > epoch && reading.verified_in != leader.epoch => {
                    NextRequest::Verify(reading.fetched)
                }
                _ => NextRequest::Fetch(reading.fetched),
            },
        }
    }

    /// Validates the position against a new leader's OffsetForLeaderEpoch response for the last fetched epoch.
    /// `end.epoch` is the leader's latest epoch up to that one.
    pub fn verify(&mut self, leader_epoch: i32, end: Position, policy: OffsetReset) {
        let Some(reading) = self.reading_mut() else { return };
        // A whole epoch that was read may be missing, though the one before it reaches further than ours did.
        let missing = reading
            .epochs
            .iter()
            .find(|(epoch, _)| end.epoch.is_some_and(|last| *epoch > last))
            .map(|(_, first)| *first);
        let diverged_at = missing.map_or(end.offset, |first| first.min(end.offset));
        let position = reading.polled.offset;
        if diverged_at >= reading.fetched.offset {
            reading.verified_in = leader_epoch;
        } else if reading.fetched.offset > position {
            // The polled position may be in an older epoch, and must be validated with that epoch.
            self.rewind();
        } else {
            match policy {
                OffsetReset::None => self.jump(PositionState::Stopped),
                _ => self.seek(Position { offset: diverged_at, epoch: end.epoch }),
            }
            self.error = Some(ConsumeError::Truncated { partition: self.partition.clone(), diverged_at, position });
        }
    }

    fn jump(&mut self, place: PositionState) {
        self.jumps += 1;
        self.place = place;
        self.busy = false;
        self.backoff = None;
        self.error = None;
    }
}

impl Reading {
    pub fn push(&mut self, chunk: CompletedFetch) {
        self.fetched = chunk.end;
        self.queued_bytes += chunk.reader.size();
        self.chunks.push_back(chunk.reader);
        for (epoch, first) in chunk.epochs {
            if self.epochs.back().is_none_or(|(last, _)| *last != epoch) {
                self.epochs.push_back((epoch, first));
            }
        }
        self.epochs.drain(..self.epochs.len().saturating_sub(REMEMBERED_EPOCHS));
    }

    pub fn next_chunk(&mut self) -> Option<Reader> {
        let chunk = self.chunks.pop_front()?;
        self.queued_bytes -= chunk.size();
        Some(chunk)
    }
}

#[cfg(test)]
mod tests {
    use super::super::completed_fetch::tests::batches;
    use super::*;

    const TOPIC: Uuid = Uuid::from_u128(1);
    const OTHER_TOPIC: Uuid = Uuid::from_u128(2);
    const NEW_LEADER: Leader = Leader { id: 2, epoch: 9 };

    /// Returns a partition that has fetched offsets 0 to 9 in epoch 1 and 10 to 19 in epoch 3, and polled `polled` of
    /// them.
    fn cursor(polled: usize) -> Cursor {
        let mut cursor = Cursor::new(TopicPartition::new("t", 0), Some(TOPIC), 1);
        cursor.seek(Position::at(0));
        let reading = cursor.reading_mut().unwrap();
        reading.push(CompletedFetch::check(&batches(&[(1, 0..10), (3, 10..20)]), 0, true, &[]).unwrap().unwrap());
        let mut reader = reading.next_chunk().unwrap();
        (0..polled).for_each(|_| drop(reader.next(&mut reading.polled)));
        cursor
    }

    /// Answers as a leader whose epochs end at these offsets, until the position is validated. Returns the fetch
    /// offset.
    fn verify(cursor: &mut Cursor, ends: &[(i32, i64)]) -> i64 {
        loop {
            match cursor.need(NEW_LEADER) {
                NextRequest::Verify(asked) => {
                    let (epoch, offset) = *ends.iter().rfind(|(epoch, _)| Some(*epoch) <= asked.epoch).unwrap();
                    cursor.verify(NEW_LEADER.epoch, Position { offset, epoch: Some(epoch) }, OffsetReset::Latest);
                }
                NextRequest::Fetch(position) => return position.offset,
                other => panic!("{other:?}"),
            }
        }
    }

    #[test]
    fn a_clean_election_keeps_what_was_prefetched() {
        let mut cursor = cursor(5);
        assert_eq!(verify(&mut cursor, &[(1, 10), (3, 25)]), 20);
        assert!(cursor.error.is_none());
    }

    #[test]
    fn lost_records_that_were_never_polled_are_just_dropped() {
        let mut cursor = cursor(12);
        assert_eq!(verify(&mut cursor, &[(1, 10), (3, 15)]), 12);
        assert!(cursor.error.is_none());
    }

    #[test]
    fn lost_records_that_were_polled_are_reported_and_reading_goes_back() {
        let mut cursor = cursor(18);
        assert_eq!(verify(&mut cursor, &[(1, 10), (3, 15)]), 15);
        assert!(matches!(cursor.error, Some(ConsumeError::Truncated { diverged_at: 15, position: 18, .. })));
    }

    #[test]
    fn a_missing_epoch_is_noticed_even_if_the_leader_has_more_records() {
        let mut cursor = cursor(20);
        assert_eq!(verify(&mut cursor, &[(1, 30)]), 10);
        assert!(matches!(cursor.error, Some(ConsumeError::Truncated { diverged_at: 10, position: 20, .. })));
    }

    #[test]
    fn a_pinned_cursor_fetches_nothing_while_its_name_has_another_id() {
        let leader = Leader { id: 1, epoch: 1 };
        let mut cursor = cursor(5);
        let (version, position) = (cursor.version(), cursor.position().unwrap());
        cursor.see_topic(OTHER_TOPIC, OffsetReset::Earliest);
        assert_eq!((cursor.topic_id, cursor.need(leader)), (TOPIC, NextRequest::NewerMetadata));
        assert!(cursor.is_replaced && cursor.version() != version);
        cursor.see_topic(TOPIC, OffsetReset::Earliest);
        assert_eq!(cursor.need(leader), NextRequest::Fetch(position));
    }

    #[test]
    fn a_cursor_that_is_not_pinned_follows_its_name_to_a_new_topic() {
        let mut cursor = Cursor::new(TopicPartition::new("t", 0), None, 1);
        cursor.seek(Position::at(5));
        cursor.see_topic(TOPIC, OffsetReset::Earliest);
        assert_eq!(cursor.need(NEW_LEADER), NextRequest::Fetch(Position::at(5)));
        cursor.see_topic(OTHER_TOPIC, OffsetReset::Earliest);
        assert_eq!(
            (cursor.topic_id, cursor.need(NEW_LEADER)),
            (OTHER_TOPIC, NextRequest::Offset(OffsetSpec::Earliest))
        );
    }

    #[test]
    fn a_leader_older_than_what_was_read_is_not_asked() {
        assert_eq!(cursor(0).need(Leader { id: 1, epoch: 2 }), NextRequest::NewerMetadata);
    }
}
