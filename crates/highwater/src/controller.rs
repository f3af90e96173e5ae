//! `highwater controller`: the voters of the controller quorum.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Subcommand;
use highwater_client::Admin;
use highwater_client::admin::{QuorumDescription, Voter};
use highwater_metadata::display::List;
use highwater_node::quorum_tools::{self, StoreSummary};
use highwater_node::{Config, Sources};
use serde::Serialize;
use serde_json::json;

use crate::failure::Failure;
use crate::health::silent_voters;
use crate::options::Actions;
use crate::output::{cell, remark, show, table};
use crate::server;

const EXAMPLES: &str = "Examples:
  highwater controller list
  highwater controller add 4 controller-4:9093
  highwater controller remove 1";

const RISKS: &str = "\
Every change that the lost voters committed and this store lacks is undone: topics, leaders, settings, users and rules.
A broker that has applied such a change stops, changes nothing, and says how to go on.
The lost voters must stay stopped until this one runs, or a majority of them would go on as a second cluster.";

/// List, add and remove the controllers that vote
#[derive(Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Action {
    /// Show the voters, and the nodes that follow them
    #[command(after_help = "Example:\n  highwater controller list --json")]
    List,
    /// Make a running controller a voter, once it has caught up
    #[command(after_help = "Example:\n  highwater controller add 4 controller-4:9093")]
    Add {
        /// Its node.id
        id: i32,
        /// Its controller listener, as the other nodes reach it
        #[arg(value_name = "HOST:PORT")]
        address: String,
    },
    /// Take a controller out of the voters, whether it runs or not
    #[command(after_help = "Example:\n  highwater controller remove 1")]
    Remove {
        /// Its node.id
        id: i32,
    },
    /// Make a stopped controller the only voter, after a majority is gone for good
    #[command(after_help = "Example:\n  highwater controller recover server.properties --accept-data-loss")]
    Recover {
        /// Its configuration, as for `highwater server`
        file: Option<PathBuf>,
        /// Set a setting; may be repeated
        #[arg(long = "override", value_name = "NAME=VALUE")]
        overrides: Vec<String>,
        /// Do it. Without this, the command only shows what the store holds and what may be lost
        #[arg(long)]
        accept_data_loss: bool,
    },
}

#[derive(Serialize)]
struct Member<'a> {
    id: i32,
    role: &'static str,
    address: Option<&'a str>,
    directory_id: Option<&'a str>,
    /// The number of committed entries that it lacks.
    lag: Option<i64>,
}

pub async fn run(Actions { action, options }: Actions<Action>) -> Result<ExitCode, Failure> {
    let json = options.json;
    match action {
        Action::List => show(json, &members(&options.admin()?.describe_quorum().await?), |members| {
            let rows = members.iter().map(|it| {
                [it.id.to_string(), it.role.to_owned(), cell(it.address), cell(it.lag), cell(it.directory_id)]
            });
            table(["NODE", "ROLE", "ADDRESS", "LAG", "DIRECTORY"], rows)
        }),
        Action::Add { id, address } => {
            let admin = options.admin()?;
            admin.add_controller(id, &address, None).await?;
            show_change(&admin, json, "Added", id).await
        }
        Action::Remove { id } => {
            let admin = options.admin()?;
            admin.remove_controller(id, None).await?;
            show_change(&admin, json, "Removed", id).await
        }
        Action::Recover { file, overrides, accept_data_loss } => {
            recover(&load_config(file, overrides)?, accept_data_loss, json).await
        }
    }?;
    Ok(ExitCode::SUCCESS)
}

/// Reads a node's configuration as `highwater server` does.
pub fn load_config(file: Option<PathBuf>, overrides: Vec<String>) -> Result<Config, Failure> {
    Config::load(&Sources { file, environment: server::environment(), overrides }).map_err(refused)
}

pub fn refused(error: impl ToString) -> Failure {
    Failure::Refused(error.to_string())
}

fn members<'a>(quorum: &'a QuorumDescription) -> Vec<Member<'a>> {
    let member = |node: &'a Voter, role| Member {
        id: node.id,
        role,
        address: node.address.as_deref(),
        directory_id: node.directory_id.as_deref(),
        lag: node.log_end.filter(|_| role != "observer").map(|end| (quorum.high_watermark - end).max(0)),
    };
    let voters = quorum.voters.iter().map(|voter| match voter.id {
        id if Some(id) == quorum.leader => member(voter, "active"),
        id if silent_voters(quorum).any(|silent| silent == id) => member(voter, "down"),
        _ => member(voter, "voter"),
    });
    voters.chain(quorum.observers.iter().map(|observer| member(observer, "observer"))).collect()
}

async fn show_change(admin: &Admin, json: bool, verb: &str, id: i32) -> Result<(), Failure> {
    let voters = Vec::from_iter(admin.describe_quorum().await?.voters.iter().map(|voter| voter.id));
    show(json, &json!({ "controller": id, "voters": voters }), |_| {
        format!("{verb} controller {id}. The voters are {}.", List(&voters))
    })?;
    if voters.len() == 2 {
        remark("Two voters stop deciding when either is down. Three tolerate the loss of one.");
    }
    remark("List the current voters in each node's configuration, which it needs if it starts on an empty disk.");
    Ok(())
}

async fn recover(config: &Config, apply: bool, json: bool) -> Result<(), Failure> {
    let id = config.node_id();
    let StoreSummary { voters, term, position } = quorum_tools::recover(config, apply).await.map_err(refused)?;
    let result =
        json!({ "controller": id, "voters": voters, "term": term, "last_entry": position, "recovered": apply });
    show(json, &result, |_| {
        let found = format!("Its log ended at entry {} of term {term}, with the voters {}.", position.0, List(&voters));
        if apply {
            format!(
                "Controller {id} is now the only voter. {found}\n{RISKS}\nStart it, and add voters with `highwater controller add`."
            )
        } else {
            format!(
                "Controller {id} is unchanged. {found}\nOf several stores, recover the one with the highest term, and then the \
                 highest entry.\n{RISKS}\nTo make it the only voter, add --accept-data-loss."
            )
        }
    })
}
