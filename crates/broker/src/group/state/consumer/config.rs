//! The `group.consumer.*` settings.

use highwater_metadata::Authorizer;
use highwater_metadata::settings::{GroupTimingLimits, Settings, keys};

use super::assignor::Assignor;

#[derive(Clone, Debug)]
pub struct ConsumerGroupConfig {
    pub is_enabled: bool,
    pub timing: GroupTimingLimits,
    pub max_members: usize,
    /// The assignors that members may choose. The first is the default.
    pub assignors: Vec<Assignor>,
    /// Whether a classic group with members may become a consumer group.
    pub may_upgrade: bool,
    /// Whether a consumer group with members may become a classic group.
    pub may_downgrade: bool,
    pub authorizer: Authorizer,
}

impl ConsumerGroupConfig {
    pub fn new(settings: &Settings) -> Self {
        let policy = settings.get(keys::GROUP_CONSUMER_MIGRATION_POLICY);
        let assignors = settings.get(keys::GROUP_CONSUMER_ASSIGNORS);
        let mut assignors: Vec<_> = assignors.iter().filter_map(|name| Assignor::configured_as(name)).collect();
        if assignors.is_empty() {
            assignors.push(Assignor::Uniform);
        }
        Self {
            is_enabled: settings.get(keys::GROUP_COORDINATOR_REBALANCE_PROTOCOLS).iter().any(|it| it == "consumer"),
            timing: GroupTimingLimits::new(settings),
            max_members: settings.get(keys::GROUP_CONSUMER_MAX_SIZE),
            assignors,
            may_upgrade: matches!(&*policy, "bidirectional" | "upgrade"),
            may_downgrade: matches!(&*policy, "bidirectional" | "downgrade"),
            authorizer: Authorizer::new(settings),
        }
    }
}
