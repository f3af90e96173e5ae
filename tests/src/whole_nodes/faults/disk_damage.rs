//! Changes to the files of a disk: flipped bits, and older copies.

use std::path::{Path, PathBuf};

use fastrand::Rng;
use highwater_env::fs::{DEFAULT_DIRECTORY_MODE, Fs, OpenOptions};

use crate::cluster::{DATA_DIRECTORY, Disk, new_disk};
use crate::whole_nodes::pick;

pub type Files = Vec<(PathBuf, Vec<u8>)>;

/// The files of a disk that go back to an older copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The folders of the partitions.
    Logs,
    /// The controller's folder.
    Store,
    /// On a controller this means the logs, because the documentation forbids restoring its whole directory.
    Everything,
}

pub fn files(disk: &Disk) -> Files {
    disk.files(Path::new(DATA_DIRECTORY))
}

/// Flips one bit, half of the time in a segment, and says where. Files for which `is_spared` holds are left alone.
pub fn flip_bit(disk: &Disk, random: &mut Rng, is_spared: impl Fn(&Path) -> bool) -> Option<(PathBuf, usize)> {
    let only_segments = random.bool();
    let mut files = files(disk);
    files.retain(|(path, bytes)| !bytes.is_empty() && !is_spared(path) && (is_segment(path) || !only_segments));
    let (path, bytes) = (!files.is_empty()).then(|| pick(random, &files))?;
    // A batch's checksum does not cover its first bytes.
    let reach = pick(random, &[17, usize::MAX, usize::MAX]).min(bytes.len());
    let position = random.usize(..reach);
    disk.flip_bit(&path, position, random.u8(..8)).expect("the file was just listed");
    Some((path, position))
}

fn is_segment(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "log")
}

/// Returns a disk on which a part has gone back to an older copy.
pub fn restore(disk: &Disk, older: Files, part: Part, is_controller: bool) -> Disk {
    // A node rightly refuses a directory that has data and no identity, so a wiped disk gets nothing back.
    if !<dyn Fs>::exists(disk, &Path::new(DATA_DIRECTORY).join("node.json")) {
        return disk.after_kill();
    }
    let store = Path::new(DATA_DIRECTORY).join("controller");
    let goes_back = |path: &Path| match part {
        Part::Everything if !is_controller => true,
        Part::Store => path.starts_with(&store),
        Part::Logs | Part::Everything => !path.starts_with(&store) && path.parent() != Some(Path::new(DATA_DIRECTORY)),
    };
    let kept = files(disk).into_iter().filter(|(path, _)| !goes_back(path));
    let restored = new_disk();
    let fs: &dyn Fs = &restored;
    for (path, bytes) in kept.chain(older.into_iter().filter(|(path, _)| goes_back(path))) {
        let folder = path.parent().expect("a file is in a folder");
        fs.create_dir_all(folder, DEFAULT_DIRECTORY_MODE).and_then(|()| fs.write(&path, &bytes)).unwrap();
    }
    fs.open(Path::new("/"), OpenOptions::READ).and_then(|root| root.sync_file_system()).unwrap();
    restored
}
