//! Everything that a seed decides before the run: the nodes, the settings, the workload and the faults.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use highwater_client::TopicPartition;

use super::faults::{self, Fault, Losses};
use super::pick;
use crate::cluster::Layout;

/// The records of a topic with retention are kept for at least this long.
pub(super) const RETENTION: Duration = Duration::from_secs(12);

pub struct Plan {
    pub(super) seed: u64,
    pub(super) layout: Layout,
    pub(super) replicas: usize,
    pub(super) minimum: usize,
    /// Whether every write is synced before it is acknowledged.
    pub(super) flushes: bool,
    pub(super) losses: Losses,
    pub(super) latency: Duration,
    pub(super) settings: Vec<String>,
    pub(super) topics: Vec<Topic>,
    pub(super) workload: Workload,
    /// These are in the order of their times, which count from the end of the warm-up.
    pub(super) faults: Vec<Fault>,
    pub(super) fault_period: Duration,
    /// This fault begins after the recovery from the others, and the cluster must serve while it lasts.
    pub(super) lasting_fault: Option<Fault>,
}

#[derive(Clone, Debug)]
pub(super) struct Topic {
    pub name: String,
    pub partitions: i32,
    pub cleanup: Cleanup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cleanup {
    None,
    Retention,
    Compaction,
}

#[derive(Clone, Debug)]
pub(super) struct Workload {
    pub idempotent_producers: usize,
    /// These write with `acks=1`, so the logs diverge more often. Their records may be lost or repeated.
    pub unsafe_producers: usize,
    pub transactional_producers: usize,
    pub classic_members: usize,
    pub consumer_protocol_members: usize,
    pub operator: bool,
}

impl Plan {
    /// The faults begin and end within `fault_period`.
    pub fn draw(seed: u64, fault_period: Duration) -> Self {
        let random = &mut Rng::with_seed(Rng::with_seed(seed).u64(..));
        let losses = match random.u8(..16) {
            0 => Losses::Disks,
            1 => Losses::DisksAndTails,
            _ => Losses::WithinPromise,
        };
        let keeps_promise = losses == Losses::WithinPromise;
        let layout = draw_layout(random, keeps_promise);
        let (replicas, minimum) = match random.u8(..if keeps_promise { 10 } else { 3 }) {
            0 => (2, random.usize(1..=2)),
            1 => (3, 1),
            2..6 if layout.brokers.len() == 5 => (5, 3),
            _ => (3, 2),
        };
        let flushes = random.u8(..3) == 0;
        let mut sometimes = |count| if random.u8(..5) < 2 { count } else { 0 };
        // Nothing is promised of groups and transactions whose coordinators lose records.
        let coordinated = |count| if keeps_promise { count } else { 0 };
        let workload = Workload {
            unsafe_producers: sometimes(1),
            transactional_producers: coordinated(sometimes(2)),
            classic_members: coordinated(sometimes(3)),
            consumer_protocol_members: coordinated(sometimes(3)),
            operator: sometimes(1) == 1,
            idempotent_producers: 1 + sometimes(1),
        };
        let mut plan = Self {
            seed,
            replicas,
            minimum,
            flushes,
            losses,
            latency: Duration::from_millis(pick(random, &[1, 1, 10, 30])),
            settings: draw_settings(random, replicas, minimum, flushes),
            topics: draw_topics(random),
            workload,
            faults: faults::draw(&mut random.fork(), &layout, losses, fault_period),
            fault_period,
            lasting_fault: None,
            layout,
        };
        if !keeps_promise && random.bool() {
            plan.settings.push("unclean.leader.election.enable=true".to_owned());
        }
        if minimum < replicas && random.bool() {
            plan.lasting_fault = Some(faults::draw_lasting(random, &plan.layout, minimum, plan.faults.len()));
        }
        plan
    }

    pub fn fault_numbers(&self) -> Vec<usize> {
        self.faults.iter().chain(&self.lasting_fault).map(|fault| fault.number).collect()
    }

    /// Leaves out every fault but these.
    pub fn keep_faults(&mut self, numbers: &[usize]) {
        self.faults.retain(|fault| numbers.contains(&fault.number));
        self.lasting_fault.take_if(|fault| !numbers.contains(&fault.number));
    }

    pub(super) fn partitions(&self) -> Vec<TopicPartition> {
        self.topics.iter().flat_map(Topic::partitions).collect()
    }

