//! Which brokers have just closed this one's replication stream, as a broker does whose process ends.
//!
//! This broker keeps a stream to every active one. So it learns of a death at the same moment as the clients do, and
//! before the controller has replaced the dead broker's leaders. The evidence is weak, since a reset connection looks the
//! same. It therefore moves no leadership, and only shapes some answers to clients.

use std::collections::BTreeMap;
use std::time::Duration;

use highwater_metadata::{BrokerEpoch, BrokerState, MetadataImage, NodeId};
use tokio::sync::watch;
use tokio::time::Instant;

/// A broker is suspected for at most this long. That covers the election of a controller and its decision.
pub const SUSPECTED_FOR: Duration = Duration::from_millis(500);
/// One registration is suspected at most once in this time, so that a link which keeps breaking delays little.
const SUSPICION_INTERVAL: Duration = Duration::from_secs(10);
/// This covers the second for which a client may wait before it asks for metadata.
const DEPARTED_FOR: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct ClosedStreams(watch::Sender<BTreeMap<NodeId, Closure>>);

struct Closure {
    epoch: BrokerEpoch,
    /// When a stream was closed, unless one has been opened since.
    closed: Option<Instant>,
    /// When the latest suspicion began.
    suspected: Instant,
}

impl ClosedStreams {
    /// Notes that a working stream with this registration was ended from the other side.
    pub fn on_closed(&self, peer: NodeId, epoch: BrokerEpoch) {
        let now = Instant::now();
        self.0.send_if_modified(|closures| {
            let closure = closures.entry(peer).or_insert(Closure { epoch, closed: None, suspected: now });
            if closure.epoch != epoch || now >= closure.suspected + SUSPICION_INTERVAL {
                *closure = Closure { epoch, closed: None, suspected: now };
            }
            let was_suspect = closure.is_suspect();
            closure.closed.get_or_insert(now);
            closure.is_suspect() != was_suspect
        });
    }

    /// Notes that a new stream works, so that the peer is alive.
    pub fn on_opened(&self, peer: NodeId) {
        self.0.send_if_modified(|closures| {
            let Some(closure) = closures.get_mut(&peer) else { return false };
            let was_suspect = closure.is_suspect();
            closure.closed = None;
            was_suspect
        });
    }

    /// Returns the brokers that have probably died although `image` does not show it yet, and when each suspicion ends.
    pub fn suspects(&self, image: &MetadataImage) -> Vec<(NodeId, Instant)> {
        let closures = self.0.borrow();
        let is_unfenced =
            |id, epoch| image.brokers.get(id).is_some_and(|it| it.epoch == epoch && it.state != BrokerState::Fenced);
        let suspects = closures.iter().filter(|(id, it)| it.is_suspect() && is_unfenced(*id, it.epoch));
        suspects.map(|(id, it)| (*id, it.suspected + SUSPECTED_FOR)).collect()
    }

    /// Returns whether any broker is suspected, fenced or not. Its clients are then moving to other brokers.
    pub fn is_failover_under_way(&self) -> bool {
        self.0.borrow().values().any(Closure::is_suspect)
    }

    /// Returns whether this registration closed its stream a moment ago, and has taken no new one.
    pub fn has_just_departed(&self, peer: NodeId, epoch: BrokerEpoch) -> bool {
        let closed = self.0.borrow().get(&peer).filter(|it| it.epoch == epoch).and_then(|it| it.closed);
        closed.is_some_and(|closed| closed.elapsed() < DEPARTED_FOR)
    }

    /// Returns a future that completes when a suspicion begins or is refuted after this call.
    pub fn changed(&self) -> impl Future<Output = ()> + use<> {
        let mut changes = self.0.subscribe();
        async move { _ = changes.changed().await }
    }
}

impl Closure {
    fn is_suspect(&self) -> bool {
        self.closed.is_some() && self.suspected.elapsed() < SUSPECTED_FOR
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::time::advance;

    use super::*;
    use crate::replication::testing::register;

    const PEER: NodeId = NodeId(2);
    const EPOCH: BrokerEpoch = BrokerEpoch(7);

    fn image(epoch: BrokerEpoch, state: BrokerState) -> MetadataImage {
        let mut image = MetadataImage::default();
        register(&mut image, PEER, epoch, state);
        image
    }

    #[tokio::test(start_paused = true)]
    async fn a_suspicion_ends_with_the_fence_with_a_new_registration_or_with_time() {
        let streams = ClosedStreams::default();
        let active = image(EPOCH, BrokerState::Active);
        streams.on_closed(PEER, EPOCH);
        assert_eq!(streams.suspects(&active), [(PEER, Instant::now() + SUSPECTED_FOR)]);
        assert_eq!(streams.suspects(&image(EPOCH, BrokerState::Fenced)), []);
        assert_eq!(streams.suspects(&image(BrokerEpoch(8), BrokerState::Active)), []);
        advance(SUSPECTED_FOR).await;
        assert_eq!(streams.suspects(&active), []);
        assert!(streams.has_just_departed(PEER, EPOCH));
        advance(DEPARTED_FOR).await;
        assert!(!streams.has_just_departed(PEER, EPOCH));
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_stream_refutes_a_suspicion() {
        let streams = ClosedStreams::default();
        let active = image(EPOCH, BrokerState::Active);
        streams.on_closed(PEER, EPOCH);
        let changed = streams.changed();
        streams.on_opened(PEER);
        assert_eq!(changed.now_or_never(), Some(()));
        assert_eq!(streams.suspects(&active), []);
        assert!(!streams.has_just_departed(PEER, EPOCH));
    }

    #[tokio::test(start_paused = true)]
    async fn a_link_that_keeps_breaking_is_suspected_for_a_twentieth_of_the_time() {
        let streams = ClosedStreams::default();
        let mut suspected = 0;
        for _ in 0..1000 {
            streams.on_opened(PEER);
            streams.on_closed(PEER, EPOCH);
            suspected += usize::from(streams.is_failover_under_way());
            advance(Duration::from_millis(100)).await;
        }
        assert_eq!(suspected, 50);
    }

    #[tokio::test(start_paused = true)]
    async fn a_broker_that_has_registered_again_can_be_suspected_at_once() {
        let streams = ClosedStreams::default();
        streams.on_closed(PEER, EPOCH);
        advance(SUSPECTED_FOR).await;
        streams.on_closed(PEER, BrokerEpoch(8));
        assert_eq!(streams.suspects(&image(BrokerEpoch(8), BrokerState::Active)).len(), 1);
    }
}
