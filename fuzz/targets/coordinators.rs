//! What the coordinators read: the records of their internal topics, and consumers' subscriptions and assignments.
//!
//! The input is a byte that picks the parser, and its bytes. Those of a record are its key, its value and the values of
//! its headers, with the byte 0xfd between them.

#![no_main]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use highwater_broker::group_state::internal::{
    ClassicSubscription, Record, encode_assignment, parse_assignment, subscribed_topics,
};
use highwater_broker::group_state::{MemberConfig, check_pattern};
use highwater_broker::transaction_state::internal as transaction_record;
use highwater_fuzz::{Hints, assert_one_line, hints, within};
use highwater_metadata::{MetadataImage, PartitionId, SharedMap, Timestamp, Topic, TopicId};
use highwater_wire::batch::{BatchBuilder, HEADER_BYTES, Producer, RecordRef};
use kafka_protocol::messages::{ConsumerProtocolAssignment, ConsumerProtocolSubscription, TopicName};
use kafka_protocol::protocol::{Decodable, Message};

const GROUP_HEADERS: [&[u8]; 2] = [b"topic-id", b"principal"];
const TRANSACTION_HEADERS: [&[u8]; 3] = [b"partitions", b"previous-producer", b"next-producer-id"];
const NOW: Timestamp = Timestamp(1000);
/// What compiling a pattern may take.
const PATTERN_BYTES: usize = 4 << 20;

const SEEDS: [&[u8]; 13] = [
    // Offsets, without and with an expiry time.
    b"\0\0\x01\0\x01g\0\x01a\0\0\0\x01\xfd\0\x03-offset-\0\0\0\x02\0\x01m--time--\xfd----topic-id----",
    b"\0\0\x01\0\x01g\0\x01a\0\0\0\x01\xfd\0\x01-offset-\0\0--time---expiry-\xfd----topic-id----",
    // A classic group.
    b"\0\0\x02\0\x01g\xfd\0\x03\0\x08consumer\0\0\0\x01\0\x05range\0\x01m--time--\0\0\0\x01\
      \0\x01m\xff\xff\0\x01c\0\x01h\0\0\x10\0\0\0\x20\0\0\0\0\x01s\0\0\0\x01a",
    // A consumer group's epochs, and a member's metadata, target and current assignment.
    b"\0\0\x03\0\x01g\xfd\0\0\0\0\0\x01\0",
    b"\0\0\x06\0\x01g\xfd\0\0\0\0\0\x01\x01\0\x08--time--",
    b"\0\0\x05\0\x01g\0\x01m\xfd\0\0\x02i\x02r\x02c\x02h\x03\x02a\x02b\x03a*\0\0\x10\0\x06range\
      \x01\0\x0c\x01\0\0\x20\0\x02\x02p\x02s\0\0\xfd\xfdUser:a",
    b"\0\0\x07\0\x01g\0\x01m\xfd\0\0\x02----topic-id----\x03\0\0\0\0\0\0\0\x01\0\0",
    b"\0\0\x08\0\x01g\0\x01m\xfd\0\0\0\0\0\x02\0\0\0\x01\x01\
      \x02----topic-id----\x02\0\0\0\x01\x01\0\x05\x02\0\0\0\x02\x01\0",
    // A transaction.
    b"\x01\0\0\0\x01t\xfd\0\0producer\0\x01\0\0\x10\0\x01\0\0\0\x01\0\x01a\0\0\0\x02\0\0\0\0\0\0\0\x01-update--start--\
      \xfd----topic-id----\0\0\0\x01\0\0\0\x02\xfdproducer\0\0\x01\xfdnext--id",
    // Subscriptions, an assignment and a pattern.
    b"\x02\0\0\0\0\0\x01\0\x01a\xff\xff\xff\xff",
    b"\x02\0\x03\0\0\0\x02\0\x01a\0\x01b\0\0\0\x01u\0\0\0\x01\0\x01a\0\0\0\x02\0\0\0\0\0\0\0\x01\0\0\0\x07\0\x01r",
    b"\x03\0\x01\0\0\0\x02\0\x01b\0\0\0\x01\0\0\0\x02\0\x01a\0\0\0\x02\0\0\0\x01\0\0\0\x09\0\0\0\x01u",
    b"\x04(orders|\\Qa.b\\E)-[0-9]{1,3}\\..*",
];
const WORDS: [&[u8]; 9] = [
    b"\x7f\xff\xff\xff",
    b"\xff\xff\xff\xff",
    b"\xff\xff\xff\xff\x0f",
    b"\0\0\0\x02",
    b"\0\x01a",
    b"\xfd",
    b"\\Q",
    b"\\E",
    b"{999}",
];

