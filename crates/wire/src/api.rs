//! The APIs and versions that this crate can read and write. The broker's own list says which of them are served.

use crate::WireError;
pub use crate::layout::VersionRange;
pub use crate::layout::requests::SUPPORTED;

/// The unadvertised key of Highwater's own queries; see [`crate::private`]. It spells "HW", far from Kafka's keys.
pub const PRIVATE_KEY: i16 = 0x4857;

/// Returns the supported versions of the API with this key.
pub fn find(key: i16) -> Option<&'static VersionRange> {
    SUPPORTED.iter().find(|api| api.key as i16 == key)
}

/// Returns the API with this key, if this version of it is supported.
pub(crate) fn check(key: i16, version: i16) -> Result<&'static VersionRange, WireError> {
    check_among(SUPPORTED, key, version)
}

pub(crate) fn check_among(apis: &[VersionRange], key: i16, version: i16) -> Result<&VersionRange, WireError> {
    let api = apis.iter().find(|api| api.key as i16 == key).ok_or(WireError::UnknownApi(key))?;
    if !(api.min..=api.max).contains(&version) {
        return Err(WireError::UnsupportedVersion { api: api.key, version, min: api.min, max: api.max });
    }
    Ok(api)
}

impl VersionRange {
    /// Returns whether the layouts describe every version in this range.
    pub const fn is_supported(&self) -> bool {
        let mut rest = SUPPORTED;
        while let [api, later @ ..] = rest {
            if api.key as i16 == self.key as i16 {
                return api.min <= self.min && self.max <= api.max;
            }
            rest = later;
        }
        false
    }

    /// The oldest version that `kafka-protocol` has. A message in an older one is copied into this one, and back.
    pub fn oldest_coded(&self) -> i16 {
        self.key.valid_versions().min
    }

    pub(crate) fn encoding(&self, version: i16) -> crate::primitives::Encoding {
        crate::primitives::Encoding { flexible: self.key.request_header_version(version) >= 2 }
    }
}
