//! Judges whether partitions take writes while a healthy majority could serve them. This module does no I/O.
//!
//! What could serve follows from the faults alone, and never from the cluster's own idea of its health.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use highwater_metadata::display::{Count, List, Seconds};

use crate::Role;
use crate::disk_fault::DiskFault;
use crate::network::{LinkFault, Links};
use crate::values::millis;

/// The time between two looks counts for at most this much. A longer one is a stall of the whole machine.
const LONGEST_STEP: Duration = Duration::from_millis(500);
/// A partition whose last write is no older than this is taking writes.
const RECENT: Duration = Duration::from_secs(1);
const NAMED_OUTAGES: usize = 10;

/// The state of the nodes and of the links between them.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Conditions {
    pub nodes: BTreeMap<i32, NodeCondition>,
    pub links: Links,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct NodeCondition {
    pub role: Role,
    /// Its process, unless it is down, paused or stopping.
    pub pid: Option<u32>,
    pub disk: Option<DiskFault>,
}

#[derive(Clone, Debug)]
pub(super) struct Placement {
    pub replicas: Vec<i32>,
    pub min_isr: usize,
}

/// The judgement so far. It displays as lines of a verdict.
#[derive(Debug)]
pub(super) struct Availability {
    limit: Duration,
    conditions: Conditions,
    /// How often the conditions have changed.
    generation: u64,
    now: Duration,
    /// The process of each node that has neither ended nor had trouble with its data since the cluster was whole.
    intact: BTreeMap<i32, u32>,
    partitions: Vec<Partition>,
    /// Whether replicas or voters are being changed, so that the faults do not tell who could serve.
    is_changing: bool,
    longest_wait: Duration,
    outages: Vec<Outage>,
}

#[derive(Debug)]
struct Partition {
    placement: Placement,
    /// The brokers that could serve it under the present conditions.
    servers: Option<Vec<i32>>,
    /// The time since its last write, or since the conditions changed.
    waited: Duration,
    has_written: bool,
    /// Its index among the outages, while it has one.
    outage: Option<usize>,
}

#[derive(Debug)]
struct Outage {
    partition: usize,
    began: Duration,
    length: Duration,
    servers: Vec<i32>,
    conditions: Conditions,
}

