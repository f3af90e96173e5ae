//! Checks whether a full disk has free space again.

use highwater_env::directory::DataDirectory;

/// This much has to be free, or a tenth of a smaller disk. With less it would be full again before a replica has
/// rejoined the ISR.
const MIN_FREE_BYTES: u64 = 64 << 20;
const PROBE_BYTES: u64 = 1 << 20;
const PROBE_FILE: &str = "room.tmp";

/// Writes a file to be sure, because free blocks say nothing about a quota or about inodes. This blocks.
pub fn has_free_space(directory: &DataDirectory) -> bool {
    let fs = directory.fs();
    let Ok(disk) = fs.disk_space(directory.path()) else { return false };
    let needed = MIN_FREE_BYTES.min(disk.total / 10);
    let probe = directory.path().join(PROBE_FILE);
    let written = disk.free >= needed && fs.write(&probe, &vec![0; PROBE_BYTES.min(needed) as usize]).is_ok();
    _ = fs.remove_file(&probe);
    written
}
