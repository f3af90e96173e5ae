//! The consumer's side of a fetch session (KIP-227), in which a request names only the partitions that have changed. This
//! module uses no I/O and no clock.

use rustc_hash::FxHashMap;
use uuid::Uuid;

use crate::connection::LAST_FETCH_BY_NAME;
use crate::error::ErrorCode;
use crate::partition::TopicPartition;

const NO_SESSION: i32 = 0;
/// A request with this epoch names every partition. It closes the session that it names, and asks for a new one.
const OPENING_EPOCH: i32 = 0;
/// A request with this epoch names every partition. It closes the session that it names, and asks for none.
pub(super) const FINAL_EPOCH: i32 = -1;
const FIRST_FETCH_WITH_SESSIONS: i16 = 7;

/// One session with one broker. It outlives a connection.
#[derive(Default)]
pub(super) struct FetchSession {
    id: i32,
    /// The epoch of the next request. It is the opening one while a request is in flight, so a lost answer needs no call.
    epoch: i32,
    /// The epoch of the request in flight.
    sent_epoch: i32,
    /// Whether the broker gave no session when it was last asked for one.
    was_declined: bool,
    shape: Shape,
    /// The partitions that the broker holds, once it has had the last request.
    partitions: FxHashMap<TopicPartition, Entry>,
    /// Counts the requests, to find the partitions that the last one no longer wanted.
    round: u64,
}

/// What must stay the same through a session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Shape {
    pub version: i16,
    pub has_rack: bool,
}

/// What a request says about one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Wanted {
    pub topic_id: Uuid,
    pub leader_epoch: i32,
    pub offset: i64,
}

/// The session's part of one request.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct SessionRequest {
    pub id: i32,
    pub epoch: i32,
    /// The places, among the wanted partitions, of those that the request must name.
    pub named: Vec<usize>,
    /// The partitions to take out of the session, with the topic id that they have there.
    pub forgotten: Vec<(TopicPartition, Uuid)>,
    /// Whether the broker is likely to open a session for this request.
    pub expects_new_id: bool,
}

struct Entry {
    wanted: Wanted,
    /// Whether the next request must name it, even if nothing has changed.
    must_repeat: bool,
    /// The end that the broker last gave, or -1. An answer leaves it out for as long as it stays the same.
    end: i64,
    round: u64,
}

impl SessionRequest {
    /// Returns a request for this many partitions that uses no session.
    pub fn without_session(count: usize) -> Self {
        let named = (0..count).collect();
        Self { id: NO_SESSION, epoch: FINAL_EPOCH, named, forgotten: Vec::new(), expects_new_id: false }
    }
}

impl FetchSession {
    /// Plans the request that fetches exactly these partitions.
    pub fn next_request<'a>(
        &mut self,
        shape: Shape,
        wanted: impl ExactSizeIterator<Item = (&'a TopicPartition, Wanted)>,
    ) -> SessionRequest {
        if shape.version < FIRST_FETCH_WITH_SESSIONS {
            *self = Self { sent_epoch: FINAL_EPOCH, ..Self::default() };
            return SessionRequest::without_session(wanted.len());
        }
        let next = std::mem::replace(&mut self.epoch, OPENING_EPOCH);
        self.sent_epoch = if std::mem::replace(&mut self.shape, shape) == shape { next } else { OPENING_EPOCH };
        let is_opening = self.sent_epoch == OPENING_EPOCH;
        if is_opening {
            self.partitions.clear();
        }
        self.round += 1;
        let round = self.round;
        let mut named = Vec::new();
        let mut forgotten = Vec::new();
        for (place, (partition, wanted)) in wanted.enumerate() {
            match self.partitions.get_mut(partition) {
                Some(entry) if entry.wanted.topic_id == wanted.topic_id => {
                    if entry.wanted != wanted || entry.must_repeat {
                        named.push(place);
                    }
                    *entry = Entry { wanted, must_repeat: false, end: entry.end, round };
                }
                _ => {
                    named.push(place);
                    let entry = Entry { wanted, must_repeat: false, end: -1, round };
                    // The topic was created again. By name that is the same partition, which must not be forgotten.
                    if let Some(old) = self.partitions.insert(partition.clone(), entry)
                        && shape.version > LAST_FETCH_BY_NAME
                    {
                        forgotten.push((partition.clone(), old.wanted.topic_id));
                    }
                }
            }
        }
        let unwanted = self.partitions.extract_if(|_, entry| entry.round != round);
        forgotten.extend(unwanted.map(|(partition, entry)| (partition, entry.wanted.topic_id)));
        let expects_new_id = is_opening && !self.was_declined;
        SessionRequest { id: self.id, epoch: self.sent_epoch, named, forgotten, expects_new_id }
    }

