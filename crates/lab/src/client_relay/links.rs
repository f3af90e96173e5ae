//! The links between clients and brokers, which can be cut and slowed as those between nodes can.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::watch;
use tokio::time::sleep_until;
use tokio_util::sync::CancellationToken;

use crate::network::LinkFault;

/// One direction between a client and a broker. A client is known by the `client.id` in its requests.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ClientLink {
    pub client: Arc<str>,
    pub broker: i32,
    pub direction: Direction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Direction {
    ToBroker,
    ToClient,
}

/// The faulty links.
#[derive(Debug, Default)]
pub(crate) struct ClientLinks(watch::Sender<BTreeMap<ClientLink, LinkFault>>);

impl ClientLink {
    /// Returns the sender and the receiver, as targets.
    pub fn ends(&self) -> (String, String) {
        let client = format!("client:{}", self.client.escape_debug());
        match self.direction {
            Direction::ToBroker => (client, self.broker.to_string()),
            Direction::ToClient => (self.broker.to_string(), client),
        }
    }
}

impl ClientLinks {
    pub fn all(&self) -> BTreeMap<ClientLink, LinkFault> {
        self.0.borrow().clone()
    }

    /// Changes the links. The change applies to every request and answer that is passed on after this returns.
    pub fn change(&self, change: impl FnOnce(&mut BTreeMap<ClientLink, LinkFault>)) {
        self.0.send_modify(change);
    }

    /// Returns the fault between a client and a broker, as `highwater fault` spells it.
    pub(super) fn describe(&self, client: &Arc<str>, broker: i32) -> Option<String> {
        let links = self.0.borrow();
        let [out, back] = [Direction::ToBroker, Direction::ToClient]
            .map(|direction| links.get_key_value(&ClientLink { client: client.clone(), broker, direction }));
        let (link, fault) = out.or(back)?;
        let (from, to) = link.ends();
        Some(fault.text(&from, &to, back.map(|(_, fault)| fault) != out.map(|(_, fault)| fault)))
    }

    /// Waits until what was sent at `sent_at` has crossed the link. Returns false if `abandoned` is cancelled while the
    /// link is cut.
    pub(super) async fn cross(&self, link: &ClientLink, sent_at: Instant, abandoned: &CancellationToken) -> bool {
        let mut links = self.0.subscribe();
        loop {
            let fault = links.borrow_and_update().get(link).copied();
            match fault {
                None => return true,
                Some(LinkFault::Slow(delay)) => tokio::select! {
                    () = sleep_until((sent_at + delay).into()) => return true,
                    _ = links.changed() => {}
                },
                Some(LinkFault::Cut) => tokio::select! {
                    biased;
                    () = abandoned.cancelled() => return false,
                    _ = links.changed() => {}
                },
            }
        }
    }
}
