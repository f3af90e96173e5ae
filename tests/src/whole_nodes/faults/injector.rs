//! Begins and ends the faults, and restarts the nodes as a supervisor would.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fastrand::Rng;
use tracing::info;

use super::disk_damage::{self, Files, Part};
use super::loss_budget::{Loss, LossBudget};
use super::{Crash, Direction, Fault, FaultKind};
use crate::cluster::host::DiskSpeed;
use crate::cluster::{Call, Cluster, Failures, ip, new_disk};
use crate::whole_nodes::Plan;
use crate::whole_nodes::history::{History, Violation};

/// A node that does not reach its crash point in this time crashes wherever it is.
const CRASH_POINT_WAIT: Duration = Duration::from_secs(3);
const RESTART_DELAY: Duration = Duration::from_secs(1);

pub struct Injector {
    nodes: BTreeMap<u8, Node>,
    budget: LossBudget,
    flushes: bool,
    /// These have their times in the cluster's own terms.
    scheduled: VecDeque<Fault>,
    active: Vec<Active>,
}

#[derive(Default)]
struct Node {
    is_controller: bool,
    started_at: Duration,
    down_until: Duration,
    is_stopping: bool,
    /// Whether a call to the disk may have failed in this process, which excuses it if it ends by itself.
    has_had_disk_errors: bool,
    crash: Option<PendingCrash>,
    /// Each of these folders has a flipped bit. It gets no second one, which could hit the copy of the same small file.
    damaged_folders: BTreeSet<PathBuf>,
}

struct PendingCrash {
    how: Crash,
    point: Option<(Call, u32)>,
    deadline: Duration,
    downtime: Duration,
    random: Rng,
}

/// A fault on one node, which has yet to end.
struct Active {
    node: u8,
    until: Duration,
    kind: FaultKind,
    random: Rng,
    older_files: Files,
}

impl Injector {
    pub fn new(plan: &Plan) -> Self {
        let node = |id| (id, Node { is_controller: plan.layout.controllers.contains(&id), ..Node::default() });
        Self {
            nodes: plan.layout.nodes().into_iter().map(node).collect(),
            budget: LossBudget::new(plan.layout.clone(), plan.minimum, plan.losses),
            flushes: plan.flushes,
            scheduled: VecDeque::new(),
            active: Vec::new(),
        }
    }

    /// Schedules faults, whose times count from `now`.
    pub fn schedule(&mut self, faults: &[Fault], now: Duration) {
        self.scheduled.extend(faults.iter().map(|fault| Fault { at: now + fault.at, ..fault.clone() }));
        self.scheduled.make_contiguous().sort_by_key(|fault| fault.at);
    }

    /// Ends every fault at the next step.
    pub fn heal(&mut self) {
        info!("every fault ends");
        self.scheduled.clear();
        self.active.iter_mut().for_each(|active| active.until = Duration::ZERO);
        for node in self.nodes.values_mut() {
            node.down_until = Duration::ZERO;
            node.crash.iter_mut().for_each(|crash| crash.downtime = Duration::ZERO);
        }
    }

    /// Returns whether every node runs, and no fault is left.
    pub fn is_calm(&self, cluster: &Cluster) -> bool {
        let is_up = |(&id, node): (&u8, &Node)| cluster.is_running(id) && !node.is_stopping && node.crash.is_none();
        self.active.is_empty() && self.nodes.iter().all(is_up)
    }

    pub fn has_flipped_bits(&self, node: u8) -> bool {
        !self.nodes[&node].damaged_folders.is_empty()
    }

    pub fn step(&mut self, cluster: &mut Cluster, history: &History) {
        let now = cluster.elapsed();
        for active in Vec::from_iter(self.active.extract_if(.., |active| active.until <= now)) {
            self.end(active, cluster);
        }
        while let Some(fault) = self.scheduled.pop_front_if(|fault| fault.at <= now) {
            info!("FAULT {fault}");
            let mut random = Rng::with_seed(fault.seed);
            fault.nodes.iter().for_each(|&node| self.begin(&fault, node, random.fork(), cluster));
        }
        for id in Vec::from_iter(self.nodes.keys().copied()) {
            self.supervise(id, cluster, history);
            history.note_clock_skew(cluster.wall_clock_skew(id));
        }
        let nodes = &self.nodes;
        self.budget.release(|id, loss| {
            let is_later_process = nodes[&id].started_at >= loss && nodes[&id].crash.is_none();
            is_later_process && cluster.is_running(id) && history.was_whole_after(id, nodes[&id].started_at)
        });
    }

