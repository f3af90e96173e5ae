//! The snapshot file: a header of magic, format version and CRC-32C, then a protobuf message with the whole image.
//!
//! The same bytes are sent to a voter that is too far behind for the log.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use highwater_env::fs::{Fs, if_present};
use highwater_rpc::raft::v1 as proto;
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf};
use parking_lot::Mutex;
use prost::Message;

use super::codec::{read_id, read_membership};
use super::{LogId, StoredMembership, Types, folder};
use crate::error::damage;

pub(super) type Snapshot = SnapshotOf<Types, Bytes>;

const MAGIC: &[u8] = b"HWSNAPSH";
const FORMAT_VERSION: u32 = 1;
const HEADER_BYTES: usize = MAGIC.len() + 8;

/// The snapshot on disk. All its methods block.
pub(super) struct SnapshotFile {
    fs: Arc<dyn Fs>,
    path: PathBuf,
    /// The lock is held while the file is read or replaced.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The last entry in the file.
    last: Option<LogId>,
    is_closed: bool,
}

impl SnapshotFile {
    pub fn new(fs: Arc<dyn Fs>, path: PathBuf) -> Self {
        Self { fs, path, state: Mutex::default() }
    }

    pub fn read(&self) -> io::Result<Option<Snapshot>> {
        let mut state = self.state.lock();
        let snapshot = if_present(self.fs.read(&self.path))?.map(|contents| parse(contents.into())).transpose()?;
        let last = snapshot.as_ref().and_then(|snapshot| snapshot.meta.last_log_id);
        if last < state.last {
            return Err(damage("the snapshot has been deleted, or replaced by an older one"));
        }
        state.last = last;
        Ok(snapshot)
    }

    /// Writes the snapshot, unless the file is newer. The leader's snapshot can arrive while one is being built here.
    pub fn write(&self, snapshot: &Snapshot) -> io::Result<()> {
        let mut state = self.state.lock();
        if state.is_closed {
            return Err(io::Error::other("the controller's store is closed"));
        }
        if snapshot.meta.last_log_id >= state.last {
            self.fs.replace_file(&self.path, &snapshot.snapshot)?;
            folder::keep_private(&*self.fs, &self.path);
            state.last = snapshot.meta.last_log_id;
        }
        Ok(())
    }

    /// Refuses further writes, so that a snapshot that is still being built does not end up in a replacement store.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
    }
}

pub(super) fn encode(contents: &proto::Snapshot) -> Snapshot {
    let body = contents.encode_to_vec();
    let mut file = Vec::with_capacity(HEADER_BYTES + body.len());
    file.put_slice(MAGIC);
    file.put_u32(FORMAT_VERSION);
    file.put_u32(crc32c::crc32c(&body));
    file.put_slice(&body);
    Snapshot { meta: meta(contents), snapshot: file.into() }
}

pub(super) fn parse(file: Bytes) -> io::Result<Snapshot> {
    Ok(Snapshot { meta: meta(&decode(file.clone())?), snapshot: file })
}

pub(super) fn decode(mut file: Bytes) -> io::Result<proto::Snapshot> {
    let damaged = || damage("the snapshot is damaged");
    if file.len() < HEADER_BYTES || file.split_to(MAGIC.len()) != MAGIC {
        return Err(damaged());
    }
    let version = file.get_u32();
    let checksum = file.get_u32();
    // From version 2 on the checksum covers the version too, which tells a later format from a damaged field.
    if version > FORMAT_VERSION && crc32c::crc32c_append(crc32c::crc32c(&version.to_be_bytes()), &file) == checksum {
        let message = format!("the snapshot has format version {version}, and this release reads {FORMAT_VERSION}");
        return Err(io::Error::new(io::ErrorKind::Unsupported, message));
    }
    if version != FORMAT_VERSION || crc32c::crc32c(&file) != checksum {
        return Err(damaged());
    }
    Ok(proto::Snapshot::decode(file)?)
}

fn meta(contents: &proto::Snapshot) -> SnapshotMetaOf<Types> {
    let membership = read_membership(contents.membership.clone().unwrap_or_default());
    SnapshotMetaOf::<Types> {
        last_log_id: contents.last.map(read_id),
        last_membership: StoredMembership::new(contents.membership_id.map(read_id), membership),
    }
}
