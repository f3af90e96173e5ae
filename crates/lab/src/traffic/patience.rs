//! Decides when a client has given up on a record, since no request says so.

use std::time::{Duration, Instant};

use super::cause::AppliedFault;
use super::log::LogState;
use super::observations::{Answer, Observations};
use super::retries::Chain;
use super::writes::Writes;

/// A client that has no connection for this long has ended. A write with `acks=0` has arrived by then.
const GONE: Duration = Duration::from_secs(2);
/// A client that could send is given this long. The libraries' retries pause for a second at most, by default.
const IDLE: Duration = Duration::from_secs(10);
/// The libraries try to reconnect at least this often.
const RECONNECT: Duration = Duration::from_secs(35);
/// This is the longest default delivery timeout, which is librdkafka's.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(300);
/// A connection that closes this soon after its broker was told to end may have been closed by that.
const BROKER_END: Duration = Duration::from_secs(5);
/// How many later writes are searched for one that shows that the client has moved on.
const MAX_LATER_WRITES: usize = 1000;

/// Returns the time from which the record counts as given up, unless it is sent again before. Returns `None` while the
/// client waits for an answer, which may be to a retry.
pub(super) fn given_up_at(
    chain: &Chain,
    writes: &Writes<'_>,
    observations: &Observations,
    log: Option<&LogState>,
    faults: &[AppliedFault],
) -> Option<Instant> {
    let index = chain.last().write;
    let write = &writes.all[index];
    let failed_at = write.request.ended;
    if write.answer == Answer::NotExpected {
        return Some(failed_at + GONE);
    }
    let pauses = chain.sends.windows(2).map(|pair| {
        writes.all[pair[1].write].request.sent.saturating_duration_since(writes.all[pair[0].write].request.ended)
    });
    let idle = IDLE.max(pauses.max().unwrap_or_default() * 3);
    let calm_since = faults.iter().map(|fault| fault.at).fold(failed_at, Instant::max);

    let id = &write.request.client.id;
    let open = Vec::from_iter(observations.open_connections.values().filter(|open| open.client.id == *id));
    if open.is_empty() {
        let last = observations.closed_connections.iter().rfind(|(closed, _)| closed.client.id == *id);
        let Some((last, closed_at)) = last else { return Some(failed_at + GONE) };
        // After a fault has taken its last connection, the client may be pausing before it opens another.
        let was_dropped = faults.iter().any(|fault| {
            fault.ends_nodes()
                && fault.nodes.contains(&last.broker)
                && (fault.at..fault.at + BROKER_END).contains(closed_at)
        });
        return match was_dropped || last.is_broken {
            true => Some(calm_since.max(*closed_at) + RECONNECT),
            false => Some(*closed_at + GONE),
        };
    }
    let is_fatal = write.answer.error().is_some_and(|error| !error.is_retriable());
    let reaches_leader = matches!(log, Some(LogState::Read(log)) if open.iter().any(|open| open.broker == log.leader));
    match moved_on_at(writes, index) {
        Some(at) => Some(at + idle),
        None if open.iter().any(|open| !open.unanswered.is_empty()) => None,
        None if is_fatal || reaches_leader => Some(calm_since + idle),
        None => Some(failed_at + DELIVERY_TIMEOUT),
    }
}

/// Returns when the sender of a failed write went on with newer records for its partition. A library sends its retries
/// before those.
fn moved_on_at(writes: &Writes<'_>, index: usize) -> Option<Instant> {
    let failed = &writes.all[index];
    let later = writes.after(index).iter().take(MAX_LATER_WRITES).map(|&later| &writes.all[later]);
    let mut accepted = later.filter(|later| !later.answer.is_failure() && later.request.sent >= failed.request.ended);
    accepted.find(|later| writes.may_share_sender(failed, later)).map(|later| later.request.sent)
}
