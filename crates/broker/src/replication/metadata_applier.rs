//! Applies each new metadata image to this broker's replicas, and only then publishes it to clients.
//!
//! Creating thousands of logs takes seconds, so that work yields to a change that may be a failover. A replica whose
//! log has been postponed is in no snapshot: it acknowledges nothing, and clients are told to retry.
//!
//! A log is deleted only if the metadata shows that it was deleted or moved. A log that the metadata merely lacks is
//! set aside.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use highwater_log::{Log, LogDirEntry, LogError, TruncatedTail};
use highwater_metadata::protocol::BrokerRequest;
use highwater_metadata::settings::{Settings, TopicSettings};
use highwater_metadata::{
    Change, DiskOperation, Fault, LogEnd, MetadataImage, NodeId, PartitionId, PartitionRegistration, Topic, TopicId,
};
use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::checkpoint::OffsetCheckpoint;
use super::directory_changes::{DirectoryChanges, DirectoryName, PATIENCE};
use super::partition::{Partition, PartitionShared, fault_of};
use super::snapshot::{BrokerSnapshot, LocalTopic, Snapshots};
use crate::controller_channel::ControllerChannel;

/// How often the creation or deletion of a log is tried again after it failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// A pass creates this many logs even when a newer image is waiting.
const MIN_CREATED_PER_PASS: usize = 64;
/// This many logs share one hop to a disk thread. A pass can yield only between two such jobs.
const CREATED_PER_JOB: usize = 64;

pub struct MetadataApplier {
    shared: Arc<PartitionShared>,
    snapshots: Snapshots,
    /// The node's settings, which are the last layer of each topic's.
    node_settings: Arc<Settings>,
    /// The logs that were on disk at the start, until the first image says which of them are still assigned here.
    /// Each is listed with the topic name of its directory, since a copy has the id of its original.
    recovered: BTreeMap<(PartitionId, Arc<str>), (Arc<Partition>, LogDirEntry)>,
    directories: DirectoryChanges,
    /// Creations that ended after their pass had stopped waiting for them.
    late: Arc<Mutex<Vec<Creation>>>,
    /// Partition directories that are not known to be any partition's own. They stay until a partition needs the name.
    strays: BTreeMap<DirectoryName, LogDirEntry>,
    /// Logs that are no longer assigned here, and whose directories could not be moved away yet.
    leftovers: Vec<Leftover>,
    /// Assigned replicas whose log could not be created, each with the fault if it was not a passing shortage.
    missing: BTreeMap<PartitionId, Option<Fault>>,
    /// The topics with assigned replicas whose logs the last pass has left to the next.
    postponed: BTreeSet<TopicId>,
    is_stopped: bool,
}

/// What becomes of a log that is no longer assigned to this broker.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Disposal {
    Delete,
    SetAside,
}

struct Leftover {
    partition: Arc<Partition>,
    disposal: Disposal,
    /// Whether an attempt has failed. Otherwise it only waits for the disk.
    has_failed: bool,
}

/// The result of an attempt to create a log.
struct Creation {
    result: Result<(Arc<Partition>, LogDirEntry), LogError>,
    /// The name of the directory, if a stray had it and has been set aside.
    removed_stray: Option<DirectoryName>,
}

/// One application of an image.
struct ApplyPass<'a> {
    image: &'a Arc<MetadataImage>,
    /// Whether the dynamic settings have changed, which may affect every replica.
    has_new_settings: bool,
    /// The brokers that have become active or have ceased to be.
    changed_brokers: Vec<NodeId>,
    must_yield: &'a dyn Fn() -> bool,
    /// The topics that the previous pass has postponed.
    backlog: BTreeSet<TopicId>,
    /// The numbers of logs created for other topics, and for those in the backlog. They are counted apart, so that a
    /// small topic does not wait behind a large one.
    created: [usize; 2],
    /// The replicas that have begun a leader epoch in which they may have to follow.
    new_epochs: Vec<Arc<Partition>>,
}

