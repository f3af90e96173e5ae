//! Sessions and their cache, one case at a time. The tests of the API compare sessions with full fetches.

use bytes::Buf;
use highwater_metadata::MonotonicTime;
use highwater_wire::decode_response;
use kafka_protocol::messages::FetchRequest;

use super::*;

type Session = FetchSession<(), ()>;

/// What a partition's log gives, in these tests.
#[derive(Clone, Copy)]
enum Outcome {
    AtEnd(i64),
    Records,
    NoRoom,
    Error,
}

fn name(topic: &str) -> TopicRef {
    TopicRef::Name(topic.to_owned().into())
}

/// Lists partitions, each with its topic and its fetch offset.
fn wanted(partitions: &[(&str, i32, i64)]) -> TopicList<PartitionRequest> {
    let request = |index, fetch_offset| PartitionRequest {
        index,
        current_leader_epoch: -1,
        fetch_offset,
        last_fetched_epoch: -1,
        max_bytes: 1,
    };
    partitions.iter().map(|&(topic, index, offset)| (name(topic), [request(index, offset)])).collect()
}

/// Answers the current request. Returns the partitions that were read, and those that the response lists.
fn respond(session: &mut Session, outcome: impl Fn(i32) -> Outcome) -> (Vec<i32>, String) {
    let mut answers = Vec::new();
    for slot in session.pending_slots() {
        let index = session.pending(slot).wanted.index;
        let outcome = outcome(index);
        let mut response = PartitionResponse::new(index, matches!(outcome, Outcome::Error).into());
        response.offsets.high_watermark = if let Outcome::AtEnd(end) = outcome { end } else { 9 };
        response.records_len = matches!(outcome, Outcome::Records).into();
        answers.push(Answer { slot, response, is_at_end: matches!(outcome, Outcome::AtEnd(_)) });
    }
    let mut out = BytesMut::new();
    let header = ResponseHeader { correlation_id: 0, version: 12, error_code: 0, session_id: 0 };
    let splices = session.respond(&mut out, header, &answers, &[]).unwrap();
    let mut frame = out.to_vec();
    splices.iter().rev().for_each(|&(position, place)| frame.insert(position, answers[place].response.index as u8));
    let mut frame = bytes::Bytes::from(frame);
    frame.advance(4);
    let topics = decode_response::<FetchRequest>(frame, 12).unwrap().1.responses.into_iter().map(|topic| {
        let rows = topic.partitions.iter().map(|row| {
            assert!(row.records.iter().flatten().all(|&byte| byte == row.partition_index as u8));
            row.partition_index.to_string()
        });
        format!("{}:{}", topic.topic.0, rows.collect::<Vec<_>>().join(","))
    });
    (answers.iter().map(|answer| answer.response.index).collect(), topics.collect::<Vec<_>>().join(" "))
}

/// Returns a session of partitions 0 to 2 of `a`, all idle. Each has the slot of its index.
fn idle_session() -> Session {
    let mut session = Session::default();
    session.on_full_request(&wanted(&[("a", 0, 0), ("a", 1, 0), ("a", 2, 0)]));
    assert_eq!(respond(&mut session, |_| Outcome::AtEnd(0)), (vec![0, 1, 2], "a:0,1,2".into()));
    session
}

fn next(session: &mut Session, changed: &[(&str, i32, i64)], outcome: impl Fn(i32) -> Outcome) -> (Vec<i32>, String) {
    session.on_incremental_request(&wanted(changed), &TopicList::default());
    respond(session, outcome)
}

#[test]
fn an_idle_partition_is_neither_read_nor_listed_until_it_changes() {
    let mut session = idle_session();
    assert_eq!(next(&mut session, &[], |_| Outcome::Error), (vec![], "".into()));
    session.on_partition_changed(1);
    session.on_partition_changed(2);
    let only_two_has_moved = |index| Outcome::AtEnd(if index == 2 { 5 } else { 0 });
    assert_eq!(next(&mut session, &[], only_two_has_moved), (vec![1, 2], "a:2".into()));
    assert_eq!(next(&mut session, &[], |_| Outcome::Error), (vec![], "".into()));
}

