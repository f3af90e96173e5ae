//! A few seeds of the simulation of whole nodes. Each runs in a process of its own, and so repeats exactly.

#![cfg(target_os = "linux")]

use std::process::Command;

#[test]
fn short_runs_pass_and_one_repeats_its_trace() {
    let output = Command::new(env!("CARGO_BIN_EXE_simulate-nodes"))
        .args(["--first=1", "--seeds=3", "--repeat-every=3", "--fault-seconds=12", "--no-shrink"])
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.starts_with("3 seeds passed"), "{printed}");
}
