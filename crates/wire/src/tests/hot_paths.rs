//! The hand-written Produce and Fetch messages, against `kafka-protocol` in every served version.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::{ApiKey, ProduceRequest, TopicName, fetch_response, produce_response};
use kafka_protocol::protocol::Request;
use uuid::Uuid;

use super::sample::Sampler;
use super::versions_of;
use crate::{Endpoint, HasLayout, LeaderHint, WireError, decode_request, encode_response, fetch, produce};

const LEADER: LeaderHint = LeaderHint { id: 2, epoch: 9 };

fn endpoints() -> [Endpoint; 1] {
    [Endpoint { id: 2, host: "two".into(), port: 49_092, rack: Some("east".into()) }]
}

#[test]
fn produce_requests_parse_as_the_library_reads_them_and_fail_when_it_does() {
    for version in versions_of(ApiKey::Produce) {
        for seed in 0..400 {
            let mut sampler = Sampler::new(ProduceRequest::KEY, version, seed);
            sampler.unknown_tag = (seed % 3 == 0).then_some(5);
            let layout = ProduceRequest::LAYOUT;
            let body = if seed < 50 { sampler.message(layout) } else { sampler.damaged(layout) };
            let expected = decode_request(body.clone().freeze(), version).map(|request| flatten(request, version));
            assert_eq!(produce::Request::parse(body, version).ok(), expected.ok(), "version {version} seed {seed}");
        }
    }
}

fn flatten(request: ProduceRequest, version: i16) -> produce::Request {
    let partitions = request.topic_data.iter().flat_map(|topic| {
        topic.partition_data.iter().map(|partition| produce::PartitionData {
            topic: produce::TopicRef::new(version, &topic.name, topic.topic_id),
            index: partition.index,
            records: partition.records.as_deref().map(BytesMut::from),
        })
    });
    produce::Request {
        acks: request.acks,
        timeout_ms: request.timeout_ms,
        transactional_id: request.transactional_id.clone().map(|id| id.0),
        partitions: partitions.collect(),
    }
}

#[test]
fn produced_records_stay_where_they_arrived() {
    let body = BytesMut::from(&b"\xff\xff\0\x01\0\0\0\0\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\0\0\0\0\x03abc"[..]);
    let place = body[body.len() - 3..].as_ptr();
    let request = produce::Request::parse(body, 3).unwrap();
    assert_eq!(request.transactional_id, None);
    assert_eq!(request.partitions[0].records.as_ref().unwrap().as_ptr(), place);
}

#[test]
fn produce_responses_are_the_bytes_that_the_library_writes() {
    versions_of(ApiKey::Produce).for_each(compare_produce_responses);
}

fn compare_produce_responses(version: i16) {
    use produce_response::*;
    let id = |name: &str| Uuid::from_u128(name.as_bytes()[0].into());
    let named = |name: &'static str| produce::TopicRef::new(version, &name.into(), id(name));
    let written = produce::PartitionResponse {
        base_offset: 10,
        log_append_time_ms: 11,
        log_start_offset: 12,
        ..produce::PartitionResponse::new(named("a"), 0, 0)
    };
    let refused = produce::PartitionResponse {
        error_message: Some("moved".into()),
        record_errors: vec![(3, "no key".into())],
        current_leader: Some(LEADER),
        ..produce::PartitionResponse::new(named("a"), 1, 6)
    };
    let partitions = [written, refused, produce::PartitionResponse::new(named("b"), 0, 3)];

    let failed =
        |index, code| PartitionProduceResponse::default().with_index(index).with_error_code(code).with_base_offset(-1);
    let topic = |name: &'static str, partitions| {
        TopicProduceResponse::default()
            .with_name(TopicName(name.into()))
            .with_topic_id(id(name))
            .with_partition_responses(partitions)
    };
    let leader = LeaderIdAndEpoch::default().with_leader_id(2.into()).with_leader_epoch(9);
    let endpoint = NodeEndpoint::default().with_node_id(2.into()).with_host("two".into()).with_port(49_092);
    let keyless =
        BatchIndexAndErrorMessage::default().with_batch_index(3).with_batch_index_error_message(Some("no key".into()));
    let first = vec![
        failed(0, 0).with_base_offset(10).with_log_append_time_ms(11).with_log_start_offset(12),
        failed(1, 6)
            .with_error_message(Some("moved".into()))
            .with_current_leader(leader)
            .with_record_errors(vec![keyless]),
    ];
    let response = ProduceResponse::default()
        .with_responses(vec![topic("a", first), topic("b", vec![failed(0, 3)])])
        .with_node_endpoints(vec![endpoint.with_rack(Some("east".into()))]);

    let mut ours = BytesMut::from("earlier");
    let mut theirs = BytesMut::from("earlier");
    produce::write_response(&mut ours, 7, version, &partitions, &endpoints()).unwrap();
    encode_response(&mut theirs, 7, version, &response).unwrap();
    assert_eq!(ours, theirs, "version {version}");
}

