//! Injects random faults while the checker runs, within what the cluster promises to survive.
//!
//! A round applies up to three faults, waits for a while, and then heals them all. At most one node in a round loses or
//! damages data, and only while every replica is complete and intact. The seed determines the rounds, but not the
//! nodes' timing.

use std::iter::repeat_n;
use std::pin::{Pin, pin};
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{FusedFuture, FutureExt, LocalBoxFuture, join_all};
use highwater_client::admin::NewTopic;
use highwater_client::producer::Acks;
use highwater_client::{IsolationLevel, TopicPartition};
use highwater_metadata::display::Count;
use highwater_metadata::query::{Answer, HealthCounts, OverviewQuery, Query};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use crate::checker::{coordinator_targets, copy_topic};
use crate::client_relay::{Action, CHECKER_CLIENT_ID};
use crate::fault::{Fault, has_damage, replica_directory};
use crate::{Applied, Cluster, Error, Node, Role, probe};

/// The kinds of fault that a run can draw.
pub const KINDS: [&str; 20] = [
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
const TOPIC: &str = "chaos";
/// Segments are small, so that faults also hit rolls and checkpoints.
const SEGMENT_BYTES: u32 = 256 << 10;
/// How many transactions each writer must commit once the faults have ended.
const FINAL_COMMITS: usize = 3;
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Debug)]
pub struct Chaos {
    pub seed: u64,
    /// Some of [`KINDS`], and at least one.
    pub kinds: Vec<String>,
    pub partitions: i32,
    pub workload: Workload,
    pub rate: u32,
}

/// Which checker runs under the faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    Writes(Acks),
    Transactions(IsolationLevel),
}

/// The verdict of either checker.
#[derive(Clone, Debug)]
pub struct Report {
    pub text: String,
    pub is_clean: bool,
}

#[derive(Debug, PartialEq)]
struct Round {
    /// Each fault, and the pause after it.
    faults: Vec<(String, Duration)>,
    loses_data: bool,
    /// Whether the cluster gets to recover fully before the next round.
    recovers: bool,
    rest: Duration,
}

/// The nodes that a round can draw.
struct Pool {
    brokers: Vec<i32>,
    controllers: Vec<i32>,
}

