//! Faults in a node's files.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use highwater_client::TopicPartition;
use highwater_log::inspect::{Item, inspect};
use highwater_wire::batch::HEADER_BYTES;

use crate::{Error, Node};

/// A broker never flushes this file.
const WATERMARKS_FILE: &str = "high-watermarks.json";

/// Drops a node's unflushed records, and returns their size. A controller loses none, because it flushes before it
/// replies.
pub(super) fn drop_unflushed(node: &Node) -> Result<u64, Error> {
    node.with_files(|data| {
        if_present(fs::remove_file(data.join(WATERMARKS_FILE)))?;
        if data.exists() { highwater_log::power_loss::drop_unflushed(data) } else { Ok(0) }
    })
}

pub(super) fn wipe(node: &Node) -> Result<(), Error> {
    node.with_files(|data| if_present(fs::remove_dir_all(data)))
}

/// Flips a byte in the records of the middle batch of the oldest segment that has a valid batch. Returns that batch's
/// first and last offset.
pub(super) fn corrupt(node: &Node, partition: &TopicPartition) -> Result<(i64, i64), Error> {
    let directory = replica_directory(node, partition);
    let mut segment = PathBuf::new();
    let mut victims = Vec::new();
    let listed = inspect(&directory, &mut |item| {
        match item {
            Item::Segment { path, .. } if victims.is_empty() => segment = path.to_owned(),
            Item::Segment { .. } => return Err(ErrorKind::Interrupted.into()),
            Item::Batch { position, batch } if batch.bytes().len() > HEADER_BYTES => {
                let header = batch.header();
                let at = HEADER_BYTES.midpoint(batch.bytes().len());
                victims.push((position + at as u64, batch.bytes()[at], (header.base_offset(), header.last_offset())));
            }
            _ => {}
        }
        Ok(())
    });
    let Some(&(position, byte, offsets)) = victims.get(victims.len() / 2) else {
        if directory.exists() {
            listed.map_err(Error::io(format!("read {}", directory.display())))?;
        }
        return Err(Error::Unavailable(format!("node {} holds no record of {partition}", node.id())));
    };
    let flipped = File::options().write(true).open(&segment).and_then(|file| file.write_all_at(&[!byte], position));
    flipped.map(|()| offsets).map_err(Error::io(format!("write to {}", segment.display())))
}

/// Returns whether a replica's files hold a damaged batch. This call blocks.
pub(crate) fn has_damage(directory: &Path) -> io::Result<bool> {
    let mut is_damaged = false;
    inspect(directory, &mut |item| {
        is_damaged |= matches!(item, Item::Damage { .. });
        Ok(())
    })?;
    Ok(is_damaged)
}

pub(crate) fn replica_directory(node: &Node, partition: &TopicPartition) -> PathBuf {
    Path::join(&node.data_directory(), format!("{}-{}", partition.topic(), partition.partition()))
}

fn if_present(removed: io::Result<()>) -> io::Result<()> {
    removed.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
