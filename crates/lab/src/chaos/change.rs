//! An operator's change of the cluster's nodes, which runs beside the faults of a round.

use std::time::Duration;

use fastrand::Rng;
use tokio::time::sleep;

use crate::node_ids::NodeIds;
use crate::{Cluster, Error, Role};

const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// A node is added and one is removed, so the cluster ends with as many as it had.
#[derive(Debug, PartialEq)]
pub(super) struct Change {
    /// The operations, as `highwater fault` spells them.
    pub steps: Vec<String>,
    /// For how long it runs before the first fault.
    pub lead: Duration,
    added: i32,
}

impl Change {
    pub const KINDS: [&str; 3] = ["replace-broker", "replace-controller", "rebalance"];

    /// Returns `None` if the cluster cannot grow, or if its clients would be left with no address that they know.
    pub fn draw(kind: &str, ids: &NodeIds, random: &mut Rng) -> Option<Self> {
        let role = if kind == "replace-controller" { Role::Controller } else { Role::Broker };
        if role == Role::Broker && ids.with_role(role).count() < 2 {
            return None;
        }
        let mut grown = ids.clone();
        let added = grown.add(role).ok()?;
        let mut steps = vec![format!("add {role}")];
        let is_rebalance = kind == "rebalance";
        steps.extend(is_rebalance.then(|| "rebalance".to_owned()));
        let candidates = Vec::from_iter(if is_rebalance { &grown } else { ids }.with_role(role));
        steps.push(format!("remove {}", random.choice(candidates)?));
        Some(Self { steps, lead: Duration::from_millis(random.u64(..400)), added })
    }

    /// Fits a round's faults to the node that is added.
    pub fn adapt(&self, faults: &mut Vec<(String, Duration)>, random: &mut Rng) {
        // A rack may have the new broker, which would exit on a disk that breaks while it starts.
        faults.retain(|(fault, _)| !(fault.starts_with("disk-") && fault.contains("rack:")));
        if random.u8(..3) == 0 {
            let verb = ["kill", "pause", "isolate"][random.usize(..3)];
            faults.insert(0, (format!("{verb} {}", self.added), Duration::from_millis(random.u64(..1200))));
        }
    }

    /// Makes the steps. One that the faults refuse is repeated, as by an operator, until it succeeds.
    pub async fn run(&self, cluster: &Cluster, report: &dyn Fn(&str)) -> Result<(), Error> {
        for step in &self.steps {
            let mut last_refusal = String::new();
            loop {
                match cluster.fault(step).await {
                    Ok(applied) => break report(&format!("{step}: {applied}")),
                    Err(Error::Unavailable(refusal)) if refusal != last_refusal => {
                        report(&format!("{step}: not yet: {refusal}"));
                        last_refusal = refusal;
                    }
                    Err(Error::Unavailable(_)) => {}
                    Err(error) => return Err(error),
                }
                sleep(RETRY_INTERVAL).await;
            }
        }
        Ok(())
    }
}
