//! An ordered map whose copies share most of their memory.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::fmt;
use std::ops::{Bound, Index};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A chunk with more entries than this is split.
const CHUNK_LIMIT: usize = 128;

/// An ordered map that is cloned in constant time. The first change to a clone copies one chunk of entries and the list
/// of chunks, which has about one pointer for every hundred entries.
#[derive(Clone)]
pub struct SharedMap<K, V> {
    /// The entries in the order of their keys. No chunk is empty.
    chunks: Arc<Vec<Chunk<K, V>>>,
    len: usize,
}

type Chunk<K, V> = Arc<Vec<(K, V)>>;

/// The value of one key in two maps, at least one of which has it.
#[derive(Debug, PartialEq)]
pub struct Difference<'a, K, V> {
    pub key: &'a K,
    pub before: Option<&'a V>,
    pub after: Option<&'a V>,
}

impl<K, V> SharedMap<K, V> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> + Clone {
        entries(&self.chunks)
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> + Clone {
        self.iter().map(|(key, _)| key)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> + Clone {
        self.iter().map(|(_, value)| value)
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        let (chunk, place) = self.find(key).ok()?;
        Some(&self.chunks[chunk][place].1)
    }

    pub fn contains_key<Q: Ord + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.find(key).is_ok()
    }

    /// Returns the entries from a lower bound on.
    pub fn range_from<'a, Q: Ord + ?Sized>(
        &'a self,
        start: Bound<&Q>,
    ) -> impl Iterator<Item = (&'a K, &'a V)> + use<'a, K, V, Q>
    where
        K: Borrow<Q>,
    {
        let (chunk, place) = match start {
            Bound::Unbounded => (0, 0),
            Bound::Included(key) => self.find(key).unwrap_or_else(|gap| gap),
            Bound::Excluded(key) => self.find(key).map_or_else(|gap| gap, |(chunk, place)| (chunk, place + 1)),
        };
        entries(&self.chunks[chunk..]).skip(place)
    }

    /// Returns the chunk and the place in it where the key is, or else where it would be inserted.
    fn find<Q: Ord + ?Sized>(&self, key: &Q) -> Result<(usize, usize), (usize, usize)>
    where
        K: Borrow<Q>,
    {
        let Some((_, later)) = self.chunks.split_first() else { return Err((0, 0)) };
        let chunk = later.partition_point(|chunk| chunk[0].0.borrow() <= key);
        let place = self.chunks[chunk].binary_search_by(|(other, _)| other.borrow().cmp(key));
        place.map(|place| (chunk, place)).map_err(|place| (chunk, place))
    }
}

impl<K: Ord + Clone, V: Clone> SharedMap<K, V> {
    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let (chunk, place) = self.find(key).ok()?;
        Some(&mut self.chunk_mut(chunk)[place].1)
    }

    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let (chunk, place) = match self.find(&key) {
            Ok((chunk, place)) => return Some(std::mem::replace(&mut self.chunk_mut(chunk)[place].1, value)),
            Err(gap) => gap,
        };
        if self.is_empty() {
            Arc::make_mut(&mut self.chunks).push(Chunk::default());
        }
        self.len += 1;
        let entries = self.chunk_mut(chunk);
        entries.reserve_exact(1);
        entries.insert(place, (key, value));
        if entries.len() > CHUNK_LIMIT {
            let upper = entries.split_off(CHUNK_LIMIT / 2);
            entries.shrink_to_fit();
            Arc::make_mut(&mut self.chunks).insert(chunk + 1, Arc::new(upper));
        }
        None
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let (chunk, place) = self.find(key).ok()?;
        self.len -= 1;
        let (_, value) = self.chunk_mut(chunk).remove(place);
        let left = self.chunks[chunk].len();
        if left == 0 {
            Arc::make_mut(&mut self.chunks).remove(chunk);
        } else if chunk > 0 && self.chunks[chunk - 1].len() + left <= CHUNK_LIMIT / 2 {
            let small = Arc::make_mut(&mut self.chunks).remove(chunk);
            self.chunk_mut(chunk - 1).extend_from_slice(&small);
        }
        Some(value)
    }

    fn chunk_mut(&mut self, chunk: usize) -> &mut Vec<(K, V)> {
        Arc::make_mut(&mut Arc::make_mut(&mut self.chunks)[chunk])
    }
}

impl<K: Ord, T> SharedMap<K, Arc<T>> {
    /// Returns the keys that were added or removed in `after`, or point to another value there, in order. It does not
    /// look into the chunks that the two maps share.
    pub fn differences<'a>(&'a self, after: &'a Self) -> Vec<Difference<'a, K, Arc<T>>> {
        if Arc::ptr_eq(&self.chunks, &after.chunks) {
            return Vec::new();
        }
        let chunks = pair_up(self.chunks.iter(), after.chunks.iter(), |chunk| &chunk[0].0);
        let (old, new): (Vec<_>, Vec<_>) = chunks.filter(|(old, new)| !is_same(*old, *new)).unzip();
        let [old, new] = [old, new].map(|chunks| chunks.into_iter().flatten().flat_map(|chunk| chunk.iter()));
        let pairs = pair_up(old, new, |(key, _)| key).filter_map(|(old, new)| {
            let (key, _) = old.or(new)?;
            Some(Difference { key, before: old.map(|(_, value)| value), after: new.map(|(_, value)| value) })
        });
        pairs.filter(|pair| !is_same(pair.before, pair.after)).collect()
    }
}

