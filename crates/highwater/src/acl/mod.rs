//! `highwater acl`: who may do what.

mod rules;

use std::process::ExitCode;

use clap::{Args, Subcommand};
use highwater_client::Admin;
use highwater_client::admin::{Acl, AclFilter, ResourcePattern};
use highwater_metadata::display::Count;

pub use self::rules::{OPERATIONS, check_operation, shortcut_operations};
use self::rules::{Resources, Rules, check_can_apply, principal};
use crate::failure::Failure;
use crate::options::Actions;
use crate::output::{remark, show, table};

const EXAMPLES: &str = "Examples:
  highwater acl add shop --producer --topic-prefix shop.
  highwater acl add shop --producer --topic-prefix shop. --transactional-id checkout
  highwater acl add billing --consumer --topic shop.orders --group billing
  highwater acl add '*' --deny --operation delete,alter --topic shop.orders
  highwater acl list --topic shop.orders";
const REMOVE_EXAMPLES: &str = "Examples:
  highwater acl remove shop --producer --topic-prefix shop.
  highwater acl remove billing --all";

/// Add, list and remove access rules
#[derive(Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Action {
    /// Add rules, and print them
    #[command(after_help = EXAMPLES)]
    Add(Rules),
    List(List),
    Remove(Remove),
}

/// List the rules: all, a user's, or those that apply to a resource by name, prefix or '*'
#[derive(Args)]
#[command(after_help = "Examples:\n  highwater acl list billing\n  highwater acl list --topic shop.orders --json")]
pub struct List {
    /// Only the rules that name this user
    #[arg(value_name = "USER", value_parser = principal)]
    principal: Option<String>,
    #[command(flatten)]
    resources: Resources,
}

/// Remove the rules that `add` makes from the same arguments, and print them
#[derive(Args)]
#[command(alias = "delete", after_help = REMOVE_EXAMPLES)]
pub struct Remove {
    #[command(flatten)]
    rules: Rules,
    /// Every rule that names the user, or every one on the resources that are given
    #[arg(long, group = "what", conflicts_with_all = ["producer", "consumer", "operation", "deny", "host"])]
    all: bool,
    /// Succeed if there is no such rule
    #[arg(long)]
    if_exists: bool,
}

pub async fn run(Actions { action, options }: Actions<Action>) -> Result<ExitCode, Failure> {
    let admin = &options.admin()?;
    let rules = match action {
        Action::Add(rules) => add(admin, rules.to_acls()?).await,
        Action::List(list) => list.run(admin).await,
        Action::Remove(remove) => remove.run(admin).await,
    }?;
    print(&rules, options.json).map(|()| ExitCode::SUCCESS)
}

async fn add(admin: &Admin, rules: Vec<Acl>) -> Result<Vec<Acl>, Failure> {
    rules.iter().try_for_each(check_can_apply)?;
    admin.create_acls(&rules).await?;
    Ok(rules)
}

impl List {
    async fn run(self, admin: &Admin) -> Result<Vec<Acl>, Failure> {
        let whose = self.principal.as_deref().into_iter().fold(AclFilter::all(), AclFilter::principal);
        let narrow = |filter: AclFilter, on: &ResourcePattern| {
            if on.prefixed { filter.resource(on) } else { filter.covering(on.kind, &on.name) }
        };
        let mut rules = Vec::new();
        for filter in filters(whose, &self.resources, narrow) {
            rules.extend(admin.list_acls(&filter).await?);
        }
        rules.sort_unstable();
        rules.dedup();
        Ok(rules)
    }
}

impl Remove {
    async fn run(self, admin: &Admin) -> Result<Vec<Acl>, Failure> {
        let filters = if self.all {
            filters(AclFilter::all().principal(&self.rules.principal), &self.rules.resources, AclFilter::resource)
        } else {
            self.rules.to_acls()?.iter().map(AclFilter::from).collect()
        };
        let removed = admin.delete_acls(&filters).await?;
        if removed.is_empty() && !self.if_exists {
            let whose = &self.rules.principal;
            return Err(Failure::Refused(format!("{whose} has no such rule; see `highwater acl list`")));
        }
        remark(format_args!("Removed {}.", Count(removed.len() as i64, "rule")));
        Ok(removed)
    }
}

/// Returns one filter for each resource, or `whose` itself if none is given.
fn filters(
    whose: AclFilter,
    resources: &Resources,
    narrow: impl Fn(AclFilter, &ResourcePattern) -> AclFilter,
) -> Vec<AclFilter> {
    let narrowed: Vec<_> = resources.patterns().iter().map(|resource| narrow(whose.clone(), resource)).collect();
    if narrowed.is_empty() { vec![whose] } else { narrowed }
}

fn print(rules: &[Acl], json: bool) -> Result<(), Failure> {
    const FIELDS: [&str; 7] = ["principal", "permission", "operation", "resource", "name", "pattern", "host"];
    const HEADER: [&str; 7] = ["PRINCIPAL", "PERMISSION", "OPERATION", "RESOURCE", "NAME", "PATTERN", "HOST"];
    let rows = rules.iter().map(|Acl { principal, permission, operation, resource, host, .. }| {
        let pattern = if resource.prefixed { "prefixed" } else { "literal" };
        let permission = permission.to_string();
        let operation = operation.to_string();
        let kind = resource.kind.to_string();
        [principal.clone(), permission, operation, kind, resource.name.clone(), pattern.to_owned(), host.clone()]
    });
    let entries = rows.clone().map(|row| FIELDS.into_iter().zip(row).collect::<serde_json::Value>());
    show(json, &Vec::from_iter(entries), |_| table(HEADER, rows))
}
