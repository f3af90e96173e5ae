//! Creates, extends and deletes topics, with Kafka's validation.

use std::ops::Bound;
use std::sync::Arc;

use highwater_metadata::protocol::{CreatedTopic, NewPartitions, NewTopic, RequestError, RequestErrorKind};
use highwater_metadata::settings::Target;
use highwater_metadata::{
    ConfigMap, MetadataImage, NodeId, PartitionId, PartitionList, PartitionRegistration, Reason, Record, StatePool,
    Topic, TopicId,
};

use super::builder::DecisionBuilder;
use super::placement::ReplicaPlacer;
use super::refusal;
use super::settings::InternalTopic;

/// The number of partitions that one request may create. This bounds the size of a metadata entry.
const PARTITIONS_PER_REQUEST: usize = 50_000;
/// Kafka keeps this name for its metadata log.
const RESERVED_NAME: &str = "__cluster_metadata";

/// Creates the new topics and partitions of one request.
pub struct TopicCreator {
    placer: ReplicaPlacer,
    existing: usize,
    created: usize,
}

/// The replica assignment of new partitions, either given by the client or left to the controller.
enum Layout {
    Assigned(Vec<Vec<NodeId>>),
    Placed { partitions: usize, replication_factor: usize },
}

impl TopicCreator {
    pub fn new(builder: &mut DecisionBuilder<'_>) -> Self {
        let (image, load) = builder.image_and_load();
        Self { placer: ReplicaPlacer::new(image, load), existing: load.partitions(), created: 0 }
    }

    pub fn create(
        &mut self,
        builder: &mut DecisionBuilder<'_>,
        mut new: NewTopic,
    ) -> Result<CreatedTopic, RequestError> {
        if let Some(topic) = builder.image().topics.get(&new.id) {
            let taken = || refusal(RequestErrorKind::InvalidRequest, format!("another topic has the id {}", new.id));
            return if *topic.name == new.name { Ok(describe(topic)) } else { Err(taken()) };
        }
        check_name(builder.image(), &new.name)?;
        if let Some(defaults) = builder.settings.internal_topics.iter().find(|internal| internal.name == new.name) {
            complete_internal_topic(builder.image(), defaults, &mut new);
        }
        let overrides = Target::Topic.validate(&new.overrides);
        let overrides = overrides.map_err(|error| refusal(RequestErrorKind::InvalidSetting, error.to_string()))?;
        let layout = if new.assignment.is_empty() {
            let partitions = new.partitions.unwrap_or(builder.settings.default_partitions);
            let replication_factor = new.replication_factor.unwrap_or(builder.settings.default_replication_factor);
            Layout::Placed {
                replication_factor: positive(
                    replication_factor,
                    RequestErrorKind::InvalidReplicationFactor,
                    "replica",
                )?,
                partitions: positive(partitions, RequestErrorKind::InvalidPartitions, "partition")?,
            }
        } else if new.partitions.is_some() || new.replication_factor.is_some() {
            let message = "give either an assignment, or the numbers of partitions and replicas";
            return Err(refusal(RequestErrorKind::InvalidRequest, message));
        } else {
            Layout::Assigned(new.assignment)
        };
        let partitions = self.build(builder, &[], &overrides, layout)?;
        let reason = if new.automatic { Reason::FirstUse } else { Reason::Operator };
        builder.push(Record::TopicCreated { id: new.id, name: new.name.into(), overrides, partitions, reason });
        Ok(describe(find_topic(builder.image(), new.id)?))
    }

    pub fn add_partitions(
        &mut self,
        builder: &mut DecisionBuilder<'_>,
        new: NewPartitions,
    ) -> Result<(), RequestError> {
        let topic = find_topic(builder.image(), new.topic)?;
        let name = &topic.name;
        let current = topic.partitions.len();
        if topic.is_internal() {
            let message = format!("{name} cannot get more partitions, since coordinators are assigned by their count");
            return Err(refusal(RequestErrorKind::InvalidRequest, message));
        }
        let added = usize::try_from(new.total).unwrap_or(0).saturating_sub(current);
        if added == 0 {
            let message = format!("topic {name} has {current} partitions, so {} would not be an increase", new.total);
            return Err(refusal(RequestErrorKind::InvalidPartitions, message));
        }
        let layout = match new.assignment {
            Some(assignment) if assignment.len() != added => {
                let message = format!("{added} partitions are to be added, but {} are assigned", assignment.len());
                return Err(refusal(RequestErrorKind::InvalidAssignment, message));
            }
            Some(assignment) => Layout::Assigned(assignment),
            None => Layout::Placed { partitions: added, replication_factor: replication_factor(&topic.partitions) },
        };
        let partitions = self.build(builder, &topic.partitions, &topic.overrides, layout)?;
        builder.push(Record::PartitionsAdded { topic: new.topic, partitions });
        Ok(())
    }

