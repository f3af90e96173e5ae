//! Explanations of the states that are hard to bring a real cluster into, and the form of their JSON.

use std::sync::Arc;

use highwater_metadata::explain::{Evidence, TransactionStanding};
use highwater_metadata::query::{
    BrokerSummary, Leading, OldestTransaction, Origin, Owner, OwnerSearch, PartitionReport, Query, QueryError,
    ReplicaReport, VERSION,
};
use highwater_metadata::{
    BrokerState, Cause, Fault, LeaderEpoch, LogEnd, MetadataOffset, NodeId, Offset, PartitionRegistration, ProducerId,
    Reason, Timestamp, TopicId,
};
use serde_json::json;

fn ids(numbers: &[i32]) -> Vec<NodeId> {
    numbers.iter().copied().map(NodeId).collect()
}

fn led_by(leader: i32) -> PartitionRegistration {
    let replicas = ids(&[1, 2, 3]);
    PartitionRegistration {
        leader: Some(NodeId(leader)),
        isr: replicas.clone(),
        replicas,
        min_isr: 2,
        ..PartitionRegistration::default()
    }
}

fn offline(eligible: &[i32], unverified: &[i32]) -> PartitionRegistration {
    PartitionRegistration {
        leader: None,
        isr: Vec::new(),
        eligible: ids(eligible),
        unverified: ids(unverified),
        ..led_by(1)
    }
}

/// Returns what `broker` says, whose log ends at `end`, while only the `live` brokers are unfenced.
fn report(broker: i32, end: i64, state: &PartitionRegistration, live: &[i32]) -> PartitionReport {
    let summary = |&id: &NodeId| BrokerSummary {
        id,
        state: if live.contains(&id.0) { BrokerState::Active } else { BrokerState::Fenced },
        cause: Cause { time: Timestamp(0), reason: Reason::ProcessGone { broker: id } },
        address: None,
        rack: None,
        suspicions: Vec::new(),
    };
    let leads = state.leader == Some(NodeId(broker));
    let replica = ReplicaReport {
        log_end: LogEnd { epoch: Some(LeaderEpoch(0)), offset: Offset(end) },
        high_watermark: Offset(end),
        leading: leads.then(|| Leading { epoch: state.leader_epoch, ..Leading::default() }),
        ..ReplicaReport::default()
    };
    PartitionReport {
        origin: Origin { broker: NodeId(broker), time: Timestamp(5000), position: MetadataOffset(1) },
        topic: "orders".into(),
        topic_id: TopicId::default(),
        index: 0,
        state: Arc::new(state.clone()),
        brokers: state.replicas.iter().map(summary).collect(),
        replica: Some(replica),
        aborted_by_election: Vec::new(),
        owner_search: None,
    }
}

#[track_caller]
fn assert_says(evidence: &Evidence, sentence: &str) {
    let text = evidence.explain().to_string();
    assert!(text.contains(sentence), "{text}");
}

#[test]
fn the_json_keeps_its_public_fields() {
    let state = PartitionRegistration { replicas: ids(&[1]), isr: ids(&[1]), min_isr: 1, ..led_by(1) };
    let expected = json!({
        "topic": "orders", "partition": 0, "health": "healthy", "leader": 1, "leader_epoch": 0, "min_isr": 1,
        "high_watermark": 7, "accepts_acks_all": true, "waiting_for": [], "forced_election": null, "loss": null,
        "reassigning_to": null, "last_stable_offset": null, "transaction": null,
        "replicas": [{
            "broker": 1, "standing": "leader", "answered": true, "log_start": 0, "log_end": 7, "lag": 0,
            "evicted_in_ms": null, "fault": null, "suspicions": [], "text": "Broker 1 leads. Its log ends at offset 7.",
        }],
        "summary": "orders/0 is healthy: 1 of 1 replica is in sync.",
        "paragraphs": [
            "Broker 1 leads, in leader epoch 0. It has led since the partition was created.",
            "Writes with acks=all are accepted: 1 replica is in sync, and min.insync.replicas asks for 1. \
             The high watermark is 7: every record is committed.",
        ],
    });
    assert_eq!(json!(Evidence::new(report(1, 7, &state, &[1])).explain()), expected);
}

#[test]
fn nothing_is_promised_for_a_leader_that_does_not_answer() {
    let evidence = Evidence::new(report(2, 7, &led_by(1), &[1, 2, 3]));
    assert_eq!((evidence.explain().accepts_acks_all, evidence.explain().high_watermark), (None, None));
    assert_says(&evidence, "But brokers 1 and 3 are in trouble.");
}

