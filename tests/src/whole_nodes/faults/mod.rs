//! The kinds of fault, and how a seed draws them.

mod disk_damage;
mod injector;
mod loss_budget;
mod sequences;

use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use rustix::io::Errno;

use self::disk_damage::Part;
pub use self::injector::Injector;
pub use self::loss_budget::Losses;
use self::sequences::{SEQUENCES, Sequence, Step};
use super::workload::CLIENT_HOSTS;
use super::{millis, pick};
use crate::cluster::host::DiskSpeed;
use crate::cluster::network::LinkFault;
use crate::cluster::{Call, Layout};

#[derive(Clone, Debug)]
pub struct Fault {
    pub number: usize,
    pub at: Duration,
    pub duration: Duration,
    pub nodes: Vec<u8>,
    pub kind: FaultKind,
    /// The details come from this, so that they stay the same when another fault is left out.
    seed: u64,
}

#[derive(Clone, Debug)]
pub enum FaultKind {
    /// The process ends, at once or just before one of its next calls of some kind, and starts again after the duration.
    Crash(Crash, Option<(Call, u32)>),
    Stop,
    Freeze,
    /// A copy of the disk is made. After the duration the node is killed, and gets a part of that copy back.
    Restore(Part),
    FlipBit,
    /// A share of the calls fails. The node is restarted afterwards, as the documentation asks of an operator.
    FailCalls(Call, Errno, f64),
    /// The disk has only so many free bytes.
    FillDisk(u64),
    SlowDisk(DiskSpeed),
    /// The links between the nodes and these peers have a fault.
    Links(LinkFault, Direction, Vec<u8>),
    /// Connections between the nodes and these peers are reset.
    Reset(Vec<u8>),
    /// The wall clock is wrong by so many milliseconds.
    ShiftClock(i64),
    /// Both clocks run faster by this percentage.
    DriftClock(i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    Kill,
    PowerCut,
    Wipe,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    To,
    From,
    Both,
}

/// Draws a kind of fault, given the nodes that it does not hit.
type Draw = fn(&mut Rng, &[u8]) -> FaultKind;

/// Each row has a weight, and says whether the fault may hit several nodes at once.
const MIX: &[(usize, bool, Draw)] = &[
    (4, true, |random, _| FaultKind::Crash(Crash::Kill, draw_crash_point(random))),
    (5, true, |random, _| FaultKind::Crash(Crash::PowerCut, draw_crash_point(random))),
    (2, false, |_, _| FaultKind::Crash(Crash::Wipe, None)),
    (2, true, |_, _| FaultKind::Stop),
    (3, true, |_, _| FaultKind::Freeze),
    (1, false, |random, _| FaultKind::Restore(pick(random, &[Part::Logs, Part::Store, Part::Everything]))),
    (2, false, |_, _| FaultKind::FlipBit),
    (2, false, |random, _| {
        let (call, error) = pick(random, FAILURES);
        FaultKind::FailCalls(call, error, pick(random, &[0.05, 0.3, 1.0]))
    }),
    (1, true, |random, _| FaultKind::FillDisk(pick(random, &[0, 300, 5000]))),
    (1, true, |random, _| FaultKind::SlowDisk(DiskSpeed::Slow(millis(random, 20..600)))),
    (1, false, |random, _| FaultKind::SlowDisk(pick(random, &HANGS))),
    (5, true, |random, others| draw_links(random, LinkFault::Cut, others)),
    (2, true, |random, others| {
        let delay = LinkFault::Delay(millis(random, 50..1500));
        draw_links(random, delay, others)
    }),
    (1, false, |random, others| draw_links(random, LinkFault::Refuse, others)),
    (3, true, |random, others| FaultKind::Reset(draw_peers(random, others))),
    (1, false, |random, _| FaultKind::ShiftClock(pick(random, &[-3_600_000, -20_000, -900, 900, 5000, 3_600_000]))),
    (1, true, |random, _| FaultKind::DriftClock(pick(random, &[-20, -2, 2, 20]))),
];

const HANGS: [DiskSpeed; 2] = [DiskSpeed::Hung, DiskSpeed::PartitionsHung];

const FAILURES: &[(Call, Errno)] = &[
    (Call::Open, Errno::MFILE),
    (Call::Open, Errno::IO),
    (Call::Read, Errno::IO),
    (Call::Write, Errno::IO),
    (Call::Write, Errno::NOSPC),
    (Call::Truncate, Errno::IO),
    (Call::Sync, Errno::IO),
    (Call::Sync, Errno::IO),
    (Call::Rename, Errno::IO),
    (Call::Remove, Errno::IO),
];

/// Each seed has only some kinds of fault, and some of the sequences. Half of its faults closely follow the start or the
/// end of the one before.
pub fn draw(random: &mut Rng, layout: &Layout, losses: Losses, period: Duration) -> Vec<Fault> {
    let mut mix = Vec::new();
    while mix.is_empty() {
        mix.extend(MIX.iter().filter(|_| random.u8(..5) < 2).flat_map(|row| std::iter::repeat_n(row, row.0)));
    }
    let mut sequences = Vec::from_iter(SEQUENCES.iter().copied().filter(|_| random.u8(..5) == 0));
    if losses != Losses::WithinPromise {
        sequences.push(sequences::last_replica_loses_records as Sequence);
    }
    let longest_pause = pick(random, &[3000, 6000, 12_000]);
    let mut faults = Vec::<Fault>::new();
    loop {
        let (start, duration) = faults.last().map_or_else(Default::default, |last| (last.at, last.duration));
        let at = match random.u8(..4) {
            0 => start + millis(random, 0..300),
            1 => start + duration.saturating_sub(Duration::from_millis(20)) + millis(random, 0..150),
            _ => start + millis(random, 0..longest_pause),
        };
        if at >= period {
            return faults;
        }
        let steps = if !sequences.is_empty() && random.u8(..3) == 0 {
            pick(random, &sequences)(random, layout)
        } else {
            let &(_, may_hit_several, draw_kind) = pick(random, &mix);
            vec![draw_single(random, layout, may_hit_several, draw_kind)]
        };
        for Step { after, duration, nodes, kind } in steps {
            faults.push(Fault { number: faults.len(), at: at + after, duration, nodes, kind, seed: random.u64(..) });
        }
    }
}

fn draw_single(random: &mut Rng, layout: &Layout, may_hit_several: bool, draw_kind: Draw) -> Step {
    let mut nodes = layout.nodes();
    random.shuffle(&mut nodes);
    let count = if may_hit_several { pick(random, &[1, 1, 1, 1, 2, nodes.len()]) } else { 1 };
    let others = nodes.split_off(count);
    let longest = pick(random, &[200, 2000, 6000, 15_000]);
    Step { after: Duration::ZERO, duration: millis(random, 0..longest), nodes, kind: draw_kind(random, &others) }
}

/// Draws a fault of one node that leaves a majority of the voters.
pub fn draw_lasting(random: &mut Rng, layout: &Layout, minimum: usize, number: usize) -> Fault {
    let node = pick(random, &if layout.voters.len() < 3 { layout.brokers.clone() } else { layout.nodes() });
    let others = Vec::from_iter(layout.nodes().into_iter().filter(|&other| other != node));
    let direction = pick(random, &[Direction::To, Direction::From, Direction::Both]);
    let kinds = [
        FaultKind::Crash(Crash::Kill, None),
        FaultKind::Freeze,
        FaultKind::SlowDisk(pick(random, &HANGS)),
        FaultKind::Links(LinkFault::Cut, direction, others),
    ];
    let mut kind = pick(random, &kinds);
    // A broker may still reach the controllers, and a controller its peers. With a minimum of 1, a leader would go on alone.
    if let FaultKind::Links(_, _, peers) = &mut kind
        && layout.controllers.iter().all(|id| !layout.brokers.contains(id))
        && minimum > 1
        && random.u8(..4) != 0
    {
        peers.retain(|peer| layout.brokers.contains(peer));
    }
    Fault { number, at: Duration::ZERO, duration: Duration::from_secs(3600), nodes: vec![node], kind, seed: 0 }
}

fn draw_crash_point(random: &mut Rng) -> Option<(Call, u32)> {
    let calls = [Call::Open, Call::Write, Call::Truncate, Call::Sync, Call::Sync, Call::Rename, Call::Remove];
    let most_calls = pick(random, &[2, 12]);
    random.bool().then(|| (pick(random, &calls), random.u32(..most_calls)))
}

fn draw_links(random: &mut Rng, fault: LinkFault, others: &[u8]) -> FaultKind {
    let direction = pick(random, &[Direction::To, Direction::From, Direction::Both, Direction::Both]);
    FaultKind::Links(fault, direction, draw_peers(random, others))
}

fn draw_peers(random: &mut Rng, others: &[u8]) -> Vec<u8> {
    match random.u8(..5) {
        0 | 1 if !others.is_empty() => others.to_vec(),
        2 if !others.is_empty() => vec![pick(random, others)],
        3 => [others, &CLIENT_HOSTS].concat(),
        _ => CLIENT_HOSTS[..random.usize(1..=CLIENT_HOSTS.len())].to_vec(),
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {:?} for {:?} on {:?}: {:?}", self.number, self.at, self.duration, self.nodes, self.kind)
    }
}
