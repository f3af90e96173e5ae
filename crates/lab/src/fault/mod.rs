//! The faults of a cluster, and the one function through which every written fault goes.

mod disk;
mod links;
mod list;
mod operation;
mod parse;
mod parse_request;
mod request;
mod roles;
mod running_disk;
mod throttle;
mod what_if;

use std::fmt;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, try_join_all};
use highwater_metadata::display::{Count, List};
use rustix::process::Signal;

pub(crate) use self::disk::{has_damage, replica_directory};
pub use self::list::FaultStatus;
pub(crate) use self::operation::Operation;
pub(crate) use self::parse::{Coordinated, Fault, Target, VERBS, Verb};
pub use self::what_if::what_if_query;
use crate::client_relay::{ArmedFault, RequestRule};
use crate::cluster::{ended, paused, stop};
use crate::fault_history::FaultRecord;
use crate::values::parse_partition;
use crate::{Cluster, Error, Node, Role};

/// Validates a fault's text, without a cluster.
pub fn check_fault(text: &str) -> Result<(), String> {
    Fault::parse(&text.split_whitespace().collect::<Vec<_>>())?.check_ends()
}

/// Returns a fault's text as the lab writes it, with its defaults and its options in order.
pub fn spell_fault(text: &str) -> Result<String, String> {
    Ok(Fault::parse(&text.split_whitespace().collect::<Vec<_>>())?.to_string())
}

/// What a fault did. It displays as a short sentence, such as "killed broker 2".
#[derive(Clone, Debug)]
pub struct Applied {
    nodes: Vec<i32>,
    message: String,
    armed: Option<ArmedFault>,
}

impl Applied {
    /// Returns the nodes that it hit. For a link, those at its first end come first.
    pub fn nodes(&self) -> &[i32] {
        &self.nodes
    }

    /// Returns the request fault that it has put in force, if it is one.
    pub fn armed(&self) -> Option<&ArmedFault> {
        self.armed.as_ref()
    }
}

impl fmt::Display for Applied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Cluster {
    /// Applies a fault as `highwater fault` spells it, such as `kill leader:orders/0` or `cut 1 controllers --one-way`.
    pub async fn fault(&self, text: &str) -> Result<Applied, Error> {
        self.apply(&Fault::parse(&text.split_whitespace().collect::<Vec<_>>()).map_err(Error::Invalid)?).await
    }

    /// Ends a node as `kill -9` does, and waits until its process is gone.
    pub async fn kill(&self, id: i32) -> Result<(), Error> {
        self.apply_to_node(Verb::Kill, id).await
    }

    /// Stops a node with SIGTERM, so that it hands over its duties first, and waits until it has.
    pub async fn stop(&self, id: i32) -> Result<(), Error> {
        self.apply_to_node(Verb::Stop, id).await
    }

    /// Starts a node again, with its data and its ports. To wait until it serves, call [`ready`](Self::ready).
    pub async fn start(&self, id: i32) -> Result<(), Error> {
        self.apply_to_node(Verb::Start, id).await
    }

    /// Stops a node with SIGTERM, if it runs, and starts it again. To wait until it serves, call [`ready`](Self::ready).
    pub async fn restart(&self, id: i32) -> Result<(), Error> {
        self.apply_to_node(Verb::Restart, id).await
    }

    /// Freezes a node with SIGSTOP, and waits until that has taken effect. Its connections stay open, and go silent.
    pub async fn pause(&self, id: i32) -> Result<(), Error> {
        self.apply_to_node(Verb::Pause, id).await
    }

    /// Lets a paused node go on.
    pub async fn resume(&self, id: i32) -> Result<(), Error> {
        self.apply_to_node(Verb::Resume, id).await
    }

    /// Cuts a node off from every other. Clients still reach it.
    pub async fn isolate(&self, id: i32) -> Result<(), Error> {
        self.apply_to_node(Verb::Isolate, id).await
    }

    /// Cuts the link between two nodes, both ways. Their connections stay open, and go silent.
    pub async fn cut(&self, a: i32, b: i32) -> Result<(), Error> {
        self.apply_to_link(Target::Node(a), b, None).await
    }

    /// Delays every byte between two nodes, in each direction.
    pub async fn slow(&self, a: i32, b: i32, delay: Duration) -> Result<(), Error> {
        self.apply_to_link(Target::Node(a), b, Some(delay)).await
    }

    /// Cuts the clients with this `client.id` off from every broker.
    pub async fn isolate_client(&self, client_id: &str) -> Result<(), Error> {
        self.apply(&Fault::Nodes(Verb::Isolate, vec![Target::Client(client_id.to_owned())])).await.map(drop)
    }

