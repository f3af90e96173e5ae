//! Draws the rounds of faults. This module does no I/O.

use std::iter::repeat_n;
use std::time::Duration;

use fastrand::Rng;
use highwater_client::consumer::GroupProtocol;

use super::change::Change;
use super::{Chaos, TOPIC, Workload};
use crate::Role;
use crate::checker::{coordinator_targets, copy_topic};
use crate::client_relay::CHECKER_CLIENT_ID;
use crate::node_ids::NodeIds;

/// The kinds of fault that a run can draw.
pub const KINDS: [&str; 24] = [
    "kill",
    "stop",
    "pause",
    "isolate",
    "cut",
    "slow",
    "power-cut",
    "wipe",
    "corrupt",
    "restart",
    "disk-full",
    "disk-slow",
    "disk-hang",
    "disk-error",
    "lose-reply",
    "fail",
    "delay",
    "late",
    "on",
    "cut-client",
    "cut-one-way",
    "replace-broker",
    "replace-controller",
    "rebalance",
];
const COORDINATOR_ERRORS: &[&str] = &["COORDINATOR_LOAD_IN_PROGRESS", "NOT_COORDINATOR"];
/// The APIs that a request fault can draw: each with its weight, and with errors after which a client tries again. Only
/// a user's program sends OffsetCommit.
const REQUESTS: [(&str, usize, &[&str]); 4] = [
    ("produce", 5, &["NOT_LEADER_OR_FOLLOWER", "NOT_ENOUGH_REPLICAS", "REQUEST_TIMED_OUT"]),
    ("fetch", 2, &["NOT_LEADER_OR_FOLLOWER", "FENCED_LEADER_EPOCH"]),
    ("metadata", 1, &["LEADER_NOT_AVAILABLE"]),
    ("offset-commit", 1, COORDINATOR_ERRORS),
];
const TRANSACTION_REQUESTS: [(&str, usize, &[&str]); 4] = [
    ("end-txn", 4, COORDINATOR_ERRORS),
    ("txn-offset-commit", 2, COORDINATOR_ERRORS),
    ("add-partitions-to-txn", 1, COORDINATOR_ERRORS),
    ("init-producer-id", 1, COORDINATOR_ERRORS),
];

#[derive(Debug, PartialEq)]
pub(super) struct Round {
    /// Each fault, and the pause after it.
    pub faults: Vec<(String, Duration)>,
    /// What an operator does meanwhile.
    pub change: Option<Change>,
    pub loses_data: bool,
    /// Whether the faults then stay for as long as a partition that could be served takes no writes.
    pub awaits_writes: bool,
    /// Whether the cluster gets to recover fully before the next round.
    pub recovers: bool,
    pub rest: Duration,
}

/// The nodes that a round can draw.
pub(super) struct Pool {
    pub ids: NodeIds,
    pub brokers: Vec<i32>,
    pub controllers: Vec<i32>,
    pub racks: Vec<String>,
}

impl Pool {
    pub fn new(ids: &NodeIds, racks: Vec<String>) -> Self {
        let [brokers, controllers] = [Role::Broker, Role::Controller].map(|role| ids.with_role(role).collect());
        Self { ids: ids.clone(), brokers, controllers, racks }
    }
}

impl Round {
    pub fn breaks_a_disk(&self) -> bool {
        self.faults.iter().any(|(fault, _)| fault.starts_with("disk-"))
    }
}

