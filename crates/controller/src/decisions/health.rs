//! What one voter has heard from each broker's process, and when that amounts to its death.

use std::collections::BTreeMap;
use std::time::Duration;

use highwater_metadata::protocol::Heartbeat;
use highwater_metadata::{Broker, FeatureLevel, IncarnationId, Moment, NodeId, Position, Reason};

/// How long a broker has to come back after its side closed the connection.
pub const RECONNECT_GRACE: Duration = Duration::from_millis(100);
/// The processes that are remembered. Forgetting one is safe: it then counts as not yet heard.
const CONTACTS: usize = 4096;

pub struct Health {
    contacts: BTreeMap<(NodeId, IncarnationId), Contact>,
    /// Silence counts from here at the earliest.
    listening_since: Moment,
    active_since: Moment,
}

#[derive(Clone, Copy)]
struct Contact {
    heard: Moment,
    applied: Position,
    feature_level: FeatureLevel,
    line: Line,
}

#[derive(Clone, Copy, PartialEq)]
enum Line {
    Open,
    Closed(Moment),
    Gone(Moment),
}

impl Health {
    pub fn new(now: Moment) -> Self {
        Self { contacts: BTreeMap::new(), listening_since: now, active_since: now }
    }

    pub fn heard(&mut self, heartbeat: Heartbeat, now: Moment) {
        let contact = self.contact_mut(heartbeat.id, heartbeat.incarnation, now);
        let applied = contact.applied.max(heartbeat.applied);
        *contact = Contact { heard: now, applied, feature_level: heartbeat.feature_level, line: Line::Open };
    }

    /// A registration starts a session.
    pub fn registered(&mut self, id: NodeId, incarnation: IncarnationId, now: Moment) {
        self.contact_mut(id, incarnation, now).heard = now;
    }

    pub fn connection_closed(&mut self, id: NodeId, incarnation: IncarnationId, now: Moment) {
        let contact = self.contact_mut(id, incarnation, now);
        if contact.line == Line::Open {
            contact.line = Line::Closed(now);
        }
    }

    pub fn process_gone(&mut self, id: NodeId, incarnation: IncarnationId, now: Moment) {
        self.contact_mut(id, incarnation, now).line = Line::Gone(now);
    }

    pub fn cut_off(&mut self, now: Moment) {
        self.listening_since = now;
    }

    pub fn activate(&mut self, now: Moment) {
        self.active_since = now;
    }

    /// When the broker's registered process will count as dead, unless it is heard before.
    pub fn expiry(&self, broker: &Broker, session: Duration) -> Moment {
        let silent = self.silent_since(broker) + session;
        match self.contact(broker).map(|contact| contact.line) {
            None | Some(Line::Open) => silent,
            Some(Line::Closed(at)) => silent.min(at + RECONNECT_GRACE),
            Some(Line::Gone(at)) => silent.min(at),
        }
    }

    /// The evidence that the broker's registered process is dead.
    pub fn death(&self, broker: &Broker, session: Duration, now: Moment) -> Option<Reason> {
        let millis = |since: Moment| u64::try_from((now - since).as_millis()).unwrap_or(u64::MAX);
        (now >= self.expiry(broker, session)).then(|| match self.contact(broker).map(|contact| contact.line) {
            Some(Line::Gone(_)) => Reason::ProcessGone { broker: broker.id },
            Some(Line::Closed(at)) if now - at >= RECONNECT_GRACE => {
                Reason::Disconnected { broker: broker.id, millis: millis(at) }
            }
            _ => Reason::Silent { broker: broker.id, millis: millis(self.silent_since(broker)) },
        })
    }

    /// When the broker's registered process was last heard, unless it has hung up since.
    pub fn last_heard(&self, broker: &Broker) -> Option<Moment> {
        self.contact(broker).filter(|contact| contact.line == Line::Open).map(|contact| contact.heard)
    }

    /// The highest level that the broker's registered process is known to support.
    pub fn feature_level(&self, broker: &Broker) -> FeatureLevel {
        self.contact(broker).map_or(FeatureLevel::INITIAL, |contact| contact.feature_level)
    }

    pub fn heard_since_activation(&self, broker: &Broker) -> bool {
        self.last_heard(broker) >= Some(self.active_since)
    }

    /// Whether a fenced broker is alive and knows that it is fenced, and so knows of all that it has lost by that.
    pub fn is_ready(&self, broker: &Broker, session: Duration, now: Moment) -> bool {
        self.contact(broker).is_some_and(|contact| contact.is_alive(session, now) && contact.applied >= broker.since)
    }

    /// Whether any process with this id is alive, registered or not.
    pub fn is_around(&self, id: NodeId, session: Duration, now: Moment) -> bool {
        let processes = self.contacts.range((id, IncarnationId::default())..).take_while(|((of, _), _)| *of == id);
        processes.map(|(_, contact)| contact).any(|contact| contact.is_alive(session, now))
    }

    /// A process that this voter has never heard may have registered a moment before the voter became active.
    fn silent_since(&self, broker: &Broker) -> Moment {
        self.contact(broker).map_or(self.active_since, |contact| contact.heard).max(self.listening_since)
    }

    fn contact(&self, broker: &Broker) -> Option<&Contact> {
        self.contacts.get(&(broker.id, broker.incarnation))
    }

    fn contact_mut(&mut self, id: NodeId, incarnation: IncarnationId, now: Moment) -> &mut Contact {
        if self.contacts.len() >= CONTACTS
            && !self.contacts.contains_key(&(id, incarnation))
            && let Some((&oldest, _)) = self.contacts.iter().min_by_key(|(_, contact)| contact.heard)
        {
            self.contacts.remove(&oldest);
        }
        let new = Contact {
            heard: now,
            applied: Position::default(),
            feature_level: FeatureLevel::INITIAL,
            line: Line::Open,
        };
        self.contacts.entry((id, incarnation)).or_insert(new)
    }
}

impl Contact {
    fn is_alive(&self, session: Duration, now: Moment) -> bool {
        self.line == Line::Open && now - self.heard < session
    }
}