impl Chaos {
    /// Applies faults until `end`, then heals the cluster and returns the checker's verdict. `report` is called for each
    /// step.
    pub fn run<'a>(
        &'a self,
        cluster: &'a Cluster,
        end: LocalBoxFuture<'a, ()>,
        report: &'a mut dyn FnMut(&str),
    ) -> LocalBoxFuture<'a, Result<Report, Error>> {
        Box::pin(async move {
            self.create_topic(cluster, TOPIC).await?;
            match self.workload {
                Workload::Writes(acks) => {
                    let checker = cluster.checker(TOPIC).acks(acks).rate(self.rate).start().await?;
                    self.apply_faults(cluster, end, report).await?;
                    checker.wait_for(self.partitions as usize).await?;
                    let verdict = checker.finish().await?;
                    Ok(Report { text: verdict.to_string(), is_clean: verdict.is_clean() })
                }
                Workload::Transactions(isolation) => {
                    self.create_topic(cluster, &copy_topic(TOPIC)).await?;
                    let checker =
                        cluster.transaction_checker(TOPIC).isolation(isolation).rate(self.rate).start().await?;
                    self.apply_faults(cluster, end, report).await?;
                    checker.wait_for_writers(FINAL_COMMITS).await?;
                    let verdict = checker.finish().await?;
                    Ok(Report { text: verdict.to_string(), is_clean: verdict.is_clean() })
                }
            }
        })
    }

    async fn create_topic(&self, cluster: &Cluster, name: &str) -> Result<(), Error> {
        let topic = NewTopic::new(name).partitions(self.partitions).setting("segment.bytes", SEGMENT_BYTES.to_string());
        cluster.ensure_topic(name, &topic).await.map(drop)
    }

    /// Applies rounds of faults until `end`, and then waits until the cluster has recovered.
    async fn apply_faults(
        &self,
        cluster: &Cluster,
        end: LocalBoxFuture<'_, ()>,
        report: &mut dyn FnMut(&str),
    ) -> Result<(), Error> {
        let ids = |role| cluster.with_role(role).map(Node::id).collect();
        let pool = Pool { brokers: ids(Role::Broker), controllers: ids(Role::Controller) };
        cluster.relays().faults.hit_checker();
        let mut random = Rng::with_seed(self.seed);
        let mut end = pin!(end.fuse());
        // These are the replicas that were damaged and have not been repaired yet.
        let mut damaged = Vec::new();
        while !end.is_terminated() {
            let round = self.draw(&pool, &mut random);
            // A node that is still starting would exit on a broken disk.
            if round.loses_data || breaks_a_disk(&round.faults) {
                recover(cluster, &mut damaged).await?;
            }
            let mut armed = Vec::new();
            let mut failed_disks = Vec::new();
            for (fault, pause) in &round.faults {
                match cluster.fault(fault).await {
                    Ok(applied) => {
                        report(&format!("{fault}: {applied}"));
                        damaged.extend(damaged_replicas(fault, &applied));
                        armed.extend(applied.armed().cloned());
                        if fault.starts_with("disk-error") {
                            failed_disks.extend_from_slice(applied.nodes());
                        }
                    }
                    // An earlier fault of this round has taken its target.
                    Err(Error::NotRunning(_) | Error::Invalid(_) | Error::Unavailable(_)) => continue,
                    Err(error) => return Err(error),
                }
                if !wait_under_faults(cluster, *pause, end.as_mut()).await? {
                    break;
                }
            }
            cluster.fault("heal").await?;
            cluster.fault("resume all").await?;
            for fault in armed {
                if matches!(fault.rule().action, Action::Hold(..)) {
                    // A kill that is under way must not come after the start.
                    fault.finished().await;
                }
                report(&format!("{fault}: fired {}", Count(fault.times_fired() as i64, "time")));
            }
            cluster.fault("start all").await?;
            report("healed every link and disk, and resumed or started every node");
            // A replica stays out after a write error, until its broker restarts.
            for id in failed_disks {
                report(&cluster.fault(&format!("restart {id}")).await?.to_string());
            }
            if round.recovers {
                recover(cluster, &mut damaged).await?;
            }
            wait_under_faults(cluster, round.rest, end.as_mut()).await?;
        }
        recover(cluster, &mut damaged).await
    }

    fn draw(&self, pool: &Pool, random: &mut Rng) -> Round {
        let millis = |random: &mut Rng, range| Duration::from_millis(random.u64(range));
        let mut faults = Vec::new();
        let mut loses_data = false;
        let count = [1, 1, 2, 2, 3][random.usize(..5)];
        for index in 0..count {
            let mut kind = self.kinds[random.usize(..self.kinds.len())].as_str();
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
            let mut fault = match kind {
                "lose-reply" | "fail" | "delay" | "late" | "on" => {
                    draw_request_fault(kind, &target, self.has_transactions(), random)
                }
                "cut-client" => draw_client_fault(pool, random),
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
        // A node can neither stop cleanly nor start on a broken disk.
        if breaks_a_disk(&faults) {
            for (fault, _) in &mut faults {
                if let Some(("stop" | "restart", target)) = fault.split_once(' ') {
                    *fault = format!("kill {target}");
                }
            }
        }
        Round { faults, loses_data, recovers: random.u8(..3) > 0, rest: millis(random, 100..1200) }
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
        matches!(self.workload, Workload::Transactions(_))
    }
}

fn draw_request_fault(kind: &str, target: &str, has_transactions: bool, random: &mut Rng) -> String {
    let requests = REQUESTS.iter().chain(TRANSACTION_REQUESTS.iter().filter(|_| has_transactions));
    let weighted: Vec<_> = requests.flat_map(|&(api, weight, errors)| repeat_n((api, errors), weight)).collect();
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

fn draw_client_fault(pool: &Pool, random: &mut Rng) -> String {
    let broker = pool.brokers[random.usize(..pool.brokers.len())];
    match random.u8(..4) {
        0 => format!("isolate client:{CHECKER_CLIENT_ID}"),
        1 => format!("cut client:{CHECKER_CLIENT_ID} {broker}"),
        2 => format!("cut {broker} client:{CHECKER_CLIENT_ID} --one-way"),
        _ => format!("slow client:{CHECKER_CLIENT_ID} brokers --delay {}ms", random.u32(2..80) * 25),
    }
}

fn breaks_a_disk(faults: &[(String, Duration)]) -> bool {
    faults.iter().any(|(fault, _)| fault.starts_with("disk-"))
}

fn damaged_replicas(fault: &str, applied: &Applied) -> Vec<(i32, TopicPartition)> {
    match Fault::parse(&fault.split(' ').collect::<Vec<_>>()) {
        Ok(Fault::Corrupt(_, partition)) => applied.nodes().iter().map(|&id| (id, partition.clone())).collect(),
        _ => Vec::new(),
    }
}

/// Waits while the faults are in effect. Returns false once the run is to end. A node that exits by itself is an error.
async fn wait_under_faults(
    cluster: &Cluster,
    time: Duration,
    end: Pin<&mut impl FusedFuture<Output = ()>>,
) -> Result<bool, Error> {
    if end.is_terminated() {
        return Ok(false);
    }
    tokio::select! {
        biased;
        exit = cluster.exited() => Err(Error::Exited(exit)),
        () = end => Ok(false),
        () = sleep(time) => Ok(true),
    }
}

/// Waits until every replica is repaired and in sync, and every controller has all that is committed.
async fn recover(cluster: &Cluster, damaged: &mut Vec<(i32, TopicPartition)>) -> Result<(), Error> {
    let deadline = Instant::now() + RECOVERY_TIMEOUT;
    while let Some(obstacle) = obstacle(cluster, damaged).await {
        if let Some(exit) = cluster.unexpected_exit() {
            return Err(Error::Exited(exit));
        }
        if Instant::now() > deadline {
            let waited = RECOVERY_TIMEOUT.as_secs();
            return Err(Error::Unavailable(format!("{waited} s after the last fault was healed, {obstacle}")));
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

async fn obstacle(cluster: &Cluster, damaged: &mut Vec<(i32, TopicPartition)>) -> Option<String> {
    // A replica stays in the ISR until its broker has found the damage, so only its files tell.
    while let Some((id, partition)) = damaged.last() {
        let directory = replica_directory(cluster.node(*id).expect("a fault has hit it"), partition);
        if !matches!(spawn_blocking(move || has_damage(&directory)).await, Ok(Ok(false))) {
            return Some(format!("broker {id} has not repaired {partition}"));
        }
        damaged.pop();
    }
    // Every broker is asked, since only one that has restarted is sure to know that it has.
    let ask = async |node: &Node| match probe::query(node.port(), Query::Overview(OverviewQuery::default())).await {
        Some(Ok(Answer::Overview(overview))) => {
            let healthy = HealthCounts { partitions: overview.tally.partitions, ..HealthCounts::default() };
            (overview.tally != healthy).then(|| format!("broker {} knows of replicas that are not in sync", node.id()))
        }
        _ => Some(format!("broker {} does not answer", node.id())),
    };
    let asking: Vec<_> = cluster.with_role(Role::Broker).map(ask).collect();
    if let Some(obstacle) = join_all(asking).await.into_iter().flatten().next() {
        return Some(obstacle);
    }
    let Some(quorum) = cluster.quorum().await else { return Some("no controller is active".to_owned()) };
    if let Some(voter) = quorum.current_voters.iter().find(|voter| voter.log_end_offset < quorum.high_watermark) {
        return Some(format!("controller {} is behind", voter.replica_id.0));
    }
    // The active controller still reports a wiped voter's old position, so each voter is asked directly.
    for node in cluster.with_role(Role::Controller) {
        let ready = timeout(probe::TIMEOUT, crate::http::send(&node.http_address(), "GET", "/health/ready", "")).await;
        if !matches!(ready, Ok(Ok((200, _)))) {
            return Some(format!("controller {} is not ready", node.id()));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounds(seed: u64, brokers: i32, controllers: i32) -> Vec<Round> {
        rounds_of(Workload::Writes(Acks::All), seed, brokers, controllers)
    }

    fn rounds_of(workload: Workload, seed: u64, brokers: i32, controllers: i32) -> Vec<Round> {
        let chaos = Chaos { seed, kinds: KINDS.map(str::to_owned).to_vec(), partitions: 3, workload, rate: 1 };
        let pool = Pool { brokers: (1..=brokers).collect(), controllers: (101..101 + controllers).collect() };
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
        let is_of = |kind, fault: &str| fault.starts_with(kind) || (kind == "cut-client" && fault.contains("client:"));
        assert!(KINDS.iter().all(|kind| faults.iter().any(|fault| is_of(*kind, fault))));
        faults.iter().for_each(|fault| drop(Fault::parse(&fault.split(' ').collect::<Vec<_>>()).unwrap()));
    }

    #[test]
    fn only_a_run_with_transactions_aims_at_their_coordinators_and_at_the_copy() {
        let with = rounds_of(Workload::Transactions(IsolationLevel::ReadCommitted), 5, 3, 3);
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
    fn no_round_loses_more_than_the_cluster_can_spare() {
        assert!(rounds(4, 3, 3).iter().all(|round| losses(round) == usize::from(round.loses_data)));
        assert!(rounds(4, 1, 1).iter().all(|round| losses(round) == 0));
    }
}
