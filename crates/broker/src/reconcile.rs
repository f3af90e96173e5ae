//! Brings this broker's replicas in line with each new cluster image, and only then shows the image to clients.
//!
//! Creating thousands of logs takes seconds, so it gives way to a change that may be a failover. A replica whose log
//! has been postponed is in no view: it acknowledges nothing, and clients are told to try again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use highwater_log::{Found, Log, LogError, Remains};
use highwater_metadata::protocol::BrokerRequest;
use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{Fault, Image, LogEnd, PartitionId, Topic, TopicId};
use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::{error, info, warn};

use crate::checkpoint::Offsets;
use crate::context::Context;
use crate::partition::{Partition, fault_of};
use crate::view::{LocalTopic, View};

/// How often the creation of a log is tried again after it failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How many logs a round creates although something else is waiting.
const CREATED_REGARDLESS: usize = 64;

pub struct Reconciler {
    context: Arc<Context>,
    /// The logs that were on disk at the start, until the first image says which of them are still assigned here.
    opened: BTreeMap<PartitionId, Arc<Partition>>,
    /// Partition directories that do not say whose they are.
    strays: Vec<Found>,
    /// Assigned replicas whose log could not be created.
    missing: BTreeMap<PartitionId, Fault>,
    /// The topics with assigned replicas whose logs the last round has left to the next.
    postponed: BTreeSet<TopicId>,
    retired: bool,
}

/// One application of an image.
struct Round<'a> {
    image: &'a Image,
    /// Whether replicas may have to change although their own state has not.
    all_affected: bool,
    must_give_way: &'a dyn Fn() -> bool,
    /// The topics that the round before has postponed.
    backlog: BTreeSet<TopicId>,
    /// Logs begun for those, and for the others. Counted apart, so that a small topic does not queue behind a large.
    created: [usize; 2],
    new_epochs: Vec<Arc<Partition>>,
}

/// Follows the controller from this broker's own registration on. An earlier image might still name the broker as a
/// leader, or not yet name it as a replica.
pub async fn run(context: Arc<Context>, reconciler: Arc<Mutex<Reconciler>>) {
    let epoch = context.link.registered().await;
    context.registration.get_or_init(|| epoch);
    let mut images = context.link.images();
    let registered = |image: &Arc<Image>| image.brokers.get(&context.me).is_some_and(|me| me.epoch == epoch);
    loop {
        let Ok(image) = images.wait_for(registered).await.map(|image| image.clone()) else { return };
        let (position, reconciler, later) = (image.position, reconciler.clone(), images.clone());
        let round = move || {
            let mut reconciler = reconciler.lock();
            let faults = reconciler.apply(image, || later.has_changed().unwrap_or(false));
            (faults, !reconciler.postponed.is_empty())
        };
        let (faults, unfinished) = context.blocking(round).await;
        context.link.applied(position);
        let failed = !faults.is_empty();
        let view = context.view();
        let is_news = |(id, fault): &(PartitionId, Fault)| {
            view.image.partition(*id).is_some_and(|partition| partition.fault(context.me) != Some(fault))
        };
        let news: Vec<_> = faults.into_iter().filter(is_news).map(|(id, fault)| (id, Some(fault))).collect();
        drop(view);
        if !news.is_empty() {
            context.tell(BrokerRequest::Faults(news), RETRY_INTERVAL).await;
        }
        if unfinished {
            continue;
        }
        tokio::select! {
            changed = images.changed() => if changed.is_err() { return },
            () = sleep(RETRY_INTERVAL), if failed => {}
        }
    }
}

impl Reconciler {
    pub fn new(
        context: &Arc<Context>,
        logs: Vec<(PartitionId, Found, Log)>,
        strays: Vec<Found>,
        watermarks: &Offsets,
    ) -> Self {
        let opened = logs.into_iter().map(|(id, found, log)| {
            (id, Partition::new(context, id, found.topic.into(), log, watermarks.get(id).unwrap_or_default()))
        });
        let (missing, postponed) = Default::default();
        Self { context: context.clone(), opened: opened.collect(), strays, missing, postponed, retired: false }
    }

