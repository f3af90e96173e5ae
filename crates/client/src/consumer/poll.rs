//! One step of a poll, which handles a rebalance or returns records. A position advances only as its records are
//! returned.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use highwater_wire::batch::Record;
use parking_lot::MutexGuard;
use tokio::time::Instant;

use super::Consumer;
use super::completed_fetch::Reader;
use super::control::Control;
use super::cursor::CursorVersion;
use super::error::ConsumeError;
use super::listener::RebalanceEvent;
use super::record::{ConsumerRecord, Deserializer, Header};
use super::state::State;
use crate::coordinator::Position;
use crate::partition::TopicPartition;

/// A partition backs off this long after an error, so that a persistent error is not reported in a tight loop.
const ERROR_PAUSE: Duration = Duration::from_secs(1);

/// The most records for which a poll reserves memory in advance.
const RESERVED_RECORDS: usize = 512;

/// A partition's reader, taken out of the shared state so that decompressing and deserializing hold no lock.
struct Lease {
    partition: TopicPartition,
    version: CursorVersion,
    position: Position,
    reader: Reader,
}

/// Why reading from a lease stopped.
enum Stop {
    Enough,
    Exhausted,
    Corrupt(ConsumeError),
    Undeserializable(ConsumeError),
}

impl<KD, VD> Consumer<KD, VD> {
    /// Runs the listener until no event is left.
    pub(super) fn poll_listener(&mut self, context: &mut Context<'_>) -> Poll<Result<(), ConsumeError>> {
        let shared = &self.control.shared;
        let (listener, hearing) = self.listening.get_mut();
        loop {
            if let Some(running) = hearing {
                let (returned, result) = ready!(running.poll_unpin(context));
                (*listener, *hearing) = (Some(returned), None);
                shared.state.lock().in_listener = false;
                shared.wake_group.notify_one();
                result?;
            }
            let mut state = shared.state.lock();
            let Some(event) = state.event.take() else { return Poll::Ready(Ok(())) };
            state.in_listener = true;
            // This happens under the same lock, so that a lost membership finds the partitions either in the event or
            // in the state.
            if let RebalanceEvent::Assigned(partitions) = &event {
                state.add(partitions.clone());
                shared.wake_fetcher.notify_one();
            }
            drop(state);
            let listener = listener.take().expect("the listener is back after each notice");
            *hearing = Some(listener.handle(Control { shared: shared.clone() }, event));
        }
    }
}

impl<KD: Deserializer, VD: Deserializer> Consumer<KD, VD> {
    /// Adds from 1 to `limit` records to `records`, which must be empty; or adds none, and fails or is pending.
    pub(super) fn poll_records(
        &mut self,
        context: &mut Context<'_>,
        limit: usize,
        records: &mut Vec<ConsumerRecord<KD::Output, VD::Output>>,
    ) -> Poll<Result<(), ConsumeError>> {
        let budget = ready!(tokio::task::coop::poll_proceed(context));
        let now = Instant::now();
        loop {
            let shared = &*self.control.shared;
            let mut state = shared.state.lock();
            if state.last_poll.replace(now).is_none() {
                shared.wake_group.notify_one();
            }
            let result = if state.event.is_some() || state.in_listener {
                state.poller = Some(context.waker().clone());
                drop(state);
                match ready!(self.poll_listener(context)) {
                    Ok(()) => continue,
                    failed => failed,
                }
            } else if self.next_auto_commit.is_some_and(|due| due < now) {
                drop(state);
                self.next_auto_commit = Some(now + shared.config.auto_commit_interval);
                drop(self.control.commit_async());
                continue;
            } else if let Some(error) = state.error.take() {
                Err(error)
            } else {
                match self.read(&mut state, limit, records, now) {
                    // The lock was released meanwhile, so the wake-up for this would have been missed.
                    Ok(()) if records.is_empty() && (state.event.is_some() || state.error.is_some()) => continue,
                    Ok(()) if records.is_empty() => {
                        state.poller = Some(context.waker().clone());
                        return Poll::Pending;
                    }
                    result => result,
                }
            };
            budget.made_progress();
            return Poll::Ready(result);
        }
    }

