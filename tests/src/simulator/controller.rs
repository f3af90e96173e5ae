//! The controller's shell. Raft is taken to work: there is one log, and at most one voter that can add to it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use highwater_controller::state::{ControllerState, ControllerStateConfig};
use highwater_metadata::protocol::{Heartbeat, Reply, Request, RequestErrorKind};
use highwater_metadata::{
    Entry, IncarnationId, MetadataImage, MetadataOffset, MonotonicTime, NodeId, Reason, Timestamp,
};

use super::Checked;
use super::agenda::{Chore, Event};
use super::network::Host;
use super::plan::Plan;
use super::world::{PARTITION, World};

/// One to be active, and one that has listened all along and takes over.
pub const VOTERS: usize = 2;

pub struct Quorum {
    pub term: u64,
    pub active: Option<usize>,
    /// The image at each position.
    pub images: Vec<Arc<MetadataImage>>,
    voters: Vec<ControllerState>,
    /// The voter to which the last active one has given way, and why.
    successor: Option<(usize, Reason)>,
    calls: VecDeque<Request>,
    uncommitted: Option<Entry>,
    poll_at: Option<MonotonicTime>,
}

pub fn voter_id(index: usize) -> NodeId {
    NodeId(101 + index as i32)
}

impl Quorum {
    pub fn new(plan: &Plan) -> Self {
        Self {
            term: 1,
            active: None,
            images: vec![Arc::default()],
            voters: (0..VOTERS).map(|index| start_voter(plan, index, MonotonicTime::default())).collect(),
            successor: None,
            calls: VecDeque::new(),
            uncommitted: None,
            poll_at: None,
        }
    }

    pub fn position(&self) -> usize {
        self.images.len() - 1
    }

    pub fn image(&self) -> &Arc<MetadataImage> {
        &self.images[self.position()]
    }
}

impl World {
    /// Sends a request, which may be lost, late or repeated. Replies are not needed: the metadata tells the outcome.
    pub fn call(&mut self, from: NodeId, request: Request) {
        let reachable = self.quorum.active.is_some_and(|to| self.network.reaches(Host::Broker(from), Host::Voter(to)));
        if !reachable || self.agenda.now() < self.brokers[from].muted_until || self.agenda.chance(self.network.mishaps)
        {
            return;
        }
        if self.agenda.chance(self.network.mishaps) {
            self.agenda.within(100, 6000, Event::Call(Box::new(request.clone())));
        }
        let delay = self.network.delay(&mut self.agenda);
        self.agenda.after(delay, Event::Call(Box::new(request)));
    }

    pub fn receive_call(&mut self, request: Request) {
        if self.quorum.active.is_some() {
            self.quorum.calls.push_back(request);
            self.work();
        }
    }

    pub fn hear(&mut self, heartbeat: &Heartbeat) {
        self.note_lost_heartbeat(heartbeat.id);
        let now = self.agenda.moment();
        self.voters_reached_by(heartbeat.id).for_each(|voter| voter.handle_heartbeat(heartbeat, now));
        if let Some(active) = self.quorum.active {
            for other in (0..VOTERS).filter(|index| *index != active) {
                let reach = self.quorum.voters[other].reach_beside(voter_id(active), now);
                self.quorum.voters[active].voter_reached_by(voter_id(other), reach, now);
            }
        }
        self.work();
    }

    /// The voters see a broker's connections close, and perhaps know that its process is gone.
    pub fn hang_up(&mut self, id: NodeId, incarnation: IncarnationId, is_gone: bool) {
        let now = self.agenda.moment();
        let tell = if is_gone { ControllerState::process_gone } else { ControllerState::connection_closed };
        self.voters_reached_by(id).for_each(|voter| tell(voter, id, incarnation, now));
        self.agenda.within(0, 1, Event::Poll);
    }