    /// Ends the role of every replica, for good, and returns them all.
    pub fn retire(&mut self) -> Vec<Arc<Partition>> {
        self.retired = true;
        self.postponed.clear();
        let view = self.context.views.send_replace(Arc::default());
        let replicas: Vec<_> = view.replicas().cloned().chain(std::mem::take(&mut self.opened).into_values()).collect();
        replicas.iter().for_each(Partition::retire);
        replicas
    }

    /// Returns the replicas whose log could not be created. It blocks.
    fn apply(&mut self, image: Arc<Image>, is_outdated: impl Fn() -> bool) -> BTreeMap<PartitionId, Fault> {
        if self.retired {
            return BTreeMap::new();
        }
        let before = self.context.view();
        self.missing.retain(|id, _| is_assigned(&self.context, &image, *id));
        let changed = changed_topics(&before.image, &image);
        // First, since a new topic may need the directory of a deleted one.
        self.delete_unassigned(&before, &image, &changed);
        let brokers_changed = image.brokers.keys().any(|&id| before.image.active_epoch(id) != image.active_epoch(id));
        let all_affected =
            brokers_changed || !self.missing.is_empty() || !Arc::ptr_eq(&before.image.defaults, &image.defaults);
        let backlog = std::mem::take(&mut self.postponed);
        let urgent = brokers_changed || (!backlog.is_empty() && image.position != before.image.position);
        // Nobody waits for a broker that is still starting, and it should have every log when it is unfenced.
        let must_give_way = &|| !before.image.brokers.is_empty() && (urgent || is_outdated());
        let mut round =
            Round { image: &image, all_affected, must_give_way, backlog, created: [0; 2], new_epochs: Vec::new() };
        let due = if all_affected { image.topics.keys().copied().collect() } else { round.backlog.clone() };
        let mut topics = before.topics.clone();
        for &id in due.union(&changed) {
            match image.topics.get(&id) {
                Some(topic) => {
                    topics.insert(id, self.apply_topic(&mut round, topic, before.topics.get(&id).map(Arc::as_ref)))
                }
                None => topics.remove(&id),
            };
        }
        let view = View { topics, image: image.clone() };
        self.context.views.send_replace(Arc::new(view));
        // Last, since what the leader then sends finds its partition through the view.
        round.new_epochs.iter().for_each(Partition::follow);
        self.missing.clone()
    }

    fn apply_topic(&mut self, round: &mut Round<'_>, topic: &Arc<Topic>, old: Option<&LocalTopic>) -> Arc<LocalTopic> {
        let Round { image, all_affected, .. } = *round;
        let resolved = TopicSettings::resolve(&topic.overrides, &image.defaults, &self.context.settings);
        let same_settings = old.filter(|old| *old.settings == resolved);
        let settings = same_settings.map_or_else(|| Arc::new(resolved), |old| old.settings.clone());
        let mut replicas = Vec::with_capacity(topic.partitions.len());
        for (index, state) in (0..).zip(&topic.partitions) {
            let id = PartitionId { topic: topic.id, index };
            let replica = state.replicas.contains(&self.context.me).then(|| {
                let existing = old.and_then(|old| old.replica(index)).cloned();
                let unchanged =
                    same_settings.and_then(|old| old.topic.partition(index)).is_some_and(|old| Arc::ptr_eq(old, state));
                if existing.is_some() && unchanged && !all_affected {
                    return existing;
                }
                let partition = existing
                    .or_else(|| self.opened.remove(&id))
                    .or_else(|| self.create(round, id, topic, &settings))?;
                if partition.apply(image, &settings) {
                    round.new_epochs.push(partition.clone());
                }
                Some(partition)
            });
            replicas.push(replica.flatten());
        }
        Arc::new(LocalTopic { topic: topic.clone(), settings, replicas })
    }

