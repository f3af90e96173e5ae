//! The rules for sharing `queued.max.request.bytes` among connections. This is a pure core, and `memory_pool.rs` is its
//! shell.
//!
//! A connection reserves memory before it reads a request, and waits if there is none. That alone would let clients
//! that stop halfway keep everything, so under pressure the connections that have been *stalled* longest are closed. It
//! would also deadlock when many requests are each half read, so one connection at a time may *overdraw*.
//!
//! A response's size is known only once it has been built. It is recorded as it is, and may take the total over the
//! limit.

use std::collections::BTreeSet;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tokio::time::Instant;

/// This is longer than a fetch usually waits. A connection that is stalled for less is closed only if memory is far
/// over the limit, and never while the broker waits for its request.
const GRACE: Duration = Duration::from_secs(1);
/// Clients send nothing larger unless told to.
const USUAL_REQUEST_BYTES: usize = 2 << 20;
/// An overdraft ends when its holder is down to this.
const REPAID_BYTES: usize = 256 << 10;

pub type LeaseId = u64;

/// A request for memory. Waiting reservations are granted in the order of this type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reservation {
    /// Whether the connection has yet to complete a request of about this size.
    pub is_unproven: bool,
    pub request_bytes: usize,
    /// What the connection would hold in all.
    pub total: usize,
    /// This is false if the connection has produce requests in flight, whose memory will be freed without its help.
    pub may_overdraw: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReservationResult {
    Granted,
    Evicted,
}

/// A connection is stalled while freeing its memory depends on its client, or on a timeout that the client chose.
#[derive(Clone, Copy, Debug)]
pub enum Stall {
    /// The broker has waited for a request, or for the rest of one, since then. That memory was reserved.
    Request(Instant),
    /// A response has waited to be ready, or to be read, since then.
    Response(Instant),
}

pub struct MemoryPoolState {
    limit: usize,
    /// The memory in use, without that of the overdrawn connection.
    used: usize,
    leases: FxHashMap<LeaseId, LeaseState>,
    waiting: BTreeSet<(Reservation, LeaseId)>,
    overdrawn: Option<LeaseId>,
    /// The results that the shell has yet to deliver.
    pub results: Vec<(LeaseId, ReservationResult)>,
}

#[derive(Default)]
struct LeaseState {
    held: usize,
    stall: Option<Stall>,
    reservation: Option<Reservation>,
    is_evicted: bool,
}

