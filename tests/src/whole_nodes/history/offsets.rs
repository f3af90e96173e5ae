//! The offsets that were committed for groups. A fetch must return one that no later commit had replaced when it began.

use std::collections::BTreeMap;
use std::time::Duration;

use highwater_client::TopicPartition;

use super::Violation;
use super::records::TransactionId;

#[derive(Default)]
pub struct Offsets(BTreeMap<(String, TopicPartition), Vec<Commit>>);

struct Commit {
    offset: i64,
    transaction: Option<TransactionId>,
    began: Duration,
    acknowledged: Option<Duration>,
}

/// Names a commit among those of one group for one partition.
pub struct CommitId((String, TopicPartition), usize);

impl Offsets {
    pub fn begin(
        &mut self,
        group: &str,
        partition: &TopicPartition,
        offset: i64,
        transaction: Option<TransactionId>,
        began: Duration,
    ) -> CommitId {
        let key = (group.to_owned(), partition.clone());
        let commits = self.0.entry(key.clone()).or_default();
        commits.push(Commit { offset, transaction, began, acknowledged: None });
        CommitId(key, commits.len() - 1)
    }

    /// A commit that is never acknowledged may take effect at any later time.
    pub fn acknowledge(&mut self, CommitId(key, index): &CommitId, now: Duration) {
        self.0.get_mut(key).expect("the commit has begun")[*index].acknowledged = Some(now);
    }

    /// Checks the answer to a fetch, and returns the transaction that committed it.
    pub fn check_fetch(
        &self,
        group: &str,
        partition: &TopicPartition,
        fetched: Option<i64>,
        began: Duration,
    ) -> Result<Option<TransactionId>, Violation> {
        let commits = self.0.get(&(group.to_owned(), partition.clone())).map_or(&[][..], Vec::as_slice);
        let latest = commits.iter().rfind(|commit| commit.acknowledged.is_some_and(|time| time < began));
        let is_replaced = |commit: &Commit| {
            latest.zip(commit.acknowledged).is_some_and(|(latest, acknowledged)| acknowledged < latest.began)
        };
        match commits.iter().rfind(|commit| Some(commit.offset) == fetched && !is_replaced(commit)) {
            Some(commit) => Ok(commit.transaction),
            None if fetched.is_none() && latest.is_none() => Ok(None),
            None => {
                let latest = latest.map(|commit| (commit.offset, commit.began));
                let detail =
                    format!("{group} has {fetched:?} for {partition} at {began:?}, after the commit {latest:?}");
                Err(Violation::new("a committed offset went back", detail))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fetch_returns_the_latest_acknowledged_commit_or_one_that_is_in_doubt() {
        let (partition, at) = (TopicPartition::new("t", 0), Duration::from_secs);
        let mut offsets = Offsets::default();
        offsets.begin("g", &partition, 5, None, at(0));
        for (offset, time) in [(10, 1), (20, 3)] {
            let commit = offsets.begin("g", &partition, offset, None, at(time));
            offsets.acknowledge(&commit, at(time + 1));
        }
        let passes = |fetched, time| offsets.check_fetch("g", &partition, fetched, at(time)).is_ok();
        assert!(passes(None, 1) && passes(Some(10), 3) && passes(Some(20), 5) && passes(Some(5), 5));
        assert!(!passes(None, 3) && !passes(Some(10), 5) && !passes(Some(21), 5));
    }
}