impl Availability {
    /// Begins with a cluster that is whole.
    pub fn new(placements: Vec<Placement>, conditions: Conditions, limit: Duration) -> Self {
        let partition = |placement| Partition {
            placement,
            servers: None,
            waited: Duration::ZERO,
            has_written: false,
            outage: None,
        };
        let mut availability = Self {
            limit,
            conditions,
            generation: 0,
            now: Duration::ZERO,
            intact: BTreeMap::new(),
            partitions: placements.into_iter().map(partition).collect(),
            is_changing: false,
            longest_wait: Duration::ZERO,
            outages: Vec::new(),
        };
        availability.handle_whole();
        availability.start_generation();
        availability
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn is_clean(&self) -> bool {
        self.outages.is_empty()
    }

    /// Returns whether a partition that could be served takes no writes, and still has time to.
    pub fn is_waiting(&self) -> bool {
        let mut open = self.partitions.iter().filter(|it| it.servers.is_some() && it.outage.is_none());
        open.any(|partition| !partition.has_written || partition.waited > RECENT)
    }

    /// Notes that every replica is in sync, and every controller up to date.
    pub fn handle_whole(&mut self) {
        self.intact = self.conditions.nodes.iter().filter_map(|(&id, node)| Some((id, node.pid?))).collect();
    }

    pub fn is_changing(&self) -> bool {
        self.is_changing
    }

    /// Notes that replicas or voters change from now on. Until [`Self::handle_placements`], only the time without any
    /// fault is judged.
    pub fn handle_change(&mut self) {
        self.is_changing = true;
        self.intact.clear();
    }

    /// Notes where the replicas are at the end of a change.
    pub fn handle_placements(&mut self, placements: Vec<Placement>) {
        self.partitions.iter_mut().zip(placements).for_each(|(partition, placement)| partition.placement = placement);
        self.is_changing = false;
    }

    pub fn handle_damage(&mut self, id: i32) {
        if self.intact.remove(&id).is_some() {
            self.start_generation();
        }
    }

    /// Notes an acknowledged write, which was sent in that generation.
    pub fn handle_write(&mut self, partition: usize, generation: u64) {
        if let Some(partition) = self.partitions.get_mut(partition).filter(|_| generation == self.generation) {
            partition.waited = Duration::ZERO;
            partition.has_written = true;
            partition.outage = None;
        }
    }

    pub fn handle_conditions(&mut self, conditions: Conditions, now: Duration) {
        let step = (now - self.now).min(LONGEST_STEP);
        self.now = now;
        if conditions != self.conditions {
            let has_write_errors =
                |id: &i32| matches!(conditions.nodes[id].disk, Some(DiskFault::Full | DiskFault::Error));
            self.intact.retain(|id, _| !has_write_errors(id));
            self.conditions = conditions;
            return self.start_generation();
        }
        for (index, partition) in self.partitions.iter_mut().enumerate() {
            let Some(servers) = &partition.servers else { continue };
            partition.waited += step;
            let length = partition.waited;
            self.longest_wait = self.longest_wait.max(length);
            match partition.outage {
                Some(outage) => self.outages[outage].length = length,
                None if length > self.limit => {
                    partition.outage = Some(self.outages.len());
                    let servers = servers.clone();
                    let conditions = conditions.clone();
                    self.outages.push(Outage { partition: index, began: now - length, length, servers, conditions });
                }
                None => {}
            }
        }
    }

    /// Each change gives the cluster its full time again.
    fn start_generation(&mut self) {
        self.generation += 1;
        for partition in &mut self.partitions {
            partition.servers = self.conditions.servers(&partition.placement, &self.intact);
            partition.waited = Duration::ZERO;
            partition.has_written = false;
            partition.outage = None;
        }
    }
}

impl Conditions {
    /// Returns replicas that could serve a partition. They and a majority of the controllers are healthy and intact,
    /// and all reach each other both ways.
    fn servers(&self, placement: &Placement, intact: &BTreeMap<i32, u32>) -> Option<Vec<i32>> {
        // A node that is only slow is rightly waited for.
        let has_slow_disk = self.nodes.values().any(|node| matches!(node.disk, Some(DiskFault::Slow(_))));
        if has_slow_disk || self.links.values().any(|&fault| fault != LinkFault::Cut) {
            return None;
        }
        let is_healthy = |node: &NodeCondition| node.pid.is_some() && node.disk.is_none();
        // After a crash, an election may have to hear from any other node. With no fault left, it can.
        if self.links.is_empty() && self.nodes.values().all(is_healthy) {
            return Some(placement.replicas.clone());
        }
        let is_usable =
            |id: &i32| self.nodes.get(id).is_some_and(|node| is_healthy(node) && node.pid == intact.get(id).copied());
        let controllers =
            Vec::from_iter(self.nodes.keys().copied().filter(|id| self.nodes[id].role == Role::Controller));
        // The minimum's number of replicas hold every committed record, and one of them must be among those chosen.
        let needed = placement.min_isr.max(placement.replicas.len() + 1 - placement.min_isr);
        let usable = |ids: &[i32]| Vec::from_iter(ids.iter().copied().filter(is_usable));
        let replicas = usable(&placement.replicas);
        let voters = usable(&controllers);
        self.find_connected(&voters, controllers.len() / 2 + 1, &[], &|quorum| {
            self.find_connected(&replicas, needed, quorum, &|all| Some(all[quorum.len()..].to_vec()))
        })
    }

    /// Adds `count` of the candidates to `chosen` in every way in which all reach each other, until `accept` gives a
    /// result.
    fn find_connected(
        &self,
        candidates: &[i32],
        count: usize,
        chosen: &[i32],
        accept: &dyn Fn(&[i32]) -> Option<Vec<i32>>,
    ) -> Option<Vec<i32>> {
        if count == 0 {
            return accept(chosen);
        }
        let is_cut = |a, b| self.links.contains_key(&(a, b)) || self.links.contains_key(&(b, a));
        let linked = Vec::from_iter(candidates.iter().copied().filter(|&a| chosen.iter().all(|&b| !is_cut(a, b))));
        (0..=linked.len().checked_sub(count)?).find_map(|index| {
            self.find_connected(&linked[index + 1..], count - 1, &[chosen, &[linked[index]]].concat(), accept)
        })
    }
}

impl fmt::Display for Conditions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut faults = BTreeSet::new();
        for (id, node) in &self.nodes {
            faults.extend(node.pid.is_none().then(|| format!("{id} down or paused")));
            faults.extend(node.disk.map(|fault| format!("disk-{} {id}", fault.kind())));
        }
        for (&(from, to), fault) in &self.links {
            let is_one_way = !self.links.contains_key(&(to, from));
            faults
                .extend((is_one_way || from < to).then(|| fault.text(&from.to_string(), &to.to_string(), is_one_way)));
        }
        if faults.is_empty() { f.write_str("no fault") } else { write!(f, "{}", List(&faults)) }
    }
}