#[test]
fn partitions_take_turns_when_only_one_fits() {
    let mut session = idle_session();
    (0..3).for_each(|slot| session.on_partition_changed(slot));
    for first in [0, 1, 2, 0, 1] {
        let (read, _) =
            next(&mut session, &[], |index| if index == first { Outcome::Records } else { Outcome::NoRoom });
        assert_eq!(read, [first, (first + 1) % 3, (first + 2) % 3]);
    }
}

#[test]
fn an_error_is_repeated_and_its_end_is_told() {
    let mut session = idle_session();
    assert_eq!(next(&mut session, &[("a", 1, 7)], |_| Outcome::Error), (vec![1], "a:1".into()));
    assert_eq!(next(&mut session, &[], |_| Outcome::Error), (vec![1], "a:1".into()));
    assert_eq!(next(&mut session, &[], |_| Outcome::AtEnd(0)), (vec![1], "a:1".into()));
    assert_eq!(next(&mut session, &[], |_| Outcome::AtEnd(0)), (vec![], "".into()));
}

#[test]
fn a_full_request_is_answered_in_its_own_order_and_reads_only_what_it_changes() {
    let mut session = idle_session();
    session.on_full_request(&wanted(&[("a", 2, 0), ("b", 7, 0), ("a", 0, 4), ("a", 2, 0), ("b", 7, 0), ("a", 1, 0)]));
    assert_eq!(respond(&mut session, |_| Outcome::Records), (vec![7, 0], "a:2 b:7 a:0,1".into()));
    session.on_full_request(&wanted(&[("a", 1, 0)]));
    assert_eq!(respond(&mut session, |_| Outcome::Error), (vec![], "a:1".into()));
    assert_eq!((session.size().partitions, session.topics.len(), session.name_bytes), (1, 1, 1));
}

#[test]
fn an_incremental_response_names_each_topic_once() {
    let mut session = idle_session();
    let mixed = [("b", 3, 0), ("a", 4, 0), ("b", 5, 0), ("a", 6, 0)];
    assert_eq!(next(&mut session, &mixed, |_| Outcome::Records), (vec![3, 4, 5, 6], "a:4,6 b:3,5".into()));
}

#[test]
fn a_forgotten_partition_is_gone_and_is_told_anew_when_it_returns() {
    let mut session = idle_session();
    session.on_partition_changed(1);
    session
        .on_incremental_request(&wanted(&[]), &[(name("a"), [1, 1, 8]), (name("b"), [0, 0, 0])].into_iter().collect());
    session.on_partition_changed(1);
    assert_eq!(respond(&mut session, |_| Outcome::Records), (vec![], "".into()));
    assert_eq!(next(&mut session, &[("a", 1, 0)], |_| Outcome::AtEnd(0)), (vec![1], "a:1".into()));
}

#[test]
fn a_change_of_a_topic_reads_only_its_partitions() {
    let mut session = idle_session();
    next(&mut session, &[("b", 3, 0), ("b", 4, 0)], |_| Outcome::AtEnd(0));
    session.check_topics(|topic, ()| *topic == name("b"));
    assert_eq!(next(&mut session, &[], |_| Outcome::AtEnd(0)), (vec![3, 4], "".into()));
}

fn owner(principal: &str) -> SessionOwner {
    SessionOwner { principal: principal.into(), uses_topic_ids: false }
}

fn at(seconds: u64) -> MonotonicTime {
    MonotonicTime::from_millis(seconds * 1000)
}

fn of(partitions: usize) -> SessionSize {
    SessionSize { partitions, bytes: partitions * 10 }
}

