//! The consumer's background task, which finds each partition's position and prefetches a bounded amount of its
//! records.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{sleep, sleep_until};

use super::cursor::{Cursor, NextRequest, PositionState};
use super::error::ConsumeError;
use super::requests::{self, Answer, PartitionRequest};
use super::state::{Shared, State};
use crate::connection::Connection;
use crate::coordinator::Position;
use crate::error::{Error, ErrorCode};
use crate::metadata::{LeaderHints, Metadata, known};
use crate::offsets::{self, OffsetSpec};

/// The `max_wait_ms` of a fetch on the second connection. A broker holds an idle fetch, and reads no other request from
/// that connection meanwhile. A partition that becomes fetchable in that time (after a seek, a resume, a new leader or
/// a poll that freed memory) uses a second connection, until the next long fetch can include it.
const EXPRESS_WAIT: Duration = Duration::from_millis(20);

pub(super) struct Fetcher {
    shared: Arc<Shared>,
    lanes: BTreeMap<(i32, Lane), Slot>,
    running: FuturesUnordered<BoxFuture<'static, Done>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lane {
    Main,
    Express,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Job {
    Committed,
    Earliest(i32),
    Latest(i32),
    Verify(i32),
    Fetch(i32, Lane),
}

#[derive(Default)]
struct Slot {
    busy: bool,
    connection: Option<Connection>,
}

struct Done {
    job: Job,
    answers: Vec<(PartitionRequest, Answer)>,
    connection: Option<Connection>,
}

#[derive(Default)]
struct Plan {
    jobs: BTreeMap<Job, Vec<PartitionRequest>>,
    wake_at: Option<Instant>,
}

impl Fetcher {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, lanes: BTreeMap::new(), running: FuturesUnordered::new() }
    }

    /// Runs the fetcher. This never returns.
    pub async fn run(mut self) {
        let shared = self.shared.clone();
        let mut changes = shared.cluster.watch();
        loop {
            let metadata = changes.borrow_and_update().clone();
            let Plan { jobs, wake_at } = self.plan(&mut shared.state.lock(), &metadata, Instant::now());
            for (job, questions) in jobs {
                self.start(job, questions, metadata.clone());
            }
            tokio::select! {
                Some(done) = self.running.next() => self.finish(done),
                () = shared.wake_fetcher.notified() => {}
                _ = changes.changed() => {}
                Some(()) = async { sleep_until(wake_at?.into()).map(Some).await } => {}
            }
        }
    }

    fn plan(&self, state: &mut State, metadata: &Metadata, now: Instant) -> Plan {
        let config = &self.shared.config;
        let queued = |cursor: &Cursor| cursor.reading().map_or(0, |reading| reading.queued_bytes);
        // Paused partitions will not be polled, so their records must not count against the others' memory.
        let total: usize = state.cursors.values().filter(|cursor| !cursor.paused).map(queued).sum();
        let mut plan = Plan::default();
        let mut with_errors = Vec::new();
        state.fetcher_wants_room = false;
        for cursor in state.cursors.values_mut().filter(|cursor| !cursor.busy && cursor.error.is_none()) {
            let leader = metadata.leader(&cursor.partition).ok();
            if let Some((until, _)) = cursor.backoff.filter(|(until, then)| *until > now && *then == leader) {
                plan.wake_at = Some(plan.wake_at.map_or(until, |earlier| earlier.min(until)));
                continue;
            }
            let next = self.next_job(cursor, metadata);
            if cursor.error.is_some() {
                with_errors.push(cursor.partition.clone());
            }
            let Some((job, position)) = next else { continue };
            let full = total >= config.fetch_max_bytes || queued(cursor) >= config.partition_fetch_bytes;
            if matches!(job, Job::Fetch(..)) && full {
                state.fetcher_wants_room = true;
                continue;
            }
            cursor.busy = true;
            let partition = cursor.partition.clone();
            let version = cursor.version();
            let topic_id = cursor.topic_id;
            plan.jobs.entry(job).or_default().push(PartitionRequest { partition, version, topic_id, leader, position });
        }
        with_errors.iter().for_each(|partition| state.mark_ready(partition));
        plan
    }

    fn next_job(&self, cursor: &mut Cursor, metadata: &Metadata) -> Option<(Job, Position)> {
        let Shared { config, refresher, coordinator, .. } = &*self.shared;
        let unknown = Position::at(-1);
        if matches!(cursor.place, PositionState::Committed) {
            if coordinator.is_some() {
                return Some((Job::Committed, unknown));
            }
            cursor.reset(config.reset);
        }
        let leader = match metadata.leader(&cursor.partition) {
            Ok(leader) => leader,
            Err(error) => {
                refresher.request(&cursor.partition.topic);
                if !error.is_retriable() {
                    cursor.error = Some(error.into());
                }
                return None;
            }
        };
        cursor.see_topic(metadata.topic(cursor.partition.topic()).ok()?.id, config.reset);
        match cursor.need(leader) {
            NextRequest::Offset(OffsetSpec::Earliest) => Some((Job::Earliest(leader.id), unknown)),
            NextRequest::Offset(_) => Some((Job::Latest(leader.id), unknown)),
            NextRequest::Verify(position) => Some((Job::Verify(leader.id), position)),
            NextRequest::Fetch(position) if !cursor.paused => {
                Some((Job::Fetch(leader.id, self.free_lane(leader.id)?), position))
            }
            NextRequest::NewerMetadata => {
                refresher.request(&cursor.partition.topic);
                None
            }
            NextRequest::Fetch(_) | NextRequest::Nothing => None,
        }
    }

    /// Returns a free connection to the broker. The main one waits for the express one, so that it can take over its
    /// partitions.
    fn free_lane(&self, broker: i32) -> Option<Lane> {
        let busy = |lane| self.lanes.get(&(broker, lane)).is_some_and(|slot| slot.busy);
        (!busy(Lane::Express)).then(|| if busy(Lane::Main) { Lane::Express } else { Lane::Main })
    }

    fn start(&mut self, job: Job, questions: Vec<PartitionRequest>, metadata: Arc<Metadata>) {
        let mut connection = None;
        if let Job::Fetch(broker, lane) = job {
            let slot = self.lanes.entry((broker, lane)).or_default();
            slot.busy = true;
            connection = slot.connection.take().filter(Connection::is_open);
        }
        let shared = self.shared.clone();
        self.running.push(Box::pin(async move {
            let answers = tokio::select! {
                biased;
                answers = ask(&shared, job, &questions, &metadata, &mut connection) => answers,
                error = leader_is_replaced(&shared, job, &questions) => Err(error),
            };
            let answers = answers.unwrap_or_else(|error| {
                connection = None;
                questions.iter().map(|_| Answer::Failed(error.clone().into())).collect()
            });
            Done { job, answers: questions.into_iter().zip(answers).collect(), connection }
        }));
    }

    fn finish(&mut self, Done { job, answers, connection }: Done) {
        if let Job::Fetch(broker, lane) = job {
            self.lanes.insert((broker, lane), Slot { busy: false, connection });
        }
        let mut state = self.shared.state.lock();
        for (question, answer) in answers {
            state.update(&question.partition, question.version, |cursor| self.apply(cursor, &question, answer));
        }
    }

    fn apply(&self, cursor: &mut Cursor, question: &PartitionRequest, answer: Answer) {
        let Shared { cluster, config, refresher, .. } = &*self.shared;
        cursor.busy = false;
        let mut verified = None;
        match answer {
            Answer::Start(Some(position)) => cursor.seek(position),
            Answer::Start(None) | Answer::EpochEnd(None) => cursor.reset(config.reset),
            Answer::EpochEnd(Some(end)) => cursor.verify(question.leader_epoch(), end, config.reset),
            Answer::Unverifiable => verified = Some(None),
            Answer::Records { chunk, end } => {
                cursor.end = known(end).or(cursor.end);
                verified = Some(chunk);
            }
            Answer::Failed(ConsumeError::Cluster(error)) if error.code() == Some(ErrorCode::OFFSET_OUT_OF_RANGE) => {
                // The records that are already fetched are valid, and a reset would drop them.
                if cursor.position().is_some_and(|polled| polled.offset < question.position.offset) {
                    cursor.backoff = Some((Instant::now() + cluster.config.retry_backoff, question.leader));
                } else {
                    tracing::info!(partition = %cursor.partition, offset = question.position.offset, "out of range");
                    cursor.reset(config.reset);
                }
            }
            Answer::Failed(ConsumeError::Cluster(error)) if is_transient(&error) => {
                tracing::debug!(partition = %cursor.partition, %error, "will retry");
                cursor.backoff = Some((Instant::now() + cluster.config.retry_backoff, question.leader));
                refresher.request(&cursor.partition.topic);
            }
            Answer::Failed(error) => cursor.error = Some(error),
        }
        if let (Some(chunk), Some(reading)) = (verified, cursor.reading_mut()) {
            reading.verified_in = question.leader_epoch();
            chunk.into_iter().for_each(|chunk| reading.push(*chunk));
        }
    }
}

