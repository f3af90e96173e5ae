//! Names the fault behind a finding.

use std::time::{Duration, Instant};

use super::observations::Request;

/// The cause of a finding that no fault explains.
pub(super) const NO_FAULT: &str = "no fault";
/// A fault on another node is not blamed for a failure that comes later than this.
const RECENT: Duration = Duration::from_secs(60);

/// A fault of nodes or links.
#[derive(Clone, Debug)]
pub(crate) struct AppliedFault {
    pub at: Instant,
    /// As `highwater fault` spells it.
    pub fault: String,
    /// What it did, such as "killed broker 2".
    pub message: String,
    pub nodes: Vec<i32>,
}

/// Names the fault that touched the request, or else the latest that may have made it fail. `faults` is oldest first.
pub(super) fn of_failure(request: &Request, faults: &[AppliedFault]) -> String {
    if let Some(fault) = &request.fault {
        return fault.to_string();
    }
    let earlier = || faults.iter().rev().filter(|fault| fault.at <= request.ended && !fault.is_repair());
    let recent = || earlier().take_while(|fault| fault.at + RECENT > request.sent);
    let found = recent().find(|fault| fault.nodes.contains(&request.broker)).or_else(|| recent().next());
    found.map_or(NO_FAULT.to_owned(), AppliedFault::describe)
}

/// Names the faults that made a broker lose what it had appended: the one that kept the records from its followers,
/// and the one that then took its log or its leadership.
pub(super) fn of_loss(request: &Request, faults: &[AppliedFault]) -> String {
    let (before, after) = faults.split_at(faults.partition_point(|fault| fault.at <= request.ended));
    let is_here = |fault: &&AppliedFault| fault.nodes.contains(&request.broker);
    let is_harmful = |fault: &&AppliedFault| !fault.is_repair();
    let unrepaired = || before.iter().rev().take_while(is_harmful);
    let earlier = unrepaired().find(is_here).or_else(|| unrepaired().next());
    // Once the earlier fault has been repaired, later ones have no part in this loss.
    let later =
        after.iter().take_while(|fault| earlier.is_none() || !fault.is_repair()).filter(is_harmful).find(is_here);
    let mut named = Vec::from_iter([earlier, later].into_iter().flatten().map(AppliedFault::describe));
    if named.is_empty() {
        named.extend(after.iter().find(is_harmful).map(AppliedFault::describe));
    }
    if named.is_empty() { of_failure(request, faults) } else { named.join(", then ") }
}

impl AppliedFault {
    pub(super) fn ends_nodes(&self) -> bool {
        matches!(self.fault.split(' ').next(), Some("kill" | "stop" | "restart" | "power-cut" | "wipe" | "remove"))
    }

    fn is_repair(&self) -> bool {
        matches!(self.fault.split(' ').next(), Some("heal" | "start" | "resume"))
    }

    fn describe(&self) -> String {
        format!("{} ({})", self.fault, self.message)
    }
}
