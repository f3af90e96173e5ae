//! `kafka-acls`.

use std::collections::BTreeMap;

use clap::{ArgGroup, Args, ValueEnum};
use highwater_client::Admin;
use highwater_client::admin::{Acl, AclFilter, Operation, ResourceKind, ResourcePattern};
use highwater_metadata::display::Text;

use super::connection::Connection;
use crate::acl::{OPERATIONS, check_operation, shortcut_operations};
use crate::failure::Failure;
use crate::output::print;

/// Add, list and remove access rules
#[derive(Args)]
#[command(group = ArgGroup::new("action").required(true), group = ArgGroup::new("whose").multiple(true))]
pub struct Arguments {
    #[command(flatten)]
    connection: Connection,
    #[arg(long, group = "action", requires = "whose")]
    add: bool,
    /// Remove the rules that --add makes, or without a principal every rule on the resources
    #[arg(long, group = "action", requires = "force")]
    remove: bool,
    #[arg(long, group = "action", conflicts_with_all = ["whose", "producer", "consumer"])]
    list: bool,
    /// Only zookeeper.connect=HOST:PORT, which is the same as --zookeeper
    #[arg(long, value_name = "NAME=VALUE", value_parser = zookeeper_address)]
    authorizer_properties: Option<String>,
    #[arg(long)]
    force: bool,
    #[arg(long, value_name = "NAME")]
    topic: Vec<String>,
    #[arg(long, value_name = "NAME")]
    group: Vec<String>,
    #[arg(long, value_name = "ID")]
    transactional_id: Vec<String>,
    /// The cluster itself. Kafka ignores a name after this
    #[arg(long, num_args = 0..=1, value_name = "NAME")]
    cluster: Option<Option<String>>,
    #[arg(long, value_name = "TYPE", ignore_case = true, default_value = "literal")]
    resource_pattern_type: Pattern,
    #[arg(long, group = "whose", value_name = "PRINCIPAL")]
    allow_principal: Vec<String>,
    #[arg(long, group = "whose", value_name = "PRINCIPAL")]
    deny_principal: Vec<String>,
    #[arg(long, value_name = "ADDRESS", default_value = "*")]
    allow_host: Vec<String>,
    #[arg(long, value_name = "ADDRESS", default_value = "*")]
    deny_host: Vec<String>,
    /// List only the rules of this principal
    #[arg(long, conflicts_with_all = ["add", "remove"])]
    principal: Vec<String>,
    #[arg(long, value_name = "NAME", value_parser = operation, default_value = "All")]
    operation: Vec<Operation>,
    #[arg(long, requires = "topic", conflicts_with_all = ["operation", "deny_principal"])]
    producer: bool,
    #[arg(long, requires_all = ["topic", "group"], conflicts_with_all = ["operation", "deny_principal"])]
    consumer: bool,
    #[arg(long, requires = "producer")]
    idempotent: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Pattern {
    Literal,
    Prefixed,
    /// For --list: with this name, whether literal or prefixed
    Any,
    /// For --list: every rule that applies to this name
    Match,
}

impl Arguments {
    pub async fn run(mut self) -> Result<(), Failure> {
        self.connection.zookeeper = self.connection.zookeeper.or(self.authorizer_properties.take());
        let resources = self.resources();
        if !self.list && resources.is_empty() {
            return Err(Failure::usage("name a resource with --topic, --group, --transactional-id or --cluster"));
        }
        if !self.list && matches!(self.resource_pattern_type, Pattern::Any | Pattern::Match) {
            return Err(Failure::usage("only --list takes the --resource-pattern-type any or match"));
        }
        let admin = &self.connection.admin().await?;
        if self.list {
            return self.list(admin, &resources).await;
        }
        let rules = self.rules(&resources);
        if self.add {
            rules.iter().try_for_each(check_operation)?;
            admin.create_acls(&rules).await?;
            return print_rules("Adding", &rules);
        }
        let filters: Vec<_> = if self.allow_principal.is_empty() && self.deny_principal.is_empty() {
            resources.iter().map(|resource| AclFilter::all().resource(resource)).collect()
        } else {
            rules.iter().map(AclFilter::from).collect()
        };
        admin.delete_acls(&filters).await?;
        Ok(())
    }

