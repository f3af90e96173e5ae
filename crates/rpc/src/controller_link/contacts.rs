//! What a broker last heard from each voter, and when.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use highwater_metadata::display::Seconds;
use highwater_metadata::{Json, NodeId, Suspicion, SuspicionKind, Suspicions, millis};
use tokio::time::Instant;

use crate::channel::Channel;
use crate::controller::v1::controller_client::ControllerClient;

/// The suspicions of a controller that has missed this many heartbeats are out of date.
const STALE_AFTER_HEARTBEATS: u32 = 4;

#[derive(Default)]
pub(super) struct Contacts(Mutex<BTreeMap<NodeId, Contact>>);

struct Contact {
    answered: Instant,
    /// The time since which an answer is owed, because a heartbeat has gone out or there is no connection.
    awaited: Option<Instant>,
    connect_time: Duration,
    suspicions: Option<Bytes>,
    /// The connection on which it last answered.
    client: Option<ControllerClient<Channel>>,
}

impl Contact {
    fn answered_now(
        connect_time: Duration,
        suspicions: Option<Bytes>,
        client: Option<ControllerClient<Channel>>,
    ) -> Self {
        Self { answered: Instant::now(), awaited: None, connect_time, suspicions, client }
    }
}

impl Contacts {
    pub fn add(&self, voter: NodeId) {
        self.lock().insert(voter, Contact::answered_now(Duration::ZERO, None, None));
        self.await_answer(voter);
    }

    pub fn remove(&self, voter: NodeId) {
        self.lock().remove(&voter);
    }

    pub fn on_answer(
        &self,
        voter: NodeId,
        connect_time: Duration,
        suspicions: Option<Bytes>,
        client: ControllerClient<Channel>,
    ) {
        self.lock().insert(voter, Contact::answered_now(connect_time, suspicions, Some(client)));
    }

    pub fn await_answer(&self, voter: NodeId) {
        if let Some(contact) = self.lock().get_mut(&voter) {
            contact.awaited.get_or_insert_with(Instant::now);
        }
    }

    pub fn clients(&self) -> Vec<(NodeId, Option<ControllerClient<Channel>>)> {
        self.lock().iter().map(|(id, contact)| (*id, contact.client.clone())).collect()
    }

    /// Returns the voters that have not answered the previous heartbeat, at the time of the next. A broker that was itself
    /// late to send one does not blame the voter for that.
    pub fn silent_voters(&self, heartbeat_interval: Duration) -> Vec<NodeId> {
        let is_silent = |contact: &Contact| {
            contact.answered.elapsed() > heartbeat_interval * 7 / 4
                && contact.awaited.is_some_and(|since| since.elapsed() > heartbeat_interval * 3 / 4)
        };
        self.lock().iter().filter(|(_, contact)| is_silent(contact)).map(|(id, _)| *id).collect()
    }

    /// Returns each voter, and whether it has answered this process and is not among the silent ones.
    pub fn answering(&self, heartbeat_interval: Duration) -> BTreeMap<NodeId, bool> {
        let silent = self.silent_voters(heartbeat_interval);
        self.lock().iter().map(|(id, contact)| (*id, contact.client.is_some() && !silent.contains(id))).collect()
    }

    pub fn connect_time(&self, voter: NodeId) -> Duration {
        self.lock().get(&voter).map_or(Duration::ZERO, |contact| contact.connect_time)
    }

    /// Returns what the active controller suspects. If it has fallen silent, that is all that this broker knows.
    pub fn suspicions(&self, broker: NodeId, active: NodeId, heartbeat_interval: Duration) -> Suspicions {
        let Some((silence, encoded)) =
            self.lock().get(&active).map(|it| (it.answered.elapsed(), it.suspicions.clone()))
        else {
            return Vec::new();
        };
        if silence > heartbeat_interval * STALE_AFTER_HEARTBEATS {
            let text =
                format!("broker {broker} has not heard from controller {active} for {}", Seconds(millis(silence)));
            return vec![Suspicion { broker, kind: SuspicionKind::Link, partition: None, peer: None, text }];
        }
        encoded.and_then(|encoded| Suspicions::from_json(&encoded).ok()).unwrap_or_default()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<NodeId, Contact>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_voter_is_silent_only_once_it_has_had_time_to_answer() {
        let (contacts, voter, interval) = (Contacts::default(), NodeId(1), Duration::from_millis(500));
        contacts.add(voter);
        assert!(!contacts.answering(interval)[&voter], "it is not silent yet, but neither has it answered");
        advance(interval * 2).await;
        assert_eq!(contacts.silent_voters(interval), [voter], "it has never answered");

        contacts.lock().insert(voter, Contact::answered_now(Duration::ZERO, None, None));
        advance(interval * 4).await;
        contacts.await_answer(voter);
        assert_eq!(contacts.silent_voters(interval), [], "the broker itself was stalled");
        advance(interval).await;
        contacts.await_answer(voter);
        assert_eq!(contacts.silent_voters(interval), [voter]);
    }
}