fn entries<K, V>(chunks: &[Chunk<K, V>]) -> impl Iterator<Item = (&K, &V)> + Clone {
    chunks.iter().flat_map(|chunk| chunk.iter()).map(|(key, value)| (key, value))
}

fn is_same<T>(one: Option<&Arc<T>>, other: Option<&Arc<T>>) -> bool {
    one.map(Arc::as_ptr) == other.map(Arc::as_ptr)
}

/// Merges two sequences that are sorted by `key`. Items with the same key come as one pair.
fn pair_up<'a, T: 'a, K: Ord + 'a>(
    left: impl Iterator<Item = &'a T>,
    right: impl Iterator<Item = &'a T>,
    key: impl Fn(&'a T) -> &'a K,
) -> impl Iterator<Item = (Option<&'a T>, Option<&'a T>)> {
    let mut left = left.peekable();
    let mut right = right.peekable();
    std::iter::from_fn(move || {
        let order = match (left.peek().copied(), right.peek().copied()) {
            (None, None) => return None,
            (Some(_), None) => Ordering::Less,
            (None, Some(_)) => Ordering::Greater,
            (Some(one), Some(other)) => key(one).cmp(key(other)),
        };
        Some((left.next_if(|_| order.is_le()), right.next_if(|_| order.is_ge())))
    })
}

impl<K, V> Default for SharedMap<K, V> {
    fn default() -> Self {
        Self { chunks: Arc::default(), len: 0 }
    }
}

impl<K: PartialEq, V: PartialEq> PartialEq for SharedMap<K, V> {
    fn eq(&self, other: &Self) -> bool {
        self.len == other.len && self.iter().eq(other.iter())
    }
}

impl<K: fmt::Debug, V: fmt::Debug> fmt::Debug for SharedMap<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl<K: Borrow<Q>, V, Q: Ord + ?Sized> Index<&Q> for SharedMap<K, V> {
    type Output = V;

    fn index(&self, key: &Q) -> &V {
        self.get(key).expect("the map has the key")
    }
}

impl<K: Ord + Clone, V: Clone> FromIterator<(K, V)> for SharedMap<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut map = Self::default();
        entries.into_iter().for_each(|(key, value)| _ = map.insert(key, value));
        map
    }
}

impl<K: Ord + Clone, V: Clone, const N: usize> From<[(K, V); N]> for SharedMap<K, V> {
    fn from(entries: [(K, V); N]) -> Self {
        Self::from_iter(entries)
    }
}

impl<K: Serialize, V: Serialize> Serialize for SharedMap<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de, K: Deserialize<'de> + Ord + Clone, V: Deserialize<'de> + Clone> Deserialize<'de> for SharedMap<K, V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        std::collections::BTreeMap::<K, V>::deserialize(deserializer).map(Self::from_iter)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    #[test]
    fn it_acts_like_a_btree_map_and_finds_what_changed_since_a_clone() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut map = SharedMap::default();
        let mut model = BTreeMap::new();
        for round in 0..400 {
            let before = map.clone();
            let model_before = model.clone();
            // The map grows and shrinks in turn, so that chunks are split, merged and emptied.
            let insert_percent = if round / 50 % 2 == 0 { 90 } else { 0 };
            for _ in 0..rng.usize(..300) {
                let key = rng.u32(..1000);
                let value = Arc::new(rng.u64(..));
                if rng.u32(..100) < insert_percent {
                    assert_eq!(map.insert(key, value.clone()), model.insert(key, value));
                } else if let Some(old) = map.get_mut(&key).filter(|_| rng.u32(..10) == 0) {
                    *old = value.clone();
                    model.insert(key, value);
                } else {
                    assert_eq!(map.remove(&key), model.remove(&key));
                }
            }
            assert!(map.iter().eq(&model) && map.len() == model.len());
            assert!(before.iter().eq(&model_before), "a change reached the clone");
            let key = rng.u32(..1001);
            assert_eq!(map.get(&key), model.get(&key));
            for start in [Bound::Included(&key), Bound::Excluded(&key), Bound::Unbounded] {
                assert!(map.range_from(start).eq(model.range((start, Bound::Unbounded))), "from {start:?}");
            }
            let keys: BTreeSet<_> = model.keys().chain(model_before.keys()).collect();
            let all = keys.into_iter().map(|key| Difference { key, before: before.get(key), after: map.get(key) });
            assert_eq!(before.differences(&map), Vec::from_iter(all.filter(|it| it.before != it.after)));
        }
    }

    #[test]
    fn a_change_to_a_clone_copies_a_small_part() {
        let map: SharedMap<u64, u64> = (0..20_000).map(|key| (key, key)).collect();
        let copied = allocation_counter::measure(|| _ = map.clone().insert(7777, 0));
        assert!(copied.bytes_total < 20_000 * 16 / 50, "{copied:?}");
    }
}
