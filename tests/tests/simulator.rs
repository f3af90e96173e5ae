//! A short run of each simulation.

use highwater_tests::simulator::{Simulation, Tally};

#[test]
fn replication_keeps_its_promises_under_simulated_faults() {
    let hard_cases = [
        "elections of an eligible replica",
        "elections among unverified replicas",
        "elections with all storage new",
        "unclean elections",
        "reported losses",
        "truncations",
        "followers started afresh",
        "tombstones purged",
        "replicas removed for a stalled disk",
        "cut-off leaders replaced",
        "deaf brokers fenced",
        "brokers fenced for stuck metadata",
        "brokers fenced for a stalled runtime",
        "unreachable controllers replaced",
        "drains that moved a replica",
        "rebalances that moved a replica",
        "moves taken back by a cancellation",
        "brokers removed",
        "times that writes worked during a grey failure",
    ];
    assert_passes(Simulation::Replication, 200, &hard_cases);
}

#[test]
fn transactions_keep_their_promises_under_simulated_faults() {
    let hard_cases = [
        "commits",
        "commits that failed",
        "commits fenced while their outcome was unknown",
        "aborts",
        "aborts after a timeout",
        "aborts for a new producer",
        "aborts by a coordinator after an unclean election",
        "aborts by a leader after an unclean election",
        "aborts by a leader of a hanging transaction",
        "overdue transactions that a coordinator owned",
        "fenced producers",
        "ends of a transaction in the last epoch",
        "duplicate batches",
        "requests ignored on an abandoned connection",
        "offsets ignored on an abandoned connection",
        "requests to a deposed coordinator",
        "failovers with a prepared transaction",
        "verifications voided by a marker",
        "writes refused outside a transaction",
        "writes refused for too few replicas",
        "calls refused on an old stream",
        "markers refused for their coordinator epoch",
        "markers refused for their leader epoch",
        "markers ignored for their producer epoch",
        "transactions reopened by a truncation",
        "restarts",
        "fetches",
        "offsets read",
    ];
    assert_passes(Simulation::Transactions, 400, &hard_cases);
}

#[test]
fn a_delayed_commit_marker_does_not_commit_the_next_transaction_at_a_deposed_leader() {
    let run = Simulation::Transactions.run(64487);
    assert!(run.violation.is_none(), "{run}");
}

#[test]
fn a_seed_always_plays_out_the_same_way() {
    for simulation in [Simulation::Replication, Simulation::Transactions] {
        for seed in 0..5 {
            assert_eq!(simulation.replay(seed), simulation.replay(seed));
            assert_eq!(simulation.run(seed).tally, simulation.replay(seed).tally, "the trace changes nothing");
        }
    }
}

/// Runs the first seeds, which must pass and between them lead to each of the hard cases.
fn assert_passes(simulation: Simulation, seeds: u64, hard_cases: &[&str]) {
    let mut tally = Tally::new();
    for seed in 0..seeds {
        let run = simulation.run(seed);
        assert!(run.violation.is_none(), "{run}");
        tally.extend(run.tally);
    }
    for case in hard_cases {
        assert!(tally.contains_key(case), "the faults no longer lead to any {case}");
    }
}
