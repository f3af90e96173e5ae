//! Enforces the client quotas.
//!
//! A request is charged after the fact. If that puts its client in debt, the response says for how long, and the
//! connection is muted until the debt up to that request is paid. While the cluster has no quota, a request costs one
//! relaxed load here. A connection to which none applies takes no lock that another would.

mod allowances;
mod connection;
mod metrics;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use highwater_env::Env;
use highwater_metadata::quota::ClientQuotas;
use highwater_metadata::settings::{Settings, keys};
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::allowances::Allowances;
pub use self::connection::{ConnectionQuota, FetchLimit, Usage};
use self::metrics::Counters;
use crate::replication::Snapshots;

/// One broker's quotas, and what its clients have used of them.
pub struct QuotaManager {
    env: Env,
    /// `quota.window.size.seconds`.
    window: Duration,
    has_quotas: AtomicBool,
    /// This rises whenever the quotas change, so that connections look theirs up again.
    generation: AtomicU64,
    changed: Notify,
    allowances: Mutex<Allowances>,
    counters: Counters,
}

impl QuotaManager {
    pub fn new(settings: &Settings, env: Env) -> Self {
        Self {
            env,
            window: settings.get(keys::QUOTA_WINDOW_SIZE_SECONDS),
            has_quotas: AtomicBool::new(false),
            generation: AtomicU64::new(0),
            changed: Notify::new(),
            allowances: Mutex::default(),
            counters: Counters::default(),
        }
    }

    /// Keeps the quotas in step with the metadata.
    pub async fn follow(self: Arc<Self>, snapshots: Snapshots) {
        let mut known = ClientQuotas::default();
        loop {
            known = snapshots.wait_for(|snapshot| !snapshot.image.quotas.is_same(&known)).await.image.quotas.clone();
            self.set_quotas(known.clone());
        }
    }

    #[inline]
    pub fn has_quotas(&self) -> bool {
        self.has_quotas.load(Ordering::Relaxed)
    }

    fn set_quotas(&self, quotas: ClientQuotas) {
        let has_quotas = !quotas.is_empty();
        self.allowances.lock().set_quotas(quotas);
        self.generation.fetch_add(1, Ordering::Release);
        self.has_quotas.store(has_quotas, Ordering::Relaxed);
        self.changed.notify_waiters();
    }
}
