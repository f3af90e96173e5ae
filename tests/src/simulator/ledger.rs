//! The checkers' own account of every write, which no fault touches.
//!
//! Each leader epoch continues some earlier log, so all writes form a tree, and a [`LogEnd`] names one path from its
//! root. What is committed is one such path. Only an election that compares logs may cut it back.

use std::collections::BTreeMap;

use highwater_metadata::{Election, LeaderEpoch, LogEnd, NodeId, Offset};

use super::Checked;
use super::log::{Batch, Removal};

#[derive(Default)]
pub struct Ledger {
    branches: BTreeMap<LeaderEpoch, Branch>,
    committed: LogEnd,
    /// The ends of committed paths that a reported loss has since cut back.
    abandoned: Vec<LogEnd>,
    verdicts: Vec<Verdict>,
}

struct Branch {
    parent: LogEnd,
    writes: Vec<Write>,
}

pub struct Write {
    pub batch: Batch,
    pub superseded: bool,
    pub purged: bool,
    /// A bit for each broker whose disk has lost it, since it was last known to be safe.
    lost_by: u32,
    /// Once it is committed: how many disks have to lose it before the cluster may.
    copies: Option<u16>,
}

/// An election that compared logs, and so told the operator that records might be lost.
struct Verdict {
    epoch: LeaderEpoch,
    kept: LogEnd,
    /// Whether the operator has accepted any loss.
    is_unclean: bool,
}

impl Ledger {
    pub fn committed(&self) -> LogEnd {
        self.committed
    }

    /// The longest path that both begin with.
    pub fn common(&self, mut one: LogEnd, mut other: LogEnd) -> LogEnd {
        while one.epoch != other.epoch {
            let later = if one.epoch > other.epoch { &mut one } else { &mut other };
            *later = later.epoch.and_then(|epoch| self.branches.get(&epoch)).map_or(LogEnd::default(), |it| it.parent);
        }
        one.min(other)
    }

    pub fn is_prefix(&self, part: LogEnd, whole: LogEnd) -> bool {
        self.common(part, whole).offset == part.offset
    }

    /// Whether this path is committed, or was until a reported loss.
    pub fn was_committed(&self, end: LogEnd) -> bool {
        self.is_prefix(end, self.committed) || self.abandoned.iter().any(|abandoned| self.is_prefix(end, *abandoned))
    }

    /// Whether the leader of `epoch` commits anything new. An unclean election can bring an abandoned path back.
    pub fn is_new_report(&self, epoch: LeaderEpoch, end: LogEnd) -> bool {
        let is_replaced = self.verdicts.last().is_some_and(|verdict| verdict.epoch > epoch);
        !if is_replaced { self.was_committed(end) } else { self.is_prefix(end, self.committed) }
    }

    /// The writes on a path that reach past `from`, the latest first.
    pub fn writes(&self, from: Offset, end: LogEnd) -> impl Iterator<Item = &Write> {
        let branch = |end: LogEnd| Some((self.branches.get(&end.epoch?)?, end.offset));
        let branches = std::iter::successors(branch(end), move |(child, _)| branch(child.parent));
        let writes = branches.flat_map(|(branch, end)| branch.writes[..branch.count_below(end)].iter().rev());
        writes.take_while(move |write| write.batch.end > from)
    }

    /// A leader appends `batch` to a log that ended at `end`.
    pub fn write(&mut self, end: LogEnd, batch: Batch) -> Checked {
        let branch = self.branches.entry(batch.epoch).or_insert(Branch { parent: end, writes: Vec::new() });
        if end != branch.writes.last().map_or(branch.parent, |last| last.batch.log_end()) {
            return Err(format!("two different logs were written in epoch {}", batch.epoch));
        }
        branch.writes.push(Write { batch, superseded: false, purged: false, lost_by: 0, copies: None });
        Ok(())
    }

    pub fn remove(&mut self, batch: Batch, removal: Removal) {
        self.update(batch.base, batch.log_end(), |write| match removal {
            Removal::Superseded => write.superseded = true,
            Removal::Purged => write.purged = true,
        });
    }

