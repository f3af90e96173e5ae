//! The history of the writes to one topic, and the mapping from a record to its write.

use std::time::Instant;

use parking_lot::Mutex;

use super::verdict::{Outcome, UNREADABLE, Write};

pub(crate) const HEADER: &str = "checker";

#[derive(Debug)]
pub(crate) struct Ledger {
    pub topic: String,
    /// The value of its records' [`HEADER`], which tells them from whatever else the topic holds.
    pub tag: String,
    began: Instant,
    writes: Mutex<Vec<Write>>,
}

impl Ledger {
    pub fn new(topic: &str) -> Self {
        let tag = format!("{:08x}", fastrand::u32(..));
        Self { topic: topic.to_owned(), tag, began: Instant::now(), writes: Mutex::default() }
    }

    /// Records a write before it is sent. Returns its number, and its record's value.
    pub fn open(&self, writer: u32, partition: i32) -> (u64, String) {
        let mut writes = self.writes.lock();
        let now = self.began.elapsed();
        let number = writes.len() as u64;
        writes.push(Write { writer, partition, sent: now, ended: now, outcome: Outcome::Unknown });
        (number, format!("write {number}"))
    }

    pub fn close(&self, number: u64, outcome: Outcome) {
        let write = &mut self.writes.lock()[number as usize];
        write.ended = self.began.elapsed();
        write.outcome = outcome;
    }

    pub fn len(&self) -> usize {
        self.writes.lock().len()
    }

    /// Returns how many of the writes from number `first` on have been acknowledged.
    pub fn acknowledged_since(&self, first: usize) -> usize {
        self.writes.lock()[first..].iter().filter(|write| matches!(write.outcome, Outcome::Acknowledged(_))).count()
    }

    pub fn writes(&self) -> Vec<Write> {
        self.writes.lock().clone()
    }

    /// Returns the number of the write that a record claims to be, which may be [`UNREADABLE`]. Returns `None` for
    /// another producer's record.
    pub fn recognize<'a>(
        &self,
        mut headers: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
        value: Option<&[u8]>,
    ) -> Option<u64> {
        headers.find(|&header| header == (HEADER.as_bytes(), Some(self.tag.as_bytes())))?;
        let number = || str::from_utf8(value?).ok()?.strip_prefix("write ")?.parse().ok();
        Some(number().unwrap_or(UNREADABLE))
    }
}
