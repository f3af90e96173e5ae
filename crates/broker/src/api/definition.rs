//! What an API declares about itself, and the steps that every request goes through.

use bytes::Bytes;
use highwater_metadata::access::{Operation, Resource};
use highwater_wire::{HasLayout, WireError, decode_request, encode_response};
use kafka_protocol::protocol::{Request, StrBytes};

use super::convert::text;
use super::request::RequestContext;
use super::response_buffer::ResponseBuffer;
use crate::error::AdminError;

/// An error response repeats its message for this many items. The rest get the code alone.
const MAX_MESSAGES: usize = 1000;

/// One Kafka API. A request is decoded, checked against [`Self::ACCESS`] and [`Self::check_limits`], and then handled.
pub trait Api {
    type Request: Request<Response: HasLayout> + HasLayout;

    const VERSIONS: Versions;
    /// There is no default, so whoever adds an API has to say who may use it.
    const ACCESS: Access;

    /// The default suits a handler that does a small, bounded amount of work for each element of its request.
    fn check_limits(_: &RequestContext<'_>, _: &Self::Request) -> Result<(), AdminError> {
        Ok(())
    }

    /// Builds the response to a request that is rejected as a whole.
    fn error_response(request: &Self::Request, version: i16, error: &mut ApiError) -> Response<Self>;

    async fn handle(cx: &RequestContext<'_>, request: Self::Request) -> Response<Self>;
}

pub type Response<A> = <<A as Api>::Request as Request>::Response;

/// An API as the dispatcher sees it. Every [`Api`] is one.
///
/// Implement this directly only for an API with its own codec or its own [`Route`]. Such an API checks access itself.
pub trait RawApi {
    const KEY: i16;
    const VERSIONS: Versions;
    const ACCESS: Access;
    const ROUTE: Route;

    /// Appends the response to `out`. An error closes the connection.
    async fn serve(cx: &RequestContext<'_>, body: Bytes, out: &mut ResponseBuffer) -> Result<(), WireError>;
}

/// The served versions of an API, both ends included.
#[derive(Clone, Copy, Debug)]
pub struct Versions {
    /// The oldest version that ApiVersions lists. It is below `min` only where clients infer a feature from it.
    pub advertised_min: i16,
    pub min: i16,
    pub max: i16,
}

/// What the ACLs must allow a client to do. The table in `docs/access-rules.md` is made from these.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// Every client may send the request.
    Open,
    /// The client needs this operation on the cluster, which is checked before the handler runs.
    Cluster(Operation),
    /// The handler checks each topic or group that it touches. The text tells users what is needed.
    PerResource(&'static str),
}

/// The part of a connection that serves a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The request has the connection to itself, and goes to [`RawApi::serve`].
    Dispatch,
    /// The request joins the produce pipeline, and the connection reads on without waiting for its response.
    ProducePipeline,
    /// The request belongs to the connection's SASL exchange.
    Sasl,
}

/// Why a whole request is rejected, in the form that its response needs.
pub struct ApiError {
    pub code: i16,
    message: StrBytes,
    repeated: usize,
}

impl<A: Api> RawApi for A {
    const KEY: i16 = A::Request::KEY;
    const VERSIONS: Versions = <A as Api>::VERSIONS;
    const ACCESS: Access = <A as Api>::ACCESS;
    const ROUTE: Route = Route::Dispatch;

    async fn serve(cx: &RequestContext<'_>, body: Bytes, out: &mut ResponseBuffer) -> Result<(), WireError> {
        let request: A::Request = decode_request(body, cx.version)?;
        if let Err(error) = <A as Api>::ACCESS.check(cx).and_then(|()| A::check_limits(cx, &request)) {
            let response = A::error_response(&request, cx.version, &mut error.into());
            return encode_response(&mut out.buffer, cx.header.correlation_id, cx.version, &response);
        }
        // The future is boxed, so that every connection does not carry room for the largest handler.
        let response = Box::pin(A::handle(cx, request)).await;
        encode_response(&mut out.buffer, cx.header.correlation_id, cx.version, &response)
    }
}

impl Versions {
    pub const fn new(min: i16, max: i16) -> Self {
        Self { advertised_min: min, min, max }
    }
}

impl Access {
    fn check(self, cx: &RequestContext<'_>) -> Result<(), AdminError> {
        match self {
            Self::Cluster(operation) => Ok(cx.client.require(operation, Resource::Cluster)?),
            Self::Open | Self::PerResource(_) => Ok(()),
        }
    }
}

impl ApiError {
    /// Returns the message for the next item of the response.
    pub fn message(&mut self) -> Option<StrBytes> {
        self.repeated += 1;
        (self.repeated <= MAX_MESSAGES).then(|| self.message.clone())
    }
}

impl From<AdminError> for ApiError {
    fn from(AdminError { error, message }: AdminError) -> Self {
        Self { code: error.code(), message: text(message), repeated: 0 }
    }
}
