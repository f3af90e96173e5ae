//! An operator's changes to a running cluster: nodes that are added and removed, drains and rebalances.
//!
//! Each can be repeated after a failure, and then goes on from where it was.

use std::fmt;
use std::time::Duration;

use highwater_client::ErrorCode;
use highwater_metadata::display::Count;
use highwater_metadata::{MoveGoal, MoveOperation, MoveState, NodeId};
use tokio::time::{Instant, sleep, timeout};

use super::{Applied, Fault, Names, Target, applied};
use crate::cluster::{WAIT_LIMIT, stop};
use crate::membership::Relays;
use crate::{Cluster, Error, Node, Role, probe};

pub(super) const OPERATION_VERBS: [&str; 4] = ["add", "remove", "drain", "rebalance"];
const POLL_INTERVAL: Duration = Duration::from_millis(25);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Operation {
    Add(Role),
    Remove(Target),
    Drain(Target),
    UndoDrain(Target),
    Rebalance,
}

impl Operation {
    pub(super) fn parse(verb: &str, words: &[&str]) -> Result<Self, String> {
        let one_node = |word: &str| match word.parse::<Target>()? {
            target if target.is_group() || matches!(target, Target::Client(_)) => {
                Err(format!("{verb} takes one node, and {target} is none"))
            }
            target => Ok(target),
        };
        match (verb, words) {
            ("add", ["broker"]) => Ok(Self::Add(Role::Broker)),
            ("add", ["controller"]) => Ok(Self::Add(Role::Controller)),
            ("add", _) => Err("add needs a role: add broker, or add controller".to_owned()),
            ("rebalance", []) => Ok(Self::Rebalance),
            ("rebalance", _) => Err("rebalance takes no target".to_owned()),
            ("drain", ["--undo", target] | [target, "--undo"]) => one_node(target).map(Self::UndoDrain),
            ("drain", [target]) => one_node(target).map(Self::Drain),
            ("remove", [target]) => one_node(target).map(Self::Remove),
            _ => Err(format!("{verb} needs one target, as in: {verb} 2")),
        }
    }

    pub(super) fn target(&self) -> Option<&Target> {
        match self {
            Self::Remove(target) | Self::Drain(target) | Self::UndoDrain(target) => Some(target),
            Self::Add(_) | Self::Rebalance => None,
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Add(role) => write!(f, "add {role}"),
            Self::Remove(target) => write!(f, "remove {target}"),
            Self::Drain(target) => write!(f, "drain {target}"),
            Self::UndoDrain(target) => write!(f, "drain {target} --undo"),
            Self::Rebalance => write!(f, "rebalance"),
        }
    }
}

impl Cluster {
    /// Starts a broker under the lowest free id, and returns that id once it serves. It holds no replica until a
    /// [`rebalance`](Self::rebalance), a drain or a new topic gives it some.
    pub async fn add_broker(&self) -> Result<i32, Error> {
        Ok(self.apply(&Fault::Operation(Operation::Add(Role::Broker))).await?.nodes[0])
    }

    /// Starts a controller under the lowest free id, and returns that id once it votes.
    pub async fn add_controller(&self) -> Result<i32, Error> {
        Ok(self.apply(&Fault::Operation(Operation::Add(Role::Controller))).await?.nodes[0])
    }

    /// Retires a node, running or not: it drains a broker, or takes a controller out of the voters. It then stops the
    /// node and deletes its folder.
    pub async fn remove(&self, id: i32) -> Result<(), Error> {
        self.apply(&Fault::Operation(Operation::Remove(Target::Node(id)))).await.map(drop)
    }

    /// Moves every replica off a broker, and waits until that is done.
    pub async fn drain(&self, id: i32) -> Result<(), Error> {
        self.apply(&Fault::Operation(Operation::Drain(Target::Node(id)))).await.map(drop)
    }

    /// Evens out the replicas and the leaders, and waits until that is done.
    pub async fn rebalance(&self) -> Result<(), Error> {
        self.apply(&Fault::Operation(Operation::Rebalance)).await.map(drop)
    }

    pub(super) async fn apply_operation(&self, operation: &Operation) -> Result<Applied, Error> {
        let moved = |count: usize| Count(count as i64, "partition");
        match operation {
            Operation::Add(role) => {
                let node = [self.add_node(*role).await?];
                Ok(applied(&node, format!("added {} at {}", Names(&node), node[0].address())))
            }
            Operation::Remove(target) => {
                let nodes = self.resolve(target).await?;
                let id = nodes[0].id();
                // A role may have passed to another node by now.
                self.remove_node(nodes[0]).await.map_err(|error| match error {
                    Error::Unavailable(why) if *target != Target::Node(id) => {
                        Error::Unavailable(format!("{why}; repeat it as `remove {id}`"))
                    }
                    error => error,
                })?;
                Ok(applied(&nodes, format!("removed {}", Names(&nodes))))
            }
            Operation::Drain(target) => {
                let nodes = self.resolve(target).await?;
                let count = self.make_moves(drain_of(nodes[0])?).await?;
                Ok(applied(&nodes, format!("drained {}, moving {}", Names(&nodes), moved(count))))
            }
            Operation::UndoDrain(target) => {
                let nodes = self.resolve(target).await?;
                self.controller_admin().await.cancel_moves(drain_of(nodes[0])?).await.map_err(unavailable)?;
                Ok(applied(&nodes, format!("let {} have replicas again", Names(&nodes))))
            }
            Operation::Rebalance => {
                let count = self.make_moves(MoveGoal::Rebalance).await?;
                Ok(applied(&[], format!("rebalanced the cluster, moving {}", moved(count))))
            }
        }
    }

