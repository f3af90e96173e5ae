//! One HTTP request to a node or a lab, which is all the client that this crate needs.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use highwater_client::BoxError;
use http_body_util::{BodyExt, Limited};
use hyper::Request;
use hyper::header::{CONTENT_TYPE, HOST};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

const MAX_RESPONSE_BYTES: usize = 1 << 20;

/// Sends a request, and returns the status and the body.
pub fn send<'a>(
    address: &'a str,
    method: &'a str,
    path: &'a str,
    json: &'a str,
) -> BoxFuture<'a, Result<(u16, Bytes), BoxError>> {
    Box::pin(async move {
        let socket = TokioIo::new(TcpStream::connect(address).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let request =
            Request::builder().method(method).uri(path).header(HOST, address).header(CONTENT_TYPE, "application/json");
        let (head, body) = sender.send_request(request.body(json.to_owned())?).await?.into_parts();
        Ok((head.status.as_u16(), Limited::new(body, MAX_RESPONSE_BYTES).collect().await?.to_bytes()))
    })
}
