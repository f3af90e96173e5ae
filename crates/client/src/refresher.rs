//! Refreshes metadata in the background, for the topics that somebody is waiting on.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::cluster::{Cluster, Topics};

/// The background refresher. A request is valid for one refresh. A caller that still waits afterwards asks again,
/// subject to the backoff.
pub(crate) struct Refresher {
    cluster: Arc<Cluster>,
    create_topics: AtomicBool,
    wanted: Mutex<BTreeSet<Arc<str>>>,
    wants_all: AtomicBool,
    requested: Notify,
}

impl Refresher {
    pub fn new(cluster: Arc<Cluster>, create_topics: bool) -> Self {
        Self {
            cluster,
            create_topics: AtomicBool::new(create_topics),
            wanted: Mutex::default(),
            wants_all: AtomicBool::new(false),
            requested: Notify::new(),
        }
    }

    /// Sets whether a request for a missing topic creates it.
    pub fn set_create_topics(&self, create: bool) {
        self.create_topics.store(create, Ordering::Relaxed);
    }

    pub fn request(&self, topic: &Arc<str>) {
        if self.wanted.lock().insert(topic.clone()) {
            self.requested.notify_one();
        }
    }

    /// Asks for every topic of the cluster, which a pattern is matched against.
    pub fn request_all(&self) {
        if !self.wants_all.swap(true, Ordering::Relaxed) {
            self.requested.notify_one();
        }
    }

    /// Runs the refresher. This never returns.
    pub async fn run(&self) {
        let mut not_before = Instant::now();
        let mut last = Vec::new();
        loop {
            self.requested.notified().await;
            while Instant::now() < not_before && !self.wants_a_new_topic(&last) {
                tokio::select! {
                    () = sleep_until(not_before) => {}
                    () = self.requested.notified() => {}
                }
            }
            let names = Vec::from_iter(std::mem::take(&mut *self.wanted.lock()));
            let wants_all = self.wants_all.swap(false, Ordering::Relaxed);
            if names.is_empty() && !wants_all {
                continue;
            }
            if wants_all || names.iter().any(|name| last.contains(name)) {
                self.cluster.rotate();
            }
            let named = Topics::Named { names: &names, create: self.create_topics.load(Ordering::Relaxed) };
            for topics in wants_all.then_some(Topics::All).into_iter().chain((!names.is_empty()).then_some(named)) {
                if let Err(error) = self.cluster.refresh(topics).await {
                    tracing::debug!(%error, "cannot refresh metadata");
                }
            }
            not_before = Instant::now() + self.cluster.config.retry_backoff;
            last = names;
        }
    }

    /// Returns whether a topic is requested for the first time. That is not a retry, and skips the backoff.
    fn wants_a_new_topic(&self, last: &[Arc<str>]) -> bool {
        let metadata = self.cluster.metadata();
        let is_new = |name: &Arc<str>| !metadata.topics.contains_key(name) && !last.contains(name);
        metadata.failure.is_none() && self.wanted.lock().iter().any(is_new)
    }
}
