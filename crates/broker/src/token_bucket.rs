//! The token bucket behind client quotas and replication throttles. It holds no lock or clock.

use std::time::Duration;

use highwater_metadata::MonotonicTime;

/// Pays for work after it is done, in the order in which it was charged. The debt is not kept as a time, so a new rate
/// applies to it at once.
#[derive(Debug, Default)]
pub struct TokenBucket {
    charged: u64,
    paid: f64,
    /// This is `None` until the first use, when the bucket is full.
    updated: Option<MonotonicTime>,
}

#[derive(Clone, Copy, Debug)]
pub struct Rate {
    pub per_second: f64,
    /// For how long an unused rate is saved up.
    pub burst: Duration,
}

/// A place in the order of a [`TokenBucket`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticket(u64);

impl TokenBucket {
    /// Returns all that was ever charged.
    pub fn total(&self) -> u64 {
        self.charged
    }

    pub fn charge(&mut self, amount: u64, rate: Rate, now: MonotonicTime) -> Ticket {
        self.refill(rate, now);
        self.charged += amount;
        Ticket(self.charged)
    }

    /// Returns how long it takes at this rate until everything up to `ticket` has been paid for.
    pub fn delay(&mut self, ticket: Ticket, rate: Rate, now: MonotonicTime) -> Duration {
        self.refill(rate, now);
        let owed = (ticket.0 as f64 - self.paid).max(0.0);
        Duration::try_from_secs_f64(owed / rate.per_second).unwrap_or(Duration::MAX)
    }

    /// Like [`Self::delay`], for everything that has been charged.
    pub fn debt(&mut self, rate: Rate, now: MonotonicTime) -> Duration {
        self.delay(Ticket(self.charged), rate, now)
    }

    fn refill(&mut self, rate: Rate, now: MonotonicTime) {
        // A user of the bucket that is stopped altogether must not use up the time of the others.
        if rate.per_second > 0.0 {
            let earned = rate.per_second * self.updated.map_or(rate.burst, |updated| now - updated).as_secs_f64();
            self.paid = (self.paid + earned).min(self.charged as f64 + rate.per_second * rate.burst.as_secs_f64());
            self.updated = self.updated.max(Some(now));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_raised_rate_applies_to_what_is_owed_and_only_a_burst_is_saved_up() {
        let at = MonotonicTime::from_millis;
        let rate = |per_second| Rate { per_second, burst: Duration::from_secs(1) };
        let mut bucket = TokenBucket::default();
        let ticket = bucket.charge(1001, rate(1.0), at(0));
        assert_eq!(bucket.delay(ticket, rate(1.0), at(5000)), Duration::from_secs(995));
        assert_eq!(bucket.delay(ticket, rate(1000.0), at(6000)), Duration::ZERO);

        let first = bucket.charge(3000, rate(1000.0), at(1_000_000));
        bucket.charge(1000, rate(1000.0), at(1_000_000));
        assert_eq!(bucket.delay(first, rate(1000.0), at(1_000_000)), Duration::from_secs(2));
        assert_eq!(bucket.debt(rate(1000.0), at(1_001_000)), Duration::from_secs(2));
        assert_eq!(bucket.debt(rate(0.0), at(2_000_000)), Duration::MAX, "a rate of zero lets nothing pass");
    }
}
