//! The file `controller.synced`, which records what the voter's store held when it was last synced.
//!
//! sled treats damage as a torn write and silently drops everything after it, and a restored backup looks valid. Only a
//! record outside the store can reveal such a rollback. The file is never ahead of the store: it is raised after a
//! sync, and lowered durably before a truncation. So it may lag after a power loss, but never raises a false alarm.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, BufMut};
use highwater_env::fs::{File, Fs, OpenOptions, if_present};
use highwater_rpc::raft::v1::Synced;
use prost::Message;

use crate::error::damage;

pub(super) const FILE_NAME: &str = "controller.synced";
const MAGIC: &[u8] = b"HWSYNCED";
const FORMAT_VERSION: u32 = 1;
/// The file has two equal slots, each in a block of its own, so that a flipped bit or a torn write leaves one.
const SLOT_BYTES: usize = 4096;

/// The open file. All its methods block.
pub(super) struct SyncedFile {
    path: PathBuf,
    file: Arc<dyn File>,
    written: Synced,
    is_durable: bool,
}

impl SyncedFile {
    pub fn create(fs: &dyn Fs, directory: &Path, synced: Synced) -> io::Result<Self> {
        let path = directory.join(FILE_NAME);
        // An existing file is overwritten in place, which works on a full disk.
        if !fs.try_exists(&path)? {
            fs.replace_file(&path, &encode(&synced, FORMAT_VERSION))?;
        }
        let file = fs.open(&path, OpenOptions::WRITE)?;
        file.write_all_at(&encode(&synced, FORMAT_VERSION), 0)?;
        file.sync_data()?;
        Ok(Self { path, file, written: synced, is_durable: true })
    }

    /// Writes the record. It then survives a kill, and survives a power loss after the next [`sync`](Self::sync).
    pub fn write(&mut self, synced: Synced) -> io::Result<()> {
        if synced != self.written {
            self.is_durable = false;
            self.file.write_all_at(&encode(&synced, FORMAT_VERSION), 0)?;
            // The target from a store that was set aside may lie past all that the new store will ever hold.
            if std::mem::replace(&mut self.written, synced).target != synced.target {
                self.sync()?;
            }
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

    /// Recreates the file if it has been deleted or truncated.
    pub fn restore(&mut self, fs: &dyn Fs) -> io::Result<()> {
        let found = self.file.metadata()?;
        if found.links == 0 || found.len < 2 * SLOT_BYTES as u64 {
            *self = Self::create(fs, self.path.parent().unwrap_or(Path::new(".")), self.written)?;
        }
        Ok(())
    }
}

/// Reads the record. Returns `None` if there is no such file, as with a store from an earlier release.
pub(super) fn read(fs: &dyn Fs, directory: &Path) -> io::Result<Option<Synced>> {
    let Some(contents) = if_present(fs.read(&directory.join(FILE_NAME)))? else { return Ok(None) };
    match contents.chunks_exact(SLOT_BYTES).find_map(checked_slot) {
        Some((FORMAT_VERSION, body)) => Ok(Some(Synced::decode(body)?)),
        Some((version, _)) => {
            let message = format!("{FILE_NAME} has format version {version}, and this release reads {FORMAT_VERSION}");
            Err(io::Error::new(io::ErrorKind::Unsupported, message))
        }
        None => Err(damage(format!("{FILE_NAME} is damaged"))),
    }
}

/// Encodes both slots. A slot holds the magic, the version, the message's length, the message, zeros, and a CRC-32C of
/// all that.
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

/// Returns the version and the message of a slot that is intact.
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
    use std::fs;

    use highwater_env::os::FS;

    use super::*;

    #[test]
    fn one_flipped_bit_changes_nothing_and_is_no_later_version() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join(FILE_NAME);
        let synced = Synced { checksum: 7, ..Synced::default() };
        let intact = encode(&synced, FORMAT_VERSION);
        for at in (0..40).chain(SLOT_BYTES - 8..SLOT_BYTES + 40) {
            let mut changed = intact.clone();
            changed[at] ^= 2;
            fs::write(&path, changed).unwrap();
            assert_eq!(read(FS, root.path()).unwrap(), Some(synced), "byte {at}");
        }
        fs::write(&path, &intact[..100]).unwrap();
        assert_eq!(read(FS, root.path()).unwrap_err().kind(), io::ErrorKind::InvalidData);
        fs::write(&path, encode(&synced, FORMAT_VERSION + 1)).unwrap();
        assert_eq!(read(FS, root.path()).unwrap_err().kind(), io::ErrorKind::Unsupported);
    }
}
