//! The rules for sharing `queued.max.request.bytes` among connections. This is a pure core; `memory.rs` is its shell.
//!
//! A connection asks before it takes memory for a request, and waits if there is none. That alone would let clients who
//! stop halfway keep everything, so under pressure the connections that have been *stalled* longest are closed. And it
//! would deadlock when many requests are each half read, so one connection at a time may *overdraw*.
//!
//! A response's size is known only once it exists. It is entered as it is, and may take the total over the limit.

use std::collections::BTreeSet;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tokio::time::Instant;

/// Longer than a fetch usually waits. Nobody who is stalled for less is closed, unless memory is far over the limit.
const GRACE: Duration = Duration::from_secs(1);
/// Clients send nothing larger unless told to.
const USUAL_REQUEST_BYTES: usize = 2 << 20;
/// An overdraft ends when its holder is down to this.
const REPAID_BYTES: usize = 256 << 10;

pub type Id = u64;

/// Those who wait are served in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Wish {
    /// Whether the connection has yet to complete a request of about this size.
    pub is_unproven: bool,
    pub request_bytes: usize,
    /// What the connection would hold in all.
    pub total: usize,
    /// False if it has writes under way, whose memory will come free by itself.
    pub may_overdraw: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Granted,
    Evicted,
}

pub struct Ledger {
    limit: usize,
    /// Without what the overdrawn connection holds.
    used: usize,
    accounts: FxHashMap<Id, Account>,
    waiting: BTreeSet<(Wish, Id)>,
    overdrawn: Option<Id>,
    /// For the shell to deliver.
    pub verdicts: Vec<(Id, Verdict)>,
}

#[derive(Default)]
struct Account {
    held: usize,
    stalled_since: Option<Instant>,
    wish: Option<Wish>,
    is_evicted: bool,
}

