//! Names a file in Linux's page cache by the boot, the mount and the file itself.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use rustix::fs::{major, minor};

use super::Os;
use crate::host::PageCache;

/// These local file systems have a directory under `/sys/fs` for as long as a device is mounted, and each mount's gets a
/// new inode number. Unlike a mount id, that number is not soon used again, and is the same in every container.
const FILE_SYSTEMS: [&str; 2] = ["ext4", "xfs"];

impl PageCache for Os {
    fn identify(&self, path: &Path) -> Option<String> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let file = fs::metadata(path).ok()?;
        let device = file.dev() as _;
        let device = fs::read_link(format!("/sys/dev/block/{}:{}", major(device), minor(device))).ok()?;
        let device = device.file_name()?.to_str()?;
        let mount = FILE_SYSTEMS.iter().find_map(|kind| fs::metadata(format!("/sys/fs/{kind}/{device}")).ok())?;
        // A new file often gets the inode number of one that was just removed.
        let created = file.created().ok()?.duration_since(UNIX_EPOCH).ok()?;
        Some(format!("{}/{device}/{}/{}/{}", boot.trim(), mount.ino(), file.ino(), created.as_nanos()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_keeps_its_name_as_it_grows_and_a_copy_has_another() {
        let directory = tempfile::tempdir().unwrap();
        let (path, copy) = (directory.path().join("file"), directory.path().join("copy"));
        fs::write(&path, "some").unwrap();
        let name = Os.identify(&path);
        fs::write(&path, "some more").unwrap();
        assert_eq!(Os.identify(&path), name);
        fs::copy(&path, &copy).unwrap();
        fs::rename(&copy, &path).unwrap();
        assert!(Os.identify(&path).is_none_or(|other| Some(other) != name));
        assert_eq!(Os.identify(Path::new("/proc/self/stat")), None);
    }
}