/// Returns whether to retry silently. CORRUPT_MESSAGE is retriable in the protocol, but a consumer that is stuck on it
/// must report it.
fn is_transient(error: &Error) -> bool {
    error.is_retriable() && error.code() != Some(ErrorCode::CORRUPT_MESSAGE)
}

fn fetch_wait(shared: &Shared, job: Job) -> Duration {
    match job {
        Job::Fetch(_, Lane::Main) => shared.config.fetch_max_wait,
        Job::Fetch(_, Lane::Express) => shared.config.fetch_max_wait.min(EXPRESS_WAIT),
        _ => Duration::ZERO,
    }
}

async fn ask(
    shared: &Shared,
    job: Job,
    questions: &[PartitionRequest],
    metadata: &Metadata,
    connection: &mut Option<Connection>,
) -> Result<Vec<Answer>, Error> {
    let cluster = &shared.cluster;
    let partitions = || questions.iter().map(|question| question.partition.clone()).collect::<Vec<_>>();
    match job {
        Job::Committed => {
            let coordinator = shared.coordinator.as_ref().expect("only a consumer with a group looks up its offsets");
            let committed = coordinator.committed(Some(&partitions()), true).await?;
            Ok(questions.iter().map(|question| Answer::Start(committed.get(&question.partition).copied())).collect())
        }
        Job::Earliest(broker) | Job::Latest(broker) => {
            let spec = if job == Job::Earliest(broker) { OffsetSpec::Earliest } else { OffsetSpec::Latest };
            let found =
                offsets::ask_leader(cluster, metadata, broker, &partitions(), spec, shared.config.isolation).await;
            let start = |offset| Answer::Start(Some(Position::at(offset)));
            Ok(questions.iter().map(|question| found[&question.partition].clone().map(start).into()).collect())
        }
        Job::Verify(broker) => {
            requests::epoch_ends(&*cluster.shared(&metadata.target(broker)?).await?, questions).await
        }
        Job::Fetch(broker, _) => {
            let connection = match connection {
                Some(connection) => connection,
                None => connection.insert(cluster.connect(&metadata.target(broker)?).await?),
            };
            let mut hints = LeaderHints::default();
            let answers =
                requests::fetch(connection, &shared.config, questions, fetch_wait(shared, job), &mut hints).await;
            cluster.apply_hints(hints);
            answers
        }
    }
}

async fn leader_is_replaced(shared: &Shared, job: Job, questions: &[PartitionRequest]) -> Error {
    let (Job::Earliest(broker) | Job::Latest(broker) | Job::Verify(broker) | Job::Fetch(broker, _)) = job else {
        return std::future::pending().await;
    };
    sleep(fetch_wait(shared, job)).await;
    let partitions: Vec<_> = questions.iter().map(|question| question.partition.clone()).collect();
    offsets::leadership_moves(&shared.cluster, broker, &partitions).await
}
