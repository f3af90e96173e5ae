//! Tests whether a shard still leads, by writing a record. No write commits once the followers have another leader.

use std::time::Duration;

use highwater_metadata::{MonotonicTime, Offset};
use kafka_protocol::ResponseError;

/// How soon the record is offered again, if the log refused it.
const RETRY: Duration = Duration::from_millis(500);
/// An unconfirmed shard tells clients to retry here for this long. That is less than any session that a new coordinator
/// would restart.
const MAX_UNCONFIRMED_WAIT: Duration = Duration::from_secs(3);

#[derive(Debug, Default)]
pub struct LeadershipCheck {
    state: State,
    /// When the current check began.
    since: MonotonicTime,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    #[default]
    Confirmed,
    /// The shard will append a record at this time.
    Unconfirmed { retry: MonotonicTime },
    /// The shell holds a batch with that record.
    Offered,
    /// The leadership is confirmed when the high watermark reaches the end of that batch.
    Confirming { end: Offset },
}

impl LeadershipCheck {
    /// Starts a check, because another broker may have taken over without this one hearing of it.
    pub fn require(&mut self, now: MonotonicTime) {
        if self.is_confirmed() {
            self.since = now;
        }
        self.state = State::Unconfirmed { retry: now };
    }

    pub fn is_confirmed(&self) -> bool {
        self.state == State::Confirmed
    }

    /// Fails with the error for a request, unless the leadership is confirmed.
    pub fn admit(&self, now: MonotonicTime) -> Result<(), ResponseError> {
        match self.state {
            State::Confirmed => Ok(()),
            _ if now < self.since + MAX_UNCONFIRMED_WAIT => Err(ResponseError::CoordinatorLoadInProgress),
            _ => Err(ResponseError::NotCoordinator),
        }
    }

    /// Returns when [`Self::poll_write`] is next due.
    pub fn poll_timeout(&self) -> Option<MonotonicTime> {
        if let State::Unconfirmed { retry } = self.state { Some(retry) } else { None }
    }

    /// Returns whether the shard's next batch must be a record that changes nothing.
    pub fn poll_write(&mut self, now: MonotonicTime) -> bool {
        let is_due = self.poll_timeout().is_some_and(|retry| retry <= now);
        if is_due {
            self.state = State::Offered;
        }
        is_due
    }

    /// Returns whether the appended batch was that of this check.
    pub fn handle_appended(&mut self, end: Offset) -> bool {
        let is_ours = self.state == State::Offered;
        if is_ours {
            self.state = State::Confirming { end };
        }
        is_ours
    }

    pub fn handle_append_failed(&mut self, now: MonotonicTime) {
        if self.state == State::Offered {
            self.state = State::Unconfirmed { retry: now + RETRY };
        }
    }

    /// Returns whether this has confirmed the leadership.
    pub fn handle_high_watermark(&mut self, high_watermark: Offset) -> bool {
        let confirms = matches!(self.state, State::Confirming { end } if end <= high_watermark);
        if confirms {
            self.state = State::Confirmed;
        }
        confirms
    }
}
