//! Faults and their targets as text. The command line, the HTTP API and scenarios all use this one spelling.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use highwater_client::TopicPartition;

use super::operation::{OPERATION_VERBS, Operation};
use super::parse_request::{self, REQUEST_VERBS};
use crate::client_relay::{Filter, Moment, RequestRule, api_name};
use crate::disk_fault::DiskFault;
use crate::network::LinkFault;
use crate::node_ids::FIRST_CONTROLLER;
use crate::values::{duration_text, parse_duration, parse_partition};

const DEFAULT_DELAY: Duration = Duration::from_millis(500);
const NODE_VERBS: [(&str, Verb); 9] = [
    ("kill", Verb::Kill),
    ("stop", Verb::Stop),
    ("start", Verb::Start),
    ("restart", Verb::Restart),
    ("pause", Verb::Pause),
    ("resume", Verb::Resume),
    ("isolate", Verb::Isolate),
    ("power-cut", Verb::PowerCut),
    ("wipe", Verb::Wipe),
];
pub(crate) const VERBS: &[&str] = &[
    "kill",
    "stop",
    "start",
    "restart",
    "pause",
    "resume",
    "isolate",
    "cut",
    "slow",
    "heal",
    "power-cut",
    "wipe",
    "corrupt",
    "disk-full",
    "disk-slow",
    "disk-hang",
    "disk-error",
    "throttle",
    "lose-reply",
    "fail",
    "delay",
    "late",
    "on",
    "add",
    "remove",
    "drain",
    "rebalance",
    "list",
];

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Fault {
    Nodes(Verb, Vec<Target>),
    /// A link without a delay is cut.
    Link {
        from: Target,
        to: Target,
        delay: Option<Duration>,
        one_way: bool,
    },
    /// Heals the targets' links, or ends every fault that is in force if there are no targets.
    Heal(Vec<Target>),
    Corrupt(Target, TopicPartition),
    Disk(DiskFault, Vec<Target>),
    /// Gives a client id a quota of so many bytes per second.
    Throttle {
        client: String,
        rate: u64,
    },
    Operation(Operation),
    Request(RequestRule),
    /// Applies a fault at the moment of a request.
    On {
        filter: Filter,
        moment: Moment,
        fault: Box<Fault>,
    },
    /// Changes nothing, and says what is in force.
    List,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Kill,
    Stop,
    Start,
    Restart,
    Pause,
    Resume,
    Isolate,
    PowerCut,
    Wipe,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Target {
    Node(i32),
    Leader(TopicPartition),
    Follower(TopicPartition),
    Controller,
    Coordinator(Coordinated, String),
    Brokers,
    Controllers,
    All,
    /// The brokers with this `broker.rack`.
    Rack(String),
    /// Every connection with this `client.id`.
    Client(String),
}

/// What a coordinator's target names. A group's name can be any text, so each kind has a prefix of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Coordinated {
    Group,
    TransactionalId,
}

impl Fault {
    pub fn parse(words: &[impl AsRef<str>]) -> Result<Self, String> {
        let mut words = words.iter().map(AsRef::as_ref);
        let verb = words.next().unwrap_or_default();
        if !VERBS.contains(&verb) {
            return Err(format!("{verb:?} is not a fault; the faults are {}", VERBS.join(", ")));
        }
        if verb == "throttle" {
            return super::throttle::parse(&words.collect::<Vec<_>>());
        }
        if OPERATION_VERBS.contains(&verb) {
            return Operation::parse(verb, &words.collect::<Vec<_>>()).map(Self::Operation);
        }
        if REQUEST_VERBS.contains(&verb) {
            return parse_request::parse(verb, &words.collect::<Vec<_>>());
        }
        let mut operands = Vec::new();
        let mut one_way = false;
        let mut delay = (verb == "slow").then_some(DEFAULT_DELAY);
        while let Some(word) = words.next() {
            match (verb, word, word.strip_prefix("--delay=")) {
                ("cut" | "slow", "--one-way", _) => one_way = true,
                ("slow" | "disk-slow", "--delay", _) => delay = Some(parse_duration(words.next().unwrap_or_default())?),
                ("slow" | "disk-slow", _, Some(value)) => delay = Some(parse_duration(value)?),
                _ if word.starts_with("--") => return Err(format!("{verb} has no option {word:?}")),
                _ => operands.push(word),
            }
        }
        let targets = || operands.iter().map(|word| word.parse()).collect::<Result<Vec<Target>, _>>();
        if !matches!(verb, "cut" | "slow" | "isolate" | "heal") && operands.iter().any(|it| it.starts_with("client:")) {
            return Err(format!("{verb} takes no client; only cut, slow, isolate, throttle and heal do"));
        }
        match (verb, &operands[..]) {
            ("list", []) => Ok(Self::List),
            ("list", _) => Err("list takes no target".to_owned()),
            ("heal", _) => Ok(Self::Heal(targets()?)),
            ("cut" | "slow", [from, to]) => Ok(Self::Link { from: from.parse()?, to: to.parse()?, delay, one_way }),
            ("cut" | "slow", _) => Err(format!("{verb} needs two targets, as in: {verb} 1 controllers")),
            ("disk-full", [_, ..]) => Ok(Self::Disk(DiskFault::Full, targets()?)),
            ("disk-slow", [_, ..]) => Ok(Self::Disk(DiskFault::Slow(delay.unwrap_or(DEFAULT_DELAY)), targets()?)),
            ("disk-hang", [_, ..]) => Ok(Self::Disk(DiskFault::Hang, targets()?)),
            ("disk-error", [_, ..]) => Ok(Self::Disk(DiskFault::Error, targets()?)),
            ("corrupt", [target, partition]) => Ok(Self::Corrupt(target.parse()?, parse_partition(partition)?)),
            ("corrupt", _) => match &targets()?[..] {
                [target @ (Target::Leader(partition) | Target::Follower(partition))] => {
                    Ok(Self::Corrupt(target.clone(), partition.clone()))
                }
                _ => Err("corrupt needs a broker and a partition, as in: corrupt 2 orders/0".to_owned()),
            },
            _ => match NODE_VERBS.iter().find(|(name, _)| *name == verb) {
                Some(&(_, verb)) if !operands.is_empty() => Ok(Self::Nodes(verb, targets()?)),
                _ => Err(format!("{verb} needs a target, as in: {verb} leader:orders/0")),
            },
        }
    }

