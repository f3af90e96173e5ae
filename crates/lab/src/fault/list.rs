//! The faults that are in force, which are those that `heal` ends.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Instant;

use highwater_metadata::display::Count;
use serde::Serialize;

use super::{Fault, Target};
use crate::client_relay::ArmedFault;
use crate::fault_history::FaultRecord;
use crate::network::LinkFault;
use crate::{Cluster, Error, Node};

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
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<u64>,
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
        faults.extend(self.nodes().iter().filter_map(disk_fault_text).map(FaultStatus::new));
        faults.extend(self.throttles().into_iter().map(|(_, text)| FaultStatus::new(text)));
        faults
    }

    /// Ends one of the [faults in force](Self::faults), which is named by its text there. Returns a sentence on that.
    pub(crate) async fn end_fault(&self, text: &str) -> Result<String, Error> {
        let began = Instant::now();
        if !self.faults().iter().any(|status| status.fault == text) {
            return Err(Error::Unavailable(format!("{text} is not in force")));
        }
        if let Some((client, _)) = self.throttles().into_iter().find(|(_, throttle)| throttle == text) {
            self.end_throttle(&client).await?;
        }
        let mut armed = self.relays().faults.all().into_iter();
        if let Some(armed) = armed.find(|armed| armed.is_in_force() && armed.to_string() == text) {
            armed.disarm();
        }
        let is_named = |from: &str, to: &str, fault: LinkFault| {
            [fault.text(from, to, true), fault.text(from, to, false), fault.text(to, from, false)]
                .contains(&text.into())
        };
        self.shared.network.change(|links| {
            links.retain(|(from, to), fault| !is_named(&from.to_string(), &to.to_string(), *fault));
        });
        self.relays().links.change(|links| {
            links.retain(|link, fault| {
                let (from, to) = link.ends();
                !is_named(&from, &to, *fault)
            });
        });
        if let Some(node) = self.nodes().iter().find(|node| disk_fault_text(node).as_deref() == Some(text)) {
            node.disk_fault.set(None)?;
        }
        let message = format!("ended {text}");
        self.relays().history.add(FaultRecord::new(began, "heal".to_owned(), message.clone(), Vec::new()));
        Ok(message)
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
            id: Some(armed.id()),
        };
        self.relays().faults.all().into_iter().filter(|armed| armed.is_in_force() == in_force).map(status).collect()
    }
}

fn disk_fault_text(node: &Node) -> Option<String> {
    Some(Fault::Disk(node.disk_fault.get()?, vec![Target::Node(node.id())]).to_string())
}

impl FaultStatus {
    /// Describes a fault that does not wait for requests.
    pub(crate) fn new(fault: String) -> Self {
        Self { fault, fired: None, error: None, id: None }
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
