//! The levels of a cluster's features.

use std::ops::RangeInclusive;
use std::sync::Arc;

use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::{ApiVersionsRequest, UpdateFeaturesRequest};

use super::Admin;
use crate::cluster::Topics;
use crate::connection::Connection;
use crate::error::{Error, check, check_explained};
use crate::metadata::known;

const UPGRADE: i8 = 1;
const SAFE_DOWNGRADE: i8 = 2;

/// The features that a broker supports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Features {
    /// The features, in order of name.
    pub features: Vec<Feature>,
    /// How far the broker has read the metadata log.
    pub epoch: Option<i64>,
}

/// One feature.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Feature {
    /// Its name, such as `kraft.version`.
    pub name: String,
    /// The levels that the broker supports.
    pub supported: RangeInclusive<i16>,
    /// The cluster's level, which is 0 if the feature is off.
    pub level: i16,
}

impl Admin {
    /// Asks any broker for the cluster's feature levels.
    pub async fn describe_features(&self) -> Result<Features, Error> {
        let ask = |connection: Arc<Connection>| async move {
            let request = ApiVersionsRequest::default()
                .with_client_software_name("highwater".into())
                .with_client_software_version(env!("CARGO_PKG_VERSION").into());
            let response = connection.call(&request).await?;
            check(response.error_code, connection.address()).map(|()| response)
        };
        let attempt = || async {
            self.cluster.refresh(Topics::NONE).await?;
            self.cluster.ask_any(ask).await
        };
        let response = self.cluster.retry("describing features", attempt).await?;
        let mut features = Vec::from_iter(response.supported_features.iter().map(|feature| {
            let finalized = response.finalized_features.iter().find(|it| it.name == feature.name);
            Feature {
                name: feature.name.to_string(),
                supported: feature.min_version..=feature.max_version,
                level: finalized.map_or(0, |it| it.max_version_level),
            }
        }));
        features.sort_unstable_by(|left, right| left.name.cmp(&right.name));
        Ok(Features { features, epoch: known(response.finalized_features_epoch) })
    }

    /// Asks for a feature to have `level`. Highwater raises its levels by itself, so there this only checks the level.
    pub async fn update_feature(
        &self,
        name: &str,
        level: i16,
        downgrade: bool,
        validate_only: bool,
    ) -> Result<(), Error> {
        let update = FeatureUpdateKey::default()
            .with_feature(name.to_owned().into())
            .with_max_version_level(level)
            .with_upgrade_type(if downgrade { SAFE_DOWNGRADE } else { UPGRADE });
        let request = UpdateFeaturesRequest::default()
            .with_timeout_ms(self.controller_timeout())
            .with_feature_updates(vec![update])
            .with_validate_only(validate_only);
        self.ask_controller("updating a feature", &request, |response| {
            check_explained(response.error_code, &response.error_message, name)?;
            response.results.iter().try_for_each(|it| check_explained(it.error_code, &it.error_message, name))
        })
        .await
    }
}