    /// Takes the session id of a response without an error.
    pub fn handle_response(&mut self, id: i32) {
        if self.sent_epoch == FINAL_EPOCH {
            return;
        }
        self.id = id;
        self.was_declined = id == NO_SESSION && self.sent_epoch == OPENING_EPOCH;
        if id != NO_SESSION {
            self.epoch = self.sent_epoch.checked_add(1).unwrap_or(1);
        }
    }

    /// Takes the error of a whole response. Returns whether a new session is the cure, so that it is worth asking at once.
    pub fn handle_error(&mut self, code: ErrorCode) -> bool {
        if code == ErrorCode::FETCH_SESSION_ID_NOT_FOUND {
            self.id = NO_SESSION;
        }
        let is_about_session = matches!(
            code,
            ErrorCode::FETCH_SESSION_ID_NOT_FOUND
                | ErrorCode::INVALID_FETCH_SESSION_EPOCH
                | ErrorCode::FETCH_SESSION_TOPIC_ID_ERROR
        );
        is_about_session && self.sent_epoch > OPENING_EPOCH
    }

    /// Takes a partition that the response lists. The next request names it again, so that it is read again even if
    /// the caller has thrown this answer away.
    pub fn handle_listed(&mut self, partition: &TopicPartition, end: i64) {
        if let Some(entry) = self.partitions.get_mut(partition) {
            entry.end = end;
            entry.must_repeat = true;
        }
    }

    /// Returns the end of a partition that the response leaves out, or -1.
    pub fn last_end(&self, partition: &TopicPartition) -> i64 {
        self.partitions.get(partition).map_or(-1, |entry| entry.end)
    }

    pub fn is_open(&self) -> bool {
        self.id != NO_SESSION
    }

