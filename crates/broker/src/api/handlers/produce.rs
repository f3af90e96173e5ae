//! Produce validates batches in place, appends those that arrived together with one write, and responds in order.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::future::join_all;
use highwater_log::SequenceError;
use highwater_metadata::TopicId;
use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::settings::TopicSettings;
use highwater_wire::batch::{BatchError, Header, Producer, ValidBatch, ValidationConfig};
use highwater_wire::produce::{self, PartitionData, PartitionResponse, TopicRef};
use highwater_wire::{RequestHeader, WireError, throttle_time};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::StrBytes;
use tokio::time::Instant;

use crate::api::convert::{copy_text, millis};
use crate::api::definition::{Access, RawApi, Route, Versions};
use crate::api::rejected_batches::{BatchId, RejectedBatches};
use crate::api::request::{ClientConnection, RequestContext};
use crate::api::response_buffer::ResponseBuffer;
use crate::api::services::ApiServices;
use crate::api::validator::{self, Validator};
use crate::error::PartitionError;
use crate::quota::Usage;
use crate::replica::transactions::{ProducerIdAndEpoch, TransactionError, Verification};
use crate::replication::{Acks, BrokerSnapshot, Partition, PendingAppend};

/// A connection is not read while this many requests or bytes wait for acknowledgements.
const MAX_PENDING_REQUESTS: usize = 1024;
const MAX_PENDING_BYTES: usize = 8 << 20;
/// Each partition of a request takes about this much memory until it is answered, however small its batch is.
const PARTITION_BYTES: usize = 256;
/// Once a response has this many record errors, it names only the first bad record of each further batch.
const MAX_NAMED_RECORDS: usize = 1000;
const NAMED_RECORD_BYTES: usize = 256;
const ZSTD_SINCE: i16 = 7;
const STORAGE_ERRORS_SINCE: i16 = 4;
const ABORTABLE_SINCE: i16 = 11;
/// From this version on, a transactional producer sends no AddPartitionsToTxn.
const ADDS_PARTITIONS_SINCE: i16 = 12;

pub struct Produce;

impl RawApi for Produce {
    const KEY: i16 = ApiKey::Produce as i16;
    /// Older librdkafka compresses only if version 0 is advertised.
    const VERSIONS: Versions = Versions { advertised_min: 0, ..Versions::new(3, 13) };
    const ACCESS: Access = Access::PerResource("Write on the topic, and on the transactional id if there is one");
    const ROUTE: Route = Route::ProducePipeline;

    /// The connection never dispatches this request, because of its route.
    async fn serve(_: &RequestContext<'_>, _: Bytes, _: &mut ResponseBuffer) -> Result<(), WireError> {
        Err(WireError::UnknownApi(Self::KEY))
    }
}

/// The produce requests of one connection that have not been answered yet.
#[derive(Default)]
pub struct ProducePipeline {
    pending: VecDeque<PendingProduce>,
    bytes: usize,
    staged: Vec<StagedBatch>,
    rejected_batches: RejectedBatches,
    validator: Validator,
    /// The first error of a request with acks=0, which gets no response.
    silent_failure: Option<PartitionError>,
}

struct PendingProduce {
    correlation_id: i32,
    version: i16,
    transactional_id: Option<StrBytes>,
    wants_response: bool,
    throttle_time: Duration,
    bytes: usize,
    arrived: Instant,
    deadline: Instant,
    entries: Vec<PartitionProduce>,
}

/// One partition of one request.
struct PartitionProduce {
    topic: TopicRef,
    index: i32,
    producer: Option<Producer>,
    log_append_time: bool,
    result: Result<PendingAppend, PartitionError>,
}

/// A valid batch that is yet to be appended.
struct StagedBatch {
    partition: Arc<Partition>,
    acks: Acks,
    batch: ValidBatch,
    /// The batch's producer, if it is part of a transaction.
    transaction: Option<ProducerIdAndEpoch>,
    verification: Option<Verification>,
    /// The index of its request in `pending`, and its index in that request's `entries`.
    place: (usize, usize),
}

impl ProducePipeline {
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Returns the memory that its requests hold.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns the memory that the pipeline also holds between requests.
    pub fn kept_bytes(&self) -> usize {
        self.rejected_batches.bytes()
    }

    pub fn has_room(&self) -> bool {
        self.pending.len() < MAX_PENDING_REQUESTS && self.bytes < MAX_PENDING_BYTES
    }

