//! Faults of the network and the disks, and the one function through which every written fault goes.

mod disk;
mod parse;
mod roles;

use std::fmt;
use std::time::Duration;

use futures_util::future::{BoxFuture, try_join_all};
use highwater_metadata::display::{Count, List, Seconds};
use rustix::process::Signal;

pub(crate) use self::disk::{has_damage, replica_directory};
pub(crate) use self::parse::{Coordinated, Fault, Target, VERBS, Verb};
use crate::cluster::ended;
use crate::network::LinkFault;
use crate::values::{millis, parse_partition};
use crate::{Cluster, Error, Node, Role};

/// Validates a fault's text, without a cluster.
pub fn check_fault(text: &str) -> Result<(), String> {
    match Fault::parse(&text.split_whitespace().collect::<Vec<_>>())? {
        Fault::Link { from, to, .. } if from == to && !from.is_group() => {
            Err(format!("a link has two ends, but both targets are {from}"))
        }
        _ => Ok(()),
    }
}

/// What a fault did. It displays as a short sentence, such as "killed broker 2".
#[derive(Clone, Debug)]
pub struct Applied {
    nodes: Vec<i32>,
    message: String,
}

impl Applied {
    /// Returns the nodes that it hit. For a link, those at its first end come first.
    pub fn nodes(&self) -> &[i32] {
        &self.nodes
    }
}

impl fmt::Display for Applied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Network faults lie between nodes. Clients always reach every broker that runs.
impl Cluster {
    /// Applies a fault as `highwater fault` spells it, such as `kill leader:orders/0` or `cut 1 controllers --one-way`.
    pub async fn fault(&self, text: &str) -> Result<Applied, Error> {
        self.apply(&Fault::parse(&text.split_whitespace().collect::<Vec<_>>()).map_err(Error::Invalid)?).await
    }

    /// Cuts a node off from every other.
    pub async fn isolate(&self, id: i32) -> Result<(), Error> {
        self.apply(&Fault::Nodes(Verb::Isolate, vec![Target::Node(id)])).await.map(drop)
    }

    /// Cuts the link between two nodes, both ways. Their connections stay open, and go silent.
    pub async fn cut(&self, a: i32, b: i32) -> Result<(), Error> {
        self.apply_to_links(&Target::Node(a), &Target::Node(b), None, false).await.map(drop)
    }

    /// Delays every byte between two nodes, in each direction.
    pub async fn slow(&self, a: i32, b: i32, delay: Duration) -> Result<(), Error> {
        self.apply_to_links(&Target::Node(a), &Target::Node(b), Some(delay), false).await.map(drop)
    }

    /// Heals every link. This neither starts nor resumes a node.
    pub async fn heal(&self) -> Result<(), Error> {
        self.apply(&Fault::Heal(Vec::new())).await.map(drop)
    }

    /// Kills a node, if it runs, and drops every record that it has not flushed.
    pub async fn power_cut(&self, id: i32) -> Result<(), Error> {
        self.apply(&Fault::Nodes(Verb::PowerCut, vec![Target::Node(id)])).await.map(drop)
    }

    /// Kills a node, if it runs, and deletes its data.
    pub async fn wipe(&self, id: i32) -> Result<(), Error> {
        self.apply(&Fault::Nodes(Verb::Wipe, vec![Target::Node(id)])).await.map(drop)
    }

    /// Flips a byte in a broker's oldest segment of a partition, which is written like `orders/0`.
    pub async fn corrupt(&self, id: i32, partition: &str) -> Result<(), Error> {
        let partition = parse_partition(partition).map_err(Error::Invalid)?;
        self.apply(&Fault::Corrupt(Target::Node(id), partition)).await.map(drop)
    }