    /// Forgets the session. Returns its id, if the broker has one to close.
    pub fn close(&mut self) -> Option<i32> {
        Some(std::mem::take(self).id).filter(|id| *id != NO_SESSION)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BY_ID: Shape = Shape { version: 16, has_rack: false };
    const TOPIC: Uuid = Uuid::from_u128(1);

    /// Plans a request for these pairs of a partition and an offset.
    fn plan(session: &mut FetchSession, shape: Shape, topic_id: Uuid, offsets: &[(i32, i64)]) -> SessionRequest {
        let wanted: Vec<_> = (offsets.iter())
            .map(|&(index, offset)| (TopicPartition::new("t", index), Wanted { topic_id, leader_epoch: 0, offset }))
            .collect();
        session.next_request(shape, wanted.iter().map(|(partition, wanted)| (partition, *wanted)))
    }

    /// Returns the id, the epoch and the named places of the next request for partitions 0 and 1 at offset 0.
    fn unchanged(session: &mut FetchSession) -> (i32, i32, Vec<usize>) {
        let request = plan(session, BY_ID, TOPIC, &[(0, 0), (1, 0)]);
        (request.id, request.epoch, request.named)
    }

    fn opened() -> FetchSession {
        let mut session = FetchSession::default();
        assert_eq!(unchanged(&mut session), (0, 0, vec![0, 1]));
        session.handle_response(7);
        session
    }

    #[test]
    fn a_request_names_only_what_is_new_changed_or_forgotten() {
        let mut session = opened();
        assert_eq!(unchanged(&mut session), (7, 1, vec![]));
        session.handle_response(7);
        assert_eq!(plan(&mut session, BY_ID, TOPIC, &[(0, 0), (1, 5), (2, 0)]).named, [1, 2]);
        session.handle_response(7);
        let request = plan(&mut session, BY_ID, TOPIC, &[(1, 5), (2, 0)]);
        assert_eq!((request.epoch, request.named), (3, vec![]));
        assert_eq!(request.forgotten, [(TopicPartition::new("t", 0), TOPIC)]);
    }

    #[test]
    fn a_listed_partition_is_named_once_more_and_keeps_its_end() {
        let mut session = opened();
        let partition = TopicPartition::new("t", 1);
        session.handle_listed(&partition, 9);
        assert_eq!(unchanged(&mut session).2, [1]);
        session.handle_response(7);
        assert_eq!((unchanged(&mut session).2, session.last_end(&partition)), (vec![], 9));
    }

    #[test]
    fn after_a_lost_answer_the_next_request_replaces_the_session() {
        let mut session = opened();
        unchanged(&mut session);
        assert_eq!(unchanged(&mut session), (7, 0, vec![0, 1]));
        session.handle_response(8);
        assert_eq!(unchanged(&mut session), (8, 1, vec![]));
    }

    #[test]
    fn each_session_error_leads_to_one_immediate_full_request() {
        for (code, id) in [
            (ErrorCode::FETCH_SESSION_ID_NOT_FOUND, 0),
            (ErrorCode::INVALID_FETCH_SESSION_EPOCH, 7),
            (ErrorCode::FETCH_SESSION_TOPIC_ID_ERROR, 7),
        ] {
            let mut session = opened();
            unchanged(&mut session);
            assert!(session.handle_error(code));
            assert_eq!(unchanged(&mut session), (id, 0, vec![0, 1]));
            assert!(!session.handle_error(code));
        }
    }

    #[test]
    fn a_broker_that_gives_no_session_gets_full_requests() {
        let mut session = FetchSession::default();
        assert!(plan(&mut session, BY_ID, TOPIC, &[(0, 0)]).expects_new_id);
        session.handle_response(0);
        let request = plan(&mut session, BY_ID, TOPIC, &[(0, 0)]);
        assert_eq!((request.epoch, request.named, request.expects_new_id), (0, vec![0], false));
        assert_eq!(session.close(), None);

        let old = Shape { version: 6, has_rack: false };
        assert_eq!(plan(&mut session, old, TOPIC, &[(0, 0)]), SessionRequest::without_session(1));
    }

    #[test]
    fn a_topic_that_was_created_again_is_forgotten_under_its_old_id() {
        let request = plan(&mut opened(), BY_ID, Uuid::from_u128(2), &[(0, 0), (1, 0)]);
        assert_eq!(request.named, [0, 1]);
        assert_eq!(request.forgotten, [0, 1].map(|index| (TopicPartition::new("t", index), TOPIC)));
    }

    #[test]
    fn a_change_from_ids_to_names_replaces_the_session() {
        let request = plan(&mut opened(), Shape { version: 12, has_rack: false }, Uuid::nil(), &[(0, 0)]);
        assert_eq!((request.id, request.epoch, request.forgotten), (7, 0, vec![]));
    }

    #[test]
    fn the_epoch_wraps_around_to_one() {
        let mut session = FetchSession { epoch: i32::MAX, ..opened() };
        unchanged(&mut session);
        session.handle_response(7);
        assert_eq!(unchanged(&mut session).1, 1);
        assert_eq!((session.close(), session.close()), (Some(7), None));
    }
}
