//! The ids of the most recently deleted topics.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::TopicId;

/// The proof that a topic was deleted. A topic's absence from an image proves nothing, so a broker deletes data only
/// for an id in this set. The oldest ids are dropped beyond [`Self::CAPACITY`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "VecDeque<TopicId>", into = "VecDeque<TopicId>")]
pub struct DeletedTopics(Arc<Ids>);

/// Since this is `Eq`, two sets that share it compare as equal by their pointers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Ids {
    oldest_first: VecDeque<TopicId>,
    sorted: BTreeSet<TopicId>,
}

impl DeletedTopics {
    pub const CAPACITY: usize = 10_000;

    pub fn contains(&self, id: TopicId) -> bool {
        self.0.sorted.contains(&id)
    }

    pub fn insert(&mut self, id: TopicId) {
        let ids = Arc::make_mut(&mut self.0);
        if ids.sorted.insert(id) {
            ids.oldest_first.push_back(id);
        }
        if ids.oldest_first.len() > Self::CAPACITY
            && let Some(oldest) = ids.oldest_first.pop_front()
        {
            ids.sorted.remove(&oldest);
        }
    }
}

impl From<VecDeque<TopicId>> for DeletedTopics {
    fn from(oldest_first: VecDeque<TopicId>) -> Self {
        let sorted = oldest_first.iter().copied().collect();
        Self(Arc::new(Ids { oldest_first, sorted }))
    }
}

impl From<DeletedTopics> for VecDeque<TopicId> {
    fn from(topics: DeletedTopics) -> Self {
        topics.0.oldest_first.clone()
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;

    #[test]
    fn the_oldest_id_is_forgotten_first_also_after_a_snapshot() {
        let id = |number: usize| TopicId(Uuid::from_u128(u128::MAX - number as u128));
        let mut topics = DeletedTopics::default();
        (0..DeletedTopics::CAPACITY).for_each(|number| topics.insert(id(number)));
        let mut topics: DeletedTopics = serde_json::from_str(&serde_json::to_string(&topics).unwrap()).unwrap();
        topics.insert(id(DeletedTopics::CAPACITY));
        assert!(!topics.contains(id(0)));
        assert!((1..=DeletedTopics::CAPACITY).all(|number| topics.contains(id(number))));
    }
}
