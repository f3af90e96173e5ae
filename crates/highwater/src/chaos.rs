//! `highwater chaos`: random faults on a new cluster, and a verdict.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io};

use clap::builder::PossibleValuesParser;
use highwater_lab::internal::{Chaos, KINDS, parse_duration};
use highwater_lab::{Acks, Cluster};
use tokio::process::Child;
use tokio::time::sleep;

use crate::local::{Error, Shape, Signals, cannot_run, exit_code, print_line, user_command};

const EXAMPLES: &str = "\
A checker writes and reads the topic `chaos` throughout. The exit code is 0 only if its verdict is clean.

COMMAND finds the cluster in $BOOTSTRAP_SERVERS. The faults end when it does, or after --duration; if it fails, its exit
code is passed on.

Examples:
  highwater chaos --seed 7 --duration 60s
  highwater chaos --acks 1 --faults isolate      # see the checker fail
  highwater chaos --duration 5m -- python my_test.py";

/// Consumers do not read from followers, so only a scrub finds a follower's corruption.
const SCRUB_INTERVAL_MS: u32 = 5000;

/// Run random faults on a new cluster, and check that nothing acknowledged is lost
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Fixes the sequence of faults [default: from the clock]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// For how long to apply faults
    #[arg(long, default_value = "60s", value_parser = parse_duration)]
    duration: Duration,
    /// The kinds of fault to draw from [default: all]
    #[arg(long, value_name = "KIND,...", value_delimiter = ',', value_parser = PossibleValuesParser::new(KINDS))]
    faults: Vec<String>,
    /// The checker's acks
    #[arg(long, default_value = "all", value_parser = ["1", "all"])]
    acks: String,
    /// The checker's records a second
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    rate: u32,
    /// The partitions of the checker's topic
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(i32).range(1..))]
    partitions: i32,
    #[command(flatten)]
    shape: Shape,
    /// A new or empty directory for the nodes' data and logs [default: a temporary one, kept if the verdict is bad]
    #[arg(long, value_name = "PATH")]
    data_dir: Option<PathBuf>,
    /// A program to run against the cluster meanwhile
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub async fn run(arguments: Arguments) -> Result<ExitCode, Error> {
    let mut signals = Signals::new()?;
    let builder = arguments.shape.apply(Cluster::builder().setting("log.scrub.interval.ms", SCRUB_INTERVAL_MS))?;
    let scratch =
        arguments.data_dir.is_none().then(|| tempfile::TempDir::with_prefix("highwater-chaos-")).transpose()?;
    let directory = scratch.as_ref().map(|it| it.path().to_owned()).or(arguments.data_dir.clone()).unwrap_or_default();
    if fs::read_dir(&directory).is_ok_and(|mut entries| entries.next().is_some()) {
        let directory = directory.display();
        return Err(io::Error::other(format!("{directory} is not empty, and chaos wipes disks; choose another")).into());
    }
    let cluster = tokio::select! {
        started = builder.directory(&directory).start() => started?,
        () = signals.next() => return Ok(ExitCode::FAILURE),
    };
    let mut child = start_command(&arguments.command, &cluster)?;
    let judged = tokio::select! {
        judged = judge(&arguments, &cluster, child.as_mut()) => judged,
        () = signals.next() => return Ok(ExitCode::FAILURE),
    };
    if !matches!(judged, Ok(true)) {
        print_line(&format!("The nodes' data and logs are in {}.", directory.display()));
        drop(scratch.map(tempfile::TempDir::keep));
    }
    let is_clean = judged?;
    if let Some(child) = &mut child {
        let status = tokio::select! {
            status = child.wait() => status?,
            () = signals.next() => return Ok(ExitCode::FAILURE),
        };
        print_line(&format!("The command ended with {status}."));
        if !status.success() {
            return Ok(exit_code(status));
        }
    }
    Ok(if is_clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn judge(arguments: &Arguments, cluster: &Cluster, child: Option<&mut Child>) -> Result<bool, Error> {
    let from_clock = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_micros().into();
    let chaos = Chaos {
        seed: arguments.seed.unwrap_or_else(from_clock),
        kinds: if arguments.faults.is_empty() { KINDS.map(str::to_owned).to_vec() } else { arguments.faults.clone() },
        partitions: arguments.partitions,
        acks: if arguments.acks == "1" { Acks::Leader } else { Acks::All },
        rate: arguments.rate,
    };
    print_line(&format!("Seed {}. The cluster is at {}", chaos.seed, cluster.bootstrap_servers()));
    let began = Instant::now();
    let end = async {
        tokio::select! {
            () = sleep(arguments.duration) => {}
            Some(_) = async { Some(child?.wait().await) } => {}
        }
    };
    let mut report = |step: &str| print_line(&format!("{:7.1}s  {step}", began.elapsed().as_secs_f64()));
    let verdict = chaos.run(cluster, Box::pin(end), &mut report).await?;
    print_line(&format!("\n{verdict}"));
    Ok(verdict.is_clean())
}

fn start_command(words: &[OsString], cluster: &Cluster) -> io::Result<Option<Child>> {
    let started = (!words.is_empty()).then(|| user_command(words, cluster).spawn());
    started.transpose().map_err(|error| cannot_run(words, error))
}