#[test]
fn fetch_responses_with_their_records_spliced_in_are_the_bytes_that_the_library_writes() {
    use fetch_response::*;
    let a = Uuid::from_u128(1);
    let b = Uuid::from_u128(2);
    let records = [Bytes::from(vec![1; 300]), Bytes::new(), Bytes::from("xyz")];
    let read = |name: &'static str, id, records: &Bytes| fetch::PartitionResponse {
        high_watermark: 20,
        last_stable_offset: 19,
        log_start_offset: 5,
        aborted_transactions: vec![fetch::AbortedTransaction { producer_id: 7, first_offset: 6 }],
        records_len: records.len(),
        ..fetch::PartitionResponse::new(name.into(), id, 0, 0)
    };
    let refused = fetch::PartitionResponse {
        diverging_epoch: Some(fetch::EpochEnd { epoch: 3, end_offset: 15 }),
        current_leader: Some(LEADER),
        ..fetch::PartitionResponse::new("a".into(), a, 1, 6)
    };
    let partitions = [read("a", a, &records[0]), refused, read("b", b, &records[2])];

    let with_records = |records: &Bytes| PartitionData::default().with_records(Some(records.clone()));
    let aborted = AbortedTransaction::default().with_producer_id(7.into()).with_first_offset(6);
    let read = |records| {
        let offsets =
            with_records(records).with_high_watermark(20).with_last_stable_offset(19).with_log_start_offset(5);
        offsets.with_aborted_transactions(Some(vec![aborted.clone()]))
    };
    let refused = with_records(&records[1])
        .with_partition_index(1)
        .with_error_code(6)
        .with_high_watermark(-1)
        .with_diverging_epoch(EpochEndOffset::default().with_epoch(3).with_end_offset(15))
        .with_current_leader(LeaderIdAndEpoch::default().with_leader_id(2.into()).with_leader_epoch(9));
    let topic = |name: &'static str, id, partitions| {
        FetchableTopicResponse::default()
            .with_topic(TopicName(name.into()))
            .with_topic_id(id)
            .with_partitions(partitions)
    };
    let endpoint = NodeEndpoint::default().with_node_id(2.into()).with_host("two".into()).with_port(49_092);
    let response = FetchResponse::default()
        .with_error_code(70)
        .with_responses(vec![topic("a", a, vec![read(&records[0]), refused]), topic("b", b, vec![read(&records[2])])])
        .with_node_endpoints(vec![endpoint.with_rack(Some("east".into()))]);

    for version in versions_of(ApiKey::Fetch) {
        let mut outline = BytesMut::from("earlier");
        let mut theirs = BytesMut::from("earlier");
        let splices = fetch::write_response(&mut outline, 7, version, 70, &partitions, &endpoints()).unwrap();
        assert_eq!(splices.iter().map(|splice| splice.partition).collect::<Vec<_>>(), [0, 2]);
        let mut ours = BytesMut::new();
        let mut sent = 0;
        for splice in splices {
            ours.put_slice(&outline[sent..splice.position]);
            ours.put_slice(&records[splice.partition]);
            sent = splice.position;
        }
        ours.put_slice(&outline[sent..]);
        encode_response(&mut theirs, 7, version, &response).unwrap();
        assert_eq!(ours, theirs, "version {version}");
    }
}

#[test]
fn a_fetch_response_beyond_two_gibibytes_is_refused() {
    let partition = fetch::PartitionResponse {
        records_len: 1 << 31,
        ..fetch::PartitionResponse::new("a".into(), Uuid::nil(), 0, 0)
    };
    let mut out = BytesMut::new();
    assert!(matches!(fetch::write_response(&mut out, 7, 11, 0, &[partition], &[]), Err(WireError::Unencodable(_))));
    assert!(out.is_empty());
}