/// Follows the controller from this broker's own registration on. An earlier image might still name the broker as a
/// leader, or not yet name it as a replica.
pub async fn run(
    applier: Arc<Mutex<MetadataApplier>>,
    shared: Arc<PartitionShared>,
    snapshots: Snapshots,
    controller: ControllerChannel,
) {
    let epoch = controller.wait_for_registration().await;
    let mut images = controller.link.images();
    let registered =
        |image: &Arc<MetadataImage>| image.brokers.get(&shared.node_id).is_some_and(|me| me.epoch == epoch);
    loop {
        let Ok(image) = images.wait_for(registered).await.map(|image| image.clone()) else { return };
        let position = image.position;
        let applier = applier.clone();
        let later = images.clone();
        let link = controller.link.clone();
        let pass = move || {
            let mut applier = applier.lock();
            let faults = applier.apply(image, link.is_continuous(), || later.has_changed().unwrap_or(false));
            let failed = !applier.missing.is_empty() || !applier.leftovers.is_empty();
            (faults, failed, !applier.postponed.is_empty())
        };
        let (faults, failed, unfinished) = shared.env.blocking(pass).await;
        controller.link.applied(position);
        let snapshot = snapshots.current();
        let is_unreported = |(id, fault): &(PartitionId, Fault)| {
            snapshot.image.partition(*id).is_some_and(|partition| partition.fault(shared.node_id) != Some(fault))
        };
        let unreported: Vec<_> =
            faults.into_iter().filter(is_unreported).map(|(id, fault)| (id, Some(fault))).collect();
        drop(snapshot);
        if !unreported.is_empty() {
            controller.try_request(BrokerRequest::Faults(unreported), RETRY_INTERVAL).await;
        }
        if unfinished {
            continue;
        }
        tokio::select! {
            changed = images.changed() => if changed.is_err() { return },
            () = sleep(RETRY_INTERVAL), if failed => {}
            () = shared.applier.due.notified() => {}
        }
    }
}

impl MetadataApplier {
    pub fn new(
        shared: Arc<PartitionShared>,
        snapshots: Snapshots,
        node_settings: Arc<Settings>,
        logs: Vec<(PartitionId, LogDirEntry, Log)>,
        strays: Vec<LogDirEntry>,
        watermarks: &OffsetCheckpoint,
    ) -> Self {
        let recovered = logs.into_iter().map(|(id, found, log)| {
            let topic: Arc<str> = found.topic.as_str().into();
            let partition = Partition::new(&shared, id, topic.clone(), log, watermarks.get(id).unwrap_or_default());
            ((id, topic), (partition, found))
        });
        Self {
            recovered: recovered.collect(),
            directories: DirectoryChanges::new(shared.clone()),
            late: Arc::default(),
            shared,
            snapshots,
            node_settings,
            strays: strays.into_iter().map(|stray| ((stray.topic.as_str().into(), stray.index), stray)).collect(),
            leftovers: Vec::new(),
            missing: BTreeMap::new(),
            postponed: BTreeSet::new(),
            is_stopped: false,
        }
    }

    /// Ends the role of every replica, for good, and returns them all. The snapshot keeps its topics.
    pub fn stop_replicas(&mut self) -> Vec<Arc<Partition>> {
        self.is_stopped = true;
        self.postponed.clear();
        self.leftovers.clear();
        let snapshot = self.snapshots.current();
        let without_replicas = |local: &LocalTopic| {
            Arc::new(LocalTopic {
                topic: local.topic.clone(),
                settings: local.settings.clone(),
                replicas: Arc::default(),
            })
        };
        let topics = snapshot.topics.iter().map(|(&id, local)| (id, without_replicas(local))).collect();
        self.snapshots.publish(BrokerSnapshot { image: snapshot.image.clone(), topics });
        let recovered = std::mem::take(&mut self.recovered).into_values().map(|(partition, _)| partition);
        let replicas: Vec<_> = snapshot.replicas().cloned().chain(recovered).collect();
        replicas.iter().for_each(Partition::stop);
        replicas
    }