fn store(cache: &mut SessionCache<()>, partitions: usize, now: MonotonicTime) -> Option<i32> {
    cache.open(owner("app"), of(partitions), now, u64::MAX).inspect(|&id| cache.put_back(id, Some(()), now))
}

#[test]
fn a_session_serves_one_request_at_a_time_in_order_and_only_for_its_owner() {
    let mut cache = SessionCache::new(CacheLimits { sessions: 1, bytes: 100 });
    let id = store(&mut cache, 1, at(0)).unwrap();
    cache.close(id, "other");
    assert_eq!(cache.take(id, 1, &owner("other")), Err(SessionError::NotFound));
    assert_eq!(cache.take(id, 2, &owner("app")), Err(SessionError::WrongEpoch));
    let by_id = SessionOwner { uses_topic_ids: true, ..owner("app") };
    assert_eq!(cache.take(id, 1, &by_id), Err(SessionError::MixedNamesAndIds));
    assert_eq!(cache.take(id, 1, &owner("app")), Ok(()));
    assert_eq!(cache.take(id, 2, &owner("app")), Err(SessionError::WrongEpoch));
    cache.put_back(id, Some(()), at(0));
    assert_eq!(cache.take(id, 1, &owner("app")), Err(SessionError::WrongEpoch));
    assert_eq!(cache.take(id, 2, &owner("app")), Ok(()));
    cache.put_back(id, None, at(0));
    assert_eq!(cache.take(id, 3, &owner("app")), Err(SessionError::NotFound));
    assert_eq!(cache.usage(), CacheUsage::default());
}

#[test]
fn a_session_in_use_counts_until_it_is_put_back_even_if_it_was_closed() {
    let mut cache = SessionCache::new(CacheLimits { sessions: 1, bytes: 100 });
    let id = cache.open(owner("app"), of(1), at(0), 0).unwrap();
    cache.close(id, "app");
    assert_eq!(store(&mut cache, 5, at(1000)), None);
    cache.put_back(id, Some(()), at(1000));
    assert_eq!(cache.take(id, 1, &owner("app")), Err(SessionError::NotFound));
    assert!(store(&mut cache, 5, at(1000)).is_some());
}

#[test]
fn a_full_cache_gives_up_only_an_unused_session_or_an_old_smaller_one() {
    let mut cache = SessionCache::new(CacheLimits { sessions: 2, bytes: 1000 });
    let [busy, unused] = [2, 9].map(|partitions| store(&mut cache, partitions, at(0)).unwrap());
    assert_eq!(store(&mut cache, 50, at(100)), None);
    cache.take(busy, 1, &owner("app")).unwrap();
    cache.put_back(busy, Some(()), at(100));
    assert!(cache.open(owner("app"), of(5), at(121), 77).is_some());
    assert_eq!(cache.take(unused, 1, &owner("app")), Err(SessionError::NotFound));
    assert_eq!(store(&mut cache, 2, at(121)), None);
    assert!(store(&mut cache, 3, at(121)).is_some());
    assert_eq!(cache.usage(), CacheUsage { sessions: 2, partitions: 8, bytes: 80, evictions: 2 });
}

#[test]
fn memory_limits_new_and_growing_sessions_and_nothing_is_evicted_in_vain() {
    let mut cache = SessionCache::new(CacheLimits { sessions: 10, bytes: 100 });
    let [growing, _] = [4, 4].map(|partitions| store(&mut cache, partitions, at(0)).unwrap());
    assert_eq!((store(&mut cache, 3, at(0)), store(&mut cache, 11, at(1000))), (None, None));
    cache.take(growing, 1, &owner("app")).unwrap();
    assert!(cache.resize(growing, of(6), at(0)));
    assert!(!cache.resize(growing, of(7), at(0)));
    cache.put_back(growing, None, at(0));
    assert_eq!(cache.usage(), CacheUsage { sessions: 1, partitions: 4, bytes: 40, evictions: 1 });
}
