//! The features that ApiVersions reports, and that UpdateFeatures is asked to change.

use highwater_metadata::FeatureLevel;

pub struct Feature {
    pub name: &'static str,
    /// The highest level that this broker supports.
    pub supported: i16,
    /// The cluster's level, which is 0 while the feature is off.
    pub finalized: i16,
}

/// Returns the features of a cluster at `level`. Kafka's own follow from that.
pub fn features(level: FeatureLevel) -> [Feature; 3] {
    let from =
        |needed, name, supported| Feature { name, supported, finalized: if level >= needed { supported } else { 0 } };
    [
        Feature { name: FeatureLevel::NAME, supported: FeatureLevel::LATEST.0, finalized: level.0 },
        // At level 2, producers take a new epoch for each transaction and add partitions by writing.
        from(FeatureLevel::TRANSACTIONS, "transaction.version", 2),
        // At level 1, the voters can be changed.
        from(FeatureLevel::OPERATIONS, "kraft.version", 1),
    ]
}
