//! The faults of a disk that a node feels while it runs. They last until they are healed, even across a restart.

use std::time::Duration;

use highwater_metadata::display::Seconds;

use super::{Applied, Fault, Names, Target, applied};
use crate::disk_fault::DiskFault;
use crate::values::millis;
use crate::{Cluster, Error, Node};

/// A disk has one fault at a time, until [`heal`](Self::heal). Reads go on under each.
impl Cluster {
    /// Fails each of a node's writes that needs space, with ENOSPC.
    pub async fn disk_full(&self, id: i32) -> Result<(), Error> {
        self.apply_to_disk(id, DiskFault::Full).await
    }

    /// Delays each of a node's writes and fsyncs.
    pub async fn disk_slow(&self, id: i32, delay: Duration) -> Result<(), Error> {
        self.apply_to_disk(id, DiskFault::Slow(delay)).await
    }

    /// Blocks each of a node's writes and fsyncs.
    pub async fn disk_hang(&self, id: i32) -> Result<(), Error> {
        self.apply_to_disk(id, DiskFault::Hang).await
    }

    /// Fails each of a node's writes and fsyncs, with EIO. A replica that met this stays out until its broker restarts.
    pub async fn disk_error(&self, id: i32) -> Result<(), Error> {
        self.apply_to_disk(id, DiskFault::Error).await
    }

    pub(super) async fn apply_to_disks(&self, fault: DiskFault, targets: &[Target]) -> Result<Applied, Error> {
        let nodes = self.select(targets, |_| Ok(())).await?;
        nodes.iter().try_for_each(|node| node.disk_fault.set(Some(fault)))?;
        let names = Names(&nodes);
        let message = match fault {
            DiskFault::Full => format!("filled the disk of {names}"),
            DiskFault::Error => format!("made the disk of {names} fail"),
            DiskFault::Hang => format!("made the disk of {names} hang"),
            DiskFault::Slow(delay) => format!("slowed the disk of {names} by {}", Seconds(millis(delay))),
        };
        Ok(applied(&nodes, message))
    }

    async fn apply_to_disk(&self, id: i32, fault: DiskFault) -> Result<(), Error> {
        self.apply(&Fault::Disk(fault, vec![Target::Node(id)])).await.map(drop)
    }
}

/// Ends the disk faults of these nodes, and returns the words that a heal's message gains by that.
pub(super) fn heal<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Result<String, Error> {
    let faulty: Vec<_> = nodes.into_iter().filter(|node| node.disk_fault.get().is_some()).collect();
    faulty.iter().try_for_each(|node| node.disk_fault.set(None))?;
    Ok(if faulty.is_empty() { String::new() } else { format!(", and the disk of {}", Names(&faulty)) })
}