    pub(crate) fn apply<'a>(&'a self, fault: &'a Fault) -> BoxFuture<'a, Result<Applied, Error>> {
        Box::pin(async move {
            match fault {
                Fault::Nodes(verb, targets) => self.apply_to_nodes(*verb, targets).await,
                Fault::Link { from, to, delay, one_way } => self.apply_to_links(from, to, *delay, *one_way).await,
                Fault::Heal(targets) if targets.is_empty() => {
                    self.network.change(|links| links.clear());
                    Ok(applied(&[], "healed every link".to_owned()))
                }
                Fault::Heal(targets) => {
                    let nodes = self.select(targets, |_| Ok(())).await?;
                    let is_healed = |id| nodes.iter().any(|node| node.id() == id);
                    self.network.change(|links| links.retain(|&(from, to), _| !is_healed(from) && !is_healed(to)));
                    Ok(applied(&nodes, format!("healed the links of {}", Names(&nodes))))
                }
                Fault::Corrupt(target, partition) => {
                    let nodes = self.resolve(target).await?;
                    let mut sentences = Vec::new();
                    for &node in &nodes {
                        let (first, last) = disk::corrupt(node, partition)?;
                        sentences
                            .push(format!("damaged offsets {first} to {last} of {partition} on {}", Names(&[node])));
                    }
                    Ok(applied(&nodes, sentences.join("; ")))
                }
            }
        })
    }

    async fn apply_to_nodes(&self, verb: Verb, targets: &[Target]) -> Result<Applied, Error> {
        let nodes = self.select(targets, |node| match (verb, node.pid()) {
            (Verb::Start, Some(_)) => Err(Error::AlreadyRunning(node.id())),
            (Verb::Kill | Verb::Stop | Verb::Pause | Verb::Resume, None) => Err(Error::NotRunning(node.id())),
            _ => Ok(()),
        });
        let nodes = nodes.await?;
        let signal = |signal| nodes.iter().try_for_each(|node| node.signal(signal));
        let names = Names(&nodes);
        let message = match verb {
            Verb::Start => nodes.iter().try_for_each(|node| node.spawn()).map(|()| format!("started {names}"))?,
            Verb::Pause => signal(Signal::STOP).map(|()| format!("paused {names}"))?,
            Verb::Resume => signal(Signal::CONT).map(|()| format!("resumed {names}"))?,
            Verb::Kill => kill_together(&nodes).await.map(|()| format!("killed {names}"))?,
            Verb::Stop => {
                // Brokers need the controllers in order to stop cleanly.
                for role in [Role::Broker, Role::Controller] {
                    let stopping = nodes.iter().filter(|node| node.role() == role);
                    try_join_all(stopping.map(|node| self.stop(node.id())).collect::<Vec<_>>()).await?;
                }
                format!("stopped {names}")
            }
            Verb::Isolate => {
                self.set_links(&nodes, &self.nodes().iter().collect::<Vec<_>>(), LinkFault::Cut, false);
                format!("isolated {names}")
            }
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
        Ok(applied(&nodes, message))
    }

    async fn apply_to_links(
        &self,
        from: &Target,
        to: &Target,
        delay: Option<Duration>,
        one_way: bool,
    ) -> Result<Applied, Error> {
        let (from, mut to) = (self.resolve(from).await?, self.resolve(to).await?);
        if let [only] = from[..] {
            to.retain(|node| node.id() != only.id());
            if to.is_empty() {
                return Err(Error::Invalid(format!("a link has two ends, but both targets are node {}", only.id())));
            }
        }
        self.set_links(&from, &to, delay.map_or(LinkFault::Cut, LinkFault::Slow), one_way);
        let (first, second) = (Names(&from), Names(&to));
        let link = if one_way { format!("from {first} to {second}") } else { format!("between {first} and {second}") };
        let message = match delay {
            Some(delay) => format!("slowed the link {link} by {}", Seconds(millis(delay))),
            None => format!("cut the link {link}"),
        };
        Ok(applied(&[from, to].concat(), message))
    }

    fn set_links(&self, from: &[&Node], to: &[&Node], fault: LinkFault, one_way: bool) {
        let pairs = from.iter().flat_map(|a| to.iter().map(|b| (a.id(), b.id()))).filter(|(a, b)| a != b);
        self.network.change(|links| {
            for (a, b) in pairs {
                links.insert((a, b), fault);
                links.extend((!one_way).then_some(((b, a), fault)));
            }
        });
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
    Applied { nodes: nodes.iter().map(|node| node.id()).collect(), message }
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