impl MemoryPoolState {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            used: 0,
            leases: FxHashMap::default(),
            waiting: BTreeSet::new(),
            overdrawn: None,
            results: vec![],
        }
    }

    /// Records what a connection holds, and withdraws its reservation.
    pub fn hold(&mut self, id: LeaseId, bytes: usize, stall: Option<Stall>) {
        self.withdraw(id);
        self.set_held(id, bytes).stall = stall;
        if bytes == 0 {
            self.leases.remove(&id);
        }
        self.grant();
    }

    /// Returns whether the reservation is granted at once. Otherwise a result follows later.
    pub fn reserve(&mut self, id: LeaseId, reservation: Reservation) -> bool {
        self.withdraw(id);
        let is_first = self.overdrawn == Some(id) || self.waiting.first().is_none_or(|(first, _)| reservation < *first);
        if is_first && self.try_grant(id, reservation) {
            return true;
        }
        // From here on the connection waits for the broker, so it does not count as stalled.
        let lease = self.leases.entry(id).or_default();
        lease.reservation = Some(reservation);
        lease.stall = None;
        self.waiting.insert((reservation, id));
        self.grant();
        false
    }

    pub fn is_under_pressure(&self) -> bool {
        self.used > self.limit || !self.waiting.is_empty()
    }

    /// While this is true, no more responses should be built until the evicted connections have freed their memory.
    pub fn is_far_over_limit(&self) -> bool {
        self.used > self.limit.saturating_add(self.limit / 4)
    }

    /// Chooses the connections to close. Returns whether any that were chosen still hold memory.
    pub fn evict(&mut self, now: Instant) -> bool {
        let response_grace = if self.is_far_over_limit() { Duration::ZERO } else { GRACE };
        let more = |(reservation, id): &(Reservation, LeaseId)| reservation.total.saturating_sub(self.leases[id].held);
        let requested: usize = self.waiting.iter().map(more).sum();
        let room = self.waiting.iter().map(|(reservation, _)| self.room_for(*reservation)).min().unwrap_or(self.limit);
        let mut leaving: usize = self.leases.values().filter(|it| it.is_evicted).map(|it| it.held).sum();
        let stalled = self.leases.iter().filter(|(_, lease)| !lease.is_evicted);
        let overdue_since = |stall| match stall {
            Stall::Request(since) => (since + GRACE <= now).then_some(since),
            Stall::Response(since) => (since + response_grace <= now).then_some(since),
        };
        let mut stalled: Vec<_> = stalled.filter_map(|(id, lease)| Some((overdue_since(lease.stall?)?, *id))).collect();
        stalled.sort_unstable();
        for (_, id) in stalled {
            if self.used + requested <= room.saturating_add(leaving) {
                break;
            }
            let lease = self.leases.entry(id).or_default();
            lease.is_evicted = true;
            leaving += lease.held;
            self.results.push((id, ReservationResult::Evicted));
        }
        leaving > 0
    }

    fn grant(&mut self) {
        while let Some(&(reservation, id)) = self.waiting.first() {
            // A reservation that may not overdraw must not block a later one that may.
            let behind =
                || self.waiting.iter().find(|(reservation, _)| reservation.may_overdraw && self.overdrawn.is_none());
            let (reservation, id) = if self.fits(id, reservation) {
                (reservation, id)
            } else {
                behind().copied().unwrap_or((reservation, id))
            };
            if !self.try_grant(id, reservation) {
                return;
            }
            self.withdraw(id);
            self.results.push((id, ReservationResult::Granted));
        }
    }

    fn try_grant(&mut self, id: LeaseId, reservation: Reservation) -> bool {
        if !self.fits(id, reservation) {
            if !reservation.may_overdraw || self.overdrawn.is_some() {
                return false;
            }
            self.used -= self.held(id);
            self.overdrawn = Some(id);
        }
        self.set_held(id, reservation.total);
        true
    }

    fn fits(&self, id: LeaseId, reservation: Reservation) -> bool {
        if self.overdrawn == Some(id) {
            return reservation.may_overdraw;
        }
        self.used - self.held(id) + reservation.total <= self.room_for(reservation)
    }

    /// A quarter of the limit is kept for the usual requests of clients that are known to finish them.
    fn room_for(&self, reservation: Reservation) -> usize {
        if reservation.request_bytes <= USUAL_REQUEST_BYTES && !reservation.is_unproven {
            self.limit
        } else {
            self.limit - self.limit / 4
        }
    }

    fn held(&self, id: LeaseId) -> usize {
        self.leases.get(&id).map_or(0, |lease| lease.held)
    }

    fn set_held(&mut self, id: LeaseId, bytes: usize) -> &mut LeaseState {
        let lease = self.leases.entry(id).or_default();
        let before = std::mem::replace(&mut lease.held, bytes);
        if self.overdrawn != Some(id) {
            self.used = self.used - before + bytes;
        } else if bytes < before && bytes <= REPAID_BYTES {
            self.overdrawn = None;
            self.used += bytes;
        }
        lease
    }

    fn withdraw(&mut self, id: LeaseId) {
        if let Some(reservation) = self.leases.get_mut(&id).and_then(|lease| lease.reservation.take()) {
            self.waiting.remove(&(reservation, id));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn reservation(total: usize) -> Reservation {
        Reservation { is_unproven: false, request_bytes: total, total, may_overdraw: true }
    }

    #[test]
    fn one_request_may_be_larger_than_the_limit_and_the_next_waits_for_it() {
        let mut state = MemoryPoolState::new(8 * MIB);
        assert!(state.reserve(1, reservation(50 * MIB)) && state.reserve(1, reservation(100 * MIB)));
        assert!(!state.reserve(2, reservation(50 * MIB)));
        assert!(state.reserve(3, reservation(MIB)), "a usual request does not wait behind a large one");
        state.hold(1, 0, None);
        assert_eq!(state.results, [(2, ReservationResult::Granted)]);
    }

    #[test]
    fn only_those_long_stalled_are_evicted_and_only_as_many_as_it_takes() {
        let mut state = MemoryPoolState::new(4 * MIB);
        let start = Instant::now();
        for (id, stalled) in [(1, None), (2, Some(start + GRACE / 2)), (3, Some(start)), (4, Some(start + GRACE))] {
            state.hold(id, MIB, stalled.map(Stall::Request));
        }
        assert!(!state.evict(start + GRACE * 9), "nobody needs the memory");
        assert!(!state.reserve(5, Reservation { may_overdraw: false, ..reservation(MIB) }));
        assert!(!state.evict(start + GRACE / 2));
        assert!(state.evict(start + GRACE * 9) && state.evict(start + GRACE * 9));
        state.hold(3, 0, None);
        assert_eq!(state.results, [(3, ReservationResult::Evicted), (5, ReservationResult::Granted)]);
    }

    #[test]
    fn unread_responses_far_over_the_limit_get_no_grace() {
        let mut state = MemoryPoolState::new(4 * MIB);
        let now = Instant::now();
        state.hold(0, MIB, Some(Stall::Request(now)));
        (1..=5).for_each(|id| state.hold(id, MIB, Some(Stall::Response(now))));
        assert!(state.is_far_over_limit() && state.evict(now));
        assert_eq!(state.results, [(1, ReservationResult::Evicted), (2, ReservationResult::Evicted)]);
    }

    #[test]
    fn honest_requests_of_any_size_all_complete_within_the_limit() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut state = MemoryPoolState::new(8 * MIB);
            // Each has a size, and how much of it was asked for.
            let mut requests: Vec<_> = (0..40).map(|_| (random.usize(1..20 * MIB) >> random.u32(..6), 0)).collect();
            let mut running: Vec<LeaseId> = (0..40).collect();
            while !running.is_empty() {
                let id = running.swap_remove(random.usize(..running.len()));
                let (size, asked) = &mut requests[id as usize];
                if asked == size {
                    state.hold(id, 0, None);
                } else {
                    *asked = (*asked * 2).max(16 << 10).min(*size);
                    running.extend(
                        state
                            .reserve(
                                id,
                                Reservation { is_unproven: id < 20, request_bytes: *size, ..reservation(*asked) },
                            )
                            .then_some(id),
                    );
                }
                running.extend(state.results.drain(..).map(|(id, _)| id));
                assert!(state.used <= 8 * MIB, "seed {seed}");
            }
            assert!(state.leases.is_empty() && state.used == 0, "seed {seed} deadlocks");
        }
    }
}
