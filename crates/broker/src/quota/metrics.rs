//! The metrics of the client quotas.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::Duration;

use highwater_metadata::display::Excerpt;
use highwater_metadata::quota::{EntityName, QuotaKind};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::QuotaManager;

/// The clients that have been throttled for longest get a series of their own.
const NAMED_CLIENTS: usize = 100;

#[derive(Default)]
pub struct Counters {
    /// These two are in the order of [`QuotaKind::ALL`].
    throttled_requests: [AtomicU64; 3],
    throttled_micros: [AtomicU64; 3],
    muted: AtomicI64,
}

/// A connection counts as muted for as long as this exists.
pub struct Muted<'a>(&'a Counters);

impl Counters {
    pub fn on_throttled(&self, kind: QuotaKind, delay: Duration) {
        self.throttled_requests[kind as usize].fetch_add(1, Ordering::Relaxed);
        self.throttled_micros[kind as usize].fetch_add(delay.as_micros() as u64, Ordering::Relaxed);
    }

    pub fn count_as_muted(&self) -> Muted<'_> {
        self.muted.fetch_add(1, Ordering::Relaxed);
        Muted(self)
    }
}

impl Drop for Muted<'_> {
    fn drop(&mut self) {
        self.0.muted.fetch_sub(1, Ordering::Relaxed);
    }
}

impl QuotaManager {
    /// Without `with_names`, the metric that would name users and client ids is left empty.
    pub fn register_metrics(&self, registry: &mut Registry, with_names: bool) {
        let Counters { throttled_requests, throttled_micros, muted } = &self.counters;
        let requests = Family::<_, Counter>::default();
        let seconds = Family::<_, Counter<f64>>::default();
        for kind in QuotaKind::ALL {
            let labels = [("quota", kind.name())];
            requests.get_or_create(&labels).inc_by(throttled_requests[kind as usize].load(Ordering::Relaxed));
            seconds.get_or_create(&labels).inc_by(throttled_micros[kind as usize].load(Ordering::Relaxed) as f64 / 1e6);
        }
        let mut clients: Vec<_> = (self.allowances.lock().iter())
            .map(|(kind, clients, share)| (share.allowance.lock().throttled, kind, clients.clone()))
            .collect();
        let allowances = clients.len() as i64;
        clients.retain(|(throttled, ..)| with_names && !throttled.is_zero());
        clients.sort_unstable();
        let by_client = Family::<_, Counter<f64>>::default();
        for (throttled, kind, clients) in clients.into_iter().rev().take(NAMED_CLIENTS) {
            let labels = [
                ("quota", kind.name().to_owned()),
                ("user", label(clients.user)),
                ("client_id", label(clients.client_id)),
            ];
            by_client.get_or_create(&labels).inc_by(throttled.as_secs_f64());
        }
        registry.register("quota_throttled_requests", "Requests that put their client over a quota", requests);
        registry.register("quota_throttle_seconds", "The throttle time that those requests were given", seconds);
        registry.register("quota_client_throttle_seconds", "The same for the most throttled clients", by_client);
        let muted = ConstGauge::new(muted.load(Ordering::Relaxed));
        registry.register("quota_muted_connections", "Connections that are not read because of a quota", muted);
        registry.register(
            "quota_allowances",
            "Allowances that this broker keeps track of",
            ConstGauge::new(allowances),
        );
    }
}

fn label(name: Option<EntityName>) -> String {
    let name = name.as_ref().map_or("", |name| name.as_str().unwrap_or("<default>"));
    Excerpt(name).to_string()
}
