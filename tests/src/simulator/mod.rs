//! Deterministic simulations of a small cluster: one of a partition's replication, and one of [`transactions`].
//!
//! The decisions are those of the production code. Time, the network, the disks and the shells around those cores are
//! simulated, and everything that happens is drawn from one seed. `docs/simulator.md` says what is modelled and what is
//! checked.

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
mod health;
mod ledger;
mod log;
mod network;
mod operations;
mod plan;
mod replication;
mod transactions;
mod trial;
mod world;

use std::collections::BTreeMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// How often each notable thing happened. It shows whether the faults still reach the hard cases.
pub type Tally = BTreeMap<&'static str, u64>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Simulation {
    /// One partition, with the controller and the replica rules.
    Replication,
    /// Transactions over several partitions, with the coordinators, the leaders' rules and the logs.
    Transactions,
}

/// What became of one seed.
#[derive(Debug, PartialEq)]
pub struct Run {
    pub simulation: Simulation,
    pub seed: u64,
    /// The check that failed.
    pub violation: Option<String>,
    pub tally: Tally,
    /// What happened, a line at a time. It is empty unless it was asked for, or a check failed.
    pub trace: Vec<String>,
}

impl Simulation {
    /// Runs one seed. If a check fails, it runs the seed again for the trace.
    pub fn run(self, seed: u64) -> Run {
        let run = self.simulate(seed, false);
        if run.violation.is_some() { self.replay(seed) } else { run }
    }

    /// Runs one seed with a trace.
    pub fn replay(self, seed: u64) -> Run {
        self.simulate(seed, true)
    }

    fn simulate(self, seed: u64, traced: bool) -> Run {
        let (violation, tally, trace) = match self {
            Self::Replication => {
                let mut world = world::World::new(seed, traced);
                (violation_in(|| world.run()), world.tally, world.trace)
            }
            Self::Transactions => {
                let mut world = transactions::World::new(seed, traced);
                (violation_in(|| world.run()), world.tally, world.trace)
            }
        };
        Run { simulation: self, seed, violation, tally, trace: trace.unwrap_or_default() }
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.trace.iter().try_for_each(|line| writeln!(f, "{line}"))?;
        let seed = self.seed;
        let flag = if self.simulation == Simulation::Transactions { " --transactions" } else { "" };
        match &self.violation {
            None => write!(f, "seed {seed} passed"),
            Some(violation) => write!(
                f,
                "seed {seed} failed: {violation}\nreplay it with: cargo run -p highwater-tests --bin simulate --{flag} --replay {seed}"
            ),
        }
    }
}

fn violation_in(run: impl FnOnce() -> Checked) -> Option<String> {
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| Err("the code under test panicked".to_owned())).err()
}

/// The error is the check that failed, in words.
type Checked = Result<(), String>;