    /// Returns the replicas whose log could not be created. This blocks.
    ///
    /// `is_continuous` says whether the image descends from the metadata that this data directory last applied.
    pub fn apply(
        &mut self,
        image: Arc<MetadataImage>,
        is_continuous: bool,
        is_outdated: impl Fn() -> bool,
    ) -> BTreeMap<PartitionId, Fault> {
        if self.is_stopped {
            return BTreeMap::new();
        }
        self.directories.begin_pass();
        for Creation { result, removed_stray } in std::mem::take(&mut *self.late.lock()) {
            removed_stray.inspect(|name| _ = self.strays.remove(name));
            self.recovered.extend(result.map(|(it, found)| ((it.id, it.topic.clone()), (it, found))));
        }
        let before = self.snapshots.current();
        let has_new_settings = !image.has_same_settings(&before.image);
        if before.image.brokers.is_empty() || has_new_settings {
            self.shared.throttles.configure(&image.settings_of(self.shared.node_id, &self.node_settings));
        }
        self.missing.retain(|id, _| is_assigned(self.shared.node_id, &image, *id));
        let changed: BTreeSet<_> = before.image.topics.differences(&image.topics).iter().map(|it| *it.key).collect();
        // This comes first, because a new topic may need the directory of a deleted one.
        let has_disposed = self.dispose_of_unassigned(&before, &image, &changed, is_continuous);
        let has_changed = |id: &NodeId| before.image.active_epoch(*id) != image.active_epoch(*id);
        let changed_brokers: Vec<_> = image.brokers.keys().copied().filter(has_changed).collect();
        let brokers_changed = !changed_brokers.is_empty();
        let backlog = std::mem::take(&mut self.postponed);
        let urgent = brokers_changed || (!backlog.is_empty() && image.position != before.image.position);
        // Nobody waits for a broker that is still starting, and it should have every log when it is unfenced.
        let must_yield = &|| !before.image.brokers.is_empty() && (urgent || is_outdated());
        let due: BTreeSet<_> = if brokers_changed || has_new_settings {
            image.topics.keys().copied().collect()
        } else {
            backlog.iter().copied().chain(self.missing.keys().map(|id| id.topic)).collect()
        };
        let mut pass = ApplyPass {
            image: &image,
            has_new_settings,
            changed_brokers,
            must_yield,
            backlog,
            created: [0; 2],
            new_epochs: Vec::new(),
        };
        let mut topics = before.topics.clone();
        for &id in due.union(&changed) {
            match image.topics.get(&id) {
                Some(topic) => {
                    topics.insert(id, self.apply_topic(&mut pass, topic, before.topics.get(&id).map(Arc::as_ref)))
                }
                None => topics.remove(&id),
            };
        }
        let snapshot = BrokerSnapshot { topics, image: image.clone() };
        self.snapshots.publish(snapshot);
        // This comes last, because the leader's updates find their partition through the snapshot.
        pass.new_epochs.extend(self.shared.applier.new_epochs.take());
        pass.new_epochs.iter().for_each(Partition::follow);
        if has_disposed || changed.iter().any(|id| !image.topics.contains_key(id)) {
            self.shared.removal_due.notify_one();
        }
        self.missing.iter().filter_map(|(&id, fault)| Some((id, fault.clone()?))).collect()
    }

