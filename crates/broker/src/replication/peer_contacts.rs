//! When each other broker last answered this one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use highwater_metadata::{MonotonicTime, NodeId, millis};
use parking_lot::Mutex;

const MAX_UNUSED: usize = 4096;

#[derive(Default)]
pub struct PeerContacts(Mutex<BTreeMap<NodeId, Arc<PeerContact>>>);

/// The time of the last answer, in milliseconds. A stream sets it for every message, so it has no lock.
#[derive(Default)]
pub struct PeerContact(AtomicU64);

impl PeerContacts {
    pub fn of(&self, peer: NodeId) -> Arc<PeerContact> {
        let mut contacts = self.0.lock();
        // A stream may name any id, so the contacts of unknown brokers must not outlive their streams.
        if contacts.len() > MAX_UNUSED {
            contacts.retain(|_, contact| Arc::strong_count(contact) > 1);
        }
        contacts.entry(peer).or_default().clone()
    }

    pub fn silence(&self, peer: NodeId, now: MonotonicTime) -> Duration {
        let heard = self.0.lock().get(&peer).map_or(0, |contact| contact.0.load(Ordering::Relaxed));
        now - MonotonicTime::from_millis(heard)
    }
}

impl PeerContact {
    pub fn on_answer(&self, now: MonotonicTime) {
        self.0.store(millis(now.0), Ordering::Relaxed);
    }
}
