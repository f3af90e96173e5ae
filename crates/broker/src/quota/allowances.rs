//! Decides which clients share an allowance, and bounds how many allowances there are. This holds no clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::MonotonicTime;
use highwater_metadata::quota::{ClientQuotas, QuotaEntity, QuotaKind};
use parking_lot::Mutex;

use crate::token_bucket::{Rate, TokenBucket};

/// Under a default quota each name gets an allowance, and clients choose their ids freely. Beyond this many, further
/// names share one allowance for each default.
const MAX_ALLOWANCES: usize = 10_000;
/// Unused allowances are looked for at most this often.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// One percent of a thread, in microseconds per second.
const PERCENT: f64 = 10_000.0;

/// What the clients that share one quota have used. Bytes are counted as such, and time in microseconds.
#[derive(Default)]
pub struct Allowance {
    pub bucket: TokenBucket,
    /// The sum of the delays that these clients were given.
    pub throttled: Duration,
}

/// A connection's hold on an allowance.
#[derive(Clone)]
pub struct Share {
    pub allowance: Arc<Mutex<Allowance>>,
    pub rate: Rate,
}

#[derive(Default)]
pub struct Allowances {
    quotas: ClientQuotas,
    /// Each is listed under those who share it, and with the entity whose quota they are under.
    by_clients: BTreeMap<(QuotaKind, QuotaEntity), (QuotaEntity, Share)>,
    next_sweep: MonotonicTime,
}

impl Allowances {
    /// A debt outlasts a change of its quota, but not its removal.
    pub fn set_quotas(&mut self, quotas: ClientQuotas) {
        self.by_clients.retain(|(kind, _), (entity, _)| quotas.get(entity, *kind).is_some());
        self.quotas = quotas;
    }

    /// Returns a client's share, if a quota of this kind applies to it.
    pub fn share(
        &mut self,
        kind: QuotaKind,
        user: &str,
        client_id: &str,
        burst: Duration,
        now: MonotonicTime,
    ) -> Option<Share> {
        let (entity, value) = self.quotas.resolve(kind, user, client_id)?;
        let rate =
            Rate { per_second: if kind == QuotaKind::RequestPercentage { value * PERCENT } else { value }, burst };
        let mut key = (kind, entity.for_client(user, client_id));
        if !self.by_clients.contains_key(&key) && !self.make_room(now) {
            key.1 = entity.clone();
        }
        let allowance = self.by_clients.get(&key).map(|(_, share)| share.allowance.clone()).unwrap_or_default();
        let share = Share { allowance, rate };
        self.by_clients.insert(key, (entity, share.clone()));
        Some(share)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (QuotaKind, &QuotaEntity, &Share)> {
        self.by_clients.iter().map(|((kind, clients), (_, share))| (*kind, clients, share))
    }

    /// Forgets the allowances that no connection holds and that have no debt, if there is no room otherwise.
    fn make_room(&mut self, now: MonotonicTime) -> bool {
        if self.by_clients.len() >= MAX_ALLOWANCES && now >= self.next_sweep {
            self.next_sweep = now + SWEEP_INTERVAL;
            self.by_clients.retain(|_, (_, Share { allowance, rate })| {
                Arc::strong_count(allowance) > 1 || !allowance.lock().bucket.debt(*rate, now).is_zero()
            });
        }
        self.by_clients.len() < MAX_ALLOWANCES
    }
}

#[cfg(test)]
mod tests {
    use highwater_metadata::quota::{EntityName, QuotaChange};

    use super::*;

    const KIND: QuotaKind = QuotaKind::ProducerByteRate;

    fn with_quota(user: Option<EntityName>, client_id: Option<EntityName>) -> Allowances {
        let mut quotas = ClientQuotas::default();
        quotas.apply(&QuotaChange { entity: QuotaEntity { user, client_id }, values: [(KIND, Some(1000.0))].into() });
        Allowances { quotas, ..Allowances::default() }
    }

    fn share(allowances: &mut Allowances, user: &str, client_id: &str, millis: u64) -> Share {
        allowances.share(KIND, user, client_id, Duration::from_secs(1), MonotonicTime::from_millis(millis)).unwrap()
    }

    #[test]
    fn clients_share_an_allowance_if_they_agree_in_what_the_quota_names() {
        let any = || Some(EntityName::Default);
        for (mut allowances, expected) in [
            (with_quota(any(), None), [true, false]),
            (with_quota(None, any()), [false, true]),
            (with_quota(any(), any()), [false, false]),
        ] {
            let first = share(&mut allowances, "alice", "app", 0);
            let others = [("alice", "job"), ("bob", "app")].map(|(user, id)| share(&mut allowances, user, id, 0));
            assert_eq!(others.map(|other| Arc::ptr_eq(&other.allowance, &first.allowance)), expected);
        }
    }

    #[test]
    fn ever_new_client_ids_take_bounded_memory_and_erase_no_debt() {
        let mut allowances = with_quota(None, Some(EntityName::Default));
        for number in 0..MAX_ALLOWANCES + 500 {
            let Share { allowance, rate } = share(&mut allowances, "alice", &number.to_string(), 0);
            allowance.lock().bucket.charge(if number == 0 { 100_000 } else { 2000 }, rate, MonotonicTime::default());
        }
        assert_eq!(allowances.iter().len(), MAX_ALLOWANCES + 1);

        assert_eq!(share(&mut allowances, "alice", "new", 5000).allowance.lock().bucket.total(), 0);
        assert_eq!(allowances.iter().len(), 3, "the first, the shared and the new one are left");
        assert_eq!(share(&mut allowances, "alice", "0", 5000).allowance.lock().bucket.total(), 100_000);
    }
}
