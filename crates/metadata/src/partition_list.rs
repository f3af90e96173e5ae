//! Keeps one copy of a state that many partitions have, in memory and in JSON.
//!
//! Partitions that are placed on the same brokers go through the same failures, so a large topic has far fewer states
//! than partitions.

use std::fmt;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{FeatureLevel, PartitionHistory, PartitionRegistration};

/// The states of consecutive partitions. In JSON it is an array of them, or an object that has each state once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct PartitionList {
    states: Vec<Arc<PartitionRegistration>>,
    /// The place in `states` of each partition's state. If this is empty, `states` has one for each partition.
    places: Vec<u32>,
}

/// Gives equal states, and equal histories, the same memory.
#[derive(Default)]
pub struct StatePool {
    states: FxHashSet<Arc<PartitionRegistration>>,
    stories: FxHashSet<Arc<PartitionHistory>>,
}

impl PartitionList {
    /// Returns the shortest form that every node of a cluster at `level` can read. States count as equal if they share
    /// their memory.
    pub fn new(partitions: &[Arc<PartitionRegistration>], level: FeatureLevel) -> Self {
        if level < FeatureLevel::SHARED_STATES {
            return Self { states: partitions.to_vec(), places: Vec::new() };
        }
        let mut known = FxHashMap::default();
        let mut states = Vec::new();
        let place_of = |state: &Arc<PartitionRegistration>| {
            *known.entry(Arc::as_ptr(state)).or_insert_with(|| {
                states.push(state.clone());
                states.len() as u32 - 1
            })
        };
        let places: Vec<_> = partitions.iter().map(place_of).collect();
        Self { places: if states.len() < places.len() { places } else { Vec::new() }, states }
    }

    pub fn partition_count(&self) -> usize {
        if self.places.is_empty() { self.states.len() } else { self.places.len() }
    }

    /// Returns the states that are written out. The first is that of the first partition.
    pub fn states(&self) -> &[Arc<PartitionRegistration>] {
        &self.states
    }

    pub(crate) fn required_level(&self) -> FeatureLevel {
        if self.places.is_empty() { FeatureLevel::INITIAL } else { FeatureLevel::SHARED_STATES }
    }

    /// Returns the state of each partition.
    pub(crate) fn expand(&self, pool: &mut StatePool) -> Vec<Arc<PartitionRegistration>> {
        let states: Vec<_> = self.states.iter().map(|state| pool.share(PartitionRegistration::clone(state))).collect();
        if self.places.is_empty() {
            return states;
        }
        self.places.iter().map(|&place| states[place as usize].clone()).collect()
    }
}

impl StatePool {
    pub fn share(&mut self, mut state: PartitionRegistration) -> Arc<PartitionRegistration> {
        if let Some(known) = self.states.get(&state) {
            return known.clone();
        }
        if let Some(story) = &mut state.story {
            match self.stories.get(story) {
                Some(known) => *story = known.clone(),
                None => _ = self.stories.insert(story.clone()),
            }
        }
        let state = Arc::new(state);
        self.states.insert(state.clone());
        state
    }
}

impl Serialize for PartitionList {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.places.is_empty() { self.states.serialize(serializer) } else { Self::serialize(self, serializer) }
    }
}

impl<'de> Deserialize<'de> for PartitionList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(EitherForm)
    }
}

/// An untagged enum would do the same, after it had copied the whole list.
struct EitherForm;

impl<'de> Visitor<'de> for EitherForm {
    type Value = PartitionList;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of partitions")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, states: A) -> Result<PartitionList, A::Error> {
        Ok(PartitionList { states: Vec::deserialize(SeqAccessDeserializer::new(states))?, places: Vec::new() })
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<PartitionList, A::Error> {
        let list = PartitionList::deserialize(MapAccessDeserializer::new(fields))?;
        if list.places.iter().any(|&place| place as usize >= list.states.len()) {
            return Err(A::Error::custom("a partition has a state that is not listed"));
        }
        Ok(list)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NodeId;

    fn partitions(leaders: &[i32]) -> Vec<Arc<PartitionRegistration>> {
        let mut pool = StatePool::default();
        let led_by = |id: &i32| pool.share(PartitionRegistration { leader: Some(NodeId(*id)), ..Default::default() });
        leaders.iter().map(led_by).collect()
    }

    #[test]
    fn a_repeated_state_is_written_once_but_only_when_every_node_can_read_that() {
        let partitions = partitions(&[1, 2, 1, 1, 3, 2]);
        for (level, written) in [(FeatureLevel::OPERATIONS, 6), (FeatureLevel::SHARED_STATES, 3)] {
            let json = serde_json::to_string(&PartitionList::new(&partitions, level)).unwrap();
            assert_eq!(json.matches("replicas").count(), written, "{json}");
            assert_eq!(serde_json::from_str::<Vec<PartitionRegistration>>(&json).is_ok(), written == 6);
            let read = serde_json::from_str::<PartitionList>(&json).unwrap().expand(&mut StatePool::default());
            assert_eq!(read, partitions);
            assert!(Arc::ptr_eq(&read[0], &read[3]));
        }
    }

    #[test]
    fn a_place_beyond_the_states_is_refused() {
        assert!(serde_json::from_str::<PartitionList>(r#"{"states":[],"places":[0]}"#).is_err());
    }
}
