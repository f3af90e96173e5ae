//! Faults that test a rule only in a certain order, which single draws would seldom hit.

use std::time::Duration;

use fastrand::Rng;
use rustix::io::Errno;

use super::{Crash, Direction, FaultKind, Part, draw_crash_point};
use crate::cluster::host::DiskSpeed;
use crate::cluster::network::LinkFault;
use crate::cluster::{Call, Layout};
use crate::whole_nodes::workload::CLIENT_HOSTS;
use crate::whole_nodes::{millis, pick};

/// A fault, and how long after the start of its sequence it begins.
pub struct Step {
    pub after: Duration,
    pub duration: Duration,
    pub nodes: Vec<u8>,
    pub kind: FaultKind,
}

/// Draws steps, in the order of their times.
pub type Sequence = fn(&mut Rng, &Layout) -> Vec<Step>;

pub const SEQUENCES: &[Sequence] = &[
    retries_at_cut_off_leader,
    power_cut_before_fsync,
    diverged_log_comes_back,
    voter_forgets_entries,
    damage_before_start,
    every_disk_is_full,
    scrub_cannot_read,
    leader_returns_to_stale_follower,
];

const AT_ONCE: Duration = Duration::ZERO;
const KILL: FaultKind = FaultKind::Crash(Crash::Kill, None);

/// The clients repeat batches that the leader holds and cannot commit.
fn retries_at_cut_off_leader(random: &mut Rng, layout: &Layout) -> Vec<Step> {
    let leader = pick(random, &layout.brokers);
    vec![
        isolate(leader, layout, millis(random, 3000..9000)),
        step(millis(random, 300..1500), AT_ONCE, vec![leader], FaultKind::Reset(CLIENT_HOSTS.to_vec())),
    ]
}

/// Slow disks widen the time between a write and its fsync, and then every broker loses power.
fn power_cut_before_fsync(random: &mut Rng, layout: &Layout) -> Vec<Step> {
    let slow_for = millis(random, 500..3000);
    let slow = FaultKind::SlowDisk(DiskSpeed::Slow(millis(random, 20..200)));
    let point = pick(random, &[None, None, Some((Call::Rename, 0))]);
    vec![
        step(AT_ONCE, slow_for, layout.brokers.clone(), slow),
        step(slow_for, millis(random, 0..1000), layout.brokers.clone(), FaultKind::Crash(Crash::PowerCut, point)),
    ]
}

/// A leader is cut off, and later gets back the tail that it wrote then. So an election compares a long log of an old
/// epoch with shorter ones of a new epoch.
fn diverged_log_comes_back(random: &mut Rng, layout: &Layout) -> Vec<Step> {
    let leader = pick(random, &layout.brokers);
    let others = without(leader, &layout.brokers);
    let (cut_for, rejoined_for) = (millis(random, 4000..9000), millis(random, 400..1500));
    // The copy is made just before the leader can learn of its successor.
    let copied_after = cut_for - Duration::from_millis(50);
    vec![
        isolate(leader, layout, cut_for),
        step(
            AT_ONCE,
            cut_for,
            others.clone(),
            FaultKind::Links(LinkFault::Cut, Direction::Both, CLIENT_HOSTS.to_vec()),
        ),
        step(copied_after, rejoined_for, vec![leader], FaultKind::Restore(Part::Logs)),
        step(copied_after + rejoined_for, AT_ONCE, others, KILL),
    ]
}

/// One voter misses some entries. Another goes back to a store without them, just as the rest of the voters die.
fn voter_forgets_entries(random: &mut Rng, layout: &Layout) -> Vec<Step> {
    let mut voters = layout.voters.clone();
    random.shuffle(&mut voters);
    let (absent, rest) = voters.split_at(voters.len() / 2);
    let apart_for = millis(random, 500..4000);
    vec![
        step(AT_ONCE, apart_for, absent.to_vec(), KILL),
        step(AT_ONCE, apart_for, rest[..1].to_vec(), FaultKind::Restore(Part::Store)),
        step(apart_for / 2, AT_ONCE, vec![pick(random, &layout.brokers)], FaultKind::Stop),
        step(apart_for, millis(random, 2000..6000), rest[1..].to_vec(), KILL),
    ]
}

/// It is recovery that finds the damage, and not a read or a scrub.
fn damage_before_start(random: &mut Rng, layout: &Layout) -> Vec<Step> {
    let broker = pick(random, &layout.brokers);
    let flip = || step(AT_ONCE, AT_ONCE, vec![broker], FaultKind::FlipBit);
    let crash = FaultKind::Crash(Crash::Kill, draw_crash_point(random));
    let end = pick(random, &[crash, FaultKind::Stop]);
    vec![flip(), flip(), flip(), step(AT_ONCE, millis(random, 0..500), vec![broker], end)]
}

/// A leader whose write has failed has nobody to hand over to, and so gets the repeated batch itself.
fn every_disk_is_full(random: &mut Rng, layout: &Layout) -> Vec<Step> {
    vec![step(AT_ONCE, millis(random, 300..3000), layout.brokers.clone(), FaultKind::FillDisk(0))]
}

/// Reads fail for so long that the scrub takes healthy segments for damaged ones.
fn scrub_cannot_read(random: &mut Rng, layout: &Layout) -> Vec<Step> {
    let one = vec![pick(random, &layout.brokers)];
    let nodes = pick(random, &[one, layout.brokers.clone()]);
    vec![step(AT_ONCE, millis(random, 3000..12_000), nodes, FaultKind::FailCalls(Call::Read, Errno::IO, 1.0))]
}

/// A follower hears of no change, while its leader restarts and may lead again in a later epoch.
fn leader_returns_to_stale_follower(random: &mut Rng, layout: &Layout) -> Vec<Step> {
    let follower = pick(random, &layout.brokers);
    let leader = pick(random, &without(follower, &layout.brokers));
    let cut = FaultKind::Links(LinkFault::Cut, Direction::Both, without(leader, &without(follower, &layout.voters)));
    vec![
        step(AT_ONCE, millis(random, 3000..9000), vec![follower], cut),
        step(millis(random, 0..300), AT_ONCE, vec![leader], FaultKind::Stop),
    ]
}

/// The other brokers go down, and then the last one loses its tail or its disk. This is beyond the promise.
pub fn last_replica_loses_records(random: &mut Rng, layout: &Layout) -> Vec<Step> {
    let last = pick(random, &layout.brokers);
    let alone_for = millis(random, 100..3000);
    let loss = FaultKind::Crash(pick(random, &[Crash::Wipe, Crash::Wipe, Crash::PowerCut]), None);
    vec![
        step(AT_ONCE, alone_for + millis(random, 0..3000), without(last, &layout.brokers), KILL),
        step(alone_for, millis(random, 0..3000), vec![last], loss),
    ]
}

/// Cuts a node off from the other nodes. The clients still reach it.
fn isolate(node: u8, layout: &Layout, duration: Duration) -> Step {
    let cut = FaultKind::Links(LinkFault::Cut, Direction::Both, without(node, &layout.nodes()));
    step(AT_ONCE, duration, vec![node], cut)
}

fn step(after: Duration, duration: Duration, nodes: Vec<u8>, kind: FaultKind) -> Step {
    Step { after, duration, nodes, kind }
}

fn without(node: u8, nodes: &[u8]) -> Vec<u8> {
    nodes.iter().copied().filter(|&other| other != node).collect()
}
