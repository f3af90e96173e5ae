//! Finds records by timestamp, for ListOffsets.
//!
//! The indexes and the batch headers lead to one batch, whose records may be huge when decompressed. So the search
//! stops there, the caller scans that batch without the log's lock, and the search is repeated with the result.

use highwater_metadata::{LeaderEpoch, Offset, Timestamp};
use highwater_wire::batch::{Batch, BatchError, NO_TIMESTAMP};

use super::read::BatchWalker;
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

/// Selects the record to find, among those from the log start offset on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeQuery {
    /// The first record whose timestamp is at least this.
    Since(Timestamp),
    /// The first record with the largest timestamp.
    Newest,
}

/// The result of one call of [`Log::search`].
#[derive(Debug)]
pub enum SearchStep {
    Done(Option<TimedOffset>),
    Needs(ScanJob),
}

/// The scan of one batch's timestamps.
#[derive(Debug)]
pub struct ScanJob {
    scan_query: ScanQuery,
    batch: Slice,
}

/// The result of a [`ScanJob`].
#[derive(Debug)]
pub struct Scan {
    scan_query: ScanQuery,
    /// This is `None` if the batch is damaged.
    times: Option<ScanResult>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct ScanQuery {
    /// The base offset and the CRC identify the batch, in case a truncation has replaced it.
    base: Offset,
    crc: u32,
    /// Records before this offset do not count.
    from: Offset,
    since: i64,
}

#[derive(Clone, Copy, Debug, Default)]
struct ScanResult {
    first_since: Option<(Offset, i64)>,
    max: Option<i64>,
}

/// The reason why a search stopped without an answer.
enum EarlyExit {
    Needs(Box<ScanJob>),
    Failed(ReadError),
}

struct Search<'a> {
    log: &'a Log,
    below: Offset,
    scans: &'a [Scan],
}

impl Log {
    /// Looks for a record before `below`, and may block on the disk. `scans` holds the results of the jobs that earlier
    /// calls returned for this query. Most queries need one scan, as long as `below` stays the same.
    pub fn search(&self, query: TimeQuery, below: Offset, scans: &[Scan]) -> Result<SearchStep, ReadError> {
        let search = Search { log: self, below, scans };
        let found = match query {
            TimeQuery::Since(timestamp) => search.since(timestamp.0),
            TimeQuery::Newest => search.newest(),
        };
        match found {
            Ok(found) => Ok(SearchStep::Done(found)),
            Err(EarlyExit::Needs(job)) => Ok(SearchStep::Needs(*job)),
            Err(EarlyExit::Failed(error)) => Err(error),
        }
    }

    /// Runs a [search](Self::search) and its scans to the end. This is for tests, since a broker must not scan under
    /// the log's lock.
    pub fn find_by_time(&self, query: TimeQuery, below: Offset) -> Result<Option<TimedOffset>, ReadError> {
        let mut scans = Vec::new();
        loop {
            match self.search(query, below, &scans)? {
                SearchStep::Done(found) => return Ok(found),
                SearchStep::Needs(job) => scans.push(job.run()),
            }
        }
    }
}

impl ScanJob {
    /// Runs the scan. This blocks, and needs memory for all the batch's decompressed records.
    pub fn run(&self) -> Scan {
        self.run_within(DECOMPRESSED_BYTES, &mut Vec::new())
            .unwrap_or(Scan { scan_query: self.scan_query, times: None })
    }

    /// Like [`run`](Self::run), but decompresses into `scratch`. Returns `None` if the records take more than `limit`
    /// bytes.
    pub fn run_within(&self, limit: usize, scratch: &mut Vec<u8>) -> Option<Scan> {
        let times = match self.batch.read().map(|bytes| self.scan_query.scan(&bytes, limit, scratch)) {
            Ok(Err(error)) if error.exceeds_decompression_limit() => return None,
            Ok(Ok(times)) => Some(times),
            Ok(Err(_)) | Err(_) => None,
        };
        Some(Scan { scan_query: self.scan_query, times })
    }
}

impl ScanQuery {
    fn scan(self, batch: &[u8], limit: usize, scratch: &mut Vec<u8>) -> Result<ScanResult, BatchError> {
        let batch = Batch::parse(batch)?;
        let mut times = ScanResult::default();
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
    fn since(&self, timestamp: i64) -> Result<Option<TimedOffset>, EarlyExit> {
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

    /// Finds the first record with the largest timestamp, among the batches that end at or before `below`.
    fn newest(&self) -> Result<Option<TimedOffset>, EarlyExit> {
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
                self.log.request_scrub(segment.summary.base);
                None
            }
        }
    }

    fn first_record_since(
        &self,
        segment: &Segment,
        from: Offset,
        since: i64,
    ) -> Result<Option<TimedOffset>, EarlyExit> {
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

    /// Returns the largest timestamp in the visible part of a segment, and an offset in the first batch that has it.
    fn max_timestamp_in(&self, segment: &Segment) -> Result<Option<(i64, Offset)>, EarlyExit> {
        let summary = &segment.summary;
        let start = self.log.start;
        let below = self.below;
        let mut from = start;
        if summary.base >= start {
            if summary.max_timestamp_offset < below {
                return Ok(Some((summary.max_timestamp, summary.max_timestamp_offset)));
            }
            let entry = self.time_entry(segment, |entry| summary.base + entry.offset.into() < below);
            from = summary.base + entry.map_or(0, |entry| entry.offset.into());
        }
        let mut walk = self.log.walk(segment, from)?;
        let mut best = None;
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

    fn times(&self, walk: &BatchWalker<'_>, batch: &BatchInfo, since: i64) -> Result<ScanResult, EarlyExit> {
        let scan_query = ScanQuery { base: batch.base, crc: batch.crc, from: self.log.start.max(batch.base), since };
        match self.scans.iter().find(|scan| scan.scan_query == scan_query) {
            Some(scan) => scan.times.ok_or_else(|| walk.damage_ahead(batch.base).into()),
            None => Err(EarlyExit::Needs(Box::new(ScanJob { scan_query, batch: walk.slice_of(batch) }))),
        }
    }
}

impl<E: Into<ReadError>> From<E> for EarlyExit {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}
