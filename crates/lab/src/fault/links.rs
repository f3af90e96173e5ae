//! Cuts, slows and heals links: those between nodes, and those between a client and the brokers.

use std::time::Duration;

use highwater_metadata::display::{Count, Seconds, Text};

use super::{Applied, Names, Target, applied, running_disk};
use crate::client_relay::{ArmedFault, ClientLink, Direction};
use crate::network::LinkFault;
use crate::values::millis;
use crate::{Cluster, Error, Node, Role};

impl Cluster {
    pub(super) async fn apply_to_links(
        &self,
        from: &Target,
        to: &Target,
        delay: Option<Duration>,
        one_way: bool,
    ) -> Result<Applied, Error> {
        let fault = delay.map_or(LinkFault::Cut, LinkFault::Slow);
        let (nodes, first, second) = match (from, to) {
            (Target::Client(client), other) | (other, Target::Client(client)) => {
                let mut brokers = self.resolve(other).await?;
                brokers.retain(|node| node.role() == Role::Broker);
                let is_sender = matches!(from, Target::Client(_));
                let direction = if is_sender { Direction::ToBroker } else { Direction::ToClient };
                self.set_client_links(client, &brokers, fault, one_way.then_some(direction));
                let client = format!("client {}", Text(client));
                let names = Names(&brokers).to_string();
                if is_sender { (brokers, client, names) } else { (brokers, names, client) }
            }
            _ => {
                let from = self.resolve(from).await?;
                let mut to = self.resolve(to).await?;
                if let [only] = from[..] {
                    to.retain(|node| node.id() != only.id());
                    if to.is_empty() {
                        let id = only.id();
                        return Err(Error::Invalid(format!("a link has two ends, but both targets are node {id}")));
                    }
                }
                self.set_links(&from, &to, fault, one_way);
                ([&from[..], &to].concat(), Names(&from).to_string(), Names(&to).to_string())
            }
        };
        let link = if one_way { format!("from {first} to {second}") } else { format!("between {first} and {second}") };
        let message = match delay {
            Some(delay) => format!("slowed the link {link} by {}", Seconds(millis(delay))),
            None => format!("cut the link {link}"),
        };
        Ok(applied(&nodes, message))
    }

    pub(super) async fn isolate_targets(&self, targets: &[Target]) -> Result<Applied, Error> {
        let (nodes, clients) = self.nodes_and_clients(targets).await?;
        for &node in &nodes {
            // A rack is cut off as a whole, so its brokers still reach each other.
            let is_in_rack = node.rack().is_some_and(|name| targets.contains(&Target::Rack(name.to_owned())))
                && !targets
                    .iter()
                    .any(|target| [Target::All, Target::Brokers, Target::Node(node.id())].contains(target));
            let others = self.nodes().iter().filter(|other| !is_in_rack || other.rack() != node.rack());
            self.set_links(&[node], &others.collect::<Vec<_>>(), LinkFault::Cut, false);
        }
        let brokers: Vec<_> = self.with_role(Role::Broker).collect();
        for client in &clients {
            self.set_client_links(client, &brokers, LinkFault::Cut, None);
        }
        Ok(applied(&nodes, format!("isolated {}", name_all(&nodes, &clients))))
    }

    pub(super) fn heal_all(&self) -> Result<Applied, Error> {
        self.shared.network.change(|links| links.clear());
        self.relays().links.change(|links| links.clear());
        let ended = self.disarm(|_| true);
        let disks = running_disk::heal(self.nodes())?;
        Ok(applied(&[], format!("healed every link{disks}{ended}")))
    }

    /// Heals the targets' links and disks, and ends the request faults that name one of the clients.
    pub(super) async fn heal_targets(&self, targets: &[Target]) -> Result<Applied, Error> {
        let (nodes, clients) = self.nodes_and_clients(targets).await?;
        let is_healed = |id| nodes.iter().any(|node| node.id() == id);
        self.shared.network.change(|links| links.retain(|&(from, to), _| !is_healed(from) && !is_healed(to)));
        let is_kept = |link: &ClientLink| !is_healed(link.broker) && !clients.contains(&&*link.client);
        self.relays().links.change(|links| links.retain(|link, _| is_kept(link)));
        let ended = self.disarm(|fault| fault.rule().filter.client.as_deref().is_some_and(|id| clients.contains(&id)));
        let disks = running_disk::heal(nodes.iter().copied())?;
        Ok(applied(&nodes, format!("healed the links of {}{disks}{ended}", name_all(&nodes, &clients))))
    }

    /// Returns the end of a sentence that says how many it has ended.
    fn disarm(&self, is_chosen: impl Fn(&ArmedFault) -> bool) -> String {
        let mut faults = self.relays().faults.all();
        faults.retain(|fault| fault.is_in_force() && is_chosen(fault));
        faults.iter().for_each(ArmedFault::disarm);
        match faults.len() {
            0 => String::new(),
            count => format!(", and ended {}", Count(count as i64, "request fault")),
        }
    }

    async fn nodes_and_clients<'t>(&self, targets: &'t [Target]) -> Result<(Vec<&Node>, Vec<&'t str>), Error> {
        let mut others = Vec::new();
        let mut clients = Vec::new();
        for target in targets {
            match target {
                Target::Client(id) => clients.push(id.as_str()),
                _ => others.push(target.clone()),
            }
        }
        Ok((self.select(&others, |_| Ok(())).await?, clients))
    }

    fn set_links(&self, from: &[&Node], to: &[&Node], fault: LinkFault, one_way: bool) {
        let pairs = from.iter().flat_map(|a| to.iter().map(|b| (a.id(), b.id()))).filter(|(a, b)| a != b);
        self.shared.network.change(|links| {
            for (a, b) in pairs {
                links.insert((a, b), fault);
                links.extend((!one_way).then_some(((b, a), fault)));
            }
        });
    }

    fn set_client_links(&self, client: &str, brokers: &[&Node], fault: LinkFault, only: Option<Direction>) {
        self.relays().links.change(|links| {
            for direction in [Direction::ToBroker, Direction::ToClient] {
                let brokers = brokers.iter().filter(|_| only.is_none_or(|only| only == direction));
                let link = |node: &Node| ClientLink { client: client.into(), broker: node.id(), direction };
                links.extend(brokers.map(|node| (link(node), fault)));
            }
        });
    }
}

fn name_all(nodes: &[&Node], clients: &[&str]) -> String {
    let nodes = (!nodes.is_empty()).then(|| Names(nodes).to_string());
    let clients = clients.iter().map(|client| format!("client {}", Text(client)));
    nodes.into_iter().chain(clients).collect::<Vec<_>>().join(" and ")
}
