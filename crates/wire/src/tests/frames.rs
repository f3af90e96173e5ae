//! Headers, version negotiation and the private API.

use bytes::{BufMut, BytesMut};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable};

use super::{unframed, versions_of};
use crate::{RequestHeader, WireError, api, decode_request, decode_response, encode_request, encode_response, private};

fn header(key: i16, version: i16) -> BytesMut {
    let mut frame = BytesMut::new();
    crate::frame::put_request_header(&mut frame, key, version, 7, "me");
    frame
}

#[test]
fn headers_are_read_as_the_library_writes_them_without_allocating() {
    for api in api::SUPPORTED {
        for version in api.min..=api.max {
            let mut frame = BytesMut::new();
            kafka_protocol::messages::RequestHeader::default()
                .with_request_api_key(api.key as i16)
                .with_request_api_version(version)
                .with_correlation_id(7)
                .with_client_id(Some("me".into()))
                .with_unknown_tagged_field(3, "extra".into())
                .encode(&mut frame, api.key.request_header_version(version))
                .unwrap();
            frame.put_slice(b"body");
            // As when it is cut from a connection's buffer.
            let mut frame = frame.split();
            let expected =
                RequestHeader { api_key: api.key as i16, version, correlation_id: 7, client_id: Some("me".into()) };
            let used = allocation_counter::measure(|| assert_eq!(RequestHeader::parse(&mut frame), Ok(expected)));
            assert_eq!((used.count_total, &frame[..]), (0, &b"body"[..]));
        }
    }
}

#[test]
fn what_is_not_served_is_refused() {
    assert_eq!(RequestHeader::parse(&mut header(999, 0)), Err(WireError::UnknownApi(999)));
    assert_eq!(RequestHeader::parse(&mut header(api::PRIVATE_KEY, 1)), Err(WireError::UnknownApi(api::PRIVATE_KEY)));
    let error = RequestHeader::parse(&mut header(0, 2)).unwrap_err();
    assert_eq!(error.to_string(), "version 2 of Produce is not served; use 3 to 13");
    for length in 0..header(3, 1).len() {
        assert_eq!(RequestHeader::parse(&mut header(3, 1).split_to(length)), Err(WireError::Truncated));
    }
}

#[test]
fn a_client_id_need_not_be_utf8() {
    let mut frame = header(3, 1);
    frame[10] = 0xff;
    assert_eq!(RequestHeader::parse(&mut frame).unwrap().client_id.unwrap().as_str(), "\u{fffd}e");
}

#[test]
fn requests_and_responses_come_back_in_every_version() {
    for version in versions_of(ApiKey::Heartbeat) {
        let request = HeartbeatRequest::default().with_member_id("member".into());
        let mut out = BytesMut::new();
        encode_request(&mut out, 7, "me", version, &request).unwrap();
        let mut frame = unframed(out);
        assert_eq!(RequestHeader::parse(&mut frame).unwrap().correlation_id, 7);
        assert_eq!(decode_request(frame.freeze(), version), Ok(request));

        let response = HeartbeatResponse::default().with_error_code(27);
        let mut out = BytesMut::new();
        encode_response(&mut out, 7, version, &response).unwrap();
        let frame = unframed(out).freeze();
        let mut body = frame.clone();
        ResponseHeader::decode(&mut body, ApiKey::Heartbeat.response_header_version(version)).unwrap();
        assert_eq!(HeartbeatResponse::decode(&mut body, version).unwrap(), response);
        assert_eq!(decode_response::<HeartbeatRequest>(frame, version), Ok((7, response)));
    }
}

#[test]
fn a_response_that_cannot_be_encoded_leaves_the_buffer_as_it_was() {
    let mut out = BytesMut::from("earlier");
    let response = JoinGroupResponse::default().with_skip_assignment(true);
    assert!(matches!(encode_response(&mut out, 7, 5, &response), Err(WireError::Unencodable(_))));
    assert_eq!(out, "earlier");
}

#[test]
fn the_private_api_carries_json_both_ways() {
    let mut out = BytesMut::new();
    private::encode_request(&mut out, 7, "me", b"{}").unwrap();
    let mut frame = unframed(out);
    assert_eq!(RequestHeader::parse(&mut frame).unwrap().api_key, api::PRIVATE_KEY);
    assert_eq!(frame, "{}");

    let mut out = BytesMut::new();
    private::encode_response(&mut out, 7, b"[]").unwrap();
    assert_eq!(private::decode_response(unframed(out).freeze()), Ok((7, "[]".into())));
}
