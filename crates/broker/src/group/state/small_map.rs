//! An ordered map that takes little memory while it is small. A `BTreeMap` has room for eleven entries from the first.

use std::collections::BTreeMap;

/// Beyond this many entries, inserting into a list would take too long.
const MAX_LIST_ENTRIES: usize = 32;

#[derive(Debug)]
pub enum SmallMap<K, V> {
    /// The list is sorted, and has no spare capacity.
    List(Vec<(K, V)>),
    Tree(BTreeMap<K, V>),
}

impl<K: Ord, V> SmallMap<K, V> {
    pub const fn new() -> Self {
        Self::List(Vec::new())
    }

    pub fn is_empty(&self) -> bool {
        matches!(self, Self::List(list) if list.is_empty())
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        match self {
            Self::List(list) => Some(&list[place(list, key).ok()?].1),
            Self::Tree(tree) => tree.get(key),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        let (list, tree) = match self {
            Self::List(list) => (&list[..], None),
            Self::Tree(tree) => (&[][..], Some(tree)),
        };
        list.iter().map(|(key, value)| (key, value)).chain(tree.into_iter().flatten())
    }

    /// Returns the value that the key had.
    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let list = match self {
            Self::List(list) => list,
            Self::Tree(tree) => return tree.insert(key, value),
        };
        match place(list, &key) {
            Ok(at) => return Some(std::mem::replace(&mut list[at].1, value)),
            Err(at) => {
                list.reserve_exact(1);
                list.insert(at, (key, value));
            }
        }
        if list.len() > MAX_LIST_ENTRIES {
            *self = Self::Tree(std::mem::take(list).into_iter().collect());
        }
        None
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        match self {
            Self::List(list) => {
                let (_, value) = list.remove(place(list, key).ok()?);
                list.shrink_to_fit();
                Some(value)
            }
            Self::Tree(tree) => {
                let value = tree.remove(key);
                if tree.len() <= MAX_LIST_ENTRIES / 2 {
                    *self = Self::List(std::mem::take(tree).into_iter().collect());
                }
                value
            }
        }
    }
}

fn place<K: Ord, V>(list: &[(K, V)], key: &K) -> Result<usize, usize> {
    list.binary_search_by(|(other, _)| other.cmp(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_tree_while_it_grows_and_shrinks() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut map = SmallMap::new();
        let mut model = BTreeMap::new();
        for step in 0..6000 {
            let key = rng.u8(..64);
            let growing = step / 1000 % 2 == 0;
            if growing && rng.u8(..8) > 0 {
                assert_eq!(map.insert(key, step), model.insert(key, step));
            } else {
                assert_eq!(map.remove(&key), model.remove(&key));
            }
            assert!(map.iter().eq(&model));
            assert_eq!((map.get(&7), map.is_empty()), (model.get(&7), model.is_empty()));
        }
    }
}
