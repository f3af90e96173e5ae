//! UpdateFeatures succeeds for a level that the cluster has. Levels rise by themselves and never fall, so it changes
//! nothing, and says why.

use highwater_metadata::FeatureLevel;
use highwater_metadata::access::Operation;
use highwater_metadata::display::Excerpt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::update_features_response::UpdatableFeatureResult;
use kafka_protocol::messages::{UpdateFeaturesRequest, UpdateFeaturesResponse};

use crate::api::admin::{AdminOperation, AdminResult, status};
use crate::api::convert::millis;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::features::features;
use crate::api::limits::check_name_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;

/// From this version on, the response has only one error for the whole request.
const ONE_RESULT_SINCE: i16 = 2;

pub struct UpdateFeatures;

impl Api for UpdateFeatures {
    type Request = UpdateFeaturesRequest;

    const VERSIONS: Versions = Versions::new(0, 2);
    const ACCESS: Access = Access::Cluster(Operation::Alter);

    fn check_limits(_: &RequestContext<'_>, request: &UpdateFeaturesRequest) -> Result<(), AdminError> {
        check_name_count(request.feature_updates.len(), "features")
    }

    fn error_response(_: &UpdateFeaturesRequest, _: i16, error: &mut ApiError) -> UpdateFeaturesResponse {
        UpdateFeaturesResponse::default().with_error_code(error.code).with_error_message(error.message())
    }

    async fn handle(cx: &RequestContext<'_>, request: UpdateFeaturesRequest) -> UpdateFeaturesResponse {
        let admin = AdminOperation::begin(cx.services, millis(request.timeout_ms)).await;
        let updates = &request.feature_updates;
        let outcome = admin.image().and_then(|image| updates.iter().try_for_each(|it| check(it, image.feature_level)));
        // As in Kafka, the first refusal is that of the whole request.
        let listed = updates.iter().filter(|_| outcome.is_ok() && cx.version < ONE_RESULT_SINCE);
        let results = listed
            .map(|it| UpdatableFeatureResult::default().with_feature(it.feature.clone()).with_error_message(None));
        let response = UpdateFeaturesResponse::default().with_results(results.collect());
        let (code, message) = status(outcome);
        response.with_error_code(code).with_error_message(message)
    }
}

fn check(update: &FeatureUpdateKey, level: FeatureLevel) -> AdminResult {
    let name = Excerpt(update.feature.as_str());
    let wanted = update.max_version_level;
    let message = match features(level).iter().find(|feature| feature.name == update.feature.as_str()) {
        None if wanted == 0 => return Ok(()),
        None => format!("Highwater has no feature called \"{name}\"; its own is {}", FeatureLevel::NAME),
        Some(feature) if wanted == feature.finalized => return Ok(()),
        Some(feature) if wanted < feature.finalized => {
            format!("{name} is at level {}, and a level never falls", feature.finalized)
        }
        Some(feature) if wanted > feature.supported => {
            format!("this release supports {name} only up to level {}", feature.supported)
        }
        Some(feature) => format!(
            "{name} is at level {}, and rises by itself once every voter and every registered broker supports more; \
             upgrade them all",
            feature.finalized
        ),
    };
    Err(AdminError::new(ResponseError::InvalidUpdateVersion, message))
}
