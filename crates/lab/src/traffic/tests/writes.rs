use std::collections::VecDeque;

use highwater_wire::batch::retain;
use kafka_protocol::messages::ApiKey;

use super::super::observations::Connection;
use super::Fate::*;
use super::FindingKind::{Duplicated, Lost, Reordered};
use super::*;

const BUSY: Fate = Refused(ResponseError::NotEnoughReplicas);

fn idempotent() -> Model {
    Model { producer: Producer { id: 7, epoch: 0, base_sequence: 0 }, ..Model::new() }
}

fn transactional() -> Model {
    Model { is_transactional: true, ..idempotent() }
}

fn connect(model: &mut Model, broker: i32) -> &mut Connection {
    let connection = Connection { client: model.client.clone(), broker, unanswered: VecDeque::new(), is_broken: false };
    model.observations.open_connections.entry(model.connection).insert_entry(connection).into_mut()
}

#[test]
fn a_retry_is_a_duplicate_however_it_is_batched_and_compressed() {
    for codec in Codec::ALL {
        let mut model = Model::new();
        model.write(&[(1, "a"), (2, "b")], ReplyLost);
        model.codec = codec;
        model.write(&[(1, "a"), (2, "b"), (3, "c")], Acknowledged);
        assert_eq!(model.findings(), [(Duplicated, 2, vec![(2, 3)])]);
    }
}

#[test]
fn a_finding_names_the_client_the_offsets_the_fault_and_the_librarys_setting() {
    let mut model = Model::new();
    model.client.library = Library::recognize("kafka-python-producer-1");
    model.write(&[(1, "a"), (2, "b")], TimedOut);
    model.write(&[(1, "a"), (2, "b")], Acknowledged);
    let expected = "\
duplicated   orders/0, client app (kafka-python)
  what       A retry repeated 2 records of offsets 0 to 1 at offsets 2 to 3. The first write failed with \
REQUEST_TIMED_OUT, and the client sent it again.
  cause      the fault
  advice     Use enable_idempotence=True, so that the broker recognizes a retry.

seen         4 records sent, 0 offsets committed
verdict      1 finding";
    assert_eq!(model.judge().to_string(), expected);
}

#[test]
fn an_idempotent_retry_is_stored_once_and_an_applications_twice() {
    let mut model = idempotent();
    model.write(&[(1, "a")], ReplyLost);
    model.write(&[(1, "a")], Deduplicated(0));
    model.producer.base_sequence = 1;
    model.write(&[(5, "a")], Acknowledged);
    assert_eq!(model.findings(), []);

    model.producer.base_sequence = 2;
    model.write(&[(6, "b")], ReplyLost);
    model.producer = Producer { id: 8, epoch: 0, base_sequence: 0 };
    model.write(&[(900, "b")], Acknowledged);
    assert_eq!(model.findings(), [(Duplicated, 1, vec![(3, 3)])]);
    assert!(model.judge().findings[0].message.contains("the application sent it again"));
}

#[test]
fn equal_records_on_purpose_are_not_retries_but_their_retries_are() {
    let mut model = Model::new();
    for (timestamp, fate) in [(1, Acknowledged), (2, ReplyLost), (3, Acknowledged), (4, TimedOut), (5, Acknowledged)] {
        model.write(&[(timestamp, "ping")], fate);
    }
    assert_eq!(model.findings(), []);
    model.write(&[(6, "ping"), (6, "ping")], ReplyLost);
    model.write(&[(6, "ping"), (6, "ping"), (7, "ping")], Acknowledged);
    assert_eq!(model.findings(), [(Duplicated, 2, vec![(7, 8)])]);
}

#[test]
fn an_equal_record_that_was_made_before_the_failure_is_not_a_retry() {
    for (made_at, expected) in [(99, vec![]), (100, vec![(Duplicated, 1, vec![(1, 1)])])] {
        let mut model = Model { timestamp: 100, ..Model::new() };
        model.write(&[(1, "a")], ReplyLost);
        model.write(&[(made_at, "a")], Acknowledged);
        assert_eq!(model.findings(), expected);
    }
}

#[test]
fn a_batch_that_the_broker_stores_with_another_codec_is_the_same_batch() {
    for (sent, stored) in [(Codec::None, Codec::Zstd), (Codec::Gzip, Codec::None), (Codec::Lz4, Codec::Snappy)] {
        let mut model = Model { codec: sent, ..Model::new() };
        let mut broker = Model { codec: stored, ..Model::new() };
        for each in [&mut model, &mut broker] {
            each.write(&[(1, "a"), (2, "b")], ReplyLost);
            each.write(&[(1, "a"), (2, "b")], Acknowledged);
        }
        model.batches = broker.batches;
        assert_eq!(model.findings(), [(Duplicated, 2, vec![(2, 3)])]);
    }
}