    /// Validates a request. [`Self::verify`] and [`Self::append`] have to follow before anything is answered.
    /// Compressed batches may have to wait for their turn, and if this is cancelled the connection has to end.
    ///
    /// Whenever recompression makes the request take more memory, `reserve` is awaited with its new size.
    pub async fn stage<Reserved: Future>(
        &mut self,
        client: &ClientConnection,
        header: &RequestHeader,
        body: BytesMut,
        reserve: impl Fn(usize) -> Reserved,
    ) -> Result<(), WireError> {
        let bytes = body.len();
        let request_bytes = bytes;
        let arrived = Instant::now();
        let request = produce::Request::parse(body, header.version)?;
        self.validator.begin_request(&client.services, bytes);
        let bytes =
            bytes + header.client_id.as_ref().map_or(0, |id| id.len()) + request.partitions.len() * PARTITION_BYTES;
        let acks = match request.acks {
            0 | 1 => Ok(Acks::Leader),
            -1 => Ok(Acks::All),
            _ => Err(PartitionError::InvalidAcks),
        };
        let acks = match &request.transactional_id {
            Some(id) => client.require(Operation::Write, Resource::TransactionalId(id)).map_err(Into::into).and(acks),
            None => acks,
        };
        let snapshot = client.services.snapshot();
        let mut entries = Vec::with_capacity(request.partitions.len());
        let mut named_records = 0;
        self.rejected_batches.expire(arrived);
        for PartitionData { topic, index, records } in request.partitions {
            let records = records.unwrap_or_default();
            let producer = Header::parse(&records).ok().and_then(Header::producer);
            let mut entry = PartitionProduce {
                topic,
                index,
                producer,
                log_append_time: false,
                result: Err(PartitionError::TimedOut),
            };
            let checked = async {
                let acks = acks.clone()?;
                let (partition, rules) = entry.destination(client, &snapshot, header.version)?;
                let copied = self.validator.copied_bytes();
                let batch = self.validator.validate(&client.services, records, rules).await?;
                if self.validator.copied_bytes() > copied {
                    Box::pin(reserve(bytes + self.validator.copied_bytes())).await;
                }
                if batch.header().is_transactional() && request.transactional_id.is_none() {
                    return Err(TransactionError::NoTransactionalId.into());
                }
                Ok((acks, partition, batch))
            };
            match checked.await {
                Ok((acks, partition, batch)) => match entry.admit(&partition, &mut self.rejected_batches) {
                    Ok(()) => {
                        self.staged.push(StagedBatch {
                            partition,
                            acks,
                            transaction: ProducerIdAndEpoch::of_transaction(&batch),
                            verification: None,
                            batch,
                            place: (self.pending.len(), entries.len()),
                        });
                    }
                    Err(error) if request.acks == 0 => _ = self.silent_failure.get_or_insert(error),
                    Err(error) => entry.result = Err(error),
                },
                Err(error) if request.acks == 0 => _ = self.silent_failure.get_or_insert(error),
                Err(mut error) => {
                    if let PartitionError::Batch(BatchError::Records(faults)) = &mut error {
                        faults.truncate(MAX_NAMED_RECORDS.saturating_sub(named_records).max(1));
                        faults.shrink_to_fit();
                        named_records += faults.len();
                    }
                    entry.reject(error, &mut self.rejected_batches);
                }
            }
            entries.push(entry);
        }
        let bytes = bytes + self.validator.copied_bytes() + named_records * NAMED_RECORD_BYTES;
        self.bytes += bytes;
        self.pending.push_back(PendingProduce {
            correlation_id: header.correlation_id,
            version: header.version,
            // The copy lets go of the connection's buffer.
            transactional_id: request.transactional_id.as_deref().map(copy_text),
            wants_response: request.acks != 0,
            throttle_time: client
                .charge(header, Usage::Produce { bytes: request_bytes, is_acknowledged: request.acks != 0 }),
            bytes,
            arrived,
            deadline: arrived + millis(request.timeout_ms),
            entries,
        });
        Ok(())
    }

    pub fn needs_verification(&self) -> bool {
        self.staged.iter().any(|staged| staged.transaction.is_some())
    }

