//! Charges one connection's requests, and says for how long it is muted.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use highwater_metadata::MonotonicTime;
use highwater_metadata::quota::{QuotaEntity, QuotaKind};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::QuotaManager;
use super::allowances::Share;
use crate::token_bucket::Ticket;

/// A muted connection cannot always tell that its client has gone, so even a huge debt mutes it only this long.
const LONGEST_MUTE: Duration = Duration::from_secs(600);
/// Request time is not charged beyond a debt of this many windows, since its delays are too short to pay more off.
const MAX_TIME_DEBT_WINDOWS: u32 = 10;
/// A shorter delay cannot be told to the client. Its debt stays, and adds up.
const SHORTEST_DELAY: Duration = Duration::from_millis(1);

/// What a request is charged for. Each but an unacknowledged write is also charged for its time.
#[derive(Clone, Copy, Debug)]
pub enum Usage {
    Produce { bytes: usize, is_acknowledged: bool },
    Fetch { bytes: usize },
    Other,
}

/// How much a fetch may return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FetchLimit {
    Unlimited,
    Bytes(usize),
    /// The client is in debt, and this connection has not waited for its turn. It gets no records, and is muted.
    Nothing,
}

pub struct ConnectionQuota {
    manager: Arc<QuotaManager>,
    /// This is cleared once it is known that no quota on request time applies.
    is_timed: AtomicBool,
    is_muted: AtomicBool,
    /// Only the connection's task takes this lock. It is empty until the cluster has a quota.
    state: Mutex<Option<Box<State>>>,
}

#[derive(Default)]
struct State {
    /// `shares` holds for this generation of the quotas, and for this user and client id.
    generation: u64,
    user: String,
    client_id: String,
    /// These are in the order of [`QuotaKind::ALL`].
    shares: [Option<Share>; 3],
    /// The charges for which the connection is muted, each with the latest time at which that ends.
    owed: [Option<(Ticket, MonotonicTime)>; 3],
    has_waited_to_fetch: bool,
    /// The time that has been spent on the connection and not yet charged, and the start of the current poll.
    busy: Duration,
    polled_since: Option<Instant>,
}

impl ConnectionQuota {
    pub fn new(manager: Arc<QuotaManager>) -> Arc<Self> {
        Arc::new(Self { manager, is_timed: true.into(), is_muted: false.into(), state: Mutex::default() })
    }

    /// Runs the connection's future. Under a quota on request time, this measures how long it is polled. So the time for
    /// reading, decrypting and writing counts, and the time for which a request waits does not.
    pub async fn time<F: Future>(&self, mut connection: Pin<Box<F>>) -> F::Output {
        poll_fn(|task| {
            if !self.manager.has_quotas() || !self.is_timed.load(Ordering::Relaxed) {
                return connection.as_mut().poll(task);
            }
            self.with_state(|state| state.polled_since = Some(Instant::now()));
            let polled = connection.as_mut().poll(task);
            self.with_state(|state| state.busy += state.polled_since.take().map_or(Duration::ZERO, |it| it.elapsed()));
            polled
        })
        .await
    }

    /// Charges a request, and returns the throttle time for its response. Unless that is zero, the connection is muted.
    #[inline]
    pub fn charge(&self, principal: &str, client_id: Option<&str>, usage: Usage) -> Duration {
        if self.manager.has_quotas() { self.charge_shares(principal, client_id, usage) } else { Duration::ZERO }
    }

    /// Returns how much the next fetch may return. The limit keeps one response from causing a long mute.
    #[inline]
    pub fn fetch_limit(&self, principal: &str, client_id: Option<&str>) -> FetchLimit {
        if !self.manager.has_quotas() {
            return FetchLimit::Unlimited;
        }
        self.with_state(|state| {
            self.look_up(state, principal, client_id);
            let Some(Share { allowance, rate }) = &state.shares[QuotaKind::ConsumerByteRate as usize] else {
                return FetchLimit::Unlimited;
            };
            let debt = allowance.lock().bucket.debt(*rate, self.manager.env.clock.now());
            if debt < 2 * SHORTEST_DELAY || state.has_waited_to_fetch {
                FetchLimit::Bytes((rate.per_second * rate.burst.as_secs_f64()) as usize)
            } else {
                FetchLimit::Nothing
            }
        })
    }

    /// Returns whether the connection must not take another request before [`Self::unmuted`] has returned.
    #[inline]
    pub fn is_muted(&self) -> bool {
        self.is_muted.load(Ordering::Relaxed)
    }

    /// Waits until the mute is over, which is sooner if a quota is raised or removed. This is safe to cancel.
    pub async fn unmuted(&self) {
        let _muted = self.manager.counters.count_as_muted();
        loop {
            let changed = pin!(self.manager.changed.notified());
            match self.with_state(|state| self.remaining_mute(state)) {
                Duration::ZERO => return self.is_muted.store(false, Ordering::Relaxed),
                left => _ = timeout(left, changed).await,
            }
        }
    }

