//! Judges the traffic of the user's own clients, from what the relays saw and what the logs hold.
//!
//! The [`Recorder`] turns each exchange into [`Observations`]. Everything else is pure: [`judge`] takes those and the
//! logs' contents, and returns the findings. Wherever the evidence has an innocent reading, there is no finding.

mod advice;
mod cause;
mod consumers;
mod judge;
mod log;
mod observations;
mod patience;
mod recorder;
mod reorder;
mod report;
mod retries;
#[cfg(test)]
mod tests;
mod writes;

pub(crate) use self::cause::AppliedFault;
pub(crate) use self::judge::{Evidence, judge};
pub(crate) use self::log::{LogState, PartitionLog};
pub(crate) use self::observations::WantedLog;
pub(crate) use self::recorder::Recorder;
pub use self::report::{FindingKind, TrafficFinding, TrafficVerdict};