impl fmt::Display for Availability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = |time| Seconds(millis(time));
        write!(
            f,
            "unwritable   {}; a partition that could be served waited for up to {}, and may for {}",
            Count(self.outages.len() as i64, "time"),
            seconds(self.longest_wait),
            seconds(self.limit)
        )?;
        for Outage { partition, began, length, servers, conditions } in self.outages.iter().take(NAMED_OUTAGES) {
            write!(
                f,
                "\n  partition {partition}, for {} from {} on, under {conditions}: brokers {} could have served it",
                seconds(*length),
                seconds(*began),
                List(servers)
            )?;
        }
        match self.outages.len().saturating_sub(NAMED_OUTAGES) {
            0 => Ok(()),
            more => write!(f, "\n  and {more} more"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_secs(12);
    const STEP: Duration = Duration::from_millis(100);

    fn whole() -> Conditions {
        let node = |id| {
            let role = if id > 100 { Role::Controller } else { Role::Broker };
            (id, NodeCondition { role, pid: Some(id as u32), disk: None })
        };
        Conditions { nodes: [1, 2, 3, 101, 102, 103].map(node).into(), links: Links::new() }
    }

    /// Each word is a fault: `1>2` cuts one direction, and otherwise a letter and an id name it.
    fn under(faults: &str) -> Conditions {
        let mut conditions = whole();
        for fault in faults.split_whitespace() {
            if let Some((from, to)) = fault.split_once('>') {
                conditions.links.insert((from.parse().unwrap(), to.parse().unwrap()), LinkFault::Cut);
                continue;
            }
            let node = conditions.nodes.get_mut(&fault[1..].parse().unwrap()).unwrap();
            match &fault[..1] {
                "k" => node.pid = None,
                "r" => node.pid = Some(9999),
                "h" => node.disk = Some(DiskFault::Hang),
                "f" => node.disk = Some(DiskFault::Full),
                _ => node.disk = Some(DiskFault::Slow(STEP)),
            }
        }
        conditions
    }

    fn start(min_isr: usize) -> Availability {
        Availability::new(vec![Placement { replicas: vec![1, 2, 3], min_isr }], whole(), LIMIT)
    }

    fn pass(availability: &mut Availability, faults: &str, time: Duration) {
        for _ in 0..time.div_duration_f64(STEP).round() as u32 {
            availability.handle_conditions(under(faults), availability.now + STEP);
        }
    }

    #[test]
    fn a_partition_could_be_served_by_enough_intact_replicas_that_reach_each_other_and_a_quorum() {
        for (min_isr, faults, expected) in [
            (2, "", Some(&[1, 2, 3][..])),
            (2, "r1 r2 r101", Some(&[1, 2, 3])),
            (2, "h1", Some(&[2, 3])),
            (2, "2>1 3>1", Some(&[2, 3])),
            (2, "k3 1>101 k102", None),
            (2, "k3 1>101", Some(&[1, 2])),
            (2, "k3 101>102 101>103", Some(&[1, 2])),
            (2, "h1 2>3", None),
            (2, "h1 r2", None),
            (2, "h1 s2", None),
            (2, "s101", None),
            (2, "k101 h102", None),
            (2, "k101 r102", None),
            (1, "k1", None),
            (3, "k1", None),
        ] {
            let mut availability = start(min_isr);
            pass(&mut availability, faults, STEP);
            assert_eq!(availability.partitions[0].servers.as_deref(), expected, "{faults}");
        }
    }

    #[test]
    fn a_node_with_trouble_in_its_data_counts_again_once_the_cluster_was_whole() {
        let troubles: [fn(&mut Availability); 2] = [|it| it.handle_damage(2), |it| pass(it, "f2", STEP)];
        for trouble in troubles {
            let mut availability = start(2);
            trouble(&mut availability);
            pass(&mut availability, "k1", 2 * LIMIT);
            assert!(availability.is_clean() && !availability.is_waiting());
            pass(&mut availability, "", STEP);
            availability.handle_whole();
            pass(&mut availability, "k1", 2 * LIMIT);
            assert!(!availability.is_clean());
        }
    }

    #[test]
    fn during_a_change_only_the_time_without_a_fault_is_judged() {
        let mut availability = start(2);
        availability.handle_change();
        pass(&mut availability, "h1", 2 * LIMIT);
        assert!(availability.is_clean());
        pass(&mut availability, "", 2 * LIMIT);
        assert!(!availability.is_clean());
    }

    #[test]
    fn only_a_write_under_the_present_faults_ends_the_wait() {
        let mut availability = start(2);
        let before = availability.generation();
        pass(&mut availability, "h1", LIMIT);
        availability.handle_write(0, availability.generation());
        assert!(!availability.is_waiting());
        pass(&mut availability, "h1", LIMIT);
        assert!(availability.is_clean() && availability.is_waiting());
        availability.handle_write(0, before);
        pass(&mut availability, "h1", Duration::from_secs(1));
        assert!(!availability.is_clean() && !availability.is_waiting());
        let line = "partition 0, for 13.0 s from 12.0 s on, under disk-hang 1: brokers 2, 3 could have served it";
        assert!(availability.to_string().ends_with(line), "{availability}");
    }

    #[test]
    fn neither_a_new_fault_nor_a_stall_of_the_machine_is_held_against_the_cluster() {
        let mut availability = start(2);
        pass(&mut availability, "h1", LIMIT);
        pass(&mut availability, "h1 k101", LIMIT / 2);
        availability.handle_conditions(under("h1 k101"), availability.now + 10 * LIMIT);
        assert!(availability.is_clean());
    }
}
