//! The faults that are in force, which are those that `heal` ends.

use std::collections::BTreeMap;
use std::fmt;

use highwater_metadata::display::Count;
use serde::Serialize;

use super::{Fault, Target};
use crate::Cluster;
use crate::client_relay::ArmedFault;

/// A fault that is or was in force. It displays as a line of `highwater fault list`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FaultStatus {
    /// The fault, as `highwater fault` spells it.
    pub fault: String,
    /// How many requests it has hit, if it is a request fault.
    pub fired: Option<u64>,
    /// Why the fault that `on` was to fire could not be applied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Cluster {
    /// Returns the faults that [`heal`](Self::heal) would end. Nodes that are down or paused are not among them.
    pub fn faults(&self) -> Vec<FaultStatus> {
        let between_nodes = self.shared.network.links().into_iter();
        let between_nodes = between_nodes.map(|((from, to), fault)| ((from.to_string(), to.to_string()), fault));
        let with_clients = self.relays().links.all().into_iter().map(|(link, fault)| (link.ends(), fault));
        let links: Vec<_> = between_nodes.chain(with_clients).collect();
        let mut unlisted: BTreeMap<_, _> = links.iter().cloned().collect();

        let mut faults = self.request_faults(true);
        for ((from, to), fault) in links {
            if unlisted.remove(&(from.clone(), to.clone())).is_some() {
                let back = (to.clone(), from.clone());
                let is_both_ways = unlisted.get(&back) == Some(&fault) && unlisted.remove(&back).is_some();
                faults.push(FaultStatus::new(fault.text(&from, &to, !is_both_ways)));
            }
        }
        for node in self.nodes() {
            let fault = node.disk_fault.get().map(|fault| Fault::Disk(fault, vec![Target::Node(node.id())]));
            faults.extend(fault.map(|fault| FaultStatus::new(fault.to_string())));
        }
        faults
    }

    /// Returns the latest request faults that are used up or healed.
    pub(crate) fn ended_faults(&self) -> Vec<FaultStatus> {
        self.request_faults(false)
    }

    /// Returns a line for each fault in force, and for each `on` that has failed.
    pub(super) fn list_faults(&self) -> String {
        let mut lines: Vec<_> = self.faults().iter().map(FaultStatus::to_string).collect();
        if lines.is_empty() {
            lines.push("no fault is in force".to_owned());
        }
        let failed = self.ended_faults().into_iter().filter(|fault| fault.error.is_some());
        lines.extend(failed.map(|fault| format!("ended: {fault}")));
        lines.join("\n")
    }

    fn request_faults(&self, in_force: bool) -> Vec<FaultStatus> {
        let status = |armed: ArmedFault| FaultStatus {
            fault: armed.to_string(),
            fired: Some(armed.times_fired()),
            error: armed.error(),
        };
        self.relays().faults.all().into_iter().filter(|armed| armed.is_in_force() == in_force).map(status).collect()
    }
}

impl FaultStatus {
    /// Describes a fault that does not wait for requests.
    pub(crate) fn new(fault: String) -> Self {
        Self { fault, fired: None, error: None }
    }
}

impl fmt::Display for FaultStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.fault)?;
        match (self.fired, &self.error) {
            (None, _) => Ok(()),
            (Some(fired), None) => write!(f, "  (fired {})", Count(fired as i64, "time")),
            (Some(fired), Some(error)) => write!(f, "  (fired {}, and failed: {error})", Count(fired as i64, "time")),
        }
    }
}