    /// A broker's disk loses the part of its log from `from` on.
    pub fn lose(&mut self, broker: NodeId, from: Offset, end: LogEnd) {
        self.update(from, end, |write| write.lost_by |= 1 << broker.0);
    }

    /// The ISR meets its minimum, so earlier losses are made good, except those that the controller has yet to hear of.
    pub fn replenish(&mut self, unaware: impl Iterator<Item = NodeId>, min_isr: u16) {
        let mask = unaware.fold(0, |mask, broker| mask | 1 << broker.0);
        self.update(Offset(0), self.committed, |write| {
            write.lost_by &= mask;
            write.copies = Some(min_isr);
        });
    }

    /// From now on, less is promised for what is committed.
    pub fn weaken(&mut self, copies: u16) {
        self.update(Offset(0), self.committed, |write| write.copies = write.copies.min(Some(copies)));
    }

    /// The leader of `epoch` takes its log up to `end` for committed, on at least `copies` disks.
    pub fn commit(&mut self, epoch: LeaderEpoch, mut end: LogEnd, copies: u16) -> Checked {
        let known = self.common(end, self.committed).offset;
        self.update(known, end, |write| _ = write.copies.get_or_insert(copies));
        // A leader that has been replaced may not know it yet.
        for index in self.verdicts.partition_point(|verdict| verdict.epoch <= epoch)..self.verdicts.len() {
            end = self.cut_back(end, index)?;
        }
        if self.is_prefix(self.committed, end) {
            self.committed = end;
        } else if !self.is_prefix(end, self.committed) {
            let (ours, theirs) = (self.committed, end);
            return Err(format!("the leader of epoch {epoch} commits a log {theirs}, which conflicts with one {ours}"));
        }
        Ok(())
    }

    /// The log `kept` wins an election. Returns whether that loses committed records.
    pub fn elect(&mut self, epoch: LeaderEpoch, kept: LogEnd, election: &Election) -> Result<bool, String> {
        let before = self.committed;
        self.verdicts.push(Verdict { epoch, kept, is_unclean: matches!(election, Election::Unclean { .. }) });
        self.committed = self.cut_back(before, self.verdicts.len() - 1)?;
        if election.is_unclean() {
            self.update(Offset(0), kept, |write| write.copies = write.copies.min(Some(1)));
        }
        Ok(self.committed != before)
    }

    /// What a verdict leaves of a committed path, if it had the right to take the rest.
    fn cut_back(&mut self, end: LogEnd, verdict: usize) -> Result<LogEnd, String> {
        let Verdict { epoch, kept, is_unclean } = self.verdicts[verdict];
        let left = self.common(end, kept);
        if left.offset == end.offset {
            return Ok(end);
        }
        let is_owed = |write: &&Write| Some(write.lost_by.count_ones()) < write.copies.map(u32::from);
        if !is_unclean && let Some(write) = self.writes(left.offset, end).find(is_owed) {
            let (offset, disks, copies) = (write.batch.base, write.lost_by.count_ones(), write.copies.unwrap_or(0));
            return Err(format!(
                "the election of epoch {epoch} loses committed offset {offset}, which only {disks} of the promised \
                 {copies} disks had lost"
            ));
        }
        self.abandoned.push(end);
        Ok(left)
    }

    fn update(&mut self, from: Offset, mut end: LogEnd, mut change: impl FnMut(&mut Write)) {
        while let Some(branch) = end.epoch.filter(|_| end.offset > from).and_then(|it| self.branches.get_mut(&it)) {
            let count = branch.count_below(end.offset);
            branch.writes[..count].iter_mut().rev().take_while(|write| write.batch.end > from).for_each(&mut change);
            end = branch.parent;
        }
    }
}

impl Branch {
    fn count_below(&self, offset: Offset) -> usize {
        self.writes.partition_point(|write| write.batch.base < offset)
    }
}
