//! The nodes of a cluster, which can be added and removed while it runs.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::PathBuf;

use parking_lot::Mutex;

use crate::client_relay::{ClientRelays, Route};
use crate::cluster_dir::ClusterDir;
use crate::network::Network;
use crate::node_config::{NodeRelays, Template};
use crate::node_ids::{NodeIds, ids_of};
use crate::ports::Port;
use crate::{Error, Node, Role};

#[derive(Debug)]
pub(crate) struct Membership {
    /// Each list of nodes that the cluster has had. The earlier ones stay, because callers may still borrow them.
    lists: boxcar::Vec<Vec<Node>>,
    state: Mutex<State>,
    /// Every controller that the cluster can have. Their ports are in each node's configuration from the start.
    controllers: Vec<Node>,
    template: Template,
    program: PathBuf,
    first_port: Option<u16>,
    // Fields drop in order, so the processes are gone before their directory is released.
    pub directory: ClusterDir,
}

#[derive(Debug, Default)]
struct State {
    ids: NodeIds,
    /// Each node that has been a member. One that is added under the same id gets its ports and relays.
    known: BTreeMap<i32, (Node, NodeRelays)>,
    /// The nodes that were started, and then failed to join.
    unjoined: Vec<i32>,
}

/// The relays that a new node is connected to.
#[derive(Clone, Copy)]
pub(crate) struct Relays<'a> {
    pub network: &'a Network,
    pub clients: &'a ClientRelays,
}

impl Membership {
    /// Writes the configurations of the nodes with these ids, and starts none of them.
    pub fn new(
        ids: NodeIds,
        template: Template,
        program: PathBuf,
        first_port: Option<u16>,
        directory: ClusterDir,
        relays: Relays<'_>,
    ) -> Result<Self, Error> {
        let lists = boxcar::Vec::new();
        let mut membership =
            Self { lists, state: Mutex::default(), controllers: Vec::new(), template, program, first_port, directory };
        // The fixed ports are claimed first, so that none of them is drawn as a free one.
        let ports = ids.with_role(Role::Broker).map(|id| Ok((id, membership.broker_port(id)?)));
        let ports = ports.collect::<Result<Vec<_>, Error>>()?;
        let controllers = ids_of(Role::Controller).map(|id| membership.new_node(Role::Controller, id, Port::free()?));
        membership.controllers = controllers.collect::<Result<_, _>>()?;

        let mut state = State { ids, ..State::default() };
        for (id, port) in ports {
            let broker = membership.new_node(Role::Broker, id, port)?;
            state.known.insert(id, membership.connect(broker, relays)?);
        }
        for controller in membership.controllers.iter().filter(|node| state.ids.contains(node.id())) {
            state.known.insert(controller.id(), membership.connect(controller.share(), relays)?);
        }
        for (role, id) in state.ids.iter() {
            membership.directory.claim(role, id)?;
            // An earlier cluster in this directory may have been killed with a fault in force.
            state.known[&id].0.disk_fault.set(None)?;
        }
        membership.configure(&state)?;
        membership.publish(&state);
        Ok(Self { state: Mutex::new(state), ..membership })
    }

    pub fn nodes(&self) -> &[Node] {
        // The count rises before a list can be read, so the last one may still be missing.
        (0..self.lists.count()).rev().find_map(|index| self.lists.get(index)).expect("the first list is made at once")
    }

    pub fn ids(&self) -> NodeIds {
        self.state.lock().ids.clone()
    }

    /// Starts a node with no data, and returns its id. If one of this role has failed to join, it takes that one.
    pub fn start_node(&self, role: Role, relays: Relays<'_>) -> Result<i32, Error> {
        let state = &mut *self.state.lock();
        if let Some(index) = state.unjoined.iter().position(|id| ids_of(role).contains(id)) {
            let id = state.unjoined[index];
            return match state.known[&id].0.spawn() {
                Ok(()) | Err(Error::AlreadyRunning(_)) => Ok(state.unjoined.remove(index)),
                Err(error) => Err(error),
            };
        }
        let mut ids = state.ids.clone();
        let id = ids.add(role).map_err(Error::Invalid)?;
        self.directory.check(role, id)?;
        if let Entry::Vacant(entry) = state.known.entry(id) {
            let node = match self.controllers.iter().find(|controller| controller.id() == id) {
                Some(controller) => controller.share(),
                None => self.new_node(role, id, self.broker_port(id)?)?,
            };
            entry.insert(self.connect(node, relays)?);
        }
        self.directory.claim(role, id)?;
        let (node, node_relays) = &state.known[&id];
        // A new controller is not among the voters of its own file, so it cannot form a cluster.
        node.configure(&self.template.settings_of(node, node_relays, &state.ids))?;
        node.disk_fault.set(None)?;
        self.directory.record_nodes(&ids)?;
        node.set_leaving(false);
        state.ids = ids;
        self.publish(state);
        node.spawn().map(|()| id)
    }

    /// Notes that a node from [`Self::start_node`] has joined. Each node finds it even after the loss of its disk.
    pub fn mark_joined(&self) -> Result<(), Error> {
        let state = self.state.lock();
        self.configure(&state)
    }

    pub fn mark_unjoined(&self, id: i32) {
        self.state.lock().unjoined.push(id);
    }

    /// Forgets a node that has no process, and deletes its folder.
    pub fn remove(&self, node: &Node) -> Result<(), Error> {
        let state = &mut *self.state.lock();
        let mut ids = state.ids.clone();
        ids.remove(node.id()).map_err(Error::Invalid)?;
        self.directory.record_nodes(&ids)?;
        state.ids = ids;
        state.unjoined.retain(|&id| id != node.id());
        self.publish(state);
        self.configure(state)?;
        self.directory.delete(node.role(), node.id())
    }

    fn publish(&self, state: &State) {
        self.lists.push(state.ids.iter().map(|(_, id)| state.known[&id].0.share()).collect());
    }

    /// Writes every member's configuration, which it reads at its next start.
    fn configure(&self, state: &State) -> Result<(), Error> {
        let mut members = state.ids.iter().map(|(_, id)| &state.known[&id]);
        members.try_for_each(|(node, relays)| node.configure(&self.template.settings_of(node, relays, &state.ids)))
    }

    fn broker_port(&self, id: i32) -> Result<Port, Error> {
        let Some(first) = self.first_port else { return Port::free() };
        let number = u16::try_from(i32::from(first) + id - 1);
        Port::fixed(number.map_err(|_| Error::Invalid(format!("the port of broker {id} would be above 65535")))?)
    }

    fn new_node(&self, role: Role, id: i32, port: Port) -> Result<Node, Error> {
        let rack = (role == Role::Broker).then(|| self.template.rack_of(id)).flatten();
        Node::new(id, role, rack, self.program.clone(), self.directory.folder(role, id), port)
    }

    fn connect(&self, node: Node, relays: Relays<'_>) -> Result<(Node, NodeRelays), Error> {
        let node_relays = NodeRelays::open(&node, &self.controllers, relays.network)?;
        if node.role() == Role::Broker {
            relays.clients.add(Route { broker: node.id(), port: node.advertised_port(), broker_port: node.port() });
            relays.clients.follow_process(node.id(), node.watch_process());
        }
        Ok((node, node_relays))
    }
}
