//! `highwater up`: a local cluster of real processes, for as long as the command runs.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use highwater_lab::{Cluster, Role};
use highwater_node::{Config, ConfigError, Sources};
use tokio::signal::unix::{Signal, SignalKind, signal};

const EXAMPLES: &str = "\
Topics get 3 replicas and min.insync.replicas=2, or as many as there are brokers, and replica.lag.time.max.ms is 5000.

Examples:
  highwater up
  highwater up --brokers 5 --port 19092 --data-dir /tmp/five
  highwater up --override unclean.leader.election.enable=true";

/// Start a local cluster of real processes, until Ctrl-C
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// How many brokers to start
    #[arg(long, value_name = "N", default_value_t = 3)]
    brokers: usize,
    /// How many controllers to start
    #[arg(long, value_name = "N", default_value_t = 3)]
    controllers: usize,
    /// Where the nodes' data, configurations and logs are kept between runs
    #[arg(long, value_name = "PATH", default_value = "highwater-data")]
    data_dir: PathBuf,
    /// The first broker's port, which the others follow; 0 picks free ones
    #[arg(long, default_value_t = 9092)]
    port: u16,
    /// Set a setting on every node; may be repeated
    #[arg(long = "override", value_name = "NAME=VALUE")]
    overrides: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Lab(#[from] highwater_lab::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub async fn run(arguments: Arguments) -> Result<ExitCode, Error> {
    let mut signals = Signals::new()?;
    // The nodes would say the same, but each in its own log.
    crate::server::print_notes(&Config::load(&Sources {
        overrides: arguments.overrides.clone(),
        ..Sources::default()
    })?)?;
    let program = std::env::current_exe()?;
    let mut builder = Cluster::builder()
        .program(&program)
        .brokers(arguments.brokers)
        .controllers(arguments.controllers)
        .directory(&arguments.data_dir);
    if arguments.port != 0 {
        builder = builder.first_port(arguments.port);
    }
    for (name, value) in arguments.overrides.iter().filter_map(|text| text.split_once('=')) {
        builder = builder.setting(name, value);
    }
    let cluster = tokio::select! {
        started = builder.start() => started?,
        () = signals.next() => return Ok(ExitCode::FAILURE),
    };
    // `cargo run` leaves the program outside the PATH, so the hints name it as it was called.
    let command = std::env::args_os().next().map_or(program, PathBuf::from).display().to_string();
    say(&welcome(&cluster, &command, &arguments));

    loop {
        tokio::select! {
            exit = cluster.exited() => {
                let config = cluster.node(exit.node())?.config_file();
                say(&format!("{exit}\nTo start it again: {command} server {}", quoted(&config.to_string_lossy())));
            }
            () = signals.next() => break,
        }
    }
    say("Stopping. Press Ctrl-C again to kill the nodes.");
    tokio::select! {
        stopped = cluster.shutdown() => stopped?,
        () = signals.next() => return Ok(ExitCode::FAILURE),
    }
    say(&format!("Stopped. The data stays in {}.", arguments.data_dir.display()));
    Ok(ExitCode::SUCCESS)
}

fn welcome(cluster: &Cluster, command: &str, arguments: &Arguments) -> String {
    let mut text = format!("{:<6}{:<12}{:<18}{:<9}{}\n", "NODE", "ROLE", "ADDRESS", "PID", "HTTP");
    for node in cluster.nodes() {
        let pid = node.pid().map_or_else(|| "-".to_owned(), |pid| pid.to_string());
        let (id, role, address, http) = (node.id(), node.role(), node.address(), node.http_address());
        let _ = writeln!(text, "{id:<6}{role:<12}{address:<18}{pid:<9}http://{http}/metrics");
    }
    let mut brokers = cluster.nodes().iter().filter(|node| node.role() == Role::Broker);
    let victim = brokers.next().and_then(|node| node.pid()).unwrap_or_default();
    let servers = cluster.bootstrap_servers();
    let flag = if arguments.port == 9092 { String::new() } else { format!(" -b {servers}") };
    let directory = arguments.data_dir.display();
    let _ = write!(
        text,
        "\nThe cluster is ready at {servers}\n\
         Each node's data and log are under {directory}.\n\n\
         In another terminal, try:\n  \
           {command} topic create orders --partitions 3{flag}\n  \
           echo hello | {command} produce orders{flag}\n  \
           {command} consume orders --from-beginning --exit{flag}\n  \
           kill -9 {victim}\n  \
           {command} events -b {servers}\n\n\
         Ctrl-C stops the cluster."
    );
    text
}

/// `text` as one word of a shell command.
fn quoted(text: &str) -> String {
    let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || "/._-".contains(letter));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// The cluster must go on, and later stop in order, when nobody reads the output any more.
fn say(text: &str) {
    let _ = writeln!(io::stdout(), "{text}");
}

/// Ctrl-C, `kill`, and the closing of the terminal.
struct Signals([Signal; 3]);

impl Signals {
    fn new() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, signal(SignalKind::hangup())?]))
    }

    async fn next(&mut self) {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    }
}
