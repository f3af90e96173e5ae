//! A seeded simulation of one group with members of both protocols, through lost answers, refused writes and
//! failovers that cut the log at any uncommitted record.
//!
//! The checks use only what the members believe. No partition ever has two owners, an owner's commit is never fenced,
//! and once the faults end every partition gets an owner.

mod members;

use std::collections::BTreeSet;

use highwater_metadata::PartitionId;

use self::members::{Kind, Process};
use super::consumer_groups::{resize, topic_id};
use super::*;

const SEEDS: u64 = 150;
const STEPS: usize = 700;
const PROCESSES: usize = 5;

struct Simulation {
    rig: Rig,
    rng: fastrand::Rng,
    processes: Vec<Option<Process>>,
    /// The high watermark. The next coordinator has the log up to here, and any part of the rest.
    committed: usize,
    has_faults: bool,
    /// The chance, out of 10, that a new process speaks the classic protocol.
    classic_share: u8,
    coverage: Coverage,
}

/// How often the runs got to the cases that they are for.
#[derive(Debug, Default)]
struct Coverage {
    handovers: usize,
    conversions: usize,
    cuts: usize,
    last_owners: BTreeMap<PartitionId, usize>,
    last_type: &'static str,
}

#[test]
fn no_partition_ever_has_two_owners_and_every_group_converges() {
    let seeds = std::env::var("GROUP_SEEDS").map_or(SEEDS, |count| count.parse().unwrap());
    let mut coverage = Coverage::default();
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut simulation = Simulation::new(seed, coverage);
        (0..STEPS).for_each(|_| simulation.step());
        simulation.converge();
        coverage = simulation.coverage;
    }
    let Coverage { handovers, conversions, cuts, .. } = coverage;
    println!("{handovers} handovers, {conversions} conversions of groups with members, {cuts} cuts inside a batch");
    assert!([handovers, conversions, cuts].iter().all(|count| *count as u64 > seeds), "the runs have become too tame");
}

