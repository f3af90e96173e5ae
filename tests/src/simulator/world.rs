//! Everything that one seed simulates, and the loop that moves it on.

use std::time::Duration;

use fastrand::Rng;
use highwater_metadata::{NodeId, PartitionId, PartitionRegistration, TopicId};
use uuid::Uuid;

use super::agenda::{Agenda, Event};
use super::broker::Broker;
use super::checks::Observations;
use super::controller::Quorum;
use super::ledger::Ledger;
use super::network::Network;
use super::plan::Plan;
use super::trial::Trial;
use super::{Checked, Tally};

pub const PARTITION: PartitionId = PartitionId { topic: TopicId(Uuid::from_u128(1)), index: 0 };

/// How long faults go on.
const STORM: Duration = Duration::from_secs(25);
/// How long the cluster then has to be whole again.
const RECOVERY: Duration = Duration::from_secs(60);

pub struct World {
    pub plan: Plan,
    pub agenda: Agenda,
    pub network: Network,
    pub quorum: Quorum,
    pub brokers: Brokers,
    pub ledger: Ledger,
    pub observations: Observations,
    /// Since when there have been no new faults.
    pub calm_since: Option<Duration>,
    pub trial: Option<Trial>,
    pub tally: Tally,
    pub trace: Option<Vec<String>>,
}

pub struct Brokers(pub Vec<Broker>);

impl World {
    pub fn new(seed: u64, traced: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let plan = Plan::draw(&mut rng);
        Self {
            agenda: Agenda::new(rng),
            network: Network::new(&plan),
            quorum: Quorum::new(&plan),
            brokers: Brokers(plan.broker_ids().map(Broker::new).collect()),
            ledger: Ledger::default(),
            observations: Observations::default(),
            calm_since: None,
            trial: None,
            tally: Tally::new(),
            trace: traced.then(Vec::new),
            plan,
        }
    }

    pub fn run(&mut self) -> Checked {
        trace!(self, "{:?}", self.plan);
        self.agenda.after(Duration::ZERO, Event::TakeOffice(self.quorum.term));
        self.plan.broker_ids().for_each(|id| self.agenda.within(0, 5, Event::Start(id)));
        self.agenda.within(50, 100, Event::Write);
        self.agenda.within(100, 1000, Event::CleanUp);
        self.agenda.within(500, 1000, Event::Fault);
        self.agenda.after(STORM, Event::Calm);
        while let Some(event) = self.agenda.next() {
            if let Event::Inspect = event {
                match self.what_is_amiss() {
                    None if self.plan.trial.is_none() => break,
                    None if self.agenda.now() >= STORM + self.plan.aftermath() => self.plan_trial(),
                    Some(amiss) if self.calm_since.is_some_and(|since| self.agenda.now() > since + RECOVERY) => {
                        return Err(format!("{RECOVERY:?} after the last fault, {amiss}"));
                    }
                    _ => self.agenda.after(Duration::from_millis(300), Event::Inspect),
                }
            }
            self.handle(event)?;
            self.check_candidates()?;
        }
        self.plan.broker_ids().try_for_each(|id| self.check_contents(id))
    }

    /// The partition as the controller has committed it.
    pub fn partition(&self) -> Option<&PartitionRegistration> {
        self.quorum.image().partition(PARTITION).map(|partition| &**partition)
    }

    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    fn handle(&mut self, event: Event) -> Checked {
        match event {
            Event::Process(id, incarnation, chore) => return self.do_chore(id, incarnation, chore),
            Event::Start(id) => self.start(id),
            Event::Resume(id) => self.resume(id),
            Event::Deliver(stream, end) => return self.deliver(stream, end),
            Event::Reconnect(from, to) => self.network.reconnect(from, to, &mut self.agenda),
            Event::Heartbeat(heartbeat) => self.hear(&heartbeat),
            Event::Call(request) => self.receive_call(*request),
            Event::Commit(term) => return self.finish_commit(term),
            Event::Poll => self.work(),
            Event::TakeOffice(term) => self.take_office(term),
            Event::Write => return self.write(),
            Event::CleanUp => return self.clean_up(),
            Event::Fault | Event::Ambush(_) if self.calm_since.is_some() => {}
            Event::Fault => {
                self.agenda.within(100, self.plan.respite_millis, Event::Fault);
                let victim = self.victim();
                return self.inflict_fault(victim);
            }
            Event::Ambush(id) => return self.ambush(id),
            Event::Calm => {
                trace!(self, "no more faults");
                (self.calm_since, self.network.mishaps) = (Some(self.agenda.now()), 0);
                self.agenda.after(Duration::ZERO, Event::Inspect);
            }
            Event::Inspect => {
                self.rescue();
                self.undo_impossible_drains();
            }
            Event::Trial(step) => return self.take_step(step),
        }
        Ok(())
    }
}

impl std::ops::Index<NodeId> for Brokers {
    type Output = Broker;

    fn index(&self, id: NodeId) -> &Broker {
        &self.0[id.0 as usize - 1]
    }
}

impl std::ops::IndexMut<NodeId> for Brokers {
    fn index_mut(&mut self, id: NodeId) -> &mut Broker {
        &mut self.0[id.0 as usize - 1]
    }
}
