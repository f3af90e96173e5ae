//! Describes a log's segments and indexes, and what retention and compaction will take, for the page to draw.

use highwater_metadata::query::{
    CompactionReport, IndexReport, LogQuery, LogReport, RetentionReport, SegmentCompaction, SegmentReport,
};
use highwater_metadata::{Offset, Timestamp, millis};

use super::window::Cleaning;
use super::{Log, LogSnapshot};
use crate::segment::Segment;

/// How many segments are listed at each end of the log, and on each side of the chosen one.
const SEGMENTS_AT_ENDS: usize = 3;
const SEGMENTS_AROUND: usize = 1;
const INDEX_ENTRIES: usize = 5;

/// The part of a report that needs the disk. See [`Log::begin_report`].
#[derive(Debug)]
pub struct ReportJob {
    log: LogSnapshot,
    query: LogQuery,
    high_watermark: Offset,
    chosen: Segment,
    cleaning: Option<Cleaning>,
}

impl Log {
    /// Returns a report without its index and its window, and the job that adds them. The offsets are those of
    /// [`begin_clean`](Self::begin_clean). The caller fills in the broker's own settings.
    pub fn begin_report(
        &self,
        query: LogQuery,
        now: Timestamp,
        high_watermark: Offset,
        flushed_by_all: Offset,
    ) -> (LogReport, ReportJob) {
        let settings = &self.settings;
        let may_clean = self.may_clean();
        let plan = self.plan_clean(now, high_watermark, flushed_by_all).filter(|_| may_clean);
        let cleanable_end = plan.as_ref().map_or(self.start, |plan| plan.end);
        let count = self.segments.len();
        let chosen = self.segment_at(query.from.unwrap_or(self.end()));
        let describe = |(number, segment): (usize, &Segment)| {
            let summary = &segment.summary;
            let compaction = match summary.next {
                _ if number + 1 == count => SegmentCompaction::Active,
                _ if !may_clean => SegmentCompaction::Blocked,
                next if next <= self.cleaned.below => SegmentCompaction::Clean,
                next if next <= cleanable_end => SegmentCompaction::Dirty,
                next if next > self.stable_offset(high_watermark) => SegmentCompaction::Unstable,
                _ => SegmentCompaction::Young,
            };
            SegmentReport {
                number,
                base: summary.base,
                next: summary.next,
                size_bytes: summary.size,
                newest: Timestamp(summary.newest()),
                compaction: settings.compact.then_some(compaction),
            }
        };
        let is_listed = |&(number, _): &(usize, &Segment)| {
            number.min(count - 1 - number) < SEGMENTS_AT_ENDS || number.abs_diff(chosen) <= SEGMENTS_AROUND
        };
        let report = LogReport {
            time: now,
            start: self.start,
            end: self.end(),
            high_watermark,
            size_bytes: self.size(),
            segment_bytes: settings.segment_bytes,
            segment_ms: millis(settings.segment_age),
            segment_count: count,
            segments: self.segments.iter().enumerate().filter(is_listed).map(describe).collect(),
            retention: settings.delete.then(|| RetentionReport {
                ms: settings.retention.map(millis),
                bytes: settings.retention_bytes,
                next_start: self.retention_start(now, high_watermark),
                ..RetentionReport::default()
            }),
            compaction: settings.compact.then(|| CompactionReport {
                cleanable_end,
                dirty_ratio: plan.as_ref().map_or(0.0, |plan| plan.dirty_ratio),
                min_dirty_ratio: settings.min_cleanable_dirty_ratio,
                min_lag_ms: millis(settings.min_compaction_lag),
                delete_retention_ms: millis(settings.delete_retention),
                is_due: plan.as_ref().is_some_and(|plan| plan.is_due),
                ..CompactionReport::default()
            }),
            index: None,
            window: None,
        };
        let closed = self.segments[..count - 1].iter().map(|segment| segment.summary.next);
        let end = closed.take_while(|&next| may_clean && next <= self.stable_offset(high_watermark)).last();
        let tombstones_below = plan.map_or(self.start, |plan| plan.tombstones_below);
        let cleaning = end.map(|end| Cleaning { end, tombstones_below });
        let from = self.window_start(&query);
        let chosen = self.segments[chosen].clone();
        let query = LogQuery { from: query.from.map(|_| from), ..query };
        (report, ReportJob { log: self.snapshot(from), query, high_watermark, chosen, cleaning })
    }
}

impl ReportJob {
    /// Completes the report, which blocks on the disk. What damage or a truncation hides is left out.
    pub fn run(self, report: LogReport) -> LogReport {
        let window = self.log.read_window(&self.query, self.high_watermark, self.cleaning);
        LogReport { index: self.read_index(), window, ..report }
    }

    fn read_index(&self) -> Option<IndexReport> {
        let Segment { summary, offsets, times, .. } = &self.chosen;
        let first_offsets = offsets.read(0..offsets.len().min(INDEX_ENTRIES)).ok()?.into_iter();
        let first_times = times.read(0..times.len().min(INDEX_ENTRIES)).ok()?.into_iter();
        let absolute = |offset: u32| summary.base + i64::from(offset);
        Some(IndexReport {
            base: summary.base,
            interval_bytes: self.log.settings.index_interval_bytes,
            offset_count: offsets.len(),
            offsets: first_offsets.map(|entry| (absolute(entry.offset), entry.position.into())).collect(),
            time_count: times.len(),
            times: first_times.map(|entry| (Timestamp(entry.timestamp), absolute(entry.offset))).collect(),
        })
    }
}