/// The topics `a` and `b`, with three partitions each.
static IMAGE: LazyLock<MetadataImage> = LazyLock::new(|| {
    let topics = ["a", "b"].map(|name| {
        let id = TopicId(name.repeat(32).parse().unwrap());
        let partitions = vec![Arc::default(); 3];
        (id, Arc::new(Topic { id, name: name.into(), overrides: Arc::default(), partitions, created: NOW }))
    });
    let topics = SharedMap::from_iter(topics);
    let topic_ids = topics.values().map(|topic| (topic.name.clone(), topic.id)).collect();
    MetadataImage { topics, topic_ids, ..MetadataImage::default() }
});

hints!({
    // A seed that a change of format has made invalid would leave its parser all but untested.
    SEEDS.iter().for_each(|seed| assert!(read(seed).is_some(), "the seed {} is refused", seed.escape_ascii()));
    Hints::new(SEEDS, WORDS)
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    read(data);
});

/// Returns `None` if the parser refuses the input.
fn read(data: &[u8]) -> Option<()> {
    let (parser, bytes) = data.split_first()?;
    let limit = (16 << 10) + 64 * bytes.len();
    let image = &*IMAGE;
    match parser % 5 {
        0 => read_group_record(bytes, limit),
        1 => read_transaction_record(bytes, limit),
        2 => read_subscription(bytes, image, limit),
        3 => read_assignment(bytes, image, limit),
        _ => read_pattern(&String::from_utf8_lossy(bytes)),
    }
}

/// A record means the same when it is written again, and is no larger than it says.
fn read_group_record(bytes: &[u8], limit: usize) -> Option<()> {
    let (group, record) = decode(batch_of(bytes, &GROUP_HEADERS), limit, Record::decode)?;
    let mut batch = BatchBuilder::new();
    record.append_to(&mut batch, &group, NOW);
    assert!(batch.size() - HEADER_BYTES <= record.size(&group));
    let again = decode(batch, usize::MAX, Record::decode).expect("what is written can be read");
    // A principal is stored only with a pattern.
    let text = format!("{record:?}");
    if !text.contains("pattern: None") || text.contains("principal: \"\"") {
        assert_eq!(again, (group, record));
    }
    Some(())
}

fn read_transaction_record(bytes: &[u8], limit: usize) -> Option<()> {
    let (id, mut metadata) = decode(batch_of(bytes, &TRANSACTION_HEADERS), limit, transaction_record::decode)?;
    let mut batch = BatchBuilder::new();
    transaction_record::append(&mut batch, &id, metadata.as_ref(), NOW);
    // A topic id is written with the first of its names.
    let mut names = BTreeMap::new();
    for (partition, added) in metadata.iter_mut().flat_map(|metadata| &mut metadata.partitions) {
        added.topic = names.entry(partition.topic).or_insert(added.topic.clone()).clone();
    }
    assert_eq!(decode(batch, usize::MAX, transaction_record::decode), Some((id, metadata)));
    Some(())
}