    fn charge_shares(&self, principal: &str, client_id: Option<&str>, usage: Usage) -> Duration {
        self.with_state(|state| {
            self.look_up(state, principal, client_id);
            let mut busy = std::mem::take(&mut state.busy);
            if let Some(since) = &mut state.polled_since {
                let now = Instant::now();
                busy += now - std::mem::replace(since, now);
            }
            let time = Some(busy.as_micros() as u64);
            let amounts = match usage {
                Usage::Produce { bytes, is_acknowledged } => {
                    [Some(bytes as u64), None, time.filter(|_| is_acknowledged)]
                }
                Usage::Fetch { bytes } => [None, Some(bytes as u64), time],
                Usage::Other => [None, None, time],
            };
            let delays =
                QuotaKind::ALL.map(|kind| amounts[kind as usize].and_then(|it| self.charge_one(state, kind, it)));
            if let Usage::Fetch { .. } = usage {
                state.has_waited_to_fetch = delays[QuotaKind::ConsumerByteRate as usize].is_some();
            }
            let delay = delays.into_iter().flatten().max();
            self.is_muted.fetch_or(delay.is_some(), Ordering::Relaxed);
            delay.unwrap_or_default()
        })
    }

    fn charge_one(&self, state: &mut State, kind: QuotaKind, amount: u64) -> Option<Duration> {
        let Share { allowance, rate } = state.shares[kind as usize].as_ref()?;
        let now = self.manager.env.clock.now();
        let mut allowance = allowance.lock();
        let is_time = kind == QuotaKind::RequestPercentage;
        let is_forgiven = is_time && allowance.bucket.debt(*rate, now) > rate.burst * MAX_TIME_DEBT_WINDOWS;
        let ticket = allowance.bucket.charge(if is_forgiven { 0 } else { amount }, *rate, now);
        // As in Kafka, request time delays by one window at most, so that heartbeats keep their sessions alive.
        let delay = allowance.bucket.delay(ticket, *rate, now).min(if is_time { rate.burst } else { LONGEST_MUTE });
        if delay < SHORTEST_DELAY {
            return None;
        }
        allowance.throttled += delay;
        state.owed[kind as usize] = Some((ticket, now + delay));
        self.manager.counters.on_throttled(kind, delay);
        Some(delay)
    }

    fn remaining_mute(&self, state: &mut State) -> Duration {
        if state.generation != self.manager.generation.load(Ordering::Acquire) {
            self.find_shares(state);
        }
        let now = self.manager.env.clock.now();
        let remaining = state.shares.iter().zip(&mut state.owed).filter_map(|(share, owed)| {
            let (Share { allowance, rate }, (ticket, latest)) = share.as_ref().zip(*owed)?;
            let left = allowance.lock().bucket.delay(ticket, *rate, now).min(latest - now);
            owed.take_if(|_| left < SHORTEST_DELAY).is_none().then_some(left)
        });
        remaining.max().unwrap_or_default()
    }

    fn look_up(&self, state: &mut State, principal: &str, client_id: Option<&str>) {
        let user = shorten(principal.strip_prefix("User:").unwrap_or(principal));
        let client_id = shorten(client_id.unwrap_or_default());
        let generation = self.manager.generation.load(Ordering::Acquire);
        if (state.generation, state.user.as_str(), state.client_id.as_str()) != (generation, user, client_id) {
            user.clone_into(&mut state.user);
            client_id.clone_into(&mut state.client_id);
            self.find_shares(state);
        }
    }

    fn find_shares(&self, state: &mut State) {
        let QuotaManager { env, window, generation, allowances, .. } = &*self.manager;
        state.generation = generation.load(Ordering::Acquire);
        let mut allowances = allowances.lock();
        for kind in QuotaKind::ALL {
            let share = allowances.share(kind, &state.user, &state.client_id, *window, env.clock.now());
            let old = std::mem::replace(&mut state.shares[kind as usize], share);
            let both = old.as_ref().zip(state.shares[kind as usize].as_ref());
            // A ticket means nothing to another bucket.
            state.owed[kind as usize]
                .take_if(|_| both.is_none_or(|(old, new)| !Arc::ptr_eq(&old.allowance, &new.allowance)));
        }
        self.is_timed.store(state.shares[QuotaKind::RequestPercentage as usize].is_some(), Ordering::Relaxed);
    }

    fn with_state<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        work(self.state.lock().get_or_insert_default())
    }
}

/// Bounds the memory of a name. What is left is still too long to be the name in any quota.
fn shorten(name: &str) -> &str {
    &name[..name.ceil_char_boundary((QuotaEntity::LONGEST_NAME + 1).min(name.len()))]
}