    fn create(
        &mut self,
        round: &mut Round<'_>,
        id: PartitionId,
        topic: &Topic,
        settings: &Arc<TopicSettings>,
    ) -> Option<Arc<Partition>> {
        let created = &mut round.created[usize::from(round.backlog.contains(&id.topic))];
        if *created >= CREATED_REGARDLESS && (round.must_give_way)() {
            self.postponed.insert(id.topic);
            return None;
        }
        *created += 1;
        match self.context.storage.create(&topic.name, id, settings.clone()) {
            Ok(log) => {
                self.missing.remove(&id);
                Some(Partition::new(&self.context, id, topic.name.clone(), log, LogEnd::default()))
            }
            Err(failure) => {
                if self.missing.is_empty() {
                    error!("cannot create the log of {}/{}, and keeps trying: {failure}", topic.name, id.index);
                }
                self.missing.insert(id, fault_of(&failure));
                None
            }
        }
    }

    fn delete_unassigned(&mut self, before: &View, image: &Image, changed: &BTreeSet<TopicId>) {
        let context = &self.context;
        let mut remains = Vec::new();
        let mut collect = |what: &dyn std::fmt::Display, result: Result<Option<Remains>, LogError>| match result {
            Ok(files) => remains.extend(files),
            Err(failure) => warn!("cannot delete the log of {what}: {failure}"),
        };
        for stray in std::mem::take(&mut self.strays) {
            collect(&stray.path.display(), context.storage.delete_stray(&stray).map(Some));
        }
        for (_, partition) in self.opened.extract_if(.., |id, _| !is_assigned(context, image, *id)) {
            info!("deleting the log of {partition}, which was deleted or moved while this broker was away");
            collect(&partition, partition.delete());
        }
        let replicas =
            changed.iter().filter_map(|id| before.topics.get(id)).flat_map(|old| old.replicas.iter().flatten());
        for partition in replicas.filter(|partition| !is_assigned(context, image, partition.id)) {
            collect(partition, partition.delete());
        }
        // Removing gigabytes takes seconds, and the next image may be a failover.
        if !remains.is_empty() {
            context.runtime.spawn_blocking(move || drop(remains));
        }
    }
}

fn is_assigned(context: &Context, image: &Image, id: PartitionId) -> bool {
    image.partition(id).is_some_and(|partition| partition.replicas.contains(&context.me))
}

/// The topics that were created, changed or deleted. Most images change one of thousands, so this walks the two maps
/// side by side and compares only pointers.
fn changed_topics(before: &Image, after: &Image) -> BTreeSet<TopicId> {
    let (mut changed, mut old) = (BTreeSet::new(), before.topics.iter().peekable());
    for (id, topic) in &after.topics {
        let same_id = loop {
            match old.next_if(|(old_id, _)| *old_id <= id) {
                Some((deleted, _)) if deleted != id => changed.insert(*deleted),
                other => break other,
            };
        };
        if same_id.is_none_or(|(_, old)| !Arc::ptr_eq(old, topic)) {
            changed.insert(*id);
        }
    }
    changed.extend(old.map(|(deleted, _)| *deleted));
    changed
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;

    #[test]
    fn every_mix_of_created_changed_and_deleted_topics_is_found() {
        const FATES: u32 = 5;
        for mix in 0..FATES.pow(4) {
            let (mut before, mut after, mut expected) = (Image::default(), Image::default(), BTreeSet::new());
            for place in 0..4 {
                let (id, topic) = (TopicId(Uuid::from_u128(place.into())), Arc::<Topic>::default());
                let fate = mix / FATES.pow(place) % FATES;
                let (old, new) = match fate {
                    0 => (None, None),
                    1 => (Some(topic.clone()), Some(topic)),
                    2 => (None, Some(topic)),
                    3 => (Some(topic), None),
                    _ => (Some(topic), Some(Arc::new(Topic::default()))),
                };
                before.topics.extend(old.map(|topic| (id, topic)));
                after.topics.extend(new.map(|topic| (id, topic)));
                expected.extend((fate > 1).then_some(id));
            }
            assert_eq!(changed_topics(&before, &after), expected, "mix {mix}");
        }
    }
}