    fn begin(&mut self, fault: &Fault, id: u8, mut random: Rng, cluster: &mut Cluster) {
        let now = cluster.elapsed();
        let until = now + fault.duration;
        let node = self.nodes.get_mut(&id).expect("the node exists");
        let mut older_files = Files::new();
        match fault.kind {
            FaultKind::Crash(how, point) => {
                let deadline = if point.is_some() { now.max(node.down_until) + CRASH_POINT_WAIT } else { now };
                node.crash.get_or_insert(PendingCrash { how, point, deadline, downtime: fault.duration, random });
                return;
            }
            FaultKind::Stop if cluster.is_running(id) => {
                cluster.begin_stop(id);
                node.is_stopping = true;
                node.down_until = until;
                return;
            }
            FaultKind::FlipBit if self.budget.spend(id, Loss::Latent, now) => {
                let folder = |path: &Path| path.parent().expect("a file is in a folder").to_owned();
                let is_spared = |path: &Path| node.damaged_folders.contains(&folder(path));
                if let Some((path, byte)) = disk_damage::flip_bit(cluster.simulated_disk(id), &mut random, is_spared) {
                    info!("node {id} has a flipped bit in byte {byte} of {}", path.display());
                    node.damaged_folders.insert(folder(&path));
                }
                return;
            }
            FaultKind::Stop | FaultKind::FlipBit => return,
            FaultKind::Reset(ref peers) => {
                let is_between = |one, other| one == ip(id) && peers.iter().any(|&peer| ip(peer) == other);
                let is_chosen = |[one, other]: [IpAddr; 2]| is_between(one, other) || is_between(other, one);
                return cluster.network().reset(|ips| is_chosen(ips) && random.u8(..4) != 0);
            }
            FaultKind::Freeze => cluster.set_frozen(id, true),
            FaultKind::Restore(_) => older_files = disk_damage::files(cluster.simulated_disk(id)),
            FaultKind::FailCalls(call, error, share) => {
                let loss = match call {
                    Call::Sync if !self.flushes => Some(Loss::Unsynced),
                    Call::Read => Some(Loss::Reads),
                    _ => None,
                };
                if loss.is_some_and(|loss| !self.budget.spend(id, loss, until)) {
                    return;
                }
                cluster.simulated_disk(id).set_failures(Some(Failures { call, error, share, random: random.fork() }));
            }
            FaultKind::FillDisk(free) => cluster.simulated_disk(id).limit_free_space(Some(free)),
            FaultKind::SlowDisk(speed) => cluster.set_disk_speed(id, speed),
            FaultKind::Links(link_fault, direction, ref peers) => {
                links(id, direction, peers).for_each(|(from, to)| cluster.network().add_fault(from, to, link_fault));
            }
            FaultKind::ShiftClock(millis) => cluster.shift_wall_clock(id, millis),
            FaultKind::DriftClock(percent) => cluster.set_clock_drift(id, percent),
        }
        self.active.push(Active { node: id, until, kind: fault.kind.clone(), random, older_files });
    }

