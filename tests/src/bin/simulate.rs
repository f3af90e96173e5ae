//! Runs the simulator over many seeds, or replays one with its trace.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use highwater_tests::simulator::{Simulation, Tally};

/// Runs Highwater's replication or transaction rules under simulated faults. It stops at the first seed that fails.
#[derive(Parser)]
struct Arguments {
    /// Simulate transactions over several partitions, instead of the replication of one.
    #[arg(long)]
    transactions: bool,
    /// How many seeds to run.
    #[arg(long, default_value_t = 1000)]
    seeds: u64,
    /// The seed to begin with.
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// Run this seed alone, and print what happens.
    #[arg(long, value_name = "SEED", conflicts_with_all = ["seeds", "first"])]
    replay: Option<u64>,
}

fn main() -> io::Result<ExitCode> {
    let Arguments { transactions, seeds, first, replay } = Arguments::parse();
    let simulation = if transactions { Simulation::Transactions } else { Simulation::Replication };
    let mut out = io::stdout().lock();
    if let Some(seed) = replay {
        let run = simulation.replay(seed);
        writeln!(out, "{run}")?;
        return Ok(if run.violation.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS });
    }
    let (started, mut tally) = (Instant::now(), Tally::new());
    for seed in first..first.saturating_add(seeds) {
        let run = simulation.run(seed);
        if run.violation.is_some() {
            writeln!(out, "{run}")?;
            return Ok(ExitCode::FAILURE);
        }
        run.tally.into_iter().for_each(|(what, count)| *tally.entry(what).or_default() += count);
    }
    writeln!(out, "{seeds} seeds passed in {:.1?}", started.elapsed())?;
    tally.into_iter().try_for_each(|(what, count)| writeln!(out, "{count:>12}  {what}"))?;
    Ok(ExitCode::SUCCESS)
}