    /// Builds the partitions that follow a topic's `earlier` ones.
    fn build(
        &mut self,
        builder: &DecisionBuilder<'_>,
        earlier: &[Arc<PartitionRegistration>],
        overrides: &ConfigMap,
        layout: Layout,
    ) -> Result<PartitionList, RequestError> {
        let image = builder.image();
        self.placer.start_topic(earlier);
        let assignment = match layout {
            Layout::Assigned(assignment) => {
                self.check_partition_limits(builder, assignment.len())?;
                check_assignment(image, earlier, &assignment)?;
                assignment.iter().for_each(|replicas| self.placer.count(replicas));
                assignment
            }
            Layout::Placed { partitions, replication_factor } => {
                self.check_partition_limits(builder, partitions)?;
                check_replication_factor(image, replication_factor)?;
                (0..partitions).map(|_| self.placer.place(replication_factor)).collect()
            }
        };
        self.created += assignment.len();
        let settings = builder.settings.of_topic(overrides);
        let mut pool = StatePool::default();
        let partitions = assignment.into_iter().map(|replicas| {
            let (isr, absent): (Vec<_>, _) = replicas.iter().partition(|id| image.active_epoch(**id).is_some());
            let mut partition = PartitionRegistration {
                replicas,
                leader: isr.first().copied(),
                isr,
                ..PartitionRegistration::default()
            };
            partition.min_isr = settings.minimum(&partition);
            if !partition.has_min_isr() {
                // Nothing can be committed below the minimum ISR, so the absent replicas lack no committed record.
                partition.eligible = absent;
            }
            pool.share(partition)
        });
        Ok(PartitionList::new(&Vec::from_iter(partitions), image.feature_level))
    }

    fn check_partition_limits(&self, builder: &DecisionBuilder<'_>, partitions: usize) -> Result<(), RequestError> {
        let created = self.created.saturating_add(partitions);
        let limit = builder.settings.max_partitions;
        let message = if created > PARTITIONS_PER_REQUEST {
            format!("one request can create {PARTITIONS_PER_REQUEST} partitions at most, not {created}")
        } else if self.existing + created > limit {
            format!("the cluster would have {} partitions, and max.partitions is {limit}", self.existing + created)
        } else {
            return Ok(());
        };
        Err(refusal(RequestErrorKind::InvalidPartitions, message))
    }
}

pub fn delete(builder: &mut DecisionBuilder<'_>, id: TopicId) -> Result<(), RequestError> {
    if !builder.settings.may_delete_topics {
        return Err(refusal(
            RequestErrorKind::DeletionDisabled,
            "topics cannot be deleted: delete.topic.enable is false",
        ));
    }
    find_topic(builder.image(), id)?;
    builder.push(Record::TopicDeleted { id });
    Ok(())
}

pub fn find_topic(image: &MetadataImage, id: TopicId) -> Result<&Arc<Topic>, RequestError> {
    let unknown = || refusal(RequestErrorKind::UnknownTopicOrPartition, format!("no topic has the id {id}"));
    image.topics.get(&id).ok_or_else(unknown)
}

/// Returns the partition's name for messages, and the partition.
pub fn find_partition(
    image: &MetadataImage,
    id: PartitionId,
) -> Result<(String, &Arc<PartitionRegistration>), RequestError> {
    let topic = find_topic(image, id.topic)?;
    let partition = topic.partition(id.index).ok_or_else(|| {
        refusal(
            RequestErrorKind::UnknownTopicOrPartition,
            format!("topic {} has no partition {}", topic.name, id.index),
        )
    })?;
    Ok((format!("{}/{}", topic.name, id.index), partition))
}

/// Checks that these are distinct, registered brokers, and that there is at least one. A drained broker can only be
/// among the partition's `current` replicas.
pub fn check_replicas(image: &MetadataImage, replicas: &[NodeId], current: &[NodeId]) -> Result<(), RequestError> {
    let invalid = |message| Err(refusal(RequestErrorKind::InvalidAssignment, message));
    if replicas.is_empty() {
        return invalid("a partition needs at least one replica".to_owned());
    }
    for (place, id) in replicas.iter().enumerate() {
        if !image.brokers.contains_key(id) {
            return invalid(format!("broker {id} is not registered"));
        }
        if image.is_drained(*id) && !current.contains(id) {
            return invalid(format!(
                "broker {id} is drained; `highwater broker drain {id} --undo` lets it take replicas"
            ));
        }
        if replicas[..place].contains(id) {
            return invalid(format!("broker {id} is assigned to the same partition twice"));
        }
    }
    Ok(())
}