    fn end(&mut self, Active { node: id, kind, mut random, older_files, .. }: Active, cluster: &mut Cluster) {
        info!("node {id} is rid of {kind:?}");
        let node = self.nodes.get_mut(&id).expect("the node exists");
        match kind {
            FaultKind::Freeze => cluster.set_frozen(id, false),
            FaultKind::Restore(part) => {
                let loss = if part == Part::Store { Loss::Store } else { Loss::Logs };
                if !self.budget.spend(id, loss, cluster.elapsed()) {
                    return;
                }
                info!("node {id} is killed, and gets older files back");
                if cluster.is_running(id) {
                    cluster.kill(id);
                }
                let disk = disk_damage::restore(cluster.simulated_disk(id), older_files, part, node.is_controller);
                cluster.replace_disk(id, disk);
            }
            FaultKind::FailCalls(..) => {
                cluster.simulated_disk(id).set_failures(None);
                if cluster.is_running(id) && random.bool() {
                    cluster.begin_stop(id);
                    node.is_stopping = true;
                } else if cluster.is_running(id) {
                    cluster.kill(id);
                }
            }
            FaultKind::FillDisk(_) => cluster.simulated_disk(id).limit_free_space(None),
            FaultKind::SlowDisk(_) => cluster.set_disk_speed(id, DiskSpeed::Normal),
            FaultKind::Links(link_fault, direction, peers) => {
                links(id, direction, &peers)
                    .for_each(|(from, to)| cluster.network().remove_fault(from, to, link_fault));
            }
            FaultKind::ShiftClock(millis) => cluster.shift_wall_clock(id, -millis),
            FaultKind::DriftClock(_) => cluster.set_clock_drift(id, 0),
            FaultKind::Crash(..) | FaultKind::Stop | FaultKind::FlipBit | FaultKind::Reset(_) => {}
        }
    }

    fn supervise(&mut self, id: u8, cluster: &mut Cluster, history: &History) {
        let now = cluster.elapsed();
        let node = self.nodes.get_mut(&id).expect("the node exists");
        if let Some(outcome) = cluster.take_outcome(id) {
            info!("node {id} has ended with {outcome:?}");
            if let Err(error) = outcome {
                node.down_until = node.down_until.max(now + RESTART_DELAY);
                if !node.has_had_disk_errors {
                    history.fail(Violation::new("a node ended by itself", format!("node {id}: {error}")));
                }
            }
        }
        if let Some(crash) = node.crash.take_if(|crash| crash.deadline <= now || cluster.has_halted(id)) {
            node.down_until = node.down_until.max(now + crash.downtime);
            if crash.how == Crash::Wipe {
                // Without `controller.synced`, putting an older store back is how an operator accepts it.
                self.active.retain(|it| it.node != id || !matches!(it.kind, FaultKind::Restore(Part::Store)));
            }
            apply_crash(id, crash, &mut self.budget, self.flushes, cluster);
        }
        if !cluster.is_running(id) && node.down_until <= now {
            info!("node {id} starts");
            cluster.start_node(id);
            node.started_at = now;
            node.is_stopping = false;
            node.has_had_disk_errors = false;
        }
        if cluster.is_running(id)
            && let Some((call, calls_left)) = node.crash.as_mut().and_then(|crash| crash.point.take())
        {
            cluster.set_crash_point(id, call, calls_left);
        }
        let fails_calls = |active: &Active| matches!(active.kind, FaultKind::FailCalls(..) | FaultKind::FillDisk(_));
        node.has_had_disk_errors |= self.active.iter().any(|active| active.node == id && fails_calls(active));
    }
}

/// A crash whose loss the run does not allow becomes a kill.
fn apply_crash(id: u8, mut crash: PendingCrash, budget: &mut LossBudget, flushes: bool, cluster: &mut Cluster) {
    let now = cluster.elapsed();
    let how = match crash.how {
        Crash::PowerCut if flushes || budget.spend(id, Loss::Unsynced, now) => Crash::PowerCut,
        Crash::Wipe if budget.spend(id, Loss::Disk, now) => Crash::Wipe,
        _ => Crash::Kill,
    };
    if how == Crash::PowerCut {
        cluster.network().power_off(ip(id));
    }
    if cluster.has_halted(id) {
        info!("node {id} has reached its crash point");
    }
    if cluster.is_running(id) {
        cluster.kill(id);
    }
    match how {
        Crash::Kill => info!("node {id} is killed"),
        Crash::PowerCut => {
            info!("node {id} loses power");
            cluster.replace_disk(id, cluster.simulated_disk(id).after_torn_power_loss(&mut crash.random));
        }
        Crash::Wipe => {
            info!("node {id} is wiped");
            cluster.replace_disk(id, new_disk());
        }
    }
}

fn links(node: u8, direction: Direction, peers: &[u8]) -> impl Iterator<Item = (IpAddr, IpAddr)> {
    peers.iter().flat_map(move |&peer| {
        let to = (direction != Direction::From).then_some((ip(node), ip(peer)));
        let from = (direction != Direction::To).then_some((ip(peer), ip(node)));
        to.into_iter().chain(from)
    })
}
