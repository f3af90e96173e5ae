//! The one table of served APIs and their versions.
//!
//! Each range ends where Apache Kafka 3.9's does. It starts there too, but for the versions that go with older record
//! formats (Produce 0 to 2, Fetch 0 to 3, ListOffsets 0) or with ZooKeeper (OffsetCommit 0, OffsetFetch 0).
//!
//! Old versions matter even when no client sends them, because librdkafka infers features from them: compression from
//! Produce 0, LZ4 from FindCoordinator 0, idempotence from InitProducerId 0, and consumer groups from OffsetCommit 2,
//! OffsetFetch 1 and version 0 of the membership APIs.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsResponse};

use crate::WireError;

/// The unadvertised key of Highwater's own queries; see [`crate::private`]. It spells "HW", far from Kafka's keys.
pub const PRIVATE_KEY: i16 = 0x4857;

/// One served API.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Api {
    pub key: ApiKey,
    /// The oldest version that ApiVersions lists. It is below `min` only where clients infer a feature from it.
    pub advertised_min: i16,
    /// The oldest version that is answered.
    pub min: i16,
    /// The newest version that is listed and answered.
    pub max: i16,
}

/// Every advertised API, in order of key.
pub const SERVED: &[Api] = &[
    Api { advertised_min: 0, ..Api::new(ApiKey::Produce, 3, 11) },
    Api::new(ApiKey::Fetch, 4, 17),
    Api::new(ApiKey::ListOffsets, 1, 9),
    Api::new(ApiKey::Metadata, 0, 12),
    Api::new(ApiKey::OffsetCommit, 1, 9),
    Api::new(ApiKey::OffsetFetch, 1, 9),
    Api::new(ApiKey::FindCoordinator, 0, 6),
    Api::new(ApiKey::JoinGroup, 0, 9),
    Api::new(ApiKey::Heartbeat, 0, 4),
    Api::new(ApiKey::LeaveGroup, 0, 5),
    Api::new(ApiKey::SyncGroup, 0, 5),
    Api::new(ApiKey::DescribeGroups, 0, 5),
    Api::new(ApiKey::ListGroups, 0, 5),
    Api::new(ApiKey::SaslHandshake, 0, 1),
    Api::new(ApiKey::ApiVersions, 0, 4),
    Api::new(ApiKey::CreateTopics, 0, 7),
    Api::new(ApiKey::DeleteTopics, 0, 6),
    Api::new(ApiKey::DeleteRecords, 0, 2),
    Api::new(ApiKey::InitProducerId, 0, 5),
    Api::new(ApiKey::OffsetForLeaderEpoch, 0, 4),
    Api::new(ApiKey::DescribeAcls, 0, 3),
    Api::new(ApiKey::CreateAcls, 0, 3),
    Api::new(ApiKey::DeleteAcls, 0, 3),
    Api::new(ApiKey::DescribeConfigs, 0, 4),
    Api::new(ApiKey::AlterConfigs, 0, 2),
    Api::new(ApiKey::DescribeLogDirs, 0, 4),
    Api::new(ApiKey::SaslAuthenticate, 0, 2),
    Api::new(ApiKey::CreatePartitions, 0, 3),
    Api::new(ApiKey::DeleteGroups, 0, 2),
    Api::new(ApiKey::ElectLeaders, 0, 2),
    Api::new(ApiKey::IncrementalAlterConfigs, 0, 1),
    Api::new(ApiKey::AlterPartitionReassignments, 0, 0),
    Api::new(ApiKey::ListPartitionReassignments, 0, 0),
    Api::new(ApiKey::OffsetDelete, 0, 0),
    Api::new(ApiKey::DescribeUserScramCredentials, 0, 0),
    Api::new(ApiKey::AlterUserScramCredentials, 0, 0),
    Api::new(ApiKey::DescribeQuorum, 0, 2),
    Api::new(ApiKey::DescribeCluster, 0, 1),
    // Only ever refused. Were it not listed, librdkafka would wait for ever, silently, for a broker that has it.
    Api::new(ApiKey::ConsumerGroupHeartbeat, 0, 1),
];

/// The served API with this key.
pub fn find(key: i16) -> Option<&'static Api> {
    SERVED.iter().find(|api| api.key as i16 == key)
}

/// The answer to an ApiVersions request of `version`, and the version to encode it in.
///
/// A request that is too new gets UNSUPPORTED_VERSION in version 0, which every client can read, with the range to try
/// again in. Its body need not be decoded.
pub fn versions_response(version: i16) -> (ApiVersionsResponse, i16) {
    let listed = SERVED.iter().map(|api| {
        ApiVersion::default()
            .with_api_key(api.key as i16)
            .with_min_version(api.advertised_min)
            .with_max_version(api.max)
    });
    let own_key = ApiKey::ApiVersions as i16;
    if check(own_key, version).is_ok() {
        return (ApiVersionsResponse::default().with_api_keys(listed.collect()), version);
    }
    let refusal = ApiVersionsResponse::default()
        .with_error_code(ResponseError::UnsupportedVersion.code())
        .with_api_keys(listed.filter(|api| api.api_key == own_key).collect());
    (refusal, 0)
}

/// The API with this key, if this version of it is served.
pub(crate) fn check(key: i16, version: i16) -> Result<&'static Api, WireError> {
    let api = find(key).ok_or(WireError::UnknownApi(key))?;
    if !(api.min..=api.max).contains(&version) {
        return Err(WireError::UnsupportedVersion { api: api.key, version, min: api.min, max: api.max });
    }
    Ok(api)
}

impl Api {
    const fn new(key: ApiKey, min: i16, max: i16) -> Self {
        Self { key, advertised_min: min, min, max }
    }

    /// The oldest version that `kafka-protocol` has. A message in an older one is copied into this one, and back.
    pub fn oldest_coded(&self) -> i16 {
        self.key.valid_versions().min
    }

    pub(crate) fn encoding(&self, version: i16) -> crate::primitives::Encoding {
        crate::primitives::Encoding { flexible: self.key.request_header_version(version) >= 2 }
    }
}
