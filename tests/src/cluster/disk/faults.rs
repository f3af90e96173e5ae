//! The faults that a disk applies to the calls that it gets.

use fastrand::Rng;
use rustix::io::Errno;

use crate::cluster::host::Halt;

/// A kind of call to the file system.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Open,
    Read,
    Write,
    Truncate,
    Sync,
    Rename,
    Remove,
}

#[derive(Clone, Default)]
pub struct DiskFaults {
    pub failures: Option<Failures>,
    /// Files cannot grow once they hold this many bytes in all.
    pub capacity: Option<u64>,
}

/// Some of the calls of one kind fail.
#[derive(Clone)]
pub struct Failures {
    pub call: Call,
    pub error: Errno,
    pub share: f64,
    pub random: Rng,
}

/// The process halts just before a call of this kind, after it has made `calls_left` more of them.
pub struct CrashPoint {
    pub call: Call,
    pub calls_left: u32,
    pub halt: Halt,
}

impl DiskFaults {
    pub fn check(&mut self, call: Call) -> Result<(), Errno> {
        let Some(failures) = self.failures.as_mut().filter(|failures| failures.call == call) else { return Ok(()) };
        if failures.random.f64() < failures.share { Err(failures.error) } else { Ok(()) }
    }
}

impl CrashPoint {
    /// Counts a call, and returns whether the process halts before it.
    pub fn is_reached_by(&mut self, call: Call) -> bool {
        if call != self.call {
            return false;
        }
        let is_reached = self.calls_left == 0;
        self.calls_left = self.calls_left.saturating_sub(1);
        is_reached
    }
}
