//! A model of one partition and its clients, whose traffic the core judges.

mod commits;
mod seeded;
mod writes;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use highwater_client::TopicPartition;
use highwater_wire::batch::{Batch, BatchBuilder, Codec, Marker, Producer};
use kafka_protocol::ResponseError;

use super::advice::Library;
use super::observations::{
    Answer, Attempt, BatchId, Client, Entry, Fingerprint, Observations, Request, TransactionEnd,
};
use super::{AppliedFault, Evidence, FindingKind, LogState, PartitionLog, TrafficVerdict, judge};

const SECOND: Duration = Duration::from_secs(1);
const FAULT: &str = "the fault";

/// The kind, the number of records and the offsets of a finding.
type Found = (FindingKind, u64, Vec<(i64, i64)>);

/// What becomes of a write.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Acknowledged,
    /// The leader acknowledges it, and is replaced by one that lacks it.
    Truncated,
    ReplyLost,
    RequestLost,
    Refused(ResponseError),
    /// It is appended, and answered with an error.
    TimedOut,
    /// The broker has it at this offset already.
    Deduplicated(i64),
}

struct Model {
    observations: Observations,
    faults: Vec<AppliedFault>,
    batches: Vec<Vec<u8>>,
    log_start: i64,
    log_end: i64,
    now: Instant,
    /// The wall clock, as a record's timestamp.
    timestamp: u32,
    // The sender of the next request.
    client: Client,
    connection: u64,
    acks: i16,
    codec: Codec,
    producer: Producer,
    is_transactional: bool,
}

fn partition() -> TopicPartition {
    TopicPartition::new("orders", 0)
}

impl Model {
    fn new() -> Self {
        Self {
            observations: Observations::default(),
            faults: Vec::new(),
            batches: Vec::new(),
            log_start: 0,
            log_end: 0,
            now: Instant::now(),
            timestamp: 0,
            client: Client { id: "app".into(), library: Library::Librdkafka },
            connection: 1,
            acks: -1,
            codec: Codec::None,
            producer: Producer::NONE,
            is_transactional: false,
        }
    }

    fn request(&mut self) -> Request {
        let sent = self.now + Duration::from_millis(1);
        self.now = sent + Duration::from_millis(1);
        Request {
            client: self.client.clone(),
            connection: self.connection,
            broker: 1,
            sent,
            ended: self.now,
            ended_timestamp: self.timestamp,
            fault: None,
        }
    }

    /// Writes records, each a timestamp and a value. A write without an answer ends its connection.
    fn write(&mut self, records: &[(i64, impl AsRef<[u8]>)], fate: Fate) {
        let mut builder = BatchBuilder::new();
        if self.is_transactional {
            builder.set_transactional();
        }
        records.iter().for_each(|(timestamp, value)| builder.append(*timestamp, None, Some(value.as_ref()), []));
        let bytes = builder.finish(self.codec, self.producer);
        let batch = Batch::parse(&bytes).unwrap();
        let (answer, offset) = match fate {
            _ if self.acks == 0 => (Answer::NotExpected, None),
            Fate::Acknowledged | Fate::Truncated => (Answer::Acknowledged, Some(self.log_end)),
            Fate::Deduplicated(offset) => (Answer::Acknowledged, Some(offset)),
            Fate::ReplyLost | Fate::RequestLost => (Answer::Missing, None),
            Fate::Refused(error) => (Answer::Error(error), None),
            Fate::TimedOut => (Answer::Error(ResponseError::RequestTimedOut), None),
        };
        let attempt = Attempt {
            request: Request { fault: answer.is_failure().then(|| FAULT.into()), ..self.request() },
            partition: partition(),
            acks: self.acks,
            batch: BatchId::of(batch),
            is_transactional: self.is_transactional,
            records: batch
                .payload(1 << 20)
                .unwrap()
                .records()
                .map(|record| Fingerprint::of(&record.unwrap()))
                .collect(),
            first_key: None,
            answer,
            offset,
        };
        self.observations.add(Entry::Attempt(Arc::new(attempt)));
        if matches!(fate, Fate::Acknowledged | Fate::ReplyLost | Fate::TimedOut) {
            self.append(&bytes);
        }
        self.connection += u64::from(answer == Answer::Missing);
    }

    fn append(&mut self, batch: &[u8]) {
        let stored = [&self.log_end.to_be_bytes(), &batch[size_of::<i64>()..]].concat();
        self.log_end = Batch::parse(&stored).unwrap().next_offset();
        self.batches.push(stored);
    }

    fn end_transaction(&mut self, committed: bool, is_acknowledged: bool) {
        let Producer { id, epoch, .. } = self.producer;
        let request = self.request();
        let end =
            TransactionEnd { request, producer: (id, epoch), commits: committed, succeeded: true, is_acknowledged };
        self.observations.add(Entry::TransactionEnd(Arc::new(end)));
        let marker =
            Marker { producer_id: id, producer_epoch: epoch, committed, coordinator_epoch: 0, first_offset: None };
        self.append(marker.encode(0, None).batch().bytes());
    }

    fn fault(&mut self, fault: &str, node: i32) {
        self.now += SECOND;
        self.faults.push(AppliedFault { at: self.now, fault: fault.into(), message: "done".into(), nodes: vec![node] });
    }

    fn judge_after(&self, pause: Duration) -> TrafficVerdict {
        let mut log = PartitionLog::new(1, self.log_start..self.log_end, usize::MAX);
        let batches = self.batches.iter().map(|bytes| Batch::parse(bytes).unwrap());
        batches.filter(|batch| batch.next_offset() > self.log_start).for_each(|batch| log.push(batch));
        log.skip_to(self.log_end);
        self.judge_with(LogState::Read(log), pause)
    }

    fn judge_with(&self, log: LogState, pause: Duration) -> TrafficVerdict {
        let (observations, faults) = (&self.observations, &self.faults);
        let logs = &BTreeMap::from([(partition(), log)]);
        judge(&Evidence { observations, logs, faults, asked_at: self.now, now: self.now + pause }).verdict
    }

    fn judge(&self) -> TrafficVerdict {
        self.judge_after(5 * SECOND)
    }

    fn findings(&self) -> Vec<Found> {
        self.judge().findings.into_iter().map(|finding| (finding.kind, finding.records, finding.offsets)).collect()
    }
}
