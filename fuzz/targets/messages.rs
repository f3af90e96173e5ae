//! Request headers, the guard and the codecs, for every served API and version, and for their responses.
//! Also the readers that pick single fields out of them: the lab's relay, and the throttle time.
//!
//! The input is a request frame. Its body is read as the request, and again as the response to it.

#![no_main]

use std::fmt::Debug;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use highwater_fuzz::{Hints, hints, within};
use highwater_lab::internal::read_request;
use highwater_wire::{
    HasLayout, RequestHeader, api, count_elements, decode_request, decode_response, encode_request, encode_response,
    fetch, produce, throttle_time,
};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

/// What is done with the messages of one API.
struct Codec {
    key: i16,
    check: fn(Bytes, i16),
    seeds: fn(i16) -> [Vec<u8>; 2],
}

macro_rules! codecs {
    ($($request:ident)*) => {
        &[$(Codec { key: $request::KEY, check: check::<$request>, seeds: seeds::<$request> }),*]
    };
}

const THROTTLE_MS: u64 = 0x0102_0304;
const CODECS: &[Codec] = highwater_wire::with_request_types!(codecs);

hints!({
    let versions = |api: &'static api::VersionRange| (api.min..=api.max).flat_map(codec(api.key as i16).seeds);
    let words: [&[u8]; 8] = [
        &[0x7f, 0xff, 0xff, 0xff],
        &[0xff, 0xff, 0xff, 0xff, 0x07],
        &[0xff; 4],
        &[0, 0, 0, 1],
        &[2, 1],
        &[1, 0, 1, 0],
        &[0; 16],
        &[1; 16],
    ];
    Hints::new(api::SUPPORTED.iter().flat_map(versions), words)
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut frame = BytesMut::from(data);
    let sized = Bytes::from([&(data.len() as u32).to_be_bytes(), data].concat());
    let relayed = within(allowance(data), || read_request(&sized));
    let Ok(header) = within(allowance(data), || RequestHeader::parse(&mut frame)) else {
        return assert_eq!(relayed, None);
    };
    let (relayed_body, expects_answer) = relayed.expect("a relay reads every header that a broker reads");
    assert_eq!(relayed_body, frame);
    if header.api_key == ProduceRequest::KEY {
        check_produce(frame.clone(), header.version, expects_answer);
    }
    if header.api_key == FetchRequest::KEY {
        check_fetch(frame.clone().freeze(), header.version);
    }
    if header.api_key != api::PRIVATE_KEY {
        (codec(header.api_key).check)(frame.freeze(), header.version);
    }
});

fn codec(key: i16) -> &'static Codec {
    CODECS.iter().find(|codec| codec.key == key).expect("CODECS has every supported API")
}

/// The fixed part is for the backtrace that an error of the library may capture.
fn allowance(input: &[u8]) -> usize {
    32 * 1024 + 256 * input.len()
}

/// Whatever is accepted means the same after it has been written and read again.
fn check<R>(body: Bytes, version: i16)
where
    R: Request<Response: HasLayout + PartialEq + Debug> + HasLayout + PartialEq + Debug,
{
    let limit = allowance(&body);
    if let Ok(request) = within(limit, || decode_request::<R>(body.clone(), version)) {
        assert!(count_elements(R::KEY, version, &body).is_ok());
        let mut frame = BytesMut::new();
        encode_request(&mut frame, 7, "fuzz", version, &request).unwrap();
        assert_eq!(frame.get_u32() as usize, frame.len());
        let header = RequestHeader::parse(&mut frame).unwrap();
        assert_eq!((header.api_key, header.version, header.correlation_id), (R::KEY, version, 7));
        assert_eq!(decode_request::<R>(frame.freeze(), version), Ok(request));
    }
    let frame = Bytes::from([&[0, 0, 0, 7], &body[..]].concat());
    // A refusal of ApiVersions is in version 0, whatever was asked.
    let is_refusal = R::KEY == ApiVersionsRequest::KEY && body.starts_with(&[0, 35]);
    let throttled = throttle(&frame, R::KEY, version);
    if let Ok((_, response)) = within(limit, || decode_response::<R>(frame, version)) {
        if let Some(throttled) = throttled.filter(|_| !is_refusal) {
            let (_, throttled) = decode_response::<R>(throttled, version).unwrap();
            assert!(format!("{throttled:?}").contains(&format!("throttle_time_ms: {THROTTLE_MS}")));
        }
        let mut frame = BytesMut::new();
        encode_response(&mut frame, 7, if is_refusal { 0 } else { version }, &response).unwrap();
        assert_eq!(frame.get_u32() as usize, frame.len());
        assert_eq!(decode_response::<R>(frame.freeze(), version), Ok((7, response)));
    }
}

/// Returns a response with its throttle time set, if it has one.
fn throttle(frame: &[u8], key: i16, version: i16) -> Option<Bytes> {
    let time = Duration::from_millis(THROTTLE_MS);
    let mut throttled = frame.to_vec();
    throttle_time::set(&mut throttled, key, version, time);
    let has_field = throttle_time::get(&throttled, key, version) == time;
    assert!(has_field || throttled == frame);
    has_field.then(|| throttled.into())
}

/// Our own parsers read what the library reads.
fn check_produce(body: BytesMut, version: i16, relay_expects_answer: bool) {
    let theirs = decode_request::<ProduceRequest>(body.clone().freeze(), version);
    let ours = within(allowance(&body), || produce::Request::parse(body, version));
    let Ok(theirs) = theirs else { return };
    assert_eq!(relay_expects_answer, theirs.acks != 0);
    let partitions = theirs.topic_data.iter().flat_map(|topic| {
        topic.partition_data.iter().map(|data| produce::PartitionData {
            topic: produce::TopicRef::new(version, &topic.name, topic.topic_id),
            index: data.index,
            records: data.records.as_deref().map(BytesMut::from),
        })
    });
    let expected = produce::Request {
        acks: theirs.acks,
        timeout_ms: theirs.timeout_ms,
        transactional_id: theirs.transactional_id.as_ref().map(|id| id.0.clone()),
        partitions: partitions.collect(),
    };
    assert_eq!(ours, Ok(expected));
}

/// Our own parser finds the partitions and offsets that the library finds.
fn check_fetch(body: Bytes, version: i16) {
    let ours = within(allowance(&body), || fetch::Request::parse(&body, version));
    let Ok(theirs) = decode_request::<FetchRequest>(body, version) else { return };
    let ours = ours.unwrap();
    let found = ours.topics.iter().flat_map(|(_, partitions)| partitions).map(|it| (it.index, it.fetch_offset));
    let expected = theirs.topics.iter().flat_map(|topic| &topic.partitions).map(|it| (it.partition, it.fetch_offset));
    assert!(found.eq(expected));
    assert_eq!(ours.rack, theirs.rack_id);
}

/// An empty request, and an empty response behind a request's header.
fn seeds<R: Request<Response: Default + HasLayout> + Default + HasLayout>(version: i16) -> [Vec<u8>; 2] {
    let (mut request, mut response) = (BytesMut::new(), BytesMut::new());
    // Where a default cannot be written in this version, the fuzzer starts from the header alone.
    let _ = encode_request(&mut request, 0, "", version, &R::default());
    let _ = encode_response(&mut response, 0, version, &R::Response::default());
    let mut header = [R::KEY.to_be_bytes(), version.to_be_bytes()].concat();
    header.resize(if R::header_version(version) >= 2 { 11 } else { 10 }, 0);
    let bodies = [request.get(4 + header.len()..), response.get(8..)];
    bodies.map(|body| [&header, body.unwrap_or_default()].concat())
}
