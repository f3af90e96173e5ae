//! `highwater chaos`: random faults on a new cluster, and a verdict.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io};

use clap::builder::PossibleValuesParser;
use highwater_lab::internal::{Chaos, KINDS, Recording, Tone, Workload, parse_duration};
use highwater_lab::{Acks, Cluster, GroupProtocol, IsolationLevel};
use tokio::process::Child;
use tokio::time::sleep;

use crate::local::{Error, Shape, Signals, cannot_run, exit_code, print_line, user_command};
use crate::record_options::RecordOptions;

const EXAMPLES: &str = "\
A checker writes and reads the topic `chaos` throughout. The exit code is 0 only if its verdict is clean, and no
partition stayed unwritable while a healthy majority could serve it.
With --transactions it writes in transactions, and also copies them to `chaos-copy`, exactly once.

COMMAND finds the cluster in $BOOTSTRAP_SERVERS. The faults end when it does, or after --duration; if it fails, its exit
code is passed on. Otherwise its traffic is judged too, as by `highwater verdict`.

Examples:
  highwater chaos --seed 7 --duration 60s
  highwater chaos --acks 1 --faults isolate      # see the checker fail
  highwater chaos --racks a,b,c                  # also read from followers
  highwater chaos --transactions
  highwater chaos --transactions --isolation read_uncommitted --duration 5s      # see it fail too
  highwater chaos --duration 5m -- python my_test.py";

/// A follower that no consumer reads from finds its corruption only by a scrub.
const SCRUB_INTERVAL_MS: u32 = 5000;
/// The coordinators' logs get small segments, so that they are also rolled and compacted during the faults.
const COORDINATOR_SEGMENTS: [&str; 2] = ["transaction.state.log.segment.bytes", "offsets.topic.segment.bytes"];
const COORDINATOR_SEGMENT_BYTES: u32 = 64 << 10;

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
    /// Check transactions: aborted reads, lost writes, torn transactions, a stuck stable offset, and exactly-once copies
    #[arg(long, conflicts_with = "acks")]
    transactions: bool,
    /// With --transactions: what the checker's readers and its copier read [default: read_committed]
    #[arg(long, value_name = "LEVEL", requires = "transactions", value_parser = ["read_committed", "read_uncommitted"])]
    isolation: Option<String>,
    /// With --transactions: the group.protocol of the copier [default: classic for an even seed, consumer for an odd]
    #[arg(long, value_name = "PROTOCOL", requires = "transactions", value_parser = ["classic", "consumer"])]
    group_protocol: Option<String>,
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
    #[command(flatten)]
    record: RecordOptions,
    /// A program to run against the cluster meanwhile
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub async fn run(arguments: Arguments) -> Result<ExitCode, Error> {
    let mut signals = Signals::new()?;
    let from_clock = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_micros().into();
    let seed = arguments.seed.unwrap_or_else(from_clock);
    let has_entries = |directory: &&PathBuf| fs::read_dir(directory).is_ok_and(|mut entries| entries.next().is_some());
    if let Some(directory) = arguments.data_dir.as_ref().filter(has_entries) {
        let directory = directory.display();
        return Err(io::Error::other(format!("{directory} is not empty, and chaos wipes disks; choose another")).into());
    }
    let recording = arguments.record.start()?;
    let ended = tokio::select! {
        ended = run_on_new_cluster(&arguments, seed, &recording) => Some(ended),
        () = signals.next() => None,
    };
    let (outcome, tone) = match &ended {
        Some(Ok(code)) if *code == ExitCode::SUCCESS => ("clean", Tone::Good),
        Some(Ok(_)) => ("not clean", Tone::Bad),
        Some(Err(_)) => ("failed", Tone::Bad),
        None => ("interrupted", Tone::Warning),
    };
    recording.finish(&format!("Chaos with seed {seed}"), outcome, tone)?;
    ended.unwrap_or(Ok(ExitCode::FAILURE))
}

