//! Turns a fault's text into the question of what it would do.

use highwater_client::inspect::{InspectError, Inspector};
use highwater_metadata::NodeId;
use highwater_metadata::query::what_if::{Forecast, LONGEST_FORECAST, NodeFault, NodeTarget, WhatIfQuery};

use super::{Coordinated, Fault, Target, Verb};
use crate::disk_fault::DiskFault;
use crate::{Cluster, Error};

const FORESEEABLE: &str = "kill, stop, start, restart, pause, resume, isolate, cut, power-cut, wipe, disk-full, \
                           disk-error and disk-hang";

/// Parses a fault as `highwater fault` spells it. The query is for every topic.
pub fn what_if_query(text: &str) -> Result<WhatIfQuery, String> {
    let words: Vec<_> = text.split_whitespace().collect();
    let refusal = |why: &str| Err(format!("what {} would do {why}; what-if takes {FORESEEABLE}", words[0]));
    let (fault, targets, peer) = match Fault::parse(&words)? {
        Fault::Nodes(verb, targets) => (node_fault(verb), targets, None),
        Fault::Disk(DiskFault::Full, targets) => (NodeFault::DiskFull, targets, None),
        Fault::Disk(DiskFault::Error, targets) => (NodeFault::DiskError, targets, None),
        Fault::Disk(DiskFault::Hang, targets) => (NodeFault::DiskHang, targets, None),
        Fault::Link { from, to, delay: None, one_way: false } => (NodeFault::Cut, vec![from], Some(to)),
        Fault::Link { delay: None, .. } => return refusal("in one direction depends on who notices it first"),
        Fault::Link { .. } | Fault::Disk(..) => return refusal("depends on the load and the timing"),
        Fault::Operation(_) => return refusal("is shown by the --dry-run of `broker drain` and `cluster rebalance`"),
        Fault::Corrupt(..) => return refusal("depends on what the logs hold, and on who reads them"),
        _ => return refusal("is not in the cluster's metadata"),
    };
    let targets = targets.into_iter().map(node_target).collect::<Result<_, _>>()?;
    Ok(WhatIfQuery { fault, targets, peer: peer.map(node_target).transpose()?, topic: None, limit: LONGEST_FORECAST })
}

impl Cluster {
    pub(crate) async fn what_if(&self, query: WhatIfQuery) -> Result<Forecast, Error> {
        let brokers = self.answering().map(|node| (NodeId(node.id()), node.address())).collect();
        Inspector::new(&self.admin()).what_if_at(brokers, query).await.map_err(|error| match error {
            InspectError::Query(error) => Error::Invalid(error.to_string()),
            InspectError::Client(_) => Error::Unavailable("no broker answers".to_owned()),
        })
    }
}

fn node_fault(verb: Verb) -> NodeFault {
    match verb {
        Verb::Kill => NodeFault::Kill,
        Verb::Stop => NodeFault::Stop,
        Verb::Start => NodeFault::Start,
        Verb::Restart => NodeFault::Restart,
        Verb::Pause => NodeFault::Pause,
        Verb::Resume => NodeFault::Resume,
        Verb::Isolate => NodeFault::Isolate,
        Verb::PowerCut => NodeFault::PowerCut,
        Verb::Wipe => NodeFault::Wipe,
    }
}

fn node_target(target: Target) -> Result<NodeTarget, String> {
    Ok(match target {
        Target::Node(id) => NodeTarget::Node(NodeId(id)),
        Target::Leader(it) => NodeTarget::Leader { topic: it.topic().to_owned(), index: it.partition() },
        Target::Follower(it) => NodeTarget::Follower { topic: it.topic().to_owned(), index: it.partition() },
        Target::Controller => NodeTarget::Controller,
        Target::Coordinator(Coordinated::Group, group) => NodeTarget::GroupCoordinator(group),
        Target::Coordinator(Coordinated::TransactionalId, id) => NodeTarget::TransactionCoordinator(id),
        Target::Brokers => NodeTarget::Brokers,
        Target::Controllers => NodeTarget::Controllers,
        Target::All => NodeTarget::All,
        Target::Rack(name) => NodeTarget::Rack(name),
        Target::Client(_) => return Err(format!("{target} is a client, and what-if takes only nodes")),
    })
}