    async fn add_node(&self, role: Role) -> Result<&Node, Error> {
        let membership = &self.shared.membership;
        let relays = Relays { network: &self.shared.network, clients: &self.shared.client_relays };
        let id = membership.start_node(role, relays)?;
        let node = self.node(id)?;
        let joined = match role {
            Role::Broker => await_serving(node).await,
            Role::Controller => {
                let added = self.controller_admin().await.add_controller(id, &node.address(), None).await;
                unless(ErrorCode::DUPLICATE_VOTER, added)
            }
        };
        match joined {
            Ok(()) => membership.mark_joined().map(|()| node),
            Err(error) => {
                membership.mark_unjoined(id);
                Err(Error::Unavailable(format!("{role} {id} has not joined: {error}; `add {role}` tries it again")))
            }
        }
    }

    async fn remove_node(&self, node: &Node) -> Result<(), Error> {
        let id = node.id();
        self.shared.membership.ids().remove(id).map_err(Error::Invalid)?;
        let admin = self.controller_admin().await;
        match node.role() {
            Role::Broker => {
                let report = admin.describe_moves().await.map_err(unavailable)?;
                // A broker that never joined, or that an earlier attempt has unregistered, cannot be drained.
                if !report.is_current || report.brokers.iter().any(|broker| broker.id.0 == id) {
                    self.make_moves(drain_of(node)?).await?;
                }
            }
            Role::Controller => unless(ErrorCode::VOTER_NOT_FOUND, admin.remove_controller(id, None).await)?,
        }
        node.set_leaving(true);
        self.retire(node).await.inspect_err(|_| node.set_leaving(false))?;
        self.shared.network.change(|links| links.retain(|&(from, to), _| from != id && to != id));
        self.relays().links.change(|links| links.retain(|link, _| link.broker != id));
        self.shared.membership.remove(node)
    }

    /// Stops a node that nothing depends on, and has the controller forget a broker.
    async fn retire(&self, node: &Node) -> Result<(), Error> {
        match stop(node).await {
            Ok(()) | Err(Error::NotRunning(_)) => {}
            Err(error) => return Err(error),
        }
        if node.role() == Role::Controller {
            return Ok(());
        }
        self.shared.client_relays.check_port(node.id()).await;
        // A broker that was cut off could not say that it stops, so it counts as running until its session ends.
        let deadline = Instant::now() + 2 * self.shared.detection_time;
        let admin = self.controller_admin().await;
        loop {
            match unless(ErrorCode::BROKER_ID_NOT_REGISTERED, admin.unregister_broker(node.id()).await) {
                Err(_) if Instant::now() < deadline => sleep(POLL_INTERVAL).await,
                outcome => return outcome,
            }
        }
    }

    /// Runs a drain or a rebalance to its end, and returns how many partitions it has moved.
    async fn make_moves(&self, goal: MoveGoal) -> Result<usize, Error> {
        let admin = self.controller_admin().await;
        let mut obstacle = admin.start_moves(goal, None).await.map_err(unavailable)?.obstacle;
        let on_progress = |operation: &MoveOperation| obstacle.clone_from(&operation.obstacle);
        match timeout(WAIT_LIMIT, admin.await_moves(goal, on_progress)).await {
            Ok(Ok(operation)) if operation.state == MoveState::Done => Ok(operation.moved()),
            Ok(Ok(_)) => Err(Error::Unavailable(format!("{goal} was cancelled"))),
            Ok(Err(error)) => Err(unavailable(error)),
            Err(_) => {
                let cause = obstacle.map(|obstacle| format!(", because {obstacle}")).unwrap_or_default();
                Err(Error::Unavailable(format!("{goal} is still under way after {} s{cause}", WAIT_LIMIT.as_secs())))
            }
        }
    }
}

/// Waits until a broker shows itself to its clients.
async fn await_serving(broker: &Node) -> Result<(), Error> {
    let deadline = Instant::now() + WAIT_LIMIT;
    loop {
        let listed = timeout(probe::TIMEOUT, probe::listed_brokers(broker.advertised_port())).await;
        if listed.ok().flatten().is_some_and(|listed| listed.contains(&broker.id())) {
            broker.mark_answered();
            return Ok(());
        }
        if broker.pid().is_none() {
            return Err(Error::NotRunning(broker.id()));
        }
        if Instant::now() > deadline {
            return Err(Error::Unavailable(format!("it does not serve after {} s", WAIT_LIMIT.as_secs())));
        }
        sleep(POLL_INTERVAL).await;
    }
}

fn drain_of(node: &Node) -> Result<MoveGoal, Error> {
    match node.role() {
        Role::Broker => Ok(MoveGoal::Drain { broker: NodeId(node.id()) }),
        Role::Controller => Err(Error::Invalid(format!("controller {} holds no replicas to drain", node.id()))),
    }
}

/// Takes the refusal with this code for a success, since it says that the step has been made.
fn unless(already_done: ErrorCode, outcome: Result<(), highwater_client::Error>) -> Result<(), Error> {
    outcome.or_else(|error| if error.code() == Some(already_done) { Ok(()) } else { Err(unavailable(error)) })
}

fn unavailable(error: highwater_client::Error) -> Error {
    Error::Unavailable(error.to_string())
}