    /// Reads records from one partition. An error is returned only if no record is.
    fn read(
        &self,
        state: &mut MutexGuard<'_, State>,
        limit: usize,
        records: &mut Vec<ConsumerRecord<KD::Output, VD::Output>>,
        now: Instant,
    ) -> Result<(), ConsumeError> {
        let shared = &self.control.shared;
        while records.len() < limit
            && let Some(partition) = state.ready.pop_front()
        {
            let wants_room = state.fetcher_wants_room;
            let Some(cursor) = state.cursors.get_mut(&partition) else { continue };
            if !cursor.has_pending() {
                cursor.listed = false;
                continue;
            }
            let version = cursor.version();
            let reader = cursor.reading_mut().and_then(|reading| {
                let make_room = |_: &Reader| {
                    if wants_room {
                        shared.wake_fetcher.notify_one();
                    }
                };
                Some((reading.reader.take().or_else(|| reading.next_chunk().inspect(make_room))?, reading.polled))
            });
            let Some((reader, position)) = reader else {
                if !records.is_empty() {
                    state.ready.push_front(partition);
                    break;
                }
                let error = cursor.error.take().expect("news is records or an error");
                cursor.listed = false;
                if !matches!(error, ConsumeError::Truncated { .. }) {
                    cursor.backoff = Some((now + ERROR_PAUSE, shared.cluster.metadata().leader(&partition).ok()));
                }
                shared.wake_fetcher.notify_one();
                return Err(error);
            };

            let mut lease = Lease { partition, version, position, reader };
            let before = records.len();
            let stop = MutexGuard::unlocked(state, || self.decode(&mut lease, limit, records));
            let Lease { partition, version, position, reader } = lease;
            let Some(cursor) = state.cursors.get_mut(&partition) else {
                records.truncate(before);
                continue;
            };
            let current = cursor.version() == version;
            let Some(reading) = cursor.reading_mut().filter(|_| current) else {
                records.truncate(before);
                state.ready.push_back(partition);
                continue;
            };
            reading.polled = position;
            match stop {
                // A partition keeps its turn until its completed fetch is drained.
                Stop::Enough | Stop::Undeserializable(_) => {
                    reading.reader = Some(reader);
                    state.ready.push_front(partition);
                    return if let Stop::Undeserializable(error) = stop { Err(error) } else { Ok(()) };
                }
                Stop::Exhausted => {}
                Stop::Corrupt(error) => {
                    cursor.rewind();
                    cursor.error = Some(error);
                }
            }
            state.ready.push_back(partition);
        }
        Ok(())
    }

    fn decode(
        &self,
        lease: &mut Lease,
        limit: usize,
        records: &mut Vec<ConsumerRecord<KD::Output, VD::Output>>,
    ) -> Stop {
        let Lease { partition, position, reader, .. } = lease;
        if records.is_empty() {
            records.reserve_exact(limit.min(RESERVED_RECORDS));
        }
        while records.len() < limit && reader.held.is_none() {
            let before = *position;
            let record = match reader.next(position) {
                Ok(Some(record)) => record,
                Ok(None) => return Stop::Exhausted,
                Err(error) => {
                    let partition = partition.clone();
                    let problem = error.to_string();
                    return Stop::Corrupt(ConsumeError::Corrupt { partition, offset: position.offset, problem });
                }
            };
            match self.deserialize(partition, record) {
                Ok(record) => records.push(record),
                Err(error) => reader.held = Some((error, std::mem::replace(position, before))),
            }
        }
        match reader.held.take_if(|_| records.is_empty()) {
            Some((error, after)) => {
                *position = after;
                Stop::Undeserializable(error)
            }
            None => Stop::Enough,
        }
    }

    #[inline]
    fn deserialize(
        &self,
        partition: &TopicPartition,
        Record { offset, timestamp, key, value, headers }: Record,
    ) -> Result<ConsumerRecord<KD::Output, VD::Output>, ConsumeError> {
        let failed = |cause: crate::BoxError| ConsumeError::Deserialize {
            partition: partition.clone(),
            offset,
            cause: cause.into(),
        };
        let (keys, values) = &self.deserializers;
        Ok(ConsumerRecord {
            key: key.map(|key| keys.deserialize(partition.topic(), key)).transpose().map_err(failed)?,
            value: value.map(|value| values.deserialize(partition.topic(), value)).transpose().map_err(failed)?,
            headers: headers.into_iter().map(|header| Header { name: header.key, value: header.value }).collect(),
            partition: partition.clone(),
            offset,
            timestamp,
        })
    }
}