impl Ledger {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            used: 0,
            accounts: FxHashMap::default(),
            waiting: BTreeSet::new(),
            overdrawn: None,
            verdicts: vec![],
        }
    }

    /// Enters what a connection holds, and withdraws its wish. It is stalled while it is up to its client, or to a
    /// timeout that the client chose, when that memory comes free.
    pub fn hold(&mut self, id: Id, bytes: usize, stalled_since: Option<Instant>) {
        self.withdraw(id);
        self.enter(id, bytes).stalled_since = stalled_since;
        if bytes == 0 {
            self.accounts.remove(&id);
        }
        self.grant();
    }

    /// Returns whether the wish is granted at once. Otherwise a verdict follows.
    pub fn ask(&mut self, id: Id, wish: Wish) -> bool {
        self.withdraw(id);
        let is_first = self.overdrawn == Some(id) || self.waiting.first().is_none_or(|(first, _)| wish < *first);
        if is_first && self.try_grant(id, wish) {
            return true;
        }
        // From here on it is the broker that keeps it waiting.
        let account = self.accounts.entry(id).or_default();
        (account.wish, account.stalled_since) = (Some(wish), None);
        self.waiting.insert((wish, id));
        self.grant();
        false
    }

    pub fn is_under_pressure(&self) -> bool {
        self.used > self.limit || !self.waiting.is_empty()
    }

    /// No more responses should be made until the evicted have let go.
    pub fn is_swamped(&self) -> bool {
        self.used > self.limit.saturating_add(self.limit / 4)
    }

    /// Chooses the connections to close. Returns whether any that were chosen still hold memory.
    pub fn evict(&mut self, now: Instant) -> bool {
        let grace = if self.is_swamped() { Duration::ZERO } else { GRACE };
        let more = |(wish, id): &(Wish, Id)| wish.total.saturating_sub(self.accounts[id].held);
        let wished: usize = self.waiting.iter().map(more).sum();
        let room = self.waiting.iter().map(|(wish, _)| self.room_for(*wish)).min().unwrap_or(self.limit);
        let mut leaving: usize = self.accounts.values().filter(|it| it.is_evicted).map(|it| it.held).sum();
        let stalled = self.accounts.iter().filter(|(_, account)| !account.is_evicted);
        let mut stalled: Vec<_> = stalled.filter_map(|(id, account)| Some((account.stalled_since?, *id))).collect();
        stalled.sort_unstable();
        for (_, id) in stalled.into_iter().take_while(|(since, _)| *since + grace <= now) {
            if self.used + wished <= room.saturating_add(leaving) {
                break;
            }
            let account = self.accounts.entry(id).or_default();
            account.is_evicted = true;
            leaving += account.held;
            self.verdicts.push((id, Verdict::Evicted));
        }
        leaving > 0
    }

    fn grant(&mut self) {
        while let Some(&(wish, id)) = self.waiting.first() {
            // One that may not overdraw does not keep the overdraft from one that may.
            let behind = || self.waiting.iter().find(|(wish, _)| wish.may_overdraw && self.overdrawn.is_none());
            let (wish, id) = if self.fits(id, wish) { (wish, id) } else { behind().copied().unwrap_or((wish, id)) };
            if !self.try_grant(id, wish) {
                return;
            }
            self.withdraw(id);
            self.verdicts.push((id, Verdict::Granted));
        }
    }

    fn try_grant(&mut self, id: Id, wish: Wish) -> bool {
        if !self.fits(id, wish) {
            if !wish.may_overdraw || self.overdrawn.is_some() {
                return false;
            }
            self.used -= self.held(id);
            self.overdrawn = Some(id);
        }
        self.enter(id, wish.total);
        true
    }

    fn fits(&self, id: Id, wish: Wish) -> bool {
        if self.overdrawn == Some(id) {
            return wish.may_overdraw;
        }
        self.used - self.held(id) + wish.total <= self.room_for(wish)
    }

    /// A quarter is kept for the usual requests of clients that are known to finish them.
    fn room_for(&self, wish: Wish) -> usize {
        if wish.request_bytes <= USUAL_REQUEST_BYTES && !wish.is_unproven {
            self.limit
        } else {
            self.limit - self.limit / 4
        }
    }

    fn held(&self, id: Id) -> usize {
        self.accounts.get(&id).map_or(0, |account| account.held)
    }

    fn enter(&mut self, id: Id, bytes: usize) -> &mut Account {
        let account = self.accounts.entry(id).or_default();
        let before = std::mem::replace(&mut account.held, bytes);
        if self.overdrawn != Some(id) {
            self.used = self.used - before + bytes;
        } else if bytes < before && bytes <= REPAID_BYTES {
            self.overdrawn = None;
            self.used += bytes;
        }
        account
    }

    fn withdraw(&mut self, id: Id) {
        if let Some(wish) = self.accounts.get_mut(&id).and_then(|account| account.wish.take()) {
            self.waiting.remove(&(wish, id));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn wish(total: usize) -> Wish {
        Wish { is_unproven: false, request_bytes: total, total, may_overdraw: true }
    }

    #[test]
    fn one_request_may_be_larger_than_the_limit_and_the_next_waits_for_it() {
        let mut ledger = Ledger::new(8 * MIB);
        assert!(ledger.ask(1, wish(50 * MIB)) && ledger.ask(1, wish(100 * MIB)));
        assert!(!ledger.ask(2, wish(50 * MIB)));
        assert!(ledger.ask(3, wish(MIB)), "a usual request does not wait behind a large one");
        ledger.hold(1, 0, None);
        assert_eq!(ledger.verdicts, [(2, Verdict::Granted)]);
    }

    #[test]
    fn only_those_long_stalled_are_evicted_and_only_as_many_as_it_takes() {
        let (mut ledger, start) = (Ledger::new(4 * MIB), Instant::now());
        for (id, stalled) in [(1, None), (2, Some(start + GRACE / 2)), (3, Some(start)), (4, Some(start + GRACE))] {
            ledger.hold(id, MIB, stalled);
        }
        assert!(!ledger.evict(start + GRACE * 9), "nobody needs the memory");
        assert!(!ledger.ask(5, Wish { may_overdraw: false, ..wish(MIB) }));
        assert!(!ledger.evict(start + GRACE / 2));
        assert!(ledger.evict(start + GRACE * 9) && ledger.evict(start + GRACE * 9));
        ledger.hold(3, 0, None);
        assert_eq!(ledger.verdicts, [(3, Verdict::Evicted), (5, Verdict::Granted)]);
    }

    #[test]
    fn unread_responses_far_over_the_limit_get_no_grace() {
        let (mut ledger, now) = (Ledger::new(4 * MIB), Instant::now());
        (1..=6).for_each(|id| ledger.hold(id, MIB, Some(now)));
        assert!(ledger.is_swamped() && ledger.evict(now));
        assert_eq!(ledger.verdicts, [(1, Verdict::Evicted), (2, Verdict::Evicted)]);
    }

    #[test]
    fn honest_requests_of_any_size_all_complete_within_the_limit() {
        for seed in 0..200 {
            let (mut random, mut ledger) = (fastrand::Rng::with_seed(seed), Ledger::new(8 * MIB));
            // Each has a size, and how much of it was asked for.
            let mut requests: Vec<_> = (0..40).map(|_| (random.usize(1..20 * MIB) >> random.u32(..6), 0)).collect();
            let mut running: Vec<Id> = (0..40).collect();
            while !running.is_empty() {
                let id = running.swap_remove(random.usize(..running.len()));
                let (size, asked) = &mut requests[id as usize];
                if asked == size {
                    ledger.hold(id, 0, None);
                } else {
                    *asked = (*asked * 2).max(16 << 10).min(*size);
                    running.extend(
                        ledger
                            .ask(id, Wish { is_unproven: id < 20, request_bytes: *size, ..wish(*asked) })
                            .then_some(id),
                    );
                }
                running.extend(ledger.verdicts.drain(..).map(|(id, _)| id));
                assert!(ledger.used <= 8 * MIB, "seed {seed}");
            }
            assert!(ledger.accounts.is_empty() && ledger.used == 0, "seed {seed} deadlocks");
        }
    }
}
