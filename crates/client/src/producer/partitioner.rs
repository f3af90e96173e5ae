//! Choosing a partition for each record.

use rustc_hash::FxHashMap;

/// Chooses the partition of a record that names none.
///
/// The producer calls it under its lock, so it should be quick, and must not call the producer.
pub trait Partitioner: Send + 'static {
    /// Returns the record's partition, from 0 to below [`Placement::partition_count`].
    fn partition(&mut self, record: &Placement<'_>) -> i32;

    /// Called when the record would begin a new batch in the partition that was `chosen`, because the last one there is
    /// full or has left. Returns where the record goes after all. This is the moment for a sticky partitioner to move
    /// on.
    fn on_new_batch(&mut self, record: &Placement<'_>, chosen: i32) -> i32 {
        let _ = record;
        chosen
    }
}

/// A serialized record and its topic's partitions, as a [`Partitioner`] sees them.
#[derive(Clone, Copy, Debug)]
pub struct Placement<'a> {
    pub(super) topic: &'a str,
    pub(super) key: Option<&'a [u8]>,
    pub(super) value: Option<&'a [u8]>,
    pub(super) partition_count: i32,
    pub(super) available: &'a [i32],
}

/// Puts a record with a key where Kafka's Java client does, by the key's murmur2 hash. Others are placed like
/// [`UniformSticky`].
#[derive(Clone, Debug, Default)]
pub struct DefaultPartitioner {
    keyless: UniformSticky,
}

/// Fills one batch at a time, whatever the keys, and then moves to another partition at random.
#[derive(Clone, Debug, Default)]
pub struct UniformSticky {
    current: PerTopic<i32>,
}

/// Gives each record to the next partition, whatever the keys. That spreads evenly, but makes small batches.
#[derive(Clone, Debug, Default)]
pub struct RoundRobin {
    sent: PerTopic<usize>,
}

/// Returns the hash of a key that Kafka's Java client uses, made positive as it does. Its remainder is the partition.
pub fn murmur2(key: &[u8]) -> i32 {
    const SEED: u32 = 0x9747_b28c;
    const MULTIPLIER: u32 = 0x5bd1_e995;
    let (words, tail) = key.as_chunks::<4>();
    let mut hash = words.iter().fold(SEED ^ key.len() as u32, |hash, word| {
        let word = u32::from_le_bytes(*word).wrapping_mul(MULTIPLIER);
        hash.wrapping_mul(MULTIPLIER) ^ (word ^ (word >> 24)).wrapping_mul(MULTIPLIER)
    });
    if !tail.is_empty() {
        let word = tail.iter().rev().fold(0, |word, byte| word << 8 | u32::from(*byte));
        hash = (hash ^ word).wrapping_mul(MULTIPLIER);
    }
    hash = (hash ^ (hash >> 13)).wrapping_mul(MULTIPLIER);
    (hash ^ (hash >> 15)) as i32 & i32::MAX
}

impl<'a> Placement<'a> {
    /// Returns the topic's name.
    pub fn topic(&self) -> &'a str {
        self.topic
    }

    /// Returns the serialized key.
    pub fn key(&self) -> Option<&'a [u8]> {
        self.key
    }

    /// Returns the serialized value.
    pub fn value(&self) -> Option<&'a [u8]> {
        self.value
    }

    /// Returns the number of partitions, which is at least 1.
    pub fn partition_count(&self) -> i32 {
        self.partition_count
    }

    /// Returns the partitions that have a leader, in order; or all of them, if none has. It is never empty.
    pub fn available(&self) -> &'a [i32] {
        self.available
    }
}

impl Partitioner for DefaultPartitioner {
    fn partition(&mut self, record: &Placement<'_>) -> i32 {
        record.key.map_or_else(|| self.keyless.partition(record), |key| murmur2(key) % record.partition_count)
    }

    fn on_new_batch(&mut self, record: &Placement<'_>, chosen: i32) -> i32 {
        if record.key.is_some() { chosen } else { self.keyless.on_new_batch(record, chosen) }
    }
}

impl Partitioner for UniformSticky {
    fn partition(&mut self, record: &Placement<'_>) -> i32 {
        self.current.update(record.topic, |current| {
            if record.available.binary_search(current).is_err() {
                *current = record.available[fastrand::usize(..record.available.len())];
            }
            *current
        })
    }

    fn on_new_batch(&mut self, record: &Placement<'_>, chosen: i32) -> i32 {
        let count = record.available.len();
        let index = match record.available.binary_search(&chosen) {
            Ok(last) if count > 1 => (last + fastrand::usize(1..count)) % count,
            _ => fastrand::usize(..count),
        };
        self.current.update(record.topic, |current| *current = record.available[index]);
        record.available[index]
    }
}

impl Partitioner for RoundRobin {
    fn partition(&mut self, record: &Placement<'_>) -> i32 {
        self.sent.update(record.topic, |sent| {
            let partition = record.available[*sent % record.available.len()];
            *sent = sent.wrapping_add(1);
            partition
        })
    }
}

#[derive(Clone, Debug, Default)]
struct PerTopic<T>(FxHashMap<String, T>);

impl<T: Default> PerTopic<T> {
    /// Updates a topic's value. This allocates only for a new topic.
    fn update<R>(&mut self, topic: &str, change: impl FnOnce(&mut T) -> R) -> R {
        match self.0.get_mut(topic) {
            Some(state) => change(state),
            None => change(self.0.entry(topic.to_owned()).or_default()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placement(key: Option<&'static [u8]>) -> Placement<'static> {
        Placement { topic: "t", key, value: None, partition_count: 4, available: &[1, 2, 3] }
    }

    #[test]
    fn murmur2_agrees_with_the_java_client() {
        let known: [(&[u8], i32); 5] = [
            (b"21", -973_932_308),
            (b"foobar", -790_332_482),
            (b"a-little-bit-long-string", -985_981_536),
            (b"lkjh234lh9fiuh90y23oiuhsafujhadof229phr9h19h89h8", -58_897_971),
            (b"abc", 479_470_107),
        ];
        for (key, hash) in known {
            assert_eq!(murmur2(key), hash & i32::MAX);
        }
    }

    #[test]
    fn a_key_keeps_its_partition_even_when_that_is_offline() {
        let mut partitioner = DefaultPartitioner::default();
        let record = placement(Some(b"21"));
        assert_eq!(partitioner.partition(&record), 0);
        assert_eq!(partitioner.on_new_batch(&record, 0), 0);
    }

    #[test]
    fn sticky_stays_until_a_new_batch_and_then_moves() {
        let mut partitioner = DefaultPartitioner::default();
        let record = placement(None);
        for _ in 0..50 {
            let before = partitioner.partition(&record);
            assert_eq!(partitioner.partition(&record), before);
            let after = partitioner.on_new_batch(&record, before);
            assert!(after != before && record.available.contains(&after));
            assert_eq!(partitioner.partition(&record), after);
        }
    }

    #[test]
    fn round_robin_skips_nothing_at_a_new_batch() {
        let mut partitioner = RoundRobin::default();
        let record = placement(Some(b"key"));
        let mut place = || {
            let chosen = partitioner.partition(&record);
            partitioner.on_new_batch(&record, chosen)
        };
        assert_eq!([place(), place(), place(), place()], [1, 2, 3, 1]);
    }
}
