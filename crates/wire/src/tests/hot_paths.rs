//! The hand-written Produce and Fetch messages, against `kafka-protocol` in every served version.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::{ApiKey, FetchRequest, ProduceRequest, TopicName, fetch_response, produce_response};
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
    let offsets = fetch::Offsets { high_watermark: 20, last_stable: 19, log_start: 5 };
    let read = |records: &Bytes| fetch::PartitionResponse {
        offsets,
        aborted_transactions: vec![fetch::AbortedTransaction { producer_id: 7, first_offset: 6 }],
        records_len: records.len(),
        ..fetch::PartitionResponse::new(0, 0)
    };
    let refused = fetch::PartitionResponse {
        diverging_epoch: Some(fetch::EpochEnd { epoch: 3, end_offset: 15 }),
        current_leader: Some(LEADER),
        ..fetch::PartitionResponse::new(1, 6)
    };
    let redirected =
        fetch::PartitionResponse { offsets, preferred_read_replica: Some(3), ..fetch::PartitionResponse::new(2, 0) };
    let partitions = [read(&records[0]), refused, read(&records[2]), redirected];
    let [first, second, third, fourth] = partitions.each_ref().map(fetch::Row::Full);
    let rows = [vec![first, second, fetch::Row::Idle { index: 300, offsets: &offsets }], vec![third, fourth]];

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
    let idle = with_records(&records[1]).with_high_watermark(20).with_last_stable_offset(19).with_log_start_offset(5);

    for version in versions_of(ApiKey::Fetch) {
        let preferred = if version >= fetch::RACKS_SINCE { 3 } else { -1 };
        let redirected = idle.clone().with_partition_index(2).with_preferred_read_replica(preferred.into());
        let response = FetchResponse::default()
            .with_error_code(70)
            .with_session_id(if version >= 7 { 99 } else { 0 })
            .with_responses(vec![
                topic("a", a, vec![read(&records[0]), refused.clone(), idle.clone().with_partition_index(300)]),
                topic("b", b, vec![read(&records[2]), redirected]),
            ])
            .with_node_endpoints(vec![endpoint.clone().with_rack(Some("east".into()))]);
        let mut outline = BytesMut::from("earlier");
        let mut theirs = BytesMut::from("earlier");
        let header = fetch::ResponseHeader { correlation_id: 7, version, error_code: 70, session_id: 99 };
        let keys = [fetch::TopicRef::new(version, &"a".into(), a), fetch::TopicRef::new(version, &"b".into(), b)];
        let topics = keys.iter().zip(rows.iter().map(|rows| rows.iter().copied()));
        let positions = fetch::write_response(&mut outline, header, topics, &endpoints()).unwrap();
        assert_eq!(positions.len(), 2);
        let mut ours = BytesMut::new();
        let mut sent = 0;
        for (position, records) in positions.into_iter().zip([&records[0], &records[2]]) {
            ours.put_slice(&outline[sent..position]);
            ours.put_slice(records);
            sent = position;
        }
        ours.put_slice(&outline[sent..]);
        encode_response(&mut theirs, 7, version, &response).unwrap();
        assert_eq!(ours, theirs, "version {version}");
    }
}

#[test]
fn a_fetch_response_beyond_two_gibibytes_is_refused() {
    let partition = fetch::PartitionResponse { records_len: 1 << 31, ..fetch::PartitionResponse::new(0, 0) };
    let header = fetch::ResponseHeader { correlation_id: 7, version: 11, error_code: 0, session_id: 0 };
    let key = fetch::TopicRef::Name("a".into());
    let topics = [(&key, [fetch::Row::Full(&partition)].into_iter())];
    let mut out = BytesMut::new();
    assert!(matches!(fetch::write_response(&mut out, header, topics.into_iter(), &[]), Err(WireError::Unencodable(_))));
    assert!(out.is_empty());
}

#[test]
fn fetch_requests_parse_as_the_library_reads_them() {
    for version in versions_of(ApiKey::Fetch) {
        for seed in 0..400 {
            let mut sampler = Sampler::new(FetchRequest::KEY, version, seed);
            sampler.unknown_tag = (seed % 3 == 0).then_some(5);
            let is_sound = seed < 50;
            let layout = FetchRequest::LAYOUT;
            let body = if is_sound { sampler.message(layout) } else { sampler.damaged(layout) }.freeze();
            let ours = fetch::Request::parse(&body, version);
            match decode_request::<FetchRequest>(body, version) {
                Ok(theirs) => assert_eq!(ours, Ok(used_fields(theirs, version)), "version {version} seed {seed}"),
                // The library also looks into the tagged fields that we skip, so from version 12 it refuses more.
                Err(_) => assert!(!is_sound && (ours.is_err() || version >= 12), "version {version} seed {seed}"),
            }
        }
    }
}

fn used_fields(request: FetchRequest, version: i16) -> fetch::Request {
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.into_iter().map(|partition| fetch::PartitionRequest {
            index: partition.partition,
            current_leader_epoch: partition.current_leader_epoch,
            fetch_offset: partition.fetch_offset,
            last_fetched_epoch: partition.last_fetched_epoch,
            max_bytes: partition.partition_max_bytes,
        });
        (fetch::TopicRef::new(version, &topic.topic, topic.topic_id), partitions)
    });
    let forgotten = request.forgotten_topics_data.into_iter();
    fetch::Request {
        replica_id: if version < 15 { request.replica_id.0 } else { request.replica_state.replica_id.0 },
        max_wait_ms: request.max_wait_ms,
        min_bytes: request.min_bytes,
        max_bytes: request.max_bytes,
        isolation_level: request.isolation_level,
        session_id: request.session_id,
        session_epoch: request.session_epoch,
        topics: topics.collect(),
        forgotten: forgotten.map(|it| (fetch::TopicRef::new(version, &it.topic, it.topic_id), it.partitions)).collect(),
        rack: request.rack_id,
    }
}
