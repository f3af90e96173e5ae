//! Finds records by time.
//!
//! The indexes and the batches' headers lead to a batch, whose records may be huge once they are decompressed. So a
//! search stops there, the batch is scanned without the log's lock, and the search starts again with the result.

use highwater_metadata::{LeaderEpoch, Offset, Timestamp};
use highwater_wire::batch::{Batch, BatchError, NO_TIMESTAMP};

use super::read::Walk;
use super::{Log, Slice};
use crate::ReadError;
use crate::cursor::{BatchInfo, DECOMPRESSED_BYTES};
use crate::index::TimeEntry;
use crate::segment::Segment;

/// A record that was looked up by its timestamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOffset {
    pub offset: Offset,
    pub timestamp: Timestamp,
    pub epoch: LeaderEpoch,
}

/// Which record to find, from the log's start on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeQuery {
    /// The first whose timestamp is at least this.
    Since(Timestamp),
    /// The first with the largest timestamp.
    Newest,
}

/// How far [`Log::search`] has come.
#[derive(Debug)]
pub enum Searched {
    Done(Option<TimedOffset>),
    Needs(ScanJob),
}

/// The scan of one batch's timestamps.
#[derive(Debug)]
pub struct ScanJob {
    question: Question,
    batch: Slice,
}

/// What a [`ScanJob`] has found.
#[derive(Debug)]
pub struct Scan {
    question: Question,
    /// `None` if the batch is damaged.
    times: Option<Times>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Question {
    /// With the checksum, this tells the batch from one that has taken its place.
    base: Offset,
    crc: u32,
    /// Records before this offset do not count.
    from: Offset,
    since: i64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Times {
    first_since: Option<(Offset, i64)>,
    max: Option<i64>,
}

/// Why a search has no answer.
enum Halt {
    Needs(ScanJob),
    Failed(ReadError),
}

struct Search<'a> {
    log: &'a Log,
    below: Offset,
    scans: &'a [Scan],
}

impl Log {
    /// Looks for a record before `below`, and may wait for the disk. `scans` are the results of the jobs that earlier
    /// calls for this query have asked for. Most queries need one, provided that `below` stays the same.
    pub fn search(&self, query: TimeQuery, below: Offset, scans: &[Scan]) -> Result<Searched, ReadError> {
        let search = Search { log: self, below, scans };
        let found = match query {
            TimeQuery::Since(timestamp) => search.since(timestamp.0),
            TimeQuery::Newest => search.newest(),
        };
        match found {
            Ok(found) => Ok(Searched::Done(found)),
            Err(Halt::Needs(job)) => Ok(Searched::Needs(job)),
            Err(Halt::Failed(error)) => Err(error),
        }
    }

    /// A whole [search](Self::search), for a log that nobody else waits for.
    pub fn find_by_time(&self, query: TimeQuery, below: Offset) -> Result<Option<TimedOffset>, ReadError> {
        let mut scans = Vec::new();
        loop {
            match self.search(query, below, &scans)? {
                Searched::Done(found) => return Ok(found),
                Searched::Needs(job) => scans.push(job.run()),
            }
        }
    }
}

impl ScanJob {
    /// Blocks, and takes as much memory as the batch's records do.
    pub fn run(&self) -> Scan {
        self.run_within(DECOMPRESSED_BYTES, &mut Vec::new()).unwrap_or(Scan { question: self.question, times: None })
    }

