//! The state that the caller, the fetcher and the group task share.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use uuid::Uuid;

use super::commit::Commits;
use super::config::ConsumerConfig;
use super::cursor::{Cursor, CursorVersion};
use super::error::ConsumeError;
use super::listener::RebalanceEvent;
use super::subscription::Subscribed;
use crate::cluster::Cluster;
use crate::coordinator::{Coordinator, Membership};
use crate::partition::TopicPartition;
use crate::refresher::Refresher;

pub(super) struct Shared {
    pub cluster: Arc<Cluster>,
    pub config: ConsumerConfig,
    pub refresher: Refresher,
    /// The connection for offset requests. Membership has its own, because a JoinGroup blocks it.
    pub coordinator: Option<Coordinator>,
    pub state: Mutex<State>,
    pub wake_fetcher: Notify,
    pub wake_committer: Notify,
    pub wake_group: Notify,
}

pub(super) struct State {
    pub cursors: BTreeMap<TopicPartition, Cursor>,
    /// The partitions that have something to poll, in the order of their turns.
    pub ready: VecDeque<TopicPartition>,
    /// Whether the fetcher has skipped a partition because the buffer was full.
    pub fetcher_wants_room: bool,
    /// An error that is about no partition.
    pub error: Option<ConsumeError>,
    pub subscription: Option<Subscribed>,
    pub membership: Membership,
    /// This is true from JoinGroup to the end of SyncGroup, while a commit cannot know its generation.
    pub joining: bool,
    /// A change of assignment that the caller has not handled yet. The group task waits for each before it sends the
    /// next.
    pub event: Option<RebalanceEvent>,
    pub in_listener: bool,
    /// `None` while the group task waits for a poll.
    pub last_poll: Option<Instant>,
    pub commits: Commits,
    pub poller: Option<Waker>,
    tenures: u64,
}

impl Shared {
    pub fn new(cluster: Arc<Cluster>, config: ConsumerConfig) -> Arc<Self> {
        let state = State {
            cursors: BTreeMap::new(),
            ready: VecDeque::new(),
            fetcher_wants_room: false,
            error: None,
            subscription: None,
            membership: Membership::NONE,
            joining: false,
            event: None,
            in_listener: false,
            last_poll: None,
            commits: Commits::default(),
            poller: None,
            tenures: 0,
        };
        Arc::new(Self {
            refresher: Refresher::new(cluster.clone(), config.create_topics),
            coordinator: config.group.as_deref().map(|group| Coordinator::new(cluster.clone(), group)),
            cluster,
            config,
            state: Mutex::new(state),
            wake_fetcher: Notify::new(),
            wake_committer: Notify::new(),
            wake_group: Notify::new(),
        })
    }

    pub fn coordinator(&self) -> Result<&Coordinator, ConsumeError> {
        self.coordinator.as_ref().ok_or(ConsumeError::Misuse("this needs a consumer with a group.id"))
    }

    pub fn remove(&self, partitions: &[TopicPartition]) {
        let State { cursors, ready, .. } = &mut *self.state.lock();
        partitions.iter().for_each(|partition| drop(cursors.remove(partition)));
        ready.retain(|partition| cursors.contains_key(partition));
        self.wake_fetcher.notify_one();
    }

    /// Drops every partition at once, because the membership has ended. The next poll tells the listener.
    pub fn lose_partitions(&self) {
        let mut state = self.state.lock();
        let lost = state.assignment();
        state.cursors.clear();
        state.ready.clear();
        state.membership = Membership::NONE;
        state.event = (!lost.is_empty()).then_some(RebalanceEvent::Lost(lost));
        state.wake_poller();
        self.wake_fetcher.notify_one();
    }
}

impl State {
    /// Adds partitions, each with the topic id that it is pinned to, if any. Those that it already has keep their positions.
    pub fn add(&mut self, partitions: impl IntoIterator<Item = (TopicPartition, Option<Uuid>)>) {
        self.tenures += 1;
        for (partition, topic_id) in partitions {
            self.cursors.entry(partition.clone()).or_insert_with(|| Cursor::new(partition, topic_id, self.tenures));
        }
    }

    /// Returns whether the caller has handled every change of its assignment.
    pub fn is_settled(&self) -> bool {
        self.event.is_none() && !self.in_listener
    }

    pub fn assignment(&self) -> Vec<TopicPartition> {
        self.cursors.keys().cloned().collect()
    }

    /// Changes a partition's state, unless the partition has been repositioned or revoked since the version was read.
    pub fn update(&mut self, partition: &TopicPartition, version: CursorVersion, change: impl FnOnce(&mut Cursor)) {
        if let Some(cursor) = self.cursors.get_mut(partition).filter(|cursor| cursor.version() == version) {
            change(cursor);
            self.mark_ready(partition);
        }
    }

    /// Queues a partition for polling, if it has records or an error.
    pub fn mark_ready(&mut self, partition: &TopicPartition) {
        if let Some(cursor) = self.cursors.get_mut(partition).filter(|cursor| !cursor.listed && cursor.has_pending()) {
            cursor.listed = true;
            self.ready.push_back(partition.clone());
            self.wake_poller();
        }
    }

    pub fn report(&mut self, error: impl Into<ConsumeError>) {
        self.error = Some(error.into());
        self.wake_poller();
    }

    pub fn wake_poller(&mut self) {
        if let Some(waker) = self.poller.take() {
            waker.wake();
        }
    }
}
