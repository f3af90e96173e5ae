//! Asking one broker which brokers it shows to clients.

use std::net::Ipv4Addr;

use bytes::BytesMut;
use kafka_protocol::messages::MetadataRequest;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const METADATA_VERSION: i16 = 4;
const MAX_RESPONSE_BYTES: u32 = 1 << 20;

/// Their ids, or `None` if there is no proper answer.
pub(crate) async fn listed_brokers(port: u16) -> Option<Vec<i32>> {
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.ok()?;
    let mut frame = BytesMut::new();
    let request = MetadataRequest::default().with_topics(Some(Vec::new()));
    highwater_wire::encode_request(&mut frame, 0, "highwater-lab", METADATA_VERSION, &request).ok()?;
    socket.write_all(&frame).await.ok()?;
    let mut answer = vec![0; socket.read_u32().await.ok().filter(|&size| size <= MAX_RESPONSE_BYTES)? as usize];
    socket.read_exact(&mut answer).await.ok()?;
    let (_, response) = highwater_wire::decode_response::<MetadataRequest>(answer.into(), METADATA_VERSION).ok()?;
    Some(response.brokers.iter().map(|broker| broker.node_id.0).collect())
}
