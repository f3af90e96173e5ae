//! One request to one broker, for what the Rust client would not send.

use bytes::BytesMut;
use highwater_wire::{HasLayout, decode_response, encode_request};
use kafka_protocol::protocol::Request;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::{CHECKER_HOST, Context, REQUEST_TIMEOUT};
use crate::cluster::{broker_address, ip};

/// Returns nothing if the broker does not answer in time.
pub async fn send<R>(context: &Context, broker: u8, version: i16, request: &R) -> Option<R::Response>
where
    R: Request<Response: HasLayout> + HasLayout,
{
    let mut frame = BytesMut::new();
    encode_request(&mut frame, 1, "checker", version, request).expect("the request is valid");
    let exchange = async {
        let mut socket = context.network.interface(ip(CHECKER_HOST)).connect(broker_address(broker)).await?;
        socket.write_all(&frame).await?;
        let mut response = vec![0; socket.read_u32().await? as usize];
        socket.read_exact(&mut response).await.map(|_| response)
    };
    let response = timeout(REQUEST_TIMEOUT, exchange).await.ok()?.ok()?;
    Some(decode_response::<R>(response.into(), version).expect("the response is valid").1)
}