    /// Asks the coordinators about the staged batches that begin a transaction, with one call for each producer, and
    /// rejects those that may not. If this is cancelled, the connection has to end.
    pub async fn verify(&mut self, client: &ClientConnection) {
        let mut questions = BTreeMap::<_, (Vec<usize>, Vec<Arc<Partition>>)>::new();
        for (index, staged) in self.staged.iter().enumerate() {
            let request = &self.pending[staged.place.0];
            if let (Some(producer), Some(id)) = (staged.transaction, &request.transactional_id) {
                let question = (id.clone(), producer, request.version >= ADDS_PARTITIONS_SINCE);
                let (indexes, partitions) = questions.entry(question).or_default();
                indexes.push(index);
                partitions.push(staged.partition.clone());
            }
        }
        let transactions = &client.services.transactions;
        let calls = questions
            .iter()
            .map(|((id, producer, add), (_, partitions))| transactions.verify(id, *producer, partitions, *add));
        let results = join_all(calls).await;
        let indexes = questions.into_values().flat_map(|(indexes, _)| indexes);
        let mut results: BTreeMap<_, _> = indexes.zip(results.into_iter().flatten()).collect();
        for (index, staged) in std::mem::take(&mut self.staged).into_iter().enumerate() {
            match results.remove(&index).unwrap_or(Ok(None)) {
                Ok(verification) => self.staged.push(StagedBatch { verification, ..staged }),
                Err(error) => self.set_result(staged.place, Err(error)),
            }
        }
    }

    /// Appends the staged batches. Returns an error if a batch with acks=0 failed.
    pub fn append(&mut self) -> Result<(), PartitionError> {
        let mut all = std::mem::take(&mut self.staged);
        // The sort is stable, so each partition's batches keep their order.
        all.sort_by_key(|staged| staged.partition.id);
        let mut staged = all.drain(..).peekable();
        while let Some(StagedBatch { partition, acks, batch, transaction, verification, place }) = staged.next() {
            let mut batches = vec![batch];
            let mut places = vec![place];
            let is_alike = |next: &StagedBatch| {
                Arc::ptr_eq(&next.partition, &partition) && next.acks == acks && next.transaction == transaction
            };
            while let Some(next) = staged.next_if(is_alike) {
                batches.push(next.batch);
                places.push(next.place);
            }
            for (place, result) in places.into_iter().zip(partition.append(batches, acks, verification)) {
                self.set_result(place, result);
            }
        }
        drop(staged);
        self.staged = all;
        self.take_silent_failure()
    }

    /// Returns an error if a batch with acks=0 has failed since the last call.
    pub fn take_silent_failure(&mut self) -> Result<(), PartitionError> {
        self.silent_failure.take().map_or(Ok(()), Err)
    }

    fn set_result(&mut self, (request, entry): (usize, usize), result: Result<PendingAppend, PartitionError>) {
        let request = &mut self.pending[request];
        match result {
            Err(error) if !request.wants_response => _ = self.silent_failure.get_or_insert(error),
            Err(error) => request.entries[entry].reject(error, &mut self.rejected_batches),
            Ok(append) => request.entries[entry].result = Ok(append),
        }
    }

    /// Waits until the first request can be answered. This is safe to cancel.
    pub async fn first_confirmed(&mut self) {
        for entry in self.pending.iter_mut().take(1).flat_map(|first| &mut first.entries) {
            if let Ok(append) = &mut entry.result
                && let Err(error) = append.confirmed().await
            {
                entry.result = Err(error);
            }
        }
    }

    /// Returns when the first request times out.
    pub fn deadline(&self) -> Option<Instant> {
        self.pending.front().map(|first| first.deadline)
    }

    pub fn expire(&mut self, now: Instant) {
        for pending in self.pending.iter_mut().take_while(|pending| pending.deadline <= now) {
            for entry in &mut pending.entries {
                if !entry.is_complete() {
                    entry.result = Err(PartitionError::TimedOut);
                }
            }
        }
    }

    /// Writes the responses that are ready and have no unanswered request before them.
    pub fn write_ready(&mut self, client: &ClientConnection, out: &mut BytesMut) -> Result<(), WireError> {
        while let Some(first) =
            self.pending.pop_front_if(|first| first.entries.iter_mut().all(PartitionProduce::is_complete))
        {
            self.bytes -= first.bytes;
            client.services.request_times.record(ApiKey::Produce as i16, first.arrived.elapsed());
            if first.wants_response {
                first.write(client, out)?;
            } else if let Some(error) = first.entries.into_iter().find_map(|entry| entry.result.err()) {
                self.silent_failure.get_or_insert(error);
            }
        }
        Ok(())
    }
}

