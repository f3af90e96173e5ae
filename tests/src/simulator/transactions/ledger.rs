//! What the clients know of each transaction, and what may follow from that.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use highwater_log::OpenTransaction;
use highwater_metadata::ProducerId;
use kafka_protocol::ResponseError;

use super::cluster::Partition;
use crate::simulator::Checked;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    /// Transactions are numbered in the order in which they begin.
    pub transaction: usize,
    pub position: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// The producer has not asked for a commit.
    Uncommitted,
    /// It has, and nobody has seen what came of that.
    Unknown,
    /// The commit was acknowledged, or a consumer has got something of the transaction.
    Committed,
    /// The commit got a final error.
    Failed(ResponseError),
}

#[derive(Default)]
pub struct Ledger {
    transactions: Vec<Transaction>,
    /// For each partition with an unclean election, the first transaction that it cannot have harmed.
    unharmed_from: BTreeMap<Partition, usize>,
    /// The producers that a deposed coordinator has been asked about, by partition.
    may_hang: BTreeSet<(Partition, ProducerId)>,
}

struct Transaction {
    id: usize,
    /// The partition of each record.
    records: Vec<Partition>,
    /// The partition of the input topic whose offset it commits.
    input: Option<usize>,
    /// Whether an InitProducerId for its transactional id has arrived since it began.
    has_rival: bool,
    outcome: Outcome,
}

impl Record {
    pub fn encode(self) -> [u8; 3] {
        let [high, low] = (self.transaction as u16).to_be_bytes();
        [high, low, self.position as u8]
    }

    pub fn decode(value: &[u8]) -> Self {
        Self { transaction: u16::from_be_bytes([value[0], value[1]]).into(), position: value[2].into() }
    }
}

impl Ledger {
    pub fn begin(&mut self, id: usize) -> usize {
        let outcome = Outcome::Uncommitted;
        self.transactions.push(Transaction { id, records: Vec::new(), input: None, has_rival: false, outcome });
        self.transactions.len() - 1
    }

    pub fn add_record(&mut self, transaction: usize, partition: Partition) -> Record {
        let records = &mut self.transactions[transaction].records;
        records.push(partition);
        Record { transaction, position: records.len() - 1 }
    }

    pub fn add_offset(&mut self, transaction: usize, input: usize) {
        self.transactions[transaction].input = Some(input);
    }

    pub fn note_init(&mut self, id: usize) {
        self.transactions.iter_mut().filter(|it| it.id == id).for_each(|it| it.has_rival = true);
    }

    pub fn has_rival(&self, transaction: usize) -> bool {
        self.transactions[transaction].has_rival
    }

    pub fn note_commit_sent(&mut self, transaction: usize) {
        let outcome = &mut self.transactions[transaction].outcome;
        if *outcome == Outcome::Uncommitted {
            *outcome = Outcome::Unknown;
        }
    }

    /// Records what a producer or a consumer has learned about a transaction. That must agree with what is known.
    pub fn conclude(&mut self, transaction: usize, outcome: Outcome) -> Checked {
        match (std::mem::replace(&mut self.transactions[transaction].outcome, outcome), outcome) {
            (Outcome::Uncommitted, _) => {
                Err(format!("a consumer got part of transaction {transaction}, whose producer has sent no commit"))
            }
            (Outcome::Failed(error), _) | (Outcome::Committed, Outcome::Failed(error)) => {
                Err(format!("a consumer got part of transaction {transaction}, whose commit failed with {error:?}"))
            }
            _ => Ok(()),
        }
    }

    /// Says that a partition may lose the records and markers of any transaction, until [`Self::end_loss`].
    pub fn begin_loss(&mut self, partition: Partition) {
        self.unharmed_from.insert(partition, usize::MAX);
    }

    pub fn is_losing(&self, partition: Partition) -> bool {
        self.unharmed_from.get(&partition) == Some(&usize::MAX)
    }

    pub fn end_loss(&mut self, partition: Partition) {
        self.unharmed_from.insert(partition, self.transactions.len());
    }

    pub fn excuse_hanging(&mut self, partition: Partition, producer: ProducerId) {
        self.may_hang.insert((partition, producer));
    }

    /// Checks that there is a known cause for a transaction which no coordinator would have ended.
    pub fn check_hanging(&self, partition: Partition, open: OpenTransaction) -> Checked {
        if self.unharmed_from.contains_key(&partition) || self.may_hang.contains(&(partition, open.producer_id)) {
            return Ok(());
        }
        Err(format!(
            "a transaction that no coordinator knows was open in {partition}, from offset {}",
            open.first_offset
        ))
    }

    /// Checks the offset that a group has for a partition of the input topic, while none is pending.
    pub fn check_stable_offset(&self, input: usize, found: Option<usize>) -> Checked {
        let latest =
            self.transactions.iter().rposition(|it| it.input == Some(input) && it.outcome == Outcome::Committed);
        if found == latest {
            return Ok(());
        }
        Err(format!("the group has the offset of transaction {found:?} for input-{input}, and not that of {latest:?}"))
    }

    /// Checks all that a consumer gets from a partition, once every transaction has ended.
    pub fn check_contents(&self, partition: Partition, found: &[Record]) -> Checked {
        let mut latest = BTreeMap::new();
        for &record in found {
            let earlier = latest.insert(self.transactions[record.transaction].id, record);
            if let Some(earlier) = earlier.filter(|earlier| *earlier >= record) {
                return Err(format!("a consumer of {partition} gets {record} after {earlier}"));
            }
        }
        let unharmed =
            self.transactions.iter().enumerate().skip(self.unharmed_from.get(&partition).map_or(0, |it| *it));
        for (transaction, known) in unharmed.filter(|(_, it)| it.outcome == Outcome::Committed) {
            let positions = (0..known.records.len()).filter(|&position| known.records[position] == partition);
            if let Some(lost) =
                positions.map(|position| Record { transaction, position }).find(|it| !found.contains(it))
            {
                return Err(format!("{lost} is committed, and a consumer of {partition} does not get it"));
            }
        }
        Ok(())
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "record {} of transaction {}", self.position, self.transaction)
    }
}
