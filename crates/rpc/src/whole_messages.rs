//! Buffers each gRPC message of a request until all of it has arrived. tonic reserves a message's declared size as soon
//! as it sees the prefix, so five bytes could otherwise allocate hundreds of megabytes.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use http_body::Frame;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::Request;

use crate::node_connections::Activity;
use crate::server::Connection;

/// The gRPC message prefix is a compression flag and the length.
const PREFIX_BYTES: usize = 5;

/// Wraps a request's body, and reports its traffic to its connection. Every request to a gRPC server must go through
/// this.
pub fn whole_messages(request: Request<Body>, max_message_bytes: usize) -> Request<Body> {
    let activity = request.extensions().get::<Connection>().and_then(|connection| connection.activity.clone());
    request.map(|body| Body::new(WholeMessages { body, partial: BytesMut::new(), max_message_bytes, activity }))
}

struct WholeMessages {
    body: Body,
    /// The bytes of an incomplete message.
    partial: BytesMut,
    max_message_bytes: usize,
    activity: Option<Arc<Activity>>,
}

impl WholeMessages {
    /// Returns the messages that these bytes complete. Messages that arrive in one piece are not copied.
    fn push(&mut self, bytes: Bytes) -> Result<Bytes, Status> {
        if self.partial.is_empty() {
            let end = self.end_of_whole_messages(&bytes)?;
            self.partial.extend_from_slice(&bytes[end..]);
            return Ok(if end == bytes.len() { bytes } else { bytes.slice(..end) });
        }
        self.partial.extend_from_slice(&bytes);
        let end = self.end_of_whole_messages(&self.partial)?;
        if end == 0 {
            return Ok(Bytes::new());
        }
        // The rest moves to a new buffer, so that the stream does not keep the memory of its largest message.
        let rest = BytesMut::from(&self.partial[end..]);
        Ok(std::mem::replace(&mut self.partial, rest).freeze().slice(..end))
    }

    fn end_of_whole_messages(&self, bytes: &[u8]) -> Result<usize, Status> {
        let mut end = 0;
        while let Some(([_, length @ ..], rest)) = bytes[end..].split_first_chunk::<PREFIX_BYTES>() {
            let length = u32::from_be_bytes(*length) as usize;
            let limit = self.max_message_bytes;
            if length > limit {
                return Err(Status::out_of_range(format!(
                    "a message declares {length} bytes, and the limit is {limit}"
                )));
            }
            if rest.len() < length {
                break;
            }
            end += PREFIX_BYTES + length;
        }
        Ok(end)
    }
}

impl http_body::Body for WholeMessages {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        loop {
            let frame = ready!(Pin::new(&mut self.body).poll_frame(task)).transpose()?;
            let bytes = match frame.map(Frame::into_data) {
                Some(Ok(bytes)) => bytes,
                _ if !self.partial.is_empty() => {
                    return Poll::Ready(Some(Err(Status::invalid_argument("the request ends inside a message"))));
                }
                Some(Err(trailers)) => return Poll::Ready(Some(Ok(trailers))),
                None => return Poll::Ready(None),
            };
            self.activity.iter().for_each(|activity| activity.note_bytes());
            let messages = self.push(bytes)?;
            if !messages.is_empty() {
                self.activity.iter().for_each(|activity| activity.note_message());
                return Poll::Ready(Some(Ok(Frame::data(messages))));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reader() -> WholeMessages {
        WholeMessages { body: Body::empty(), partial: BytesMut::new(), max_message_bytes: 1 << 28, activity: None }
    }

    #[test]
    fn a_declared_size_takes_no_memory_and_one_beyond_the_limit_is_refused() {
        let mut patient = reader();
        assert!(patient.push(Bytes::from_static(&[0, 0x10, 0, 0, 0, 1, 2, 3])).unwrap().is_empty());
        assert!(patient.partial.capacity() < 100);
        assert!(reader().push(Bytes::from_static(&[0, 0x10, 0, 0, 1])).is_err());
    }

    #[test]
    fn each_message_is_passed_on_with_its_last_byte_however_the_stream_is_cut() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut stream = Vec::new();
            let mut ends = vec![0];
            for _ in 0..8 {
                let length = random.u32(..40);
                stream.push(0);
                stream.extend(length.to_be_bytes());
                stream.extend((0..length).map(|_| random.u8(..)));
                ends.push(stream.len());
            }
            let mut reader = reader();
            let mut sent = 0;
            let mut passed = Vec::new();
            while sent < stream.len() {
                let next = (sent + random.usize(..60)).min(stream.len());
                passed.extend(reader.push(Bytes::copy_from_slice(&stream[sent..next])).unwrap());
                sent = next;
                assert_eq!(passed, stream[..*ends.iter().rfind(|end| **end <= sent).unwrap()], "seed {seed}");
            }
        }
    }
}
