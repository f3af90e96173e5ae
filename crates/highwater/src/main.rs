//! The `highwater` command. It parses arguments and prints; each subcommand has a file of its own.

mod acl;
mod alias;
mod broker;
mod chaos;
mod check;
mod cluster;
mod completions;
mod config;
mod consume;
mod controller;
mod events;
mod explain;
mod failure;
mod fault;
mod group;
mod health;
mod lines;
mod local;
mod log;
mod moves;
mod narrator;
mod options;
mod output;
mod perf;
mod produce;
mod quota;
mod reach;
mod record_json;
mod record_options;
mod relay;
mod scenario;
mod server;
mod signals;
mod topic;
mod transaction;
mod up;
mod user;
mod verdict;
mod wait;
mod what_if;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::failure::CommandError;
use self::options::Actions;

/// The argument parser ends with the same code.
const USAGE_EXIT_CODE: u8 = 2;

/// A replicated log cluster that speaks the Kafka protocol.
#[derive(Parser)]
#[command(name = "highwater", version, after_help = "To begin, start a local cluster: highwater up")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Up(up::Arguments),
    Server(server::Arguments),
    #[command(subcommand)]
    Log(log::Command),
    Topic(Actions<topic::Action>),
    Produce(produce::Arguments),
    Consume(consume::Arguments),
    Group(Actions<group::Action>),
    Transaction(Actions<transaction::Action>),
    Cluster(Actions<cluster::Action>),
    Config(Actions<config::Action>),
    Broker(Actions<broker::Action>),
    Controller(Actions<controller::Action>),
    User(Actions<user::Action>),
    Acl(Actions<acl::Action>),
    Quota(Actions<quota::Action>),
    Explain(explain::Arguments),
    WhatIf(what_if::Arguments),
    Events(events::Arguments),
    Wait(Actions<wait::Condition>),
    Perf(Actions<perf::Action>),
    Completions(completions::Arguments),
    Fault(fault::Arguments),
    Verdict(verdict::Arguments),
    Chaos(chaos::Arguments),
    Check(check::Arguments),
    #[command(subcommand)]
    Scenario(scenario::Command),
    #[command(hide = true)]
    Relay(relay::Arguments),
    /// The image runs this in place of Kafka's tools.
    #[command(hide = true)]
    Alias(alias::Arguments),
    /// The packages get their man pages from this.
    #[command(hide = true)]
    Man {
        folder: std::path::PathBuf,
    },
    /// A starting node runs this on its controller's log.
    #[command(name = highwater_node::TRIAL_READ_COMMAND, hide = true)]
    TrialRead {
        path: std::path::PathBuf,
    },
    /// `check` runs the user's service under this.
    #[command(name = highwater_lab::internal::SUPERVISE_COMMAND, hide = true)]
    Supervise {
        command: Vec<std::ffi::OsString>,
    },
    /// `up` runs this beside a throw-away cluster.
    #[command(name = up::CLEANER_COMMAND, hide = true)]
    Cleaner,
}

fn main() -> ExitCode {
    match Cli::parse().command {
        Command::Up(arguments) => block_on(up::run(arguments)),
        Command::Log(command) => finish(log::run(command)),
        Command::Server(arguments) => finish(server::run(arguments)),
        Command::Topic(arguments) => block_on(topic::run(arguments)),
        Command::Produce(arguments) => block_on(produce::run(arguments)),
        Command::Consume(arguments) => block_on(consume::run(arguments)),
        Command::Group(arguments) => block_on(group::run(arguments)),
        Command::Transaction(arguments) => block_on(transaction::run(arguments)),
        Command::Cluster(arguments) => block_on(cluster::run(arguments)),
        Command::Config(arguments) => block_on(config::run(arguments)),
        Command::Broker(arguments) => block_on(broker::run(arguments)),
        Command::Controller(arguments) => block_on(controller::run(arguments)),
        Command::User(arguments) => block_on(user::run(arguments)),
        Command::Acl(arguments) => block_on(acl::run(arguments)),
        Command::Quota(arguments) => block_on(quota::run(arguments)),
        Command::Explain(arguments) => block_on(explain::run(arguments)),
        Command::WhatIf(arguments) => block_on(what_if::run(arguments)),
        Command::Events(arguments) => block_on(events::run(arguments)),
        Command::Wait(arguments) => block_on(wait::run(arguments)),
        Command::Perf(arguments) => block_on(perf::run(arguments)),
        Command::Completions(arguments) => finish(completions::run(arguments, Cli::command())),
        Command::Man { folder } => finish(clap_mangen::generate_to(Cli::command(), folder).map(|()| ExitCode::SUCCESS)),
        Command::Fault(arguments) => block_on(fault::run(arguments)),
        Command::Verdict(arguments) => block_on(verdict::run(arguments)),
        Command::Scenario(command) => block_on(scenario::run(command)),
        Command::Chaos(arguments) => block_on(chaos::run(arguments)),
        Command::Relay(arguments) => finish(relay::run(arguments)),
        Command::Alias(arguments) => block_on(alias::run(arguments)),
        Command::Check(arguments) => block_on(check::run(arguments)),
        Command::Supervise { command } => block_on(highwater_lab::internal::supervise(&command)),
        Command::TrialRead { path } => highwater_node::run_trial_read(&path),
        Command::Cleaner => block_on(up::run_cleaner()),
    }
}

/// Runs a command that needs a runtime.
fn block_on<E: CommandError>(command: impl Future<Output = Result<ExitCode, E>>) -> ExitCode {
    match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => {
            let code = finish(runtime.block_on(command));
            // A read of standard input may still be under way, and never end.
            runtime.shutdown_background();
            code
        }
        Err(error) => finish(Err(error)),
    }
}

/// Turns a command's failure into one line, and an exit code of 1 or 2.
fn finish<E: CommandError>(outcome: Result<ExitCode, E>) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        // With standard error closed, the exit code is all that is left to tell.
        let _ = writeln!(io::stderr(), "error: {error}");
        if error.is_usage() { ExitCode::from(USAGE_EXIT_CODE) } else { ExitCode::FAILURE }
    })
}