    /// Like [`run`](Self::run), in `scratch`. `None` if the records take more than `limit` bytes when decompressed.
    pub fn run_within(&self, limit: usize, scratch: &mut Vec<u8>) -> Option<Scan> {
        let times = match self.batch.read().map(|bytes| self.question.put_to(&bytes, limit, scratch)) {
            Ok(Err(error)) if error.needs_room() => return None,
            Ok(Ok(times)) => Some(times),
            Ok(Err(_)) | Err(_) => None,
        };
        Some(Scan { question: self.question, times })
    }
}

impl Question {
    fn put_to(self, batch: &[u8], limit: usize, scratch: &mut Vec<u8>) -> Result<Times, BatchError> {
        let (batch, mut times) = (Batch::parse(batch)?, Times::default());
        for record in batch.records_in(limit, scratch)? {
            let (offset, timestamp) = record.map(|record| (Offset(record.offset), record.timestamp))?;
            if offset >= self.from {
                times.first_since = times.first_since.or((timestamp >= self.since).then_some((offset, timestamp)));
                times.max = times.max.max(Some(timestamp));
            }
        }
        Ok(times)
    }
}

impl Search<'_> {
    fn since(&self, timestamp: i64) -> Result<Option<TimedOffset>, Halt> {
        for segment in self.log.segments_between(self.log.start, self.below) {
            if segment.summary.max_timestamp >= timestamp {
                let entry = self.time_entry(segment, |entry| entry.timestamp < timestamp);
                let from = segment.summary.base + entry.map_or(0, |entry| entry.offset.into());
                if let Some(found) = self.first_record_since(segment, from, timestamp)? {
                    return Ok(Some(found).filter(|found| found.offset < self.below));
                }
            }
        }
        Ok(None)
    }

    /// Only batches that end by `below` count.
    fn newest(&self) -> Result<Option<TimedOffset>, Halt> {
        let mut best: Option<(i64, &Segment, Offset)> = None;
        for segment in self.log.segments_between(self.log.start, self.below) {
            if let Some((timestamp, offset)) = self.max_timestamp_in(segment)?
                && timestamp > best.map_or(NO_TIMESTAMP, |(timestamp, ..)| timestamp)
            {
                best = Some((timestamp, segment, offset));
            }
        }
        best.map_or(Ok(None), |(timestamp, segment, offset)| self.first_record_since(segment, offset, timestamp))
    }

    fn time_entry(&self, segment: &Segment, before: impl Fn(TimeEntry) -> bool) -> Option<TimeEntry> {
        match segment.times.last(0.5, before) {
            Ok(entry) if entry.is_none_or(|entry| segment.confirms(entry)) => entry,
            _ => {
                self.log.suspect(segment.summary.base);
                None
            }
        }
    }

    fn first_record_since(&self, segment: &Segment, from: Offset, since: i64) -> Result<Option<TimedOffset>, Halt> {
        let from = from.max(self.log.start);
        let mut walk = self.log.walk(segment, from)?;
        while let Some(batch) = walk.step_past(from)? {
            if batch.max_timestamp < since {
                walk.check(&batch)?;
            } else if let Some((offset, timestamp)) = self.times(&walk, &batch, since)?.first_since {
                return Ok(Some(TimedOffset { offset, timestamp: Timestamp(timestamp), epoch: batch.epoch }));
            }
        }
        Ok(None)
    }

    /// The largest timestamp in the visible part of a segment, and an offset in the first batch that has it.
    fn max_timestamp_in(&self, segment: &Segment) -> Result<Option<(i64, Offset)>, Halt> {
        let (summary, start, below) = (&segment.summary, self.log.start, self.below);
        let mut from = start;
        if summary.base >= start {
            if summary.max_timestamp_offset < below {
                return Ok(Some((summary.max_timestamp, summary.max_timestamp_offset)));
            }
            let entry = self.time_entry(segment, |entry| summary.base + entry.offset.into() < below);
            from = summary.base + entry.map_or(0, |entry| entry.offset.into());
        }
        let (mut walk, mut best) = (self.log.walk(segment, from)?, None);
        while let Some(batch) = walk.step_past(from)? {
            walk.check(&batch)?;
            if batch.next > below {
                break;
            }
            let timestamp =
                if batch.base < start { self.times(&walk, &batch, i64::MAX)?.max } else { Some(batch.max_timestamp) };
            if timestamp > best.map(|(timestamp, _)| timestamp) {
                best = timestamp.zip(Some(batch.base));
            }
        }
        Ok(best)
    }

    fn times(&self, walk: &Walk<'_>, batch: &BatchInfo, since: i64) -> Result<Times, Halt> {
        let question = Question { base: batch.base, crc: batch.crc, from: self.log.start.max(batch.base), since };
        match self.scans.iter().find(|scan| scan.question == question) {
            Some(scan) => scan.times.ok_or_else(|| walk.damage_ahead(batch.base).into()),
            None => Err(Halt::Needs(ScanJob { question, batch: walk.slice_of(batch) })),
        }
    }
}

impl<E: Into<ReadError>> From<E> for Halt {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}