    fn apply_topic(
        &mut self,
        pass: &mut ApplyPass<'_>,
        topic: &Arc<Topic>,
        old: Option<&LocalTopic>,
    ) -> Arc<LocalTopic> {
        let node_id = self.shared.node_id;
        let settings = self.settings_of(pass, topic, old);
        let same_settings = old.filter(|old| !pass.has_new_settings && Arc::ptr_eq(&old.settings, &settings));
        let mut replicas: Arc<[_]> = match old {
            Some(old) if old.replicas.len() == topic.partitions.len() => old.replicas.clone(),
            _ => topic.identified_partitions().map(|(id, _)| old?.replica(id.index).cloned()).collect(),
        };
        let mut without_log = Vec::new();
        for (place, (id, state)) in topic.identified_partitions().enumerate() {
            let is_known = replicas[place].is_some();
            if !state.replicas.contains(&node_id) {
                if is_known {
                    Arc::make_mut(&mut replicas)[place] = None;
                }
                continue;
            }
            if !is_known && let Some(partition) = self.take_recovered(id, topic) {
                Arc::make_mut(&mut replicas)[place] = Some(partition);
            }
            let Some(partition) = &replicas[place] else {
                without_log.push(id);
                continue;
            };
            let old_state = same_settings.filter(|_| is_known).and_then(|old| old.topic.partition(id.index));
            // A follower does not depend on which brokers are active.
            let has_new_peers = state.leader.is_none_or(|leader| leader == node_id)
                && state.replicas.iter().any(|replica| pass.changed_brokers.contains(replica));
            if has_new_peers || old_state.is_none_or(|old| !Arc::ptr_eq(old, state)) {
                pass.apply_to(partition, state, &settings);
            }
        }
        for partition in self.create_logs(pass, topic, &settings, &without_log) {
            let place = partition.id.index as usize;
            pass.apply_to(&partition, &topic.partitions[place], &settings);
            Arc::make_mut(&mut replicas)[place] = Some(partition);
        }
        Arc::new(LocalTopic { topic: topic.clone(), settings, replicas })
    }

    /// Returns the topic's effective settings, which are those of `old` if they have not changed.
    fn settings_of(&self, pass: &ApplyPass<'_>, topic: &Topic, old: Option<&LocalTopic>) -> Arc<TopicSettings> {
        if let Some(old) = old.filter(|old| !pass.has_new_settings && old.topic.overrides == topic.overrides) {
            return old.settings.clone();
        }
        let dynamic = pass.image.dynamic_settings(self.shared.node_id);
        let resolved = TopicSettings::resolve(&topic.overrides, &dynamic, &self.node_settings);
        old.filter(|old| *old.settings == resolved).map_or_else(|| Arc::new(resolved), |old| old.settings.clone())
    }

    /// Takes the log that was on disk at the start, or whose creation was late.
    fn take_recovered(&mut self, id: PartitionId, topic: &Topic) -> Option<Arc<Partition>> {
        let (partition, _) = self.recovered.remove(&(id, topic.name.clone()))?;
        partition.update(|state, _| state.log.confirm_name());
        self.missing.remove(&id);
        Some(partition)
    }

    /// Returns the replicas whose logs it has created. The others are noted as missing or postponed.
    fn create_logs(
        &mut self,
        pass: &mut ApplyPass<'_>,
        topic: &Topic,
        settings: &Arc<TopicSettings>,
        ids: &[PartitionId],
    ) -> Vec<Arc<Partition>> {
        let mut replicas = Vec::new();
        let mut waiting = VecDeque::from(ids.to_vec());
        while !waiting.is_empty() {
            let created = &mut pass.created[usize::from(pass.backlog.contains(&topic.id))];
            if *created >= MIN_CREATED_PER_PASS && (pass.must_yield)() {
                self.postponed.insert(topic.id);
                break;
            }
            let next = waiting.drain(..waiting.len().min(CREATED_PER_JOB));
            let (ready, blocked): (Vec<_>, Vec<_>) = next.partition(|id| self.may_create(topic, id.index));
            blocked.into_iter().for_each(|id| _ = self.missing.entry(id).or_default());
            let results = self.run_creations(topic, settings, &ready);
            *created += results.len();
            ready[results.len()..].iter().rev().for_each(|id| waiting.push_front(*id));
            for (id, result) in ready.into_iter().zip(results) {
                replicas.extend(self.note_creation(topic, id, result));
            }
        }
        replicas
    }

    fn may_create(&self, topic: &Topic, index: i32) -> bool {
        let has_name = |partition: &Partition| partition.topic == topic.name && partition.id.index == index;
        // The name is checked first, because a creation is listed as late before it frees the name.
        self.directories.may_change(&(topic.name.clone(), index))
            && self.late.lock().is_empty()
            && !self.leftovers.iter().any(|it| !it.has_failed && has_name(&it.partition))
    }

