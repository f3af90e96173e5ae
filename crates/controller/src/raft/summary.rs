//! A running summary of the Raft log and vote, and its comparison with `controller.synced`. This module does no I/O.

use std::collections::BTreeMap;

use highwater_rpc::raft::v1::admission::Stage;
use highwater_rpc::raft::v1::{Admission, Synced};

use super::codec::{read_id, read_vote, write_id, write_vote};
use super::{LogId, Vote};

#[derive(Default)]
pub(super) struct Summary {
    pub admission: Admission,
    pub vote: Option<Vote>,
    purged: Option<LogId>,
    /// The id and the CRC-32C of each entry.
    entries: BTreeMap<u64, (LogId, u32)>,
    checksum: u64,
}

impl Summary {
    pub fn append(&mut self, id: LogId, encoded: &[u8]) {
        let checksum = crc32c::crc32c(encoded);
        self.checksum += u64::from(checksum);
        if let Some((_, replaced)) = self.entries.insert(id.index, (id, checksum)) {
            self.checksum -= u64::from(replaced);
        }
    }

    pub fn truncate(&mut self, first_removed: u64) {
        self.checksum -= sum(self.entries.split_off(&first_removed).values());
    }

    pub fn purge(&mut self, last_removed: LogId) {
        self.purged = Some(last_removed);
        self.entries = self.entries.split_off(&(last_removed.index + 1));
        self.checksum = sum(self.entries.values());
    }

    pub fn to_synced(&self) -> Synced {
        Synced {
            vote: self.vote.map(write_vote),
            purged: self.purged.map(write_id),
            last: self.last().map(write_id),
            checksum: self.checksum,
            target: self.admission.target,
        }
    }

    /// Fails with a description if this store is older than `synced`, or differs from it. A newer store passes.
    pub fn check(&self, synced: &Synced) -> Result<(), String> {
        if let Some((own_last, target)) = self.last().zip(synced.target.map(read_id))
            && self.admission.stage() == Stage::Voting
            && own_last.index < target.index
        {
            return Err(format!("its log ends at entry {}, but had to reach entry {}", own_last.index, target.index));
        }
        let vote = read_vote(synced.vote).ok();
        let lacks_vote =
            || format!("it lacks the vote that it gave in term {}", vote.map_or(0, |it| it.leader_id.term));
        let Some(last) = synced.last.map(read_id) else {
            // A new store takes over the vote of the one that was set aside, though not as committed.
            let is_older = self.last().is_some() && self.vote.map(|it| it.leader_id) < vote.map(|it| it.leader_id);
            return if is_older { Err(lacks_vote()) } else { Ok(()) };
        };
        let Some(own_last) = self.last() else {
            return Err(format!("its log is empty, but once reached entry {}", last.index));
        };
        if own_last.index < last.index {
            return Err(format!("its log ends at entry {}, but once reached entry {}", own_last.index, last.index));
        }
        if self.vote < vote {
            return Err(lacks_vote());
        }
        let purged = synced.purged.map(read_id);
        let has_last = self.entries.get(&last.index).is_none_or(|(id, _)| *id == last);
        let checksum = sum(self.entries.range(..=last.index).map(|(_, entry)| entry));
        // After a crash between a purge and its record, the recorded checksum covers entries that are gone.
        let has_the_rest = self.purged > purged || (self.purged == purged && checksum == synced.checksum);
        if !(has_last && has_the_rest) {
            return Err(format!("its log up to entry {} is not the one that it synced", last.index));
        }
        Ok(())
    }

    fn last(&self) -> Option<LogId> {
        self.entries.last_key_value().map(|(_, (id, _))| *id).or(self.purged)
    }
}

/// Returns the record for the time between two stores. An empty store fits it, and one that votes from an older log does not.
pub(super) fn after_set_aside(synced: Synced) -> Synced {
    let target = synced.last.into_iter().chain(synced.target).max_by_key(|id| id.index);
    Synced { vote: synced.vote, target, ..Synced::default() }
}

fn sum<'a>(entries: impl Iterator<Item = &'a (LogId, u32)>) -> u64 {
    entries.map(|(_, checksum)| u64::from(*checksum)).sum()
}

#[cfg(test)]
mod tests {
    use super::super::storage_tests::id;
    use super::*;

    fn summary(vote: u64, terms: &[u64]) -> Summary {
        let mut summary = Summary { vote: Some(Vote::new(vote, 1)), ..Summary::default() };
        for (index, term) in (0..).zip(terms) {
            summary.append(id(*term, index), format!("{term} {index}").as_bytes());
        }
        summary
    }

    #[test]
    fn a_store_may_be_ahead_of_its_record() {
        let synced = summary(2, &[1, 1, 2]).to_synced();
        let mut later = summary(3, &[1, 1, 2, 3]);
        assert_eq!(later.check(&synced), Ok(()));
        for purged in [id(1, 1), id(3, 3), id(3, 90)] {
            later.purge(purged);
            assert_eq!(later.check(&synced), Ok(()));
        }
    }

    #[test]
    fn a_shorter_log_an_older_vote_and_another_entry_are_noticed() {
        let synced = summary(3, &[1, 3, 3]).to_synced();
        for older in [summary(3, &[]), summary(3, &[1, 3]), summary(2, &[1, 3, 3]), summary(3, &[1, 2, 3, 3])] {
            assert!(older.check(&synced).is_err());
        }
        let mut purged = summary(3, &[1, 3, 3]);
        purged.purge(id(1, 0));
        assert!(summary(3, &[1, 3, 3]).check(&purged.to_synced()).is_err());
    }

    #[test]
    fn an_older_store_is_noticed_in_the_place_of_one_that_was_set_aside() {
        let synced = after_set_aside(summary(1, &[1, 1, 1]).to_synced());
        let voting = |terms| {
            let admission = Admission { stage: Stage::Voting.into(), ..Admission::default() };
            Summary { admission, ..summary(1, terms) }
        };
        assert!(voting(&[1, 1]).check(&synced).is_err());
        assert!(voting(&[1, 1]).check(&after_set_aside(synced)).is_err());
        assert!(voting(&[1, 1, 1]).check(&after_set_aside(summary(2, &[1, 1, 1]).to_synced())).is_err());
        assert_eq!(voting(&[1, 1, 1]).check(&synced), Ok(()));
        assert_eq!(Summary::default().check(&synced), Ok(()));
    }

    #[test]
    fn the_record_of_a_truncation_fits_the_store_before_and_after_it() {
        let mut truncated = summary(2, &[1, 1, 1]);
        truncated.truncate(1);
        for store in [summary(2, &[1, 1, 1]), summary(2, &[1]), summary(2, &[1, 2])] {
            assert_eq!(store.check(&truncated.to_synced()), Ok(()));
        }
    }
}
