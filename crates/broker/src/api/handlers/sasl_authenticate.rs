//! SaslAuthenticate carries one step of a SASL exchange. The connection runs that itself, in `network/sasl.rs`.

use bytes::Bytes;
use highwater_wire::WireError;
use kafka_protocol::messages::ApiKey;

use crate::api::definition::{Access, RawApi, Route, Versions};
use crate::api::request::RequestContext;
use crate::api::response_buffer::ResponseBuffer;

pub struct SaslAuthenticate;

impl RawApi for SaslAuthenticate {
    const KEY: i16 = ApiKey::SaslAuthenticate as i16;
    const VERSIONS: Versions = Versions::new(0, 2);
    const ACCESS: Access = Access::Open;
    const ROUTE: Route = Route::Sasl;

    /// The connection never dispatches this request, because of its route.
    async fn serve(_: &RequestContext<'_>, _: Bytes, _: &mut ResponseBuffer) -> Result<(), WireError> {
        Err(WireError::UnknownApi(Self::KEY))
    }
}
