//! Runs whole clusters from seeds, each in a process of its own, or replays one seed with its trace.

mod fixed_process;
mod report;
mod shrink;

use std::collections::BTreeMap;
use std::process::{self, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, panic, thread};

use clap::Parser;
use highwater_tests::whole_nodes::{self, Plan};
use rustix::process::{Resource, Rlimit, setrlimit};

use self::report::Report;

/// A run that takes this much processor time is in a loop in which simulated time does not pass.
const CPU_SECONDS_LIMIT: u64 = 300;
const DEFAULT_FAULT_SECONDS: u64 = 48;
const STACK_BYTES: usize = 64 << 20;
const COMMAND: &str = "cargo run --profile simulation -p highwater-tests --bin simulate-nodes --";

/// Runs clusters of production nodes under simulated faults. It stops at the first seed that fails, and shrinks it.
#[derive(Parser)]
struct Arguments {
    /// How many seeds to run.
    #[arg(long, default_value_t = 100)]
    seeds: u64,
    /// The seed to begin with.
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// Begin no further seed after this many seconds.
    #[arg(long)]
    seconds: Option<u64>,
    /// For how many simulated seconds faults occur.
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_FAULT_SECONDS)]
    fault_seconds: u64,
    /// Run every Nth seed twice, and fail if the traces differ.
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u64).range(1..))]
    repeat_every: u64,
    /// List the seeds that fail, without stopping.
    #[arg(long)]
    keep_going: bool,
    /// Do not shrink the seed that fails.
    #[arg(long)]
    no_shrink: bool,
    /// Print in how many seeds, and how often, each statement has logged.
    #[arg(long)]
    counts: bool,
    /// Run this seed alone, and print what happens.
    #[arg(long, value_name = "SEED", conflicts_with_all = ["seeds", "first"])]
    replay: Option<u64>,
    /// Replay with only the faults of these numbers.
    #[arg(long, value_name = "NUMBERS", requires = "replay", value_delimiter = ',', num_args = 0..)]
    faults: Option<Vec<usize>>,
    /// Replay without printing the trace.
    #[arg(long, requires = "replay")]
    quiet: bool,
}

fn main() -> io::Result<ExitCode> {
    let arguments = Arguments::parse();
    let has_passed = match arguments.replay {
        Some(seed) => replay(seed, &arguments)?,
        None => run_seeds(&arguments)?,
    };
    Ok(if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn replay(seed: u64, arguments: &Arguments) -> io::Result<bool> {
    let mut plan = arguments.plan(seed);
    if let Some(numbers) = &arguments.faults {
        plan.keep_faults(numbers);
    }
    println!("{plan}");
    setrlimit(Resource::Cpu, Rlimit { current: Some(CPU_SECONDS_LIMIT), maximum: Some(CPU_SECONDS_LIMIT) })?;
    // A panic ends a real node, whereas here its runtime would catch it.
    let print_panic = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print_panic(panic);
        print!("{}", Report::failed(panic.to_string().replace('\n', " ")));
        process::exit(1);
    }));
    let prints_trace = !arguments.quiet;
    let run = thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
        fixed_process::enter(seed);
        whole_nodes::run(plan, prints_trace, fixed_process::set_elapsed)
    });
    let mut report = Report::from(run?.join().expect("a panic ends the process"));
    if !arguments.counts {
        report.counts.clear();
    }
    print!("{report}");
    Ok(report.failure.is_none())
}

fn run_seeds(arguments: &Arguments) -> io::Result<bool> {
    let started = Instant::now();
    let limit = arguments.seconds.map_or(Duration::MAX, Duration::from_secs);
    let (mut passed, mut failed, mut simulated_seconds, mut acknowledged) = (0, 0, 0, 0);
    let mut counts = BTreeMap::<String, (u64, u64)>::new();
    for seed in (arguments.first..).take(arguments.seeds as usize).take_while(|_| started.elapsed() < limit) {
        let report = arguments.run_in_child(seed, None)?;
        if seed % arguments.repeat_every == 0 && arguments.run_in_child(seed, None)?.checksum != report.checksum {
            println!("Seed {seed} gave two different traces. Run this twice to compare them:");
            arguments.print_replay_command(seed, None);
            return Ok(false);
        }
        if let Some(failure) = &report.failure {
            println!("Seed {seed} has failed: {failure}");
            failed += 1;
            if !arguments.keep_going {
                arguments.print_replay_command(seed, None);
                if !arguments.no_shrink {
                    print_shrunk(seed, &report, arguments)?;
                }
                return Ok(false);
            }
        } else {
            passed += 1;
        }
        simulated_seconds += report.simulated_seconds;
        acknowledged += report.acknowledged;
        for (place, count) in report.counts {
            let (seeds, total) = counts.entry(place).or_default();
            *seeds += 1;
            *total += count;
        }
    }
    if arguments.counts {
        counts.iter().for_each(|(place, (seeds, total))| println!("{seeds:>6} seeds {total:>9} times  {place}"));
    }
    println!(
        "{passed} seeds passed and {failed} failed in {:.1?}, with {simulated_seconds} simulated seconds and \
         {acknowledged} acknowledged records",
        started.elapsed()
    );
    Ok(failed == 0)
}

fn print_shrunk(seed: u64, report: &Report, arguments: &Arguments) -> io::Result<()> {
    let mut plan = arguments.plan(seed);
    let all = plan.fault_numbers();
    println!("Looking for fewer than its {} faults with which the same check fails.", all.len());
    let still_fails =
        |faults: &[usize]| Ok(arguments.run_in_child(seed, Some(faults))?.failed_check() == report.failed_check());
    let needed = shrink::shrink::<io::Error>(all, still_fails)?;
    plan.keep_faults(&needed);
    println!("{plan}");
    arguments.print_replay_command(seed, Some(&needed));
    Ok(())
}

impl Arguments {
    fn plan(&self, seed: u64) -> Plan {
        Plan::draw(seed, Duration::from_secs(self.fault_seconds))
    }

    fn run_in_child(&self, seed: u64, faults: Option<&[usize]>) -> io::Result<Report> {
        let output = Command::new(env::current_exe()?)
            .args(self.for_replay(seed, faults))
            .args(["--quiet", "--counts"])
            .stderr(Stdio::null())
            .output()?;
        let report = Report::parse(&String::from_utf8_lossy(&output.stdout));
        Ok(report.unwrap_or_else(|| Report::failed(format!("the process ended without a report: {}", output.status))))
    }

    fn print_replay_command(&self, seed: u64, faults: Option<&[usize]>) {
        println!("  {COMMAND} {}", self.for_replay(seed, faults).join(" "));
    }

    fn for_replay(&self, seed: u64, faults: Option<&[usize]>) -> Vec<String> {
        let mut arguments = vec!["--replay".to_owned(), seed.to_string()];
        if self.fault_seconds != DEFAULT_FAULT_SECONDS {
            arguments.push(format!("--fault-seconds={}", self.fault_seconds));
        }
        arguments.extend(faults.map(|numbers| match numbers {
            [] => "--faults".to_owned(),
            _ => format!("--faults={}", Vec::from_iter(numbers.iter().map(usize::to_string)).join(",")),
        }));
        arguments
    }
}
