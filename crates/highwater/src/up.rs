//! `highwater up`: a local cluster of real processes, for as long as the command runs.

use std::fmt::Write as _;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use highwater_lab::Cluster;
use highwater_lab::internal::{BoundPort, Server};

use crate::local::{Error, Shape, Signals, print_line};

const DEFAULT_PORT: u16 = 9092;
const DEFAULT_LAB_PORT: u16 = 9080;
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
    #[command(flatten)]
    shape: Shape,
    /// Where the nodes' data, configurations and logs are kept between runs
    #[arg(long, value_name = "PATH", default_value = "highwater-data")]
    data_dir: PathBuf,
    /// The first broker's port, which the others follow; 0 picks free ones
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// The port of the live page and the fault API; 0 picks a free one [default: 9080 if --port is 9092, or else 0]
    #[arg(long, value_name = "PORT")]
    lab_port: Option<u16>,
}

pub async fn run(arguments: Arguments) -> Result<ExitCode, Error> {
    let mut signals = Signals::new()?;
    let mut builder = Cluster::builder().directory(&arguments.data_dir);
    if arguments.port != 0 {
        builder = builder.first_port(arguments.port);
    }
    let builder = arguments.shape.apply(builder)?;
    let bound_port = bind_lab_port(&arguments)?;
    let cluster = tokio::select! {
        started = builder.start() => started?,
        () = signals.next() => return Ok(ExitCode::FAILURE),
    };
    // `cargo run` leaves the program outside the PATH, so the hints name it as it was called.
    let command = std::env::args_os().next().map_or("highwater".into(), PathBuf::from).display().to_string();
    let server = Server::start(cluster, bound_port)?;
    let is_default = server.address() == format!("localhost:{DEFAULT_LAB_PORT}");
    let lab = if is_default { String::new() } else { format!(" --lab {}", server.address()) };
    print_line(&welcome(&server, &command, &lab, &arguments));

    loop {
        tokio::select! {
            exit = server.cluster().exited() => {
                print_line(&format!("{exit}\nTo start it again: {command} fault start {}{lab}", exit.node()));
            }
            () = signals.next() => break,
        }
    }
    print_line("Stopping. Press Ctrl-C again to kill the nodes.");
    tokio::select! {
        stopped = server.shutdown() => stopped?,
        () = signals.next() => return Ok(ExitCode::FAILURE),
    }
    print_line(&format!("Stopped. The data stays in {}.", arguments.data_dir.display()));
    Ok(ExitCode::SUCCESS)
}

/// Binds the lab's port. A port that is in use is an error only if the user asked for that port.
fn bind_lab_port(arguments: &Arguments) -> Result<BoundPort, Error> {
    let usual = || (arguments.port == DEFAULT_PORT).then(|| BoundPort::open(DEFAULT_LAB_PORT).ok()).flatten();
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

fn welcome(server: &Server, command: &str, lab: &str, arguments: &Arguments) -> String {
    let cluster = server.cluster();
    let page = server.address();
    let mut text = format!("{:<6}{:<12}{:<18}{:<9}{}\n", "NODE", "ROLE", "ADDRESS", "PID", "HTTP");
    for node in cluster.nodes() {
        let pid = node.pid().map_or_else(|| "-".to_owned(), |pid| pid.to_string());
        let id = node.id();
        let role = node.role();
        let address = node.address();
        let http = node.http_address();
        let _ = writeln!(text, "{id:<6}{role:<12}{address:<18}{pid:<9}http://{http}/metrics");
    }
    let servers = cluster.bootstrap_servers();
    let flag = if arguments.port == DEFAULT_PORT { String::new() } else { format!(" -b {servers}") };
    let directory = arguments.data_dir.display();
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
