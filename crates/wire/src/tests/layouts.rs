//! Every layout, in every served version, against `kafka-protocol`'s decoder and encoder.

use std::any::type_name;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};

use super::sample::Sampler;
use super::{unframed, versions};
use crate::{
    HasLayout, MAX_REQUEST_ELEMENTS, WireError, api, bounds_check, decode_request, decode_response, encode_request,
    encode_response, produce,
};

/// Calls a function for each version of each request type, and checks that each type is listed under its own key.
macro_rules! for_each_api {
    ($check:ident) => {
        with_request_types!(for_each_api, $check)
    };
    ($check:ident: $($request:ident)*) => {
        assert!(api::SUPPORTED.iter().map(|api| api.key as i16).eq([$($request::KEY),*]));
        $(versions($request::KEY).for_each($check::<$request>);)*
    };
}

#[test]
fn each_layout_describes_exactly_what_the_library_reads_and_writes() {
    fn both<R: Request<Response: HasLayout> + HasLayout>(version: i16) {
        if version >= R::VERSIONS.min {
            agrees::<R>(R::KEY, version);
            agrees::<R::Response>(R::KEY, version);
        }
    }
    fn agrees<M: HasLayout + Decodable + Encodable>(key: i16, version: i16) {
        for seed in 0..40 {
            let case = format!("{} version {version} seed {seed}", type_name::<M>());
            let mut sampler = Sampler::new(key, version, seed);
            // A tag that the library knows and the layout lacks would not come back as it went in.
            sampler.unknown_tag = [0, 1, 2, 3, 4, 99].get(seed as usize % 20).copied();
            let sample = sampler.message(M::LAYOUT).freeze();
            let message = match M::decode(&mut sample.clone(), version) {
                Ok(message) => message,
                Err(error) => {
                    let newer_tag =
                        sampler.unknown_tag.map(|tag| format!("Tag {tag} is not valid for version {version}"));
                    assert_eq!(Some(error.to_string()), newer_tag, "{case}");
                    continue;
                }
            };
            let mut encoded = BytesMut::new();
            message.encode(&mut encoded, version).expect(&case);
            assert_eq!(encoded, sample, "{case}");
            let encoding = api::find(key).unwrap().encoding(version);
            assert_eq!(
                bounds_check::check(&encoded, M::LAYOUT, version, encoding, 10_000),
                Ok(encoded.len()),
                "{case}"
            );
        }
    }
    for_each_api!(both);
}

#[test]
fn a_version_that_the_library_lacks_survives_the_way_through_its_oldest() {
    fn survives<R: Request<Response: HasLayout> + HasLayout>(version: i16) {
        assert_eq!(api::find(R::KEY).unwrap().oldest_coded(), R::VERSIONS.min);
        for seed in (0..40).filter(|_| version < R::VERSIONS.min) {
            let case = format!("{} version {version} seed {seed}", type_name::<R>());
            let mut sampler = Sampler::new(R::KEY, version, seed);
            let (sample, mut out) = (sampler.message(R::LAYOUT).freeze(), BytesMut::new());
            let request: R = decode_request(sample.clone(), version).expect(&case);
            encode_request(&mut out, 7, "", version, &request).expect(&case);
            let again = unframed(out).split_off(10);
            // The time of a commit is the one field that a newer version has no place for.
            assert!(again == sample || (R::KEY == OffsetCommitRequest::KEY && again.len() == sample.len()), "{case}");

            let (mut sample, mut out) = (BytesMut::zeroed(4), BytesMut::new());
            sample.put(sampler.message(R::Response::LAYOUT));
            let (_, response) = decode_response::<R>(sample.clone().freeze(), version).expect(&case);
            encode_response(&mut out, 0, version, &response).expect(&case);
            assert_eq!(unframed(out), sample, "{case}");
        }
    }
    for_each_api!(survives);
}

