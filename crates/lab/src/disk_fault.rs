//! The fault of a node's disk, and the file from which the node reads it before each write.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use parking_lot::Mutex;

use crate::Error;
use crate::cluster_dir::replace_file;
use crate::values::millis;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DiskFault {
    Full,
    Error,
    Hang,
    Slow(Duration),
}

#[derive(Debug)]
pub(crate) struct DiskFaultFile {
    path: PathBuf,
    fault: Mutex<Option<DiskFault>>,
}

impl DiskFault {
    /// Returns the word after `disk-` in the fault's name.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::Error => "error",
            Self::Hang => "hang",
            Self::Slow(_) => "slow",
        }
    }
}

impl DiskFaultFile {
    pub fn new(node_folder: &Path) -> Self {
        Self { path: node_folder.join("disk-fault"), fault: Mutex::default() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn get(&self) -> Option<DiskFault> {
        *self.fault.lock()
    }

    /// Replaces the fault. It applies to every write that the node begins after this returns.
    pub fn set(&self, fault: Option<DiskFault>) -> Result<(), Error> {
        let mut current = self.fault.lock();
        let changed = match fault {
            Some(DiskFault::Slow(delay)) => replace_file(&self.path, &format!("slow {}", millis(delay))),
            Some(fault) => replace_file(&self.path, fault.kind()),
            None => match fs::remove_file(&self.path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                removed => removed,
            },
        };
        changed.map_err(Error::io(format!("change {}", self.path.display())))?;
        *current = fault;
        Ok(())
    }
}
