//! `highwater user`: the SCRAM users that the cluster stores.

use std::process::ExitCode;

use clap::Subcommand;
use highwater_client::{ErrorCode, Mechanism};
use highwater_metadata::display::Text;
use serde_json::json;

use crate::failure::{Failure, happened};
use crate::options::{Actions, password, short_name};
use crate::output::{cell, show, table};

const EXAMPLES: &str = "Examples:
  highwater user set alice
  highwater user set billing < password.txt
  highwater user list";

/// Add, list and remove the users that log in with SCRAM
#[derive(Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Action {
    /// Add a user or change its password, which is typed or comes from standard input
    #[command(visible_alias = "add", after_help = EXAMPLES)]
    Set {
        #[arg(value_parser = short_name)]
        name: String,
        /// Only SCRAM-SHA-256 or only SCRAM-SHA-512 [default: both]
        #[arg(long, value_name = "NAME", value_parser = scram_mechanism)]
        mechanism: Option<Mechanism>,
    },
    /// List the users
    #[command(after_help = "Example:\n  highwater user list --json")]
    List,
    /// Remove a user. Its access rules stay
    #[command(alias = "delete", after_help = "Example:\n  highwater user remove alice --if-exists")]
    Remove {
        #[arg(value_parser = short_name)]
        name: String,
        /// Succeed if there is no such user
        #[arg(long)]
        if_exists: bool,
    },
}

fn scram_mechanism(text: &str) -> Result<Mechanism, &'static str> {
    let mechanism = text.parse().ok().filter(|mechanism| Mechanism::SCRAM.contains(mechanism));
    mechanism.ok_or("expected SCRAM-SHA-256 or SCRAM-SHA-512")
}

pub async fn run(Actions { action, options }: Actions<Action>) -> Result<ExitCode, Failure> {
    let admin = options.admin()?;
    let json = options.json;
    let names = |mechanisms: &[Mechanism]| mechanisms.iter().map(ToString::to_string).collect::<Vec<_>>();
    match action {
        Action::Set { name, mechanism } => {
            let mechanisms = mechanism.as_ref().map_or(Mechanism::SCRAM, std::slice::from_ref);
            admin.set_user(&name, &password::new_from_input()?, mechanisms).await?;
            show(json, &json!({ "user": name, "mechanisms": names(mechanisms) }), |_| {
                format!("Set the password of {} for {}.", Text(&name), names(mechanisms).join(" and "))
            })
        }
        Action::List => {
            let users = admin.list_users().await?;
            let entries = users.iter().map(|user| json!({ "user": user.name, "mechanisms": names(&user.mechanisms) }));
            let rows = users.iter().map(|user| [user.name.clone(), cell(&user.mechanisms)]);
            show(json, &Vec::from_iter(entries), |_| table(["USER", "MECHANISMS"], rows))
        }
        Action::Remove { name, if_exists } => {
            let removed = happened(admin.delete_user(&name).await, if_exists.then_some(ErrorCode::RESOURCE_NOT_FOUND))?;
            show(json, &json!({ "user": name, "removed": removed }), |_| {
                let name = Text(&name);
                if removed { format!("Removed user {name}.") } else { format!("User {name} does not exist.") }
            })
        }
    }?;
    Ok(ExitCode::SUCCESS)
}