#[test]
fn the_throttle_time_is_found_in_every_response_that_has_one() {
    fn found<R: Request<Response: HasLayout + std::fmt::Debug>>(version: i16) {
        let time = std::time::Duration::from_millis(1_234_567);
        let layout = R::Response::LAYOUT;
        let has_it = layout.iter().any(|field| field.name == "throttle_time_ms" && field.is_in(version));
        for seed in 1..6 {
            let mut frame = BytesMut::zeroed(4 + usize::from(R::Response::header_version(version) >= 1));
            frame.put(Sampler::new(R::KEY, version, seed).message(layout));
            crate::throttle_time::set(&mut frame, R::KEY, version, time);
            assert_eq!(crate::throttle_time::get(&frame, R::KEY, version) == time, has_it);
            let decoded = format!("{:?}", decode_response::<R>(frame.freeze(), version).unwrap().1);
            assert_eq!(decoded.contains("throttle_time_ms: 1234567"), has_it, "version {version} of {decoded}");
        }
    }
    for_each_api!(found);
}

#[test]
fn damaged_messages_neither_panic_nor_allocate_out_of_proportion() {
    fn survives<R: Request<Response: HasLayout> + HasLayout>(version: i16) {
        for seed in 0..150 {
            let mut sampler = Sampler::new(R::KEY, version, seed);
            sampler.unknown_tag = (seed % 4 == 0).then_some(9);
            let request = sampler.damaged(R::LAYOUT);
            // The correlation id, and no tagged fields if the header has a place for them.
            let mut response = BytesMut::zeroed(4 + R::Response::header_version(version) as usize);
            response.put(sampler.damaged(R::Response::LAYOUT));

            let in_proportion = |mut input: BytesMut, decode: &dyn Fn(BytesMut)| {
                // The fixed part is for the backtrace that an error of the library may capture.
                let limit = 32 * 1024 + 256 * input.len() as u64;
                let peak = allocation_counter::measure(|| decode(input.split())).bytes_max;
                assert!(peak <= limit, "{} version {version} seed {seed} took {peak} bytes", type_name::<R>());
            };
            if R::KEY == ProduceRequest::KEY {
                in_proportion(request.clone(), &|body| drop(produce::Request::parse(body, version)));
            }
            in_proportion(request, &|body| drop(decode_request::<R>(body.freeze(), version)));
            in_proportion(response, &|frame| drop(decode_response::<R>(frame.freeze(), version)));
        }
    }
    for_each_api!(survives);
}

#[test]
fn a_count_beyond_the_frame_is_refused_by_name() {
    let body = Bytes::from_static(&[0x7f, 0xff, 0xff, 0xff, 0, 0]);
    let expected = WireError::CountBeyondFrame { field: "topics", count: i32::MAX as usize, remaining: 2 };
    assert_eq!(decode_request::<MetadataRequest>(body, 1), Err(expected));
}

#[test]
fn elements_are_capped_even_when_they_are_all_there() {
    let empty_names = |count: usize| {
        let mut body = BytesMut::new();
        body.put_i32(count as i32);
        body.put_bytes(0, 2 * count);
        decode_request::<DeleteGroupsRequest>(body.freeze(), 0).map(|request| request.groups_names.len())
    };
    assert_eq!(empty_names(MAX_REQUEST_ELEMENTS), Ok(MAX_REQUEST_ELEMENTS));
    assert_eq!(empty_names(MAX_REQUEST_ELEMENTS + 1), Err(WireError::TooManyElements { limit: MAX_REQUEST_ELEMENTS }));
}

#[test]
fn a_known_tag_cannot_hide_bytes_from_the_guard() {
    let mut body = BytesMut::new();
    FetchRequest::default().encode(&mut body, 12).unwrap();
    body.truncate(body.len() - 1);
    // One tagged field, the cluster id: declared as three bytes, but null after the first.
    body.put_slice(&[1, 0, 3, 0, 0xff, 0xff]);
    let error = decode_request::<FetchRequest>(body.freeze(), 12).unwrap_err();
    assert_eq!(error.to_string(), "malformed message: cluster_id is shorter than its declared size");
}

#[test]
fn a_tag_that_the_library_would_take_for_negative_is_refused() {
    let with_tag = |top: u8| Bytes::from(vec![1, 1, 0xff, 0xff, 0xff, 0xff, top, 0]);
    decode_request::<SaslAuthenticateRequest>(with_tag(0x07), 2).unwrap();
    let error = decode_request::<SaslAuthenticateRequest>(with_tag(0x0c), 2).unwrap_err();
    assert_eq!(error.to_string(), "malformed message: a tag exceeds 31 bits");
}
