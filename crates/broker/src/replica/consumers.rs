//! Which replica serves a consumer (KIP-392).

use highwater_metadata::{NodeId, Offset};

use super::{ReplicaState, Role};

impl ReplicaState {
    /// Returns whether this replica is a follower that consumers may read from. Its leader must have accepted its log
    /// and be sending to it. Until then it may hold records that an unclean election has replaced, and without a stream
    /// it would leave consumers waiting for records that exist.
    pub fn serves_as_follower(&self) -> bool {
        matches!(&self.role, Role::Follower(follower) if follower.is_streaming) && self.state.isr.contains(&self.me)
    }

    /// Returns the follower among `brokers` to which a leader sends a consumer at `offset`. That is the most advanced
    /// member of the ISR that holds the offset and would serve it.
    pub fn preferred_read_replica(&self, offset: Offset, brokers: &[NodeId]) -> Option<NodeId> {
        if brokers.is_empty() {
            return None;
        }
        let candidates = self.followers().filter(|follower| {
            let id = follower.id;
            brokers.contains(&id)
                && follower.subscribed
                && self.state.isr.contains(&id)
                && self.state.fault(id).is_none()
        });
        let holders = candidates.filter_map(|follower| {
            let progress = follower.progress?;
            (progress.start..=progress.written).contains(&offset).then_some((progress.written, follower.id))
        });
        holders.max().map(|(_, id)| id)
    }
}