    /// Cuts the link between the clients with this `client.id` and a broker, both ways.
    pub async fn cut_client(&self, client_id: &str, broker: i32) -> Result<(), Error> {
        self.apply_to_link(Target::Client(client_id.to_owned()), broker, None).await
    }

    /// Delays every request and answer between the clients with this `client.id` and a broker.
    pub async fn slow_client(&self, client_id: &str, broker: i32, delay: Duration) -> Result<(), Error> {
        self.apply_to_link(Target::Client(client_id.to_owned()), broker, Some(delay)).await
    }

    /// Ends every fault that [is in force](Self::faults). This neither starts nor resumes a node.
    pub async fn heal(&self) -> Result<(), Error> {
        self.apply(&Fault::Heal(Vec::new())).await.map(drop)
    }

    /// Kills a node, if it runs, and drops every record that it has not flushed.
    pub async fn power_cut(&self, id: i32) -> Result<(), Error> {
        self.apply_to_node(Verb::PowerCut, id).await
    }

    /// Kills a node, if it runs, and deletes its data.
    pub async fn wipe(&self, id: i32) -> Result<(), Error> {
        self.apply_to_node(Verb::Wipe, id).await
    }

    /// Flips a byte in a broker's oldest segment of a partition, which is written like `orders/0`.
    pub async fn corrupt(&self, id: i32, partition: &str) -> Result<(), Error> {
        let partition = parse_partition(partition).map_err(Error::Invalid)?;
        self.apply(&Fault::Corrupt(Target::Node(id), partition)).await.map(drop)
    }

    /// Applies a fault, and notes it in the history.
    pub(crate) fn apply<'a>(&'a self, fault: &'a Fault) -> BoxFuture<'a, Result<Applied, Error>> {
        Box::pin(async move {
            let began = Instant::now();
            let applied = self.take_effect(fault).await?;
            if *fault != Fault::List {
                let record = FaultRecord::new(began, fault.to_string(), applied.message.clone(), applied.nodes.clone());
                self.relays().history.add(record);
            }
            Ok(applied)
        })
    }

    async fn take_effect(&self, fault: &Fault) -> Result<Applied, Error> {
        fault.check_ends().map_err(Error::Invalid)?;
        match fault {
            Fault::Nodes(verb, targets) => self.apply_to_nodes(*verb, targets).await,
            Fault::Link { from, to, delay, one_way } => self.apply_to_links(from, to, *delay, *one_way).await,
            Fault::Heal(targets) if targets.is_empty() => self.heal_throttles(targets, self.heal_all()?).await,
            Fault::Heal(targets) => self.heal_throttles(targets, self.heal_targets(targets).await?).await,
            Fault::Throttle { client, rate } => self.apply_throttle(client, *rate).await,
            Fault::Disk(fault, targets) => self.apply_to_disks(*fault, targets).await,
            Fault::Corrupt(target, partition) => {
                let mut nodes = self.resolve(target).await?;
                let has_replica = |node: &&Node| replica_directory(node, partition).exists();
                if nodes.iter().any(has_replica) {
                    nodes.retain(has_replica);
                }
                let mut sentences = Vec::new();
                for &node in &nodes {
                    let (first, last) = disk::corrupt(node, partition)?;
                    sentences.push(format!("damaged offsets {first} to {last} of {partition} on {}", Names(&[node])));
                }
                Ok(applied(&nodes, sentences.join("; ")))
            }
            Fault::Operation(operation) => self.apply_operation(operation).await,
            Fault::Request(rule) => Ok(self.apply_rule(rule.clone())),
            Fault::On { filter, moment, fault } => {
                let rule = self.rule_that_fires(filter.api, *moment, Fault::clone(fault))?;
                Ok(self.apply_rule(RequestRule { filter: filter.clone(), ..rule }))
            }
            Fault::List => Ok(applied(&[], self.list_faults())),
        }
    }

    async fn apply_to_node(&self, verb: Verb, id: i32) -> Result<(), Error> {
        self.apply(&Fault::Nodes(verb, vec![Target::Node(id)])).await.map(drop)
    }

    async fn apply_to_link(&self, from: Target, to: i32, delay: Option<Duration>) -> Result<(), Error> {
        self.apply(&Fault::Link { from, to: Target::Node(to), delay, one_way: false }).await.map(drop)
    }

