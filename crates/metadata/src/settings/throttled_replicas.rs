//! The value of `leader.replication.throttled.replicas` and of its counterpart for followers.

use std::collections::BTreeSet;

use super::row::items;
use super::{Setting, Value};
use crate::NodeId;

/// The replicas of one topic to which a broker's replication throttle applies.
#[derive(Clone, Debug, PartialEq)]
pub enum ThrottledReplicas {
    All,
    /// Each is a partition's index and a broker.
    Listed(BTreeSet<(i32, NodeId)>),
}

impl ThrottledReplicas {
    pub fn contains(&self, partition: i32, broker: NodeId) -> bool {
        match self {
            Self::All => true,
            Self::Listed(replicas) => replicas.contains(&(partition, broker)),
        }
    }

    pub(super) fn is_valid(list: &str) -> bool {
        list == "*" || items(list).all(|item| parse_replica(item).is_some())
    }
}

impl Value for ThrottledReplicas {
    /// An earlier release stored any list, so items that name no replica are skipped.
    fn read(_: &Setting, text: &str) -> Option<Self> {
        Some(if text == "*" { Self::All } else { Self::Listed(items(text).filter_map(parse_replica).collect()) })
    }
}

fn parse_replica(item: &str) -> Option<(i32, NodeId)> {
    let number = |text: &str| text.trim().parse::<i32>().ok().filter(|number| *number >= 0);
    let (partition, broker) = item.split_once(':')?;
    Some((number(partition)?, NodeId(number(broker)?)))
}
