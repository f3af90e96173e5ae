//! The lab's Rust API, on real clusters.

mod disks;
mod example;
mod faults;
mod membership;
mod requests;
mod transactions;

const PROGRAM: &str = env!("CARGO_BIN_EXE_highwater");
