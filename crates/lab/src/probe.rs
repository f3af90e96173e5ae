//! Single requests to a chosen broker. Unlike a client, these neither retry nor look for the leader.

use std::net::Ipv4Addr;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use highwater_metadata::query::{Answer, Query, QueryError, Response};
use highwater_wire::{HasLayout, private};
use kafka_protocol::messages::{MetadataRequest, TopicName};
use kafka_protocol::protocol::Request;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

/// The timeout for a running broker. A starting broker accepts connections, but does not answer yet.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(1);
pub(crate) const CLIENT_ID: &str = "highwater-lab";
const METADATA_VERSION: i16 = 4;
const MAX_RESPONSE_BYTES: u32 = 256 << 20;

/// Returns the ids of the brokers in a Metadata response, or `None` if there is no valid response.
pub(crate) async fn listed_brokers(port: u16) -> Option<Vec<i32>> {
    let request = MetadataRequest::default().with_topics(Some(Vec::new()));
    Some(call(port, METADATA_VERSION, &request).await?.brokers.iter().map(|broker| broker.node_id.0).collect())
}

/// Sends a query of the private API.
pub(crate) async fn query(port: u16, query: Query) -> Option<Result<Answer, QueryError>> {
    let mut frame = BytesMut::new();
    private::encode_request(&mut frame, 0, CLIENT_ID, &query.into_json()).ok()?;
    let answer = timeout(TIMEOUT, async { round_trip(connect(port).await?, &frame).await }).await.ok()??;
    Some(Response::from_json(&private::decode_response(answer).ok()?.1).ok()?.result)
}

pub(crate) async fn call<R: Request<Response: HasLayout> + HasLayout>(
    port: u16,
    version: i16,
    request: &R,
) -> Option<R::Response> {
    exchange(connect(port).await?, CLIENT_ID, version, request).await
}

pub(crate) async fn connect(port: u16) -> Option<TcpStream> {
    TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.ok()
}

pub(crate) async fn exchange<R>(socket: TcpStream, client_id: &str, version: i16, request: &R) -> Option<R::Response>
where
    R: Request<Response: HasLayout> + HasLayout,
{
    let mut frame = BytesMut::new();
    highwater_wire::encode_request(&mut frame, 0, client_id, version, request).ok()?;
    Some(highwater_wire::decode_response::<R>(round_trip(socket, &frame).await?, version).ok()?.1)
}

pub(crate) fn topic_name(name: &str) -> TopicName {
    TopicName(name.to_owned().into())
}

async fn round_trip(mut socket: TcpStream, frame: &[u8]) -> Option<Bytes> {
    socket.write_all(frame).await.ok()?;
    let mut answer = vec![0; socket.read_u32().await.ok().filter(|&size| size <= MAX_RESPONSE_BYTES)? as usize];
    socket.read_exact(&mut answer).await.ok()?;
    Some(answer.into())
}