#[test]
fn an_equal_record_from_another_process_or_much_later_is_not_a_retry() {
    let others: [fn(&mut Model); 3] =
        [|model| model.client.id = "other".into(), |model| model.connection = 0, |model| model.now += 200 * SECOND];
    for become_other in others {
        let mut model = Model { connection: 0, ..Model::new() };
        model.write(&[(0, "hello")], Acknowledged);
        model.connection = 1;
        model.write(&[(1, "a")], ReplyLost);
        become_other(&mut model);
        model.write(&[(2, "a")], Acknowledged);
        assert_eq!(model.findings(), []);
    }
}

#[test]
fn a_record_is_lost_if_its_offset_is_empty_or_holds_another() {
    let mut model = Model { acks: 1, ..Model::new() };
    model.fault("isolate 1", 1);
    model.write(&[(1, "a"), (2, "b")], Truncated);
    model.fault("kill 2", 2);
    model.fault("kill 1", 1);
    assert_eq!(model.findings(), [(Lost, 2, vec![(0, 1)])]);
    model.write(&[(3, "c"), (4, "d")], Acknowledged);
    assert_eq!(model.findings(), [(Lost, 2, vec![(0, 1)])]);
    let finding = &model.judge().findings[0];
    assert_eq!(finding.cause, "isolate 1 (done), then kill 1 (done)");
    assert!(finding.advice.starts_with("Use acks=all"));
}

#[test]
fn a_record_is_not_lost_while_its_first_copy_is_there() {
    let mut model = Model::new();
    model.write(&[(1, "a")], ReplyLost);
    model.write(&[(1, "a"), (2, "b")], Truncated);
    assert_eq!(model.findings(), [(Lost, 1, vec![(2, 2)])]);
}

#[test]
fn what_clean_up_or_a_deletion_removed_is_a_gap_and_no_finding() {
    let removals: [fn(&mut Model); 4] = [
        |model| model.log_start = 4,
        |model| drop(model.batches.drain(..2)),
        |model| {
            for bytes in &mut model.batches[..2] {
                *bytes = retain(Batch::parse(bytes).unwrap(), 100, |record| record.offset % 2 == 1).unwrap().unwrap();
            }
        },
        |model| {
            model.observations.add(Entry::TopicDeleted("orders".into(), model.now));
            (model.batches, model.log_end) = (Vec::new(), 0);
            model.write(&[(9, "new")], Acknowledged);
        },
    ];
    for remove in removals {
        let mut model = Model::new();
        model.write(&[(1, "a"), (2, "b")], Acknowledged);
        model.write(&[(3, "c"), (4, "d")], ReplyLost);
        model.write(&[(5, "e")], Acknowledged);
        remove(&mut model);
        let verdict = model.judge();
        assert!(verdict.is_clean() && verdict.gaps[0].contains("has removed up to"), "{verdict}");
    }
}

#[test]
fn a_log_that_cannot_be_read_to_its_end_gives_no_verdict() {
    let mut model = Model::new();
    model.write(&[(1, "a")], Acknowledged);
    model.write(&[(2, "b")], ReplyLost);
    for log in [LogState::Unreadable("It has no leader.".into()), LogState::Read(PartitionLog::new(1, 0..2, 10))] {
        let verdict = model.judge_with(log, 60 * SECOND);
        assert!(!verdict.is_clean() && verdict.findings.is_empty() && verdict.gaps.len() == 1, "{verdict}");
    }
}

#[test]
fn a_retry_that_is_overtaken_is_reordered_but_a_service_that_starts_over_is_not() {
    let mut model = Model::new();
    model.write(&[(1, "a")], Acknowledged);
    model.write(&[(2, "b")], RequestLost);
    model.write(&[(10, "a")], Acknowledged);
    model.write(&[(11, "b")], Acknowledged);
    assert_eq!(model.findings(), []);
    model.write(&[(12, "c")], BUSY);
    model.write(&[(13, "d")], Acknowledged);
    model.write(&[(12, "c")], Acknowledged);
    assert_eq!(model.findings(), [(Reordered, 1, vec![(4, 4)])]);
}

#[test]
fn another_producers_record_overtakes_nothing() {
    let mut model = Model::new();
    model.write(&[(1, "a")], BUSY);
    model.connection = 2;
    model.write(&[(2, "b")], Acknowledged);
    model.connection = 1;
    model.write(&[(1, "a")], Acknowledged);
    assert_eq!(model.findings(), []);
}

