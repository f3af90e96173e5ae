//! `highwater up`: a local cluster of real processes, for as long as the command runs.

mod cleaner;
mod command;

use std::ffi::OsString;
use std::fmt::Write as _;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use highwater_lab::Cluster;
use highwater_lab::internal::{BoundPort, Server};
use serde_json::json;

use self::cleaner::Cleaner;
pub use self::cleaner::{CLEANER_COMMAND, run_cleaner};
use crate::local::{Error, Shape, Signals, print_line};
use crate::output::remark;

const DEFAULT_PORT: u16 = 9092;
const DEFAULT_LAB_PORT: u16 = 9080;
const DEFAULT_DATA_DIR: &str = "highwater-data";
const EXAMPLES: &str = "\
Topics get 3 replicas and min.insync.replicas=2, or as many as there are brokers, and replica.lag.time.max.ms is 5000.

With COMMAND, or with --port 0 and --json, the data is in a temporary directory that is deleted at the end, so several
clusters can run side by side. COMMAND finds its cluster in $BOOTSTRAP_SERVERS and $HIGHWATER_LAB, and its exit code is
passed on.

Examples:
  highwater up
  highwater up --brokers 5 --port 19092 --data-dir /tmp/five
  highwater up --racks a,b,c
  highwater up --override unclean.leader.election.enable=true
  highwater up --port 0 --lab-port 0 --json
  highwater up -- npm test";

/// Start a local cluster of real processes, until Ctrl-C or the end of a command
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    shape: Shape,
    /// Where the nodes' data, configurations and logs are kept between runs [default: highwater-data, or see below]
    #[arg(long, value_name = "PATH")]
    data_dir: Option<PathBuf>,
    /// The first broker's port, which the others follow; 0 picks free ones [default: 9092, or 0 with COMMAND]
    #[arg(long)]
    port: Option<u16>,
    /// The port of the live page and the fault API; 0 picks a free one [default: 9080 if --port is 9092, or else 0]
    #[arg(long, value_name = "PORT")]
    lab_port: Option<u16>,
    /// Print only one line when the cluster is ready: an object with bootstrap_servers, lab and data_dir
    #[arg(long)]
    json: bool,
    /// Stop when standard input ends. With this, the cluster cannot outlive a parent that holds the pipe.
    #[arg(long, conflicts_with = "command")]
    exit_with_stdin: bool,
    /// A program to run once the cluster is ready; the cluster ends with it
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Arguments {
    fn port(&self) -> u16 {
        self.port.unwrap_or(if self.command.is_empty() { DEFAULT_PORT } else { 0 })
    }

    /// Returns the directory whose data outlives the cluster, if there is one.
    fn kept_directory(&self) -> Option<&Path> {
        let is_for_a_test = !self.command.is_empty() || (self.json && self.port() == 0);
        self.data_dir.as_deref().or((!is_for_a_test).then_some(Path::new(DEFAULT_DATA_DIR)))
    }
}

pub async fn run(arguments: Arguments) -> Result<ExitCode, Error> {
    let mut signals = Signals::new()?;
    let mut builder = Cluster::builder();
    if arguments.port() != 0 {
        builder = builder.first_port(arguments.port());
    }
    let builder = arguments.shape.apply(builder)?;
    let kept = arguments.kept_directory();
    // This is dropped after the cluster, so the nodes are gone before their directory is.
    let cleaner = (kept.is_none() || !arguments.command.is_empty()).then(Cleaner::start).transpose()?;
    let directory = kept.or(cleaner.as_ref().map(Cleaner::directory)).expect("a cleaner is started if none is kept");
    let bound_port = bind_lab_port(&arguments)?;
    let cluster = tokio::select! {
        started = builder.directory(directory).start() => started?,
        () = signals.next() => return Ok(ExitCode::FAILURE),
    };
    let server = Server::start(cluster, bound_port)?;
    if arguments.json {
        print_line(&ready_line(&server));
    }

    let code = match &cleaner {
        Some(cleaner) if !arguments.command.is_empty() => {
            command::run(&arguments.command, &server, cleaner, &mut signals).await?
        }
        _ => {
            serve_until_stopped(&server, &arguments, directory, &mut signals).await;
            ExitCode::SUCCESS
        }
    };
    // Data that is about to be deleted needs no clean stop.
    let Some(kept) = kept else { return Ok(code) };
    let is_quiet = arguments.json || !arguments.command.is_empty();
    if !is_quiet {
        print_line("Stopping. Press Ctrl-C again to kill the nodes.");
    }
    tokio::select! {
        stopped = server.shutdown() => stopped?,
        () = signals.next() => return Ok(ExitCode::FAILURE),
    }
    if !is_quiet {
        print_line(&format!("Stopped. The data stays in {}.", kept.display()));
    }
    Ok(code)
}

