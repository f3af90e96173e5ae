//! Seeded runs of whole clusters. The production nodes run on the simulated machines of [`crate::cluster`], the Rust client
//! is the workload, and the checks judge what the clients saw.
//!
//! A run repeats exactly only in a process whose clocks and random numbers are fixed, as `simulate-nodes` does.

mod faults;
mod history;
mod plan;
mod replicas;
mod run;
mod trace;
mod workload;

pub use self::history::Violation;
pub use self::plan::Plan;
pub use self::run::{Outcome, run};

fn pick<T: Clone>(random: &mut fastrand::Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

fn millis(random: &mut fastrand::Rng, range: std::ops::Range<u64>) -> std::time::Duration {
    std::time::Duration::from_millis(random.u64(range))
}
