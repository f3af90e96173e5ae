//! The consumer's background task, which finds each partition's position and prefetches a bounded amount of its
//! records.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::cursor::{Cursor, NextRequest, PositionState};
use super::error::ConsumeError;
use super::fetch_session::FetchSession;
use super::read_replica::ReadReplica;
use super::requests::{self, Answer, PartitionRequest};
use super::state::{Shared, State};
use crate::connection::Connection;
use crate::coordinator::Position;
use crate::error::{Error, ErrorCode};
use crate::metadata::{LeaderHints, Metadata, known};
use crate::offsets::{self, OffsetSpec};
use crate::partition::TopicPartition;

/// The `max_wait_ms` of a fetch on the second connection. A broker holds an idle fetch, and reads no other request from
/// that connection meanwhile. A partition that becomes fetchable in that time (after a seek, a resume, a new leader or
/// a poll that freed memory) uses a second connection, until the next long fetch can include it.
const EXPRESS_WAIT: Duration = Duration::from_millis(20);
/// A broker drops an unused session by itself, so closing one is not worth a long wait.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Fetcher {
    shared: Arc<Shared>,
    lanes: BTreeMap<(i32, Lane), Slot>,
    /// The session of each broker's main lane. The express lane has few partitions, for a short time, and uses none.
    sessions: BTreeMap<i32, Arc<Mutex<FetchSession>>>,
    running: FuturesUnordered<BoxFuture<'static, Done>>,
    closing: FuturesUnordered<BoxFuture<'static, ()>>,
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
    /// This is false if the whole request failed.
    is_answered: bool,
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
        Self {
            shared,
            lanes: BTreeMap::new(),
            sessions: BTreeMap::new(),
            running: FuturesUnordered::new(),
            closing: FuturesUnordered::new(),
        }
    }

    /// Runs the fetcher. This never returns.
    pub async fn run(&mut self) {
        let shared = self.shared.clone();
        let mut changes = shared.cluster.watch();
        loop {
            let metadata = changes.borrow_and_update().clone();
            let Plan { jobs, wake_at } = self.plan(&mut shared.state.lock(), &metadata, Instant::now());
            for (job, questions) in jobs {
                self.start(job, questions, metadata.clone());
            }
            self.close_unused_sessions();
            tokio::select! {
                Some(done) = self.running.next() => self.finish(done),
                Some(()) = self.closing.next() => {}
                () = shared.wake_fetcher.notified() => {}
                _ = changes.changed() => {}
                Some(()) = async { sleep_until(wake_at?).map(Some).await } => {}
            }
        }
    }

    /// Abandons the requests in flight, and closes every session.
    pub async fn close(mut self) {
        self.running.clear();
        Vec::from_iter(self.sessions.keys().copied()).into_iter().for_each(|broker| self.close_session(broker));
        while self.closing.next().await.is_some() {}
    }

    /// Closes the sessions with brokers that none of the partitions is fetched from any more.
    fn close_unused_sessions(&mut self) {
        let idle = self
            .sessions
            .iter()
            .filter(|(broker, session)| !self.is_busy(**broker, Lane::Main) && session.lock().is_open());
        let mut unused: Vec<_> = idle.map(|(broker, _)| *broker).collect();
        if !unused.is_empty() {
            let state = self.shared.state.lock();
            unused.retain(|broker| !state.cursors.values().any(|cursor| cursor.fetched_from == Some(*broker)));
        }
        unused.into_iter().for_each(|broker| self.close_session(broker));
    }

    fn close_session(&mut self, broker: i32) {
        let Some(id) = self.sessions.remove(&broker).and_then(|session| session.lock().close()) else { return };
        let cluster = self.shared.cluster.clone();
        self.closing.push(Box::pin(async move {
            let close = async {
                let target = cluster.metadata().target(broker)?;
                requests::close_session(&*cluster.shared(&target).await?, id).await
            };
            if let Ok(Err(error)) = timeout(CLOSE_TIMEOUT, close).await {
                tracing::debug!(%error, "cannot close a fetch session");
            }
        }));
    }

    fn plan(&self, state: &mut State, metadata: &Metadata, now: Instant) -> Plan {
        let config = &self.shared.config;
        // Commits depend on this too, so it cannot wait until the partition has a leader and is ready for a request.
        for cursor in state.cursors.values_mut().filter(|cursor| cursor.is_pinned) {
            if let Ok(topic) = metadata.topic(cursor.partition.topic()) {
                cursor.see_topic(topic.id, config.reset);
            }
        }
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
            let next = self.next_job(cursor, metadata, now);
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
            if let Job::Fetch(broker, _) = job {
                cursor.fetched_from = Some(broker);
            }
            let is_leader_only = matches!(cursor.replica, ReadReplica::LeaderOnly { .. });
            let partition = cursor.partition.clone();
            let version = cursor.version();
            let topic_id = cursor.topic_id;
            plan.jobs.entry(job).or_default().push(PartitionRequest {
                partition,
                version,
                topic_id,
                leader,
                position,
                is_leader_only,
            });
        }
        with_errors.iter().for_each(|partition| state.mark_ready(partition));
        plan
    }

    fn next_job(&self, cursor: &mut Cursor, metadata: &Metadata, now: Instant) -> Option<(Job, Position)> {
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
                let broker = cursor.replica.choose(leader, now);
                Some((Job::Fetch(broker, self.free_lane(broker)?), position))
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
        let busy = |lane| self.is_busy(broker, lane);
        (!busy(Lane::Express)).then(|| if busy(Lane::Main) { Lane::Express } else { Lane::Main })
    }

    fn is_busy(&self, broker: i32, lane: Lane) -> bool {
        self.lanes.get(&(broker, lane)).is_some_and(|slot| slot.busy)
    }

    fn start(&mut self, job: Job, questions: Vec<PartitionRequest>, metadata: Arc<Metadata>) {
        let mut connection = None;
        let mut session = None;
        if let Job::Fetch(broker, lane) = job {
            let slot = self.lanes.entry((broker, lane)).or_default();
            slot.busy = true;
            connection = slot.connection.take().filter(Connection::is_open);
            session = (lane == Lane::Main).then(|| self.sessions.entry(broker).or_default().clone());
        }
        let shared = self.shared.clone();
        self.running.push(Box::pin(async move {
            let answers = tokio::select! {
                biased;
                answers = ask(&shared, job, &questions, &metadata, &mut connection, session.as_deref()) => answers,
                error = broker_is_replaced(&shared, job, &questions) => Err(error),
            };
            let is_answered = answers.is_ok();
            let answers = answers.unwrap_or_else(|error| {
                connection = None;
                questions.iter().map(|_| Answer::Failed(error.clone().into())).collect()
            });
            Done { job, is_answered, answers: questions.into_iter().zip(answers).collect(), connection }
        }));
    }

    fn finish(&mut self, Done { job, is_answered, answers, connection }: Done) {
        if let Job::Fetch(broker, lane) = job {
            self.lanes.insert((broker, lane), Slot { busy: false, connection });
        }
        let mut state = self.shared.state.lock();
        for (question, answer) in answers {
            state.update(&question.partition, question.version, |cursor| match answer {
                Answer::Failed(error) if is_from_follower(job, &question) => {
                    tracing::debug!(partition = %cursor.partition, %error, "going back to the leader");
                    self.leave_follower(cursor, is_answered);
                }
                answer => self.apply(cursor, &question, answer),
            });
        }
    }

    /// Sends a partition back to its leader after any failure at a follower. Only the leader can say that an offset is out
    /// of range, or that records are damaged.
    fn leave_follower(&self, cursor: &mut Cursor, is_answered: bool) {
        let max_age = self.shared.cluster.config.metadata_max_age;
        cursor.busy = false;
        cursor.replica = ReadReplica::after_failure(is_answered, max_age, Instant::now());
        self.shared.refresher.request(&cursor.partition.topic);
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
            Answer::ReadFrom(broker) => {
                let now = Instant::now();
                let is_known = cluster.metadata().brokers.contains_key(&broker);
                if !is_known {
                    refresher.request(&cursor.partition.topic);
                }
                // A selector that ignores the rack names the failed follower again, which must not become a tight loop.
                if !is_known || question.is_leader_only {
                    cursor.backoff = Some((now + cluster.config.retry_backoff, question.leader));
                }
                if let Some(named_by) = question.leader {
                    cursor.replica =
                        ReadReplica::Follower { broker, named_by, until: now + cluster.config.metadata_max_age };
                }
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

fn is_from_follower(job: Job, question: &PartitionRequest) -> bool {
    matches!(job, Job::Fetch(broker, _) if question.leader.is_some_and(|leader| leader.id != broker))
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
    session: Option<&Mutex<FetchSession>>,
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
                requests::fetch(connection, session, &shared.config, questions, fetch_wait(shared, job), &mut hints)
                    .await;
            cluster.apply_hints(hints);
            answers
        }
    }
}

/// Resolves once the broker of a late request no longer leads a partition, or as a follower is no longer in sync.
async fn broker_is_replaced(shared: &Shared, job: Job, questions: &[PartitionRequest]) -> Error {
    let (Job::Earliest(broker) | Job::Latest(broker) | Job::Verify(broker) | Job::Fetch(broker, _)) = job else {
        return std::future::pending().await;
    };
    sleep(fetch_wait(shared, job)).await;
    let partitions: Vec<_> = questions.iter().map(|question| question.partition.clone()).collect();
    let followed: BTreeSet<_> =
        questions.iter().filter(|question| is_from_follower(job, question)).map(|it| &it.partition).collect();
    let has_moved = |metadata: &Metadata, partition: &TopicPartition| {
        if followed.contains(partition) {
            metadata.is_out_of_sync(partition, broker)
        } else {
            metadata.has_moved(partition, broker)
        }
    };
    offsets::partition_moves(&shared.cluster, &partitions, has_moved).await
}