    fn resources(&self) -> Vec<ResourcePattern> {
        let named = (self.topic.iter().map(|name| ResourcePattern::topic(name.trim())))
            .chain(self.group.iter().map(|name| ResourcePattern::group(name.trim())))
            .chain(self.transactional_id.iter().map(ResourcePattern::transactional_id));
        let is_prefixed = self.resource_pattern_type == Pattern::Prefixed;
        let named = named.map(|resource| if is_prefixed { resource.prefixed() } else { resource });
        named.chain((self.cluster.is_some() || self.idempotent).then(ResourcePattern::cluster)).collect()
    }

    fn rules(&self, resources: &[ResourcePattern]) -> Vec<Acl> {
        let mut rules = Vec::new();
        for resource in resources {
            for operation in self.operations_on(resource.kind) {
                for principal in &self.allow_principal {
                    let rule = Acl::allow(principal.trim(), operation, resource.clone());
                    rules.extend(self.allow_host.iter().map(|host| rule.clone().host(host.trim())));
                }
                for principal in &self.deny_principal {
                    let rule = Acl::deny(principal.trim(), operation, resource.clone());
                    rules.extend(self.deny_host.iter().map(|host| rule.clone().host(host.trim())));
                }
            }
        }
        rules.sort_unstable();
        rules.dedup();
        rules
    }

    fn operations_on(&self, kind: ResourceKind) -> Vec<Operation> {
        if self.idempotent && kind == ResourceKind::Cluster {
            vec![Operation::IdempotentWrite]
        } else if self.producer || self.consumer {
            shortcut_operations(self.producer, self.consumer, kind).collect()
        } else {
            self.operation.clone()
        }
    }

    async fn list(&self, admin: &Admin, resources: &[ResourcePattern]) -> Result<(), Failure> {
        let mut rules = if resources.is_empty() { admin.list_acls(&AclFilter::all()).await? } else { Vec::new() };
        for resource in resources {
            let covering = admin.list_acls(&AclFilter::all().covering(resource.kind, &resource.name)).await?;
            rules.extend(covering.into_iter().filter(|rule| match self.resource_pattern_type {
                Pattern::Literal | Pattern::Prefixed => rule.resource == *resource,
                Pattern::Any => rule.resource.name == resource.name,
                Pattern::Match => true,
            }));
        }
        rules.sort_unstable();
        rules.dedup();
        if self.principal.is_empty() {
            return print_rules("Current", &rules);
        }
        for principal in &self.principal {
            print(&format!("ACLs for principal `{}`", Text(principal)))?;
            print_rules("Current", rules.iter().filter(|rule| rule.principal == *principal))?;
        }
        Ok(())
    }
}

fn print_rules<'a>(verb: &str, rules: impl IntoIterator<Item = &'a Acl>) -> Result<(), Failure> {
    let mut by_resource = BTreeMap::<_, String>::new();
    for Acl { principal, resource, operation, permission, host, .. } in rules {
        *by_resource.entry(resource).or_default() += &format!(
            "\t(principal={}, host={}, operation={}, permissionType={})\n",
            Text(principal),
            Text(host),
            constant(operation),
            constant(permission)
        );
    }
    by_resource.into_iter().try_for_each(|(resource, lines)| {
        let kind = constant(resource.kind);
        let name = Text(&resource.name);
        let pattern = if resource.prefixed { "PREFIXED" } else { "LITERAL" };
        let resource = format!("ResourcePattern(resourceType={kind}, name={name}, patternType={pattern})");
        print(&format!("{verb} ACLs for resource `{resource}`:\n{lines}\n"))
    })
}

/// Spells a name as Kafka's constants are.
fn constant(name: impl ToString) -> String {
    name.to_string().to_uppercase().replace('-', "_")
}

fn zookeeper_address(property: &str) -> Result<String, &'static str> {
    property.strip_prefix("zookeeper.connect=").map(str::to_owned).ok_or("this alias has only zookeeper.connect")
}

/// Parses an operation, such as `DescribeConfigs` or `DESCRIBE_CONFIGS`.
fn operation(text: &str) -> Result<Operation, &'static str> {
    let letters = |name: &str| name.trim().replace(['-', '_'], "").to_lowercase();
    let found = OPERATIONS.into_iter().find(|(name, _)| letters(name) == letters(text));
    found.map(|(_, operation)| operation).ok_or("expected an operation such as Read, Write, Describe or All")
}
