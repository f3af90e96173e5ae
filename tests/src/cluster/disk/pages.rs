//! The bytes of one file, in the page cache and on the disk.

use std::collections::BTreeSet;
use std::ops::Range;

use fastrand::Rng;

/// A write of one page is atomic. Pages are small, so that the small writes of a test are torn too.
const PAGE_BYTES: usize = 512;

#[derive(Clone, Default)]
pub struct Pages {
    cached: Vec<u8>,
    synced: Vec<u8>,
    dirty: BTreeSet<usize>,
}

impl Pages {
    pub fn bytes(&self) -> &[u8] {
        &self.cached
    }

    pub fn write(&mut self, bytes: &[u8], position: usize) {
        let end = position + bytes.len();
        self.set_len(end.max(self.cached.len()));
        self.cached[position..end].copy_from_slice(bytes);
        self.mark_dirty(position..end);
    }

    pub fn set_len(&mut self, length: usize) {
        self.mark_dirty(self.cached.len()..length);
        self.cached.truncate(length);
        self.cached.extend_from_slice(&vec![0; length - self.cached.len()]);
    }

    pub fn sync(&mut self) {
        self.synced.truncate(self.cached.len());
        self.synced.extend_from_slice(&vec![0; self.cached.len() - self.synced.len()]);
        for page in std::mem::take(&mut self.dirty) {
            copy_page(page, &self.cached, &mut self.synced);
        }
    }

    /// As on Linux, the pages count as clean after a failed fsync, so the next one succeeds without writing them.
    pub fn fail_sync(&mut self) {
        self.dirty.clear();
    }

    /// Makes the clean pages show what is on the disk.
    pub fn drop_cache(&mut self) {
        let mut on_disk = self.synced.clone();
        on_disk.resize(self.cached.len(), 0);
        self.dirty.iter().for_each(|&page| copy_page(page, &self.cached, &mut on_disk));
        self.cached = on_disk;
    }

    /// Flips a bit on the disk and in the cache.
    pub fn flip_bit(&mut self, position: usize, bit: u8) {
        for bytes in [&mut self.cached, &mut self.synced] {
            if let Some(byte) = bytes.get_mut(position) {
                *byte ^= 1 << bit;
            }
        }
    }

    /// Returns what was synced. With `random`, the length may be a later one, and each dirty page may have been written.
    pub fn after_power_loss(&self, random: Option<&mut Rng>) -> Self {
        let mut bytes = self.synced.clone();
        if let Some(random) = random {
            let (old, new) = (self.synced.len(), self.cached.len());
            let between = if new > old { random.usize(old..=new) } else { new };
            bytes.resize([old, new, between][random.usize(..3)], 0);
            let share_written = [0.5, 0.9, 1.0][random.usize(..3)];
            for &page in self.dirty.iter().filter(|_| random.f64() < share_written) {
                copy_page(page, &self.cached, &mut bytes);
            }
        }
        Self { cached: bytes.clone(), synced: bytes, dirty: BTreeSet::new() }
    }

    fn mark_dirty(&mut self, bytes: Range<usize>) {
        if !bytes.is_empty() {
            self.dirty.extend(bytes.start / PAGE_BYTES..bytes.end.div_ceil(PAGE_BYTES));
        }
    }
}

fn copy_page(page: usize, from: &[u8], to: &mut [u8]) {
    let end = ((page + 1) * PAGE_BYTES).min(from.len()).min(to.len());
    let start = (page * PAGE_BYTES).min(end);
    to[start..end].copy_from_slice(&from[start..end]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_power_loss_keeps_what_was_synced_and_may_leave_a_hole_in_the_rest() {
        let mut pages = Pages::default();
        pages.write(&[1; 700], 0);
        pages.sync();
        pages.write(&[2; 3000], 700);
        let outcomes = (0..100).map(|seed| pages.after_power_loss(Some(&mut Rng::with_seed(seed))).cached);
        let outcomes = Vec::from_iter(outcomes);
        assert!(outcomes.iter().all(|bytes| bytes.starts_with(&[1; 700])));
        assert!(outcomes.iter().any(|bytes| bytes.len() == 700));
        assert!(outcomes.iter().any(|bytes| bytes == pages.bytes()));
        assert!(outcomes.iter().any(|bytes| bytes.windows(2).any(|pair| pair == [0, 2])));
    }

    #[test]
    fn the_fsync_after_a_failed_one_does_not_write_its_pages() {
        let mut pages = Pages::default();
        pages.write(b"lost", 0);
        pages.fail_sync();
        pages.sync();
        assert_eq!(pages.bytes(), b"lost");
        pages.drop_cache();
        assert_eq!(pages.bytes(), [0; 4]);
    }
}