fn check_name(image: &MetadataImage, name: &str) -> Result<(), RequestError> {
    let invalid = |message| Err(refusal(RequestErrorKind::InvalidTopic, message));
    Topic::check_name(name).or_else(invalid)?;
    if name == RESERVED_NAME {
        return Err(refusal(RequestErrorKind::InvalidRequest, format!("the name {name} is reserved")));
    }
    if image.topic_ids.contains_key(name) {
        return Err(refusal(RequestErrorKind::TopicExists, format!("topic {name} already exists")));
    }
    match colliding_name(image, name) {
        Some(other) => invalid(format!("{name} collides with topic {other}, since '.' and '_' count as the same")),
        None => Ok(()),
    }
}

/// Returns the name of a topic that equals `name` if '.' and '_' count as the same. It tries both at each such place, and
/// goes on only with the spellings that some topic's name begins with.
fn colliding_name(image: &MetadataImage, name: &str) -> Option<String> {
    let is_prefix = |prefix: &String| {
        let next = image.topic_ids.range_from(Bound::Included(prefix.as_str())).next();
        next.is_some_and(|(other, _)| other.starts_with(prefix))
    };
    let mut parts = name.split(['.', '_']);
    let mut spellings = vec![parts.next()?.to_owned()];
    for part in parts {
        let longer = spellings.iter().flat_map(|start| ['.', '_'].map(|mark| format!("{start}{mark}{part}")));
        spellings = longer.filter(is_prefix).collect();
    }
    spellings.into_iter().find(|spelling| image.topic_ids.contains_key(spelling.as_str()))
}

fn check_assignment(
    image: &MetadataImage,
    earlier: &[Arc<PartitionRegistration>],
    assignment: &[Vec<NodeId>],
) -> Result<(), RequestError> {
    let wanted = if earlier.is_empty() { assignment.first().map_or(0, Vec::len) } else { replication_factor(earlier) };
    for (index, replicas) in (earlier.len()..).zip(assignment) {
        check_replicas(image, replicas, &[])?;
        let message = if replicas.len() != wanted {
            format!("partition {index} is assigned {} replicas, and the ones before it {wanted}", replicas.len())
        } else if replicas.iter().all(|id| image.active_epoch(*id).is_none()) {
            format!("every broker that partition {index} is assigned to is fenced or stopping")
        } else {
            continue;
        };
        return Err(refusal(RequestErrorKind::InvalidAssignment, message));
    }
    Ok(())
}

fn check_replication_factor(image: &MetadataImage, replication_factor: usize) -> Result<(), RequestError> {
    let usable = image.undrained_brokers().count();
    let proviso = if usable < image.brokers.len() { ", apart from those that are drained" } else { "" };
    let message = if replication_factor > usable {
        format!("a replication factor of {replication_factor} needs as many brokers, and there are {usable}{proviso}")
    } else if image.undrained_brokers().all(|id| image.active_epoch(id).is_none()) {
        format!("every broker is fenced or stopping{proviso}")
    } else {
        return Ok(());
    };
    Err(refusal(RequestErrorKind::InvalidReplicationFactor, message))
}

/// Fills in the defaults of an internal topic. Its replication factor is capped at the number of undrained brokers.
fn complete_internal_topic(image: &MetadataImage, defaults: &InternalTopic, new: &mut NewTopic) {
    if new.assignment.is_empty() {
        let usable = i16::try_from(image.undrained_brokers().count()).unwrap_or(i16::MAX).max(1);
        new.partitions.get_or_insert(defaults.partitions);
        let replication_factor = new.replication_factor.get_or_insert(defaults.replication_factor);
        *replication_factor = usable.min(*replication_factor);
    }
    for (name, value) in &defaults.overrides {
        new.overrides.entry((*name).to_owned()).or_insert_with(|| value.clone());
    }
}

fn positive(count: impl Into<i32>, kind: RequestErrorKind, noun: &str) -> Result<usize, RequestError> {
    let count = count.into();
    let too_few = || refusal(kind, format!("a topic needs at least one {noun}, not {count}"));
    usize::try_from(count).ok().filter(|count| *count > 0).ok_or_else(too_few)
}

/// Returns the replication factor that the first partition will have once any reassignment is complete.
fn replication_factor(partitions: &[Arc<PartitionRegistration>]) -> usize {
    partitions.first().map_or(0, |first| first.replicas.len() - first.removing().count())
}

fn describe(topic: &Topic) -> CreatedTopic {
    CreatedTopic {
        id: topic.id,
        partitions: i32::try_from(topic.partitions.len()).unwrap_or(i32::MAX),
        replication_factor: i16::try_from(replication_factor(&topic.partitions)).unwrap_or(i16::MAX),
    }
}
