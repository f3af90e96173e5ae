//! The `highwater` command. It parses arguments and prints; each subcommand has a file of its own.

mod log;
mod server;
mod up;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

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
}

fn main() -> ExitCode {
    match Cli::parse().command {
        Command::Up(arguments) => block_on(up::run(arguments)),
        Command::Log(command) => finish(log::run(command)),
        Command::Server(arguments) => finish(server::run(arguments)),
    }
}

/// Runs a command that needs a runtime.
fn block_on<E: Display>(command: impl Future<Output = Result<ExitCode, E>>) -> ExitCode {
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

/// Turns a command's failure into one line and exit code 1.
fn finish<E: Display>(outcome: Result<ExitCode, E>) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        // With standard error closed, the exit code is all that is left to tell.
        let _ = writeln!(io::stderr(), "error: {error}");
        ExitCode::FAILURE
    })
}
