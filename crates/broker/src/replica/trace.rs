//! Notes when each batch of a leader is written, replicated, committed, acknowledged and fetched, and where its
//! consumers are. A replica has a trace only while somebody asks for it.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use highwater_metadata::query::{BatchTrace, ReaderReport, TraceReport};
use highwater_metadata::{LeaderEpoch, Offset, Timestamp, millis};
use tokio::time::Instant;

use super::{AckResult, ReplicaState};

/// A trace ends this long after it was last asked for.
const LIFETIME: Duration = Duration::from_secs(60);
const KEPT_BATCHES: usize = 64;
/// This many batches are traced in a burst, and after that one in each interval.
const BURST: u32 = 32;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(125);
const KEPT_READERS: usize = 16;
const FETCHES_PER_BATCH: usize = 4;
const CLIENT_ID_BYTES: usize = 255;

#[derive(Debug)]
pub struct Trace {
    epoch: LeaderEpoch,
    ends: Instant,
    /// The time by which the batches so far would have been traced, at one in each interval.
    sampled_until: Instant,
    batches: VecDeque<TracedBatch>,
    /// The offset of the batch to keep.
    kept: Option<Offset>,
    readers: BTreeMap<u64, (ReaderReport, Instant)>,
}

/// A connection that fetches.
#[derive(Clone, Copy, Debug)]
pub struct Reader<'a> {
    pub connection: u64,
    pub client_id: &'a str,
    pub host: IpAddr,
}

#[derive(Debug)]
struct TracedBatch {
    appended: Instant,
    steps: BatchTrace,
}

impl Trace {
    pub fn new(epoch: LeaderEpoch, now: Instant) -> Self {
        let (batches, readers) = Default::default();
        Self { epoch, ends: now + LIFETIME, sampled_until: now, batches, kept: None, readers }
    }

    /// Returns whether nobody has asked for too long, or the leadership is over.
    pub fn has_ended(&self, replica: &ReplicaState, now: Instant) -> bool {
        now >= self.ends || replica.leads() != Some(self.epoch)
    }

    /// Returns what has been noted, and prolongs the trace.
    pub fn report(&mut self, replica: &ReplicaState, keep: Option<Offset>, now: Instant) -> TraceReport {
        self.ends = now + LIFETIME;
        self.kept = keep.or(self.kept);
        let reader = |(report, heard): &(ReaderReport, Instant)| ReaderReport {
            last_heard_ms: millis(now - *heard),
            ..report.clone()
        };
        TraceReport {
            leader: replica.me,
            epoch: self.epoch,
            batches: self.batches.iter().map(|batch| batch.steps.clone()).collect(),
            readers: self.readers.values().map(reader).collect(),
        }
    }

    pub fn on_append(&mut self, base: Offset, next: Offset, acks_all: bool, time: Timestamp, now: Instant) {
        if self.sampled_until - now >= SAMPLE_INTERVAL * BURST {
            return;
        }
        self.sampled_until = self.sampled_until.max(now) + SAMPLE_INTERVAL;
        if self.batches.len() == KEPT_BATCHES {
            let oldest = &self.batches[0].steps;
            let is_kept = self.kept.is_some_and(|offset| (oldest.base..oldest.next).contains(&offset));
            self.batches.remove(is_kept.into());
        }
        let steps = BatchTrace { base, next, appended: time, acks_all, ..BatchTrace::default() };
        self.batches.push_back(TracedBatch { appended: now, steps });
    }

    /// Call this when a write has failed. Other batches will get the offsets from `end` on.
    pub fn on_discarded(&mut self, end: Offset) {
        self.batches.retain(|batch| batch.steps.next <= end);
    }

    /// Call this after every change of the replica.
    pub fn on_change(&mut self, replica: &ReplicaState, now: Instant) {
        let followers: Vec<_> = replica.followers().filter_map(|it| Some((it.id, it.progress?.written))).collect();
        for TracedBatch { appended, steps } in &mut self.batches {
            let elapsed = micros(now - *appended);
            let next = steps.next;
            let reached = |offset: Offset| (offset >= next).then_some(elapsed);
            steps.written_us = steps.written_us.or(reached(replica.progress().written));
            steps.committed_us = steps.committed_us.or(reached(replica.high_watermark()));
            for &(id, written) in &followers {
                if written >= next && steps.replicated_us.iter().all(|&(known, _)| known != id) {
                    steps.replicated_us.push((id, elapsed));
                }
            }
            if steps.acknowledged_us.is_none()
                && let Some(result) = replica.ack_result(self.epoch, next, steps.acks_all)
            {
                steps.acknowledged_us = Some(elapsed);
                steps.is_refused = result != AckResult::Acknowledged;
            }
        }
    }

    /// Call this when a consumer gets the records from `from` up to `to`, which may be none.
    pub fn on_fetch(&mut self, reader: Reader<'_>, from: Offset, to: Offset, now: Instant) {
        let client_id = &reader.client_id[..reader.client_id.floor_char_boundary(CLIENT_ID_BYTES)];
        if self.readers.len() == KEPT_READERS && !self.readers.contains_key(&reader.connection) {
            let stalest = self.readers.iter().min_by_key(|(_, (_, heard))| *heard).map(|(&connection, _)| connection);
            self.readers.retain(|&connection, _| Some(connection) != stalest);
        }
        let (report, heard) = self.readers.entry(reader.connection).or_insert_with(|| {
            let host = reader.host.to_canonical().to_string();
            (ReaderReport { client_id: client_id.to_owned(), host, ..ReaderReport::default() }, now)
        });
        report.position = to;
        *heard = now;
        for TracedBatch { appended, steps } in &mut self.batches {
            let fetched = &mut steps.fetched_us;
            let is_sent = from < to && steps.next > from && steps.next <= to;
            if is_sent && fetched.len() < FETCHES_PER_BATCH && fetched.iter().all(|(known, _)| known != client_id) {
                fetched.push((client_id.to_owned(), micros(now - *appended)));
            }
        }
    }
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn append(trace: &mut Trace, offset: i64, now: Instant) {
        trace.on_append(Offset(offset), Offset(offset + 1), true, Timestamp(0), now);
    }

    #[test]
    fn a_flood_is_sampled_and_does_not_push_out_the_chosen_batch() {
        let start = Instant::now();
        let mut trace = Trace::new(LeaderEpoch(0), start);
        (0..1000).for_each(|offset| append(&mut trace, offset, start));
        assert_eq!(trace.batches.len(), BURST as usize);

        trace.kept = Some(Offset(5));
        (1..500).for_each(|step| append(&mut trace, 1000 + i64::from(step), start + SAMPLE_INTERVAL * step));
        let offsets: Vec<_> = trace.batches.iter().map(|batch| batch.steps.base.0).collect();
        assert_eq!((offsets.len(), offsets[0], offsets[KEPT_BATCHES - 1]), (KEPT_BATCHES, 5, 1499));
    }

    #[test]
    fn only_the_latest_readers_and_the_first_fetches_are_kept() {
        let start = Instant::now();
        let mut trace = Trace::new(LeaderEpoch(0), start);
        append(&mut trace, 0, start);
        for number in 0..100 {
            let reader = Reader { connection: number, client_id: &number.to_string(), host: [127, 0, 0, 1].into() };
            trace.on_fetch(reader, Offset(0), Offset(1), start + Duration::from_micros(number));
        }
        assert!(trace.readers.keys().copied().eq(100 - KEPT_READERS as u64..100));
        assert!(trace.batches[0].steps.fetched_us.iter().map(|(_, at)| *at).eq(0..FETCHES_PER_BATCH as u64));
    }
}