    /// Returns the results for the first so many of `ids`.
    fn run_creations(&mut self, topic: &Topic, settings: &Arc<TopicSettings>, ids: &[PartitionId]) -> Vec<Creation> {
        let creation = |&id: &PartitionId| {
            let stray = self.strays.get(&(topic.name.clone(), id.index)).cloned();
            let shared = self.shared.clone();
            let topic = topic.name.clone();
            let settings = settings.clone();
            ((topic.clone(), id.index), move || create_log(&shared, id, topic, settings, stray))
        };
        let creations = ids.iter().map(creation).collect();
        let late = self.late.clone();
        self.directories.run(creations, move |creation| late.lock().push(creation))
    }

    fn note_creation(&mut self, topic: &Topic, id: PartitionId, creation: Creation) -> Option<Arc<Partition>> {
        creation.removed_stray.inspect(|name| _ = self.strays.remove(name));
        match creation.result {
            Ok((partition, _)) => {
                self.missing.remove(&id);
                self.shared.metadata_progress.fetch_add(1, Ordering::Relaxed);
                Some(partition)
            }
            Err(failure) => {
                if self.missing.is_empty() {
                    error!("cannot create the log of {}/{}, and keeps trying: {failure}", topic.name, id.index);
                }
                self.missing.insert(id, (!failure.is_out_of_descriptors()).then(|| fault_of(&failure)));
                None
            }
        }
    }

    /// Deletes or sets aside the logs that are no longer assigned here, and returns whether there were any.
    fn dispose_of_unassigned(
        &mut self,
        before: &BrokerSnapshot,
        image: &MetadataImage,
        changed: &BTreeSet<TopicId>,
        is_continuous: bool,
    ) -> bool {
        let node_id = self.shared.node_id;
        let mut fresh = Vec::new();
        let is_here = |id: PartitionId, name: &str| {
            is_assigned(node_id, image, id) && image.topics.get(&id.topic).is_some_and(|topic| *topic.name == *name)
        };
        for ((id, name), (partition, found)) in self.recovered.extract_if(.., |(id, name), _| !is_here(*id, name)) {
            if !partition.inspect(|state| state.log.has_confirmed_name()) && !had_name(image, id, &name) {
                warn!("leaving {} alone: it may be a copy of another partition's log", found.path.display());
                self.strays.insert((name, id.index), found);
                continue;
            }
            // Only metadata that continues what this broker once applied can show that the log was moved meanwhile.
            let disposal = disposal(image, id, is_continuous);
            if disposal == Disposal::Delete {
                info!("deleting the log of {partition}, which was deleted or moved while this broker was away");
            }
            fresh.push((partition, disposal));
        }
        for old in changed.iter().filter_map(|id| before.topics.get(id)) {
            let new = image.topics.get(&old.topic.id).map_or(&[][..], |topic| &topic.partitions);
            let stays = |place: usize| new.get(place).is_some_and(|state| state.replicas.contains(&node_id));
            let unassigned = old.replicas.iter().enumerate().filter(|(place, _)| !stays(*place));
            let unassigned = unassigned.filter_map(|(_, replica)| replica.as_ref());
            fresh.extend(unassigned.map(|partition| (partition.clone(), disposal(image, partition.id, true))));
        }

        fresh.iter().for_each(|(partition, _)| partition.stop());
        let mut leftovers = std::mem::take(&mut self.leftovers);
        leftovers.extend(fresh.into_iter().map(|(partition, disposal)| Leftover {
            partition,
            disposal,
            has_failed: false,
        }));
        let any = !leftovers.is_empty();
        leftovers.retain_mut(|leftover| {
            let is_done = self.dispose(leftover);
            self.shared.metadata_progress.fetch_add(is_done.into(), Ordering::Relaxed);
            !is_done
        });
        self.leftovers = leftovers;
        any
    }

