use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use highwater_metadata::NodeId;
use tempfile::tempdir;

use crate::directory::{DataDirectory, DirectoryError};
use crate::os::{self, FS};
use crate::versioned::{encode_versioned, read_versioned, write_versioned};

const STAMPS: [&str; 2] = ["node.json", "node.copy.json"];

fn open(path: &Path) -> Result<DataDirectory, DirectoryError> {
    DataDirectory::open(os::host(), path, NodeId(7))
}

#[test]
fn every_flipped_bit_and_every_cut_reads_as_damage() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("file.json");
    let sound = encode_versioned(1, &(1234, "text", [5, 6])).unwrap();
    let flips = (0..sound.len() * 8).map(|bit| {
        let mut bytes = sound.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    });
    for bytes in flips.chain((0..sound.len()).map(|length| sound[..length].to_vec())) {
        fs::write(&path, &bytes).unwrap();
        let outcome = read_versioned::<serde_json::Value>(FS, &path, 1).map_err(|error| error.kind());
        assert_eq!(outcome, Err(ErrorKind::InvalidData), "{}", bytes.escape_ascii());
    }
}

#[test]
fn only_version_1_may_lack_a_checksum_and_a_later_version_is_no_damage() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("file.json");
    let read = || read_versioned::<i32>(FS, &path, 1).map_err(|error| error.kind());
    fs::write(&path, r#"{"version":1,"contents":5}"#).unwrap();
    assert_eq!(read(), Ok(Some(5)));
    fs::write(&path, r#"{"version":3,"contents":5}"#).unwrap();
    assert_eq!(read(), Err(ErrorKind::InvalidData));
    write_versioned(FS, &path, 3, &5).unwrap();
    assert_eq!(read(), Err(ErrorKind::Unsupported));
}

#[test]
fn either_copy_of_the_stamp_mends_the_other() {
    let folder = tempdir().unwrap();
    let first = open(folder.path()).unwrap();
    first.join_quorum("cluster", "quorum").unwrap();
    let storage_id = first.storage_id();
    drop(first);
    let sound = fs::read_to_string(folder.path().join(STAMPS[0])).unwrap();
    for path in STAMPS.map(|name| folder.path().join(name)) {
        for damaged in [None, Some(String::new()), Some(sound.replace("\"node_id\":7", "\"node_id\":6"))] {
            damaged.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text)).unwrap();
            let directory = open(folder.path()).unwrap();
            assert_eq!((directory.storage_id(), directory.quorum_id()), (storage_id, Some("quorum".into())));
            assert_eq!(fs::read_to_string(&path).unwrap(), sound);
        }
    }
}

#[test]
fn a_copy_that_cannot_be_written_does_not_stop_a_start() {
    for name in STAMPS {
        let folder = tempdir().unwrap();
        let storage_id = open(folder.path()).unwrap().storage_id();
        fs::remove_file(folder.path().join(name)).unwrap();
        fs::create_dir(folder.path().join(format!("{name}.tmp"))).unwrap();
        assert_eq!(open(folder.path()).unwrap().storage_id(), storage_id);
        assert!(!folder.path().join(name).exists());
    }
}

#[test]
fn data_without_a_stamp_is_refused_until_the_operator_writes_one() {
    for file in ["orders-0/topic.json", "controller/snapshot", "high-watermarks.json"] {
        let folder = tempdir().unwrap();
        let path = folder.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "").unwrap();
        let Err(DirectoryError::NodeFileLost { replacement, .. }) = open(folder.path()) else {
            panic!("{file} passes")
        };
        fs::write(folder.path().join(STAMPS[0]), replacement + "\n").unwrap();
        open(folder.path()).unwrap();
    }
}

#[test]
fn other_peoples_folders_are_no_data() {
    let folder = tempdir().unwrap();
    for name in ["lost+found", "backup-2026", "controller"] {
        fs::create_dir(folder.path().join(name)).unwrap();
    }
    open(folder.path()).unwrap();
}

#[test]
fn other_users_can_read_neither_a_new_directory_nor_a_stamp() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("new/data");
    open(&path).unwrap();
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode();
    assert_eq!(mode(&path) & 0o007, 0);
    assert_eq!(STAMPS.map(|name| mode(&path.join(name)) & 0o077), [0, 0]);
}
