//! The format of the small files in a partition's directory: JSON with a version and a checksum.

use std::io;
use std::path::Path;

use highwater_env::fs::{Fs, OpenOptions};
use highwater_env::versioned::{encode_versioned, read_versioned};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

const VERSION: u32 = 1;

/// The envelope of a file. The checksum is needed because a flipped bit in a digit still leaves valid JSON.
#[derive(Serialize, Deserialize)]
struct Checked {
    crc32c: u32,
    state: Box<RawValue>,
}

pub(crate) fn encode(state: &impl Serialize) -> io::Result<Vec<u8>> {
    let state = serde_json::value::to_raw_value(state)?;
    encode_versioned(VERSION, &Checked { crc32c: crc32c::crc32c(state.get().as_bytes()), state })
}

/// Writes what [`encode`] has made in place, because replacing a file could block on the disk. The file never shrinks.
pub(crate) fn overwrite(fs: &dyn Fs, path: &Path, mut bytes: Vec<u8>) -> io::Result<()> {
    let file = fs.open(path, OpenOptions::CREATE)?;
    bytes.resize(bytes.len().max(file.metadata()?.len as usize), b' ');
    file.write_all_at(&bytes, 0)
}

/// Reads the file, or returns `None` if it does not exist. Damage is reported as
/// [`InvalidData`](io::ErrorKind::InvalidData).
pub(crate) fn read<T: DeserializeOwned>(fs: &dyn Fs, path: &Path) -> io::Result<Option<T>> {
    let Some(Checked { crc32c, state }) = read_versioned(fs, path, VERSION)? else { return Ok(None) };
    if crc32c != crc32c::crc32c(state.get().as_bytes()) {
        let message = format!("{} does not match its checksum", path.display());
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    Ok(Some(serde_json::from_str(state.get())?))
}

/// Like [`read`], but treats a damaged file as a missing one.
pub(crate) fn read_if_valid<T: DeserializeOwned>(fs: &dyn Fs, path: &Path) -> io::Result<Option<T>> {
    match read(fs, path) {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Ok(None),
        read => read,
    }
}
