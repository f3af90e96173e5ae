//! The arguments that describe ACLs.

use std::net::IpAddr;

use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args};
use highwater_client::admin::Operation::{
    All, Alter, AlterConfigs, ClusterAction, Create, Delete, Describe, DescribeConfigs, IdempotentWrite, Read, Write,
};
use highwater_client::admin::{Acl, Operation, ResourceKind, ResourcePattern};
use highwater_metadata::display::List;

use crate::failure::Failure;

pub const OPERATIONS: [(&str, Operation); 11] = [
    ("read", Read),
    ("write", Write),
    ("create", Create),
    ("delete", Delete),
    ("alter", Alter),
    ("describe", Describe),
    ("describe-configs", DescribeConfigs),
    ("alter-configs", AlterConfigs),
    ("cluster-action", ClusterAction),
    ("idempotent-write", IdempotentWrite),
    ("all", All),
];

#[derive(Args)]
pub struct Resources {
    /// A topic, or '*' for all; may be repeated
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    topic: Vec<String>,
    /// Every topic whose name begins with this
    #[arg(long, value_name = "PREFIX", value_parser = NonEmptyStringValueParser::new())]
    topic_prefix: Vec<String>,
    /// A group, or '*' for all; may be repeated
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    group: Vec<String>,
    /// Every group whose name begins with this
    #[arg(long, value_name = "PREFIX", value_parser = NonEmptyStringValueParser::new())]
    group_prefix: Vec<String>,
    /// A transactional id, or '*' for all; may be repeated
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    transactional_id: Vec<String>,
    /// Every transactional id that begins with this
    #[arg(long, value_name = "PREFIX", value_parser = NonEmptyStringValueParser::new())]
    transactional_id_prefix: Vec<String>,
    /// The cluster itself
    #[arg(long)]
    cluster: bool,
}

#[derive(Args)]
#[command(group = ArgGroup::new("what").required(true).multiple(true))]
pub struct Rules {
    /// A user's name, or a principal such as User:alice. '*' is everyone
    #[arg(value_name = "USER", value_parser = principal)]
    pub principal: String,
    /// Write, describe and create on the topics, and write and describe on the transactional ids
    #[arg(long, group = "what", conflicts_with = "deny")]
    producer: bool,
    /// Read and describe on the topics, and read on the groups
    #[arg(long, group = "what", conflicts_with = "deny")]
    consumer: bool,
    /// These operations on each resource, separated by commas
    #[arg(long, group = "what", value_name = "NAME", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = operation())]
    operation: Vec<Operation>,
    #[command(flatten)]
    pub resources: Resources,
    /// Deny instead of allow. That overrides every rule that allows
    #[arg(long)]
    deny: bool,
    /// Only for callers from this IP address [default: any]
    #[arg(long, value_name = "ADDRESS")]
    host: Option<IpAddr>,
}

impl Resources {
    pub fn patterns(&self) -> Vec<ResourcePattern> {
        let prefixes = self.topic_prefix.iter().map(ResourcePattern::topic);
        let prefixes = prefixes.chain(self.group_prefix.iter().map(ResourcePattern::group));
        let prefixes = prefixes.chain(self.transactional_id_prefix.iter().map(ResourcePattern::transactional_id));
        (self.topic.iter().map(ResourcePattern::topic))
            .chain(self.group.iter().map(ResourcePattern::group))
            .chain(self.transactional_id.iter().map(ResourcePattern::transactional_id))
            .chain(prefixes.map(ResourcePattern::prefixed))
            .chain(self.cluster.then(ResourcePattern::cluster))
            .collect()
    }
}

impl Rules {
    /// Returns the ACLs that the arguments describe, sorted and without duplicates.
    pub fn to_acls(&self) -> Result<Vec<Acl>, Failure> {
        let refused = |problem: &str| Err(Failure::Usage(problem.to_owned()));
        let resources = self.resources.patterns();
        if (self.producer || self.consumer) && resources.iter().all(|each| each.kind != ResourceKind::Topic) {
            return refused("--producer and --consumer need --topic or --topic-prefix");
        }
        if resources.is_empty() {
            return refused(
                "name a resource with --topic, --group, --transactional-id, their -prefix forms, or --cluster",
            );
        }
        let host = self.host.map_or("*".to_owned(), |host| host.to_string());
        let mut rules = Vec::new();
        for resource in resources {
            let operations = self.operations_on(resource.kind);
            if operations.is_empty() {
                return refused(&format!("nothing is said about {resource}; add --operation"));
            }
            let rule = if self.deny { Acl::deny } else { Acl::allow };
            rules.extend(operations.into_iter().map(|each| rule(&self.principal, each, resource.clone()).host(&host)));
        }
        rules.sort_unstable();
        rules.dedup();
        Ok(rules)
    }

    fn operations_on(&self, kind: ResourceKind) -> Vec<Operation> {
        shortcut_operations(self.producer, self.consumer, kind).chain(self.operation.iter().copied()).collect()
    }
}

/// Returns what `--producer` and `--consumer` allow on a resource type. They match those of kafka-acls.
pub fn shortcut_operations(producer: bool, consumer: bool, kind: ResourceKind) -> impl Iterator<Item = Operation> {
    let shortcuts = [
        (producer, ResourceKind::Topic, &[Write, Describe, Create][..]),
        (producer, ResourceKind::TransactionalId, &[Write, Describe]),
        (consumer, ResourceKind::Topic, &[Read, Describe]),
        (consumer, ResourceKind::Group, &[Read]),
    ];
    let shortcuts = shortcuts.into_iter().filter(move |(given, on, _)| *given && *on == kind);
    shortcuts.flat_map(|(.., operations)| operations).copied()
}

/// Refuses an ACL that can never apply. The cluster would store it, and one that was meant to deny would protect
/// nothing.
pub fn check_can_apply(rule: &Acl) -> Result<(), Failure> {
    check_operation(rule)?;
    let ResourcePattern { kind, name, prefixed, .. } = &rule.resource;
    if name.ends_with('*') && (*prefixed || name != "*") {
        let problem = format!("{name} would be taken literally; give --{kind}-prefix without the *, or --{kind} '*'");
        return Err(Failure::Usage(problem));
    }
    Ok(())
}

pub fn check_operation(Acl { resource, operation, .. }: &Acl) -> Result<(), Failure> {
    let possible: &[_] = match resource.kind {
        ResourceKind::Topic => &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs, All],
        ResourceKind::Group => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs, All],
        ResourceKind::TransactionalId => &[Write, Describe, All],
        _ => &[Create, Alter, Describe, DescribeConfigs, AlterConfigs, ClusterAction, IdempotentWrite, All],
    };
    if !possible.contains(operation) {
        let problem = format!("{operation} is no operation on a {}; those are {}", resource.kind, List(possible));
        return Err(Failure::Usage(problem));
    }
    Ok(())
}

/// Parses a principal. A name is a user's, unless it starts with a capitalized principal type.
pub fn principal(text: &str) -> Result<String, &'static str> {
    let is_kind = |kind: &str| kind.starts_with(char::is_uppercase) && kind.chars().all(char::is_alphabetic);
    let (kind, name) = text.split_once(':').filter(|(kind, _)| is_kind(kind)).unwrap_or(("User", text));
    if name.is_empty() { Err("expected a user's name") } else { Ok(format!("{kind}:{name}")) }
}

fn operation() -> impl TypedValueParser<Value = Operation> {
    PossibleValuesParser::new(OPERATIONS.map(|(name, _)| name)).map(|given| {
        let found = OPERATIONS.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(&given));
        found.expect("the parser takes only these names").1
    })
}