/// Both of our readers find what the library finds.
fn read_subscription(bytes: &[u8], image: &MetadataImage, limit: usize) -> Option<()> {
    let config = MemberConfig {
        client_id: "client".into(),
        client_host: "host".into(),
        session_timeout: Duration::ZERO,
        rebalance_timeout: Duration::ZERO,
        protocols: Vec::new(),
    };
    let names = within(limit, || subscribed_topics(bytes)?.collect::<Option<BTreeSet<_>>>());
    let ClassicSubscription { metadata, owned } =
        within(limit, || ClassicSubscription::parse(bytes, None, &config, image))?;
    let topics = BTreeSet::from_iter(metadata.topics.iter().map(|topic| &**topic));
    assert_eq!(names.as_ref(), Some(&topics));
    if let Some(theirs) = decode_by_library::<ConsumerProtocolSubscription>(bytes) {
        assert_eq!(topics, theirs.topics.iter().map(|topic| &**topic).collect());
        assert_eq!(owned, existing(theirs.owned_partitions.iter().map(|it| (&it.topic, &it.partitions))));
        assert_eq!(metadata.rack.as_deref(), theirs.rack_id.as_deref().filter(|rack| !rack.is_empty()));
    }
    Some(())
}

/// Our reader finds what the library finds, and both read what we write.
fn read_assignment(bytes: &[u8], image: &MetadataImage, limit: usize) -> Option<()> {
    let by_library = |bytes: &[u8]| {
        let theirs = decode_by_library::<ConsumerProtocolAssignment>(bytes)?;
        let partitions = existing(theirs.assigned_partitions.iter().map(|it| (&it.topic, &it.partitions)));
        Some((partitions, theirs.user_data.is_some_and(|data| !data.is_empty())))
    };
    let ours = within(limit, || parse_assignment(bytes, image))?;
    assert!(by_library(bytes).is_none_or(|theirs| theirs == ours));
    let written = encode_assignment(&ours.0, image);
    let expected = Some((ours.0, false));
    assert_eq!(parse_assignment(&written, image), expected);
    assert_eq!(by_library(&written), expected);
    Some(())
}

/// Any short text is a pattern once it is quoted.
fn read_pattern(text: &str) -> Option<()> {
    if text.len() <= Topic::LONGEST_NAME && !text.contains(r"\E") {
        assert_eq!(check_pattern(&format!(r"\Q{text}\E")), Ok(()));
    }
    within(PATTERN_BYTES, || check_pattern(text)).inspect_err(|error| assert_one_line(error)).ok()
}

/// A record without a value is a tombstone, and an empty header is left out.
fn batch_of(bytes: &[u8], header_names: &[&'static [u8]]) -> BatchBuilder {
    let mut parts = bytes.split(|&byte| byte == 0xfd);
    let key = parts.next();
    let value = parts.next();
    let headers = header_names.iter().zip(parts).filter(|(_, value)| !value.is_empty());
    let mut batch = BatchBuilder::new();
    batch.append(NOW.0, key, value, Vec::from_iter(headers.map(|(name, value)| (*name, Some(value)))));
    batch
}

fn decode<T>(batch: BatchBuilder, limit: usize, decoder: fn(&RecordRef<'_>) -> Option<T>) -> Option<T> {
    let batch = batch.finish_valid(Producer::NONE);
    let payload = batch.batch().payload(0).unwrap();
    let record = payload.records().next().unwrap().unwrap();
    within(limit, || decoder(&record))
}

/// The library allocates for any count, so it may get only bytes that our reader has accepted.
fn decode_by_library<M: Decodable + Message>(bytes: &[u8]) -> Option<M> {
    let (version, mut body) = bytes.split_first_chunk()?;
    M::decode(&mut body, i16::from_be_bytes(*version).min(M::VERSIONS.max)).ok()
}

/// Returns those of the partitions that exist, sorted.
fn existing<'a>(topics: impl Iterator<Item = (&'a TopicName, &'a Vec<i32>)>) -> Vec<PartitionId> {
    let mut found = BTreeSet::new();
    for (topic, indexes) in topics.filter_map(|(name, indexes)| Some((IMAGE.topic_named(name)?, indexes))) {
        let indexes = indexes.iter().filter(|&&index| topic.partition(index).is_some());
        found.extend(indexes.map(|&index| PartitionId { topic: topic.id, index }));
    }
    found.into_iter().collect()
}