impl Chaos {
    pub(super) fn draw(&self, pool: &Pool, random: &mut Rng) -> Round {
        let millis = |random: &mut Rng, range| Duration::from_millis(random.u64(range));
        let mut faults = Vec::new();
        let mut change = None;
        let mut loses_data = false;
        let count = [1, 1, 2, 2, 3][random.usize(..5)];
        for index in 0..count {
            let mut kind = self.kinds[random.usize(..self.kinds.len())].as_str();
            if Change::KINDS.contains(&kind) {
                change = change.or_else(|| Change::draw(kind, &pool.ids, random));
                // A change is mostly tried by the faults that come with it.
                kind = ["kill", "kill", "pause", "isolate"][random.usize(..4)];
            }
            let mut target = self.draw_target(pool, index == 0, random);
            if kind == "corrupt" {
                let can_lose = pool.brokers.len() >= 2 && !loses_data;
                if can_lose {
                    loses_data = true;
                    target = self.draw_replica(pool, index == 0, random);
                } else {
                    kind = "kill";
                }
            } else if matches!(kind, "power-cut" | "wipe") {
                let is_controller =
                    target == "controller" || pool.controllers.iter().any(|id| id.to_string() == target);
                let can_lose = if is_controller { pool.controllers.len() >= 3 } else { pool.brokers.len() >= 2 };
                kind = if can_lose && !std::mem::replace(&mut loses_data, true) { kind } else { "kill" };
            } else if kind == "disk-error" {
                // A failed fsync may lose data, and a controller exits on one.
                if pool.brokers.len() >= 2 && !std::mem::replace(&mut loses_data, true) {
                    target = pool.brokers[random.usize(..pool.brokers.len())].to_string();
                } else {
                    kind = "disk-full";
                }
            } else if kind == "kill" && random.u8(..6) == 0 {
                target = ["brokers", "controllers", "all"][random.usize(..3)].to_owned();
            }
            let takes_one_node = matches!(kind, "corrupt" | "power-cut" | "wipe" | "disk-error");
            if !takes_one_node && !pool.racks.is_empty() && random.u8(..6) == 0 {
                target = format!("rack:{}", pool.racks[random.usize(..pool.racks.len())]);
            }
            let mut fault = match kind {
                "lose-reply" | "fail" | "delay" | "late" | "on" => {
                    draw_request_fault(kind, &target, self.workload, random)
                }
                "cut-client" => draw_client_fault(pool, random),
                "cut-one-way" => draw_one_way_cut(&target, random),
                _ => format!("{kind} {target}"),
            };
            if matches!(kind, "cut" | "slow") {
                let ends = [self.draw_target(pool, false, random), "brokers".into(), "controllers".into()];
                let other = &ends[random.usize(..3)];
                fault = if random.bool() { format!("{fault} {other}") } else { format!("{kind} {other} {target}") };
                fault += if random.u8(..3) == 0 { " --one-way" } else { "" };
            }
            if matches!(kind, "slow" | "disk-slow") {
                fault += &format!(" --delay {}ms", random.u32(2..80) * 25);
            }
            // The longest pauses exceed the broker session timeout and the replica lag limit.
            faults.push((fault, if index + 1 == count { millis(random, 200..7000) } else { millis(random, 0..1200) }));
        }
        // A node exits if its disk fails while it starts, so such a round starts it only after the heal.
        if faults.iter().any(|(fault, _)| fault.starts_with("disk-full") || fault.starts_with("disk-error")) {
            for (fault, _) in &mut faults {
                if let Some(target) = fault.strip_prefix("restart ") {
                    *fault = format!("stop {target}");
                }
            }
        }
        if let Some(change) = &change {
            change.adapt(&mut faults, random);
        }
        let recovers = random.u8(..3) > 0 || change.is_some();
        let rest = millis(random, 100..1200);
        Round { faults, change, loses_data, awaits_writes: random.u8(..3) > 0, recovers, rest }
    }

    /// Draws a broker and a partition. Leaders are favoured, because their damage could reach a consumer.
    fn draw_replica(&self, pool: &Pool, by_role: bool, random: &mut Rng) -> String {
        let partition = self.draw_partition(random);
        if by_role && random.u8(..3) > 0 {
            return format!("leader:{partition}");
        }
        format!("{} {partition}", pool.brokers[random.usize(..pool.brokers.len())])
    }

    /// Draws a target. After a round's first fault, a role may have no holder for the rest of the round.
    fn draw_target(&self, pool: &Pool, by_role: bool, random: &mut Rng) -> String {
        if by_role && self.has_transactions() && random.u8(..3) == 0 {
            return random.choice(coordinator_targets(TOPIC)).expect("the checker has clients");
        }
        let any = |ids: &[i32], random: &mut Rng| ids[random.usize(..ids.len())].to_string();
        match (random.u8(..10), by_role) {
            (0..5, true) => format!("leader:{}", self.draw_partition(random)),
            (7..9, true) => "controller".to_owned(),
            (0..7, _) => any(&pool.brokers, random),
            _ => any(&pool.controllers, random),
        }
    }

    fn draw_partition(&self, random: &mut Rng) -> String {
        let topic = if self.has_transactions() && random.u8(..3) == 0 { &copy_topic(TOPIC) } else { TOPIC };
        format!("{topic}/{}", random.i32(0..self.partitions))
    }

    fn has_transactions(&self) -> bool {
        matches!(self.workload, Workload::Transactions(..))
    }
}

fn draw_request_fault(kind: &str, target: &str, workload: Workload, random: &mut Rng) -> String {
    let mut requests = REQUESTS.to_vec();
    if let Workload::Transactions(_, protocol) = workload {
        let heartbeat = if protocol == GroupProtocol::Classic { "heartbeat" } else { "consumer-group-heartbeat" };
        requests.extend(TRANSACTION_REQUESTS);
        requests.push((heartbeat, 2, COORDINATOR_ERRORS));
    }
    let weighted: Vec<_> = requests.iter().flat_map(|&(api, weight, errors)| repeat_n((api, errors), weight)).collect();
    let (api, errors) = weighted[random.usize(..weighted.len())];
    let count = random.u8(1..=5);
    match kind {
        "on" => format!("on {api} {} kill {target}", if random.bool() { "--before" } else { "--after" }),
        "fail" => format!("fail {api} {} --count {count}", errors[random.usize(..errors.len())]),
        "lose-reply" => format!("lose-reply {api} --count {count}"),
        // The longest delays exceed the checker's request timeout.
        _ => format!("{kind} {api} --delay {}ms --count {count}", random.u32(1..=40) * 100),
    }
}

/// Draws a node that cannot hear, or cannot be heard by, the brokers, the controllers or both.
fn draw_one_way_cut(target: &str, random: &mut Rng) -> String {
    let others = ["brokers", "controllers", "all"][random.usize(..3)];
    let (from, to) = if random.u8(..3) > 0 { (others, target) } else { (target, others) };
    format!("cut {from} {to} --one-way")
}

