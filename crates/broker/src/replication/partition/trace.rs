//! Starts, feeds and ends a leader's [`Trace`]. Without one, a write or a fetch only finds that there is none.

use std::sync::atomic::Ordering::Relaxed;

use highwater_metadata::Offset;
use highwater_metadata::query::TraceReport;
use tokio::time::Instant;

use super::{Partition, PartitionState};
use crate::replica::trace::{Reader, Trace};

impl Partition {
    /// Starts or prolongs the trace, and returns what it has so far. Only a leader has one.
    pub fn trace(&self, keep: Option<Offset>) -> Option<TraceReport> {
        let state = &mut *self.state.lock();
        let epoch = state.replica.leads()?;
        let now = Instant::now();
        state.trace.take_if(|trace| trace.has_ended(&state.replica, now));
        self.is_traced.store(true, Relaxed);
        // A fetch session reads only the partitions that have woken it, so an idle consumer would stay unseen.
        state.fetch_watchers.wake();
        Some(state.trace.get_or_insert_with(|| Box::new(Trace::new(epoch, now))).report(&state.replica, keep, now))
    }

    pub fn is_traced(&self) -> bool {
        self.is_traced.load(Relaxed)
    }

    /// Notes that a consumer gets the records from `from` up to `to`, which may be none.
    #[cold]
    pub fn trace_fetch(&self, reader: Reader<'_>, from: Offset, to: Offset) {
        let state = &mut *self.state.lock();
        self.trace_change(state);
        if let Some(trace) = &mut state.trace {
            trace.on_fetch(reader, from, to, Instant::now());
        }
    }

    #[cold]
    pub(super) fn trace_change(&self, state: &mut PartitionState) {
        let now = Instant::now();
        state.trace.take_if(|trace| trace.has_ended(&state.replica, now));
        match &mut state.trace {
            Some(trace) => trace.on_change(&state.replica, now),
            None => self.is_traced.store(false, Relaxed),
        }
    }
}