impl Simulation {
    fn new(seed: u64, coverage: Coverage) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut rig = consumer_groups::rig(&[]);
        rig.replicas = Replicas::Stalled;
        let classic_share = [0, 5, 7, 8][rng.usize(..4)];
        let coverage = Coverage { last_owners: BTreeMap::new(), last_type: "", ..coverage };
        let processes = (0..PROCESSES).map(|_| None).collect();
        Self { rig, rng, processes, committed: 0, has_faults: true, classic_share, coverage }
    }

    fn step(&mut self) {
        let slot = self.rng.usize(..PROCESSES);
        match self.rng.u16(..1000) {
            0..600 => self.run_process(slot),
            600..780 => self.commit_up_to(self.rig.log.len()),
            780..800 => {
                let end = self.rng.usize(self.committed..=self.rig.log.len());
                self.commit_up_to(end);
            }
            800..880 => {
                let millis = if self.rng.u8(..40) == 0 { self.rng.u64(..2 * SESSION) } else { self.rng.u64(..400) };
                self.pass(millis);
            }
            880..915 => self.restart(slot),
            915..930 => self.processes[slot].iter_mut().for_each(|process| process.resubscribe(&mut self.rng)),
            930..960 => self.commit_offset(slot),
            960..978 => self.fail_over(),
            978..982 => self.rig.replicas = Replicas::TooFew,
            982..995 => self.rig.replicas = Replicas::Stalled,
            _ => self.change_topics(),
        }
        self.check();
    }

    fn run_process(&mut self, slot: usize) {
        match &mut self.processes[slot] {
            Some(process) => process.step(&mut self.rig, &mut self.rng, self.has_faults),
            None if self.has_faults && self.rng.u8(..8) == 0 => self.restart(slot),
            None => {}
        }
    }

    /// Ends a process, with or without a word to the coordinator, and perhaps starts another.
    fn restart(&mut self, slot: usize) {
        if let Some(process) = self.processes[slot].take().filter(|_| self.rng.u8(..10) > 0) {
            process.close(&mut self.rig);
        }
        let kind = match self.rng.u8(..10) < self.classic_share {
            true if self.rng.bool() => Kind::Eager,
            true => Kind::Cooperative,
            false => Kind::Consumer,
        };
        let instance = (slot < 2).then(|| format!("instance-{slot}").into());
        self.processes[slot] = self.rng.bool().then(|| Process::new(kind, instance, &mut self.rng));
    }

    fn commit_up_to(&mut self, end: usize) {
        self.committed = end;
        self.rig.manager.handle_high_watermark(Offset(end as i64), at(self.rig.millis));
        self.rig.run();
    }

    fn pass(&mut self, millis: u64) {
        self.processes.iter_mut().flatten().for_each(|process| process.expire(self.rig.millis + millis));
        self.rig.pass(millis);
    }

    fn commit_offset(&mut self, slot: usize) {
        let Some(commit) = self.processes[slot].as_ref().and_then(|process| process.commit(&self.rig)) else { return };
        let request_id = self.rig.send(commit);
        assert!(!matches!(self.rig.replies.get(&request_id), Some(Err(StaleMemberEpoch | UnknownMemberId))));
    }

    /// The topics "a" and "b" only grow. "c" is deleted and created again.
    fn change_topics(&mut self) {
        let name = ["a", "b", "c"][self.rng.usize(..3)];
        match self.rig.image.topic_named(name).cloned() {
            Some(topic) if name == "c" => resize(&mut self.rig, name, topic.id, 0),
            Some(topic) => resize(&mut self.rig, name, topic.id, topic.partitions.len() + 1),
            None => resize(&mut self.rig, name, topic_id(self.rng.u128(10..)), 3),
        }
    }

    fn fail_over(&mut self) {
        let tail = records(&self.rig.log.split_off(self.committed));
        let kept = self.rng.usize(..=tail.len());
        self.coverage.cuts += usize::from(kept > 0 && kept < tail.len());
        let mut all = records(&std::mem::take(&mut self.rig.log));
        all.extend(tail.into_iter().take(kept));
        // Compaction leaves the latest record of each key, and in the end no tombstone.
        if self.rng.bool() {
            let latest: BTreeMap<_, _> = all.iter().enumerate().map(|(at, record)| (record.key.clone(), at)).collect();
            let mut places = 0..;
            all.retain(|record| places.next() == Some(latest[&record.key]) && record.value.is_some());
        }
        let mut batch = BatchBuilder::new();
        for StoredRecord { key, value, headers } in &all {
            let headers = headers.iter().map(|(name, value)| (&name[..], Some(&value[..])));
            batch.append(0, Some(key), value.as_deref(), headers);
        }
        self.rig.log.extend((!all.is_empty()).then(|| batch.finish_valid(Producer::NONE).stamp(0, 0)));
        self.committed = self.rig.log.len();
        self.processes.iter_mut().flatten().for_each(|process| process.lose_connection(&self.rig));
        self.rig.fail_over();
    }

    fn owners(&self) -> BTreeMap<PartitionId, usize> {
        let mut owners = BTreeMap::new();
        for (slot, process) in self.processes.iter().enumerate() {
            for partition in process.iter().flat_map(|process| &process.owned) {
                if let Some(other) = owners.insert(*partition, slot) {
                    panic!("{partition:?} has two owners:\n{:?}\n{process:?}", self.processes[other]);
                }
            }
        }
        owners
    }

    fn check(&mut self) {
        for (partition, slot) in self.owners() {
            let before = self.coverage.last_owners.insert(partition, slot);
            self.coverage.handovers += usize::from(before.is_some_and(|before| before != slot));
        }
        let listing = self.rig.manager.list().pop().filter(|listing| listing.state != "Empty");
        let group_type = listing.map_or("", |listing| listing.group_type);
        let before = std::mem::replace(&mut self.coverage.last_type, group_type);
        self.coverage.conversions += usize::from(before != group_type && !before.is_empty() && !group_type.is_empty());

        let counted = self.rig.manager.usage();
        self.rig.manager.each_group(|_, _| {});
        assert_eq!(self.rig.manager.usage(), counted, "a change of memory was not counted");
    }

    /// Lets every process run without faults, until the group is stable and stays so through a failover.
    fn converge(&mut self) {
        self.has_faults = false;
        self.rig.set_replicas(Replicas::InStep);
        self.processes.iter_mut().flatten().for_each(Process::refresh_metadata);
        self.run_calmly(2 * REBALANCE + SESSION);
        let wanted: BTreeSet<_> = self.processes.iter().flatten().flat_map(|it| it.wanted(&self.rig.image)).collect();
        assert_eq!(self.owners().into_keys().collect::<BTreeSet<_>>(), wanted, "{:#?}", self.processes);
        for process in self.processes.iter().flatten() {
            assert!(process.owned.is_subset(&process.wanted(&self.rig.image)), "{process:?}");
        }
        if let Some(listing) = self.rig.manager.list().pop().filter(|_| self.processes.iter().any(Option::is_some)) {
            let is_mixed = self.processes.iter().flatten().any(|process| process.kind == Kind::Consumer);
            assert_eq!((listing.state, listing.group_type), ("Stable", if is_mixed { "consumer" } else { "classic" }));
        }

        let before = (self.rig.ask(GroupRequest::Describe), self.owners(), self.rig.log.len());
        self.rig.fail_over();
        self.run_calmly(4000);
        if self.processes.iter().any(Option::is_some) {
            assert_eq!((self.rig.ask(GroupRequest::Describe), self.owners(), self.rig.log.len()), before);
        }
        self.processes.clear();
        self.rig.pass(2 * REBALANCE + 12 * MINUTE);
        assert_eq!((self.rig.manager.list(), self.rig.manager.usage()), (vec![], MemoryUsage::default()));
        let mut live = BTreeMap::new();
        records(&self.rig.log).into_iter().for_each(|record| _ = live.insert(record.key, record.value));
        assert!(live.values().all(Option::is_none), "a record outlived its group: {live:?}");
    }

    fn run_calmly(&mut self, millis: u64) {
        for _ in 0..millis / 2000 {
            for slot in (0..PROCESSES).cycle().take(3 * PROCESSES) {
                self.run_process(slot);
                self.owners();
            }
            self.pass(2000);
        }
    }
}

struct StoredRecord {
    key: Vec<u8>,
    value: Option<Vec<u8>>,
    headers: Vec<(Vec<u8>, Vec<u8>)>,
}

fn records(log: &[Bytes]) -> Vec<StoredRecord> {
    let mut stored = Vec::new();
    for batch in log.iter().flat_map(|bytes| batches(bytes)) {
        for record in batch.unwrap().payload(usize::MAX).unwrap().records().map(Result::unwrap) {
            stored.push(StoredRecord {
                key: record.key.unwrap().to_vec(),
                value: record.value.map(<[u8]>::to_vec),
                headers: record.headers().map(|(name, value)| (name.to_vec(), value.unwrap().to_vec())).collect(),
            });
        }
    }
    stored
}