fn draw_client_fault(pool: &Pool, random: &mut Rng) -> String {
    let broker = pool.brokers[random.usize(..pool.brokers.len())];
    match random.u8(..4) {
        0 => format!("isolate client:{CHECKER_CLIENT_ID}"),
        1 => format!("cut client:{CHECKER_CLIENT_ID} {broker}"),
        2 => format!("cut {broker} client:{CHECKER_CLIENT_ID} --one-way"),
        _ => format!("slow client:{CHECKER_CLIENT_ID} brokers --delay {}ms", random.u32(2..80) * 25),
    }
}

#[cfg(test)]
mod tests {
    use highwater_client::IsolationLevel;
    use highwater_client::producer::Acks;

    use super::*;
    use crate::fault::Fault;

    fn rounds(seed: u64, brokers: usize, controllers: usize) -> Vec<Round> {
        rounds_of(Workload::Writes(Acks::All), seed, brokers, controllers)
    }

    fn rounds_of(workload: Workload, seed: u64, brokers: usize, controllers: usize) -> Vec<Round> {
        let chaos = Chaos { seed, kinds: KINDS.map(str::to_owned).to_vec(), partitions: 3, workload, rate: 1 };
        let racks = vec!["east".to_owned()];
        let pool = Pool::new(&NodeIds::new(brokers, controllers), racks);
        let mut random = Rng::with_seed(seed);
        (0..500).map(|_| chaos.draw(&pool, &mut random)).collect()
    }

    fn losses(round: &Round) -> usize {
        round
            .faults
            .iter()
            .filter(|(fault, _)| {
                ["wipe", "power-cut", "corrupt", "disk-error"].iter().any(|kind| fault.starts_with(kind))
            })
            .count()
    }

    #[test]
    fn a_seed_fixes_the_rounds() {
        assert!(rounds(1, 3, 3) == rounds(1, 3, 3) && rounds(1, 3, 3) != rounds(2, 3, 3));
    }

    #[test]
    fn every_kind_is_drawn_and_well_formed() {
        let faults: Vec<_> = rounds(3, 3, 3).into_iter().flat_map(|round| round.faults).map(|(text, _)| text).collect();
        let is_of = |kind, fault: &str| match kind {
            "cut-client" => fault.contains("client:"),
            "cut-one-way" => fault.starts_with("cut all ") && fault.ends_with(" --one-way"),
            _ => fault.starts_with(kind),
        };
        assert!(faults.iter().any(|fault| fault == "kill rack:east"));
        assert!(
            KINDS
                .iter()
                .filter(|kind| !Change::KINDS.contains(kind))
                .all(|kind| faults.iter().any(|fault| is_of(*kind, fault)))
        );
        faults.iter().for_each(|fault| drop(Fault::parse(&fault.split(' ').collect::<Vec<_>>()).unwrap()));
    }

    #[test]
    fn only_a_run_with_transactions_aims_at_their_coordinators_and_at_the_copy() {
        let with = rounds_of(Workload::Transactions(IsolationLevel::ReadCommitted, GroupProtocol::Consumer), 5, 3, 3);
        assert!(with.iter().all(|round| losses(round) == usize::from(round.loses_data)));
        let faults = |rounds: Vec<Round>| Vec::from_iter(rounds.into_iter().flat_map(|it| it.faults).map(|it| it.0));
        let with = faults(with);
        let without = faults(rounds(5, 3, 3));
        with.iter().for_each(|fault| drop(Fault::parse(&fault.split(' ').collect::<Vec<_>>()).unwrap()));
        for target in coordinator_targets(TOPIC).into_iter().chain(["leader:chaos-copy/0".to_owned()]) {
            let is_hit = |fault: &String| fault.split(' ').any(|word| word == target);
            assert!(with.iter().any(is_hit) && !without.iter().any(is_hit), "{target}");
        }
    }

    #[test]
    fn a_change_adds_a_node_before_it_removes_one_and_never_takes_the_only_address() {
        let changes = |brokers| Vec::from_iter(rounds(6, brokers, 3).into_iter().filter_map(|round| round.change));
        let steps = Vec::from_iter(changes(3).iter().map(|change| change.steps.join(", ")));
        for expected in ["add controller, remove 101", "add broker, remove 2", "add broker, rebalance, remove 4"] {
            assert!(steps.iter().any(|steps| steps == expected), "{expected}");
        }
        assert!(changes(1).iter().all(|change| change.steps[0] == "add controller"));
    }

    #[test]
    fn no_round_loses_more_than_the_cluster_can_spare() {
        assert!(rounds(4, 3, 3).iter().all(|round| losses(round) == usize::from(round.loses_data)));
        let takes_a_rack = |fault: &str| fault.starts_with("wipe rack:") || fault.starts_with("power-cut rack:");
        assert!(!rounds(4, 3, 3).iter().flat_map(|round| &round.faults).any(|(fault, _)| takes_a_rack(fault)));
        assert!(rounds(4, 1, 1).iter().all(|round| losses(round) == 0));
    }
}
