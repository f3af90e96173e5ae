//! Reads the steps `produce` and `consume`.

use std::time::Duration;

use super::{MAX_RECORDS, Parser, number, pair};
use crate::scenario::Action;
use crate::scenario::clients::{Consume, Partitioner, Produce};
use crate::values::parse_duration;

/// A longer linger would outlast the producer's delivery timeout.
const LONGEST_LINGER: Duration = Duration::from_secs(60);

impl Parser {
    pub(super) fn produce(&mut self, topic: &str, count: &str, options: &[&str]) -> Result<Action, String> {
        let mut step = Produce {
            topic: self.known_topic(topic)?,
            count: number(count, 1..=MAX_RECORDS)?,
            keys: Vec::new(),
            partitioner: Partitioner::Hash,
            linger: Duration::ZERO,
            every: Duration::ZERO,
            one_by_one: false,
            is_tombstone: false,
        };
        for option in options {
            match pair(option)? {
                ("keys", keys) => step.keys = keys.split(',').map(str::to_owned).collect(),
                ("partitioner", "hash") => step.partitioner = Partitioner::Hash,
                ("partitioner", "sticky") => step.partitioner = Partitioner::Sticky,
                ("partitioner", "round-robin") => step.partitioner = Partitioner::RoundRobin,
                ("partitioner", name) => {
                    return Err(format!("partitioner is hash, sticky or round-robin, not {name:?}"));
                }
                ("linger", time) => step.linger = parse_duration(time)?,
                ("every", "ack") => step.one_by_one = true,
                ("every", time) => step.every = parse_duration(time)?,
                ("value", "null") => step.is_tombstone = true,
                _ => {
                    let known = "keys, partitioner, linger, every and value=null";
                    return Err(format!("produce has no option {option:?}, only {known}"));
                }
            }
        }
        if step.linger > LONGEST_LINGER {
            return Err(format!("linger is at most {}s", LONGEST_LINGER.as_secs()));
        }
        self.has_produced = true;
        Ok(Action::Produce(step))
    }

    pub(super) fn consume(&mut self, group: &str, from: &str, count: &str, options: &[&str]) -> Result<Action, String> {
        let partition = self.partition(from)?;
        let count = number(count, 1..=MAX_RECORDS)?;
        let mut commit_after = count;
        for option in options {
            match pair(option)? {
                ("commit-after", records) => commit_after = number(records, 0..=count)?,
                (name, _) => return Err(format!("consume has no option {name:?}, only commit-after")),
            }
        }
        self.has_consumed = true;
        self.groups.insert(group.to_owned());
        Ok(Action::Consume(Consume { group: group.to_owned(), partition, count, commit_after }))
    }
}
