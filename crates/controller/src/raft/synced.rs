//! The file `controller.synced`, which says what the voter's store held when it was last synced.
//!
//! sled takes damage for a torn write and silently drops all that follows, and a restored backup looks sound. Only a
//! record outside the store can show that it went back. The file never names more than the store has synced: it is
//! raised after a sync, and lowered durably before a truncation. So it may lag after a power cut, and raises no false
//! alarm.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};
use highwater_metadata::directory::replace_file;
use highwater_proto::raft::v1::Synced;
use prost::Message;

use crate::error::damage;

pub(super) const FILE_NAME: &str = "controller.synced";
const MAGIC: &[u8] = b"HWSYNCED";
const FORMAT_VERSION: u32 = 1;
/// The file has two equal slots, each in a block of its own, so that a flipped bit or a torn write leaves one.
const SLOT_BYTES: usize = 4096;

/// Its methods block.
pub(super) struct SyncedFile {
    path: PathBuf,
    file: File,
    written: Synced,
    is_durable: bool,
}

impl SyncedFile {
    pub fn create(directory: &Path, synced: Synced) -> io::Result<Self> {
        let path = directory.join(FILE_NAME);
        // An existing file is overwritten in place, which takes no room on a full disk.
        if !path.try_exists()? {
            replace_file(&path, &encode(&synced, FORMAT_VERSION))?;
        }
        let file = File::options().write(true).open(&path)?;
        file.write_all_at(&encode(&synced, FORMAT_VERSION), 0)?;
        file.sync_data()?;
        Ok(Self { path, file, written: synced, is_durable: true })
    }

    /// The record then outlives a kill. It outlives a power cut after the next [`sync`](Self::sync).
    pub fn write(&mut self, synced: Synced) -> io::Result<()> {
        if synced != self.written {
            self.is_durable = false;
            self.file.write_all_at(&encode(&synced, FORMAT_VERSION), 0)?;
            self.written = synced;
        }
        Ok(())
    }

    pub fn sync(&mut self) -> io::Result<()> {
        if !self.is_durable {
            self.file.sync_data()?;
            self.is_durable = true;
        }
        Ok(())
    }

    /// Writes the file anew if it has been deleted or cut short.
    pub fn restore(&mut self) -> io::Result<()> {
        let found = self.file.metadata()?;
        if found.nlink() == 0 || found.len() < 2 * SLOT_BYTES as u64 {
            *self = Self::create(self.path.parent().unwrap_or(Path::new(".")), self.written)?;
        }
        Ok(())
    }
}

/// `None` if there is no such file, as beside a store from an earlier release.
pub(super) fn read(directory: &Path) -> io::Result<Option<Synced>> {
    let contents = match fs::read(directory.join(FILE_NAME)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        contents => contents?,
    };
    match contents.chunks_exact(SLOT_BYTES).find_map(checked_slot) {
        Some((FORMAT_VERSION, body)) => Ok(Some(Synced::decode(body)?)),
        Some((version, _)) => {
            let message = format!("{FILE_NAME} has format version {version}, and this release reads {FORMAT_VERSION}");
            Err(io::Error::new(io::ErrorKind::Unsupported, message))
        }
        None => Err(damage(format!("{FILE_NAME} is damaged"))),
    }
}

/// A slot is the magic, the version, the length of the message, the message, zeros, and a CRC-32C of all that.
fn encode(synced: &Synced, version: u32) -> Vec<u8> {
    let mut slot = Vec::with_capacity(2 * SLOT_BYTES);
    slot.put_slice(MAGIC);
    slot.put_u32(version);
    slot.put_u32(synced.encoded_len() as u32);
    slot.put_slice(&synced.encode_to_vec());
    slot.resize(SLOT_BYTES - size_of::<u32>(), 0);
    slot.put_u32(crc32c::crc32c(&slot));
    slot.extend_from_within(..);
    slot
}

/// The version and the message of a slot that is intact.
fn checked_slot(slot: &[u8]) -> Option<(u32, &[u8])> {
    let (covered, checksum) = slot.split_last_chunk()?;
    if crc32c::crc32c(covered) != u32::from_be_bytes(*checksum) {
        return None;
    }
    let mut rest = covered.strip_prefix(MAGIC)?;
    let version = rest.get_u32();
    let length = rest.get_u32() as usize;
    Some((version, rest.get(..length).unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_flipped_bit_changes_nothing_and_is_no_later_version() {
        let root = tempfile::tempdir().unwrap();
        let (path, synced) = (root.path().join(FILE_NAME), Synced { checksum: 7, ..Synced::default() });
        let intact = encode(&synced, FORMAT_VERSION);
        for at in (0..40).chain(SLOT_BYTES - 8..SLOT_BYTES + 40) {
            let mut changed = intact.clone();
            changed[at] ^= 2;
            fs::write(&path, changed).unwrap();
            assert_eq!(read(root.path()).unwrap(), Some(synced), "byte {at}");
        }
        fs::write(&path, &intact[..100]).unwrap();
        assert_eq!(read(root.path()).unwrap_err().kind(), io::ErrorKind::InvalidData);
        fs::write(&path, encode(&synced, FORMAT_VERSION + 1)).unwrap();
        assert_eq!(read(root.path()).unwrap_err().kind(), io::ErrorKind::Unsupported);
    }
}