async fn run_on_new_cluster(arguments: &Arguments, seed: u64, recording: &Recording) -> Result<ExitCode, Error> {
    let mut builder = Cluster::builder().setting("log.scrub.interval.ms", SCRUB_INTERVAL_MS);
    if arguments.transactions {
        if arguments.partitions < 2 {
            let problem = "each transaction spans several partitions, so --partitions must be at least 2";
            return Err(Error::Shape(highwater_lab::Error::Invalid(problem.to_owned())));
        }
        for name in COORDINATOR_SEGMENTS {
            builder = builder.setting(name, COORDINATOR_SEGMENT_BYTES);
        }
        builder = builder.setting("group.initial.rebalance.delay.ms", 0);
    }
    let builder = arguments.shape.apply(builder)?;
    let scratch =
        arguments.data_dir.is_none().then(|| tempfile::TempDir::with_prefix("highwater-chaos-")).transpose()?;
    let directory = scratch.as_ref().map(|it| it.path().to_owned()).or(arguments.data_dir.clone()).unwrap_or_default();
    let cluster = builder.directory(&directory).start().await?;
    recording.watch(&cluster).await;
    recording.begin_chapter(
        "random faults",
        "A checker writes and reads while the faults hit the cluster.",
        None,
        None,
    );
    let mut child = start_command(&arguments.command, &cluster)?;
    let judged = judge(arguments, seed, &cluster, child.as_mut()).await;
    recording.sample().await;
    if !matches!(judged, Ok(true)) {
        print_line(&format!("The nodes' data and logs are in {}.", directory.display()));
        drop(scratch.map(tempfile::TempDir::keep));
    }
    let is_clean = judged?;
    if let Some(child) = &mut child {
        let status = child.wait().await?;
        print_line(&format!("The command ended with {status}."));
        let verdict = cluster.verdict().await;
        print_line(&format!("\nThe command's own traffic:\n{verdict}"));
        if !status.success() {
            return Ok(exit_code(status));
        }
        if is_clean {
            return Ok(crate::verdict::exit_code(&verdict));
        }
    }
    Ok(if is_clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn judge(arguments: &Arguments, seed: u64, cluster: &Cluster, child: Option<&mut Child>) -> Result<bool, Error> {
    let chaos = Chaos {
        seed,
        kinds: if arguments.faults.is_empty() { KINDS.map(str::to_owned).to_vec() } else { arguments.faults.clone() },
        partitions: arguments.partitions,
        workload: workload(arguments, seed),
        rate: arguments.rate,
    };
    print_line(&format!("Seed {}. The cluster is at {}", chaos.seed, cluster.bootstrap_servers()));
    if let Workload::Transactions(_, protocol) = chaos.workload {
        let name = if protocol == GroupProtocol::Classic { "classic" } else { "consumer" };
        print_line(&format!("The copier has group.protocol={name}."));
    }
    let began = Instant::now();
    let end = async {
        tokio::select! {
            () = sleep(arguments.duration) => {}
            Some(_) = async { Some(child?.wait().await) } => {}
        }
    };
    let mut report = |step: &str| print_line(&format!("{:7.1}s  {step}", began.elapsed().as_secs_f64()));
    let verdict = chaos.run(cluster, Box::pin(end), &mut report).await?;
    print_line(&format!("\n{}", verdict.text));
    Ok(verdict.is_clean)
}

fn workload(arguments: &Arguments, seed: u64) -> Workload {
    let is_classic = arguments.group_protocol.as_ref().map_or(seed.is_multiple_of(2), |name| name == "classic");
    let protocol = if is_classic { GroupProtocol::Classic } else { GroupProtocol::Consumer };
    match (arguments.transactions, arguments.isolation.as_deref()) {
        (true, Some("read_uncommitted")) => Workload::Transactions(IsolationLevel::ReadUncommitted, protocol),
        (true, _) => Workload::Transactions(IsolationLevel::ReadCommitted, protocol),
        (false, _) => Workload::Writes(if arguments.acks == "1" { Acks::Leader } else { Acks::All }),
    }
}

fn start_command(words: &[OsString], cluster: &Cluster) -> io::Result<Option<Child>> {
    let started = (!words.is_empty()).then(|| user_command(words, cluster).spawn());
    started.transpose().map_err(|error| cannot_run(words, error))
}
