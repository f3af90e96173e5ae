//! Explanations of the states that are hard to bring a real cluster into, and the form of their JSON.

use std::sync::Arc;

use highwater_metadata::explain::Evidence;
use highwater_metadata::query::{
    BrokerSummary, Leading, Origin, PartitionReport, Query, QueryError, ReplicaReport, VERSION,
};
use highwater_metadata::{
    BrokerState, Cause, Fault, LeaderEpoch, LogEnd, MetadataOffset, NodeId, Offset, PartitionRegistration, Reason,
    Timestamp, TopicId,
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
        "reassigning_to": null,
        "replicas": [{
            "broker": 1, "standing": "leader", "answered": true, "log_start": 0, "log_end": 7, "lag": 0,
            "evicted_in_ms": null, "fault": null, "text": "Broker 1 leads. Its log ends at offset 7.",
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