    async fn apply_to_nodes(&self, verb: Verb, targets: &[Target]) -> Result<Applied, Error> {
        if verb == Verb::Isolate {
            return self.isolate_targets(targets).await;
        }
        let nodes = self.select(targets, |node| match (verb, node.pid()) {
            (Verb::Start, Some(_)) => Err(Error::AlreadyRunning(node.id())),
            (Verb::Start | Verb::Restart, _) => node.check_not_leaving(),
            (Verb::Kill | Verb::Stop | Verb::Pause | Verb::Resume, None) => Err(Error::NotRunning(node.id())),
            _ => Ok(()),
        });
        let nodes = nodes.await?;
        let signal = |signal| nodes.iter().try_for_each(|node| node.signal(signal));
        let names = Names(&nodes);
        let message = match verb {
            Verb::Start => nodes.iter().try_for_each(|node| node.spawn()).map(|()| format!("started {names}"))?,
            Verb::Pause => {
                signal(Signal::STOP)?;
                for node in &nodes {
                    paused(node).await?;
                }
                format!("paused {names}")
            }
            Verb::Resume => signal(Signal::CONT).map(|()| format!("resumed {names}"))?,
            Verb::Kill => kill_together(&nodes).await.map(|()| format!("killed {names}"))?,
            Verb::Stop => stop_in_order(&nodes).await.map(|()| format!("stopped {names}"))?,
            Verb::Restart => {
                stop_in_order(&nodes).await?;
                nodes.iter().try_for_each(|node| node.spawn())?;
                format!("restarted {names}")
            }
            Verb::Isolate => unreachable!("it can have clients as targets, and is applied above"),
            Verb::PowerCut => {
                kill_together(&nodes).await?;
                let lost: u64 = nodes.iter().map(|node| disk::drop_unflushed(node)).sum::<Result<_, _>>()?;
                format!("cut the power of {names}, losing {} of unflushed records", Count(lost as i64, "byte"))
            }
            Verb::Wipe => {
                kill_together(&nodes).await?;
                nodes.iter().try_for_each(|node| disk::wipe(node))?;
                format!("wiped the disk of {names}")
            }
        };
        for node in nodes.iter().filter(|node| node.pid().is_none()) {
            self.shared.client_relays.check_port(node.id()).await;
        }
        Ok(applied(&nodes, message))
    }

    /// Resolves all targets before any node is touched. A node that fails `suit` is an error, unless it was named
    /// through a group.
    async fn select(&self, targets: &[Target], suit: impl Fn(&Node) -> Result<(), Error>) -> Result<Vec<&Node>, Error> {
        let mut nodes = Vec::new();
        for target in targets {
            for node in self.resolve(target).await? {
                match suit(node) {
                    Ok(()) => nodes.push(node),
                    Err(_) if target.is_group() => {}
                    Err(error) => return Err(error),
                }
            }
        }
        nodes.sort_by_key(|node| node.id());
        nodes.dedup_by_key(|node| node.id());
        Ok(nodes)
    }
}

/// Stops those of the nodes that run. Brokers go first, because they need the controllers in order to stop cleanly.
async fn stop_in_order(nodes: &[&Node]) -> Result<(), Error> {
    for role in [Role::Broker, Role::Controller] {
        let stopping = nodes.iter().filter(|node| node.role() == role && node.pid().is_some());
        try_join_all(stopping.map(|node| stop(node)).collect::<Vec<_>>()).await?;
    }
    Ok(())
}

/// Kills the nodes so that none of them sees another die.
async fn kill_together(nodes: &[&Node]) -> Result<(), Error> {
    for signal in [Signal::STOP, Signal::KILL] {
        for node in nodes {
            node.signal(signal).or_else(|error| if node.pid().is_none() { Ok(()) } else { Err(error) })?;
        }
    }
    for node in nodes {
        ended(node).await?;
    }
    Ok(())
}

fn applied(nodes: &[&Node], message: String) -> Applied {
    Applied { nodes: nodes.iter().map(|node| node.id()).collect(), message, armed: None }
}

/// Shown as "broker 1", or "brokers 1, 2 and controller 101".
struct Names<'a>(&'a [&'a Node]);

impl fmt::Display for Names<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let groups = self.0.chunk_by(|a, b| a.role() == b.role()).map(|group| {
            let plural = if group.len() > 1 { "s" } else { "" };
            format!("{}{plural} {}", group[0].role(), List(group.iter().map(|node| node.id())))
        });
        if self.0.is_empty() { f.write_str("no node") } else { f.write_str(&groups.collect::<Vec<_>>().join(" and ")) }
    }
}
