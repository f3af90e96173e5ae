//! Small JSON files that carry a format version and a checksum.

use std::fmt::Display;
use std::io;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::fs::{Fs, if_present};

/// The only format version that was ever written without a checksum.
const UNCHECKED_VERSION: u32 = 1;

/// Encodes `contents` as a JSON file with a format version, and a checksum of both.
pub fn encode_versioned<T: Serialize>(version: u32, contents: &T) -> io::Result<Vec<u8>> {
    let contents = &serde_json::value::to_raw_value(contents)?;
    Ok(serde_json::to_vec(&Versioned { version, contents, crc32c: Some(checksum(version, contents)) })?)
}

/// Durably replaces a JSON file that names its format version.
pub fn write_versioned<T: Serialize>(fs: &dyn Fs, path: &Path, version: u32, contents: &T) -> io::Result<()> {
    fs.replace_file(path, &encode_versioned(version, contents)?)
}

/// Reads what [`write_versioned`] wrote, or `None` if there is no such file. Damage is
/// [`InvalidData`](io::ErrorKind::InvalidData), and another version is [`Unsupported`](io::ErrorKind::Unsupported).
pub fn read_versioned<T: DeserializeOwned>(fs: &dyn Fs, path: &Path, version: u32) -> io::Result<Option<T>> {
    let Some(bytes) = if_present(fs.read(path))? else { return Ok(None) };
    let damaged = |cause: &dyn Display| {
        io::Error::new(io::ErrorKind::InvalidData, format!("{} is damaged: {cause}", path.display()))
    };
    let file: Versioned = serde_json::from_slice(&bytes).map_err(|error| damaged(&error))?;
    match file.crc32c {
        Some(stored) if stored != checksum(file.version, file.contents) => {
            return Err(damaged(&"its checksum is wrong"));
        }
        None if file.version != UNCHECKED_VERSION => return Err(damaged(&"it has no checksum")),
        _ => {}
    }
    if file.version != version {
        let message =
            format!("{} has format version {}, and this release reads {version}", path.display(), file.version);
        return Err(io::Error::new(io::ErrorKind::Unsupported, message));
    }
    serde_json::from_str(file.contents.get()).map(Some).map_err(|error| damaged(&error))
}

/// The envelope of every format version. An unknown field counts as damage, because it may be the checksum with a
/// corrupted name.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Versioned<'a> {
    version: u32,
    #[serde(borrow)]
    contents: &'a RawValue,
    crc32c: Option<u32>,
}

fn checksum(version: u32, contents: &RawValue) -> u32 {
    crc32c::crc32c_append(crc32c::crc32c(&version.to_be_bytes()), contents.get().as_bytes())
}