    pub(super) fn cleanup(&self, partition: &TopicPartition) -> Cleanup {
        self.topics.iter().find(|topic| topic.name == partition.topic()).expect("the topic is planned").cleanup
    }
}

impl Topic {
    pub fn partitions(&self) -> impl Iterator<Item = TopicPartition> {
        (0..self.partitions).map(|index| TopicPartition::new(self.name.as_str(), index))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:?}\n{:?}\n{:?}\nLosses: {:?}", self.layout, self.topics, self.workload, self.losses)?;
        write!(f, "Settings: {}", self.settings.join(" "))?;
        self.faults.iter().try_for_each(|fault| write!(f, "\nFault {fault}"))?;
        self.lasting_fault.iter().try_for_each(|fault| write!(f, "\nLasting fault {fault}"))
    }
}

/// Brokers can lose their disks freely only where no controller shares them.
fn draw_layout(random: &mut Rng, may_share_disks: bool) -> Layout {
    let (brokers, controllers, voters) = match random.u8(if may_share_disks { 0..16 } else { 12..16 }) {
        0..7 => (1..=3, 1..=3, 1..=3),
        7..10 => (1..=4, 1..=4, 1..=3),
        10 => (1..=5, 1..=3, 1..=3),
        11 => (1..=5, 1..=5, 1..=5),
        12..14 => (1..=3, 4..=6, 4..=6),
        _ => (1..=4, 5..=5, 5..=5),
    };
    Layout { brokers: brokers.collect(), controllers: controllers.collect(), voters: voters.collect() }
}

fn draw_topics(random: &mut Rng) -> Vec<Topic> {
    let kinds = [("kept", Cleanup::None), ("expiring", Cleanup::Retention), ("compacted", Cleanup::Compaction)];
    let mut topics = Vec::new();
    for (name, cleanup) in kinds {
        if cleanup == Cleanup::None || random.u8(..5) < 2 {
            topics.push(Topic { name: name.to_owned(), partitions: random.i32(1..=3), cleanup });
        }
    }
    topics
}

/// The times and sizes are small, so that a run of a minute rolls, cleans, scrubs and takes snapshots many times.
fn draw_settings(random: &mut Rng, replicas: usize, minimum: usize, flushes: bool) -> Vec<String> {
    let choices: [(&str, &[usize]); _] = [
        ("default.replication.factor", &[replicas]),
        ("offsets.topic.replication.factor", &[replicas]),
        ("transaction.state.log.replication.factor", &[replicas]),
        ("min.insync.replicas", &[minimum]),
        ("transaction.state.log.min.isr", &[minimum]),
        ("offsets.topic.num.partitions", &[1, 2]),
        ("transaction.state.log.num.partitions", &[1, 2]),
        ("offsets.topic.segment.bytes", &[4096, 1 << 20]),
        ("transaction.state.log.segment.bytes", &[4096, 1 << 20]),
        ("replica.lag.time.max.ms", &[1500, 4000, 10_000]),
        ("broker.session.timeout.ms", &[2000, 3000, 6000]),
        ("leader.imbalance.check.interval.seconds", &[3, 300]),
        ("metadata.log.max.entries.between.snapshots", &[10, 30, 5000]),
        ("log.segment.bytes", &[2048, 16_384, 1 << 20]),
        ("log.roll.ms", &[5000, 600_000]),
        ("log.index.interval.bytes", &[100, 4096]),
        ("log.initial.task.delay.ms", &[0]),
        ("log.retention.check.interval.ms", &[1000]),
        ("log.cleaner.backoff.ms", &[1000]),
        ("log.cleaner.delete.retention.ms", &[4000, 600_000]),
        ("log.scrub.interval.ms", &[10_000]),
        ("group.initial.rebalance.delay.ms", &[0, 500]),
        ("group.min.session.timeout.ms", &[1000]),
        ("group.consumer.min.session.timeout.ms", &[1000]),
        ("group.consumer.session.timeout.ms", &[6000]),
        ("group.consumer.min.heartbeat.interval.ms", &[100]),
        ("group.consumer.heartbeat.interval.ms", &[700]),
    ];
    let mut settings = Vec::from_iter(choices.map(|(name, values)| format!("{name}={}", pick(random, values))));
    settings.push("auto.create.topics.enable=false".to_owned());
    settings.extend(flushes.then(|| "log.flush.interval.messages=1".to_owned()));
    settings
}