#[test]
fn the_newest_metadata_counts_and_a_deposed_leader_is_named() {
    let mut evidence = Evidence::new(report(1, 9, &led_by(1), &[1, 2, 3]));
    let mut newer =
        report(2, 7, &PartitionRegistration { leader_epoch: LeaderEpoch(1), isr: ids(&[2, 3]), ..led_by(2) }, &[2, 3]);
    newer.origin.position = MetadataOffset(2);
    evidence.add(newer);
    evidence.add(report(3, 7, &led_by(1), &[1, 2, 3]));
    assert_eq!((evidence.explain().leader, evidence.explain().high_watermark), (Some(NodeId(2)), Some(Offset(7))));
    assert_says(&evidence, "still acts as the leader of epoch 0");
}

#[test]
fn a_replica_of_an_earlier_topic_with_the_same_name_is_ignored() {
    let mut evidence = Evidence::new(report(1, 0, &led_by(1), &[1, 2, 3]));
    evidence.add(PartitionReport { topic_id: TopicId(uuid::Uuid::max()), ..report(2, 99, &led_by(1), &[1, 2, 3]) });
    assert_eq!(evidence.explain().replicas[1].log_end, None);
}

#[test]
fn a_failed_disk_refuses_writes_and_damage_does_not() {
    let with = |fault| {
        let state = PartitionRegistration { faults: vec![(NodeId(1), fault)], ..led_by(1) };
        Evidence::new(report(1, 7, &state, &[1, 2, 3]))
    };
    let failed = with(Fault::DiskFailed { error: "\x1b[2J".to_owned() });
    assert_eq!(failed.explain().accepts_acks_all, Some(false));
    assert_says(&failed, r"on broker 1, the disk failed: \u{1b}[2J.");
    let damaged = with(Fault::Damaged { from: Offset(2), to: Offset(4) });
    assert_eq!(damaged.explain().accepts_acks_all, Some(true));
    assert_says(&damaged, "offsets 2 to 3 are damaged");
}

#[test]
fn an_offline_partition_waits_for_as_many_logs_as_the_controller_compares() {
    let seen_by_3 = |state: &PartitionRegistration, live: &[i32]| Evidence::new(report(3, 4, state, live));
    assert_says(&seen_by_3(&offline(&[1, 2], &[]), &[3]), "so 2 of them must return");
    assert_says(&seen_by_3(&offline(&[], &[1, 2, 3]), &[3]), "It waits for broker 1 or 2, whose log may be");
    let enough = seen_by_3(&offline(&[], &[1, 2, 3]), &[2, 3]);
    assert!(enough.explain().waiting_for.is_empty());
    assert_says(&enough, "The controller is comparing the logs");
    assert_says(
        &seen_by_3(&PartitionRegistration { wiped: ids(&[1, 2]), ..offline(&[], &[]) }, &[3]),
        "waiting will not help",
    );
}

#[test]
fn a_fenced_broker_that_answers_puts_a_number_on_the_risk_of_forcing() {
    let state = offline(&[1], &[]);
    let mut evidence = Evidence::new(report(3, 4, &state, &[3]));
    assert_says(&evidence, "unknown until broker 1 returns");
    evidence.add(report(1, 10, &state, &[3]));
    assert_eq!(evidence.explain().forced_election.map(|forced| forced.leader), Some(NodeId(3)));
    assert_says(&evidence, "That is at least 6 records.");
}