    pub fn targets(&self) -> Vec<&Target> {
        match self {
            Self::Nodes(_, targets) | Self::Disk(_, targets) | Self::Heal(targets) => targets.iter().collect(),
            Self::Link { from, to, .. } => vec![from, to],
            Self::Corrupt(target, _) => vec![target],
            Self::On { fault, .. } => fault.targets(),
            Self::Operation(operation) => Vec::from_iter(operation.target()),
            Self::Throttle { .. } | Self::Request(_) | Self::List => Vec::new(),
        }
    }

    /// Refuses a link whose ends cannot have one.
    pub fn check_ends(&self) -> Result<(), String> {
        let has_no_broker = |target: &Target| match target {
            Target::Node(id) => *id >= FIRST_CONTROLLER,
            _ => matches!(target, Target::Client(_) | Target::Controller | Target::Controllers),
        };
        match self {
            Self::Link { from, to, .. } if from == to && !from.is_group() => {
                Err(format!("a link has two ends, but both targets are {from}"))
            }
            Self::Link { from: Target::Client(_), to: other, .. }
            | Self::Link { from: other, to: Target::Client(_), .. }
                if has_no_broker(other) =>
            {
                Err(format!("a client has links only to brokers, and none to {other}"))
            }
            Self::On { fault, .. } => fault.check_ends(),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |targets: &[Target]| targets.iter().map(|target| format!(" {target}")).collect::<String>();
        match self {
            Self::Nodes(verb, targets) => {
                let name = NODE_VERBS.iter().find(|(_, known)| known == verb).map_or("", |(name, _)| name);
                write!(f, "{name}{}", list(targets))
            }
            Self::Link { from, to, delay, one_way } => {
                let fault = delay.map_or(LinkFault::Cut, LinkFault::Slow);
                f.write_str(&fault.text(&from.to_string(), &to.to_string(), *one_way))
            }
            Self::Heal(targets) => write!(f, "heal{}", list(targets)),
            Self::Corrupt(target, partition) => write!(f, "corrupt {target} {partition}"),
            Self::Disk(DiskFault::Slow(delay), targets) => {
                write!(f, "disk-slow{} --delay {}", list(targets), duration_text(*delay))
            }
            Self::Disk(fault, targets) => write!(f, "disk-{}{}", fault.kind(), list(targets)),
            Self::Throttle { client, rate } => write!(f, "throttle {} --rate {rate}", Target::Client(client.clone())),
            Self::Operation(operation) => write!(f, "{operation}"),
            Self::Request(rule) => write!(f, "{rule}"),
            Self::On { filter, moment, fault } => write!(f, "on {} --{moment}{filter} {fault}", api_name(filter.api)),
            Self::List => write!(f, "list"),
        }
    }
}

impl Target {
    pub fn is_group(&self) -> bool {
        matches!(self, Self::Brokers | Self::Controllers | Self::All | Self::Rack(_))
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.split_once(':')) {
            ("controller", _) => Ok(Self::Controller),
            ("brokers", _) => Ok(Self::Brokers),
            ("controllers", _) => Ok(Self::Controllers),
            ("all", _) => Ok(Self::All),
            (_, Some(("leader", partition))) => parse_partition(partition).map(Self::Leader),
            (_, Some(("follower", partition))) => parse_partition(partition).map(Self::Follower),
            (_, Some(("coordinator", group))) if !group.is_empty() => {
                Ok(Self::Coordinator(Coordinated::Group, group.to_owned()))
            }
            (_, Some(("transaction-coordinator", id))) if !id.is_empty() => {
                Ok(Self::Coordinator(Coordinated::TransactionalId, id.to_owned()))
            }
            (_, Some(("rack", name))) if !name.is_empty() => Ok(Self::Rack(name.to_owned())),
            (_, Some(("client", id))) if !id.is_empty() => Ok(Self::Client(id.to_owned())),
            _ => text.parse().map(Self::Node).map_err(|_| {
                format!(
                    "{text:?} is not a target; give a node's id, leader:TOPIC/N, follower:TOPIC/N, controller, \
                     coordinator:GROUP, transaction-coordinator:ID, rack:NAME, brokers, controllers, all or client:ID"
                )
            }),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(id) => write!(f, "{id}"),
            Self::Leader(partition) => write!(f, "leader:{partition}"),
            Self::Follower(partition) => write!(f, "follower:{partition}"),
            Self::Controller => write!(f, "controller"),
            Self::Coordinator(Coordinated::Group, group) => write!(f, "coordinator:{}", group.escape_debug()),
            Self::Coordinator(Coordinated::TransactionalId, id) => {
                write!(f, "transaction-coordinator:{}", id.escape_debug())
            }
            Self::Brokers => write!(f, "brokers"),
            Self::Controllers => write!(f, "controllers"),
            Self::All => write!(f, "all"),
            Self::Rack(name) => write!(f, "rack:{}", name.escape_debug()),
            Self::Client(id) => write!(f, "client:{}", id.escape_debug()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Fault, String> {
        Fault::parse(&text.split_whitespace().collect::<Vec<_>>())
    }

    #[test]
    fn options_and_roles_are_read_wherever_they_stand() {
        let orders = TopicPartition::new("orders", 3);
        let from = Target::Leader(orders.clone());
        let to = Target::Controllers;
        let delay = Some(Duration::from_secs(2));
        let slow = Fault::Link { from, to, delay, one_way: true };
        assert_eq!(parse("slow --delay 2s leader:orders/3 controllers --one-way"), Ok(slow));
        assert_eq!(parse("corrupt follower:orders/3"), Ok(Fault::Corrupt(Target::Follower(orders.clone()), orders)));
        assert_eq!(parse("heal"), Ok(Fault::Heal(Vec::new())));
    }

    #[test]
    fn no_name_of_a_group_is_taken_for_a_transactional_id() {
        for name in ["billing", "transaction:billing", "transaction-coordinator:billing"] {
            for (prefix, kind) in
                [("coordinator", Coordinated::Group), ("transaction-coordinator", Coordinated::TransactionalId)]
            {
                let text = format!("{prefix}:{name}");
                let target = Target::Coordinator(kind, name.to_owned());
                assert_eq!(target.to_string(), text);
                assert_eq!(text.parse(), Ok(target));
            }
        }
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, expected) in [
            ("", "is not a fault"),
            ("maim 1", "\"maim\" is not a fault"),
            ("kill", "needs a target"),
            ("kill leader", "is not a target"),
            ("kill transaction-coordinator:", "is not a target"),
            ("kill rack:", "is not a target"),
            ("kill leader:orders", "is not a partition"),
            ("kill 1 --one-way", "has no option"),
            ("disk-full", "needs a target"),
            ("disk-hang 1 --delay 1s", "has no option"),
            ("cut 1", "needs two targets"),
            ("kill client:billing", "takes no client"),
            ("isolate client:", "is not a target"),
            ("throttle 1", "needs one client"),
            ("throttle client:app --rate 0", "is not a rate"),
            ("throttle client:app --rate 5TB", "is not a rate"),
            ("add 4", "needs a role"),
            ("remove brokers", "takes one node"),
            ("drain 1 2", "needs one target"),
            ("list 1", "takes no target"),
            ("slow 1 2 --delay 5", "is not a duration"),
            ("slow 1 2 --delay=99999999999999999h", "is not a duration"),
            ("corrupt 1", "needs a broker and a partition"),
            ("corrupt 1 ../0", "is not a topic's name"),
        ] {
            assert!(parse(text).unwrap_err().contains(expected), "{text}: {:?}", parse(text));
        }
    }
}