    /// Returns whether the log's directory has been moved away.
    fn dispose(&mut self, leftover: &mut Leftover) -> bool {
        let Leftover { partition, disposal, .. } = leftover;
        let name = (partition.topic.clone(), partition.id.index);
        if !self.directories.may_change(&name) || partition.is_held_up(PATIENCE) {
            return false;
        }
        let dispose = {
            let shared = self.shared.clone();
            let partition = partition.clone();
            let disposal = *disposal;
            move || match disposal {
                Disposal::Delete => partition.delete(),
                Disposal::SetAside => partition.set_aside().map(|cut| {
                    report(
                        &shared,
                        &format_args!("the log of {partition}, which the metadata does not account for"),
                        cut,
                    );
                }),
            }
        };
        // A disposal may be repeated, so the result of a late one is not needed.
        match self.directories.run(vec![(name, dispose)], drop).pop() {
            Some(Ok(())) => return true,
            Some(Err(failure)) if !leftover.has_failed => {
                warn!("cannot delete the log of {partition}, and keeps trying: {failure}");
                leftover.has_failed = true;
            }
            Some(Err(_)) | None => {}
        }
        false
    }
}

impl ApplyPass<'_> {
    fn apply_to(&mut self, partition: &Arc<Partition>, state: &PartitionRegistration, settings: &Arc<TopicSettings>) {
        if partition.apply(self.image, settings) && state.leader != Some(partition.broker()) {
            self.new_epochs.push(partition.clone());
        }
    }
}

/// Creates a log, after setting aside the stray that has the name of its directory. This blocks.
fn create_log(
    shared: &Arc<PartitionShared>,
    id: PartitionId,
    topic: Arc<str>,
    settings: Arc<TopicSettings>,
    stray: Option<LogDirEntry>,
) -> Creation {
    let _call = shared.disk_waits.begin(id, DiskOperation::Write, Duration::ZERO);
    let removed_stray = stray.as_ref().map(|_| (topic.clone(), id.index));
    if let Some(stray) = stray {
        match shared.storage.set_aside_stray(&stray, id) {
            Ok(cut) => {
                let path = stray.path.display();
                report(shared, &format_args!("{path}, which is not known to be this partition's log"), cut);
                shared.removal_due.notify_one();
            }
            Err(error) => return Creation { result: Err(error), removed_stray: None },
        }
    }
    let result = shared.storage.create(&topic, id, settings).map(|log| {
        let found = LogDirEntry::of(&topic, &log);
        (Partition::new(shared, id, topic, log, LogEnd::default()), found)
    });
    Creation { result, removed_stray }
}

fn report(shared: &PartitionShared, what: &dyn std::fmt::Display, set_aside: Option<TruncatedTail>) {
    if let Some(path) = set_aside.and_then(|cut| cut.truncation.kept_at) {
        warn!("{what}, has been set aside at {path}");
        shared.reports.truncated.notify_one();
    }
}

/// Returns what to do with the log of a partition that `image` does not assign to this broker. `is_continuous` says
/// whether the image descends from the one that did.
fn disposal(image: &MetadataImage, id: PartitionId, is_continuous: bool) -> Disposal {
    let was_moved = is_continuous && image.partition(id).is_some();
    if was_moved || image.deleted_topics.contains(id.topic) { Disposal::Delete } else { Disposal::SetAside }
}

/// Returns whether the image shows that the partition's topic has this name, or had it when it was deleted.
fn had_name(image: &MetadataImage, id: PartitionId, name: &str) -> bool {
    match image.topics.get(&id.topic) {
        Some(topic) => *topic.name == *name && topic.partition(id.index).is_some(),
        None => {
            let events = image.history.since(0);
            events.into_iter().any(|event| event.change == Change::TopicDeleted && event.subject.topic() == Some(name))
        }
    }
}

fn is_assigned(node_id: NodeId, image: &MetadataImage, id: PartitionId) -> bool {
    image.partition(id).is_some_and(|partition| partition.replicas.contains(&node_id))
}
