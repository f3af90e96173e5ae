//! ApiVersions lists the served APIs with their versions, and the feature levels.

use bytes::Bytes;
use highwater_metadata::MetadataImage;
use highwater_wire::{WireError, encode_response};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::{ApiVersion, FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::{ApiKey, ApiVersionsResponse};

use super::APIS;
use crate::api::definition::{Access, RawApi, Route, Versions};
use crate::api::features::features;
use crate::api::request::RequestContext;
use crate::api::response_buffer::ResponseBuffer;

pub struct ApiVersions;

impl RawApi for ApiVersions {
    const KEY: i16 = ApiKey::ApiVersions as i16;
    const VERSIONS: Versions = Versions::new(0, 4);
    const ACCESS: Access = Access::Open;
    const ROUTE: Route = Route::Dispatch;

    /// The body is not decoded, because a request of any version must be answered.
    async fn serve(cx: &RequestContext<'_>, _: Bytes, out: &mut ResponseBuffer) -> Result<(), WireError> {
        let (response, version) = list_apis(cx.version);
        let response = with_feature_level(response, &cx.services.snapshot().image);
        encode_response(&mut out.buffer, cx.header.correlation_id, version, &response)
    }
}

/// Returns the response to a request of `version`, and the version to encode it in.
///
/// A request that is too new gets UNSUPPORTED_VERSION in version 0, which every client can read, with the range to try
/// again in.
fn list_apis(version: i16) -> (ApiVersionsResponse, i16) {
    let listed = APIS.iter().map(|api| {
        ApiVersion::default()
            .with_api_key(api.key as i16)
            .with_min_version(api.versions.advertised_min)
            .with_max_version(api.versions.max)
    });
    if (ApiVersions::VERSIONS.min..=ApiVersions::VERSIONS.max).contains(&version) {
        return (ApiVersionsResponse::default().with_api_keys(listed.collect()), version);
    }
    let rejection = ApiVersionsResponse::default()
        .with_error_code(ResponseError::UnsupportedVersion.code())
        .with_api_keys(listed.filter(|api| api.api_key == ApiVersions::KEY).collect());
    (rejection, 0)
}

/// Adds the feature levels that this broker supports, and the cluster's. Old versions leave them out.
fn with_feature_level(response: ApiVersionsResponse, image: &MetadataImage) -> ApiVersionsResponse {
    let features = features(image.feature_level);
    // Older Java clients fail on a minimum of 0.
    let supported = features.iter().map(|feature| {
        SupportedFeatureKey::default()
            .with_name(feature.name.into())
            .with_min_version(1)
            .with_max_version(feature.supported)
    });
    let finalized = features.iter().filter(|feature| feature.finalized > 0).map(|feature| {
        FinalizedFeatureKey::default()
            .with_name(feature.name.into())
            .with_min_version_level(feature.finalized)
            .with_max_version_level(feature.finalized)
    });
    response
        .with_supported_features(supported.collect())
        .with_finalized_features(finalized.collect())
        .with_finalized_features_epoch(image.position.0.cast_signed())
}
