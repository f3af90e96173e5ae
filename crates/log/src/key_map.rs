//! The log cleaner's map from each key to its latest offset, within a memory budget. Whole keys are compared, so a hash
//! collision loses no record.

use std::hash::{BuildHasher, RandomState};

use highwater_metadata::Offset;

/// An open-addressed table over an arena, which costs about 20 bytes for a key besides the key itself.
#[derive(Debug)]
pub(crate) struct KeyMap {
    /// The first offset that was inserted.
    base: Offset,
    budget: usize,
    hasher: RandomState,
    /// The number of slots is a power of two.
    slots: Vec<Slot>,
    used: usize,
    /// For each key: its offset relative to `base`, its length, and its bytes.
    arena: Vec<u8>,
}

#[derive(Clone, Copy, Debug)]
struct Slot {
    hash: u32,
    entry: u32,
}

const VACANT: Slot = Slot { hash: 0, entry: u32::MAX };
const ENTRY_HEAD_BYTES: usize = 8;

impl KeyMap {
    pub fn new(budget: usize) -> Self {
        let budget = budget.min(i32::MAX as usize);
        Self {
            base: Offset(0),
            budget,
            hasher: RandomState::new(),
            slots: vec![VACANT; 16],
            used: 0,
            arena: Vec::new(),
        }
    }

    /// Records the key's offset. Returns false, and changes nothing, if the map is full. The first key always fits.
    pub fn insert(&mut self, key: &[u8], offset: Offset) -> bool {
        if self.used == 0 {
            self.base = offset;
        }
        let Ok(relative) = u32::try_from(offset - self.base) else { return false };
        let hash = self.hash(key);
        if let Some(entry) = self.find(key, hash) {
            self.arena[entry..entry + 4].copy_from_slice(&relative.to_ne_bytes());
            return true;
        }
        // While the table grows, the old and the new one both exist.
        let crowded = self.used >= self.slots.len() / 4 * 3;
        let table = size_of_val(&self.slots[..]) * if crowded { 3 } else { 1 };
        if self.used > 0 && table + self.arena.len() + ENTRY_HEAD_BYTES + key.len() > self.budget {
            return false;
        }
        if crowded {
            let grown = vec![VACANT; self.slots.len() * 2];
            let old = std::mem::replace(&mut self.slots, grown);
            old.into_iter().filter(|slot| slot.entry != VACANT.entry).for_each(|slot| self.place(slot));
        }
        self.place(Slot { hash, entry: self.arena.len() as u32 });
        self.used += 1;
        self.arena.extend_from_slice(&relative.to_ne_bytes());
        self.arena.extend_from_slice(&(key.len() as u32).to_ne_bytes());
        self.arena.extend_from_slice(key);
        true
    }

    pub fn get(&self, key: &[u8]) -> Option<Offset> {
        self.find(key, self.hash(key)).map(|entry| self.base + self.number(entry).into())
    }

    fn hash(&self, key: &[u8]) -> u32 {
        self.hasher.hash_one(key) as u32
    }

    fn find(&self, key: &[u8], hash: u32) -> Option<usize> {
        let mut index = hash as usize;
        loop {
            let slot = self.slots[index & (self.slots.len() - 1)];
            let entry = slot.entry as usize;
            if slot.entry == VACANT.entry {
                return None;
            }
            if slot.hash == hash && self.arena[entry + ENTRY_HEAD_BYTES..][..self.number(entry + 4) as usize] == *key {
                return Some(entry);
            }
            index += 1;
        }
    }

    fn place(&mut self, slot: Slot) {
        let mask = self.slots.len() - 1;
        let mut index = slot.hash as usize & mask;
        while self.slots[index].entry != VACANT.entry {
            index = (index + 1) & mask;
        }
        self.slots[index] = slot;
    }

    fn number(&self, at: usize) -> u32 {
        bytes::Buf::get_u32_ne(&mut &self.arena[at..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stays_within_its_budget_and_tells_keys_with_equal_hashes_apart() {
        const BUDGET: usize = 12 << 20;
        let mut map = KeyMap::new(BUDGET);
        // Among this many keys, about ten pairs share their 32-bit hash.
        let count = (0_i64..).find(|&number| !map.insert(&number.to_be_bytes(), Offset(number))).unwrap();
        assert!(count > 300_000, "{count}");
        assert!(size_of_val(&map.slots[..]) + map.arena.len() <= BUDGET);
        assert!((0..count).all(|number| map.get(&number.to_be_bytes()) == Some(Offset(number))));
        assert_eq!(map.get(&count.to_be_bytes()), None);
        assert!(map.insert(&0_i64.to_be_bytes(), Offset(count)), "a known key needs no room");
    }
}