#[test]
fn another_version_of_a_query_is_told_from_a_malformed_one() {
    let other = Query::from_json(br#"{"version": 99, "query": "new"}"#);
    assert_eq!(other, Err(QueryError::Version { asked: 99, served: VERSION }));
    assert!(matches!(Query::from_json(br#"{"version": 1, "query": "new"}"#), Err(QueryError::Malformed { .. })));
}

/// Returns what leader 1 says while a transaction holds its last stable offset. Brokers 1 and 2 are coordinators.
fn holding(first_offset: i64, has_marker: bool) -> PartitionReport {
    let mut report = report(1, 7, &led_by(1), &[1, 2, 3]);
    let leading = report.replica.as_mut().unwrap().leading.as_mut().unwrap();
    leading.last_stable_offset = Some(Offset(first_offset));
    leading.oldest_transaction = Some(OldestTransaction {
        producer_id: ProducerId(12),
        producer_epoch: 3,
        first_offset: Offset(first_offset),
        began: Timestamp(2000),
        has_marker,
        others_open: 1,
        coordinators: vec![Some(NodeId(1)), Some(NodeId(2))],
        coordinator_brokers: report.brokers[..2].to_vec(),
    });
    report
}

fn searched(broker: i32, shards: &[i32], is_owned: bool, owner: Option<Owner>) -> PartitionReport {
    let owner_search = Some(OwnerSearch { searched: shards.to_vec(), is_owned, owner });
    PartitionReport { replica: None, owner_search, ..report(broker, 7, &led_by(1), &[1, 2, 3]) }
}

/// Gives one round of answers to each question, and checks that no question is left.
#[track_caller]
fn after_answers<const N: usize>(leader: PartitionReport, rounds: [Vec<PartitionReport>; N]) -> Evidence {
    let mut evidence = Evidence::new(leader);
    evidence.add(report(2, 7, &led_by(1), &[1, 2, 3]));
    for answers in rounds {
        assert!(evidence.next_question().is_some());
        evidence.add_answers(answers);
    }
    assert_eq!(evidence.next_question(), None);
    evidence
}

fn till(commits: Option<bool>) -> Option<Owner> {
    Some(Owner { transactional_id: "till\n1".to_owned(), commits, started: Timestamp(1000), timeout_ms: 60_000 })
}

#[test]
fn the_holder_of_the_last_stable_offset_is_named_with_what_will_end_it() {
    let owned = |has_marker, owner| after_answers(holding(4, has_marker), [vec![searched(2, &[1], true, owner)]]);
    let ongoing = owned(false, till(None));
    let expected = json!({
        "transactional_id": "till\n1", "producer_id": 12, "producer_epoch": 3, "first_offset": 4, "since_ms": 1000,
        "age_ms": 4000, "standing": "ongoing", "timeout_ms": 60_000, "times_out_in_ms": 56_000, "others_open": 1,
    });
    assert_eq!(json!(ongoing.explain().transaction), expected);
    assert_says(
        &ongoing,
        "The last stable offset is 4, which is 3 below the high watermark, and read_committed consumers wait there. \
         The transaction of till\\n1 (producer 12, epoch 3) holds it. It began 4 s ago, and first wrote here at offset \
         4. Unless its producer ends it first, its coordinator aborts it in 56 s, at its timeout of 60 s. \
         1 later transaction is open in this partition.",
    );
    assert_says(&owned(false, till(Some(true))), "It is committed, and its marker is on its way");
    assert_says(&owned(false, till(Some(false))), "It is aborted, and its marker is on its way");
    assert_says(&owned(true, till(Some(true))), "Its marker is in the leader's log");
    assert_says(&owned(false, None), "you need Describe on its transactional id");
}

#[test]
fn a_transaction_hangs_only_if_every_coordinator_disowns_it_and_it_is_still_open() {
    let standing = |evidence: Evidence| evidence.explain().transaction.unwrap().standing;
    let disowned = || vec![searched(1, &[0], false, None), searched(2, &[1], false, None)];
    let then = |answers| standing(after_answers(holding(4, false), [disowned(), answers]));
    assert_eq!(then(vec![holding(4, false)]), TransactionStanding::Hanging);
    assert_eq!(then(vec![holding(6, false)]), TransactionStanding::Ended);
    assert_eq!(then(vec![report(1, 8, &led_by(1), &[1, 2, 3])]), TransactionStanding::Ended);
    assert_eq!(then(Vec::new()), TransactionStanding::Unknown);

    let mut after_election = disowned();
    after_election[1].state = Arc::new(PartitionRegistration { leader_epoch: LeaderEpoch(1), ..led_by(2) });
    assert_eq!(standing(after_answers(holding(4, false), [after_election])), TransactionStanding::Unknown);

    // Broker 2 is silent, loading, or of an older release. Broker 1 cannot answer for a shard that it does not lead.
    for second in [None, Some(searched(2, &[], false, None)), Some(report(2, 7, &led_by(1), &[1, 2, 3]))] {
        let answers = [searched(1, &[0, 1], false, None)].into_iter().chain(second).collect();
        assert_eq!(standing(after_answers(holding(4, false), [answers])), TransactionStanding::Unknown);
    }
}

#[test]
fn a_coordinator_whose_replica_was_silent_is_not_waited_for_again() {
    let question = Evidence::new(holding(4, false)).next_question().unwrap();
    assert_eq!(question.brokers.iter().map(|broker| broker.id).collect::<Vec<_>>(), ids(&[1]));
}

#[test]
fn a_query_and_a_report_from_before_transactions_are_read() {
    let query = Query::from_json(br#"{"version": 1, "query": {"partition": {"topic": "orders", "index": 0}}}"#);
    assert!(matches!(query, Ok(Query::Partition(query)) if !query.with_spans && query.owner_of.is_none()));

    let expected = report(1, 7, &led_by(1), &[1, 2, 3]);
    let mut old = json!(expected);
    for (parent, field) in [
        ("", "aborted_by_election"),
        ("", "owner_search"),
        ("/replica", "spans"),
        ("/replica/leading", "last_stable_offset"),
        ("/replica/leading", "oldest_transaction"),
    ] {
        old.pointer_mut(parent).unwrap().as_object_mut().unwrap().remove(field).unwrap();
    }
    assert_eq!(serde_json::from_value::<PartitionReport>(old).unwrap(), expected);
}