/// Reports each node that dies, until a signal or the end of standard input stops the cluster.
async fn serve_until_stopped(server: &Server, arguments: &Arguments, directory: &Path, signals: &mut Signals) {
    // `cargo run` leaves the program outside the PATH, so the hints name it as it was called.
    let command = std::env::args_os().next().map_or("highwater".into(), PathBuf::from).display().to_string();
    let is_default = server.address() == format!("localhost:{DEFAULT_LAB_PORT}");
    let lab = if is_default { String::new() } else { format!(" --lab {}", server.address()) };
    if !arguments.json {
        print_line(&welcome(server, &command, &lab, arguments.port(), directory));
    }
    let mut input = tokio::io::stdin();
    let mut discarded = tokio::io::sink();
    loop {
        tokio::select! {
            exit = server.cluster().exited() => match arguments.json {
                true => remark(exit),
                false => print_line(&format!("{exit}\nTo start it again: {command} fault start {}{lab}", exit.node())),
            },
            _ = tokio::io::copy(&mut input, &mut discarded), if arguments.exit_with_stdin => return,
            () = signals.next() => return,
        }
    }
}

fn ready_line(server: &Server) -> String {
    let cluster = server.cluster();
    let directory = cluster.directory().to_string_lossy();
    json!({ "bootstrap_servers": cluster.bootstrap_servers(), "lab": server.address(), "data_dir": directory })
        .to_string()
}

/// Binds the lab's port. A port that is in use is an error only if the user asked for that port.
fn bind_lab_port(arguments: &Arguments) -> Result<BoundPort, Error> {
    let usual = || (arguments.port() == DEFAULT_PORT).then(|| BoundPort::open(DEFAULT_LAB_PORT).ok()).flatten();
    match arguments.lab_port {
        Some(port) => BoundPort::open(port).map_err(|error| match error {
            highwater_lab::Error::PortInUse(_) => {
                io::Error::other(format!("the port {port} is in use; choose another --lab-port")).into()
            }
            other => other.into(),
        }),
        None => Ok(usual().map_or_else(|| BoundPort::open(0), Ok)?),
    }
}

fn welcome(server: &Server, command: &str, lab: &str, port: u16, directory: &Path) -> String {
    let cluster = server.cluster();
    let page = server.address();
    let longest_rack = cluster.nodes().iter().filter_map(|node| Some(node.rack()?.chars().count())).max();
    let rack_cell = |name: &str| longest_rack.map_or(String::new(), |width| format!("{name:<0$}  ", width.max(4)));
    let mut text = format!("{:<6}{:<12}{}{:<18}{:<9}{}\n", "NODE", "ROLE", rack_cell("RACK"), "ADDRESS", "PID", "HTTP");
    for node in cluster.nodes() {
        let pid = node.pid().map_or_else(|| "-".to_owned(), |pid| pid.to_string());
        let id = node.id();
        let role = node.role();
        let address = node.address();
        let http = node.http_address();
        let rack = rack_cell(node.rack().unwrap_or("-"));
        let _ = writeln!(text, "{id:<6}{role:<12}{rack}{address:<18}{pid:<9}http://{http}/metrics");
    }
    let servers = cluster.bootstrap_servers();
    let flag = if port == DEFAULT_PORT { String::new() } else { format!(" -b {servers}") };
    let directory = directory.display();
    let _ = write!(
        text,
        "\nThe cluster is ready at {servers}\n\
         Watch it and break it at http://{page}\n\
         Each node's data and log are under {directory}.\n\n\
         In another terminal, try:\n  \
           {command} topic create orders --partitions 3{flag}\n  \
           echo hello | {command} produce orders{flag}\n  \
           {command} consume orders --from-beginning --exit{flag}\n  \
           {command} fault kill leader:orders/0{lab}\n  \
           {command} events -b {servers}\n\n\
         Ctrl-C stops the cluster."
    );
    text
}