    /// Makes the next decision, unless one is being committed.
    pub fn work(&mut self) {
        let (now, time) = (self.agenda.moment(), Timestamp(self.agenda.now().as_millis() as i64));
        let Some(active) = self.quorum.active.filter(|_| self.quorum.uncommitted.is_none()) else { return };
        let image = self.quorum.image().clone();
        if let Some((successor, reason)) = self.quorum.voters[active].successor(&image, now) {
            trace!(self, "controller {} gives way to {successor}", voter_id(active));
            let outage = self.agenda.span(1, 50);
            self.end_term(outage);
            self.quorum.successor =
                (0..VOTERS).find(|index| voter_id(*index) == successor).map(|index| (index, reason));
            return;
        }
        let mut records = self.quorum.voters[active].poll(&image, now, time);
        while records.is_empty()
            && let Some(request) = self.quorum.calls.pop_front()
        {
            let newcomer = if let Request::Register(it) = &request { Some((it.id, it.incarnation)) } else { None };
            let decision = self.quorum.voters[active].decide(&image, request, now, time);
            records = decision.records;
            if let (Some((id, incarnation)), Reply::Refused(refusal)) = (newcomer, decision.reply)
                && refusal.kind != RequestErrorKind::NotYet
            {
                self.agenda.within(0, 1, Event::Process(id, incarnation.0.as_u128() as u64, Chore::Exit));
            }
        }
        if !records.is_empty() {
            self.quorum.uncommitted = Some(Entry { time, records });
            let delay = self.network.delay(&mut self.agenda).min(Duration::from_millis(200));
            self.agenda.after(delay, Event::Commit(self.quorum.term));
        } else if let Some(deadline) = self.quorum.voters[active].deadline()
            && self.quorum.poll_at.is_none_or(|planned| planned <= now || deadline < planned)
        {
            assert!(deadline > now, "the controller asks to be polled at once, but has nothing to do");
            self.quorum.poll_at = Some(deadline);
            self.agenda.after(deadline - now, Event::Poll);
        }
    }

    pub fn finish_commit(&mut self, term: u64) -> Checked {
        if term == self.quorum.term {
            self.commit()?;
            self.work();
        }
        Ok(())
    }

    /// The active controller loses office, and the voters in `restarted` their memory. A decision in flight is
    /// committed or not, by chance.
    pub fn depose(&mut self, restarted: impl Iterator<Item = usize>, outage: Duration) -> Checked {
        if self.agenda.chance(50) {
            self.commit()?;
        }
        self.end_term(outage);
        restarted.for_each(|index| self.quorum.voters[index] = start_voter(&self.plan, index, self.agenda.moment()));
        Ok(())
    }

    fn end_term(&mut self, outage: Duration) {
        let quorum = &mut self.quorum;
        quorum.voters.iter_mut().for_each(ControllerState::deactivate);
        quorum.successor = None;
        (quorum.term, quorum.active, quorum.uncommitted) = (quorum.term + 1, None, None);
        quorum.calls.clear();
        self.agenda.after(outage, Event::TakeOffice(quorum.term));
    }

    pub fn take_office(&mut self, term: u64) {
        if term == self.quorum.term {
            let (index, now) = (self.agenda.rng.usize(..VOTERS), self.agenda.moment());
            let previous = self.quorum.image().controller.as_ref().map(|controller| controller.id);
            let reason = previous.map_or(Reason::Started, |previous| Reason::ControllerDeposed { previous });
            let (index, reason) = self.quorum.successor.take().unwrap_or((index, reason));
            if self.trial.is_none() && self.agenda.chance(30) {
                self.quorum.voters[index].reset_session_timers(now);
            }
            self.quorum.voters[index].activate(term, reason, now);
            self.quorum.active = Some(index);
            self.work();
        }
    }

    fn commit(&mut self) -> Checked {
        let Some(entry) = self.quorum.uncommitted.take() else { return Ok(()) };
        let before = self.quorum.image().clone();
        let mut image = MetadataImage::clone(&before);
        image.apply(MetadataOffset(self.quorum.images.len() as u64), &entry);
        if self.trace.is_some() {
            for event in image.history.since(before.history.latest()) {
                trace!(self, "entry {}: {event}", image.position.0);
            }
        }
        let epoch = |image: &MetadataImage| image.partition(PARTITION).map(|partition| partition.epoch);
        if epoch(&image) != epoch(&before) {
            let victim = self.victim();
            self.consider_ambush(image.partition(PARTITION).and_then(|partition| partition.leader).unwrap_or(victim));
        }
        self.quorum.images.push(Arc::new(image));
        self.plan.broker_ids().for_each(|id| self.send_metadata(id));
        self.check_entry(&before, &entry)
    }

    fn voters_reached_by(&mut self, id: NodeId) -> impl Iterator<Item = &mut ControllerState> {
        let (voters, network) = (self.quorum.voters.iter_mut().enumerate(), &self.network);
        voters.filter(move |(index, _)| network.reaches(Host::Broker(id), Host::Voter(*index))).map(|(_, voter)| voter)
    }
}

fn start_voter(plan: &Plan, index: usize, now: MonotonicTime) -> ControllerState {
    let settings = [
        ("broker.session.timeout.ms", plan.session_millis),
        ("leader.imbalance.check.interval.seconds", plan.rebalance_seconds),
    ];
    let overrides = settings.into_iter().map(|(name, value)| (name.to_owned(), value.to_string())).collect();
    ControllerState::new(
        ControllerStateConfig {
            node_id: voter_id(index),
            cluster_id: "simulated".to_owned(),
            overrides,
            voters: vec![voter_id(index)],
        },
        now,
    )
}
