//! A deterministic simulator of one partition in a small cluster.
//!
//! The controller's decisions and the replica rules are the production ones. Time, the network, the disks and the
//! shells around those cores are simulated, and everything that happens is drawn from one seed. `docs/simulator.md`
//! says what is modelled and what is checked.

/// Adds a line to the trace, at no cost when there is none.
macro_rules! trace {
    ($world:expr, $($words:tt)*) => {
        if let Some(trace) = &mut $world.trace {
            trace.push(format!("{:>9.3}  {}", $world.agenda.now().as_secs_f64(), format_args!($($words)*)));
        }
    };
}

mod agenda;
mod broker;
mod checks;
mod clients;
mod controller;
mod faults;
mod ledger;
mod log;
mod network;
mod plan;
mod replication;
mod world;

use std::collections::BTreeMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use self::world::World;

/// How often each notable thing happened. It shows whether the faults still reach the hard cases.
pub type Tally = BTreeMap<&'static str, u64>;

/// What became of one seed.
#[derive(Debug, PartialEq)]
pub struct Run {
    pub seed: u64,
    /// The check that failed.
    pub violation: Option<String>,
    pub tally: Tally,
    /// What happened, a line at a time. It is empty unless it was asked for, or a check failed.
    pub trace: Vec<String>,
}

/// Runs one seed. If a check fails, it runs the seed again for the trace.
pub fn run(seed: u64) -> Run {
    let run = simulate(seed, false);
    if run.violation.is_some() { replay(seed) } else { run }
}

/// Runs one seed with a trace.
pub fn replay(seed: u64) -> Run {
    simulate(seed, true)
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.trace.iter().try_for_each(|line| writeln!(f, "{line}"))?;
        let seed = self.seed;
        match &self.violation {
            None => write!(f, "seed {seed} passed"),
            Some(violation) => write!(
                f,
                "seed {seed} failed: {violation}\nreplay it with: cargo run -p highwater-tests --bin simulate -- --replay {seed}"
            ),
        }
    }
}

fn simulate(seed: u64, traced: bool) -> Run {
    let mut world = World::new(seed, traced);
    let outcome = catch_unwind(AssertUnwindSafe(|| world.run()));
    let violation = outcome.unwrap_or_else(|_| Err("the code under test panicked".to_owned())).err();
    Run { seed, violation, tally: world.tally, trace: world.trace.unwrap_or_default() }
}

/// The error is the check that failed, in words.
type Checked = Result<(), String>;
