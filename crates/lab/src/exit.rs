//! How a node's process ended.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use crate::Role;

/// The end of a node's process.
#[derive(Clone, Debug)]
pub struct Exit {
    pub(crate) node: i32,
    pub(crate) role: Role,
    pub(crate) status: ExitStatus,
    pub(crate) last_line: String,
}

impl Exit {
    /// Returns the node's id.
    pub fn node(&self) -> i32 {
        self.node
    }

    /// Returns how its process ended.
    pub fn status(&self) -> ExitStatus {
        self.status
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { node, role, status, last_line } = self;
        match status.signal() {
            Some(signal) => write!(f, "{role} {node} was killed by signal {signal}"),
            None if status.success() => write!(f, "{role} {node} stopped"),
            None => write!(f, "{role} {node} failed: {last_line}"),
        }
    }
}