impl PendingProduce {
    fn write(self, client: &ClientConnection, out: &mut BytesMut) -> Result<(), WireError> {
        let mut endpoints = Vec::new();
        let respond = |PartitionProduce { topic, index, log_append_time, result, .. }| match result {
            Ok(append) => PartitionResponse {
                base_offset: append.base.0,
                log_append_time_ms: if log_append_time { append.max_timestamp } else { -1 },
                log_start_offset: append.log_start.0,
                ..PartitionResponse::new(topic, index, 0)
            },
            Err(error) => {
                let snapshot = client.services.snapshot();
                let found = match &topic {
                    TopicRef::Name(name) => snapshot.topic_named(name),
                    TopicRef::Id(id) => snapshot.topic(TopicId(*id)),
                };
                let current_leader =
                    found.ok().and_then(|topic| client.leader_hint(&snapshot, topic, index, &error, &mut endpoints));
                let is_never_written = matches!(error, PartitionError::Sequence(SequenceError::NotFirst { .. }));
                let code = match error {
                    PartitionError::Transaction(TransactionError::NotInTransaction)
                        if self.version < ABORTABLE_SINCE =>
                    {
                        ResponseError::InvalidTxnState.code()
                    }
                    _ => error.code_for(self.version >= STORAGE_ERRORS_SINCE),
                };
                PartitionResponse {
                    error_message: Some(error.to_string()),
                    record_errors: error.record_faults().map(|(index, fault)| (index, fault.to_string())).collect(),
                    // Java's producer starts its sequence again only once it has been told where the log starts.
                    log_start_offset: if is_never_written { 0 } else { -1 },
                    current_leader,
                    ..PartitionResponse::new(topic, index, code)
                }
            }
        };
        let partitions: Vec<_> = self.entries.into_iter().map(respond).collect();
        let frame_start = out.len() + size_of::<i32>();
        produce::write_response(out, self.correlation_id, self.version, &partitions, &endpoints)?;
        if !self.throttle_time.is_zero() {
            throttle_time::set(&mut out[frame_start..], Produce::KEY, self.version, self.throttle_time);
        }
        Ok(())
    }
}

impl PartitionProduce {
    /// Returns the partition to append to, and the validation config of its topic.
    fn destination(
        &mut self,
        client: &ClientConnection,
        snapshot: &BrokerSnapshot,
        version: i16,
    ) -> Result<(Arc<Partition>, ValidationConfig), PartitionError> {
        let permissions = client.permissions(snapshot);
        let topic = match &self.topic {
            TopicRef::Name(name) => permissions.topic_named(Operation::Write, name)?,
            TopicRef::Id(id) => permissions.topic(Operation::Write, TopicId(*id))?,
        };
        let partition = topic.leader_partition(self.index)?;
        if topic.topic.is_internal() {
            return Err(PartitionError::InternalTopic);
        }
        self.log_append_time = topic.settings.log_append_time;
        let rules =
            ValidationConfig { zstd_allowed: version >= ZSTD_SINCE, ..rules(&client.services, &topic.settings) };
        Ok((partition.clone(), rules))
    }

    /// Returns `None` unless its producer is idempotent.
    fn batch_id(&self) -> Option<BatchId<'_>> {
        let topic: &[u8] = match &self.topic {
            TopicRef::Name(name) => name.as_bytes(),
            TopicRef::Id(id) => id.as_bytes(),
        };
        Some(BatchId { producer: self.producer?, topic, index: self.index })
    }

    fn admit(&self, partition: &Partition, rejected: &mut RejectedBatches) -> Result<(), PartitionError> {
        let log_knows = |producer| partition.inspect(|state| state.log.knows_producer(producer));
        self.batch_id().map_or(Ok(()), |batch| rejected.admit(batch, log_knows))
    }

    fn reject(&mut self, error: PartitionError, rejected: &mut RejectedBatches) {
        self.result = Err(match self.batch_id() {
            Some(batch) => rejected.on_rejected(batch, error, Instant::now()),
            None => error,
        });
    }

    fn is_complete(&mut self) -> bool {
        let Ok(append) = &mut self.result else { return true };
        match append.try_confirmed() {
            None => return false,
            Some(Ok(())) => {}
            Some(Err(error)) => self.result = Err(error),
        }
        true
    }
}

/// Returns the validation config for a batch that arrives now.
fn rules(services: &ApiServices, settings: &TopicSettings) -> ValidationConfig {
    let bound = |limit: Option<Duration>| limit.and_then(|limit| limit.as_millis().try_into().ok()).unwrap_or(i64::MAX);
    ValidationConfig {
        max_bytes: settings.max_message_bytes,
        max_decompressed_bytes: services.config.max_decompressed_bytes,
        keys_required: settings.compact,
        zstd_allowed: true,
        compression: validator::compression(settings.compression),
        log_append_time: settings.log_append_time,
        now: services.env.wall_clock().0,
        timestamp_before_max_ms: bound(settings.timestamp_before_max),
        timestamp_after_max_ms: bound(settings.timestamp_after_max),
    }
}
