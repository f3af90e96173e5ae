//! The options and helpers of the commands that start a local cluster.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use highwater_lab::internal::check_shape;
use highwater_lab::{Builder, Cluster};
use highwater_node::{Config, ConfigError, Sources};
use tokio::process::Command;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::failure::CommandError;

/// The variables that give a command the cluster's address. This program's own commands read the second.
const ADDRESS_VARIABLES: [&str; 2] = ["BOOTSTRAP_SERVERS", "HIGHWATER_BOOTSTRAP_SERVER"];

#[derive(clap::Args)]
pub struct Shape {
    /// How many brokers to start
    #[arg(long, value_name = "N", default_value_t = 3)]
    brokers: usize,
    /// How many controllers to start
    #[arg(long, value_name = "N", default_value_t = 3)]
    controllers: usize,
    /// Put the brokers in these racks, in turn; a consumer with client.rack then reads from a replica in its own
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    racks: Vec<String>,
    /// Set a setting on every node; may be repeated
    #[arg(long = "override", value_name = "NAME=VALUE")]
    overrides: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The arguments describe a cluster that cannot be.
    #[error(transparent)]
    Shape(highwater_lab::Error),
    #[error(transparent)]
    Lab(#[from] highwater_lab::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Ctrl-C, `kill`, and the closing of the terminal.
pub struct Signals([Signal; 3]);

impl Shape {
    /// Applies the options to `builder`. The overrides replace its settings.
    pub fn apply(&self, builder: Builder) -> Result<Builder, Error> {
        // The nodes would say the same, but each in its own log.
        let sources = Sources { overrides: self.overrides.clone(), ..Sources::default() };
        crate::server::print_notes(&Config::load(&sources)?)?;
        let builder = builder.program(std::env::current_exe()?);
        let builder = builder.brokers(self.brokers).controllers(self.controllers);
        let builder = builder.racks(self.racks.iter().map(|name| name.trim()));
        let settings = self.overrides.iter().filter_map(|text| text.split_once('='));
        let builder = settings.fold(builder, |builder, (name, value)| builder.setting(name, value));
        check_shape(&builder).map_err(Error::Shape)?;
        Ok(builder)
    }
}

impl CommandError for Error {
    fn is_usage(&self) -> bool {
        // Arguments are the only source of a local cluster's settings.
        matches!(self, Self::Config(_) | Self::Shape(_))
    }
}

impl Signals {
    pub fn new() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, signal(SignalKind::hangup())?]))
    }

    pub async fn next(&mut self) {
        self.next_signal().await;
    }

    pub async fn next_signal(&mut self) -> rustix::process::Signal {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => rustix::process::Signal::INT,
            _ = terminate.recv() => rustix::process::Signal::TERM,
            _ = hangup.recv() => rustix::process::Signal::HUP,
        }
    }
}

/// Prepares a user's program to run against the cluster. `words` are the program and its arguments.
pub fn user_command(words: &[OsString], cluster: &Cluster) -> Command {
    let mut command = Command::new(&words[0]);
    command
        .args(&words[1..])
        .envs(ADDRESS_VARIABLES.map(|name| (name, cluster.bootstrap_servers())))
        .kill_on_drop(true);
    command
}

pub fn cannot_run(words: &[OsString], error: io::Error) -> io::Error {
    io::Error::other(format!("cannot run {}: {error}", words[0].display()))
}

/// Returns the exit code as a shell reports it.
pub fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

/// Prints text and ignores errors. A cluster must keep running, and later stop cleanly, when nobody reads the output.
pub fn print_line(text: &str) {
    let _ = writeln!(io::stdout(), "{text}");
}