#[test]
fn a_refused_record_is_reported_only_once_its_client_has_given_up() {
    let is_reported = |model: &Model, seconds| {
        let verdict = model.judge_after(seconds * SECOND);
        assert_eq!(verdict.findings.is_empty(), verdict.gaps.iter().any(|gap| gap.contains("may still be retrying")));
        !verdict.findings.is_empty()
    };
    let mut model = Model::new();
    model.write(&[(1, "a")], BUSY);
    assert!(!is_reported(&model, 1) && is_reported(&model, 3), "the client has ended");
    connect(&mut model, 2);
    assert!(!is_reported(&model, 200) && is_reported(&model, 400), "it may not have found the leader");
    connect(&mut model, 1);
    assert!(!is_reported(&model, 9) && is_reported(&model, 11), "it could send");
    let later = model.now + SECOND;
    connect(&mut model, 1).unanswered.push_back((ApiKey::Produce, later));
    assert!(!is_reported(&model, 400), "its retry may be held up");
    model.write(&[(2, "b")], Acknowledged);
    assert!(!is_reported(&model, 9) && is_reported(&model, 11), "it has moved on");
    model.write(&[(50, "a")], Acknowledged);
    assert!(model.judge_after(400 * SECOND).findings.iter().all(|finding| finding.kind != FindingKind::Refused));
}

#[test]
fn a_client_that_lost_its_connections_to_a_fault_is_given_time_to_reconnect() {
    let mut model = Model::new();
    connect(&mut model, 1);
    model.fault("kill brokers", 1);
    model.write(&[(1, "a")], RequestLost);
    model.observations.close_connection(1, model.now);
    assert_eq!(model.judge_after(30 * SECOND).findings, []);
    assert_eq!(model.judge_after(40 * SECOND).findings[0].kind, FindingKind::Refused);
}

#[test]
fn with_acks_0_nothing_is_a_retry_and_a_missing_record_is_refused() {
    let mut model = Model { acks: 0, ..Model::new() };
    model.write(&[(1, "a")], Acknowledged);
    model.write(&[(1, "a")], Acknowledged);
    assert_eq!(model.findings(), []);
    model.write(&[(2, "b")], RequestLost);
    assert_eq!(model.findings(), [(FindingKind::Refused, 1, vec![])]);
    assert!(model.judge().findings[0].advice.contains("acks=0"));
}

#[test]
fn the_records_of_an_aborted_transaction_are_neither_repeated_nor_missing() {
    let mut model = transactional();
    for (sequence, (value, fate)) in [("a", ReplyLost), ("b", Truncated), ("c", BUSY)].into_iter().enumerate() {
        model.producer.base_sequence = sequence as i32;
        model.write(&[(1, value)], fate);
    }
    model.end_transaction(false, true);
    model.producer.base_sequence = 3;
    model.write(&[(2, "a")], Acknowledged);
    model.end_transaction(true, true);
    assert_eq!(model.findings(), []);

    model.producer.base_sequence = 4;
    model.write(&[(3, "d")], Truncated);
    model.end_transaction(true, true);
    assert_eq!(model.findings(), [(Lost, 1, vec![(4, 4)])]);
}

#[test]
fn a_transaction_that_is_repeated_after_an_unconfirmed_commit_is_a_duplicate() {
    for is_confirmed in [false, true] {
        let mut model = transactional();
        model.write(&[(1, "a")], Acknowledged);
        model.end_transaction(true, false);
        model.end_transaction(true, is_confirmed);
        model.producer.epoch = 1;
        model.write(&[(2, "a")], Acknowledged);
        assert_eq!(model.findings(), [], "the second transaction is open");
        model.end_transaction(true, true);
        assert_eq!(model.findings(), Vec::from_iter((!is_confirmed).then(|| (Duplicated, 1, vec![(3, 3)]))));
    }
}

#[test]
fn the_history_is_bounded_and_says_what_it_forgot() {
    let mut model = Model { observations: Observations::with_limit(10_000), ..Model::new() };
    for number in 0..1000 {
        model.write(&[(number, number.to_string())], if number % 2 == 0 { BUSY } else { Acknowledged });
        if number % 2 == 0 {
            model.write(&[(number, number.to_string())], Acknowledged);
        }
    }
    let verdict = model.judge();
    assert!(model.observations.history.len() < 50);
    assert!(verdict.is_clean() && verdict.records == 1500 && verdict.gaps[0].contains("were forgotten"), "{verdict}");
}
