//! What a voter does about the membership in its log.

use std::time::Duration;

use futures_util::future::join_all;
use highwater_metadata::{MetadataOffset, VoterSet, VoterSetVersion};
use openraft::async_runtime::watch::WatchReceiver;
use tokio::time::sleep;

use super::bootstrap::FOUNDING_DELAY;
use super::{Voter, node_id};
use crate::error::{ControllerError, damage};

const UNCHANGED_CALL_INTERVAL: Duration = Duration::from_secs(1);
const CALL_TIMEOUT: Duration = Duration::from_millis(500);

impl Voter {
    /// Returns the last set of voters that this one knows to be committed.
    pub fn committed_voters(&self) -> VoterSet {
        let membership = self.raft.server_metrics().borrow_watched().committed_membership_config.clone();
        let generation = self.log.admission().generation;
        let version = membership.log_id().map(|id| VoterSetVersion { generation, position: MetadataOffset(id.index) });
        let voters = membership.voter_ids().filter_map(|id| {
            let committed = membership.get_node(&id)?.address.clone();
            Some((node_id(id), committed.or_else(|| self.context.voters.address(node_id(id)))?))
        });
        VoterSet { version, voters: voters.collect() }
    }

    pub(super) fn has_voter(&self, id: u64) -> bool {
        self.network.membership().voter_ids().any(|voter| voter == id)
    }

    /// Returns whether this controller is a voter. The entry that removes one is not sent to it, so its own log is not
    /// the last word.
    pub(super) fn is_voter(&self) -> bool {
        let own = self.network.membership().log_id().map(|id| MetadataOffset(id.index));
        let told = self.context.voters.get().version.map(|version| version.position);
        self.has_voter(self.id()) && !(self.context.is_observer() && told >= own)
    }

    /// Passes a new membership on to the rest of the node.
    pub(super) fn adopt_membership(&self) {
        let members = Vec::from_iter(self.network.membership().nodes().map(|(id, _)| node_id(*id)));
        if !members.is_empty() {
            self.network.disconnect_except(&members);
            self.context.heartbeats.set_voters(self.context.id, &members);
        }
        self.context.voters.learn(self.committed_voters());
    }

    /// Keeps exchanging the voters with those whose requests fail.
    ///
    /// The first controller of a cluster that has grown may still have a configuration that names only itself. If it
    /// starts on an empty disk, it must hear of the cluster before it forms another. And a leader whose requests are
    /// refused must hear if the quorum has been recovered without it.
    pub(super) async fn call_absent_voters(&self) {
        let is_changed = || self.context.voters.get().is_changed();
        let absent = || {
            let has_no_leader = || !self.election_timer().has_leader(self.context.env.clock.now());
            let is_due = (self.leadership().is_some() || (is_changed() && has_no_leader())) && self.is_voter();
            let mut peers = if is_due { self.network.other_voters() } else { Vec::new() };
            peers.retain(|peer| peer.has_failed());
            peers
        };
        loop {
            self.until(|| !absent().is_empty()).await;
            join_all(absent().iter().map(|peer| self.network.survey(peer, CALL_TIMEOUT))).await;
            sleep(if is_changed() { FOUNDING_DELAY / 3 } else { UNCHANGED_CALL_INTERVAL }).await;
        }
    }

    /// Waits until the quorum is known to have been recovered without this store. Its log may then differ from the
    /// cluster's even in entries that were committed.
    pub(super) async fn outlived(&self) -> ControllerError {
        let own = self.log.admission().generation;
        _ = self.context.voters.subscribe().wait_for(|set| set.generation() > own).await;
        self.context.storage_error(damage("the quorum was lost, and has been recovered from another voter's log"))
    }
}
