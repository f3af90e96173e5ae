//! Everything that one seed simulates, and the loop that moves it on.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use highwater_broker::{ConnectionId, Now};
use highwater_env::WallClock;
use highwater_metadata::ProducerId;
use kafka_protocol::ResponseError;

use super::calls::Calls;
use super::cluster::Cluster;
use super::consumers::ReadHistory;
use super::ledger::Ledger;
use super::plan::Plan;
use super::producers::Producer;
use super::replicas::{Partitions, ReplicaId};
use crate::cluster::host::Clock;
use crate::simulator::agenda::Agenda;
use crate::simulator::{Checked, Tally};

/// How long faults go on.
const STORM: Duration = Duration::from_secs(4);
/// How long the cluster then has to end every transaction.
const RECOVERY: Duration = Duration::from_secs(30);
/// No run needs nearly so many steps.
const MOST_STEPS: usize = 200_000;

type Step = Box<dyn FnOnce(&mut World)>;
/// What is to be done with the result of a request, once there is one.
pub type Then<T> = Box<dyn FnOnce(&mut World, Result<T, ResponseError>)>;

pub struct World {
    pub plan: Plan,
    pub agenda: Agenda<Step>,
    pub cluster: Cluster,
    pub partitions: Partitions,
    pub calls: Calls,
    pub producers: Vec<Producer>,
    pub ledger: Ledger,
    /// What consumers have read, by partition.
    pub reads: Vec<ReadHistory>,
    /// Whether the faults have ended.
    pub is_calm: bool,
    pub tally: Tally,
    pub trace: Option<Vec<String>>,
    clock: Arc<Clock>,
    last_number: u64,
    verdict: Option<Checked>,
}

impl World {
    pub fn new(seed: u64, traced: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let plan = Plan::draw(&mut rng);
        let clock = Arc::new(Clock::default());
        let cluster = Cluster::new(&plan, &clock, &mut rng);
        let partitions = Partitions::new(&cluster);
        Self {
            agenda: Agenda::new(rng),
            reads: partitions.all().map(|_| ReadHistory::default()).collect(),
            cluster,
            partitions,
            calls: Calls::default(),
            producers: Vec::new(),
            ledger: Ledger::default(),
            is_calm: false,
            tally: Tally::new(),
            trace: traced.then(Vec::new),
            clock,
            last_number: 0,
            verdict: None,
            plan,
        }
    }

    pub fn run(&mut self) -> Checked {
        trace!(self, "{:?}", self.plan);
        if self.plan.late_epochs {
            (0..self.plan.transactional_ids).for_each(|id| self.store_late_epoch(id));
        }
        self.start_brokers();
        (0..self.plan.transactional_ids).for_each(|id| self.start_producer(id));
        self.within(100, 1000, Self::inflict_fault);
        self.within(100, 1000, Self::abort_hanging_transactions);
        self.after(STORM, |world| {
            trace!(world, "no more faults");
            world.is_calm = true;
            world.partitions.all().for_each(|partition| world.plan_copy(partition));
            // Every message that is held up arrives before the run ends.
            world.after(Duration::from_millis(world.plan.outage_millis), Self::inspect);
        });
        for _ in 0..MOST_STEPS {
            let step = self.agenda.next().expect("an inspection is always planned");
            self.clock.advance(self.agenda.now() - self.clock.elapsed());
            step(self);
            if let Some(verdict) = self.verdict.take() {
                return verdict;
            }
        }
        Err(format!("the cluster is still busy after {MOST_STEPS} steps"))
    }

    pub fn now(&self) -> Now {
        Now { moment: self.agenda.moment(), wall: self.clock.now() }
    }

    pub fn after(&mut self, delay: Duration, step: impl FnOnce(&mut Self) + 'static) {
        self.agenda.after(delay, Box::new(step));
    }

    pub fn within(&mut self, least_millis: u64, most_millis: u64, step: impl FnOnce(&mut Self) + 'static) {
        self.agenda.within(least_millis, most_millis, Box::new(step));
    }

    /// Hands over a result in a step of its own, as if it had woken a task.
    pub fn resolve<T: 'static>(&mut self, then: Then<T>, result: Result<T, ResponseError>) {
        self.after(Duration::ZERO, |world| then(world, result));
    }

    /// Returns how long an ordinary message takes.
    pub fn latency(&mut self) -> Duration {
        self.agenda.span(0, self.plan.latency_millis)
    }

    /// Returns how long a fault lasts.
    pub fn outage(&mut self) -> Duration {
        self.agenda.span(50, self.plan.outage_millis)
    }

    /// Returns true this many times in a hundred, until the faults end.
    pub fn mishap(&mut self, percent: u32) -> bool {
        !self.is_calm && self.agenda.chance(percent)
    }

    /// Returns a number above all that it has returned before.
    pub fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn next_connection(&mut self) -> ConnectionId {
        ConnectionId(self.next_number())
    }

    pub fn unused_producer_id(&mut self) -> ProducerId {
        ProducerId(self.next_number() as i64)
    }

    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    /// Ends the run after this step, if a check has failed.
    pub fn require(&mut self, checked: Checked) {
        if checked.is_err() {
            self.verdict.get_or_insert(checked);
        }
    }

    fn inspect(&mut self) {
        match self.what_is_amiss() {
            None => {
                let verdict = self.check_outcomes();
                self.verdict.get_or_insert(verdict);
            }
            Some(amiss) if self.agenda.now() > STORM + RECOVERY => {
                self.require(Err(format!("{RECOVERY:?} after the last fault, {amiss}")));
            }
            Some(_) => self.after(Duration::from_millis(500), Self::inspect),
        }
    }

    fn what_is_amiss(&self) -> Option<String> {
        if let Some(index) = self.producers.iter().position(Producer::is_running) {
            return Some(format!("producer {index} has not committed a transaction"));
        }
        self.partitions.all().find_map(|partition| {
            let at = self.current_leader(partition);
            let leader = &self.partitions[at];
            let end = leader.log.end();
            let lags = |at: ReplicaId| self.partitions[at].high_watermark < end;
            if !self.is_current(at) || !self.partitions[partition].is_in_sync() || lags(at) || lags(at.other()) {
                return Some(format!("{partition} has not committed its log"));
            }
            if let Some(id) = leader.transactions.as_ref().and_then(|shard| shard.active_id()) {
                return Some(format!("the transaction of {id} has not ended"));
            }
            [at, at.other()].into_iter().find_map(|at| {
                let stable = self.partitions[at].log.stable_offset(end);
                (stable < end).then(|| format!("the stable offset of {at} is stuck at {stable}, below {end}"))
            })
        })
    }
}
